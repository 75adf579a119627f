//! A peer's place in the cluster: its home, its reservations, and the node that it may stand for.
//!
//! The leader forgets all of these with the connection, so they are said again on each new one.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Engine;
use crate::error::{Result, error};
use crate::id::{NodeId, OpId};
use crate::peer::home::Home;
use crate::placement::{Demand, Resources, Slots};
use crate::progress::Outcome;
use crate::wire::directory::{ClusterReply, ClusterRequest, Contact, NodeInfo, Request, Share};
use crate::wire::message::Welcome;

pub(super) struct Places {
    pub home: NodeId,
    /// Set in the peer of a joined node.
    node: Option<Box<NodeInfo>>,
    /// By the op that asked. The slots are empty until the grant.
    reservations: BTreeMap<OpId, (Resources, Slots)>,
    /// The store of each put that goes to another node than the home.
    pub far_puts: BTreeMap<OpId, Contact>,
}

impl Default for Places {
    fn default() -> Self {
        Self { home: NodeId(0), node: None, reservations: BTreeMap::new(), far_puts: BTreeMap::new() }
    }
}

impl Engine {
    pub(super) fn ask_cluster(&mut self, request: ClusterRequest) {
        self.session.push(Request::Cluster(request));
    }

    /// Makes this peer stand for a joined node.
    pub fn enlist(&mut self, node: NodeInfo) {
        self.places.node = Some(Box::new(node));
        self.restate_places();
    }

    /// What the joined node tells a peer that connects to it.
    pub fn referral(&self) -> Result<Welcome> {
        let node =
            self.places.node.as_ref().ok_or_else(|| error!(Internal, "this peer stands for no node"))?;
        Ok(Welcome {
            node: node.id,
            lease: self.session.lease(),
            everywhere: false,
            store: self.keeper.is_some().then(|| self.setup.contact.clone()),
            leader: Some(self.session.leader),
            term: self.session.term,
            vacant: false,
        })
    }

    /// `None` leaves it where it is.
    pub(in crate::peer) fn move_home(&mut self, home: Option<Home>) {
        self.introduce();
        if let Some(Home { node, store }) = home {
            self.places.home = node;
            self.set_store(store);
        }
        if self.session.is_connected() && self.session.is_referred() {
            self.ask_cluster(ClusterRequest::Home(self.places.home));
        }
    }

    pub(super) fn restate_places(&mut self) {
        if let Some(node) = self.places.node.clone() {
            self.ask_cluster(ClusterRequest::Enlist(node));
            let usage = self.keeper.as_ref().map(|keeper| keeper.store.usage());
            usage.into_iter().for_each(|usage| self.session.push(Request::Usage(usage)));
        }
        for (&reservation, (resources, slots)) in
            self.places.reservations.iter().filter(|(_, reservation)| !reservation.1.is_empty())
        {
            let (resources, slots) = (resources.clone(), slots.clone());
            self.session.push(Request::Cluster(ClusterRequest::Reclaim { reservation, resources, slots }));
        }
    }

    /// Their ops have failed with the connection.
    pub(super) fn forget_requests(&mut self) {
        self.places.reservations.retain(|_, reservation| !reservation.1.is_empty());
    }

    pub fn reserve(&mut self, op: OpId, demand: Demand, wait: Duration) {
        self.ops.name_query(op, "reserve");
        self.places.reservations.insert(op, (demand.resources.clone(), Slots::new()));
        self.ask_cluster(ClusterRequest::Place { op, demand: Box::new(demand), wait });
    }

    pub fn holds(&self, reservation: OpId) -> bool {
        self.places.reservations.get(&reservation).is_some_and(|reservation| !reservation.1.is_empty())
    }

    /// `op` fails with a `Timeout` that is the reason, if there is one.
    pub fn explain(&mut self, op: OpId, reservation: OpId) {
        self.ask_cluster(ClusterRequest::Explain { reservation, op });
    }

    /// `op` ends when the leader knows. Harmless on an op that is no reservation's.
    pub fn release(&mut self, reservation: OpId, op: Option<OpId>) {
        if self.places.reservations.remove(&reservation).is_none() {
            return op.into_iter().for_each(|op| self.ops.end((op, 0), Outcome::done(None)));
        }
        self.ops.fail_rest(reservation, &error!(Cancelled, "the request was cancelled"));
        self.ask_cluster(ClusterRequest::Release { reservation, op });
    }

    pub(super) fn handle_cluster_reply(&mut self, reply: ClusterReply) {
        match reply {
            ClusterReply::Placed { op, result } if self.ops.put(op).is_some() => {
                self.handle_put_placed(op, result)
            }
            ClusterReply::Placed { op, result: Ok(shares) } => {
                let Some(reservation) = self.places.reservations.get_mut(&op) else { return };
                reservation.1 = shares.iter().map(|share| (share.node.id, share.slots)).collect();
                let each = |Share { node, slots, .. }| std::iter::repeat_n(node, slots as usize);
                let nodes =
                    shares.into_iter().flat_map(each).take(crate::limits::SLOTS_MAX as usize).collect();
                self.answer(op, [(0, Outcome::Nodes(nodes))]);
            }
            ClusterReply::Placed { op, result: Err(error) } => {
                self.places.reservations.remove(&op);
                self.answer(op, [(0, Outcome::Failed(error))]);
            }
            ClusterReply::Lost { reservations } => {
                let count = reservations
                    .iter()
                    .filter(|reservation| self.places.reservations.remove(reservation).is_some())
                    .count();
                if count > 0 {
                    tracing::warn!(count, "reservations ended while this peer had no lease");
                }
            }
            ClusterReply::Explained { op, obstacle } => {
                let outcome = obstacle.map(|obstacle| Outcome::Failed(error!(Timeout, "{obstacle}")));
                self.answer(op, [(0, outcome.unwrap_or(Outcome::done(None)))]);
            }
        }
    }
}
