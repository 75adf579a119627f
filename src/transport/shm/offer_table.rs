//! The owner's side of the table from which readers on its machine learn where an offer lies, with no message.
//!
//! The owner removes an entry before it lets go of the memory. So an entry that is still current after the copy is as
//! good as the owner's verdict. To let readers in flight finish, the owner first only closes the entry to new ones, and
//! **holds** the offer while a [hazard](super::hazards) names it. `claims` is the reader's side.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::hazards::HazardPage;
use crate::error::Result;
use crate::id::{OfferId, SegmentId};
use crate::layout::DESCRIBED_ITEMS_MAX;
use crate::memory::words::{capacity, fence};
use crate::memory::{SeqlockTable, View};
use crate::os::Fd;
use crate::os::thread::lock;
use crate::wire::directory::{Found, WholeOffer, key_tag};

/// It has entries by offer id, and by key for the readers that name this peer as their source.
pub(crate) type Entries = SeqlockTable<{ capacity(131_072) }, 8, { capacity(1 << 19) }>;

/// What a reader owes an owner for reading an offer unasked.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// Like a grant, the entry counts only under the owner's lease, since `delete` waits for no owner without one.
    pub needs_lease: bool,
    pub counts_uses: bool,
}

/// An offer's entry is this, and then the description of its view.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub terms: Terms,
    /// An address alone may also lie in a freed segment that the reader still has mapped.
    pub segments: SmallVec<[SegmentId; 1]>,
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

    fn put(&self, tag: u64, entry: &impl Serialize) {
        if self.entries.is_crowded() {
            self.entries.grow();
        }
        self.entries.insert(tag, entry);
    }

    /// Does nothing for device memory. The view must stay unchanged until `remove`.
    pub fn insert(&self, offer: OfferId, view: &View, terms: Terms) {
        if let Some(description) = view.layout().describe(DESCRIBED_ITEMS_MAX) {
            let segments = view.segments().iter().map(|segment| segment.id).collect();
            self.put(offer.0, &(Entry { terms, segments }, description));
        }
    }

    /// [`Self::insert`] for an offer that a reader has had to ask for, in case it has been pushed out.
    pub fn restore(&self, offer: OfferId, view: &View, terms: Terms) {
        // A reader that claimed a held offer by a new entry would not say when it is done.
        let is_held = lock(&self.readers).held.contains(&offer);
        if !is_held && self.entries.read_with(offer.0, |_| Some(())).is_none() {
            self.insert(offer, view, terms);
        }
    }

    /// Sets or removes the answer for a key, which must not depend on who asks.
    pub fn set_answer(&self, key: &str, found: Option<&Found>) {
        match found.and_then(WholeOffer::of) {
            Some(offer) => self.put(key_tag(key), &(key, offer)),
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

    /// Closes the offers to new readers, and returns those that readers are copying and that were not held yet. Each is held
    /// until [`Self::take_released`] returns it.
    pub fn recall(&self, offers: &[OfferId]) -> Vec<OfferId> {
        offers.iter().for_each(|offer| self.entries.close(offer.0));
        let Readers { pages, held, .. } = &mut *lock(&self.readers);
        let in_flight = in_flight(pages);
        let is_new = |offer: &OfferId| in_flight.contains(offer) && held.insert(*offer);
        let newly_held = offers.iter().copied().filter(is_new).collect();
        // A reader whose link has closed may be copying one of the others, unwatched.
        offers.iter().filter(|offer| !held.contains(offer)).for_each(|&offer| self.remove(offer));
        newly_held
    }

    /// Removes and returns the held offers that nobody is copying any more.
    pub fn take_released(&self) -> Vec<OfferId> {
        let Readers { pages, held, .. } = &mut *lock(&self.readers);
        let in_flight = in_flight(if held.is_empty() { &[] } else { pages });
        held.extract_if(|offer| !in_flight.contains(offer)).inspect(|&offer| self.remove(offer)).collect()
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

/// A reader that sets a hazard after this call finds that the entries which were closed before it are missing.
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

#[cfg(test)]
mod tests {
    use super::super::claims::Claims;
    use super::super::one_sided::OwnerMemory;
    use super::super::readv::Process;
    use super::*;
    use crate::DType;
    use crate::id::ReadId;
    use crate::layout::Selection;

    const OFFER: OfferId = OfferId(7);

    struct Reader {
        claims: Claims,
        watched: Option<WatchedReader>,
    }

    impl Reader {
        fn claims(&mut self, read: u64) -> bool {
            static COOKIE: u64 = 7;
            let process =
                Process::probe(Some(std::process::id() as _), (&raw const COOKIE).addr() as u64, COOKIE);
            let owner = OwnerMemory {
                segments: Arc::default(),
                process: Arc::new(process),
                copied_bytes: Arc::default(),
            };
            self.claims.claim(ReadId(read), &mut [(OFFER, &Selection::All, 8)].into_iter(), &owner)[0]
                .is_some()
        }
    }

    fn offered() -> (Arc<OfferTable>, View, [Reader; 2]) {
        let (table, view) =
            (Arc::new(OfferTable::new().unwrap()), View::from_bytes([1; 8], DType::U8, &[8]).unwrap());
        table.insert(OFFER, &view, Terms::default());
        let readers = [(); 2].map(|()| {
            let (watched, hazards) = table.admit().unwrap();
            Reader { claims: Claims::open(&table.memory, &hazards, 0).unwrap(), watched: Some(watched) }
        });
        (table, view, readers)
    }

    #[test]
    fn a_recalled_offer_is_held_for_the_reader_in_flight_and_closed_to_others() {
        let (table, view, [mut early, mut late]) = offered();
        assert!(early.claims(1));
        assert_eq!(table.recall(&[OFFER]), [OFFER]);
        table.restore(OFFER, &view, Terms::default());
        assert!(!late.claims(1) && table.take_released().is_empty());
        assert!(early.claims.stands(ReadId(1)) && early.claims.release(ReadId(1), true));
        assert_eq!((table.take_released(), table.read_bytes()), (vec![OFFER], 8));
    }

    #[test]
    fn a_claim_falls_before_the_memory_goes_although_its_reader_is_not_watched() {
        for is_dropped_first in [false, true] {
            let (table, _view, [mut reader, _]) = offered();
            assert!(reader.claims(1));
            reader.watched.take_if(|_| is_dropped_first);
            let held = table.recall(&[OFFER]);
            reader.watched = None;
            assert_eq!((held.is_empty(), table.take_released()), (is_dropped_first, held));
            assert!(!reader.claims.stands(ReadId(1)));
        }
    }
}
