//! The reader's side of every link: it queues reads, takes the owners' messages, and returns [`ReadEvent`]s.
//!
//! `read` takes one read through its steps and `ending` ends it. `link` is what is kept for one owner.
//! `claimed` is a read that its caller makes by itself.

mod claimed;
mod ending;
mod link;
mod read;
mod speculation;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::connector::Opened;
use super::staging::ReceiveMail;
use super::{Connector, OP_READS_MAX, revoked, unasked};
use crate::error::{Error, Result, error};
use crate::id::{OfferId, OpId, PeerId, ReadId};
use crate::limits::{MESSAGE_ITEMS_MAX, SMALL_BYTES_MAX};
use crate::link::Link;
use crate::memory::View;
use crate::os::Fd;
use crate::progress::{Mailer, Traffic};
use crate::transport::{Landed, Pulled, ReaderEnd, unconfirmed};
use crate::wire::direct::{DirectAnswer, DirectRequest, ImpliedAsk};
use crate::wire::directory::{Contact, Found};
use crate::wire::message::{ToOwner, ToReader, Transport};
use crate::wire::store::FromStore;
pub(crate) use claimed::Claimed;
use link::{Outbound, OwnerState};
pub(crate) use read::Piece;
use read::{Read, Stage};

/// A read of several pieces has at most this many bytes, so that the pieces of a large batch end as they land.
const READ_BYTES: u64 = 32 << 20;

/// How many of the first pieces with these sizes make one read of `read_bytes`. It takes at least one.
pub(crate) fn pieces_in_read(sizes: impl Iterator<Item = u64>, read_bytes: u64) -> usize {
    let totals = sizes.take(MESSAGE_ITEMS_MAX).scan(0u64, |total, len| {
        *total = total.saturating_add(len);
        Some(*total)
    });
    totals.take_while(|&total| total <= read_bytes).count().max(1)
}

/// Who hears how a read's pieces end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadSink {
    Fetch,
    /// A group's message, for which the ordered device transports come first.
    Group,
    /// The store, which reads a writer's memory into a slot.
    Store,
}

/// Whom a read is for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Origin {
    pub sink: ReadSink,
    pub op: OpId,
    /// How many readers share a `send`.
    pub readers: u32,
}

/// A piece's final result. Its target is no longer being written.
pub(crate) struct PieceEnd {
    pub origin: Origin,
    pub index: u32,
    pub owner: PeerId,
    pub offer: OfferId,
    /// An attempt that failed had written to the target, so its old contents are gone.
    pub is_written: bool,
    pub result: Result<Traffic>,
}

pub(crate) enum ReadEvent {
    Piece(PieceEnd),
    /// Some of this view is about to be cleared, once every event so far has been taken.
    Spoiled {
        origin: Origin,
        index: u32,
        view: View,
    },
    Opened(PeerId),
    /// The link has closed, or could not be opened. Its pieces end on their own.
    Lost(PeerId, Error),
    /// A store's message. Take its descriptors with [`Reader::take_fds`], before the next event.
    Store(PeerId, FromStore),
    /// A source's answer. [Adopt](Reader::adopt) or abandon the read that it implies, before the next event.
    Direct(PeerId, DirectAnswer),
}

/// A bare number is the token of a link, which may have closed since.
pub(crate) enum Mail {
    Dialled(PeerId, Box<Result<Opened<dyn ReaderEnd>>>),
    /// The work on the streams of a read's targets has ended.
    Ready(Contact, ReadId, Result<()>),
    Landed(ReadId, Landed),
    Cleared(ReadId, Landed),
    Staging(u64, ReceiveMail),
    /// A device channel has control messages to send.
    Outbox(u64),
}

pub(crate) struct Reader {
    connector: Arc<Connector>,
    mailer: Mailer<Mail>,
    owners: FxHashMap<PeerId, OwnerState>,
    tokens: FxHashMap<u64, PeerId>,
    reads: FxHashMap<ReadId, Read>,
    by_op: BTreeSet<(OpId, ReadId)>,
    last_id: u64,
    events: VecDeque<ReadEvent>,
    /// Reads that are to be cleared when the events have been taken.
    uncleared: Vec<ReadId>,
    /// Owners whose links may hold messages. Each is taken when the events of the last have been.
    unread: SmallVec<[PeerId; 2]>,
    /// Owners for which there is something to write at the end of this turn.
    unflushed: FxHashSet<PeerId>,
}

