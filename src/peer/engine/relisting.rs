//! How the store of a joined node keeps its values listed across breaks and restarts of the leader.
//!
//! Each value carries what it was announced with, packed. The leader's own store needs none of this.

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::directory::{Listing, Request, Standing, Traits};
use crate::error::Error;
use crate::id::OfferId;
use crate::layout::{Footprint, Spec};

#[derive(Serialize, Deserialize)]
struct Name<'a> {
    key: &'a str,
    version: u64,
    meta: &'a [u8],
    /// A whole value's follows from what the store knows.
    shard: Option<Footprint>,
}

pub(super) fn traits(shard: bool) -> Traits {
    Traits { stored: true, shard, reorderable: true, ..Traits::default() }
}

pub(super) fn pack(Listing { key, version, meta, footprint, traits, .. }: &Listing) -> Box<[u8]> {
    let name = Name { key, version: *version, meta, shard: traits.shard.then(|| footprint.clone()) };
    postcard::to_stdvec(&name).expect("a name is plain data").as_slice().into()
}

fn unpack(offer: OfferId, packed: &[u8], spec: &Spec) -> Listing {
    let Name { key, version, meta, shard } = postcard::from_bytes(packed).expect("`pack` made it");
    Listing {
        offer,
        key: key.into(),
        version,
        traits: traits(shard.is_some()),
        footprint: shard.unwrap_or_else(|| Footprint::whole(spec)),
        meta: meta.to_vec(),
        standing: Standing::Again,
    }
}

impl Engine {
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
