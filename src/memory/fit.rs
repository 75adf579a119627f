//! Best fit over ranges of numbers, with merging. The bookkeeping lies outside the memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::error::{Error, error};

/// What an allocation of this size takes: whole cache lines, and at least one.
pub(crate) fn lines_for(len_bytes: u64) -> u64 {
    len_bytes.clamp(1, u64::MAX - 63).next_multiple_of(64)
}

/// The free ranges.
#[derive(Debug, Default)]
pub(crate) struct BestFit {
    by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
    free: u64,
}

impl BestFit {
    pub fn free(&self) -> u64 {
        self.free
    }

    pub fn largest_hole(&self) -> u64 {
        self.by_len.last().map_or(0, |hole| hole.0)
    }

    pub fn out_of_memory(&self, place: impl std::fmt::Display, len_bytes: u64) -> Error {
        let (free, hole) = (self.free, self.largest_hole());
        error!(
            OutOfMemory,
            "cannot allocate {len_bytes} bytes in {place}: {free} bytes are free, and the largest hole has {hole}"
        )
    }

    /// The low end of the smallest hole that is large enough.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let &(hole_len, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start);
        self.insert(start + len..start + hole_len);
        Some(start)
    }

    /// Frees a range, and returns the hole of which it is now a part.
    pub fn give(&mut self, mut range: Range<u64>) -> Range<u64> {
        let before = self.by_start.range(..range.start).next_back();
        if let Some((&start, _)) = before.filter(|&(start, len)| start + len == range.start) {
            self.remove(start);
            range.start = start;
        }
        range.end += self.remove(range.end).unwrap_or(0);
        self.insert(range.clone());
        range
    }

    /// Takes a range that lies in one hole.
    pub fn carve(&mut self, range: Range<u64>) {
        let (&start, &len) = self.by_start.range(..=range.start).next_back().expect("the range is free");
        self.remove(start);
        self.insert(start..range.start);
        self.insert(range.end..start + len);
    }

    /// Takes out the hole that starts here, and returns its length.
    pub fn remove(&mut self, start: u64) -> Option<u64> {
        let len = self.by_start.remove(&start)?;
        self.by_len.remove(&(len, start));
        self.free -= len;
        Some(len)
    }

    fn insert(&mut self, range: Range<u64>) {
        let len = range.end.saturating_sub(range.start);
        if len > 0 {
            self.free += len;
            self.by_start.insert(range.start, len);
            self.by_len.insert((len, range.start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_hole_is_used_and_neighbours_merge() {
        let mut fit = BestFit::default();
        fit.give(0..100);
        assert_eq!([30, 10, 20, 40].map(|len| fit.take(len)), [0, 30, 40, 60].map(Some));
        assert_eq!(fit.take(1), None);
        assert_eq!((fit.give(0..30), fit.give(40..60)), (0..30, 40..60));
        assert_eq!(fit.take(15), Some(40));
        assert_eq!(fit.give(30..40), 0..40);
        assert_eq!(fit.give(40..55), 0..60);
    }
}
