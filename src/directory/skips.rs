//! Requests that owners must carry out: `skip` and holds. A `delete` is one of the `removals`.
//!
//! A skip also stays on record for a while, to reach a `send` that arrives after it. One that has
//! reached a `send` is said again to an owner that reconnects; owners count each reader once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::catalog::{Entry, SourceId};
use super::{Directory, Timer};
use crate::error::{Error, error};
use crate::id::{Key, OfferId, OpId, PeerId};
use crate::limits::{MESSAGE_ITEMS_MAX, READERS_MAX, RECORDS_MAX, WAITERS_MAX};
use crate::wire::directory::{Consumer, Keys, Located, Reply};

/// Once a skip has reached one shard or replica, it waits for the others at least and at most this long.
const LINGER: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(600);

#[derive(Debug)]
struct Errand {
    asker: PeerId,
    op: OpId,
    first: u32,
    count: u32,
    deadline: Duration,
    /// Confirmations that each owner still owes.
    owed: BTreeMap<PeerId, usize>,
    indices: FxHashMap<SourceId, u32>,
    failures: Vec<(u32, Error)>,
    /// For a hold, the keys to look up at its end.
    lookup: Option<Keys>,
}

impl Errand {
    fn new(asker: PeerId, keys: &Keys, deadline: Duration) -> Self {
        let (owed, indices, failures) = Default::default();
        Self {
            asker,
            op: keys.op,
            first: keys.first,
            count: keys.keys.len() as u32,
            deadline,
            owed,
            indices,
            failures,
            lookup: None,
        }
    }
}

/// The version that a skip was recorded for, if any, and a serial number.
pub(super) type PassId = (Option<u64>, u64);

/// A skip on record.
#[derive(Debug)]
struct Pass {
    consumer: Consumer,
    version: Option<u64>,
    deadline: Duration,
    reached: Vec<Located>,
}

impl Pass {
    /// Whether a source belongs to the hand-off that was skipped, and not to a later one of that name.
    fn reach(&mut self, version: u64, source: Located) -> bool {
        let follows = |seen: &Located| {
            let replicas = seen.owner != source.owner && (seen.flags.replica || source.flags.replica);
            let reshaped = seen.region.origin.len() != source.region.origin.len();
            reshaped || (!replicas && seen.region.intersect(&source.region).is_some())
        };
        if !source.flags.sent
            || self.version.is_some_and(|named| named != version)
            || self.reached.iter().any(follows)
        {
            return false;
        }
        self.version = Some(version);
        self.reached.push(source);
        true
    }

    /// Whether it has reached a whole `send` that is no replica, so that no other source is expected.
    fn is_used_up(&self) -> bool {
        matches!(&self.reached[..], [only] if !only.flags.shard && !only.flags.replica)
    }
}

#[derive(Debug, Default)]
pub(super) struct Errands {
    open: BTreeMap<u64, Errand>,
    /// The keys of each asker's open errands and deletes.
    open_keys: FxHashMap<PeerId, usize>,
    passes: FxHashMap<Key, BTreeMap<PassId, Pass>>,
    pass_count: usize,
    next_id: u64,
}

