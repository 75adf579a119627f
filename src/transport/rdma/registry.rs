//! Decides which pieces a NIC reaches in place, and registers their memory.
//!
//! Registrations hang on the memory's [`Extent`], so every view of it shares them. They are made on
//! first use, by threads of their own, since pinning a large cache takes seconds.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::chain::{Region, Table};
use super::nic::Nic;
use super::queue::Role;
use super::verbs::{Key, Registration};
use crate::error::{ErrorKind, Result};
use crate::layout::Stream;
use crate::limits::FRAME_BYTES_MAX;
use crate::memory::{Extent, Origin, View};
use crate::os::thread::lock;
use crate::transport::{Progress, Workers};

/// A request for less than this costs the NIC more than a copy costs the processor.
pub(super) const RUN_BYTES_MIN: u64 = 2 << 10;
/// Memory is registered in slices, so that a reader sees progress within any stall timeout.
const SLICE_BYTES: u64 = 1 << 30;
/// Pinning gives pages to all of a slice, so the store's are small.
const ARENA_SLICE_BYTES: u64 = 64 << 20;
/// A slice is taken to cost as much as copying this, and a quarter of its own bytes.
const SLICE_COST_BYTES: u64 = 128 << 10;
/// What is registered before another read gets a turn.
const TURN_BYTES: u64 = 256 << 20;
/// An upper bound on a region's size on the wire.
const REGION_DESCRIPTION_BYTES: usize = 128;

/// What hangs on an extent.
#[derive(Default)]
struct Pins {
    /// By the slice's first address, and the device. It is never held for long.
    slices: Mutex<FxHashMap<(u64, usize), Registration>>,
    /// Held while registering, so that no slice is pinned twice.
    pinning: Mutex<()>,
    copied_bytes: AtomicU64,
    /// The kernel does not pin this kind of memory.
    refused: AtomicBool,
}

struct Slice<'a> {
    extent: &'a Extent,
    pins: &'a Pins,
    addresses: Range<u64>,
}

impl Slice<'_> {
    fn len_bytes(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    fn entry(&self, nic: &Nic) -> (u64, usize) {
        (self.addresses.start, Arc::as_ptr(&nic.hca).addr())
    }

    fn key(&self, nic: &Nic) -> Option<Key> {
        lock(&self.pins.slices).get(&self.entry(nic)).map(|registration| registration.key)
    }

    fn register(&self, nic: &Nic) -> Result<Key> {
        let _pinning = lock(&self.pins.pinning);
        if let Some(key) = self.key(nic) {
            return Ok(key);
        }
        let registration = nic.hca.register(&self.addresses, self.extent.writable)?;
        nic.counters.registrations.add(1);
        Ok(lock(&self.pins.slices).entry(self.entry(nic)).or_insert(registration).key)
    }
}

/// The slices of a view's memory that meet `hull`; `None` if any cannot be registered.
fn slices<'a>(view: &'a View, hull: &Range<u64>) -> Option<Vec<Slice<'a>>> {
    let mut slices = Vec::new();
    for extent in view.extents() {
        let Range { start, end } = extent.addresses;
        if start >= hull.end || end <= hull.start {
            continue;
        }
        let pins = extent.attachment::<Pins>().filter(|pins| !pins.refused.load(Ordering::Relaxed))?;
        let len = if extent.origin == Origin::Arena { ARENA_SLICE_BYTES } else { SLICE_BYTES };
        let first = start + hull.start.saturating_sub(start) / len * len;
        let starts = (first..end.min(hull.end)).step_by(len as usize);
        slices.extend(starts.map(|at| Slice { extent, pins, addresses: at..end.min(at + len) }));
    }
    (!slices.is_empty()).then_some(slices)
}

/// How one side's NICs reach the pieces of a read.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Keys {
    /// One for each memory. `Ok(None)` stands for one that is copied.
    tables: Vec<Result<Option<Table>>>,
    /// Each piece's memory. Pieces without one are copied.
    memories: Vec<Option<u32>>,
}

impl Keys {
    /// A piece's table, or `None` if it is to be copied, or why its memory could not be registered.
    pub fn of(&self, piece: usize) -> Result<Option<&Table>, &crate::Error> {
        let memory = self.memories.get(piece).copied().flatten();
        let table = memory.and_then(|memory| self.tables.get(memory as usize));
        table.map_or(Ok(None), |table| table.as_ref().map(Option::as_ref))
    }
}

/// What some pieces use of the memory behind one view.
struct Memory {
    view: View,
    hull: Range<u64>,
    len_bytes: u64,
    /// It is to be registered whatever that costs.
    worthwhile: bool,
}

