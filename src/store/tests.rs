//! The store's decisions, with its jobs carried out on numbers in place of bytes.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::error::{ErrorKind, error};
use crate::layout::DType;

const LINE: u64 = 64;

struct Sim {
    store: Store<()>,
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

impl Sim {
    fn new(memory_lines: u64, disk_lines: u64) -> Self {
        let (memory, disk, unlisted) = Default::default();
        Self {
            store: Store::new(memory_lines * LINE, disk_lines * LINE),
            now: Instant::now(),
            memory,
            disk,
            disk_is_full: false,
            machine_bytes: u64::MAX,
            unlisted,
        }
    }

    /// Runs until there is nothing to do, and returns the last answer.
    fn run(&mut self) -> Option<Result<OfferId>> {
        let mut answer = None;
        while let Some(action) = self.store.poll(self.now) {
            match action {
                Action::Reserved((), result) => answer = Some(result),
                Action::Loaded((), id, result) => answer = Some(result.map(|()| id)),
                Action::Unlisted(id) => self.unlisted.push(id),
                Action::Start(Job::Populate { needed, .. }) => {
                    let short = error!(OutOfMemory, "the machine is short");
                    self.store.handle_populated(if needed <= self.machine_bytes {
                        Ok(needed)
                    } else {
                        Err(short)
                    });
                }
                Action::Start(Job::Spill(extents)) => {
                    for (_, extent) in &extents {
                        let pairs = lines(extent.disk_offset, extent.len_bytes)
                            .zip(lines(extent.offset, extent.len_bytes));
                        self.disk.extend(pairs.map(|(to, from)| (to, self.memory[&from])));
                    }
                    let result = if self.disk_is_full { Err(error!(Io, "the disk is full")) } else { Ok(0) };
                    self.store.handle_spilled(extents.iter().map(|&(id, _)| (id, result.clone())).collect());
                }
                Action::Start(Job::Load(id, extent, _)) => {
                    let pairs = lines(extent.offset, extent.len_bytes)
                        .zip(lines(extent.disk_offset, extent.len_bytes));
                    self.memory.extend(pairs.map(|(to, from)| (to, self.disk[&from])));
                    self.store.handle_loaded(id, Ok(()));
                }
            }
        }
        answer
    }

    fn put(&mut self, len_lines: u64, evictable: bool, ttl: Option<Duration>) -> Result<OfferId> {
        self.store.reserve(len_lines * LINE, Some(self.now), ());
        let id = self.run().expect("its wait has run out")?;
        let (offset, _) = self.store.locate(id).unwrap();
        self.memory.extend(lines(offset, len_lines * LINE).map(|line| (line, id)));
        let spec = Spec { dtype: DType::U8, shape: [len_lines * LINE][..].into(), raw: true };
        self.store.list(id, spec, evictable, ttl.map(|ttl| self.now + ttl)).unwrap();
        self.store.release(id);
        Ok(id)
    }

    /// Leaves the value in use if it succeeds.
    fn pin(&mut self, id: OfferId) -> Result<()> {
        assert!(self.store.acquire(id));
        self.store.load(id, self.now - LOAD_WAIT, ());
        self.run().expect("its wait has run out").inspect_err(|_| self.store.release(id))?;
        self.assert_intact(id);
        Ok(())
    }

    fn assert_intact(&self, id: OfferId) {
        let (offset, spec) = self.store.locate(id).unwrap();
        assert!(lines(offset, spec.len_bytes()).all(|line| self.memory[&line] == id));
    }

