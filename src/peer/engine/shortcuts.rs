//! Answers that a reader finds in shared memory, without a message.
//!
//! The leader's index stands in for asking the directory, and an owner's offer table for asking that owner.
//! Both are caches, so whatever they lack, and every retry, goes the long way.

use super::Engine;
use super::reads::{INLINE_BYTES_MAX, Piece};
use crate::id::{Key, OpId, PeerId};
use crate::layout::Footprint;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::View;
use crate::peer::FetchOptions;
use crate::progress::{Path, Traffic};
use crate::wire::directory::{Answer, Contact, IndexEntry};
use crate::wire::message::Transport;

/// More pieces than this come sooner in one message.
const SHOWN_PIECES_MAX: usize = 16;

impl Engine {
    pub const SHOWN_BYTES_MAX: u64 = INLINE_BYTES_MAX;

    /// All of a fetch of one whole key, if both boards have it. Returns its version.
    pub fn fetch_shown(&mut self, key: &str, view: &View, version: Option<u64>) -> Option<u64> {
        if !view.device().is_host() || !view.is_writable() || self.ops.queries() > 0 {
            return None;
        }
        let index = self.session.index().inspect(|index| index.warm(key))?;
        let (Footprint { spec, region, open_ended }, target) =
            (view.layout().footprint(), view.layout().sg_list());
        let found = index.find(key).filter(|_| !self.offers.has_key(key))?;
        let [source] = &found.sources[..] else { return None };
        let matches = version.is_none_or(|version| version == found.version)
            && (spec == found.spec && region == source.region && region.extent == spec.shape && !open_ended);
        let end = self.link_to(source.owner).filter(|_| matches)?.end.shared_memory()?;
        // SAFETY: the view is held, and was just found to be writable host memory.
        unsafe { end.copy_offer(source.offer, &target) }.then(|| {
            self.transport_stats(Transport::Shm).count_received(Path::Inline, target.len());
            found.version
        })
    }

    /// The keys that the index answers, in order, and their owners sorted by peer.
    pub(super) fn look_up(&mut self, keys: &[Key], options: &FetchOptions) -> (Vec<Answer>, Vec<Contact>) {
        let (mut answers, mut contacts) = (Vec::new(), Vec::new());
        // A fetch follows this peer's own deletes and offers, which the index may not show yet.
        let may_overtake = self.ops.queries() > 1;
        if options.relay || may_overtake || keys.len() > MESSAGE_ITEMS_MAX {
            return (answers, contacts);
        }
        let Some(index) = self.session.index() else { return (answers, contacts) };
        for (position, key) in (0..).zip(keys).filter(|(_, key)| !self.offers.has_key(key)) {
            if let Some(IndexEntry { found, owner, .. }) = index.look_up(key)
                && options.version.is_none_or(|version| version == found.version)
            {
                answers.push((position, Ok(found)));
                contacts.push(owner);
            }
        }
        contacts.sort_unstable_by_key(|contact| contact.peer);
        contacts.dedup_by_key(|contact| contact.peer);
        (answers, contacts)
    }

    /// Ends the pieces that their owner shows, and returns the others.
    pub(super) fn copy_shown(&mut self, op: OpId, owner: PeerId, mut pieces: Vec<Piece>) -> Vec<Piece> {
        if pieces.len() > SHOWN_PIECES_MAX
            || pieces.iter().map(Piece::len_bytes).sum::<u64>() > INLINE_BYTES_MAX
        {
            return pieces;
        }
        pieces.retain(|piece| {
            let Some(((index, offer, target), open)) = piece.as_whole().zip(self.link_to(owner)) else {
                return true;
            };
            // SAFETY: the piece holds the writable view of host memory in which its target lies.
            if !open.end.shared_memory().is_some_and(|end| unsafe { end.copy_offer(offer, target) }) {
                return true;
            }
            self.transport_stats(Transport::Shm).count_received(Path::Inline, target.len());
            self.end_piece((op, index), (owner, offer), Ok(Traffic::over(Transport::Shm, target.len())));
            false
        });
        pieces
    }
}
