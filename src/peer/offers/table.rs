//! A peer's offers, by id and by key. The published ones are in its shared offer table too.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::by_key::ByKey;
use super::handoff::Handoff;
use crate::id::{Key, OfferId, PeerId};
use crate::memory::View;
use crate::memory::device::UseGuard;
use crate::progress::KeyId;
use crate::transport::{OfferTable, Terms};
use crate::wire::directory::{Listing, ListingReason, Located, OfferFlags, Request};

/// What the directory knows of an offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Listed {
    /// It is lent: the view of a `put` for the store, or of a message for a rank.
    Never,
    NotYet,
    Yes,
    /// An earlier leader had it, and the present one has not confirmed it.
    Earlier,
    /// It is for the readers that name this peer as their source.
    Unlisted,
}

pub(super) struct Offer {
    pub key: Key,
    pub version: u64,
    pub view: View,
    /// Without those that follow from the view.
    pub flags: OfferFlags,
    pub meta: Arc<[u8]>,
    /// The key that waits for it to be listed or, for a `send`, taken.
    pub waiter: Option<KeyId>,
    pub listed: Listed,
    /// Pieces that readers have been granted and have not finished, and permits that they have not returned.
    pub grants: u32,
    /// Readers that have claimed it in the offer table are still copying it.
    pub is_held: bool,
    /// Held by whatever may be reading its device memory.
    pub guard: Option<Arc<UseGuard>>,
    pub handoff: Option<Box<Handoff>>,
    /// The keys of `withdraw`s that wait for its end. While there are any it grants nothing.
    pub withdrawals: Vec<KeyId>,
}

impl Offer {
    pub fn new(key: Key, version: u64, view: View, flags: OfferFlags, meta: Arc<[u8]>) -> Self {
        Self {
            key,
            version,
            view,
            flags,
            meta,
            waiter: None,
            listed: Listed::NotYet,
            grants: 0,
            is_held: false,
            guard: None,
            handoff: flags.sent.then(Box::default),
            withdrawals: Vec::new(),
        }
    }

    pub fn is_lent(&self) -> bool {
        self.listed == Listed::Never
    }

    pub fn is_closing(&self) -> bool {
        !self.withdrawals.is_empty()
    }

    /// Whether the directory hears of it.
    pub fn is_announced(&self) -> bool {
        !self.is_lent() && !self.flags.unlisted
    }

    /// Whether a reader that names this peer as its source finds it. It may still be refused.
    pub fn is_visible(&self) -> bool {
        #[cfg(test)]
        if self.is_unconfirmed() && crate::testing::planted::Bug::HideUnconfirmed.is_planted() {
            return false;
        }
        matches!(self.listed, Listed::Yes | Listed::Earlier | Listed::Unlisted) && !self.is_closing()
    }

    /// Whether a new leader has yet to say that it was not deleted meanwhile.
    pub fn is_unconfirmed(&self) -> bool {
        #[cfg(test)]
        if crate::testing::planted::Bug::GrantUnconfirmed.is_planted() {
            return false;
        }
        self.listed == Listed::Earlier
    }

    /// Whether a new reader may yet read it.
    pub fn stands(&self) -> bool {
        !self.is_closing() && !self.handoff.as_ref().is_some_and(|handoff| handoff.is_full())
    }

    fn all_flags(&self) -> OfferFlags {
        let layout = self.view.layout();
        OfferFlags { shard: layout.is_shard(), reorderable: layout.is_reorderable(), ..self.flags }
    }

    pub fn locate(&self, owner: PeerId, offer: OfferId) -> Located {
        Located { owner, offer, region: self.view.layout().footprint().region, flags: self.all_flags() }
    }

    /// `None` if readers must ask for it.
    fn terms(&self) -> Option<Terms> {
        (!self.is_lent() && !self.flags.sent)
            .then(|| Terms { needs_lease: self.is_announced(), counts_uses: false })
    }

    pub fn is_in_use(&self) -> bool {
        self.grants > 0
            || self.is_held
            || self.handoff.as_ref().is_some_and(|handoff| handoff.awaits_report())
    }

    pub fn announcement(&self, offer: OfferId, reason: ListingReason) -> Request {
        let (key, layout, meta) = (Key::clone(&self.key), self.view.layout(), self.meta.to_vec());
        let flags = self.all_flags();
        let listing =
            Listing { offer, key, version: self.version, footprint: layout.footprint(), flags, meta, reason };
        Request::Announce { listings: vec![listing] }
    }
}

#[derive(Default)]
pub(super) struct OfferMap {
    /// Boxed, since a table has up to twice as many slots as offers, and moves them all to grow.
    by_id: FxHashMap<OfferId, Box<Offer>>,
    by_key: ByKey,
    shared: Option<Arc<OfferTable>>,
}

impl OfferMap {
    pub fn new(shared: Option<Arc<OfferTable>>) -> Self {
        Self { shared, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: OfferId) -> Option<&Offer> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: OfferId) -> Option<&mut Offer> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub fn handoff(&mut self, id: OfferId) -> Option<&mut Handoff> {
        self.get_mut(id)?.handoff.as_deref_mut()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (OfferId, &mut Offer)> {
        self.by_id.iter_mut().map(|(&id, offer)| (id, &mut **offer))
    }

    /// Those of one version, or of all in ascending order.
    pub fn of_key(
        &self,
        key: &str,
        version: Option<u64>,
    ) -> impl DoubleEndedIterator<Item = (OfferId, &Offer)> {
        let offers = self.by_key.find(FxBuildHasher.hash_one(key), version).map(|id| (id, &*self.by_id[&id]));
        offers.filter(move |(_, offer)| *offer.key == *key)
    }

    pub fn insert(&mut self, id: OfferId, offer: Offer) {
        if !offer.is_lent() {
            self.by_key.insert(FxBuildHasher.hash_one(&*offer.key), (offer.version, id));
        }
        if let (Some(shared), Some(terms)) = (&self.shared, offer.terms()) {
            shared.insert(id, &offer.view, terms);
        }
        self.by_id.insert(id, Box::new(offer));
    }

    /// Readers must ask for an offer until it is [restored](Self::restore).
    pub fn unshare(&self, id: OfferId) {
        if let Some(shared) = &self.shared {
            shared.remove(id);
        }
    }

    /// A reader has had to ask for an offer that is not closing, or a new leader has confirmed it.
    pub fn restore(&self, id: OfferId, offer: &Offer) {
        if let (Some(shared), Some(terms)) = (&self.shared, offer.terms()) {
            shared.restore(id, &offer.view, terms);
        }
    }

    /// From here on readers must ask for the offers, and those that are being copied are held.
    pub fn recall(&mut self, ids: &[OfferId]) {
        for id in self.shared.iter().flat_map(|shared| shared.recall(ids)) {
            self.by_id.get_mut(&id).expect("it is one of these").is_held = true;
        }
    }

    pub fn remove(&mut self, id: OfferId) -> Option<Box<Offer>> {
        let offer = self.by_id.remove(&id)?;
        if let (Some(shared), Some(_)) = (&self.shared, offer.terms()) {
            shared.remove(id);
        }
        if !offer.is_lent() {
            self.by_key.remove(FxBuildHasher.hash_one(&*offer.key), (offer.version, id));
        }
        Some(offer)
    }
}
