//! The owner's end of staging. A chunk of device memory is first copied to a pinned slot. One of host memory goes as
//! it is, and is cut only for the reader's slots.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{CHUNKS_MAX, Slot, SlotSupply};
use crate::error::{Error, Result};
use crate::id::ReadId;
use crate::layout::{Batch, SgList};
use crate::limits::STAGING_SLOT_BYTES;
use crate::link::Link;
use crate::memory::View;
use crate::memory::device::{Accelerator, Direction, StagingSlot};
use crate::progress::{Mailer, Silence};
use crate::transport::OwnerEnd;
use crate::transport::device::DeviceSource;
use crate::wire::device::{Chunk, ChunkPart};
use crate::wire::message::{Grant, ToReader};

/// Keeps the ids of chunks, which the owner gives out, apart from those of the reader's reads.
const CHUNK_BIT: u64 = 1 << 63;
/// Block lists in one chunk. Parts beyond this are served, which needs none.
const DESCRIPTION_BYTES_MAX: usize = 256 << 10;

pub(crate) enum SendMail {
    Slot(Slot),
    /// The device has filled the slot of a chunk.
    Filled(ReadId, Vec<HostPart>, StagingSlot),
}

/// A part of a chunk, and where in host memory its bytes are.
pub(crate) struct HostPart {
    index: u32,
    range: Range<u64>,
    memory: Result<(View, SgList)>,
}

/// A range of one piece.
struct Span {
    index: u32,
    range: Range<u64>,
    /// The piece, or why it was recalled.
    source: Result<Arc<DeviceSource>>,
}

impl Span {
    fn accelerator(&self) -> Option<&'static Accelerator> {
        self.source.as_ref().ok()?.view.accelerator()
    }
}

/// What is left of the staged pieces of one read.
struct StagedRead {
    read: ReadId,
    spans: VecDeque<Span>,
    reaches_unmapped: bool,
}

impl StagedRead {
    /// Takes the next bytes that lie in one kind of memory.
    fn cut(&mut self) -> Vec<Span> {
        let device = |span: &Span| span.accelerator().map(Accelerator::device);
        let (first, mut spans, mut room) = (self.spans.front().map(device), Vec::new(), STAGING_SLOT_BYTES);
        while room > 0
            && let Some(span) = self.spans.front_mut().filter(|span| Some(device(span)) == first)
        {
            // A span that has been recalled is not cut to fit: this chunk refuses all of it.
            let (start, left) = (span.range.start, span.range.end - span.range.start);
            let len = if span.source.is_ok() { left.min(room) } else { left };
            spans.push(Span { index: span.index, range: start..start + len, source: span.source.clone() });
            (span.range.start, room) = (start + len, room.saturating_sub(len));
            self.spans.pop_front_if(|span| span.range.is_empty());
        }
        spans
    }
}

struct SentChunk {
    read: ReadId,
    reaches_unmapped: bool,
    /// The device is still filling its slot.
    is_filling: bool,
    slot: Option<StagingSlot>,
    /// The pieces whose own memory the host channel serves, in its order.
    served: Vec<u32>,
}

/// The staged reads of one link. They take turns.
pub(crate) struct SendPipeline {
    mailer: Mailer<SendMail>,
    reads: VecDeque<StagedRead>,
    chunks: FxHashMap<ReadId, SentChunk>,
    last_id: u64,
    slots: SlotSupply,
    stuck: Silence,
}

impl SendPipeline {
    pub fn new(mailer: Mailer<SendMail>) -> Self {
        let (reads, chunks, stuck) = Default::default();
        let slots = SlotSupply::new(Direction::ToHost, mailer.map(SendMail::Slot));
        Self { mailer, reads, chunks, last_id: 0, slots, stuck }
    }

    pub fn add(&mut self, read: ReadId, sources: Vec<DeviceSource>, reaches_unmapped: bool) {
        let span = |source: DeviceSource| Span {
            index: source.index,
            range: 0..source.sg_list.len(),
            source: Ok(Arc::new(source)),
        };
        if !sources.is_empty() {
            let spans = sources.into_iter().map(span).collect();
            self.reads.push_back(StagedRead { read, spans, reaches_unmapped });
        }
    }

    pub fn recall(&mut self, read: ReadId, index: u32, refusal: &Error, end: &mut dyn OwnerEnd) {
        let spans =
            self.reads.iter_mut().filter(|staged| staged.read == read).flat_map(|read| &mut read.spans);
        spans.filter(|span| span.index == index).for_each(|span| span.source = Err(refusal.clone()));
        for (&id, chunk) in self.chunks.iter().filter(|(_, chunk)| chunk.read == read) {
            if let Some(position) = chunk.served.iter().position(|&served| served == index) {
                end.recall(id, position);
            }
        }
    }

    pub fn release(&mut self, read: ReadId, end: &mut dyn OwnerEnd) {
        self.reads.retain(|staged| staged.read != read);
        self.chunks.extract_if(|_, chunk| chunk.read == read).for_each(|(id, _chunk)| end.release(id));
    }

