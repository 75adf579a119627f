//! An owner's offers, from `publish` or `send` to their end.
//!
//! An offer ends in one place, [`Engine::end_offers_with`]. That removes it, so every later check
//! fails, and stops whatever is sending it. It needs no answer from anyone.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::by_key::ByKey;
use super::grants::revoked;
use super::handoff::{self, Handoff};
use super::ops::{KeyId, Work};
use super::{Engine, deadline_after};
use crate::error::{Error, Result, error};
use crate::id::{Key, OfferId, OpId};
use crate::memory::View;
use crate::memory::device::{Readiness, UseGuard};
use crate::peer::OfferOptions;
use crate::progress::Outcome;
use crate::transport::OfferTable;
use crate::wire::directory::{Consumer, Listing, ListingReason, OfferFlags, Request};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Listed {
    No,
    Yes,
    /// By a node that has since been restarted.
    Earlier,
}

pub(super) struct Offer {
    key: Key,
    version: u64,
    pub view: View,
    flags: OfferFlags,
    meta: Arc<[u8]>,
    /// The key that waits for it to be listed or, for a `send`, taken.
    waiter: Option<KeyId>,
    listed: Listed,
    /// The view of a `put` for the store, or of a message for a rank. The directory never hears of it.
    pub lent: bool,
    /// Pieces that readers have been granted and have not finished.
    pub grants: u32,
    /// Held by whatever may be reading its device memory.
    pub loan: Option<Arc<UseGuard>>,
    pub handoff: Option<Box<Handoff>>,
    /// The keys of `withdraw`s that wait for its end. While there are any it grants nothing.
    withdrawals: Vec<KeyId>,
}

impl Offer {
    pub fn is_closing(&self) -> bool {
        !self.withdrawals.is_empty()
    }

    fn is_in_use(&self) -> bool {
        self.grants > 0 || self.handoff.as_ref().is_some_and(|handoff| handoff.awaits_report())
    }

    fn announcement(&self, offer: OfferId, reason: ListingReason) -> Request {
        let (key, footprint) = (Key::clone(&self.key), self.view.layout().footprint());
        let listing = Listing {
            offer,
            key,
            version: self.version,
            footprint,
            flags: self.flags,
            meta: self.meta.to_vec(),
            reason,
        };
        Request::Announce { listings: vec![listing] }
    }
}

#[derive(Default)]
pub(super) struct Offers {
    /// Boxed, since a table has up to twice as many slots as offers, and moves them all to grow.
    by_id: FxHashMap<OfferId, Box<Offer>>,
    by_key: ByKey,
    last_id: u64,
    has_lent: bool,
    offer_table: Option<Arc<OfferTable>>,
}

impl Offers {
    pub fn new(offer_table: Option<Arc<OfferTable>>) -> Self {
        Self { offer_table, ..Self::default() }
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.of_key(key, None).next().is_some()
    }

    /// The key's offer of the highest version, or of this one, unless that is a `send`.
    pub fn newest_published(&self, key: &str, version: Option<u64>) -> Option<OfferId> {
        self.of_key(key, version).next_back().filter(|(_, offer)| !offer.flags.sent).map(|(id, _)| id)
    }

