//! The entries of every key: found by hash, listed in order, and small, since there may be millions.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops::Bound;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::catalog::Entry;
use crate::id::Key;

#[derive(Debug)]
struct Versions {
    key: Key,
    newest: Entry,
    /// Ascending. Most keys have none.
    #[expect(clippy::box_collection, reason = "a pointer is a quarter of an empty queue")]
    older: Option<Box<VecDeque<Entry>>>,
}

#[derive(Debug, Default)]
pub(super) struct Names {
    by_hash: HashTable<Box<Versions>>,
    ordered: BTreeSet<Key>,
}

fn hash(key: &str) -> u64 {
    FxBuildHasher.hash_one(key)
}

fn position(entries: &VecDeque<Entry>, version: u64) -> Result<usize, usize> {
    entries.binary_search_by_key(&version, |entry| entry.version)
}

impl Versions {
    /// Newest first.
    fn entries(&self, version: Option<u64>) -> impl Iterator<Item = &Entry> + Clone {
        let newest = version.is_none_or(|version| version == self.newest.version).then_some(&self.newest);
        let older =
            self.older.as_deref().map(|older| match version.map(|version| position(older, version)) {
                None => older.range(..),
                Some(Ok(index)) => older.range(index..=index),
                Some(Err(_)) => older.range(..0),
            });
        newest.into_iter().chain(older.unwrap_or_default().rev())
    }
}

impl Names {
    pub fn len(&self) -> usize {
        self.ordered.len()
    }

    /// The named version of a key, or all of them, newest first.
    pub fn entries(&self, key: &str, version: Option<u64>) -> impl Iterator<Item = &Entry> + Clone {
        let versions = self.by_hash.find(hash(key), |versions| *versions.key == *key);
        versions.into_iter().flat_map(move |versions| versions.entries(version))
    }

    /// Brings the entries of a batch into the cache. Here the misses overlap; one lookup at a time, each
    /// waits for the last.
    pub fn warm<'a>(&self, keys: impl Iterator<Item = &'a Key>) {
        let hashes: Vec<_> = keys.map(|key| hash(key)).collect();
        let likely: Vec<_> =
            hashes.into_iter().filter_map(|hash| self.by_hash.iter_hash(hash).next()).collect();
        let likely: Vec<&Versions> = likely.into_iter().map(|versions| &**versions).collect();
        for Versions { newest, key, .. } in &likely {
            black_box((newest.version, newest.sources.len(), key.len()));
        }
        for Versions { key, .. } in likely {
            black_box((key.bytes().next(), key.bytes().last()));
        }
    }

    pub fn entry_mut(&mut self, key: &str, version: u64) -> Option<&mut Entry> {
        let versions = self.by_hash.find_mut(hash(key), |versions| *versions.key == *key)?;
        if versions.newest.version == version {
            return Some(&mut versions.newest);
        }
        let older = versions.older.as_deref_mut()?;
        position(older, version).ok().map(|index| &mut older[index])
    }

    /// Finds or makes an entry. The key that comes with it is the copy that is kept here.
    pub fn entry_or(&mut self, key: &Key, version: u64, make: impl Fn() -> Entry) -> (Key, &mut Entry) {
        let slot = self.by_hash.entry(hash(key), |versions| versions.key == *key, |other| hash(&other.key));
        let first = || {
            self.ordered.insert(Key::clone(key));
            Box::new(Versions { key: Key::clone(key), newest: make(), older: None })
        };
        let Versions { key, newest, older } = &mut **slot.or_insert_with(first).into_mut();
        if version > newest.version {
            older.get_or_insert_default().push_back(std::mem::replace(newest, make()));
        }
        if version == newest.version {
            return (Key::clone(key), newest);
        }
        let older = older.get_or_insert_default();
        let index = position(older, version).unwrap_or_else(|index| {
            older.insert(index, make());
            index
        });
        (Key::clone(key), &mut older[index])
    }

    pub fn remove(&mut self, key: &str, version: u64) {
        let Ok(mut slot) = self.by_hash.find_entry(hash(key), |versions| *versions.key == *key) else {
            return;
        };
        let Versions { newest, older, .. } = &mut **slot.get_mut();
        match older.as_deref_mut() {
            Some(older) if newest.version == version => {
                *newest = older.pop_back().expect("none is kept empty")
            }
            Some(older) => drop(position(older, version).map(|index| older.remove(index))),
            None if newest.version == version => {
                self.ordered.remove(key);
                return drop(slot.remove());
            }
            None => {}
        }
        older.take_if(|older| older.is_empty());
    }

    /// The keys from `start` on, in order.
    pub fn keys_from(&self, start: Bound<&str>) -> impl Iterator<Item = &Key> {
        self.ordered.range::<str, _>((start, Bound::Unbounded))
    }

    /// How many keys have such an entry.
    pub fn count(&self, wanted: impl Fn(&Entry) -> bool) -> usize {
        self.by_hash.iter().filter(|versions| versions.entries(None).any(&wanted)).count()
    }
}
