//! A table of seqlocks in shared memory: one process inserts short entries, and others read them unasked.
//!
//! An entry has a choice of eight slots by its tag, and pushes another out if all are taken: the table is a cache.
//! Each slot has a sequence number that is odd while it is being written, so a reader can tell later whether
//! an entry is still current. None is once the process that inserted it has ended.
//!
//! It starts with few of its slots in use, so that a small table touches little memory, and its writer has it grow.
//! An entry that is too long for a slot lies in a log that goes round and round, and is missing once that has come round.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use super::words::{AtomicU64, WordCount, Words, fence};
use crate::cache;
use crate::error::Result;
use crate::os::Fd;

/// One missing entry sends a whole batch the long way. With these, a table that is a quarter full pushes out one in 600,000.
const CHOICES: usize = 8;
const FIRST_SLOTS: usize = 4096;

/// The words of a slot. A slot after the last has the table's growth, generation, deadline, owner-died flag and log's end.
const SEQUENCE: usize = 0;
const GENERATION: usize = 1;
const TAG: usize = 2;
const ENTRY: usize = 3;
const DOUBLINGS: usize = 0;
const DEADLINE: usize = 2;
const OWNER_DIED: usize = 3;
const LOG_END: usize = 4;
/// In a sequence number: the entry is missing for new readers, and still current for those that have it.
const CLOSED: u64 = 1 << 63;
/// The first byte of an entry that lies in the log. The next two words are its start and length there.
const LOGGED: u8 = 1;

/// One life of one entry, which a reader keeps to ask whether that is still current.
#[derive(Debug, Clone, Copy)]
pub(crate) struct EntrySeq {
    slot: usize,
    sequence: u64,
    generation: u64,
}

/// Only the end that made it may change it, from one thread at a time.
#[derive(Debug)]
pub(crate) struct SeqlockTable<const SLOTS: usize, const WORDS: usize, const LOG_WORDS: usize = 0> {
    shared: Words<Self>,
    /// The number of entries, at the end that writes them.
    len: AtomicUsize,
}

impl<const SLOTS: usize, const WORDS: usize, const LOG_WORDS: usize> WordCount
    for SeqlockTable<SLOTS, WORDS, LOG_WORDS>
{
    const WORD_COUNT: usize = (SLOTS + 1) * WORDS + LOG_WORDS;
}

impl<const SLOTS: usize, const WORDS: usize, const LOG_WORDS: usize> SeqlockTable<SLOTS, WORDS, LOG_WORDS> {
    const OWNER_DIED_AT: usize = SLOTS * WORDS + OWNER_DIED;
    const LOGGED_WORDS_MAX: usize = LOG_WORDS / 4;

    /// An empty table, and the descriptor from which readers open it. It takes memory only as it fills.
    ///
    /// Its entries are current only until the calling thread, which is one of ours, ends or makes another table.
    pub fn create() -> Result<(Self, Fd)> {
        let (words, memory) = Words::create()?;
        let table = Self { shared: words, len: 0.into() };
        table.clear();
        table.shared.arm(Self::OWNER_DIED_AT);
        Ok((table, memory))
    }

    pub fn open(memory: &Fd) -> Result<Self> {
        Words::open(memory, false).map(|shared| Self { shared, len: 0.into() })
    }

    fn words(&self, index: usize) -> &[AtomicU64; WORDS] {
        &self.shared.all().as_chunks().0[index]
    }

    /// The words of the log from a position on.
    fn log(&self, start: u64) -> impl Iterator<Item = &AtomicU64> {
        let log = &self.shared.all()[(SLOTS + 1) * WORDS..];
        log[(start as usize).checked_rem(LOG_WORDS).unwrap_or(0)..].iter().chain(log)
    }

    /// The start and length of an entry in the log, unless it is too long for that too.
    fn append(&self, entry: &impl Serialize) -> Option<[u64; 2]> {
        let mut bytes =
            (LOG_WORDS > 0).then(|| postcard::to_extend(entry, Vec::with_capacity(256)).ok())??;
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let words = Some(bytes.as_chunks().0).filter(|words| words.len() <= Self::LOGGED_WORDS_MAX)?;
        let end = &self.words(SLOTS)[LOG_END];
        let start = end.load(Ordering::Relaxed);
        // Whoever sees one of the new words also sees that the old ones are gone.
        end.store(start + words.len() as u64, Ordering::Relaxed);
        fence(Ordering::Release);
        for (shared, &word) in self.log(start).zip(words) {
            shared.store(u64::from_ne_bytes(word), Ordering::Relaxed);
        }
        Some([start, words.len() as u64])
    }

