//! Decides which pieces a NIC reaches in place, and registers their memory.
//!
//! Memory is registered on first use, by threads of their own, since pinning a large cache takes seconds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::nic::Nic;
use super::pins::{AreaHandle, Slice, slices};
use super::queue_pair::Side;
use super::rail::CHAIN_REQUESTS;
use crate::error::{Error, Result};
use crate::layout::SgList;
use crate::limits::FRAME_BYTES_MAX;
use crate::memory::{AreaKind, View};
use crate::transport::{DeviceDirect, TaskStatus, Workers};
use crate::wire::message::Exposure;
use crate::wire::regions::{Region, Table};

/// A request for less than this costs the NIC more than a copy costs the processor.
const RUN_BYTES_MIN: u64 = 2 << 10;
/// On each device, a slice is taken to cost as much as copying this, and a quarter of its own bytes.
const SLICE_COST_BYTES: u64 = 128 << 10;
/// What is registered before another read gets a turn.
const TURN_BYTES: u64 = 256 << 20;
/// A piece whose keys would take more than this in a grant is staged.
const EXPOSED_KEYS_BYTES_MAX: usize = FRAME_BYTES_MAX / 8;

/// Whether a piece has bytes, and is better read in place than asked for: its runs are long, or fit one chain.
pub(super) fn has_few_requests(piece: &SgList) -> bool {
    let run_bytes = piece.run_bytes();
    run_bytes > 0 && (run_bytes >= RUN_BYTES_MIN || piece.len() / run_bytes <= CHAIN_REQUESTS as u64)
}

/// How one side's NICs reach the pieces of a read.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct MemoryKeys {
    /// One for each memory. `Ok(None)` stands for one that is copied.
    tables: Vec<Result<Option<Table>>>,
    /// Each piece's memory. Pieces without one are copied.
    memories: Vec<Option<u32>>,
}

impl MemoryKeys {
    /// Adds a piece with a memory of its own.
    pub fn push(&mut self, table: Table) {
        self.memories.push(Some(self.tables.len() as u32));
        self.tables.push(Ok(Some(table)));
    }

    /// Gives up a piece that was pushed.
    pub fn refuse(&mut self, piece: usize, reason: Error) {
        self.tables[piece] = Err(reason);
    }

    /// A piece's table, or `None` if it is to be copied, or why its memory could not be registered.
    pub fn of(&self, piece: usize) -> Result<Option<&Table>, &Error> {
        let memory = self.memories.get(piece).copied().flatten();
        let table = memory.and_then(|memory| self.tables.get(memory as usize));
        table.map_or(Ok(None), |table| table.as_ref().map(Option::as_ref))
    }
}

/// What some pieces use of the memory behind one view. It does not keep that memory alive.
struct Backing {
    areas: Vec<AreaHandle>,
    on_host: bool,
    hull: Range<u64>,
    len_bytes: u64,
    /// It is to be registered whatever that costs.
    worthwhile: bool,
}

impl Backing {
    fn new(view: &View, hull: Range<u64>, worthwhile: bool) -> Self {
        let areas = view.areas().into_iter().map(AreaHandle::new).collect();
        Self { areas, on_host: view.device().is_host(), hull, len_bytes: 0, worthwhile }
    }

    /// All of an offer that is to be read again. That is worth registering, unless it is a small part of the caller's memory.
    fn of_permit(view: &View) -> Self {
        let (len_bytes, memory) = (view.len_bytes(), Self::new(view, view.layout().bounds(), false));
        let callers = memory.areas.iter().filter(|area| matches!(area.kind, AreaKind::Caller));
        let callers_bytes: u64 = callers.map(|area| area.addresses.end - area.addresses.start).sum();
        Self { len_bytes, worthwhile: callers_bytes / 4 <= len_bytes + SLICE_COST_BYTES, ..memory }
    }

