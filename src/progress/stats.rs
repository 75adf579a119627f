//! The bytes that have moved, by transport and path.

use crate::wire::transport::Transport;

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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Path {
    #[default]
    Inline,
    Mapped,
    Readv,
    Streamed,
}

impl TransportStats {
    pub(crate) fn count_sent(&mut self, len_bytes: u64) {
        self.sent_bytes = self.sent_bytes.saturating_add(len_bytes);
    }

    pub(crate) fn count_received(&mut self, path: Path, len_bytes: u64) {
        self.received_bytes += len_bytes;
        *match path {
            Path::Inline => &mut self.inline_bytes,
            Path::Mapped => &mut self.mapped_bytes,
            Path::Readv => &mut self.readv_bytes,
            Path::Streamed => &mut self.streamed_bytes,
        } += len_bytes;
    }
}

/// The bytes that one part has moved, for each transport that it has used.
#[derive(Debug, Default)]
pub(crate) struct Counters(Vec<TransportStats>);

impl Counters {
    pub fn of(&mut self, transport: Transport) -> &mut TransportStats {
        match self.0.iter().position(|stats| stats.transport == transport) {
            Some(index) => &mut self.0[index],
            None => self.0.push_mut(TransportStats {
                transport,
                sent_bytes: 0,
                received_bytes: 0,
                inline_bytes: 0,
                mapped_bytes: 0,
                readv_bytes: 0,
                streamed_bytes: 0,
            }),
        }
    }

    /// For bytes that were granted on one transport, and then sent over another.
    pub fn move_sent(&mut self, from: Transport, to: Transport, len_bytes: u64) {
        let counted = &mut self.of(from).sent_bytes;
        *counted = counted.saturating_sub(len_bytes);
        self.of(to).count_sent(len_bytes);
    }

    pub fn add(&mut self, other: &Self) {
        for moved in &other.0 {
            let sum = self.of(moved.transport);
            sum.count_sent(moved.sent_bytes);
            sum.count_received(Path::Inline, moved.inline_bytes);
            sum.count_received(Path::Mapped, moved.mapped_bytes);
            sum.count_received(Path::Readv, moved.readv_bytes);
            sum.count_received(Path::Streamed, moved.streamed_bytes);
        }
    }

    pub fn into_stats(self) -> Vec<TransportStats> {
        self.0
    }
}
