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
        consumer: Consumer,
        read: Vec<Located>,
        wait: Duration,
        patience: Duration,
    },
    Delete(Keys),
    Confirm {
        confirm_id: u64,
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
    CheckPut {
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
        member: MemberId,
    },
    Cluster(ClusterRequest),
    /// Opens the connection of a peer that has had a leader, before even its `Renew`.
    Return(Box<ReturnState>),
    /// One copy of this key of a put has failed.
    AbortCopies {
        op: OpId,
        index: u32,
        error: Error,
    },
    Survey(SurveyRequest),
    /// Answered by `Finished`.
    Commit(Box<Commit>),
    /// A page of the journal that the peer has carried for an earlier leader.
    Journal(Box<JournalPage>),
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
    /// A `Skip`, `Delete` or `CheckPut` is done for `count` keys.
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
        confirm_id: Option<u64>,
        offers: Vec<OfferId>,
    },
    Skipped {
        confirm_id: Option<u64>,
        offers: Vec<OfferId>,
        consumer: Consumer,
    },
    Hold {
        confirm_id: Option<u64>,
        offers: Vec<OfferId>,
        time: Duration,
    },
    /// One whole value of this store has replaced another of the same dtype and shape.
    Replaced {
        old: OfferId,
        new: OfferId,
    },
    Roster {
        member: MemberId,
        roster: Result<Roster>,
    },
    Cluster(ClusterReply),
    /// For an owner or a carrier to bring to the next leader.
    Digest(Box<MembershipDigest>),
    /// For a store to announce these values with as [`ListingReason::Kept`]. It comes before their `Announced`.
    Stamped {
        stamps: Vec<(OfferId, u64)>,
    },
    Survey(SurveyReply),
    /// The peer holds nothing that this leader has refused or revoked so far.
    Admitted {
        position: LeaderPosition,
        /// As in `Renewed`.
        carries: bool,
    },
    /// For a carrier. It confirms each whole write with `Carried`.
    Journal(Box<JournalPage>),
}
