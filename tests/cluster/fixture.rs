//! Nodes in processes of their own.

use serde::{Deserialize, Serialize};
use tensorwire::Result;
pub use tensorwire::{Reservation, ReserveOptions};

pub use crate::store::fixture::*;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub listen: String,
    pub join: Option<String>,
    pub labels: String,
    pub resources: String,
    pub store_bytes: usize,
    pub spill_bytes: usize,
    /// Of a leader.
    pub lease: Duration,
}

pub fn plan(labels: &str, resources: &str) -> Plan {
    Plan {
        listen: private_address(),
        join: None,
        labels: labels.into(),
        resources: resources.into(),
        store_bytes: 16 * MIB,
        spill_bytes: 0,
        lease: PATIENCE,
    }
}

pub struct Member {
    pub process: Process,
    pub site: Site,
    pub id: String,
    plan: Plan,
}

impl Plan {
    /// As a leader, unless it has `join`.
    #[track_caller]
    pub fn start(self, site: &Site) -> Member {
        let process = site.spawn_with(self.clone(), |_, parent, plan| {
            let mut options = store_options(plan.store_bytes, plan.spill_bytes)
                .listen(plan.listen)
                .labels(plan.labels.parse().unwrap())
                .resources(plan.resources.parse().unwrap());
            (options.lease, options.join) = (plan.join.is_none().then_some(plan.lease), plan.join);
            let node = Node::start(&options).unwrap();
            parent.say((node.address(), node.id().to_string()));
            parent.expect("finish");
        });
        let (address, id): (String, String) = process.hear();
        Member { process, site: site.at(&address), id, plan: Plan { listen: address, ..self } }
    }

    #[track_caller]
    pub fn join(self, other: &Member) -> Member {
        Plan { join: Some(other.site.address.clone()), ..self }.start(&other.site)
    }
}

impl Member {
    /// A new node at the address of one that has been killed.
    #[track_caller]
    pub fn revive(&mut self) {
        *self = self.plan.clone().start(&self.site);
    }

    /// What the leader says of it.
    #[track_caller]
    pub fn info(&self, peer: &Peer) -> NodeInfo {
        peer.nodes()
            .unwrap()
            .into_iter()
            .find(|node| node.id.to_string() == self.id)
            .expect("the node is listed")
    }

    /// A store reports its use after it has answered, so this waits.
    #[track_caller]
    pub fn assert_values(&self, peer: &Peer, values: u64) {
        happens_within(PROMPTLY, || self.info(peer).values == values);
        assert_eq!(self.info(peer).values, values, "values on the node with {:?}", self.plan.labels);
    }
}

/// The first leads.
#[track_caller]
pub fn cluster<const N: usize>(site: &Site, plans: [Plan; N]) -> [Member; N] {
    let mut join = None;
    plans.map(|plan| {
        let member = Plan { join: join.clone(), ..plan }.start(site);
        join.get_or_insert_with(|| member.site.address.clone());
        member
    })
}

#[track_caller]
pub fn finish(members: impl IntoIterator<Item = Member>) {
    members.into_iter().for_each(|member| member.process.finish());
}

/// Waits until exactly these nodes are listed.
#[track_caller]
pub fn assert_nodes(peer: &Peer, members: &[&Member]) {
    let mut expected: Vec<_> = members.iter().map(|member| member.id.clone()).collect();
    expected.sort();
    let listed = || {
        let mut ids: Vec<_> = peer.nodes().ok()?.iter().map(|node| node.id.to_string()).collect();
        ids.sort();
        Some(ids)
    };
    if !happens_within(PROMPTLY, || listed().as_ref() == Some(&expected)) {
        assert_eq!(listed(), Some(expected));
    }
}

pub fn asking(require: &str, prefer: &str, resources: &str) -> ReserveOptions {
    ReserveOptions::default()
        .require(require.parse().unwrap())
        .prefer(prefer.parse().unwrap())
        .resources(resources.parse().unwrap())
        .wait(PATIENCE)
}

/// The reservation, if there is room right now.
pub fn try_reserve(peer: &Peer, options: &ReserveOptions) -> Result<Reservation> {
    peer.reserve(&options.clone().wait(Duration::ZERO))
}

#[track_caller]
pub fn node_of(reservation: &Reservation) -> String {
    reservation.node_id().expect("it has been granted").to_string()
}
