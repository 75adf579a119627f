//! `tensorwire serve`: runs a node until interrupted.

use std::path::PathBuf;

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tensorwire::{DEFAULT_ADDRESS, Node, NodeOptions, parse_size};

use crate::{
    connection::TokenFile,
    failure::{Failure, Result},
    terminal,
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen; port 0 picks a free one, and 0.0.0.0 admits other machines
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// The address that `tensorwire nodes` shows, where clients cannot dial the bound one
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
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
    token: TokenFile,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = NodeOptions::default().listen(&args.listen);
    options.advertise = args.advertise.clone();
    options.store_bytes = args.store;
    options.spill_dir = args.spill.clone();
    options.spill_bytes = args.spill_size;
    options.token = args.token.read()?;
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| Failure::io("handle signals", error))?;
    let node = Node::start(&options)?;
    terminal::print([format!("listening on {}", node.local_address())])?;
    signals.forever().next();
    node.close();
    Ok(())
}
