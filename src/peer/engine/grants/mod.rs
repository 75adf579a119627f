//! The owner's side of a link: granting reads, and judging them when they have landed.
//!
//! A read is good if its offer still exists when the reader's check arrives. The check is sent after
//! the last byte, and offer ids are never reused, so the memory was unchanged throughout.

mod answer;
mod turns;

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Engine;
use super::channels::Channels;
use super::outflow::Outflow;
use crate::error::{Error, Result, ensure, error};
use crate::id::{OfferId, OpId, PeerId, ReadId};
use crate::limits::{FRAME_BYTES_MAX, MESSAGE_ITEMS_MAX};
use crate::link::Port;
use crate::peer::setup::Opened;
use crate::progress::Silence;
use crate::progress::Traffic;
use crate::transport::OwnerEnd;
use crate::transport::device::DeviceOwnerEnd;
use crate::wire::directory::Consumer;
use crate::wire::message::{Ask, ToOwner, ToReader, Transport};

/// Block lists in one answer. Pieces beyond this are served, which needs none.
const DESCRIPTION_BYTES_MAX: usize = FRAME_BYTES_MAX / 2;

/// How a granted piece travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Exposed,
    /// With its position among the pieces that the host channel serves.
    Served(usize),
    Staged,
    Device(Transport),
}

struct Piece {
    index: u32,
    offer: OfferId,
    len_bytes: u64,
    route: Route,
    /// Why its offer has ended.
    refusal: Option<Error>,
}

impl Piece {
    fn transport(&self, host: Transport) -> Transport {
        if let Route::Device(transport) = self.route { transport } else { host }
    }
}

struct Granted {
    consumer: Consumer,
    pieces: Vec<Piece>,
}

/// A link from a reader.
pub(super) struct Inbound {
    // It drops first, so that the channel has let go of the memory before the reader sees the link close.
    pub end: Box<dyn OwnerEnd>,
    pub channels: Channels<dyn DeviceOwnerEnd>,
    pub outflow: Outflow,
    pub port: Port,
    reader: PeerId,
    transport: Transport,
    reads: FxHashMap<ReadId, Granted>,
    /// Reads of lent offers whose streams still have work.
    unready: FxHashMap<ReadId, Ask>,
    contenders: FxHashMap<ReadId, turns::Contender>,
    /// Sends that this reader has consumed and not yet reported on.
    claims: FxHashSet<(OfferId, OpId)>,
    silence: Silence,
}

impl Engine {
    pub(super) fn handle_accepted(
        &mut self,
        reader: PeerId,
        Opened { link, transport, end }: Opened<dyn OwnerEnd>,
    ) {
        let token = self.next_id();
        match Port::new(link, &self.poller, token, true) {
            Ok(port) => {
                let (outflow, reads, unready, contenders, claims, silence) = Default::default();
                let channels = Channels::new(token, reader, &self.mailbox, &self.setup.device_queues, None);
                self.inbound.insert(
                    token,
                    Inbound {
                        end,
                        channels,
                        outflow,
                        port,
                        reader,
                        transport,
                        reads,
                        unready,
                        contenders,
                        claims,
                        silence,
                    },
                );
                self.serve_inbound(token);
            }
            Err(error) => tracing::warn!(peer = %reader, %error, "cannot take a reader's link"),
        }
    }

    /// Each offer that is being read, or whose reader has yet to report, with that reader.
    pub(super) fn readers_in_flight(&self) -> impl Iterator<Item = (OfferId, PeerId)> {
        self.inbound.values().flat_map(|link| {
            let granted = link.reads.values().flat_map(|read| &read.pieces).map(|piece| piece.offer);
            granted.chain(link.claims.iter().map(|claim| claim.0)).map(|offer| (offer, link.reader))
        })
    }

    pub(super) fn link_from(&mut self, token: u64) -> &mut Inbound {
        self.inbound.get_mut(&token).expect("a link is dropped only between its messages")
    }

    /// Sends a message if the link is open.
    pub(super) fn tell_reader(&mut self, token: u64, message: &ToReader) {
        if let Some(link) = self.inbound.get_mut(&token) {
            link.port.link.queue(message);
            self.unflushed.insert(token);
        }
    }

    /// Handles all that has arrived on a link.
    pub(super) fn drain_inbound(&mut self, token: u64) {
        while self
            .inbound
            .get_mut(&token)
            .is_some_and(|link| !link.port.is_paused() && link.port.link.fill() == Ok(true))
        {
            if let Err(error) = self.take_messages(token) {
                self.lose_reader(token, &error);
            }
        }
    }

    pub(super) fn serve_inbound(&mut self, token: u64) {
        if self.inbound.contains_key(&token)
            && let Err(error) = self.read_inbound(token)
        {
            self.lose_reader(token, &error);
        }
    }

    fn read_inbound(&mut self, token: u64) -> Result<()> {
        self.unflushed.insert(token);
        let link = self.link_from(token);
        if link.port.fill()? {
            link.silence.reset();
        }
        self.take_messages(token)
    }

