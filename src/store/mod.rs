//! The host store: which values lie where, who waits for room, and what goes to make it.
//!
//! Pure, but for `spill`: calls and the time go in, [`Action`]s come out. It knows no keys. The
//! directory maps those to value ids, and the peer that the node runs connects the two.
//!
//! A value lives while it is listed or in use. Readers, writers and pins are all uses, and a
//! value in use is never moved, evicted or overwritten.

mod room;
mod shelf;
pub(crate) mod spill;
mod successors;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::error::{Error, Result, ensure};
use crate::id::OfferId;
use crate::layout::Spec;
use crate::limits::WAITERS_MAX;
use crate::memory::{Allocator, Attempt, Line};
use crate::wire::directory::Usage;
use room::Room;
use shelf::Place;
use spill::{Checksum, Extent};
pub(crate) use successors::Successors;

/// How long bringing a value back from disk waits for room.
const LOAD_WAIT: Duration = Duration::from_secs(10);

/// Slow work for the store's owner, who reports back when it is done.
#[derive(Debug)]
pub(crate) enum Job {
    /// Pages up to `wanted`, or if memory is short, up to `needed`.
    Populate {
        start: u64,
        needed: u64,
        wanted: u64,
    },
    Spill(Vec<(OfferId, Extent)>),
    Load(OfferId, Extent, Checksum),
}

#[derive(Debug)]
pub(crate) enum Action<W> {
    /// A slot, with one use for the waiter.
    Reserved(W, Result<OfferId>),
    /// The value is in memory, or cannot be brought there. The waiter's use of it stands either way.
    Loaded(W, OfferId, Result<()>),
    /// It was evicted, expired or damaged.
    Unlisted(OfferId),
    Start(Job),
}

/// A request for room.
#[derive(Debug)]
struct Need<T> {
    len_bytes: u64,
    for_load: bool,
    subject: T,
}

impl<T> Allocator<Need<T>> for Room {
    type Grant = u64;

    fn attempt(&mut self, need: &Need<T>) -> Attempt<u64> {
        self.make(need.len_bytes, need.for_load)
    }

