//! The device channels of a link, and the owner's choice of a way for a piece that meets a device.
//!
//! From one device to another, a piece takes the first device transport that both peers allow and
//! that accepts it. Anything else goes over the host channel, staged unless that reaches devices.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::grants::{Inbound, Route};
use super::reads::Open;
use super::{Engine, Event, Mailbox};
use crate::error::{Error, Result, ensure, error};
use crate::id::{PeerId, ReadId};
use crate::memory::device::Accelerator;
use crate::peer::options::Settings;
use crate::transport::device::{self, ChannelContext, DeviceOwnerEnd, DeviceReaderEnd, DeviceSource, Outbox};
use crate::transport::ordered::{self, QueueHandles};
use crate::wire::device::TargetDevice;
use crate::wire::message::{Ask, Grant, ToOwner, ToReader, Transport};

struct Channel<End: ?Sized> {
    transport: Transport,
    end: Box<End>,
    outbox: Arc<Outbox>,
}

pub(super) struct Channels<End: ?Sized> {
    token: u64,
    reader: PeerId,
    mailbox: Arc<Mailbox>,
    device_queues: Arc<QueueHandles>,
    route: Option<Arc<dyn ordered::Connector>>,
    open: Vec<Channel<End>>,
    /// Why pieces have been staged; each reason is logged once.
    logged: FxHashSet<String>,
}

impl<End: ?Sized> Channels<End> {
    pub fn new(
        token: u64,
        reader: PeerId,
        mailbox: &Arc<Mailbox>,
        device_queues: &Arc<QueueHandles>,
        route: Option<Arc<dyn ordered::Connector>>,
    ) -> Self {
        let (mailbox, device_queues) = (Arc::clone(mailbox), Arc::clone(device_queues));
        Self { token, reader, mailbox, device_queues, route, open: Vec::new(), logged: FxHashSet::default() }
    }

    pub fn find(&mut self, transport: Transport) -> Option<&mut End> {
        self.open.iter_mut().find(|channel| channel.transport == transport).map(|channel| &mut *channel.end)
    }

    pub fn ends(&mut self) -> impl Iterator<Item = &mut End> {
        self.open.iter_mut().map(|channel| &mut *channel.end)
    }

    fn find_or(
        &mut self,
        transport: Transport,
        settings: &Settings,
        open: fn(Transport, ChannelContext) -> Result<Box<End>>,
    ) -> Result<&mut End> {
        if self.find(transport).is_none() {
            ensure!(
                settings.transport.device_transports.contains(transport),
                Unsupported,
                "its peer may not use it"
            );
            let (token, mailbox) = (self.token, Arc::downgrade(&self.mailbox));
            let outbox = Outbox::new(move || {
                let call = Event::Call(Box::new(move |engine| engine.send_notes(token)));
                if let Some(mailbox) = mailbox.upgrade() {
                    mailbox.post(call);
                }
            });
            let (device_queues, route) = (Arc::clone(&self.device_queues), self.route.clone());
            let end = open(
                transport,
                ChannelContext {
                    reader: self.reader,
                    outbox: Arc::clone(&outbox),
                    device_queues,
                    connector: route,
                },
            )?;
            self.open.push(Channel { transport, end, outbox });
        }
        Ok(self.find(transport).expect("just opened"))
    }

    fn notes(&self) -> impl Iterator<Item = (Transport, Vec<u8>)> {
        self.open
            .iter()
            .flat_map(|channel| channel.outbox.take().into_iter().map(|message| (channel.transport, message)))
    }
}

impl Channels<dyn DeviceReaderEnd> {
    pub fn end(
        &mut self,
        transport: Transport,
        settings: &Settings,
    ) -> Result<&mut (dyn DeviceReaderEnd + 'static)> {
        self.find_or(transport, settings, device::open_reader)
    }
}

impl Channels<dyn DeviceOwnerEnd> {
    pub fn end(
        &mut self,
        transport: Transport,
        settings: &Settings,
    ) -> Result<&mut (dyn DeviceOwnerEnd + 'static)> {
        self.find_or(transport, settings, device::open_owner)
    }

    /// The grant of the first channel that takes a piece; `None` if it is for the host channel.
    fn choose(
        &mut self,
        source: &DeviceSource,
        target_device: &TargetDevice,
        settings: &Settings,
    ) -> Result<Option<Grant>> {
        let mut reasons = Vec::new();
        for &transport in &target_device.transports {
            if !settings.transport.is_offered(transport, target_device.for_group) {
                reasons.push(format!("{transport}: the owner has not named it"));
                continue;
            }
            match self.end(transport, settings).and_then(|end| end.accept(source, target_device)) {
                Ok(locator) => return Ok(Some(Grant::Device { transport, locator })),
                Err(reason) => reasons.push(format!("{transport}: {reason}")),
            }
        }
        let reason =
            if reasons.is_empty() { "the reader has none for its device".into() } else { reasons.join("; ") };
        // How a framework allocates is not the caller's choice, so such memory moves in any case.
        let unexportable = target_device.transports.iter().any(|transport| transport.maps_devices())
            && source.view.allocations().iter().any(|allocation| !allocation.extent.exportable);
        ensure!(
            unexportable || !(target_device.insists || settings.transport.insists),
            Unsupported,
            "no transport that was asked for joins the two devices ({reason})"
        );
        if !reasons.is_empty() && self.logged.insert(reason.clone()) {
            tracing::warn!(peer = %self.reader, %reason, "falling back to staging through the host");
        }
        Ok(None)
    }
}

