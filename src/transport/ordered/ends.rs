//! The two ends of a link's `nccl` or `hccl` channel. They only hand pieces to their devices' queues.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::queue::{Command, DeviceQueue, Dialer, QueueHandles};
use super::task::{Operation, Subtask, Task, Transfer, cut};
use crate::error::{Result, ensure, error};
use crate::id::ReadId;
use crate::limits::DEVICE_STEP_BYTES;
use crate::memory::device::Direction;
use crate::order::RankId;
use crate::transport::Completion;
use crate::transport::device::{
    ChannelContext, DeviceOwnerEnd, DeviceReaderEnd, DeviceSource, DeviceTarget, ServedSources, decode,
    encode,
};
use crate::wire::device::TargetDevice;
use crate::wire::message::Transport;

/// Where a reader finds a piece.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Locator {
    rank_id: RankId,
    channel: u64,
}

struct Owner {
    transport: Transport,
    device_queues: Arc<QueueHandles>,
    channel: u64,
    sources: ServedSources,
}

pub(super) fn open_owner(transport: Transport, context: ChannelContext) -> Result<Box<dyn DeviceOwnerEnd>> {
    let channel = crate::os::random_u64()?;
    let sources = ServedSources::new((transport, channel));
    Ok(Box::new(Owner { transport, device_queues: context.device_queues, channel, sources }))
}

impl DeviceOwnerEnd for Owner {
    fn accept(&mut self, source: &DeviceSource, target_device: &TargetDevice) -> Result<Vec<u8>> {
        let device = source.sg_list.device();
        let accelerator = source.view.accelerator().filter(|_| self.transport.serves(device));
        let accelerator = accelerator.ok_or_else(|| error!(Unsupported, "the offer is on {device}"))?;
        let theirs = target_device.queue.clone().unwrap_or_else(|| Err(error!(Io, "it named no queue")));
        let theirs = theirs.map_err(|error| error.context("the reader"))?;
        let ours = self.device_queues.address(accelerator)?;
        let is_shared = ours.device == theirs.device && ours != theirs;
        ensure!(!is_shared, Unsupported, "the two processes share one device");
        Ok(encode(&Locator { rank_id: RankId(ours.rank_id), channel: self.channel }))
    }

    fn serve(&mut self, read: ReadId, sources: Vec<DeviceSource>, _: &TargetDevice) {
        self.sources.insert(read, sources);
    }

    fn sources(&mut self) -> &mut ServedSources {
        &mut self.sources
    }

    fn handle_control(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Io, "it sent a control message, which {} does not use", self.transport))
    }
}

struct Reader {
    device_queues: Arc<QueueHandles>,
    dialer: Arc<dyn Dialer>,
    /// One task for each of the owner's devices.
    pulls: FxHashMap<ReadId, Vec<Weak<Task>>>,
}

pub(super) fn open_reader(context: ChannelContext) -> Result<Box<dyn DeviceReaderEnd>> {
    let dialer = context.dialer.ok_or_else(|| error!(Unsupported, "it has no way to the owner"))?;
    Ok(Box::new(Reader { device_queues: context.device_queues, dialer, pulls: FxHashMap::default() }))
}

impl Reader {
    fn post(&mut self, read: ReadId, targets: Vec<DeviceTarget>, completion: &Arc<Completion>) -> Result<()> {
        let mut by_locator = BTreeMap::<Locator, Vec<_>>::new();
        for target in targets {
            by_locator.entry(decode(&target.locator)?).or_default().push(target);
        }
        for (Locator { rank_id, channel }, targets) in by_locator {
            let accelerator =
                targets[0].view.accelerator().ok_or_else(|| error!(Io, "it granted an empty piece"))?;
            let queue = self.device_queues.queue(accelerator)?;
            let steps =
                cut(targets.iter().map(|target| (target.index, target.sg_list.len())), DEVICE_STEP_BYTES);
            let pieces = targets.into_iter().map(|target| (target.index, target.sg_list, target.view));
            let task = Task::new(pieces, Arc::clone(completion));
            if rank_id == queue.rank_id() {
                copy_within(&queue, channel, read, task);
                continue;
            }
            let subtask = |ranges| {
                let transfer = Arc::new(Transfer { channel, read, ranges });
                Subtask::new(&task, Operation::Receive(rank_id, transfer))
            };
            let owner = Some((rank_id, Arc::clone(&self.dialer)));
            queue.post(Command::Submit(owner, steps.into_iter().map(subtask).collect()));
            self.pulls.entry(read).or_default().push(Arc::downgrade(&task));
        }
        Ok(())
    }
}

/// A device cannot be its own partner. A piece that has been recalled is left out, and fails the reader's check.
fn copy_within(queue: &DeviceQueue, channel: u64, read: ReadId, task: Arc<Task>) {
    let Some(memory) = task.memory() else { return };
    let pair = |(&index, target): (&u32, &crate::layout::SgList)| {
        let source = queue.source(channel, read, index)?;
        Some(((source.sg_list.clone(), memory.target(index, 0..target.len())), source))
    };
    let (pairs, sources): (Vec<_>, Vec<_>) = memory.sg_lists.iter().filter_map(pair).unzip();
    if pairs.iter().any(|(source, target)| source.len() != target.len()) {
        return task.fail(&error!(Io, "it granted a piece of another length"));
    }
    let done = move |result: Result<()>| {
        result.unwrap_or_else(|error| task.fail(&error));
        drop((sources, memory));
    };
    // SAFETY: `done` holds the sources and the targets.
    unsafe { queue.accelerator.dma.copy(Direction::OnDevice, pairs, done) };
}

impl DeviceReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<DeviceTarget>, completion: Arc<Completion>) {
        self.pulls.retain(|_, tasks| tasks.iter().any(|task| task.strong_count() > 0));
        if let Err(error) = self.post(read, targets, &completion) {
            completion.abort(&error);
            self.abort(read);
        }
    }

    /// The steps that have been requested still run, into staging memory, which keeps their communicator.
    fn abort(&mut self, read: ReadId) {
        for task in self.pulls.remove(&read).iter().flatten().filter_map(Weak::upgrade) {
            task.fail(&error!(Cancelled, "the read was given up"));
        }
    }

    fn handle_control(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Io, "it sent a control message, which this transport does not use"))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.pulls.keys().copied().collect::<Vec<_>>().into_iter().for_each(|read| self.abort(read));
    }
}
