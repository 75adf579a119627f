//! All the state of one peer, changed under one lock by calls that never block.
//!
//! As an owner it keeps `offers`, answers readers in `grants` and counts them in `handoff`. As a
//! reader it follows each key in `fetch` and talks to owners in `reads`. `session` is its connection
//! to the node, `queries` the verbs that need only that, and `ops` the table of what is running.
//! `puts` and `tenancy` are its side of the store; `keeper` and `parked` run only in the store's own peer.
//! Device memory takes one of the `channels`, or is staged by `outflow` and `inflow`.
//! `guests` serves the peer's groups, and `insight` its operator.
//! `places`, `far_puts`, `copies`, `outage` and `relisting` are what several nodes add to that.
//! `witness` and `probe` find out what the peer can tell the next leader.

mod by_key;
mod channels;
mod copies;
mod far_puts;
mod fetch;
mod grants;
mod guests;
mod handoff;
mod inflow;
mod insight;
mod keeper;
mod liveness;
mod mailbox;
mod offers;
mod ops;
mod outage;
mod outflow;
mod parked;
mod places;
mod probe;
mod puts;
mod queries;
mod reads;
mod relisting;
mod sends;
mod session;
mod shortcuts;
mod tenancy;
mod witness;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::EventFlags;

use super::Stats;
use super::setup::Setup;
use crate::error::{Error, Result, error};
use crate::id::{OpId, PeerId, ReadId};
use crate::memory::device::UseGuard;
use crate::os::Poller;
use crate::progress::TransportStats;
use crate::transport::{TaskStatus, Workers};
use crate::wire::directory::Request;
use crate::wire::message::Transport;
use grants::Inbound;
pub(super) use keeper::Keeper;
pub(super) use mailbox::{Event, Mailbox};
use offers::Offers;
pub(super) use ops::Ended;
use ops::{Ops, Work};
use reads::{Outbound, Read};
use sends::RecentlyRead;
use session::Session;
pub(super) use session::Uplink;
use tenancy::StoreLink;
#[cfg(test)]
pub(super) use {
    probe::{Leader, patience as probe_patience},
    witness::{Sighting, Sign},
};

/// The poller's tokens. Links count on from there, and never share one.
const MAILBOX: u64 = 0;
const NODE: u64 = 1;

pub(super) struct Engine {
    pub setup: Arc<Setup>,
    poller: Arc<Poller>,
    workers: Arc<Workers>,
    mailbox: Arc<Mailbox>,
    session: Session,
    outage: outage::Outage,
    pub ops: Ops,
    offers: Offers,
    /// Links from readers, by token.
    inbound: FxHashMap<u64, Inbound>,
    /// Links to owners, and their tokens once they are open.
    outbound: FxHashMap<PeerId, Outbound>,
    owners: FxHashMap<u64, PeerId>,
    reads: FxHashMap<ReadId, Read>,
    recently_read: RecentlyRead,
    /// Whom to ask for the next small key, beside the directory.
    likely_owner: Option<PeerId>,
    seats: guests::Seats,
    surveys: insight::Surveys,
    store: StoreLink,
    places: places::Places,
    keeper: Option<Box<Keeper>>,
    /// Links with something to write at the end of this turn.
    unflushed: FxHashSet<u64>,
    last_id: u64,
    next_tick: Instant,
    /// When the background thread will next call [`Self::handle_time`].
    alarm: Instant,
    stats: Vec<TransportStats>,
    /// Held by whatever a device is doing with this peer's views.
    device_work: Arc<UseGuard>,
}

