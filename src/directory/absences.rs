//! When a leader may go on without an owner or a carrier that it has lost.
//!
//! Such a member has a promise: for a lease from its last renewal, no removal that concerns it ends
//! without it. A dismissal ends the promise early, if the member acknowledges it or proves dead.

use std::collections::VecDeque;
use std::num::Wrapping;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Directory, Timer};
use crate::id::PeerId;
use crate::wire::directory::Contact;

/// Tells a member, at its own address, that the leader takes back its promise.
#[derive(Debug, Clone)]
pub(crate) struct Dismissal {
    pub to: Contact,
    /// The leader's stamp when it lost the member; 0 for an owner of an earlier leader.
    stamp: u64,
}

/// What has become of a [`Dismissal`]. One that gets no answer has no outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    Acknowledged,
    /// Nothing listens at the member's address, or another peer does.
    Dead,
}

/// A promise that the leader keeps to a member without a lease.
#[derive(Debug)]
struct Promise {
    /// Set until it has gone out.
    dismissal: Option<Dismissal>,
    stamp: u64,
    until: Duration,
    /// Once the member has a lease again, the last removal that this promise is about.
    last_removal: u64,
}

#[derive(Debug, Default)]
pub(super) struct Absences {
    promises: FxHashMap<PeerId, Promise>,
    /// Owners that may yet return, with the stamp of their loss, and the sum of their ids.
    absent: FxHashMap<PeerId, u64>,
    pub sum: Wrapping<u64>,
    /// When the leader last went on after it had been stopped.
    woke: Duration,
    pub is_tick_due: bool,
    dismissals: VecDeque<Dismissal>,
}

impl Absences {
    pub fn has_promise(&self, peer: PeerId) -> bool {
        self.promises.contains_key(&peer)
    }
}

impl Directory {
    /// Members that find the leader stopped count on it to wait for them when it wakes.
    pub(super) fn set_time(&mut self, now: Duration) {
        if self.absences.is_tick_due && now.saturating_sub(self.now) > self.recovery_period() / 4 {
            self.absences.woke = now;
        }
        self.now = now;
    }

    /// Ends each turn: keeps turns coming, so that a gap between two shows that the leader was stopped.
    pub(super) fn schedule_tick(&mut self) {
        if !self.absences.is_tick_due
            && (self.recovery.has_owners()
                || self.journal.carriers().next().is_some()
                || !self.absences.promises.is_empty())
        {
            self.absences.is_tick_due = true;
            self.timers.insert((self.now.saturating_add(self.recovery_period() / 8), Timer::Tick));
        }
    }

    /// A member is losing its lease, because that has run out or because its connection `has_closed`.
    pub(super) fn open_promise(&mut self, peer: PeerId, has_closed: bool) {
        self.journal.drop_candidate(peer);
        let is_owner = self.recovery.is_owner(peer);
        let is_promised = is_owner || self.journal.has_carrier(peer);
        let Some(member) = self.members.get(&peer).filter(|_| is_promised) else { return };
        let Some(until) = member.lease_end else { return };
        #[cfg(test)]
        let until = if crate::testing::planted::Bug::BrokenPromise.is_planted() { self.now } else { until };
        let stamp = self.catalog.next_stamp();
        let mut dismissal = Some(Dismissal { to: member.contact.clone(), stamp });
        // After a stop of the leader's own, most leases that have run out are renewed at once.
        self.absences.dismissals.extend(dismissal.take_if(|_| has_closed));
        let promise = Promise { dismissal, stamp, until, last_removal: u64::MAX };
        if let Some(earlier) = self.absences.promises.insert(peer, promise) {
            self.timers.remove(&(earlier.until, Timer::Promise(peer)));
        }
        self.timers.insert((until, Timer::Promise(peer)));
        if is_owner && self.absences.absent.insert(peer, stamp).is_none() {
            self.absences.sum += peer.0;
        }
    }

    /// A member has a lease again. It confirms later removals itself.
    pub(super) fn end_absence(&mut self, peer: PeerId) {
        self.members.entry(peer).and_modify(|member| member.is_dead = false);
        let last_removal = self.confirmations.last_id;
        if let Some(promise) = self.absences.promises.get_mut(&peer) {
            (promise.last_removal, promise.dismissal) = (last_removal, None);
        }
        self.stop_awaiting(peer);
    }

    pub(super) fn stop_awaiting(&mut self, peer: PeerId) {
        if self.absences.absent.remove(&peer).is_some() {
            self.absences.sum -= peer.0;
            self.recovery.change_digest();
        }
    }

    pub(super) fn expire_promise(&mut self, peer: PeerId) {
        let period = self.recovery_period();
        let promised = self.absences.woke.saturating_add(period);
        let Some(promise) = self.absences.promises.get_mut(&peer) else { return };
        if self.now < promised && !self.absences.woke.is_zero() {
            promise.until = promised;
        } else if let Some(dismissal) = promise.dismissal.take() {
            // A proxy may make the leader look stopped, so the dismissal gets a moment to say otherwise.
            promise.until = self.now.saturating_add(period / 4);
            self.absences.dismissals.push_back(dismissal);
        } else {
            return self.end_promise(peer);
        }
        self.timers.insert((promise.until, Timer::Promise(peer)));
    }

    /// The member relies on no promise from before it lost its lease.
    pub(super) fn end_promise(&mut self, peer: PeerId) {
        if let Some(promise) = self.absences.promises.remove(&peer) {
            self.timers.remove(&(promise.until, Timer::Promise(peer)));
            self.journal.drop_carrier(peer);
            self.go_on_without(peer, promise.last_removal);
        }
    }

    /// Finds out whether an owner of an earlier leader is dead.
    pub(super) fn inquire_after(&mut self, owner: Contact) {
        self.absences.dismissals.push_back(Dismissal { to: owner, stamp: 0 });
    }

    /// The next dismissal to deliver.
    pub fn poll_dismissal(&mut self) -> Option<Dismissal> {
        self.absences.dismissals.pop_front()
    }

    pub fn handle_delivery(&mut self, now: Duration, dismissal: &Dismissal, delivery: Delivery) {
        self.set_time(now);
        let peer = dismissal.to.peer;
        if delivery == Delivery::Dead && dismissal.stamp == 0 {
            self.recovery.write_off(peer);
        } else if delivery == Delivery::Dead && self.absences.absent.get(&peer) == Some(&dismissal.stamp) {
            self.members.entry(peer).and_modify(|member| member.is_dead = true);
            self.stop_awaiting(peer);
        }
        if self.absences.promises.get(&peer).is_some_and(|promise| promise.stamp == dismissal.stamp) {
            self.end_promise(peer);
        }
        self.end_turn();
    }
}
