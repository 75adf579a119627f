//! Memory that all processes of the soak share. What a process has counted there survives its death.

use std::fs::OpenOptions;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::cast::{CAST, OWNERS, SIZES};
use crate::harness::ErrorKind::{self, *};

/// The kinds of error that any call may meet. Column 0 of the counts is success, and these follow.
pub const KINDS: [ErrorKind; 8] =
    [NotFound, Withdrawn, PeerLost, Unavailable, Timeout, Cancelled, OutOfMemory, AlreadyExists];

macro_rules! verbs {
    ($($verb:ident: [$($kind:ident),*],)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Verb { $($verb),* }

        impl Verb {
            pub const ALL: &[Verb] = &[$(Verb::$verb),*];

            /// What a fault, a race or the worker itself may cause. Any other kind fails the soak.
            pub fn may_fail_with(self, kind: ErrorKind) -> bool {
                match self { $(Verb::$verb => [$($kind),*].contains(&kind)),* }
            }
        }
    };
}

verbs! {
    Connect: [Unavailable],
    Publish: [Unavailable],
    Unlisted: [],
    Withdraw: [],
    Send: [Unavailable, Timeout, Cancelled, Withdrawn, PeerLost],
    Fetch: [Unavailable, NotFound, Withdrawn, PeerLost, Cancelled],
    Relay: [Unavailable, NotFound, Withdrawn, PeerLost],
    Take: [Unavailable, NotFound, Withdrawn, PeerLost],
    Skip: [Unavailable],
    DirectFetch: [Unavailable, NotFound, Withdrawn, PeerLost, Cancelled],
    DirectTake: [Unavailable, NotFound, Withdrawn, PeerLost],
    DirectGet: [Unavailable, NotFound, Withdrawn, PeerLost],
    DirectSkip: [PeerLost],
    Put: [Unavailable, PeerLost, OutOfMemory, Timeout],
    Create: [Unavailable, PeerLost, OutOfMemory],
    Get: [Unavailable, NotFound, Withdrawn, PeerLost],
    Pin: [Unavailable, NotFound, Withdrawn, PeerLost],
    Delete: [Unavailable],
    Join: [Unavailable, Timeout, Cancelled, PeerLost, AlreadyExists],
    Message: [PeerLost, Withdrawn],
    Collective: [PeerLost],
    Close: [],
}

impl Verb {
    /// Whether it can succeed without the leader, and so shows no recovery.
    pub fn needs_no_leader(self) -> bool {
        use Verb::*;
        matches!(self, Withdraw | Unlisted | DirectFetch | DirectTake | DirectGet | DirectSkip)
    }
}

/// One part of the cast, through all of its lives.
#[repr(C)]
pub struct Account {
    /// Grows whenever a call starts or ends, and while the worker rests.
    pub beats: AtomicU64,
    /// The running call's verb plus 1, or 0.
    pub call: AtomicU64,
    pub successes: AtomicU64,
    pub is_ready: AtomicBool,
    pub is_resting: AtomicBool,
    pub must_leave: AtomicBool,
}

#[repr(C)]
pub struct Ledger {
    pub accounts: [Account; CAST.len()],
    pub counts: [[AtomicU64; KINDS.len() + 1]; Verb::ALL.len()],
    /// Over `shm`, and over `tcp`.
    pub checked_bytes: [AtomicU64; 2],
    /// Nobody pauses between calls, so that the next fault meets transfers in flight.
    pub is_rushing: AtomicBool,
    pub must_rest: AtomicBool,
    /// The name of the group that the ranks are to be in.
    pub generation: AtomicU64,
    /// For each published key, the last version whose `withdraw` has returned.
    pub withdrawn: [[AtomicU64; SIZES.len()]; OWNERS],
    last_stamp: AtomicU64,
    taken: [AtomicU64; 1 << 16],
}

impl Ledger {
    /// The file is in the working folder.
    pub fn open() -> &'static Self {
        let file = OpenOptions::new().read(true).append(true).create(true).open("ledger").unwrap();
        file.set_len(size_of::<Self>() as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, and the mapping stays for good. The file starts as
        // zeros, and only these atomics change it.
        unsafe {
            let start = mmap(std::ptr::null_mut(), size_of::<Self>(), access, MapFlags::SHARED, &file, 0);
            &*start.unwrap().cast()
        }
    }

    /// A number that no other contents have.
    pub fn stamp(&self) -> u64 {
        self.last_stamp.fetch_add(1, SeqCst) + 1
    }

    /// False if another reader has had this `send`.
    pub fn take(&self, stamp: u64) -> bool {
        self.taken[stamp as usize % self.taken.len()].swap(stamp, SeqCst) != stamp
    }
}
