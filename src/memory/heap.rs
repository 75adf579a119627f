//! The process's heap of mappable memory, from which tensors come.
//!
//! Every segment costs a descriptor, so segments grow with the heap and tensors share them. An
//! allocation can be found again by address: a pointer that has been through a framework is still
//! known to be mappable.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::budget::available_bytes;
use super::fit::{BestFit, lines_for};
use super::inherit::{self, ForkEntry, Inheritable};
use super::segment::{HUGE_PAGE_BYTES, Mapping, Segment};
use crate::error::{Result, ensure};
use crate::os::Fd;
use crate::os::fork::PerProcess;
use crate::os::thread::lock;

/// A new segment is a quarter of those that were made for tensors of about its first one's size, up to this.
const GROWTH_BYTES_MAX: u64 = 1 << 30;
/// Tensors that are more than this many times larger do not count, so that a small one does not pay for them.
const LIKE_SIZE_FACTOR: u64 = 16;
/// Empty segments kept for reuse; beyond this they go back to the system, but for one that the heap would grow by again.
const SPARE_BYTES_MAX: u64 = 64 << 20;

static HEAP: PerProcess<Mutex<Heap>> = PerProcess::new();

#[derive(Debug, Default)]
struct Heap {
    /// By address. Segments never touch, so holes never merge across them.
    free: BestFit,
    /// Each with the size of the tensor for which it was made.
    segments: BTreeMap<u64, (Arc<Segment>, u64)>,
    /// The length of each empty segment, by address.
    spare: BTreeMap<u64, u64>,
    live: BTreeMap<u64, Weak<Allocation>>,
}

impl Heap {
    /// The size of a new segment for a tensor, of which it holds a whole number.
    fn growth_for(&self, len_bytes: u64, bytes_max: u64) -> u64 {
        let is_like = |(start, (_, made_for)): &(&u64, &(_, u64))| {
            made_for / LIKE_SIZE_FACTOR <= len_bytes && !self.spare.contains_key(start)
        };
        let like_bytes: u64 =
            self.segments.iter().filter(is_like).map(|(_, (segment, _))| segment.mapping.len_bytes()).sum();
        let growth = (like_bytes / 4).min(GROWTH_BYTES_MAX).min(bytes_max);
        ((growth / len_bytes).max(1) * len_bytes).next_multiple_of(HUGE_PAGE_BYTES)
    }

    /// Takes out the empty segments that are not worth keeping.
    fn trim(&mut self) -> Vec<Arc<Segment>> {
        // Without it, a tensor that comes and goes at the end of a full heap would have it made each time.
        let would_return = |&(start, &len): &(&u64, &u64)| {
            let made_for = self.segments[start].1;
            len > SPARE_BYTES_MAX && len >= 2 * made_for && self.growth_for(made_for, u64::MAX) >= len
        };
        let (kept, mut room) = (self.spare.iter().find(would_return).map(|spare| *spare.0), SPARE_BYTES_MAX);
        let is_excess = |&start: &u64, &mut len: &mut u64| {
            Some(start) != kept && room.checked_sub(len).map(|left| room = left).is_none()
        };
        let excess: Vec<_> = self.spare.extract_if(.., is_excess).map(|spare| spare.0).collect();
        excess.iter().for_each(|&start| _ = self.free.remove(start));
        excess.iter().filter_map(|start| Some(self.segments.remove(start)?.0)).collect()
    }
}

/// Whether tensors of these sizes are likely to be had without waiting for much new memory.
pub(crate) fn is_at_hand(sizes: impl Iterator<Item = u64>) -> bool {
    let len_bytes = sizes.map(lines_for).fold(0, u64::saturating_add);
    // A seed must take the same path whatever other tests have allocated.
    #[cfg(test)]
    if crate::testing::kernel::is_on() {
        return true;
    }
    let heap = lock(HEAP.get());
    len_bytes <= heap.free.largest_hole() || heap.growth_for(len_bytes, u64::MAX) <= HUGE_PAGE_BYTES
}

