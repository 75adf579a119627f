//! A reader's side of an owner's [offer table](super::offer_table).
//!
//! A **claim** stands in for the grants of a read: where each piece lies, with a hazard set for it.

use std::ops::Range;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::READV_RUN_BYTES_MIN;
use super::hazards::{HAZARDS_MAX, HazardPage};
use super::offer_table::{Entries, Entry, clock_ns};
use super::one_sided::OwnerMemory;
use crate::error::Result;
use crate::id::{OfferId, ReadId};
use crate::layout::{Description, Selection};
use crate::memory::EntrySeq;
use crate::os::Fd;
use crate::transport::Exposures;
use crate::wire::directory::{Found, WholeOffer, key_tag};
use crate::wire::message::Exposure;

/// `process_vm_readv` takes this many short runs in the time that it takes to get the ring going.
const SHORT_RUNS_MAX: u64 = 1024;

/// How many entries ahead the table is brought into the cache.
const OFFERS_AHEAD: u64 = 4;

struct Claim {
    read: ReadId,
    hazards: Range<usize>,
    entries: SmallVec<[EntrySeq; 1]>,
    len_bytes: u64,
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
        self.entries.read_with(key_tag(key), |entry| WholeOffer::decode(entry, key)).map(|read| read.0.into())
    }

    /// Where a piece lies, if this reader can copy it from there.
    fn locate(
        &self,
        (offer, selection, len_bytes): (OfferId, &Selection, u64),
        owner: &OwnerMemory,
        left: &mut Allowance,
    ) -> Option<(Exposure, EntrySeq)> {
        // Offers tend to be read in the order in which they were made.
        self.entries.warm(offer.0.wrapping_add(OFFERS_AHEAD));
        let decode = |entry: &[u8]| {
            let (entry, view) = postcard::take_from_bytes(entry).ok()?;
            Some((entry, Description::select(view, selection)?))
        };
        let ((Entry { terms, segments }, source), seq) = self.entries.read_with(offer.0, decode)?;
        let has_lease =
            || clock_ns().saturating_add(self.lead_ns) < self.entries.deadline().load(Ordering::Relaxed);
        let is_reached = match &segments[..] {
            [] => owner.process.is_readable(),
            segments => segments.iter().all(|&id| owner.segments.contains(id)),
        };
        if !is_reached || (terms.needs_lease && !*left.has_lease.get_or_insert_with(has_lease)) {
            return None;
        }
        let source = Some(source).filter(|source| source.len() == len_bytes && len_bytes > 0)?;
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
    ) -> Exposures {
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
        let mut located: Exposures = pieces.map(locate).collect();
        if offers.is_empty() {
            return located;
        }
        self.claims
            .insert(position, Claim { read, hazards: first..first + offers.len(), entries, len_bytes });
        self.page.set(first, offers.into_iter(), self.hazards_end());
        if !self.is_open(&self.claims[position]) {
            // The owner may not have seen the hazards. They stay until the read has ended in the usual way.
            self.claims[position].len_bytes = 0;
            located.fill_with(|| None);
        }
        located
    }

    fn is_open(&self, claim: &Claim) -> bool {
        claim.entries.iter().all(|&seq| self.entries.is_open(seq))
    }

    pub fn stands(&self, read: ReadId) -> bool {
        let claim = self.claims.iter().find(|claim| claim.read == read);
        claim.is_some_and(|claim| claim.entries.iter().all(|&seq| self.entries.is_current(seq)))
    }

    /// True if the owner may be holding an offer for it.
    pub fn release(&mut self, read: ReadId, is_copied: bool) -> bool {
        let Some(position) = self.claims.iter().position(|claim| claim.read == read) else { return false };
        let claim = self.claims.remove(position);
        if is_copied {
            self.page.count_read(claim.len_bytes);
        }
        self.page.unset(claim.hazards.clone(), self.hazards_end());
        !self.is_open(&claim)
    }
}
