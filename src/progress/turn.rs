//! One turn of an event loop: a change of its state under its lock, and what follows the lock's release.
//!
//! A peer, a group and the leader run each turn [`guarded`], and stop if it panics, since their state may be
//! half changed. What a turn has [`Ended`] runs the caller's code and wakes its threads, so that waits until
//! the lock is free.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use smallvec::SmallVec;

use super::op::{OpState, Outcome};
use crate::error::{Error, Result};
use crate::memory::View;
use crate::memory::device::UseGuard;

/// Runs `turn`. A panic is logged, and becomes an `Internal` error which says that `what` has stopped.
#[inline]
pub(crate) fn guarded<T>(what: &str, turn: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(turn)).map_err(|panic| Error::of_panic(what, &*panic))
}

/// What a turn has ended, to be posted once the lock has been released.
///
/// One outcome and two views need no allocation.
#[derive(Default)]
#[must_use]
pub(crate) struct Ended {
    /// Dropping a view may run the caller's code, and must come before its key is seen to end.
    views: SmallVec<[View; 2]>,
    /// Each with the index of its key.
    outcomes: SmallVec<[(u32, Outcome); 1]>,
    /// The ops that `outcomes` are for, each with how many in a row. An op is locked once for each row.
    ops: SmallVec<[(Arc<OpState>, usize); 1]>,
    /// Of memory that a device may still be reading. The views and the outcomes wait for them.
    guards: Vec<Arc<UseGuard>>,
}

impl Ended {
    /// Has the view dropped before any outcome of this turn is seen.
    pub fn let_go(&mut self, view: View) {
        self.views.push(view);
    }

    /// Holds back all that this turn has ended until the guard's other holders have dropped it.
    pub fn await_guard(&mut self, guard: Arc<UseGuard>) {
        self.guards.push(guard);
    }

    /// Ends the key at `index` of an op. Each key is ended once.
    pub fn push(&mut self, state: &Arc<OpState>, index: u32, outcome: Outcome) {
        match self.ops.last_mut() {
            Some((last, count)) if Arc::ptr_eq(last, state) => *count += 1,
            _ => self.ops.push((Arc::clone(state), 1)),
        }
        self.outcomes.push((index, outcome));
    }

    /// Ends an op that has one outcome, and spares it the reference count of [`Self::push`].
    pub fn push_sole(&mut self, state: Arc<OpState>, outcome: Outcome) {
        self.ops.push((state, 1));
        self.outcomes.push((0, outcome));
    }

    /// Drops the views and posts the outcomes. Returns whether it has ended a key: while a guard is in use,
    /// all is left to the guard's last holder.
    pub fn post(mut self) -> bool {
        self.guards.retain(|guard| Arc::strong_count(guard) > 1);
        if !self.guards.is_empty() {
            let all = Arc::<UseGuard>::default();
            for guard in self.guards.drain(..) {
                guard.keep(Arc::clone(&all));
            }
            all.on_end(move || _ = self.post());
            return false;
        }
        for view in self.views.drain(..) {
            // The panic would be the caller's own, in the code that releases its memory.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(view)));
        }
        let mut outcomes = self.outcomes.drain(..);
        for (state, count) in &self.ops {
            state.post(outcomes.by_ref().take(*count));
        }
        !self.ops.is_empty()
    }
}
