//! Short notices in shared memory, which one process posts and others read without asking it.
//!
//! A notice has a choice of four slots by its tag, and pushes another out if all are taken: a board is a cache.
//! Each slot has a counter that is odd while it is being written, so a reader can tell later whether
//! a notice still stands. None does once the process that posted it has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Mapping, sealed_memfd};
use crate::cache;
use crate::error::Result;
use crate::os::{Fd, pulse};

/// With two, one in a hundred notices is pushed out of a board that is an eighth full.
const CHOICES: usize = 4;

/// The words of a slot. The board's own era, its deadline and its pulse are in a slot after the last.
const COUNTER: usize = 0;
const ERA: usize = 1;
const TAG: usize = 2;
const NOTICE: usize = 3;
const DEADLINE: usize = 2;
const PULSE: usize = 3;

/// One life of one notice.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stamp {
    slot: usize,
    counter: u64,
    era: u64,
}

/// Only the end that made it may change it, from one thread at a time.
#[derive(Debug)]
pub(crate) struct SeqlockTable<const SLOTS: usize, const WORDS: usize>(Arc<Mapping>);

impl<const SLOTS: usize, const WORDS: usize> SeqlockTable<SLOTS, WORDS> {
    const LEN_BYTES: u64 = ((SLOTS + 1) * WORDS * 8) as u64;

    /// An empty one, and the descriptor from which readers open it. It takes memory only as it fills.
    ///
    /// Its notices stand only until the calling thread, which is one of ours, ends or makes another board.
    pub fn create() -> Result<(Self, Fd)> {
        let memory = sealed_memfd(Self::LEN_BYTES)?;
        let board = Self(Arc::new(Mapping::sparse(&memory, Self::LEN_BYTES, true)?));
        board.wipe();
        // SAFETY: the word lies in the mapping.
        unsafe { pulse::keep(board.pulse(), Arc::clone(&board.0) as _) };
        Ok((board, memory))
    }

    pub fn open(memory: &Fd) -> Result<Self> {
        Mapping::sparse(memory, Self::LEN_BYTES, false).map(Arc::new).map(Self)
    }

