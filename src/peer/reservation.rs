//! Reserving nodes by label and resources.

use std::sync::Arc;
use std::time::Duration;

use super::options::DEFAULT_TIME;
use super::{Op, Peer};
use crate::error::{ErrorKind, Result, ensure};
use crate::id::NodeId;
use crate::placement::{Demand, Resources, Selector};
use crate::wire::directory::NodeInfo;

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
        ensure!(
            !(require.is_empty() && prefer.is_empty() && resources.is_empty()),
            InvalidArgument,
            "at least one of require, prefer and resources needs an entry"
        );
        let demand = Demand { require, prefer, resources, count, store: None };
        demand.check()?;
        let op = self.start_with(Vec::new(), 1, |engine, op, _| engine.reserve(op, demand, wait))?;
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

    fn granted(&self) -> Option<Arc<super::Receipt>> {
        self.request.is_done().then(|| self.request.result().ok()).flatten()
    }

    /// Whether it has been granted and, as far as this peer has heard, has not ended.
    pub fn is_held(&self) -> bool {
        let held = |(shared, claim): (Arc<super::driver::Shared>, _)| {
            shared.with_engine(|engine| engine.holds(claim))
        };
        self.request.origin::<super::driver::Shared>().and_then(held) == Ok(true)
    }

    /// Asks the leader why no node fits. `None` if the request no longer waits.
    pub fn why_pending(&self) -> Result<Option<String>> {
        if self.request.is_done() {
            return Ok(None);
        }
        let (shared, claim) = self.request.origin::<super::driver::Shared>()?;
        match super::start_op(&shared, Vec::new(), 1, |engine, op, _| engine.explain(op, claim))?.result() {
            Ok(_) => Ok(None),
            Err(obstacle) if obstacle.kind() == ErrorKind::Timeout => Ok(Some(obstacle.message().to_owned())),
            Err(error) => Err(error),
        }
    }

    /// Gives the slots back, or cancels the request. Others can have them when this returns, unless the
    /// leader does not answer. Releasing twice is harmless.
    pub fn release(&self) {
        let Ok((shared, claim)) = self.request.origin::<super::driver::Shared>() else { return };
        match super::start_op(&shared, Vec::new(), 1, |engine, op, _| engine.release(claim, Some(op))) {
            Ok(op) => _ = op.wait(Duration::MAX),
            Err(_) => self.release_soon(),
        }
    }

    fn release_soon(&self) {
        if let Ok((shared, claim)) = self.request.origin::<super::driver::Shared>() {
            let _ = shared.with_engine(|engine| engine.release(claim, None));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release_soon();
    }
}
