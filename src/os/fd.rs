//! Descriptors that a forked child does not keep.
//!
//! A child that held our sockets would hide its parent's death from every peer. So each descriptor
//! is listed from the moment it exists, and the child gets an inert one in its place.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard};

use super::fork;
use super::thread::lock;

type Listed = (MutexGuard<'static, BTreeSet<RawFd>>, RwLockWriteGuard<'static, ()>);

static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
/// Shared by the calls that may make descriptors, so that those wait only for a fork.
static NO_FORK: RwLock<()> = RwLock::new(());

thread_local! {
    /// Has no destructor, so that it also works in a thread that forks while it ends.
    static HELD_ACROSS_FORK: Cell<Option<std::mem::ManuallyDrop<Listed>>> = const { Cell::new(None) };
}

pub(super) fn before_fork() {
    let fork = NO_FORK.write().unwrap_or_else(PoisonError::into_inner);
    HELD_ACROSS_FORK.set(Some(std::mem::ManuallyDrop::new((lock(&LISTED), fork))));
}

fn take_held() -> Option<Listed> {
    HELD_ACROSS_FORK.take().map(std::mem::ManuallyDrop::into_inner)
}

pub(super) fn after_fork_in_parent() {
    drop(take_held());
}

pub(super) fn after_fork_in_child() {
    let Some((mut listed, _fork)) = take_held().filter(|held| !held.0.is_empty()) else { return };
    // SAFETY: plain system calls on descriptors that the list owns. Their `Fd`s are of an earlier
    // generation, and so never close them. Without an inert descriptor, closing is the next best.
    unsafe {
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &fd in listed.iter() {
            if libc::dup3(inert, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        if inert >= 0 {
            libc::close(inert);
        }
    }
    std::mem::forget(std::mem::take(&mut *listed));
}

/// A descriptor that a C library owns, listed until this drops. That must be before the library closes it.
#[derive(Debug)]
pub(crate) struct Borrowed(RawFd);

impl Borrowed {
    pub fn new(raw: RawFd) -> Self {
        fork::generation();
        lock(&LISTED).insert(raw);
        Self(raw)
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        lock(&LISTED).remove(&self.0);
    }
}

/// An owned, listed descriptor.
#[derive(Debug)]
pub(crate) struct Fd {
    raw: RawFd,
    generation: u32,
}

impl Fd {
    /// Runs a call that does not block and makes descriptors with CLOEXEC. No fork can come between
    /// that and their listing by the function that `make` is given.
    pub fn open_with<T>(make: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        let generation = fork::generation();
        let _no_fork = NO_FORK.read().unwrap_or_else(PoisonError::into_inner);
        make(&mut |owned| {
            let raw = owned.into_raw_fd();
            lock(&LISTED).insert(raw);
            Self { raw, generation }
        })
    }

    pub fn open(make: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> rustix::io::Result<Self> {
        Self::open_with(|list| make().map(list))
    }

    /// Leaves it open in the child until that ends or calls `exec`. Only for [`fork::Hooks::in_child`].
    pub fn keep_in_child(&self) {
        if let Some(mut listed) = HELD_ACROSS_FORK.take() {
            listed.0.remove(&self.raw);
            HELD_ACROSS_FORK.set(Some(listed));
        }
    }

    #[cfg(test)]
    pub(crate) fn simulated(raw: RawFd) -> Self {
        Self { raw, generation: 0 }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        #[cfg(test)]
        if crate::testing::kernel::close(self) {
            return;
        }
        if self.generation == fork::generation() {
            let mut listed = lock(&LISTED);
            listed.remove(&self.raw);
            // SAFETY: this value owns the descriptor, and is not used again.
            unsafe { rustix::io::close(self.raw) };
        }
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until `self` drops.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}
