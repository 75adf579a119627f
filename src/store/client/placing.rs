//! What a put asks of the leader before any byte moves: which stores to use, and whether its keys exist.
//!
//! The leader chooses by `require` and `prefer`, or for `copies`. It lists the copies of a key together, and is told
//! of one that fails, so that the others do not wait for it. A key ends when it has ended in all of them.

use std::ops::Range;

use super::put::{Copies, Put, Stage};
use super::{Client, IfExists, PutOptions};
use crate::engine::Context;
use crate::error::{Error, Result, ensure};
use crate::id::OpId;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::placement::{Demand, StoreDemand};
use crate::progress::KeyId;
use crate::wire::directory::{ClusterRequest, Contact, Request, Share};
use crate::wire::transport::Transports;

/// Withdraws a put's request for a store, and closes its set of copies at the leader.
pub(super) fn release_placement(cx: &mut Context, op: OpId) {
    cx.session.push_cluster(ClusterRequest::Release { reservation: op, op: None });
}

impl Client {
    pub fn start(&mut self, cx: &mut Context, op: OpId, put: Put) {
        // Slots and pins that the caller has dropped make room for this.
        self.release_dropped();
        let put = self.puts.entry(op).or_insert(put);
        let PutOptions { require, prefer, copies: count, wait, .. } = &put.options;
        if require.is_empty() && prefer.is_empty() && *count == 1 {
            return self.check_keys(cx, op);
        }
        let sizes = || put.items.iter().map(|item| item.len_bytes);
        let store = Some(StoreDemand {
            len_bytes: sizes().fold(0, u64::saturating_add),
            largest_bytes: sizes().max().unwrap_or(0),
            near: cx.session.home(),
        });
        let (require, prefer) = (require.clone(), prefer.clone());
        let demand = Demand { require, prefer, count: *count, store, ..Demand::default() };
        cx.session.push_cluster(ClusterRequest::Place { op, demand: Box::new(demand), wait: *wait });
        put.placing_since = Some(cx.now);
    }

    pub fn handle_placed(&mut self, cx: &mut Context, op: OpId, shares: Result<Vec<Share>>) {
        let Some(put) = self.puts.get_mut(&op) else { return };
        let Some(since) = put.placing_since.take() else { return };
        put.options.wait = put.options.wait.saturating_sub(cx.now - since);
        let stores = shares.and_then(|shares| {
            let stores: Vec<_> = shares.into_iter().filter_map(|share| share.store).collect();
            ensure!(stores.len() == put.options.copies as usize, Unavailable, "a chosen node has left");
            Ok(stores)
        });
        match stores {
            Ok(stores) if stores.len() > 1 => self.replicate(cx, op, stores),
            Ok(mut stores) => self.aim(cx, op, stores.remove(0)),
            Err(error) => {
                release_placement(cx, op);
                self.fail_at_leader(cx, op, &error);
            }
        }
    }

    fn replicate(&mut self, cx: &mut Context, op: OpId, stores: Vec<Contact>) {
        let put = self.puts.get_mut(&op).expect("the caller has seen it");
        let ops: Vec<_> = stores.iter().map(|_| cx.ops.spare_id()).collect();
        let copy = |&id: &OpId| {
            let mut copy = Put::new(put.items.clone(), put.options.clone(), put.in_place);
            copy.copy_of = Some(op);
            (id, copy)
        };
        let copies: Vec<_> = ops.iter().map(copy).collect();
        put.items.iter_mut().for_each(|item| item.stage = Stage::Replicating);
        put.copies = Copies { ops: ops.clone(), keys: vec![(ops.len(), None); put.items.len()] };
        self.puts.extend(copies);
        ops.into_iter().zip(stores).for_each(|(copy, store)| self.aim(cx, copy, store));
    }

    /// A key has ended in one of the copies of `op`.
    pub(super) fn end_copy(&mut self, cx: &mut Context, (op, index): KeyId, result: Result<Transports>) {
        let Some(put) = self.puts.get_mut(&op) else { return };
        let (left, failure) = &mut put.copies.keys[index as usize];
        *left -= 1;
        match result {
            Ok(transports) => put.transports = put.transports.union(transports),
            Err(error) if failure.is_none() => {
                *failure = Some(error.clone());
                cx.session.push(Request::AbortCopies { op, index, error });
            }
            Err(_) => {}
        }
        if *left == 0 {
            let result = failure.take().map_or(Ok(None), Err);
            self.end_item(cx, (op, index), result);
            if !self.puts.contains_key(&op) {
                release_placement(cx, op);
            }
        }
    }

    /// A peer maps only its home's store. Any other reads the views, like one on another machine.
    fn aim(&mut self, cx: &mut Context, op: OpId, store: Contact) {
        let Some(put) = self.puts.get_mut(&op) else { return };
        put.remote =
            Some(store).filter(|store| self.home.as_ref().is_none_or(|home| home.peer != store.peer));
        self.check_keys(cx, op);
    }

    /// The check saves room and a copy for keys that exist. It also waits for a leader that is away.
    fn check_keys(&mut self, cx: &mut Context, op: OpId) {
        let put = &self.puts[&op];
        if put.options.if_exists == IfExists::Replace && cx.session.is_connected() {
            return self.dispatch(cx, op, &(0..put.items.len() as u32).collect::<Vec<_>>(), true);
        }
        for (first, items) in (0..).step_by(MESSAGE_ITEMS_MAX).zip(put.items.chunks(MESSAGE_ITEMS_MAX)) {
            let listings = items.iter().map(|item| put.listing(item)).collect();
            cx.session.push(Request::CheckPut { op, first, listings });
        }
    }

    pub fn handle_checked(
        &mut self,
        cx: &mut Context,
        op: OpId,
        indices: Range<u32>,
        failures: Vec<(u32, Error)>,
    ) {
        for (index, error) in failures {
            if self.is_at((op, index), Stage::AtLeader) {
                self.end_item(cx, (op, index), Err(error));
            }
        }
        let passed: Vec<_> = indices.filter(|&index| self.is_at((op, index), Stage::AtLeader)).collect();
        self.dispatch(cx, op, &passed, true);
    }

    /// Fails the keys that wait for the leader. Those that a store has go on.
    pub fn handle_outage(&mut self, cx: &mut Context, error: &Error) {
        let ops: Vec<_> = self.puts.keys().copied().collect();
        ops.into_iter().for_each(|op| self.fail_at_leader(cx, op, error));
    }

    fn fail_at_leader(&mut self, cx: &mut Context, op: OpId, error: &Error) {
        self.fail_items(cx, op, &self.at_stage(op, |stage| stage == Stage::AtLeader), error);
    }
}
