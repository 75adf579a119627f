//! A peer's offers, from `publish`, `send` or lending to their end. `serving` lets readers read them, also
//! those that ask this peer for a key in place of the directory.
//!
//! An offer ends in one place, [`Offers::end_with`]. That removes it, so every later check fails, and has the server
//! stop sending it. It needs no answer from anyone.

mod by_key;
mod choice;
mod handoff;
mod serving;
mod skips;
mod table;
mod waiters;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::OfferOptions;
use crate::engine::Context;
use crate::error::{Error, Result, error};
use crate::id::{Key, OfferId, OpId, PeerId};
use crate::memory::View;
use crate::progress::{KeyId, Mailer, Outcome};
use crate::transfer::{LinkId, OfferSource, SourceAnswer, revoked};
use crate::transport::{OfferTable, Word};
use crate::wire::directory::{Consumer, ListingReason, OfferFlags, Request};
use serving::{Serving, Unreported};
use skips::PendingSkips;
use table::{Listed, Offer, OfferMap};
use waiters::Waiters;

/// The work on the stream of an offer's view has ended.
pub(crate) struct OfferReady(OfferId, ListingReason, Result<()>);

/// What a fetch has landed, to be offered as a replica.
pub(super) struct Relay {
    pub waiter: KeyId,
    pub key: Key,
    pub version: u64,
    pub epoch: u64,
    pub view: View,
}

/// A running `publish`, `send`, `lend` or `withdraw`.
struct OfferOp {
    offers: Vec<OfferId>,
    /// For each key of a `withdraw`, its offers that have not ended.
    left: Vec<u32>,
}

pub(super) struct Offers {
    mailer: Mailer<OfferReady>,
    /// For each key whose answer has been permitted, that offer and its word. They drop before the offers' memory.
    words: FxHashMap<Key, (OfferId, Word)>,
    /// The offers whose words have changed, until the server takes them.
    recalled: Vec<OfferId>,
    map: OfferMap,
    ops: FxHashMap<OpId, OfferOp>,
    unreported: FxHashMap<LinkId, Unreported>,
    /// The offers that have ended under a grant, until the server takes them.
    revoked: FxHashMap<OfferId, Error>,
    /// The keys of fetches whose relay has been listed, or will not be.
    relayed: Vec<KeyId>,
    has_lent_device_memory: bool,
    /// It has made an unlisted offer, or been named as a source. Only then does it keep track of what that takes.
    is_a_source: bool,
    waiters: Waiters,
    skips: PendingSkips,
    /// For the readers of skips, until the server takes them.
    answers: VecDeque<SourceAnswer>,
}

fn withdrawn() -> Error {
    error!(Withdrawn, "it was withdrawn")
}

impl Offers {
    pub fn new(shared: Option<Arc<OfferTable>>, mailer: Mailer<OfferReady>) -> Self {
        Self {
            mailer,
            words: FxHashMap::default(),
            recalled: Vec::new(),
            map: OfferMap::new(shared),
            ops: FxHashMap::default(),
            unreported: FxHashMap::default(),
            revoked: FxHashMap::default(),
            relayed: Vec::new(),
            has_lent_device_memory: false,
            is_a_source: false,
            waiters: Waiters::default(),
            skips: PendingSkips::default(),
            answers: VecDeque::new(),
        }
    }

    pub fn source<'a>(&'a mut self, cx: &'a mut Context) -> impl OfferSource + 'a {
        Serving(self, cx)
    }

    /// A fetch's key that no longer waits for its relay.
    pub fn poll_relayed(&mut self) -> Option<KeyId> {
        self.relayed.pop()
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.map.of_key(key, None).next().is_some()
    }

    pub fn view(&self, id: OfferId) -> Option<&View> {
        self.map.get(id).map(|offer| &offer.view)
    }

    pub fn of_op(&self, op: OpId) -> &[OfferId] {
        self.ops.get(&op).map_or(&[], |op| &op.offers)
    }

    /// Each `send` whose reader has yet to report, with that reader.
    pub fn unreported(&self) -> impl Iterator<Item = (OfferId, PeerId)> {
        self.unreported.values().flat_map(|owed| owed.sends.iter().map(|send| (send.0, owed.reader)))
    }

