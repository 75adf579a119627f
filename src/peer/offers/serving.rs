//! A peer's offers as an [`OfferSource`]: who may read them, and what a read of a `send` takes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Offers;
use crate::engine::Context;
use crate::error::{Error, Result, ensure, error};
use crate::id::{OfferId, OpId, PeerId};
use crate::memory::device::Readiness;
use crate::progress::Traffic;
use crate::transfer::{Admitted, Asker, LinkId, OfferSource, Remote, Schedule, revoked};
use crate::wire::directory::Consumer;
use crate::wire::message::{Ask, OfferName, ToOwner};

/// The sends that the reader of one link has consumed and not yet reported on, each with its fetch.
pub(super) struct Unreported {
    pub reader: PeerId,
    pub sends: FxHashSet<(OfferId, OpId)>,
}

pub(super) struct Serving<'a>(pub &'a mut Offers, pub &'a mut Context);

impl Serving<'_> {
    fn report(&mut self, reader: PeerId, sends: Vec<(OfferId, OpId)>, result: &Result<()>) {
        for &(offer, op) in &sends {
            if let Some(handoff) = self.0.map.handoff(offer) {
                handoff.report(reader, op, result.clone());
            }
        }
        self.0.review(self.1, &sends.iter().map(|send| send.0).collect::<Vec<_>>());
    }
}

impl OfferSource for Serving<'_> {
    fn schedule(&mut self, asker: Asker, ask: &mut Ask, _: &mut Vec<u32>) -> Schedule {
        // Only a lent offer can be asked for before the work on its stream has ended.
        if self.0.has_lent_device_memory {
            let offers = ask.pieces.iter().filter_map(|piece| self.0.map.get(piece.0));
            let readiness = Readiness::of_all(offers.map(|offer| offer.view.readiness()));
            if readiness.outcome().is_none() {
                return Schedule::After(readiness);
            }
        }
        // While others are reading for all the free places of a `send`, this reader would most likely lose, and have
        // overwritten its destination for nothing. Bytes that ride in the answer have been checked before they land.
        let is_contested = ask.pieces.iter().any(|&(id, _)| {
            let offer = self.0.map.get_mut(id).filter(|offer| !(ask.inline && offer.view.device().is_host()));
            let handoff = offer.and_then(|offer| offer.handoff.as_mut());
            handoff.is_some_and(|handoff| handoff.makes_wait(asker.consumer))
        });
        if is_contested { Schedule::InTurn } else { Schedule::Now }
    }

    fn admit(
        &mut self,
        asker: Asker,
        offers: impl Iterator<Item = OfferId>,
    ) -> impl Iterator<Item = Result<Admitted>> {
        let has_lease = self.1.session.has_lease();
        offers.map(move |id| {
            let offer = self.0.map.get_mut(id).filter(|offer| !offer.is_closing());
            let offer = offer.ok_or_else(|| error!(NotFound, "it is no longer offered"))?;
            let may_grant = has_lease || offer.is_lent();
            ensure!(may_grant, Unavailable, "it has lost the node, and grants nothing without a lease");
            if let Some(handoff) = &offer.handoff {
                handoff.admits(asker.consumer)?;
            }
            let readiness = offer.view.readiness().outcome();
            readiness.ok_or_else(|| error!(NotFound, "it is not offered yet"))??;
            let guard = (!offer.view.device().is_host()).then(|| offer.guard.get_or_insert_default().clone());
            Ok(Admitted { view: offer.view.clone(), guard })
        })
    }

    fn begin_grant(&mut self, id: OfferId, consumer: Consumer) {
        let offer = self.0.map.get_mut(id).expect("just admitted");
        offer.grants += 1;
        if let Some(handoff) = &mut offer.handoff {
            handoff.begin_read(consumer);
        }
    }

    fn check(&mut self, Asker { link, consumer, .. }: Asker, id: OfferId, traffic: Traffic) -> Result<()> {
        let offer = self.0.map.get_mut(id).ok_or_else(revoked)?;
        if let (Some(handoff), Some(op)) = (&mut offer.handoff, consumer.op) {
            handoff.consume(consumer)?;
            handoff.traffic.add(traffic);
            let unreported = Unreported { reader: consumer.reader, sends: FxHashSet::default() };
            self.0.unreported.entry(link).or_insert(unreported).sends.insert((id, op));
        }
        Ok(())
    }

    fn end_grants(&mut self, offers: &[OfferId], consumer: Consumer) -> bool {
        let mut is_awaited = false;
        for &id in offers {
            if let Some(offer) = self.0.map.get_mut(id) {
                offer.grants -= 1;
                is_awaited |= offer.handoff.as_mut().is_some_and(|handoff| handoff.end_read(consumer));
            }
        }
        self.0.review(self.1, offers);
        is_awaited
    }

    fn take_revoked(&mut self) -> FxHashMap<OfferId, Error> {
        std::mem::take(&mut self.0.revoked)
    }

    /// A reader is waited for only while it owes a report, or holds up a `withdraw`.
    fn waits_for(&mut self, link: LinkId, mut granted: impl Iterator<Item = OfferId>) -> bool {
        let Offers { map, unreported, .. } = self.0;
        let owes_report = unreported.get_mut(&link).is_some_and(|Unreported { sends, .. }| {
            sends.retain(|send| map.get(send.0).is_some());
            !sends.is_empty()
        });
        owes_report || granted.any(|id| map.get(id).is_some_and(|offer| offer.is_closing()))
    }

    /// Never a `send`, which reading would consume.
    fn find(&self, OfferName { key, version }: &OfferName) -> Option<OfferId> {
        self.0.map.of_key(key, *version).next_back().filter(|(_, offer)| !offer.flags.sent).map(|(id, _)| id)
    }

    fn handle_message(&mut self, Remote { link, reader, .. }: Remote, message: ToOwner) -> Result<()> {
        let ToOwner::Report { op, offers, result } = message else {
            return Err(error!(Io, "it took this peer for a store"));
        };
        let Some(Unreported { sends, .. }) = self.0.unreported.get_mut(&link) else { return Ok(()) };
        let sends = offers.into_iter().filter_map(|offer| sends.take(&(offer, op))).collect();
        let result = result.map_err(|error| error.context(format_args!("its reader, peer {reader}, failed")));
        self.report(reader, sends, &result);
        Ok(())
    }

    fn handle_lost(&mut self, Remote { link, reader, .. }: Remote, cause: &Error) -> bool {
        let sends: Vec<_> = self.0.unreported.remove(&link).into_iter().flat_map(|owed| owed.sends).collect();
        let owed = !sends.is_empty();
        let lost = error!(PeerLost, "its reader, peer {reader}, was lost before it had confirmed: {cause}");
        self.report(reader, sends, &Err(lost));
        owed
    }
}
