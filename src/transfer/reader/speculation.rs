//! Speculative reads: asking the likely owner of a small tensor for it by name, while its offer is still being found.
//!
//! The bytes count only if the op then reads the very offer that they came from. Otherwise that read is asked for as
//! usual, so two round trips overlap at best, and nothing is decided by the speculation.

use super::Reader;
use super::read::Stage;
use crate::error::{Result, ensure, error};
use crate::id::{OpId, PeerId, ReadId};
use crate::layout::SgList;
use crate::limits::SMALL_BYTES_MAX;
use crate::memory::copy::{self, Stores};
use crate::wire::message::{OfferBytes, OfferName, ToOwner};

/// A link has one at a time.
pub(super) struct Speculation {
    op: OpId,
    /// The read that waits for it, and has not been asked for.
    read: Option<ReadId>,
    /// `None` until the owner has answered.
    answer: Option<Option<OfferBytes>>,
}

impl Reader {
    /// Does nothing unless there is a link that is free for it. `len_bytes` are to land in host memory.
    pub fn speculate(&mut self, owner: PeerId, op: OpId, name: OfferName, len_bytes: u64) {
        let Some(state) = self.owners.get_mut(&owner) else { return };
        let is_free = state.speculation.as_ref().is_none_or(|last| last.answer.is_some());
        // On one machine the offer table is quicker.
        let is_remote = state.link.as_ref().is_some_and(|link| !link.transport.shares_memory());
        if is_free && is_remote && len_bytes <= SMALL_BYTES_MAX {
            state.speculation = Some(Speculation { op, read: None, answer: None });
            self.tell(owner, &ToOwner::SpeculativeRead { name, len_bytes });
        }
    }

    /// Has a new read wait for its op's speculation, if that may hold all of it.
    pub(super) fn await_speculation(&mut self, owner: PeerId, id: ReadId) -> bool {
        let (Some(read), Some(state)) = (self.reads.get_mut(&id), self.owners.get_mut(&owner)) else {
            return false;
        };
        let Some(speculation) = &mut state.speculation else { return false };
        let is_whole = matches!(&read.pieces[..], [piece] if piece.is_whole());
        if !is_whole || speculation.op != read.origin.op || speculation.read.is_some() {
            return false;
        }
        (speculation.read, read.stage) = (Some(id), Stage::Asked { inline: true, direct: false });
        state.window.activate(id, read.origin.op);
        self.settle_speculation(owner);
        true
    }

    pub(super) fn handle_speculated(&mut self, owner: PeerId, sample: Option<OfferBytes>) -> Result<()> {
        let is_small = sample.as_ref().is_none_or(|sample| sample.bytes.len() as u64 <= SMALL_BYTES_MAX);
        ensure!(is_small, Io, "it answered a speculative read with too many bytes");
        let speculation = self.owners.get_mut(&owner).and_then(|state| state.speculation.as_mut());
        let speculation = speculation.filter(|speculation| speculation.answer.is_none());
        speculation.ok_or_else(|| error!(Io, "it answered a speculative read out of turn"))?.answer =
            Some(sample);
        self.settle_speculation(owner);
        Ok(())
    }

    /// Once there is both an answer and a read, ends that read or asks for it after all.
    fn settle_speculation(&mut self, owner: PeerId) {
        let Some(state) = self.owners.get_mut(&owner) else { return };
        let is_ripe =
            |speculation: &mut Speculation| speculation.read.is_some() && speculation.answer.is_some();
        let Some(Speculation { op, read: Some(id), answer }) = state.speculation.take_if(is_ripe) else {
            return;
        };
        let Some(read) = self.reads.get_mut(&id).filter(|read| matches!(read.stage, Stage::Asked { .. }))
        else {
            return;
        };
        match answer.flatten().filter(|sample| sample.offer == read.pieces[0].offer) {
            Some(OfferBytes { bytes, .. }) if bytes.len() as u64 == read.pieces[0].len_bytes() => {
                let (address, len) = (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64);
                let source = SgList::contiguous(address, len);
                // SAFETY: the lengths were just compared, and the piece holds its writable view of host memory.
                unsafe { copy::run(source.steps(0..len, &read.pieces[0].target, 0), Stores::Cached) };
                self.end_read(id, None);
            }
            Some(_) => self.close_link(owner, &error!(Io, "it sent the wrong number of bytes")),
            None => {
                read.stage = Stage::Queued;
                state.window.deactivate(id);
                state.window.queue_of(op).push_front(id);
                self.ask_next(owner);
            }
        }
    }
}
