//! The keys that readers have asked this peer for directly: those to be answered now, and those that wait.
//!
//! It keeps no time. A reader says when its `wait` is over, and its link's end ends its waits.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::error::{Result, ensure};
use crate::id::{Key, OpId};
use crate::limits::{MESSAGE_ITEMS_MAX, WAITERS_MAX};
use crate::transfer::LinkId;
use crate::wire::direct::ImpliedAsk;
use crate::wire::directory::{Consumer, Want};

/// What the keys of one message have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Requester {
    pub link: LinkId,
    pub op: OpId,
    pub consumer: Consumer,
    pub implied: Option<ImpliedAsk>,
}

/// Keys of one message, each with its position in that.
pub(super) type Wants = SmallVec<[(u64, Want); 1]>;

type WaiterId = (LinkId, OpId, u32);

#[derive(Default)]
pub(super) struct Waiters {
    due: VecDeque<(Requester, Wants)>,
    parked: BTreeMap<WaiterId, Box<(Requester, u64, Want)>>,
    /// Oldest first.
    by_key: FxHashMap<Key, SmallVec<[WaiterId; 1]>>,
}

fn waiters_of(link: LinkId, op: Option<OpId>) -> RangeInclusive<WaiterId> {
    (link, op.unwrap_or(OpId(0)), 0)..=(link, op.unwrap_or(OpId(u64::MAX)), u32::MAX)
}

impl Waiters {
    pub fn add(&mut self, requester: Requester, wants: Vec<Want>) {
        self.due.push_back((requester, (0..).zip(wants).collect()));
    }

    /// Keys to be answered, or parked again.
    pub fn pop_due(&mut self) -> Option<(Requester, Wants)> {
        self.due.pop_front()
    }

    /// Has a key wait until it is woken or settled.
    pub fn park(&mut self, requester: Requester, position: u64, want: Want) -> Result<()> {
        let id = (requester.link, requester.op, want.index);
        ensure!(
            self.parked.len() < WAITERS_MAX,
            LimitExceeded,
            "{WAITERS_MAX} keys already wait at its source"
        );
        ensure!(!self.parked.contains_key(&id), Io, "it was asked for twice");
        self.by_key.entry(Key::clone(&want.key)).or_default().push(id);
        self.parked.insert(id, Box::new((requester, position, want)));
        Ok(())
    }

    fn make_due(&mut self, (requester, position, want): (Requester, u64, Want)) {
        match self.due.back_mut() {
            Some((last, wants)) if *last == requester && wants.len() < MESSAGE_ITEMS_MAX => {
                wants.push((position, want))
            }
            _ => self.due.push_back((requester, [(position, want)].into())),
        }
    }

    /// An offer of the key has become visible.
    pub fn wake(&mut self, key: &str) {
        #[cfg(test)]
        if crate::testing::planted::Bug::NoWake.is_planted() {
            return;
        }
        if self.by_key.is_empty() {
            return;
        }
        for id in self.by_key.remove(key).into_iter().flatten() {
            let waiter = self.parked.remove(&id).expect("both maps have each waiter");
            self.make_due(*waiter);
        }
    }

    fn unpark(&mut self, link: LinkId, op: Option<OpId>) -> Vec<(Requester, u64, Want)> {
        let range = waiters_of(link, op);
        let taken: Vec<_> =
            self.parked.extract_if(range.clone(), |_, _| true).map(|(_, waiter)| *waiter).collect();
        for (.., want) in &taken {
            if let Entry::Occupied(mut ids) = self.by_key.entry(Key::clone(&want.key)) {
                ids.get_mut().retain(|id| !range.contains(id));
                if ids.get().is_empty() {
                    ids.remove();
                }
            }
        }
        taken
    }

    /// The keys of an op wait no longer.
    pub fn settle(&mut self, link: LinkId, op: OpId) {
        self.unpark(link, Some(op)).into_iter().for_each(|waiter| self.make_due(waiter));
        let due = self.due.iter_mut().filter(|(requester, _)| (requester.link, requester.op) == (link, op));
        due.flat_map(|(_, wants)| wants).for_each(|(_, want)| want.wait = Duration::ZERO);
    }

    /// Forgets the keys of one op of a link, or of all its ops.
    pub fn forget(&mut self, link: LinkId, op: Option<OpId>) {
        #[cfg(test)]
        if op.is_some() && crate::testing::planted::Bug::CancelKeepsWaiter.is_planted() {
            return;
        }
        self.unpark(link, op);
        self.due.retain(|(requester, _)| requester.link != link || op.is_some_and(|op| op != requester.op));
    }
}
