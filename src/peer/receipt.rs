//! What ops and peers report.

use std::sync::Arc;

use crate::directory::{NodeInfo, Stat};
use crate::error::Error;
use crate::memory::Tensor;
use crate::transport::NicStats;
use crate::wire::message::{Exposure, Grant, Transport};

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

/// A peer's counters.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Its present offers.
    pub offers: u64,
    /// Its running ops.
    pub ops: u64,
    /// Its links, one to each owner that it has read and one from each reader.
    pub links: u64,
    /// One for each host transport that it may use, and each device transport that it has used.
    pub transports: Vec<TransportStats>,
    /// One for each NIC that it may use for `rdma`.
    pub nics: Vec<NicStats>,
}

/// The bytes that a peer has moved over one transport.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TransportStats {
    /// The transport.
    pub transport: Transport,
    /// Granted to readers, or sent to ranks. On one machine readers copy small offers without asking.
    pub sent_bytes: u64,
    /// Received and checked: the sum of the four that follow.
    pub received_bytes: u64,
    /// Small reads, which ride in the owner's reply or need none, and a group's small messages.
    pub inline_bytes: u64,
    /// Copied from the owner's mapped memory.
    /// On `rdma`, read straight from or into device memory.
    pub mapped_bytes: u64,
    /// Read with `process_vm_readv`.
    pub readv_bytes: u64,
    /// Sent by the owner: through the ring on `shm`, the sockets on `tcp`, or staging on any. On `rdma`,
    /// read by the NICs.
    pub streamed_bytes: u64,
}

/// How a piece travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    Inline,
    Mapped,
    Readv,
    Streamed,
}

impl Path {
    pub fn of(grant: &Grant) -> Self {
        match grant {
            Grant::Exposed(exposure) if matches!(**exposure, Exposure::Unmapped(_)) => Self::Readv,
            Grant::Exposed(_) | Grant::Device { transport: Transport::CudaIpc, .. } => Self::Mapped,
            _ => Self::Streamed,
        }
    }
}

impl TransportStats {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            transport,
            sent_bytes: 0,
            received_bytes: 0,
            inline_bytes: 0,
            mapped_bytes: 0,
            readv_bytes: 0,
            streamed_bytes: 0,
        }
    }

    pub(super) fn count_received(&mut self, path: Path, len_bytes: u64) {
        self.received_bytes += len_bytes;
        *match path {
            Path::Inline => &mut self.inline_bytes,
            Path::Mapped => &mut self.mapped_bytes,
            Path::Readv => &mut self.readv_bytes,
            Path::Streamed => &mut self.streamed_bytes,
        } += len_bytes;
    }
}

/// The bytes that one key has moved, and over what.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub bytes: u64,
    transports: u8,
}

impl Traffic {
    pub fn over(transport: Transport, bytes: u64) -> Self {
        Self { bytes, transports: 1 << transport as u8 }
    }

    pub fn over_all(transports: &[Transport], bytes: u64) -> Self {
        Self { bytes, transports: transports.iter().fold(0, |bits, &transport| bits | 1 << transport as u8) }
    }

    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.transports |= other.transports;
    }

    pub fn transports(self) -> Vec<Transport> {
        Transport::ALL
            .iter()
            .copied()
            .filter(|&transport| self.transports & (1 << transport as u8) != 0)
            .collect()
    }
}
