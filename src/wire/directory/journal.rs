//! Tombstones, the pages in which a leader's journal carries them, and a carrier's copy of those pages.

use serde::{Deserialize, Serialize};

use super::Listing;
use crate::id::PeerId;
use crate::layout::Footprint;
use crate::limits::{BATCH_KEYS_MAX, MESSAGE_ITEMS_MAX};

/// Tombstones in a journal. With more, it starts afresh, and vouches for no owner that is away.
pub(crate) const TOMBSTONES_MAX: usize = BATCH_KEYS_MAX;

pub(crate) type PrefixLengths = (u32, u32);

/// Which offers a tombstone ends. A `version` or an `owner` of `None` is any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Subject {
    /// A hash, so that etcd holds no key. A collision drops a value, and never keeps one.
    key: u64,
    /// If set, the hash is of so many first bytes of the key and of the `meta`.
    pub prefixes: Option<PrefixLengths>,
    version: Option<u64>,
    owner: Option<PeerId>,
}

/// A deletion or replacement. It ends the offers of owners that have not heard of its stamp.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Tombstone {
    pub subject: Subject,
    /// The shard that has replaced what it overlaps; `None` for all of the tensor.
    pub shard: Option<Box<Footprint>>,
    pub stamp: u64,
}

fn hash(key: &[u8], meta: &[u8]) -> u64 {
    let hash = blake3::Hasher::new().update(key).update(meta).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

impl Subject {
    /// Every subject under which a tombstone could end this offer, given the prefix lengths that are in use.
    pub fn all_of<'a>(
        owner: PeerId,
        listing: &'a Listing,
        prefixes: impl Iterator<Item = PrefixLengths> + 'a,
    ) -> impl Iterator<Item = Self> + 'a {
        let key = hash(listing.key.as_bytes(), &[]);
        let by_key = [None, Some(listing.version)].into_iter().flat_map(move |version| {
            [None, Some(owner)].map(|owner| Self { key, prefixes: None, version, owner })
        });
        by_key.chain(prefixes.filter_map(|lengths @ (of_key, of_meta)| {
            let key =
                hash(listing.key.as_bytes().get(..of_key as usize)?, listing.meta.get(..of_meta as usize)?);
            Some(Self { key, prefixes: Some(lengths), version: Some(listing.version), owner: None })
        }))
    }
}

impl Tombstone {
    pub fn new(
        key: &str,
        version: Option<u64>,
        shard: Option<&Footprint>,
        owner: Option<PeerId>,
        stamp: u64,
    ) -> Self {
        let subject = Subject { key: hash(key.as_bytes(), &[]), prefixes: None, version, owner };
        Self { subject, shard: shard.cloned().map(Box::new), stamp }
    }

    /// For anyone's offers of a version whose key and `meta` begin like these.
    pub fn under(prefix: &str, meta: &[u8], version: u64, stamp: u64) -> Self {
        let (key, prefixes) = (hash(prefix.as_bytes(), meta), Some((prefix.len() as u32, meta.len() as u32)));
        Self { subject: Subject { key, prefixes, version: Some(version), owner: None }, shard: None, stamp }
    }

    /// Whether an offer of its subject has any element of its shard.
    pub fn covers(&self, Listing { footprint, flags, .. }: &Listing) -> bool {
        self.shard.as_deref().is_none_or(|shard| {
            let meets =
                || shard.region == footprint.region || shard.region.intersect(&footprint.region).is_some();
            !flags.shard || shard.spec != footprint.spec || footprint.check().is_err() || meets()
        })
    }
}

/// What a journal says of itself.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct JournalHeader {
    /// Shared by leaders that have each taken over the journal of the one before. Their stamps ascend.
    pub lineage: u64,
    pub incarnation: u64,
    /// Counts the writes of this leader.
    pub serial: u64,
    /// The journal has all that an owner has missed, if that owner has heard of this stamp or a later one.
    pub horizon: u64,
    /// The leader's latest stamp.
    pub stamp: u64,
}

/// A part of one write of a journal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct JournalPage {
    pub header: JournalHeader,
    /// It begins a snapshot, which takes the place of all earlier pages once it is whole.
    pub begins_snapshot: bool,
    pub ends_write: bool,
    tombstones: Vec<Tombstone>,
}

impl JournalPage {
    /// The pages of one write, of which there is at least one.
    pub fn fill(header: JournalHeader, is_snapshot: bool, tombstones: &[Tombstone]) -> Vec<Self> {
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
    pages: Vec<JournalPage>,
    /// A snapshot that is not whole yet.
    incoming: Vec<JournalPage>,
}

impl JournalCopy {
    /// Any two neighbouring pages hold more than fits one page.
    pub const PAGES_MAX: usize = 2 * TOMBSTONES_MAX / MESSAGE_ITEMS_MAX + 2;

    pub fn push(&mut self, mut page: JournalPage) {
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
    pub fn pages(&self) -> &[JournalPage] {
        &self.pages
    }

    pub fn header(&self) -> Option<JournalHeader> {
        self.pages.last().map(|page| page.header)
    }

    pub fn into_tombstones(self) -> impl Iterator<Item = Tombstone> {
        self.pages.into_iter().flat_map(|page| page.tombstones)
    }
}
