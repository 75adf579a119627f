//! Reads keys that a fetch has seen listed, and records the transports that were used.

use std::{borrow::Borrow, collections::BTreeSet, time::Duration};

use tensorwire::{ErrorKind, FetchOptions, Op, Peer, Receipt, Stat, Transport, View};

use crate::failure::{Exit, Failure, Result};

pub struct Reader<'a> {
    peer: &'a Peer,
    transports: BTreeSet<Transport>,
}

impl<'a> Reader<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        Reader { peer, transports: BTreeSet::new() }
    }

    pub fn transports(&self) -> impl Iterator<Item = Transport> {
        self.transports.iter().copied()
    }

    /// Reads one key whole.
    pub fn get(&mut self, stat: &Stat) -> Result<Vec<u8>> {
        let op = self.peer.get_async([&stat.key], &options(stat.version))?;
        let receipt = self.record(op.result())?;
        let tensor = receipt.keys[0].tensor.as_ref().expect("a successful get has a tensor");
        Ok(tensor.view().to_vec())
    }

    pub fn fetch(&mut self, stat: &Stat, view: View) -> Result<()> {
        self.record(self.peer.fetch([(&stat.key, view)], &options(stat.version))).map(drop)
    }

    pub fn start(&self, batch: Vec<(&str, View)>, version: u64) -> Result<Op> {
        Ok(self.peer.fetch_async(batch, &options(version))?)
    }

    /// Waits for an op of [`Self::start`].
    pub fn finish(&mut self, op: &Op) -> Result<()> {
        self.record(op.result()).map(drop)
    }

    fn record<R: Borrow<Receipt>>(&mut self, outcome: tensorwire::Result<R>) -> Result<R> {
        let receipt = outcome.map_err(lost)?;
        self.transports.extend(&receipt.borrow().transports);
        Ok(receipt)
    }
}

/// The keys were there a moment ago. Waiting for one that has gone could only find other bytes.
fn options(version: u64) -> FetchOptions {
    FetchOptions::default().version(version).wait(Duration::ZERO)
}

fn lost(error: tensorwire::Error) -> Failure {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::Mismatch => {
            Exit::SourceLost.because(format!("the source went away or changed: {error}"))
        }
        _ => error.into(),
    }
}