impl Reader {
    pub fn new(connector: &Arc<Connector>) -> Self {
        Self {
            connector: Arc::clone(connector),
            mailer: connector.mailer.map(super::Mail::Reader),
            owners: FxHashMap::default(),
            tokens: FxHashMap::default(),
            reads: FxHashMap::default(),
            by_op: BTreeSet::new(),
            last_id: 0,
            events: VecDeque::new(),
            uncleared: Vec::new(),
            unread: SmallVec::new(),
            unflushed: FxHashSet::default(),
        }
    }

    pub fn link_count(&self) -> usize {
        self.tokens.len()
    }

    fn reads_of(&self, op: OpId) -> impl DoubleEndedIterator<Item = ReadId> {
        self.by_op.range((op, ReadId(0))..=(op, ReadId(u64::MAX))).map(|read| read.1)
    }

    /// The owners that an op is reading.
    pub fn owners_of(&self, op: OpId) -> Vec<PeerId> {
        self.reads_of(op).map(|id| self.reads[&id].owner).collect()
    }

    /// Starts reading pieces of one owner. The sink keeps each target's memory until its piece has ended.
    pub fn read(&mut self, owner: &Contact, origin: Origin, mut pieces: Vec<Piece>) {
        let read_bytes = self.read_bytes(owner.peer, origin.sink, pieces.iter().map(Piece::len_bytes));
        pieces.sort_by_key(|piece| piece.target.device());
        let mut pieces = pieces.into_iter();
        while let Some(device) = pieces.as_slice().first().map(|piece| piece.target.device()) {
            let alike = pieces.as_slice().iter().take_while(|piece| piece.target.device() == device);
            let count = pieces_in_read(alike.map(Piece::len_bytes), read_bytes);
            let taken = pieces.by_ref().take(count).collect();
            let read = Read::new(owner.peer, origin, taken, Stage::Queued);
            let (readiness, id) = (read.readiness(), self.insert_read(read));
            if readiness.outcome() != Some(Ok(())) {
                let owner = owner.clone();
                readiness.when_ready(self.mailer.callback(move |ready| Mail::Ready(owner, id, ready)));
            } else if !self.await_speculation(owner.peer, id) {
                self.queue_last(owner, id);
            }
        }
    }

    /// The size of the reads into which pieces of these sizes are best cut. Those that go inline are cut into as many
    /// as an op may have in flight, so that both ends work at once.
    pub fn read_bytes(&self, owner: PeerId, sink: ReadSink, sizes: impl Iterator<Item = u64>) -> u64 {
        let link = self.owners.get(&owner).and_then(|state| state.link.as_ref());
        let inline_bytes = link.map(|link| link.inline_bytes(sink)).filter(|&len| len > SMALL_BYTES_MAX);
        let (total, longest) =
            sizes.fold((0u64, 0), |(total, longest), len| (total.saturating_add(len), len.max(longest)));
        let share = (total / OP_READS_MAX as u64).saturating_add(longest).max(SMALL_BYTES_MAX);
        if inline_bytes.is_some_and(|len| total <= len) { share } else { READ_BYTES }
    }

    /// Lets the owner of an open link answer up to `count` asks that its answers about keys imply.
    pub fn imply(&mut self, owner: PeerId, count: usize) -> Option<ImpliedAsk> {
        let reaches_unmapped = self.link_to(owner)?.end.reaches_unmapped();
        let first_read = ReadId(self.last_id + 1);
        self.last_id += count as u64;
        Some(ImpliedAsk { first_read, reaches_unmapped })
    }

    /// [`Self::read`] for an implied ask, whose answer is next on the link. The targets are in host memory.
    pub fn adopt(&mut self, owner: PeerId, origin: Origin, id: ReadId, pieces: Vec<Piece>) {
        let is_sound = id.0 <= self.last_id && !self.reads.contains_key(&id);
        let read = Read::new(owner, origin, pieces, Stage::Asked { inline: true, direct: false });
        let id = if is_sound { self.insert_read_as(id, read) } else { self.insert_read(read) };
        match self.owners.get_mut(&owner) {
            Some(state) if is_sound => state.window.activate(id, origin.op),
            _ => self.abandon(id, &unasked("a read")),
        }
    }

