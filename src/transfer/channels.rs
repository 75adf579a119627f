//! The device channels of one link, each made at first use, and the choice between them.
//!
//! From one device to another, a piece takes the first device transport that both peers allow and
//! that accepts it. Anything else goes over the host channel, staged unless that reaches devices.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Connector;
use crate::error::{Result, ensure};
use crate::id::PeerId;
use crate::memory::device::Accelerator;
use crate::progress::Mailer;
use crate::transport::device::{ChannelContext, DeviceOwnerEnd, DeviceReaderEnd, DeviceSource, Outbox};
use crate::transport::ordered;
use crate::wire::device::TargetDevice;
use crate::wire::message::{Grant, Transport};

struct Channel<End: ?Sized> {
    transport: Transport,
    end: Box<End>,
    outbox: Arc<Outbox>,
}

pub(super) struct DeviceChannels<End: ?Sized> {
    connector: Arc<Connector>,
    reader: PeerId,
    /// The reader's way to the owner's device queues.
    dialer: Option<Arc<dyn ordered::Dialer>>,
    /// Hears when a channel has a control message to send.
    wake: Mailer<()>,
    make: fn(Transport, ChannelContext) -> Result<Box<End>>,
    open: Vec<Channel<End>>,
    /// Why pieces have been staged; each reason is logged once.
    logged: FxHashSet<String>,
}

impl<End: ?Sized> DeviceChannels<End> {
    pub fn new(
        connector: &Arc<Connector>,
        reader: PeerId,
        dialer: Option<Arc<dyn ordered::Dialer>>,
        wake: Mailer<()>,
        make: fn(Transport, ChannelContext) -> Result<Box<End>>,
    ) -> Self {
        let connector = Arc::clone(connector);
        Self { connector, reader, dialer, wake, make, open: Vec::new(), logged: FxHashSet::default() }
    }

    pub fn find(&mut self, transport: Transport) -> Option<&mut End> {
        self.ends().find(|end| end.0 == transport).map(|end| end.1)
    }

    pub fn ends(&mut self) -> impl Iterator<Item = (Transport, &mut End)> {
        self.open.iter_mut().map(|channel| (channel.transport, &mut *channel.end))
    }

    pub fn end(&mut self, transport: Transport) -> Result<&mut End> {
        if self.find(transport).is_none() {
            let is_allowed = self.connector.config.device_transports.contains(transport);
            ensure!(is_allowed, Unsupported, "its peer may not use it");
            let wake = self.wake.clone();
            let outbox = Outbox::new(move || wake.post(()));
            let context = ChannelContext {
                reader: self.reader,
                outbox: Arc::clone(&outbox),
                device_queues: Arc::clone(&self.connector.device_queues),
                dialer: self.dialer.clone(),
            };
            self.open.push(Channel { transport, end: (self.make)(transport, context)?, outbox });
        }
        Ok(self.find(transport).expect("just opened"))
    }

    /// The control messages that wait to be sent.
    pub fn take_messages(&self) -> impl Iterator<Item = (Transport, Vec<u8>)> {
        self.open
            .iter()
            .flat_map(|channel| channel.outbox.take().into_iter().map(|message| (channel.transport, message)))
    }
}

impl DeviceChannels<dyn DeviceReaderEnd> {
    /// What the owner needs to know of the device on which a read is to land.
    pub fn describe(&mut self, target: &'static Accelerator, for_group: bool, direct: bool) -> TargetDevice {
        let connector = Arc::clone(&self.connector);
        let config = &connector.config;
        let mut transports = config.device_transports.by_preference();
        transports.retain(|&transport| {
            transport.serves(target.device())
                && config.is_offered(transport, for_group)
                && self.find(transport).is_none_or(|end| end.is_usable())
        });
        transports.sort_by_key(|transport| !(for_group && transport.is_ordered()));
        let needs_queue = transports.iter().any(|transport| transport.is_ordered());
        TargetDevice {
            queue: needs_queue.then(|| connector.device_queues.address(target)),
            transports,
            for_group,
            identity: target.identity,
            unreachable: target.properties.unreachable.clone(),
            direct,
            insists: config.insists,
        }
    }
}

impl DeviceChannels<dyn DeviceOwnerEnd> {
    /// The grant of the first channel that takes a piece; `None` if it is for the host channel.
    pub fn choose(&mut self, source: &DeviceSource, target: &TargetDevice) -> Result<Option<Grant>> {
        let mut reasons = Vec::new();
        for &transport in &target.transports {
            if !self.connector.config.is_offered(transport, target.for_group) {
                reasons.push(format!("{transport}: the owner has not named it"));
                continue;
            }
            match self.end(transport).and_then(|end| end.accept(source, target)) {
                Ok(locator) => return Ok(Some(Grant::Device { transport, locator })),
                Err(reason) => reasons.push(format!("{transport}: {reason}")),
            }
        }
        let reason =
            if reasons.is_empty() { "the reader has none for its device".into() } else { reasons.join("; ") };
        // How a framework allocates is not the caller's choice, so such memory moves in any case.
        let unexportable = target.transports.iter().any(|transport| transport.maps_devices())
            && source.view.allocations().iter().any(|allocation| !allocation.extent.exportable);
        let may_stage = unexportable || !(target.insists || self.connector.config.insists);
        ensure!(may_stage, Unsupported, "no transport that was asked for joins the two devices ({reason})");
        if !reasons.is_empty() && self.logged.insert(reason.clone()) {
            tracing::warn!(peer = %self.reader, %reason, "falling back to staging through the host");
        }
        Ok(None)
    }
}
