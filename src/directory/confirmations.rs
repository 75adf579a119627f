//! Requests that are answered once owners have confirmed them: skips, and holds of stored values.
//!
//! The revocations of `removals` are confirmed in the same way, and share the ids and the limit.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::catalog::{Entry, SourceId};
use super::{Directory, Timer};
use crate::error::{Error, error};
use crate::id::{OfferId, PeerId};
use crate::limits::{MESSAGE_ITEMS_MAX, WAITERS_MAX};
use crate::wire::directory::{Keys, Reply};

/// How many confirmations each owner still owes for one request.
#[derive(Debug, Default)]
pub(super) struct Owed(pub BTreeMap<PeerId, usize>);

impl Owed {
    /// Counts one confirmation. False if the owner owed none.
    pub fn confirm(&mut self, owner: PeerId) -> bool {
        let Some(count) = self.0.get_mut(&owner) else { return false };
        *count -= 1;
        if *count == 0 {
            self.0.remove(&owner);
        }
        true
    }
}

/// A skip or a hold that waits for its owners.
#[derive(Debug)]
pub(super) struct Unconfirmed {
    asker: PeerId,
    keys: Keys,
    deadline: Duration,
    owed: Owed,
    /// The sources that it concerns, each with the index of its key.
    pub targets: FxHashMap<SourceId, u32>,
    pub failures: Vec<(u32, Error)>,
    is_hold: bool,
}

impl Unconfirmed {
    pub fn new(asker: PeerId, keys: Keys, deadline: Duration) -> Self {
        let (owed, targets, failures) = Default::default();
        Self { asker, keys, deadline, owed, targets, failures, is_hold: false }
    }
}

#[derive(Debug, Default)]
pub(super) struct Confirmations {
    open: BTreeMap<u64, Unconfirmed>,
    /// The keys in each asker's open skips, holds and deletes.
    open_keys: FxHashMap<PeerId, usize>,
    pub last_id: u64,
}

impl Confirmations {
    pub fn has_room(&self, asker: PeerId, keys: usize) -> bool {
        self.open_keys.get(&asker).is_none_or(|open| open + keys <= WAITERS_MAX)
    }

    pub fn count_in(&mut self, asker: PeerId, keys: usize) {
        *self.open_keys.entry(asker).or_default() += keys;
    }

    pub fn count_out(&mut self, asker: PeerId, keys: usize) {
        let open_keys = self.open_keys.entry(asker).or_default();
        *open_keys -= keys;
        if *open_keys == 0 {
            self.open_keys.remove(&asker);
        }
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Directory {
    /// Answers a request for which [`Confirmations::has_room`] is false.
    pub(super) fn refuse_keys(&mut self, asker: PeerId, keys: &Keys) {
        let error =
            error!(LimitExceeded, "this peer already has {WAITERS_MAX} keys that wait for their owners");
        let failures = (keys.first..).take(keys.keys.len()).map(|index| (index, error.clone())).collect();
        self.reply(asker, keys.finished(failures));
    }

    /// A store that has just evicted a value says so before it confirms, so the answer is exact.
    pub(super) fn hold(&mut self, asker: PeerId, keys: Keys, time: Duration) {
        let mut hold = Unconfirmed { is_hold: true, ..Unconfirmed::new(asker, keys, Duration::MAX) };
        for (index, key) in (hold.keys.first..).zip(hold.keys.keys.iter()) {
            let entry = self.catalog.complete_entry(key, hold.keys.version);
            let stored = entry.iter().flat_map(|entry| &entry.sources).filter(|source| source.flags.stored);
            hold.targets.extend(stored.map(|source| (source.id, index)));
        }
        self.ask_owners(hold, |confirm_id, offers| Reply::Hold { confirm_id, offers, time });
    }

    /// Sends each owner of a target the `message` for its offers.
    pub(super) fn ask_owners(
        &mut self,
        mut request: Unconfirmed,
        message: impl Fn(Option<u64>, Vec<OfferId>) -> Reply,
    ) {
        let id = self.confirmations.next_id();
        let mut by_owner = BTreeMap::<PeerId, BTreeSet<OfferId>>::new();
        for &(owner, offer) in request.targets.keys() {
            by_owner.entry(owner).or_default().insert(offer);
        }
        for (owner, offers) in by_owner {
            let confirm_id = (!self.catalog.away.contains(&owner)).then_some(id);
            self.tell_owner(owner, offers, confirm_id, &mut request.owed, &message);
        }
        let is_finished = request.owed.0.is_empty();
        self.timers.insert((request.deadline, Timer::Confirmation(id)));
        self.confirmations.count_in(request.asker, request.keys.keys.len());
        self.confirmations.open.insert(id, request);
        if is_finished {
            self.finish_confirmation(id);
        }
    }

    /// Sends an owner at least one message about its offers. With a `confirm_id`, it then owes as many answers.
    ///
    /// An owner without a lease needs none: it grants nothing, and reads these before its next lease starts.
    pub(super) fn tell_owner(
        &mut self,
        owner: PeerId,
        offers: BTreeSet<OfferId>,
        confirm_id: Option<u64>,
        owed: &mut Owed,
        message: impl Fn(Option<u64>, Vec<OfferId>) -> Reply,
    ) {
        let (count, mut offers) = (offers.len().div_ceil(MESSAGE_ITEMS_MAX).max(1), offers.into_iter());
        for _ in 0..count {
            self.reply(owner, message(confirm_id, offers.by_ref().take(MESSAGE_ITEMS_MAX).collect()));
        }
        owed.0.extend(confirm_id.map(|_| (owner, count)));
    }

    pub(super) fn confirm(&mut self, owner: PeerId, id: u64, refused: Vec<(OfferId, Error)>) {
        let Some(request) = self.confirmations.open.get_mut(&id) else {
            return self.confirm_removal(owner, id);
        };
        if !request.owed.confirm(owner) {
            return;
        }
        for (offer, error) in refused {
            let index = request.targets.remove(&(owner, offer));
            request.failures.extend(index.map(|index| (index, error.shortened())));
        }
        if request.owed.0.is_empty() {
            self.finish_confirmation(id);
        }
    }

    /// Skips and holds stop waiting for an owner whose lease has ended.
    pub(super) fn excuse_confirmations(&mut self, owner: PeerId) {
        let finished = self.confirmations.open.iter_mut().filter_map(|(&id, request)| {
            (request.owed.0.remove(&owner).is_some() && request.owed.0.is_empty()).then_some(id)
        });
        for id in finished.collect::<Vec<_>>() {
            self.finish_confirmation(id);
        }
    }

    pub(super) fn finish_confirmation(&mut self, id: u64) {
        let Some(request) = self.confirmations.open.remove(&id) else { return };
        let Unconfirmed { asker, keys, deadline, targets, mut failures, is_hold, .. } = request;
        self.timers.remove(&(deadline, Timer::Confirmation(id)));
        self.confirmations.count_out(asker, keys.keys.len());
        if is_hold {
            // A value that was stored after the stores were told is not held, and so is not reported.
            let is_held = |entry: &&Entry| {
                entry.sources.iter().all(|source| !source.flags.stored || targets.contains_key(&source.id))
            };
            let held = |key| Some(self.catalog.complete_entry(key, keys.version).filter(is_held)?.version);
            let versions = keys.keys.iter().map(held).collect();
            return self.reply(asker, Reply::Exists { op: keys.op, first: keys.first, versions });
        }
        failures.sort_by_key(|failure| failure.0);
        failures.dedup_by_key(|failure| failure.0);
        self.reply(asker, keys.finished(failures));
    }
}
