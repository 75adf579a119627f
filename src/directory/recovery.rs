//! How a leader takes over from an earlier one, whose directory it has to learn from the owners.
//!
//! A leader keeps its owners told of a [`MembershipDigest`] of them all. They bring it to the next one, which
//! thus sees when all are back. Until then, and for about a lease at most, it defers changes and the
//! news that a key is missing. Which of their offers it lists is the job of `admission`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::Wrapping;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::admission::{Admission, Predecessor};
use super::journal::Journal;
use super::{Directory, Timer};
use crate::id::{Key, PeerId};
use crate::limits::BATCH_KEYS_MAX;
use crate::wire::directory::{
    ClusterRequest, Contact, JournalCopy, Keys, ListingReason, MembershipDigest, Reply, Request,
    recovery_period,
};

/// The pause between two digests, for each owner that is told.
const DIGEST_PAUSE: Duration = Duration::from_micros(200);
/// Keys in deferred requests. With more, the owners that are still away are not waited for.
const DEFERRED_KEYS_MAX: usize = 4 * BATCH_KEYS_MAX;
/// Stamps that are left out when the deferral ends, for those of a predecessor that ended during its own.
const STAMPS_SKIPPED: u64 = 1 << 32;

/// How a directory becomes one of a line of leaders.
#[derive(Debug, Default)]
pub(crate) struct Takeover {
    /// Above 0, and above that of every earlier leader.
    pub incarnation: u64,
    /// Changes when the leader's machine, or its network namespace, starts anew.
    pub boot: u64,
    pub predecessor: Predecessor,
    /// Set if the election carries the journal, to what it has of that.
    pub journal: Option<JournalCopy>,
}

/// The requests of one peer that wait until the recovery has ended.
#[derive(Debug, Default)]
struct Deferred {
    requests: Vec<Request>,
    /// The keys that they change. A fetch of one must not overtake them.
    keys: FxHashSet<Key>,
}

#[derive(Debug, Default)]
pub(super) struct Recovery {
    /// 0 for a directory that has no predecessor and no successor.
    pub incarnation: u64,
    since: Duration,
    /// The latest digest that a member has brought.
    awaited: Option<MembershipDigest>,
    /// This leader has inherited a journal, which may vouch for owners although no digest has come.
    pub expects_unseen: bool,
    returned: FxHashSet<PeerId>,
    /// The sum of their ids, and the same by the incarnation that they came from.
    returned_sum: Wrapping<u64>,
    sums: FxHashMap<u64, Wrapping<u64>>,
    /// Whether changes wait for the owners of the last leader.
    pub is_deferring: bool,
    deferred: BTreeMap<PeerId, Deferred>,
    deferred_keys: usize,
    /// Members that have owned something, and those of them that have a lease.
    owners: FxHashSet<PeerId>,
    counted: BTreeSet<PeerId>,
    /// The sum of the counted ids, and the serial of the present digest.
    sum: Wrapping<u64>,
    serial: u64,
    /// The digest that all owners have, and when the next may go out.
    told: u64,
    quiet_until: Duration,
}

impl Recovery {
    pub fn is_owner(&self, peer: PeerId) -> bool {
        self.owners.contains(&peer)
    }

    pub fn has_owners(&self) -> bool {
        !self.counted.is_empty()
    }

    pub fn change_digest(&mut self) {
        self.serial += 1;
    }

    pub fn await_digest(&mut self, digest: MembershipDigest) {
        let age = |digest: &MembershipDigest| (digest.incarnation, digest.serial);
        if self.is_deferring
            && digest.incarnation != self.incarnation
            && self.awaited.as_ref().map(age) < Some(age(&digest))
        {
            self.awaited = Some(digest);
        }
    }

    /// The store of the last leader's own node.
    pub fn predecessors_own(&self) -> Option<&Contact> {
        self.awaited.as_ref()?.own.as_ref()
    }

    /// A member that has brought this digest has been admitted.
    pub fn count_return(&mut self, peer: PeerId, digest: &MembershipDigest) {
        if digest.counts && digest.incarnation != self.incarnation && self.returned.insert(peer) {
            *self.sums.entry(digest.incarnation).or_default() += peer.0;
            self.returned_sum += peer.0;
            self.change_digest();
        }
    }

    /// An owner in the awaited digest is dead.
    pub fn write_off(&mut self, peer: PeerId) {
        if let Some(digest) = self.awaited.clone() {
            self.count_return(peer, &MembershipDigest { counts: true, ..digest });
        }
    }

    /// Whether every owner that had a lease from the last leader is back, but for that leader's own store.
    fn is_complete(&self) -> bool {
        self.awaited.as_ref().is_some_and(|digest| {
            let own = digest.own.as_ref().map(|own| own.peer).filter(|own| !self.returned.contains(own));
            let excused = Wrapping(own.map_or(0, |own| own.0));
            let returned = self.sums.get(&digest.incarnation).copied().unwrap_or_default();
            returned + excused == digest.sum || self.unseen() == excused
        })
    }

