//! One link from a reader: answering its asks, keeping their grants, and judging them when they have landed.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::permits::IssuedPermits;
use super::{Admitted, Asker, LinkId, Mail, OfferSource, Remote};
use crate::error::{Error, Result, ensure};
use crate::id::{OfferId, PeerId, ReadId};
use crate::layout::{Batch, Selection, SgList};
use crate::limits::{FRAME_BYTES_MAX, SMALL_BYTES_MAX};
use crate::link::Port;
use crate::memory::copy;
use crate::progress::{Mailer, Silence, Traffic};
use crate::transfer::Connector;
use crate::transfer::channels::DeviceChannels;
use crate::transfer::connector::Opened;
use crate::transfer::staging::{SendMail, SendPipeline};
use crate::transport::device::{self, DeviceOwnerEnd, DeviceSource};
use crate::transport::{OwnerEnd, Reach};
use crate::wire::directory::Consumer;
use crate::wire::message::{Ask, Exposure, Grant, OfferBytes, OfferName, ToReader, Transport};

/// Block lists in one answer. Pieces beyond this are served, which needs none.
const DESCRIPTION_BYTES_MAX: usize = FRAME_BYTES_MAX / 2;

/// How a granted piece travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Route {
    Exposed,
    /// With its position among the pieces that the host channel serves.
    Served(usize),
    Staged,
    Device(Transport),
}

struct GrantedPiece {
    index: u32,
    offer: OfferId,
    len_bytes: u64,
    route: Route,
    /// Why its offer has ended.
    refusal: Option<Error>,
}

impl GrantedPiece {
    fn transport(&self, host: Transport) -> Transport {
        if let Route::Device(transport) = self.route { transport } else { host }
    }
}

struct GrantedRead {
    asker: Asker,
    pieces: Vec<GrantedPiece>,
}

/// For each piece of an ask, its offer and its bytes in that, or its refusal.
type Admissions = Vec<Result<(Admitted, SgList)>>;

pub(super) struct Inbound {
    // It drops first, so that the channel has let go of the memory before the reader sees the link close.
    end: Box<dyn OwnerEnd>,
    devices: DeviceChannels<dyn DeviceOwnerEnd>,
    staging: SendPipeline,
    pub port: Port,
    connector: Arc<Connector>,
    pub remote: Remote,
    inline_bytes: u64,
    reads: FxHashMap<ReadId, GrantedRead>,
    pub permits: IssuedPermits,
    mailer: Mailer<Mail>,
    silence: Silence,
}

impl Inbound {
    pub fn new(
        reader: PeerId,
        Opened { link, transport, end, inline_bytes }: Opened<dyn OwnerEnd>,
        connector: &Arc<Connector>,
        mailer: &Mailer<Mail>,
    ) -> Result<Self> {
        let id = LinkId(connector.poller.new_token());
        let wake = mailer.map(move |()| Mail::Outbox(id));
        Ok(Self {
            end,
            devices: DeviceChannels::new(connector, reader, None, wake, device::open_owner),
            staging: SendPipeline::new(mailer.map(move |mail| Mail::Staging(id, mail))),
            port: Port::new(link, &connector.poller, id.0, true)?,
            connector: Arc::clone(connector),
            remote: Remote { link: id, reader, transport },
            inline_bytes,
            reads: FxHashMap::default(),
            permits: IssuedPermits::new(reader),
            mailer: mailer.clone(),
            silence: Silence::default(),
        })
    }

    pub fn asker(&self, ask: &Ask) -> Asker {
        let consumer = Consumer { reader: self.remote.reader, op: Some(ask.op), readers: ask.readers };
        Asker {
            link: self.remote.link,
            read: ask.read,
            consumer,
            shares_memory: self.remote.transport.shares_memory(),
        }
    }

    pub fn read_count(&self) -> usize {
        self.reads.len()
    }