    /// An owner's own answer for a key, if its offer table or a permit has that.
    pub fn find(&mut self, owner: PeerId, key: &str) -> Option<Found> {
        let end = &mut self.link_to(owner)?.end;
        // A permit is of no use while the NICs are not.
        let is_usable = end.permits().is_none() || end.reaches_unmapped();
        end.claimer().filter(|_| is_usable)?.find(key)
    }

    /// Whether what [`Self::find`] says of an owner may be out of date, so that its pieces are [`Piece::presumed`].
    pub fn presumes(&mut self, owner: PeerId) -> bool {
        self.link_to(owner).is_some_and(|link| link.end.permits().is_some())
    }

    /// Claims whole offers, each with its size, if the link to their owner shares memory. [`Self::release`] or
    /// [`Self::vouch`] must follow.
    pub fn claim(&mut self, owner: PeerId, offers: &[(OfferId, u64)]) -> Option<Claimed> {
        self.last_id += 1;
        let (read, link) = (ReadId(self.last_id), self.link_to(owner).filter(|link| link.has_heard)?);
        Claimed::new((owner, link.transport, read), link.end.shared_memory()?, offers)
    }

    /// Whether the offers of a claim are known to have stood until now.
    pub fn stands(&mut self, claimed: &Claimed) -> bool {
        let end = self.link_to(claimed.owner).and_then(|link| link.end.shared_memory());
        end.is_some_and(|end| end.stands(claimed.read))
    }

    /// Afterwards there may be a message to flush.
    pub fn release(&mut self, claimed: &Claimed, has_passed: bool) {
        let end = self.link_to(claimed.owner).and_then(|link| link.end.shared_memory());
        if end.is_some_and(|end| end.release(claimed.read, has_passed)) {
            self.tell(claimed.owner, &ToOwner::Released);
        }
        if has_passed {
            claimed.count(&self.connector.counters);
        }
    }

    /// In place of [`Self::release`], for a claim that has been copied and does not stand: its owner judges the pieces.
    pub fn vouch(&mut self, claimed: &Claimed, origin: Origin, mut pieces: Vec<Piece>) {
        for piece in &mut pieces {
            (piece.attempt.path, piece.attempt.written_bytes) = (claimed.path(), piece.len_bytes());
        }
        while !pieces.is_empty() {
            let last = pieces.split_off(pieces.len().saturating_sub(MESSAGE_ITEMS_MAX));
            let mut read = Read::new(claimed.owner, origin, last, Stage::Queued);
            read.is_claimed = true;
            // The verdicts come in order, so the hazards stay until the last.
            self.last_id += 1;
            let id = if pieces.is_empty() { claimed.read } else { ReadId(self.last_id) };
            let check = read.check(id, Pulled::default());
            self.insert_read_as(id, read);
            match self.owners.get_mut(&claimed.owner).filter(|state| state.link.is_some()) {
                Some(state) => state.window.activate(id, origin.op),
                None => self.abandon(id, &error!(PeerLost, "the link was closed")),
            }
            self.tell(claimed.owner, &check);
        }
    }

    pub fn contact_of(&self, owner: PeerId) -> Option<&Contact> {
        self.owners.get(&owner).map(|state| &state.contact)
    }

    /// Fails the reads of an op, each as soon as nothing writes its targets.
    pub fn cancel(&mut self, op: OpId, cause: &Error) {
        // The queued ones go first, or each would be asked for as the one before it ends.
        self.reads_of(op).rev().collect::<Vec<_>>().into_iter().for_each(|id| self.abandon(id, cause));
    }

    fn insert_read(&mut self, read: Read) -> ReadId {
        self.last_id += 1;
        self.insert_read_as(ReadId(self.last_id), read)
    }

    fn insert_read_as(&mut self, id: ReadId, read: Read) -> ReadId {
        self.by_op.insert((read.origin.op, id));
        self.reads.insert(id, read);
        id
    }

    fn remove_read(&mut self, id: ReadId) -> Option<Read> {
        self.reads.remove(&id).inspect(|read| _ = self.by_op.remove(&(read.origin.op, id)))
    }

    fn end_piece(&mut self, owner: PeerId, origin: Origin, piece: &Piece, result: Result<Traffic>) {
        let Piece { index, offer, is_written, .. } = *piece;
        self.events.push_back(ReadEvent::Piece(PieceEnd { origin, index, owner, offer, is_written, result }));
    }

