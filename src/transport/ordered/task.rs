//! The caller's memory of one pull or reduction, and its subtasks, each of which is one step.
//!
//! The vendor's calls see only staging memory. So the caller's is held just for the copies before and
//! after them, and a task can end at once, whatever its steps are waiting for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, error};
use crate::id::ReadId;
use crate::layout::{DType, SgList};
use crate::memory::View;
use crate::order::{GroupId, RankId};
use crate::os::thread::lock;
use crate::transport::Completion;
use crate::wire::group::ReduceOp;

/// The indices of a reduction's two SG lists.
pub(super) const OUT: u32 = 0;
pub(super) const INPUT: u32 = 1;

/// Ranges of pieces, by index, in the order in which they are packed.
pub(super) type Ranges = Vec<(u32, Range<u64>)>;

/// What one step of a transfer carries.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Transfer {
    /// Names the owner's end of the channel.
    pub channel: u64,
    pub read: ReadId,
    pub ranges: Ranges,
}

/// One step of a reduction.
#[derive(Debug)]
pub(super) struct ReduceSlice {
    pub inputs: Ranges,
    pub out: Range<u64>,
    pub dtype: DType,
    pub op: ReduceOp,
    pub scatters: bool,
}

/// The caller's memory. Dropping it tells the completion that nothing touches the SG lists any more.
pub(super) struct Memory {
    pub sg_lists: BTreeMap<u32, SgList>,
    _views: Vec<View>,
    completion: Arc<Completion>,
}

impl Memory {
    /// A range of an SG list that is about to be written.
    pub fn target(&self, index: u32, range: Range<u64>) -> SgList {
        self.completion.touch(index, range.end);
        self.sg_lists[&index].slice(range)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.completion.settle(self.sg_lists.values().map(SgList::len).sum());
    }
}

/// One pull or reduction. It succeeds when it is dropped without having failed.
pub(super) struct Task(Mutex<Option<Arc<Memory>>>);

impl Task {
    /// Each SG list lies in the view beside it.
    pub fn new(pieces: impl Iterator<Item = (u32, SgList, View)>, completion: Arc<Completion>) -> Arc<Self> {
        let (sg_lists, _views) = pieces.map(|(index, sg_list, view)| ((index, sg_list), view)).unzip();
        Arc::new(Self(Mutex::new(Some(Arc::new(Memory { sg_lists, _views, completion })))))
    }

    /// `None` once it has failed.
    pub fn memory(&self) -> Option<Arc<Memory>> {
        lock(&self.0).clone()
    }

    pub fn fail(&self, error: &Error) {
        let Some(memory) = lock(&self.0).take() else { return };
        memory.sg_lists.keys().for_each(|&index| memory.completion.fail_piece(index, error.clone()));
    }
}

#[derive(Clone)]
pub(super) enum Operation {
    /// From the owner with this id.
    Receive(RankId, Arc<Transfer>),
    Reduce(GroupId, Arc<ReduceSlice>),
}

/// One step of a task. Dropping it before it has ended fails the task.
pub(super) struct Subtask {
    pub task: Arc<Task>,
    pub operation: Operation,
    pub attempts: u32,
    has_ended: bool,
}

impl Subtask {
    pub fn new(task: &Arc<Task>, operation: Operation) -> Self {
        Self { task: Arc::clone(task), operation, attempts: 0, has_ended: false }
    }

    pub fn end(mut self, result: Result<()>) {
        result.unwrap_or_else(|error| self.task.fail(&error));
        self.has_ended = true;
    }
}

impl Drop for Subtask {
    fn drop(&mut self) {
        if !self.has_ended {
            self.task.fail(&error!(Closed, "the device's queue has stopped"));
        }
    }
}

/// Cuts pieces of these lengths into steps of at most `step_bytes`.
pub(super) fn cut(pieces: impl IntoIterator<Item = (u32, u64)>, step_bytes: u64) -> Vec<Ranges> {
    let (mut steps, mut room) = (Vec::<Ranges>::new(), 0);
    for (index, len_bytes) in pieces {
        let mut start = 0;
        while start < len_bytes {
            if room == 0 {
                steps.push(Ranges::new());
                room = step_bytes;
            }
            let end = len_bytes.min(start + room);
            steps.last_mut().expect("one has room").push((index, start..end));
            (room, start) = (room - (end - start), end);
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    #[test]
    fn small_pieces_share_a_step_and_large_ones_take_several() {
        let steps = super::cut([(3, 4), (5, 0), (7, 2), (9, 15)], 10);
        assert_eq!(steps, [vec![(3, 0..4), (7, 0..2), (9, 0..4)], vec![(9, 4..14)], vec![(9, 14..15)]]);
    }
}
