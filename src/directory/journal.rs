//! The journal: the tombstones that owners have missed, kept by carriers for the next leader.
//!
//! The carriers are a few members, or else the election. A removal that an owner has not confirmed is
//! answered only once every carrier has its tombstone. While nobody is away, nothing is written.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::tombstones::Tombstones;
use super::{Directory, RETURN_WITHIN, Removal, Timer};
use crate::id::PeerId;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::wire::directory::{JournalCopy, JournalHeader, JournalPage, Reply, TOMBSTONES_MAX, Tombstone};

/// The carriers among the peers that stand for nodes, and among the others.
const NODE_CARRIERS: usize = 3;
const PEER_CARRIERS: usize = 2;
const CARRIERS_MAX: usize = 8;
/// An election stores each write apart, and the next leader reads them all. So after this many, and one more
/// for each so many tombstones, it gets a snapshot.
const WRITES_MIN: usize = 256;
const TOMBSTONES_PER_WRITE: usize = 64;

/// An election that carries the journal.
#[derive(Debug, Default)]
struct Election {
    /// The last write that the election has confirmed.
    serial: u64,
    unsent: VecDeque<JournalPage>,
    /// Writes since the last snapshot.
    writes: usize,
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    pub header: JournalHeader,
    /// This leader's first stamp.
    pub floor: u64,
    pub tombstones: Tombstones,
    /// What the next write adds, if one is due.
    unwritten: Option<Vec<Tombstone>>,
    /// The next write is a snapshot.
    starts_afresh: bool,
    /// Tombstones in the last snapshot and since.
    written: usize,
    /// Every removal waits for this write, which has raised the horizon; 0 once the carriers have it.
    barrier: u64,
    is_sweep_due: bool,
    /// With the last write that each has confirmed. One that has lost its lease stays until its promise ends.
    carriers: BTreeMap<PeerId, u64>,
    /// Admitted members with a lease, by whether they stand for a node.
    candidates: BTreeSet<(bool, PeerId)>,
    /// Whether to look for carriers when this turn ends.
    pub has_vacancy: bool,
    election: Option<Election>,
}

impl Journal {
    pub fn new(is_carried_by_election: bool) -> Self {
        Self { election: is_carried_by_election.then(Election::default), ..Self::default() }
    }

    /// What an owner has heard of, if it has missed nothing of any earlier leader.
    pub fn before_floor(&self) -> u64 {
        self.floor.saturating_sub(1)
    }

    /// Whether the journal vouches for owners that this leader has never seen, and so records every change.
    pub fn covers_unseen(&self) -> bool {
        self.header.horizon < self.floor
    }

    /// The write that will hold all that has been recorded so far.
    pub fn due(&self) -> u64 {
        self.header.serial + u64::from(self.unwritten.is_some())
    }

    /// The last write that every carrier has.
    pub fn carried(&self) -> u64 {
        let election = self.election.as_ref().map(|election| election.serial);
        self.carriers.values().copied().chain(election).fold(self.header.serial, u64::min)
    }

    /// Whether the next leader would learn of this one from the election.
    pub fn is_begun(&self) -> bool {
        self.election.as_ref().is_none_or(|election| election.serial > 0)
    }

    pub fn carriers(&self) -> impl Iterator<Item = PeerId> {
        self.carriers.keys().copied()
    }

    pub fn has_carrier(&self, peer: PeerId) -> bool {
        self.carriers.contains_key(&peer)
    }

    /// The promise to a member has ended. If it has returned, it may be chosen again.
    pub fn drop_carrier(&mut self, peer: PeerId) {
        self.carriers.remove(&peer);
        self.has_vacancy = true;
    }

    pub fn drop_candidate(&mut self, peer: PeerId) {
        self.candidates.remove(&(true, peer));
        self.candidates.remove(&(false, peer));
    }

    pub fn confirm(&mut self, carrier: PeerId, serial: u64) {
        self.carriers.entry(carrier).and_modify(|confirmed| *confirmed = serial.max(*confirmed));
    }

    /// Stops vouching for the owners that have not heard of this stamp.
    pub fn raise_horizon(&mut self, stamp: u64) {
        if stamp > self.header.horizon {
            self.header.horizon = stamp;
            self.unwritten.get_or_insert_default();
            self.barrier = self.due();
        }
    }

    /// Raises the horizon, and drops the tombstones that no owner past it could need.
    pub fn forget_until(&mut self, stamp: u64) {
        self.raise_horizon(stamp);
        self.tombstones.drop_until(self.header.horizon);
        self.start_afresh();
    }

    fn start_afresh(&mut self) {
        (self.unwritten, self.starts_afresh) = (Some(Vec::new()), true);
        self.written = self.tombstones.iter().count();
    }

    fn snapshot(&self) -> Vec<JournalPage> {
        JournalPage::fill(self.header, true, &self.tombstones.iter().cloned().collect::<Vec<_>>())
    }
}

impl Directory {
    /// Goes on with an earlier leader's journal, or begins a `lineage` if that is empty. Stamps ascend from `floor`.
    pub(super) fn begin_journal(&mut self, inherited: JournalCopy, lineage: u64, floor: u64) {
        let (journal, incarnation) = (&mut self.journal, self.recovery.incarnation);
        let fresh = JournalHeader { lineage, horizon: floor.saturating_sub(1), ..JournalHeader::default() };
        let header = inherited.header().unwrap_or(fresh);
        journal.header = JournalHeader { incarnation, serial: 0, stamp: floor, ..header };
        journal.floor = floor;
        for tombstone in inherited.into_tombstones() {
            journal.tombstones.insert(tombstone);
        }
        journal.start_afresh();
        self.catalog.last_stamp = floor;
    }