    pub fn has_read(&self, read: ReadId) -> bool {
        self.reads.contains_key(&read)
    }

    fn pieces(&self) -> impl Iterator<Item = &GrantedPiece> {
        self.reads.values().flat_map(|read| &read.pieces)
    }

    /// The offers that it has been granted, and those that are held for it.
    pub fn in_flight(&self) -> impl Iterator<Item = OfferId> {
        self.pieces().map(|piece| piece.offer).chain(self.end.held()).chain(self.permits.unreturned())
    }

    /// What is inline holds up the link's later answers, so a slow link takes only small reads that way.
    pub fn has_room_inline(&self, len_bytes: u64) -> bool {
        let is_behind = self.port.link.unsent_bytes() as u64 > self.inline_bytes / 2;
        len_bytes <= if is_behind { SMALL_BYTES_MAX } else { self.inline_bytes }
    }

    pub fn fill(&mut self) -> Result<()> {
        if self.port.fill()? {
            self.silence.reset();
        }
        Ok(())
    }

    /// Starts the chunks that there is room for, and writes what is queued.
    pub fn flush(&mut self) -> Result<()> {
        self.queue_controls();
        self.staging.pump(&mut *self.end, &mut self.port.link)?;
        self.port.flush()
    }

    fn queue_controls(&mut self) {
        for (transport, message) in self.devices.take_messages() {
            self.port.link.queue(&ToReader::Device { transport, message });
        }
    }

    pub fn handle_control(&mut self, transport: Transport, message: &[u8]) -> Result<()> {
        self.devices.end(transport)?.handle_control(message)
    }

    pub fn handle_staging(&mut self, mail: SendMail) -> Result<()> {
        self.staging.handle_mail(mail, &mut *self.end, &mut self.port.link)
    }

    pub fn release_chunk(&mut self, chunk: ReadId) {
        self.staging.release_chunk(chunk, &mut *self.end);
    }

    /// Answers with the bytes if they are few and on the host, else with a grant for each piece.
    pub fn answer(&mut self, ask: &Ask, source: &mut impl OfferSource) -> Result<()> {
        let select = |(admitted, (_, selection)): (Result<Admitted>, &(_, Selection))| {
            let admitted = admitted?;
            admitted.view.layout().select(selection).map(|sg_list| (admitted, sg_list))
        };
        let offers = ask.pieces.iter().map(|piece| piece.0);
        let admissions: Admissions =
            source.admit(self.asker(ask), offers).zip(&ask.pieces).map(select).collect();
        let sg_lists = || admissions.iter().flatten().map(|admission| &admission.1);
        let len_bytes = sg_lists().map(SgList::len).fold(0, u64::saturating_add);
        let limit = if ask.inline { self.inline_bytes } else { i64::MAX as u64 };
        ensure!(len_bytes <= limit, Io, "the reader asked for {len_bytes} bytes in one read");
        self.prepare_permits(ask, source);
        if !ask.inline || sg_lists().any(|sg_list| !sg_list.device().is_host()) {
            return self.grant(ask, admissions, source);
        }
        self.connector.counters.count_sent(self.remote.transport, len_bytes);
        self.deliver(ask, admissions, source);
        Ok(())
    }

    /// Permits the offers of an ask to be read again with no message: now if their memory is registered, and else then.
    fn prepare_permits(&mut self, ask: &Ask, source: &mut impl OfferSource) {
        let Some(words) = self.end.words().filter(|_| ask.target_device.is_none()) else { return };
        let candidate = |&(offer, _): &_| Some((offer, self.permits.candidate(offer, words, source)?.view));
        let (offers, views): (Vec<_>, Vec<_>) = ask.pieces.iter().filter_map(candidate).unzip();
        if offers.is_empty() {
            return;
        }
        let (mailer, id, awaited) = (self.mailer.clone(), self.remote.link, offers.clone());
        let later = move |reach| mailer.post(Mail::Registered(id, awaited.clone(), reach));
        if let Some(reach) = words.reach(&views, later) {
            self.issue_permits(&offers, reach, source);
        }
    }