    /// The sum of the ids of the earlier leaders' owners that are still away. It is not 0 if that is unknown.
    fn unseen(&self) -> Wrapping<u64> {
        let unknown = Wrapping(self.expects_unseen.into());
        self.awaited.as_ref().map_or(unknown, |digest| digest.sum + digest.absent_sum - self.returned_sum)
    }
}

impl Directory {
    /// Makes the directory one of a line of leaders. One without a predecessor defers nothing.
    pub fn take_over(&mut self, now: Duration, takeover: Takeover) {
        let Takeover { incarnation, boot, predecessor, journal } = takeover;
        self.set_time(now);
        self.recovery = Recovery { incarnation, since: now, is_deferring: true, ..Recovery::default() };
        self.journal = Journal::new(journal.is_some());
        self.admission = Admission::new(predecessor, boot, journal.unwrap_or_default());
        self.catalog.begin_incarnation(incarnation);
        let times = [self.recovery_period(), self.extended_recovery_period(), self.lease];
        self.timers.extend(times.map(|time| (now.saturating_add(time), Timer::Recovery)));
        self.end_turn();
    }

    /// Whether a later leader may take over from this one.
    pub(super) fn is_recoverable(&self) -> bool {
        self.recovery.incarnation != 0
    }

    pub(super) fn recovery_period(&self) -> Duration {
        recovery_period(self.lease)
    }

    /// The recovery period, allowing for what a peer may spend on an elected leader that is frozen.
    pub(super) fn extended_recovery_period(&self) -> Duration {
        let for_frozen = if self.lead_end == Duration::MAX { Duration::ZERO } else { self.lease / 2 };
        self.recovery_period().max(for_frozen)
    }

    pub(super) fn age(&self) -> Duration {
        self.now.saturating_sub(self.recovery.since)
    }

    /// Whether healthy owners may still be on their way, with newer versions than those listed.
    pub(super) fn is_recovering(&self) -> bool {
        self.recovery.is_deferring
            && (self.age() < self.extended_recovery_period() || self.admission.is_behind())
    }

    /// Returns what is to be done of a request now. Each peer's changes keep their order.
    pub(super) fn defer(&mut self, peer: PeerId, request: Request) -> Option<Request> {
        if !self.recovery.is_deferring {
            return Some(request);
        }
        let earlier = self.recovery.deferred.get(&peer);
        let is_changed = |key: &str| earlier.is_some_and(|deferred| deferred.keys.contains(key));
        let is_settled = |&Keys { ref keys, version, .. }: &Keys| {
            let stands = |key| !is_changed(key) && self.catalog.complete_entry(key, version).is_some();
            (version.is_some() || !self.is_recovering()) && keys.iter().all(stands)
        };
        let mut changed = Vec::new();
        let (now, later) = match request {
            Request::Announce { listings } => {
                let (old, new): (Vec<_>, Vec<_>) =
                    listings.into_iter().partition(|listing| listing.reason.is_old());
                // A relay's copy changes nothing, and its fetch waits for the answer.
                let (relayed, new): (Vec<_>, Vec<_>) =
                    new.into_iter().partition(|listing| matches!(listing.reason, ListingReason::Relayed(_)));
                changed.extend(new.iter().map(|listing| Key::clone(&listing.key)));
                (Request::announce([old, relayed].concat()), Request::announce(new))
            }
            Request::Delete(ref keys) | Request::Skip { ref keys, .. } => {
                changed.extend(keys.keys.iter().map(Key::from));
                (None, Some(request))
            }
            Request::Resolve { ref wants, .. } if wants.iter().any(|want| is_changed(&want.key)) => {
                (None, Some(request))
            }
            Request::Exists(ref keys) if is_settled(keys) => (Some(request), None),
            Request::Exists(_)
            | Request::Stat(_)
            | Request::List { .. }
            | Request::Hold { .. }
            | Request::CheckPut { .. }
            | Request::Commit(_)
            | Request::Cluster(ClusterRequest::Place { .. }) => (None, Some(request)),
            // These may concern a deferred request, or an earlier one.
            Request::Retract { .. } | Request::Settle { .. } if earlier.is_some() => {
                (Some(request.clone()), Some(request))
            }
            Request::Cluster(ClusterRequest::Release { .. } | ClusterRequest::Explain { .. })
                if earlier.is_some() =>
            {
                (None, Some(request))
            }
            _ => (Some(request), None),
        };
        if let Some(request) = later {
            self.recovery.deferred_keys += request.weight();
            let deferred = self.recovery.deferred.entry(peer).or_default();
            deferred.keys.extend(changed);
            deferred.requests.push(request);
        }
        now
    }