impl Engine {
    pub fn new(
        setup: Arc<Setup>,
        mut uplink: Uplink,
        mut keeper: Option<Box<Keeper>>,
        poller: &Arc<Poller>,
        workers: &Arc<Workers>,
        mailbox: Arc<Mailbox>,
    ) -> Result<Self> {
        poller.add(mailbox.waker(), MAILBOX, EventFlags::IN)?;
        let offer_table = setup.backends.offer_table().cloned();
        keeper.iter_mut().for_each(|keeper| keeper.offer_table = offer_table.clone());
        let now = Instant::now();
        let (home, has_no_leader) = (uplink.take_home(), matches!(uplink, Uplink::Awaited { .. }));
        let mut engine = Self {
            store: StoreLink::default(),
            places: places::Places::default(),
            keeper,
            outage: outage::Outage::default(),
            session: Session::new(uplink, poller)?,
            stats: setup.settings.transport.transports.iter().map(TransportStats::new).collect(),
            setup,
            poller: Arc::clone(poller),
            workers: Arc::clone(workers),
            mailbox,
            ops: Ops::default(),
            offers: Offers::new(offer_table),
            inbound: FxHashMap::default(),
            outbound: FxHashMap::default(),
            owners: FxHashMap::default(),
            reads: FxHashMap::default(),
            recently_read: RecentlyRead::default(),
            likely_owner: None,
            seats: guests::Seats::default(),
            surveys: insight::Surveys::default(),
            unflushed: FxHashSet::default(),
            last_id: NODE,
            next_tick: now,
            alarm: now,
            device_work: Arc::default(),
        };
        engine.show_lease();
        engine.move_home(home);
        if has_no_leader {
            engine.await_first_leader();
        }
        Ok(engine)
    }

    /// A number that this peer has not used for a link or a read.
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn stall_timeout(&self) -> Duration {
        self.setup.settings.stall_timeout
    }

    /// Serves the descriptors with these tokens. A token may be stale, or its descriptor not ready.
    pub fn handle_ready(&mut self, tokens: &[u64]) {
        for &token in tokens {
            match (token, self.owners.get(&token).copied()) {
                (MAILBOX, _) => {}
                (NODE, _) => self.serve_node(),
                (_, Some(owner)) => self.serve_outbound(owner),
                (_, None) if self.evict_tenant(token) => {}
                (_, None) => self.serve_inbound(token),
            }
        }
    }

    fn take_mail(&mut self) {
        for event in self.mailbox.take() {
            match event {
                Event::Joined(joined) => self.handle_joined(*joined),
                Event::Dialled(owner, opened) => self.handle_dialled(owner, *opened),
                Event::Accepted(reader, opened) => self.handle_accepted(reader, *opened),
                Event::Landed(read, landed) => self.handle_landed(read, landed),
                Event::Vacated { tenancy, value, address } => self.store.vacate(tenancy, value, address),
                Event::Reply(reply) => self.handle_reply(*reply),
                Event::Call(call) => call(self),
            }
        }
    }

    /// Takes only the slots and pins that have been dropped, which has no effect on any op.
    fn take_vacated(&mut self) {
        for event in self.mailbox.take() {
            match event {
                Event::Vacated { tenancy, value, address } => self.store.vacate(tenancy, value, address),
                other => self.mailbox.post(other),
            }
        }
    }

