//! The directory: which peers offer which keys, who waits for them, and whose lease stands.
//!
//! Pure: requests and the time go in, replies come out. It is soft state. Owners hold the truth, so
//! a stale entry costs a reader a retry and never gives it wrong bytes.

mod absences;
mod admission;
mod catalog;
mod choice;
mod cluster;
mod confirmations;
mod copies;
mod groups;
mod index;
mod journal;
mod key_map;
mod recovery;
mod removals;
mod skip_reach;
mod skips;
mod survey;
#[cfg(test)]
mod tests;
mod tombstones;
mod transaction;
mod waiters;

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Result;
use crate::id::{Key, MemberId, OfferId, OpId, PeerId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::wire::directory::{Contact, Keys, Listing, ListingReason, NodeInfo, PeerInfo, Reply, Request};
use absences::Absences;
pub(crate) use absences::{Delivery, Dismissal};
use admission::Admission;
pub(crate) use admission::Predecessor;
use catalog::{Catalog, SourceId};
use cluster::Cluster;
use confirmations::Confirmations;
use copies::CopySets;
use groups::Groups;
use journal::Journal;
use key_map::WARMED_KEYS;
use recovery::Recovery;
pub(crate) use recovery::Takeover;
use removals::{Removal, Removals};
pub(crate) use skip_reach::SkipReach;
use skips::{SkipId, Skips};
use waiters::{Waiters, wants_of};

/// How long the offers of a peer whose connection broke are kept for its return.
const RETURN_WITHIN: Duration = Duration::from_secs(300);
/// Timers, or offers of a departed peer, handled in one turn.
const TURN_MAX: usize = 4096;

/// One key of one op of one peer.
type WantId = (PeerId, OpId, u32);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Lease(PeerId),
    Purge(PeerId),
    Wait(WantId),
    Skip(Key, SkipId),
    Confirmation(u64),
    Join(PeerId, MemberId),
    Dispute(Key),
    Recovery,
    Promise(PeerId),
    Tick,
    Recruit,
    /// With the leader's stamp when it was set.
    Sweep(u64),
    /// This and `Review` only cause a turn.
    AdmissionPromise,
    Review,
}

/// A peer that is connected, or whose offers are kept for its return.
#[derive(Debug)]
struct Member {
    contact: Contact,
    /// The number of its latest connection.
    connection: u64,
    lease_end: Option<Duration>,
    /// Set while it has no connection.
    purge_at: Option<Duration>,
    /// The leader's stamp when it lost its connection, if it had offers then.
    left_at: u64,
    /// A lease after it first connected; zero if it has had a leader before.
    newcomer_until: Duration,
    /// A dismissal has found it dead since it last had a lease.
    is_dead: bool,
    /// Its parked wants and its pending skips, which are limited.
    waiters: usize,
    skips: usize,
    /// Set once it has introduced itself for surveys.
    info: Option<Box<PeerInfo>>,
}

/// Times are durations since any fixed moment.
#[derive(Debug)]
pub(crate) struct Directory {
    cluster: Cluster,
    lease: Duration,
    now: Duration,
    members: FxHashMap<PeerId, Member>,
    catalog: Catalog,
    waiters: Waiters,
    skips: Skips,
    confirmations: Confirmations,
    groups: Groups,
    copy_sets: CopySets,
    removals: Removals,
    recovery: Recovery,
    admission: Admission,
    absences: Absences,
    journal: Journal,
    /// When the node's lead ends. No lease lasts beyond this.
    pub lead_end: Duration,
    /// Keys whose waiters are to be looked at again.
    touched: BTreeSet<Key>,
    timers: BTreeSet<(Duration, Timer)>,
    outbox: VecDeque<(PeerId, Reply)>,
}

