//! `tensorwire bench`: measures reads between two processes on this machine.

pub mod owner;
pub mod pair;
pub mod workload;

use serde_json::json;
use tensorwire::Transport;

use self::{
    pair::Pair,
    workload::{BLOCK_BYTES_MAX, Memory, Workload, name},
};
use crate::{failure::Result, terminal, units};

#[derive(clap::Args)]
pub struct Args {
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
}

fn parse_pool_bytes(text: &str) -> std::result::Result<u64, String> {
    const MAX: u64 = 64 << 30;
    match units::parse_bytes(text)? {
        size @ 1..=MAX if size.is_multiple_of(BLOCK_BYTES_MAX) => Ok(size),
        _ => Err("expected a multiple of 32KiB, up to 64GiB".into()),
    }
}

pub fn run(args: &Args) -> Result<()> {
    let usable = || Transport::ALL.iter().copied().filter(|t| t.probe().is_ok()).collect();
    let transports = args.transports.clone().unwrap_or_else(usable);
    for transport in &transports {
        transport.probe()?;
    }
    if cfg!(debug_assertions) {
        terminal::remark("warning", "this is a debug build, so the figures are too low");
    }
    let print_row = |[transport, memory, workload, path, result]: [&str; 5]| {
        terminal::print([format!("{transport:11}{memory:10}{workload:10}{path:9}{result:>12}")])
    };
    if !args.json {
        print_row(["TRANSPORT", "MEMORY", "WORKLOAD", "PATH", "MEDIAN"])?;
    }
    let mut results = Vec::new();
    for transport in transports {
        for &memory in &args.memory {
            let mut pair = Pair::start(transport, memory, args.size)?;
            for &kind in &args.workloads {
                let measured = pair.measure(kind, args.repeats)?;
                let seconds = measured.median.as_secs_f64();
                let (value, unit) = match kind {
                    Workload::Small => (seconds * 1e6, "us"),
                    _ => (measured.len_bytes as f64 / seconds / 1e9, "GB/s"),
                };
                let (memory, kind, path) = (name(memory), name(kind), measured.path);
                if !args.json {
                    let result = format!("{value:.2} {unit}");
                    print_row([transport.name(), &memory, &kind, path, &result])?;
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
                }));
            }
        }
    }
    if args.json { terminal::print_json(&results.into()) } else { Ok(()) }
}
