//! What the store and the directory tell each other: values that are announced, confirmed, revoked and held.
//!
//! The store of a joined or elected node outlasts its leader. So each of its values carries what it was announced
//! with, packed, to be announced again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Arrival, Server};
use crate::engine::Context;
use crate::error::Result;
use crate::id::OfferId;
use crate::layout::{Footprint, Spec};
use crate::session::Outage;
use crate::transfer;
use crate::wire::directory::{CopyOrigin, Listing, ListingReason, OfferFlags, Reply, Request, split_pending};
use crate::wire::store::StoreAnswer;

/// A hold without end lasts this long.
const HOLD_MAX: Duration = Duration::from_secs(365 * 86_400);

#[derive(Serialize, Deserialize)]
struct Name<'a> {
    /// 0 until a leader has given it one.
    stamp: u64,
    key: &'a str,
    version: u64,
    meta: &'a [u8],
    /// A whole value's footprint follows from what the table knows.
    shard: Option<Footprint>,
}

impl<'a> Name<'a> {
    fn of(Listing { key, version, meta, footprint, flags, .. }: &'a Listing) -> Self {
        Self { stamp: 0, key, version: *version, meta, shard: flags.shard.then(|| footprint.clone()) }
    }

    fn pack(&self) -> Box<[u8]> {
        postcard::to_stdvec(self).expect("a name is plain data").as_slice().into()
    }

    fn unpack(packed: &'a [u8]) -> Self {
        postcard::from_bytes(packed).expect("`pack` made it")
    }

    fn into_listing(self, offer: OfferId, spec: &Spec) -> Listing {
        Listing {
            offer,
            key: self.key.into(),
            version: self.version,
            flags: flags(self.shard.is_some()),
            footprint: self.shard.unwrap_or_else(|| Footprint::whole(spec)),
            meta: self.meta.to_vec(),
            reason: ListingReason::Kept(self.stamp),
        }
    }
}

fn flags(shard: bool) -> OfferFlags {
    OfferFlags { stored: true, shard, reorderable: true, ..OfferFlags::default() }
}

impl Server {
    /// Announces a filled slot. The caller's use of it ends when the directory has answered.
    pub(super) fn list(&mut self, cx: &mut Context, id: OfferId, arrival: &Arrival) {
        let Arrival { ticket, item, params, writer } = arrival;
        let expiry = params.ttl.and_then(|ttl| cx.deadline(ttl));
        if let Err(error) = self.table.list(id, arrival.spec(), params.evictable, expiry) {
            self.table.release(id);
            return self.answer(*ticket, Err(error));
        }
        self.announced.insert(id, *ticket);
        if let (Some(offer_table), Ok(view)) = (cx.connector.offer_table(), self.view(id)) {
            offer_table.insert(id, &view, self.terms(id));
        }
        let listing = Listing {
            offer: id,
            key: item.key.clone(),
            version: params.version,
            footprint: item.footprint.clone(),
            flags: flags(item.shard),
            meta: params.meta.clone(),
            reason: match (params.copy_of, params.replace) {
                (Some(op), replace) => {
                    ListingReason::Copy(CopyOrigin { writer: writer.peer, op, index: item.index, replace })
                }
                (None, true) => ListingReason::Replacing,
                (None, false) => ListingReason::New,
            },
        };
        if self.keeps_names {
            self.table.set_name(id, Name::of(&listing).pack());
        }
        cx.session.push(Request::Announce { listings: vec![listing] });
    }

    pub fn handle_reply(&mut self, cx: &mut Context, links: &mut transfer::Server, reply: Reply) {
        match reply {
            Reply::Announced { results, .. } => {
                results.into_iter().for_each(|(id, result)| self.handle_announced(cx, id, result))
            }
            Reply::Stamped { stamps } if self.keeps_names => {
                stamps.into_iter().for_each(|(id, stamp)| self.stamp(id, stamp))
            }
            Reply::Replaced { old, new } => self.successors.insert(old, new),
            Reply::Revoke { confirm_id, offers } => {
                offers.into_iter().for_each(|id| self.table.unlist(id));
                cx.session.confirm(confirm_id, Vec::new());
            }
            Reply::Hold { confirm_id, offers, time } => {
                offers.into_iter().for_each(|id| self.table.hold(id, cx.now + time.min(HOLD_MAX)));
                // What it has evicted in this turn is retracted first.
                self.run(cx, links);
                cx.session.confirm(confirm_id, Vec::new());
            }
            _ => {}
        }
    }

    fn handle_announced(&mut self, cx: &mut Context, id: OfferId, result: Result<()>) {
        if self.reannounced.remove(&id)
            && let Err(error) = &result
        {
            tracing::debug!(%error, "the restarted leader refused a value");
            self.table.unlist(id);
        }
        let Some(ticket) = self.announced.remove(&id) else { return };
        match result {
            Err(_) => self.table.unlist(id),
            // It has expired while it waited for the answer.
            Ok(()) if !self.table.is_listed(id) => cx.session.push(Request::Retract { offers: vec![id] }),
            Ok(()) => {}
        }
        self.table.release(id);
        self.answer(ticket, result.map(|()| StoreAnswer::Stored));
    }

    fn stamp(&mut self, id: OfferId, stamp: u64) {
        let Some((packed, _)) = self.table.name(id) else { return };
        let name = Name::unpack(packed);
        // A pending value is stamped when it is committed.
        let key = split_pending(name.key).map_or(name.key, |(_, key)| key);
        let packed = Name { stamp, key, ..name }.pack();
        self.table.set_name(id, packed);
    }

    /// Fails the puts that wait for the leader.
    pub fn handle_outage(&mut self, outage: &Outage) {
        for (id, ticket) in std::mem::take(&mut self.announced) {
            // A leader that has just been lost may have let the value replace an older one, so it stays until a
            // leader has said whether it knows of it.
            if !outage.is_new {
                self.table.unlist(id);
            }
            self.table.release(id);
            self.answer(ticket, Err(outage.error.context("the store cannot list it")));
        }
    }

    /// Announces the values that this leader has not confirmed, which for a new one are all. Returns the others.
    pub fn restate(&mut self, cx: &mut Context, is_new_leader: bool) -> Vec<OfferId> {
        cx.session.push(Request::Usage(self.table.usage()));
        let is_confirmed = |id: &OfferId| !self.announced.contains_key(id) && !self.reannounced.contains(id);
        let mut confirmed: Vec<_> = self.table.listed().filter(is_confirmed).collect();
        if is_new_leader {
            self.reannounced.extend(confirmed.drain(..));
        }
        self.reannounced.retain(|&id| {
            let Some((packed, spec)) = self.table.name(id) else { return false };
            let listing = Name::unpack(packed).into_listing(id, spec);
            cx.session.push(Request::Announce { listings: vec![listing] });
            true
        });
        confirmed
    }
}
