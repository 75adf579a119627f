//! The store's decisions, with its jobs carried out on numbers in place of bytes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::evictor::UnaskedReaders;
use super::table::LOAD_WAIT;
use super::{JobResult, Table, TableEvent, TableJob};
use crate::error::{ErrorKind, Result, error};
use crate::id::OfferId;
use crate::layout::{DType, Spec};

const LINE: u64 = 64;

struct Fixture {
    table: Table<()>,
    now: Instant,
    /// Whose bytes each line of memory and of the disk holds.
    memory: HashMap<u64, OfferId>,
    disk: HashMap<u64, OfferId>,
    disk_is_full: bool,
    machine_bytes: u64,
    unlisted: Vec<OfferId>,
}

fn lines(offset: u64, len_bytes: u64) -> impl Iterator<Item = u64> {
    (offset..offset + len_bytes).step_by(LINE as usize)
}

impl Fixture {
    fn new(memory_lines: u64, disk_lines: u64) -> Self {
        Self {
            table: Table::new(memory_lines * LINE, disk_lines * LINE),
            now: Instant::now(),
            memory: HashMap::new(),
            disk: HashMap::new(),
            disk_is_full: false,
            machine_bytes: u64::MAX,
            unlisted: Vec::new(),
        }
    }

    /// Runs until there is nothing to do, and returns the last answer.
    fn run(&mut self) -> Option<Result<OfferId>> {
        let mut answer = None;
        while let Some(event) = self.table.poll(self.now) {
            match event {
                TableEvent::Reserved((), result) => answer = Some(result),
                TableEvent::Loaded((), id, result) => answer = Some(result.map(|()| id)),
                TableEvent::Unlisted(id) => self.unlisted.push(id),
                TableEvent::Start(TableJob::Populate { needed, .. }) => {
                    let short = error!(OutOfMemory, "the machine is short");
                    let end = if needed <= self.machine_bytes { Ok(needed) } else { Err(short) };
                    self.table.handle_job(JobResult::Populated(end));
                }
                TableEvent::Start(TableJob::Spill(extents)) => {
                    for (_, extent) in &extents {
                        let pairs = lines(extent.disk_offset, extent.len_bytes)
                            .zip(lines(extent.offset, extent.len_bytes));
                        self.disk.extend(pairs.map(|(to, from)| (to, self.memory[&from])));
                    }
                    let result = if self.disk_is_full { Err(error!(Io, "the disk is full")) } else { Ok(0) };
                    let results = extents.iter().map(|&(id, _)| (id, result.clone())).collect();
                    self.table.handle_job(JobResult::Spilled(results));
                }
                TableEvent::Start(TableJob::Load(id, extent, _)) => {
                    let pairs = lines(extent.offset, extent.len_bytes)
                        .zip(lines(extent.disk_offset, extent.len_bytes));
                    self.memory.extend(pairs.map(|(to, from)| (to, self.disk[&from])));
                    self.table.handle_job(JobResult::Loaded(id, Ok(())));
                }
            }
        }
        answer
    }

    fn put(&mut self, len_lines: u64, evictable: bool, ttl: Option<Duration>) -> Result<OfferId> {
        self.table.reserve(len_lines * LINE, Some(self.now), ());
        let id = self.run().expect("its wait has run out")?;
        let (offset, _) = self.table.locate(id).unwrap();
        self.memory.extend(lines(offset, len_lines * LINE).map(|line| (line, id)));
        let spec = Spec { dtype: DType::U8, shape: [len_lines * LINE][..].into(), raw: true };
        self.table.list(id, spec, evictable, ttl.map(|ttl| self.now + ttl)).unwrap();
        self.table.release(id);
        Ok(id)
    }

    /// Leaves the value in use if it succeeds.
    fn pin(&mut self, id: OfferId) -> Result<()> {
        assert!(self.table.acquire(id));
        self.table.load(id, self.now - LOAD_WAIT, ());
        self.run().expect("its wait has run out").inspect_err(|_| self.table.release(id))?;
        self.assert_intact(id);
        Ok(())
    }