    fn shortage(&self, need: &Need<T>) -> Error {
        self.shelf.memory.out_of_memory("the store", need.len_bytes)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Timer {
    Expiry,
    Hold,
}

/// `W` is whoever waits.
#[derive(Debug)]
pub(crate) struct Store<W> {
    room: Room,
    line: Line<Need<W>>,
    /// These go first: a load can always swap, where a slot may wait long for a free.
    loads: Line<Need<OfferId>>,
    loading: FxHashMap<OfferId, Vec<W>>,
    timers: BTreeSet<(Instant, OfferId, Timer)>,
    due: FxHashMap<(OfferId, Timer), Instant>,
    actions: VecDeque<Action<W>>,
}

impl<W> Store<W> {
    /// Without spilling, `spill_bytes` is 0.
    pub fn new(len_bytes: u64, spill_bytes: u64) -> Self {
        let (line, loads, loading, timers, due, actions) = Default::default();
        Self { room: Room::new(len_bytes, spill_bytes), line, loads, loading, timers, due, actions }
    }

    pub fn usage(&self) -> Usage {
        self.room.usage()
    }

    /// Queues for a slot, and returns its ticket if it has joined the line. [`Action::Reserved`] answers.
    pub fn reserve(&mut self, len_bytes: u64, deadline: Option<Instant>, waiter: W) -> Option<u64> {
        if let Err(error) = self.check(len_bytes) {
            self.actions.push_back(Action::Reserved(waiter, Err(error)));
            return None;
        }
        Some(self.line.join(Need { len_bytes, for_load: false, subject: waiter }, deadline))
    }

    /// A slot with one use, if there is one without waiting.
    pub fn reserve_now(&mut self, len_bytes: u64) -> Option<Result<OfferId>> {
        if self.line.len() + self.loads.len() > 0 {
            return None;
        }
        match self.check(len_bytes).map(|()| self.room.make(len_bytes, false)) {
            Ok(Attempt::Ended(offset)) => {
                Some(offset.and_then(|offset| self.room.shelf.insert(offset, len_bytes)))
            }
            Ok(Attempt::Full | Attempt::Busy) => None,
            Err(error) => Some(Err(error)),
        }
    }

    fn check(&self, len_bytes: u64) -> Result<()> {
        let capacity = self.usage().store_bytes;
        ensure!(
            self.line.len() < WAITERS_MAX,
            LimitExceeded,
            "{WAITERS_MAX} keys already wait for room in the store"
        );
        if len_bytes > capacity {
            return Err(self
                .room
                .shelf
                .memory
                .out_of_memory(format_args!("the store of {capacity} bytes"), len_bytes));
        }
        Ok(())
    }

    /// Drops a reservation if it still waits, without an answer.
    pub fn abandon(&mut self, ticket: u64) {
        self.line.leave(ticket);
    }

    /// Turns a slot that is in use into a value. `spec` describes its own bytes.
    pub fn list(&mut self, id: OfferId, spec: Spec, evictable: bool, expiry: Option<Instant>) -> Result<()> {
        #[cfg(test)]
        let evictable = evictable || crate::testing::planted::Bug::EvictLasting.is_planted();
        self.room.shelf.list(id, spec, evictable)?;
        self.set_timer(id, Timer::Expiry, expiry);
        Ok(())
    }

    /// Its memory comes back when its last use ends.
    pub fn unlist(&mut self, id: OfferId) {
        self.set_timer(id, Timer::Expiry, None);
        self.set_timer(id, Timer::Hold, None);
        self.room.shelf.unlist(id);
    }

    pub fn is_listed(&self, id: OfferId) -> bool {
        self.room.shelf.get(id).is_some_and(|value| value.listed)
    }

    pub fn listed(&self) -> impl Iterator<Item = OfferId> {
        self.room.shelf.values().filter(|value| value.listed).map(|value| value.id)
    }

    /// Keeps some bytes with a value, for as long as it lives.
    pub fn set_name(&mut self, id: OfferId, name: Box<[u8]>) {
        if let Some(value) = self.room.shelf.get_mut(id) {
            value.name = name;
        }
    }

    /// Those bytes and the description of a listed value, wherever it lies.
    pub fn name(&self, id: OfferId) -> Option<(&[u8], &Spec)> {
        self.room.shelf.get(id).filter(|value| value.listed).map(|value| (&*value.name, &value.spec))
    }

    /// The offset and description of a value or slot that is in memory.
    pub fn locate(&self, id: OfferId) -> Option<(u64, &Spec)> {
        let value = self.room.shelf.get(id)?;
        match value.place {
            Place::Memory { offset } | Place::Spilling { offset, .. } => Some((offset, &value.spec)),
            Place::Disk { .. } | Place::Loading { .. } => None,
        }
    }

    pub fn len_bytes(&self, id: OfferId) -> u64 {
        self.room.shelf.get(id).map_or(0, |value| value.spec.len_bytes())
    }

    /// Starts a use of a listed value; false if there is none.
    pub fn acquire(&mut self, id: OfferId) -> bool {
        self.is_listed(id) && self.room.shelf.acquire(id)
    }

    /// Starts another use of what is in use.
    pub fn share(&mut self, id: OfferId) {
        self.room.shelf.acquire(id);
    }

    /// Ends a use. The value is then the most recently used.
    pub fn release(&mut self, id: OfferId) {
        self.room.shelf.release(id);
    }

    /// Keeps a listed value from eviction until then, or for longer if it is held already. It may still spill.
    pub fn hold(&mut self, id: OfferId, until: Instant) {
        if self.is_listed(id) {
            let until = self.due.get(&(id, Timer::Hold)).map_or(until, |&held| held.max(until));
            self.set_timer(id, Timer::Hold, Some(until));
            self.room.shelf.set_held(id, true);
        }
    }

    /// Brings a value that the waiter uses into memory. [`Action::Loaded`] answers.
    pub fn load(&mut self, id: OfferId, now: Instant, waiter: W) {
        if self.locate(id).is_some() {
            return self.actions.push_back(Action::Loaded(waiter, id, Ok(())));
        }
        let waiters = self.loading.entry(id).or_default();
        waiters.push(waiter);
        if waiters.len() == 1 {
            self.room.shelf.acquire(id);
            self.loads.join(
                Need { len_bytes: self.len_bytes(id), for_load: true, subject: id },
                Some(now + LOAD_WAIT),
            );
        }
    }

    pub fn handle_populated(&mut self, result: Result<u64>) {
        self.room.handle_populated(result);
    }

    pub fn handle_spilled(&mut self, results: Vec<(OfferId, Result<Checksum>)>) {
        self.room.handle_spilled(results);
    }

    /// A value that cannot be read back is lost.
    pub fn handle_loaded(&mut self, id: OfferId, result: Result<()>) {
        self.room.shelf.end_load(id, result.is_ok());
        if result.is_err() && self.is_listed(id) {
            self.unlist(id);
            self.actions.push_back(Action::Unlisted(id));
        }
        self.end_load(id, &result);
    }

    fn end_load(&mut self, id: OfferId, result: &Result<()>) {
        let waiters = self.loading.remove(&id).unwrap_or_default();
        self.actions.extend(waiters.into_iter().map(|waiter| Action::Loaded(waiter, id, result.clone())));
        self.release(id);
    }

    /// Returns the time that it replaces.
    fn set_timer(&mut self, id: OfferId, timer: Timer, at: Option<Instant>) -> Option<Instant> {
        let key = (id, timer);
        let old = match at {
            Some(at) => self.due.insert(key, at),
            None => self.due.remove(&key),
        };
        old.map(|old| self.timers.remove(&(old, id, timer)));
        self.timers.extend(at.map(|at| (at, id, timer)));
        old
    }

    /// When [`Self::poll`] is next due.
    pub fn next_timeout(&self) -> Option<Instant> {
        let timer = self.timers.first().map(|timer| timer.0);
        [timer, self.line.next_deadline(), self.loads.next_deadline()].into_iter().flatten().min()
    }

    /// The next thing to do. Call it until there is none, after any other call.
    pub fn poll(&mut self, now: Instant) -> Option<Action<W>> {
        loop {
            if let Some(id) = self.room.evicted.pop_front() {
                self.set_timer(id, Timer::Expiry, None);
                return Some(Action::Unlisted(id));
            }
            if let Some(action) =
                self.actions.pop_front().or_else(|| self.room.jobs.pop_front().map(Action::Start))
            {
                return Some(action);
            }
            match self.timers.first().copied() {
                Some((at, id, Timer::Expiry)) if at <= now => {
                    self.unlist(id);
                    return Some(Action::Unlisted(id));
                }
                Some((at, id, Timer::Hold)) if at <= now => {
                    self.set_timer(id, Timer::Hold, None);
                    self.room.shelf.set_held(id, false);
                }
                _ if self.serve(now) || !self.room.evicted.is_empty() || !self.room.jobs.is_empty() => {}
                _ => return None,
            }
        }
    }

    /// Answers one request for room, if any is ready.
    fn serve(&mut self, now: Instant) -> bool {
        if let Some((_, Need { subject: id, .. }, offset)) = self.loads.serve(now, &mut self.room) {
            match offset.map(|offset| self.room.shelf.start_load(id, offset)) {
                Ok((extent, checksum)) => {
                    self.actions.push_back(Action::Start(Job::Load(id, extent, checksum)))
                }
                Err(error) => {
                    self.end_load(id, &Err(error.context("it is on disk, and there is no room to load it")))
                }
            }
            return true;
        }
        let Some((_, need, offset)) = self.line.serve(now, &mut self.room) else { return false };
        let id = offset.and_then(|offset| self.room.shelf.insert(offset, need.len_bytes));
        self.actions.push_back(Action::Reserved(need.subject, id));
        true
    }
}
