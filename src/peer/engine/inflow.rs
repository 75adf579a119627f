//! The reader's side of staging: it pulls each chunk that the owner announces.
//!
//! A chunk for host memory lands in place. One for a device lands in a pinned slot, and is copied on
//! from there while the next ones arrive.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::Engine;
use super::channels::unasked;
use super::outflow::CHUNKS_MAX;
use crate::error::{Error, Result, ensure};
use crate::id::{PeerId, ReadId};
use crate::layout::SgList;
use crate::limits::STAGING_SLOT_BYTES;
use crate::memory::View;
use crate::memory::device::{Direction, StagingSlot};
use crate::transport::{Completion, Landed, ReaderEnd, Target};
use crate::wire::device::{Chunk, ChunkPart};
use crate::wire::message::{Grant, ToOwner};

/// The staged pieces of a read, until the last chunk has been pulled.
struct Staged {
    /// Sorted by index, and all in one kind of memory.
    targets: Vec<Target>,
    unpulled_bytes: u64,
    completion: Arc<Completion>,
}

#[derive(Default)]
pub(super) struct Inflow {
    reads: FxHashMap<ReadId, Staged>,
    /// Chunks that wait for a slot.
    waiting: VecDeque<Chunk>,
    /// Chunks that the host channel has, with their reads.
    pulling: FxHashMap<ReadId, (ReadId, Weak<Completion>)>,
    awaits_slot: bool,
}

impl Inflow {
    /// # Safety
    /// The targets stay writable until the completion fires.
    pub unsafe fn expect(&mut self, read: ReadId, targets: Vec<Target>, completion: &Arc<Completion>) {
        let unpulled_bytes = targets.iter().map(|target| target.sg_list.len()).sum();
        if unpulled_bytes > 0 {
            self.reads.insert(read, Staged { targets, unpulled_bytes, completion: Arc::clone(completion) });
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
}

/// A chunk, sorted out.
#[derive(Default)]
struct Plan {
    targets: Vec<Target>,
    /// From the slot to the device.
    onward: Vec<(SgList, SgList)>,
    len_bytes: u64,
}

impl Staged {
    /// Settles the parts that have no bytes to come.
    fn plan(&mut self, parts: Vec<ChunkPart>, slot: Option<Result<&StagingSlot, &Error>>) -> Result<Plan> {
        let mut plan = Plan::default();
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
            let (mut view, mut sg_list): (&View, _) = (&target.view, target.sg_list.slice(range));
            if let Some(Ok(slot)) = slot {
                let pinned = slot.sg_list(plan.len_bytes, len);
                plan.onward.push((pinned.clone(), sg_list));
                (view, sg_list) = (&slot.memory, pinned);
            }
            plan.targets.push(Target { index, sg_list, view: view.clone(), exposure });
            plan.len_bytes += len;
        }
        Ok(plan)
    }
}

impl Engine {
    pub(super) fn handle_chunk(&mut self, owner: PeerId, chunk: Chunk) -> Result<()> {
        let inflow = &mut self.link_to(owner).expect("the chunk came over it").inflow;
        ensure!(inflow.waiting.len() < CHUNKS_MAX, Io, "it sent more than {CHUNKS_MAX} chunks ahead");
        // The owner takes back the chunks of a read when it hears that the read was abandoned.
        inflow.waiting.extend(inflow.reads.contains_key(&chunk.read).then_some(chunk));
        self.pull_chunks(owner, None)
    }

    /// Pulls as many chunks as the slots allow. `offered` is a slot that the link waited for.
    fn pull_chunks(&mut self, owner: PeerId, mut offered: Option<Result<StagingSlot>>) -> Result<()> {
        while let Some(open) = self.link_to(owner)
            && let Some(chunk) = open.inflow.waiting.front()
        {
            let (inflow, token) = (&open.inflow, open.port.token);
            let staged = inflow.reads.get(&chunk.read).ok_or_else(|| unasked("a chunk"))?;
            let mut slot = None;
            if let Some(accelerator) = staged.targets[0].view.accelerator() {
                let fits = |slot: &Result<StagingSlot>| {
                    slot.iter().all(|slot| slot.device() == accelerator.device())
                };
                let holds = inflow.is_pulling();
                slot = offered.take().filter(fits);
                slot = slot.or_else(|| accelerator.staging(Direction::ToDevice).try_slot(holds).map(Ok));
                if slot.is_none() {
                    if !holds && !std::mem::replace(&mut open.inflow.awaits_slot, true) {
                        let then = self.resumer(move |engine, slot| engine.handle_incoming_slot(token, slot));
                        accelerator.staging(Direction::ToDevice).await_slot(then);
                    }
                    break;
                }
            }
            self.pull_chunk(owner, slot)?;
        }
        Ok(())
    }

    fn pull_or_lose(&mut self, owner: PeerId, offered: Option<Result<StagingSlot>>) {
        if let Err(error) = self.pull_chunks(owner, offered) {
            self.lose_owner(owner, &error);
        }
    }

    fn handle_incoming_slot(&mut self, token: u64, slot: Result<StagingSlot>) {
        let Some(&owner) = self.owners.get(&token) else { return };
        self.link_to(owner).into_iter().for_each(|open| open.inflow.awaits_slot = false);
        self.pull_or_lose(owner, Some(slot));
    }

    fn pull_chunk(&mut self, owner: PeerId, slot: Option<Result<StagingSlot>>) -> Result<()> {
        let open = self.link_to(owner).expect("the caller has seen it");
        let (token, inflow) = (open.port.token, &mut open.inflow);
        let Chunk { read, id, parts } = inflow.waiting.pop_front().expect("the caller has seen it");
        let staged = inflow.reads.get_mut(&read).expect("the caller has seen it");
        let Plan { targets, mut onward, len_bytes } =
            staged.plan(parts, slot.as_ref().map(Result::as_ref))?;
        let whole = Arc::clone(&staged.completion);
        if staged.unpulled_bytes == 0 {
            inflow.reads.remove(&read);
        }
        if targets.is_empty() {
            self.tell(owner, &ToOwner::Taken { chunk: id });
            return Ok(());
        }
        let indices: Vec<_> = targets.iter().map(|target| target.index).collect();
        let taken = self.resumer(move |engine, ()| engine.handle_chunk_landed(token, id));
        let completion = Completion::new(len_bytes, move |landed: Landed| {
            taken(());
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
                copied.err().inspect(|error| {
                    indices.iter().for_each(|&index| whole.fail_piece(index, error.clone()))
                });
                whole.settle(len_bytes);
            };
            // SAFETY: the contract of `expect`; `done` holds the read's completion and the slot.
            unsafe { accelerator.dma.copy(Direction::ToDevice, onward, done) };
        });
        let open = self.link_to(owner).expect("just used");
        open.inflow.pulling.insert(id, (read, Arc::downgrade(&completion)));
        // SAFETY: the chunk's completion holds the slot, and the completion of the read.
        unsafe { open.end.pull(id, targets, completion) };
        Ok(())
    }

    fn handle_chunk_landed(&mut self, token: u64, id: ReadId) {
        let Some(&owner) = self.owners.get(&token) else { return };
        let Some(open) = self.link_to(owner) else { return };
        open.inflow.pulling.remove(&id);
        self.tell(owner, &ToOwner::Taken { chunk: id });
        self.pull_or_lose(owner, None);
    }
}
