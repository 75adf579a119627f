//! Reserving nodes by label and resources.

use std::sync::Arc;
use std::time::Duration;

use super::{Peer, Shared};
use crate::error::{Result, ensure};
use crate::id::NodeId;
use crate::limits::DEFAULT_TIME;
use crate::placement::{Demand, Resources, Selector};
use crate::progress::{Op, Query, Receipt, Verb};
use crate::wire::directory::{ClusterRequest, NodeInfo};

/// The options of [`Peer::reserve`]. One of `require`, `prefer` and `resources` needs an entry.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ReserveOptions {
    /// Only nodes that match are considered.
    pub require: Selector,
    /// Among the nodes with room, those that match all of it go first. It excludes none.
    pub prefer: Selector,
    /// What each slot holds of its node.
    pub resources: Resources,
    /// Slots, which are granted together or not at all; 1 by default.
    pub count: u32,
    /// How long to wait for a release or a new node; 10 s by default.
    pub wait: Duration,
}

impl Default for ReserveOptions {
    fn default() -> Self {
        let (require, prefer, resources) = Default::default();
        Self { require, prefer, resources, count: 1, wait: DEFAULT_TIME }
    }
}

setters!(ReserveOptions {
    require: Selector => require,
    prefer: Selector => prefer,
    resources: Resources => resources,
    count: u32 => count,
    wait: Duration => wait,
});

/// Slots on nodes, or a request for them. It ends when it is released or dropped, or with its peer.
#[derive(Debug)]
#[must_use = "dropping a reservation releases it"]
pub struct Reservation {
    request: Op,
}

impl Peer {
    /// Holds resources on nodes that match, waiting up to `options.wait` for them.
    ///
    /// The `Timeout` after that says why no node fits.
    pub fn reserve(&self, options: &ReserveOptions) -> Result<Reservation> {
        let (reservation, op) = self.reserve_async(options)?;
        op.result().map(|_| reservation)
    }

    /// Starts [`reserve`](Self::reserve). The reservation is held once the op has succeeded.
    ///
    /// Dropping either of the two cancels a request that still waits.
    pub fn reserve_async(&self, options: &ReserveOptions) -> Result<(Reservation, Op)> {
        let ReserveOptions { require, prefer, resources, count, wait } = options.clone();
        let is_empty = require.is_empty() && prefer.is_empty() && resources.is_empty();
        ensure!(!is_empty, InvalidArgument, "at least one of require, prefer and resources needs an entry");
        let demand = Demand { require, prefer, resources, count, store: None };
        demand.check()?;
        let op = self.shared()?.start_keyless(Verb::Query(Query::Reserve), |peer, cx, op| {
            peer.reserved.reserve(cx, op, demand, wait)
        })?;
        Ok((Reservation { request: op.detached_twin()? }, op))
    }
}

impl Reservation {
    /// The node of each slot, best first, as it was at the grant. Empty unless the request has succeeded.
    pub fn nodes(&self) -> Vec<NodeInfo> {
        self.granted().map_or_else(Vec::new, |receipt| receipt.nodes.clone())
    }

    /// The node of the first slot, once the request has succeeded.
    pub fn node_id(&self) -> Option<NodeId> {
        Some(self.granted()?.nodes.first()?.id)
    }

    /// Another handle on the op that asked for it.
    pub(crate) fn request(&self) -> Result<Op> {
        self.request.detached_twin()
    }

    fn granted(&self) -> Option<Arc<Receipt>> {
        self.request.is_done().then(|| self.request.result().ok()).flatten()
    }

    /// Whether it has been granted and, as far as this peer has heard, has not ended.
    pub fn is_held(&self) -> bool {
        let Ok((shared, id)) = self.request.origin::<Shared>() else { return false };
        shared.with_role(|peer, _| peer.reserved.holds(id)) == Ok(true)
    }

    /// Asks the leader why no node fits. `None` if the request no longer waits.
    pub fn why_pending(&self) -> Result<Option<String>> {
        if self.request.is_done() {
            return Ok(None);
        }
        let (shared, id) = self.request.origin::<Shared>()?;
        let explain = |op| ClusterRequest::Explain { reservation: id, op };
        let op = shared
            .start_keyless(Verb::Query(Query::Other), |_, cx, op| cx.session.push_cluster(explain(op)))?;
        Ok(op.result()?.obstacle.clone())
    }

    /// Gives the slots back, or cancels the request. Others can have them when this returns, unless the
    /// leader does not answer. Releasing twice is harmless.
    pub fn release(&self) {
        let Ok((shared, id)) = self.request.origin::<Shared>() else { return };
        let verb = Verb::Query(Query::Other);
        match shared.start_keyless(verb, |peer, cx, op| peer.reserved.release(cx, id, Some(op))) {
            Ok(op) => _ = op.wait(Duration::MAX),
            Err(_) => self.release_soon(),
        }
    }

    fn release_soon(&self) {
        if let Ok((shared, id)) = self.request.origin::<Shared>() {
            let _ = shared.with_role(|peer, cx| peer.reserved.release(cx, id, None));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release_soon();
    }
}
