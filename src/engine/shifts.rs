//! Who watches an engine's links: a waiting caller, or else the background thread.
//!
//! Handing them over costs a system call each way, and a message that comes between two calls wakes a thread for
//! nothing. So callers that wait one right after the other keep the links, and the background thread only looks in.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use crate::error::Result;
use crate::os::thread::lock;
use crate::os::{Poller, Waker, wait_readable};

/// How often the background thread looks in. After the last such caller, a message waits for at most this and `FOLLOW`.
const LOOK_IN: Duration = Duration::from_micros(500);
/// A wait that begins this soon after the last one's end belongs to the same loop.
const FOLLOW: Duration = Duration::from_micros(200);
/// A few calls in a row, such as a publish and its withdrawal, are no loop.
const STREAK_MIN: u32 = 3;
/// The tokens of the background thread's poller.
const LINKS: u64 = 0;
const ALARM: u64 = 1;

#[derive(Default)]
struct State {
    /// A caller is waiting.
    is_taken: bool,
    /// The callers keep the links between their waits.
    is_kept: bool,
    /// The waits in a row that have begun right after the last one's end, and that end.
    streak: u32,
    last_end: Option<Instant>,
}

pub(super) struct Shifts {
    state: Mutex<State>,
    /// Whether it is taken or kept, to be read without the lock.
    is_with_callers: AtomicBool,
    links: Arc<Poller>,
    /// Where the background thread sleeps: `links`, unless they are with callers, and `alarm`.
    outer: Poller,
    alarm: Waker,
}

/// A caller's time at the links, which ends when this drops.
pub(super) struct Shift<'a>(&'a Shifts, Instant);

impl Shifts {
    pub fn new(links: &Arc<Poller>) -> Result<Self> {
        let (outer, alarm) = (Poller::new()?, Waker::new()?);
        outer.add(&**links, LINKS, EventFlags::IN)?;
        outer.add(&alarm, ALARM, EventFlags::IN)?;
        Ok(Self {
            state: Mutex::default(),
            is_with_callers: false.into(),
            links: Arc::clone(links),
            outer,
            alarm,
        })
    }

    pub fn is_with_callers(&self) -> bool {
        self.is_with_callers.load(Ordering::Relaxed)
    }

    /// Ends the background thread's sleep.
    pub fn wake(&self) {
        self.alarm.wake();
    }

    fn hand_over(&self, state: &State) {
        let to_callers = state.is_taken || state.is_kept;
        if self.is_with_callers() != to_callers {
            self.is_with_callers.store(to_callers, Ordering::Relaxed);
            let _ = self.outer.modify(
                &*self.links,
                LINKS,
                if to_callers { EventFlags::empty() } else { EventFlags::IN },
            );
        }
    }

    /// `None` while another caller has the links.
    pub fn take_over(&self, now: Instant) -> Option<Shift<'_>> {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.is_taken, true) {
            return None;
        }
        let follows = state.last_end.is_some_and(|end| now < end + FOLLOW);
        state.streak = if follows { state.streak.saturating_add(1) } else { 0 };
        self.hand_over(&state);
        Some(Shift(self, now))
    }

    /// The background thread sleeps. True if it is to take a turn: it has been woken, `alarm` has come, or `poll` has
    /// found links ready.
    pub fn sleep(&self, alarm: Instant, poll: impl FnOnce() -> bool) -> bool {
        let left = alarm.saturating_duration_since(Instant::now());
        let ready = if lock(&self.state).is_kept {
            let [is_woken] = wait_readable([self.alarm.as_fd()], left.min(LOOK_IN));
            let mut state = lock(&self.state);
            let is_busy = state.is_taken || state.last_end.is_some_and(|end| end.elapsed() < FOLLOW);
            state.is_kept &= is_busy;
            self.hand_over(&state);
            if !is_woken && is_busy && left > LOOK_IN {
                return false;
            }
            is_woken
        } else {
            // Callers that have the links stop the polling when they hand them back.
            let may_sleep = self.is_with_callers() || self.links.stop_polling();
            may_sleep && self.outer.wait::<2>(left).contains(&ALARM)
        };
        if ready {
            self.alarm.clear();
        }
        poll() || ready || Instant::now() >= alarm
    }
}

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        let (shifts, end) = (self.0, Instant::now());
        let mut state = lock(&shifts.state);
        // Beside a long wait, handing over costs next to nothing.
        let keeps = state.streak >= STREAK_MIN && end < self.1 + LOOK_IN;
        if keeps && !state.is_kept {
            shifts.wake();
        }
        (state.is_taken, state.is_kept, state.last_end) = (false, keeps, Some(end));
        shifts.hand_over(&state);
        if !keeps && !shifts.links.stop_polling() {
            shifts.wake();
        }
    }
}
