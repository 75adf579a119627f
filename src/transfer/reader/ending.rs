//! How a read ends: each piece passes, or is cleared and fails, or is asked for again.
//!
//! No piece ends while a transport may still write its memory, or while that holds bytes that failed the check.

use std::sync::mpsc;

use super::read::{Attempt, Piece, Read, Stage};
use super::{Mail, Origin, ReadEvent, Reader};
use crate::error::{Error, ErrorKind};
use crate::id::{PeerId, ReadId};
use crate::progress::Traffic;
use crate::transfer::revoked;
use crate::transport::{Completion, Landed, Permits, after_clearing, clear, clear_on_host};
use crate::wire::message::ToOwner;

/// How often a piece is asked for again because its channel has found that it needs another path.
const RETRIES_MAX: u32 = 4;

impl Reader {
    pub(super) fn handle_landed(&mut self, id: ReadId, landed: Landed) {
        let Some(read) = self.reads.get_mut(&id) else { return };
        read.stage = Stage::Checking { used_fallback: false };
        let owner = read.owner;
        match (read.abort.take(), landed) {
            (Some(cause), _) => self.abandon(id, &cause),
            // A channel that has failed a whole pull is of no further use.
            (None, Err(error)) => self.close_link(owner, &error),
            #[cfg(test)]
            (None, Ok(_)) if crate::testing::planted::Bug::NoCheckAfterCopy.is_planted() => {
                self.tell(owner, &ToOwner::Abandon { read: id });
                self.end_read(id, None);
            }
            (None, Ok(pulled)) => {
                let (check, is_claimed) = (read.check(id, pulled), read.is_claimed);
                let claimer = self.link_to(owner).and_then(|link| link.end.claimer());
                match is_claimed && claimer.is_some_and(|claimer| claimer.stands(id)) {
                    true => self.end_read(id, None),
                    false => self.tell(owner, &check),
                }
            }
        }
    }

    /// Fails a read, at once or when nothing writes its targets.
    pub(super) fn abandon(&mut self, id: ReadId, cause: &Error) {
        let Some(read) = self.reads.get_mut(&id) else { return };
        let owner = read.owner;
        match &read.stage {
            Stage::Queued => self.end_read(id, Some(cause)),
            // The rest of its payload is discarded. What has landed was offered, and may stay.
            Stage::Landing(_) => {
                read.pieces.iter_mut().for_each(|piece| piece.is_written = true);
                self.end_read(id, Some(cause));
            }
            Stage::Asked { .. } | Stage::Checking { .. } => {
                self.tell(owner, &ToOwner::Abandon { read: id });
                self.end_read(id, Some(cause));
            }
            Stage::Pulling { completion, .. } => {
                completion.upgrade().inspect(|completion| completion.abort(cause));
                read.abort.get_or_insert_with(|| cause.clone());
                if let Some(link) = self.link_to(owner) {
                    link.abort(id, cause);
                }
                #[cfg(test)]
                if crate::testing::planted::Bug::EndBeforeQuiet.is_planted() {
                    self.handle_landed(id, Ok(Default::default()));
                }
            }
            Stage::Clearing => _ = read.abort.get_or_insert_with(|| cause.clone()),
        }
    }

    /// Without a `cause`, the pieces that have no failure have passed their check.
    pub(super) fn end_read(&mut self, id: ReadId, cause: Option<&Error>) {
        let Some(mut read) = self.remove_read(id) else { return };
        read.take_watermarks();
        let Read { owner, origin, pieces, stage, .. } = read;
        let claimer = self.link_to(owner).and_then(|link| link.end.claimer());
        if claimer.is_some_and(|claimer| claimer.release(id, cause.is_none())) {
            self.tell(owner, &ToOwner::Released);
        }
        self.return_permits(owner);
        let used_fallback = matches!(stage, Stage::Checking { used_fallback: true });
        let host = self.owners.get_mut(&owner).and_then(|state| {
            state.window.deactivate(id);
            let transport = state.link.as_ref()?.transport;
            Some(transport.fallback().filter(|_| used_fallback).unwrap_or(transport))
        });
        tracing::debug!(peer = %owner, pieces = pieces.len(), error = cause.map(Error::message), "a read ended");
        let (mut spoiled, mut failed) = (Vec::new(), Vec::new());
        for mut piece in pieces {
            let Attempt { path, channel, refusal, failure, .. } = &piece.attempt;
            let error = match (refusal.as_ref().or(cause).or(failure.as_ref()), channel.or(host)) {
                (None, Some(transport)) => {
                    self.connector.counters.count_received(transport, *path, piece.len_bytes());
                    self.end_piece(owner, origin, &piece, Ok(Traffic::over(transport, piece.len_bytes())));
                    continue;
                }
                (Some(error), _) if error.kind() == ErrorKind::Cancelled => error.clone(),
                (error, _) => {
                    error.cloned().unwrap_or_else(revoked).context(format_args!("its owner, peer {owner}"))
                }
            };
            let list = if piece.is_spoiled(cause) { &mut spoiled } else { &mut failed };
            piece.is_written |= piece.attempt.written_bytes > 0;
            piece.attempt.is_retryable &= cause.is_none() && piece.attempt.refusal.is_none();
            piece.attempt.failure = Some(error);
            list.push(piece);
        }
        self.retry_or_fail(owner, origin, failed);
        if !spoiled.is_empty() {
            let event =
                |piece: &Piece| ReadEvent::Spoiled { origin, index: piece.index, view: piece.view.clone() };
            self.events.extend(spoiled.iter().map(event));
            // The owner does not know this id.
            let id = self.insert_read(Read::new(owner, origin, spoiled, Stage::Clearing));
            self.uncleared.push(id);
        }
        self.ask_next(owner);
    }