    fn logged(&self, start: u64, len: u64) -> Option<SmallVec<[[u8; 8]; 32]>> {
        let shared = self.log(start).take(Self::LOGGED_WORDS_MAX.min(len as usize));
        let words = shared.map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect();
        fence(Ordering::Acquire);
        let end = self.words(SLOTS)[LOG_END].load(Ordering::Relaxed);
        (end.wrapping_sub(start) <= LOG_WORDS as u64).then_some(words)
    }

    /// How many slots are in use. A reader that has an old number only misses entries.
    fn slot_count(&self) -> usize {
        const { assert!(SLOTS.is_power_of_two()) };
        match (SLOTS / FIRST_SLOTS).checked_ilog2() {
            None => SLOTS,
            Some(most) => {
                FIRST_SLOTS << self.words(SLOTS)[DOUBLINGS].load(Ordering::Relaxed).min(most.into())
            }
        }
    }

    /// The slots that a tag may have, its first choice first.
    fn slots(&self, tag: u64) -> impl Iterator<Item = usize> {
        let mask = self.slot_count() - 1;
        let step = (tag.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize | 1;
        (0..CHOICES.min(SLOTS))
            .map(move |choice| (tag as usize).wrapping_add(choice.wrapping_mul(step)) & mask)
    }

    fn first_choice(&self, tag: u64) -> usize {
        tag as usize & (self.slot_count() - 1)
    }

    fn is_free(&self, slot: usize) -> bool {
        self.words(slot)[GENERATION].load(Ordering::Relaxed) != self.generation().load(Ordering::Relaxed)
    }

    /// An entry takes its first free choice, so none lies behind a slot that has never been written.
    fn slot_of(&self, tag: u64) -> Option<usize> {
        let word = |slot: usize, at: usize| self.words(slot)[at].load(Ordering::Relaxed);
        self.slots(tag).take_while(|&slot| word(slot, SEQUENCE) != 0).find(|&slot| word(slot, TAG) == tag)
    }

    fn generation(&self) -> &AtomicU64 {
        &self.words(SLOTS)[GENERATION]
    }

    /// A time that applies to all entries, for the two ends to interpret. It is 0 at first.
    pub fn deadline(&self) -> &AtomicU64 {
        &self.words(SLOTS)[DEADLINE]
    }

    /// A reader that sees any later store of this thread also sees the change.
    fn change(&self, slot: usize, write: impl FnOnce(&[AtomicU64; WORDS])) {
        let slot = self.words(slot);
        let sequence = slot[SEQUENCE].load(Ordering::Relaxed) & !CLOSED;
        slot[SEQUENCE].store(sequence.wrapping_add(1), Ordering::Relaxed);
        fence(Ordering::Release);
        write(slot);
        slot[SEQUENCE].store(sequence.wrapping_add(2), Ordering::Release);
    }

    /// An entry that is too long only removes the last of its tag.
    pub fn insert(&self, tag: u64, entry: &impl Serialize) {
        let mut words = [[0u8; 8]; WORDS];
        if postcard::to_slice(entry, &mut words[ENTRY..].as_flattened_mut()[1..]).is_err() {
            let Some(place) = self.append(entry) else { return self.remove(tag) };
            words[ENTRY][0] = LOGGED;
            words[ENTRY + 1..][..2].copy_from_slice(&place.map(u64::to_ne_bytes));
        }
        words[TAG] = tag.to_ne_bytes();
        self.place(words.map(u64::from_ne_bytes));
    }

    /// Writes the tag and the entry in these words of a slot.
    fn place(&self, mut words: [u64; WORDS]) {
        let tag = words[TAG];
        words[GENERATION] = self.generation().load(Ordering::Relaxed);
        let slot = self.slot_of(tag).or_else(|| self.slots(tag).find(|&slot| self.is_free(slot)));
        let slot = slot.unwrap_or_else(|| self.first_choice(tag));
        self.len.fetch_add(self.is_free(slot).into(), Ordering::Relaxed);
        self.change(slot, |slot| {
            (GENERATION..WORDS).for_each(|at| slot[at].store(words[at], Ordering::Relaxed));
        });
    }

    pub fn remove(&self, tag: u64) {
        if let Some(slot) = self.slot_of(tag).filter(|&slot| !self.is_free(slot)) {
            self.len.fetch_sub(1, Ordering::Relaxed);
            self.change(slot, |slot| slot[GENERATION].store(0, Ordering::Relaxed));
        }
    }

    /// No read finds the entry from now on, but it stays current until it is removed.
    pub fn close(&self, tag: u64) {
        if let Some(slot) = self.slot_of(tag) {
            let sequence = &self.words(slot)[SEQUENCE];
            sequence.store(sequence.load(Ordering::Relaxed) | CLOSED, Ordering::Relaxed);
        }
    }

    /// Removes every entry. A reader that sees any later store of this thread also sees that.
    pub fn clear(&self) {
        self.len.store(0, Ordering::Relaxed);
        self.generation().fetch_add(1, Ordering::Relaxed);
        fence(Ordering::Release);
    }

    /// Whether it should [grow](Self::grow), and can.
    pub fn is_crowded(&self) -> bool {
        let slot_count = self.slot_count();
        slot_count < SLOTS && self.len.load(Ordering::Relaxed) >= slot_count / 4
    }

    /// Doubles the slots in use. Every entry ends, and those that were open are inserted anew.
    pub fn grow(&self) {
        let is_open = |words: &[u64; WORDS]| words[SEQUENCE] & CLOSED == 0;
        let copy = |slot| self.words(slot).each_ref().map(|word| word.load(Ordering::Relaxed));
        let entries: Vec<_> =
            (0..self.slot_count()).filter(|&slot| !self.is_free(slot)).map(copy).filter(is_open).collect();
        self.clear();
        self.words(SLOTS)[DOUBLINGS].fetch_add(1, Ordering::Relaxed);
        entries.into_iter().for_each(|words| self.place(words));
    }

    /// Speeds up a read of this tag that is about to follow.
    pub fn warm(&self, tag: u64) {
        cache::prefetch_value(self.words(self.first_choice(tag)));
    }

    pub fn read<T: DeserializeOwned>(&self, tag: u64) -> Option<(T, EntrySeq)> {
        self.read_with(tag, |entry| postcard::from_bytes(entry).ok())
    }

    /// `decode` is given a copy of the entry.
    pub fn read_with<T>(&self, tag: u64, decode: impl FnOnce(&[u8]) -> Option<T>) -> Option<(T, EntrySeq)> {
        let slot = self.slot_of(tag)?;
        let shared = self.words(slot);
        let sequence = shared[SEQUENCE].load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        let words: [_; WORDS] = std::array::from_fn(|at| shared[at].load(Ordering::Relaxed).to_ne_bytes());
        let seq = EntrySeq { slot, sequence, generation: u64::from_ne_bytes(words[GENERATION]) };
        if sequence & (CLOSED | 1) != 0 || u64::from_ne_bytes(words[TAG]) != tag || !self.is_current(seq) {
            return None;
        }
        let entry = if words[ENTRY][0] == LOGGED {
            let [start, len] = [1, 2].map(|at| u64::from_ne_bytes(words[ENTRY + at]));
            decode(self.logged(start, len)?.as_flattened())
        } else {
            decode(&words[ENTRY..].as_flattened()[1..])
        };
        Some((entry?, seq))
    }

    /// Whether the entry has been current throughout all that this thread has read since it read that.
    pub fn is_current(&self, EntrySeq { slot, sequence, generation }: EntrySeq) -> bool {
        fence(Ordering::Acquire);
        self.words(slot)[SEQUENCE].load(Ordering::Relaxed) & !CLOSED == sequence
            && self.generation().load(Ordering::Relaxed) == generation
            && self.shared.is_alive(Self::OWNER_DIED_AT)
    }

    /// Whether it is current, and has not been closed.
    pub fn is_open(&self, seq: EntrySeq) -> bool {
        self.is_current(seq) && self.words(seq.slot)[SEQUENCE].load(Ordering::Relaxed) == seq.sequence
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Small = SeqlockTable<4, 8>;

    fn pair() -> (Small, Small) {
        let (table, memory) = Small::create().unwrap();
        (table, Small::open(&memory).unwrap())
    }

    #[test]
    fn an_entry_is_current_until_it_is_replaced_pushed_out_or_removed() {
        let (table, reader) = pair();
        assert!(reader.read::<String>(0).is_none());
        let endings: [&dyn Fn(); 5] = [
            &|| table.insert(1, &"other"),
            &|| [5, 9, 13, 17].into_iter().for_each(|tag| table.insert(tag, &"other")),
            &|| table.insert(1, &"x".repeat(40)),
            &|| table.remove(1),
            &|| table.clear(),
        ];
        for end in endings {
            table.clear();
            table.insert(1, &"first");
            table.remove(5);
            let (entry, seq) = reader.read::<String>(1).unwrap();
            assert!(entry == "first" && reader.is_current(seq));
            end();
            assert!(!reader.is_current(seq));
            assert!(reader.read::<String>(1).is_none_or(|(entry, _)| entry == "other"));
        }
    }

    #[test]
    fn a_closed_entry_is_missing_but_current_until_it_is_removed_or_replaced() {
        let (table, reader) = pair();
        let endings: [&dyn Fn(); 2] = [&|| table.remove(1), &|| table.insert(1, &"first")];
        for end in endings {
            table.insert(1, &"first");
            let (_, seq) = reader.read::<String>(1).unwrap();
            assert!(reader.is_open(seq));
            table.close(1);
            assert!(reader.read::<String>(1).is_none() && reader.is_current(seq) && !reader.is_open(seq));
            end();
            assert!(!reader.is_current(seq));
        }
        assert!(reader.is_open(reader.read::<String>(1).unwrap().1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whichever_slot_a_tag_has_only_its_last_entry_is_read(
            steps in prop::collection::vec((0..7usize, prop::bool::weighted(0.7)), 0..200),
        ) {
            let ((table, reader), mut last) = (pair(), [None; 7]);
            for (number, (tag, inserts)) in steps.into_iter().enumerate() {
                last[tag] = inserts.then_some(number);
                match last[tag] {
                    Some(entry) => table.insert(tag as u64, &entry),
                    None => table.remove(tag as u64),
                }
                let read = |tag: usize| reader.read::<usize>(tag as u64).map(|read| read.0);
                prop_assert_eq!(read(tag), last[tag]);
                prop_assert!((0..7).all(|tag| read(tag).is_none() || read(tag) == last[tag]));
            }
        }
    }

    #[test]
    fn a_table_that_is_a_quarter_full_has_pushed_out_nothing() {
        let (table, _memory) = SeqlockTable::<FIRST_SLOTS, 8>::create().unwrap();
        let tag = |number: u32| {
            u64::from_le_bytes(*blake3::hash(&number.to_le_bytes()).as_bytes().first_chunk().unwrap())
        };
        (0..1024).for_each(|number| table.insert(tag(number), &number));
        let lost = (0..1024).filter(|&number| table.read::<u32>(tag(number)).is_none()).count();
        assert_eq!(lost, 0);
    }

    #[test]
    fn a_table_that_grows_keeps_its_open_entries_and_revives_none() {
        type Growing = SeqlockTable<65_536, 8, 1024>;
        let (table, memory) = Growing::create().unwrap();
        let (reader, tag) =
            (Growing::open(&memory).unwrap(), |number: u64| number.wrapping_mul(0x2545_F491_4F6C_DD1D) >> 7);
        table.insert(u64::MAX, &"long".repeat(40));
        let (_, seq) = reader.read::<String>(u64::MAX).unwrap();
        for number in 0..20_000 {
            table.insert(tag(number), &number);
            match number % 8 {
                3 => table.close(tag(number)),
                7 => table.remove(tag(number / 2 + 1)),
                _ => {}
            }
            if table.is_crowded() {
                table.grow();
            }
        }
        for number in 0..20_000 {
            let has_ended = number % 8 == 3 || (number % 4 == 0 && (4..=10_000).contains(&number));
            assert_eq!(reader.read(tag(number)).map(|read| read.0), (!has_ended).then_some(number));
        }
        assert!(!reader.is_current(seq) && reader.slot_count() == 65_536);
        assert_eq!(reader.read::<String>(u64::MAX).unwrap().0, "long".repeat(40));
    }

    #[test]
    fn a_long_entry_is_read_until_the_log_has_come_round() {
        let (table, _memory) = SeqlockTable::<64, 8, 64>::create().unwrap();
        let text = |tag: u64| tag.to_string().repeat(100)[..100].to_owned();
        for newest in 0..20 {
            table.insert(newest, &text(newest));
            for tag in 0..=newest {
                let read = table.read::<String>(tag).map(|read| read.0);
                assert_eq!(read, (newest - tag < 4).then(|| text(tag)), "{tag} after {newest}");
            }
        }
        table.insert(19, &"x".repeat(200));
        assert!(table.read::<String>(19).is_none());
    }

    #[test]
    fn no_entry_outlives_the_thread_that_made_its_table() {
        let made = std::thread::spawn(|| {
            let (table, reader) = pair();
            table.insert(1, &"first");
            (reader.read::<String>(1).unwrap().1, table, reader)
        });
        let (seq, _table, reader) = made.join().unwrap();
        assert!(!reader.is_current(seq) && reader.read::<String>(1).is_none());
    }

    #[test]
    fn an_entry_is_never_read_half_written() {
        let (table, reader) = pair();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..50_000u32).for_each(|round| table.insert(2, &[round as u8; 32])));
            while !writer.is_finished() {
                if let Some((bytes, _)) = reader.read::<[u8; 32]>(2) {
                    assert_eq!(bytes, [bytes[0]; 32]);
                }
            }
        });
    }
}
