//! The bytes that have moved, by transport and path.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::wire::transport::{Transport, Transports};

/// The bytes that a peer has moved over one transport.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TransportStats {
    /// The transport.
    pub transport: Transport,
    /// Granted to readers or claimed by them, or sent to ranks.
    pub sent_bytes: u64,
    /// Received and checked: the sum of the four that follow.
    pub received_bytes: u64,
    /// Short reads, which follow the owner's reply, and a group's small messages.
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Path {
    #[default]
    Inline,
    Mapped,
    Readv,
    Streamed,
}

/// One transport's bytes.
#[derive(Debug, Default)]
struct Counts {
    sent: AtomicU64,
    /// By [`Path`].
    received: [AtomicU64; 4],
}

/// The bytes that an engine or a group has moved. Only the holder of its lock counts, so no addition is atomic.
#[derive(Debug, Default)]
pub(crate) struct Counters([Counts; Transport::ALL.len()]);

fn add(counter: &AtomicU64, len_bytes: u64) {
    counter.store(counter.load(Relaxed).saturating_add(len_bytes), Relaxed);
}

impl Counters {
    pub fn count_sent(&self, transport: Transport, len_bytes: u64) {
        add(&self.0[transport as usize].sent, len_bytes);
    }

    pub fn count_received(&self, transport: Transport, path: Path, len_bytes: u64) {
        add(&self.0[transport as usize].received[path as usize], len_bytes);
    }

    /// For bytes that were granted on one transport, and then sent over another.
    pub fn move_sent(&self, from: Transport, to: Transport, len_bytes: u64) {
        let counted = &self.0[from as usize].sent;
        counted.store(counted.load(Relaxed).saturating_sub(len_bytes), Relaxed);
        self.count_sent(to, len_bytes);
    }

    pub fn add(&self, other: &Self) {
        for (sum, counts) in self.0.iter().zip(&other.0) {
            add(&sum.sent, counts.sent.load(Relaxed));
            for (sum, received) in sum.received.iter().zip(&counts.received) {
                add(sum, received.load(Relaxed));
            }
        }
    }

    /// Those of the transports that are `listed`, and of the others that have moved bytes.
    pub fn to_stats(&self, listed: Transports) -> Vec<TransportStats> {
        let stats = |(&transport, counts): (_, &Counts)| {
            let received @ [inline_bytes, mapped_bytes, readv_bytes, streamed_bytes] =
                counts.received.each_ref().map(|counter| counter.load(Relaxed));
            TransportStats {
                transport,
                sent_bytes: counts.sent.load(Relaxed),
                received_bytes: received.iter().sum(),
                inline_bytes,
                mapped_bytes,
                readv_bytes,
                streamed_bytes,
            }
        };
        let all = Transport::ALL.iter().zip(&self.0).map(stats);
        all.filter(|it| listed.contains(it.transport) || it.sent_bytes > 0 || it.received_bytes > 0).collect()
    }
}
