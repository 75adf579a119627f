//! A reader's side of an owner's [offer table](super::offer_table).
//!
//! A **claim** stands in for the grants of a read: where each piece lies, with a hazard set for it.

use std::ops::Range;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::READV_RUN_BYTES_MIN;
use super::hazards::{HAZARDS_MAX, HazardPage};
use super::offer_table::{Entries, Entry, clock_ns, key_tag};
use super::one_sided::OwnerMemory;
use crate::error::Result;
use crate::id::{OfferId, ReadId};
use crate::layout::{Selection, SgList};
use crate::limits::SMALL_BYTES_MAX;
use crate::memory::EntrySeq;
use crate::memory::copy::{self, Stores, with_staging};
use crate::os::Fd;
use crate::wire::directory::Found;
use crate::wire::message::Exposure;

/// `process_vm_readv` takes this many short runs in the time that it takes to get the ring going.
const SHORT_RUNS_MAX: u64 = 1024;

const _: () = assert!(SMALL_BYTES_MAX <= copy::STAGING_BYTES);

struct Claim {
    read: ReadId,
    hazards: Range<usize>,
    entries: SmallVec<[EntrySeq; 1]>,
}

/// What one attempt to claim has left.
struct Allowance {
    short_runs: u64,
    /// `None` until an entry needs it.
    has_lease: Option<bool>,
}

pub(super) struct Claims {
    entries: Entries,
    page: HazardPage,
    /// How far the owner's clock is ahead of this one.
    lead_ns: u64,
    /// In the order of their hazards.
    claims: Vec<Claim>,
}

impl Claims {
    /// `owner_clock_ns` is what the owner's clock has just shown.
    pub fn open(table: &Fd, hazards: &Fd, owner_clock_ns: u64) -> Result<Self> {
        let (entries, page) = (Entries::open(table)?, HazardPage::open(hazards)?);
        Ok(Self { entries, page, lead_ns: owner_clock_ns.saturating_sub(clock_ns()), claims: Vec::new() })
    }

    pub fn find(&self, key: &str) -> Option<Found> {
        let decode = |entry: &[u8]| {
            let (named, found): (&[u8], Found) = postcard::from_bytes(entry).ok()?;
            (named == key.as_bytes()).then_some(found)
        };
        self.entries.read_with(key_tag(key), decode).map(|read| read.0)
    }

    /// Where a piece lies, if this reader can copy it from there.
    fn locate(
        &self,
        (offer, selection, len_bytes): (OfferId, &Selection, u64),
        owner: &OwnerMemory,
        left: &mut Allowance,
    ) -> Option<(Exposure, EntrySeq)> {
        // Offers tend to be read in the order in which they were made.
        self.entries.warm(offer.0.wrapping_add(1));
        let (Entry { terms, segments, view }, seq) = self.entries.read(offer.0)?;
        let has_lease =
            || clock_ns().saturating_add(self.lead_ns) < self.entries.deadline().load(Ordering::Relaxed);
        let is_reached = match &segments[..] {
            [] => owner.process.is_readable(),
            segments => segments.iter().all(|&id| owner.segments.contains(id)),
        };
        if !is_reached || (terms.needs_lease && !*left.has_lease.get_or_insert_with(has_lease)) {
            return None;
        }
        let source = view.select(selection).filter(|source| source.len() == len_bytes && len_bytes > 0)?;
        if segments.is_empty() && source.run_bytes() < READV_RUN_BYTES_MIN {
            left.short_runs = left.short_runs.checked_sub(len_bytes / source.run_bytes())?;
        }
        let exposure =
            if segments.is_empty() { Exposure::Unmapped(source) } else { Exposure::Mapped(source) };
        (!terms.counts_uses || self.page.add_use(offer)).then_some((exposure, seq))
    }

    /// The first free hazard of so many, and the position of a claim that has them.
    fn find_room(&self, count: usize) -> Option<(usize, usize)> {
        let starts = [0].into_iter().chain(self.claims.iter().map(|claim| claim.hazards.end));
        let ends = self.claims.iter().map(|claim| claim.hazards.start).chain([HAZARDS_MAX]);
        starts
            .zip(ends)
            .zip(0..)
            .find(|((start, end), _)| end - start >= count)
            .map(|((start, _), at)| (start, at))
    }

    fn hazards_end(&self) -> usize {
        self.claims.last().map_or(0, |claim| claim.hazards.end)
    }

    /// See [`SharedMemoryReader::claim`](crate::transport::SharedMemoryReader::claim).
    pub fn claim(
        &mut self,
        read: ReadId,
        pieces: &mut dyn ExactSizeIterator<Item = (OfferId, &Selection, u64)>,
        owner: &OwnerMemory,
    ) -> Vec<Option<Exposure>> {
        let Some((first, position)) = self.find_room(pieces.len()) else {
            return pieces.map(|_| None).collect();
        };
        let mut left = Allowance { short_runs: SHORT_RUNS_MAX, has_lease: None };
        let (mut offers, mut entries, mut len_bytes) = (SmallVec::<[_; 1]>::new(), SmallVec::new(), 0);
        let locate = |piece: (OfferId, _, u64)| {
            let (exposure, seq) = self.locate(piece, owner, &mut left)?;
            offers.push(piece.0);
            entries.push(seq);
            len_bytes += piece.2;
            Some(exposure)
        };
        let mut located: Vec<_> = pieces.map(locate).collect();
        if offers.is_empty() {
            return located;
        }
        self.claims.insert(position, Claim { read, hazards: first..first + offers.len(), entries });
        self.page.set(first, offers.into_iter(), self.hazards_end());
        match self.stands(read) {
            true => self.page.count_read(len_bytes),
            // The owner may not have seen the hazards. They stay until the read has ended in the usual way.
            false => located.fill_with(|| None),
        }
        located
    }

    fn is_current(&self, claim: &Claim) -> bool {
        claim.entries.iter().all(|&seq| self.entries.is_current(seq))
    }

    pub fn stands(&self, read: ReadId) -> bool {
        self.claims.iter().find(|claim| claim.read == read).is_some_and(|claim| self.is_current(claim))
    }

    /// True if the owner may be holding an offer for it.
    pub fn release(&mut self, read: ReadId) -> bool {
        let Some(position) = self.claims.iter().position(|claim| claim.read == read) else { return false };
        let claim = self.claims.remove(position);
        self.page.unset(claim.hazards.clone(), self.hazards_end());
        !self.is_current(&claim)
    }

    /// Copies all of a small offer through a bounce buffer, and so needs no hazard. False leaves the target as it was.
    ///
    /// # Safety
    /// The target is writable host memory.
    pub unsafe fn copy(&self, offer: OfferId, target: &SgList, owner: &OwnerMemory) -> bool {
        let (len, mut left) = (target.len(), Allowance { short_runs: SHORT_RUNS_MAX, has_lease: None });
        let located =
            (len <= SMALL_BYTES_MAX).then(|| self.locate((offer, &Selection::All, len), owner, &mut left));
        let Some((source, seq)) = located.flatten() else { return false };
        with_staging(|address| {
            let bounce = SgList::contiguous(address, len);
            // SAFETY: the staging buffer has room for a small offer.
            let is_copied =
                unsafe { owner.copy(&source, &bounce, 0..len, 0) }.is_ok() && self.entries.is_current(seq);
            if is_copied {
                // SAFETY: the bounce buffer has been filled, and the caller vouches for the target.
                unsafe { copy::run(bounce.steps(0..len, target, 0), Stores::Cached) };
                self.page.count_read(len);
            }
            is_copied
        })
    }
}
