//! The slots that a peer has reserved on nodes, or has asked for.
//!
//! The leader forgets them with the connection, so they are claimed again on each new one.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::engine::Context;
use crate::error::error;
use crate::id::OpId;
use crate::limits::SLOTS_MAX;
use crate::placement::{Demand, Resources, Slots};
use crate::progress::Outcome;
use crate::wire::directory::{ClusterReply, ClusterRequest, Share};

/// By the op that asked: what each slot holds, and the slots, which are empty until the grant.
#[derive(Default)]
pub(super) struct Reserved(BTreeMap<OpId, (Resources, Slots)>);

impl Reserved {
    pub fn reserve(&mut self, cx: &mut Context, op: OpId, demand: Demand, wait: Duration) {
        self.0.insert(op, (demand.resources.clone(), Slots::new()));
        cx.session.push_cluster(ClusterRequest::Place { op, demand: Box::new(demand), wait });
    }

    pub fn holds(&self, reservation: OpId) -> bool {
        self.0.get(&reservation).is_some_and(|(_, slots)| !slots.is_empty())
    }

    /// `op` ends when the leader knows. Harmless on an op that is no reservation's.
    pub fn release(&mut self, cx: &mut Context, reservation: OpId, op: Option<OpId>) {
        if self.0.remove(&reservation).is_some() {
            cx.ops.fail(reservation, &error!(Cancelled, "the request was cancelled"));
            cx.session.push_cluster(ClusterRequest::Release { reservation, op });
        } else if let Some(op) = op {
            cx.ops.end((op, 0), Outcome::done(None));
        }
    }

    /// The requests have failed with the connection.
    pub fn handle_outage(&mut self) {
        self.0.retain(|_, (_, slots)| !slots.is_empty());
    }

    pub fn restate(&self, cx: &mut Context) {
        for (&reservation, (resources, slots)) in self.0.iter().filter(|(_, (_, slots))| !slots.is_empty()) {
            let (resources, slots) = (resources.clone(), slots.clone());
            cx.session.push_cluster(ClusterRequest::Reclaim { reservation, resources, slots });
        }
    }

    pub fn handle_reply(&mut self, cx: &mut Context, reply: ClusterReply) {
        match reply {
            ClusterReply::Placed { op, result: Ok(shares) } => {
                let Some((_, slots)) = self.0.get_mut(&op) else { return };
                *slots = shares.iter().map(|share| (share.node.id, share.slots)).collect();
                let each = |Share { node, slots, .. }| std::iter::repeat_n(node, slots as usize);
                let nodes = shares.into_iter().flat_map(each).take(SLOTS_MAX as usize).collect();
                cx.ops.answer(op, [(0, Outcome::Nodes(nodes))]);
            }
            ClusterReply::Placed { op, result: Err(error) } => {
                self.0.remove(&op);
                cx.ops.answer(op, [(0, Outcome::Failed(error))]);
            }
            ClusterReply::Lost { reservations } => {
                let count = reservations.iter().filter(|lost| self.0.remove(lost).is_some()).count();
                if count > 0 {
                    tracing::warn!(count, "reservations ended while this peer had no lease");
                }
            }
            ClusterReply::Explained { op, obstacle } => cx.ops.answer(op, [(0, Outcome::Obstacle(obstacle))]),
        }
    }
}
