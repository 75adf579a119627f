//! Chooses between plain and streaming stores for a large transfer, by timing both ways as it goes.
//!
//! Into the ring, plain stores are the fastest between cores that share a cache. Between those that do not, each store
//! first takes its line back from the reader, and going through memory is 1.5 times as fast. Threads move, and a
//! virtual machine hides its topology. After `process_vm_readv`, streaming takes a second copy, which gains up to a
//! third on some processors and loses as much on others.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::memory::copy::Stores;
use crate::transport::workers::TURN_BYTES;

/// One burst in this many is written the other way.
const TRIAL_PERIOD: u32 = 32;
/// One trial can be won by luck, when the burst before it lost its core.
const WINS_NEEDED: u32 = 2;

#[derive(Default, Clone, Copy)]
pub(super) struct StoreTuner {
    is_streaming: bool,
    bursts: u32,
    last_cost: Duration,
    /// Trials in a row that the other way has won.
    wins: u32,
}

impl StoreTuner {
    fn is_trial(&self) -> bool {
        self.bursts == TRIAL_PERIOD - 1
    }

    /// For the next burst.
    pub fn stores(&self) -> Stores {
        if self.is_streaming != self.is_trial() { Stores::Streaming } else { Stores::Packing }
    }

    /// A whole burst has taken this long with [`Self::stores`].
    pub fn record(&mut self, time: Duration) {
        // Memory bandwidth that the ring takes is lost to others, so it has to gain a tenth.
        let cost = if self.stores() == Stores::Streaming { time + time / 10 } else { time };
        if !self.is_trial() {
            (self.bursts, self.last_cost) = (self.bursts + 1, cost);
            return;
        }
        self.wins = if cost < self.last_cost { self.wins + 1 } else { 0 };
        // A win is put to the test at once.
        self.bursts = if self.wins == 1 { TRIAL_PERIOD - 2 } else { 0 };
        if self.wins == WINS_NEEDED {
            (self.is_streaming, self.wins) = (!self.is_streaming, 0);
        }
    }
}

/// Runs one turn of a copy with the stores that this thread has found faster. Its length is above zero.
pub(super) fn tuned<T>(len_bytes: u64, copy: impl FnOnce(Stores) -> T) -> T {
    thread_local!(static TUNER: Cell<StoreTuner> = Cell::default());
    let (mut tuner, start) = (TUNER.get(), Instant::now());
    let result = copy(tuner.stores());
    tuner.record(start.elapsed().mul_f64(TURN_BYTES as f64 / len_bytes as f64));
    TUNER.set(tuner);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 bursts are streamed, if the n-th takes these microseconds plain and streamed.
    fn streamed(tuner: &mut StoreTuner, times: impl Fn(u32) -> [u64; 2]) -> usize {
        let burst = |index: &u32| {
            let is_streaming = tuner.stores() == Stores::Streaming;
            tuner.record(Duration::from_micros(times(*index)[usize::from(is_streaming)]));
            is_streaming
        };
        (0..320).filter(burst).count()
    }

    #[test]
    fn it_follows_the_faster_way_there_and_back() {
        let mut tuner = StoreTuner::default();
        assert_eq!(streamed(&mut tuner, |_| [25, 33]), 10);
        assert!(streamed(&mut tuner, |_| [50, 33]) > 270);
        assert_eq!(streamed(&mut tuner, |_| [50, 33]), 310);
        assert!(streamed(&mut tuner, |_| [25, 33]) < 50);
    }

    #[test]
    fn neither_a_small_gain_nor_one_slow_burst_changes_it() {
        assert_eq!(streamed(&mut StoreTuner::default(), |_| [35, 33]), 10);
        for slow in 0..64 {
            let times = |index| if index == slow { [4000, 4000] } else { [25, 33] };
            assert!(streamed(&mut StoreTuner::default(), times) <= 11);
        }
    }
}
