//! Bugs that a test can switch on for its own thread, to show that the simulation finds them.

use std::cell::Cell;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bug {
    /// A reader does not ask, after its copy, whether the grant still stands.
    NoCheckAfterCopy,
    /// A cancelled read ends while its transport may still write.
    EndBeforeQuiet,
    /// An owner grants although its lease has ended.
    GrantWithoutLease,
    /// A `delete` ends before the owners have confirmed.
    UnconfirmedDelete,
    /// A `send` admits a reader although its places are taken.
    ExtraReader,
    /// The store takes every value for evictable.
    EvictLasting,
    /// Silence never counts.
    NoStallTimeout,
    /// The store keeps the slots and pins of a process that has ended.
    KeepDeadMapping,
    /// A new leader takes every owner for a witness, also one that was away.
    TrustEveryOwner,
    /// The journal vouches for owners, and takes down nothing.
    NoTombstone,
    /// The leader goes on without an owner as soon as their connection closes.
    BrokenPromise,
    /// Leases are counted on a clock that stands still while the machine is suspended.
    SleepingClock,
    /// A new leader says that a key is missing while its owners are on their way.
    NoRecoveryPeriod,
    /// A new leader does not take over the journal.
    NoInheritance,
    /// The leader panics in a turn, after it has carried out a `delete`.
    PanicInTurn,
}

thread_local! {
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

impl Bug {
    pub fn plant(self) {
        PLANTED.set(Some(self));
    }

    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}

/// Skips the panic hook, with which other tests of the process watch for real ones.
pub(crate) fn panic() -> ! {
    std::panic::resume_unwind(Box::new("a planted bug"))
}
