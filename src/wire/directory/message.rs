//! What peers and the directory say to each other. Variants are only ever appended.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::*;
use crate::error::{Error, Result};
use crate::id::{Key, MemberId, OfferId, OpId, PeerId};

/// Consecutive keys of an op.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Keys {
    pub op: OpId,
    pub first: u32,
    pub keys: KeyList,
    pub version: Option<u64>,
}

impl Keys {
    pub fn finished(&self, failures: Vec<(u32, Error)>) -> Reply {
        Reply::Finished { op: self.op, first: self.first, count: self.keys.len() as u32, failures }
    }
}

/// From a peer to the directory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Starts or extends the lease. `sent_at` is on the peer's clock, and is echoed by `Renewed`.
    Renew { sent_at: Duration },
    /// Opens a second connection to the same leader with the offers in `span` that the peer still has.
    Resume { kept: Vec<OfferId>, span: std::ops::RangeInclusive<OfferId> },
    /// Lists offers. Answered by `Announced`.
    Announce { listings: Vec<Listing> },
    /// Unlists offers of the peer's own.
    Retract { offers: Vec<OfferId> },
    /// This reader was the last of a `send`, whose name is free from here on.
    Spent { owner: PeerId, offer: OfferId },
    /// Asks for sources. Each want is answered by a `Resolved`, at the latest after its `wait`.
    Resolve { op: OpId, wants: Vec<Want> },
    /// The reader neither waits for these keys nor reads them any more; `None` is all of the op.
    Settle { op: OpId, indices: Option<Vec<u32>> },
    /// Counts the peer as a reader of every `send` of the keys, now and within `wait`. Owners that
    /// have not confirmed within `patience` are not waited for. A fetch names the sources that it has
    /// `read`: they may be gone, and what comes in their place is another hand-off.
    Skip { keys: Keys, consumer: Consumer, read: Vec<Located>, wait: Duration, patience: Duration },
    /// Answered by `Finished`, once no owner can grant the keys.
    Delete(Keys),
    /// An owner has carried out the `Revoke`, `Skipped` or `Hold` with this id.
    Confirm { confirm_id: u64, refused: Vec<(OfferId, Error)> },
    /// Answered by `Exists`.
    Exists(Keys),
    /// Answered by `Stat`.
    Stat(Keys),
    /// Asks for one page of the keys with a prefix.
    List { op: OpId, prefix: String, after: Option<Key> },
    /// Answered by `Nodes`.
    Nodes { op: OpId },
    /// The peer is closing, and its offers are not to be kept for its return.
    Goodbye,
    /// Would these consecutive keys of a `put` be refused? Answered by `Finished`.
    CheckPut { op: OpId, first: u32, listings: Vec<Option<Listing>> },
    /// `Exists`, once the stores have promised not to evict the keys for this long.
    Hold { keys: Keys, time: Duration },
    /// A store says how full it is.
    Usage(Usage),
    /// Answered by `Roster`, once every rank of the group has joined.
    Join(Join),
    /// Frees the rank of a group's member.
    Leave { member: MemberId },
    /// About nodes and reservations.
    Cluster(ClusterRequest),
    /// Opens the connection of a peer that has had a leader, before even its `Renew`.
    Return(Box<ReturnState>),
    /// One copy of this key of a put has failed, so the others are to fail too.
    AbortCopies { op: OpId, index: u32, error: Error },
    /// About what the peers are doing.
    Survey(SurveyRequest),
    /// Answered by `Finished`.
    Commit(Box<Commit>),
    /// A page of the journal that the peer has carried for an earlier leader.
    Journal(Box<JournalPage>),
    /// A peer that returns has announced everything again. Answered by `Admitted`.
    Returned,
    /// The peer has read the leader's `Admitted`.
    Admitted,
    /// A carrier has this write of the journal.
    Carried { serial: u64 },
}

impl Request {
    /// `None` if there is nothing to announce.
    pub fn announce(listings: Vec<Listing>) -> Option<Self> {
        (!listings.is_empty()).then_some(Self::Announce { listings })
    }

    /// The keys that it carries, and at least 1.
    pub fn weight(&self) -> usize {
        1 + match self {
            Self::Announce { listings } => listings.len(),
            Self::CheckPut { listings, .. } => listings.len(),
            Self::Resolve { wants, .. } => wants.len(),
            Self::Retract { offers } => offers.len(),
            Self::Delete(keys) | Self::Exists(keys) | Self::Stat(keys) => keys.keys.len(),
            Self::Skip { keys, .. } | Self::Hold { keys, .. } => keys.keys.len(),
            _ => 0,
        }
    }
}

/// From the directory to a peer. An owner answers one that has a `confirm_id` with a `Confirm`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Answers a `Renew`.
    Renewed {
        sent_at: Duration,
        /// It never outlasts the node's own lead.
        lease: Duration,
        /// For how long the leader ends no removal that concerns the peer without it.
        promise: Duration,
        /// The leader's latest stamp. An admitted peer has been told of every removal up to it.
        stamp: u64,
        /// Whether the peer's copy of the journal is being kept up.
        carries: bool,
    },
    /// Whether each offer is listed. `stamp` is as in `Renewed`.
    Announced { results: Vec<(OfferId, Result<()>)>, stamp: u64 },
    /// Answers some wants of an op, and says how to reach the owners that it names.
    Resolved { op: OpId, answers: Vec<Answer>, contacts: Vec<Contact> },
    /// A request is done for `count` keys.
    Finished { op: OpId, first: u32, count: u32, failures: Vec<(u32, Error)> },
    /// The complete version of each key from `first` on, if it has one.
    Exists { op: OpId, first: u32, versions: Vec<Option<u64>> },
    /// Describes each key from `first` on, if it is offered.
    Stat { op: OpId, first: u32, stats: Vec<Option<Description>> },
    /// One page; the next starts after `more`.
    List { op: OpId, stats: Vec<(Key, Description)>, more: Option<Key> },
    /// The live nodes, the leader first.
    Nodes { op: OpId, nodes: Vec<NodeInfo> },
    /// The offers were deleted or replaced.
    Revoke { confirm_id: Option<u64>, offers: Vec<OfferId> },
    /// The consumer counts as a reader of these sends.
    Skipped { confirm_id: Option<u64>, offers: Vec<OfferId>, consumer: Consumer },
    /// The store is not to evict these values for this long.
    Hold { confirm_id: Option<u64>, offers: Vec<OfferId>, time: Duration },
    /// One whole value of this store has replaced another of the same dtype and shape.
    Replaced { old: OfferId, new: OfferId },
    /// Answers a `Join`.
    Roster { member: MemberId, roster: Result<Roster> },
    /// About reservations.
    Cluster(ClusterReply),
    /// For an owner or a carrier to bring to the next leader.
    Digest(Box<MembershipDigest>),
    /// For a store to announce these values with as [`ListingReason::Kept`]. It comes before their `Announced`.
    Stamped { stamps: Vec<(OfferId, u64)> },
    /// About what the peers are doing.
    Survey(SurveyReply),
    /// The peer holds nothing that this leader has refused or revoked so far. `carries` is as in `Renewed`.
    Admitted { position: LeaderPosition, carries: bool },
    /// For a carrier. It confirms each whole write with `Carried`.
    Journal(Box<JournalPage>),
}

impl Reply {
    /// A revocation that the owner need not confirm.
    pub fn revoke(offers: Vec<OfferId>) -> Self {
        Self::Revoke { confirm_id: None, offers }
    }
}
