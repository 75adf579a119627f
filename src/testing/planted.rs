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
    /// The directory hears of an unlisted offer.
    AnnounceUnlisted,
    /// A source without a lease refuses its unlisted offers too.
    UnlistedNeedsLease,
    /// A peer that has been named as a source grants its listed offers without a lease.
    SourceWithoutLease,
    /// An owner grants the offers that an earlier leader had, before the present one has confirmed them.
    GrantUnconfirmed,
    /// A source says that those offers are missing.
    HideUnconfirmed,
    /// A source answers with any version, whichever was named.
    AnyVersion,
    /// A source looks no further than its newest version.
    OnlyNewestVersion,
    /// A peer takes an unlisted offer that overlaps another of its own.
    NoClashCheck,
    /// A new offer does not wake the keys that wait for it at its owner.
    NoWake,
    /// A reader does not tell its source that its `wait` is over.
    NoSettle,
    /// A reader does not ping a source at which it waits.
    UnwatchedSource,
    /// A key goes on waiting for its source when their link has closed.
    WaitOutlastsLink,
    /// A key goes on waiting at its source when its fetch has been cancelled.
    CancelKeepsWaiter,
    /// A skip stays with its source after a `send` has used it up.
    SkipCountsTwice,
    /// A skip stays with its source after its `wait`.
    SkipNeverExpires,
    /// Every ask that one resolve implies takes the id of its first key.
    SharedReadId,
    /// A fetch that has ended reports success for the sends that its implied ask has taken.
    ConfirmAbandoned,
    /// A payload follows its verdict without the check that takes a place of a `send`.
    UncheckedPayload,
    /// A read ends with the first part of its payload.
    EndBeforePayload,
    /// A reader does not discard the payload of a read that it has abandoned.
    PayloadAsMessages,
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
