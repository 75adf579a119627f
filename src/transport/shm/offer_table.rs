//! Small offers that a reader on the same machine copies without a message.
//!
//! The owner inserts where an offer's bytes are, and removes that entry before it lets go of them. So an
//! entry that is still current after the copy is as good as the owner's verdict. Like a grant, it counts only
//! under the owner's lease, since a `delete` does not wait for an owner that has none.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::one_sided::OwnerMemory;
use crate::error::Result;
use crate::id::{OfferId, SegmentId};
use crate::layout::SgList;
use crate::memory::copy::{self, Stores};
use crate::memory::{SeqlockTable, View};
use crate::os::Fd;

const OFFER_BYTES_MAX: u64 = 64 << 10;
/// A longer bounce buffer is on the heap.
const STACKED_BYTES_MAX: usize = 4096;

type Entries = SeqlockTable<16_384, 8>;

#[derive(Serialize, Deserialize)]
struct Entry {
    address: u64,
    len_bytes: u64,
    /// The address alone may also lie in a freed segment that the reader still has mapped.
    segment: Option<SegmentId>,
}

/// The owner's side of the table, for all of its readers. The engine's lock keeps its callers apart.
#[derive(Debug)]
pub(crate) struct OfferTable {
    entries: Entries,
    pub(super) memory: Arc<Fd>,
}

impl OfferTable {
    pub fn new() -> Result<Self> {
        let (entries, memory) = Entries::create()?;
        Ok(Self { entries, memory: Arc::new(memory) })
    }

    /// Does nothing unless the view is one short run of host memory. It must stay unchanged until `remove`.
    pub fn insert(&self, offer: OfferId, view: &View) {
        if view.len_bytes() <= OFFER_BYTES_MAX
            && view.device().is_host()
            && let Some((address, len_bytes)) = view.layout().sg_list().single_run()
            && let segments @ ([] | [_]) = view.segments()
        {
            let segment = segments.first().map(|segment| segment.id);
            self.entries.insert(offer.0, &Entry { address, len_bytes, segment });
        }
    }

    /// Readers trust the entries until this time of [`uptime`](crate::os::boot::uptime).
    pub fn set_lease_end(&self, end: Duration) {
        self.entries.deadline().store(end.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::SeqCst);
    }

    pub fn remove(&self, offer: OfferId) {
        self.entries.remove(offer.0);
    }

    pub fn clear(&self) {
        self.entries.clear();
    }
}

pub(super) fn clock_ns() -> u64 {
    crate::os::boot::uptime().as_nanos() as u64
}

/// A reader's side of the table.
pub(super) struct OfferTableReader {
    entries: Entries,
    /// How far the owner's clock is ahead of this one.
    lead_ns: u64,
}

impl OfferTableReader {
    /// `owner_clock_ns` is what the owner's clock has just shown.
    pub fn open(memory: &Fd, owner_clock_ns: u64) -> Result<Self> {
        Ok(Self { entries: Entries::open(memory)?, lead_ns: owner_clock_ns.saturating_sub(clock_ns()) })
    }

    /// Copies all of an offer, or leaves the target as it was.
    ///
    /// # Safety
    /// The target is writable host memory.
    pub unsafe fn copy(&self, offer: OfferId, target: &SgList, owner: &OwnerMemory) -> bool {
        let Some((Entry { address, len_bytes, segment }, seq)) = self.entries.read(offer.0) else {
            return false;
        };
        if len_bytes != target.len() || len_bytes > OFFER_BYTES_MAX {
            return false;
        }
        // Offers tend to be read in the order in which they were made.
        self.entries.warm(offer.0.wrapping_add(1));
        let mut memory = SmallVec::<[u8; STACKED_BYTES_MAX]>::new();
        memory.reserve_exact(len_bytes as usize);
        let bounce = memory.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the bounce buffer has room for the run, and one that is located lies in a mapping.
        unsafe {
            if let Some(segment) = segment {
                let Some(mapped) = owner.segments.locate(segment, address, len_bytes) else { return false };
                copy::contiguous(mapped, bounce, len_bytes);
            } else if !owner.process.read_run(address, bounce, len_bytes) {
                return false;
            }
        }
        let is_sound = self.entries.is_current(seq)
            && clock_ns().saturating_add(self.lead_ns) < self.entries.deadline().load(Ordering::Relaxed);
        let bounce = SgList::contiguous(bounce, len_bytes);
        if is_sound {
            // SAFETY: the bounce buffer has been filled, and the caller vouches for the target.
            unsafe { copy::run(bounce.steps(0..len_bytes, target, 0), Stores::Cached) };
        }
        is_sound
    }
}
