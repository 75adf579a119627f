//! Pieces that failed after their transport had written to them. Each is cleared before its key hears of it.

use std::sync::{Arc, mpsc};

use super::{Piece, Read, Stage};
use crate::id::ReadId;
use crate::layout::Batch;
use crate::memory::device::Accelerator;
use crate::peer::engine::Engine;
use crate::transport::{Completion, Landed, after_clearing, clear, clear_on_host};

impl Read {
    /// Takes note of how far its transports have written. They have let go.
    pub(super) fn take_watermarks(&mut self) {
        if let Some(marks) = self.watermarks.take() {
            for (index, piece) in self.pieces.iter_mut().enumerate().filter(|(_, piece)| !piece.is_in_place) {
                piece.written_bytes = marks.get(index);
            }
        }
    }

    /// What has been written of its pieces, and the device on which they all land.
    fn written(&self) -> (Batch, Option<&'static Accelerator>) {
        let pieces = || self.pieces.iter().filter(|piece| piece.written_bytes > 0);
        let written = |piece: &Piece| piece.target.slice(0..piece.written_bytes);
        (pieces().map(written).collect(), pieces().next().and_then(|piece| piece.view.accelerator()))
    }
}

impl Engine {
    /// Clears the pieces of a read, each of which has its `failure`, and then ends them.
    pub(super) fn clear_spoiled(&mut self, read: Read) {
        // A replica may have fetched the bytes that it offers, and must not go on to offer zeros.
        for piece in &read.pieces {
            if let Some(key) = self.ops.fetch(read.op).map(|fetch| fetch.key(piece.key_index)) {
                self.end_offers_under(&key, &piece.view);
            }
        }
        // Neither the owner nor a cancel knows this id.
        let (id, (targets, accelerator)) = (ReadId(self.next_id()), read.written());
        self.reads.insert(id, Read { stage: Stage::Clearing, ..read });
        let device_work = accelerator.map(|_| Arc::clone(&self.device_work));
        let then = self.resumer(move |engine, cleared| engine.handle_cleared(id, cleared));
        let completion = Completion::new(targets.len(), move |cleared| {
            drop(device_work);
            then(cleared)
        });
        // SAFETY: the pieces hold their writable views, and their keys stay open, until `handle_cleared`.
        unsafe { clear(targets, accelerator, &self.workers, completion) };
    }

    fn handle_cleared(&mut self, id: ReadId, cleared: Landed) {
        let Some(Read { owner, op, pieces, .. }) = self.reads.remove(&id) else { return };
        for mut piece in pieces {
            let failure = piece.failure.take().expect("only pieces that have failed are cleared");
            self.hand_over(owner, op, &piece, Err(after_clearing(failure, &cleared)));
        }
    }

    /// Clears what every read in flight has written, on this thread. The workers and the links have stopped.
    pub fn clear_unchecked(&mut self) {
        for read in self.reads.values_mut() {
            read.take_watermarks();
            match read.written() {
                // SAFETY: the pieces hold their writable views, and their ops have not ended.
                (targets, None) => unsafe { clear_on_host(&targets, 0..targets.len()) },
                (targets, accelerator) => {
                    let (done, cleared) = mpsc::channel();
                    let completion = Completion::new(targets.len(), move |cleared| _ = done.send(cleared));
                    // SAFETY: likewise, and this waits for the completion.
                    unsafe { clear(targets, accelerator, &self.workers, completion) };
                    if let Ok(Err(error)) = cleared.recv() {
                        tracing::warn!(%error, "cannot clear the destination of an unfinished read");
                    }
                }
            }
        }
    }
}
