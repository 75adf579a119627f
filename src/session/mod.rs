//! The directory's client: the connection to the leader, the lease, and coming back after a break.
//!
//! Requests go in by [`Session::push`], and [`Event`]s come out of [`Session::poll_event`]. `join` finds the leader,
//! `witness` keeps what this member can tell the next one, and `probe` looks for signs of a lost one.
//!
//! A lease must hold at the moment that it is relied on, also after a suspension. So unlike other parts, a session
//! is not handed that time, and reads [`boot::uptime`] itself.

mod backlog;
mod join;
mod probe;
mod witness;

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};

use crate::error::{Error, ErrorKind, Result, error};
use crate::id::{NodeId, OfferId, OpId};
use crate::limits::REMEMBERED_MAX;
use crate::link::{Index, Port};
use crate::os::{Poller, boot};
use crate::progress::{Silence, TICKS_PER_STALL};
use crate::transport::OfferTable;
use crate::wire::directory::{ClusterRequest, Reply, Request, SurveyRequest, recovery_period};
use backlog::Backlog;
pub(crate) use join::{Config, DEFAULT_PORT, Home, Joined, Joiner, join_first};
use join::{HomeWatch, LastLeader};
use probe::Prober;
#[cfg(test)]
pub(crate) use probe::patience as probe_patience;
pub(crate) use witness::{Sighting, Sign};
use witness::{Witness, end_of};

/// Renewals in a lease; for an owner, in the recovery period. A carrier of the journal has twice as many.
const RENEWALS: u32 = 4;
/// How long a waiting fetch gives a fixed leader to restart.
const RESTART_WITHIN: Duration = Duration::from_secs(3);

/// A leader's node and term.
pub(crate) type LeaderId = (NodeId, u64);

/// How a session first reaches the directory.
pub(crate) enum Uplink {
    Socket(Box<Joined>),
    /// By a call, for a fixed leader's own store. Replies come as [`Mail::Reply`].
    Direct(Box<dyn Fn(Request) + Send>),
    /// Not yet, for an elected node.
    Awaited {
        lease: Duration,
    },
}

pub(crate) enum Mail {
    Joined(Box<Result<Joined>>),
    Reply(Box<Reply>),
    Sighting(LeaderId, Sighting),
    /// The leader goes on without this member, and waits to hear that it knows.
    Dismissed(oneshot::Sender<()>),
    /// The home has named the leader of this term.
    NewTerm(u64),
    /// The home has been found again.
    Home(Option<Home>),
}

pub(crate) enum Event {
    /// One that is not about the session itself.
    Reply(Reply),
    /// [`Session::clear_backlog`] must follow, once the ops have failed.
    Outage(Outage),
    /// A leader has been reached again. [`Session::resume`] must follow, once all has been said again.
    Reached(Resumption),
    Home(Home),
}

/// The leader is away, so what waits for it fails: nobody knows whether a request has taken effect.
///
/// A fetch changes nothing, so it may ask the next leader. Where leaders are elected, new requests wait for that one
/// too, and no second `Outage` comes until their time is up.
pub(crate) struct Outage {
    pub error: Error,
    /// The leader has just been lost. Otherwise an attempt to reach one has failed.
    pub is_new: bool,
    /// There is still time to wait for a leader.
    pub lasts: bool,
}

pub(crate) struct Resumption {
    /// It knows nothing of this member.
    pub is_new_leader: bool,
    joined: Box<Joined>,
    /// Requests that were made during the outage.
    waiting: VecDeque<Request>,
}

/// The present leader, or the last one.
pub(crate) struct LeaderInfo {
    pub node: NodeId,
    pub term: u64,
    pub address: SocketAddr,
    /// Its address as the user wrote it.
    name: String,
    pub lease: Duration,
    pub is_elected: bool,
}

