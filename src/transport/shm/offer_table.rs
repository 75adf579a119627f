//! The owner's side of the table from which readers on its machine learn where an offer lies, with no message.
//!
//! The owner removes an entry before it lets go of the memory. So an entry that is still current after the copy is as
//! good as the owner's verdict. To let readers in flight finish, the owner **holds** the offers that their
//! [hazards](super::hazards) name. `claims` is the reader's side.

use std::hash::BuildHasher;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashSet};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::hazards::HazardPage;
use crate::error::Result;
use crate::id::{OfferId, SegmentId};
use crate::layout::Description;
use crate::memory::{SeqlockTable, View};
use crate::os::Fd;
use crate::os::thread::lock;
use crate::wire::directory::Found;

/// The grids and block ids of a view whose description is worth making before anyone asks.
const DESCRIBED_ITEMS_MAX: usize = 1 << 16;

/// It has entries by offer id, and by key for the readers that name this peer as their source.
pub(crate) type Entries = SeqlockTable<32_768, 8, { 1 << 19 }>;

/// What a reader owes an owner for reading an offer unasked.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// Like a grant, the entry counts only under the owner's lease, since `delete` waits for no owner without one.
    pub needs_lease: bool,
    pub counts_uses: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub terms: Terms,
    /// An address alone may also lie in a freed segment that the reader still has mapped.
    pub segments: SmallVec<[SegmentId; 1]>,
    pub view: Description,
}

/// No offer's id has the highest bit.
pub(super) fn key_tag(key: &str) -> u64 {
    FxBuildHasher.hash_one(key) | 1 << 63
}

pub(super) fn clock_ns() -> u64 {
    crate::os::boot::uptime().as_nanos() as u64
}

#[derive(Debug, Default)]
struct Readers {
    pages: Vec<Arc<HazardPage>>,
    held: FxHashSet<OfferId>,
    /// What the readers that have left had read.
    read_bytes: u64,
}

/// One for all of an owner's readers. The engine's lock keeps apart the callers that change its entries.
#[derive(Debug)]
pub(crate) struct OfferTable {
    entries: Entries,
    pub(super) memory: Arc<Fd>,
    readers: Mutex<Readers>,
}

impl OfferTable {
    pub fn new() -> Result<Self> {
        let (entries, memory) = Entries::create()?;
        Ok(Self { entries, memory: Arc::new(memory), readers: Mutex::default() })
    }

    /// Does nothing for device memory. The view must stay unchanged until `remove`.
    pub fn insert(&self, offer: OfferId, view: &View, terms: Terms) {
        if let Some(description) = view.layout().describe(DESCRIBED_ITEMS_MAX) {
            let segments = view.segments().iter().map(|segment| segment.id).collect();
            self.entries.insert(offer.0, &Entry { terms, segments, view: description });
        }
    }

    /// [`Self::insert`] for an offer that a reader has had to ask for, in case it has been pushed out.
    pub fn restore(&self, offer: OfferId, view: &View, terms: Terms) {
        if self.entries.read_with(offer.0, |_| Some(())).is_none() {
            self.insert(offer, view, terms);
        }
    }

    /// Sets or removes the answer for a key, which must not depend on who asks.
    pub fn set_answer(&self, key: &str, found: Option<&Found>) {
        match found {
            Some(found) => self.entries.insert(key_tag(key), &(key, found)),
            None => self.entries.remove(key_tag(key)),
        }
    }

    /// The entries that need a lease count until this time of [`uptime`](crate::os::boot::uptime).
    pub fn set_lease_end(&self, end: Duration) {
        self.entries.deadline().store(end.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::SeqCst);
    }

    /// Readers in flight then ask whether the offer still stands.
    pub fn remove(&self, offer: OfferId) {
        self.entries.remove(offer.0);
    }

    pub fn clear(&self) {
        self.entries.clear();
    }

    /// Removes the offers, and returns those that readers are copying and that were not held yet. Each is held
    /// until [`Self::take_released`] returns it.
    pub fn recall(&self, offers: &[OfferId]) -> Vec<OfferId> {
        offers.iter().for_each(|&offer| self.remove(offer));
        let Readers { pages, held, .. } = &mut *lock(&self.readers);
        let in_flight = in_flight(pages);
        offers.iter().copied().filter(|offer| in_flight.contains(offer) && held.insert(*offer)).collect()
    }

    /// The held offers that nobody is copying any more.
    pub fn take_released(&self) -> Vec<OfferId> {
        let Readers { pages, held, .. } = &mut *lock(&self.readers);
        let in_flight = in_flight(if held.is_empty() { &[] } else { pages });
        held.extract_if(|offer| !in_flight.contains(offer)).collect()
    }

    /// Calls `each` for every read since the last call of the offers that count their uses.
    pub fn take_uses(&self, mut each: impl FnMut(OfferId)) {
        lock(&self.readers).pages.iter().for_each(|page| page.take_uses(&mut each));
    }

    /// The bytes that readers say they have read unasked.
    pub fn read_bytes(&self) -> u64 {
        let readers = lock(&self.readers);
        readers.pages.iter().map(|page| page.read_bytes()).fold(readers.read_bytes, u64::saturating_add)
    }

    /// Watches a new reader, and returns the descriptor of its hazards.
    pub(super) fn admit(self: &Arc<Self>) -> Result<(WatchedReader, Fd)> {
        let (page, memory) = HazardPage::create()?;
        let page = Arc::new(page);
        lock(&self.readers).pages.push(Arc::clone(&page));
        Ok((WatchedReader { table: Arc::clone(self), page }, memory))
    }
}

/// A reader that sets a hazard after this call finds that the entries which were removed before it are gone.
fn in_flight(pages: &[Arc<HazardPage>]) -> FxHashSet<OfferId> {
    fence(Ordering::SeqCst);
    let offers = pages.iter().flat_map(|page| page.offers()).collect();
    fence(Ordering::Acquire);
    offers
}

/// One reader's hazards, which count until this drops.
pub(super) struct WatchedReader {
    table: Arc<OfferTable>,
    page: Arc<HazardPage>,
}

impl WatchedReader {
    /// The held offers that it is copying.
    pub fn held(&self) -> Vec<OfferId> {
        let Readers { held, .. } = &*lock(&self.table.readers);
        if held.is_empty() { Vec::new() } else { self.page.offers().filter(|id| held.contains(id)).collect() }
    }
}

impl Drop for WatchedReader {
    fn drop(&mut self) {
        let mut readers = lock(&self.table.readers);
        readers.pages.retain(|page| !Arc::ptr_eq(page, &self.page));
        readers.read_bytes = readers.read_bytes.saturating_add(self.page.read_bytes());
    }
}