    /// Records a change for the owners of earlier leaders that are still away, whatever they hold.
    pub(super) fn tombstone_for_unseen(&mut self, removal: &mut Removal, make: impl Fn(u64) -> Tombstone) {
        let journal = &self.journal;
        removal.needs_journal |= journal.covers_unseen() || journal.barrier > 0;
        if journal.covers_unseen() {
            self.add_tombstone(make(journal.floor));
        }
    }

    pub(super) fn add_tombstone(&mut self, tombstone: Tombstone) {
        #[cfg(test)]
        if crate::testing::planted::Bug::NoTombstone.is_planted() {
            return;
        }
        let journal = &mut self.journal;
        if journal.written >= TOMBSTONES_MAX {
            tracing::warn!("too much has changed for the owners that are away to return to another leader");
            journal.forget_until(self.catalog.next_stamp());
        } else if let Some(added) = journal.tombstones.insert(tombstone) {
            journal.written += 1;
            journal.unwritten.get_or_insert_default().push(added);
        }
    }

    /// Whether the member has every write so far, or will have before any later reply.
    pub(super) fn is_carrying(&self, peer: PeerId) -> bool {
        self.journal.has_carrier(peer) && !self.absences.has_promise(peer)
    }

    /// An admitted member has a lease, or has turned out to stand for a node.
    ///
    /// It says so only after it was admitted. If it was then chosen as a peer, it carries on as a node.
    pub(super) fn add_candidate(&mut self, peer: PeerId) {
        let journal = &mut self.journal;
        if journal.election.is_none() {
            journal.drop_candidate(peer);
            journal.candidates.insert((self.cluster.outlives_leader(peer), peer));
            journal.has_vacancy = true;
            self.recruit_carriers();
        }
    }

    fn recruit_carriers(&mut self) {
        if !std::mem::take(&mut self.journal.has_vacancy) {
            return;
        }
        for (is_node, wanted) in [(true, NODE_CARRIERS), (false, PEER_CARRIERS)] {
            let Journal { carriers, candidates, .. } = &self.journal;
            let serving = carriers.keys().filter(|&&peer| candidates.contains(&(is_node, peer))).count();
            let of_kind = candidates.range((is_node, PeerId(0))..=(is_node, PeerId(u64::MAX)));
            let is_free = |peer: &PeerId| !carriers.contains_key(peer) && !self.absences.has_promise(*peer);
            let free = of_kind.map(|candidate| candidate.1).filter(is_free);
            // Most newcomers are commands that leave at once. A long journal goes to one only for want of a carrier.
            let takes_newcomers = is_node || carriers.is_empty() || self.journal.written <= MESSAGE_ITEMS_MAX;
            let mut next_due = Duration::MAX;
            let steady = free.filter(|peer| {
                let due = self.members.get(peer).map_or(Duration::ZERO, |member| member.newcomer_until);
                let is_steady = takes_newcomers || due <= self.now;
                if !is_steady {
                    next_due = next_due.min(due);
                }
                is_steady
            });
            let room = CARRIERS_MAX.saturating_sub(carriers.len());
            let chosen: Vec<_> = steady.take(wanted.saturating_sub(serving).min(room)).collect();
            self.timers.extend((next_due < Duration::MAX).then_some((next_due, Timer::Recruit)));
            for peer in chosen {
                let carried = self.journal.carried();
                self.journal.carriers.insert(peer, carried);
                let pages = self.journal.snapshot().into_iter();
                self.outbox.extend(pages.map(|page| (peer, Reply::Journal(Box::new(page)))));
                self.tell_digest(peer);
            }
        }
    }

    /// Ends each turn: sends the carriers what the turn has added.
    pub(super) fn write_journal(&mut self) {
        if let Some(added) = self.journal.unwritten.take() {
            let journal = &mut self.journal;
            journal.header.serial += 1;
            journal.header.stamp = self.catalog.last_stamp;
            if let Some(election) = &mut journal.election {
                journal.starts_afresh |=
                    election.writes > WRITES_MIN + journal.written / TOMBSTONES_PER_WRITE;
                election.writes = if journal.starts_afresh { 0 } else { election.writes + 1 };
            }
            let pages = match std::mem::take(&mut journal.starts_afresh) {
                true => journal.snapshot(),
                false => JournalPage::fill(journal.header, false, &added),
            };
            for carrier in journal.carriers().filter(|&carrier| !self.absences.has_promise(carrier)) {
                self.outbox.extend(pages.iter().map(|page| (carrier, Reply::Journal(page.clone().into()))));
            }
            let has_more =
                journal.covers_unseen() || !journal.tombstones.is_empty() || !pages[0].begins_snapshot;
            if has_more && !std::mem::replace(&mut journal.is_sweep_due, true) {
                let due = self.now.saturating_add(RETURN_WITHIN);
                self.timers.insert((due, Timer::Sweep(journal.header.stamp)));
            }
            if let Some(election) = &mut journal.election {
                election.unsent.extend(pages);
            }
        }
        self.recruit_carriers();
        if self.journal.barrier > 0 && self.journal.carried() >= self.journal.barrier {
            self.journal.barrier = 0;
        }
    }

    /// An owner that has yet to hear of this stamp has been away for too long.
    pub(super) fn sweep_journal(&mut self, stamp: u64) {
        self.journal.is_sweep_due = false;
        self.journal.forget_until(stamp);
    }

    /// The next page for the election to store.
    pub fn poll_page(&mut self) -> Option<JournalPage> {
        self.journal.election.as_mut()?.unsent.pop_front()
    }

    /// The election has stored every page up to the end of this write.
    pub fn handle_stored(&mut self, now: Duration, serial: u64) {
        self.set_time(now);
        if let Some(election) = &mut self.journal.election {
            election.serial = serial.max(election.serial);
        }
        self.end_turn();
    }
}
