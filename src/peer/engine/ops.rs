//! The table of running ops, and the order in which their keys end.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::fetch::Fetch;
use super::guests::Borrow;
use super::offers::Withdrawal;
use super::puts::Put;
use crate::error::{Error, Result, ensure, error};
use crate::id::{OfferId, OpId, PeerId};
use crate::limits::OPS_MAX;
use crate::memory::View;
use crate::memory::device::UseGuard;
use crate::progress::{OpState, Outcome};
use crate::wire::directory::{Awaited, OpInfo, Stat};

/// One key of one op.
pub(super) type KeyId = (OpId, u32);

/// What an op needs to remember.
pub(super) enum Work {
    /// It only waits for the node's answer.
    Query,
    List(String, Vec<Stat>),
    /// A `publish` or a `send`, with one offer for each key.
    Offer(Vec<OfferId>),
    Withdraw(Withdrawal),
    Fetch(Box<Fetch>),
    Put(Box<Put>),
    Borrow(Box<Borrow>),
}

struct Running {
    state: Arc<OpState>,
    ended: Vec<bool>,
    open: usize,
    due: Option<Instant>,
    work: Work,
    /// Which [`Work::Query`] it is.
    query_verb: &'static str,
}

type Outcomes = Vec<(u32, Outcome)>;

/// What a turn has ended. It is posted after the engine's lock has been released.
#[derive(Default)]
#[must_use]
pub(in crate::peer) struct Ended {
    /// Dropping a view may run the caller's code, and must come before its key is seen to end.
    views: Vec<View>,
    outcomes: Vec<(Arc<OpState>, Outcomes)>,
    /// Of offers that a device may still be reading. All of the above waits for them.
    loans: Vec<Arc<UseGuard>>,
}

impl Ended {
    /// Returns whether any key has ended.
    pub fn post(mut self) -> bool {
        self.loans.retain(|loan| Arc::strong_count(loan) > 1);
        if !self.loans.is_empty() {
            let all = Arc::<UseGuard>::default();
            self.loans.drain(..).for_each(|loan| loan.keep(Arc::clone(&all)));
            all.on_end(move || _ = self.post());
            return false;
        }
        let any = !self.outcomes.is_empty();
        for view in self.views {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(view)));
        }
        for (state, outcomes) in self.outcomes {
            state.post(outcomes.into_iter());
        }
        any
    }
}

#[derive(Default)]
pub(in crate::peer) struct Ops {
    running: FxHashMap<OpId, Running>,
    deadlines: BTreeSet<(Instant, OpId)>,
    ended: Ended,
    /// The loans of offers that have ended.
    draining: Vec<Weak<UseGuard>>,
    last_id: u64,
    queries: usize,
}

impl Ops {
    /// Enters an op as a [`Work::Query`]. One without outcomes has ended already.
    pub fn open(&mut self, state: &Arc<OpState>, outcomes: usize) -> Result<OpId> {
        ensure!(
            self.running.len() < OPS_MAX,
            LimitExceeded,
            "this peer already runs the limit of {OPS_MAX} ops"
        );
        self.last_id += 1;
        if outcomes > 0 {
            let running = Running {
                state: Arc::clone(state),
                ended: vec![false; outcomes],
                open: outcomes,
                due: None,
                work: Work::Query,
                query_verb: "query",
            };
            self.running.insert(OpId(self.last_id), running);
            self.queries += 1;
        }
        Ok(OpId(self.last_id))
    }

    /// An id that no op has, for a request that nobody waits for.
    pub(super) fn spare_id(&mut self) -> OpId {
        self.last_id += 1;
        OpId(self.last_id)
    }

    pub(super) fn begin(&mut self, op: OpId, work: Work, due: Option<Instant>) {
        let running = self.running.get_mut(&op).expect("an op is begun right after it is opened");
        self.queries -= usize::from(matches!(running.work, Work::Query));
        (running.work, running.due) = (work, due);
        self.deadlines.extend(due.map(|due| (due, op)));
    }

    pub fn name_query(&mut self, op: OpId, verb: &'static str) {
        self.running.entry(op).and_modify(|running| running.query_verb = verb);
    }

