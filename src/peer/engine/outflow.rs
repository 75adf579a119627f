//! The owner's side of staging: pieces go over the host channel in chunks, a few ahead.
//!
//! A chunk of device memory is first copied to a pinned slot. One of host memory goes as it is, and is
//! cut only for the reader's slots. Either way the host channel sees a small read of host memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Engine;
use super::grants::Inbound;
use crate::error::{Error, Result};
use crate::id::ReadId;
use crate::layout::{Batch, SgList};
use crate::limits::{STAGING_SLOT_BYTES, STAGING_SLOTS};
use crate::memory::View;
use crate::memory::device::{Accelerator, Direction, StagingSlot};
use crate::progress::Silence;
use crate::transport::OwnerEnd;
use crate::transport::device::DeviceSource;
use crate::wire::device::{Chunk, ChunkPart};
use crate::wire::message::{Grant, ToReader};

/// Chunks in flight on one link.
pub(super) const CHUNKS_MAX: usize = STAGING_SLOTS / 2;
/// Keeps the ids of chunks, which the owner gives out, apart from those of the reader's reads.
const CHUNK_BIT: u64 = 1 << 63;
/// Block lists in one chunk. Parts beyond this are served, which needs none.
const DESCRIPTION_BYTES_MAX: usize = 256 << 10;

/// What is left of one piece.
struct Rest {
    index: u32,
    range: Range<u64>,
    /// Or why it was recalled.
    source: Result<Arc<DeviceSource>>,
}

impl Rest {
    fn accelerator(&self) -> Option<&'static Accelerator> {
        self.source.as_ref().ok()?.view.accelerator()
    }
}

struct Flow {
    read: ReadId,
    rests: VecDeque<Rest>,
    reaches_unmapped: bool,
}

impl Flow {
    /// Takes the next bytes that lie in one kind of memory.
    fn cut(&mut self) -> Vec<Rest> {
        let place = |rest: &Rest| rest.accelerator().map(Accelerator::device);
        let (first, mut shares, mut room) = (self.rests.front().map(place), Vec::new(), STAGING_SLOT_BYTES);
        while room > 0
            && let Some(rest) = self.rests.front_mut().filter(|rest| Some(place(rest)) == first)
        {
            // What has been recalled takes no room, and ends at once.
            let (start, left) = (rest.range.start, rest.range.end - rest.range.start);
            let len = if rest.source.is_ok() { left.min(room) } else { left };
            shares.push(Rest { index: rest.index, range: start..start + len, source: rest.source.clone() });
            (rest.range.start, room) = (start + len, room.saturating_sub(len));
            self.rests.pop_front_if(|rest| rest.range.is_empty());
        }
        shares
    }
}

struct Sent {
    read: ReadId,
    /// The device is still filling its slot.
    copying: bool,
    _slot: Option<StagingSlot>,
    /// The pieces whose own memory the host channel serves, in its order.
    served: Vec<u32>,
}

/// The staged reads of one link. They take turns.
#[derive(Default)]
pub(super) struct Outflow {
    flows: VecDeque<Flow>,
    chunks: FxHashMap<ReadId, Sent>,
    last_id: u64,
    awaits_slot: bool,
    stuck: Silence,
}

impl Outflow {
    pub fn add(&mut self, read: ReadId, sources: Vec<DeviceSource>, reaches_unmapped: bool) {
        let rest = |source: DeviceSource| Rest {
            index: source.index,
            range: 0..source.sg_list.len(),
            source: Ok(Arc::new(source)),
        };
        if !sources.is_empty() {
            self.flows.push_back(Flow {
                read,
                rests: sources.into_iter().map(rest).collect(),
                reaches_unmapped,
            });
        }
    }

    pub fn recall(&mut self, read: ReadId, index: u32, refusal: &Error, end: &mut dyn OwnerEnd) {
        let rests = self.flows.iter_mut().filter(|flow| flow.read == read).flat_map(|flow| &mut flow.rests);
        rests.filter(|rest| rest.index == index).for_each(|rest| rest.source = Err(refusal.clone()));
        for (&id, sent) in self.chunks.iter().filter(|(_, sent)| sent.read == read) {
            sent.served
                .iter()
                .position(|&served| served == index)
                .inspect(|&position| end.recall(id, position));
        }
    }

    /// True if other reads are waiting.
    pub fn release(&mut self, read: ReadId, end: &mut dyn OwnerEnd) -> bool {
        self.flows.retain(|flow| flow.read != read);
        self.chunks.extract_if(|_, sent| sent.read == read).for_each(|(id, _sent)| end.release(id));
        !self.flows.is_empty()
    }

    /// Counts a tick; true once the device has finished no copy for `limit`.
    pub fn is_stuck(&mut self, period: Duration, limit: Duration) -> bool {
        if !self.chunks.values().any(|sent| sent.copying) {
            self.stuck.reset();
            return false;
        }
        self.stuck.outlasts(period, limit)
    }
}

/// A part of a chunk, and where in host memory its bytes are.
type Placed = (u32, Range<u64>, Result<(View, SgList)>);

