//! The soak: processes do mixed work, with every byte checked, while they are killed and stopped.
//!
//! `conductor` runs the `cast` and injects the faults, `work` has what each role does, `ledger` is the
//! memory that they all share, and `report` judges the run. `docs/testing.md` has the commands.

mod cast;
mod conductor;
mod ledger;
mod ranks;
mod report;
mod work;
mod worker;

use std::hash::{BuildHasher, RandomState};

use crate::harness::*;

/// Both the lease and the stall timeout.
const TIMEOUT: Duration = Duration::from_secs(1);

/// A seeded stream of choices.
struct Dice {
    stream: Payload,
    thrown: u64,
}

impl Dice {
    fn new(name: &str, seed: u64) -> Self {
        Self { stream: Payload::of(name, seed), thrown: 0 }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.thrown += 1;
        (self.stream.word(self.thrown) % limit as u64) as usize
    }

    fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    fn millis(&mut self, range: std::ops::Range<usize>) -> Duration {
        Duration::from_millis((range.start + self.below(range.len())) as u64)
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }
}

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} is {text:?}, and not a whole number")))
}

#[test]
#[ignore = "takes as long as SOAK_SECONDS says: run `make soak`"]
fn mixed_work_under_random_faults_gives_no_wrong_byte_no_hang_and_no_growth() {
    let seed = number("SOAK_SEED").unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
    let seconds = number("SOAK_SECONDS").unwrap_or(15);
    assert!(seconds >= 10, "SOAK_SECONDS is {seconds}; every kind of fault needs at least 10");
    println!("\nsoak: SOAK_SECONDS={seconds} SOAK_SEED={seed}");
    let folder = tempfile::tempdir().unwrap();
    let conductor = spawn_isolated(folder.path(), (seed, Duration::from_secs(seconds)), conductor::conduct);
    while let Some(line) = conductor.hear::<Option<String>>() {
        println!("{line}");
    }
    conductor.join();
}
