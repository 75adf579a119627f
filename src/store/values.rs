//! The object table: where each value lies, who uses it, and the LRU lists of the idle ones.

use std::ops::Range;

use slab::Slab;
use smallvec::smallvec;

use super::spill::{Checksum, SpillExtent};
use crate::error::{Result, ensure, error};
use crate::id::OfferId;
use crate::layout::{DType, Spec};
use crate::limits::VALUES_MAX;
use crate::memory::{BestFit, lines_for};

/// An id is a serial number above the value's index, so it is never reused.
const INDEX_BITS: u32 = VALUES_MAX.ilog2();
const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Location {
    /// In the arena alone.
    Memory { offset: u64 },
    /// On its way to disk, and still readable in memory.
    Spilling { offset: u64, disk_offset: u64 },
    /// In the spill file alone.
    Disk { disk_offset: u64, checksum: Checksum },
    /// On its way back, and not readable yet.
    Loading { offset: u64, disk_offset: u64, checksum: Checksum },
}

#[derive(Debug)]
pub(super) struct Value {
    pub id: OfferId,
    /// Raw bytes until the value is listed.
    pub spec: Spec,
    /// For the store's server, which may keep here what the value is listed as.
    pub name: Box<[u8]>,
    pub location: Location,
    pub uses: u32,
    pub listed: bool,
    pub evictable: bool,
    held: bool,
    /// When its last use ended, as a count.
    pub idle_since: u64,
    older: u32,
    newer: u32,
}

impl Value {
    /// The bytes that it takes.
    pub fn lines(&self) -> u64 {
        lines_for(self.spec.len_bytes())
    }

