//! The reader's side of a link: ask, pull, check.
//!
//! A read is some pieces of one op from one owner. Its pieces end together, but for those that must be
//! cleared first, and never while the transport may still write their memory.

mod guess;
mod pull;
mod spoiled;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::channels::Channels;
use super::grants::revoked;
use super::inflow::Inflow;
use super::ops::Work;
use crate::error::{Error, Result, ensure, error};
use crate::id::{OfferId, OpId, PeerId, ReadId};
use crate::layout::{Selection, SgList};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::link::Port;
use crate::memory::View;
use crate::memory::device::Readiness;
use crate::peer::setup::Opened;
use crate::progress::Path;
use crate::progress::Silence;
use crate::transport::device::DeviceReaderEnd;
use crate::transport::ordered::Connector;
use crate::transport::{Completion, ReaderEnd, Watermarks};
use crate::wire::directory::Contact;
use crate::wire::message::{Ask, ToOwner, ToReader, Transport};

/// A read up to this size rides in the owner's answer.
pub(super) const INLINE_BYTES_MAX: u64 = 64 << 10;
/// A read takes no more pieces once it has this many bytes, so that the keys of a large batch end one by one.
const READ_BYTES: u64 = 32 << 20;
/// Reads in flight on one link. One op has few of them, so that the next does not wait for it.
pub(super) const LINK_READS_MAX: usize = 64;
const OP_READS_MAX: usize = 3;

/// What one offer contributes to one key.
pub(super) struct Piece {
    key_index: u32,
    offer: OfferId,
    len_bytes: u64,
    selection: Selection,
    target: SgList,
    /// Its target is the very memory that this peer offers, which clearing would destroy.
    is_in_place: bool,
    /// How far its transport may have written, once that has let go.
    written_bytes: u64,
    view: View,
    path: Path,
    /// The device channel that has it.
    channel: Option<Transport>,
    /// The owner's word, which explains more than any other failure.
    refusal: Option<Error>,
    failure: Option<Error>,
}

impl Piece {
    pub fn len_bytes(&self) -> u64 {
        self.len_bytes
    }

    /// Its key's index, its offer and its target, if it takes all of that offer into host memory.
    pub fn as_whole(&self) -> Option<(u32, OfferId, &SgList)> {
        let is_whole = self.selection == Selection::All && self.view.device().is_host();
        is_whole.then_some((self.key_index, self.offer, &self.target))
    }

    pub fn new(key_index: u32, offer: OfferId, selection: Selection, target: SgList, view: &View) -> Self {
        Self {
            key_index,
            offer,
            len_bytes: target.len(),
            selection,
            target,
            is_in_place: false,
            written_bytes: 0,
            view: view.clone(),
            path: Path::Inline,
            channel: None,
            refusal: None,
            failure: None,
        }
    }
}

enum Stage {
    Queued,
    Asked {
        inline: bool,
        /// The host channel may write its targets, although they are on a device.
        direct: bool,
    },
    /// Only the channel holds the completion.
    Pulling(std::sync::Weak<Completion>),
    Checking,
    /// All its pieces have failed, and what they had written is being cleared.
    Clearing,
}

pub(super) struct Read {
    pub owner: PeerId,
    op: OpId,
    readers: u32,
    pieces: Vec<Piece>,
    stage: Stage,
    /// Set when it is granted.
    watermarks: Option<Arc<Watermarks>>,
    /// Why it is to end as soon as the channel has let go.
    doom: Option<Error>,
    /// The channel moved it over `tcp`.
    pub fallback: bool,
    /// Some of its pieces are staged or on a device channel, and so may have to wait their turn.
    patient: bool,
}

impl Read {
    fn refuse(&mut self, refused: Vec<(u32, Error)>) -> Result<()> {
        for (index, refusal) in refused {
            let piece = self.pieces.get_mut(index as usize);
            piece.ok_or_else(|| error!(Io, "it refused a piece that was not asked for"))?.refusal =
                Some(refusal);
        }
        Ok(())
    }
}

pub(super) struct Open {
    pub end: Box<dyn ReaderEnd>,
    pub channels: Channels<dyn DeviceReaderEnd>,
    pub inflow: Inflow,
    pub port: Port,
    transport: Transport,
}