    fn assert_intact(&self, id: OfferId) {
        let (offset, spec) = self.table.locate(id).unwrap();
        assert!(lines(offset, spec.len_bytes()).all(|line| self.memory[&line] == id));
    }

    fn read(&mut self, id: OfferId) {
        self.pin(id).unwrap();
        self.table.release(id);
    }
}

#[test]
fn the_least_recently_used_evictable_value_goes_first() {
    let mut store = Fixture::new(4, 0);
    let [_, old, read, _] = [false, true, true, true].map(|evictable| store.put(1, evictable, None).unwrap());
    store.read(old);
    store.put(1, true, None).unwrap();
    assert_eq!(store.unlisted, [read]);
}

/// The values that readers may copy unasked, each with whether one is doing so.
#[derive(Debug, Clone, Default)]
struct Shown(Arc<Mutex<HashMap<OfferId, bool>>>);

impl UnaskedReaders for Shown {
    fn recall(&self, id: OfferId) -> bool {
        self.0.lock().unwrap().remove(&id) == Some(true)
    }
}

#[test]
fn a_value_that_is_being_copied_unasked_is_not_evicted() {
    let (mut store, shown) = (Fixture::new(2, 0), Shown::default());
    store.table.set_readers(Box::new(shown.clone()));
    let [copied, idle] = [(); 2].map(|()| store.put(1, true, None).unwrap());
    shown.0.lock().unwrap().extend([(copied, true), (idle, false)]);
    store.put(1, true, None).unwrap();
    store.assert_intact(copied);
    assert!(store.unlisted == [idle] && shown.0.lock().unwrap().is_empty());
}

#[test]
fn a_value_that_is_shown_again_during_its_spill_is_recalled_before_its_memory_goes() {
    for is_copied in [false, true] {
        let (mut store, shown) = (Fixture::new(1, 4), Shown::default());
        store.table.set_readers(Box::new(shown.clone()));
        let id = store.put(1, false, None).unwrap();
        store.table.reserve(LINE, None, ());
        assert!(matches!(store.table.poll(store.now), Some(TableEvent::Start(TableJob::Spill(_)))));
        shown.0.lock().unwrap().insert(id, is_copied);
        store.table.handle_job(JobResult::Spilled(vec![(id, Ok(0))]));
        assert!(shown.0.lock().unwrap().is_empty());
        assert_eq!(store.table.locate(id).is_some(), is_copied);
    }
}

#[test]
fn nothing_is_evicted_for_a_value_that_would_not_fit_anyway() {
    let mut store = Fixture::new(4, 0);
    store.put(2, false, None).unwrap();
    store.put(1, true, None).unwrap();
    let error = store.put(3, true, None).unwrap_err();
    assert_eq!(
        error.message(),
        "cannot allocate 192 bytes in the store: 64 bytes are free, and the largest hole has 64"
    );
    assert_eq!(store.unlisted, []);
}

