//! What `stat` and `list` say of a key, to the caller and on the wire.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::id::Key;
use crate::layout::{DType, Spec};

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
    pub spec: Spec,
    pub len_bytes: u64,
    pub version: u64,
    pub complete: bool,
    pub sources: u32,
    pub sent: bool,
    pub stored: bool,
    #[serde(with = "serde_bytes")]
    pub meta: Vec<u8>,
    pub versions: SmallVec<[u64; 2]>,
}

impl Description {
    pub fn named(self, key: Key) -> Stat {
        let Self { spec, len_bytes, version, complete, sources, sent, stored, meta, versions } = self;
        let (Spec { dtype, shape, raw }, versions) = (spec, versions.into_vec());
        let shape = shape.into_vec();
        Stat { key, dtype, shape, raw, len_bytes, version, complete, sources, sent, stored, meta, versions }
    }
}