impl Open {
    /// What the owner needs to know of the device on which a read is to land.
    pub(super) fn target_device(
        &mut self,
        accelerator: &'static Accelerator,
        settings: &Settings,
        for_group: bool,
        direct: bool,
    ) -> TargetDevice {
        let device = accelerator.device();
        let transports =
            settings.transport.device_transports.by_preference().into_iter().filter(|&transport| {
                transport.serves(device)
                    && settings.transport.is_offered(transport, for_group)
                    && self.channels.find(transport).is_none_or(|end| end.is_usable())
            });
        let mut transports: Vec<_> = transports.collect();
        transports.sort_by_key(|transport| !(for_group && transport.is_ordered()));
        TargetDevice {
            queue: transports
                .iter()
                .any(|transport| transport.is_ordered())
                .then(|| self.channels.device_queues.address(accelerator)),
            transports,
            for_group,
            identity: accelerator.identity(),
            unreachable: accelerator.unreachable().to_vec(),
            direct,
            insists: settings.transport.insists,
        }
    }
}

impl Inbound {
    /// Chooses for a piece that has bytes and a device on at least one side. The channels keep no source yet.
    pub(super) fn route(&mut self, source: &DeviceSource, ask: &Ask, settings: &Settings) -> (Route, Grant) {
        let (target_device, on_device) = (ask.target_device.as_deref(), !source.sg_list.device().is_host());
        match target_device
            .filter(|_| on_device)
            .map(|target_device| self.channels.choose(source, target_device, settings))
        {
            Some(Ok(Some(grant @ Grant::Device { transport, .. }))) => {
                return (Route::Device(transport), grant);
            }
            Some(Err(refusal)) => return (Route::Exposed, Grant::Refused(refusal)),
            _ => {}
        }
        let direct = ask.reaches_unmapped && target_device.is_none_or(|target_device| target_device.direct);
        let exposure =
            direct.then(|| self.end.device_direct()?.expose(&source.view, &source.sg_list)).flatten();
        exposure.map_or((Route::Staged, Grant::Staged), |exposure| {
            (Route::Exposed, Grant::Exposed(Box::new(exposure)))
        })
    }

    /// Hands the routed pieces of a read to their channels, or to staging.
    pub(super) fn hand_over(&mut self, ask: &Ask, mut routed: Vec<(Route, DeviceSource)>) {
        let mut take = |route: Route| -> Vec<_> {
            routed.extract_if(.., |routed| routed.0 == route).map(|routed| routed.1).collect()
        };
        self.outflow.add(ask.read, take(Route::Staged), ask.reaches_unmapped);
        let Some(target_device) = &ask.target_device else { return };
        for channel in &mut self.channels.open {
            let sources = take(Route::Device(channel.transport));
            if !sources.is_empty() {
                channel.end.serve(ask.read, sources, target_device);
            }
        }
        self.queue_notes();
    }

    fn queue_notes(&mut self) {
        for (transport, message) in self.channels.notes() {
            self.port.link.queue(&ToReader::Device { transport, message });
        }
    }

    /// Stops reading one piece, at once or when the device has let go.
    pub(super) fn recall(&mut self, read: ReadId, index: u32, route: Route, refusal: &Error) {
        match route {
            Route::Exposed => {}
            Route::Served(position) => self.end.recall(read, position),
            Route::Staged => self.outflow.recall(read, index, refusal, &mut *self.end),
            Route::Device(transport) => {
                self.channels.find(transport).into_iter().for_each(|end| end.recall(read, index))
            }
        }
    }

    /// Likewise for all the pieces of a read. True if that has made room for other staged reads.
    pub(super) fn release(&mut self, read: ReadId) -> bool {
        self.end.release(read);
        self.channels.ends().for_each(|end| end.release(read));
        self.outflow.release(read, &mut *self.end)
    }
}

impl Engine {
    fn send_notes(&mut self, token: u64) {
        if let Some(link) = self.inbound.get_mut(&token) {
            link.queue_notes();
        } else if let Some(open) = self.owners.get(&token).copied().and_then(|owner| self.link_to(owner)) {
            for (transport, message) in open.channels.notes() {
                open.port.link.queue(&ToOwner::Device { transport, message });
            }
        }
        self.unflushed.insert(token);
    }
}

pub(super) fn unasked(what: &str) -> Error {
    error!(Io, "it sent {what} that was not asked for")
}
