//! Two-sided transfers over any number of lanes, for `tcp` and the ring of `shm`.
//!
//! On each lane the reader asks for ranges of a read's bytes, a few ahead, and the owner answers
//! with exactly those bytes and no header. So lanes share a transfer by their own speed, the owner
//! never sends what has no place to land, and either side can drop a read without telling the
//! other: the owner then sends zeros, which fail the check, and the reader discards what comes.
//! What a lane has already taken by reference arrives as it is by then, and fails the check too.
//! The reader clears whatever has failed the check.

mod receive;
mod send;

use std::ops::Range;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;

use crate::error::Result;
use crate::id::ReadId;
use crate::layout::Batch;
use crate::memory::copy::Stores;
use crate::os::Fd;
pub(super) use receive::Receiver;
pub(super) use send::{Sender, ServedReads};

/// Ranges that the reader keeps asked for on one lane.
const WINDOW: usize = 4;
/// The buffer into which discarded bytes go.
const SCRATCH_BYTES: usize = 64 << 10;

/// Carries a lane's payload. A count of 0 means that it would block, and that its socket will have an event.
pub(super) trait LaneIo: Send + 'static {
    /// The events of the socket that wake the owner's side.
    const SENDER_EVENTS: EventFlags;

    /// The socket on which requests travel.
    fn socket(&self) -> &Arc<Fd>;

    /// Sends a prefix of a non-empty range.
    ///
    /// # Safety
    /// The batch is readable.
    unsafe fn send(&mut self, batch: &Batch, range: Range<u64>) -> Result<u64>;

    /// Receives a prefix of a non-empty range.
    ///
    /// # Safety
    /// The batch is writable.
    unsafe fn receive(&mut self, batch: &Batch, range: Range<u64>, stores: Stores) -> Result<u64>;
}

/// Three little-endian words: the read, the start and the end. An empty range only wakes the owner.
#[derive(Debug)]
struct RangeRequest {
    read: ReadId,
    range: Range<u64>,
}

pub(super) const REQUEST_BYTES: usize = 24;

impl RangeRequest {
    fn encode(&self) -> impl Iterator<Item = u8> + use<> {
        [self.read.0, self.range.start, self.range.end].into_iter().flat_map(u64::to_le_bytes)
    }

    fn decode(bytes: &[u8; REQUEST_BYTES]) -> Self {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Self { read: ReadId(word(0)), range: word(1)..word(2) }
    }
}