/// A link to an owner.
#[derive(Default)]
pub(super) struct Outbound {
    /// `None` while it is being dialled.
    open: Option<Open>,
    /// For its device channels, which take it when it opens.
    route: Option<Arc<dyn Connector>>,
    /// Reads that have ended stay here until their turn comes.
    queued: BTreeMap<OpId, VecDeque<ReadId>>,
    active: Vec<(ReadId, OpId)>,
    guess: Option<guess::Guess>,
    silence: Silence,
    /// How long the channel's progress has stood at `progress` while it had work.
    stuck: Silence,
    progress: u64,
}

impl Outbound {
    pub fn flush_quietly(&mut self) {
        self.open.iter_mut().for_each(|open| _ = open.port.flush());
    }
}

impl Engine {
    /// Queues pieces for one owner, and returns the reads that they make up.
    pub(super) fn request(
        &mut self,
        owner: &Contact,
        op: OpId,
        readers: u32,
        mut pieces: Vec<Piece>,
    ) -> Vec<ReadId> {
        // All the pieces of a read land on one device.
        pieces.sort_by_key(|piece| piece.target.device());
        let (mut ids, mut pieces) = (Vec::new(), pieces.into_iter().peekable());
        while let Some(device) = pieces.peek().map(|piece| piece.target.device()) {
            let (mut taken, mut len_bytes) = (Vec::new(), 0);
            while let Some(piece) = pieces.next_if(|piece| {
                taken.len() < MESSAGE_ITEMS_MAX && len_bytes < READ_BYTES && piece.target.device() == device
            }) {
                len_bytes += piece.len_bytes;
                taken.push(piece);
            }
            let readiness = Readiness::of_all(taken.iter().map(|piece| piece.view.readiness()));
            let (id, stage) = (ReadId(self.next_id()), Stage::Queued);
            let read = Read {
                owner: owner.peer,
                op,
                readers,
                pieces: taken,
                stage,
                watermarks: None,
                doom: None,
                fallback: false,
                patient: false,
            };
            self.reads.insert(id, read);
            ids.push(id);
            if readiness.outcome() == Some(Ok(())) {
                if !self.await_guess(owner.peer, id) {
                    self.enqueue(owner, id);
                }
                continue;
            }
            let owner = owner.clone();
            readiness.when_ready(self.resumer(move |engine, ready| match ready {
                Ok(()) => engine.enqueue(&owner, id),
                Err(error) => engine.abandon(id, &error),
            }));
        }
        ids
    }

    /// The work on the caller's stream has ended, so the read may be asked for.
    fn enqueue(&mut self, owner: &Contact, id: ReadId) {
        let Some(op) = self.reads.get(&id).map(|read| read.op) else { return };
        self.open_link(owner);
        self.outbound.entry(owner.peer).or_default().queued.entry(op).or_default().push_back(id);
        self.ask_next(owner.peer);
    }

    /// The transport of the link to an owner, once it is open. The first call dials it.
    pub(super) fn open_link(&mut self, owner: &Contact) -> Option<Transport> {
        let link = self.outbound.entry(owner.peer).or_insert_with(|| {
            self.setup.dial(owner.clone(), self.session.node_ip);
            Outbound { route: Some(self.setup.connector(owner, self.session.node_ip)), ..Outbound::default() }
        });
        link.open.as_ref().map(|open| open.transport)
    }

    pub(super) fn handle_dialled(&mut self, owner: PeerId, opened: Result<Opened<dyn ReaderEnd>>) {
        let token = self.next_id();
        match opened.and_then(|Opened { link, transport, end }| {
            let route = self.outbound.get_mut(&owner).and_then(|link| link.route.take());
            let channels =
                Channels::new(token, self.setup.peer(), &self.mailbox, &self.setup.device_queues, route);
            let inflow = Inflow::default();
            Ok(Open { end, channels, inflow, port: Port::new(link, &self.poller, token, false)?, transport })
        }) {
            Ok(open) => {
                tracing::debug!(peer = %owner, transport = %open.transport, "opened a link");
                self.owners.insert(token, owner);
                self.outbound.entry(owner).or_default().open = Some(open);
                self.ask_next(owner);
                self.handle_store_opened(owner);
            }
            Err(error) => self.lose_owner(owner, &error),
        }
    }

    pub(super) fn link_to(&mut self, owner: PeerId) -> Option<&mut Open> {
        self.outbound.get_mut(&owner)?.open.as_mut()
    }