pub(crate) struct Session {
    joiner: Arc<Joiner>,
    poller: Arc<Poller>,
    /// `None` during an outage, and with a direct uplink.
    port: Option<Port>,
    direct: Option<Box<dyn Fn(Request) + Send>>,
    has_input: bool,
    backlog: Backlog,
    /// Requests that are repeated on each new connection. No op waits for them, so none could be told of a loss.
    unanswered: BTreeMap<OpId, Request>,
    events: VecDeque<Event>,
    leader: LeaderInfo,
    index: Option<Index>,
    home: NodeId,
    /// Set if the home is not the leader.
    watch: Option<HomeWatch>,
    is_store: bool,
    /// Its readers trust it for as long as the lease stands.
    offer_table: Option<Arc<OfferTable>>,
    witness: Witness,
    prober: Prober,
    /// It has testified on this connection, and the leader has yet to answer.
    is_returning: bool,
    /// Renewals are timed from `origin`. All four are times of [`boot::uptime`].
    origin: Duration,
    lease_end: Duration,
    heard_at: Duration,
    /// When waiting for a leader ends.
    outage_end: Duration,
    silence: Silence,
    next_tick: Instant,
    rejoin_delay: Duration,
    /// Cuts that delay short when a caller is waiting.
    hurry: Arc<Notify>,
}

impl Session {
    pub fn new(
        now: Instant,
        joiner: Arc<Joiner>,
        uplink: Uplink,
        poller: &Arc<Poller>,
        offer_table: Option<Arc<OfferTable>>,
        is_store: bool,
    ) -> Result<Self> {
        let mut session = Self {
            joiner,
            poller: Arc::clone(poller),
            port: None,
            direct: None,
            has_input: false,
            backlog: Backlog::default(),
            unanswered: BTreeMap::new(),
            events: VecDeque::new(),
            leader: LeaderInfo {
                node: NodeId(0),
                term: 0,
                address: (Ipv4Addr::LOCALHOST, 0).into(),
                name: String::new(),
                lease: Duration::MAX,
                is_elected: false,
            },
            index: None,
            home: NodeId(0),
            watch: None,
            is_store,
            offer_table,
            witness: Witness::default(),
            prober: Prober::default(),
            is_returning: false,
            origin: boot::uptime(),
            lease_end: Duration::ZERO,
            heard_at: Duration::ZERO,
            silence: Silence::default(),
            next_tick: now,
            outage_end: Duration::ZERO,
            rejoin_delay: Duration::ZERO,
            hurry: Arc::default(),
        };
        match uplink {
            Uplink::Socket(joined) => session.attach(*joined)?,
            Uplink::Direct(direct) => {
                session.direct = Some(direct);
                session.move_home(None);
            }
            Uplink::Awaited { lease } => {
                (session.leader.lease, session.leader.is_elected) = (lease, true);
                session.begin_outage(error!(Unavailable, "no node leads yet"), false);
            }
        }
        session.show_lease();
        Ok(session)
    }

    fn attach(&mut self, joined: Joined) -> Result<()> {
        let Joined { link, welcome, address: name, leader: address, watch, index, home, .. } = joined;
        self.port = Some(Port::new(link, &self.poller, self.poller.new_token(), false)?);
        let (node, term, lease) = (welcome.node, welcome.term, welcome.lease);
        self.leader = LeaderInfo { node, term, address, name, lease, is_elected: term > 0 };
        (self.watch, self.index, self.heard_at) = (watch, index, boot::uptime());
        self.silence.reset();
        self.renew();
        self.move_home(home);
        Ok(())
    }

    /// `None` leaves the home where it is.
    fn move_home(&mut self, home: Option<Home>) {
        self.introduce();
        if let Some(home) = home {
            self.home = home.node;
            self.events.push_back(Event::Home(home));
        }
        if self.is_connected() && self.watch.is_some() {
            self.push_cluster(ClusterRequest::Home(self.home));
        }
    }

