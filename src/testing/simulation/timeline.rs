//! The world's clock, and the events that are yet to come.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use super::random::{below, one_in};
use super::scenario::Time;
use super::world::World;

type Event = Box<dyn FnOnce(&mut World)>;

#[derive(Default)]
pub(super) struct Timeline {
    now: Time,
    /// By time, and then in order of scheduling.
    events: BTreeMap<(Time, u64), Event>,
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

    pub fn after(&mut self, delay: Time, event: impl FnOnce(&mut World) + 'static) {
        self.record(std::any::type_name_of_val(&event));
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), Box::new(event));
    }

    /// Schedules an event that crosses the network.
    pub fn send(&mut self, event: impl FnOnce(&mut World) + 'static) {
        self.after(self.latency(), event);
    }

    /// Moves on to the next event, or to `end` if that comes first.
    pub fn advance(&mut self, end: Time) -> Option<Event> {
        let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) else {
            self.now = end;
            return None;
        };
        let (key, event) = next.remove_entry();
        self.record(key);
        self.now = key.0;
        Some(event)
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
