//! A survey: one peer asks, through the directory, what all the others are doing.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::id::PeerId;

/// What an op waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Awaited {
    /// An answer of the leader, or a connection to it.
    Node,
    /// Somebody to offer the key.
    Offer,
    /// The owners from which it reads, or that have to confirm a `delete` or a `skip`.
    Owner,
    /// Readers: those in flight or, for a `send` that has none, one to come.
    Reader,
    /// A store, which may be waiting for room.
    Store,
    /// A node that matches and has room.
    Placement,
    /// Other ranks of its group.
    Rank,
    /// The collectives of its group that were called before it.
    Turn,
    /// A collective of `nccl` or `hccl`, which all ranks have started.
    Device,
}

impl Awaited {
    /// Its name in C, in Python and in the command.
    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Offer => "offer",
            Self::Owner => "owner",
            Self::Reader => "reader",
            Self::Store => "store",
            Self::Placement => "placement",
            Self::Rank => "rank",
            Self::Turn => "turn",
            Self::Device => "device",
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An op in flight, and whom it waits for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpInfo {
    /// Such as `fetch`, `recv` or `all_reduce`. `get` and `pin` are a `fetch`, `create` and `commit` a `put`.
    pub verb: String,
    /// How long it has run, to a few milliseconds.
    pub age: Duration,
    /// The first of its keys that has not ended.
    pub key: Option<String>,
    /// How many of its keys have not ended.
    pub keys_left: u64,
    /// The name of its group, if it is a group's.
    pub group: Option<String>,
    /// The tag of a group's `send` or `recv`.
    pub tag: Option<u32>,
    /// What it waits for.
    pub waits_for: Awaited,
    /// The peers that it waits for, where they are known.
    pub peers: Vec<PeerId>,
    /// In a group, the rank of each of those peers.
    pub ranks: Vec<u32>,
}

/// A peer's rank in one group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Membership {
    /// The name of the group.
    pub group: String,
    /// The peer's rank.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
}

/// What a peer says of itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// Its present offers.
    pub offers: u64,
    /// Its links to other peers.
    pub links: u64,
    /// For each transport, the bytes that it has sent and those that it has received.
    pub traffic: Vec<(crate::wire::message::Transport, u64, u64)>,
    /// The groups that it is in, or is joining.
    pub groups: Vec<Membership>,
    /// How many ops it runs.
    pub op_count: u64,
    /// The oldest of them, within [`SURVEY_OPS_MAX`](crate::limits::SURVEY_OPS_MAX).
    pub ops: Vec<OpInfo>,
}

/// A peer that is connected to the leader.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its id.
    pub id: PeerId,
    /// The name of its machine.
    pub host: String,
    /// Its process, as that process numbers itself.
    pub pid: u32,
    /// The name of that process.
    pub program: String,
    /// Whether it runs the store of a node.
    pub is_store: bool,
    /// False once it has been silent for a whole lease.
    pub has_lease: bool,
    /// `None` if it did not answer in time.
    pub activity: Option<Activity>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum SurveyRequest {
    /// Sent on every connection.
    Introduce { host: String, pid: u32, program: String, is_store: bool },
    /// Answered by `Called`, and then by one `Answer` for each peer there that is alive and has a lease.
    Start { survey: u64 },
    /// A peer's answer to a `Question`.
    Answer { asker: PeerId, survey: u64, activity: Box<Activity> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum SurveyReply {
    /// One page of the peers.
    Called { survey: u64, peers: Vec<PeerInfo>, is_last: bool },
    /// Answered by `Answer`, which the directory passes on to the asker.
    Question { asker: PeerId, survey: u64 },
    /// What one peer has answered.
    Answer { survey: u64, peer: PeerId, activity: Box<Activity> },
}
