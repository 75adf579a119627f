//! What a reader tells an owner without a message: the offers that it is copying, and those that it has read.
//!
//! Each link has a page of these words, which the reader writes. They are hazard pointers. The reader sets one and
//! then looks at the offer's entry, and the owner closes the entry and then looks at the words. With a full fence on
//! each side, one of them sees the other. A wrong word can only make the owner wait, as a slow reader would.

use std::ops::Range;
use std::sync::atomic::Ordering;

use crate::error::Result;
use crate::id::OfferId;
use crate::memory::words::{AtomicU64, WordCount, Words, capacity, fence};
use crate::os::Fd;

pub(super) const HAZARDS_MAX: usize = capacity(4096);
const USES_MAX: u64 = capacity(4096) as u64;

/// The words of a page. The first says from where on all hazards are unset.
const LEN: usize = 0;
const READ_BYTES: usize = 1;
const USES_WRITTEN: usize = 2;
/// The only word that the owner writes.
const USES_TAKEN: usize = 3;
/// Each is an offer's id and one, or else zero.
const HAZARDS: Range<usize> = 4..4 + HAZARDS_MAX;
/// A ring of the offers that have been read, of those whose owner evicts by use.
const USES: Range<usize> = HAZARDS.end..HAZARDS.end + USES_MAX as usize;

#[derive(Debug)]
pub(super) struct HazardPage(Words<Self>);

impl WordCount for HazardPage {
    const WORD_COUNT: usize = USES.end;
}

impl HazardPage {
    /// The owner's side, and the descriptor for the reader's.
    pub fn create() -> Result<(Self, Fd)> {
        Words::create().map(|(words, memory)| (Self(words), memory))
    }

    pub fn open(memory: &Fd) -> Result<Self> {
        Words::open(memory, true).map(Self)
    }

    fn words(&self) -> &[AtomicU64] {
        self.0.all()
    }

    /// The ring, and the counts of the uses written and taken.
    fn uses(&self) -> (&[AtomicU64], &AtomicU64, &AtomicU64) {
        (&self.words()[USES], &self.words()[USES_WRITTEN], &self.words()[USES_TAKEN])
    }

    /// Sets the hazards from `first` on. `len` is where the last that is set then ends.
    pub fn set(&self, first: usize, offers: impl Iterator<Item = OfferId>, len: usize) {
        for (word, offer) in self.words()[HAZARDS][first..].iter().zip(offers) {
            word.store(offer.0.wrapping_add(1), Ordering::Relaxed);
        }
        self.words()[LEN].store(len as u64, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// An owner that finds one unset may then write the memory, after all that this thread has read of it.
    pub fn unset(&self, range: Range<usize>, len: usize) {
        fence(Ordering::Release);
        self.words()[HAZARDS][range].iter().for_each(|word| word.store(0, Ordering::Relaxed));
        self.words()[LEN].store(len as u64, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// The offers that are being copied. A full fence must precede it, and an acquiring one follow.
    pub fn offers(&self) -> impl Iterator<Item = OfferId> {
        let set = self.words()[HAZARDS].iter().take(self.words()[LEN].load(Ordering::Relaxed) as usize);
        set.filter_map(|word| word.load(Ordering::Relaxed).checked_sub(1)).map(OfferId)
    }

    pub fn count_read(&self, len_bytes: u64) {
        self.words()[READ_BYTES].store(self.read_bytes().wrapping_add(len_bytes), Ordering::Relaxed);
    }

    pub fn read_bytes(&self) -> u64 {
        self.words()[READ_BYTES].load(Ordering::Relaxed)
    }

    /// False if the owner has yet to take the earlier ones.
    pub fn add_use(&self, offer: OfferId) -> bool {
        let (uses, uses_written, uses_taken) = self.uses();
        let written = uses_written.load(Ordering::Relaxed);
        let has_room = written.wrapping_sub(uses_taken.load(Ordering::Acquire)) < USES_MAX;
        if has_room {
            uses[(written % USES_MAX) as usize].store(offer.0, Ordering::Relaxed);
            uses_written.store(written.wrapping_add(1), Ordering::Release);
        }
        has_room
    }

    /// Oldest first.
    pub fn take_uses(&self, mut each: impl FnMut(OfferId)) {
        let (uses, uses_written, uses_taken) = self.uses();
        let (taken, written) = (uses_taken.load(Ordering::Relaxed), uses_written.load(Ordering::Acquire));
        if taken != written {
            for position in (0..written.wrapping_sub(taken).min(USES_MAX)).map(|n| taken.wrapping_add(n)) {
                each(OfferId(uses[(position % USES_MAX) as usize].load(Ordering::Relaxed)));
            }
            uses_taken.store(written, Ordering::Release);
        }
    }
}
