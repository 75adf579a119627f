//! Asks the likely owner of a small key while the directory is still being asked.
//!
//! Without the leader's index a fetch is two round trips. A guess makes them overlap: the owner of the last
//! single key is asked for this one by name. Only the directory decides, so the bytes count only if it then
//! names the very offer that they came from. Otherwise the read is asked for as usual.

use super::{INLINE_BYTES_MAX, Outbound, Stage};
use crate::error::{Result, ensure, error};
use crate::id::{Key, OpId, PeerId, ReadId};
use crate::memory::View;
use crate::peer::engine::Engine;
use crate::wire::directory::{Found, OfferFlags};
use crate::wire::message::{OfferBytes, ToOwner};

/// A link has one at a time.
pub(super) struct Guess {
    op: OpId,
    /// The read that waits for it, and has not been asked for.
    read: Option<ReadId>,
    /// `None` until the owner has answered.
    answer: Option<Option<OfferBytes>>,
}

impl Engine {
    /// Takes note of where a fetch of one key has found it.
    pub(in crate::peer::engine) fn note_likely_owner(&mut self, found: &Found) {
        // Reading a `send` consumes it, a store knows its values by id alone, and replicas take turns.
        let is_plain = |flags: OfferFlags| !(flags.sent || flags.stored || flags.replica);
        self.likely_owner = match &found.sources[..] {
            [source] if is_plain(source.flags) => Some(source.owner),
            _ => None,
        };
    }

    pub(in crate::peer::engine) fn guess(&mut self, op: OpId, key: &Key, view: &View, version: Option<u64>) {
        let len_bytes = view.len_bytes();
        let Some(owner) = self.likely_owner.filter(|_| len_bytes <= INLINE_BYTES_MAX) else { return };
        let Some(Outbound { open: Some(open), guess, .. }) = self.outbound.get_mut(&owner) else { return };
        let is_free = guess.as_ref().is_none_or(|guess| guess.answer.is_some());
        // On one machine the offer table is quicker.
        if is_free && view.device().is_host() && !open.transport.shares_memory() {
            *guess = Some(Guess { op, read: None, answer: None });
            self.tell(owner, &ToOwner::SpeculativeRead { key: Key::clone(key), version, len_bytes });
        }
    }

    /// Has a read wait for its op's guess, if that may hold all of it. [`Self::settle_guess`] must follow.
    pub(super) fn await_guess(&mut self, owner: PeerId, id: ReadId) -> bool {
        let (Some(read), Some(link)) = (self.reads.get_mut(&id), self.outbound.get_mut(&owner)) else {
            return false;
        };
        let is_whole = matches!(&read.pieces[..], [piece] if piece.as_whole().is_some());
        let is_its_own = |guess: &&mut Guess| guess.op == read.op && guess.read.is_none();
        let Some(guess) = link.guess.as_mut().filter(is_its_own).filter(|_| is_whole) else { return false };
        (guess.read, read.stage) = (Some(id), Stage::Asked { inline: true, direct: false });
        link.active.push((id, read.op));
        true
    }

    pub(super) fn handle_guessed(&mut self, owner: PeerId, sample: Option<OfferBytes>) -> Result<()> {
        let is_small = sample.as_ref().is_none_or(|sample| sample.bytes.len() as u64 <= INLINE_BYTES_MAX);
        ensure!(is_small, Io, "it answered a guess with too many bytes");
        let guess = self.outbound.get_mut(&owner).and_then(|link| link.guess.as_mut());
        let guess = guess.filter(|guess| guess.answer.is_none());
        guess.ok_or_else(|| error!(Io, "it answered a guess out of turn"))?.answer = Some(sample);
        self.settle_guess(owner);
        Ok(())
    }

    /// Once both the owner and the directory have answered, ends the read or asks for it after all.
    pub(in crate::peer::engine) fn settle_guess(&mut self, owner: PeerId) {
        let Some(link) = self.outbound.get_mut(&owner) else { return };
        let is_ripe = |guess: &mut Guess| guess.read.is_some() && guess.answer.is_some();
        let Some(Guess { op, read: Some(id), answer }) = link.guess.take_if(is_ripe) else { return };
        let Some(read) = self.reads.get_mut(&id).filter(|read| matches!(read.stage, Stage::Asked { .. }))
        else {
            return;
        };
        match answer.flatten().filter(|sample| sample.offer == read.pieces[0].offer) {
            Some(sample) => {
                if let Err(error) = self.handle_verdict(id, Vec::new(), &sample.bytes) {
                    self.lose_owner(owner, &error);
                }
            }
            None => {
                read.stage = Stage::Queued;
                link.active.retain(|active| active.0 != id);
                link.queued.entry(op).or_default().push_front(id);
                self.ask_next(owner);
            }
        }
    }
}