    /// `publish`, or with a `ttl`, `send`.
    pub fn offer(
        &mut self,
        cx: &mut Context,
        op: OpId,
        batch: impl Iterator<Item = (Key, View)>,
        ttl: Option<Duration>,
        options: &OfferOptions,
    ) {
        let meta = Arc::from(options.meta.as_slice());
        let (sent, replica, unlisted) = (ttl.is_some(), options.replica, !options.listed);
        let flags = OfferFlags { sent, replica, unlisted, ..OfferFlags::default() };
        self.is_a_source |= unlisted;
        let add = |(index, (key, view))| {
            let offer = Offer::new(key, options.version, view, flags, Arc::clone(&meta));
            self.add(cx, offer, (op, index), ListingReason::New)
        };
        let offers = (0..).zip(batch).filter_map(add).collect();
        if cx.ops.verb(op).is_some() {
            self.ops.insert(op, OfferOp { offers, left: Vec::new() });
            cx.ops.set_deadline(op, ttl.and_then(|ttl| cx.deadline(ttl)));
        }
    }

    pub fn relay(&mut self, cx: &mut Context, Relay { waiter, key, version, epoch, view }: Relay) {
        let flags = OfferFlags { replica: true, relay: true, ..OfferFlags::default() };
        let offer = Offer::new(key, version, view, flags, Arc::default());
        self.add(cx, offer, waiter, ListingReason::Relayed(epoch));
    }

    /// Device memory is offered only once the work on the caller's stream has ended.
    fn add(
        &mut self,
        cx: &mut Context,
        offer: Offer,
        waiter: KeyId,
        reason: ListingReason,
    ) -> Option<OfferId> {
        if self.is_a_source
            && let Err(clash) = choice::check_clash(&self.map, &offer)
        {
            cx.ops.let_go(offer.view);
            self.end_waiter(cx, waiter, offer.flags, Outcome::Failed(clash));
            return None;
        }
        let (id, readiness) = (cx.new_offer_id(), offer.view.readiness().clone());
        self.map.insert(id, Offer { waiter: Some(waiter), ..offer });
        if readiness.outcome() == Some(Ok(())) {
            self.handle_ready(cx, OfferReady(id, reason, Ok(())));
        } else {
            readiness.when_ready(self.mailer.callback(move |ready| OfferReady(id, reason, ready)));
        }
        Some(id)
    }

    pub fn handle_ready(&mut self, cx: &mut Context, OfferReady(id, reason, ready): OfferReady) {
        #[cfg(test)]
        if crate::testing::planted::Bug::AnnounceUnlisted.is_planted()
            && let Some(offer) = self.map.get_mut(id).filter(|offer| offer.flags.unlisted)
        {
            offer.flags.unlisted = false;
            cx.session.push(offer.announcement(id, reason));
            offer.flags.unlisted = true;
        }
        match (self.map.get(id), ready) {
            (Some(offer), Ok(())) if offer.flags.unlisted => self.make_visible(cx, id, Listed::Unlisted),
            (Some(offer), Ok(())) => cx.session.push(offer.announcement(id, reason)),
            (_, Err(error)) => self.end(cx, &[id], &error),
            (None, Ok(())) => {}
        }
    }

    /// From here on readers find an offer by its key.
    fn make_visible(&mut self, cx: &mut Context, id: OfferId, listed: Listed) {
        let offer = self.map.get_mut(id).expect("the caller has seen it");
        offer.listed = listed;
        let (flags, version) = (offer.flags, offer.version);
        let key = self.is_a_source.then(|| Key::clone(&offer.key));
        if let Some(waiter) = offer.waiter.take_if(|_| !flags.sent) {
            self.end_waiter(cx, waiter, flags, Outcome::done(Some(version)));
        }
        let Some(key) = key else { return };
        self.share_answer(cx, &key);
        self.waiters.wake(&key);
        self.skips.expire(cx.now);
        let source = || self.map.get(id).expect("just seen").locate(cx.connector.peer(), id);
        for consumer in self.skips.apply(&key, version, source) {
            // Its reader has long had its answer.
            let _ = self.count_skip(cx, id, consumer);
        }
    }

    /// Brings the offer table's answer for a key up to date, and ends the permits for any other.
    fn share_answer(&mut self, cx: &Context, key: &str) {
        let table = cx.connector.offer_table().filter(|_| self.is_a_source);
        let permitted = self.words.get(key).map(|word| word.0);
        if table.is_none() && permitted.is_none() {
            return;
        }
        let answer = choice::fixed_answer(&self.map, cx.connector.peer(), key);
        if let Some(table) = table {
            table.set_answer(key, answer.as_ref());
        }
        if permitted != answer.map(|found| found.sources[0].offer) {
            self.recalled.extend(self.words.remove(key).map(|word| word.0));
        }
    }

