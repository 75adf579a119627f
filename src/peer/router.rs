//! A peer's [`Role`] in its engine: the parts that run its verbs, and which of them gets each event.

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::borrows::Borrows;
use super::fetches::{Allocated, FetchEvent, Fetches, Resolved};
use super::offers::{OfferReady, Offers};
use super::queries::Queries;
use super::reserved::Reserved;
use crate::engine::{Context, Event, Role};
use crate::error::{Error, Result, error};
use crate::id::{MemberId, OfferId, OpId, PeerId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::progress::{Mailer, Query, Verb};
use crate::session::Outage;
use crate::store::{self, ClientEvent, ClientMail};
use crate::transfer::{Connector, OfferSource, ReadEvent, ReadSink, Server};
use crate::wire::directory::{Awaited, ClusterReply, Reply, Roster};

pub(crate) enum Mail {
    Offer(OfferReady),
    Fetch(Allocated),
    Store(ClientMail),
}

pub(crate) struct Router {
    pub(super) offers: Offers,
    pub(super) fetches: Fetches,
    pub(super) store: store::Client,
    pub(super) borrows: Borrows,
    pub(super) queries: Queries,
    pub(super) reserved: Reserved,
    /// The members of groups that wait for the leader to name the other ranks.
    pub(super) joining: FxHashMap<MemberId, oneshot::Sender<Result<Roster>>>,
}

impl Router {
    pub fn new(connector: &Connector, mailer: Mailer<Mail>) -> Self {
        Self {
            offers: Offers::new(connector.offer_table().cloned(), mailer.map(Mail::Offer)),
            fetches: Fetches::new(mailer.map(Mail::Fetch)),
            store: store::Client::new(mailer.map(Mail::Store)),
            borrows: Borrows::default(),
            queries: Queries::default(),
            reserved: Reserved::default(),
            joining: FxHashMap::default(),
        }
    }

    /// Hands on the events of its own parts until none has any.
    fn route(&mut self, cx: &mut Context) {
        let Self { offers, fetches, store, .. } = self;
        loop {
            if let Some(key) = offers.poll_relayed() {
                fetches.end_relayed(cx, key);
            } else if let Some(event) = fetches.poll_event() {
                match event {
                    FetchEvent::Relay(relay) => offers.relay(cx, relay),
                    FetchEvent::Pin(found) => {
                        let keys = store.pin(cx, found.op, found.keys);
                        fetches.allocate(cx, offers, Resolved { keys, ..found });
                    }
                }
            } else if let Some(event) = store.poll_event() {
                match event {
                    ClientEvent::Lend(offer, view) => offers.lend(offer, view, None),
                    ClientEvent::Revoke(id) => offers.end(cx, &[id], &error!(Withdrawn, "the put has ended")),
                    ClientEvent::Pinned(key, found, pinned) => fetches.end_pin(cx, key, &found, pinned),
                    ClientEvent::Unpinned(op, keys, store) => {
                        fetches.allocate(cx, offers, Resolved { op, keys, contacts: vec![store] })
                    }
                }
            } else {
                return;
            }
        }
    }

    fn handle_reply(&mut self, cx: &mut Context, reply: Reply) {
        match reply {
            Reply::Announced { results, .. } => self.offers.handle_announced(cx, results),
            Reply::Revoke { confirm_id, offers } => {
                self.offers.end(cx, &offers, &error!(Withdrawn, "it was deleted or replaced"));
                cx.session.confirm(confirm_id, Vec::new());
            }
            Reply::Skipped { confirm_id, offers, consumer } => {
                let refusal = |offer| Some((offer, self.offers.count_skip(cx, offer, consumer).err()?));
                let refused = offers.into_iter().filter_map(refusal).collect();
                cx.session.confirm(confirm_id, refused);
            }
            Reply::Resolved { op, answers, contacts } => {
                self.fetches.handle_resolved(cx, &self.offers, Resolved { op, keys: answers, contacts })
            }
            Reply::Finished { op, first, count, failures } if self.store.has_put(op) => {
                let indices = first..first.saturating_add(count.min(MESSAGE_ITEMS_MAX as u32));
                self.store.handle_checked(cx, op, indices, failures)
            }
            Reply::Cluster(ClusterReply::Placed { op, result }) if self.store.has_put(op) => {
                self.store.handle_placed(cx, op, result)
            }
            Reply::Cluster(reply) => self.reserved.handle_reply(cx, reply),
            Reply::Roster { member, roster } => {
                _ = self.joining.remove(&member).map(|answer| answer.send(roster))
            }
            reply => self.queries.handle_reply(cx, reply),
        }
    }

    fn handle_read(&mut self, cx: &mut Context, event: ReadEvent) {
        match event {
            ReadEvent::Piece(end) if end.origin.sink == ReadSink::Fetch => self.fetches.end_piece(cx, end),
            ReadEvent::Piece(end) => self.borrows.end(cx, &mut self.offers, end),
            // A replica may have fetched the bytes that it offers, and must not go on to offer zeros.
            ReadEvent::Spoiled { origin, index, view } => {
                if let Some(key) = self.fetches.key((origin.op, index)) {
                    self.offers.end_under(cx, key, &view);
                }
            }
            ReadEvent::Opened(owner) => self.store.handle_opened(cx, owner),
            ReadEvent::Lost(owner, cause) => {
                self.store.handle_lost(cx, owner, &cause);
                self.fetches.handle_lost(cx, owner, &cause);
            }
            ReadEvent::Direct(source, answer) => self.fetches.handle_direct(cx, &self.offers, source, answer),
            ReadEvent::Store(owner, message) => {
                if let Err(error) = self.store.handle_message(cx, owner, message) {
                    cx.reader.close_link(owner, &error);
                }
            }
        }
    }

    /// Offers and transfers under way stay.
    fn handle_outage(&mut self, cx: &mut Context, outage: &Outage) {
        self.fetches.handle_outage(cx, outage);
        self.store.handle_outage(cx, &outage.error);
        self.offers.handle_outage(cx, &outage.error);
        self.queries.forget_ended(cx);
        self.reserved.handle_outage();
        self.joining.drain().for_each(|(_, answer)| _ = answer.send(Err(outage.error.clone())));
    }

    fn cancel(&mut self, cx: &mut Context, op: OpId, verb: Verb, cancelled: &Error) {
        match verb {
            Verb::Publish | Verb::Send | Verb::Lend => self.offers.fail(cx, op, cancelled),
            Verb::Withdraw => self.offers.end_grace(cx, op),
            Verb::Fetch | Verb::DirectSkip => {
                self.store.cancel_pins(op);
                self.fetches.cancel(cx, op, cancelled);
            }
            Verb::Borrow => cx.reader.cancel(op, cancelled),
            Verb::Put => self.store.fail_put(cx, op, cancelled),
            Verb::Query(Query::Reserve) => self.reserved.release(cx, op, None),
            Verb::Query(_) => self.queries.forget_ended(cx),
        }
    }
}

impl Role for Router {
    type Mail = Mail;

    fn handle(&mut self, cx: &mut Context, _: &mut Server, event: Event<Mail>) {
        let ends_turn = matches!(event, Event::TurnEnds);
        match event {
            Event::Mail(Mail::Offer(ready)) => self.offers.handle_ready(cx, ready),
            Event::Mail(Mail::Fetch(allocated)) => self.fetches.handle_allocated(cx, &self.offers, allocated),
            Event::Mail(Mail::Store(mail)) => self.store.handle_mail(cx, mail),
            Event::Reply(reply) => self.handle_reply(cx, reply),
            Event::Read(event) => self.handle_read(cx, event),
            Event::Outage(outage) => self.handle_outage(cx, &outage),
            Event::Resumed => self.fetches.resolve_again(cx),
            Event::Home(home) => self.store.set_home(cx, home.store),
            Event::Due(op) if cx.ops.verb(op) == Some(Verb::Withdraw) => self.offers.end_grace(cx, op),
            Event::Due(op) if cx.ops.verb(op) == Some(Verb::Fetch) => self.fetches.end_wait(cx, op),
            Event::Due(op) => {
                self.offers.fail(cx, op, &error!(Timeout, "its readers did not take it within its ttl"))
            }
            Event::Cancel(op, verb, cancelled) => self.cancel(cx, op, verb, &cancelled),
            Event::Closing => return self.store.close(cx),
            Event::TurnEnds | Event::Ready(_) => {}
        }
        self.route(cx);
        if ends_turn {
            self.fetches.resolve_unconfirmed(cx);
            self.store.send_releases(cx);
        }
    }

    fn source<'a>(&'a mut self, cx: &'a mut Context) -> impl OfferSource + 'a {
        self.offers.source(cx)
    }

    fn restate(&mut self, cx: &mut Context, is_new_leader: bool) -> Vec<OfferId> {
        self.reserved.restate(cx);
        self.offers.restate(cx, is_new_leader)
    }

    fn awaited_owners(&self) -> Vec<PeerId> {
        #[cfg(test)]
        if crate::testing::planted::Bug::UnwatchedSource.is_planted() {
            return self.store.awaited_stores();
        }
        self.fetches.awaited_sources().map(|op| op.1).chain(self.store.awaited_stores()).collect()
    }

    fn offer_count(&self) -> usize {
        self.offers.len()
    }

    fn describe(&self, cx: &Context, server: &Server, ops: &[OpId]) -> Vec<(Awaited, Vec<PeerId>)> {
        let mut readers = FxHashMap::<_, Vec<_>>::default();
        let in_flight = server.grants().chain(self.offers.unreported());
        in_flight.for_each(|(offer, reader)| readers.entry(offer).or_default().push(reader));
        let sources: FxHashMap<_, _> = self.fetches.awaited_sources().collect();
        let source = |op| sources.get(&op).copied().into_iter().collect();
        let describe = |&op: &OpId| match cx.ops.verb(op) {
            Some(Verb::Send | Verb::Withdraw) => {
                let readers = self.offers.of_op(op).iter().filter_map(|offer| readers.get(offer));
                (Awaited::Reader, readers.flatten().copied().collect())
            }
            Some(Verb::Fetch | Verb::Put) => match cx.reader.owners_of(op) {
                owners if owners.is_empty() => {
                    self.store.describe(op).unwrap_or((Awaited::Offer, source(op)))
                }
                owners => (Awaited::Owner, owners),
            },
            Some(Verb::DirectSkip) => (Awaited::Owner, source(op)),
            Some(Verb::Query(Query::Reserve)) => (Awaited::Placement, Vec::new()),
            Some(Verb::Query(Query::Delete | Query::Skip)) => (Awaited::Owner, Vec::new()),
            _ => (Awaited::Node, Vec::new()),
        };
        ops.iter().map(describe).collect()
    }
}
