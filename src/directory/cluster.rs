//! The nodes of the cluster, and the requests for places on them.
//!
//! A joined node is a member that has enlisted, and is live while that member has a lease.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Directory;
use crate::id::{NodeId, PeerId};
use crate::limits::NODES_MAX;
use crate::placement::{NodeCapacity, Scheduler};
use crate::wire::directory::{ClusterReply, ClusterRequest, NodeInfo, Reply, Share, Usage};

#[derive(Debug)]
struct Record {
    info: NodeInfo,
    /// The member that stands for it. A leader without a store has none.
    peer: Option<PeerId>,
}

#[derive(Debug)]
pub(super) struct Cluster {
    pub leader: NodeId,
    /// Also the nodes without a lease, which the scheduler does not have.
    nodes: BTreeMap<NodeId, Record>,
    by_peer: FxHashMap<PeerId, NodeId>,
    homes: FxHashMap<PeerId, NodeId>,
    /// The store of a fixed leader, which lives and dies with the directory.
    own_store: Option<PeerId>,
    pub scheduler: Scheduler,
}

fn store_free_bytes(node: &NodeInfo) -> u64 {
    let used = node.store_used_bytes.saturating_add(node.spill_used_bytes);
    node.store_bytes.saturating_add(node.spill_bytes).saturating_sub(used)
}

impl Cluster {
    pub fn new(leader: NodeInfo) -> Self {
        let (id, (by_peer, homes, scheduler)) = (leader.id, Default::default());
        let nodes = [(id, Record { info: leader, peer: None })].into();
        let mut cluster = Self { leader: id, nodes, by_peer, homes, own_store: None, scheduler };
        cluster.make_live(id);
        cluster
    }

    pub fn is_own_store(&self, peer: PeerId) -> bool {
        self.own_store == Some(peer)
    }

    /// The member that stands for the leader's node.
    pub fn own_peer(&self) -> Option<PeerId> {
        self.nodes.get(&self.leader)?.peer
    }

    /// Whether the member stands for a node, and will announce its values to the next leader.
    pub fn outlives_leader(&self, peer: PeerId) -> bool {
        self.own_store != Some(peer) && self.by_peer.contains_key(&peer)
    }

    /// The store of the node that a member has connected to.
    pub fn home_store(&self, peer: PeerId) -> Option<PeerId> {
        self.nodes.get(self.homes.get(&peer).unwrap_or(&self.leader))?.peer
    }

    pub fn set_own_store(&mut self, peer: PeerId) {
        self.own_store = Some(peer);
        self.set_own_peer(peer);
    }

    fn set_own_peer(&mut self, peer: PeerId) {
        self.by_peer.insert(peer, self.leader);
        self.nodes.entry(self.leader).and_modify(|record| record.peer = Some(peer));
    }

    pub fn set_usage(&mut self, peer: PeerId, usage: Usage) {
        if let Some(Record { info, .. }) = self.by_peer.get(&peer).and_then(|id| self.nodes.get_mut(id)) {
            info.set_usage(usage);
            self.scheduler.set_store_free(info.id, store_free_bytes(info));
        }
    }

    fn make_live(&mut self, id: NodeId) {
        let info = &self.nodes[&id].info;
        let capacity = NodeCapacity {
            labels: info.labels.clone(),
            totals: info.resources.clone(),
            store_bytes: info.store_bytes,
            store_free_bytes: store_free_bytes(info),
        };
        self.scheduler.add_node(id, capacity);
    }

    /// Enters the node that a member stands for. A node that is left out sees that it is not listed.
    fn enlist(&mut self, peer: PeerId, info: NodeInfo, leased: bool) {
        let id = info.id;
        if self.by_peer.contains_key(&peer) {
            return;
        }
        if id == self.leader && self.own_peer().is_none_or(|own| own == peer) {
            self.set_own_peer(peer);
        } else if self.nodes.len() < NODES_MAX && !self.nodes.contains_key(&id) {
            self.by_peer.insert(peer, id);
            // Only the leader knows who leads, and how many peers and keys there are.
            let info = NodeInfo { leader: false, peers: 0, keys: 0, ..info };
            self.nodes.insert(id, Record { info, peer: Some(peer) });
            if leased {
                self.make_live(id);
            }
        }
    }

    /// A member has a lease, and had none.
    pub fn handle_return(&mut self, peer: PeerId) {
        if let Some(&id) = self.by_peer.get(&peer) {
            self.make_live(id);
        }
        self.scheduler.resume(peer);
    }