    /// Sends a message if the link is open.
    pub(super) fn tell(&mut self, owner: PeerId, message: &ToOwner) {
        if let Some(Open { port, .. }) = self.link_to(owner) {
            port.link.queue(message);
            let token = port.token;
            self.unflushed.insert(token);
        }
    }

    /// Asks for as many queued reads as the limits allow.
    fn ask_next(&mut self, owner: PeerId) {
        let Some(Outbound { open: Some(open), queued, active, .. }) = self.outbound.get_mut(&owner) else {
            return;
        };
        while active.len() < LINK_READS_MAX {
            let has_room = |op: OpId| active.iter().filter(|active| active.1 == op).count() < OP_READS_MAX;
            let Some((&op, reads)) = queued.iter_mut().find(|(op, _)| has_room(**op)) else { break };
            let next = reads.pop_front();
            if reads.is_empty() {
                queued.remove(&op);
            }
            let Some((id, read)) = next.and_then(|id| Some((id, self.reads.get_mut(&id)?))) else { continue };
            active.push((id, op));
            let first = read.pieces.first().filter(|piece| !piece.target.device().is_host());
            let mut is_borrow = || matches!(self.ops.work(op), Some(Work::Borrow(_)));
            let target_device = first.and_then(|piece| piece.view.accelerator());
            let direct = target_device.is_some()
                && open.end.device_direct().is_some_and(|end| {
                    end.can_write(&mut read.pieces.iter().map(|piece| (&piece.target, &piece.view)))
                });
            let target_device = target_device.map(|accelerator| {
                Box::new(open.target_device(accelerator, &self.setup.settings, is_borrow(), direct))
            });
            let inline = target_device.is_none()
                && read.pieces.iter().map(|piece| piece.len_bytes).sum::<u64>() <= INLINE_BYTES_MAX;
            let pieces = read.pieces.iter().map(|piece| (piece.offer, piece.selection.clone())).collect();
            let ask = Ask {
                read: id,
                op: read.op,
                readers: read.readers,
                inline,
                reaches_unmapped: open.end.reaches_unmapped(),
                target_device,
                pieces,
            };
            open.port.link.queue(&ToOwner::Ask(ask));
            self.unflushed.insert(open.port.token);
            read.stage = Stage::Asked { inline, direct };
        }
    }

    pub(super) fn serve_outbound(&mut self, owner: PeerId) {
        if let Err(error) = self.read_outbound(owner) {
            self.lose_owner(owner, &error);
        }
    }

    fn read_outbound(&mut self, owner: PeerId) -> Result<()> {
        let Some(Outbound { open: Some(open), silence, .. }) = self.outbound.get_mut(&owner) else {
            return Ok(());
        };
        self.unflushed.extend((open.port.link.unsent_bytes() > 0).then_some(open.port.token));
        if open.port.fill()? {
            silence.reset();
        }
        self.take_answers(owner)
    }

    fn take_answers(&mut self, owner: PeerId) -> Result<()> {
        while let Some(open) = self.link_to(owner)
            && let Some(message) = open.port.link.take()?
        {
            let is_flushed = open.port.link.unsent_bytes() == 0;
            // An answer to a read that has been abandoned is no error.
            match message {
                ToReader::Control(note) => {
                    let end =
                        open.end.shared_memory().ok_or_else(|| super::channels::unasked("a segment"))?;
                    end.update_segments(note, &mut open.port.link)?
                }
                ToReader::Granted { read, grants } if self.is_running(owner, read) => {
                    self.handle_granted(read, grants)?
                }
                ToReader::Verdict { read, refused, bytes } if self.is_running(owner, read) => {
                    self.handle_verdict(read, refused, &bytes)?
                }
                ToReader::Revoked { read, refused } if self.is_running(owner, read) => {
                    self.reads.get_mut(&read).expect("it is running").refuse(refused)?;
                    self.abandon(read, &revoked());
                }
                ToReader::Postponed { read, pieces } if self.is_running(owner, read) => {
                    self.postpone(read, &pieces)?
                }
                ToReader::SpeculativeAnswer(sample) => self.handle_guessed(owner, sample)?,
                ToReader::Chunk(chunk) => self.handle_chunk(owner, chunk)?,
                ToReader::Device { transport, message } => {
                    let setup = Arc::clone(&self.setup);
                    let open = self.link_to(owner).expect("the note came over it");
                    open.channels.end(transport, &setup.settings)?.handle_control(&message)?
                }
                ToReader::Store(answer) => self.handle_store_answer(owner, answer)?,
                // Whatever else is on its way answers as well, and an owner that never reads piles up nothing.
                ToReader::Ping if is_flushed => self.tell(owner, &ToOwner::Pong),
                _ => {}
            }
        }
        Ok(())
    }