    pub fn issue_permits(&mut self, offers: &[OfferId], reach: Reach, source: &mut impl OfferSource) {
        if let Some(permits) =
            self.end.words().and_then(|words| self.permits.issue(offers, reach, words, source))
        {
            self.port.link.queue(&permits);
        }
    }

    /// Sending in the same turn as the admission makes a later check needless.
    fn deliver(&mut self, ask: &Ask, admissions: Admissions, source: &mut impl OfferSource) {
        let (asker, mut refused, mut payload) =
            (self.asker(ask), Vec::new(), Batch::with_capacity(admissions.len()));
        for ((index, &(offer, _)), admission) in (0..).zip(&ask.pieces).zip(admissions) {
            let checked = admission.and_then(|(admitted, sg_list)| {
                if let Some(shared) = self.end.shared_memory() {
                    shared.share_segments(&admitted.view, &mut self.port.link);
                }
                let traffic = Traffic::over(self.remote.transport, sg_list.len());
                #[cfg(test)]
                if crate::testing::planted::Bug::UncheckedPayload.is_planted() {
                    return Ok(sg_list);
                }
                source.check(asker, offer, traffic).map(|()| sg_list)
            });
            match checked {
                Ok(sg_list) => payload.push(sg_list),
                Err(refusal) => refused.push((index, refusal)),
            }
        }
        self.port.link.queue(&ToReader::Verdict { read: ask.read, refused, payload_bytes: payload.len() });
        // SAFETY: the payload is host memory of offers that were admitted in this turn.
        unsafe { self.port.link.queue_payload(&payload) };
    }

    pub fn answer_speculative(&mut self, name: &OfferName, len_bytes: u64, source: &mut impl OfferSource) {
        let Remote { link, reader, transport } = self.remote;
        let consumer = Consumer { reader, op: None, readers: 1 };
        let asker = Asker { link, read: ReadId(0), consumer, shares_memory: false };
        let sample = source.find(name).filter(|_| len_bytes <= SMALL_BYTES_MAX).and_then(|offer| {
            let view = source.admit(asker, [offer].into_iter()).next()?.ok()?.view;
            let (sg_list, mut bytes) = (view.layout().select(&Selection::All).ok()?, Vec::new());
            (sg_list.len() == len_bytes && sg_list.device().is_host()).then(|| {
                // SAFETY: the SG list is host memory of an offer that was admitted in this turn.
                unsafe { copy::append(&sg_list, &mut bytes) };
                self.connector.counters.count_sent(transport, len_bytes);
                OfferBytes { offer, bytes }
            })
        });
        self.port.link.queue(&ToReader::SpeculativeAnswer(sample));
    }

