//! Readers that wait for offers, and the loans of those that relay.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::catalog::Loan;
use super::choice::{Choice, absence, choose};
use super::{Directory, Slot, Timer};
use crate::error::{Result, error};
use crate::id::{Key, OpId, PeerId};
use crate::layout::Region;
use crate::limits::{MESSAGE_ITEMS_MAX, RECORDS_MAX, WAITERS_MAX};
use crate::wire::directory::{Answer, Found, Reply, Want};

#[derive(Debug)]
struct Waiter {
    want: Want,
    deadline: Duration,
    arrival: u64,
}

#[derive(Debug, Default)]
pub(super) struct Waiters {
    parked: BTreeMap<Slot, Waiter>,
    /// In order of arrival.
    by_key: FxHashMap<Key, BTreeMap<u64, Slot>>,
    arrivals: u64,
    loans: BTreeMap<Slot, (Key, u64)>,
    /// Answers of this turn, to be sent in few messages.
    answers: BTreeMap<(PeerId, OpId), Vec<Answer>>,
}

/// Every slot of an op, or of a peer.
pub(super) fn slots_of(peer: PeerId, op: Option<OpId>) -> RangeInclusive<Slot> {
    (peer, op.unwrap_or(OpId(0)), 0)..=(peer, op.unwrap_or(OpId(u64::MAX)), u32::MAX)
}

impl Directory {
    pub(super) fn resolve(&mut self, peer: PeerId, op: OpId, want: Want) {
        let slot = (peer, op, want.index);
        self.settle(slot..=slot);
        if let Some(Err(malformed)) = want.footprint.as_ref().map(|footprint| footprint.check()) {
            return self.answer(slot, Err(malformed));
        }
        let deadline = self.now.saturating_add(want.wait);
        if let Some(result) = self.decide(slot, &want, deadline) {
            return self.answer(slot, result);
        }
        let Some(member) = self.members.get_mut(&peer).filter(|member| member.waiters < WAITERS_MAX) else {
            return self
                .answer(slot, Err(error!(LimitExceeded, "this peer already waits for {WAITERS_MAX} keys")));
        };
        member.waiters += 1;
        self.timers.insert((deadline, Timer::Wait(slot)));
        self.waiters.arrivals += 1;
        let arrival = self.waiters.arrivals;
        self.waiters.by_key.entry(Key::clone(&want.key)).or_default().insert(arrival, slot);
        self.waiters.parked.insert(slot, Waiter { want, deadline, arrival });
    }

    /// The answer, unless the reader is to go on waiting.
    fn decide(&mut self, slot: Slot, want: &Want, deadline: Duration) -> Option<Result<Found>> {
        #[cfg(test)]
        if crate::testing::planted::Bug::NoRecoveryPeriod.is_planted() && self.admission.is_behind() {
            return Some(Err(absence(&self.catalog, want)));
        }
        if want.version.is_none() && self.is_recovering() {
            return None;
        }
        match choose(&self.catalog, slot.0, self.cluster.home_store(slot.0), want) {
            Choice::Found(found) => {
                self.lend(slot, want, &found);
                self.catalog.changed.push(Key::clone(&want.key));
                Some(Ok(found))
            }
            Choice::Refused(error) => Some(Err(error)),
            Choice::Missing if deadline <= self.now && !self.recovery.is_holding() => {
                Some(Err(absence(&self.catalog, want)))
            }
            // A place in a relay's queue outlasts `wait`. The lease of whoever is ahead bounds it.
            Choice::Missing | Choice::Queued => None,
        }
    }

