//! `tensorwire bench`: measures reads between two processes, on this machine or on two.

pub mod owner;
pub mod pair;
mod reader;
mod remote;
pub mod workload;

use serde_json::json;
use tensorwire::{Peer, PeerOptions, Transport};

use self::{
    pair::Pair,
    reader::Reader,
    workload::{BLOCK_BYTES_MAX, Memory, Workload, name},
};
use crate::{
    connection::{Nics, TokenFile},
    failure::{Exit, Result},
    terminal, units,
};

#[derive(clap::Args)]
pub struct Args {
    /// Be the first of two machines: offer the workloads here until interrupted
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["connect", "workloads", "repeats", "json"])]
    listen: Option<String>,
    /// Be the second of two machines: read from the one that listens there
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "size")]
    connect: Option<String>,
    /// The transports to measure [default: all usable ones]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    transports: Option<Vec<Transport>>,
    /// The workloads to run
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = "bulk,kv32,kv4,small")]
    workloads: Vec<Workload>,
    /// The kinds of memory to use, on both sides
    #[arg(long, value_name = "KINDS", value_delimiter = ',', default_value = "mapped,ordinary")]
    memory: Vec<Memory>,
    /// The size of each side's pool
    #[arg(long, default_value = "256MiB", value_parser = parse_pool_bytes)]
    size: u64,
    /// Timed reads of each workload (200 times as many of `small`); the median counts
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    repeats: u32,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    nics: Nics,
    #[command(flatten)]
    token: TokenFile,
}

impl Args {
    fn peer_options(&self, address: &str) -> Result<PeerOptions> {
        let mut options = PeerOptions::default().address(address);
        (options.nics, options.token) = (self.nics.chosen.clone(), self.token.read()?);
        Ok(options)
    }
}

fn parse_pool_bytes(text: &str) -> std::result::Result<u64, String> {
    const MAX: u64 = 64 << 30;
    match units::parse_bytes(text)? {
        size @ 1..=MAX if size.is_multiple_of(BLOCK_BYTES_MAX) => Ok(size),
        _ => Err("expected a multiple of 32KiB, up to 64GiB".into()),
    }
}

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
