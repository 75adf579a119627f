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

/// A new segment is at least a quarter of the heap, up to this.
const GROWTH_BYTES_MAX: u64 = 1 << 30;
/// Empty segments kept for reuse; beyond this they go back to the system.
const SPARE_BYTES_MAX: u64 = 64 << 20;

static HEAP: PerProcess<Mutex<Heap>> = PerProcess::new();

#[derive(Debug, Default)]
struct Heap {
    /// By address. Segments never touch, so holes never merge across them.
    free: BestFit,
    segments: BTreeMap<u64, Arc<Segment>>,
    /// The length of each empty segment, by address.
    spare: BTreeMap<u64, u64>,
    live: BTreeMap<u64, Weak<Allocation>>,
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
                let segment =
                    Arc::clone(heap.segments.range(..=start).next_back().expect("holes lie in segments").1);
                heap.spare.remove(&start);
                let addresses = start..start + len;
                let allocation = inherit::register(|_fork_entry| Self { addresses, segment, _fork_entry });
                heap.live.insert(start, Arc::downgrade(&allocation));
                return Ok(allocation);
            }
            let heap_bytes: u64 = heap.segments.values().map(|segment| segment.mapping.len_bytes()).sum();
            // Populating takes long, and views are made under this lock.
            drop(heap);
            let available = available_bytes().unwrap_or(u64::MAX);
            ensure!(
                len <= available,
                OutOfMemory,
                "cannot allocate {len_bytes} bytes: {available} bytes of memory are available"
            );
            let growth = (heap_bytes / 4).min(GROWTH_BYTES_MAX).min(available / 2);
            let segment = Segment::new(((growth / len).max(1) * len).next_multiple_of(HUGE_PAGE_BYTES))?;
            heap = lock(HEAP.get());
            heap.free.give(segment.addresses());
            heap.segments.insert(segment.addresses().start, Arc::new(segment));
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
        let len = hole.end - hole.start;
        if heap.spare.values().sum::<u64>() + len <= SPARE_BYTES_MAX {
            heap.spare.insert(hole.start, len);
        } else {
            heap.free.remove(hole.start);
            heap.segments.remove(&hole.start);
        }
    }
}
