//! Readers that wait for offers, and the reads in flight of those that relay.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::catalog::RelayRead;
use super::choice::{Choice, absence, choose};
use super::{Directory, Timer, WantId};
use crate::error::{Result, error};
use crate::id::{Key, OpId, PeerId};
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
    parked: BTreeMap<WantId, Waiter>,
    /// The parked wants of each key, in order of arrival.
    by_key: FxHashMap<Key, BTreeMap<u64, WantId>>,
    arrivals: u64,
    relay_reads: BTreeMap<WantId, (Key, u64)>,
    /// Answers of this turn, to be sent in few messages.
    answers: BTreeMap<(PeerId, OpId), Vec<Answer>>,
}

/// Every want of an op, or of a peer.
pub(super) fn wants_of(peer: PeerId, op: Option<OpId>) -> RangeInclusive<WantId> {
    (peer, op.unwrap_or(OpId(0)), 0)..=(peer, op.unwrap_or(OpId(u64::MAX)), u32::MAX)
}

impl Directory {
    pub(super) fn resolve(&mut self, peer: PeerId, op: OpId, want: Want) {
        let id = (peer, op, want.index);
        self.settle(id..=id);
        if let Some(Err(malformed)) = want.footprint.as_ref().map(|footprint| footprint.check()) {
            return self.answer(id, Err(malformed));
        }
        let deadline = self.now.saturating_add(want.wait);
        if let Some(result) = self.decide(id, &want, deadline) {
            return self.answer(id, result);
        }
        let Some(member) = self.members.get_mut(&peer).filter(|member| member.waiters < WAITERS_MAX) else {
            let error = error!(LimitExceeded, "this peer already waits for {WAITERS_MAX} keys");
            return self.answer(id, Err(error));
        };
        member.waiters += 1;
        self.timers.insert((deadline, Timer::Wait(id)));
        self.waiters.arrivals += 1;
        let arrival = self.waiters.arrivals;
        self.waiters.by_key.entry(Key::clone(&want.key)).or_default().insert(arrival, id);
        self.waiters.parked.insert(id, Waiter { want, deadline, arrival });
    }

    /// The answer, unless the reader is to go on waiting.
    fn decide(&mut self, id: WantId, want: &Want, deadline: Duration) -> Option<Result<Found>> {
        #[cfg(test)]
        if crate::testing::planted::Bug::NoRecoveryPeriod.is_planted() && self.admission.is_behind() {
            return Some(Err(absence(&self.catalog, want)));
        }
        if want.version.is_none() && self.is_recovering() {
            return None;
        }
        match choose(&self.catalog, id.0, self.cluster.home_store(id.0), want) {
            Choice::Found(found) => {
                self.record_choice(id, want, &found);
                self.catalog.changed.push(Key::clone(&want.key));
                Some(Ok(found))
            }
            Choice::Refused(error) => Some(Err(error)),
            Choice::Missing if deadline <= self.now && !self.recovery.is_deferring => {
                Some(Err(absence(&self.catalog, want)))
            }
            // A place in a relay's queue outlasts `wait`. The lease of whoever is ahead bounds it.
            Choice::Missing | Choice::Queued => None,
        }
    }

    /// Counts a reader against the sources that it was sent to, so that later choices spread the load.
    fn record_choice(&mut self, id: WantId, want: &Want, found: &Found) {
        let may_relay = !self.catalog.away.contains(&id.0) && self.waiters.relay_reads.len() < RECORDS_MAX;
        let Some(entry) = self.catalog.keys.entry_mut(&want.key, found.version) else { return };
        let mut sources: smallvec::SmallVec<_> =
            found.sources.iter().map(|source| (source.owner, source.offer)).collect();
        sources.sort_unstable();
        if entry.sources.iter().any(|source| source.picks == u16::MAX) {
            entry.sources.iter_mut().for_each(|source| source.picks = 0);
        }
        for source in entry.sources.iter_mut().filter(|source| sources.binary_search(&source.id).is_ok()) {
            source.picks += 1;
        }
        if want.relay && may_relay && !found.sources.iter().any(|source| source.flags.sent) {
            let region =
                want.footprint.as_ref().map_or_else(|| entry.whole(), |wanted| wanted.region.clone());
            entry.relay_reads_mut().push(RelayRead { id, region, sources });
            self.waiters.relay_reads.insert(id, (Key::clone(&want.key), found.version));
        }
    }

    fn answer(&mut self, (peer, op, index): WantId, result: Result<Found>) {
        self.waiters.answers.entry((peer, op)).or_default().push((index, result));
    }

    /// Looks again at one waiter.
    pub(super) fn reconsider(&mut self, id: WantId) {
        let Some(waiter) = self.waiters.parked.remove(&id) else { return };
        match self.decide(id, &waiter.want, waiter.deadline) {
            Some(result) => {
                self.unpark(id, &waiter);
                self.answer(id, result);
            }
            None => drop(self.waiters.parked.insert(id, waiter)),
        }
    }

    fn unpark(&mut self, id: WantId, waiter: &Waiter) {
        self.timers.remove(&(waiter.deadline, Timer::Wait(id)));
        if let Some(member) = self.members.get_mut(&id.0) {
            member.waiters -= 1;
        }
        if let Some(ids) = self.waiters.by_key.get_mut(&waiter.want.key) {
            ids.remove(&waiter.arrival);
            if ids.is_empty() {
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

    /// Drops waiters without an answer, and ends their relay reads.
    pub(super) fn settle(&mut self, ids: RangeInclusive<WantId>) {
        while let Some((&id, _)) = self.waiters.parked.range(ids.clone()).next() {
            let waiter = self.waiters.parked.remove(&id).expect("just found");
            self.unpark(id, &waiter);
        }
        self.end_relay_reads(ids);
    }

    pub(super) fn end_relay_reads(&mut self, ids: RangeInclusive<WantId>) {
        while let Some((&id, _)) = self.waiters.relay_reads.range(ids.clone()).next() {
            let (key, version) = self.waiters.relay_reads.remove(&id).expect("just found");
            if let Some(entry) = self.catalog.keys.entry_mut(&key, version) {
                entry.relay_reads_mut().retain(|relay_read| relay_read.id != id);
            }
            self.touch(&key);
        }
    }

    /// Wakes the waiters of keys that changed, and sends the answers of this turn.
    pub(super) fn answer_waiters(&mut self) {
        while let Some(key) = self.touched.pop_first() {
            for id in self.waiters.by_key.get(&key).cloned().unwrap_or_default().into_values() {
                self.reconsider(id);
            }
        }
        while let Some(((peer, op), answers)) = self.waiters.answers.pop_first() {
            let mut pending = answers.into_iter().peekable();
            while pending.peek().is_some() {
                let (mut answers, mut owners) = (Vec::new(), Vec::new());
                while let Some(answer) =
                    pending.next_if(|_| answers.len().max(owners.len()) < MESSAGE_ITEMS_MAX)
                {
                    if let Ok(found) = &answer.1 {
                        owners.extend(found.sources.iter().map(|source| source.owner));
                    }
                    answers.push(answer);
                }
                owners.sort_unstable();
                owners.dedup();
                let contacts = owners.into_iter().filter_map(|owner| self.contact(owner)).collect();
                self.reply(peer, Reply::Resolved { op, answers, contacts });
            }
        }
    }
}
