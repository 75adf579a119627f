//! Offers as their owners list them, and as readers ask for them and are sent to them.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::error::Result;
use crate::id::{Key, OfferId, OpId, PeerId};
use crate::layout::{Footprint, Region, Spec};
use crate::wire::transport::Transports;

/// How to reach a peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub peer: PeerId,
    /// Equal for peers under one running kernel.
    pub machine: u64,
    /// Whether it listens for peers of its own machine.
    pub local: bool,
    /// Where it listens for links of any transport. An unspecified IP address stands for the one at
    /// which the reader reaches the node.
    pub tcp: Option<SocketAddr>,
    /// What may carry its tensors.
    pub transports: Transports,
}

impl Contact {
    /// The name of the abstract socket on which it listens, if it is `local`.
    pub fn socket_name(&self) -> String {
        format!("tensorwire-{}", self.peer)
    }
}

/// How an offer was made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OfferFlags {
    pub sent: bool,
    pub replica: bool,
    pub relay: bool,
    pub stored: bool,
    pub shard: bool,
    /// Whether the owner can walk it in the reader's order of dimensions.
    pub reorderable: bool,
    /// The directory does not hear of it.
    pub unlisted: bool,
}

/// An offer, as its owner announces it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub offer: OfferId,
    pub key: Key,
    pub version: u64,
    pub footprint: Footprint,
    pub flags: OfferFlags,
    #[serde(with = "serde_bytes")]
    pub meta: Vec<u8>,
    pub reason: ListingReason,
}

/// Why an offer is announced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ListingReason {
    New,
    /// A relay's copy of the entry with this epoch. It must not bring back a key deleted meanwhile.
    Relayed(u64),
    /// An earlier leader listed it, so replicas of it may have arrived first.
    Again,
    /// It takes the place of whatever it overlaps.
    Replacing,
    /// A value that a leader has listed with this stamp, or 0 if the store never heard. It stands beside
    /// copies with the same one, and takes the place of what is older.
    Kept(u64),
    /// One of several copies, which are listed together.
    Copy(CopyOrigin),
}

impl ListingReason {
    /// Whether an earlier leader had it.
    pub fn is_old(self) -> bool {
        matches!(self, Self::Again | Self::Kept(_))
    }
}

/// The key of a put that a value is a copy of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CopyOrigin {
    pub writer: PeerId,
    pub op: OpId,
    pub index: u32,
    pub replace: bool,
}

/// One key that a reader waits for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Want {
    pub index: u32,
    pub key: Key,
    /// `None` is the whole tensor, whatever it is.
    pub footprint: Option<Footprint>,
    pub version: Option<u64>,
    /// Accept only this life of the key and version, because a read of it has begun.
    pub epoch: Option<u64>,
    /// Sources that have failed this reader.
    pub avoid: Vec<(PeerId, OfferId)>,
    pub wait: Duration,
    pub relay: bool,
    /// A stored value is better than any replica of it.
    pub in_place: bool,
}

/// A source that the directory chose.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Located {
    pub owner: PeerId,
    pub offer: OfferId,
    pub region: Region,
    pub flags: OfferFlags,
}

/// Sources that cover a [`Want`], in the order in which to use them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Found {
    pub version: u64,
    pub epoch: u64,
    pub spec: Spec,
    pub sources: SmallVec<[Located; 1]>,
    /// The key is sent in shards or replicas, so senders that the reader does not need also wait for it.
    pub spread: bool,
}

/// The index of a [`Want`], and what the directory says to it.
pub(crate) type Answer = (u32, Result<Found>);

/// One reader of a `send`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Consumer {
    pub reader: PeerId,
    /// The fetch; `None` for a skip, which counts only if its peer has not been counted.
    pub op: Option<OpId>,
    pub readers: u32,
}