    fn words(&self, index: usize) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping has `SLOTS + 1` slots and cannot shrink, and atomics take any bytes. A
        // read-only one gets only relaxed loads, which never write.
        unsafe { &*(self.0.address() as *const [AtomicU64; WORDS]).add(index) }
    }

    /// The first choice first.
    fn slots(tag: u64) -> [usize; CHOICES] {
        const { assert!(CHOICES.is_power_of_two() && SLOTS.is_multiple_of(CHOICES)) };
        std::array::from_fn(|choice| (tag as usize % SLOTS) ^ choice)
    }

    fn slot_of(&self, tag: u64) -> Option<usize> {
        Self::slots(tag).into_iter().find(|&slot| self.words(slot)[TAG].load(Ordering::Relaxed) == tag)
    }

    fn era(&self) -> &AtomicU64 {
        &self.words(SLOTS)[ERA]
    }

    fn pulse(&self) -> &AtomicU32 {
        // SAFETY: it is half of an aligned word, which is used in no other way.
        unsafe { AtomicU32::from_ptr(self.words(SLOTS)[PULSE].as_ptr().cast()) }
    }

    /// A time that applies to all notices, for the two ends to interpret. It is 0 at first.
    pub fn deadline(&self) -> &AtomicU64 {
        &self.words(SLOTS)[DEADLINE]
    }

    /// A reader that sees any later store of this thread also sees the change.
    fn change(&self, slot: usize, write: impl FnOnce(&[AtomicU64; WORDS])) {
        let slot = self.words(slot);
        let counter = slot[COUNTER].load(Ordering::Relaxed);
        slot[COUNTER].store(counter.wrapping_add(1), Ordering::Relaxed);
        fence(Ordering::Release);
        write(slot);
        slot[COUNTER].store(counter.wrapping_add(2), Ordering::Release);
    }

    /// One that is too long for a slot only takes down the last of its tag.
    pub fn post(&self, tag: u64, notice: &impl Serialize) {
        let mut words = [[0u8; 8]; WORDS];
        if postcard::to_slice(notice, words[NOTICE..].as_flattened_mut()).is_err() {
            return self.take_down(tag);
        }
        let (era, slots) = (self.era().load(Ordering::Relaxed), Self::slots(tag));
        (words[ERA], words[TAG]) = (era.to_ne_bytes(), tag.to_ne_bytes());
        let free = || slots.into_iter().find(|&slot| self.words(slot)[ERA].load(Ordering::Relaxed) != era);
        self.change(self.slot_of(tag).or_else(free).unwrap_or(slots[0]), |slot| {
            (ERA..WORDS).for_each(|at| slot[at].store(u64::from_ne_bytes(words[at]), Ordering::Relaxed))
        });
    }

    pub fn take_down(&self, tag: u64) {
        if let Some(slot) = self.slot_of(tag) {
            self.change(slot, |slot| slot[ERA].store(0, Ordering::Relaxed));
        }
    }

    /// Takes down every notice.
    pub fn wipe(&self) {
        self.era().fetch_add(1, Ordering::SeqCst);
    }

    /// Speeds up a read of this tag that is about to follow.
    pub fn warm(&self, tag: u64) {
        cache::prefetch_value(self.words(Self::slots(tag)[0]));
    }

    pub fn read<T: DeserializeOwned>(&self, tag: u64) -> Option<(T, Stamp)> {
        self.read_with(tag, |notice| postcard::from_bytes(notice).ok())
    }

    /// `decode` is given a copy of the notice.
    pub fn read_with<T>(&self, tag: u64, decode: impl FnOnce(&[u8]) -> Option<T>) -> Option<(T, Stamp)> {
        let slot = self.slot_of(tag)?;
        let counter = self.words(slot)[COUNTER].load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        let mut words = [[0u8; 8]; WORDS];
        words
            .iter_mut()
            .zip(self.words(slot))
            .for_each(|(word, shared)| *word = shared.load(Ordering::Relaxed).to_ne_bytes());
        let stamp = Stamp { slot, counter, era: u64::from_ne_bytes(words[ERA]) };
        if counter % 2 == 1 || u64::from_ne_bytes(words[TAG]) != tag || !self.stands(stamp) {
            return None;
        }
        Some((decode(words[NOTICE..].as_flattened())?, stamp))
    }

    /// Whether the notice has stood throughout all that this thread has read since it read that.
    pub fn stands(&self, Stamp { slot, counter, era }: Stamp) -> bool {
        fence(Ordering::Acquire);
        self.words(slot)[COUNTER].load(Ordering::Relaxed) == counter
            && self.era().load(Ordering::Relaxed) == era
            && pulse::beats(self.pulse())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Small = SeqlockTable<4, 8>;

    fn pair() -> (Small, Small) {
        let (board, memory) = Small::create().unwrap();
        (board, Small::open(&memory).unwrap())
    }

    #[test]
    fn a_notice_stands_until_it_is_replaced_pushed_out_or_taken_down() {
        let (board, reader) = pair();
        assert!(reader.read::<String>(0).is_none());
        let endings: [&dyn Fn(); 5] = [
            &|| board.post(1, &"other"),
            &|| [5, 9, 13, 17].into_iter().for_each(|tag| board.post(tag, &"other")),
            &|| board.post(1, &"x".repeat(40)),
            &|| board.take_down(1),
            &|| board.wipe(),
        ];
        for end in endings {
            board.wipe();
            board.post(1, &"first");
            board.take_down(5);
            let (notice, stamp) = reader.read::<String>(1).unwrap();
            assert!(notice == "first" && reader.stands(stamp));
            end();
            assert!(!reader.stands(stamp));
            assert!(reader.read::<String>(1).is_none_or(|(notice, _)| notice == "other"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whichever_slot_a_tag_has_only_its_last_notice_is_read(
            steps in prop::collection::vec((0..7usize, prop::bool::weighted(0.7)), 0..200),
        ) {
            let ((board, reader), mut last) = (pair(), [None; 7]);
            for (number, (tag, posts)) in steps.into_iter().enumerate() {
                last[tag] = posts.then_some(number);
                match last[tag] {
                    Some(notice) => board.post(tag as u64, &notice),
                    None => board.take_down(tag as u64),
                }
                let read = |tag: usize| reader.read::<usize>(tag as u64).map(|read| read.0);
                prop_assert_eq!(read(tag), last[tag]);
                prop_assert!((0..7).all(|tag| read(tag).is_none() || read(tag) == last[tag]));
            }
        }
    }

    #[test]
    fn a_board_that_is_an_eighth_full_has_pushed_out_next_to_nothing() {
        let (board, _memory) = SeqlockTable::<16_384, 8>::create().unwrap();
        let tag = |number: u32| {
            u64::from_le_bytes(*blake3::hash(&number.to_le_bytes()).as_bytes().first_chunk().unwrap())
        };
        (0..2048).for_each(|number| board.post(tag(number), &number));
        let lost = (0..2048).filter(|&number| board.read::<u32>(tag(number)).is_none()).count();
        assert!(lost <= 2, "{lost} are lost");
    }

    #[test]
    fn no_notice_outlives_the_thread_that_made_its_board() {
        let made = std::thread::spawn(|| {
            let (board, reader) = pair();
            board.post(1, &"first");
            (reader.read::<String>(1).unwrap().1, board, reader)
        });
        let (stamp, _board, reader) = made.join().unwrap();
        assert!(!reader.stands(stamp) && reader.read::<String>(1).is_none());
    }

    #[test]
    fn a_notice_is_never_read_half_written() {
        let (board, reader) = pair();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..50_000u32).for_each(|round| board.post(2, &[round as u8; 32])));
            while !writer.is_finished() {
                if let Some((bytes, _)) = reader.read::<[u8; 32]>(2) {
                    assert_eq!(bytes, [bytes[0]; 32]);
                }
            }
        });
    }
}
