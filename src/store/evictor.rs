//! Makes room in the store's memory: the least recently used values go to disk, or are dropped if they may be.

use std::collections::VecDeque;

use super::TableJob;
use super::spill::Checksum;
use super::values::{Idle, Value, Values};
use crate::error::{Error, Result};
use crate::id::OfferId;
use crate::memory::{AllocAttempt, lines_for};
use crate::wire::directory::Usage;

/// The arena gets pages in steps of at least this, or a quarter of what it has.
const GROWTH_BYTES_MIN: u64 = 16 << 20;
/// A round of spilling frees at least this, or an eighth of the store, so that small values share it.
const SPILL_ROUND_BYTES: u64 = 4 << 20;

/// Values that a round passes over because the disk has no room for them.
const OVERSIZED_MAX: usize = 256;

/// The readers that copy values without asking.
pub(crate) trait UnaskedReaders: std::fmt::Debug + Send {
    /// Has them ask for a value from now on. True if some have started, which then needs a use until they are done.
    fn recall(&self, id: OfferId) -> bool;
}

#[derive(Debug, Default)]
pub(super) struct Evictor {
    pub readers: Option<Box<dyn UnaskedReaders>>,
    pub values: Values,
    len_bytes: u64,
    spill_bytes: u64,
    populated_bytes: u64,
    /// A job that makes room is running, and whether a load started it.
    busy: bool,
    busy_for_load: bool,
    /// Why the last such job failed. It is the answer to the request that started it.
    pub failure: Option<Error>,
    pub jobs: VecDeque<TableJob>,
    pub evicted: VecDeque<OfferId>,
}

impl Evictor {
    pub fn new(len_bytes: u64, spill_bytes: u64) -> Self {
        let len_bytes = if len_bytes > 0 { lines_for(len_bytes) } else { 0 };
        // With memory and disk both full, a value can come back only if another may go out first.
        let values = Values::new(len_bytes, if spill_bytes > 0 { spill_bytes + len_bytes } else { 0 });
        Self { values, len_bytes, spill_bytes, ..Self::default() }
    }

    fn spill_used_bytes(&self) -> u64 {
        if self.spill_bytes > 0 { self.spill_bytes + self.len_bytes - self.values.disk.free() } else { 0 }
    }

    pub fn usage(&self) -> Usage {
        Usage {
            store_bytes: self.len_bytes,
            store_used_bytes: self.len_bytes - self.values.memory.free(),
            spill_bytes: self.spill_bytes,
            spill_used_bytes: self.spill_used_bytes(),
            values: self.values.listed,
        }
    }

    /// Takes memory for `len_bytes`, and returns its offset.
    pub fn make(&mut self, len_bytes: u64, for_load: bool) -> AllocAttempt<u64> {
        let len = lines_for(len_bytes);
        let failure = self.failure.take_if(|_| for_load == self.busy_for_load);
        let refusal = || failure.clone().map_or(AllocAttempt::Full, |error| AllocAttempt::Ended(Err(error)));
        loop {
            // What a load has borrowed on disk is no room for new values, or the next load would find none.
            let excess = if for_load {
                0
            } else {
                (self.spill_used_bytes() + len).saturating_sub(self.spill_bytes + self.values.memory.free())
            };
            let offset = (excess == 0).then(|| self.values.memory.take(len)).flatten();
            match offset {
                Some(offset) if offset + len <= self.populated_bytes => {
                    return AllocAttempt::Ended(Ok(offset));
                }
                Some(offset) => _ = self.values.memory.give(offset..offset + len),
                None => {}
            }
            if self.busy {
                // The work of loads must not put off the deadline of a put for ever.
                return if self.busy_for_load && !for_load { AllocAttempt::Full } else { AllocAttempt::Busy };
            }
            if let (Some(offset), None) = (offset, &failure) {
                self.busy_for_load = for_load;
                return self.populate(offset + len);
            }
            // Nothing is given up for a request that would not fit even then.
            let droppable =
                self.values.idle_bytes(Idle::Evictable) + self.values.idle_bytes(Idle::EvictableOnDisk);
            if self.values.clearable.largest_hole() < len
                || droppable < excess
                || (offset.is_some() && len > self.populated_bytes)
            {
                return refusal();
            }
            if excess == 0 && failure.is_none() && self.spill(len, for_load) {
                self.busy_for_load = for_load;
                return AllocAttempt::Busy;
            }
            if !(excess > 0 && self.evict(Idle::EvictableOnDisk) || self.evict(Idle::Evictable)) {
                return refusal();
            }
        }
    }

