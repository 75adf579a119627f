//! A peer's offers as an [`OfferSource`]: who may read them, what a read of a `send` takes, and the answers to
//! readers that ask for a key.

use std::collections::hash_map::Entry;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Offers;
use super::choice::{self, Choice};
use super::waiters::{Requester, Wants};
use crate::directory::SkipReach;
use crate::engine::Context;
use crate::error::{Error, Result, ensure, error};
use crate::id::{Key, OfferId, OpId, PeerId, ReadId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::device::Readiness;
use crate::progress::Traffic;
use crate::transfer::{
    Admitted, Asker, LinkId, OfferSource, Permitted, Remote, Schedule, SourceAnswer, revoked,
};
use crate::transport::Words;
use crate::wire::direct::{DirectAnswer, DirectRequest};
use crate::wire::directory::{Consumer, Keys, Located, Want};
use crate::wire::message::{Ask, OfferName, ToOwner};

/// The sends that the reader of one link has consumed and not yet reported on, each with its fetch.
pub(super) struct Unreported {
    pub reader: PeerId,
    pub sends: FxHashSet<(OfferId, OpId)>,
}

fn no_lease() -> Error {
    error!(Unavailable, "it has lost the node, and grants nothing without a lease")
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

    fn handle_request(&mut self, Remote { link, reader, .. }: Remote, request: DirectRequest) -> Result<()> {
        request.check()?;
        self.0.is_a_source = true;
        match request {
            DirectRequest::Resolve { op, readers, implied, wants } => {
                let consumer = Consumer { reader, op: Some(op), readers };
                self.0.waiters.add(Requester { link, op, consumer, implied }, wants);
            }
            DirectRequest::Settle { op, is_cancelled: true } => self.0.waiters.forget(link, Some(op)),
            DirectRequest::Settle { op, is_cancelled: false } => self.0.waiters.settle(link, op),
            DirectRequest::Skip { keys: Keys { op, first, keys, version }, consumer, read, wait } => {
                let consumer = Consumer { reader, ..consumer };
                let refusal =
                    |(index, key)| Some((index, self.skip(key, version, consumer, &read, wait).err()?));
                let failures = (first..).zip(keys.iter()).filter_map(refusal).collect();
                let answer = DirectAnswer::Skipped { op, first, count: keys.len() as u32, failures };
                self.0.answers.extend(consumer.op.is_none().then_some(SourceAnswer {
                    link,
                    answer,
                    implied: None,
                }));
            }
        }
        Ok(())
    }

    /// Counts a reader at the sends of a key's newest version that has any, or else at those to come.
    fn skip(
        &mut self,
        key: &str,
        version: Option<u64>,
        consumer: Consumer,
        read: &[Located],
        wait: Duration,
    ) -> Result<()> {
        let (Self(offers, cx), mut reach) = (self, SkipReach::new(version, read));
        let owner = cx.connector.peer();
        let standing =
            offers.map.of_key(key, version).rev().filter(|(_, offer)| offer.is_visible() && offer.stands());
        let reached = standing.filter(|(id, offer)| reach.extend(offer.version, offer.locate(owner, *id)));
        for id in reached.map(|(id, _)| id).collect::<Vec<_>>() {
            offers.count_skip(cx, id, consumer)?;
        }
        offers.skips.expire(cx.now);
        let Some(wait) = reach.pending_for(wait) else { return Ok(()) };
        offers.skips.insert(key.into(), consumer, reach, cx.deadline(wait))
    }

    /// `None` if the key is to wait.
    fn choose(&self, want: &Want, consumer: Consumer) -> Option<Result<Choice>> {
        let (map, owner) = (&self.0.map, self.1.connector.peer());
        let needs_lease = |choice: &Choice| choice.found.sources.iter().any(|source| !source.flags.unlisted);
        #[cfg(test)]
        let needs_lease = |choice: &Choice| {
            use crate::testing::planted::Bug;
            (needs_lease(choice) || Bug::UnlistedNeedsLease.is_planted())
                && !Bug::SourceWithoutLease.is_planted()
        };
        match choice::choose(map, owner, want, consumer) {
            Ok(Some(choice)) if needs_lease(&choice) && !self.1.session.has_lease() => Some(Err(no_lease())),
            Ok(None) if want.wait.is_zero() => Some(Err(choice::absence(map, owner, want))),
            chosen => chosen.transpose(),
        }
    }

    /// Answers the keys that it can, and parks the others.
    fn resolve(&mut self, requester: Requester, wants: Wants) -> Option<SourceAnswer> {
        let Requester { link, op, consumer, implied } = requester;
        let (mut answers, mut pieces, mut first, mut len_bytes) =
            (Vec::with_capacity(wants.len()), Vec::with_capacity(wants.len()), None, 0u64);
        for (position, want) in wants {
            let index = want.index;
            match self.choose(&want, consumer) {
                Some(Ok(choice)) => {
                    if !choice.found.sources[0].flags.sent {
                        self.0.share_answer(self.1, &want.key);
                    }
                    first.get_or_insert(position);
                    len_bytes = len_bytes.saturating_add(choice.len_bytes);
                    pieces.extend(choice.pieces);
                    answers.push((index, Ok(choice.found)));
                }
                Some(Err(error)) => answers.push((index, Err(error))),
                None => answers.extend(
                    self.0.waiters.park(requester, position, want).err().map(|error| (index, Err(error))),
                ),
            }
        }
        #[cfg(test)]
        let first = first
            .map(|first| if crate::testing::planted::Bug::SharedReadId.is_planted() { 0 } else { first });
        let implied =
            implied.zip(first).filter(|_| pieces.len() <= MESSAGE_ITEMS_MAX).map(|(implied, first)| Ask {
                read: ReadId(implied.first_read.0.wrapping_add(first)),
                op,
                readers: consumer.readers,
                inline: true,
                len_bytes,
                reaches_unmapped: implied.reaches_unmapped,
                target_device: None,
                pieces,
            });
        (!answers.is_empty()).then(|| SourceAnswer {
            link,
            answer: DirectAnswer::Resolved { op, answers, read: None },
            implied,
        })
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
        #[cfg(test)]
        let has_lease = has_lease
            || (self.0.is_a_source && crate::testing::planted::Bug::SourceWithoutLease.is_planted());
        offers.map(move |id| {
            let offer = self.0.map.get(id).filter(|offer| !offer.is_closing());
            let offer = offer.ok_or_else(|| error!(NotFound, "it is no longer offered"))?;
            if offer.is_announced() && !has_lease {
                return Err(no_lease());
            }
            // A new leader gives a lease before it knows what has been deleted.
            ensure!(
                !offer.is_unconfirmed(),
                Unavailable,
                "its node has restarted, and has yet to list it again"
            );
            if asker.shares_memory {
                self.0.map.restore(id, offer);
            }
            let offer = self.0.map.get_mut(id).expect("just found");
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

    fn vouches_for(&self, id: OfferId) -> bool {
        self.0.map.get(id).is_some()
    }

    fn end_holds(&mut self, offers: &[OfferId]) {
        for &id in offers {
            if let Some(offer) = self.0.map.get_mut(id) {
                offer.is_held = false;
            }
        }
        self.0.review(self.1, offers);
    }

    /// A frozen owner's NICs go on serving, so never an offer that needs a lease.
    fn permit(&mut self, id: OfferId, words: &Words) -> Option<Permitted> {
        let offer = self.0.map.get(id).filter(|offer| offer.flags.unlisted && !offer.flags.sent)?;
        let found = choice::fixed_answer(&self.0.map, self.1.connector.peer(), &offer.key);
        let found = found.filter(|found| found.sources[0].offer == id)?;
        let (_, word) = match self.0.words.entry(Key::clone(&offer.key)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert((id, words.take(&offer.view)?)),
        };
        Some(Permitted { key: Key::clone(&offer.key), found, view: offer.view.clone(), word: word.value() })
    }

    fn take_recalled(&mut self) -> Vec<OfferId> {
        std::mem::take(&mut self.0.recalled)
    }

    fn poll_answer(&mut self) -> Option<SourceAnswer> {
        while let Some((requester, wants)) = self.0.waiters.pop_due() {
            if let Some(answer) = self.resolve(requester, wants) {
                return Some(answer);
            }
        }
        self.0.answers.pop_front()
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

    fn handle_message(&mut self, from @ Remote { link, reader, .. }: Remote, message: ToOwner) -> Result<()> {
        let (op, offers, result) = match message {
            ToOwner::Report { op, offers, result } => (op, offers, result),
            ToOwner::Direct(request) => return self.handle_request(from, request),
            _ => return Err(error!(Io, "it took this peer for a store")),
        };
        let Some(Unreported { sends, .. }) = self.0.unreported.get_mut(&link) else { return Ok(()) };
        let sends = offers.into_iter().filter_map(|offer| sends.take(&(offer, op))).collect();
        let result = result.map_err(|error| error.context(format_args!("its reader, peer {reader}, failed")));
        self.report(reader, sends, &result);
        Ok(())
    }

    fn handle_lost(&mut self, Remote { link, reader, .. }: Remote, cause: &Error) -> bool {
        self.0.waiters.forget(link, None);
        let sends: Vec<_> = self.0.unreported.remove(&link).into_iter().flat_map(|owed| owed.sends).collect();
        let owed = !sends.is_empty();
        let lost = error!(PeerLost, "its reader, peer {reader}, was lost before it had confirmed: {cause}");
        self.report(reader, sends, &Err(lost));
        owed
    }
}