impl Errands {
    fn has_pass(&self, key: &str, version: Option<u64>, consumer: Consumer) -> bool {
        self.passes.get(key).is_some_and(|passes| {
            passes.range((version, 0)..=(version, u64::MAX)).any(|(_, pass)| pass.consumer == consumer)
        })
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

    pub fn last_id(&self) -> u64 {
        self.next_id
    }

    /// Removals take theirs from here too, since owners confirm both alike.
    pub fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

impl Directory {
    /// Answers with `LimitExceeded`, if the asker has too many keys that wait for their owners.
    pub(super) fn refuses_errand(&mut self, asker: PeerId, &Keys { op, first, ref keys, .. }: &Keys) -> bool {
        let is_full = self.errands.open_keys.get(&asker).is_some_and(|open| open + keys.len() > WAITERS_MAX);
        if is_full {
            let error =
                error!(LimitExceeded, "this peer already has {WAITERS_MAX} keys that wait for their owners");
            let failures = (first..).take(keys.len()).map(|index| (index, error.clone())).collect();
            self.reply(asker, Reply::Finished { op, first, count: keys.len() as u32, failures });
        }
        is_full
    }

    /// A store that has just evicted a value says so before it confirms, so the answer is exact.
    pub(super) fn hold(&mut self, asker: PeerId, keys: &Keys, time: Duration) {
        if self.refuses_errand(asker, keys) {
            return;
        }
        let mut targets = Vec::new();
        for (index, key) in (keys.first..).zip(keys.keys.iter()) {
            let entry = self.catalog.complete_entry(key, keys.version);
            let stored = entry.iter().flat_map(|entry| &entry.sources).filter(|source| source.flags.stored);
            targets.extend(stored.map(|source| (source.id, index)));
        }
        let errand = Errand { lookup: Some(keys.clone()), ..Errand::new(asker, keys, Duration::MAX) };
        self.start_errand(errand, targets, |confirm_id, offers| Reply::Hold { confirm_id, offers, time });
    }

    pub(super) fn skip(
        &mut self,
        asker: PeerId,
        keys: &Keys,
        consumer: Consumer,
        read: &[Located],
        wait: Duration,
        patience: Duration,
    ) {
        if self.refuses_errand(asker, keys) {
            return;
        }
        let consumer = Consumer { reader: asker, ..consumer };
        let is_sound = |source: &&Located| source.region.fits(&vec![u64::MAX; source.region.origin.len()]);
        let (mut targets, mut failures) = (Vec::new(), Vec::new());
        for (index, key) in (keys.first..).zip(keys.keys.iter()) {
            // A fetch says its skip again if the answer was lost.
            if consumer.op.is_some() && self.errands.has_pass(key, keys.version, consumer) {
                continue;
            }
            let mut pass = Pass {
                consumer,
                version: keys.version,
                deadline: self.now,
                reached: read.iter().filter(is_sound).cloned().collect(),
            };
            let is_sent = |entry: &&Entry| entry.visible(&self.catalog.away).any(|source| source.flags.sent);
            if let Some(entry) = self.catalog.entries(key, keys.version).find(is_sent) {
                let reached = entry
                    .sources
                    .iter()
                    .filter(|source| pass.reach(entry.version, source.locate(&entry.whole())));
                targets.extend(reached.map(|source| (source.id, index)));
            }
            let wait =
                if pass.reached.is_empty() { wait } else { wait.clamp(*LINGER.start(), *LINGER.end()) };
            if !pass.is_used_up() && !wait.is_zero() {
                pass.deadline = self.now.saturating_add(wait);
                failures.extend(self.record(&key.into(), pass).map(|error| (index, error)));
            }
        }
        targets.iter().for_each(|target| self.remember_skip(target.0, consumer));
        let errand = Errand { failures, ..Errand::new(asker, keys, self.now.saturating_add(patience)) };
        self.start_errand(errand, targets, |confirm_id, offers| Reply::Skipped {
            confirm_id,
            offers,
            consumer,
        });
    }

    fn record(&mut self, key: &Key, pass: Pass) -> Option<Error> {
        let member = self.members.get_mut(&pass.consumer.reader)?;
        if member.passes >= WAITERS_MAX {
            return Some(error!(LimitExceeded, "this peer already has {WAITERS_MAX} skips pending"));
        }
        if self.errands.pass_count >= RECORDS_MAX {
            return Some(error!(LimitExceeded, "the cluster already has {RECORDS_MAX} skips pending"));
        }
        member.passes += 1;
        self.errands.pass_count += 1;
        let id = (pass.version, self.errands.next_id());
        self.timers.insert((pass.deadline, Timer::Pass(Key::clone(key), id)));
        self.errands.passes.entry(Key::clone(key)).or_default().insert(id, pass);
        None
    }

    /// Tells the owner of an offer that has become visible about the skips that came before.
    pub(super) fn apply_passes(&mut self, key: &Key, id: SourceId) {
        let Some(passes) = self.errands.passes.get_mut(key) else { return };
        let Some((version, source)) = self.catalog.locate(id) else { return };
        let (mut consumers, mut used_up) = (Vec::new(), Vec::new());
        for named in [None, Some(version)] {
            for (&id, pass) in passes.range_mut((named, 0)..=(named, u64::MAX)) {
                if pass.reach(version, source.clone()) {
                    consumers.push(pass.consumer);
                    used_up.extend(pass.is_used_up().then_some(id));
                }
            }
        }
        for consumer in consumers {
            self.remember_skip(id, consumer);
            self.reply(id.0, Reply::Skipped { confirm_id: None, offers: vec![id.1], consumer });
        }
        used_up.into_iter().for_each(|id| self.drop_pass(key, id));
    }

    /// An owner has a lease again. Skips that came meanwhile did not see its sends.
    pub(super) fn apply_missed_passes(&mut self, owner: PeerId) {
        if self.errands.passes.is_empty() {
            return;
        }
        let skipped = self.catalog.offers_of(owner).filter_map(|offer| {
            let key = self.catalog.key_of((owner, offer))?;
            self.errands.passes.contains_key(key).then(|| (Key::clone(key), offer))
        });
        skipped
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|(key, offer)| self.apply_passes(&key, (owner, offer)));
    }

    fn remember_skip(&mut self, source: SourceId, consumer: Consumer) {
        let consumers = self.catalog.skips.entry(source).or_default();
        if consumers.len() < READERS_MAX as usize {
            consumers.insert(consumer);
        }
    }

    /// An owner has reconnected, and may have missed any of them. `span` is not empty.
    pub(super) fn repeat_skips(&mut self, owner: PeerId, span: RangeInclusive<OfferId>) {
        for (&(_, offer), consumers) in
            self.catalog.skips.range((owner, *span.start())..=(owner, *span.end()))
        {
            let skipped =
                |&consumer| (owner, Reply::Skipped { confirm_id: None, offers: vec![offer], consumer });
            self.outbox.extend(consumers.iter().map(skipped));
        }
    }

    pub(super) fn drop_pass(&mut self, key: &Key, id: PassId) {
        let Some(passes) = self.errands.passes.get_mut(key) else { return };
        let Some(pass) = passes.remove(&id) else { return };
        self.errands.pass_count -= 1;
        if passes.is_empty() {
            self.errands.passes.remove(key);
        }
        self.timers.remove(&(pass.deadline, Timer::Pass(Key::clone(key), id)));
        if let Some(member) = self.members.get_mut(&pass.consumer.reader) {
            member.passes = member.passes.saturating_sub(1);
        }
    }

    fn start_errand(
        &mut self,
        mut errand: Errand,
        targets: Vec<(SourceId, u32)>,
        order: impl Fn(Option<u64>, Vec<OfferId>) -> Reply,
    ) {
        let id = self.errands.next_id();
        let mut by_owner = BTreeMap::<PeerId, BTreeSet<OfferId>>::new();
        for &((owner, offer), _) in &targets {
            by_owner.entry(owner).or_default().insert(offer);
        }

        for (owner, offers) in by_owner {
            let offers: Vec<_> = offers.into_iter().collect();
            let orders = offers.chunks(MESSAGE_ITEMS_MAX);
            // An owner without a lease grants nothing, and reads the order before its next one starts.
            let awaited = !self.catalog.away.contains(&owner);
            errand.owed.extend(awaited.then_some((owner, orders.len())));
            self.outbox.extend(orders.map(|offers| (owner, order(awaited.then_some(id), offers.to_vec()))));
        }
        let finished = errand.owed.is_empty();
        errand.indices = targets.into_iter().collect();
        self.timers.insert((errand.deadline, Timer::Errand(id)));
        self.errands.count_in(errand.asker, errand.count as usize);
        self.errands.open.insert(id, errand);
        if finished {
            self.finish_errand(id);
        }
    }

    pub(super) fn confirm(&mut self, owner: PeerId, id: u64, refused: Vec<(OfferId, Error)>) {
        let Some(errand) = self.errands.open.get_mut(&id) else { return self.confirm_removal(owner, id) };
        let Some(owed) = errand.owed.get_mut(&owner) else { return };
        *owed -= 1;
        if *owed == 0 {
            errand.owed.remove(&owner);
        }
        for (offer, error) in refused {
            errand
                .failures
                .extend(errand.indices.remove(&(owner, offer)).map(|index| (index, error.shortened())));
        }
        if errand.owed.is_empty() {
            self.finish_errand(id);
        }
    }

    /// Stops waiting for an owner whose lease has ended.
    pub(super) fn excuse(&mut self, owner: PeerId) {
        let open = self.errands.open.iter_mut();
        let finished = open.filter_map(|(&id, errand)| {
            (errand.owed.remove(&owner).is_some() && errand.owed.is_empty()).then_some(id)
        });
        finished.collect::<Vec<_>>().into_iter().for_each(|id| self.finish_errand(id));
    }

    pub(super) fn finish_errand(&mut self, id: u64) {
        let Some(Errand { asker, op, first, count, deadline, indices, mut failures, lookup, .. }) =
            self.errands.open.remove(&id)
        else {
            return;
        };
        self.timers.remove(&(deadline, Timer::Errand(id)));
        self.errands.count_out(asker, count as usize);
        if let Some(keys) = lookup {
            // A value that was stored after the order went out is not held, and so is not reported.
            let is_held = |entry: &&Entry| {
                entry.sources.iter().all(|source| !source.flags.stored || indices.contains_key(&source.id))
            };
            let held = |key: &str| {
                self.catalog.complete_entry(key, keys.version).filter(is_held).map(|entry| entry.version)
            };
            let versions = keys.keys.iter().map(held).collect();
            return self.outbox.push_back((asker, Reply::Exists { op, first, versions }));
        }
        failures.sort_by_key(|failure| failure.0);
        failures.dedup_by_key(|failure| failure.0);
        self.outbox.push_back((asker, Reply::Finished { op, first, count, failures }));
    }
}
