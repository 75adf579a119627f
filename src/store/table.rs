//! The store's table: which values lie where, who waits for room, and what goes to make it.
//!
//! Pure: calls and the time go in, [`TableEvent`]s come out. It knows no keys. The
//! directory maps those to value ids, and the store's server connects the two.
//!
//! A value lives while it is listed or in use. Readers, writers and pins are all uses, and a
//! value in use is never moved, evicted or overwritten.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::evictor::{Evictor, UnaskedReaders};
use super::spill::{Checksum, SpillExtent};
use super::values::Location;
use crate::error::{Error, Result, ensure};
use crate::id::OfferId;
use crate::layout::Spec;
use crate::limits::WAITERS_MAX;
use crate::memory::{AllocAttempt, Allocator, WaitQueue};
use crate::wire::directory::Usage;

/// How long bringing a value back from disk waits for room.
pub(super) const LOAD_WAIT: Duration = Duration::from_secs(10);

/// Slow work for the store's server, who reports back when it is done.
#[derive(Debug)]
pub(crate) enum TableJob {
    /// Pages up to `wanted`, or if memory is short, up to `needed`.
    Populate { start: u64, needed: u64, wanted: u64 },
    /// Writes values to disk.
    Spill(Vec<(OfferId, SpillExtent)>),
    /// Reads one back, which must have this checksum.
    Load(OfferId, SpillExtent, Checksum),
}

pub(crate) enum JobResult {
    /// The offset up to which the arena now has pages.
    Populated(Result<u64>),
    Spilled(Vec<(OfferId, Result<Checksum>)>),
    Loaded(OfferId, Result<()>),
}

#[derive(Debug)]
pub(crate) enum TableEvent<W> {
    /// A slot, with one use for the waiter.
    Reserved(W, Result<OfferId>),
    /// The value is in memory, or cannot be brought there. The waiter's use of it stands either way.
    Loaded(W, OfferId, Result<()>),
    /// The value was evicted, expired or damaged.
    Unlisted(OfferId),
    Start(TableJob),
}

/// A request for room.
#[derive(Debug)]
struct Need<T> {
    len_bytes: u64,
    for_load: bool,
    subject: T,
}

impl<T> Allocator<Need<T>> for Evictor {
    type Grant = u64;

    fn attempt(&mut self, need: &Need<T>) -> AllocAttempt<u64> {
        self.make(need.len_bytes, need.for_load)
    }

