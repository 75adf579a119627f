//! The promises of the protocol, each as a race between an owner and a reader.
//!
//! A model asserts what must always hold, and returns what has happened, so that one which never gets there is noticed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::claims::Claims;
use crate::hazards::HazardPage;
use crate::id::{OfferId, ReadId};
use crate::layout::Selection;
use crate::memory::{SeqlockTable, View};
use crate::offer_table::{OfferTable, Terms, WatchedReader};
use crate::one_sided::OwnerMemory;

pub struct Model {
    pub promise: &'static str,
    /// Runs one execution, and returns its outcome.
    pub run: fn() -> &'static str,
    /// Each must come about in some execution.
    pub outcomes: Outcomes,
    /// Not needed if the reader only loads: one that runs last can see all that an earlier one could, as stale values.
    pub interleaves: bool,
}

type Outcomes = &'static [&'static str];

const fn one_way(promise: &'static str, run: fn() -> &'static str, outcomes: Outcomes) -> Model {
    Model { promise, run, outcomes, interleaves: false }
}

const fn two_way(promise: &'static str, run: fn() -> &'static str, outcomes: Outcomes) -> Model {
    Model { promise, run, outcomes, interleaves: true }
}

const CHECKED: Outcomes = &["missing", "failed", "passed"];
const RECALLED: Outcomes = &["refused", "refused and held", "finished", "held"];

/// The quick ones come first, since each weakened ordering runs them until one fails.
pub const MODELS: &[Model] = &[
    one_way("an entry in a slot is never torn", slot_is_replaced, &["old", "missing", "new"]),
    one_way("an entry in the log is never torn", log_comes_round, &["old", "missing"]),
    one_way("a checked copy is sound: insert", offer_is_made, &["missing", "passed"]),
    one_way("a checked copy is sound: remove", || entry_ends(|table| table.remove(TAG)), CHECKED),
    one_way("a checked copy is sound: clear", || entry_ends(Table::clear), CHECKED),
    one_way("a checked copy is sound: replace", || entry_ends(|table| table.insert(TAG, &NEW)), CHECKED),
    one_way("a checked copy is sound: push out", || entry_ends(push_out), CHECKED),
    two_way("the ring of uses loses and invents nothing", ring_comes_round, &["full", "came round"]),
    two_way("a claim that stands has the offered bytes", offer_is_removed, CHECKED),
    two_way("a new lease revives no removed offer", lease_is_renewed, &["refused"]),
    two_way("a recall refuses a claim or waits for it", || offer_is_recalled(false), RECALLED),
    two_way("a recall finds the second of two claims", || offer_is_recalled(true), RECALLED),
];

/// One slot, which takes an entry of 23 bytes, and a log for four of 24.
type Table = SeqlockTable<1, 6, 12>;

const TAG: u64 = 1;
const OLD: u8 = 1;
const NEW: u8 = 2;
const OFFER: OfferId = OfferId(0);
const OTHER_OFFER: OfferId = OfferId(1);
const READ: ReadId = 0;
const OTHER_READ: ReadId = 1;

fn tables<const SLOTS: usize>() -> [SeqlockTable<SLOTS, 6, 12>; 2] {
    let Ok((table, memory)) = SeqlockTable::create();
    let Ok(reader) = SeqlockTable::open(&memory);
    [table, reader]
}

fn push_out(table: &Table) {
    table.insert(TAG + 1, &NEW);
}

/// An offer's memory, which the owner may overwrite while it is being copied.
#[derive(Clone)]
struct Memory(Arc<AtomicU64>);

impl Memory {
    fn new(byte: u8) -> Self {
        Self(Arc::new(AtomicU64::new(byte.into())))
    }

    fn write(&self, byte: u8) {
        self.0.store(byte.into(), Relaxed);
    }

    fn copy(&self) -> u8 {
        self.0.load(Relaxed) as u8
    }
}

/// Memory whose accesses must not race. Loom lets no load see a store that it runs later, as a processor may,
/// but fails an execution in which nothing orders the two.
#[derive(Clone, Default)]
struct Exclusive(Arc<UnsafeCell<()>>);

// SAFETY: no access goes through the cell's pointer.
unsafe impl Send for Exclusive {}

impl Exclusive {
    fn write(&self) {
        self.0.with_mut(|_| ());
    }

    fn read(&self) {
        self.0.with(|_| ());
    }
}

struct Reader(Claims);

impl Reader {
    fn claims(&mut self, read: ReadId, offer: OfferId) -> bool {
        self.0.claim(read, &mut [(offer, &Selection, 1)].into_iter(), &OwnerMemory::default())[0].is_some()
    }
}

fn offered(terms: Terms) -> (Arc<OfferTable>, WatchedReader, Reader) {
    let Ok(table) = OfferTable::new().map(Arc::new);
    table.insert(OFFER, &View, terms);
    let Ok((watched, hazards)) = table.admit();
    let Ok(claims) = Claims::open(&table.memory, &hazards, 0);
    (table, watched, Reader(claims))
}

fn age_of<const LEN: usize>(entry: Option<[u8; LEN]>) -> &'static str {
    match entry {
        None => "missing",
        Some(bytes) if bytes == [OLD; LEN] => "old",
        Some(bytes) if bytes == [NEW; LEN] => "new",
        Some(bytes) => panic!("a torn entry: {bytes:?}"),
    }
}