    fn grant(&mut self, ask: &Ask, admissions: Admissions, source: &mut impl OfferSource) -> Result<()> {
        let (asker, mut grants, mut pieces) = (self.asker(ask), Vec::new(), Vec::new());
        let (mut served, mut views, mut routed, mut described) =
            (Batch::default(), Vec::new(), Vec::new(), 0);
        for ((index, &(offer, _)), admission) in (0..).zip(&ask.pieces).zip(admissions) {
            let (Admitted { view, guard }, sg_list) = match admission {
                Ok(admission) => admission,
                Err(refusal) => {
                    grants.push(Grant::Refused(refusal));
                    continue;
                }
            };
            let (len_bytes, on_device) = (sg_list.len(), !sg_list.device().is_host());
            described += sg_list.description_bytes();
            let is_describable = described <= DESCRIPTION_BYTES_MAX;
            let mut device_source = None;
            let grant = if len_bytes > 0 && (on_device || ask.target_device.is_some()) {
                let _guards = [guard, on_device.then(|| self.connector.device_use()).flatten()];
                let piece = device_source.insert(DeviceSource { index, view, sg_list, _guards });
                let grant = if is_describable { self.route(piece, ask) } else { Grant::Staged };
                if let Grant::Exposed(exposure) = &grant
                    && let Exposure::Registered(_, table) = &**exposure
                {
                    described += table.description_bytes();
                }
                grant
            } else if is_describable
                && let Some(exposure) =
                    self.end.expose(&view, &sg_list, ask.reaches_unmapped, &mut self.port.link)
            {
                Grant::Exposed(Box::new(exposure))
            } else {
                served.push(sg_list);
                views.push(view);
                Grant::Served
            };
            let route = match *grants.push_mut(grant) {
                Grant::Refused(_) => continue,
                Grant::Exposed(_) => Route::Exposed,
                Grant::Served => Route::Served(views.len() - 1),
                Grant::Staged => Route::Staged,
                Grant::Device { transport, .. } => Route::Device(transport),
            };
            routed.extend(device_source.map(|piece| (route, piece)));
            source.begin_grant(offer, asker.consumer);
            let piece = pieces.push_mut(GrantedPiece { index, offer, len_bytes, route, refusal: None });
            self.connector.counters.count_sent(piece.transport(self.remote.transport), len_bytes);
        }
        if !pieces.is_empty() {
            self.reads.insert(ask.read, GrantedRead { asker, pieces });
        }
        if !views.is_empty() {
            // SAFETY: each piece lies in an offer that stays readable until its grant ends or it is recalled.
            unsafe { self.end.serve(ask.read, served, &views) }?;
        }
        self.hand_over(ask, routed);
        self.port.link.queue(&ToReader::Granted { read: ask.read, grants });
        Ok(())
    }

    /// Chooses for a piece that has bytes and a device on at least one side. The channels keep no source yet.
    fn route(&mut self, piece: &DeviceSource, ask: &Ask) -> Grant {
        let target = ask.target_device.as_deref();
        if let Some(target) = target.filter(|_| !piece.sg_list.device().is_host())
            && let Some(chosen) = self.devices.choose(piece, target).transpose()
        {
            return chosen.unwrap_or_else(Grant::Refused);
        }
        let is_direct = ask.reaches_unmapped && target.is_none_or(|target| target.direct);
        let direct = self.end.device_direct().filter(|_| is_direct);
        let exposure = direct.and_then(|end| end.expose(&piece.view, &piece.sg_list));
        exposure.map_or(Grant::Staged, |exposure| Grant::Exposed(Box::new(exposure)))
    }

    /// Hands the routed pieces of a read to their device channels, or to staging.
    fn hand_over(&mut self, ask: &Ask, mut routed: Vec<(Route, DeviceSource)>) {
        let mut take = |route: Route| -> Vec<_> {
            routed.extract_if(.., |routed| routed.0 == route).map(|routed| routed.1).collect()
        };
        self.staging.add(ask.read, take(Route::Staged), ask.reaches_unmapped);
        let Some(target) = &ask.target_device else { return };
        for (transport, end) in self.devices.ends() {
            let sources = take(Route::Device(transport));
            if !sources.is_empty() {
                end.serve(ask.read, sources, target);
            }
        }
        // What the channels have said so far precedes the grant.
        self.queue_controls();
    }

