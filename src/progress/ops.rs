//! The table of running ops, their deadlines, and the order in which their keys end.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::{Ended, OpState, Outcome};
use crate::error::{Error, Result, ensure};
use crate::id::{OpId, PeerId};
use crate::limits::OPS_MAX;
use crate::memory::View;
use crate::memory::device::UseGuard;
use crate::wire::directory::{Awaited, OpInfo};

/// One key of one op.
pub(crate) type KeyId = (OpId, u32);

/// What an op does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Publish,
    Send,
    Withdraw,
    Fetch,
    /// A skip that has a source. Any other is a query.
    DirectSkip,
    Put,
    /// The two ends of a group's message, whose own op stands for them in a survey.
    Lend,
    Borrow,
    /// It holds no memory, and ends on the leader's answer alone.
    Query(Query),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Query {
    Exists,
    Stat,
    List,
    Nodes,
    Delete,
    Skip,
    Reserve,
    Other,
}

impl Verb {
    fn name(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Send | Self::Lend => "send",
            Self::Withdraw => "withdraw",
            Self::Fetch | Self::Borrow => "fetch",
            Self::Put => "put",
            Self::Query(Query::Exists) => "exists",
            Self::Query(Query::Stat) => "stat",
            Self::Query(Query::List) => "list",
            Self::Query(Query::Nodes) => "nodes",
            Self::Query(Query::Delete) => "delete",
            Self::DirectSkip | Self::Query(Query::Skip) => "skip",
            Self::Query(Query::Reserve) => "reserve",
            Self::Query(Query::Other) => "query",
        }
    }

    /// Whether a fetch that starts later must see what it does at the leader.
    fn orders_fetches(self) -> bool {
        matches!(self, Self::Query(query) if query != Query::List)
    }
}

struct Running {
    state: Arc<OpState>,
    verb: Verb,
    ended: Vec<bool>,
    open: usize,
    due: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Ops {
    running: FxHashMap<OpId, Running>,
    deadlines: BTreeSet<(Instant, OpId)>,
    ended: Ended,
    /// The guards of offers that have ended, and that a device may still be reading.
    draining: Vec<Weak<UseGuard>>,
    last_id: u64,
    /// How many of the running ops have a verb that [orders fetches](Verb::orders_fetches).
    ordering: usize,
}

impl Ops {
    /// An op without outcomes has ended already.
    pub fn open(&mut self, verb: Verb, state: &Arc<OpState>, outcomes: usize) -> Result<OpId> {
        ensure!(self.len() < OPS_MAX, LimitExceeded, "this peer already runs the limit of {OPS_MAX} ops");
        let op = self.spare_id();
        if outcomes > 0 {
            let (state, ended) = (Arc::clone(state), vec![false; outcomes]);
            self.running.insert(op, Running { state, verb, ended, open: outcomes, due: None });
            self.ordering += usize::from(verb.orders_fetches());
        }
        Ok(op)
    }

    /// An id that no op has, for work that no caller waits for.
    pub fn spare_id(&mut self) -> OpId {
        self.last_id += 1;
        OpId(self.last_id)
    }

    /// `None` is never.
    pub fn set_deadline(&mut self, op: OpId, due: Option<Instant>) {
        if let (Some(running), Some(due)) = (self.running.get_mut(&op), due) {
            running.due = Some(due);
            self.deadlines.insert((due, op));
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.deadlines.first().map(|deadline| deadline.0)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<OpId> {
        self.next_due().filter(|&due| due <= now)?;
        self.deadlines.pop_first().map(|deadline| deadline.1)
    }

    /// `None` once the op has ended.
    pub fn verb(&self, op: OpId) -> Option<Verb> {
        self.running.get(&op).map(|running| running.verb)
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// Whether a query is on its way whose effect the leader's index may not show yet.
    pub fn awaits_leader(&self) -> bool {
        self.ordering > 0
    }

    /// The ops with such a verb, oldest first.
    pub fn select(&self, matches: impl Fn(Verb) -> bool) -> Vec<OpId> {
        let selected = self.running.iter().filter(|(_, running)| matches(running.verb));
        let mut ops: Vec<_> = selected.map(|(&op, _)| op).collect();
        ops.sort_unstable();
        ops
    }

    pub fn describe(&self, op: OpId, awaited: Awaited, peers: Vec<PeerId>) -> Option<OpInfo> {
        let Running { state, verb, ended, open, .. } = self.running.get(&op)?;
        let key = ended.iter().position(|&ended| !ended).and_then(|index| state.key(index));
        let keys_left = if key.is_some() { *open as u64 } else { 0 };
        Some(OpInfo { key, keys_left, peers, ..state.describe(verb.name(), awaited) })
    }

    /// Drops a view after this turn, and before any key of the turn is seen to end.
    pub fn let_go(&mut self, view: View) {
        self.ended.let_go(view);
    }

    /// What ends in this turn is seen to end only when the device has let go of the offer with this guard.
    pub fn await_guard(&mut self, guard: Arc<UseGuard>) {
        if Arc::strong_count(&guard) > 1 {
            self.draining.retain(|guard| guard.strong_count() > 0);
            self.draining.push(Arc::downgrade(&guard));
            self.ended.await_guard(guard);
        }
    }

    /// [`Self::await_guard`] for all the offers that have ended earlier.
    pub fn await_draining(&mut self) {
        self.draining.iter().filter_map(Weak::upgrade).for_each(|guard| self.ended.await_guard(guard));
    }

    /// Ends a key, unless it has ended. Returns whether its op has ended, which it does with its last key.
    pub fn end(&mut self, (op, index): KeyId, outcome: Outcome) -> bool {
        self.end_each(op, [(index, outcome)])
    }

    fn end_each(&mut self, op: OpId, outcomes: impl IntoIterator<Item = (u32, Outcome)>) -> bool {
        let Some(running) = self.running.get_mut(&op) else { return true };
        for (index, outcome) in outcomes {
            if let Some(ended @ false) = running.ended.get_mut(index as usize) {
                *ended = true;
                running.open -= 1;
                self.ended.push(&running.state, index, outcome);
            }
        }
        if running.open > 0 {
            return false;
        }
        if let Some(due) = running.due {
            self.deadlines.remove(&(due, op));
        }
        self.ordering -= usize::from(running.verb.orders_fetches());
        self.running.remove(&op);
        true
    }

    /// Ends keys on the leader's word, if their op is a query. Other ops hold memory.
    pub fn answer(&mut self, op: OpId, outcomes: impl IntoIterator<Item = (u32, Outcome)>) {
        if let Some(Verb::Query(_)) = self.verb(op) {
            self.end_each(op, outcomes);
        }
    }

    /// Fails the open keys of the ops with such a verb. Nothing may be touching their memory.
    pub fn fail_where(&mut self, matches: impl Fn(Verb) -> bool, error: &Error) {
        self.select(matches).into_iter().for_each(|op| self.fail(op, error));
    }

    pub fn fail(&mut self, op: OpId, error: &Error) {
        let len = self.running.get(&op).map_or(0, |running| running.ended.len());
        self.end_each(op, (0..len as u32).map(|index| (index, Outcome::Failed(error.clone()))));
    }

    pub fn take_ended(&mut self) -> Ended {
        std::mem::take(&mut self.ended)
    }
}
