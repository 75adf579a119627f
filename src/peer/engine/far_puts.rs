//! Puts whose node the leader chooses by `require` and `prefer`, or for their `copies`.
//!
//! A peer maps only its home's store. Any other reads the views, like one on another machine.

use std::time::Instant;

use super::Engine;
use crate::error::{Error, Result, ensure};
use crate::id::{OpId, PeerId};
use crate::placement::{Demand, StoreDemand};
use crate::wire::directory::{ClusterRequest, Contact, Share};

impl Engine {
    pub(super) fn place_put(&mut self, op: OpId) {
        let Some(put) = self.ops.put(op) else { return };
        let store = StoreDemand {
            len_bytes: put.sizes().fold(0, u64::saturating_add),
            largest_bytes: put.sizes().max().unwrap_or(0),
            near: self.places.home,
        };
        let (require, prefer, wait) =
            (put.options.require.clone(), put.options.prefer.clone(), put.options.wait);
        let count = put.options.copies;
        let demand = Box::new(Demand { require, prefer, count, store: Some(store), ..Demand::default() });
        put.placing_since = Some(Instant::now());
        self.ask_cluster(ClusterRequest::Place { op, demand, wait });
    }

    pub(super) fn handle_put_placed(&mut self, op: OpId, shares: Result<Vec<Share>>) {
        let Some(put) = self.ops.put(op) else { return };
        let Some(since) = put.placing_since.take() else { return };
        put.options.wait = put.options.wait.saturating_sub(since.elapsed());
        let copies = put.options.copies as usize;
        let stores = shares.and_then(|shares| {
            let stores: Vec<_> = shares.into_iter().filter_map(|share| share.store).collect();
            ensure!(stores.len() == copies, Unavailable, "a chosen node has left");
            Ok(stores)
        });
        match stores {
            Ok(stores) if copies > 1 => self.start_copies(op, stores),
            Ok(mut stores) => self.direct_put(op, stores.remove(0)),
            Err(error) => {
                self.ask_cluster(ClusterRequest::Release { reservation: op, op: None });
                self.fail_unvetted(op, &error);
            }
        }
    }

    pub(super) fn direct_put(&mut self, op: OpId, store: Contact) {
        if self.store.contact.as_ref().is_none_or(|own| own.peer != store.peer) {
            self.places.far_puts.insert(op, store);
        }
        self.vet_put(op);
    }

    /// The store of a put, unless that is the home's.
    pub(super) fn far_store(&self, op: OpId) -> Option<&Contact> {
        self.places.far_puts.get(&op)
    }

    /// Oldest first.
    pub(super) fn far_puts_at(&self, store: PeerId) -> Vec<OpId> {
        self.places
            .far_puts
            .iter()
            .filter_map(|(&op, contact)| (contact.peer == store).then_some(op))
            .collect()
    }

    /// The other stores for which a put waits.
    pub(super) fn awaited_far_stores(&mut self) -> Vec<PeerId> {
        self.places.far_puts.retain(|&op, _| self.ops.work(op).is_some());
        let mut stores: Vec<_> = self.places.far_puts.values().map(|store| store.peer).collect();
        stores.sort_unstable();
        stores.dedup();
        stores
    }

    pub(super) fn fail_far_puts(&mut self, store: PeerId, error: &Error) {
        self.far_puts_at(store).into_iter().for_each(|op| self.fail_put(op, error));
    }
}
