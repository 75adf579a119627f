//! The arguments of `tensorwire run`.

use std::{ffi::OsString, time::Duration};

use tensorwire::{limits::RANKS_MAX, parse_size};

use crate::{connection::Connection, units};

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is that of the first rank that failed, or 128 plus its signal.",
    mut_arg("address", |address| {
        address.help("The node, or a comma-separated list [default: $TENSORWIRE_ADDRESS, else a new one]")
    })
)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS_MAX)))]
    pub ranks: u32,
    /// Start each line of output with its rank, and keep lines whole
    #[arg(long)]
    pub tag_output: bool,
    /// How long ranks have between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, default_value = "10")]
    pub grace: Duration,
    /// The store of the job's own node, taken as it fills; 0 for none [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "address")]
    pub store: Option<u64>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub connection: Connection,
}
