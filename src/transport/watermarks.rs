//! How far a pull may have written into each of its pieces, and so what has to be cleared if one fails.
//!
//! Every transport fills a piece roughly from its start, so one high-water mark for each is close enough.

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) struct Watermarks(Box<[AtomicU64]>);

impl Watermarks {
    pub fn new(pieces: usize) -> Self {
        Self((0..pieces).map(|_| AtomicU64::new(0)).collect())
    }

    pub(super) fn raise(&self, index: u32, end: u64) {
        self.0[index as usize].fetch_max(end, Ordering::Relaxed);
    }

    /// No byte of the piece from here on has been written. It is final once the pull's completion has fired.
    pub fn get(&self, index: usize) -> u64 {
        self.0[index].load(Ordering::Relaxed)
    }
}
