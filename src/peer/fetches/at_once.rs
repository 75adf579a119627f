//! A blocking fetch that needs no op: whole keys of one owner on this machine, which its caller finds in the tables
//! in shared memory, claims, copies and checks.

use smallvec::SmallVec;

use crate::engine::Context;
use crate::error::Result;
use crate::id::{OfferId, PeerId};
use crate::layout::{Batch, SgList};
use crate::limits::SMALL_BYTES_MAX;
use crate::memory::View;
use crate::memory::copy::{self, STAGING_BYTES, Stores, with_staging};
use crate::peer::Shared;
use crate::peer::offers::Offers;
use crate::transfer::Claimed;
use crate::transport::clear_on_host;
use crate::wire::directory::WholeOffer;
use crate::wire::transport::Transport;

const _: () = assert!(SMALL_BYTES_MAX <= STAGING_BYTES);

/// How many keys ahead the index is brought into the cache.
const KEYS_AHEAD: usize = 4;

/// The version of each key.
type Versions = SmallVec<[u64; 1]>;
type SizedOffers = SmallVec<[(OfferId, u64); 1]>;

/// What a fetch that has needed no op has brought.
pub(crate) struct Fetched {
    pub versions: Versions,
    pub bytes: u64,
    pub transport: Transport,
}

pub(in crate::peer) enum Attempt {
    Landed(Fetched),
    /// It takes an op. If the views have been written, each of their bytes is the old one, an offered one, or zero.
    Missed {
        is_written: bool,
    },
}

/// What a fetch asks for. Its views have been checked as destinations.
#[derive(Clone, Copy)]
pub(in crate::peer) struct AtOnce<'a, K> {
    pub keys: &'a [K],
    pub views: &'a [View],
    pub version: Option<u64>,
    pub source: Option<PeerId>,
}

impl<K: AsRef<str>> AtOnce<'_, K> {
    /// The one owner of all keys, and each offer with its size.
    fn find(
        &self,
        offers: &Offers,
        versions: &mut Versions,
        mut find: impl FnMut(usize, &str) -> Option<WholeOffer>,
    ) -> Option<(PeerId, SizedOffers)> {
        let (mut owner, mut found_offers) = (self.source, SmallVec::with_capacity(self.keys.len()));
        for (position, (key, view)) in self.keys.iter().map(K::as_ref).zip(self.views).enumerate() {
            let (found, len_bytes) = (find(position, key)?, view.len_bytes());
            // An op reads a large view in the order of its memory.
            let is_plain = view.device().is_host()
                && view.readiness().outcome() == Some(Ok(()))
                && (len_bytes <= SMALL_BYTES_MAX || view.layout().memory_order().is_empty());
            let is_wanted = self.version.is_none_or(|version| version == found.version);
            if !(view.layout().is_whole(&found.spec) && is_plain && is_wanted)
                || *owner.get_or_insert(found.owner) != found.owner
                || offers.has_key(key)
            {
                return None;
            }
            versions.push(found.version);
            found_offers.push((found.offer, len_bytes));
        }
        Some((owner?, found_offers))
    }

    fn claim(&self, cx: &mut Context, offers: &Offers, versions: &mut Versions) -> Option<Claimed> {
        let (owner, found) = match self.source {
            Some(source) => {
                self.find(offers, versions, |_, key| WholeOffer::of(&cx.reader.find(source, key)?))
            }
            None => {
                let index = cx.session.index().filter(|_| !cx.ops.awaits_leader())?;
                self.find(offers, versions, |position, key| {
                    self.keys.get(position + KEYS_AHEAD).inspect(|later| index.warm(later.as_ref()));
                    index.find(key)
                })
            }
        }?;
        cx.reader.claim(owner, &found)
    }

    /// # Safety
    /// The targets are writable host memory, if the views are on the host.
    unsafe fn fetch_into(
        &self,
        shared: &Shared,
        targets: impl Iterator<Item = SgList> + Clone,
    ) -> Result<Attempt> {
        let (mut claimed, mut versions) = (None, Versions::with_capacity(self.keys.len()));
        shared.without_turn(|peer, cx| claimed = self.claim(cx, &peer.offers, &mut versions))?;
        let Some(claimed) = &mut claimed else { return Ok(Attempt::Missed { is_written: false }) };
        // SAFETY: the caller's contract, and a claim is only for views on the host.
        let copied = unsafe { claimed.copy(targets.clone(), &shared.connector.workers) };
        let (is_written, is_copied) = (copied.is_some(), copied == Some(true));
        let released =
            shared.without_turn(|_, cx| (cx.reader.release(claimed, is_copied), cx.reader.is_flushed()));
        let (has_stood, is_flushed) = released.unwrap_or((false, true));
        if is_written && !has_stood {
            let targets: Batch = targets.collect();
            // SAFETY: as for the copy.
            unsafe { clear_on_host(&targets, 0..targets.len()) };
        }
        if !is_flushed {
            let _ = shared.with_role(|_, _| ());
        }
        Ok(if is_copied && has_stood {
            Attempt::Landed(Fetched { versions, bytes: claimed.len_bytes, transport: claimed.transport })
        } else {
            Attempt::Missed { is_written }
        })
    }

    pub fn fetch(&self, shared: &Shared) -> Result<Attempt> {
        // SAFETY: the views are held, and have been found writable.
        unsafe { self.fetch_into(shared, self.views.iter().map(|view| view.layout().sg_list())) }
    }

    /// The version of one small key. It goes through a bounce buffer, so that `None` leaves the view as it was.
    pub fn try_fetch(&self, shared: &Shared) -> Result<Option<u64>> {
        let (view, len) = (&self.views[0], self.views[0].len_bytes());
        assert!(self.views.len() == 1 && len <= SMALL_BYTES_MAX);
        with_staging(|address| {
            let bounce = SgList::contiguous(address, len);
            // SAFETY: the staging buffer has room for a small key, and a copy of that size does not use it.
            let Attempt::Landed(Fetched { versions, .. }) =
                (unsafe { self.fetch_into(shared, [bounce.clone()].into_iter()) })?
            else {
                return Ok(None);
            };
            // SAFETY: the bounce buffer has been filled, and the view is writable and on the host.
            unsafe { copy::run(bounce.steps(0..len, &view.layout().sg_list(), 0), Stores::Cached) };
            Ok(Some(versions[0]))
        })
    }
}