impl Directory {
    pub fn new(node: NodeInfo, lease: Duration) -> Self {
        Self {
            catalog: Catalog::new(node.id.0),
            cluster: Cluster::new(node),
            lease,
            now: Duration::ZERO,
            members: FxHashMap::default(),
            waiters: Waiters::default(),
            skips: Skips::default(),
            confirmations: Confirmations::default(),
            groups: Groups::default(),
            copy_sets: CopySets::default(),
            removals: Removals::default(),
            recovery: Recovery::default(),
            admission: Admission::default(),
            absences: Absences::default(),
            journal: Journal::default(),
            lead_end: Duration::MAX,
            touched: BTreeSet::new(),
            timers: BTreeSet::new(),
            outbox: VecDeque::new(),
        }
    }

    /// Whether the peer has had a later connection. What it sent on one that it gave up may arrive after that.
    pub fn is_superseded(&self, peer: PeerId, connection: u64) -> bool {
        self.members.get(&peer).is_some_and(|member| member.connection > connection)
    }

    /// A peer has connected, for the first time or again. Its first `Renew` makes its offers visible. Connections
    /// are numbered in the order of their welcomes.
    pub fn handle_connect(&mut self, now: Duration, contact: Contact, connection: u64) {
        let peer = contact.peer;
        self.handle_disconnect(now, peer);
        let member = self.members.entry(peer).or_insert(Member {
            contact,
            connection,
            lease_end: None,
            purge_at: None,
            left_at: 0,
            newcomer_until: now.saturating_add(self.lease),
            is_dead: false,
            waiters: 0,
            skips: 0,
            info: None,
        });
        member.connection = connection;
        self.catalog.away.insert(peer);
        self.set_purge(peer, None);
    }

    /// The node's own store lives and dies with the directory, so it needs no lease.
    pub fn handle_own_store(&mut self, now: Duration, contact: Contact) {
        let peer = contact.peer;
        self.handle_connect(now, contact, 0);
        self.cluster.set_own_store(peer);
        self.catalog.away.remove(&peer);
    }

    /// An owner stops granting when it sees its connection close, so that also ends its lease.
    pub fn handle_disconnect(&mut self, now: Duration, peer: PeerId) {
        self.set_time(now);
        if self.members.get(&peer).is_some_and(|member| member.purge_at.is_none()) {
            let has_offers = self.catalog.has_offers(peer);
            self.open_promise(peer, true);
            self.depart(peer, if has_offers { RETURN_WITHIN } else { Duration::ZERO });
            self.end_turn();
        }
    }

    pub fn handle_request(&mut self, now: Duration, peer: PeerId, request: Request) {
        self.set_time(now);
        if self.members.get(&peer).is_none_or(|member| member.purge_at.is_some()) {
            return;
        }
        self.note_owner(peer, &request);
        if let Some(request) = self.queue_return(peer, request)
            && let Some(request) = self.defer(peer, request)
        {
            self.carry_out(peer, request);
        }
        self.end_turn();
    }

    fn end_turn(&mut self) {
        self.review_recovery();
        self.write_journal();
        self.finish_journaled();
        self.schedule_tick();
        self.answer_waiters();
        self.answer_placements();
    }