impl Inbound {
    fn announce(
        &mut self,
        id: ReadId,
        placed: Vec<Placed>,
        slot: Option<StagingSlot>,
        reaches_unmapped: bool,
    ) -> Result<()> {
        let Some(sent) = self.outflow.chunks.get_mut(&id) else { return Ok(()) };
        let (mut parts, mut served, mut views, mut described) = (Vec::new(), Batch::default(), Vec::new(), 0);
        for (index, range, place) in placed {
            let grant = place.map_or_else(Grant::Refused, |(view, sg_list)| {
                described += sg_list.description_bytes();
                let exposure = (described <= DESCRIPTION_BYTES_MAX)
                    .then(|| self.end.expose(&view, &sg_list, reaches_unmapped, &mut self.port.link));
                if let Some(exposure) = exposure.flatten() {
                    return Grant::Exposed(Box::new(exposure));
                }
                served.push(sg_list);
                views.push(view);
                sent.served.extend(slot.is_none().then_some(index));
                Grant::Served
            });
            parts.push(ChunkPart { index, range, grant });
        }
        (sent.copying, sent._slot) = (false, slot);
        if !views.is_empty() {
            // SAFETY: a slot is kept until its chunk is released, and an offer's memory until it is recalled.
            unsafe { self.end.serve(id, served, &views) }?;
        }
        self.port.link.queue(&ToReader::Chunk(Chunk { read: sent.read, id, parts }));
        Ok(())
    }
}

impl Engine {
    /// Starts as many chunks as the window and the slots allow. `offered` is a slot that the link waited for.
    pub(super) fn pump(&mut self, token: u64, mut offered: Option<Result<StagingSlot>>) -> Result<()> {
        while let Some(Inbound { outflow, .. }) = self.inbound.get_mut(&token)
            && outflow.chunks.len() < CHUNKS_MAX
            && let Some(flow) = outflow.flows.front()
        {
            let slot = match flow.rests[0].accelerator() {
                None => None,
                Some(accelerator) => {
                    let fits = |slot: &Result<StagingSlot>| {
                        slot.iter().all(|slot| slot.device() == accelerator.device())
                    };
                    let holds = !outflow.chunks.is_empty();
                    let slot = offered.take().filter(fits);
                    let slot =
                        slot.or_else(|| accelerator.staging(Direction::ToHost).try_slot(holds).map(Ok));
                    if slot.is_none() {
                        if !holds && !std::mem::replace(&mut outflow.awaits_slot, true) {
                            let then =
                                self.resumer(move |engine, slot| engine.handle_outgoing_slot(token, slot));
                            accelerator.staging(Direction::ToHost).await_slot(then);
                        }
                        break;
                    }
                    slot
                }
            };
            self.start_chunk(token, slot)?;
        }
        Ok(())
    }

    /// [`Self::pump`] at the end of this turn, for callers under which the link may not go away.
    pub(super) fn pump_later(&self, token: u64) {
        self.resumer(move |engine, ()| engine.pump_or_lose(token, None))(());
    }

    fn pump_or_lose(&mut self, token: u64, offered: Option<Result<StagingSlot>>) {
        if let Err(error) = self.pump(token, offered) {
            self.lose_reader(token, &error);
        }
    }

    fn handle_outgoing_slot(&mut self, token: u64, slot: Result<StagingSlot>) {
        self.inbound.get_mut(&token).into_iter().for_each(|link| link.outflow.awaits_slot = false);
        self.pump_or_lose(token, Some(slot));
    }

    fn start_chunk(&mut self, token: u64, slot: Option<Result<StagingSlot>>) -> Result<()> {
        self.unflushed.insert(token);
        let link = self.link_from(token);
        let outflow = &mut link.outflow;
        let mut flow = outflow.flows.pop_front().expect("the caller has seen it");
        let (shares, reaches_unmapped) = (flow.cut(), flow.reaches_unmapped);
        outflow.last_id += 1;
        let id = ReadId(CHUNK_BIT | outflow.last_id);
        outflow.chunks.insert(id, Sent { read: flow.read, copying: true, _slot: None, served: Vec::new() });
        outflow.flows.extend((!flow.rests.is_empty()).then_some(flow));

        let slot = match slot.transpose() {
            Ok(Some(slot)) => slot,
            unstaged => {
                let place = |Rest { index, range, source }| {
                    let source = unstaged.as_ref().map_err(Error::clone).and(source);
                    let place =
                        source.map(|source| (source.view.clone(), source.sg_list.slice(range.clone())));
                    (index, range, place)
                };
                return link.announce(id, shares.into_iter().map(place).collect(), None, reaches_unmapped);
            }
        };
        let (mut pairs, mut placed, mut at) = (Vec::new(), Vec::<Placed>::new(), 0);
        for Rest { index, range, source } in &shares {
            let pinned = slot.sg_list(at, range.end - range.start);
            at += pinned.len();
            pairs.extend(source.iter().map(|source| (source.sg_list.slice(range.clone()), pinned.clone())));
            placed.push((*index, range.clone(), Ok((slot.memory.clone(), pinned))));
        }
        let (accelerator, then) = (
            slot.accelerator(),
            self.resumer(move |engine, copied: Result<()>| {
                let Some(link) = engine.inbound.get_mut(&token) else { return };
                copied.err().inspect(|error| placed.iter_mut().for_each(|part| part.2 = Err(error.clone())));
                link.outflow.stuck.reset();
                engine.unflushed.insert(token);
                match link.announce(id, placed, Some(slot), reaches_unmapped) {
                    Ok(()) => engine.pump_or_lose(token, None),
                    Err(error) => engine.lose_reader(token, &error),
                }
            }),
        );
        // SAFETY: the callback holds the sources and the slot.
        unsafe {
            accelerator.dma.copy(Direction::ToHost, pairs, move |copied| {
                drop(shares);
                then(copied);
            })
        };
        Ok(())
    }

    pub(super) fn handle_taken(&mut self, token: u64, id: ReadId) -> Result<()> {
        let link = self.link_from(token);
        link.outflow.chunks.remove(&id).inspect(|_| link.end.release(id));
        self.pump(token, None)
    }
}