    /// Does slow work on a worker, where it holds up no heartbeat, and goes on with its result.
    fn offload<T: Send + 'static>(
        &self,
        workers: &Arc<Workers>,
        work: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        let mailbox = Arc::clone(&self.mailbox);
        let run = move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
            Ok(result) => mailbox.post(Event::Call(Box::new(move |engine| then(engine, result)))),
            Err(panic) => mailbox.post_panic(panic),
        };
        if workers.start().is_err() {
            return run();
        }
        let mut run = Some(run);
        workers.spawn(move || {
            run.take().into_iter().for_each(|run| run());
            TaskStatus::Done
        });
    }

    /// Runs what is due, and returns when to call it again.
    pub fn handle_time(&mut self, now: Instant) -> Instant {
        while let Some(op) = self.ops.pop_due(now) {
            self.expire(op);
        }
        if now >= self.next_tick {
            let period = self.tick_period();
            self.next_tick = now + period;
            self.tick(period);
        }
        self.alarm = self.next_due();
        self.alarm
    }

    fn next_due(&self) -> Instant {
        let store = self.keeper.as_ref().and_then(|keeper| keeper.store.next_timeout());
        [self.ops.next_due(), store].into_iter().flatten().fold(self.next_tick, Instant::min)
    }

    /// Whether something has become due before the background thread would wake.
    pub fn alarm_moved(&mut self) -> bool {
        let due = self.next_due();
        std::mem::replace(&mut self.alarm, due) > due
    }

    /// Takes the mail and writes what is queued. Messages thus leave before the ops that caused them end.
    pub fn end_turn(&mut self) -> Ended {
        loop {
            self.take_mail();
            self.send_releases();
            self.run_store();
            // The node goes first: it should know that a `send` is spent before the sender does.
            self.flush_node();
            if self.unflushed.is_empty() && self.mailbox.is_empty() {
                return self.ops.take_ended();
            }
            for token in self.unflushed.drain().collect::<smallvec::SmallVec<[_; 8]>>() {
                match self.owners.get(&token) {
                    Some(&owner) => self.flush_outbound(owner),
                    None => self.flush_inbound(token),
                }
            }
        }
    }

    pub fn cancel(&mut self, op: OpId) {
        let cancelled = error!(Cancelled, "the op was cancelled");
        match self.ops.work(op) {
            None => {}
            Some(Work::Offer(offers)) => {
                let offers = offers.clone();
                self.end_offers_of(op, &offers, &cancelled);
            }
            Some(Work::Withdraw(_)) => self.end_grace(op),
            Some(Work::Fetch(_)) => self.cancel_fetch(op, &cancelled),
            Some(Work::Borrow(_)) => self.cancel_borrow(op, &cancelled),
            Some(Work::Put(_)) => self.fail_put(op, &cancelled),
            Some(Work::Query | Work::List(..)) => {
                self.ops.fail_rest(op, &cancelled);
                self.release(op, None);
            }
        }
    }

    /// The deadline of a `send` or a `withdraw` has come.
    fn expire(&mut self, op: OpId) {
        match self.ops.work(op) {
            Some(Work::Offer(offers)) => {
                let offers = offers.clone();
                self.end_offers_of(
                    op,
                    &offers,
                    &error!(Timeout, "its readers did not take it within its ttl"),
                );
            }
            _ => self.end_grace(op),
        }
    }

    fn transport_stats(&mut self, transport: Transport) -> &mut TransportStats {
        let known = self.stats.iter().position(|stats| stats.transport == transport);
        match known {
            Some(index) => &mut self.stats[index],
            None => self.stats.push_mut(TransportStats::new(transport)),
        }
    }

    pub fn stats(&self) -> Stats {
        let links = (self.inbound.len() + self.owners.len()) as u64;
        let mut transports = self.stats.clone();
        self.setup.guests.tallies.add_to(&mut transports);
        Stats {
            offers: self.offers.len() as u64,
            ops: self.ops.len() as u64,
            links,
            transports,
            nics: self.setup.backends.nic_stats(),
        }
    }

    /// Closes the links, and has the node drop this peer's keys at once.
    pub fn say_goodbye(&mut self, patience: Duration) {
        self.setup.backends.offer_table().iter().for_each(|offer_table| offer_table.clear());
        // Pins that the caller still has keep the lifeline open, so those that it has dropped are named.
        self.take_vacated();
        self.send_releases();
        self.outbound.values_mut().for_each(Outbound::flush_quietly);
        self.inbound.clear();
        self.outbound.clear();
        self.ops.abort_copies();
        // Nobody reads it from here on, and the staging slots in it would be lost to all other peers meanwhile.
        self.mailbox.close();
        std::mem::take(&mut self.device_work).wait();
        self.session.close(Request::Goodbye, patience.min(self.setup.settings.stall_timeout));
    }

    /// Ends every op. The workers have stopped, and the lock is not held.
    pub fn fail_all(mut self, reason: &Error) -> Ended {
        self.mailbox.close();
        self.ops.fail_all(reason)
    }
}

/// `None` is never.
fn deadline_after(time: Duration) -> Option<Instant> {
    Instant::now().checked_add(time)
}
