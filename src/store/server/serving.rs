//! The store as an [`OfferSource`]. A grant or a claim is a use of its value, so it is never revoked.
//!
//! A read may name more than the store's memory holds. So it is answered for what is in memory, or for a few values
//! once they have been loaded, and the reader is told to ask again for the rest.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::{Server, Waiter, gone};
use crate::engine::Context;
use crate::error::{Error, Result};
use crate::id::{OfferId, ReadId};
use crate::layout::Selection;
use crate::progress::Traffic;
use crate::transfer::{Admitted, Asker, LinkId, OfferSource, Remote, Schedule};
use crate::wire::directory::Consumer;
use crate::wire::message::{Ask, ToOwner};

/// One read loads at most this share of the store, or one value.
const LOADS_PER_STORE: u64 = 4;

/// A read that waits for the disk, with one use of each of its values.
pub(super) struct SpilledRead {
    values: Vec<OfferId>,
    loading: usize,
    failures: FxHashMap<OfferId, Error>,
}

impl SpilledRead {
    /// True if that was the last.
    pub fn end_load(&mut self, id: OfferId, result: Result<()>) -> bool {
        self.failures.extend(result.err().map(|error| (id, error)));
        self.loading -= 1;
        self.loading == 0
    }
}

pub(super) struct Serving<'a>(pub &'a mut Server, pub &'a mut Context);

impl OfferSource for Serving<'_> {
    fn schedule(&mut self, asker: Asker, ask: &mut Ask, postponed: &mut Vec<u32>) -> Schedule {
        self.0.count_uses(self.1);
        let Server { table, successors, spilled_reads, .. } = self.0;
        // Only a piece that is a whole key may change its value: several could end up on different ones.
        for (id, _) in ask.pieces.iter_mut().filter(|piece| piece.1 == Selection::All) {
            *id = successors.latest(*id);
        }
        let is_spilled = |id: OfferId| table.is_listed(id) && table.locate(id).is_none();
        let all_spilled = match ask.pieces.iter().filter(|piece| is_spilled(piece.0)).count() {
            0 => return Schedule::Now,
            count => count == ask.pieces.len(),
        };
        let (mut room, mut position) = (table.usage().store_bytes / LOADS_PER_STORE, 0);
        ask.pieces.retain(|&(id, _)| {
            let is_kept =
                if all_spilled { position == 0 || table.len_bytes(id) <= room } else { !is_spilled(id) };
            if is_kept {
                room = room.saturating_sub(table.len_bytes(id));
            } else {
                postponed.push(position);
            }
            position += 1;
            is_kept
        });
        if !all_spilled {
            return Schedule::Now;
        }
        let values: Vec<_> = ask.pieces.iter().map(|piece| piece.0).collect();
        for &id in &values {
            table.acquire(id);
            table.load(id, self.1.now, Waiter::Read(asker.link, asker.read));
        }
        let spilled = SpilledRead { loading: values.len(), values, failures: FxHashMap::default() };
        spilled_reads.insert((asker.link, asker.read), spilled);
        Schedule::Later
    }

    fn end_wait(&mut self, link: LinkId, read: ReadId) {
        let spilled = self.0.spilled_reads.remove(&(link, read));
        spilled.into_iter().flat_map(|spilled| spilled.values).for_each(|id| self.0.table.release(id));
    }

    fn admit(
        &mut self,
        asker: Asker,
        offers: impl Iterator<Item = OfferId>,
    ) -> impl Iterator<Item = Result<Admitted>> {
        let (server, spilled) = (&*self.0, self.0.spilled_reads.get(&(asker.link, asker.read)));
        let offer_table = self.1.connector.offer_table().filter(|_| asker.shares_memory);
        let admit = move |id, view| {
            offer_table.inspect(|offer_table| offer_table.restore(id, &view, server.terms(id)));
            Admitted { view, guard: None }
        };
        offers.map(move |id| match spilled.and_then(|spilled| spilled.failures.get(&id)) {
            Some(failure) => Err(failure.clone()),
            None if server.table.is_listed(id) => server.view(id).map(|view| admit(id, view)),
            None => Err(gone()),
        })
    }

    fn begin_grant(&mut self, id: OfferId, _: Consumer) {
        self.0.table.share(id);
    }

    fn check(&mut self, _: Asker, id: OfferId, _: Traffic) -> Result<()> {
        self.0.table.touch(id);
        Ok(())
    }

    /// A value that a reader has claimed has stayed where it was.
    fn vouches_for(&self, id: OfferId) -> bool {
        self.0.table.locate(id).is_some()
    }

    fn end_holds(&mut self, offers: &[OfferId]) {
        offers.iter().for_each(|&id| self.0.table.release(id));
    }

    fn end_grants(&mut self, offers: &[OfferId], _: Consumer) -> bool {
        offers.iter().for_each(|&id| self.0.table.release(id));
        false
    }

    fn waits_for(&mut self, _: LinkId, mut granted: impl Iterator<Item = OfferId>) -> bool {
        granted.next().is_some()
    }

    fn handle_message(&mut self, from: Remote, message: ToOwner) -> Result<()> {
        let ToOwner::Store(request) = message else { return Ok(()) };
        // A `wait` or a `ttl` counts from here, however long the turn has been.
        self.1.now = Instant::now();
        self.0.handle_request(self.1, from, request)
    }

    fn handle_lost(&mut self, from: Remote, _: &Error) -> bool {
        self.0.leave_queue(from.link, None);
        false
    }
}
