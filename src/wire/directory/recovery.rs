//! What members learn from one leader, and bring to the next so that it can recover the directory.

use std::num::Wrapping;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Contact;

const RECOVERY_PERIOD_MAX: Duration = Duration::from_secs(2);

/// A leader that may have a predecessor takes no change for this long. A healthy member finds it sooner.
pub(crate) fn recovery_period(lease: Duration) -> Duration {
    RECOVERY_PERIOD_MAX.min(lease)
}

/// The owners of a leader at one moment: the peers that have offers, values or reservations, and the nodes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct MembershipDigest {
    /// Names one lead of one node. It ascends from each leader to the next.
    pub incarnation: u64,
    pub serial: u64,
    /// The sum of their ids, which are random.
    pub sum: Wrapping<u64>,
    /// The same of the owners that are away, and may return.
    pub absent_sum: Wrapping<u64>,
    /// The owner that ran in the leader's process, and has most likely gone with it.
    pub own: Option<Contact>,
    /// Whether the member that was told is one of them. Otherwise it only carries the journal.
    pub counts: bool,
}

/// How far a member has followed which leader.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct LeaderPosition {
    pub lineage: u64,
    pub incarnation: u64,
    /// The boot of the leader's machine.
    pub boot: u64,
    /// The member has been told of every removal up to this stamp.
    pub stamp: u64,
}

/// What a member knows of the end of the leader of its [`LeaderPosition`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Continuity {
    None,
    /// That leader never went on without it. Others may have led since.
    SawEnd,
    /// As `SawEnd`, and it has been running and looking for the next ever since.
    KeptWatch,
    /// No leader has gone on without it.
    Unbroken,
}

/// What a member that has had a leader says first on a new connection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReturnState {
    pub position: LeaderPosition,
    pub continuity: Continuity,
    pub digest: Option<MembershipDigest>,
    /// The pages of a journal that follow.
    pub pages: usize,
}
