//! `tensorwire serve`: runs a node until interrupted.

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tensorwire::{DEFAULT_ADDRESS, Node, NodeOptions};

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
    #[command(flatten)]
    token: TokenFile,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = NodeOptions::default().listen(&args.listen);
    options.advertise = args.advertise.clone();
    options.token = args.token.read()?;
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| Failure::io("handle signals", error))?;
    let node = Node::start(&options)?;
    terminal::print([format!("listening on {}", node.local_address())])?;
    signals.forever().next();
    node.close();
    Ok(())
}
