//! Puts with several copies. Those of one key are listed in one step, once every store has its own.
//!
//! So a reader sees the old value or the new one, and of two writers, one wins with all its copies.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{Directory, Removal};
use crate::error::{Error, error};
use crate::id::{OpId, PeerId};
use crate::limits::RECORDS_MAX;
use crate::wire::directory::{CopyOrigin, Listing, ListingReason, Reply};

/// One put, from the choice of its stores until its writer releases it.
#[derive(Debug)]
struct CopySet {
    copies: usize,
    /// By the index of the key: the copies that are there, or why there will not be enough.
    keys: BTreeMap<u32, Result<Vec<(PeerId, Listing)>, Error>>,
}

#[derive(Debug, Default)]
pub(super) struct CopySets(BTreeMap<(PeerId, OpId), CopySet>);

fn given_up() -> Error {
    error!(Unavailable, "its writer has given up, or has lost the leader")
}

fn refusal((store, listing): (PeerId, Listing), error: &Error) -> (PeerId, Reply) {
    (store, Reply::Announced { results: vec![(listing.offer, Err(error.clone()))], stamp: 0 })
}

impl Directory {
    /// Past the limit, the put's copies are refused as they come.
    pub(super) fn open_copy_set(&mut self, put: (PeerId, OpId), copies: usize) {
        if self.copy_sets.0.len() < RECORDS_MAX {
            self.copy_sets.0.insert(put, CopySet { copies, keys: BTreeMap::new() });
        }
    }

    pub(super) fn add_copy(&mut self, store: PeerId, listing: Listing, origin: CopyOrigin) {
        let Some(copy_set) = self.copy_sets.0.get_mut(&(origin.writer, origin.op)) else {
            return self.outbox.push_back(refusal((store, listing), &given_up()));
        };
        let copies = match copy_set.keys.entry(origin.index).or_insert_with(|| Ok(Vec::new())) {
            Ok(copies) => copies,
            Err(error) => return self.outbox.push_back(refusal((store, listing), error)),
        };
        copies.push((store, listing));
        if copies.len() < copy_set.copies {
            return;
        }
        let copies = copy_set.keys.remove(&origin.index).and_then(Result::ok).unwrap_or_default();
        let mut removal = Removal::by(copies.iter().map(|copy| copy.0));
        let mut copies = copies.into_iter();
        let mut reason = if origin.replace { ListingReason::Replacing } else { ListingReason::New };
        while let Some((store, listing)) = copies.next() {
            let listing = Listing { reason, ..listing };
            let listed = self.list(store, &listing, &mut removal);
            let answer = self.answer_listings(store, vec![(listing.offer, listed.clone())]);
            self.conclude(std::mem::take(&mut removal), Some((store, answer)));
            match listed {
                Ok(stamp) => reason = ListingReason::Kept(stamp),
                Err(error) => return self.refuse_copies(copies, &error),
            }
        }
    }

    /// One copy of a key has failed, and so do the others.
    pub(super) fn abort_copies(&mut self, put: (PeerId, OpId), index: u32, error: Error) {
        let Some(copy_set) = self.copy_sets.0.get_mut(&put) else { return };
        if let Some(Ok(copies)) = copy_set.keys.insert(index, Err(error.shortened())) {
            self.refuse_copies(copies, &error);
        }
    }

    pub(super) fn close_copy_sets(&mut self, writer: PeerId, ops: RangeInclusive<OpId>) {
        let puts = (writer, *ops.start())..=(writer, *ops.end());
        let closed: Vec<_> = self.copy_sets.0.extract_if(puts, |_, _| true).collect();
        for (_, copy_set) in closed {
            self.refuse_copies(copy_set.keys.into_values().flatten().flatten(), &given_up());
        }
    }

    /// A store has lost its connection, and has failed the copies that it had announced.
    pub(super) fn drop_copies(&mut self, store: PeerId) {
        let keys = self.copy_sets.0.iter().flat_map(|(&put, copy_set)| {
            let has_one = |copies: &Vec<(PeerId, Listing)>| copies.iter().any(|copy| copy.0 == store);
            let keys = copy_set.keys.iter().filter(move |(_, copies)| copies.as_ref().is_ok_and(has_one));
            keys.map(move |(&index, _)| (put, index))
        });
        for (put, index) in keys.collect::<Vec<_>>() {
            self.abort_copies(put, index, error!(Unavailable, "the node of one of its copies has left"));
        }
    }

    fn refuse_copies(&mut self, copies: impl IntoIterator<Item = (PeerId, Listing)>, error: &Error) {
        self.outbox.extend(copies.into_iter().map(|copy| refusal(copy, error)));
    }
}