    /// Offers a view to whoever is told the id. With an `op`, it does so until that is cancelled.
    pub fn lend(&mut self, id: OfferId, view: View, op: Option<OpId>) {
        self.has_lent_device_memory |= !view.device().is_host();
        let offer = Offer::new(Key::default(), 0, view, OfferFlags::default(), Arc::default());
        self.map.insert(id, Offer { waiter: op.map(|op| (op, 0)), listed: Listed::Never, ..offer });
        self.ops.extend(op.map(|op| (op, OfferOp { offers: vec![id], left: Vec::new() })));
    }

    /// Announces the offers that this leader has not confirmed, which for a new one are all. Returns the others.
    pub fn restate(&mut self, cx: &mut Context, is_new_leader: bool) -> Vec<OfferId> {
        let (mut kept, mut relays, mut unconfirmed) = (Vec::new(), Vec::new(), Vec::new());
        for (id, offer) in self.map.iter_mut().filter(|(_, offer)| !offer.is_closing()) {
            match offer.listed {
                Listed::Never | Listed::NotYet | Listed::Unlisted => {}
                Listed::Yes if !is_new_leader => kept.push(id),
                // Its original may have been published anew with other bytes, which it cannot tell.
                Listed::Yes if offer.flags.relay => relays.push(id),
                Listed::Yes | Listed::Earlier => {
                    offer.listed = Listed::Earlier;
                    unconfirmed.push(id);
                    cx.session.push(offer.announcement(id, ListingReason::Again));
                }
            }
        }
        for id in unconfirmed {
            self.map.unshare(id);
            self.share_answer(cx, &Key::clone(&self.map.get(id).expect("just seen").key));
        }
        self.end(cx, &relays, &withdrawn());
        kept
    }

    pub fn handle_announced(&mut self, cx: &mut Context, results: Vec<(OfferId, Result<()>)>) {
        for (id, result) in results {
            let Some(offer) = self.map.get(id).filter(|offer| offer.is_announced()) else { continue };
            if let Err(error) = result {
                if offer.listed == Listed::Earlier {
                    tracing::warn!(key = ?offer.key, %error, "the restarted node refused an offer");
                }
                self.end(cx, &[id], &error);
                continue;
            }
            if offer.listed == Listed::Earlier && !offer.is_closing() {
                self.map.restore(id, offer);
            }
            self.make_visible(cx, id, Listed::Yes);
        }
    }

    /// Offers that the directory has listed stay.
    pub fn handle_outage(&mut self, cx: &mut Context, error: &Error) {
        let waiting =
            self.map.iter_mut().filter(|(_, offer)| offer.listed == Listed::NotYet && offer.is_announced());
        let waiting: Vec<_> = waiting.map(|(id, _)| id).collect();
        self.end(cx, &waiting, error);
    }

    pub fn count_skip(&mut self, cx: &mut Context, id: OfferId, consumer: Consumer) -> Result<()> {
        if let Some(handoff) = self.map.handoff(id) {
            handoff.skip(consumer)?;
            self.review(cx, &[id]);
        }
        Ok(())
    }

    pub fn withdraw(
        &mut self,
        cx: &mut Context,
        op: OpId,
        keys: &[Key],
        version: Option<u64>,
        grace: Duration,
    ) {
        cx.ops.await_draining();
        cx.ops.set_deadline(op, cx.deadline(grace));
        let (mut offers, mut left) = (Vec::new(), Vec::with_capacity(keys.len()));
        for (index, key) in (0..).zip(keys) {
            let first = offers.len();
            offers.extend(self.map.of_key(key, version).map(|(id, _)| id));
            if *left.push_mut((offers.len() - first) as u32) == 0 {
                cx.ops.end((op, index), Outcome::done(None));
            }
            for &id in &offers[first..] {
                let offer = self.map.get_mut(id).expect("just found");
                offer.withdrawals.push((op, index));
                if offer.is_announced() {
                    cx.session.push(Request::Retract { offers: vec![id] });
                }
            }
            self.share_answer(cx, key);
        }
        if !offers.is_empty() {
            if !grace.is_zero() {
                self.map.recall(&offers);
            }
            let ends_now =
                |&id: &OfferId| grace.is_zero() || self.map.get(id).is_some_and(|offer| !offer.is_in_use());
            let ending: Vec<_> = offers.iter().copied().filter(ends_now).collect();
            self.ops.insert(op, OfferOp { offers, left });
            self.end(cx, &ending, &withdrawn());
        }
    }