    /// A short request can have a long answer, so it stops while the reader is behind; `flush_inbound` goes on.
    fn take_messages(&mut self, token: u64) -> Result<()> {
        while let Some(message) = self.link_from(token).port.take()? {
            match message {
                ToOwner::Ask(ask) => self.handle_ask(token, ask)?,
                ToOwner::SpeculativeRead { key, version, len_bytes } => {
                    self.handle_guess(token, &key, version, len_bytes)
                }
                ToOwner::Check { read, failed, fallback } => {
                    ensure!(
                        failed.len() <= MESSAGE_ITEMS_MAX,
                        Io,
                        "the reader checked more pieces than a read has"
                    );
                    self.handle_check(token, read, &failed, fallback);
                }
                ToOwner::Abandon { read } => {
                    self.unpark(token, Some(read));
                    self.link_from(token).unready.remove(&read);
                    self.link_from(token).contenders.remove(&read);
                    let offers = self
                        .end_read(token, read)
                        .iter()
                        .flat_map(|read| &read.pieces)
                        .map(|piece| piece.offer)
                        .collect::<Vec<_>>();
                    self.review(&offers);
                }
                ToOwner::Report { op, offers, result } => {
                    let link = self.link_from(token);
                    let (reader, claims) = (
                        link.reader,
                        offers.into_iter().filter_map(|offer| link.claims.take(&(offer, op))).collect(),
                    );
                    self.report(
                        reader,
                        claims,
                        result.map_err(|error| {
                            error.context(format_args!("its reader, peer {reader}, failed"))
                        }),
                    );
                }
                ToOwner::Ping => self.link_from(token).port.link.queue(&ToReader::Pong),
                ToOwner::Pong => {}
                ToOwner::Taken { chunk } => self.handle_taken(token, chunk)?,
                ToOwner::Device { transport, message } => {
                    let link = self.inbound.get_mut(&token).expect("the note came over it");
                    link.channels.end(transport, &self.setup.settings)?.handle_control(&message)?
                }
                ToOwner::Store(request) => {
                    let transport = self.link_from(token).transport;
                    self.handle_store_request(token, transport, request)?;
                }
            }
        }
        Ok(())
    }

    /// The check of one piece. On a `send`, passing it takes a place.
    fn pass(&mut self, token: u64, id: OfferId, consumer: Consumer, traffic: Traffic) -> Result<()> {
        if let Some(keeper) = &mut self.keeper {
            // A stored value cannot change under a grant. Being read makes it the most recently used.
            if keeper.store.acquire(id) {
                keeper.store.release(id);
            }
            return Ok(());
        }
        let offer = self.offers.get_mut(id).ok_or_else(revoked)?;
        if let (Some(handoff), Some(link), Some(op)) =
            (&mut offer.handoff, self.inbound.get_mut(&token), consumer.op)
        {
            handoff.consume(consumer)?;
            handoff.traffic.add(traffic);
            link.claims.insert((id, op));
        }
        Ok(())
    }

    fn handle_check(&mut self, token: u64, read: ReadId, failed: &[u32], fallback: bool) {
        // An unknown read has had `Revoked` as its answer.
        let Some(Granted { consumer, pieces }) = self.end_read(token, read) else { return };
        let mut transport = self.link_from(token).transport;
        if let Some(fallback) = transport.fallback().filter(|_| fallback)
            && self.setup.settings.transport.transports.contains(fallback)
        {
            let len_bytes = pieces
                .iter()
                .filter(|piece| piece.transport(transport) == transport)
                .map(|piece| piece.len_bytes)
                .sum();
            let counted = &mut self.transport_stats(transport).sent_bytes;
            *counted = counted.saturating_sub(len_bytes);
            transport = fallback;
            self.count_sent(transport, len_bytes);
        }
        // A piece may have failed because its memory was freed after a withdrawal, so the refusal comes first.
        let mut judge = |piece: &Piece| match &piece.refusal {
            None if !failed.contains(&piece.index) => self
                .pass(
                    token,
                    piece.offer,
                    consumer,
                    Traffic::over(piece.transport(transport), piece.len_bytes),
                )
                .err(),
            refusal => refusal.clone(),
        };
        let refused = pieces.iter().filter_map(|piece| Some((piece.index, judge(piece)?))).collect();
        self.link_from(token).port.link.queue(&ToReader::Verdict { read, refused, bytes: Vec::new() });
        self.review(&pieces.iter().map(|piece| piece.offer).collect::<Vec<_>>());
    }

    /// Takes back the grants of a read. The caller reviews their offers.
    fn end_read(&mut self, token: u64, read: ReadId) -> Option<Granted> {
        let link = self.link_from(token);
        let granted = link.reads.remove(&read)?;
        if link.release(read) {
            self.pump_later(token);
        }
        let mut is_awaited = false;
        for piece in &granted.pieces {
            if let Some(keeper) = &mut self.keeper {
                keeper.store.release(piece.offer);
            } else if let Some(offer) = self.offers.get_mut(piece.offer) {
                offer.grants -= 1;
                is_awaited |=
                    offer.handoff.as_mut().is_some_and(|handoff| handoff.end_read(granted.consumer));
            }
        }
        if is_awaited {
            self.review_contenders();
        }
        Some(granted)
    }

