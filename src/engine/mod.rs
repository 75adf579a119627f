//! The event loop of a peer or of a node's store: one lock, under which nothing blocks, and which only routes events.
//!
//! An [`Engine`] has what both need: ops, a session, and the two sides of `transfer`. What tells them apart is their
//! [`Role`], which it hands every [`Event`] that is not its own. `driver` has the threads that run it.

mod driver;
mod groups;
mod insight;
mod listen;
mod shifts;
mod start;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use crate::error::{Error, Result, error};
use crate::id::{OfferId, OpId, PeerId};
use crate::link;
use crate::memory::device::UseGuard;
use crate::os::Poller;
use crate::progress::{Ended, Inbox, Ops, Outcome, Verb};
use crate::session::{self, Home, Outage, Session, Uplink};
use crate::transfer::{self, Connector, OfferSource, ReadEvent, Reader, Server};
use crate::wire::directory::{Awaited, Reply, SurveyRequest};
pub(crate) use driver::{Driver, Shared};
pub(crate) use groups::{GroupMember, Groups};
pub use insight::Stats;
use insight::Surveys;
pub(crate) use start::{Settings, Start, Wiring};

/// How long closing waits for other peers to take their last messages, and then for the leader.
const FAREWELL: Duration = Duration::from_secs(1);

/// The lower parts, which a role's parts call. They never call back, but return events.
pub(crate) struct Context {
    /// When the engine last read the clock, which it does before it hands out anything new.
    pub now: Instant,
    pub ops: Ops,
    pub session: Session,
    pub reader: Reader,
    pub connector: Arc<Connector>,
    last_offer: u64,
}

impl Context {
    /// `None` is never.
    pub fn deadline(&self, time: Duration) -> Option<Instant> {
        self.now.checked_add(time)
    }

    /// Offer ids are never reused.
    pub fn new_offer_id(&mut self) -> OfferId {
        self.last_offer += 1;
        OfferId(self.last_offer)
    }
}

pub(crate) enum Event<M> {
    Mail(M),
    /// A descriptor that the role has added to the poller may be ready.
    Ready(u64),
    Reply(Reply),
    Read(ReadEvent),
    /// The queries have failed already.
    Outage(Outage),
    /// The session has a leader again.
    Resumed,
    Home(Home),
    /// The deadline of an op has come.
    Due(OpId),
    /// A query has failed already.
    Cancel(OpId, Verb, Error),
    /// What has been put off until the end of a turn is due. It may come several times in one.
    TurnEnds,
    /// The copy threads have stopped, and the links are about to close.
    Closing,
}

/// What an engine is for: the verbs of a peer, or the store and membership of a node.
pub(crate) trait Role: Send + 'static {
    type Mail: Send + 'static;

    fn handle(&mut self, cx: &mut Context, server: &mut Server, event: Event<Self::Mail>);

    /// What its readers read.
    fn source<'a>(&'a mut self, cx: &'a mut Context) -> impl OfferSource + 'a;

    /// Tells a leader all that one forgets with a connection. Returns the offers that the last one had listed.
    fn restate(&mut self, cx: &mut Context, is_new_leader: bool) -> Vec<OfferId>;

    fn is_store(&self) -> bool {
        false
    }

    /// When it needs a turn.
    fn next_due(&self) -> Option<Instant> {
        None
    }

    /// The owners whose answer it waits for, apart from reads.
    fn awaited_owners(&self) -> Vec<PeerId> {
        Vec::new()
    }

    fn offer_count(&self) -> usize {
        0
    }

    /// What each of these ops waits for, and whom.
    fn describe(&self, _cx: &Context, _server: &Server, ops: &[OpId]) -> Vec<(Awaited, Vec<PeerId>)> {
        vec![(Awaited::Node, Vec::new()); ops.len()]
    }
}

pub(crate) enum Mail<M> {
    Session(session::Mail),
    Transfer(transfer::Mail),
    Survey(SurveyRequest),
    Role(M),
}

pub(crate) struct Engine<R: Role> {
    // It drops first, so that the channels have let go of the offers' memory before those drop.
    server: Server,
    cx: Context,
    role: R,
    inbox: Arc<Inbox<Mail<R::Mail>>>,
    groups: Arc<Groups>,
    surveys: Surveys,
    /// When the background thread will next call [`Self::handle_time`].
    alarm: Instant,
    /// Held by whatever a device is doing with this engine's views.
    device_use: Arc<UseGuard>,
}

impl<R: Role> Engine<R> {
    fn new(wiring: Wiring<R>, uplink: Uplink, role: R) -> Result<Self> {
        let Wiring { inbox, connector, joiner, groups, device_use } = wiring;
        let (now, poller) = (Instant::now(), &connector.poller);
        poller.add(&*inbox, Poller::UNUSED_TOKEN, EventFlags::IN)?;
        let session =
            Session::new(now, joiner, uplink, poller, connector.offer_table().cloned(), role.is_store())?;
        connector.set_leader_ip(session.leader().address.ip());
        let (server, reader) = (Server::new(&connector), Reader::new(&connector));
        let cx = Context { now, ops: Ops::default(), session, reader, connector, last_offer: 0 };
        Ok(Self { server, cx, role, inbox, groups, surveys: Surveys::default(), alarm: now, device_use })
    }

    fn read_clock(&mut self) -> Instant {
        self.cx.now = Instant::now();
        self.cx.now
    }

    fn tell_role(&mut self, event: Event<R::Mail>) {
        self.role.handle(&mut self.cx, &mut self.server, event);
    }

