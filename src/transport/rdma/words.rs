//! The registered words by which an owner's NICs tell readers whether their permits stand.
//!
//! A word has its value for as long as its [`Word`] lives, and never again. `permits` is the reader's side.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex};

use super::buffer::whole_pages;
use super::registrar::{KeyLookup, MemoryKeys, Registrar, has_few_requests};
use crate::error::Result;
use crate::memory::View;
use crate::os::{self, thread::lock};
use crate::wire::permit::{WordArray, WordValue};
use crate::wire::regions::Table;

const WORDS_MAX: u16 = 16_384;
pub(super) const WORD_BYTES: u64 = size_of::<u64>() as u64;
/// A NIC may read a word in parts. Values this far apart do not mix into an earlier one, and since the step is twice
/// an odd number, they stay odd and repeat only after 2^63.
const VALUE_STEP: u64 = 0x9E37_79B9_7F4A_7C16;

struct Vacancies {
    /// The lowest goes first, so that the words of a batch lie close together.
    freed: BinaryHeap<Reverse<u16>>,
    unused: std::ops::Range<u16>,
    last_value: u64,
}

struct Array {
    view: View,
    address: u64,
    vacancies: Mutex<Vacancies>,
}

impl Array {
    fn new() -> Result<Arc<Self>> {
        let (address, view) = whole_pages(u64::from(WORDS_MAX) * WORD_BYTES)?;
        let vacancies =
            Vacancies { freed: BinaryHeap::new(), unused: 0..WORDS_MAX, last_value: os::random_u64()? | 1 };
        Ok(Arc::new(Self { view, address, vacancies: Mutex::new(vacancies) }))
    }

    fn word(&self, position: u16) -> &AtomicU64 {
        assert!(position < WORDS_MAX);
        let address = self.address + u64::from(position) * WORD_BYTES;
        // SAFETY: it is an aligned word of the pages that `view` owns, which this process reaches only here.
        unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(address as usize)) }
    }

    fn take(self: &Arc<Self>) -> Option<Word> {
        let Vacancies { freed, unused, last_value } = &mut *lock(&self.vacancies);
        let position = freed.pop().map(|lowest| lowest.0).or_else(|| unused.next())?;
        *last_value = last_value.wrapping_add(VALUE_STEP);
        self.word(position).store(*last_value, Ordering::SeqCst);
        Some(Word { array: Arc::clone(self), value: WordValue { position, value: *last_value } })
    }
}

/// Dropping it ends every permit that names it.
pub(crate) struct Word {
    array: Arc<Array>,
    value: WordValue,
}

impl Word {
    pub fn value(&self) -> WordValue {
        self.value
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        self.array.word(self.value.position).store(0, Ordering::SeqCst);
        // Whoever writes the offer's memory next does so after this.
        fence(Ordering::SeqCst);
        lock(&self.array.vacancies).freed.push(Reverse(self.value.position));
    }
}

/// How NICs reach the words, and each of some views.
pub(crate) struct Reach {
    pub words: WordArray,
    /// `None` for a view that is not registered.
    pub tables: Vec<Option<Table>>,
}

/// One for all of an owner's readers. The words are registered when the first permit needs them.
pub(crate) struct Words {
    array: Arc<Array>,
    registrar: Arc<Registrar>,
}

impl Words {
    pub(super) fn new(registrar: &Arc<Registrar>) -> Result<Self> {
        Ok(Self { array: Array::new()?, registrar: Arc::clone(registrar) })
    }

    /// A word for the offer of this view, if one is free and NICs would read the view in place.
    pub fn take(&self, view: &View) -> Option<Word> {
        let is_readable = view.device().is_host() && has_few_requests(&view.layout().sg_list());
        is_readable.then(|| self.array.take())?
    }

    /// How these views are reached, if that needs no registration. Otherwise `later` may hear it.
    pub fn reach(&self, views: &[View], mut later: impl FnMut(Reach) + Send + 'static) -> Option<Reach> {
        let (address, count) = (self.array.address, views.len());
        let reach = move |keys: MemoryKeys| {
            let table = |piece| keys.of(piece).ok().flatten().cloned();
            let words = WordArray { address, table: table(0)? };
            Some(Reach { words, tables: (1..=count).map(table).collect() })
        };
        let report = move |keys: Option<MemoryKeys>| {
            keys.and_then(reach).map(&mut later);
            true
        };
        self.registrar.resolve(KeyLookup::for_permits(&self.array.view, views), report).and_then(reach)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_loses_its_value_for_good_when_it_is_dropped() {
        let array = Array::new().unwrap();
        let load = |word: WordValue| array.word(word.position).load(Ordering::SeqCst);
        let first = array.take().unwrap();
        let old = first.value();
        assert_eq!(load(old), old.value);
        drop(first);
        assert_eq!(load(old), 0);
        let second = array.take().unwrap();
        assert_eq!(second.value().position, old.position);
        assert!(![0, old.value].contains(&load(old)));
    }

    #[test]
    fn words_run_out_and_the_lowest_that_was_freed_returns_first() {
        let array = Array::new().unwrap();
        let mut words: Vec<_> = std::iter::from_fn(|| array.take()).collect();
        assert_eq!(words.len(), usize::from(WORDS_MAX));
        drop([words.swap_remove(9), words.swap_remove(4)]);
        assert_eq!(array.take().unwrap().value().position, 4);
    }
}
