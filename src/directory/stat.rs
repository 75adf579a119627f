//! What `stat` and `list` say of a key, to the caller and on the wire.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::catalog::{Away, Entry};
use crate::id::Key;
use crate::layout::{DType, Spec};

/// Complete versions that a [`Stat`] lists.
const VERSIONS_LISTED: usize = 64;

/// What the directory knows of a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stat {
    /// The key.
    pub key: std::sync::Arc<str>,
    /// The dtype; `uint8` for a raw offer.
    pub dtype: DType,
    /// The shape of the whole tensor.
    pub shape: Vec<u64>,
    /// Whether it was offered as raw bytes.
    pub raw: bool,
    /// The size of the whole tensor.
    pub len_bytes: u64,
    /// The version described: the one named, else the newest complete one, else the newest.
    pub version: u64,
    /// Whether the offers cover the whole tensor.
    pub complete: bool,
    /// How many shards and replicas are offered.
    pub sources: u32,
    /// Whether it is offered by `send`.
    pub sent: bool,
    /// Whether it is in a store.
    pub stored: bool,
    /// The bytes given with the offer.
    #[serde(with = "serde_bytes")]
    pub meta: Vec<u8>,
    /// The newest 64 complete versions, ascending.
    pub versions: Vec<u64>,
}

/// A [`Stat`] without its key. Most need no allocation, which in a large directory's heap misses the cache.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    spec: Spec,
    len_bytes: u64,
    version: u64,
    complete: bool,
    sources: u32,
    sent: bool,
    stored: bool,
    #[serde(with = "serde_bytes")]
    meta: Vec<u8>,
    versions: SmallVec<[u64; 2]>,
}

impl Description {
    /// `entries` gives the named version of one key, or all of them, newest first.
    pub(super) fn of<'a, I: Iterator<Item = &'a Entry>>(
        entries: impl Fn(Option<u64>) -> I,
        version: Option<u64>,
        away: &Away,
    ) -> Option<Self> {
        let complete = entries(None).filter(|entry| entry.is_complete(away));
        let mut versions: SmallVec<_> = complete.map(|entry| entry.version).take(VERSIONS_LISTED).collect();
        let mut described = entries(version.or(versions.first().copied()));
        let entry = described.find(|entry| entry.visible(away).next().is_some())?;
        versions.reverse();
        Some(Self {
            spec: entry.spec.clone(),
            len_bytes: entry.spec.len_bytes(),
            version: entry.version,
            complete: entry.is_complete(away),
            sources: entry.visible(away).count() as u32,
            sent: entry.visible(away).any(|source| source.traits.sent),
            stored: entry.visible(away).any(|source| source.traits.stored),
            meta: entry.meta().to_vec(),
            versions,
        })
    }

    pub fn named(self, key: Key) -> Stat {
        let Self { spec, len_bytes, version, complete, sources, sent, stored, meta, versions } = self;
        let (Spec { dtype, shape, raw }, versions) = (spec, versions.into_vec());
        let shape = shape.into_vec();
        Stat { key, dtype, shape, raw, len_bytes, version, complete, sources, sent, stored, meta, versions }
    }
}
