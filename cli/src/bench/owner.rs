//! The second process of a measurement: publishes every workload until its stdin closes.
//!
//! It takes the node, the token and the transport from its environment.

use std::io;

use clap::ValueEnum;
use tensorwire::{Device, OfferOptions, Peer, PeerOptions};

use super::{
    device,
    workload::{self, Blocks, Memory, Pool, Side, Workload},
};
use crate::{
    failure::{Failure, Result},
    terminal,
};

pub const READY: &str = "ready";

#[derive(clap::Args)]
pub struct Args {
    memory: Memory,
    #[arg(value_parser = workload::parse_pool_bytes)]
    pool_bytes: u64,
    /// Offer the tensor of `doctor` from this device instead
    #[arg(long)]
    device: Option<Device>,
}

pub fn run(args: &Args) -> Result<()> {
    let peer = Peer::connect(&PeerOptions::default())?;
    match args.device {
        Some(device) => device::offer(&peer, device)?,
        None => offer(&peer, args.memory, args.pool_bytes)?,
    }
    terminal::print([READY])?;
    io::copy(&mut io::stdin(), &mut io::sink()).map_err(|e| Failure::io("read stdin", e))?;
    Ok(())
}

/// Fills a pool, and publishes every workload from it.
pub fn offer(peer: &Peer, memory: Memory, pool_bytes: u64) -> Result<()> {
    let mut pool = Pool::new(memory, pool_bytes)?;
    // SAFETY: nothing is offered yet.
    for (index, word) in unsafe { pool.words() }.iter_mut().enumerate() {
        *word = workload::pattern(index);
    }
    for &kind in Workload::value_variants() {
        let blocks = Blocks::new(kind, pool_bytes, Side::Owner);
        peer.publish(
            [(workload::key(memory, kind), blocks.of(&pool.rows(&blocks)?)?)],
            &OfferOptions::default(),
        )?;
    }
    Ok(())
}
