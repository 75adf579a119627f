//! The nodes of a cluster, and the requests for places on them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Contact;
use crate::error::Result;
use crate::id::{NodeId, OpId};
use crate::placement::{Demand, Labels, Resources, Slots};

/// A node of the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its id.
    pub id: NodeId,
    /// The `HOST:PORT` that clients dial.
    pub address: String,
    /// The name of its machine.
    pub host: String,
    /// Whether it holds the directory.
    pub leader: bool,
    /// Peers that have connected to it and hold a lease.
    pub peers: u64,
    /// Keys that are offered or stored in the whole cluster; 0 unless it leads.
    pub keys: u64,
    /// The size of its store; 0 if it has none.
    pub store_bytes: u64,
    /// What values and slots take of that.
    pub store_used_bytes: u64,
    /// The room that its store has on disk.
    pub spill_bytes: u64,
    /// What values take of that.
    pub spill_used_bytes: u64,
    /// Values in its store, in memory or on disk.
    pub values: u64,
    /// Its labels, with those that are built in.
    pub labels: Labels,
    /// The totals of its resources.
    pub resources: Resources,
    /// What reservations leave of them.
    pub free: Resources,
}

impl NodeInfo {
    pub(crate) fn new(id: NodeId, address: String, host: String) -> Self {
        Self {
            id,
            address,
            host,
            leader: true,
            peers: 0,
            keys: 0,
            store_bytes: 0,
            store_used_bytes: 0,
            spill_bytes: 0,
            spill_used_bytes: 0,
            values: 0,
            labels: Labels::default(),
            resources: Resources::default(),
            free: Resources::default(),
        }
    }

    pub(crate) fn set_usage(&mut self, usage: Usage) {
        (self.store_bytes, self.store_used_bytes, self.values) =
            (usage.store_bytes, usage.store_used_bytes, usage.values);
        (self.spill_bytes, self.spill_used_bytes) = (usage.spill_bytes, usage.spill_used_bytes);
    }
}

/// How full a store is; see [`NodeInfo`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub store_bytes: u64,
    pub store_used_bytes: u64,
    pub spill_bytes: u64,
    pub spill_used_bytes: u64,
    pub values: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum ClusterRequest {
    /// The peer stands for this node.
    Enlist(Box<NodeInfo>),
    /// The node that the peer was told to connect to.
    Home(NodeId),
    /// Asks for a reservation, or for the stores of a put. Answered by `Placed`.
    Place { op: OpId, demand: Box<Demand>, wait: Duration },
    /// Ends a reservation or a request. `Finished` answers the op, if there is one.
    Release { reservation: OpId, op: Option<OpId> },
    /// A reservation from an earlier connection, perhaps to an earlier leader.
    Reclaim { reservation: OpId, resources: Resources, slots: Slots },
    /// Asks why a request still waits. Answered by `Explained`.
    Explain { reservation: OpId, op: OpId },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum ClusterReply {
    /// The nodes that a request has got, best first.
    Placed { op: OpId, result: Result<Vec<Share>> },
    /// These reservations have ended without a `Release`.
    Lost { reservations: Vec<OpId> },
    /// The obstacle is `None` if the request does not wait.
    Explained { op: OpId, obstacle: Option<String> },
}

/// One node's part of a grant.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Share {
    pub node: NodeInfo,
    pub slots: u32,
    pub store: Option<Contact>,
}