fn verdict(copied: u8, is_current: bool) -> &'static str {
    assert!(copied == OLD || !is_current, "a copy of other bytes has passed its check");
    if is_current { "passed" } else { "failed" }
}

fn slot_is_replaced() -> &'static str {
    let [table, reader] = tables::<1>();
    table.insert(TAG, &[OLD; 23]);
    let reading = thread::spawn(move || age_of::<23>(reader.read(TAG).map(|read| read.0)));
    table.insert(TAG, &[NEW; 23]);
    reading.join().unwrap()
}

fn log_comes_round() -> &'static str {
    let [table, reader] = tables::<2>();
    table.insert(0, &[OLD; 24]);
    (0..3).for_each(|_| table.insert(1, &[NEW; 24]));
    let reading = thread::spawn(move || age_of::<24>(reader.read(0).map(|read| read.0)));
    table.insert(1, &[NEW; 24]);
    let age = reading.join().unwrap();
    assert_ne!(age, "new", "the entry of another tag");
    age
}

/// Finds the old entry, copies the memory, and checks the entry.
fn checked_copy(reader: &Table, memory: &Memory) -> &'static str {
    let Some((OLD, seq)) = reader.read(TAG) else { return "missing" };
    verdict(memory.copy(), reader.is_current(seq))
}

fn offer_is_made() -> &'static str {
    let ([table, reader], memory) = (tables(), Memory::new(0));
    let source = memory.clone();
    let reading = thread::spawn(move || checked_copy(&reader, &source));
    memory.write(OLD);
    table.insert(TAG, &OLD);
    reading.join().unwrap()
}

fn entry_ends(end: fn(&Table)) -> &'static str {
    let ([table, reader], memory) = (tables(), Memory::new(OLD));
    table.insert(TAG, &OLD);
    let ((_, seq), source) = (table.read::<u8>(TAG).unwrap(), memory.clone());
    let reading = thread::spawn(move || checked_copy(&reader, &source));
    end(&table);
    memory.write(NEW);
    let outcome = reading.join().unwrap();
    assert!(!table.is_current(seq), "an entry that has ended is current");
    outcome
}

fn offer_is_removed() -> &'static str {
    let ((table, _watched, mut reader), memory) = (offered(Terms::default()), Memory::new(OLD));
    let source = memory.clone();
    let reading = thread::spawn(move || match reader.claims(READ, OFFER) {
        true => verdict(source.copy(), reader.0.stands(READ)),
        false => "missing",
    });
    table.remove(OFFER);
    memory.write(NEW);
    reading.join().unwrap()
}

fn lease_is_renewed() -> &'static str {
    let (table, _watched, mut reader) = offered(Terms { needs_lease: true, counts_uses: false });
    let reading = thread::spawn(move || reader.claims(READ, OFFER));
    // Any thread may hold the engine's lock.
    let remover = Arc::clone(&table);
    thread::spawn(move || remover.remove(OFFER)).join().unwrap();
    table.set_lease_end(Duration::MAX);
    assert!(!reading.join().unwrap(), "an offer is claimed that never had a lease");
    "refused"
}

/// With `has_other_claim` the reader's hazard is its second, and it unsets the first while it copies.
fn offer_is_recalled(has_other_claim: bool) -> &'static str {
    let ((table, _watched, mut reader), memory) = (offered(Terms::default()), Exclusive::default());
    if has_other_claim {
        table.insert(OTHER_OFFER, &View, Terms::default());
        assert!(reader.claims(OTHER_READ, OTHER_OFFER));
    }
    let source = memory.clone();
    let reading = thread::spawn(move || {
        let is_claimed = reader.claims(READ, OFFER);
        reader.0.release(OTHER_READ, true);
        if is_claimed {
            source.read();
            assert!(reader.0.stands(READ), "a claim has fallen within its grace");
        }
        (is_claimed, reader.0.release(READ, is_claimed))
    });
    let was_held = table.recall(&[OFFER]) == [OFFER];
    // Another reader's `Released` may make the owner look at any time.
    let is_held = was_held && table.take_released().is_empty();
    if !is_held {
        memory.write();
    }
    let (is_claimed, sends_released) = reading.join().unwrap();
    if is_held {
        assert!(sends_released, "the owner waits for a `Released` that never comes");
        assert_eq!(table.take_released(), [OFFER], "the offer is held after its `Released`");
    }
    match (is_claimed, was_held) {
        (false, false) => "refused",
        (false, true) => "refused and held",
        (true, false) => "finished",
        (true, true) => "held",
    }
}

/// The ring has two places, and the reader has three uses.
fn ring_comes_round() -> &'static str {
    const USES: [OfferId; 3] = [OfferId(1), OfferId(2), OfferId(3)];
    let Ok((page, memory)) = HazardPage::create();
    let Ok(reader) = HazardPage::open(&memory);
    let first_place = Exclusive::default();
    let reused_place = first_place.clone();
    let reading = thread::spawn(move || {
        let added: Vec<_> = USES.into_iter().filter(|&offer| reader.add_use(offer)).collect();
        if added == USES {
            reused_place.write();
        }
        added
    });
    let mut taken = Vec::new();
    let mut take = || {
        page.take_uses(|offer| {
            if taken.is_empty() {
                first_place.read();
            }
            taken.push(offer);
        })
    };
    take();
    take();
    let added = reading.join().unwrap();
    take();
    assert!(added.starts_with(&USES[..2]), "a use is refused while there is room");
    assert_eq!(taken, added);
    if added == USES { "came round" } else { "full" }
}
