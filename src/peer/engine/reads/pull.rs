//! A read from its grant to its end: handing the pieces to their channels, and checking them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Piece, Stage};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::{OpId, PeerId, ReadId};
use crate::layout::SgList;
use crate::memory::copy::{self, Stores};
use crate::peer::engine::channels::unasked;
use crate::peer::engine::grants::revoked;
use crate::peer::engine::ops::Work;
use crate::peer::engine::{Engine, Event};
use crate::progress::{Path, Traffic};
use crate::transport::device::DeviceTarget;
use crate::transport::{Completion, Landed, PieceFailure, Pulled, Target, Watermarks};
use crate::wire::message::{Grant, ToOwner};

impl Engine {
    pub(super) fn handle_granted(&mut self, id: ReadId, grants: Vec<Grant>) -> Result<()> {
        let read = self.reads.get_mut(&id).expect("it is running");
        let (Stage::Asked { direct, .. }, true) = (&read.stage, grants.len() == read.pieces.len()) else {
            return Err(error!(Io, "it sent a grant out of turn"));
        };
        let open = self.outbound.get_mut(&read.owner).and_then(|link| link.open.as_mut());
        let open = open.expect("the grant came over it");
        let (mut targets, mut staged, mut on_devices) =
            (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut len_bytes, mut device_work, is_own) = (0, None, read.owner == self.setup.peer());
        for ((index, piece), grant) in (0..).zip(&mut read.pieces).zip(grants) {
            if let Grant::Refused(refusal) = grant {
                piece.refusal = Some(refusal);
                continue;
            }
            if is_own && let Some(offer) = self.offers.get_mut(piece.offer) {
                let source = offer.view.layout().select(&piece.selection);
                piece.is_in_place = source.is_ok_and(|source| source.is_same_as(&piece.target));
            }
            let (sg_list, view) = (piece.target.clone(), piece.view.clone());
            let on_host = sg_list.device().is_host();
            if !on_host {
                device_work.get_or_insert_with(|| Arc::clone(&self.device_work));
            }
            (len_bytes, piece.path) = (len_bytes + piece.len_bytes, Path::of(&grant));
            match grant {
                Grant::Exposed(exposure) if on_host || *direct => {
                    targets.push(Target { index, sg_list, view, exposure: Some(exposure) })
                }
                Grant::Served if on_host => targets.push(Target { index, sg_list, view, exposure: None }),
                Grant::Staged => staged.push(Target { index, sg_list, view, exposure: None }),
                Grant::Device { transport, locator } if transport.serves(sg_list.device()) => {
                    open.channels.end(transport, &self.setup.settings)?;
                    piece.channel = Some(transport);
                    on_devices.entry(transport).or_default().push(DeviceTarget {
                        index,
                        view,
                        sg_list,
                        locator,
                    });
                }
                _ => return Err(unasked("a kind of grant")),
            }
        }
        read.patient = !staged.is_empty() || !on_devices.is_empty();
        if targets.is_empty() && !read.patient {
            self.end_pieces(id, None);
            return Ok(());
        }
        let mailbox = Arc::clone(&self.mailbox);
        read.watermarks = Some(Arc::new(Watermarks::new(read.pieces.len())));
        let completion = Completion::with_watermarks(len_bytes, read.watermarks.clone(), move |landed| {
            drop(device_work);
            mailbox.post(Event::Landed(id, landed))
        });
        read.stage = Stage::Pulling(Arc::downgrade(&completion));
        // SAFETY: the targets lie in writable views that their keys hold until `end_pieces`, which a
        // read in this stage reaches only through its completion.
        unsafe {
            open.inflow.expect(id, staged, &completion);
            for (transport, targets) in on_devices {
                open.channels.find(transport).expect("just opened").pull(
                    id,
                    targets,
                    Arc::clone(&completion),
                );
            }
            if !targets.is_empty() {
                open.end.pull(id, targets, completion);
            }
        }
        Ok(())
    }

    pub(in crate::peer::engine) fn handle_landed(&mut self, id: ReadId, landed: Landed) {
        let Some(read) = self.reads.get_mut(&id) else { return };
        read.stage = Stage::Checking;
        let owner = read.owner;
        let fallback = landed.as_ref().is_ok_and(|pulled| pulled.used_fallback);
        read.fallback = fallback;
        match (read.doom.take(), landed) {
            (Some(doom), _) => self.abandon(id, &doom),
            // A channel that has failed a whole pull is of no further use.
            (None, Err(error)) => self.lose_owner(owner, &error),
            #[cfg(test)]
            (None, Ok(_)) if crate::testing::planted::Bug::NoCheckAfterCopy.is_planted() => {
                self.tell(owner, &ToOwner::Abandon { read: id });
                self.end_pieces(id, None);
            }
            (None, Ok(Pulled { failures, .. })) => {
                let failed = failures.iter().map(|failure| failure.index).collect();
                failures.into_iter().for_each(|PieceFailure { index, error, .. }| {
                    read.pieces[index as usize].failure = Some(error)
                });
                self.tell(owner, &ToOwner::Check { read: id, failed, fallback });
            }
        }
    }

