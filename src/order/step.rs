//! The words of the order: parties, steps, communicators, and what is said and done about them.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The queue of one device in one process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Party(pub u64);

/// One life of a group, the same on all its ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Circle(pub u64);

/// A communicator of the vendor's. Its parties all name it alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Comm {
    /// The parties ascend. Retiring one generation makes way for the next.
    Pair {
        parties: [Party; 2],
        generation: u64,
    },
    Group(Circle),
}

/// One attempt at a transfer, or one collective. It breaks ties between equal timestamps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct StepId {
    /// The party that commits and confirms it: the reader, or rank 0.
    pub hub: Party,
    pub comm: Comm,
    pub serial: u64,
}

/// Between a step's hub and its other parties, in the order in which a step needs them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Message<C> {
    /// To the hub of a collective: this rank's memory is ready.
    Ready(StepId),
    /// From the hub: everyone is ready. A transfer's cargo tells the owner what to send.
    Request(StepId, Option<C>),
    Propose(StepId, u64),
    Commit(StepId, u64),
    Started(StepId),
    /// To the hub: it ended here, and was not aborted. With `is_last`, this party cannot keep the pair.
    Done {
        step: StepId,
        is_last: bool,
    },
    /// From the hub: it is done everywhere. With `is_last`, that retires its communicator.
    Confirm {
        step: StepId,
        is_last: bool,
    },
    /// Drops all steps of a communicator. Of a pair's, only the `culprit` fails.
    Retire {
        comm: Comm,
        culprit: Option<StepId>,
        cause: Error,
    },
}

/// A step that is to run now. It holds the device until `finish` or `fail`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Launch<C> {
    pub step: StepId,
    pub cargo: C,
    /// The step begins by creating its communicator, on all its parties.
    pub creates: bool,
    /// This party's rank in the communicator.
    pub rank: u32,
    pub size: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Action<C> {
    Send(Party, Message<C>),
    Launch(Launch<C>),
    /// At the hub: the step has started on all its parties, so from now on it must make progress.
    Underway(StepId),
    /// Abort the communicator, and with it the step that may be running on it.
    Release(Comm),
    /// What was submitted here has ended. After a success it is done on every party.
    Ended(C, Result<(), Error>),
}