    fn hide(&self, id: OfferId) {
        self.offer_table.iter().for_each(|offer_table| offer_table.remove(id));
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get_mut(&mut self, id: OfferId) -> Option<&mut Offer> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub fn contains(&self, id: OfferId) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Those that the present node has listed.
    pub fn listed(&self) -> impl Iterator<Item = OfferId> {
        self.by_id
            .iter()
            .filter(|(_, offer)| offer.listed == Listed::Yes && !offer.is_closing())
            .map(|(&id, _)| id)
    }

    fn of_key(&self, key: &str, version: Option<u64>) -> impl DoubleEndedIterator<Item = (OfferId, &Offer)> {
        let offers = self.by_key.find(FxBuildHasher.hash_one(key), version).map(|id| (id, &*self.by_id[&id]));
        offers.filter(move |(_, offer)| *offer.key == *key && !offer.lent)
    }

    fn insert(&mut self, offer: Offer) -> OfferId {
        self.last_id += 1;
        let id = OfferId(self.last_id);
        if let Some(offer_table) = self.offer_table.as_ref().filter(|_| !offer.lent && !offer.flags.sent) {
            offer_table.insert(id, &offer.view);
        }
        self.has_lent |= offer.lent && !offer.view.device().is_host();
        self.by_key.insert(FxBuildHasher.hash_one(&*offer.key), (offer.version, id));
        self.by_id.insert(id, Box::new(offer));
        id
    }

    fn remove(&mut self, id: OfferId) -> Option<Box<Offer>> {
        let offer = self.by_id.remove(&id)?;
        self.hide(id);
        self.by_key.remove(FxBuildHasher.hash_one(&*offer.key), (offer.version, id));
        Some(offer)
    }

    /// A peer that has never lent device memory skips the search.
    pub fn lent_readiness(&self, id: OfferId) -> Option<&Readiness> {
        self.has_lent.then(|| self.by_id.get(&id))?.map(|offer| offer.view.readiness())
    }

    pub fn is_closing(&self, id: OfferId) -> bool {
        self.by_id.get(&id).is_some_and(|offer| offer.is_closing())
    }
}

/// A running `withdraw`.
pub(super) struct Withdrawal {
    pub offers: Vec<OfferId>,
    /// For each key, its offers that have not ended.
    left: Vec<u32>,
}

impl Engine {
    /// `publish`, or with a `ttl`, `send`.
    pub fn offer(
        &mut self,
        op: OpId,
        keys: Vec<Key>,
        views: Vec<View>,
        ttl: Option<Duration>,
        options: &OfferOptions,
    ) {
        let (meta, flags) = (
            Arc::from(options.meta.as_slice()),
            OfferFlags { sent: ttl.is_some(), replica: options.replica, ..OfferFlags::default() },
        );
        let batch = (0..).zip(keys.into_iter().zip(views));
        let offers = batch
            .map(|(index, (key, view))| {
                self.add_offer((op, index), (key, options.version), view, flags, &meta, ListingReason::New)
            })
            .collect();
        self.ops.begin(op, Work::Offer(offers), ttl.and_then(deadline_after));
    }

    /// Offers what a fetch has landed. That key ends when the directory has answered.
    pub(super) fn add_relay(&mut self, waiter: KeyId, key: Key, version: u64, epoch: u64, view: View) {
        let flags = OfferFlags { replica: true, relay: true, ..OfferFlags::default() };
        self.add_offer(waiter, (key, version), view, flags, &Arc::default(), ListingReason::Relayed(epoch));
    }

    fn add_offer(
        &mut self,
        waiter: KeyId,
        (key, version): (Key, u64),
        view: View,
        flags: OfferFlags,
        meta: &Arc<[u8]>,
        reason: ListingReason,
    ) -> OfferId {
        let flags = OfferFlags {
            shard: view.layout().is_shard(),
            reorderable: view.layout().is_reorderable(),
            ..flags
        };
        let (meta, handoff) = (Arc::clone(meta), flags.sent.then(Box::default));
        let id = self.offers.insert(Offer {
            key,
            version,
            view,
            flags,
            meta,
            waiter: Some(waiter),
            listed: Listed::No,
            lent: false,
            grants: 0,
            loan: None,
            handoff,
            withdrawals: Vec::new(),
        });
        self.announce_when_ready(id, reason);
        id
    }

    /// Device memory is offered only once the work on the caller's stream has ended.
    fn announce_when_ready(&mut self, id: OfferId, reason: ListingReason) {
        let Some(offer) = self.offers.by_id.get(&id) else { return };
        match offer.view.readiness().outcome() {
            Some(Ok(())) => self.session.push(offer.announcement(id, reason)),
            _ => offer.view.readiness().clone().when_ready(self.resumer(move |engine, ready| match ready {
                Ok(()) => engine.announce_when_ready(id, reason),
                Err(error) => engine.end_offers(&[id], &error),
            })),
        }
    }

    pub(super) fn lend(&mut self, key: Key, view: View) -> OfferId {
        let (flags, meta, withdrawals) = Default::default();
        self.offers.insert(Offer {
            key,
            version: 0,
            view,
            flags,
            meta,
            waiter: None,
            listed: Listed::No,
            lent: true,
            grants: 0,
            loan: None,
            handoff: None,
            withdrawals,
        })
    }