    /// A member has lost its connection, and with it the answers that it waited for.
    pub(super) fn drop_deferred(&mut self, peer: PeerId) {
        self.recovery.deferred.remove(&peer);
        self.recovery.owners.remove(&peer);
    }

    /// Counts a member in from the request with which it comes to own something.
    pub(super) fn note_owner(&mut self, peer: PeerId, request: &Request) {
        let owns = match request {
            Request::Cluster(ClusterRequest::Place { demand, .. }) => demand.store.is_none(),
            Request::Cluster(ClusterRequest::Enlist(_) | ClusterRequest::Reclaim { .. }) => true,
            Request::Announce { .. } => true,
            // Whoever is in a digest has to be kept told, or the next leader would get this old one.
            Request::Return(state) => state.digest.as_ref().is_some_and(|digest| digest.counts),
            _ => matches!(request, Request::Resume { kept, .. } if !kept.is_empty()),
        };
        if owns && self.is_recoverable() && self.recovery.owners.insert(peer) {
            self.recount(peer);
        }
    }

    /// A member has gained or lost its lease.
    pub(super) fn recount(&mut self, peer: PeerId) {
        let counts = self.has_lease(peer) && self.recovery.is_owner(peer);
        let recovery = &mut self.recovery;
        if counts && recovery.counted.insert(peer) {
            recovery.sum += peer.0;
        } else if !counts && recovery.counted.remove(&peer) {
            recovery.sum -= peer.0;
        } else {
            return;
        }
        recovery.change_digest();
        // An owner has a digest before it owns anything, so the next leader hears of it from somebody.
        if counts {
            self.tell_digest(peer);
        }
    }

    pub(super) fn tell_digest(&mut self, peer: PeerId) {
        let Recovery { incarnation, serial, sum, ref counted, is_deferring: false, .. } = self.recovery
        else {
            return;
        };
        let own =
            self.cluster.own_peer().filter(|own| counted.contains(own)).and_then(|own| self.contact(own));
        let unseen = if self.journal.covers_unseen() { self.recovery.unseen() } else { Wrapping(0) };
        let absent_sum = self.absences.sum + unseen;
        let digest =
            MembershipDigest { incarnation, serial, sum, absent_sum, own, counts: counted.contains(&peer) };
        self.reply(peer, Reply::Digest(Box::new(digest)));
    }

    /// Carries out the deferred requests, once all owners are back or have had their time.
    fn review_deferral(&mut self) {
        let (age, recovery, admission) = (self.age(), &self.recovery, &self.admission);
        let awaits = match recovery.awaited {
            _ if !admission.has_predecessor() => false,
            Some(_) => !recovery.is_complete(),
            None => age < self.extended_recovery_period(),
        };
        let is_patient = age < self.lease && recovery.deferred_keys <= DEFERRED_KEYS_MAX;
        if admission.is_behind() || admission.has_promised(self.now) || (awaits && is_patient) {
            return;
        }
        if admission.has_predecessor() {
            tracing::info!(after = ?age, all_back = !awaits, "the new leader takes changes");
        }
        self.recovery.is_deferring = false;
        self.recovery.change_digest();
        self.catalog.last_stamp = self.catalog.last_stamp.saturating_add(STAMPS_SKIPPED);
        self.review_unseen();
        for (peer, deferred) in std::mem::take(&mut self.recovery.deferred) {
            deferred.requests.into_iter().for_each(|request| self.carry_out(peer, request));
        }
        self.touch_all();
    }

    /// Stops journaling every change, once no owner of an earlier leader is away.
    fn review_unseen(&mut self) {
        if self.journal.covers_unseen() && self.recovery.unseen() == Wrapping(0) {
            self.journal.forget_until(self.journal.floor);
        }
    }

    /// Ends each turn: ends the deferral if it is time, and tells the owners and carriers of a changed digest.
    pub(super) fn review_recovery(&mut self) {
        if self.recovery.is_deferring {
            self.review_admission();
            self.review_deferral();
        } else {
            self.review_unseen();
        }
        let recovery = &mut self.recovery;
        if recovery.is_deferring || recovery.told == recovery.serial {
            return;
        }
        if self.now < recovery.quiet_until {
            self.timers.insert((recovery.quiet_until, Timer::Review));
            return;
        }
        recovery.told = recovery.serial;
        recovery.quiet_until = self.now.saturating_add(DIGEST_PAUSE * recovery.counted.len() as u32);
        let told: BTreeSet<_> = recovery.counted.iter().copied().chain(self.journal.carriers()).collect();
        told.into_iter().for_each(|peer| self.tell_digest(peer));
    }
}