    fn shortage(&self, need: &Need<T>) -> Error {
        self.values.memory.out_of_memory("the store", need.len_bytes)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum ValueTimer {
    Expiry,
    Hold,
}

/// `W` is whoever waits.
#[derive(Debug)]
pub(crate) struct Table<W> {
    evictor: Evictor,
    reservations: WaitQueue<Need<W>>,
    /// Loads are served before reservations: a load can always swap, where a slot may wait long for a free.
    loads: WaitQueue<Need<OfferId>>,
    loading: FxHashMap<OfferId, Vec<W>>,
    timers: BTreeSet<(Instant, OfferId, ValueTimer)>,
    due: FxHashMap<(OfferId, ValueTimer), Instant>,
    events: VecDeque<TableEvent<W>>,
}

impl<W> Table<W> {
    /// Without spilling, `spill_bytes` is 0.
    pub fn new(len_bytes: u64, spill_bytes: u64) -> Self {
        let (reservations, loads, loading, timers, due, events) = Default::default();
        let evictor = Evictor::new(len_bytes, spill_bytes);
        Self { evictor, reservations, loads, loading, timers, due, events }
    }

    /// Each value that they turn out to be copying gets a use, for the caller to [release](Self::release).
    pub fn set_readers(&mut self, readers: Box<dyn UnaskedReaders>) {
        self.evictor.readers = Some(readers);
    }

    pub fn usage(&self) -> Usage {
        self.evictor.usage()
    }

    /// Queues for a slot, and returns its ticket if it has joined the wait queue. [`TableEvent::Reserved`] answers.
    pub fn reserve(&mut self, len_bytes: u64, deadline: Option<Instant>, waiter: W) -> Option<u64> {
        if let Err(error) = self.check(len_bytes) {
            self.events.push_back(TableEvent::Reserved(waiter, Err(error)));
            return None;
        }
        Some(self.reservations.join(Need { len_bytes, for_load: false, subject: waiter }, deadline))
    }

    /// A slot with one use, if there is one without waiting.
    pub fn reserve_now(&mut self, len_bytes: u64) -> Option<Result<OfferId>> {
        if self.reservations.len() + self.loads.len() > 0 {
            return None;
        }
        match self.check(len_bytes).map(|()| self.evictor.make(len_bytes, false)) {
            Ok(AllocAttempt::Ended(offset)) => {
                Some(offset.and_then(|offset| self.evictor.values.insert(offset, len_bytes)))
            }
            Ok(AllocAttempt::Full | AllocAttempt::Busy) => None,
            Err(error) => Some(Err(error)),
        }
    }

    fn check(&self, len_bytes: u64) -> Result<()> {
        let has_place = self.reservations.len() < WAITERS_MAX;
        ensure!(has_place, LimitExceeded, "{WAITERS_MAX} keys already wait for room in the store");
        let capacity = self.usage().store_bytes;
        if len_bytes > capacity {
            let memory = &self.evictor.values.memory;
            return Err(memory.out_of_memory(format_args!("the store of {capacity} bytes"), len_bytes));
        }
        Ok(())
    }

    /// Drops a reservation if it still waits, without an answer.
    pub fn abandon(&mut self, ticket: u64) {
        self.reservations.leave(ticket);
    }

    /// Turns a slot that is in use into a value. `spec` describes its own bytes.
    pub fn list(&mut self, id: OfferId, spec: Spec, evictable: bool, expiry: Option<Instant>) -> Result<()> {
        #[cfg(test)]
        let evictable = evictable || crate::testing::planted::Bug::EvictLasting.is_planted();
        self.evictor.values.list(id, spec, evictable)?;
        self.set_timer(id, ValueTimer::Expiry, expiry);
        Ok(())
    }

    /// The value's memory comes back when its last use ends.
    pub fn unlist(&mut self, id: OfferId) {
        self.set_timer(id, ValueTimer::Expiry, None);
        self.set_timer(id, ValueTimer::Hold, None);
        self.evictor.recall(id);
        self.evictor.values.unlist(id);
    }

    pub fn is_listed(&self, id: OfferId) -> bool {
        self.evictor.values.get(id).is_some_and(|value| value.listed)
    }

    pub fn listed(&self) -> impl Iterator<Item = OfferId> {
        self.evictor.values.iter().filter(|value| value.listed).map(|value| value.id)
    }

    /// Keeps some bytes with a value, for as long as it lives.
    pub fn set_name(&mut self, id: OfferId, name: Box<[u8]>) {
        if let Some(value) = self.evictor.values.get_mut(id) {
            value.name = name;
        }
    }

    /// What [`Self::set_name`] has kept, and the description of a listed value, wherever it lies.
    pub fn name(&self, id: OfferId) -> Option<(&[u8], &Spec)> {
        self.evictor.values.get(id).filter(|value| value.listed).map(|value| (&*value.name, &value.spec))
    }

    /// The offset and description of a value or slot that is in memory.
    pub fn locate(&self, id: OfferId) -> Option<(u64, &Spec)> {
        let value = self.evictor.values.get(id)?;
        match value.location {
            Location::Memory { offset } | Location::Spilling { offset, .. } => Some((offset, &value.spec)),
            Location::Disk { .. } | Location::Loading { .. } => None,
        }
    }

    pub fn len_bytes(&self, id: OfferId) -> u64 {
        self.evictor.values.get(id).map_or(0, |value| value.spec.len_bytes())
    }

    /// Starts a use of a listed value; false if there is none.
    pub fn acquire(&mut self, id: OfferId) -> bool {
        self.is_listed(id) && self.evictor.values.acquire(id)
    }

    /// Makes a listed value the most recently used.
    pub fn touch(&mut self, id: OfferId) {
        if self.acquire(id) {
            self.release(id);
        }
    }

    pub fn is_evictable(&self, id: OfferId) -> bool {
        self.evictor.values.get(id).is_some_and(|value| value.evictable)
    }

    /// Starts another use of what is in use.
    pub fn share(&mut self, id: OfferId) {
        self.evictor.values.acquire(id);
    }

    /// Ends a use. The value is then the most recently used.
    pub fn release(&mut self, id: OfferId) {
        self.evictor.values.release(id);
    }

    /// Keeps a listed value from eviction until then, or for longer if it is held already. It may still spill.
    pub fn hold(&mut self, id: OfferId, until: Instant) {
        if self.is_listed(id) {
            let until = self.due.get(&(id, ValueTimer::Hold)).map_or(until, |&held| held.max(until));
            self.set_timer(id, ValueTimer::Hold, Some(until));
            self.evictor.values.set_held(id, true);
        }
    }

    /// Brings a value that the waiter uses into memory. [`TableEvent::Loaded`] answers.
    pub fn load(&mut self, id: OfferId, now: Instant, waiter: W) {
        if self.locate(id).is_some() {
            return self.events.push_back(TableEvent::Loaded(waiter, id, Ok(())));
        }
        let waiters = self.loading.entry(id).or_default();
        waiters.push(waiter);
        if waiters.len() == 1 {
            self.evictor.values.acquire(id);
            let need = Need { len_bytes: self.len_bytes(id), for_load: true, subject: id };
            self.loads.join(need, Some(now + LOAD_WAIT));
        }
    }

    pub fn handle_job(&mut self, result: JobResult) {
        match result {
            JobResult::Populated(end) => self.evictor.handle_populated(end),
            JobResult::Spilled(results) => self.evictor.handle_spilled(results),
            JobResult::Loaded(id, result) => {
                self.evictor.values.end_load(id, result.is_ok());
                // A value that cannot be read back is lost.
                if result.is_err() && self.is_listed(id) {
                    self.unlist(id);
                    self.events.push_back(TableEvent::Unlisted(id));
                }
                self.end_load(id, &result);
            }
        }
    }

    fn end_load(&mut self, id: OfferId, result: &Result<()>) {
        let waiters = self.loading.remove(&id).unwrap_or_default();
        self.events.extend(waiters.into_iter().map(|waiter| TableEvent::Loaded(waiter, id, result.clone())));
        self.release(id);
    }

    fn set_timer(&mut self, id: OfferId, timer: ValueTimer, at: Option<Instant>) {
        let key = (id, timer);
        let old = match at {
            Some(at) => self.due.insert(key, at),
            None => self.due.remove(&key),
        };
        if let Some(old) = old {
            self.timers.remove(&(old, id, timer));
        }
        self.timers.extend(at.map(|at| (at, id, timer)));
    }

    #[cfg(test)]
    pub(super) fn largest_clearable_bytes(&self) -> u64 {
        self.evictor.values.clearable.largest_hole()
    }

    /// When [`Self::poll`] is next due.
    pub fn next_timeout(&self) -> Option<Instant> {
        let timer = self.timers.first().map(|timer| timer.0);
        [timer, self.reservations.next_deadline(), self.loads.next_deadline()].into_iter().flatten().min()
    }

    /// The next thing to do. Call it until there is none, after any other call.
    pub fn poll(&mut self, now: Instant) -> Option<TableEvent<W>> {
        loop {
            if let Some(id) = self.evictor.evicted.pop_front() {
                self.set_timer(id, ValueTimer::Expiry, None);
                return Some(TableEvent::Unlisted(id));
            }
            let event = self.events.pop_front();
            if let Some(event) = event.or_else(|| self.evictor.jobs.pop_front().map(TableEvent::Start)) {
                return Some(event);
            }
            match self.timers.first().copied() {
                Some((at, id, ValueTimer::Expiry)) if at <= now => {
                    self.unlist(id);
                    return Some(TableEvent::Unlisted(id));
                }
                Some((at, id, ValueTimer::Hold)) if at <= now => {
                    self.set_timer(id, ValueTimer::Hold, None);
                    self.evictor.values.set_held(id, false);
                }
                _ => {
                    let has_answered = self.serve(now);
                    // The request that started a job may have been abandoned, and its failure is no later one's.
                    if self.reservations.len() + self.loads.len() == 0 {
                        self.evictor.failure = None;
                    }
                    if !has_answered && self.evictor.evicted.is_empty() && self.evictor.jobs.is_empty() {
                        return None;
                    }
                }
            }
        }
    }

    /// Answers one request for room, if any is ready.
    fn serve(&mut self, now: Instant) -> bool {
        if let Some((_, Need { subject: id, .. }, offset)) = self.loads.serve(now, &mut self.evictor) {
            match offset.map(|offset| self.evictor.values.start_load(id, offset)) {
                Ok((extent, checksum)) => {
                    self.events.push_back(TableEvent::Start(TableJob::Load(id, extent, checksum)))
                }
                Err(error) => {
                    self.end_load(id, &Err(error.context("it is on disk, and there is no room to load it")))
                }
            }
            return true;
        }
        let Some((_, need, offset)) = self.reservations.serve(now, &mut self.evictor) else { return false };
        let id = offset.and_then(|offset| self.evictor.values.insert(offset, need.len_bytes));
        self.events.push_back(TableEvent::Reserved(need.subject, id));
        true
    }
}
