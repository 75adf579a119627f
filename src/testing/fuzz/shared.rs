//! Rings and seqlock tables into which the other end writes whatever it likes.

use super::{FuzzRng, cases};
use crate::link::Rings;
use crate::memory::{Mapping, SeqlockTable};
use crate::os::Fd;
use crate::wire::directory::WholeOffer;
use crate::wire::group::Message;

/// All of a memfd, as the other end has it.
pub struct SharedWords(Mapping);

impl SharedWords {
    pub fn on(memory: &Fd) -> Self {
        Self(Mapping::sparse(memory, rustix::fs::fstat(memory).unwrap().st_size as u64, true).unwrap())
    }

    fn word(&self, index: usize) -> *mut u64 {
        assert!(index < self.words());
        (self.0.address() as *mut u64).wrapping_add(index)
    }

    pub fn words(&self) -> usize {
        self.0.len_bytes() as usize / 8
    }

    pub fn read(&self, index: usize) -> u64 {
        // SAFETY: the word lies in the mapping.
        unsafe { self.word(index).read_volatile() }
    }

    /// Changes one word a little or altogether.
    pub fn mutate(&self, rng: &mut FuzzRng, index: usize) {
        let old = self.read(index);
        let (any, flipped) = (rng.number(), old ^ 1 << rng.below(64));
        let choices = [any, flipped, old.wrapping_add(64 << rng.below(16)), old.wrapping_sub(64)];
        // SAFETY: the word lies in the mapping.
        unsafe { self.word(index).write_volatile(rng.pick(&choices)) };
    }
}

#[test]
fn a_ring_of_messages_never_leads_outside_itself() {
    const CONTROL_WORDS: usize = 4096 / 8;
    cases(300, |rng| {
        let (mut writer, memory) = Rings::create().unwrap();
        let (mut reader, words) = (Rings::open(&memory).unwrap(), SharedWords::on(&memory));
        let mut first_payload = None;
        for _ in 0..40 {
            let _ = writer.write(&rng.any::<Message>(), rng.pick(&[0, 8, 5000, 16 << 10]), |_| ());
            if rng.one_in(8) {
                // The counters, or the start of a line, where records have their lengths.
                let written: Vec<_> =
                    (CONTROL_WORDS..words.words()).step_by(8).filter(|&at| words.read(at) != 0).collect();
                let index =
                    if rng.one_in(3) || written.is_empty() { rng.below(6) * 16 } else { rng.pick(&written) };
                words.mutate(rng, index);
            }
            if let Ok(Some((_, payload))) = reader.take::<Message>() {
                // A mapping starts on a huge page.
                let start = *first_payload.get_or_insert(payload.address) & !((2 << 20) - 1);
                let ring = start + 4096..=start + 4096 + (64 << 10);
                let end = payload.address + payload.len_bytes;
                assert!(ring.contains(&payload.address) && ring.contains(&end));
            }
        }
    });
}

#[test]
fn a_damaged_seqlock_table_gives_no_entry_or_one_that_can_be_removed() {
    cases(2000, |rng| {
        let (table, memory) = SeqlockTable::<4, 32>::create().unwrap();
        let (reader, words) = (SeqlockTable::<4, 32>::open(&memory).unwrap(), SharedWords::on(&memory));
        table.insert(1, &rng.any::<WholeOffer>());
        let index = rng.below(words.words());
        words.mutate(rng, index);
        if let Some((_, seq)) = reader.read::<WholeOffer>(1) {
            assert!(reader.is_current(seq));
            table.remove(1);
            assert!(!reader.is_current(seq));
        }
    });
}
