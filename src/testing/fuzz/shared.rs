//! Rings and boards into which the other end writes whatever it likes.

use super::{Dice, cases};
use crate::link::Rings;
use crate::memory::{Mapping, SeqlockTable};
use crate::os::Fd;
use crate::wire::directory::IndexEntry;
use crate::wire::group::Message;

/// All of a memfd, as the other end has it.
pub struct Scribble(Mapping);

impl Scribble {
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
    pub fn spoil(&self, dice: &mut Dice, index: usize) {
        let old = self.read(index);
        let choices = [
            dice.number(),
            old ^ 1 << dice.below(64),
            old.wrapping_add(64 << dice.below(16)),
            old.wrapping_sub(64),
        ];
        // SAFETY: the word lies in the mapping.
        unsafe { self.word(index).write_volatile(dice.pick(&choices)) };
    }
}

#[test]
fn a_ring_of_messages_never_leads_outside_itself() {
    const CONTROL_WORDS: usize = 4096 / 8;
    cases(300, |dice| {
        let (mut writer, memory) = Rings::create().unwrap();
        let (mut reader, scribble) = (Rings::open(&memory).unwrap(), Scribble::on(&memory));
        let mut first_payload = None;
        for _ in 0..40 {
            let _ = writer.write(&dice.any::<Message>(), dice.pick(&[0, 8, 5000, 16 << 10]), |_| ());
            if dice.one_in(8) {
                // The counters, or the start of a line, where records have their lengths.
                let written: Vec<_> = (CONTROL_WORDS..scribble.words())
                    .step_by(8)
                    .filter(|&at| scribble.read(at) != 0)
                    .collect();
                let index = if dice.one_in(3) || written.is_empty() {
                    dice.below(6) * 16
                } else {
                    dice.pick(&written)
                };
                scribble.spoil(dice, index);
            }
            if let Ok(Some((_, payload))) = reader.take::<Message>() {
                // A mapping starts on a huge page.
                let start = *first_payload.get_or_insert(payload.address) & !((2 << 20) - 1);
                let ring = start + 4096..=start + 4096 + (64 << 10);
                assert!(
                    ring.contains(&payload.address) && ring.contains(&(payload.address + payload.len_bytes))
                );
            }
        }
    });
}

#[test]
fn a_damaged_board_gives_no_notice_or_one_that_can_be_taken_down() {
    cases(2000, |dice| {
        let (board, memory) = SeqlockTable::<4, 32>::create().unwrap();
        let (reader, scribble) = (SeqlockTable::<4, 32>::open(&memory).unwrap(), Scribble::on(&memory));
        board.insert(1, &dice.any::<IndexEntry>());
        let index = dice.below(scribble.words());
        scribble.spoil(dice, index);
        if let Some((_, stamp)) = reader.read::<IndexEntry>(1) {
            assert!(reader.is_current(stamp));
            board.remove(1);
            assert!(!reader.is_current(stamp));
        }
    });
}