    /// Caller memory may never be used again, so it is copied until that has cost as much as registering
    /// would. Device memory is registered too late for this read, so only earlier reads count for it.
    fn pays(&self, slices: &[Slice<'_>], nics: &[Nic]) -> bool {
        let doubtful =
            slices.iter().filter(|slice| matches!(slice.area.kind, AreaKind::Caller | AreaKind::Device(_)));
        let cost_on_each = |slice: &Slice<'_>| SLICE_COST_BYTES + slice.len_bytes() / 4;
        let costs = doubtful.map(|slice| (slice, slice.lacking(nics).len() as u64 * cost_on_each(slice)));
        let mut costs = costs.filter(|&(_, cost)| cost > 0);
        let Some((first, cost)) = costs.next() else { return true };
        let earlier_bytes = first.pins.copied_bytes.fetch_add(self.len_bytes, Ordering::Relaxed);
        earlier_bytes + if self.on_host { self.len_bytes } else { 0 }
            >= cost + costs.map(|(_, cost)| cost).sum::<u64>()
    }

    /// Registers until `budget_bytes` runs out, and then gives `None`. A failure leaves nothing half registered.
    fn table(&mut self, nics: &[Nic], side: Side, budget_bytes: &mut u64) -> Option<Result<Option<Table>>> {
        let slices =
            slices(&self.areas, &self.hull).filter(|slices| self.worthwhile || self.pays(slices, nics));
        let Some(slices) = slices else { return Some(Ok(None)) };
        self.worthwhile = true;
        loop {
            for slice in &slices {
                for nic in slice.lacking(nics) {
                    if *budget_bytes == 0 {
                        return None;
                    }
                    *budget_bytes = budget_bytes.saturating_sub(slice.len_bytes() + SLICE_COST_BYTES);
                    let registered = slice.register(nic);
                    if registered != Ok(true) {
                        slices.iter().for_each(Slice::roll_back);
                        return Some(registered.map(|_| None));
                    }
                }
            }
            // A key is missing only if another thread has just failed on this memory, or the memory has gone.
            let region = |slice: &Slice<'_>| {
                Some(Region { addresses: slice.addresses.clone(), keys: slice.keys(nics, side)? })
            };
            if let Some(regions) = slices.iter().map(region).collect() {
                return Some(Ok(Some(Table::new(regions))));
            }
        }
    }
}

/// The pieces of a read, on their way to having [`MemoryKeys`].
pub(super) struct KeyLookup {
    memories: Vec<Backing>,
    side: Side,
    keys: MemoryKeys,
}

impl KeyLookup {
    pub fn new<'a>(pieces: impl Iterator<Item = (&'a SgList, &'a View)>, side: Side) -> Self {
        let (mut lookup, mut known) =
            (Self { memories: Vec::new(), side, keys: MemoryKeys::default() }, FxHashMap::default());
        let mut described_bytes = 0;
        for (sg_list, view) in pieces {
            let long = sg_list.run_bytes() >= RUN_BYTES_MIN;
            if long && side == Side::Owner {
                let regions = if known.contains_key(&view.memory_id()) { 0 } else { view.areas().len() };
                described_bytes += sg_list.description_bytes() + regions * Region::DESCRIPTION_BYTES;
            }
            let memory = (long && described_bytes <= FRAME_BYTES_MAX / 2).then(|| {
                let bounds = sg_list.bounds();
                let mut add = || {
                    lookup.memories.push(Backing::new(view, bounds.clone(), false));
                    lookup.memories.len() - 1
                };
                // Only the slices of a device's own pieces are known to be registered, not those between them.
                let index = if sg_list.device().is_host() {
                    *known.entry(view.memory_id()).or_insert_with(add)
                } else {
                    add()
                };
                let memory = &mut lookup.memories[index];
                memory.hull = memory.hull.start.min(bounds.start)..memory.hull.end.max(bounds.end);
                memory.len_bytes += sg_list.len();
                index as u32
            });
            lookup.keys.memories.push(memory);
        }
        lookup
    }

    /// Its first piece is an owner's words, and the others are these views.
    pub fn for_permits(words: &View, views: &[View]) -> Self {
        let mut memories: Vec<_> = [words].into_iter().chain(views).map(Backing::of_permit).collect();
        memories[0].areas.iter_mut().for_each(|area| area.access.relaxed = false);
        let keys =
            MemoryKeys { tables: Vec::new(), memories: (0..memories.len() as u32).map(Some).collect() };
        Self { memories, side: Side::Owner, keys }
    }

    /// The keys, once it has registered all that they need, about `budget_bytes` in each call.
    fn advance(&mut self, nics: &[Nic], mut budget_bytes: u64) -> Option<MemoryKeys> {
        for memory in &mut self.memories[self.keys.tables.len()..] {
            self.keys.tables.push(memory.table(nics, self.side, &mut budget_bytes)?);
        }
        self.memories.clear();
        Some(std::mem::take(&mut self.keys))
    }
}

