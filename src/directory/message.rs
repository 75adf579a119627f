//! What peers and the directory say to each other. Variants are only ever appended.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Census, Claim, ClusterReply, ClusterRequest, Mark, Origin, Page};
use super::{Description, Join, KeyList, Roster};
use crate::error::{Error, Result};
use crate::id::{Key, MemberId, NodeId, OfferId, OpId, PeerId};
use crate::layout::{Footprint, Region, Spec};
use crate::placement::{Labels, Resources};
use crate::wire::message::Transports;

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
    /// Of the abstract socket on which it listens, if it is `local`.
    pub fn socket_name(&self) -> String {
        format!("tensorwire-{}", self.peer)
    }
}

/// A node of the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its id.
    pub id: NodeId,
    /// The `HOST:PORT` that clients dial.
    pub address: String,
    /// The name of its machine.
    pub host: String,
    /// Whether it holds the directory.
    pub leader: bool,
    /// Peers that have connected to it and hold a lease.
    pub peers: u64,
    /// Keys that are offered or stored in the whole cluster; 0 unless it leads.
    pub keys: u64,
    /// The size of its store; 0 if it has none.
    pub store_bytes: u64,
    /// What values and slots take of that.
    pub store_used_bytes: u64,
    /// The room that its store has on disk.
    pub spill_bytes: u64,
    /// What values take of that.
    pub spill_used_bytes: u64,
    /// Values in its store, in memory or on disk.
    pub values: u64,
    /// Its labels, with those that are built in.
    pub labels: Labels,
    /// The totals of its resources.
    pub resources: Resources,
    /// What reservations leave of them.
    pub free: Resources,
}

impl NodeInfo {
    pub(crate) fn new(id: NodeId, address: String, host: String) -> Self {
        let Usage { store_bytes, store_used_bytes, spill_bytes, spill_used_bytes, values } = Usage::default();
        Self {
            id,
            address,
            host,
            leader: true,
            peers: 0,
            keys: 0,
            store_bytes,
            store_used_bytes,
            spill_bytes,
            spill_used_bytes,
            values,
            labels: Labels::default(),
            resources: Resources::default(),
            free: Resources::default(),
        }
    }

    pub(super) fn set_usage(&mut self, usage: Usage) {
        (self.store_bytes, self.store_used_bytes, self.values) =
            (usage.store_bytes, usage.store_used_bytes, usage.values);
        (self.spill_bytes, self.spill_used_bytes) = (usage.spill_bytes, usage.spill_used_bytes);
    }
}

/// How full a store is; see [`NodeInfo`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub store_bytes: u64,
    pub store_used_bytes: u64,
    pub spill_bytes: u64,
    pub spill_used_bytes: u64,
    pub values: u64,
}

/// How an offer was made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Traits {
    pub sent: bool,
    pub replica: bool,
    pub relay: bool,
    pub stored: bool,
    pub shard: bool,
    /// Whether the owner can walk it in the reader's order of dimensions.
    pub reorderable: bool,
}

/// An offer, as its owner announces it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub offer: OfferId,
    pub key: Key,
    pub version: u64,
    pub footprint: Footprint,
    pub traits: Traits,
    #[serde(with = "serde_bytes")]
    pub meta: Vec<u8>,
    pub standing: Standing,
}

/// Why an offer is announced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Standing {
    New,
    /// A relay's copy of the entry with this epoch. It must not bring back a key deleted meanwhile.
    CopyOf(u64),
    /// An earlier leader listed it, so replicas of it may have arrived first.
    Again,
    /// It takes the place of whatever it overlaps.
    Replacing,
    /// A value that a leader has listed with this stamp, or 0 if the store never heard. It stands beside
    /// copies with the same one, and takes the place of what is older.
    Kept(u64),
    /// One of several copies, which are listed together.
    Copy(Origin),
}

impl Standing {
    /// Whether an earlier leader had it.
    pub fn is_old(self) -> bool {
        matches!(self, Self::Again | Self::Kept(_))
    }
}

/// One key that a reader waits for.
#[derive(Debug, Clone, Serialize, Deserialize)]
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
    pub traits: Traits,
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
pub(crate) struct Ticket {
    pub reader: PeerId,
    /// The fetch; `None` for a skip, which counts only if its peer has not been counted.
    pub op: Option<OpId>,
    pub readers: u32,
}

/// Consecutive keys of an op.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Keys {
    pub op: OpId,
    pub first: u32,
    pub keys: KeyList,
    pub version: Option<u64>,
}