    /// Ends the offers of a `withdraw`, whether or not they are being read.
    pub fn end_grace(&mut self, cx: &mut Context, op: OpId) {
        let offers = self.of_op(op).to_vec();
        self.end(cx, &offers, &withdrawn());
    }

    /// Ends the offers for which the keys of a `publish`, `send` or `lend` still wait.
    pub fn fail(&mut self, cx: &mut Context, op: OpId, error: &Error) {
        let mut offers = self.of_op(op).to_vec();
        offers.retain(|&id| self.map.get(id).is_some_and(|offer| offer.waiter.is_some()));
        self.end(cx, &offers, error);
    }

    /// Ends the relays of a key whose memory a fetch is about to overwrite.
    pub fn end_relays_under(&mut self, cx: &mut Context, key: &str, view: &View) {
        self.end_where(cx, key, |offer| offer.flags.relay && offer.view.may_overlap(view));
    }

    /// Ends the offers of a key whose memory a failed fetch of it is about to clear.
    pub fn end_under(&mut self, cx: &mut Context, key: &str, view: &View) {
        self.end_where(cx, key, |offer| !offer.view.is_apart_from(view).unwrap_or(false));
    }

    fn end_where(&mut self, cx: &mut Context, key: &str, is_stale: impl Fn(&Offer) -> bool) {
        let stale: Vec<_> =
            self.map.of_key(key, None).filter(|(_, offer)| is_stale(offer)).map(|(id, _)| id).collect();
        stale.into_iter().for_each(|id| self.end_with(cx, id, Outcome::Failed(withdrawn())));
    }

    /// Ends those of the offers that have been handed off, or that only readers in flight kept.
    fn review(&mut self, cx: &mut Context, ids: &[OfferId]) {
        for &id in ids {
            let Some(offer) = self.map.get(id) else { continue };
            let outcome = match offer.handoff.as_ref().and_then(|handoff| handoff.result()) {
                Some(Ok(traffic)) => Outcome::Done { version: Some(offer.version), traffic, tensor: None },
                Some(Err(error)) => Outcome::Failed(error),
                None if offer.is_closing() && !offer.is_in_use() => Outcome::Failed(withdrawn()),
                None => continue,
            };
            self.end_with(cx, id, outcome);
        }
    }

    /// `error` is for the keys that wait for these offers.
    pub fn end(&mut self, cx: &mut Context, ids: &[OfferId], error: &Error) {
        ids.iter().for_each(|&id| self.end_with(cx, id, Outcome::Failed(error.clone())));
    }

    /// The view is dropped, and the keys are seen to end, only after this turn.
    fn end_with(&mut self, cx: &mut Context, id: OfferId, outcome: Outcome) {
        let Some(offer) = self.map.remove(id) else { return };
        if offer.grants > 0 {
            // A reader that has lost the race for a `send` goes on waiting, as if it had come later.
            let is_taken = offer.handoff.as_ref().is_some_and(|handoff| handoff.is_full());
            self.revoked.insert(id, if is_taken { handoff::taken() } else { revoked() });
        }
        self.share_answer(cx, &offer.key);
        if !offer.is_closing() && offer.is_announced() {
            cx.session.push(Request::Retract { offers: vec![id] });
        }
        if let Some(waiter) = offer.waiter {
            self.end_waiter(cx, waiter, offer.flags, outcome);
        }
        for (op, index) in offer.withdrawals {
            let Some(OfferOp { left, .. }) = self.ops.get_mut(&op) else { continue };
            left[index as usize] -= 1;
            if left[index as usize] == 0 {
                self.end_key(cx, (op, index), Outcome::done(None));
            }
        }
        cx.ops.let_go(offer.view);
        if let Some(guard) = offer.guard {
            cx.ops.await_guard(guard);
        }
    }

    fn end_waiter(&mut self, cx: &mut Context, waiter: KeyId, flags: OfferFlags, outcome: Outcome) {
        if flags.relay { self.relayed.push(waiter) } else { self.end_key(cx, waiter, outcome) }
    }

    fn end_key(&mut self, cx: &mut Context, key: KeyId, outcome: Outcome) {
        if cx.ops.end(key, outcome) {
            self.ops.remove(&key.0);
        }
    }
}