    fn carry_out(&mut self, peer: PeerId, request: Request) {
        match request {
            Request::Renew { sent_at } => {
                self.renew(peer);
                let lease = self.lease.min(self.lead_end.saturating_sub(self.now));
                let promise = self.promise(peer);
                let (stamp, carries) = (self.catalog.last_stamp, self.is_carrying(peer));
                self.reply(peer, Reply::Renewed { sent_at, lease, promise, stamp, carries });
            }
            Request::Resume { span, .. } if span.is_empty() => {}
            Request::Resume { kept, span } => self.resume(peer, &kept, span),
            Request::Announce { listings } => self.announce(peer, listings),
            Request::Retract { offers } => offers.into_iter().for_each(|offer| self.unlist((peer, offer))),
            Request::Spent { owner, offer } => self.unlist((owner, offer)),
            Request::Resolve { op, wants } => {
                self.each(wants, |want| &want.key, |this, want| this.resolve(peer, op, want));
            }
            Request::Settle { op, indices: None } => self.settle(wants_of(peer, Some(op))),
            Request::Settle { op, indices: Some(indices) } => {
                indices.into_iter().for_each(|index| self.settle((peer, op, index)..=(peer, op, index)));
            }
            Request::Skip { keys, .. } | Request::Delete(keys) | Request::Hold { keys, .. }
                if !self.confirmations.has_room(peer, keys.keys.len()) =>
            {
                self.refuse_keys(peer, &keys)
            }
            Request::Skip { keys, consumer, read, wait, patience } => {
                self.skip(peer, keys, consumer, &read, wait, patience)
            }
            Request::Delete(keys) => self.delete(peer, &keys),
            Request::Confirm { confirm_id, refused } => self.confirm(peer, confirm_id, refused),
            Request::Exists(Keys { op, first, keys, version }) => {
                let versions = self.catalog.complete_versions(&keys, version);
                self.reply(peer, Reply::Exists { op, first, versions });
            }
            Request::Hold { keys, time } => self.hold(peer, keys, time),
            Request::CheckPut { op, first, listings } => {
                let refusal = |(index, listing): (u32, &Option<Listing>)| {
                    Some((index, self.catalog.check_listing(peer, listing.as_ref()?).err()?))
                };
                let failures = (first..=u32::MAX).zip(&listings).filter_map(refusal).collect();
                self.reply(peer, Reply::Finished { op, first, count: listings.len() as u32, failures });
            }
            Request::Commit(commit) => self.commit(peer, &commit),
            Request::Usage(usage) => self.cluster.set_usage(peer, usage),
            Request::Cluster(request) => self.handle_cluster_request(peer, request),
            Request::Stat(Keys { op, first, keys, version }) => {
                let stats = self.catalog.describe_each(&keys, version);
                self.reply(peer, Reply::Stat { op, first, stats });
            }
            Request::List { op, prefix, after } => {
                let (stats, more) = self.catalog.list(&prefix, after.as_deref());
                self.reply(peer, Reply::List { op, stats, more });
            }
            Request::Nodes { op } => self.reply(peer, Reply::Nodes { op, nodes: self.nodes() }),
            Request::Survey(request) => self.handle_survey(peer, request),
            Request::Join(join) => self.join(peer, &join),
            Request::Leave { member } => self.leave(peer, member),
            Request::Goodbye => {
                self.journal.drop_candidate(peer);
                self.journal.drop_carrier(peer);
                self.end_promise(peer);
                self.depart(peer, Duration::ZERO);
            }
            Request::Return(state) => self.handle_return(peer, *state),
            Request::Journal(page) => self.handle_page(peer, *page),
            Request::Returned => self.admit(peer),
            Request::Admitted => self.handle_admitted(peer),
            Request::Carried { serial } => self.journal.confirm(peer, serial),
            Request::AbortCopies { op, index, error } => self.abort_copies((peer, op), index, error),
        }
    }

    /// When [`Self::handle_timeout`] is next due.
    pub fn next_timeout(&self) -> Option<Duration> {
        let timer = self.timers.first().map(|timer| timer.0);
        timer.into_iter().chain(self.cluster.scheduler.next_timeout()).min()
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        self.set_time(now);
        for _ in 0..TURN_MAX {
            if !self.cluster.scheduler.expire_one(now) {
                break;
            }
        }
        for _ in 0..TURN_MAX {
            if self.timers.first().is_none_or(|timer| timer.0 > now) {
                break;
            }
            match self.timers.pop_first().expect("just seen").1 {
                Timer::Lease(peer) => {
                    self.open_promise(peer, false);
                    self.end_lease(peer);
                }
                Timer::Wait(id) => self.reconsider(id),
                Timer::Skip(key, id) => self.drop_skip(&key, id),
                Timer::Confirmation(id) => self.finish_confirmation(id),
                Timer::Join(peer, member) => self.end_join(peer, member),
                Timer::Dispute(name) => self.end_dispute(&name),
                Timer::Recovery => self.touch_all(),
                Timer::Promise(peer) => self.expire_promise(peer),
                Timer::Tick => self.absences.is_tick_due = false,
                Timer::Recruit => self.journal.has_vacancy = true,
                Timer::Sweep(stamp) => self.sweep_journal(stamp),
                Timer::AdmissionPromise | Timer::Review => {}
                Timer::Purge(peer) => {
                    self.purge(peer);
                    break;
                }
            }
        }
        self.end_turn();
    }