/// Part of a segment, which returns to the heap when it drops.
#[derive(Debug)]
pub(super) struct Allocation {
    pub addresses: Range<u64>,
    pub segment: Arc<Segment>,
    _fork_entry: ForkEntry,
}

impl Inheritable for Allocation {
    fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    fn mapping(&self) -> (&Mapping, &Fd) {
        (&self.segment.mapping, &self.segment.fd)
    }
}

impl Allocation {
    pub fn new(len_bytes: u64) -> Result<Arc<Self>> {
        let len = lines_for(len_bytes);
        let mut heap = lock(HEAP.get());
        loop {
            if let Some(start) = heap.free.take(len) {
                let segment = Arc::clone(
                    &heap.segments.range(..=start).next_back().expect("holes lie in segments").1.0,
                );
                heap.spare.remove(&start);
                let addresses = start..start + len;
                let allocation = inherit::register(|_fork_entry| Self { addresses, segment, _fork_entry });
                heap.live.insert(start, Arc::downgrade(&allocation));
                return Ok(allocation);
            }
            // Populating takes long, and views are made under this lock.
            drop(heap);
            let available = available_bytes().unwrap_or(u64::MAX);
            ensure!(
                len <= available,
                OutOfMemory,
                "cannot allocate {len_bytes} bytes: {available} bytes of memory are available"
            );
            let growth = lock(HEAP.get()).growth_for(len, available / 2);
            let segment = Segment::new(growth)?;
            heap = lock(HEAP.get());
            heap.free.give(segment.addresses());
            heap.segments.insert(segment.addresses().start, (Arc::new(segment), len));
        }
    }

    /// The live allocation that holds all of these addresses.
    pub fn containing(addresses: &Range<u64>) -> Option<Arc<Self>> {
        let found = lock(HEAP.get()).live.range(..=addresses.start).next_back()?.1.upgrade();
        found.filter(|allocation| addresses.end <= allocation.addresses.end)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.segment.is_inherited() {
            return;
        }
        let mut heap = lock(HEAP.get());
        heap.live.remove(&self.addresses.start);
        let hole = heap.free.give(self.addresses.clone());
        if hole != self.segment.addresses() {
            return;
        }
        heap.spare.insert(hole.start, hole.end - hole.start);
        let excess = heap.trim();
        // Unmapping takes long too.
        drop(heap);
        drop(excess);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Of segments without pages, each as its size and that of its first tensor.
    fn heap_of(segments: &[(u64, u64)]) -> Heap {
        let entry = |&(len_bytes, made_for)| {
            let segment = Arc::new(Segment::sparse(len_bytes).unwrap());
            (segment.addresses().start, (segment, made_for))
        };
        Heap { segments: segments.iter().map(entry).collect(), ..Heap::default() }
    }

    fn empty(heap: &mut Heap, len_bytes: u64) -> Vec<u64> {
        let mut segments = heap.segments.values().map(|(segment, _)| segment.addresses());
        let found = segments.find(|range| range.end - range.start == len_bytes).unwrap();
        heap.spare.insert(found.start, len_bytes);
        heap.trim().iter().map(|segment| segment.mapping.len_bytes()).collect()
    }

    #[test]
    fn the_heap_grows_by_a_quarter_of_what_tensors_of_a_like_size_have() {
        let heap = heap_of(&[(512 * MIB, 512 * MIB), (64 * MIB, MIB)]);
        assert_eq!([4096, MIB, 32 * MIB].map(|len| heap.growth_for(len, u64::MAX) / MIB), [2, 16, 128]);
    }

    #[test]
    fn a_large_empty_segment_stays_only_while_the_heap_would_grow_by_it_again() {
        let mut heap =
            heap_of(&[(512 * MIB, 4096), (128 * MIB, 4096), (100 * MIB, 100 * MIB), (2 * MIB, 64)]);
        assert!(empty(&mut heap, 128 * MIB).is_empty() && empty(&mut heap, 2 * MIB).is_empty());
        assert_eq!(empty(&mut heap, 100 * MIB), [100 * MIB]);
        assert_eq!(empty(&mut heap, 512 * MIB).iter().sum::<u64>(), 640 * MIB);
    }
}
