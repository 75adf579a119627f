//! The store's server, in a node: it takes values in, gives out slots and pins, and carries out what the table decides.
//!
//! `serving` lets readers read the values, and `listing` keeps the directory informed of them.

mod listing;
mod mappings;
mod serving;
mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::evictor::UnaskedReaders;
use super::successors::Successors;
use super::{JobResult, Table, TableEvent};
use crate::engine::Context;
use crate::error::{Error, Result, ensure, error};
use crate::id::{OfferId, OpId, PeerId, ReadId};
use crate::layout::Spec;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::View;
use crate::progress::Mailer;
use crate::transfer::{self, LinkId, OfferSource, Origin, Piece, PieceEnd, ReadSink, Remote};
use crate::transport::{OfferTable, Terms};
use crate::wire::directory::{Contact, Request, Usage};
use crate::wire::message::ToReader;
use crate::wire::store::{FromStore, ItemAnswer, PutItem, PutParams, PutSource, StoreAnswer, ToStore};
use mappings::Mappings;
use serving::{Serving, SpilledRead};
pub(crate) use storage::Storage;

/// One key of one op of the peer at a link, which is owed an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket {
    link: LinkId,
    op: OpId,
    index: u32,
}

/// A value on its way in.
struct Arrival {
    ticket: Ticket,
    item: PutItem,
    params: Arc<PutParams>,
    writer: Arc<Contact>,
}

impl Arrival {
    /// Of its own bytes, which for a shard are not the whole tensor.
    fn spec(&self) -> Spec {
        let footprint = &self.item.footprint;
        Spec { shape: footprint.region.extent.clone(), ..footprint.spec.clone() }
    }
}

/// Who waits for room, or for a value to come back from disk.
enum Waiter {
    /// For a slot to write, or a value to read, through its mapping.
    Mapping(Ticket),
    /// For a slot into which the store reads the writer's offer.
    Lender(Box<Arrival>, OfferId),
    Read(LinkId, ReadId),
}

pub(crate) struct Server {
    table: Table<Waiter>,
    storage: Storage,
    mailer: Mailer<JobResult>,
    mappings: Mappings,
    /// The keys that wait for room, with their numbers in the table's queue.
    queued: BTreeMap<Ticket, u64>,
    spilled_reads: FxHashMap<(LinkId, ReadId), SpilledRead>,
    /// The writers' offers that are being read, each with its slot.
    pulling: FxHashMap<(PeerId, OfferId), (OfferId, Box<Arrival>)>,
    /// Values that wait for the directory's answer, each with one use.
    announced: FxHashMap<OfferId, Ticket>,
    /// Values that an earlier leader had listed, and that the present one has not confirmed.
    reannounced: BTreeSet<OfferId>,
    /// Each value keeps its key, version and `meta`, to be announced to a new leader.
    keeps_names: bool,
    successors: Successors,
    answers: BTreeMap<(LinkId, OpId), Vec<ItemAnswer>>,
    reported: Usage,
}

impl UnaskedReaders for Arc<OfferTable> {
    fn recall(&self, id: OfferId) -> bool {
        !OfferTable::recall(self, &[id]).is_empty()
    }
}

fn gone() -> Error {
    error!(NotFound, "it is no longer stored")
}

impl Server {
    pub fn new(
        storage: Storage,
        keeps_names: bool,
        offer_table: Option<&Arc<OfferTable>>,
        mailer: Mailer<JobResult>,
    ) -> Self {
        let mut table = storage.new_table();
        if let Some(offer_table) = offer_table {
            table.set_readers(Box::new(Arc::clone(offer_table)));
        }
        Self {
            table,
            storage,
            mailer,
            mappings: Mappings::default(),
            queued: BTreeMap::new(),
            spilled_reads: FxHashMap::default(),
            pulling: FxHashMap::default(),
            announced: FxHashMap::default(),
            reannounced: BTreeSet::new(),
            keeps_names,
            successors: Successors::default(),
            answers: BTreeMap::new(),
            reported: Usage::default(),
        }
    }

    pub fn source<'a>(&'a mut self, cx: &'a mut Context) -> impl OfferSource + 'a {
        Serving(self, cx)
    }

    /// When [`Self::run`] is next due.
    pub fn next_due(&self) -> Option<Instant> {
        self.table.next_timeout()
    }

    /// A value or slot in memory.
    fn view(&self, id: OfferId) -> Result<View> {
        let (offset, spec) = self.table.locate(id).ok_or_else(gone)?;
        self.storage.arena.view(offset, spec)
    }

    /// For a value's entry in the offer table.
    fn terms(&self, id: OfferId) -> Terms {
        Terms { needs_lease: true, counts_uses: self.storage.spills() || self.table.is_evictable(id) }
    }

    /// Catches up on what has been read unasked, before anything else is used or evicted.
    fn count_uses(&mut self, cx: &Context) {
        if let Some(offer_table) = cx.connector.offer_table() {
            offer_table.take_uses(|id| self.table.touch(id));
        }
    }

