//! The connection to the node: the lease, the queue of requests, and coming back after a break.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::sync::Notify;

use super::probe::{Leader, Vigil};
use super::witness::{Sighting, Sign, Witness, end_of};
use super::{Engine, NODE};
use crate::error::{Error, Result, error};
use crate::id::{NodeId, OfferId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::link::{FLUSH_BYTES, Index, Port};
use crate::os::{Poller, boot};
use crate::peer::home::{Bearings, Home, Joined, Watch};
use crate::peer::setup::Setup;
use crate::progress::Silence;
use crate::wire::directory::{Reply, Request, recovery_period};

/// Offer ids in one `Resume`.
const KEPT_MAX: usize = 1 << 16;
/// Renewals in a lease; for an owner, in the recovery period. A carrier has twice as many.
const RENEWALS: u32 = 4;

/// How a peer reaches the directory.
pub(in crate::peer) enum Uplink {
    Socket(Box<Joined>),
    /// A call, for the leader's own store. Replies come by mail.
    Direct(Direct),
    /// None yet, for the store of an elected node.
    Awaited {
        lease: Duration,
    },
}

type Direct = Box<dyn Fn(Request) + Send>;

impl Uplink {
    pub(super) fn take_home(&mut self) -> Option<Home> {
        match self {
            Self::Socket(joined) => joined.home.take(),
            Self::Direct(_) | Self::Awaited { .. } => None,
        }
    }
}

pub(super) struct Session {
    /// `None` while it is being made again.
    port: Option<Port>,
    direct: Option<Direct>,
    index: Option<Index>,
    backlog: VecDeque<Request>,
    /// These five are the leader's.
    node: NodeId,
    pub term: u64,
    address: String,
    pub leader: SocketAddr,
    pub node_ip: IpAddr,
    is_elected: bool,
    witness: Witness,
    /// From a probe until the leader next answers.
    pub vigil: Option<Arc<Vigil>>,
    /// It has made a claim on this connection, which the leader has yet to answer.
    is_returning: bool,
    /// Set if the peer's home is another node.
    watch: Option<Watch>,
    lease: Duration,
    /// Renewals are timed from here. These three are on the clock of [`boot::uptime`].
    epoch: Duration,
    lease_end: Duration,
    heard_at: Duration,
    silence: Silence,
    rejoin_delay: Duration,
    /// Cuts the delay short when a caller is waiting.
    hurry: Arc<Notify>,
}

impl Session {
    pub fn new(uplink: Uplink, poller: &Arc<Poller>) -> Result<Self> {
        let mut session = Self {
            port: None,
            direct: None,
            index: None,
            backlog: VecDeque::new(),
            node: NodeId(0),
            term: 0,
            is_elected: false,
            witness: Witness::default(),
            vigil: None,
            is_returning: false,
            address: String::new(),
            leader: (Ipv4Addr::LOCALHOST, 0).into(),
            watch: None,
            node_ip: Ipv4Addr::LOCALHOST.into(),
            lease: Duration::MAX,
            epoch: boot::uptime(),
            lease_end: Duration::ZERO,
            heard_at: Duration::ZERO,
            silence: Silence::default(),
            rejoin_delay: Duration::ZERO,
            hurry: Arc::default(),
        };
        match uplink {
            Uplink::Socket(joined) => session.attach(*joined, poller)?,
            Uplink::Direct(direct) => session.direct = Some(direct),
            Uplink::Awaited { lease } => (session.lease, session.is_elected) = (lease, true),
        }
        Ok(session)
    }

    fn attach(&mut self, joined: Joined, poller: &Arc<Poller>) -> Result<()> {
        let Joined { link, welcome, address, leader, watch, index, .. } = joined;
        self.port = Some(Port::new(link, poller, NODE, false)?);
        (self.node, self.lease, self.address, self.node_ip) =
            (welcome.node, welcome.lease, address, leader.ip());
        (self.leader, self.watch, self.index) = (leader, watch, index);
        (self.term, self.is_elected) = (welcome.term, welcome.term > 0);
        self.silence.reset();
        self.heard_at = boot::uptime();
        self.renew();
        Ok(())
    }

    /// The leader's index, under a lease. It empties when the leader ends, also if this peer has not seen that yet.
    pub fn index(&self) -> Option<&Index> {
        self.index.as_ref().filter(|_| self.is_connected() && self.has_lease())
    }

    pub fn is_connected(&self) -> bool {
        self.port.is_some()
    }

    pub fn is_elected(&self) -> bool {
        self.is_elected
    }

    pub fn leader_id(&self) -> Leader {
        (self.node, self.term)
    }

    pub fn renewal_period(&self) -> Duration {
        match (self.witness.is_carrier(), self.witness.matters()) {
            (true, _) => recovery_period(self.lease) / (2 * RENEWALS),
            (false, true) => recovery_period(self.lease) / RENEWALS,
            (false, false) => self.lease / RENEWALS,
        }
    }

    pub fn clear_backlog(&mut self) {
        self.backlog.clear();
    }

    /// Looks for a leader after a pause. If it `hurries`, a request cuts that short.
    pub fn rejoin(&mut self, setup: &Arc<Setup>, hurries: bool) {
        let bearings = Bearings {
            leader: (self.leader.port() != 0).then_some(self.leader),
            was_home: !self.is_referred(),
            term: self.term,
            lease: self.is_elected.then_some(self.lease),
        };
        self.hurry = Arc::default();
        setup.rejoin(
            self.rejoin_delay,
            if hurries { Arc::clone(&self.hurry) } else { Arc::default() },
            bearings,
        );
        self.rejoin_delay =
            bearings.next_delay(self.rejoin_delay).min(recovery_period(self.lease) / RENEWALS);
    }

    pub fn is_referred(&self) -> bool {
        self.watch.is_some()
    }

    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub fn has_lease(&self) -> bool {
        #[cfg(test)]
        if crate::testing::planted::Bug::GrantWithoutLease.is_planted() {
            return true;
        }
        self.direct.is_some() || boot::uptime() < self.lease_end
    }

    /// The end of the lease, or now if there is none. A leader's own store needs no lease.
    fn vouches_until(&self) -> Option<Instant> {
        let now = Instant::now();
        self.direct
            .is_none()
            .then(|| now.checked_add(self.lease_end.saturating_sub(boot::uptime())).unwrap_or(now))
    }

    /// A renewal does not wait behind the backlog.
    fn renew(&mut self) {
        if let Some(port) = &mut self.port {
            port.link.queue(&Request::Renew { sent_at: boot::uptime().saturating_sub(self.epoch) });
        }
    }

    /// Queues a request, as part of the last one if that is of its kind and has room.
    pub fn push(&mut self, mut request: Request) {
        fn merge<T>(last: &mut Vec<T>, more: &mut Vec<T>) -> bool {
            let fits = last.len() + more.len() <= MESSAGE_ITEMS_MAX;
            if fits {
                last.append(more);
            }
            fits
        }
        let merged = match (self.backlog.back_mut(), &mut request) {
            (Some(Request::Announce { listings: last }), Request::Announce { listings }) => {
                merge(last, listings)
            }
            (Some(Request::Retract { offers: last }), Request::Retract { offers }) => merge(last, offers),
            (Some(Request::Resolve { op: last_op, wants: last }), Request::Resolve { op, wants }) => {
                last_op == op && merge(last, wants)
            }
            _ => false,
        };
        if !merged {
            self.backlog.push_back(request);
        }
    }

    fn flush(&mut self) -> Result<()> {
        if let Some(direct) = &self.direct {
            self.backlog.drain(..).for_each(direct);
        }
        let Some(port) = &mut self.port else {
            if !self.backlog.is_empty() {
                self.hurry.notify_one();
            }
            return Ok(());
        };
        loop {
            // The rest waits in the backlog, so a huge batch is not held twice.
            while port.link.unsent_bytes() < FLUSH_BYTES {
                let Some(request) = self.backlog.pop_front() else { break };
                port.link.queue(&request);
            }
            port.flush()?;
            if self.backlog.is_empty() || port.link.unsent_bytes() > 0 {
                return Ok(());
            }
        }
    }

    /// Sends a last request, and waits a little for the node to close its side in answer.
    pub fn close(&mut self, last: Request, patience: Duration) {
        let deadline = Instant::now() + patience;
        self.push(last);
        let mut sent = false;
        while (sent || self.flush().is_ok())
            && let Some(port) = &mut self.port
        {
            if !sent && port.link.unsent_bytes() == 0 {
                sent = rustix::net::shutdown(port.link.socket(), rustix::net::Shutdown::Write).is_ok();
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let events = if sent { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
            let _ = rustix::event::poll(
                &mut [PollFd::new(port.link.socket(), events)],
                Timespec::try_from(left).ok().as_ref(),
            );
            if port.link.fill().is_err() {
                break;
            }
            while let Ok(Some(_)) = port.link.take::<Reply>() {}
        }
        self.port = None;
    }
}

impl Engine {
    pub(super) fn serve_node(&mut self) {
        if let Err(error) = self.read_node() {
            self.lose_node(&error, false);
        }
    }

    fn read_node(&mut self) -> Result<()> {
        if self.session.port.as_mut().map_or(Ok(false), Port::fill)? {
            self.session.silence.reset();
        }
        while let Some(reply) = self.session.port.as_mut().map_or(Ok(None), |port| port.link.take())? {
            self.handle_reply(reply);
        }
        Ok(())
    }

    pub(super) fn handle_reply(&mut self, reply: Reply) {
        match reply {
            Reply::Renewed { sent_at, lease, promise, stamp, carries } => {
                let session = &mut self.session;
                let sent_at = session.epoch.saturating_add(sent_at);
                (session.lease_end, session.heard_at) = (end_of(sent_at, lease), boot::uptime());
                (session.rejoin_delay, session.vigil) = (Duration::ZERO, None);
                session.witness.handle_promise(sent_at, promise);
                session.witness.hear_of(stamp);
                session.witness.handle_role(carries);
                self.show_lease();
            }
            Reply::Announced { results, stamp } => {
                self.session.witness.hear_of(stamp);
                match self.keeper.is_some() {
                    true => self.handle_values_listed(results),
                    false => self.handle_announced(results),
                }
            }
            Reply::Admitted { position, carries } => {
                self.session.witness.handle_admitted(position, carries, self.session.lease);
                if std::mem::take(&mut self.session.is_returning) {
                    self.session.push(Request::Admitted);
                }
            }
            Reply::Journal(page) => {
                if page.ends_write {
                    self.session.push(Request::Carried { serial: page.header.serial });
                }
                self.inform_witness(|witness| witness.handle_page(*page));
            }
            Reply::Resolved { op, answers, contacts } => self.handle_resolved(op, answers, contacts),
            Reply::Revoke { confirm_id, offers } => {
                self.keeper.iter_mut().for_each(|keeper| offers.iter().for_each(|&id| keeper.unlist(id)));
                self.end_offers(&offers, &error!(Withdrawn, "it was deleted or replaced"));
                self.confirm(confirm_id, Vec::new());
            }
            Reply::Skipped { confirm_id, offers, consumer } => {
                let refused = offers
                    .into_iter()
                    .filter_map(|offer| Some((offer, self.count_skip(offer, consumer).err()?)))
                    .collect();
                self.confirm(confirm_id, refused);
            }
            Reply::Digest(digest) => self.inform_witness(|witness| witness.digest = Some(*digest)),
            Reply::Stamped { stamps } => self.stamp_values(stamps),
            Reply::Cluster(reply) => self.handle_cluster_reply(reply),
            Reply::Replaced { old, new } => {
                self.keeper.iter_mut().for_each(|keeper| keeper.successors.insert(old, new))
            }
            Reply::Hold { confirm_id, offers, time } => {
                self.hold_values(&offers, time);
                // What it has evicted in this turn is retracted first.
                self.run_store();
                self.confirm(confirm_id, Vec::new());
            }
            Reply::Roster { member, roster } => self.handle_roster(member, roster),
            answer => self.handle_answer(answer),
        }
    }

    /// It may thereby become an owner or a carrier, which renew more often.
    fn inform_witness(&mut self, inform: impl FnOnce(&mut Witness)) {
        let period = self.session.renewal_period();
        inform(&mut self.session.witness);
        if self.session.renewal_period() < period {
            self.session.renew();
            self.next_tick = self.next_tick.min(Instant::now() + self.tick_period());
        }
    }

    fn confirm(&mut self, confirm_id: Option<u64>, refused: Vec<(OfferId, Error)>) {
        if let Some(confirm_id) = confirm_id {
            self.session.push(Request::Confirm { confirm_id, refused });
        }
    }

    pub(super) fn flush_node(&mut self) {
        if let Err(error) = self.session.flush() {
            self.lose_node(&error, false);
        }
    }

    pub(super) fn tick_node(&mut self, period: Duration) {
        // An elected leader that is silent for a lease has a successor.
        let deposed = if self.session.is_elected { self.session.lease / 4 * 3 } else { Duration::MAX };
        let limit = self.stall_timeout().min(deposed);
        if self.session.port.is_some() && self.session.silence.outlasts(period, limit) {
            return self.lose_node(&error!(Unavailable, "it has been silent for {limit:?}"), true);
        }
        let (session, now) = (&mut self.session, boot::uptime());
        session.witness.keep_watch(now, session.lease);
        let is_overdue = session.is_connected()
            && session.witness.is_carrier()
            && now.saturating_sub(session.heard_at) > period * 3 / 2;
        let is_lost = !session.is_connected() && session.witness.wants_signs(now, session.is_elected);
        if is_overdue || is_lost {
            self.probe_leader();
        }
        self.session.renew();
    }

    pub(in crate::peer) fn handle_sighting(&mut self, leader: Leader, sighting: Sighting) {
        let session = &mut self.session;
        if leader != session.leader_id() || sighting.to < session.heard_at {
            return;
        }
        session.witness.handle_sighting(sighting, session.lease, session.is_elected);
        if session.is_connected() && sighting.sign != Sign::Stopped && sighting.from > session.heard_at {
            self.lose_node(&error!(Unavailable, "it has ended without a word"), false);
        }
    }

    /// The leader goes on without this peer.
    pub(in crate::peer) fn handle_dismissal(&mut self) {
        self.session.witness.handle_dismissal(boot::uptime());
    }

    /// The peer's home has named the leader of this term.
    pub(in crate::peer) fn handle_new_term(&mut self, term: u64) {
        if self.session.is_connected() && term > self.session.term {
            self.lose_node(&error!(Unavailable, "another node leads"), false);
        }
    }

    pub(super) fn show_lease(&self) {
        self.setup
            .backends
            .offer_table()
            .inspect(|offer_table| offer_table.set_lease_end(self.session.vouches_until()));
    }

    fn lose_node(&mut self, cause: &Error, was_silent: bool) {
        (self.session.port, self.session.lease_end) = (None, Duration::ZERO);
        self.session.witness.lose_connection();
        if self.session.witness.wants_signs(boot::uptime(), self.session.is_elected) {
            self.probe_leader();
        }
        self.show_lease();
        tracing::warn!(node = self.session.address, %cause, "lost the node");
        let error = error!(Unavailable, "lost the node at {}: {cause}", self.session.address);
        self.begin_outage(&error, was_silent);
    }

    pub(super) fn handle_joined(&mut self, joined: Result<Joined>) {
        if let Err(error) = joined.and_then(|joined| self.resume(joined)) {
            self.prolong_outage(&error);
        }
    }

    fn resume(&mut self, mut joined: Joined) -> Result<()> {
        tracing::info!(node = joined.address, "connected to the node again");
        let mut waiting = std::mem::take(&mut self.session.backlog);
        waiting.retain(|request| !matches!(request, Request::Resolve { .. }));
        let restart = (joined.welcome.node, joined.welcome.term) != self.session.leader_id();
        let Session { witness, backlog, is_returning, .. } = &mut self.session;
        let claim = witness.testify(boot::uptime(), restart);
        *is_returning = claim.is_some();
        if let Some((claim, pages)) = claim {
            joined.link.queue(&Request::Return(Box::new(claim)));
            backlog.extend(pages.iter().map(|page| Request::Journal(Box::new(page.clone()))));
        }
        if !restart {
            let kept = self.offers.listed().chain(self.listed_values()).collect();
            resumptions(kept).for_each(|request| joined.link.queue(&request));
        }
        self.restate_places();
        self.announce_again(restart);
        self.relist_values(restart);
        self.session.backlog.extend(self.session.is_returning.then_some(Request::Returned));
        self.repeat_skips();
        self.session.backlog.extend(waiting);
        self.end_outage();
        self.next_tick = Instant::now();
        let home = joined.home.take();
        self.session.attach(joined, &self.poller)?;
        self.move_home(home);
        Ok(())
    }
}

/// Messages whose spans cover every id.
fn resumptions(mut kept: Vec<OfferId>) -> impl Iterator<Item = Request> {
    kept.sort_unstable();
    (0..kept.len().max(1)).step_by(KEPT_MAX).map(move |start| {
        let end = kept.len().min(start + KEPT_MAX);
        let first = if start == 0 { OfferId(0) } else { kept[start] };
        let last = OfferId(kept.get(end).map_or(u64::MAX, |next| next.0 - 1));
        Request::Resume { kept: kept[start..end].to_vec(), span: first..=last }
    })
}