impl Memory {
    /// Caller memory may never be used again, so it is copied until that has cost as much as registering would.
    fn pays(&self, slices: &[Slice<'_>], nics: &[Nic]) -> bool {
        let unregistered =
            |slice: &&Slice<'_>| slice.extent.origin == Origin::Caller && slice.key(&nics[0]).is_none();
        let Some(first) = slices.iter().find(unregistered) else { return true };
        let cost: u64 =
            slices.iter().filter(unregistered).map(|slice| SLICE_COST_BYTES + slice.len_bytes() / 4).sum();
        first.pins.copied_bytes.fetch_add(self.len_bytes, Ordering::Relaxed) + self.len_bytes >= cost
    }

    /// Registers until `budget_bytes` runs out, and then gives `None`.
    fn table(&mut self, nics: &[Nic], role: Role, budget_bytes: &mut u64) -> Option<Result<Option<Table>>> {
        let slices =
            slices(&self.view, &self.hull).filter(|slices| self.worthwhile || self.pays(slices, nics));
        let Some(slices) = slices else { return Some(Ok(None)) };
        self.worthwhile = true;
        let mut regions = Vec::new();
        for slice in slices {
            let mut keys = smallvec::SmallVec::new();
            for nic in nics {
                let key = match slice.key(nic) {
                    Some(key) => Ok(key),
                    None if *budget_bytes == 0 => return None,
                    None => {
                        *budget_bytes = budget_bytes.saturating_sub(slice.len_bytes() + SLICE_COST_BYTES);
                        slice.register(nic)
                    }
                };
                match key {
                    Ok(key) => keys.push(if role == Role::Owner { key.remote } else { key.local }),
                    Err(reason) if reason.kind() == ErrorKind::Io => {
                        tracing::info!(%reason, "memory that cannot be registered is copied through buffers");
                        slice.pins.refused.store(true, Ordering::Relaxed);
                        return Some(Ok(None));
                    }
                    Err(error) => return Some(Err(error)),
                }
            }
            regions.push(Region { addresses: slice.addresses, keys });
        }
        Some(Ok(Some(Table::new(regions))))
    }
}

/// The pieces of a read, on their way to having [`Keys`].
pub(super) struct Survey {
    memories: Vec<Memory>,
    role: Role,
    keys: Keys,
}

impl Survey {
    pub fn new<'a>(pieces: impl Iterator<Item = (&'a Stream, &'a View)>, role: Role) -> Self {
        let (mut survey, mut known) =
            (Self { memories: Vec::new(), role, keys: Keys::default() }, FxHashMap::default());
        let mut described_bytes = 0;
        for (stream, view) in pieces {
            let long = stream.run_bytes() >= RUN_BYTES_MIN;
            if long && role == Role::Owner {
                let regions = if known.contains_key(&view.memory_id()) { 0 } else { view.extents().len() };
                described_bytes += stream.description_bytes() + regions * REGION_DESCRIPTION_BYTES;
            }
            let memory = (long && described_bytes <= FRAME_BYTES_MAX / 2).then(|| {
                let bounds = stream.bounds();
                let index = *known.entry(view.memory_id()).or_insert_with(|| {
                    survey.memories.push(Memory {
                        view: view.clone(),
                        hull: bounds.clone(),
                        len_bytes: 0,
                        worthwhile: false,
                    });
                    survey.memories.len() - 1
                });
                let memory = &mut survey.memories[index];
                memory.hull = memory.hull.start.min(bounds.start)..memory.hull.end.max(bounds.end);
                memory.len_bytes += stream.len();
                index as u32
            });
            survey.keys.memories.push(memory);
        }
        survey
    }

    /// The keys, once it has registered all that they need, about `budget_bytes` in each call.
    fn advance(&mut self, nics: &[Nic], mut budget_bytes: u64) -> Option<Keys> {
        for memory in &mut self.memories[self.keys.tables.len()..] {
            self.keys.tables.push(memory.table(nics, self.role, &mut budget_bytes)?);
        }
        self.memories.clear();
        Some(std::mem::take(&mut self.keys))
    }
}

/// A peer's NICs, and the threads that register memory with them.
#[derive(Debug)]
pub(super) struct Registry {
    pub nics: Arc<[Nic]>,
    workers: Arc<Workers>,
}

impl Registry {
    pub fn new(nics: Arc<[Nic]>, threads: usize) -> Result<Self> {
        Ok(Self { nics, workers: Workers::new(threads)? })
    }

    /// The keys, if that needs no registration. Otherwise `report` is called after each turn, with
    /// the keys after the last, for as long as it returns true.
    pub fn resolve(
        &self,
        mut survey: Survey,
        mut report: impl FnMut(Option<Keys>) -> bool + Send + 'static,
    ) -> Option<Keys> {
        let budget_bytes = |started: Result<()>| if started.is_ok() { 0 } else { u64::MAX };
        let keys = survey
            .advance(&self.nics, 0)
            .or_else(|| survey.advance(&self.nics, budget_bytes(self.workers.start())));
        if keys.is_none() {
            let nics = Arc::clone(&self.nics);
            self.workers.spawn(move || {
                let keys = survey.advance(&nics, TURN_BYTES);
                let finished = keys.is_some();
                if report(keys) && !finished { Progress::More } else { Progress::Done }
            });
        }
        keys
    }

    /// Registers all of a view's memory on the calling thread.
    pub fn register(&self, view: &View, role: Role) -> Result<Option<Table>> {
        let mut memory =
            Memory { view: view.clone(), hull: view.layout().bounds(), len_bytes: 0, worthwhile: true };
        memory.table(&self.nics, role, &mut { u64::MAX }).expect("the budget has no end")
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.workers.stop();
    }
}
