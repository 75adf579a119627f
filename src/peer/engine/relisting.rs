//! How the store of a joined or elected node keeps its values listed across breaks and changes of the leader.
//!
//! Each value carries what it was announced with, packed. A fixed leader's own store needs none of this.

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::error::Error;
use crate::id::OfferId;
use crate::layout::{Footprint, Spec};
use crate::wire::directory::{Listing, ListingReason, OfferFlags, Request, split_pending};

#[derive(Serialize, Deserialize)]
struct Name<'a> {
    /// 0 until a leader has given it one.
    stamp: u64,
    key: &'a str,
    version: u64,
    meta: &'a [u8],
    /// A whole value's follows from what the store knows.
    shard: Option<Footprint>,
}

pub(super) fn flags(shard: bool) -> OfferFlags {
    OfferFlags { stored: true, shard, reorderable: true, ..OfferFlags::default() }
}

pub(super) fn pack(Listing { key, version, meta, footprint, flags, .. }: &Listing) -> Box<[u8]> {
    let name = Name { stamp: 0, key, version: *version, meta, shard: flags.shard.then(|| footprint.clone()) };
    name.pack()
}

impl<'a> Name<'a> {
    fn pack(&self) -> Box<[u8]> {
        postcard::to_stdvec(self).expect("a name is plain data").as_slice().into()
    }

    fn unpack(packed: &'a [u8]) -> Self {
        postcard::from_bytes(packed).expect("`pack` made it")
    }
}

fn unpack(offer: OfferId, packed: &[u8], spec: &Spec) -> Listing {
    let Name { stamp, key, version, meta, shard } = Name::unpack(packed);
    Listing {
        offer,
        key: key.into(),
        version,
        flags: flags(shard.is_some()),
        footprint: shard.unwrap_or_else(|| Footprint::whole(spec)),
        meta: meta.to_vec(),
        reason: ListingReason::Kept(stamp),
    }
}

impl Engine {
    pub(super) fn stamp_values(&mut self, stamps: Vec<(OfferId, u64)>) {
        let Some(keeper) = self.keeper.as_mut().filter(|_| self.setup.settings.joins) else { return };
        for (id, stamp) in stamps {
            if let Some((packed, _)) = keeper.store.name(id) {
                let name = Name::unpack(packed);
                // A pending value is stamped when it is committed.
                let key = split_pending(name.key).map_or(name.key, |(_, key)| key);
                let packed = Name { stamp, key, ..name }.pack();
                keeper.store.set_name(id, packed);
            }
        }
    }

    /// Fails the puts that wait for the leader. If it `may_know` of them, one may have replaced an
    /// older value, so they stay until it has said whether it does.
    pub(super) fn fail_listings(&mut self, error: &Error, may_know: bool) {
        let Some(keeper) = &mut self.keeper else { return };
        for (id, client) in std::mem::take(&mut keeper.listing) {
            if !may_know {
                keeper.unlist(id);
            }
            keeper.store.release(id);
            keeper.answer(client, Err(error.context("the store cannot list it")));
        }
    }

    /// The values that the present leader should have.
    pub(super) fn listed_values(&self) -> impl Iterator<Item = OfferId> {
        self.keeper.iter().flat_map(|keeper| {
            keeper
                .store
                .listed()
                .filter(|id| !keeper.listing.contains_key(id) && !keeper.relisting.contains(id))
        })
    }

    /// Announces the values that the present leader has not confirmed, which after a `restart` are all.
    pub(super) fn relist_values(&mut self, restart: bool) {
        let confirmed: Vec<_> = self.listed_values().filter(|_| restart).collect();
        let Some(keeper) = &mut self.keeper else { return };
        keeper.relisting.extend(confirmed);
        keeper.relisting.retain(|&id| {
            let Some((packed, spec)) = keeper.store.name(id) else { return false };
            self.session.push(Request::Announce { listings: vec![unpack(id, packed, spec)] });
            true
        });
    }
}
