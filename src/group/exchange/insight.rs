//! Says which ranks each running op of a group waits for.

use super::{Exchange, Posting, Requester};
use crate::progress::OpState;
use crate::wire::directory::{Awaited, OpInfo};

impl Exchange {
    /// How many ops run, and the oldest `ops_max` of them.
    pub fn describe(&self, ops_max: usize) -> (usize, Vec<OpInfo>) {
        let sends = self.sends.iter().map(|send| ("send", send));
        let recvs = self.recvs.iter().map(|recv| ("recv", recv));
        let (mut messages, mut in_step) = (Vec::new(), Vec::new());
        for (verb, (id, &Posting { rank, tag, ref requester, .. })) in sends.chain(recvs) {
            match requester {
                Requester::Op(state) => messages.push((id, verb, rank, tag, state)),
                Requester::Collective => in_step.push(rank),
            }
        }
        messages.sort_unstable_by_key(|message| message.0);
        let mut ops: Vec<_> = (messages.iter().take(ops_max))
            .map(|&(_, verb, rank, tag, state)| OpInfo {
                tag: Some(tag as u32),
                ..self.awaiting(state, verb, vec![rank])
            })
            .collect();
        in_step.extend(self.partners.ranks().filter(|&rank| self.collectives.awaits_proposal(rank)));
        in_step.sort_unstable();
        in_step.dedup();
        for (position, (kind, state)) in self.collectives.queued().take(ops_max).enumerate() {
            ops.push(match position {
                0 if self.collectives.is_with_vendor() => state.describe(kind.verb(), Awaited::Device),
                0 => self.awaiting(state, kind.verb(), std::mem::take(&mut in_step)),
                _ => state.describe(kind.verb(), Awaited::Turn),
            });
        }
        (messages.len() + self.collectives.len(), ops)
    }

    fn awaiting(&self, state: &OpState, verb: &str, ranks: Vec<u32>) -> OpInfo {
        let peers = ranks.iter().map(|&rank| self.partners.contact(rank).peer).collect();
        OpInfo { peers, ranks, ..state.describe(verb, Awaited::Rank) }
    }
}