    fn queue_last(&mut self, owner: &Contact, id: ReadId) {
        let Some(op) = self.reads.get(&id).map(|read| read.origin.op) else { return };
        self.dial(owner).window.queue_of(op).push_back(id);
        self.ask_next(owner.peer);
    }

    /// For pieces that an open link has given back.
    fn queue_first(&mut self, read: Read) {
        let (owner, op, id) = (read.owner, read.origin.op, self.insert_read(read));
        self.owners.get_mut(&owner).expect("its link is open").window.queue_of(op).push_front(id);
    }

    /// Starts as many queued reads as the window allows.
    fn ask_next(&mut self, owner: PeerId) {
        while let Some(OwnerState { link: Some(link), window, .. }) = self.owners.get_mut(&owner)
            && let Some(id) = window.pop()
        {
            let Some(read) = self.reads.get_mut(&id) else { continue };
            window.activate(id, read.origin.op);
            match read.claim(id, link) {
                Ok(Some(others)) if others.pieces.is_empty() => {}
                Ok(Some(others)) => self.queue_first(others),
                Ok(None) if read.is_presumed() => {
                    window.deactivate(id);
                    let Read { origin, pieces, .. } = self.remove_read(id).expect("just seen");
                    pieces.iter().for_each(|piece| self.end_piece(owner, origin, piece, Err(unconfirmed())));
                }
                Ok(None) => {
                    read.ask(id, link);
                    self.unflushed.insert(owner);
                }
                Err(error) => self.close_link(owner, &error),
            }
        }
    }

    fn dial(&mut self, owner: &Contact) -> &mut OwnerState {
        self.owners.entry(owner.peer).or_insert_with(|| {
            self.connector.dial(owner.clone());
            let (link, unsent, window, speculation) = Default::default();
            OwnerState { contact: owner.clone(), link, unsent, window, speculation }
        })
    }

    /// The transport of the link to an owner, once it is open. The first call dials it.
    pub fn open_link(&mut self, owner: &Contact) -> Option<Transport> {
        self.dial(owner).link.as_ref().map(|link| link.transport)
    }

    fn link_to(&mut self, owner: PeerId) -> Option<&mut Outbound> {
        self.owners.get_mut(&owner)?.link.as_mut()
    }

    /// Sends a message if the link is open.
    pub fn tell(&mut self, owner: PeerId, message: &ToOwner) {
        if let Some(link) = self.link_to(owner) {
            link.port.link.queue(message);
            self.unflushed.insert(owner);
        }
    }

    /// Sends a request when the link is open, and dials it if need be. [`ReadEvent::Lost`] ends the wait for its answer.
    pub fn request(&mut self, owner: &Contact, request: DirectRequest) {
        self.dial(owner);
        self.follow_up(owner.peer, request);
    }

    /// [`Self::request`] that means nothing on a new link.
    pub fn follow_up(&mut self, owner: PeerId, request: DirectRequest) {
        match self.owners.get_mut(&owner) {
            Some(OwnerState { link: None, unsent, .. }) => unsent.push(ToOwner::Direct(request)),
            _ => self.tell(owner, &ToOwner::Direct(request)),
        }
    }

    /// The two descriptors that have come with the last message on a link, and that link's transport.
    pub fn take_fds(&mut self, owner: PeerId) -> Result<(Transport, [Fd; 2])> {
        let Outbound { port, transport, .. } = self.link_to(owner).expect("the message came over it");
        Ok((*transport, [port.link.take_fd()?, port.link.take_fd()?]))
    }

    /// Closes the link to an owner, or gives up dialling it, and fails its reads.
    pub fn close_link(&mut self, owner: PeerId, cause: &Error) {
        let Some(OwnerState { link, window, .. }) = self.owners.remove(&owner) else { return };
        if let Some(link) = &link {
            self.tokens.remove(&link.port.token);
        }
        match window.all().next() {
            Some(_) => tracing::warn!(peer = %owner, %cause, "lost an owner"),
            None => tracing::debug!(peer = %owner, %cause, "an owner left"),
        }
        window.all().for_each(|id| self.abandon(id, cause));
        self.events.push_back(ReadEvent::Lost(owner, cause.clone()));
    }