/// A peer's NICs, and the threads that register memory with them.
pub(super) struct Registrar {
    pub nics: Arc<[Nic]>,
    workers: Arc<Workers>,
}

impl Registrar {
    pub fn new(nics: Arc<[Nic]>, copiers: &Workers) -> Result<Self> {
        Ok(Self { nics, workers: copiers.twin()? })
    }

    /// The keys, if that needs no registration. Otherwise `report` is called after each turn, with
    /// the keys after the last, for as long as it returns true.
    pub fn resolve(
        &self,
        mut lookup: KeyLookup,
        mut report: impl FnMut(Option<MemoryKeys>) -> bool + Send + 'static,
    ) -> Option<MemoryKeys> {
        let budget_bytes = || if self.workers.start().is_ok() { 0 } else { u64::MAX };
        let keys = lookup.advance(&self.nics, 0).or_else(|| lookup.advance(&self.nics, budget_bytes()));
        if keys.is_none() {
            let nics = Arc::clone(&self.nics);
            self.workers.spawn(move || {
                let keys = lookup.advance(&nics, TURN_BYTES);
                let finished = keys.is_some();
                if report(keys) && !finished { TaskStatus::More } else { TaskStatus::Done }
            });
        }
        keys
    }

    /// The table of a piece whose memory is registered already. Memory that is worth it is registered in
    /// the background, for later reads.
    fn ready(&self, piece: &SgList, view: &View, side: Side) -> Option<Table> {
        if piece.run_bytes() < RUN_BYTES_MIN {
            return None;
        }
        let mut memory = Backing { len_bytes: piece.len(), ..Backing::new(view, piece.bounds(), false) };
        if let Some(table) = memory.table(&self.nics, side, &mut 0) {
            return table.ok().flatten().filter(|table| table.description_bytes() <= EXPOSED_KEYS_BYTES_MAX);
        }
        self.workers.start().ok()?;
        let nics = Arc::clone(&self.nics);
        self.workers.spawn(move || {
            memory.table(&nics, side, &mut { TURN_BYTES }).map_or(TaskStatus::More, |_| TaskStatus::Done)
        });
        None
    }

    /// Registers all of a view's memory on the calling thread.
    pub fn register(&self, view: &View, side: Side) -> Result<Option<Table>> {
        let mut memory = Backing::new(view, view.layout().bounds(), true);
        memory.table(&self.nics, side, &mut { u64::MAX }).expect("the budget has no end")
    }
}

impl DeviceDirect for Registrar {
    fn expose(&self, view: &View, piece: &SgList) -> Option<Exposure> {
        self.ready(piece, view, Side::Owner).map(|table| Exposure::Registered(piece.clone(), table))
    }

    fn can_write(&self, targets: &mut dyn Iterator<Item = (&SgList, &View)>) -> bool {
        let is_ready = |(sg_list, view): (&SgList, &View)| {
            view.accelerator().is_some_and(|device| device.properties.nic_access.writable)
                && self.ready(sg_list, view, Side::Reader).is_some()
        };
        // Each is looked at, since that is what gets it registered.
        targets.map(is_ready).filter(|ready| !ready).count() == 0
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        self.workers.stop();
    }
}
