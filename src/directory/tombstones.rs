//! Tombstones, the pages in which a leader's [journal](super::journal) carries them, and a copy of that.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Listing;
use crate::id::PeerId;
use crate::layout::Footprint;
use crate::limits::{BATCH_KEYS_MAX, MESSAGE_ITEMS_MAX, SOURCES_MAX};

/// Tombstones in a journal. With more, it starts afresh, and vouches for no owner that is away.
pub(super) const TOMBSTONES_MAX: usize = BATCH_KEYS_MAX;

type PrefixLengths = (u32, u32);

/// Whose offers of what. `None` is any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Subject {
    /// A hash, so that etcd holds no key. A collision drops a value, and never keeps one.
    key: u64,
    /// If set, the hash is of so many first bytes of the key and of the `meta`.
    prefixes: Option<PrefixLengths>,
    version: Option<u64>,
    owner: Option<PeerId>,
}

/// A deletion or replacement. It ends the offers of owners that have not heard of its stamp.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Tombstone {
    subject: Subject,
    /// The shard that has replaced what it overlaps; `None` for all of the tensor.
    shard: Option<Box<Footprint>>,
    stamp: u64,
}

fn hash(key: &[u8], meta: &[u8]) -> u64 {
    let hash = blake3::Hasher::new().update(key).update(meta).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

impl Tombstone {
    pub(super) fn new(
        (key, version): (&str, Option<u64>),
        shard: Option<&Footprint>,
        owner: Option<PeerId>,
        stamp: u64,
    ) -> Self {
        let subject = Subject { key: hash(key.as_bytes(), &[]), prefixes: None, version, owner };
        Self { subject, shard: shard.cloned().map(Box::new), stamp }
    }

    /// For anyone's offers of a version whose key and `meta` begin like these.
    pub(super) fn under(prefix: &str, meta: &[u8], version: u64, stamp: u64) -> Self {
        let (key, prefixes) = (hash(prefix.as_bytes(), meta), Some((prefix.len() as u32, meta.len() as u32)));
        Self { subject: Subject { key, prefixes, version: Some(version), owner: None }, shard: None, stamp }
    }

    fn covers(&self, Listing { footprint, traits, .. }: &Listing) -> bool {
        self.shard.as_deref().is_none_or(|shard| {
            let meets =
                || shard.region == footprint.region || shard.region.intersect(&footprint.region).is_some();
            !traits.shard || shard.spec != footprint.spec || footprint.check().is_err() || meets()
        })
    }
}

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
        let key = hash(listing.key.as_bytes(), &[]);
        let subjects = [None, Some(listing.version)].into_iter().flat_map(|version| {
            [None, Some(owner)].map(|owner| Subject { key, prefixes: None, version, owner })
        });
        let under = self.prefixes.iter().filter_map(|&lengths @ (of_key, of_meta)| {
            let key =
                hash(listing.key.as_bytes().get(..of_key as usize)?, listing.meta.get(..of_meta as usize)?);
            Some(Subject { key, prefixes: Some(lengths), version: Some(listing.version), owner: None })
        });
        let mut found = subjects.chain(under).filter_map(|subject| self.by_subject.get(&subject)).flatten();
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

/// What a journal says of itself.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    /// Shared by leaders that have each taken over the journal of the one before. Their stamps ascend.
    pub(super) lineage: u64,
    pub(super) era: u64,
    /// Counts the writes of this leader.
    pub serial: u64,
    /// The journal has all that an owner has missed, if that owner has heard of this stamp or a later one.
    pub(super) horizon: u64,
    /// The leader's latest.
    pub(super) stamp: u64,
}

/// A part of one write of a journal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Page {
    pub header: Header,
    /// It begins a snapshot, which takes the place of all earlier pages once it is whole.
    pub begins_snapshot: bool,
    pub ends_write: bool,
    tombstones: Vec<Tombstone>,
}

impl Page {
    /// At least one.
    pub(super) fn fill(header: Header, is_snapshot: bool, tombstones: &[Tombstone]) -> Vec<Self> {
        let count = tombstones.len().div_ceil(MESSAGE_ITEMS_MAX).max(1);
        let mut chunks = tombstones.chunks(MESSAGE_ITEMS_MAX);
        let page = |index| Self {
            header,
            begins_snapshot: is_snapshot && index == 0,
            ends_write: index + 1 == count,
            tombstones: chunks.next().unwrap_or_default().to_vec(),
        };
        (0..count).map(page).collect()
    }

    pub fn is_sound(&self) -> bool {
        let mut shards = self.tombstones.iter().filter_map(|tombstone| tombstone.shard.as_ref());
        self.tombstones.len() <= MESSAGE_ITEMS_MAX && shards.all(|shard| shard.check().is_ok())
    }
}

/// A journal as one of its carriers has it.
#[derive(Debug, Default)]
pub(crate) struct JournalCopy {
    pages: Vec<Page>,
    /// A snapshot that is not whole yet.
    incoming: Vec<Page>,
}

impl JournalCopy {
    /// Any two neighbours hold more than fits one page.
    pub const PAGES_MAX: usize = 2 * TOMBSTONES_MAX / MESSAGE_ITEMS_MAX + 2;

    pub fn push(&mut self, mut page: Page) {
        if page.begins_snapshot {
            self.incoming.clear();
        }
        if page.begins_snapshot || !self.incoming.is_empty() {
            if self.incoming.push_mut(page).ends_write {
                self.pages = std::mem::take(&mut self.incoming);
            }
        } else if let Some(last) = self.pages.last_mut() {
            if last.tombstones.len() + page.tombstones.len() <= MESSAGE_ITEMS_MAX {
                last.header = page.header;
                last.tombstones.append(&mut page.tombstones);
            } else {
                self.pages.push(page);
            }
        }
        if self.pages.len().max(self.incoming.len()) > Self::PAGES_MAX {
            *self = Self::default();
        }
    }

    /// Pushing these makes another copy. There are none until a snapshot is whole.
    pub fn pages(&self) -> &[Page] {
        &self.pages
    }

    pub(super) fn header(&self) -> Option<Header> {
        self.pages.last().map(|page| page.header)
    }

    pub(super) fn into_tombstones(self) -> impl Iterator<Item = Tombstone> {
        self.pages.into_iter().flat_map(|page| page.tombstones)
    }
}
