//! The three steps of a claimed read: a look at the owner's words, the data, and a second look.
//!
//! Each step is a pull of its own, and begins when the last has completed on every rail, since READs that are in flight
//! together may overtake each other. The first look keeps an old answer from touching the targets. The second is the check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::pull::Pull;
use super::words::WORD_BYTES;
use crate::layout::SgList;
use crate::transport::{Completion, unconfirmed};
use crate::wire::permit::{WordArray, WordValue};

/// One READ of the words of a claim, and of those between them.
pub(super) struct Look {
    array: WordArray,
    expected: Vec<WordValue>,
    /// The position of the first word in `seen`.
    first: u16,
    /// Zero where no READ has landed.
    seen: Vec<u64>,
    stands: Arc<AtomicBool>,
}

impl Look {
    /// `stands` is set if the read ends with nothing in its targets that the owner has to vouch for.
    pub fn new(array: WordArray, expected: Vec<WordValue>, stands: Arc<AtomicBool>) -> Self {
        let positions = || expected.iter().map(|word| word.position);
        let (first, last) = (positions().min().unwrap_or(0), positions().max().unwrap_or(0));
        Self { array, expected, first, seen: vec![0; usize::from(last - first) + 1], stands }
    }

    fn has_matched(&self) -> bool {
        self.expected.iter().all(|word| self.seen[usize::from(word.position - self.first)] == word.value)
    }

    /// The pull owns the look as part of its `step`, and so the memory that it fills.
    fn pull(mut self, completion: Arc<Completion>, step: impl FnOnce(Self) -> Step) -> Pull {
        self.seen.fill(0);
        let len_bytes = self.seen.len() as u64 * WORD_BYTES;
        let address = self.array.address.wrapping_add(u64::from(self.first) * WORD_BYTES);
        let target = SgList::contiguous(self.seen.as_mut_ptr().expose_provenance() as u64, len_bytes);
        let source = (SgList::contiguous(address, len_bytes), self.array.table.clone());
        Pull::of_look(source, target, step(self), completion)
    }

    /// The first step of reading `data`.
    pub fn before(self, data: Pull) -> Pull {
        self.pull(Arc::clone(&data.completion), |look| Step::Before(look, Box::new(data)))
    }
}

/// What a pull is to its claimed read.
pub(super) enum Step {
    Before(Look, Box<Pull>),
    Data(Look),
    After(Look),
}

impl Step {
    pub fn is_look(&self) -> bool {
        !matches!(self, Self::Data(_))
    }

    /// The pull that follows this step's, which has ended.
    pub fn next(self, completion: &Arc<Completion>) -> Option<Pull> {
        match self {
            Self::Before(look, data) if look.has_matched() => {
                return Some(Pull { step: Some(Self::Data(look)), ..*data });
            }
            Self::Before(look, mut data) => {
                data.fail(0..data.targets.len(), &unconfirmed(), false);
                completion.settle(data.targets.len());
                look.stands.store(true, Ordering::Release);
            }
            Self::Data(look) => return Some(look.pull(Arc::clone(completion), Self::After)),
            Self::After(look) => look.stands.store(look.has_matched(), Ordering::Release),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::memory::View;
    use crate::transport::{Landed, Target};
    use crate::{DType, ErrorKind};

    /// Runs a read whose looks see these words from position 3 on. Returns its steps, `stands` and its end.
    fn read(mut looks: &[[u64; 3]]) -> (usize, bool, Landed) {
        let (fire, fired) = mpsc::channel();
        let completion = Completion::new(8, move |landed| fire.send(landed).unwrap());
        let view = View::from_bytes([0; 8], DType::U8, &[8]).unwrap();
        let target = Target { index: 0, sg_list: view.layout().sg_list(), view, locator: None };
        let expected = [(5, 55), (3, 33)].map(|(position, value)| WordValue { position, value });
        let stands = Arc::new(AtomicBool::new(false));
        let look = Look::new(WordArray::default(), expected.into(), Arc::clone(&stands));
        let (mut next, mut steps) = (Some(look.before(Pull::new(vec![target], Arc::clone(&completion)))), 0);
        while let Some(mut step) = next.and_then(|pull| pull.step) {
            match &mut step {
                Step::Data(_) => completion.settle(8),
                Step::Before(look, _) | Step::After(look) => {
                    looks.split_off_first().inspect(|words| look.seen.copy_from_slice(*words));
                }
            }
            (next, steps) = (step.next(&completion), steps + 1);
        }
        drop(completion);
        (steps, stands.load(Ordering::Acquire), fired.recv().unwrap())
    }

    #[test]
    fn a_read_stands_if_both_looks_find_its_own_words_unchanged() {
        assert_eq!(read(&[[33, 1, 55], [33, 2, 55]]), (3, true, Ok(Default::default())));
    }

    #[test]
    fn a_first_look_that_differs_or_fails_reads_no_data() {
        for looks in [&[[33, 1, 0]][..], &[]] {
            let (steps, stands, landed) = read(looks);
            assert_eq!((steps, stands), (1, true));
            assert_eq!(landed.unwrap().failures[0].error.kind(), ErrorKind::Unavailable);
        }
    }

    #[test]
    fn a_second_look_that_differs_or_fails_leaves_the_check_to_the_owner() {
        for looks in [&[[33, 1, 55], [7, 1, 55]][..], &[[33, 1, 55]]] {
            assert_eq!(read(looks), (3, false, Ok(Default::default())));
        }
    }
}