    /// Answers the check of a read. One that is unknown has had `Revoked` as its answer.
    pub fn judge(&mut self, read: ReadId, failed: &[u32], fell_back: bool, source: &mut impl OfferSource) {
        let Some(GrantedRead { asker, pieces }) = self.reads.get(&read) else { return };
        let mut host = self.remote.transport;
        if let Some(fallback) =
            host.fallback().filter(|&other| fell_back && self.connector.config.transports.contains(other))
        {
            let on_host = pieces.iter().filter(|piece| piece.transport(host) == host);
            self.connector.counters.move_sent(host, fallback, on_host.map(|piece| piece.len_bytes).sum());
            host = fallback;
        }
        // A piece may have failed because its memory was freed after a withdrawal, so the refusal comes first.
        let mut judge = |piece: &GrantedPiece| match &piece.refusal {
            None if !failed.contains(&piece.index) => {
                source.check(*asker, piece.offer, Traffic::over(piece.transport(host), piece.len_bytes)).err()
            }
            refusal => refusal.clone(),
        };
        let refused = pieces.iter().filter_map(|piece| Some((piece.index, judge(piece)?))).collect();
        self.port.link.queue(&ToReader::Verdict { read, refused, payload_bytes: 0 });
    }

    /// Has every channel let go of a read, at once or when the device has.
    fn release(&mut self, read: ReadId) -> Option<GrantedRead> {
        let granted = self.reads.remove(&read)?;
        self.end.release(read);
        self.devices.ends().for_each(|(_, end)| end.sources().release(read));
        self.staging.release(read, &mut *self.end);
        Some(granted)
    }

    /// Takes back the grants of a read. True if other readers may have waited for that.
    pub fn end_read(&mut self, read: ReadId, source: &mut impl OfferSource) -> bool {
        self.release(read).is_some_and(|GrantedRead { asker, pieces }| {
            source.end_grants(&pieces.iter().map(|piece| piece.offer).collect::<Vec<_>>(), asker.consumer)
        })
    }

    /// [`Self::end_read`] for all.
    pub fn end_reads(&mut self, source: &mut impl OfferSource) -> bool {
        let mut has_freed = false;
        for read in self.reads.keys().copied().collect::<Vec<_>>() {
            has_freed |= self.end_read(read, source);
        }
        has_freed
    }

    /// Stops sending the pieces of these offers, and cuts short the reads that have no other. True if there were such.
    pub fn recall(&mut self, revoked: &FxHashMap<OfferId, Error>) -> bool {
        let mut ended = Vec::new();
        for (&read, granted) in &mut self.reads {
            for piece in &mut granted.pieces {
                let Some(refusal) = revoked.get(&piece.offer) else { continue };
                piece.refusal = Some(refusal.clone());
                match piece.route {
                    Route::Exposed => {}
                    Route::Served(position) => self.end.recall(read, position),
                    Route::Staged => self.staging.recall(read, piece.index, refusal, &mut *self.end),
                    Route::Device(transport) => {
                        let end = self.devices.find(transport).expect("it has the piece");
                        end.sources().recall(read, piece.index)
                    }
                }
            }
            let refused = granted.pieces.iter().map(|piece| Some((piece.index, piece.refusal.clone()?)));
            ended.extend(refused.collect::<Option<_>>().map(|refused| (read, refused)));
        }
        let any = !ended.is_empty();
        for (read, refused) in ended {
            self.release(read);
            self.port.link.queue(&ToReader::Revoked { read, refused });
        }
        any
    }

    /// A reader is pinged only while it holds up the source or a device. The error says why the link is given up.
    pub fn tick(&mut self, period: Duration, source: &mut impl OfferSource) -> Result<()> {
        if let Some(shared) = self.end.shared_memory() {
            shared.unshare_freed(&mut self.port.link);
        }
        let limit = self.connector.stall_timeout;
        let is_stuck = self.staging.is_stuck(period, limit);
        ensure!(!is_stuck, Device, "the device has finished no copy for {limit:?}");
        let holds_device = self.pieces().any(|piece| matches!(piece.route, Route::Staged | Route::Device(_)));
        let is_awaited = source.waits_for(self.remote.link, self.in_flight()) || holds_device;
        let is_silent = self.silence.outlasts_while(is_awaited, period, limit);
        ensure!(!is_silent, PeerLost, "it has been silent for {limit:?}");
        if is_awaited {
            self.port.link.queue(&ToReader::Ping);
        }
        Ok(())
    }
}
