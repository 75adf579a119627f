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
use crate::wire::directory::{Contact, Found, OfferFlags, WholeOffer};
use crate::wire::transport::Transport;

const _: () = assert!(SMALL_BYTES_MAX <= STAGING_BYTES);

/// How many keys ahead the index is brought into the cache.
const KEYS_AHEAD: usize = 4;

/// The version of each key.
type Versions = SmallVec<[u64; 1]>;

/// What a fetch that has needed no op has brought.
pub(crate) struct Fetched {
    pub versions: Versions,
    pub bytes: u64,
    pub transport: Transport,
}

/// What the tables say of each key.
struct Answers {
    /// Each with its size.
    offers: SmallVec<[(OfferId, u64); 1]>,
    versions: Versions,
    epochs: SmallVec<[u64; 1]>,
}

/// A copy whose entries have changed meanwhile. They may only have moved, so an op asks the owner whether the offers
/// stand, or else it is [given up](AtOnce::give_up).
pub(in crate::peer) struct Unchecked {
    pub(super) claimed: Claimed,
    pub(super) owner: Contact,
    answers: Answers,
}

impl Unchecked {
    /// The answer that the key at this position was copied by.
    pub(super) fn found(&self, position: usize, view: &View) -> Found {
        let Answers { offers, versions, epochs } = &self.answers;
        let (version, epoch, offer) = (versions[position], epochs[position], offers[position].0);
        let (spec, flags) = (view.layout().footprint().spec, OfferFlags::default());
        WholeOffer { version, epoch, owner: self.owner.peer, offer, flags, spec }.into()
    }
}

pub(in crate::peer) enum Attempt {
    Landed(Fetched),
    Unchecked(Box<Unchecked>),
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
    /// The one owner of all keys, and its offers.
    fn find(
        &self,
        offers: &Offers,
        mut find: impl FnMut(usize, &str) -> Option<WholeOffer>,
    ) -> Option<(PeerId, Answers)> {
        let (mut owner, len) = (self.source, self.keys.len());
        let [versions, epochs] = [len; 2].map(SmallVec::with_capacity);
        let mut answers = Answers { offers: SmallVec::with_capacity(len), versions, epochs };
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
            answers.offers.push((found.offer, len_bytes));
            answers.versions.push(found.version);
            answers.epochs.push(found.epoch);
        }
        Some((owner?, answers))
    }

    fn claim(&self, cx: &mut Context, offers: &Offers) -> Option<(Claimed, Answers)> {
        let (owner, answers) = match self.source {
            Some(source) => self.find(offers, |_, key| WholeOffer::of(&cx.reader.find(source, key)?)),
            None => {
                let index = cx.session.index().filter(|_| !cx.ops.awaits_leader())?;
                self.find(offers, |position, key| {
                    self.keys.get(position + KEYS_AHEAD).inspect(|later| index.warm(later.as_ref()));
                    index.find(key)
                })
            }
        }?;
        Some((cx.reader.claim(owner, &answers.offers)?, answers))
    }

    /// # Safety
    /// The targets are writable host memory, if the views are on the host.
    unsafe fn fetch_into(
        &self,
        shared: &Shared,
        targets: impl Iterator<Item = SgList> + Clone,
    ) -> Result<Attempt> {
        let claim = shared.without_turn(|peer, cx| self.claim(cx, &peer.offers))?;
        let Some((mut claimed, answers)) = claim else { return Ok(Attempt::Missed { is_written: false }) };
        // SAFETY: the caller's contract, and a claim is only for views on the host.
        let copied = unsafe { claimed.copy(targets.clone(), &shared.connector.workers) };
        let check = |_: &_, cx: &mut Context| match cx.reader.stands(&claimed) {
            true => {
                cx.reader.release(&claimed, true);
                Ok(cx.reader.is_flushed())
            }
            false => Err(cx.reader.contact_of(claimed.owner).cloned()),
        };
        let checked = if copied == Some(true) { shared.without_turn(check).ok() } else { None };
        Ok(match checked {
            Some(Ok(is_flushed)) => {
                if !is_flushed {
                    let _ = shared.with_role(|_, _| ());
                }
                let Claimed { len_bytes: bytes, transport, .. } = claimed;
                Attempt::Landed(Fetched { versions: answers.versions, bytes, transport })
            }
            Some(Err(Some(owner))) => Attempt::Unchecked(Box::new(Unchecked { claimed, owner, answers })),
            _ => {
                // SAFETY: as for the copy.
                unsafe { undo(shared, &claimed, targets.filter(|_| copied.is_some())) };
                Attempt::Missed { is_written: copied.is_some() }
            }
        })
    }

    fn targets(&self) -> impl Iterator<Item = SgList> + Clone {
        self.views.iter().map(|view| view.layout().sg_list())
    }

    pub fn fetch(&self, shared: &Shared) -> Result<Attempt> {
        // SAFETY: the views are held, and have been found writable.
        unsafe { self.fetch_into(shared, self.targets()) }
    }

    /// Clears the views of its own [`Self::fetch`], for which no op could be started.
    pub fn give_up(&self, shared: &Shared, unchecked: &Unchecked) {
        // SAFETY: the views are held, and that call has copied into them.
        unsafe { undo(shared, &unchecked.claimed, self.targets()) };
    }

    /// The version of one small key. It goes through a bounce buffer, so that `None` leaves the view as it was.
    pub fn try_fetch(&self, shared: &Shared) -> Result<Option<u64>> {
        let (view, len) = (&self.views[0], self.views[0].len_bytes());
        assert!(self.views.len() == 1 && len <= SMALL_BYTES_MAX);
        with_staging(|address| {
            let bounce = SgList::contiguous(address, len);
            // SAFETY: the staging buffer has room for a small key, and a copy of that size does not use it.
            let versions = match unsafe { self.fetch_into(shared, [bounce.clone()].into_iter()) }? {
                Attempt::Landed(fetched) => fetched.versions,
                Attempt::Unchecked(unchecked) => {
                    return shared
                        .with_role(|_, cx| cx.reader.release(&unchecked.claimed, false))
                        .map(|()| None);
                }
                Attempt::Missed { .. } => return Ok(None),
            };
            // SAFETY: the bounce buffer has been filled, and the view is writable and on the host.
            unsafe { copy::run(bounce.steps(0..len, &view.layout().sg_list(), 0), Stores::Cached) };
            Ok(Some(versions[0]))
        })
    }
}

/// Ends a claim that has failed, and clears what it may have written.
///
/// # Safety
/// That is writable host memory.
unsafe fn undo(shared: &Shared, claimed: &Claimed, written: impl Iterator<Item = SgList>) {
    let _ = shared.with_role(|_, cx| cx.reader.release(claimed, false));
    let written: Batch = written.collect();
    // SAFETY: the caller's contract.
    unsafe { clear_on_host(&written, 0..written.len()) };
}
