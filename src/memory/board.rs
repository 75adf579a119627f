//! Short notices in shared memory, which one process posts and others read without asking it.
//!
//! A notice has one slot, chosen by its tag, and pushes out whatever was there: a board is a cache.
//! Each slot has a counter that is odd while it is being written, so a reader can tell later whether
//! a notice still stands.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Mapping, sealed_memfd};
use crate::error::Result;
use crate::os::Fd;

/// The words of a slot. The board's own era and its deadline are in a slot after the last.
const COUNTER: usize = 0;
const ERA: usize = 1;
const TAG: usize = 2;
const NOTICE: usize = 3;
const DEADLINE: usize = 2;

/// One life of one notice.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stamp {
    tag: u64,
    counter: u64,
    era: u64,
}

/// Only the end that made it may change it, from one thread at a time.
#[derive(Debug)]
pub(crate) struct Board<const SLOTS: usize, const WORDS: usize>(Mapping);

impl<const SLOTS: usize, const WORDS: usize> Board<SLOTS, WORDS> {
    const LEN_BYTES: u64 = ((SLOTS + 1) * WORDS * 8) as u64;

    /// An empty one, and the descriptor from which readers open it. It takes memory only as it fills.
    pub fn create() -> Result<(Self, Fd)> {
        let memory = sealed_memfd(Self::LEN_BYTES)?;
        let board = Self(Mapping::sparse(&memory, Self::LEN_BYTES, true)?);
        board.wipe();
        Ok((board, memory))
    }

    pub fn open(memory: &Fd) -> Result<Self> {
        Mapping::sparse(memory, Self::LEN_BYTES, false).map(Self)
    }

    fn words(&self, index: usize) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping has `SLOTS + 1` slots and cannot shrink, and atomics take any bytes. A
        // read-only one gets only relaxed loads, which never write.
        unsafe { &*(self.0.address() as *const [AtomicU64; WORDS]).add(index) }
    }

    fn slot(&self, tag: u64) -> &[AtomicU64; WORDS] {
        self.words(tag as usize % SLOTS)
    }

    fn era(&self) -> &AtomicU64 {
        &self.words(SLOTS)[ERA]
    }

    /// A time that applies to all notices, for the two ends to interpret. It is 0 at first.
    pub fn deadline(&self) -> &AtomicU64 {
        &self.words(SLOTS)[DEADLINE]
    }

    /// A reader that sees any later store of this thread also sees the change.
    fn change(&self, tag: u64, write: impl FnOnce(&[AtomicU64; WORDS])) {
        let slot = self.slot(tag);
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
        (words[ERA], words[TAG]) = (self.era().load(Ordering::Relaxed).to_ne_bytes(), tag.to_ne_bytes());
        self.change(tag, |slot| {
            (ERA..WORDS).for_each(|at| slot[at].store(u64::from_ne_bytes(words[at]), Ordering::Relaxed))
        });
    }

    pub fn take_down(&self, tag: u64) {
        if self.slot(tag)[TAG].load(Ordering::Relaxed) == tag {
            self.change(tag, |slot| slot[ERA].store(0, Ordering::Relaxed));
        }
    }

    /// Takes down every notice.
    pub fn wipe(&self) {
        self.era().fetch_add(1, Ordering::SeqCst);
    }

    pub fn read<T: DeserializeOwned>(&self, tag: u64) -> Option<(T, Stamp)> {
        let slot = self.slot(tag);
        let counter = slot[COUNTER].load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        let words = slot.each_ref().map(|word| word.load(Ordering::Relaxed));
        let stamp = Stamp { tag, counter, era: words[ERA] };
        if counter % 2 == 1 || words[TAG] != tag || !self.stands(stamp) {
            return None;
        }
        Some((postcard::from_bytes(words.map(u64::to_ne_bytes)[NOTICE..].as_flattened()).ok()?, stamp))
    }

    /// Whether the notice has stood throughout all that this thread has read since it read that.
    pub fn stands(&self, Stamp { tag, counter, era }: Stamp) -> bool {
        fence(Ordering::Acquire);
        self.slot(tag)[COUNTER].load(Ordering::Relaxed) == counter
            && self.era().load(Ordering::Relaxed) == era
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Small = Board<4, 8>;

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
            &|| board.post(5, &"other"),
            &|| board.post(1, &"x".repeat(40)),
            &|| board.take_down(1),
            &|| board.wipe(),
        ];
        for end in endings {
            board.post(1, &"first");
            board.take_down(5);
            let (notice, stamp) = reader.read::<String>(1).unwrap();
            assert!(notice == "first" && reader.stands(stamp));
            end();
            assert!(!reader.stands(stamp));
            assert!(reader.read::<String>(1).is_none_or(|(notice, _)| notice == "other"));
        }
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
