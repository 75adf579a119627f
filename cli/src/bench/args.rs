//! The arguments of `tensorwire bench`.

use tensorwire::{PeerOptions, Transport};

use super::workload::{Memory, Workload, parse_pool_bytes};
use crate::{
    connection::{Nics, TokenFile},
    failure::Result,
};

#[derive(clap::Args)]
pub struct Args {
    /// Be the first of two machines: offer the workloads here until interrupted
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["connect", "workloads", "repeats", "json"])]
    pub listen: Option<String>,
    /// Be the second of two machines: read from the one that listens there
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "size")]
    pub connect: Option<String>,
    /// The transports to measure [default: all usable ones]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub transports: Option<Vec<Transport>>,
    /// The workloads to run
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = "bulk,kv32,kv4,small")]
    pub workloads: Vec<Workload>,
    /// The kinds of memory to use, on both sides
    #[arg(long, value_name = "KINDS", value_delimiter = ',', default_value = "mapped,ordinary")]
    pub memory: Vec<Memory>,
    /// The size of each side's pool
    #[arg(long, default_value = "256MiB", value_parser = parse_pool_bytes)]
    pub size: u64,
    /// Timed reads of each workload (200 times as many of `small`); the median counts
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub repeats: u32,
    /// Print one JSON array
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub nics: Nics,
    #[command(flatten)]
    pub token: TokenFile,
}

impl Args {
    pub fn peer_options(&self, address: &str) -> Result<PeerOptions> {
        let mut options = PeerOptions::default().address(address);
        (options.nics, options.token) = (self.nics.chosen.clone(), self.token.read()?);
        Ok(options)
    }
}