    /// Lends a view until the op is cancelled.
    pub fn lend_for(&mut self, op: OpId, view: View) -> OfferId {
        let id = self.lend(Key::default(), view);
        self.offers.get_mut(id).expect("just lent").waiter = Some((op, 0));
        self.ops.begin(op, Work::Offer(vec![id]), None);
        id
    }

    /// Announces the offers that the present node has not confirmed, which after a `restart` are all.
    pub(super) fn announce_again(&mut self, restart: bool) {
        let mut relays = Vec::new();
        for (&id, offer) in self.offers.by_id.iter_mut().filter(|(_, offer)| !offer.is_closing()) {
            match offer.listed {
                // Its original may have been published anew with other bytes, which it cannot tell.
                Listed::Yes if restart && offer.flags.relay => relays.push(id),
                Listed::Yes if !restart => {}
                Listed::No => {}
                Listed::Yes | Listed::Earlier => {
                    offer.listed = Listed::Earlier;
                    self.session.push(offer.announcement(id, ListingReason::Again));
                }
            }
        }
        self.end_offers(&relays, &withdrawn());
    }

    pub(super) fn handle_announced(&mut self, results: Vec<(OfferId, Result<()>)>) {
        for (id, result) in results {
            let Some(offer) = self.offers.get_mut(id) else { continue };
            if let Err(error) = result {
                if offer.listed == Listed::Earlier {
                    tracing::warn!(key = ?offer.key, %error, "the restarted node refused an offer");
                }
                self.end_offers(&[id], &error);
                continue;
            }
            offer.listed = Listed::Yes;
            match offer.waiter.take_if(|_| !offer.flags.sent) {
                Some(waiter) if offer.flags.relay => self.end_relayed(waiter),
                Some(waiter) => self.ops.end(waiter, Outcome::done(Some(offer.version))),
                None => {}
            }
        }
    }

    pub fn withdraw(&mut self, op: OpId, keys: &[Key], version: Option<u64>, grace: Duration) {
        self.ops.await_draining();
        let mut withdrawal = Withdrawal { offers: Vec::new(), left: Vec::with_capacity(keys.len()) };
        for (index, key) in (0..).zip(keys) {
            let first = withdrawal.offers.len();
            withdrawal.offers.extend(self.offers.of_key(key, version).map(|(id, _)| id));
            withdrawal.left.push((withdrawal.offers.len() - first) as u32);
            for &id in &withdrawal.offers[first..] {
                self.offers.get_mut(id).expect("just found").withdrawals.push((op, index));
                self.offers.hide(id);
                self.session.push(Request::Retract { offers: vec![id] });
            }
        }
        let ending: Vec<_> = withdrawal
            .offers
            .iter()
            .copied()
            .filter(|id| grace.is_zero() || !self.offers.by_id[id].is_in_use())
            .collect();
        let absent: Vec<_> =
            (0..).zip(&withdrawal.left).filter_map(|(index, &left)| (left == 0).then_some(index)).collect();
        self.ops.begin(op, Work::Withdraw(withdrawal), deadline_after(grace));
        absent.into_iter().for_each(|index| self.ops.end((op, index), Outcome::done(None)));
        self.end_offers(&ending, &withdrawn());
    }

    pub(super) fn end_grace(&mut self, op: OpId) {
        if let Some(Work::Withdraw(withdrawal)) = self.ops.work(op) {
            let offers = std::mem::take(&mut withdrawal.offers);
            self.end_offers(&offers, &withdrawn());
        }
    }

    /// Ends the relays of a key whose memory a fetch is about to overwrite.
    pub(super) fn end_relays_under(&mut self, key: &str, view: &View) {
        self.end_offers_where(key, |offer| offer.flags.relay && offer.view.may_overlap(view));
    }

    /// Ends the offers of a key whose memory a failed fetch of it is about to clear.
    pub(super) fn end_offers_under(&mut self, key: &str, view: &View) {
        self.end_offers_where(key, |offer| !offer.view.is_apart_from(view).unwrap_or(false));
    }

