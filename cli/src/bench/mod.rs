//! `tensorwire bench`: measures reads between two processes, on this machine or on two.

mod args;
pub mod device;
pub mod owner;
pub mod pair;
mod reader;
mod remote;
pub mod workload;

use serde_json::json;
use tensorwire::{Peer, Transport};

pub use self::args::Args;
use self::{
    pair::Pair,
    reader::Reader,
    workload::{Workload, name},
};
use crate::{
    failure::{Exit, Result},
    terminal,
};

pub fn run(args: &Args) -> Result<()> {
    if let Some(listen) = &args.listen {
        return remote::serve(args, listen);
    }
    let host = [Transport::Shm, Transport::Tcp, Transport::Rdma];
    let usable =
        || host.into_iter().skip(args.connect.is_some().into()).filter(|t| t.probe().is_ok()).collect();
    let transports = args.transports.clone().unwrap_or_else(usable);
    for transport in &transports {
        transport.probe()?;
        if !host.contains(transport) {
            return Err(
                Exit::Usage.because(format!("bench moves host memory, which {transport} does not carry"))
            );
        }
    }
    if cfg!(debug_assertions) {
        terminal::remark("warning", "this is a debug build, so the figures are too low");
    }
    let print_row = |[transport, memory, workload, path, result, requests, doorbells]: [&str; 7]| {
        let row = format!(
            "{transport:11}{memory:10}{workload:10}{path:9}{result:>12}{requests:>10}{doorbells:>11}"
        );
        terminal::print([row.trim_end()])
    };
    if !args.json {
        let [requests, doorbells] =
            if transports.contains(&Transport::Rdma) { ["REQUESTS", "DOORBELLS"] } else { [""; 2] };
        print_row(["TRANSPORT", "MEMORY", "WORKLOAD", "PATH", "MEDIAN", requests, doorbells])?;
    }
    let mut results = Vec::new();
    for transport in transports {
        for &memory in &args.memory {
            let (mut pair, mut remote);
            let reader = match &args.connect {
                Some(address) => {
                    let peer = Peer::connect(&args.peer_options(address)?.transports([transport]))?;
                    remote = Reader::new(peer, transport, memory)?;
                    &mut remote
                }
                None => {
                    pair = Pair::start(transport, args.nics.chosen.as_deref(), memory, args.size)?;
                    &mut pair.reader
                }
            };
            for &kind in &args.workloads {
                let measured = reader.measure(kind, args.repeats)?;
                let seconds = measured.median.as_secs_f64();
                let (value, unit) = match kind {
                    Workload::Small => (seconds * 1e6, "us"),
                    _ => (measured.len_bytes as f64 / seconds / 1e9, "GB/s"),
                };
                let (memory, kind, path) = (name(memory), name(kind), measured.path);
                if !args.json {
                    let result = format!("{value:.2} {unit}");
                    let [requests, doorbells] = measured
                        .postings
                        .map(|counts| counts.map(|count| count.to_string()))
                        .unwrap_or_default();
                    print_row([transport.name(), &memory, &kind, path, &result, &requests, &doorbells])?;
                }
                results.push(json!({
                    "transport": transport.name(),
                    "memory": memory,
                    "workload": kind,
                    "path": path,
                    "bytes": measured.len_bytes,
                    "seconds": seconds,
                    "value": value,
                    "unit": unit,
                    "requests": measured.postings.map(|counts| counts[0]),
                    "doorbells": measured.postings.map(|counts| counts[1]),
                }));
            }
        }
    }
    if args.json { terminal::print_json(&results.into()) } else { Ok(()) }
}
