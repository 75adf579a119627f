//! Answers an ask: with its bytes if they are few and on the host, else with a grant for each piece.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{DESCRIPTION_BYTES_MAX, Granted, Piece, Route};
use crate::error::{Error, Result, ensure, error};
use crate::id::OfferId;
use crate::layout::{Batch, Selection, SgList};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::device::Readiness;
use crate::memory::{View, copy};
use crate::peer::engine::Engine;
use crate::peer::engine::reads::{INLINE_BYTES_MAX, LINK_READS_MAX};
use crate::progress::Traffic;
use crate::transport::device::DeviceSource;
use crate::wire::directory::Consumer;
use crate::wire::message::{Ask, Exposure, Grant, OfferBytes, ToReader, Transport};

impl Engine {
    pub(super) fn handle_ask(&mut self, token: u64, ask: Ask) -> Result<()> {
        let link = &self.inbound[&token];
        let reads: SmallVec<[_; 8]> = link
            .reads
            .keys()
            .chain(link.unready.keys())
            .chain(link.contenders.keys())
            .copied()
            .chain(self.parked_reads(token))
            .collect();
        let in_bounds =
            ask.pieces.len() <= MESSAGE_ITEMS_MAX && reads.len() < LINK_READS_MAX && ask.readers > 0;
        ensure!(
            in_bounds && !reads.contains(&ask.read),
            Io,
            "the reader asked for more than the protocol allows"
        );
        self.park_if_spilled(token, ask)
            .and_then(|ask| self.park_if_unready(token, ask))
            .and_then(|ask| self.park_if_contested(token, ask))
            .map_or(Ok(()), |ask| self.answer_ask(token, &ask, &FxHashMap::default()))
    }

    /// Only a lent offer can be asked for before the work on its stream has ended.
    fn park_if_unready(&mut self, token: u64, ask: Ask) -> Option<Ask> {
        let readiness =
            Readiness::of_all(ask.pieces.iter().filter_map(|piece| self.offers.lent_readiness(piece.0)));
        if readiness.outcome().is_some() {
            return Some(ask);
        }
        let read = ask.read;
        self.link_from(token).unready.insert(read, ask);
        readiness.when_ready(self.resumer(move |engine, _| {
            let ask = engine.inbound.get_mut(&token).and_then(|link| link.unready.remove(&read));
            if let Some(Err(error)) = ask.map(|ask| engine.answer_ask(token, &ask, &FxHashMap::default())) {
                engine.lose_reader(token, &error);
            }
        }));
        None
    }

    /// `failures` are the stored values that could not be loaded for it.
    pub(in crate::peer::engine) fn answer_ask(
        &mut self,
        token: u64,
        ask: &Ask,
        failures: &FxHashMap<OfferId, Error>,
    ) -> Result<()> {
        self.unflushed.insert(token);
        let link = self.link_from(token);
        let (consumer, transport) =
            (Consumer { reader: link.reader, op: Some(ask.op), readers: ask.readers }, link.transport);
        let leased = self.session.has_lease();
        let admit = |(offer, selection): &(OfferId, Selection)| {
            let view =
                failures.get(offer).cloned().map_or_else(|| self.admit(*offer, consumer, leased), Err)?;
            view.layout().select(selection).map(|sg_list| (view, sg_list))
        };
        let sg_lists: Vec<_> = ask.pieces.iter().map(admit).collect();
        let len_bytes =
            sg_lists.iter().flatten().map(|(_, sg_list)| sg_list.len()).fold(0, u64::saturating_add);
        ensure!(
            len_bytes <= if ask.inline { INLINE_BYTES_MAX } else { i64::MAX as u64 },
            Io,
            "the reader asked for {len_bytes} bytes in one read"
        );
        if ask.inline && sg_lists.iter().flatten().all(|(_, sg_list)| sg_list.device().is_host()) {
            self.count_sent(transport, len_bytes);
            self.deliver(token, ask, consumer, sg_lists);
            return Ok(());
        }

        let link = self.inbound.get_mut(&token).expect("just used");
        let (mut grants, mut pieces, mut served, mut views, mut routed, mut described) =
            (Vec::new(), Vec::new(), Batch::default(), Vec::new(), Vec::new(), 0);
        for ((index, &(offer, _)), sg_list) in (0..).zip(&ask.pieces).zip(sg_lists) {
            let (view, sg_list) = match sg_list {
                Ok(admitted) => admitted,
                Err(refusal) => {
                    grants.push(Grant::Refused(refusal));
                    continue;
                }
            };
            let (len_bytes, on_device) = (sg_list.len(), !sg_list.device().is_host());
            described += sg_list.description_bytes();
            let (route, grant) = if len_bytes > 0 && (on_device || ask.target_device.is_some()) {
                let loan = self
                    .offers
                    .get_mut(offer)
                    .filter(|_| on_device)
                    .map(|offer| offer.loan.get_or_insert_default());
                let _guards = [loan.cloned(), on_device.then(|| Arc::clone(&self.device_work))];
                let source = DeviceSource { index, view, sg_list, _guards };
                let (route, grant) = match described <= DESCRIPTION_BYTES_MAX {
                    true => link.route(&source, ask, &self.setup.settings),
                    false => (Route::Staged, Grant::Staged),
                };
                if let Grant::Exposed(exposure) = &grant
                    && let Exposure::Registered(_, table) = &**exposure
                {
                    described += table.description_bytes();
                }
                routed.push((route, source));
                (route, grant)
            } else if described <= DESCRIPTION_BYTES_MAX
                && let Some(exposure) =
                    link.end.expose(&view, &sg_list, ask.reaches_unmapped, &mut link.port.link)
            {
                (Route::Exposed, Grant::Exposed(Box::new(exposure)))
            } else {
                served.push(sg_list);
                views.push(view);
                (Route::Served(views.len() - 1), Grant::Served)
            };
            if matches!(grants.push_mut(grant), Grant::Refused(_)) {
                continue;
            }
            match &mut self.keeper {
                Some(keeper) => keeper.store.share(offer),
                None => {
                    let offer = self.offers.get_mut(offer).expect("just admitted");
                    offer.grants += 1;
                    offer.handoff.iter_mut().for_each(|handoff| handoff.begin_read(consumer));
                }
            }
            pieces.push(Piece { index, offer, len_bytes, route, refusal: None });
        }
        pieces.iter().for_each(|piece| self.count_sent(piece.transport(transport), piece.len_bytes));
        let link = self.link_from(token);
        if !pieces.is_empty() {
            link.reads.insert(ask.read, Granted { consumer, pieces });
        }
        if !views.is_empty() {
            // SAFETY: each piece lies in the view of an offer, and `recall` runs before an offer's view is
            // dropped; or in a stored value, which its grant keeps in place.
            unsafe { link.end.serve(ask.read, served, &views) }?;
        }
        link.hand_over(ask, routed);
        link.port.link.queue(&ToReader::Granted { read: ask.read, grants });
        self.pump(token, None)
    }