    fn is_running(&self, owner: PeerId, id: ReadId) -> bool {
        self.reads.get(&id).is_some_and(|read| {
            read.owner == owner && read.doom.is_none() && !matches!(read.stage, Stage::Clearing)
        })
    }

    /// Makes a read of their own of some pieces. It is asked for when an earlier one ends.
    fn postpone(&mut self, id: ReadId, indices: &[u32]) -> Result<()> {
        let later = ReadId(self.next_id());
        let read = self.reads.get_mut(&id).expect("it is running");
        let sound = indices.len() < read.pieces.len()
            && indices.is_sorted_by(|a, b| a < b)
            && indices.last().is_some_and(|&last| (last as usize) < read.pieces.len())
            && matches!(read.stage, Stage::Asked { .. });
        ensure!(sound, Io, "it postponed pieces out of turn");
        let mut index = 0..;
        let pieces = read
            .pieces
            .extract_if(.., |_| index.next().is_some_and(|index| indices.binary_search(&index).is_ok()))
            .collect();
        let (owner, op) = (read.owner, read.op);
        let read = Read { pieces, stage: Stage::Queued, watermarks: None, doom: None, ..*read };
        self.reads.insert(later, read);
        self.outbound.entry(owner).or_default().queued.entry(op).or_default().push_front(later);
        self.ops.fetch(op).map(|fetch| fetch.reads.insert(later));
        Ok(())
    }

    pub(super) fn flush_outbound(&mut self, owner: PeerId) {
        let Some(Err(error)) = self.link_to(owner).map(|open| open.port.flush()) else { return };
        // An owner that has gone may have given its verdicts first.
        while self.link_to(owner).is_some_and(|open| open.port.link.fill() == Ok(true))
            && self.take_answers(owner).is_ok()
        {}
        self.lose_owner(owner, &error);
    }

    pub(super) fn tick_outbound(&mut self, period: Duration) {
        let (limit, stores, mut frozen) = (self.stall_timeout(), self.awaited_stores(), Vec::new());
        for (&owner, link) in &mut self.outbound {
            let Some(open) = &mut link.open else { continue };
            let moved = std::mem::replace(&mut link.progress, open.end.progress()) != link.progress;
            let pulling = open.inflow.is_pulling()
                || link.active.iter().any(|(id, _)| {
                    self.reads
                        .get(id)
                        .is_some_and(|read| !read.patient && matches!(read.stage, Stage::Pulling(_)))
                });
            // Pings may wait behind the payload on a slow network, so bytes that land count as an answer.
            let idle = link.active.is_empty() && !stores.contains(&owner);
            if moved || idle {
                link.silence.reset();
            }
            if moved || !pulling {
                link.stuck.reset();
            }
            if idle {
                continue;
            }
            if link.silence.outlasts(period, limit) {
                frozen.push((owner, error!(PeerLost, "it has been silent for {limit:?}")));
            } else if pulling && link.stuck.outlasts(period, limit) {
                frozen.push((owner, error!(PeerLost, "no byte has come from it for {limit:?}")));
            }
            open.port.link.queue(&ToOwner::Ping);
            self.unflushed.insert(open.port.token);
        }
        frozen.into_iter().for_each(|(owner, cause)| self.lose_owner(owner, &cause));
    }

    pub(super) fn lose_owner(&mut self, owner: PeerId, cause: &Error) {
        let Some(Outbound { open, queued, active, .. }) = self.outbound.remove(&owner) else { return };
        open.iter().for_each(|open| _ = self.owners.remove(&open.port.token));
        let reads: Vec<_> =
            active.into_iter().map(|active| active.0).chain(queued.into_values().flatten()).collect();
        if reads.is_empty() {
            tracing::debug!(peer = %owner, %cause, "an owner left");
        } else {
            tracing::warn!(peer = %owner, %cause, "lost an owner");
        }
        reads.into_iter().for_each(|id| self.abandon(id, cause));
        self.handle_store_lost(owner, cause);
    }
}
