//! Reads of stored values that have been replaced, or are on disk.
//!
//! A read may name more than the store's memory holds. So it is answered for what is in memory, or
//! for a few values once they have been loaded, and the reader is told to ask again for the rest.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Engine;
use super::keeper::Waiter;
use crate::error::{Error, Result};
use crate::id::{OfferId, ReadId};
use crate::layout::Selection;
use crate::wire::message::{Ask, ToReader};

/// One read loads at most this share of the store, or one value.
const LOADS_PER_STORE: u64 = 4;

/// A read that waits for the disk, with one use of each of its values.
pub(super) struct Parked {
    ask: Ask,
    loading: usize,
    failures: FxHashMap<OfferId, Error>,
}

impl Engine {
    /// Returns what is left of the read, if that can be answered now.
    pub(super) fn park_if_spilled(&mut self, token: u64, mut ask: Ask) -> Option<Ask> {
        let Some(keeper) = &mut self.keeper else { return Some(ask) };
        // Only a piece that is a whole key may change its value: several could end up on different ones.
        for (id, _) in ask.pieces.iter_mut().filter(|piece| piece.1 == Selection::All) {
            *id = keeper.successors.latest(*id);
        }
        let store = &keeper.store;
        let spilled = |id: OfferId| store.is_listed(id) && store.locate(id).is_none();
        let all_spilled = match ask.pieces.iter().filter(|piece| spilled(piece.0)).count() {
            0 => return Some(ask),
            count => count == ask.pieces.len(),
        };
        let (mut room, mut postponed, mut index) =
            (store.usage().store_bytes / LOADS_PER_STORE, Vec::new(), 0);
        ask.pieces.retain(|&(id, _)| {
            let kept = if all_spilled { index == 0 || store.len_bytes(id) <= room } else { !spilled(id) };
            if kept {
                room = room.saturating_sub(store.len_bytes(id));
            } else {
                postponed.push(index);
            }
            index += 1;
            kept
        });
        let (read, mut ready) = (ask.read, None);
        if all_spilled {
            for &(id, _) in &ask.pieces {
                keeper.store.acquire(id);
                keeper.store.load(id, Instant::now(), Waiter::Ask(token, read));
            }
            keeper.parked.insert(
                (token, read),
                Parked { loading: ask.pieces.len(), ask, failures: FxHashMap::default() },
            );
        } else {
            ready = Some(ask);
        }
        if !postponed.is_empty() {
            self.tell_reader(token, &ToReader::Postponed { read, pieces: postponed });
        }
        ready
    }

    pub(super) fn handle_loaded_for(&mut self, token: u64, read: ReadId, id: OfferId, result: Result<()>) {
        let Some(parked) = self.keeper().parked.get_mut(&(token, read)) else { return };
        parked.failures.extend(result.err().map(|error| (id, error)));
        parked.loading -= 1;
        if parked.loading > 0 {
            return;
        }
        let Parked { ask, failures, .. } = self.keeper().parked.remove(&(token, read)).expect("just found");
        let answered = self.answer_ask(token, &ask, &failures);
        ask.pieces.iter().for_each(|piece| self.keeper().store.release(piece.0));
        if let Err(error) = answered {
            self.lose_reader(token, &error);
        }
    }

    /// Drops one parked read of a link, or all.
    pub(super) fn unpark(&mut self, token: u64, read: Option<ReadId>) {
        let Some(keeper) = &mut self.keeper else { return };
        for (_, parked) in
            keeper.parked.extract_if(|key, _| key.0 == token && read.is_none_or(|read| read == key.1))
        {
            parked.ask.pieces.iter().for_each(|piece| keeper.store.release(piece.0));
        }
    }

    pub(super) fn parked_reads(&self, token: u64) -> impl Iterator<Item = ReadId> {
        self.keeper
            .iter()
            .flat_map(|keeper| keeper.parked.keys())
            .filter(move |key| key.0 == token)
            .map(|key| key.1)
    }
}
