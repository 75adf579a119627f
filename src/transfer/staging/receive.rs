//! The reader's end of staging, which pulls each chunk that the owner announces. A chunk for host memory lands in
//! place. One for a device lands in a pinned slot, and is copied on from there while the next ones arrive.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::{CHUNKS_MAX, Slot, SlotSupply};
use crate::error::{Error, Result, ensure};
use crate::id::ReadId;
use crate::layout::SgList;
use crate::limits::STAGING_SLOT_BYTES;
use crate::link::Link;
use crate::memory::device::Direction;
use crate::progress::Mailer;
use crate::transfer::unasked;
use crate::transport::{Completion, Landed, ReaderEnd, Target};
use crate::wire::device::{Chunk, ChunkPart};
use crate::wire::message::{Grant, ToOwner};

pub(crate) enum ReceiveMail {
    Slot(Slot),
    /// The host channel has let go of this chunk.
    Landed(ReadId),
}

/// The staged pieces of a read, until the last chunk has been pulled.
struct StagedRead {
    /// Sorted by index, and all in one kind of memory.
    targets: Vec<Target>,
    unpulled_bytes: u64,
    completion: Arc<Completion>,
}

/// Where the bytes of one chunk go.
#[derive(Default)]
struct ChunkPlan {
    targets: Vec<Target>,
    /// From the slot to the device.
    onward: Vec<(SgList, SgList)>,
    len_bytes: u64,
}

impl StagedRead {
    /// Settles the parts that have no bytes to come.
    fn plan(&mut self, parts: Vec<ChunkPart>, slot: Option<&Slot>) -> Result<ChunkPlan> {
        let mut plan = ChunkPlan::default();
        for ChunkPart { index, range, grant } in parts {
            let found = self.targets.binary_search_by_key(&index, |target| target.index);
            let target = found.map(|position| &self.targets[position]).map_err(|_| unasked("a piece"))?;
            let len = range.end.wrapping_sub(range.start);
            let sound =
                range.start < range.end && range.end <= target.sg_list.len() && len <= self.unpulled_bytes;
            ensure!(sound, Io, "{}", unasked("a range"));
            self.unpulled_bytes -= len;
            let exposure = match (grant, slot) {
                (Grant::Refused(error), _) => Err(error),
                (_, Some(Err(error))) => Err(error.clone()),
                (Grant::Exposed(exposure), _) => Ok(Some(exposure)),
                (Grant::Served, _) => Ok(None),
                _ => return Err(unasked("a kind of chunk")),
            };
            let exposure = match exposure {
                Ok(exposure) => exposure,
                Err(error) => {
                    self.completion.fail_piece(index, error);
                    self.completion.settle(len);
                    continue;
                }
            };
            ensure!(plan.len_bytes + len <= STAGING_SLOT_BYTES, Io, "it sent a chunk that fits no slot");
            self.completion.touch(index, range.end);
            let (mut view, mut sg_list) = (&target.view, target.sg_list.slice(range));
            if let Some(Ok(slot)) = slot {
                let pinned = slot.sg_list(plan.len_bytes, len);
                plan.onward.push((pinned.clone(), sg_list));
                (view, sg_list) = (&slot.memory, pinned);
            }
            plan.targets.push(Target { index, sg_list, view: view.clone(), locator: exposure });
            plan.len_bytes += len;
        }
        Ok(plan)
    }
}

pub(crate) struct ReceivePipeline {
    mailer: Mailer<ReceiveMail>,
    reads: FxHashMap<ReadId, StagedRead>,
    /// Chunks that wait for a slot.
    waiting: VecDeque<Chunk>,
    /// Chunks that the host channel has, with their reads.
    pulling: FxHashMap<ReadId, (ReadId, Weak<Completion>)>,
    slots: SlotSupply,
}

impl ReceivePipeline {
    pub fn new(mailer: Mailer<ReceiveMail>) -> Self {
        let (reads, waiting, pulling) = Default::default();
        let slots = SlotSupply::new(Direction::ToDevice, mailer.map(ReceiveMail::Slot));
        Self { mailer, reads, waiting, pulling, slots }
    }

    /// # Safety
    /// The targets stay writable until the completion fires.
    pub unsafe fn expect(&mut self, read: ReadId, targets: Vec<Target>, completion: &Arc<Completion>) {
        let unpulled_bytes = targets.iter().map(|target| target.sg_list.len()).sum();
        if unpulled_bytes > 0 {
            self.reads
                .insert(read, StagedRead { targets, unpulled_bytes, completion: Arc::clone(completion) });
        }
    }

