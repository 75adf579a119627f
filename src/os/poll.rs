//! Waiting for descriptors.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Fd;
use crate::error::{Error, Result};

pub(crate) type Tokens = smallvec::SmallVec<[u64; 16]>;

/// Sleeps until one of them is readable, and says which are. It may return early.
pub(crate) fn wait_readable<const N: usize>(fds: [BorrowedFd<'_>; N], timeout: Duration) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = rustix::event::poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
    fds.map(|fd| !fd.revents().is_empty())
}

/// An eventfd: readable from `wake` until `clear`.
#[derive(Debug)]
pub(crate) struct Waker(Fd);

impl Waker {
    pub fn new() -> Result<Self> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return Ok(Self(crate::testing::kernel::inert()));
        }
        let fd = Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        fd.map(Self).map_err(|cause| Error::os("create an eventfd", cause))
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0u8; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A timerfd: readable from the time that it was set to until `clear`.
#[derive(Debug)]
pub(crate) struct Timer(Fd);

impl Timer {
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let fd = Fd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags));
        fd.map(Self).map_err(|cause| Error::os("create a timer", cause))
    }

    /// `delay` is above zero.
    pub fn set(&self, delay: Duration) {
        let it_value = Timespec::try_from(delay).expect("a delay is short");
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0u8; 8]);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set whose descriptors are known by tokens.
#[derive(Debug)]
pub(crate) struct Poller(Fd, AtomicU64);

impl Poller {
    /// Older kernels take no longer timeout than about 24 days.
    const SLEEP_MAX: Duration = Duration::from_secs(86_400);

    /// [`Self::new_token`] never gives it out.
    pub const UNUSED_TOKEN: u64 = 0;

    pub fn new() -> Result<Self> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return Ok(Self(crate::testing::kernel::inert(), AtomicU64::new(1)));
        }
        let fd = Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        fd.map(|fd| Self(fd, AtomicU64::new(1))).map_err(|cause| Error::os("create an epoll set", cause))
    }

    /// A token that it has not given out before, for parts that share the set.
    pub fn new_token(&self) -> u64 {
        self.1.fetch_add(1, Ordering::Relaxed)
    }

    pub fn add(&self, fd: impl AsFd, token: u64, events: EventFlags) -> Result<()> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            crate::testing::kernel::watch(fd, Some(token));
            return Ok(());
        }
        epoll::add(&self.0, fd, EventData::new_u64(token), events)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, events: EventFlags) -> Result<()> {
        epoll::modify(&self.0, fd, EventData::new_u64(token), events)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    pub fn remove(&self, fd: impl AsFd) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return crate::testing::kernel::watch(fd, None);
        }
        let _ = epoll::delete(&self.0, fd);
    }

    /// The tokens of up to `N` ready descriptors. It may return early with none.
    pub fn wait<const N: usize>(&self, timeout: Duration) -> Tokens {
        let mut events = [MaybeUninit::uninit(); N];
        let timeout = Timespec::try_from(timeout.min(Self::SLEEP_MAX)).expect("a day fits");
        match epoll::wait(&self.0, &mut events, Some(&timeout)) {
            Ok((ready, _)) => ready.iter().map(|event| event.data.u64()).collect(),
            Err(_) => Tokens::new(),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
