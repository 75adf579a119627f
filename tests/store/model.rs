//! Processes work on the same keys at random, and what they saw must fit a model of the store.
//!
//! A value starts with the number of its put, which also gives its length and its other bytes, so a
//! reader notices a wrong or torn one. Each call is recorded with its start and end on the machine's
//! clock, and [`History`] then looks for stale, lost and invented values.
//!
//! `BLACK_BOX_SEED` repeats the calls of a failed run, though not their interleaving.

use std::hash::{BuildHasher, RandomState};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::fixture::*;

const WORKERS: u64 = 4;
/// Together their values need more than memory and disk hold.
const KEYS: u64 = 96;
const VALUE_BYTES_MAX: u64 = 160 << 10;
const STORE_BYTES: usize = 2 * MIB;
const SPILL_BYTES: usize = 512 * KIB;
const TTL: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Life {
    Lasting,
    Evictable,
    Brief,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Fact {
    Stored(u64, Life),
    Deleted,
    Read(u64),
    Present,
    Absent,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Event {
    key: u64,
    start: Duration,
    end: Duration,
    fact: Fact,
}

fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

fn value(key: u64, number: u64) -> Vec<u8> {
    let payload = Payload::of(&key.to_string(), number);
    let limit = [256, 64 << 10, VALUE_BYTES_MAX, VALUE_BYTES_MAX][payload.word(0) as usize % 4];
    [&number.to_le_bytes()[..], &payload.bytes((payload.word(1) % limit) as usize)].concat()
}

/// The number of the put that wrote all of it.
fn identify(key: u64, tensor: &Tensor) -> u64 {
    let bytes = tensor.view().to_vec();
    let number = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    assert_same(&bytes, &value(key, number), format_args!("key {key}, put {number}"));
    number
}

struct Worker {
    peer: Peer,
    dice: Payload,
    rolls: u64,
    next_number: u64,
    pinned: Option<(u64, u64, Tensor)>,
    events: Vec<Event>,
}

impl Worker {
    fn roll(&mut self, sides: u64) -> u64 {
        self.rolls += 1;
        self.dice.word(self.rolls) % sides
    }

    /// A quarter of the calls go to four keys, so that they collide.
    fn key(&mut self) -> u64 {
        let among = if self.roll(4) == 0 { 4 } else { KEYS };
        self.roll(among)
    }

    fn record(&mut self, key: u64, start: Duration, fact: Fact) {
        self.events.push(Event { key, start, end: now(), fact });
    }

    fn step(&mut self) {
        let key = self.key();
        match self.roll(20) {
            0..8 => self.put(key),
            8..14 => self.get(&[key]),
            14..16 => self.get(&[key, (key + 1) % KEYS, (key + 40) % KEYS]),
            16..19 => self.pin(key),
            _ => {
                let start = now();
                self.peer.delete([key.to_string()], None).unwrap();
                self.record(key, start, Fact::Deleted);
            }
        }
    }

    fn put(&mut self, key: u64) {
        self.next_number += WORKERS;
        let (number, name) = (self.next_number, key.to_string());
        let rule = [IfExists::Keep, IfExists::Error].get(self.roll(8) as usize).copied().unwrap_or_default();
        let options = patient().wait(TTL).if_exists(rule);
        let (life, options) = match self.roll(8) {
            0..4 => (Life::Lasting, options),
            4..7 => (Life::Evictable, options.evictable(true)),
            _ => (Life::Brief, options.ttl(TTL)),
        };
        let (bytes, in_place) = (value(key, number), self.roll(4) == 0);
        let (len_bytes, start) = (bytes.len() as u64, now());
        let outcome = if in_place {
            self.peer.create([(&name, len_bytes)], TTL).and_then(|slots| {
                slots[0].view().copy_from(&bytes)?;
                self.peer.commit([(&name, slots[0].view())], &options)
            })
        } else {
            self.peer.put([(&name, View::from_bytes(bytes, DType::U8, &[len_bytes]).unwrap())], &options)
        };
        match (outcome.map(|receipt| receipt.keys[0].version), rule) {
            (Ok(Some(_)), IfExists::Replace) => self.record(key, start, Fact::Stored(number, life)),
            (Ok(Some(_)), _) => {
                self.record(key, start, Fact::Absent);
                self.record(key, start, Fact::Stored(number, life));
            }
            (Ok(None), IfExists::Keep) => self.record(key, start, Fact::Present),
            (Err(e), IfExists::Error) if e.kind() == ErrorKind::AlreadyExists => {
                self.record(key, start, Fact::Present)
            }
            (refused, _) => assert_fails(refused, ErrorKind::OutOfMemory, &[]),
        }
    }

    fn get(&mut self, keys: &[u64]) {
        let start = now();
        let op = self.peer.get_async(keys.iter().map(u64::to_string), &not_waiting()).unwrap();
        self.observe(keys, start, &op);
    }

    /// A pin lasts until the next one, and must not change meanwhile.
    fn pin(&mut self, key: u64) {
        if let Some((key, number, tensor)) = self.pinned.take() {
            assert_eq!(identify(key, &tensor), number);
        }
        let start = now();
        let op = self.peer.pin_async([key.to_string()], &not_waiting()).unwrap();
        self.observe(&[key], start, &op);
        self.pinned = op.receipt().keys[0].tensor.clone().map(|tensor| (key, identify(key, &tensor), tensor));
    }

    fn observe(&mut self, keys: &[u64], start: Duration, op: &Op) {
        assert!(op.wait(PROMPTLY), "a read of {keys:?} hangs");
        for (&key, outcome) in keys.iter().zip(&op.receipt().keys) {
            let fact = match &outcome.error {
                None => Fact::Read(identify(key, outcome.tensor.as_ref().unwrap())),
                Some(error) if error.kind() == ErrorKind::NotFound => Fact::Absent,
                Some(error) => panic!("{:?}: {error}", error.kind()),
            };
            self.record(key, start, fact);
        }
    }
}

/// The puts and deletes of one key, starting with its absence.
struct History(Vec<Event>);

impl History {
    fn of(key: u64, events: &[Event]) -> Self {
        let mut writes = vec![Event { key, start: Duration::ZERO, end: Duration::ZERO, fact: Fact::Deleted }];
        writes.extend(events.iter().filter(|event| matches!(event.fact, Fact::Stored(..) | Fact::Deleted)));
        for write in &mut writes {
            // A put has taken effect once somebody has read it, even if it has not returned.
            if let Fact::Stored(number, _) = write.fact {
                let reads = events.iter().filter(|event| event.fact == Fact::Read(number));
                write.end = reads.map(|read| read.end).fold(write.end, Duration::min);
            }
        }
        Self(writes)
    }

    /// The writes that may have been the latest at some moment of `call`.
    fn candidates(&self, call: &Event) -> Vec<Event> {
        let before = self.0.iter().filter(|write| write.end < call.start);
        let superseded = before.map(|write| write.start).max().unwrap();
        self.0.iter().filter(|write| write.start <= call.end && write.end >= superseded).copied().collect()
    }
}

fn explains(write: &Event, call: &Event) -> bool {
    match (write.fact, call.fact) {
        (Fact::Stored(written, _), Fact::Read(read)) => written == read,
        (Fact::Stored(..), Fact::Present) => true,
        (Fact::Deleted | Fact::Stored(_, Life::Evictable), Fact::Absent) => true,
        (Fact::Stored(_, Life::Brief), Fact::Absent) => write.start + TTL <= call.end,
        _ => false,
    }
}

/// Returns the causes of absence that were seen beyond doubt.
fn check(events: &[Event]) -> Result<Vec<Life>, String> {
    let mut losses = Vec::new();
    for key in 0..KEYS {
        let events: Vec<_> = events.iter().filter(|event| event.key == key).copied().collect();
        let history = History::of(key, &events);
        for call in events.iter().filter(|event| !matches!(event.fact, Fact::Stored(..) | Fact::Deleted)) {
            let mut candidates = history.candidates(call);
            // A put that found its key absent is not its own explanation.
            candidates.retain(|write| write.start != call.start);
            if !candidates.iter().any(|write| explains(write, call)) {
                return Err(format!("{call:?} fits none of {candidates:#?}"));
            }
            if let (Fact::Absent, [Event { fact: Fact::Stored(_, life), .. }]) = (call.fact, &candidates[..])
            {
                losses.push(*life);
            }
        }
    }
    Ok(losses)
}

fn run(site: &Site, steps: u64) {
    let seed = std::env::var("BLACK_BOX_SEED").map_or(RandomState::new().hash_one(0), |s| s.parse().unwrap());
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("BLACK_BOX_SEED={seed}");
        report(panic);
    }));

    let (node, site) = site.spawn_store("127.0.0.1:0", STORE_BYTES, SPILL_BYTES);
    let spawn = |index: u64| {
        let site = if index.is_multiple_of(2) { site.clone() } else { site.opposite() };
        site.spawn_with((seed, index, steps), |site, parent, (seed, index, steps)| {
            let (peer, dice) = (site.peer(), Payload::of(&index.to_string(), seed));
            let mut worker =
                Worker { peer, dice, rolls: 0, next_number: index, pinned: None, events: Vec::new() };
            for _ in 0..steps / 100 {
                (0..100).for_each(|_| worker.step());
                parent.say((std::mem::take(&mut worker.events), usage(&worker.peer).spill_used_bytes));
            }
        })
    };
    let workers: Vec<_> = (0..WORKERS).map(spawn).collect();
    let (mut events, mut spilled) = (Vec::new(), false);
    for worker in (0..steps / 100).flat_map(|_| &workers) {
        let (more, spill_used_bytes): (Vec<Event>, u64) = worker.hear();
        events.extend(more);
        spilled |= spill_used_bytes > 0;
    }
    workers.into_iter().for_each(Process::join);

    let losses = check(&events).unwrap_or_else(|violation| panic!("{violation}"));
    assert!(spilled && losses.contains(&Life::Evictable) && losses.contains(&Life::Brief), "too tame a run");
    let peer = site.peer();
    peer.delete(names("", KEYS as usize), None).unwrap();
    assert_usage(&peer, 0, 0);
    node.finish();
}

