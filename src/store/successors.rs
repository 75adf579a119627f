//! Which value has replaced which.
//!
//! A key that is replaced faster than a reader gets from the directory to the store would never be
//! read. So a request for all of a replaced value is answered with the value that took its place.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::id::OfferId;

const REMEMBERED_MAX: usize = 1 << 14;

#[derive(Debug, Default)]
pub(crate) struct Successors {
    next: FxHashMap<OfferId, OfferId>,
    order: VecDeque<OfferId>,
}

impl Successors {
    /// Both are the whole tensor of one key, version, dtype and shape.
    pub fn insert(&mut self, old: OfferId, new: OfferId) {
        self.next.insert(old, new);
        self.order.push_back(old);
        if self.order.len() > REMEMBERED_MAX {
            self.order.pop_front().map(|oldest| self.next.remove(&oldest));
        }
    }

    /// It ends even if the leader has named a cycle.
    pub fn latest(&self, id: OfferId) -> OfferId {
        let chain = std::iter::successors(Some(id), |id| self.next.get(id).copied());
        chain.take(REMEMBERED_MAX + 1).last().unwrap_or(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_leads_to_its_end_until_it_is_forgotten() {
        let (mut successors, last) = (Successors::default(), REMEMBERED_MAX as u64 + 1);
        (0..last).for_each(|id| successors.insert(OfferId(id), OfferId(id + 1)));
        assert_eq!([0, 1, last].map(|id| successors.latest(OfferId(id)).0), [0, last, last]);
    }
}