    pub(super) fn handle_verdict(
        &mut self,
        id: ReadId,
        refused: Vec<(u32, Error)>,
        bytes: &[u8],
    ) -> Result<()> {
        let read = self.reads.get_mut(&id).expect("it is running");
        let inline = matches!(read.stage, Stage::Asked { inline: true, .. });
        ensure!(inline || matches!(read.stage, Stage::Checking), Io, "it sent a verdict out of turn");
        read.refuse(refused)?;
        if inline {
            let passed = || read.pieces.iter().filter(|piece| piece.refusal.is_none());
            ensure!(
                passed().map(|piece| piece.len_bytes).sum::<u64>() == bytes.len() as u64,
                Io,
                "it sent the wrong number of bytes"
            );
            let (packed, mut at) =
                (SgList::contiguous(bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64), 0);
            for piece in passed() {
                // SAFETY: the lengths were just checked, and the piece's key holds its writable view.
                unsafe {
                    copy::run(packed.steps(at..at + piece.len_bytes, &piece.target, 0), Stores::Cached)
                };
                at += piece.len_bytes;
            }
        }
        self.end_pieces(id, None);
        Ok(())
    }

    /// Fails a read, at once or when the channel has let go of it.
    pub(in crate::peer::engine) fn abandon(&mut self, id: ReadId, cause: &Error) {
        let Some(read) = self.reads.get_mut(&id) else { return };
        let owner = read.owner;
        if let Stage::Pulling(completion) = &read.stage {
            completion.upgrade().inspect(|completion| completion.abort(cause));
            read.doom.get_or_insert_with(|| cause.clone());
            if let Some(open) = self.link_to(owner) {
                open.end.abort(id);
                open.inflow.abort(id, cause, &mut *open.end);
                open.channels.ends().for_each(|end| end.abort(id));
            }
            #[cfg(test)]
            if crate::testing::planted::Bug::EndBeforeQuiet.is_planted() {
                self.handle_landed(id, Ok(Pulled::default()));
            }
            return;
        }
        if !matches!(read.stage, Stage::Queued) {
            self.tell(owner, &ToOwner::Abandon { read: id });
        }
        self.end_pieces(id, Some(cause));
    }

    /// Hands each piece to its key. Without a `cause`, those that have no failure have passed their check.
    fn end_pieces(&mut self, id: ReadId, cause: Option<&Error>) {
        let Some(mut read) = self.reads.remove(&id) else { return };
        read.take_watermarks();
        let (owner, op, fallback, pieces) =
            (read.owner, read.op, read.fallback, std::mem::take(&mut read.pieces));
        self.outbound
            .get_mut(&owner)
            .into_iter()
            .for_each(|link| link.active.retain(|active| active.0 != id));
        self.ops.fetch(op).map(|fetch| fetch.reads.remove(&id));
        let transport = self
            .link_to(owner)
            .map(|open| open.transport.fallback().filter(|_| fallback).unwrap_or(open.transport));
        tracing::debug!(peer = %owner, pieces = pieces.len(), error = cause.map(Error::message), "a read ended");
        for mut piece in pieces {
            // The owner has vouched for a piece of which only a staged copy has failed.
            let is_sound = cause.is_none()
                && piece.refusal.is_none()
                && piece.channel.is_none()
                && piece.failure.as_ref().is_some_and(|failure| failure.kind() == ErrorKind::Device);
            let result = match (
                piece.refusal.take().or_else(|| cause.cloned()).or(piece.failure.take()),
                piece.channel.or(transport),
            ) {
                (None, Some(transport)) => {
                    self.transport_stats(transport).count_received(piece.path, piece.len_bytes);
                    Ok(Traffic::over(transport, piece.len_bytes))
                }
                (Some(error), _) if error.kind() == ErrorKind::Cancelled => Err(error),
                (error, _) => {
                    Err(error.unwrap_or_else(revoked).context(format_args!("its owner, peer {owner}")))
                }
            };
            match result {
                Err(error) if piece.written_bytes > 0 && !is_sound => {
                    read.pieces.push(Piece { failure: Some(error), ..piece })
                }
                result => self.hand_over(owner, op, &piece, result),
            }
        }
        if !read.pieces.is_empty() {
            self.clear_spoiled(read);
        }
        self.ask_next(owner);
    }

    /// Tells whoever asked for a piece how it has ended.
    pub(super) fn hand_over(&mut self, owner: PeerId, op: OpId, piece: &Piece, result: Result<Traffic>) {
        if self.keeper.is_some() {
            self.end_pull((owner, piece.offer), result.map(drop));
        } else if matches!(self.ops.work(op), Some(Work::Borrow(_))) {
            self.end_borrow(op, result);
        } else {
            if result.is_err() && piece.written_bytes > 0 {
                self.ops.fetch(op).into_iter().for_each(|fetch| fetch.note_written(piece.key_index));
            }
            self.end_piece((op, piece.key_index), (owner, piece.offer), result);
        }
    }
}