    fn lend(&mut self, slot: Slot, want: &Want, found: &Found) {
        let may_borrow = !self.catalog.away.contains(&slot.0) && self.waiters.loans.len() < RECORDS_MAX;
        let Some(entry) = self.catalog.entry_mut(&want.key, found.version) else { return };
        let mut lenders: smallvec::SmallVec<_> =
            found.sources.iter().map(|source| (source.owner, source.offer)).collect();
        lenders.sort_unstable();
        if entry.sources.iter().any(|source| source.picks == u16::MAX) {
            entry.sources.iter_mut().for_each(|source| source.picks = 0);
        }
        for source in entry.sources.iter_mut().filter(|source| lenders.binary_search(&source.id).is_ok()) {
            source.picks += 1;
        }
        if want.relay && may_borrow && !found.sources.iter().any(|source| source.flags.sent) {
            let region = want
                .footprint
                .as_ref()
                .map_or_else(|| Region::whole(&found.spec.shape), |footprint| footprint.region.clone());
            entry.loans_mut().push(Loan { slot, region, lenders });
            self.waiters.loans.insert(slot, (Key::clone(&want.key), found.version));
        }
    }

    fn answer(&mut self, (peer, op, index): Slot, result: Result<Found>) {
        self.waiters.answers.entry((peer, op)).or_default().push((index, result));
    }

    /// Looks again at one waiter.
    pub(super) fn reconsider(&mut self, slot: Slot) {
        let Some(waiter) = self.waiters.parked.remove(&slot) else { return };
        match self.decide(slot, &waiter.want, waiter.deadline) {
            Some(result) => {
                self.unpark(slot, &waiter);
                self.answer(slot, result);
            }
            None => drop(self.waiters.parked.insert(slot, waiter)),
        }
    }

    fn unpark(&mut self, slot: Slot, waiter: &Waiter) {
        self.timers.remove(&(waiter.deadline, Timer::Wait(slot)));
        if let Some(member) = self.members.get_mut(&slot.0) {
            member.waiters -= 1;
        }
        if let Some(slots) = self.waiters.by_key.get_mut(&waiter.want.key) {
            slots.remove(&waiter.arrival);
            if slots.is_empty() {
                self.waiters.by_key.remove(&waiter.want.key);
            }
        }
    }

    /// Has the waiters of a key looked at again when this turn ends.
    pub(super) fn touch(&mut self, key: &Key) {
        if self.waiters.by_key.contains_key(key) {
            self.touched.insert(Key::clone(key));
        }
    }

    pub(super) fn touch_all(&mut self) {
        self.touched.extend(self.waiters.by_key.keys().cloned());
    }

    /// Drops waiters without an answer, and ends loans.
    pub(super) fn settle(&mut self, slots: RangeInclusive<Slot>) {
        while let Some((&slot, _)) = self.waiters.parked.range(slots.clone()).next() {
            let waiter = self.waiters.parked.remove(&slot).expect("just found");
            self.unpark(slot, &waiter);
        }
        self.end_loans(slots);
    }

    pub(super) fn end_loans(&mut self, slots: RangeInclusive<Slot>) {
        while let Some((&slot, _)) = self.waiters.loans.range(slots.clone()).next() {
            let (key, version) = self.waiters.loans.remove(&slot).expect("just found");
            if let Some(entry) = self.catalog.entry_mut(&key, version) {
                entry.loans_mut().retain(|loan| loan.slot != slot);
            }
            self.touch(&key);
        }
    }

    /// Wakes the waiters of keys that changed, and sends the answers of this turn.
    pub(super) fn answer_waiters(&mut self) {
        while let Some(key) = self.touched.pop_first() {
            for slot in self.waiters.by_key.get(&key).cloned().unwrap_or_default().into_values() {
                self.reconsider(slot);
            }
        }
        while let Some(((peer, op), answers)) = self.waiters.answers.pop_first() {
            let mut pending = answers.into_iter().peekable();
            while pending.peek().is_some() {
                let (mut answers, mut owners) = (Vec::new(), Vec::new());
                while let Some(answer) =
                    pending.next_if(|_| answers.len().max(owners.len()) < MESSAGE_ITEMS_MAX)
                {
                    owners
                        .extend(answer.1.iter().flat_map(|found| &found.sources).map(|source| source.owner));
                    answers.push(answer);
                }
                owners.sort_unstable();
                owners.dedup();
                let contacts = owners
                    .iter()
                    .filter_map(|owner| Some(self.members.get(owner)?.contact.clone()))
                    .collect();
                self.outbox.push_back((peer, Reply::Resolved { op, answers, contacts }));
            }
        }
    }
}
