//! The entries of every key: found by hash, listed in order, and small, since there may be millions.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::ops::Bound;

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::catalog::Entry;
use crate::cache;
use crate::id::Key;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::wire::directory::KeyList;

/// Keys whose lookups overlap. With many more, the first have left the TLB when their turn comes.
pub(super) const WARMED_KEYS: usize = 64;

type Warmed<T> = SmallVec<[T; WARMED_KEYS]>;

#[derive(Debug)]
pub(super) struct Newest {
    key: Key,
    entry: Entry,
}

#[derive(Debug, Default)]
pub(super) struct KeyMap {
    by_hash: HashTable<Box<Newest>>,
    /// The versions before the newest: ascending, and never empty. Most keys have none.
    older: FxHashMap<Key, VecDeque<Entry>>,
    ordered: BTreeSet<Key>,
    /// Up to a message of new keys that are not in `ordered` yet, since their owner need not wait for that.
    unordered: Vec<Key>,
}

fn hash(key: &str) -> u64 {
    FxBuildHasher.hash_one(key)
}

fn position(entries: &VecDeque<Entry>, version: u64) -> Result<usize, usize> {
    entries.binary_search_by_key(&version, |entry| entry.version)
}

impl KeyMap {
    pub fn len(&self) -> usize {
        self.by_hash.len()
    }

    pub fn newest(&self, key: &str) -> Option<&Newest> {
        self.by_hash.find(hash(key), |newest| *newest.key == *key).map(Box::as_ref)
    }

    /// The named version of a key that has been looked up, or all of them, newest first. It looks for older
    /// versions only when it comes to them.
    pub fn versions<'a>(
        &'a self,
        newest: Option<&'a Newest>,
        version: Option<u64>,
    ) -> impl Iterator<Item = &'a Entry> + Clone {
        let older = newest.into_iter().filter_map(|newest| self.older.get(&newest.key));
        let older = older.flat_map(move |older| match version.map(|version| position(older, version)) {
            None => older.range(..).rev(),
            Some(Ok(index)) => older.range(index..=index).rev(),
            Some(Err(_)) => older.range(..0).rev(),
        });
        let is_wanted = |entry: &&Entry| version.is_none_or(|version| version == entry.version);
        newest.map(|newest| &newest.entry).filter(is_wanted).into_iter().chain(older)
    }

    /// Brings the entries of up to [`WARMED_KEYS`] keys into the cache. Here the misses overlap; one lookup at
    /// a time, each waits for the last.
    pub fn warm<'a>(&self, keys: impl Iterator<Item = &'a str>) {
        if keys.size_hint().0 > 1 {
            self.fetch_likely(keys);
        }
    }

    /// For each key, the first entry that its hash finds, which is nearly always its own if it has one.
    fn fetch_likely<'a>(&self, keys: impl Iterator<Item = &'a str>) -> Warmed<Option<&Newest>> {
        let hashes: Warmed<_> = keys.map(hash).collect();
        let slots: Warmed<_> = hashes.into_iter().map(|hash| self.by_hash.iter_hash(hash).next()).collect();
        let likely: Warmed<_> = slots.into_iter().map(|slot| slot.map(Box::as_ref)).collect();
        likely.iter().flatten().for_each(|&newest| cache::prefetch_value::<Newest>(newest));
        likely.iter().flatten().for_each(|newest| cache::prefetch_value(&*newest.key));
        likely
    }

    /// Answers a question about each key.
    pub fn map_each<T>(&self, keys: &KeyList, answer: impl Fn(Option<&Newest>) -> T) -> Vec<T> {
        let (mut answers, mut ahead, mut keys) = (Vec::with_capacity(keys.len()), keys.iter(), keys.iter());
        while keys.len() > 0 {
            let likely = self.fetch_likely(ahead.by_ref().take(WARMED_KEYS));
            answers.extend(likely.into_iter().zip(&mut keys).map(|(likely, key)| {
                answer(likely.and_then(|found| if *found.key == *key { likely } else { self.newest(key) }))
            }));
        }
        answers
    }

    pub fn entry_mut(&mut self, key: &str, version: u64) -> Option<&mut Entry> {
        let newest = self.by_hash.find_mut(hash(key), |newest| *newest.key == *key)?;
        if newest.entry.version == version {
            return Some(&mut newest.entry);
        }
        let older = self.older.get_mut(key)?;
        position(older, version).ok().map(|index| &mut older[index])
    }

    /// Finds or makes an entry. The key that comes with it is the copy that is kept here.
    pub fn entry_or(&mut self, key: &Key, version: u64, make: impl Fn() -> Entry) -> (Key, &mut Entry) {
        if self.unordered.len() == MESSAGE_ITEMS_MAX {
            self.order();
        }
        if self.by_hash.len() == self.by_hash.capacity() {
            self.grow();
        }
        let slot = self.by_hash.entry(hash(key), |newest| newest.key == *key, |other| hash(&other.key));
        let first = || {
            self.unordered.push(Key::clone(key));
            Box::new(Newest { key: Key::clone(key), entry: make() })
        };
        let Newest { key, entry } = &mut **slot.or_insert_with(first).into_mut();
        if version > entry.version {
            self.older.entry(Key::clone(key)).or_default().push_back(std::mem::replace(entry, make()));
        }
        if version == entry.version {
            return (Key::clone(key), entry);
        }
        let older = self.older.entry(Key::clone(key)).or_default();
        let index = position(older, version).unwrap_or_else(|index| {
            older.insert(index, make());
            index
        });
        (Key::clone(key), &mut older[index])
    }

    /// The table would do this itself, but wait for each entry and key in turn, while no request is served.
    fn grow(&mut self) {
        let larger = HashTable::with_capacity(2 * self.by_hash.len());
        let mut entries = std::mem::replace(&mut self.by_hash, larger).into_iter();
        while entries.len() > 0 {
            let next: Warmed<_> = entries.by_ref().take(WARMED_KEYS).collect();
            next.iter().for_each(|newest| cache::prefetch_value(&newest.key));
            next.iter().for_each(|newest| cache::prefetch_value(&*newest.key));
            for newest in next {
                self.by_hash.insert_unique(hash(&newest.key), newest, |other| hash(&other.key));
            }
        }
    }

    pub fn remove(&mut self, key: &str, version: u64) {
        self.order();
        let Ok(mut slot) = self.by_hash.find_entry(hash(key), |newest| *newest.key == *key) else { return };
        let newest = &mut slot.get_mut().entry;
        let Some(older) = self.older.get_mut(key) else {
            if newest.version == version {
                self.ordered.remove(key);
                slot.remove();
            }
            return;
        };
        if newest.version == version {
            *newest = older.pop_back().expect("none is kept empty");
        } else if let Ok(index) = position(older, version) {
            older.remove(index);
        }
        if older.is_empty() {
            self.older.remove(key);
        }
    }

    pub fn order(&mut self) {
        self.ordered.extend(self.unordered.drain(..));
    }

    /// The keys with a prefix that come `after` one, in order, as of the last [`Self::order`].
    pub fn under(&self, prefix: &str, after: Option<&str>) -> impl Iterator<Item = &Key> {
        let start = after.map_or(Bound::Included(prefix), Bound::Excluded);
        self.ordered.range::<str, _>((start, Bound::Unbounded)).take_while(move |key| key.starts_with(prefix))
    }

    /// How many keys have such an entry.
    pub fn count(&self, wanted: impl Fn(&Entry) -> bool) -> usize {
        self.by_hash.iter().filter(|newest| self.versions(Some(newest), None).any(&wanted)).count()
    }
}