    /// Works on the link with a token, which is then flushed in this turn, or closed after an error.
    fn with_link(&mut self, token: u64, work: impl FnOnce(&mut Outbound) -> Result<()>) -> Option<PeerId> {
        let owner = *self.tokens.get(&token)?;
        let link = self.link_to(owner)?;
        match work(link) {
            Ok(()) if link.port.link.unsent_bytes() > 0 => _ = self.unflushed.insert(owner),
            Ok(()) => {}
            Err(error) => self.close_link(owner, &error),
        }
        Some(owner)
    }

    /// Reads from a link, if the token is one's.
    pub fn handle_ready(&mut self, token: u64) -> bool {
        let owner = self.with_link(token, Outbound::fill);
        self.unread.extend(owner);
        owner.is_some()
    }

    pub fn handle_mail(&mut self, mail: Mail) {
        match mail {
            Mail::Dialled(owner, opened) => self.handle_dialled(owner, *opened),
            Mail::Ready(owner, id, Ok(())) => self.queue_last(&owner, id),
            Mail::Ready(_, id, Err(error)) => self.abandon(id, &error),
            Mail::Landed(id, landed) => self.handle_landed(id, landed),
            Mail::Cleared(id, cleared) => self.handle_cleared(id, cleared),
            Mail::Staging(token, mail) => {
                self.with_link(token, |link| {
                    link.staging.handle_mail(mail, &mut *link.end, &mut link.port.link)
                });
            }
            Mail::Outbox(token) => self.unflushed.extend(self.tokens.get(&token)),
        }
    }

    fn handle_dialled(&mut self, owner: PeerId, opened: Result<Opened<dyn ReaderEnd>>) {
        // Its link may have been given up meanwhile, and even have been dialled anew.
        let Some(state) = self.owners.get_mut(&owner).filter(|state| state.link.is_none()) else { return };
        match opened.and_then(|opened| Outbound::new(&state.contact, opened, &self.connector, &self.mailer)) {
            Ok(link) => {
                tracing::debug!(peer = %owner, transport = %link.transport, "opened a link");
                self.tokens.insert(link.port.token, owner);
                state.link = Some(link);
                std::mem::take(&mut state.unsent).iter().for_each(|message| self.tell(owner, message));
                self.ask_next(owner);
                self.events.push_back(ReadEvent::Opened(owner));
            }
            Err(error) => self.close_link(owner, &error),
        }
    }

    pub fn has_events(&self) -> bool {
        !(self.events.is_empty() && self.unread.is_empty())
    }