    pub(super) fn count_sent(&mut self, transport: Transport, len_bytes: u64) {
        let sent_bytes = &mut self.transport_stats(transport).sent_bytes;
        *sent_bytes = sent_bytes.saturating_add(len_bytes);
    }

    fn admit(&mut self, offer: OfferId, consumer: Consumer, leased: bool) -> Result<View> {
        if let Some(keeper) = &self.keeper {
            return keeper.listed_view(offer);
        }
        let offer = self
            .offers
            .get_mut(offer)
            .filter(|offer| !offer.is_closing())
            .ok_or_else(|| error!(NotFound, "it is no longer offered"))?;
        ensure!(
            leased || offer.lent,
            Unavailable,
            "it has lost the node, and grants nothing without a lease"
        );
        offer.handoff.iter().try_for_each(|handoff| handoff.admits(consumer))?;
        offer.view.readiness().outcome().unwrap_or_else(|| Err(error!(NotFound, "it is not offered yet")))?;
        Ok(offer.view.clone())
    }

    /// The reader may not use the answer, so it never holds a `send`.
    pub(super) fn handle_guess(&mut self, token: u64, key: &str, version: Option<u64>, len_bytes: u64) {
        let link = self.link_from(token);
        let (consumer, transport) = (Consumer { reader: link.reader, op: None, readers: 1 }, link.transport);
        let offer = self.offers.newest_published(key, version).filter(|_| len_bytes <= INLINE_BYTES_MAX);
        let sample = offer.and_then(|offer| {
            let view = self.admit(offer, consumer, self.session.has_lease()).ok()?;
            let (sg_list, mut bytes) = (view.layout().select(&Selection::All).ok()?, Vec::new());
            (sg_list.len() == len_bytes && sg_list.device().is_host()).then(|| {
                // SAFETY: the SG list is host memory of an offer that was admitted in this turn.
                unsafe { copy::append(&sg_list, &mut bytes) };
                self.count_sent(transport, len_bytes);
                OfferBytes { offer, bytes }
            })
        });
        self.tell_reader(token, &ToReader::SpeculativeAnswer(sample));
    }

    /// Answers a small read with its bytes. Copying under the engine's lock makes a check needless.
    fn deliver(&mut self, token: u64, ask: &Ask, consumer: Consumer, sg_lists: Vec<Result<(View, SgList)>>) {
        let (mut refused, mut bytes) = (Vec::new(), Vec::new());
        let transport = self.link_from(token).transport;
        for ((index, &(offer, _)), sg_list) in (0..).zip(&ask.pieces).zip(sg_lists) {
            match sg_list.and_then(|(view, sg_list)| {
                let link = self.link_from(token);
                if let Some(end) = link.end.shared_memory() {
                    end.share_segment(&view, &mut link.port.link);
                }
                self.pass(token, offer, consumer, Traffic::over(transport, sg_list.len())).map(|()| sg_list)
            }) {
                // SAFETY: the SG list lies in an offer or value that was admitted in this turn.
                Ok(sg_list) => unsafe { copy::append(&sg_list, &mut bytes) },
                Err(refusal) => refused.push((index, refusal)),
            }
        }
        self.link_from(token).port.link.queue(&ToReader::Verdict { read: ask.read, refused, bytes });
    }
}
