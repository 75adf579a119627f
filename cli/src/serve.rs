//! `tensorwire serve`: runs a node until interrupted.

use std::{
    net::TcpListener,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tensorwire::{
    DEFAULT_ADDRESS, DEFAULT_LEASE, ErrorKind, Labels, Node, NodeOptions, Resources, parse_size,
};

use crate::{
    connection::{Nics, TokenFile},
    election::{self, Election},
    failure::{Failure, Result},
    metrics, terminal, units,
};

/// The pause between attempts to join.
const JOIN_INTERVAL: Duration = Duration::from_millis(200);

/// How often it looks whether a bug has stopped the node.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen; port 0 picks a free one, and 0.0.0.0 admits other machines
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// The address for `tensorwire nodes` and for other machines, where they cannot dial the bound one
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Join the cluster of this node, or of the first of a comma-separated list that answers
    #[arg(long, value_name = "HOST:PORT", group = "others")]
    join: Option<String>,
    #[command(flatten)]
    election: election::Args,
    /// How long to keep trying to join or to reach etcd, or `forever` [default: try once]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, requires = "others")]
    wait: Option<Duration>,
    /// How long a silent peer keeps its keys, and an elected leader its lead [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, conflicts_with = "join")]
    lease: Option<Duration>,
    /// A label for selectors to match; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Labels>,
    /// An amount for reservations to take; may be repeated [default: cpu, gpu and npu as found]
    #[arg(long, value_name = "NAME=AMOUNT")]
    resource: Vec<Resources>,
    /// Memory for stored values, taken as it fills; 0 for no store [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    store: Option<u64>,
    /// Move cold values to a nameless file in this folder when that memory is full
    #[arg(long, value_name = "DIR", requires = "spill_size")]
    spill: Option<PathBuf>,
    /// Disk space for those values
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "spill")]
    spill_size: Option<u64>,
    #[command(flatten)]
    nics: Nics,
    /// Serve this node's figures to Prometheus at /metrics, to anyone and without the token
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    #[command(flatten)]
    token: TokenFile,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = NodeOptions::default().listen(&args.listen);
    options.advertise = args.advertise.clone();
    options.store_bytes = args.store;
    options.spill_dir = args.spill.clone();
    options.spill_bytes = args.spill_size;
    options.join = args.join.clone();
    options.labels = Labels::new(args.label.iter().flat_map(Labels::iter))?;
    options.resources = Resources::new(args.resource.iter().flat_map(Resources::iter))?;
    options.nics = args.nics.chosen.clone();
    options.token = args.token.read()?;
    options.lease = args.lease;
    args.election.configure(&mut options)?;
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| Failure::io("handle signals", error))?;
    let scrapes = args.metrics.as_deref().map(metrics::bind).transpose()?;
    let started = Instant::now();
    let may_retry = || args.wait.is_some_and(|wait| started.elapsed() < wait);
    let node = loop {
        match Node::start(&options) {
            Err(error) if error.kind() == ErrorKind::Unavailable && may_retry() => {
                thread::sleep(JOIN_INTERVAL)
            }
            node => break Arc::new(node?),
        }
        if signals.pending().next().is_some() {
            return Ok(());
        }
    };
    let election = Election::start(&args.election, &node, args.lease.unwrap_or(DEFAULT_LEASE))?;
    if let Some(election) = &election
        && !election
            .await_listing(&node, args.wait.unwrap_or_default(), || signals.pending().next().is_some())?
    {
        return Ok(());
    }
    let scraped_at =
        scrapes.iter().flat_map(TcpListener::local_addr).map(|address| format!("metrics on {address}"));
    let lines: Vec<_> =
        [format!("listening on {}", node.local_address())].into_iter().chain(scraped_at).collect();
    scrapes.map(|listener| metrics::serve(listener, &node)).transpose()?;
    terminal::print(lines)?;
    let outcome = await_end(signals, || {
        node.check().map_err(Failure::from).and(election.iter().try_for_each(Election::check))
    });
    drop(election);
    node.close();
    outcome
}

/// Waits for a signal, or until `check` fails, so that whatever started the node can start another.
fn await_end(mut signals: Signals, check: impl Fn() -> Result<()>) -> Result<()> {
    let (signalled, signal) = mpsc::channel();
    let listen = move || signalled.send(signals.forever().next());
    thread::Builder::new()
        .name("signals".into())
        .spawn(listen)
        .map_err(|error| Failure::io("start a thread", error))?;
    while signal.recv_timeout(CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        check()?;
    }
    Ok(())
}
