//! The owner's side of every link: it takes the readers' messages in turn, and holds back the asks that must wait.
//!
//! `link` answers an ask on one link and keeps its grants, and `source` is what it needs to know of the offers.
//! `permits` keeps what a link may read without asking.

mod link;
mod permits;
mod source;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::connector::Opened;
use super::staging::SendMail;
use super::{Connector, LINK_READS_MAX, revoked};
use crate::error::{Error, Result, ensure};
use crate::id::{OfferId, PeerId, ReadId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::link::Link;
use crate::os::Fd;
use crate::progress::{Mailer, Silence};
use crate::transport::{OwnerEnd, Reach};
use crate::wire::direct::DirectAnswer;
use crate::wire::message::{Ask, ToOwner, ToReader};
use link::Inbound;
pub(crate) use source::{Admitted, Asker, LinkId, OfferSource, Permitted, Remote, Schedule, SourceAnswer};

pub(crate) enum Mail {
    Accepted(PeerId, Box<Opened<dyn OwnerEnd>>),
    /// The work on the streams of an ask's offers has ended.
    Ready(LinkId, ReadId),
    /// The memory of offers has been registered for permits.
    Registered(LinkId, Vec<OfferId>, Reach),
    Staging(LinkId, SendMail),
    /// A device channel has control messages to send.
    Outbox(LinkId),
}

/// An ask that waits.
struct Parked {
    ask: Ask,
    /// Set if it waits for its turn.
    waited: Option<Silence>,
}

pub(crate) struct Server {
    connector: Arc<Connector>,
    mailer: Mailer<Mail>,
    links: FxHashMap<LinkId, Inbound>,
    parked: BTreeMap<(LinkId, ReadId), Parked>,
    /// Something has happened in this turn for which parked asks may have waited their turn.
    turns_have_moved: bool,
    /// Links that have had something to write in this turn.
    unflushed: FxHashSet<LinkId>,
}

fn reads_of(link: LinkId) -> RangeInclusive<(LinkId, ReadId)> {
    (link, ReadId(0))..=(link, ReadId(u64::MAX))
}

impl Server {
    pub fn new(connector: &Arc<Connector>) -> Self {
        Self {
            connector: Arc::clone(connector),
            mailer: connector.mailer.map(super::Mail::Server),
            links: FxHashMap::default(),
            parked: BTreeMap::new(),
            turns_have_moved: false,
            unflushed: FxHashSet::default(),
        }
    }

    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    pub fn is_open(&self, link: LinkId) -> bool {
        self.links.contains_key(&link)
    }

    /// Each offer that is being read, with that reader.
    pub fn grants(&self) -> impl Iterator<Item = (OfferId, PeerId)> {
        self.links.values().flat_map(|link| link.in_flight().map(|offer| (offer, link.remote.reader)))
    }

    /// Sends a message, after any descriptors that go with it, if the link is open.
    pub fn tell(&mut self, id: LinkId, fds: impl IntoIterator<Item = Arc<Fd>>, message: &ToReader) {
        if let Some(link) = self.links.get_mut(&id) {
            fds.into_iter().for_each(|fd| link.port.link.queue_fd(fd));
            link.port.link.queue(message);
            self.unflushed.insert(id);
        }
    }

    pub fn handle_mail(&mut self, mail: Mail, source: &mut impl OfferSource) {
        match mail {
            Mail::Accepted(reader, opened) => {
                match Inbound::new(reader, *opened, &self.connector, &self.mailer) {
                    Ok(link) => {
                        let id = link.remote.link;
                        self.links.insert(id, link);
                        self.handle_ready(id.0, source);
                    }
                    Err(error) => tracing::warn!(peer = %reader, %error, "cannot take a reader's link"),
                }
            }
            Mail::Ready(id, read) => self.resume(id, read, source),
            Mail::Registered(id, offers, reach) => {
                if let Some(link) = self.links.get_mut(&id) {
                    link.issue_permits(&offers, reach, source);
                    self.unflushed.insert(id);
                }
            }
            Mail::Staging(id, mail) => {
                let result = self.links.get_mut(&id).map_or(Ok(()), |link| link.handle_staging(mail));
                self.conclude(id, result, source);
            }
            Mail::Outbox(id) => _ = self.unflushed.insert(id),
        }
    }

    /// Has a link flushed in this turn, or closes it after an error.
    fn conclude(&mut self, id: LinkId, result: Result<()>, source: &mut impl OfferSource) {
        self.unflushed.insert(id);
        if let Err(cause) = result {
            self.lose(id, &cause, source);
        }
    }

    /// Reads from a link, if the token is one's.
    pub fn handle_ready(&mut self, token: u64, source: &mut impl OfferSource) -> bool {
        let id = LinkId(token);
        let Some(link) = self.links.get_mut(&id) else { return false };
        let result = link.fill().and_then(|()| self.take_messages(id, source));
        self.conclude(id, result, source);
        true
    }

    /// Handles all that has arrived on a link.
    pub fn drain(&mut self, id: LinkId, source: &mut impl OfferSource) {
        // Reading may take the wake-up that says that there is room to write.
        self.unflushed.insert(id);
        while let Some(Inbound { port, .. }) = self.links.get_mut(&id)
            && !port.is_paused()
            && port.link.fill() == Ok(true)
        {
            let result = self.take_messages(id, source);
            self.conclude(id, result, source);
        }
    }

    /// A short request can have a long answer, so it stops while the reader is behind; `flush` goes on.
    fn take_messages(&mut self, id: LinkId, source: &mut impl OfferSource) -> Result<()> {
        loop {
            self.recall(source);
            let link = self.links.get_mut(&id).expect("a link is dropped only between its messages");
            let Some(message) = link.port.take()? else { return Ok(()) };
            match message {
                ToOwner::Ask(ask) => self.handle_ask(id, ask, source)?,
                ToOwner::SpeculativeRead { name, len_bytes } => {
                    link.answer_speculative(&name, len_bytes, source)
                }
                ToOwner::Check { read, failed, fallback } => {
                    let is_sound = failed.len() <= MESSAGE_ITEMS_MAX;
                    ensure!(is_sound, Io, "the reader checked more pieces than a read has");
                    link.judge(read, &failed, fallback, source);
                    self.turns_have_moved |= link.end_read(read, source);
                }
                ToOwner::Vouch { read, offers } => {
                    let is_sound = offers.len() <= MESSAGE_ITEMS_MAX;
                    ensure!(is_sound, Io, "the reader checked more pieces than a read has");
                    let gone = (0..).zip(offers).filter(|&(_, offer)| !source.vouches_for(offer));
                    let refused = gone.map(|(index, _)| (index, revoked())).collect();
                    link.port.link.queue(&ToReader::Verdict { read, refused, payload_bytes: 0 });
                }
                ToOwner::Released => self.end_holds(source),
                ToOwner::Returned { offers } => link.permits.take_back(offers, source),
                ToOwner::Abandon { read } => {
                    self.turns_have_moved |= link.end_read(read, source);
                    if self.parked.remove(&(id, read)).is_some() {
                        source.end_wait(id, read);
                    }
                }
                ToOwner::Ping => link.port.link.queue(&ToReader::Pong),
                ToOwner::Pong => {}
                ToOwner::Taken { chunk } => link.release_chunk(chunk),
                ToOwner::Device { transport, message } => link.handle_control(transport, &message)?,
                message => source.handle_message(link.remote, message)?,
            }
        }
    }

    fn read_count(&self, id: LinkId) -> usize {
        self.links[&id].read_count() + self.parked.range(reads_of(id)).count()
    }

    fn end_holds(&self, source: &mut impl OfferSource) {
        if let Some(offer_table) = self.connector.offer_table() {
            source.end_holds(&offer_table.take_released());
        }
    }

    /// Passes on what the source says to a reader that has named it, and answers the ask that this implies.
    fn pass_on(
        &mut self,
        SourceAnswer { link: id, mut answer, implied }: SourceAnswer,
        source: &mut impl OfferSource,
    ) {
        let Some(link) = self.links.get(&id) else { return };
        let implied = implied.filter(|_| !link.port.is_paused() && self.read_count(id) < LINK_READS_MAX);
        if let DirectAnswer::Resolved { read, .. } = &mut answer {
            *read = implied.as_ref().map(|ask| ask.read);
        }
        self.tell(id, [], &ToReader::Direct(answer));
        if let Some(ask) = implied {
            let result = self.handle_ask(id, ask, source);
            self.conclude(id, result, source);
        }
    }

    fn handle_ask(&mut self, id: LinkId, mut ask: Ask, source: &mut impl OfferSource) -> Result<()> {
        let (read_count, read) = (self.read_count(id), ask.read);
        let link = self.links.get_mut(&id).expect("the ask came over it");
        let is_sound = ask.pieces.len() <= MESSAGE_ITEMS_MAX
            && ask.readers > 0
            && read_count < 2 * LINK_READS_MAX
            && !(link.has_read(read) || self.parked.contains_key(&(id, read)));
        ensure!(is_sound, Io, "the reader asked for more than the protocol allows");
        ask.inline &= link.has_room_inline(ask.len_bytes);
        let mut postponed = Vec::new();
        let schedule = source.schedule(link.asker(&ask), &mut ask, &mut postponed);
        if !postponed.is_empty() {
            link.port.link.queue(&ToReader::Postponed { read, pieces: postponed });
        }
        let waited = match schedule {
            Schedule::Now => return link.answer(&ask, source),
            Schedule::After(readiness) => {
                readiness.when_ready(self.mailer.callback(move |_| Mail::Ready(id, read)));
                None
            }
            Schedule::InTurn => Some(Silence::default()),
            Schedule::Later => None,
        };
        self.parked.insert((id, read), Parked { ask, waited });
        Ok(())
    }

    /// Answers an ask that has waited, unless it has been abandoned.
    pub fn resume(&mut self, id: LinkId, read: ReadId, source: &mut impl OfferSource) {
        let (Some(parked), Some(link)) = (self.parked.remove(&(id, read)), self.links.get_mut(&id)) else {
            return;
        };
        let result = link.answer(&parked.ask, source);
        source.end_wait(id, read);
        self.conclude(id, result, source);
    }

    /// Stops sending the offers that have ended, and asks for the permits back that are out of date.
    fn recall(&mut self, source: &mut impl OfferSource) {
        let recalled = source.take_recalled();
        if !recalled.is_empty() {
            for (&id, link) in &mut self.links {
                if let Some(recall) = link.permits.recall(&recalled) {
                    link.port.link.queue(&recall);
                    self.unflushed.insert(id);
                }
            }
        }
        let revoked = source.take_revoked();
        if revoked.is_empty() {
            return;
        }
        self.turns_have_moved = true;
        for (&id, link) in &mut self.links {
            self.unflushed.extend(link.recall(&revoked).then_some(id));
        }
    }

    /// Acts on what the source has changed. It must run before a turn ends.
    pub fn review(&mut self, source: &mut impl OfferSource) {
        self.recall(source);
        while let Some(answer) = source.poll_answer() {
            self.pass_on(answer, source);
        }
        if !std::mem::take(&mut self.turns_have_moved) {
            return;
        }
        let contenders = self.parked.iter().filter(|(_, parked)| parked.waited.is_some());
        for (id, read) in contenders.map(|(&key, _)| key).collect::<Vec<_>>() {
            if let (Some(Parked { ask, .. }), Some(link)) =
                (self.parked.get_mut(&(id, read)), self.links.get(&id))
                && !matches!(source.schedule(link.asker(ask), ask, &mut Vec::new()), Schedule::InTurn)
            {
                self.resume(id, read, source);
            }
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unflushed.is_empty()
    }

    pub fn flush(&mut self, source: &mut impl OfferSource) {
        for id in self.unflushed.drain().collect::<SmallVec<[_; 8]>>() {
            let Some(link) = self.links.get_mut(&id) else { continue };
            let was_paused = link.port.is_paused();
            if let Err(error) = link.flush() {
                // A reader that has gone may have reported first.
                self.drain(id, source);
                self.conclude(id, Err(error), source);
            } else if was_paused && !link.port.is_paused() {
                let result = self.take_messages(id, source);
                self.conclude(id, result, source);
            }
        }
    }

    pub fn tick(&mut self, period: Duration, source: &mut impl OfferSource) {
        let mut frozen = Vec::new();
        for (&id, link) in &mut self.links {
            frozen.extend(link.tick(period, source).err().map(|cause| (id, cause)));
            self.unflushed.extend((link.port.link.unsent_bytes() > 0).then_some(id));
        }
        frozen.into_iter().for_each(|(id, cause)| self.conclude(id, Err(cause), source));
        self.end_holds(source);
        let overdue = self
            .parked
            .iter_mut()
            .filter_map(|(&key, parked)| parked.waited.as_mut()?.outlasts(period, period).then_some(key));
        overdue.collect::<Vec<_>>().into_iter().for_each(|(id, read)| self.resume(id, read, source));
    }

    fn lose(&mut self, id: LinkId, cause: &Error, source: &mut impl OfferSource) {
        let Some(mut link) = self.links.remove(&id) else { return };
        self.parked
            .extract_if(reads_of(id), |_, _| true)
            .for_each(|((_, read), _)| source.end_wait(id, read));
        let (remote, was_reading) = (link.remote, link.read_count() > 0);
        self.turns_have_moved |= link.end_reads(source);
        link.permits.end(source);
        drop(link);
        self.end_holds(source);
        match source.handle_lost(remote, cause) || was_reading {
            true => tracing::warn!(peer = %remote.reader, %cause, "lost a reader"),
            false => tracing::debug!(peer = %remote.reader, %cause, "a reader left"),
        }
    }

    pub fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.values_mut().map(|link| &mut link.port.link)
    }

    /// Drops every link, and with them all hold on the offers' memory.
    pub fn close(&mut self) {
        self.links.clear();
    }
}