    fn read(&mut self, id: OfferId) {
        self.pin(id).unwrap();
        self.store.release(id);
    }
}

#[test]
fn the_least_recently_used_evictable_value_goes_first() {
    let mut sim = Sim::new(4, 0);
    let [_, old, read, _] = [false, true, true, true].map(|evictable| sim.put(1, evictable, None).unwrap());
    sim.read(old);
    sim.put(1, true, None).unwrap();
    assert_eq!(sim.unlisted, [read]);
}

#[test]
fn nothing_is_evicted_for_a_value_that_would_not_fit_anyway() {
    let mut sim = Sim::new(4, 0);
    [(2, false), (1, true)]
        .into_iter()
        .for_each(|(len, evictable)| _ = sim.put(len, evictable, None).unwrap());
    let error = sim.put(3, true, None).unwrap_err();
    assert_eq!(
        error.message(),
        "cannot allocate 192 bytes in the store: 64 bytes are free, and the largest hole has 64"
    );
    assert_eq!(sim.unlisted, []);
}

#[test]
fn a_hold_delays_eviction_and_not_expiry() {
    let (mut sim, second) = (Sim::new(1, 0), Duration::from_secs(1));
    let held = sim.put(1, true, None).unwrap();
    sim.store.hold(held, sim.now + second);
    assert_eq!(sim.put(1, true, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    sim.now += second;
    let expiring = sim.put(1, true, Some(second)).unwrap();
    sim.store.hold(expiring, sim.now + 9 * second);
    sim.now += second;
    sim.run();
    assert_eq!((&sim.unlisted[..], sim.store.usage().store_used_bytes), (&[held, expiring][..], 0));
}

#[test]
fn values_can_be_read_while_memory_and_disk_are_both_full() {
    let mut sim = Sim::new(4, 4);
    let ids = [2; 4].map(|len| sim.put(len, false, None).unwrap());
    assert_eq!(sim.put(1, false, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    ids.iter().cycle().take(12).for_each(|&id| sim.read(id));
}

#[test]
fn what_a_load_borrows_on_disk_is_no_room_for_puts() {
    let mut sim = Sim::new(8, 8);
    let mut ids: Vec<_> = [1, 7, 8].map(|len| sim.put(len, false, None).unwrap()).into();
    for _ in 0..8 {
        ids.iter().for_each(|&id| sim.read(id));
        sim.read(ids[0]);
        ids.extend(sim.put(7, false, None));
    }
    assert_eq!(ids.len(), 3);
}

#[test]
fn a_cold_value_too_large_for_the_disk_does_not_stop_the_others() {
    let mut sim = Sim::new(8, 4);
    let ids = [5, 1, 1, 1, 1, 1].map(|len| sim.put(len, false, None).unwrap());
    ids.into_iter().for_each(|id| sim.read(id));
}

#[test]
fn a_lasting_value_in_the_way_spares_the_evictable_ones() {
    let mut sim = Sim::new(5, 0);
    [true, true, false, true, true]
        .into_iter()
        .for_each(|evictable| _ = sim.put(1, evictable, None).unwrap());
    assert_eq!(sim.put(3, true, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(sim.unlisted, []);
}

#[test]
fn a_store_larger_than_its_machine_evicts_within_what_it_has() {
    let mut sim = Sim::new(100, 0);
    sim.machine_bytes = 2 * LINE;
    let [first, ..] = [1; 3].map(|len| sim.put(len, true, None).unwrap());
    assert_eq!(sim.put(3, true, None).unwrap_err().message(), "the machine is short");
    assert_eq!(sim.unlisted, [first]);
}

#[test]
fn a_full_disk_fails_the_newcomer_and_loses_nothing() {
    let mut sim = Sim::new(2, 8);
    let lasting = sim.put(2, false, None).unwrap();
    sim.disk_is_full = true;
    assert_eq!(sim.put(1, false, None).unwrap_err().message(), "the disk is full");
    sim.read(lasting);
    sim.disk_is_full = false;
    sim.put(1, false, None).unwrap();
    sim.read(lasting);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn values_stay_intact_and_all_room_comes_back(
        disk_lines in prop::sample::select(vec![0, 10, 60]),
        steps in prop::collection::vec((0..8u8, 1..9u64, any::<prop::sample::Index>()), 1..200),
    ) {
        let (mut sim, mut values, mut pinned) = (Sim::new(24, disk_lines), Vec::new(), Vec::new());
        for (action, len, which) in steps {
            match action {
                0..=2 => values.extend(sim.put(len, action > 0, None).ok().map(|id| (id, action > 0))),
                3 if !values.is_empty() => sim.store.unlist(values.swap_remove(which.index(values.len())).0),
                4 if !values.is_empty() => pinned.extend(Some(which.get(&values).0).filter(|&id| sim.pin(id).is_ok())),
                5 | 6 if !pinned.is_empty() => sim.store.release(pinned.swap_remove(which.index(pinned.len()))),
                _ => sim.disk_is_full = len == 1,
            }
            prop_assert!(values.iter().all(|(id, evictable)| *evictable || !sim.unlisted.contains(id)));
            values.retain(|(id, _)| !sim.unlisted.contains(id));
            pinned.iter().for_each(|&id| sim.assert_intact(id));
            prop_assert_eq!(sim.store.usage().values, values.len() as u64);
        }
        pinned.into_iter().for_each(|id| sim.store.release(id));
        values.into_iter().for_each(|(id, _)| sim.store.unlist(id));
        prop_assert_eq!(sim.store.room.shelf.clearable.largest_hole(), 24 * LINE);
let usage = sim.store.usage();
        prop_assert_eq!((usage.store_used_bytes, usage.spill_used_bytes, usage.values), (0, 0, 0));
    }
}