    fn end_offers_where(&mut self, key: &str, is_stale: impl Fn(&Offer) -> bool) {
        let stale: Vec<_> =
            self.offers.of_key(key, None).filter(|(_, offer)| is_stale(offer)).map(|(id, _)| id).collect();
        if !stale.is_empty() {
            self.end_offers(&stale, &withdrawn());
        }
    }

    /// Ends the offers for which the keys of `op` still wait.
    pub(super) fn end_offers_of(&mut self, op: OpId, offers: &[OfferId], error: &Error) {
        let waits = |id: &OfferId| {
            self.offers.by_id.get(id).is_some_and(|offer| offer.waiter.is_some_and(|waiter| waiter.0 == op))
        };
        self.end_offers(&offers.iter().copied().filter(waits).collect::<Vec<_>>(), error);
    }

    pub(super) fn end_unlisted_offers(&mut self, error: &Error) {
        let unlisted: Vec<_> = self
            .offers
            .by_id
            .iter()
            .filter(|(_, offer)| offer.listed == Listed::No && !offer.lent)
            .map(|(&id, _)| id)
            .collect();
        self.end_offers(&unlisted, error);
    }

    pub(super) fn count_skip(&mut self, id: OfferId, consumer: Consumer) -> Result<()> {
        if let Some(handoff) = self.offers.get_mut(id).and_then(|offer| offer.handoff.as_mut()) {
            handoff.skip(consumer)?;
            self.review(&[id]);
        }
        Ok(())
    }

    /// Ends those of the offers that have been handed off, or that only readers in flight kept.
    pub(super) fn review(&mut self, ids: &[OfferId]) {
        let outcome = |offer: &Offer| match offer.handoff.as_ref().and_then(|handoff| handoff.result()) {
            Some(Ok(traffic)) => Some(Outcome::Done { version: Some(offer.version), traffic, tensor: None }),
            Some(Err(error)) => Some(Outcome::Failed(error)),
            None => (offer.is_closing() && !offer.is_in_use()).then(|| Outcome::Failed(withdrawn())),
        };
        let ending: Vec<_> =
            ids.iter().filter_map(|&id| Some((id, outcome(self.offers.by_id.get(&id)?)?))).collect();
        self.end_offers_with(ending);
    }

    /// `error` is for the keys that wait for these offers.
    pub(super) fn end_offers(&mut self, ids: &[OfferId], error: &Error) {
        self.end_offers_with(ids.iter().map(|&id| (id, Outcome::Failed(error.clone()))));
    }

    fn end_offers_with(&mut self, ending: impl IntoIterator<Item = (OfferId, Outcome)>) {
        let mut refusals = FxHashMap::default();
        for (id, outcome) in ending {
            let Some(offer) = self.offers.remove(id) else { continue };
            if offer.grants > 0 {
                // A reader that has lost the race for a `send` goes on waiting, as if it had come later.
                let lost =
                    offer.handoff.as_ref().filter(|handoff| handoff.is_full()).map(|_| handoff::taken());
                refusals.insert(id, lost.unwrap_or_else(revoked));
            }
            if !offer.is_closing() && !offer.lent {
                self.session.push(Request::Retract { offers: vec![id] });
            }
            match offer.waiter {
                Some(waiter) if offer.flags.relay => self.end_relayed(waiter),
                Some(waiter) => self.ops.end(waiter, outcome),
                None => {}
            }
            for (op, index) in offer.withdrawals {
                let Some(Work::Withdraw(withdrawal)) = self.ops.work(op) else { continue };
                withdrawal.left[index as usize] -= 1;
                if withdrawal.left[index as usize] == 0 {
                    self.ops.end((op, index), Outcome::done(None));
                }
            }
            self.ops.let_go(offer.view);
            offer.loan.into_iter().for_each(|loan| self.ops.await_loan(loan));
        }
        // The views are dropped, and the keys seen to end, only after this turn.
        if !refusals.is_empty() {
            self.recall(&refusals);
        }
    }
}

fn withdrawn() -> Error {
    error!(Withdrawn, "it was withdrawn")
}
