//! The skips that readers have left with this peer for sends that are yet to come. Each outlasts its link.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::directory::SkipReach;
use crate::error::{Result, ensure};
use crate::id::Key;
use crate::limits::WAITERS_MAX;
use crate::wire::directory::{Consumer, Located};

/// Whether it has no end, that end, and a serial number.
type SkipId = (bool, Option<Instant>, u64);

#[derive(Default)]
pub(super) struct PendingSkips {
    by_key: FxHashMap<Key, BTreeMap<SkipId, (Consumer, SkipReach)>>,
    /// The first to end comes first.
    keys: BTreeMap<SkipId, Key>,
    last_serial: u64,
}

impl PendingSkips {
    /// `None` is never.
    pub fn insert(
        &mut self,
        key: Key,
        consumer: Consumer,
        reach: SkipReach,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let has_room = self.keys.len() < WAITERS_MAX;
        ensure!(has_room, LimitExceeded, "{WAITERS_MAX} skips are already pending at its source");
        self.last_serial += 1;
        let id = (deadline.is_none(), deadline, self.last_serial);
        self.by_key.entry(Key::clone(&key)).or_default().insert(id, (consumer, reach));
        self.keys.insert(id, key);
        Ok(())
    }

    fn remove(&mut self, id: SkipId) {
        if let Some(Entry::Occupied(mut skips)) = self.keys.remove(&id).map(|key| self.by_key.entry(key)) {
            skips.get_mut().remove(&id);
            if skips.get().is_empty() {
                skips.remove();
            }
        }
    }

    pub fn expire(&mut self, now: Instant) {
        #[cfg(test)]
        if crate::testing::planted::Bug::SkipNeverExpires.is_planted() {
            return;
        }
        while let Some((&id, _)) = self.keys.first_key_value()
            && id.1.is_some_and(|deadline| deadline <= now)
        {
            self.remove(id);
        }
    }

    /// The readers that have skipped a new `send`.
    pub fn apply(&mut self, key: &str, version: u64, source: impl Fn() -> Located) -> Vec<Consumer> {
        let (mut consumers, mut used_up) = (Vec::new(), Vec::new());
        for (&id, (consumer, reach)) in self.by_key.get_mut(key).into_iter().flatten() {
            if reach.extend(version, source()) {
                consumers.push(*consumer);
                used_up.extend(reach.is_used_up().then_some(id));
            }
        }
        #[cfg(test)]
        if crate::testing::planted::Bug::SkipCountsTwice.is_planted() {
            for id in used_up.drain(..) {
                let skips = self.by_key.get_mut(key).expect("it has the skip");
                skips.entry(id).and_modify(|skip| skip.1 = SkipReach::new(None, &[]));
            }
        }
        used_up.into_iter().for_each(|id| self.remove(id));
        consumers
    }
}