    fn populate(&mut self, needed: u64) -> AllocAttempt<u64> {
        let grown = self.populated_bytes + GROWTH_BYTES_MIN.max(self.populated_bytes / 4);
        let wanted = needed.max(grown).min(self.len_bytes);
        self.jobs.push_back(TableJob::Populate { start: self.populated_bytes, needed, wanted });
        self.busy = true;
        AllocAttempt::Busy
    }

    pub fn handle_populated(&mut self, result: Result<u64>) {
        self.busy = false;
        match result {
            Ok(end) => self.populated_bytes = end,
            Err(error) => self.failure = Some(error),
        }
    }

    /// It precedes whatever takes a value's memory. False if the value has turned out to be in use.
    pub fn recall(&mut self, id: OfferId) -> bool {
        !(self.readers.as_ref().is_some_and(|readers| readers.recall(id)) && self.values.acquire(id))
    }

    /// False if the class has no idle value.
    fn evict(&mut self, class: Idle) -> bool {
        let Some(id) = self.values.idle(class).next().map(|value| value.id) else { return false };
        if self.recall(id) {
            self.values.unlist(id);
            self.evicted.push_back(id);
        }
        true
    }

    /// Starts writing out the coldest values; false if the disk takes none.
    fn spill(&mut self, len: u64, for_load: bool) -> bool {
        let least = SPILL_ROUND_BYTES.min(self.len_bytes / 8).max(1);
        let mut wanted = len.saturating_sub(self.values.memory.free()).max(least);
        let mut extents = Vec::new();
        while wanted > 0 && self.spill_bytes > 0 {
            // Only what is needed may cost values on disk their place, or go over the limit.
            let needed = extents.is_empty() || wanted > least;
            let lasting = self.spill_used_bytes() - self.values.idle_bytes(Idle::EvictableOnDisk);
            let fits = |value: &&Value| for_load || lasting + value.lines() <= self.spill_bytes;
            let oldest = |class| self.values.idle(class).take(OVERSIZED_MAX).find(fits);
            let candidates = [Idle::Evictable, Idle::Lasting].into_iter().filter_map(oldest);
            let Some(coldest) = candidates.min_by_key(|value| value.idle_since) else { break };
            let (id, lines) = (coldest.id, coldest.lines());
            if !self.recall(id) {
                continue;
            }
            let Some(disk_offset) = self.take_disk(lines, needed, for_load && needed) else { break };
            extents.push((id, self.values.start_spill(id, disk_offset)));
            wanted = wanted.saturating_sub(lines);
        }
        self.busy = !extents.is_empty();
        self.jobs.extend(self.busy.then_some(TableJob::Spill(extents)));
        self.busy
    }

    fn take_disk(&mut self, len: u64, may_evict: bool, may_exceed: bool) -> Option<u64> {
        loop {
            let (used, droppable) = (self.spill_used_bytes(), self.values.idle_bytes(Idle::EvictableOnDisk));
            if (may_exceed || used + len <= self.spill_bytes)
                && let Some(offset) = self.values.disk.take(len)
            {
                return Some(offset);
            }
            if !may_evict || used - droppable + len > self.spill_bytes || !self.evict(Idle::EvictableOnDisk) {
                return None;
            }
        }
    }

    pub fn handle_spilled(&mut self, results: Vec<(OfferId, Result<Checksum>)>) {
        self.busy = false;
        for (id, result) in results {
            // A reader that has asked for it meanwhile has put it back in the offer table.
            self.recall(id);
            self.values.end_spill(id, result.as_ref().ok().copied());
            self.failure = self.failure.take().or(result.err());
        }
    }
}
