//! Small offers that a reader on the same machine copies without a message.
//!
//! The owner posts where an offer's bytes are, and takes that down before it lets go of them. So a
//! notice that still stands after the copy is as good as the owner's verdict. Like a grant, it counts only
//! under the owner's lease, since a `delete` does not wait for an owner that has none.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::mapped::Mapped;
use super::readv::Process;
use crate::error::Result;
use crate::id::{OfferId, SegmentId};
use crate::layout::SgList;
use crate::memory::copy::{self, Stores};
use crate::memory::{SeqlockTable, View};
use crate::os::Fd;

const SHOWN_BYTES_MAX: u64 = 64 << 10;
/// A longer draft is allocated.
const STACKED_BYTES_MAX: usize = 4096;

type Offers = SeqlockTable<16_384, 8>;

#[derive(Serialize, Deserialize)]
struct Notice {
    address: u64,
    len_bytes: u64,
    /// Its addresses may be those of a freed segment that the reader still has mapped.
    segment: Option<SegmentId>,
}

/// The owner's end, for all of its readers. The engine's lock keeps its callers apart.
#[derive(Debug)]
pub(crate) struct OfferTable {
    board: Offers,
    pub(super) memory: Arc<Fd>,
}

impl OfferTable {
    pub fn new() -> Result<Self> {
        let (board, memory) = Offers::create()?;
        Ok(Self { board, memory: Arc::new(memory) })
    }

    /// Does nothing unless the view is one short run of host memory. It must stay unchanged until `remove`.
    pub fn insert(&self, offer: OfferId, view: &View) {
        if view.len_bytes() <= SHOWN_BYTES_MAX
            && view.device().is_host()
            && let Some((address, len_bytes)) = view.layout().sg_list().single_run()
            && let segments @ ([] | [_]) = view.segments()
        {
            let segment = segments.first().map(|segment| segment.id);
            self.board.insert(offer.0, &Notice { address, len_bytes, segment });
        }
    }

    /// Readers trust the notices until then; without an end, for ever.
    pub fn set_lease_end(&self, end: Option<Instant>) {
        let now_ns = clock_ns();
        let left = end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
        let deadline_ns = now_ns.saturating_add(left.as_nanos().try_into().unwrap_or(u64::MAX));
        self.board.deadline().store(deadline_ns, Ordering::SeqCst);
    }

    pub fn remove(&self, offer: OfferId) {
        self.board.remove(offer.0);
    }

    pub fn clear(&self) {
        self.board.clear();
    }
}

pub(super) fn clock_ns() -> u64 {
    crate::os::boot::uptime().as_nanos() as u64
}

/// A reader's end.
pub(super) struct Window {
    board: Offers,
    /// How far the owner's clock is ahead of this one.
    lead_ns: u64,
}

impl Window {
    /// `owner_clock_ns` is what the owner's clock has just shown.
    pub fn open(memory: &Fd, owner_clock_ns: u64) -> Result<Self> {
        Ok(Self { board: Offers::open(memory)?, lead_ns: owner_clock_ns.saturating_sub(clock_ns()) })
    }

    /// Copies all of an offer, or leaves the target as it was.
    ///
    /// # Safety
    /// The target is writable host memory.
    pub unsafe fn copy(&self, offer: OfferId, target: &SgList, mapped: &Mapped, owner: &Process) -> bool {
        let Some((Notice { address, len_bytes, segment }, stamp)) = self.board.read(offer.0) else {
            return false;
        };
        if len_bytes != target.len() || len_bytes > SHOWN_BYTES_MAX {
            return false;
        }
        // Offers tend to be read in the order in which they were made.
        self.board.warm(offer.0.wrapping_add(1));
        let mut memory = SmallVec::<[u8; STACKED_BYTES_MAX]>::new();
        memory.reserve_exact(len_bytes as usize);
        let draft = memory.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the draft has room for the run, and one that is located lies in a mapping.
        let is_drafted = unsafe {
            match segment {
                Some(segment) => mapped
                    .locate(segment, address, len_bytes)
                    .map(|address| copy::contiguous(address, draft, len_bytes))
                    .is_some(),
                None => owner.read_run(address, draft, len_bytes),
            }
        };
        let is_sound = is_drafted
            && self.board.is_current(stamp)
            && clock_ns().saturating_add(self.lead_ns) < self.board.deadline().load(Ordering::Relaxed);
        let draft = SgList::contiguous(draft, len_bytes);
        // SAFETY: the draft has been filled, and the caller vouches for the target.
        is_sound.then(|| unsafe { copy::run(draft.steps(0..len_bytes, target, 0), Stores::Cached) }).is_some()
    }
}