    /// A member has lost its connection. If it returns, it says everything again.
    pub fn handle_departure(&mut self, peer: PeerId) {
        self.homes.remove(&peer);
        if let Some(id) = self.by_peer.remove(&peer).filter(|&id| id != self.leader) {
            self.nodes.remove(&id);
            self.scheduler.remove_node(id);
        }
        self.scheduler.forget(peer);
    }

    fn live(&self, id: NodeId) -> Option<NodeInfo> {
        Some(NodeInfo { free: self.scheduler.free(id)?, ..self.nodes.get(&id)?.info.clone() })
    }
}

impl Directory {
    pub(super) fn handle_cluster_request(&mut self, peer: PeerId, request: ClusterRequest) {
        let (cluster, leased) = (&mut self.cluster, !self.catalog.away.contains(&peer));
        match request {
            ClusterRequest::Enlist(info) => {
                cluster.enlist(peer, *info, leased);
                self.consider_as_carrier(peer);
            }
            ClusterRequest::Home(node) => _ = cluster.homes.insert(peer, node),
            ClusterRequest::Place { op, demand, wait } => {
                let copies = demand.store.map(|_| demand.count as usize).filter(|&copies| copies > 1);
                cluster.scheduler.submit((peer, op), *demand, self.now.saturating_add(wait), !leased);
                if let Some(copies) = copies {
                    self.open_copy_set((peer, op), copies);
                }
            }
            ClusterRequest::Release { reservation, op } => {
                cluster.scheduler.release((peer, reservation));
                let finished = |op| (peer, Reply::Finished { op, first: 0, count: 1, failures: Vec::new() });
                self.outbox.extend(op.map(finished));
                self.close_copy_sets(peer, reservation..=reservation);
            }
            ClusterRequest::Reclaim { reservation, resources, slots } => {
                if !(leased && cluster.scheduler.reclaim((peer, reservation), resources, slots)) {
                    self.reply(peer, Reply::Cluster(ClusterReply::Lost { reservations: vec![reservation] }));
                }
            }
            ClusterRequest::Explain { reservation, op } => {
                let obstacle = cluster.scheduler.explain((peer, reservation));
                self.reply(peer, Reply::Cluster(ClusterReply::Explained { op, obstacle }));
            }
        }
    }

    /// A member's lease has ended, and with it its reservations.
    pub(super) fn suspend_placements(&mut self, peer: PeerId) {
        let cluster = &mut self.cluster;
        if let Some(&id) = cluster.by_peer.get(&peer).filter(|&&id| id != cluster.leader) {
            cluster.scheduler.remove_node(id);
        }
        let reservations = cluster.scheduler.pause(peer);
        // A grant of this turn goes before the news of its end.
        self.answer_placements();
        if !reservations.is_empty() {
            self.reply(peer, Reply::Cluster(ClusterReply::Lost { reservations }));
        }
    }

    pub(super) fn answer_placements(&mut self) {
        while let Some(((peer, op), result)) = self.cluster.scheduler.poll() {
            if result.is_err() {
                self.close_copy_sets(peer, op..=op);
            }
            let share = |(id, slots): (NodeId, u32)| {
                let Record { info, peer } = self.cluster.nodes.get(&id)?;
                let store = peer.and_then(|peer| self.contact(peer));
                Some(Share { node: self.cluster.live(id).unwrap_or_else(|| info.clone()), slots, store })
            };
            let result = result.map(|slots| slots.into_iter().filter_map(share).collect());
            self.reply(peer, Reply::Cluster(ClusterReply::Placed { op, result }));
        }
    }

    /// The live nodes: the leader, and then the others by address.
    pub fn nodes(&self) -> Vec<NodeInfo> {
        let cluster = &self.cluster;
        let mut nodes: BTreeMap<_, _> =
            cluster.nodes.keys().filter_map(|&id| Some((id, cluster.live(id)?))).collect();
        for (peer, member) in &self.members {
            if member.lease_end.is_some() && !cluster.by_peer.contains_key(peer) {
                let home = cluster.homes.get(peer).filter(|home| nodes.contains_key(home));
                nodes.entry(*home.unwrap_or(&cluster.leader)).and_modify(|node| node.peers += 1);
            }
        }
        nodes.entry(cluster.leader).and_modify(|node| node.keys = self.catalog.visible_keys() as u64);
        let mut nodes: Vec<_> = nodes.into_values().collect();
        nodes.sort_by(|a, b| (!a.leader, &a.address).cmp(&(!b.leader, &b.address)));
        nodes
    }
}