    /// The reader has let go of a chunk.
    pub fn release_chunk(&mut self, id: ReadId, end: &mut dyn OwnerEnd) {
        if let Some(_chunk) = self.chunks.remove(&id) {
            end.release(id);
        }
    }

    /// Counts a tick; true once the device has finished no copy for `limit`.
    pub fn is_stuck(&mut self, period: Duration, limit: Duration) -> bool {
        self.stuck.outlasts_while(self.chunks.values().any(|chunk| chunk.is_filling), period, limit)
    }

    /// [`Self::pump`] must follow.
    pub fn handle_mail(&mut self, mail: SendMail, end: &mut dyn OwnerEnd, link: &mut Link) -> Result<()> {
        match mail {
            SendMail::Slot(slot) => self.slots.deliver(slot),
            SendMail::Filled(id, parts, slot) => {
                self.stuck.reset();
                self.announce(id, parts, Some(slot), end, link)?;
            }
        }
        Ok(())
    }

    /// Starts as many chunks as the window and the slots allow.
    pub fn pump(&mut self, end: &mut dyn OwnerEnd, link: &mut Link) -> Result<()> {
        while self.chunks.len() < CHUNKS_MAX
            && let Some(next) = self.reads.front()
        {
            let (accelerator, holds) = (next.spans[0].accelerator(), !self.chunks.is_empty());
            let slot = accelerator.and_then(|accelerator| self.slots.take(accelerator, holds));
            if accelerator.is_some() && slot.is_none() {
                break;
            }
            let (id, spans) = self.cut_chunk();
            match slot.transpose() {
                Ok(Some(slot)) => self.fill(id, spans, slot),
                unstaged => {
                    let part = |Span { index, range, source }| {
                        let source = unstaged.as_ref().map_err(Error::clone).and(source);
                        let memory = source.map(|own| (own.view.clone(), own.sg_list.slice(range.clone())));
                        HostPart { index, range, memory }
                    };
                    self.announce(id, spans.into_iter().map(part).collect(), None, end, link)?;
                }
            }
        }
        self.slots.delivered = None;
        Ok(())
    }

    fn cut_chunk(&mut self) -> (ReadId, Vec<Span>) {
        let mut staged = self.reads.pop_front().expect("the caller has seen it");
        let StagedRead { read, reaches_unmapped, .. } = staged;
        self.last_id += 1;
        let (id, spans) = (ReadId(CHUNK_BIT | self.last_id), staged.cut());
        let chunk = SentChunk { read, reaches_unmapped, is_filling: true, slot: None, served: Vec::new() };
        self.chunks.insert(id, chunk);
        self.reads.extend((!staged.spans.is_empty()).then_some(staged));
        (id, spans)
    }

    fn fill(&self, id: ReadId, spans: Vec<Span>, slot: StagingSlot) {
        let (mut pairs, mut parts, mut at) = (Vec::new(), Vec::new(), 0);
        for Span { index, range, source } in &spans {
            let pinned = slot.sg_list(at, range.end - range.start);
            at += pinned.len();
            pairs.extend(source.iter().map(|source| (source.sg_list.slice(range.clone()), pinned.clone())));
            let memory = Ok((slot.memory.clone(), pinned));
            parts.push(HostPart { index: *index, range: range.clone(), memory });
        }
        let accelerator = slot.accelerator();
        let then = self.mailer.callback(move |copied: Result<()>| {
            if let Err(error) = copied {
                parts.iter_mut().for_each(|part| part.memory = Err(error.clone()));
            }
            SendMail::Filled(id, parts, slot)
        });
        let done = move |copied| {
            drop(spans);
            then(copied);
        };
        // SAFETY: `done` holds the sources and the slot.
        unsafe { accelerator.dma.copy(Direction::ToHost, pairs, done) };
    }

    fn announce(
        &mut self,
        id: ReadId,
        host_parts: Vec<HostPart>,
        slot: Option<StagingSlot>,
        end: &mut dyn OwnerEnd,
        link: &mut Link,
    ) -> Result<()> {
        let Some(chunk) = self.chunks.get_mut(&id) else { return Ok(()) };
        (chunk.is_filling, chunk.slot) = (false, slot);
        let (mut parts, mut served, mut views, mut described) = (Vec::new(), Batch::default(), Vec::new(), 0);
        for HostPart { index, range, memory } in host_parts {
            let grant = memory.map_or_else(Grant::Refused, |(view, sg_list)| {
                described += sg_list.description_bytes();
                if described <= DESCRIPTION_BYTES_MAX
                    && let Some(exposure) = end.expose(&view, &sg_list, chunk.reaches_unmapped, link)
                {
                    return Grant::Exposed(Box::new(exposure));
                }
                served.push(sg_list);
                views.push(view);
                chunk.served.extend(chunk.slot.is_none().then_some(index));
                Grant::Served
            });
            parts.push(ChunkPart { index, range, grant });
        }
        if !views.is_empty() {
            // SAFETY: a slot is kept until its chunk is released, and an offer's memory until it is recalled.
            unsafe { end.serve(id, served, &views) }?;
        }
        link.queue(&ToReader::Chunk(Chunk { read: chunk.read, id, parts }));
        Ok(())
    }
}