    /// Does work that no reply has to wait for. A later request does whatever of it is left.
    pub fn tidy(&mut self) {
        self.catalog.keys.order();
    }

    /// The next message to send. One for a peer without a connection is to be dropped.
    pub fn poll_reply(&mut self) -> Option<(PeerId, Reply)> {
        self.outbox.pop_front()
    }

    fn reply(&mut self, peer: PeerId, reply: Reply) {
        self.outbox.push_back((peer, reply));
    }

    fn has_lease(&self, peer: PeerId) -> bool {
        self.members.get(&peer).is_some_and(|member| member.lease_end.is_some())
    }

    fn contact(&self, peer: PeerId) -> Option<Contact> {
        Some(self.members.get(&peer)?.contact.clone())
    }

    /// Handles the items of a batch in turn, with their keys' entries in the cache.
    fn each<T>(&mut self, items: Vec<T>, key: impl Fn(&T) -> &str, mut handle: impl FnMut(&mut Self, T)) {
        let mut items = items.into_iter();
        while items.len() > 0 {
            self.catalog.keys.warm(items.as_slice().iter().take(WARMED_KEYS).map(&key));
            items.by_ref().take(WARMED_KEYS).for_each(|item| handle(self, item));
        }
    }

    fn announce(&mut self, owner: PeerId, listings: Vec<Listing>) {
        let (mut results, mut removal) = (Vec::with_capacity(listings.len()), Removal::by([owner]));
        let is_return = listings.iter().all(|listing| listing.reason.is_old());
        let handle = |this: &mut Self, listing: Listing| match listing.reason {
            ListingReason::Copy(origin) => this.add_copy(owner, listing, origin),
            _ => {
                let current = this.check_current(owner, &listing);
                let stamp = current.and_then(|()| this.list(owner, &listing, &mut removal));
                results.push((listing.offer, stamp));
            }
        };
        self.each(listings, |listing| &listing.key, handle);
        let mut answer = (!results.is_empty()).then(|| (owner, self.answer_listings(owner, results)));
        // A returner has all its answers before it is admitted.
        self.outbox.extend(answer.take_if(|_| is_return));
        self.conclude(removal, answer);
    }

    /// Lists an offer, and returns its stamp. What it displaces is added to the `removal`.
    fn list(&mut self, owner: PeerId, listing: &Listing, removal: &mut Removal) -> Result<u64> {
        self.check_pending(&listing.key)?;
        let predecessor = self.catalog.predecessor(owner, listing);
        let (replaced, stamp) = self.catalog.insert(owner, listing)?;
        self.outbox.extend(predecessor.map(|old| (owner, Reply::Replaced { old, new: listing.offer })));
        self.displace(listing, replaced, removal);
        self.apply_skips(&listing.key, (owner, listing.offer));
        self.touch(&listing.key);
        Ok(stamp)
    }

    /// Sends a store its stamps, and returns the answer that is to follow them.
    fn answer_listings(&mut self, owner: PeerId, results: Vec<(OfferId, Result<u64>)>) -> Reply {
        if self.is_recoverable() && self.cluster.outlives_leader(owner) {
            let stamps = results.iter().filter_map(|(offer, stamp)| Some((*offer, *stamp.as_ref().ok()?)));
            let stamps = stamps.filter(|&(offer, _)| !self.is_pending(owner, offer));
            self.reply(owner, Reply::Stamped { stamps: stamps.collect() });
        }
        let results = results.into_iter().map(|(offer, result)| (offer, result.map(drop))).collect();
        Reply::Announced { results, stamp: self.catalog.last_stamp }
    }

    fn unlist(&mut self, source: SourceId) {
        if let Some(key) = self.catalog.remove(source) {
            self.touch(&key);
        }
    }

