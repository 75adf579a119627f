//! What becomes of a peer's ops between losing the leader and having one again.
//!
//! Requests that were on their way fail, since nobody knows whether they took effect. A fetch changes
//! nothing, so it asks the next leader. Where leaders are elected, new requests wait for that one too.

use std::time::{Duration, Instant};

use super::ops::Work;
use super::{Engine, deadline_after};
use crate::error::{Error, ErrorKind, error};
use crate::id::OpId;

/// How long a waiting fetch gives a fixed leader to restart.
const RESTART_WITHIN: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub(super) struct Outage {
    /// When waiting ends.
    until: Option<Instant>,
    /// For a fixed leader, the only ops that wait.
    spared: Vec<OpId>,
}

impl Outage {
    fn lasts(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() < until)
    }
}

impl Engine {
    /// A fixed leader that `was_silent` has been waited for already.
    pub(super) fn begin_outage(&mut self, error: &Error, was_silent: bool) {
        let elected = self.session.is_elected();
        let patience = match (elected, was_silent) {
            (true, _) => self.session.lease() * 2,
            (false, false) => RESTART_WITHIN.min(self.stall_timeout()),
            (false, true) => Duration::ZERO,
        };
        let mut spared = self.ops.ids();
        spared.retain(|&op| self.ops.fetch(op).is_some_and(|fetch| elected || fetch.is_waiting()));
        spared.sort_unstable();
        self.outage = Outage { until: deadline_after(patience), spared };
        self.fail_listings(error, true);
        self.fail_waiting(error);
        self.session.rejoin(&self.setup, !elected);
    }

    /// An attempt to reach a leader has failed.
    pub(super) fn prolong_outage(&mut self, error: &Error) {
        if error.kind() != ErrorKind::Unavailable {
            self.outage = Outage::default();
        }
        let waits = self.session.is_elected() && self.outage.lasts();
        if !waits {
            self.fail_waiting(error);
        }
        self.session.rejoin(&self.setup, !waits);
    }

    /// For the store of a node that has yet to hear who leads.
    pub(super) fn await_first_leader(&mut self) {
        self.begin_outage(&error!(Unavailable, "no node leads yet"), false);
    }

    /// Offers and transfers under way stay.
    fn fail_waiting(&mut self, error: &Error) {
        if !self.outage.lasts() {
            self.outage = Outage::default();
        }
        for op in self.ops.ids() {
            match self.ops.work(op) {
                Some(Work::Query | Work::List(..)) => self.ops.fail_rest(op, error),
                Some(Work::Fetch(fetch))
                    if self.outage.spared.binary_search(&op).is_ok()
                        && (self.session.is_elected() || fetch.is_waiting()) => {}
                Some(Work::Fetch(_)) => self.fail_unresolved(op, error),
                Some(Work::Put(_)) => self.fail_unvetted(op, error),
                _ => {}
            }
        }
        self.end_unlisted_offers(error);
        self.fail_seats(error);
        self.fail_listings(error, false);
        self.forget_requests();
        self.session.clear_backlog();
    }

    /// Has every fetch ask the present leader for the keys that it still lacks.
    pub(super) fn end_outage(&mut self) {
        self.outage = Outage::default();
        let mut ops = self.ops.ids();
        ops.sort_unstable();
        ops.into_iter().for_each(|op| self.resolve_again(op));
    }
}
