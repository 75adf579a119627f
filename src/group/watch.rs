//! Where a group's background thread sleeps, and whether the ranks' sockets wake it.
//!
//! They must not while a caller polls them. Changing that takes a system call each way, so it stays changed
//! from one call to the next while no op runs. The group's lock keeps the changes apart.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::epoll::EventFlags;

use crate::error::Result;
use crate::os::{Poller, Waker};

const SOCKETS: u64 = 0;
const ALARM: u64 = 1;
/// How often a relieved thread looks at the sockets all the same, and at whether callers still do.
const RELIEF: Duration = Duration::from_millis(2);

pub(super) struct Watch {
    sockets: Arc<Poller>,
    outer: Poller,
    alarm: Waker,
    is_relieved: AtomicBool,
    /// It has stayed relieved past the end of a call, so the thread sleeps for [`RELIEF`] at most.
    naps: AtomicBool,
    /// A caller has polled since the last [`Self::review`].
    is_polled: AtomicBool,
}

impl Watch {
    pub fn new(sockets: &Arc<Poller>) -> Result<Self> {
        let (outer, alarm) = (Poller::new()?, Waker::new()?);
        let (is_relieved, naps, is_polled) = Default::default();
        outer.add(&**sockets, SOCKETS, EventFlags::IN)?;
        outer.add(&alarm, ALARM, EventFlags::IN)?;
        Ok(Self { sockets: Arc::clone(sockets), outer, alarm, is_relieved, naps, is_polled })
    }

    /// A caller is polling the sockets.
    pub fn relieve(&self) {
        self.is_polled.store(true, Ordering::Relaxed);
        if !self.is_relieved.swap(true, Ordering::Relaxed) {
            let _ = self.outer.modify(&*self.sockets, SOCKETS, EventFlags::empty());
        }
    }

    /// No caller is polling now. A running op cannot wait for the next [`Self::review`].
    pub fn take_over(&self, is_idle: bool) {
        if !is_idle {
            self.resume();
        } else if self.is_relieved.load(Ordering::Relaxed) && !self.naps.swap(true, Ordering::Relaxed) {
            self.wake();
        }
    }

    fn resume(&self) {
        if self.is_relieved.load(Ordering::Relaxed) {
            self.is_relieved.store(false, Ordering::Relaxed);
            self.naps.store(false, Ordering::Relaxed);
            let _ = self.outer.modify(&*self.sockets, SOCKETS, EventFlags::IN);
        }
    }

    /// Has the sockets wake the thread again, unless a caller has polled them since the last time.
    pub fn review(&self) {
        if !self.is_polled.swap(false, Ordering::Relaxed) {
            self.resume();
        }
    }

    pub fn wake(&self) {
        self.alarm.wake();
    }

    /// It may return early.
    pub fn sleep(&self, timeout: Duration) {
        let timeout = if self.naps.load(Ordering::Relaxed) { timeout.min(RELIEF) } else { timeout };
        if self.outer.wait::<2>(timeout).contains(&ALARM) {
            self.alarm.clear();
        }
    }
}
