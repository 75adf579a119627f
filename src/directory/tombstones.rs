//! The leader's table of tombstones, which says whether an offer has ended while its owner was away.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::id::PeerId;
use crate::limits::SOURCES_MAX;
use crate::wire::directory::{Listing, PrefixLengths, Subject, Tombstone};

#[derive(Debug, Default)]
pub(super) struct Tombstones {
    by_subject: FxHashMap<Subject, SmallVec<[Tombstone; 1]>>,
    /// Those that occur in a subject.
    prefixes: FxHashSet<PrefixLengths>,
}

impl Tombstones {
    pub fn is_empty(&self) -> bool {
        self.by_subject.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tombstone> {
        self.by_subject.values().flatten()
    }

    /// Returns what it has added: nothing if it has as much already, and perhaps more than it was given.
    pub fn insert(&mut self, mut new: Tombstone) -> Option<Tombstone> {
        self.prefixes.extend(new.subject.prefixes);
        let known = self.by_subject.entry(new.subject).or_default();
        if known.len() >= SOURCES_MAX {
            new.shard = None;
        }
        let outdoes = |one: &Tombstone, other: &Tombstone| {
            one.stamp >= other.stamp && (one.shard.is_none() || one.shard == other.shard)
        };
        if known.iter().any(|old| outdoes(old, &new)) {
            return None;
        }
        known.retain(|old| !outdoes(&new, old));
        known.push(new.clone());
        Some(new)
    }

    /// Whether one has ended an offer since its owner `heard` of the leader's stamp.
    pub fn have_ended(&self, owner: PeerId, listing: &Listing, heard: u64) -> bool {
        if self.is_empty() {
            return false;
        }
        let subjects = Subject::all_of(owner, listing, self.prefixes.iter().copied());
        let mut found = subjects.filter_map(|subject| self.by_subject.get(&subject)).flatten();
        found.any(|tombstone| tombstone.stamp > heard && tombstone.covers(listing))
    }

    pub fn drop_until(&mut self, stamp: u64) {
        self.by_subject.retain(|_, known| {
            known.retain(|tombstone| tombstone.stamp > stamp);
            !known.is_empty()
        });
        self.by_subject.shrink_to_fit();
        self.prefixes = self.by_subject.keys().filter_map(|subject| subject.prefixes).collect();
    }
}