    /// Gives back the recalled permits that no read uses.
    pub(super) fn return_permits(&mut self, owner: PeerId) {
        let permits = self.link_to(owner).and_then(|link| link.end.permits());
        if let Some(offers) = permits.map(Permits::take_returned).filter(|offers| !offers.is_empty()) {
            self.tell(owner, &ToOwner::Returned { offers });
        }
    }

    /// Queues the retryable pieces again, and fails the rest. Each has its `attempt.failure`.
    fn retry_or_fail(&mut self, owner: PeerId, origin: Origin, pieces: Vec<Piece>) {
        let (is_open, mut again) = (self.link_to(owner).is_some(), Vec::new());
        for mut piece in pieces {
            let Attempt { failure, is_retryable, .. } = std::mem::take(&mut piece.attempt);
            if is_open && is_retryable && piece.retries < RETRIES_MAX {
                piece.retries += 1;
                again.push(piece);
            } else {
                self.end_piece(owner, origin, &piece, Err(failure.expect("it has failed")));
            }
        }
        if !again.is_empty() {
            self.queue_first(Read::new(owner, origin, again, Stage::Queued));
        }
    }

    /// The sink has had the read's [`ReadEvent::Spoiled`].
    pub(super) fn start_clearing(&mut self, id: ReadId) {
        let (targets, accelerator) = self.reads[&id].written();
        let device_use = accelerator.and_then(|_| self.connector.device_use());
        let then = self.mailer.callback(move |cleared| Mail::Cleared(id, cleared));
        let completion = Completion::new(targets.len(), move |cleared| {
            drop(device_use);
            then(cleared)
        });
        // SAFETY: the pieces hold their writable views, and do not end, until `handle_cleared`.
        unsafe { clear(targets, accelerator, &self.connector.workers, completion) };
    }

    pub(super) fn handle_cleared(&mut self, id: ReadId, cleared: Landed) {
        let Some(Read { owner, origin, mut pieces, abort, .. }) = self.remove_read(id) else { return };
        for Piece { attempt, .. } in &mut pieces {
            attempt.failure = attempt.failure.take().map(|failure| after_clearing(failure, &cleared));
            attempt.is_retryable &= abort.is_none() && cleared.is_ok();
        }
        self.retry_or_fail(owner, origin, pieces);
        self.ask_next(owner);
    }

    /// Clears what every read in flight has written, on this thread. The copy threads and the links have stopped.
    pub fn clear_unchecked(&mut self) {
        for read in self.reads.values_mut() {
            read.take_watermarks();
            match read.written() {
                // SAFETY: the pieces hold their writable views, and their ops have not ended.
                (targets, None) => unsafe { clear_on_host(&targets, 0..targets.len()) },
                (targets, accelerator) => {
                    let (done, cleared) = mpsc::channel();
                    let completion = Completion::new(targets.len(), move |cleared| _ = done.send(cleared));
                    // SAFETY: as on the host, and this waits for the completion.
                    unsafe { clear(targets, accelerator, &self.connector.workers, completion) };
                    if let Ok(Err(error)) = cleared.recv() {
                        tracing::warn!(%error, "cannot clear the destination of an unfinished read");
                    }
                }
            }
        }
    }
}
