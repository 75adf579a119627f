//! Skips, which count a peer as a reader of a `send` that it does not read.
//!
//! A skip stays pending for a while, to reach a `send` that arrives after it. One that has
//! reached a `send` is said again to an owner that reconnects; owners count each reader once.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::catalog::{Entry, SourceId};
use super::confirmations::Unconfirmed;
use super::{Directory, SkipReach, Timer};
use crate::error::{Error, error};
use crate::id::{Key, OfferId, PeerId};
use crate::limits::{READERS_MAX, RECORDS_MAX, WAITERS_MAX};
use crate::wire::directory::{Consumer, Keys, Located, Reply};

/// The version that a skip was recorded for, if any, and a serial number.
pub(super) type SkipId = (Option<u64>, u64);

/// A skip that waits for sends, or for more shards and replicas of one.
#[derive(Debug)]
struct PendingSkip {
    consumer: Consumer,
    deadline: Duration,
    reach: SkipReach,
}

#[derive(Debug, Default)]
pub(super) struct Skips {
    by_key: FxHashMap<Key, BTreeMap<SkipId, PendingSkip>>,
    count: usize,
    last_serial: u64,
}

impl Skips {
    fn contains(&self, key: &str, version: Option<u64>, consumer: Consumer) -> bool {
        self.by_key.get(key).is_some_and(|skips| {
            skips.range((version, 0)..=(version, u64::MAX)).any(|(_, skip)| skip.consumer == consumer)
        })
    }
}

impl Directory {
    pub(super) fn skip(
        &mut self,
        asker: PeerId,
        keys: Keys,
        consumer: Consumer,
        read: &[Located],
        wait: Duration,
        patience: Duration,
    ) {
        let consumer = Consumer { reader: asker, ..consumer };
        let (mut targets, mut failures) = (FxHashMap::default(), Vec::new());
        for (index, key) in (keys.first..).zip(keys.keys.iter()) {
            // A fetch says its skip again if the answer was lost.
            if consumer.op.is_some() && self.skips.contains(key, keys.version, consumer) {
                continue;
            }
            let mut reach = SkipReach::new(keys.version, read);
            let is_sent = |entry: &&Entry| entry.visible(&self.catalog.away).any(|source| source.flags.sent);
            if let Some(entry) = self.catalog.entries(key, keys.version).find(is_sent) {
                for source in &entry.sources {
                    if reach.extend(entry.version, source.locate(&entry.whole())) {
                        targets.insert(source.id, index);
                    }
                }
            }
            if let Some(wait) = reach.pending_for(wait) {
                let skip = PendingSkip { consumer, deadline: self.now.saturating_add(wait), reach };
                failures.extend(self.record(&key.into(), skip).map(|error| (index, error)));
            }
        }
        targets.keys().for_each(|&source| self.remember_skip(source, consumer));
        let mut request = Unconfirmed::new(asker, keys, self.now.saturating_add(patience));
        (request.targets, request.failures) = (targets, failures);
        self.ask_owners(request, |confirm_id, offers| Reply::Skipped { confirm_id, offers, consumer });
    }

    fn record(&mut self, key: &Key, skip: PendingSkip) -> Option<Error> {
        let member = self.members.get_mut(&skip.consumer.reader)?;
        if member.skips >= WAITERS_MAX {
            return Some(error!(LimitExceeded, "this peer already has {WAITERS_MAX} skips pending"));
        }
        if self.skips.count >= RECORDS_MAX {
            return Some(error!(LimitExceeded, "the cluster already has {RECORDS_MAX} skips pending"));
        }
        member.skips += 1;
        self.skips.count += 1;
        self.skips.last_serial += 1;
        let id = (skip.reach.version, self.skips.last_serial);
        self.timers.insert((skip.deadline, Timer::Skip(Key::clone(key), id)));
        self.skips.by_key.entry(Key::clone(key)).or_default().insert(id, skip);
        None
    }

    /// Tells the owner of an offer that has become visible about the skips that came before.
    pub(super) fn apply_skips(&mut self, key: &Key, id: SourceId) {
        let Some(skips) = self.skips.by_key.get_mut(key) else { return };
        let Some((entry, source)) = self.catalog.find(id) else { return };
        let (version, source) = (entry.version, source.locate(&entry.whole()));
        let (mut consumers, mut used_up) = (Vec::new(), Vec::new());
        for named in [None, Some(version)] {
            for (&id, skip) in skips.range_mut((named, 0)..=(named, u64::MAX)) {
                if skip.reach.extend(version, source.clone()) {
                    consumers.push(skip.consumer);
                    used_up.extend(skip.reach.is_used_up().then_some(id));
                }
            }
        }
        for consumer in consumers {
            self.remember_skip(id, consumer);
            self.reply(id.0, Reply::Skipped { confirm_id: None, offers: vec![id.1], consumer });
        }
        used_up.into_iter().for_each(|id| self.drop_skip(key, id));
    }

    /// An owner has a lease again. Skips that came meanwhile did not see its sends.
    pub(super) fn apply_missed_skips(&mut self, owner: PeerId) {
        if self.skips.by_key.is_empty() {
            return;
        }
        let skipped = self.catalog.offers_of(owner).filter_map(|offer| {
            let key = self.catalog.key_of((owner, offer))?;
            self.skips.by_key.contains_key(key).then(|| (Key::clone(key), offer))
        });
        for (key, offer) in skipped.collect::<Vec<_>>() {
            self.apply_skips(&key, (owner, offer));
        }
    }

    fn remember_skip(&mut self, source: SourceId, consumer: Consumer) {
        let consumers = self.catalog.skips.entry(source).or_default();
        if consumers.len() < READERS_MAX as usize {
            consumers.insert(consumer);
        }
    }

    /// An owner has reconnected, and may have missed the skips of its offers in `span`, which is not empty.
    pub(super) fn repeat_skips(&mut self, owner: PeerId, span: RangeInclusive<OfferId>) {
        let sources = (owner, *span.start())..=(owner, *span.end());
        for (&(_, offer), consumers) in self.catalog.skips.range(sources) {
            let skipped =
                |&consumer| (owner, Reply::Skipped { confirm_id: None, offers: vec![offer], consumer });
            self.outbox.extend(consumers.iter().map(skipped));
        }
    }

    pub(super) fn drop_skip(&mut self, key: &Key, id: SkipId) {
        let Some(skips) = self.skips.by_key.get_mut(key) else { return };
        let Some(skip) = skips.remove(&id) else { return };
        self.skips.count -= 1;
        if skips.is_empty() {
            self.skips.by_key.remove(key);
        }
        self.timers.remove(&(skip.deadline, Timer::Skip(Key::clone(key), id)));
        if let Some(member) = self.members.get_mut(&skip.consumer.reader) {
            member.skips = member.skips.saturating_sub(1);
        }
    }
}
