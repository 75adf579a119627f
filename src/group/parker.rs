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
/// How often the thread looks at muted sockets all the same, and at whether callers still do.
const MUTED_POLL_PERIOD: Duration = Duration::from_millis(2);

pub(super) struct Parker {
    sockets: Arc<Poller>,
    outer: Poller,
    alarm: Waker,
    is_muted: AtomicBool,
    /// The sockets have stayed muted past the end of a call, so the thread sleeps for [`MUTED_POLL_PERIOD`] at most.
    sleeps_briefly: AtomicBool,
    /// A caller has polled since the last [`Self::review`].
    is_polled: AtomicBool,
}

impl Parker {
    pub fn new(sockets: &Arc<Poller>) -> Result<Self> {
        let (outer, alarm) = (Poller::new()?, Waker::new()?);
        let (is_muted, sleeps_briefly, is_polled) = Default::default();
        outer.add(&**sockets, SOCKETS, EventFlags::IN)?;
        outer.add(&alarm, ALARM, EventFlags::IN)?;
        Ok(Self { sockets: Arc::clone(sockets), outer, alarm, is_muted, sleeps_briefly, is_polled })
    }

    /// A caller is polling the sockets, so they must not wake the thread.
    pub fn mute(&self) {
        self.is_polled.store(true, Ordering::Relaxed);
        if !self.is_muted.swap(true, Ordering::Relaxed) {
            let _ = self.outer.modify(&*self.sockets, SOCKETS, EventFlags::empty());
        }
    }

    /// No caller is polling now. A running op cannot wait for the next [`Self::review`].
    pub fn resume_unless_idle(&self, is_idle: bool) {
        if !is_idle {
            self.resume();
        } else if self.is_muted.load(Ordering::Relaxed) && !self.sleeps_briefly.swap(true, Ordering::Relaxed)
        {
            self.wake();
        }
    }

    fn resume(&self) {
        if self.is_muted.load(Ordering::Relaxed) {
            self.is_muted.store(false, Ordering::Relaxed);
            self.sleeps_briefly.store(false, Ordering::Relaxed);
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
        let is_brief = self.sleeps_briefly.load(Ordering::Relaxed);
        let timeout = if is_brief { timeout.min(MUTED_POLL_PERIOD) } else { timeout };
        if self.outer.wait::<2>(timeout).contains(&ALARM) {
            self.alarm.clear();
        }
    }
}
