//! The bytes that groups move by themselves, without their peer's engine.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::os::thread::lock;
use crate::progress::{Counters, Path};
use crate::wire::message::Transport;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Moved {
    Sent,
    /// Received with its announcement.
    Attached,
    /// Received with `process_vm_readv`.
    Read,
    /// Received from the rank itself.
    Copied,
}

/// One group's counters. They are changed under its lock, so counting needs no atomic addition.
#[derive(Debug, Default)]
pub(crate) struct Tally([[AtomicU64; 4]; Transport::ALL.len()]);

impl Tally {
    #[inline]
    pub fn count(&self, transport: Transport, moved: Moved, len_bytes: u64) {
        let counter = &self.0[transport as usize][moved as usize];
        counter.store(counter.load(Relaxed).wrapping_add(len_bytes), Relaxed);
    }

    fn add_to(&self, all: &mut Counters) {
        for (&transport, counters) in Transport::ALL.iter().zip(&self.0) {
            let counts @ [sent, attached, read, copied] =
                counters.each_ref().map(|counter| counter.load(Relaxed));
            if counts == [0; 4] {
                continue;
            }
            let stats = all.of(transport);
            stats.count_sent(sent);
            stats.count_received(Path::Inline, attached);
            stats.count_received(Path::Readv, read);
            stats.count_received(Path::Mapped, copied);
        }
    }
}

/// The tallies of one peer: the sum of its past groups, and one for each present group.
#[derive(Debug, Default)]
pub(crate) struct Tallies(Mutex<(Tally, Vec<Arc<Tally>>)>);

impl Tallies {
    pub fn open(&self) -> Arc<Tally> {
        let (past, present) = &mut *lock(&self.0);
        for ended in present.extract_if(.., |tally| Arc::get_mut(tally).is_some()) {
            for (sum, counter) in past.0.as_flattened().iter().zip(ended.0.as_flattened()) {
                sum.fetch_add(counter.load(Relaxed), Relaxed);
            }
        }
        Arc::clone(present.push_mut(Arc::default()))
    }

    pub fn add_to(&self, stats: &mut Counters) {
        let (past, present) = &*lock(&self.0);
        past.add_to(stats);
        present.iter().for_each(|tally| tally.add_to(stats));
    }
}