    fn introduce(&mut self) {
        // A seed must replay the same bytes in any process.
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return;
        }
        let path = std::env::current_exe().unwrap_or_default();
        let program = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (host, pid, is_store) = (crate::os::host_name(), std::process::id(), self.is_store);
        self.push(Request::Survey(SurveyRequest::Introduce { host, pid, program, is_store }));
    }

    pub fn leader(&self) -> &LeaderInfo {
        &self.leader
    }

    fn leader_id(&self) -> LeaderId {
        (self.leader.node, self.leader.term)
    }

    /// The node that this member was given, into whose store it puts.
    pub fn home(&self) -> NodeId {
        self.home
    }

    /// The leader's index, under a lease. It empties when the leader ends, also if this member has not seen that yet.
    pub fn index(&self) -> Option<&Index> {
        self.index.as_ref().filter(|_| self.is_connected() && self.has_lease())
    }

    pub fn is_connected(&self) -> bool {
        self.port.is_some()
    }

    pub fn has_lease(&self) -> bool {
        #[cfg(test)]
        if crate::testing::planted::Bug::GrantWithoutLease.is_planted() {
            return true;
        }
        self.direct.is_some() || boot::uptime() < self.lease_end
    }

    /// A leader's own store needs no lease.
    fn show_lease(&self) {
        if let Some(offer_table) = &self.offer_table {
            offer_table.set_lease_end(if self.direct.is_some() { Duration::MAX } else { self.lease_end });
        }
    }

    pub fn push(&mut self, request: Request) {
        self.backlog.push(request);
    }

    pub fn push_cluster(&mut self, request: ClusterRequest) {
        self.push(Request::Cluster(request));
    }

    /// Sends a request to each leader until one has answered it with `Finished` for `id`.
    pub fn push_until_answered(&mut self, id: OpId, request: Request) {
        if self.unanswered.len() == REMEMBERED_MAX {
            self.unanswered.pop_first();
        }
        self.unanswered.insert(id, request.clone());
        self.push(request);
    }

    /// Tells the leader that an order has been carried out, if it waits for that.
    pub fn confirm(&mut self, confirm_id: Option<u64>, refused: Vec<(OfferId, Error)>) {
        if let Some(confirm_id) = confirm_id {
            self.push(Request::Confirm { confirm_id, refused });
        }
    }

    pub fn clear_backlog(&mut self) {
        self.backlog.take();
    }

    /// A renewal does not wait behind the backlog.
    fn renew(&mut self) {
        if let Some(port) = &mut self.port {
            port.link.queue(&Request::Renew { sent_at: boot::uptime().saturating_sub(self.origin) });
        }
    }

    pub fn flush(&mut self) {
        if let Some(direct) = &self.direct {
            self.backlog.take().into_iter().for_each(direct);
        } else if let Some(port) = &mut self.port {
            if let Err(error) = self.backlog.write(port) {
                self.lose_leader(&error, false);
            }
        } else if !self.backlog.is_empty() {
            self.hurry.notify_one();
        }
    }

    /// Has the leader drop this member's keys at once, and waits up to `patience` for it to hang up in answer.
    pub fn close(&mut self, patience: Duration) {
        self.push(Request::Goodbye);
        match self.port.take() {
            Some(port) => self.backlog.write_last(port, patience),
            None => self.flush(),
        }
    }

    /// Reads from the connection, if the token is that one's.
    pub fn handle_ready(&mut self, token: u64) -> bool {
        let Some(port) = self.port.as_mut().filter(|port| port.token == token) else { return false };
        match port.fill() {
            Ok(true) => self.silence.reset(),
            Ok(false) => {}
            Err(error) => self.lose_leader(&error, false),
        }
        self.has_input = true;
        true
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn poll_event(&mut self, now: Instant) -> Option<Event> {
        while self.events.is_empty() && self.has_input {
            match self.port.as_mut().map_or(Ok(None), |port| port.link.take()) {
                Ok(Some(reply)) => self.handle_reply(now, reply),
                Ok(None) => self.has_input = false,
                Err(error) => self.lose_leader(&error, false),
            }
        }
        self.events.pop_front()
    }

    pub fn handle_mail(&mut self, now: Instant, mail: Mail) {
        match mail {
            Mail::Joined(joined) => match *joined {
                Ok(joined) => self.begin_resumption(Box::new(joined)),
                Err(error) => self.prolong_outage(error),
            },
            Mail::Reply(reply) => self.handle_reply(now, *reply),
            Mail::Sighting(leader, sighting) => self.handle_sighting(leader, sighting),
            Mail::Dismissed(taken) => {
                self.witness.handle_dismissal(boot::uptime());
                let _ = taken.send(());
            }
            Mail::NewTerm(term) if self.is_connected() && term > self.leader.term => {
                self.lose_leader(&error!(Unavailable, "another node leads"), false)
            }
            Mail::NewTerm(_) => {}
            Mail::Home(home) => self.move_home(home),
        }
    }

    fn handle_reply(&mut self, now: Instant, reply: Reply) {
        match &reply {
            Reply::Announced { stamp, .. } => self.witness.hear_of(*stamp),
            Reply::Finished { op, .. } => _ = self.unanswered.remove(op),
            _ => {}
        }
        match reply {
            Reply::Renewed { sent_at, lease, promise, stamp, carries } => {
                let sent_at = self.origin.saturating_add(sent_at);
                (self.lease_end, self.heard_at) = (end_of(sent_at, lease), boot::uptime());
                (self.rejoin_delay, self.prober) = (Duration::ZERO, Prober::default());
                self.witness.handle_promise(sent_at, promise);
                self.witness.hear_of(stamp);
                self.witness.handle_role(carries);
                self.show_lease();
            }
            Reply::Admitted { position, carries } => {
                self.witness.handle_admitted(position, carries, self.leader.lease);
                if std::mem::take(&mut self.is_returning) {
                    self.push(Request::Admitted);
                }
            }
            Reply::Journal(page) => {
                if page.ends_write {
                    self.push(Request::Carried { serial: page.header.serial });
                }
                self.inform_witness(now, |witness| witness.handle_page(*page));
            }
            Reply::Digest(digest) => self.inform_witness(now, |witness| witness.digest = Some(*digest)),
            reply => self.events.push_back(Event::Reply(reply)),
        }
    }

    /// The member may thereby become an owner or a carrier, which renew more often.
    fn inform_witness(&mut self, now: Instant, inform: impl FnOnce(&mut Witness)) {
        let period = self.renewal_period();
        inform(&mut self.witness);
        if self.renewal_period() < period {
            self.renew();
            self.next_tick = self.next_tick.min(now + self.tick_period());
        }
    }

    fn renewal_period(&self) -> Duration {
        match (self.witness.is_carrier(), self.witness.matters()) {
            (true, _) => recovery_period(self.leader.lease) / (2 * RENEWALS),
            (false, true) => recovery_period(self.leader.lease) / RENEWALS,
            (false, false) => self.leader.lease / RENEWALS,
        }
    }

    fn tick_period(&self) -> Duration {
        let for_pings = self.joiner.config.stall_timeout / TICKS_PER_STALL;
        for_pings.min(self.renewal_period()).max(Duration::from_millis(1))
    }

    pub fn next_tick(&self) -> Instant {
        self.next_tick
    }

    /// If a tick is due, renews the lease and returns the period, by which the links count silence too.
    pub fn tick(&mut self, now: Instant) -> Option<Duration> {
        let period = (now >= self.next_tick).then(|| self.tick_period())?;
        self.next_tick = now + period;
        // An elected leader that is silent for a lease has a successor.
        let deposed = if self.leader.is_elected { self.leader.lease / 4 * 3 } else { Duration::MAX };
        let limit = self.joiner.config.stall_timeout.min(deposed);
        if self.is_connected() && self.silence.outlasts(period, limit) {
            self.lose_leader(&error!(Unavailable, "it has been silent for {limit:?}"), true);
            return Some(period);
        }
        let uptime = boot::uptime();
        self.witness.keep_watch(uptime, self.leader.lease);
        let wants_probe = match self.is_connected() {
            true => self.witness.is_carrier() && uptime.saturating_sub(self.heard_at) > period * 3 / 2,
            false => self.witness.wants_signs(uptime, self.leader.is_elected),
        };
        if wants_probe {
            self.prober.probe(&self.joiner, &self.leader);
        }
        self.renew();
        Some(period)
    }

    fn handle_sighting(&mut self, leader: LeaderId, sighting: Sighting) {
        if leader != self.leader_id() || sighting.to < self.heard_at {
            return;
        }
        self.witness.handle_sighting(sighting, self.leader.lease, self.leader.is_elected);
        if self.is_connected() && sighting.sign != Sign::Stopped && sighting.from > self.heard_at {
            self.lose_leader(&error!(Unavailable, "it has ended without a word"), false);
        }
    }

    fn lose_leader(&mut self, cause: &Error, was_silent: bool) {
        (self.port, self.lease_end) = (None, Duration::ZERO);
        self.witness.lose_connection();
        if self.witness.wants_signs(boot::uptime(), self.leader.is_elected) {
            self.prober.probe(&self.joiner, &self.leader);
        }
        self.show_lease();
        tracing::warn!(node = self.leader.name, %cause, "lost the node");
        self.begin_outage(error!(Unavailable, "lost the node at {}: {cause}", self.leader.name), was_silent);
    }

    /// A fixed leader that `was_silent` has been waited for already.
    fn begin_outage(&mut self, error: Error, was_silent: bool) {
        let patience = match (self.leader.is_elected, was_silent) {
            (true, _) => self.leader.lease * 2,
            (false, false) => RESTART_WITHIN.min(self.joiner.config.stall_timeout),
            (false, true) => Duration::ZERO,
        };
        self.outage_end = boot::uptime().saturating_add(patience);
        self.events.push_back(Event::Outage(Outage { error, is_new: true, lasts: !patience.is_zero() }));
        self.rejoin(!self.leader.is_elected);
    }

    /// An attempt to reach a leader has failed.
    fn prolong_outage(&mut self, error: Error) {
        if error.kind() != ErrorKind::Unavailable {
            self.outage_end = Duration::ZERO;
        }
        let lasts = boot::uptime() < self.outage_end;
        let holds_requests = lasts && self.leader.is_elected;
        if !holds_requests {
            self.events.push_back(Event::Outage(Outage { error, is_new: false, lasts }));
        }
        self.rejoin(!holds_requests);
    }

    /// Looks for a leader after a pause. If it `hurries`, a request cuts that short.
    fn rejoin(&mut self, hurries: bool) {
        let LeaderInfo { address, term, lease, is_elected, .. } = self.leader;
        let last = LastLeader {
            address: (address.port() != 0).then_some(address),
            was_home: self.watch.is_none(),
            term,
            lease: is_elected.then_some(lease),
        };
        self.hurry = Arc::default();
        let hurry = if hurries { Arc::clone(&self.hurry) } else { Arc::default() };
        self.joiner.rejoin(self.rejoin_delay, hurry, last);
        self.rejoin_delay = last.next_delay(self.rejoin_delay).min(recovery_period(lease) / RENEWALS);
    }

    fn begin_resumption(&mut self, mut joined: Box<Joined>) {
        tracing::info!(node = joined.address, "connected to the node again");
        let mut waiting = self.backlog.take();
        // Every fetch asks afresh.
        waiting.retain(|request| !matches!(request, Request::Resolve { .. }));
        let is_new_leader = (joined.welcome.node, joined.welcome.term) != self.leader_id();
        let testimony = self.witness.testify(boot::uptime(), is_new_leader);
        self.is_returning = testimony.is_some();
        if let Some((state, pages)) = testimony {
            joined.link.queue(&Request::Return(Box::new(state)));
            pages.iter().for_each(|page| self.backlog.push(Request::Journal(Box::new(page.clone()))));
        }
        self.events.push_back(Event::Reached(Resumption { is_new_leader, joined, waiting }));
    }

    /// `kept` are the offers that the last leader had listed and that still stand.
    pub fn resume(&mut self, now: Instant, resumption: Resumption, kept: Vec<OfferId>) {
        let Resumption { is_new_leader, mut joined, waiting } = resumption;
        if !is_new_leader {
            backlog::resumptions(kept).for_each(|request| joined.link.queue(&request));
        }
        let returned = self.is_returning.then_some(Request::Returned);
        let requests = returned.into_iter().chain(self.unanswered.values().cloned()).chain(waiting);
        requests.for_each(|request| self.backlog.push(request));
        (self.outage_end, self.next_tick) = (Duration::ZERO, now);
        if let Err(error) = self.attach(*joined) {
            self.prolong_outage(error);
        }
    }
}