    /// Call it until there is none, after any other call.
    pub fn poll_event(&mut self) -> Option<ReadEvent> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            while let Some(id) = self.uncleared.pop() {
                self.start_clearing(id);
            }
            let owner = *self.unread.last()?;
            match self.take_message(owner) {
                Ok(true) => {}
                Ok(false) => _ = self.unread.pop(),
                Err(error) => self.close_link(owner, &error),
            }
        }
    }

    /// False if the link has no more.
    fn take_message(&mut self, owner: PeerId) -> Result<bool> {
        let Some(OwnerState { link: Some(link), .. }) = self.owners.get_mut(&owner) else { return Ok(false) };
        if let Some((id, _)) = link.payload {
            let stage = self.reads.get(&id).filter(|read| read.owner == owner).map(|read| &read.stage);
            let target = if let Some(Stage::Landing(target)) = stage { Some(target) } else { None };
            // SAFETY: the read's pieces hold their writable views of host memory, and its verdict has had their size.
            let has_come = unsafe { link.take_payload(target) }?;
            #[cfg(test)]
            if has_come && target.is_some() && crate::testing::planted::Bug::EndBeforePayload.is_planted() {
                self.end_read(id, None);
                return Ok(true);
            }
            if link.payload.is_none() && target.is_some() {
                self.end_read(id, None);
            } else if let (false, Some(error)) = (has_come, &link.write_error) {
                return Err(error.clone());
            }
            return Ok(has_come);
        }
        let Some(message) = link.port.link.take()? else {
            let Some(error) = &link.write_error else { return Ok(false) };
            return if link.port.link.fill() == Ok(true) { Ok(true) } else { Err(error.clone()) };
        };
        // An answer to a read that has been abandoned is no error.
        let read = match &message {
            ToReader::Granted { read, .. }
            | ToReader::Verdict { read, .. }
            | ToReader::Revoked { read, .. }
            | ToReader::Postponed { read, .. } => self.reads.get_mut(read),
            _ => None,
        };
        let is_running = |read: &&mut Read| {
            read.owner == owner && read.abort.is_none() && !matches!(read.stage, Stage::Clearing)
        };
        match (message, read.filter(is_running)) {
            (ToReader::Granted { read: id, grants }, Some(read)) => {
                let is_pulling = read.pull(id, grants, link)?;
                if !is_pulling {
                    self.end_read(id, None);
                }
            }
            (ToReader::Verdict { read: id, refused, payload_bytes }, read) => {
                link.payload = (payload_bytes > 0).then_some((id, payload_bytes));
                #[cfg(test)]
                link.payload.take_if(|_| {
                    read.is_none() && crate::testing::planted::Bug::PayloadAsMessages.is_planted()
                });
                if let Some(read) = read {
                    read.take_verdict(refused, payload_bytes)?;
                    if payload_bytes == 0 {
                        self.end_read(id, None);
                    }
                }
            }
            (ToReader::Revoked { read: id, refused }, Some(read)) => {
                read.refuse(refused)?;
                self.abandon(id, &revoked());
            }
            // They are asked for again when an earlier read ends.
            (ToReader::Postponed { pieces, .. }, Some(read)) => {
                let later = read.postpone(&pieces)?;
                self.queue_first(later);
            }
            (ToReader::Control(message), _) => {
                let shared = link.end.shared_memory().ok_or_else(|| unasked("a segment"))?;
                shared.update_segments(message, &mut link.port.link)?
            }
            (ToReader::Permits { words, permits }, _) => {
                link.end.permits().ok_or_else(|| unasked("a permit"))?.insert(words, permits)?
            }
            (ToReader::Recall { offers }, _) => {
                link.end.permits().ok_or_else(|| unasked("a recall"))?.recall(&offers);
                self.return_permits(owner);
            }
            (ToReader::SpeculativeAnswer(sample), _) => self.handle_speculated(owner, sample)?,
            (ToReader::Chunk(chunk), _) => {
                link.staging.handle_chunk(chunk, &mut *link.end, &mut link.port.link)?;
                self.unflushed.insert(owner);
            }
            (ToReader::Device { transport, message }, _) => {
                link.devices.end(transport)?.handle_control(&message)?
            }
            (ToReader::Store(answer), _) => self.events.push_back(ReadEvent::Store(owner, answer)),
            (ToReader::Direct(answer), _) => self.events.push_back(ReadEvent::Direct(owner, answer)),
            // Whatever else is on its way answers as well, and an owner that never reads piles up nothing.
            (ToReader::Ping, _) if link.port.link.unsent_bytes() == 0 => self.tell(owner, &ToOwner::Pong),
            _ => {}
        }
        Ok(true)
    }

    pub fn is_flushed(&self) -> bool {
        self.unflushed.is_empty()
    }

    pub fn flush(&mut self) {
        for owner in self.unflushed.drain() {
            if let Some(OwnerState { link: Some(link), .. }) = self.owners.get_mut(&owner)
                && let Err(error) = link.flush()
            {
                link.write_error = Some(error);
                self.unread.push(owner);
            }
        }
    }

    /// Gives up the owners that have been silent for too long while a read waited, or while they were `awaited`.
    pub fn tick(&mut self, period: Duration, awaited: &[PeerId]) {
        let (mut frozen, awaited) = (Vec::new(), awaited.iter().collect::<FxHashSet<_>>());
        for (&owner, state) in &mut self.owners {
            let Some(link) = &mut state.link else { continue };
            let is_awaited = state.window.active().next().is_some() || awaited.contains(&owner);
            let is_moving = state.window.active().any(|id| self.reads.get(&id).is_some_and(Read::is_moving));
            frozen.extend(link.tick(period, is_awaited, is_moving).err().map(|cause| (owner, cause)));
            self.unflushed.extend(is_awaited.then_some(owner));
        }
        frozen.into_iter().for_each(|(owner, cause)| self.close_link(owner, &cause));
    }

    pub fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.owners.values_mut().filter_map(|state| Some(&mut state.link.as_mut()?.port.link))
    }

    /// Drops the links. [`Self::clear_unchecked`] must follow.
    pub fn close(&mut self) {
        self.owners.clear();
    }
}