    /// Stops sending the pieces of these offers, and cuts short the reads that have no other.
    pub(super) fn recall(&mut self, refusals: &FxHashMap<OfferId, Error>) {
        let mut crowded = Vec::new();
        for (&token, link) in &mut self.inbound {
            let mut reads = std::mem::take(&mut link.reads);
            reads.retain(|&read, granted| {
                for piece in &mut granted.pieces {
                    let Some(refusal) = refusals.get(&piece.offer) else { continue };
                    piece.refusal = Some(refusal.clone());
                    link.recall(read, piece.index, piece.route, refusal);
                }
                let refused = granted.pieces.iter().map(|piece| Some((piece.index, piece.refusal.clone()?)));
                let Some(refused) = refused.collect() else { return true };
                crowded.extend(link.release(read).then_some(token));
                link.port.link.queue(&ToReader::Revoked { read, refused });
                self.unflushed.insert(token);
                false
            });
            link.reads = reads;
        }
        crowded.into_iter().for_each(|token| self.pump_later(token));
        if self.inbound.values().any(|link| !link.contenders.is_empty()) {
            self.review_contenders();
        }
    }

    fn report(&mut self, reader: PeerId, claims: Vec<(OfferId, OpId)>, result: Result<()>) {
        for &(offer, op) in &claims {
            if let Some(handoff) = self.offers.get_mut(offer).and_then(|offer| offer.handoff.as_mut()) {
                handoff.report(reader, op, result.clone());
            }
        }
        self.review(&claims.iter().map(|claim| claim.0).collect::<Vec<_>>());
    }

    pub(super) fn flush_inbound(&mut self, token: u64) {
        let Some(Inbound { port, .. }) = self.inbound.get_mut(&token) else { return };
        let was_paused = port.is_paused();
        let Err(error) = port.flush() else {
            if was_paused && !port.is_paused() {
                self.unflushed.insert(token);
                self.take_messages(token).unwrap_or_else(|error| self.lose_reader(token, &error));
            }
            return;
        };
        // A reader that has gone may have reported first.
        self.drain_inbound(token);
        if self.inbound.contains_key(&token) {
            self.lose_reader(token, &error);
        }
    }

    /// A reader is waited for only while it owes a report, or holds up a `withdraw`, a stored value or a device.
    pub(super) fn tick_inbound(&mut self, period: Duration) {
        let (limit, mut frozen) = (self.stall_timeout(), Vec::new());
        for (&token, link) in &mut self.inbound {
            if let Some(end) = link.end.shared_memory() {
                end.unshare_freed(&mut link.port.link);
            }
            link.claims.retain(|&(offer, _)| self.offers.contains(offer));
            let mut pieces = link.reads.values().flat_map(|read| &read.pieces);
            let holds_up = pieces.any(|piece| {
                self.keeper.is_some()
                    || self.offers.is_closing(piece.offer)
                    || matches!(piece.route, Route::Staged | Route::Device(_))
            });
            if link.outflow.is_stuck(period, limit) {
                frozen.push((token, error!(Device, "the device has finished no copy for {limit:?}")));
            } else if link.claims.is_empty() && !holds_up {
                link.silence.reset();
            } else if link.silence.outlasts(period, limit) {
                frozen.push((token, error!(PeerLost, "it has been silent for {limit:?}")));
            } else {
                link.port.link.queue(&ToReader::Ping);
            }
            self.unflushed.extend((link.port.link.unsent_bytes() > 0).then_some(token));
        }
        frozen.into_iter().for_each(|(token, cause)| self.lose_reader(token, &cause));
        self.tick_contenders(period);
    }

    pub(super) fn lose_reader(&mut self, token: u64, cause: &Error) {
        if self.keeper.is_some() {
            self.unpark(token, None);
            self.abandon_reservations(token, None);
        }
        let reads: Vec<_> = self.link_from(token).reads.keys().copied().collect();
        let offers: Vec<_> = reads
            .into_iter()
            .filter_map(|read| self.end_read(token, read))
            .flat_map(|read| read.pieces)
            .map(|piece| piece.offer)
            .collect();
        let Inbound { reader, claims, .. } = self.inbound.remove(&token).expect("just used");
        if offers.is_empty() && claims.is_empty() {
            tracing::debug!(peer = %reader, %cause, "a reader left");
        } else {
            tracing::warn!(peer = %reader, %cause, "lost a reader");
        }
        self.report(
            reader,
            claims.into_iter().collect(),
            Err(error!(PeerLost, "its reader, peer {reader}, was lost before it had confirmed: {cause}")),
        );
        self.review(&offers);
    }
}

pub(super) fn revoked() -> Error {
    error!(Withdrawn, "it withdrew the offer during the read")
}