    fn answer(&mut self, Ticket { link, op, index }: Ticket, result: Result<StoreAnswer>) {
        self.answers.entry((link, op)).or_default().push((index, result));
    }

    fn handle_request(&mut self, cx: &mut Context, from: Remote, request: ToStore) -> Result<()> {
        request.check()?;
        self.count_uses(cx);
        let ticket = |op, index| Ticket { link: from.link, op, index };
        match request {
            ToStore::Reserve { .. } | ToStore::Pin { .. } if !from.transport.shares_memory() => {
                return Err(error!(Io, "it cannot map the store"));
            }
            ToStore::Reserve { op, wait, sizes } => {
                for (index, len_bytes) in sizes {
                    let ticket = ticket(op, index);
                    self.join_queue(ticket, len_bytes, cx.deadline(wait), Waiter::Mapping(ticket))?;
                }
            }
            ToStore::Pin { op, values } => {
                for (index, id) in values {
                    let id = self.successors.latest(id);
                    match self.table.acquire(id) {
                        true => self.table.load(id, cx.now, Waiter::Mapping(ticket(op, index))),
                        false => self.answer(ticket(op, index), Err(gone())),
                    }
                }
            }
            ToStore::Release { values } => {
                let used = values.into_iter().filter(|&id| self.mappings.take_use(from.link, id));
                used.for_each(|id| self.table.release(id));
            }
            ToStore::Cancel { op } => self.leave_queue(from.link, Some(op)),
            ToStore::Put { op, params, wait, writer, items } => {
                let (params, writer, deadline) = (Arc::new(params), Arc::new(writer), cx.deadline(wait));
                for item in items {
                    let (ticket, params, writer) =
                        (ticket(op, item.index), Arc::clone(&params), Arc::clone(&writer));
                    self.receive(cx, Arrival { ticket, item, params, writer }, deadline)?;
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, cx: &mut Context, arrival: Arrival, deadline: Option<Instant>) -> Result<()> {
        let (ticket, len_bytes) = (arrival.ticket, arrival.spec().len_bytes());
        match arrival.item.source {
            PutSource::Inline(ref bytes) => {
                ensure!(bytes.len() as u64 == len_bytes, Io, "it sent the wrong number of bytes");
                match self.table.reserve_now(len_bytes) {
                    Some(Ok(slot)) => {
                        self.view(slot)?.copy_from(bytes)?;
                        self.list(cx, slot, &arrival);
                    }
                    Some(Err(error)) => self.answer(ticket, Err(error)),
                    None => self.answer(ticket, Ok(StoreAnswer::Deferred)),
                }
            }
            PutSource::Lent(offer) => {
                self.join_queue(ticket, len_bytes, deadline, Waiter::Lender(Box::new(arrival), offer))?
            }
            PutSource::Filled { slot, kept } => {
                let is_own = self.mappings.commit(ticket.link, slot);
                ensure!(is_own, Io, "it committed a slot that it does not have");
                if kept {
                    self.table.share(slot);
                } else {
                    self.mappings.take_use(ticket.link, slot);
                }
                self.list(cx, slot, &arrival);
            }
        }
        Ok(())
    }

    fn join_queue(
        &mut self,
        ticket: Ticket,
        len_bytes: u64,
        deadline: Option<Instant>,
        waiter: Waiter,
    ) -> Result<()> {
        ensure!(!self.queued.contains_key(&ticket), Io, "it asked for one key's room twice");
        self.queued.extend(self.table.reserve(len_bytes, deadline, waiter).map(|number| (ticket, number)));
        Ok(())
    }

    /// For the keys of one op of a link, or of all its ops.
    fn leave_queue(&mut self, link: LinkId, op: Option<OpId>) {
        let first = Ticket { link, op: op.unwrap_or(OpId(0)), index: 0 };
        let last = Ticket { link, op: op.unwrap_or(OpId(u64::MAX)), index: u32::MAX };
        self.queued.extract_if(first..=last, |_, _| true).for_each(|(_, number)| self.table.abandon(number));
    }

    /// A writer's offer has been read into its slot, or not.
    pub fn handle_pulled(&mut self, cx: &mut Context, end: PieceEnd) {
        let Some((slot, arrival)) = self.pulling.remove(&(end.owner, end.offer)) else { return };
        match end.result {
            Ok(_) => self.list(cx, slot, &arrival),
            Err(error) => {
                self.table.release(slot);
                self.answer(arrival.ticket, Err(error.context("the store cannot read it")));
            }
        }
    }

    pub fn handle_job(&mut self, result: JobResult) {
        self.table.handle_job(result);
    }

    /// Ends a mapping, if the token is that of its lifeline.
    pub fn handle_ready(&mut self, cx: &mut Context, links: &mut transfer::Server, token: u64) {
        let Some(link) = self.mappings.take_lifeline(token) else { return };
        // The peer's last messages may commit some of its slots.
        links.drain(link, &mut Serving(self, cx));
        self.mappings.close(link, &cx.connector.poller).for_each(|id| self.table.release(id));
    }

    /// Does what the table has decided in this turn, and sends the answers.
    pub fn run(&mut self, cx: &mut Context, links: &mut transfer::Server) {
        let mut pulls = BTreeMap::<(PeerId, OpId), (Arc<Contact>, Vec<Piece>)>::new();
        while let Some(event) = self.table.poll(cx.now) {
            match event {
                // Until the store knows what this value has replaced, a delete of the key must find it.
                TableEvent::Unlisted(id) if self.announced.contains_key(&id) => {}
                TableEvent::Unlisted(id) => cx.session.push(Request::Retract { offers: vec![id] }),
                TableEvent::Start(job) => self.storage.start(job, &self.mailer),
                TableEvent::Loaded(Waiter::Read(link, read), id, result) => {
                    let spilled = self.spilled_reads.get_mut(&(link, read));
                    if spilled.is_some_and(|spilled| spilled.end_load(id, result)) {
                        links.resume(link, read, &mut Serving(self, cx));
                    }
                }
                TableEvent::Loaded(Waiter::Mapping(ticket), id, loaded) => {
                    let answer = loaded.and_then(|()| self.hand_out(cx, links, ticket.link, id, false));
                    self.answer_with_use(ticket, id, answer);
                }
                TableEvent::Reserved(Waiter::Mapping(ticket), slot) => {
                    let Some(slot) = self.end_queueing(ticket, slot) else { continue };
                    let answer = self.hand_out(cx, links, ticket.link, slot, true);
                    self.answer_with_use(ticket, slot, answer);
                }
                TableEvent::Reserved(Waiter::Lender(arrival, offer), slot) => {
                    let (Ticket { op, index, .. }, writer) = (arrival.ticket, Arc::clone(&arrival.writer));
                    let Some(slot) = self.end_queueing(arrival.ticket, slot) else { continue };
                    match self.view(slot) {
                        // The slot's use keeps this memory for the read, until `handle_pulled`.
                        Ok(view) if !self.pulling.contains_key(&(writer.peer, offer)) => {
                            self.pulling.insert((writer.peer, offer), (slot, arrival));
                            let pull = pulls.entry((writer.peer, op)).or_insert((writer, Vec::new()));
                            pull.1.push(Piece::whole(index, offer, &view));
                        }
                        _ => self.table.release(slot),
                    }
                }
                TableEvent::Reserved(Waiter::Read(..), _) | TableEvent::Loaded(Waiter::Lender(..), ..) => {
                    unreachable!("they do not wait for that")
                }
            }
        }
        for ((_, op), (writer, pieces)) in pulls {
            cx.reader.read(&writer, Origin { sink: ReadSink::Store, op, readers: 1 }, pieces);
        }
        while let Some(((link, op), answers)) = self.answers.pop_first() {
            let mut rest = answers.into_iter();
            while rest.len() > 0 {
                let answers = rest.by_ref().take(MESSAGE_ITEMS_MAX).collect();
                links.tell(link, [], &ToReader::Store(FromStore::Answers { op, answers }));
            }
        }
        let usage = self.table.usage();
        if std::mem::replace(&mut self.reported, usage) != usage {
            cx.session.push(Request::Usage(usage));
        }
    }

    /// The slot that a key has waited for; without one, the key is answered.
    fn end_queueing(&mut self, ticket: Ticket, slot: Result<OfferId>) -> Option<OfferId> {
        self.queued.remove(&ticket);
        slot.map_err(|error| self.answer(ticket, Err(error))).ok()
    }

    /// Hands a use to the mapping of a link, which is made first if there is none.
    fn hand_out(
        &mut self,
        cx: &Context,
        links: &mut transfer::Server,
        link: LinkId,
        id: OfferId,
        is_unfilled: bool,
    ) -> Result<StoreAnswer> {
        ensure!(links.is_open(link), PeerLost, "its link has closed");
        if let Some(lifeline) = self.mappings.open(link, &cx.connector.poller)? {
            let segment = self.storage.arena.segment();
            let arena = FromStore::Arena { len_bytes: segment.mapping.len_bytes() };
            links.tell(link, [Arc::clone(&segment.fd), lifeline], &ToReader::Store(arena));
        }
        let (offset, _) = self.table.locate(id).ok_or_else(gone)?;
        self.mappings.add_use(link, id, is_unfilled);
        Ok(StoreAnswer::At { value: id, offset })
    }

    /// The use of `id` ends unless the answer hands it out.
    fn answer_with_use(&mut self, ticket: Ticket, id: OfferId, answer: Result<StoreAnswer>) {
        if answer.is_err() {
            self.table.release(id);
        }
        self.answer(ticket, answer);
    }
}
