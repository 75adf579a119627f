//! Descriptors, and addresses, that a forked child does not keep.
//!
//! A child that held our sockets would hide its parent's death from every peer. So each descriptor
//! is listed from the moment it exists, and the child gets an inert one in its place.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard};

use super::fork;
use super::thread::lock;

struct List {
    fds: BTreeSet<RawFd>,
    /// The address and length of each [`Fence`].
    fences: BTreeSet<(u64, u64)>,
}

type Listed = MutexGuard<'static, List>;

static LISTED: Mutex<List> = Mutex::new(List { fds: BTreeSet::new(), fences: BTreeSet::new() });

thread_local! {
    /// Has no destructor, so that it also works in a thread that forks while it ends.
    static HELD_ACROSS_FORK: Cell<Option<std::mem::ManuallyDrop<Listed>>> = const { Cell::new(None) };
}

pub(super) extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(std::mem::ManuallyDrop::new(lock(&LISTED))));
}

fn take_held() -> Option<Listed> {
    HELD_ACROSS_FORK.take().map(std::mem::ManuallyDrop::into_inner)
}

pub(super) extern "C" fn after_fork_in_parent() {
    drop(take_held());
}

pub(super) fn after_fork_in_child() {
    let Some(mut listed) = take_held().filter(|listed| !listed.fds.is_empty() || !listed.fences.is_empty())
    else {
        return;
    };
    // SAFETY: plain system calls on descriptors that the list owns. Their `Fd`s are of an earlier
    // generation, and so never close them. Without an inert descriptor, closing is the next best.
    unsafe {
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &fd in &listed.fds {
            if libc::dup3(inert, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        if inert >= 0 {
            libc::close(inert);
        }
    }
    for &(address, len) in &listed.fences {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: it replaces nothing, and only fills the hole that the parent's mapping has left.
        unsafe { libc::mmap(address as *mut libc::c_void, len as usize, libc::PROT_NONE, flags, -1, 0) };
    }
    std::mem::forget((std::mem::take(&mut listed.fds), std::mem::take(&mut listed.fences)));
}

/// Addresses that a forked child does not inherit. There they fault, and are never reused.
#[derive(Debug)]
pub(crate) struct Fence(u64, u64);

impl Fence {
    pub fn new(address: u64, len_bytes: u64) -> Self {
        lock(&LISTED).fences.insert((address, len_bytes));
        Self(address, len_bytes)
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        lock(&LISTED).fences.remove(&(self.0, self.1));
    }
}

/// A descriptor that a C library owns, listed until this drops. That must be before the library closes it.
#[derive(Debug)]
pub(crate) struct Borrowed(RawFd);

impl Borrowed {
    pub fn new(raw: RawFd) -> Self {
        fork::generation();
        lock(&LISTED).fds.insert(raw);
        Self(raw)
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        lock(&LISTED).fds.remove(&self.0);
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
    /// that and their listing by the function that `make` is given. `make` must drop no `Fd`.
    pub fn open_with<T>(make: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        let generation = fork::generation();
        let mut listed = lock(&LISTED);
        make(&mut |owned| {
            let raw = owned.into_raw_fd();
            listed.fds.insert(raw);
            Self { raw, generation }
        })
    }

    pub fn open(make: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> rustix::io::Result<Self> {
        Self::open_with(|list| make().map(list))
    }

    #[cfg(test)]
    pub(super) fn simulated(raw: RawFd) -> Self {
        Self { raw, generation: 0 }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        #[cfg(test)]
        if super::simulated::close(self) {
            return;
        }
        if self.generation == fork::generation() {
            let mut listed = lock(&LISTED);
            listed.fds.remove(&self.raw);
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