    /// Serves the descriptors with these tokens. A token may be stale, or its descriptor not ready.
    pub fn handle_ready(&mut self, tokens: &[u64]) {
        for &token in tokens.iter().filter(|&&token| token != Poller::UNUSED_TOKEN) {
            self.read_clock();
            let is_served = self.cx.session.handle_ready(token)
                || self.cx.reader.handle_ready(token)
                || self.server.handle_ready(token, &mut self.role.source(&mut self.cx));
            if !is_served {
                self.tell_role(Event::Ready(token));
            }
            self.route();
        }
    }

    fn handle_mail(&mut self, mail: Mail<R::Mail>) {
        let now = self.read_clock();
        match mail {
            Mail::Session(mail) => self.cx.session.handle_mail(now, mail),
            Mail::Transfer(transfer::Mail::Reader(mail)) => self.cx.reader.handle_mail(mail),
            Mail::Transfer(transfer::Mail::Server(mail)) => {
                self.server.handle_mail(mail, &mut self.role.source(&mut self.cx))
            }
            Mail::Survey(answer) => self.send_answer(answer),
            Mail::Role(mail) => self.tell_role(Event::Mail(mail)),
        }
        self.route();
    }

    /// Hands on the events of the reader and the session until neither has any.
    fn route(&mut self) {
        loop {
            if let Some(event) = self.cx.reader.poll_event() {
                self.tell_role(Event::Read(event));
            } else if let Some(event) = self.cx.session.poll_event(self.cx.now) {
                self.handle_session_event(event);
            } else {
                return;
            }
        }
    }

    fn handle_session_event(&mut self, event: session::Event) {
        match event {
            session::Event::Reply(Reply::Survey(reply)) => self.handle_survey(reply),
            session::Event::Reply(Reply::Nodes { op, nodes }) => {
                self.cx.ops.answer(op, [(0, Outcome::Nodes(nodes))])
            }
            session::Event::Reply(reply) => self.tell_role(Event::Reply(reply)),
            session::Event::Home(home) => self.tell_role(Event::Home(home)),
            session::Event::Outage(outage) => {
                self.cx.ops.fail_where(|verb| matches!(verb, Verb::Query(_)), &outage.error);
                self.tell_role(Event::Outage(outage));
                self.cx.session.clear_backlog();
            }
            session::Event::Reached(resumption) => {
                let kept = self.role.restate(&mut self.cx, resumption.is_new_leader);
                self.cx.session.resume(self.cx.now, resumption, kept);
                self.cx.connector.set_leader_ip(self.cx.session.leader().address.ip());
                self.tell_role(Event::Resumed);
            }
        }
    }

    /// Runs what is due, and returns when to call it again.
    pub fn handle_time(&mut self) -> Instant {
        let now = self.read_clock();
        while let Some(op) = self.cx.ops.pop_due(now) {
            self.tell_role(Event::Due(op));
        }
        if let Some(period) = self.cx.session.tick(now) {
            self.route();
            self.cx.reader.tick(period, &self.role.awaited_owners());
            self.server.tick(period, &mut self.role.source(&mut self.cx));
        }
        self.alarm = self.next_due();
        self.alarm
    }

    fn next_due(&self) -> Instant {
        let others = [self.cx.ops.next_due(), self.role.next_due()];
        others.into_iter().flatten().fold(self.cx.session.next_tick(), Instant::min)
    }

    /// Whether something has become due before the background thread would wake.
    fn alarm_moved(&mut self) -> bool {
        let due = self.next_due();
        let has_moved = due < self.alarm;
        self.alarm = self.alarm.min(due);
        has_moved
    }

    /// Takes the mail and writes what is queued. Messages thus leave before the ops that caused them end.
    pub fn end_turn(&mut self) -> Ended {
        loop {
            self.route();
            self.inbox.take().for_each(|mail| self.handle_mail(mail));
            self.tell_role(Event::TurnEnds);
            self.server.review(&mut self.role.source(&mut self.cx));
            if self.cx.reader.has_events() {
                continue;
            }
            // The leader goes first: it should know that a `send` is spent before the sender does.
            self.cx.session.flush();
            let is_flushed = self.server.is_flushed() && self.cx.reader.is_flushed();
            if is_flushed && !self.cx.session.has_events() && self.inbox.is_empty() {
                return self.cx.ops.take_ended();
            }
            self.server.flush(&mut self.role.source(&mut self.cx));
            self.cx.reader.flush();
        }
    }

    fn cancel(&mut self, op: OpId) {
        let Some(verb) = self.cx.ops.verb(op) else { return };
        let cancelled = error!(Cancelled, "the op was cancelled");
        self.read_clock();
        if let Verb::Query(_) = verb {
            self.cx.ops.fail(op, &cancelled);
        }
        self.tell_role(Event::Cancel(op, verb, cancelled));
    }

    /// Closes the links and the session. The copy threads have stopped.
    fn say_goodbye(&mut self) {
        if let Some(offer_table) = self.cx.connector.offer_table() {
            offer_table.clear();
        }
        self.tell_role(Event::Closing);
        let patience = FAREWELL.min(self.cx.connector.stall_timeout);
        self.cx.reader.flush();
        link::flush_last(self.server.links().chain(self.cx.reader.links()).collect(), patience);
        self.server.close();
        self.cx.reader.close();
        // Nobody reads the inbox from here on, and the staging slots in it would be lost to all other peers meanwhile.
        self.inbox.close();
        std::mem::take(&mut self.device_use).wait();
        self.cx.session.close(patience);
    }

    /// Ends every op. The lock is not held, since this drops the callers' views.
    fn into_ended(mut self, reason: &Error) -> Ended {
        self.inbox.close();
        self.cx.ops.fail_where(|_| true, reason);
        self.cx.ops.take_ended()
    }
}