/// From a peer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Starts or extends the lease. `sent_at` is on the peer's clock, and is echoed.
    Renew {
        sent_at: Duration,
    },
    /// Opens a second connection to the same leader with the offers in `span` that the peer still has.
    Resume {
        kept: Vec<OfferId>,
        span: std::ops::RangeInclusive<OfferId>,
    },
    Announce {
        listings: Vec<Listing>,
    },
    Retract {
        offers: Vec<OfferId>,
    },
    /// This reader was the last of a `send`, whose name is free from here on.
    Spent {
        owner: PeerId,
        offer: OfferId,
    },
    Resolve {
        op: OpId,
        wants: Vec<Want>,
    },
    /// The reader neither waits for these keys nor reads them any more; `None` is all of the op.
    Settle {
        op: OpId,
        indices: Option<Vec<u32>>,
    },
    /// Counts the peer as a reader of every `send` of the keys, now and within `wait`. Owners that
    /// have not confirmed within `patience` are not waited for. A fetch names the sources that it has
    /// `read`: they may be gone, and what comes in their place is another hand-off.
    Skip {
        keys: Keys,
        ticket: Ticket,
        read: Vec<Located>,
        wait: Duration,
        patience: Duration,
    },
    Delete(Keys),
    Confirm {
        errand: u64,
        refused: Vec<(OfferId, Error)>,
    },
    Exists(Keys),
    Stat(Keys),
    List {
        op: OpId,
        prefix: String,
        after: Option<Key>,
    },
    Nodes {
        op: OpId,
    },
    Goodbye,
    /// Would these consecutive keys of a `put` be refused? Answered by `Finished`.
    Vet {
        op: OpId,
        first: u32,
        listings: Vec<Option<Listing>>,
    },
    /// `Exists`, once the stores have promised not to evict the keys for this long.
    Hold {
        keys: Keys,
        time: Duration,
    },
    Usage(Usage),
    /// Answered by `Roster`, once every rank of the group has joined.
    Join(Join),
    Leave {
        seat: MemberId,
    },
    Cluster(ClusterRequest),
    /// Opens the connection of a peer that has had a leader, before even its `Renew`.
    Return(Box<Claim>),
    /// One copy of this key of a put has failed.
    Forsake {
        op: OpId,
        index: u32,
        error: Error,
    },
    Survey(super::SurveyRequest),
    /// Answered by `Finished`.
    Commit(Box<super::Commit>),
    /// A page of the journal that the peer has carried for an earlier leader.
    Journal(Box<Page>),
    /// It has said everything again. Answered by `Admitted`.
    Returned,
    /// It has read that answer.
    Admitted,
    /// A carrier has this write of the journal.
    Carried {
        serial: u64,
    },
}

/// To a peer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Reply {
    Renewed {
        sent_at: Duration,
        /// It never outlasts the leader's own mandate.
        lease: Duration,
        /// For how long the leader ends no removal that concerns the peer without it.
        promise: Duration,
        /// The leader's latest. An admitted peer has been told of every removal up to it.
        stamp: u64,
        /// Whether the peer's copy of the journal is being kept up.
        carries: bool,
    },
    Announced {
        results: Vec<(OfferId, Result<()>)>,
        /// As in `Renewed`.
        stamp: u64,
    },
    Resolved {
        op: OpId,
        answers: Vec<Answer>,
        contacts: Vec<Contact>,
    },
    /// A `Skip`, `Delete` or `Vet` is done for `count` keys.
    Finished {
        op: OpId,
        first: u32,
        count: u32,
        failures: Vec<(u32, Error)>,
    },
    Exists {
        op: OpId,
        first: u32,
        versions: Vec<Option<u64>>,
    },
    Stat {
        op: OpId,
        first: u32,
        stats: Vec<Option<Description>>,
    },
    /// One page; the next starts after `more`.
    List {
        op: OpId,
        stats: Vec<(Key, Description)>,
        more: Option<Key>,
    },
    Nodes {
        op: OpId,
        nodes: Vec<NodeInfo>,
    },
    /// The offers were deleted or replaced.
    Revoke {
        errand: Option<u64>,
        offers: Vec<OfferId>,
    },
    Skipped {
        errand: Option<u64>,
        offers: Vec<OfferId>,
        ticket: Ticket,
    },
    Hold {
        errand: Option<u64>,
        offers: Vec<OfferId>,
        time: Duration,
    },
    /// One whole value of this store has replaced another of the same dtype and shape.
    Succeeded {
        old: OfferId,
        new: OfferId,
    },
    Roster {
        seat: MemberId,
        roster: Result<Roster>,
    },
    Cluster(ClusterReply),
    /// For an owner or a carrier to bring to the next leader.
    Census(Box<Census>),
    /// For a store to announce these values with as [`Standing::Kept`]. It comes before their `Announced`.
    Stamped {
        stamps: Vec<(OfferId, u64)>,
    },
    Survey(super::SurveyReply),
    /// The peer holds nothing that this leader has refused or revoked so far.
    Admitted {
        mark: Mark,
        /// As in `Renewed`.
        carries: bool,
    },
    /// For a carrier. It confirms each whole write with `Carried`.
    Journal(Box<Page>),
}
