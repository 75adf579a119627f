//! What ops report.

use std::sync::Arc;

use crate::error::Error;
use crate::memory::Tensor;
use crate::wire::directory::{NodeInfo, Stat};
use crate::wire::transport::{Transport, Transports};

/// The outcome of an op.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Receipt {
    /// The bytes of the keys that were fetched or put, or that readers of a `send` took. In a group,
    /// those that this rank sent and received.
    pub bytes: u64,
    /// The transports that carried them.
    pub transports: Vec<Transport>,
    /// The first failed key's error, or that of an op without keys.
    pub error: Option<Error>,
    /// One for each key, in the order of the batch.
    pub keys: Vec<KeyReceipt>,
    /// From `list`.
    pub listing: Vec<Stat>,
    /// From `nodes`; from `reserve`, the node of each slot.
    pub nodes: Vec<NodeInfo>,
    /// Why a reservation still waits.
    pub(crate) obstacle: Option<String>,
}

/// The outcome of one key.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KeyReceipt {
    /// The key.
    pub key: Arc<str>,
    /// Why it failed.
    pub error: Option<Error>,
    /// The version that was offered, stored, fetched or found. A key that `put` kept has none.
    pub version: Option<u64>,
    /// From `get`, `pin` and `create`. A raw offer comes as `uint8` with one dimension.
    pub tensor: Option<Tensor>,
    /// From `stat`.
    pub stat: Option<Box<Stat>>,
}

impl KeyReceipt {
    /// Of a key that has not ended.
    pub(crate) fn new(key: Arc<str>) -> Self {
        Self { key, error: None, version: None, tensor: None, stat: None }
    }
}

/// The bytes that one key has moved, and over what.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub bytes: u64,
    pub transports: Transports,
}

impl Traffic {
    pub fn over(transport: Transport, bytes: u64) -> Self {
        Self { bytes, transports: Transports::of(transport) }
    }

    pub fn over_all(transports: &[Transport], bytes: u64) -> Self {
        Self { bytes, transports: transports.iter().copied().collect() }
    }

    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.transports = self.transports.union(other.transports);
    }

    pub fn transports(self) -> Vec<Transport> {
        self.transports.iter().collect()
    }
}
