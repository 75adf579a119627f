//! Chooses how the owner writes a large transfer into the ring.
//!
//! Between cores that share a cache, plain stores are the fastest. Between those that do not, each store first
//! takes its line back from the reader, and going through memory is 1.5 times as fast. Threads move, and a
//! virtual machine hides its topology, so the owner times both ways as it goes.

use std::time::Duration;

use crate::memory::copy::Stores;

/// One parcel in this many is written the other way.
const TRIAL_PERIOD: u32 = 32;
/// One trial can be won by luck, when the parcel before it lost its core.
const WINS_NEEDED: u32 = 2;

#[derive(Default)]
pub(super) struct Packing {
    streams: bool,
    parcels: u32,
    last_cost: Duration,
    /// Trials in a row that the other way has won.
    wins: u32,
}

impl Packing {
    fn is_trial(&self) -> bool {
        self.parcels == TRIAL_PERIOD - 1
    }

    /// For the next parcel.
    pub fn stores(&self) -> Stores {
        if self.streams != self.is_trial() { Stores::Streaming } else { Stores::Packing }
    }

    /// A whole parcel has taken this long with [`Self::stores`].
    pub fn record(&mut self, time: Duration) {
        // Memory bandwidth that the ring takes is lost to others, so it has to gain a tenth.
        let cost = if self.stores() == Stores::Streaming { time + time / 10 } else { time };
        if !self.is_trial() {
            (self.parcels, self.last_cost) = (self.parcels + 1, cost);
            return;
        }
        self.wins = if cost < self.last_cost { self.wins + 1 } else { 0 };
        // A win is put to the test at once.
        self.parcels = if self.wins == 1 { TRIAL_PERIOD - 2 } else { 0 };
        if self.wins == WINS_NEEDED {
            (self.streams, self.wins) = (!self.streams, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 parcels are streamed, if the n-th takes these microseconds plain and streamed.
    fn streamed(packing: &mut Packing, times: impl Fn(u32) -> [u64; 2]) -> usize {
        let parcel = |index: &u32| {
            let streams = packing.stores() == Stores::Streaming;
            packing.record(Duration::from_micros(times(*index)[usize::from(streams)]));
            streams
        };
        (0..320).filter(parcel).count()
    }

    #[test]
    fn it_follows_the_faster_way_there_and_back() {
        let mut packing = Packing::default();
        assert_eq!(streamed(&mut packing, |_| [25, 33]), 10);
        assert!(streamed(&mut packing, |_| [50, 33]) > 270);
        assert_eq!(streamed(&mut packing, |_| [50, 33]), 310);
        assert!(streamed(&mut packing, |_| [25, 33]) < 50);
    }

    #[test]
    fn neither_a_small_gain_nor_one_slow_parcel_changes_it() {
        assert_eq!(streamed(&mut Packing::default(), |_| [35, 33]), 10);
        for slow in 0..64 {
            let times = |index| if index == slow { [4000, 4000] } else { [25, 33] };
            assert!(streamed(&mut Packing::default(), times) <= 11);
        }
    }
}
