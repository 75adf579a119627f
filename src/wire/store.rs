//! What a peer and its node's store say on a link, besides reads.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::directory::Contact;
use crate::error::{Result, ensure};
use crate::id::{Key, OfferId, OpId};
use crate::layout::Footprint;
use crate::limits::{KEY_BYTES_MAX, MESSAGE_ITEMS_MAX, META_BYTES_MAX, VERSION_MAX};

/// What holds for every value of one `put`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PutParams {
    pub version: u64,
    pub replace: bool,
    pub evictable: bool,
    pub ttl: Option<Duration>,
    #[serde(with = "serde_bytes")]
    pub meta: Vec<u8>,
    /// The writer's put that stores these values elsewhere too.
    pub copy_of: Option<OpId>,
}

/// Where the bytes of a value are.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PutSource {
    /// Right here. The store does not keep them waiting: without room it answers `Deferred`.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// In an unlisted offer of the writer's, for the store to read.
    Lent(OfferId),
    /// In a slot of the writer's, whose use of it ends here unless it is `kept`.
    Filled { slot: OfferId, kept: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PutItem {
    pub index: u32,
    pub key: Key,
    pub footprint: Footprint,
    pub shard: bool,
    pub source: PutSource,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToStore {
    /// Stores values. Each is answered by its index in `Answers`.
    Put { op: OpId, params: PutParams, wait: Duration, writer: Contact, items: Vec<PutItem> },
    /// Slots of these sizes. This and `Pin` need a link that carries descriptors.
    Reserve { op: OpId, wait: Duration, sizes: Vec<(u32, u64)> },
    /// Keeps values in place for the peer to map.
    Pin { op: OpId, values: Vec<(u32, OfferId)> },
    /// Ends one use of each slot or pin.
    Release { values: Vec<OfferId> },
    /// Ends the items of the op that still wait for room.
    Cancel { op: OpId },
}

impl ToStore {
    /// Refuses what no peer of ours would ask, and what the leader would hold against the store.
    pub fn check(&self) -> Result<()> {
        let count = match self {
            Self::Put { params, items, .. } => {
                items.iter().try_for_each(|item| item.footprint.check())?;
                let sound = params.version <= VERSION_MAX
                    && params.meta.len() <= META_BYTES_MAX
                    && items.iter().all(|item| item.key.len() <= KEY_BYTES_MAX);
                ensure!(sound, Io, "it put a value that is past the limits");
                items.len()
            }
            Self::Reserve { sizes, .. } => sizes.len(),
            Self::Pin { values, .. } => values.len(),
            Self::Release { values } => values.len(),
            Self::Cancel { .. } => 0,
        };
        ensure!(count <= MESSAGE_ITEMS_MAX, Io, "it asked for more than the protocol allows");
        Ok(())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StoreAnswer {
    /// A slot or a pinned value, for the peer to use until it releases it.
    At { value: OfferId, offset: u64 },
    /// The value is listed.
    Stored,
    /// There is no room for an inline value now. The writer puts it again in a way that can wait.
    Deferred,
}

/// For the key at that index of a writer's op.
pub(crate) type ItemAnswer = (u32, Result<StoreAnswer>);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromStore {
    /// Comes before the first `At`, with the arena's descriptor and a lifeline. The store takes back
    /// a peer's slots and pins unasked only when that socket closes, which shows that it has unmapped them.
    Arena { len_bytes: u64 },
    /// For some items of a `Put`, `Reserve` or `Pin`, by index.
    Answers { op: OpId, answers: Vec<ItemAnswer> },
}