    /// Keeps the offers that both sides still have. The others were withdrawn, deleted or replaced.
    fn resume(&mut self, peer: PeerId, kept: &[OfferId], span: RangeInclusive<OfferId>) {
        let gone: Vec<_> =
            kept.iter().copied().filter(|&offer| self.catalog.key_of((peer, offer)).is_none()).collect();
        for offers in gone.chunks(MESSAGE_ITEMS_MAX) {
            self.reply(peer, Reply::revoke(offers.to_vec()));
        }
        self.repeat_stamps(peer, kept.iter().copied());
        let kept: FxHashSet<_> = kept.iter().collect();
        let withdrawn: Vec<_> =
            self.catalog.offers_in(peer, span.clone()).filter(|offer| !kept.contains(offer)).collect();
        withdrawn.into_iter().for_each(|offer| self.unlist((peer, offer)));
        self.repeat_skips(peer, span);
    }

    fn set_lease(&mut self, peer: PeerId, end: Option<Duration>) {
        let Some(member) = self.members.get_mut(&peer) else { return };
        reschedule(&mut self.timers, &mut member.lease_end, end, Timer::Lease(peer));
    }

    fn set_purge(&mut self, peer: PeerId, at: Option<Duration>) {
        let Some(member) = self.members.get_mut(&peer) else { return };
        reschedule(&mut self.timers, &mut member.purge_at, at, Timer::Purge(peer));
    }

    fn renew(&mut self, peer: PeerId) {
        self.set_lease(peer, Some(self.now.saturating_add(self.lease)));
        if self.catalog.away.remove(&peer) {
            self.end_absence(peer);
            self.recount(peer);
            self.consider_as_carrier(peer);
            self.cluster.handle_return(peer);
            self.apply_missed_skips(peer);
            if self.catalog.has_offers(peer) {
                self.touch_all();
            }
        }
    }

    fn end_lease(&mut self, peer: PeerId) {
        self.set_lease(peer, None);
        self.catalog.away.insert(peer);
        self.recount(peer);
        self.close_copy_sets(peer, OpId(0)..=OpId(u64::MAX));
        self.end_relay_reads(wants_of(peer, None));
        self.excuse_confirmations(peer);
        if !self.absences.has_promise(peer) {
            self.go_on_without(peer, u64::MAX);
        }
        self.leave_groups(peer);
        self.roll_back(peer);
        self.suspend_placements(peer);
        // A newer version of this peer's may have hidden an older one, and readers may queue for its replicas.
        if self.catalog.has_offers(peer) {
            self.catalog.all_changed = true;
            self.touch_all();
        }
        self.catalog.departed.push(peer);
    }

    fn depart(&mut self, peer: PeerId, kept_for: Duration) {
        self.cluster.handle_departure(peer);
        self.admission.drop_member(peer);
        self.drop_deferred(peer);
        self.drop_copies(peer);
        self.end_lease(peer);
        self.settle(wants_of(peer, None));
        self.set_purge(peer, Some(self.now.saturating_add(kept_for)));
        let left_at = if kept_for.is_zero() { 0 } else { self.catalog.next_stamp() };
        self.members.entry(peer).and_modify(|member| member.left_at = left_at);
    }

    fn purge(&mut self, peer: PeerId) {
        // Later removals will find none of its offers, and so leave it no tombstones.
        if let Some(member) = self.members.get(&peer).filter(|_| self.is_recoverable()) {
            self.journal.raise_horizon(member.left_at);
        }
        self.stop_awaiting(peer);
        let offers: Vec<_> = self.catalog.offers_of(peer).take(TURN_MAX).collect();
        if offers.len() == TURN_MAX {
            self.set_purge(peer, Some(self.now));
        } else {
            self.members.remove(&peer);
            self.catalog.away.remove(&peer);
        }
        offers.into_iter().for_each(|offer| self.unlist((peer, offer)));
    }
}

/// Moves a timer from the time that `due` has to `at`.
fn reschedule(
    timers: &mut BTreeSet<(Duration, Timer)>,
    due: &mut Option<Duration>,
    at: Option<Duration>,
    timer: Timer,
) {
    if let Some(old) = std::mem::replace(due, at) {
        timers.remove(&(old, timer.clone()));
    }
    timers.extend(at.map(|at| (at, timer)));
}
