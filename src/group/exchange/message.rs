//! What the two ends of a message have in common.

use std::sync::Arc;

use crate::error::Result;
use crate::id::OpId;
use crate::memory::View;
use crate::peer::Support;
use crate::progress::{Counters, OpState, Outcome, Queue, Traffic};

/// What one rank holds of another's eager sends, at most.
pub(super) const CREDIT_BYTES: u64 = 1 << 20;
/// The longest SG list that a rendezvous may announce.
pub(super) const DESCRIPTION_BYTES_MAX: usize = 2048;

/// The credit that an eager send takes. An empty one takes room too.
pub(super) fn cost_bytes(len_bytes: u64) -> u64 {
    len_bytes + 128
}

/// Whom a send or recv reports to.
pub(in crate::group) enum Requester {
    Op(Arc<OpState>),
    Collective,
}

/// The arguments of a send or recv.
pub(in crate::group) struct Posting {
    /// The rank at the other end.
    pub rank: u32,
    pub tag: u64,
    pub view: View,
    pub requester: Requester,
}

/// A send or recv that has ended. Nothing uses its view any more.
#[must_use]
pub(super) struct Finished {
    pub posting: Posting,
    pub result: Result<Traffic>,
    /// For a recv, the rendezvous send that waits to hear the result.
    pub send: Option<OpId>,
}

pub(super) fn outcome_of(result: Result<Traffic>) -> Outcome {
    result.map_or_else(Outcome::Failed, |traffic| Outcome::Done { version: None, traffic, tensor: None })
}

/// What sends, recvs and collectives use of the group's peer.
#[derive(Clone)]
pub(super) struct Services {
    pub support: Support,
    pub counters: Arc<Counters>,
    /// Takes the id of a send, recv or reduction when the peer's work for it has ended.
    pub completions: Queue,
}
