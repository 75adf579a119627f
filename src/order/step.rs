//! The terms of the order: ranks, steps, communicators, and what is said and done about them.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The queue of one device in one process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RankId(pub u64);

/// One life of a group, the same on all its ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct GroupId(pub u64);

/// A communicator of the vendor's. Its ranks all name it alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Comm {
    /// The ranks ascend. Retiring one generation makes way for the next.
    Pair { ranks: [RankId; 2], generation: u64 },
    /// All the ranks of a group.
    Group(GroupId),
}

/// One attempt at a transfer, or one collective. It breaks ties between equal timestamps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct StepId {
    /// The rank that commits and confirms it: the reader, or rank 0.
    pub coordinator: RankId,
    pub comm: Comm,
    pub serial: u64,
}

/// Between a step's coordinator and its other ranks, in the order in which a step needs them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Message<C> {
    /// To the coordinator of a collective: this rank's memory is ready.
    Ready(StepId),
    /// From the coordinator: everyone is ready. A transfer's payload tells the owner what to send.
    Request(StepId, Option<C>),
    /// To the coordinator: the earliest timestamp that this rank can give the step.
    Propose(StepId, u64),
    /// From the coordinator: the step's final timestamp.
    Commit(StepId, u64),
    /// To the coordinator: the device has nothing left to do before the step.
    Started(StepId),
    /// To the coordinator: it ended here, and was not aborted. With `is_last`, this rank cannot keep the pair.
    Done { step: StepId, is_last: bool },
    /// From the coordinator: it is done everywhere. With `is_last`, that retires its communicator.
    Confirm { step: StepId, is_last: bool },
    /// Drops all steps of a communicator. Of a pair's, only the `culprit` fails.
    Retire { comm: Comm, culprit: Option<StepId>, cause: Error },
}

/// A step that is to run now. It holds the device until `finish` or `fail`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Launch<C> {
    pub step: StepId,
    pub payload: C,
    /// The step begins by creating its communicator, on all its ranks.
    pub creates: bool,
    /// This rank's rank in the communicator.
    pub rank: u32,
    pub size: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Action<C> {
    Send(RankId, Message<C>),
    Launch(Launch<C>),
    /// At the coordinator: the step has started on all its ranks, so from now on it must make progress.
    Underway(StepId),
    /// Abort the communicator, and with it the step that may be running on it.
    Release(Comm),
    /// What was submitted here has ended. After a success it is done on every rank.
    Ended(C, Result<(), Error>),
}