#[test]
fn a_hold_delays_eviction_and_not_expiry() {
    let (mut store, second) = (Fixture::new(1, 0), Duration::from_secs(1));
    let held = store.put(1, true, None).unwrap();
    store.table.hold(held, store.now + second);
    assert_eq!(store.put(1, true, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    store.now += second;
    let expiring = store.put(1, true, Some(second)).unwrap();
    store.table.hold(expiring, store.now + 9 * second);
    store.now += second;
    store.run();
    assert_eq!((&store.unlisted[..], store.table.usage().store_used_bytes), (&[held, expiring][..], 0));
}

#[test]
fn values_can_be_read_while_memory_and_disk_are_both_full() {
    let mut store = Fixture::new(4, 4);
    let ids = [2; 4].map(|len| store.put(len, false, None).unwrap());
    assert_eq!(store.put(1, false, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    ids.iter().cycle().take(12).for_each(|&id| store.read(id));
}

#[test]
fn what_a_load_borrows_on_disk_is_no_room_for_puts() {
    let mut store = Fixture::new(8, 8);
    let mut ids: Vec<_> = [1, 7, 8].map(|len| store.put(len, false, None).unwrap()).into();
    for _ in 0..8 {
        ids.iter().for_each(|&id| store.read(id));
        store.read(ids[0]);
        ids.extend(store.put(7, false, None));
    }
    assert_eq!(ids.len(), 3);
}

#[test]
fn a_cold_value_too_large_for_the_disk_does_not_stop_the_others() {
    let mut store = Fixture::new(8, 4);
    let ids = [5, 1, 1, 1, 1, 1].map(|len| store.put(len, false, None).unwrap());
    ids.into_iter().for_each(|id| store.read(id));
}

#[test]
fn a_lasting_value_in_the_way_spares_the_evictable_ones() {
    let mut store = Fixture::new(5, 0);
    [true, true, false, true, true]
        .into_iter()
        .for_each(|evictable| _ = store.put(1, evictable, None).unwrap());
    assert_eq!(store.put(3, true, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(store.unlisted, []);
}

#[test]
fn a_store_larger_than_its_machine_evicts_within_what_it_has() {
    let mut store = Fixture::new(100, 0);
    store.machine_bytes = 2 * LINE;
    let [first, ..] = [1; 3].map(|len| store.put(len, true, None).unwrap());
    assert_eq!(store.put(3, true, None).unwrap_err().message(), "the machine is short");
    assert_eq!(store.unlisted, [first]);
}

#[test]
fn a_full_disk_fails_the_newcomer_and_loses_nothing() {
    let mut store = Fixture::new(2, 8);
    let lasting = store.put(2, false, None).unwrap();
    store.disk_is_full = true;
    assert_eq!(store.put(1, false, None).unwrap_err().message(), "the disk is full");
    store.read(lasting);
    store.disk_is_full = false;
    store.put(1, false, None).unwrap();
    store.read(lasting);
}

#[test]
fn the_failure_of_an_abandoned_puts_spill_does_not_reach_the_next_put() {
    let mut store = Fixture::new(2, 8);
    let evictable = store.put(2, true, None).unwrap();
    let ticket = store.table.reserve(LINE, None, ()).unwrap();
    assert!(matches!(store.table.poll(store.now), Some(TableEvent::Start(TableJob::Spill(_)))));
    store.table.abandon(ticket);
    store.table.handle_job(JobResult::Spilled(vec![(evictable, Err(error!(Io, "the disk is full")))]));
    assert!(store.run().is_none());
    store.put(1, false, None).unwrap();
    store.read(evictable);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn values_stay_intact_and_all_room_comes_back(
        disk_lines in prop::sample::select(vec![0, 10, 60]),
        steps in prop::collection::vec((0..8u8, 1..9u64, any::<prop::sample::Index>()), 1..200),
    ) {
        let (mut store, mut values, mut pinned) = (Fixture::new(24, disk_lines), Vec::new(), Vec::new());
        for (action, len, which) in steps {
            match action {
                0..=2 => values.extend(store.put(len, action > 0, None).ok().map(|id| (id, action > 0))),
                3 if !values.is_empty() => store.table.unlist(values.swap_remove(which.index(values.len())).0),
                4 if !values.is_empty() => pinned.extend(Some(which.get(&values).0).filter(|&id| store.pin(id).is_ok())),
                5 | 6 if !pinned.is_empty() => store.table.release(pinned.swap_remove(which.index(pinned.len()))),
                _ => store.disk_is_full = len == 1,
            }
            prop_assert!(values.iter().all(|(id, evictable)| *evictable || !store.unlisted.contains(id)));
            values.retain(|(id, _)| !store.unlisted.contains(id));
            pinned.iter().for_each(|&id| store.assert_intact(id));
            prop_assert_eq!(store.table.usage().values, values.len() as u64);
        }
        pinned.into_iter().for_each(|id| store.table.release(id));
        values.into_iter().for_each(|(id, _)| store.table.unlist(id));
        prop_assert_eq!(store.table.largest_clearable_bytes(), 24 * LINE);
        let usage = store.table.usage();
        prop_assert_eq!((usage.store_used_bytes, usage.spill_used_bytes, usage.values), (0, 0, 0));
    }
}
