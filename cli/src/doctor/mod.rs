//! `tensorwire doctor`: says which devices and transports work here and whether the node answers.

mod devices;
mod finding;
mod nics;

use std::env;

use clap::ValueEnum;
use serde_json::json;
use tensorwire::{DEFAULT_ADDRESS, PROTOCOL_VERSION, Peer, Transport};

use self::finding::Finding;
use crate::{
    bench::{
        device::SELF_TEST_BYTES,
        pair::Pair,
        workload::{self, Memory, Workload},
    },
    connection::Connection,
    failure::{Exit, Result},
    terminal, units,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    let named = args.connection.transports.as_deref();
    let chosen = args.connection.nics.chosen.as_deref();
    let transports = named.unwrap_or(Transport::ALL).iter();
    let transports: Vec<_> = transports.map(|&t| check_transport(t, chosen, named.is_some())).collect();
    let devices = devices::check();
    let (nics, mut node) = (nics::check(chosen), check_node(&args.connection));
    if node.usable
        && transports.iter().any(|finding| finding.usable && finding.name == Transport::Rdma.name())
    {
        node.notes.extend(nics::check_store(&args.connection));
    }

    let version = env!("CARGO_PKG_VERSION");
    let findings = || devices.iter().chain(&transports).chain([&node]);
    if args.json {
        terminal::print_json(&json!({
            "version": version,
            "protocol": PROTOCOL_VERSION,
            "devices": devices,
            "transports": transports,
            "nics": nics,
            "node": node,
        }))?;
    } else {
        terminal::print([format!("tensorwire {version}, protocol {PROTOCOL_VERSION}")])?;
        terminal::print(findings().flat_map(Finding::lines))?;
        terminal::print(
            (!nics.is_empty())
                .then(|| "NICs".to_owned())
                .into_iter()
                .chain(nics.iter().flat_map(nics::Nic::lines)),
        )?;
    }
    match findings().find_map(|finding| Some((finding.name, finding.exit?))) {
        Some((name, exit)) => Err(exit.because(format!("the {name} check failed"))),
        None if transports.iter().any(|finding| finding.usable) => Ok(()),
        None => Err(Exit::Other.because("no transport is usable")),
    }
}

fn check_transport(transport: Transport, nics: Option<&[String]>, was_named: bool) -> Finding {
    let name = transport.name();
    match transport.probe().map(|notes| (notes, self_test(transport, nics))) {
        Ok((notes, Ok(detail))) => Finding::usable(name, detail, notes),
        Ok((notes, Err(failure))) => {
            let failure = Exit::Other.because(format!("the self-test failed: {failure}"));
            Finding { notes, ..Finding::unusable(name, &failure, true) }
        }
        Err(error) => Finding::unusable(name, &error.into(), was_named),
    }
}

/// Moves and checks every workload from both kinds of memory, and says which way bulk data went.
fn self_test(transport: Transport, nics: Option<&[String]>) -> Result<String> {
    if let Some(ends) = devices::ends(transport) {
        return devices::self_test(transport, ends);
    }
    let mut paths = Vec::new();
    for &memory in Memory::value_variants() {
        let mut pair = Pair::start(transport, nics, memory, SELF_TEST_BYTES)?;
        for &kind in Workload::value_variants() {
            let path = pair.reader.measure(kind, 1)?.path;
            if kind == Workload::Bulk {
                paths.push(format!("{} memory by {path}", workload::name(memory)));
            }
        }
    }
    Ok(format!("two processes exchanged tensors: {}", paths.join(", ")))
}

fn check_node(connection: &Connection) -> Finding {
    let from_environment = env::var("TENSORWIRE_ADDRESS").ok().filter(|text| !text.is_empty());
    let named = connection.address.clone().or(from_environment);
    let ask = || -> Result<String> {
        let mut options = connection.options()?;
        // An unusable transport has its own finding, and must not hide the node's.
        options.transports = Some(vec![Transport::Tcp]);
        let nodes = Peer::connect(&options)?.nodes()?;
        let keys = nodes.iter().map(|node| node.keys as usize).sum();
        Ok(format!(
            "{} answers and accepts the token: {}, {}",
            named.as_deref().unwrap_or(DEFAULT_ADDRESS),
            units::count(nodes.len(), "node"),
            units::count(keys, "key"),
        ))
    };
    match ask() {
        Ok(detail) => Finding::usable("node", detail, vec![]),
        // A machine may be checked before any node is started.
        Err(failure) => Finding::unusable("node", &failure, named.is_some() || failure.exit != Exit::NoNode),
    }
}
