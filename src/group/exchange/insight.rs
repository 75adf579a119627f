//! Says which ranks each running op of a group waits for.

use super::{Exchange, Waiter};
use crate::progress::OpState;
use crate::wire::directory::{Awaited, OpInfo};
use crate::wire::group::Kind;

fn verb_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Barrier => "barrier",
        Kind::Broadcast { .. } => "broadcast",
        Kind::AllReduce(_) => "all_reduce",
        Kind::AllGather => "all_gather",
        Kind::ReduceScatter(_) => "reduce_scatter",
        Kind::AllToAll => "all_to_all",
        Kind::Refused => "refused collective",
    }
}

impl Exchange {
    /// How many ops run, and the oldest `ops_max` of them.
    pub fn describe(&self, ops_max: usize) -> (usize, Vec<OpInfo>) {
        let sends = self.sends.iter().map(|(&id, send)| (id, "send", send.rank, send.tag, &send.waiter));
        let recvs = self.recvs.iter().map(|(&id, recv)| (id, "recv", recv.rank, recv.tag, &recv.waiter));
        let (mut messages, mut in_step) = (Vec::new(), Vec::new());
        for (id, verb, rank, tag, waiter) in sends.chain(recvs) {
            match waiter {
                Waiter::Op(state) => messages.push((id, verb, rank, tag, state)),
                Waiter::Collective => in_step.push(rank),
            }
        }
        messages.sort_unstable_by_key(|message| message.0);
        let mut ops: Vec<_> = (messages.iter().take(ops_max))
            .map(|&(_, verb, rank, tag, state)| OpInfo {
                tag: Some(tag as u32),
                ..self.awaiting(state, verb, vec![rank])
            })
            .collect();
        if self.collectives.is_agreeing() {
            in_step.extend(
                (0..self.place.size).filter(|&rank| self.partners[rank as usize].proposals.is_empty()),
            );
        }
        in_step.sort_unstable();
        in_step.dedup();
        for (position, (kind, state)) in self.collectives.queued().take(ops_max).enumerate() {
            ops.push(match position {
                0 if self.collectives.is_delegated() => state.describe(verb_of(kind), Awaited::Device),
                0 => self.awaiting(state, verb_of(kind), std::mem::take(&mut in_step)),
                _ => state.describe(verb_of(kind), Awaited::Turn),
            });
        }
        (messages.len() + self.collectives.len(), ops)
    }

    fn awaiting(&self, state: &OpState, verb: &str, ranks: Vec<u32>) -> OpInfo {
        let peers = ranks.iter().map(|&rank| self.partners[rank as usize].contact.peer).collect();
        OpInfo { peers, ranks, ..state.describe(verb, Awaited::Rank) }
    }
}