#[test]
fn random_calls_from_four_processes_see_no_wrong_stale_lost_or_torn_value() {
    scenario(|site| run(site, 1000));
}

#[test]
#[ignore = "full size: make test-full"]
fn many_random_calls_from_four_processes_see_no_wrong_stale_lost_or_torn_value() {
    at_full_size(|site| run(site, 20_000));
}

#[test]
fn the_model_rejects_stale_lost_revived_and_invented_values() {
    let accepts = |facts: &[Fact]| {
        let at = Duration::from_micros;
        let event =
            |(step, &fact): (u64, _)| Event { key: 0, start: at(2 * step), end: at(2 * step + 1), fact };
        check(&(1..).zip(facts).map(event).collect::<Vec<_>>()).is_ok()
    };
    let (first, second) = (Fact::Stored(1, Life::Lasting), Fact::Stored(2, Life::Evictable));
    assert!(accepts(&[Fact::Absent, first, Fact::Read(1), second, Fact::Present, Fact::Absent]));
    assert!(!accepts(&[first, second, Fact::Read(1)]));
    assert!(!accepts(&[first, Fact::Absent]));
    assert!(!accepts(&[Fact::Stored(1, Life::Brief), Fact::Absent]));
    assert!(!accepts(&[first, Fact::Deleted, Fact::Read(1)]));
    assert!(!accepts(&[Fact::Read(1), first]));
}
