//! The world's clock, and the events that are yet to come.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use super::random::{below, one_in};
use super::scenario::Time;
use crate::directory::{Delivery, Dismissal};
use crate::id::PeerId;
use crate::{session, transfer};

/// A bare number is a process, unless it says otherwise.
pub(super) enum Event {
    /// The next packet for this socket.
    Arrive(usize),
    Wake(usize),
    /// One step of one of the process's jobs.
    Work(usize),
    SessionMail(usize, session::Mail),
    TransferMail(usize, transfer::Mail),
    Dial {
        reader: usize,
        owner: PeerId,
        deadline: Time,
    },
    /// The delay before the process tries the leader may be over.
    Rejoin(usize),
    Join {
        process: usize,
        deadline: Time,
    },
    /// This service gets a process.
    Start(usize),
    /// This fault ends.
    Repair(usize),
    /// This pin is dropped.
    Unpin(usize),
    Probe {
        process: usize,
        leader: session::LeaderId,
        from: Time,
        connected: Option<Time>,
    },
    Dismissal {
        leader: usize,
        dismissal: Dismissal,
        deadline: Time,
    },
    Delivered {
        leader: usize,
        dismissal: Dismissal,
        delivery: Delivery,
    },
    /// The next page reaches the election.
    Store,
    Stored {
        leader: usize,
        serial: u64,
    },
    /// An outage of the election began a lease ago.
    EndTerm,
}

#[derive(Default)]
pub(super) struct Timeline {
    now: Time,
    /// By time, and then in order of scheduling.
    events: BTreeMap<(Time, u64), Box<Event>>,
    scheduled: u64,
    mean_latency: Time,
    is_traced: bool,
    /// Of every event and outcome so far.
    digest: FxHasher,
}

impl Timeline {
    pub fn new(mean_latency: Time, is_traced: bool) -> Self {
        Self { mean_latency, is_traced, ..Self::default() }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn is_traced(&self) -> bool {
        self.is_traced
    }

    /// The delay of one packet.
    pub fn latency(&self) -> Time {
        below(2 * self.mean_latency) * if one_in(32) { 8 } else { 1 }
    }

    pub fn after(&mut self, delay: Time, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), Box::new(event));
    }

    /// Schedules an event that crosses the network.
    pub fn send(&mut self, event: Event) {
        self.after(self.latency(), event);
    }

    /// Moves on to the next event, or to `end` if that comes first.
    pub fn advance(&mut self, end: Time) -> Option<Event> {
        let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) else {
            self.now = end;
            return None;
        };
        let (key, event) = next.remove_entry();
        self.record((key, std::mem::discriminant(&*event)));
        self.now = key.0;
        Some(*event)
    }

    /// Adds to the digest, by which two runs are compared.
    pub fn record(&mut self, what: impl Hash) {
        what.hash(&mut self.digest);
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    /// Drops the events, and the sockets in them.
    pub fn clear(&mut self) {
        self.events.clear();
    }
}
