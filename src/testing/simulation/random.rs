//! Choices that the seed makes.

use crate::testing::kernel::random;

pub(super) fn below(limit: u64) -> u64 {
    random() % limit
}

pub(super) fn one_in(count: u64) -> bool {
    below(count) == 0
}

pub(super) fn index(len: usize) -> usize {
    below(len as u64) as usize
}

pub(super) fn pick<T: Copy>(choices: &[T]) -> T {
    choices[index(choices.len())]
}

pub(super) fn any<T: Copy>(choices: impl Iterator<Item = T>) -> Option<T> {
    let choices: Vec<_> = choices.collect();
    (!choices.is_empty()).then(|| pick(&choices))
}

pub(super) fn shuffle<T>(items: &mut [T]) {
    (1..items.len()).for_each(|last| items.swap(last, index(last + 1)));
}
