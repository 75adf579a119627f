//! A put with several copies, which runs one put of its own for each store.
//!
//! A key ends when it has ended in all of them, so nothing reads its memory afterwards. The directory
//! lists its copies together, and is told of one that fails, so that the others do not wait for it.

use super::Engine;
use super::ops::KeyId;
use crate::error::{Error, Result};
use crate::id::OpId;
use crate::progress::OpState;
use crate::wire::directory::{ClusterRequest, Contact, Request};
use crate::wire::message::Transport;

/// Which of the puts that one call makes.
pub(super) enum Part {
    /// The only one, or the caller's before it has its stores.
    Only,
    /// The caller's.
    Whole(Box<Tally>),
    CopyOf(OpId),
}

pub(super) struct Tally {
    pub copies: Vec<OpId>,
    /// For each key, the copies that have not ended, and the first failure.
    keys: Vec<(usize, Option<Error>)>,
    pub transports: Vec<Transport>,
}

impl Engine {
    pub(super) fn start_copies(&mut self, op: OpId, stores: Vec<Contact>) {
        let Some(len) = self.ops.put(op).map(|put| put.sizes().count()) else { return };
        let mut copies = Vec::new();
        for _ in &stores {
            match self.ops.open(&OpState::new(&[], len), len) {
                Ok(copy) => copies.push(copy),
                Err(error) => {
                    copies.into_iter().for_each(|copy| self.ops.fail_rest(copy, &error));
                    self.ask_cluster(ClusterRequest::Release { reservation: op, op: None });
                    return self.fail_unvetted(op, &error);
                }
            }
        }
        let tally =
            Tally { copies: copies.clone(), keys: vec![(copies.len(), None); len], transports: Vec::new() };
        self.divide_put(op, tally);
        copies.into_iter().zip(stores).for_each(|(copy, store)| self.direct_put(copy, store));
    }

    /// A key has ended in one of the copies of `op`.
    pub(super) fn end_copy(&mut self, (op, index): KeyId, transport: Transport, result: Result<()>) {
        let Some(Part::Whole(tally)) = self.ops.put(op).map(|put| &mut put.part) else { return };
        if result.is_ok() && !tally.transports.contains(&transport) {
            tally.transports.push(transport);
        }
        let (left, failure) = &mut tally.keys[index as usize];
        *left -= 1;
        if let (Err(error), None) = (result, &failure) {
            *failure = Some(error.clone());
            self.session.push(Request::AbortCopies { op, index, error });
        }
        if *left == 0 {
            let result = failure.take().map_or(Ok(None), Err);
            self.end_item((op, index), result);
            if self.ops.put(op).is_none() {
                self.ask_cluster(ClusterRequest::Release { reservation: op, op: None });
            }
        }
    }
}
