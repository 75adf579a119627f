//! One rank's end of a group's communicator, on which the vendor's own reductions run.

use std::sync::{Arc, Weak};

use super::queue::{Command, DeviceQueue, Dialer, JoinedGroup, QueueHandles};
use super::task::{INPUT, OUT, Operation, ReduceSlice, Subtask, Task};
use crate::error::{Error, Result, ensure, error};
use crate::layout::{Batch, DType};
use crate::limits::DEVICE_STEP_BYTES;
use crate::memory::View;
use crate::memory::device::{Accelerator, Readiness};
use crate::order::{GroupId, RankId};
use crate::os::thread::lock;
use crate::transport::clearing::clear_on_device;
use crate::transport::{Completion, Watermarks, after_clearing};
use crate::wire::device::QueueAddress;
use crate::wire::group::ReduceOp;
use crate::wire::message::Transport;

/// The alignment of the slices of a reduction, and of its output in the staging memory.
pub(super) const ALIGNMENT: u64 = 512;

/// A device whose vendor's library can run some reduction.
pub(crate) struct Candidate(Arc<DeviceQueue>);

impl Candidate {
    pub fn new(
        device_queues: &QueueHandles,
        accelerator: &'static Accelerator,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<Self> {
        let queue = device_queues.queue(accelerator)?;
        ensure!(queue.library.reduces(dtype, op), Unsupported, "{} has no {op} of {dtype}", queue.transport);
        Ok(Self(queue))
    }

    pub fn transport(&self) -> Transport {
        self.0.transport
    }

    pub fn address(&self) -> QueueAddress {
        self.0.address
    }

    /// `ranks` are in rank order, and `dialer` leads to rank 0, which must join before another reduces.
    pub fn join(self, group_id: GroupId, ranks: Arc<[RankId]>, dialer: Arc<dyn Dialer>) -> GroupCommunicator {
        let (Self(queue), token) = (self, Arc::new(()));
        let coordinator = (ranks[0] != queue.rank_id()).then_some((ranks[0], dialer));
        let open = Arc::downgrade(&token);
        lock(&queue.joined).push(JoinedGroup { id: group_id, ranks: Arc::clone(&ranks), open: token });
        // The coordinator watches this rank from the first reduction on, also while its stream is busy.
        queue.post(Command::Submit(coordinator.clone(), Vec::new()));
        GroupCommunicator { queue, group_id, ranks, coordinator, open, running: Weak::new() }
    }
}

/// Dropping it ends the communicator on every rank.
pub(crate) struct GroupCommunicator {
    queue: Arc<DeviceQueue>,
    group_id: GroupId,
    ranks: Arc<[RankId]>,
    coordinator: Option<(RankId, Arc<dyn Dialer>)>,
    open: Weak<()>,
    running: Weak<Task>,
}

impl GroupCommunicator {
    pub fn ranks(&self) -> &[RankId] {
        &self.ranks
    }

    /// `None` once its communicator has been retired.
    pub fn group_id(&self) -> Option<GroupId> {
        (self.open.strong_count() > 0).then_some(self.group_id)
    }

    /// Reduces `input` of all ranks into `out`: all of it, or if `out` is shorter, this rank's part.
    /// `done` is called once nothing touches the views. After a failure, what it wrote has been cleared.
    pub fn reduce(
        &mut self,
        out: &View,
        input: &View,
        op: ReduceOp,
        done: impl FnOnce(Result<()>) + Send + Sync + 'static,
    ) {
        let (len_bytes, dtype) = (out.len_bytes(), input.dtype());
        let (parts, scatters) = (input.len_bytes() / len_bytes, input.len_bytes() > len_bytes);
        let (watermarks, accelerator) = (Arc::new(Watermarks::new(1)), self.queue.accelerator);
        let (written, target) = (Arc::clone(&watermarks), out.clone());
        let completion =
            Completion::with_watermarks(len_bytes + input.len_bytes(), Some(watermarks), move |landed| {
                let result = landed.and_then(|pulled| {
                    pulled.failures.into_iter().next().map_or(Ok(()), |failure| Err(failure.error))
                });
                let (Err(failure), written_bytes @ 1..) = (result.clone(), written.get(OUT as usize)) else {
                    drop(target);
                    return done(result);
                };
                // A call that a partner has aborted ends with stale bytes.
                let spoiled = Batch::from_iter([target.layout().sg_list().slice(0..written_bytes)]);
                let cleared = Completion::new(written_bytes, move |cleared| {
                    drop(target);
                    done(Err(after_clearing(failure, &cleared)))
                });
                // SAFETY: the completion holds the writable view.
                unsafe { clear_on_device(spoiled, accelerator, cleared) };
            });
        let pieces =
            [(OUT, out), (INPUT, input)].map(|(index, view)| (index, view.layout().sg_list(), view.clone()));
        let task = Task::new(pieces.into_iter(), completion);
        let slice_bytes = DEVICE_STEP_BYTES / (parts + u64::from(scatters)) / ALIGNMENT * ALIGNMENT;
        let subtask = |start: u64| {
            let out = start..len_bytes.min(start + slice_bytes);
            let input_of = |part| (INPUT, part * len_bytes + start..part * len_bytes + out.end);
            let inputs = (0..parts).map(input_of).collect();
            let slice = Arc::new(ReduceSlice { inputs, out, dtype, op, scatters });
            Subtask::new(&task, Operation::Reduce(self.group_id, slice))
        };
        let subtasks = (0..len_bytes).step_by(slice_bytes as usize).map(subtask).collect();
        self.running = Arc::downgrade(&task);
        let (queue, coordinator) = (Arc::clone(&self.queue), self.coordinator.clone());
        Readiness::of_all([out.readiness(), input.readiness()]).when_ready(move |ready| match ready {
            Ok(()) => queue.post(Command::Submit(coordinator, subtasks)),
            Err(error) => task.fail(&error),
        });
    }

    /// Fails the running reduction, here at once and then on every rank.
    pub fn close(&self, cause: &Error) {
        self.queue.post(Command::Close(self.group_id, cause.clone()));
        if let Some(task) = self.running.upgrade() {
            task.fail(cause);
        }
    }
}

impl Drop for GroupCommunicator {
    fn drop(&mut self) {
        self.close(&error!(PeerLost, "a rank has closed the group"));
    }
}
