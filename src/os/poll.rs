//! Waiting for descriptors.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Fd;
use super::thread::lock;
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

/// Memory that shows whether a descriptor's token is ready. While it is polled, the descriptor need not show that.
pub(crate) trait Pollable: Send + Sync + std::fmt::Debug {
    fn is_ready(&self) -> bool;
    fn set_polled(&self, is_polled: bool);
}

#[derive(Debug, Default)]
struct Pollables {
    all: FxHashMap<u64, Arc<dyn Pollable>>,
    /// Oldest first.
    polled: Vec<(u64, Arc<dyn Pollable>)>,
    /// The polls in a row that memory has answered.
    streak: u32,
}

impl Pollables {
    const POLLED_MAX: usize = 16;

    fn start_polling(&mut self, token: u64) {
        let Some(pollable) = self.all.get(&token) else { return };
        pollable.set_polled(true);
        self.polled.retain(|polled| polled.0 != token);
        self.polled.push((token, Arc::clone(pollable)));
        while self.polled.len() > Self::POLLED_MAX && stop_polling(&*self.polled[0].1) {
            self.polled.remove(0);
        }
    }
}

/// False if it has become ready unannounced, and so is still to be polled.
fn stop_polling(pollable: &dyn Pollable) -> bool {
    pollable.set_polled(false);
    !pollable.is_ready()
}

/// An epoll set whose descriptors are known by tokens.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Fd,
    next_token: AtomicU64,
    pollables: Mutex<Pollables>,
}

impl Poller {
    /// Older kernels take no longer timeout than about 24 days.
    const SLEEP_MAX: Duration = Duration::from_secs(86_400);

    /// The descriptors are looked at after this many polls at the latest.
    const STREAK_MAX: u32 = 16;

    /// [`Self::new_token`] never gives it out.
    pub const UNUSED_TOKEN: u64 = 0;

    pub fn new() -> Result<Self> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return Ok(Self::on(crate::testing::kernel::inert()));
        }
        let fd = Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        fd.map(Self::on).map_err(|cause| Error::os("create an epoll set", cause))
    }

    fn on(epoll: Fd) -> Self {
        Self { epoll, next_token: AtomicU64::new(1), pollables: Mutex::default() }
    }

    /// A token that it has not given out before, for parts that share the set.
    pub fn new_token(&self) -> u64 {
        self.next_token.fetch_add(1, Ordering::Relaxed)
    }

    pub fn add(&self, fd: impl AsFd, token: u64, events: EventFlags) -> Result<()> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            crate::testing::kernel::watch(fd, Some(token));
            return Ok(());
        }
        epoll::add(&self.epoll, fd, EventData::new_u64(token), events)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, events: EventFlags) -> Result<()> {
        epoll::modify(&self.epoll, fd, EventData::new_u64(token), events)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    pub fn remove(&self, fd: impl AsFd) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return crate::testing::kernel::watch(fd, None);
        }
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// It is polled from the next event of the token's descriptor on.
    pub fn add_pollable(&self, token: u64, pollable: Arc<dyn Pollable>) {
        lock(&self.pollables).all.insert(token, pollable);
    }

    pub fn remove_pollable(&self, token: u64) {
        let mut pollables = lock(&self.pollables);
        pollables.all.remove(&token);
        pollables.polled.retain(|polled| polled.0 != token);
    }

    /// The tokens that are ready now. Before anyone sleeps on the set, [`Self::stop_polling`] must follow.
    pub fn poll(&self) -> Tokens {
        let pollables = &mut *lock(&self.pollables);
        let shown = pollables.polled.iter().filter(|polled| polled.1.is_ready());
        let mut ready: Tokens = shown.map(|polled| polled.0).collect();
        pollables.streak += 1;
        if ready.is_empty() || pollables.streak > Self::STREAK_MAX {
            pollables.streak = 0;
            for token in self.wait::<16>(Duration::ZERO) {
                pollables.start_polling(token);
                ready.push(token);
            }
        }
        ready
    }

    /// Has the descriptors show all that becomes ready. False if something is ready that only [`Self::poll`] finds.
    pub fn stop_polling(&self) -> bool {
        let polled = &mut lock(&self.pollables).polled;
        polled.retain(|polled| !stop_polling(&*polled.1));
        polled.is_empty()
    }

    /// The tokens of up to `N` ready descriptors. It may return early with none.
    pub fn wait<const N: usize>(&self, timeout: Duration) -> Tokens {
        let mut events = [MaybeUninit::uninit(); N];
        let timeout = Timespec::try_from(timeout.min(Self::SLEEP_MAX)).expect("a day fits");
        match epoll::wait(&self.epoll, &mut events, Some(&timeout)) {
            Ok((ready, _)) => ready.iter().map(|event| event.data.u64()).collect(),
            Err(_) => Tokens::new(),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