    pub fn abort(&mut self, read: ReadId, cause: &Error, end: &mut dyn ReaderEnd) {
        self.reads.remove(&read);
        self.waiting.retain(|chunk| chunk.read != read);
        for (&id, (_, completion)) in self.pulling.iter().filter(|(_, pulling)| pulling.0 == read) {
            completion.upgrade().inspect(|completion| completion.abort(cause));
            end.abort(id);
        }
    }

    /// Whether bytes are due from the host channel.
    pub fn is_pulling(&self) -> bool {
        !self.pulling.is_empty()
    }

    pub fn handle_chunk(&mut self, chunk: Chunk, end: &mut dyn ReaderEnd, link: &mut Link) -> Result<()> {
        ensure!(self.waiting.len() < CHUNKS_MAX, Io, "it sent more than {CHUNKS_MAX} chunks ahead");
        // The owner takes back the chunks of a read when it hears that the read was abandoned.
        self.waiting.extend(self.reads.contains_key(&chunk.read).then_some(chunk));
        self.pump(end, link)
    }

    pub fn handle_mail(&mut self, mail: ReceiveMail, end: &mut dyn ReaderEnd, link: &mut Link) -> Result<()> {
        match mail {
            ReceiveMail::Slot(slot) => self.slots.deliver(slot),
            ReceiveMail::Landed(chunk) => {
                self.pulling.remove(&chunk);
                link.queue(&ToOwner::Taken { chunk });
            }
        }
        self.pump(end, link)
    }

    /// Pulls as many chunks as the slots allow.
    fn pump(&mut self, end: &mut dyn ReaderEnd, link: &mut Link) -> Result<()> {
        while let Some(chunk) = self.waiting.front() {
            let staged = self.reads.get(&chunk.read).ok_or_else(|| unasked("a chunk"))?;
            let (accelerator, holds) = (staged.targets[0].view.accelerator(), self.is_pulling());
            let slot = accelerator.and_then(|accelerator| self.slots.take(accelerator, holds));
            if accelerator.is_some() && slot.is_none() {
                break;
            }
            self.pull(slot, end, link)?;
        }
        self.slots.delivered = None;
        Ok(())
    }

    fn pull(&mut self, slot: Option<Slot>, end: &mut dyn ReaderEnd, link: &mut Link) -> Result<()> {
        let Chunk { read, id, parts } = self.waiting.pop_front().expect("the caller has seen it");
        let staged = self.reads.get_mut(&read).expect("the caller has seen it");
        let ChunkPlan { targets, mut onward, len_bytes } = staged.plan(parts, slot.as_ref())?;
        let whole = Arc::clone(&staged.completion);
        if staged.unpulled_bytes == 0 {
            self.reads.remove(&read);
        }
        if targets.is_empty() {
            link.queue(&ToOwner::Taken { chunk: id });
            return Ok(());
        }
        let indices: Vec<_> = targets.iter().map(|target| target.index).collect();
        let taken = self.mailer.callback(ReceiveMail::Landed);
        let completion = Completion::new(len_bytes, move |landed: Landed| {
            taken(id);
            if let Ok(pulled) = &landed {
                // In the place of a piece that has failed, the slot still holds some earlier read.
                let mut has_landed =
                    indices.iter().map(|index| pulled.failures.iter().all(|failure| failure.index != *index));
                onward.retain(|_| has_landed.next() == Some(true));
            }
            whole.merge(landed);
            let Some(Ok(slot)) = slot.filter(|_| !whole.is_aborted()) else { return whole.settle(len_bytes) };
            let accelerator = slot.accelerator();
            let done = move |copied: Result<()>| {
                drop(slot);
                if let Err(error) = copied {
                    indices.iter().for_each(|&index| whole.fail_piece(index, error.clone()));
                }
                whole.settle(len_bytes);
            };
            // SAFETY: the contract of `expect`; `done` holds the read's completion and the slot.
            unsafe { accelerator.dma.copy(Direction::ToDevice, onward, done) };
        });
        self.pulling.insert(id, (read, Arc::downgrade(&completion)));
        // SAFETY: the chunk's completion holds the slot, and the completion of the read.
        unsafe { end.pull(id, targets, completion) };
        Ok(())
    }
}
