//! The second process of a measurement: publishes every workload until its stdin closes.
//!
//! It takes the node, the token and the transport from its environment.

use std::io;

use clap::ValueEnum;
use tensorwire::{OfferOptions, Peer, PeerOptions};

use super::workload::{self, Blocks, Memory, Pool, Side, Workload};
use crate::{
    failure::{Failure, Result},
    terminal,
};

pub const READY: &str = "ready";

#[derive(clap::Args)]
pub struct Args {
    memory: Memory,
    #[arg(value_parser = super::parse_pool_bytes)]
    pool_bytes: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let mut pool = Pool::new(args.memory, args.pool_bytes)?;
    // SAFETY: nothing is offered yet.
    for (index, word) in unsafe { pool.words() }.iter_mut().enumerate() {
        *word = workload::pattern(index);
    }
    let peer = Peer::connect(&PeerOptions::default())?;
    for &kind in Workload::value_variants() {
        let view = pool.view(&Blocks::new(kind, args.pool_bytes, Side::Owner))?;
        peer.publish([(workload::name(kind), view)], &OfferOptions::default())?;
    }
    terminal::print([READY])?;
    io::copy(&mut io::stdin(), &mut io::sink()).map_err(|e| Failure::io("read stdin", e))?;
    Ok(())
}