    /// The LRU list that it is in while it is idle.
    fn class(&self) -> Option<Idle> {
        match (self.location, self.evictable && !self.held) {
            (Location::Memory { .. }, true) => Some(Idle::Evictable),
            (Location::Memory { .. }, false) => Some(Idle::Lasting),
            (Location::Disk { .. }, true) => Some(Idle::EvictableOnDisk),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Idle {
    Evictable,
    Lasting,
    EvictableOnDisk,
}

/// An LRU list, linked through the values themselves, which costs 8 bytes for each.
#[derive(Debug, Clone, Copy)]
struct LruList {
    oldest: u32,
    newest: u32,
    bytes: u64,
}

impl Default for LruList {
    fn default() -> Self {
        Self { oldest: NONE, newest: NONE, bytes: 0 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Values {
    slab: Slab<Value>,
    lists: [LruList; 3],
    pub memory: BestFit,
    pub disk: BestFit,
    /// The memory that would be free if every idle value that may leave it did.
    pub clearable: BestFit,
    spills: bool,
    pub listed: u64,
    serial: u64,
    clock: u64,
}

fn index_of(id: OfferId) -> usize {
    id.0 as usize % VALUES_MAX
}

impl Values {
    pub fn new(memory_bytes: u64, disk_bytes: u64) -> Self {
        let mut values = Self { spills: disk_bytes > 0, ..Self::default() };
        values.free_memory(0..memory_bytes);
        values.disk.give(0..disk_bytes);
        values
    }

    pub fn get(&self, id: OfferId) -> Option<&Value> {
        self.slab.get(index_of(id)).filter(|value| value.id == id)
    }

    pub fn get_mut(&mut self, id: OfferId) -> Option<&mut Value> {
        self.slab.get_mut(index_of(id)).filter(|value| value.id == id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Value> {
        self.slab.iter().map(|(_, value)| value)
    }

    /// The idle values of a class, least recently used first.
    pub fn idle(&self, class: Idle) -> impl Iterator<Item = &Value> {
        let oldest = self.slab.get(self.lists[class as usize].oldest as usize);
        std::iter::successors(oldest, |value| self.slab.get(value.newer as usize))
    }

    /// The memory of a value, if it may have to give that up while it is idle.
    fn movable(&self, index: usize) -> Option<Range<u64>> {
        let value = &self.slab[index];
        match value.location {
            Location::Memory { offset } if self.spills || value.class() == Some(Idle::Evictable) => {
                Some(offset..offset + value.lines())
            }
            _ => None,
        }
    }

    fn free_memory(&mut self, range: Range<u64>) {
        self.clearable.give(range.clone());
        self.memory.give(range);
    }

    pub fn idle_bytes(&self, class: Idle) -> u64 {
        self.lists[class as usize].bytes
    }

    /// A slot with one use, in memory that has been taken for it.
    pub fn insert(&mut self, offset: u64, len_bytes: u64) -> Result<OfferId> {
        if self.slab.len() >= VALUES_MAX {
            self.memory.give(offset..offset + lines_for(len_bytes));
            return Err(error!(LimitExceeded, "the store holds its limit of {VALUES_MAX} values"));
        }
        self.clearable.carve(offset..offset + lines_for(len_bytes));
        self.serial += 1;
        let id = OfferId(self.serial << INDEX_BITS | self.slab.vacant_key() as u64);
        self.slab.insert(Value {
            id,
            spec: Spec { dtype: DType::U8, shape: smallvec![len_bytes], raw: true },
            name: Box::default(),
            location: Location::Memory { offset },
            uses: 1,
            listed: false,
            evictable: false,
            held: false,
            idle_since: 0,
            older: NONE,
            newer: NONE,
        });
        Ok(id)
    }

    pub fn list(&mut self, id: OfferId, spec: Spec, evictable: bool) -> Result<()> {
        let slot = self.get_mut(id).filter(|value| !value.listed && value.uses > 0);
        let value = slot.ok_or_else(|| error!(InvalidArgument, "there is no such slot"))?;
        let fills = spec.checked_bytes()? == value.spec.len_bytes();
        ensure!(fills, InvalidArgument, "{spec} does not fill a slot of {}", value.spec);
        (value.spec, value.listed, value.evictable) = (spec, true, evictable);
        self.listed += 1;
        Ok(())
    }

    pub fn unlist(&mut self, id: OfferId) {
        if self.get(id).is_some_and(|value| value.listed) && self.acquire(id) {
            self.slab[index_of(id)].listed = false;
            self.listed -= 1;
            self.release(id);
        }
    }

    pub fn set_held(&mut self, id: OfferId, held: bool) {
        // It changes lists, which a value in use is in none of.
        if self.acquire(id) {
            self.slab[index_of(id)].held = held;
            self.release(id);
        }
    }

    pub fn acquire(&mut self, id: OfferId) -> bool {
        let Some(value) = self.get_mut(id) else { return false };
        value.uses += 1;
        if let (1, Some(class)) = (value.uses, value.class()) {
            let (older, newer, lines) = (value.older, value.newer, value.lines());
            let list = &mut self.lists[class as usize];
            list.bytes -= lines;
            *self.slab.get_mut(older as usize).map_or(&mut list.oldest, |older| &mut older.newer) = newer;
            *self.slab.get_mut(newer as usize).map_or(&mut list.newest, |newer| &mut newer.older) = older;
            if let Some(range) = self.movable(index_of(id)) {
                self.clearable.carve(range);
            }
        }
        true
    }

    pub fn release(&mut self, id: OfferId) {
        self.clock += 1;
        let Some(value) = self.slab.get_mut(index_of(id)).filter(|value| value.id == id) else { return };
        value.uses -= 1;
        if value.uses > 0 {
            return;
        }
        let (index, lines) = (index_of(id) as u32, value.lines());
        if !value.listed {
            // A job is a use, so the value is in one place only.
            match self.slab.remove(index as usize).location {
                Location::Memory { offset } => self.free_memory(offset..offset + lines),
                Location::Disk { disk_offset, .. } => _ = self.disk.give(disk_offset..disk_offset + lines),
                location => unreachable!("an idle value is {location:?}"),
            };
        } else if let Some(class) = value.class() {
            let list = &mut self.lists[class as usize];
            (value.older, value.newer, value.idle_since) = (list.newest, NONE, self.clock);
            *self.slab.get_mut(list.newest as usize).map_or(&mut list.oldest, |newest| &mut newest.newer) =
                index;
            (list.newest, list.bytes) = (index, list.bytes + lines);
            if let Some(range) = self.movable(index as usize) {
                self.clearable.give(range);
            }
        }
    }

    /// Starts a use that lasts until [`Self::end_spill`], with room on disk that has been taken for it.
    pub fn start_spill(&mut self, id: OfferId, disk_offset: u64) -> SpillExtent {
        self.acquire(id);
        let value = &mut self.slab[index_of(id)];
        let Location::Memory { offset } = value.location else {
            unreachable!("only idle values in memory are spilled")
        };
        value.location = Location::Spilling { offset, disk_offset };
        SpillExtent { offset, disk_offset, len_bytes: value.spec.len_bytes() }
    }

    /// The value stays in memory if the write failed, or if somebody has begun to use it.
    pub fn end_spill(&mut self, id: OfferId, checksum: Option<Checksum>) {
        let value = &mut self.slab[index_of(id)];
        let (Location::Spilling { offset, disk_offset }, lines) = (value.location, value.lines()) else {
            unreachable!("it was being spilled")
        };
        match checksum.filter(|_| value.uses == 1) {
            Some(checksum) => {
                value.location = Location::Disk { disk_offset, checksum };
                self.free_memory(offset..offset + lines);
            }
            None => {
                value.location = Location::Memory { offset };
                self.disk.give(disk_offset..disk_offset + lines);
            }
        }
        self.release(id);
    }

    /// For a value that is in use, with memory that has been taken for it.
    pub fn start_load(&mut self, id: OfferId, offset: u64) -> (SpillExtent, Checksum) {
        let value = &mut self.slab[index_of(id)];
        let Location::Disk { disk_offset, checksum } = value.location else {
            unreachable!("only values on disk are loaded")
        };
        value.location = Location::Loading { offset, disk_offset, checksum };
        self.clearable.carve(offset..offset + value.lines());
        (SpillExtent { offset, disk_offset, len_bytes: value.spec.len_bytes() }, checksum)
    }

    pub fn end_load(&mut self, id: OfferId, intact: bool) {
        let value = &mut self.slab[index_of(id)];
        let Location::Loading { offset, disk_offset, checksum } = value.location else {
            unreachable!("it was being loaded")
        };
        let lines = value.lines();
        if intact {
            self.disk.give(disk_offset..disk_offset + lines);
            value.location = Location::Memory { offset };
        } else {
            value.location = Location::Disk { disk_offset, checksum };
            self.free_memory(offset..offset + lines);
        }
    }
}