    pub(super) fn query_verb(&self, op: OpId) -> &'static str {
        self.running.get(&op).map_or("", |running| running.query_verb)
    }

    pub(super) fn describe(
        &self,
        op: OpId,
        verb: &str,
        awaited: Awaited,
        peers: Vec<PeerId>,
    ) -> Option<OpInfo> {
        let Running { state, ended, open, .. } = self.running.get(&op)?;
        let key = ended.iter().position(|&ended| !ended).and_then(|index| state.key(index));
        let keys_left = if key.is_some() { *open as u64 } else { 0 };
        Some(OpInfo { key, keys_left, peers, ..state.describe(verb, awaited) })
    }

    pub(super) fn len(&self) -> usize {
        self.running.len()
    }

    /// Those that are a [`Work::Query`], as each is until it has begun.
    pub(super) fn queries(&self) -> usize {
        self.queries
    }

    pub(super) fn ids(&self) -> Vec<OpId> {
        self.running.keys().copied().collect()
    }

    pub(super) fn work(&mut self, op: OpId) -> Option<&mut Work> {
        self.running.get_mut(&op).map(|running| &mut running.work)
    }

    pub(super) fn fetch(&mut self, op: OpId) -> Option<&mut Fetch> {
        match self.work(op)? {
            Work::Fetch(fetch) => Some(fetch),
            _ => None,
        }
    }

    pub(super) fn put(&mut self, op: OpId) -> Option<&mut Put> {
        match self.work(op)? {
            Work::Put(put) => Some(put),
            _ => None,
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.deadlines.first().map(|deadline| deadline.0)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<OpId> {
        self.next_due()
            .filter(|&due| due <= now)
            .and_then(|_| self.deadlines.pop_first())
            .map(|deadline| deadline.1)
    }

    pub(super) fn let_go(&mut self, view: View) {
        self.ended.views.push(view);
    }

    /// What ends in this turn is seen to end only when the device has let go of that offer.
    pub(super) fn await_loan(&mut self, loan: Arc<UseGuard>) {
        if Arc::strong_count(&loan) > 1 {
            self.draining.retain(|loan| loan.strong_count() > 0);
            self.draining.push(Arc::downgrade(&loan));
            self.ended.loans.push(loan);
        }
    }

    /// Likewise for all the offers that have ended earlier.
    pub(super) fn await_draining(&mut self) {
        self.ended.loans.extend(self.draining.iter().filter_map(Weak::upgrade));
    }

    pub(super) fn abort_copies(&self) {
        for running in self.running.values() {
            if let Work::Put(put) = &running.work {
                put.abort_copies(&error!(Closed, "the peer is closed"));
            }
        }
    }

    /// Ends a key, unless it has ended. The op ends with its last key.
    pub(super) fn end(&mut self, (op, index): KeyId, outcome: Outcome) {
        self.end_each(op, [(index, outcome)]);
    }

    pub(super) fn end_each(&mut self, op: OpId, outcomes: impl IntoIterator<Item = (u32, Outcome)>) {
        let Some(running) = self.running.get_mut(&op) else { return };
        let all = &mut self.ended.outcomes;
        let mut ended = all.pop_if(|last| Arc::ptr_eq(&last.0, &running.state));
        let outcomes = outcomes.into_iter();
        let list = &mut ended.get_or_insert_with(|| (Arc::clone(&running.state), Vec::new())).1;
        list.reserve(outcomes.size_hint().0.min(running.open));
        for (index, outcome) in outcomes {
            if running.ended.get_mut(index as usize).is_some_and(|ended| !std::mem::replace(ended, true)) {
                list.push((index, outcome));
                running.open -= 1;
            }
        }
        all.extend(ended.filter(|ended| !ended.1.is_empty()));
        if running.open == 0 {
            if let Some(due) = running.due {
                self.deadlines.remove(&(due, op));
            }
            self.queries -= usize::from(matches!(running.work, Work::Query));
            self.running.remove(&op);
        }
    }

    pub(super) fn fail_rest(&mut self, op: OpId, error: &Error) {
        let len = self.running.get(&op).map_or(0, |running| running.ended.len());
        self.end_each(op, (0..len as u32).map(|index| (index, Outcome::Failed(error.clone()))));
    }

    pub(super) fn fail_all(&mut self, error: &Error) -> Ended {
        self.ids().into_iter().for_each(|op| self.fail_rest(op, error));
        self.take_ended()
    }

    pub(super) fn take_ended(&mut self) -> Ended {
        std::mem::take(&mut self.ended)
    }
}
