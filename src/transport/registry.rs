//! What each transport can do. Other code asks here, and never tests for a transport by name.
//!
//! The rows are in `wire/transport.rs`, since messages name transports too. Each points to a [`Spec`] in
//! its back end's folder.

use std::sync::Arc;

use super::device::{ChannelContext, DeviceOwnerEnd, DeviceReaderEnd};
use super::{Backend, Backends, Config};
use crate::error::{Result, error};
use crate::layout::Device;
use crate::progress::Path;
use crate::wire::message::{Exposure, Grant};
use crate::wire::transport::{Transport, Transports, for_all_transports};

pub(super) enum Spec {
    Host(HostSpec),
    Device(DeviceSpec),
}

/// A transport for host memory. Each link has a channel of exactly one.
pub(super) struct HostSpec {
    pub shares_memory: bool,
    pub fallback: Option<Transport>,
    /// The longest read that rides on the link itself, behind its verdict.
    pub inline_bytes: fn(&Config) -> u64,
    pub probe: fn() -> Result<Vec<String>>,
    /// Whether a peer gets it. If the caller has named it, the answer is true or an error.
    pub enable: fn(&mut Config, is_named: bool) -> Result<bool>,
    pub start: fn(&mut Backends, &Config) -> Result<Arc<dyn Backend>>,
}

/// A transport from device to device. Nothing is loaded for it until a link opens its channel.
pub(super) struct DeviceSpec {
    pub serves: fn(Transport, Device) -> bool,
    pub maps_devices: bool,
    pub is_ordered: bool,
    /// Only groups use it, unless the caller has named it.
    pub needs_naming: bool,
    pub probe: fn(Transport) -> Result<()>,
    pub open_owner: fn(Transport, ChannelContext) -> Result<Box<dyn DeviceOwnerEnd>>,
    pub open_reader: fn(ChannelContext) -> Result<Box<dyn DeviceReaderEnd>>,
}

macro_rules! declare_table {
    ($($(#[$doc:meta])* $variant:ident, $name:literal, $preference:literal, $folder:ident::$spec:ident;)*) => {
        const SPECS: &[Spec] = &[$(super::$folder::$spec),*];
        const PREFERENCES: &[u8] = &[$($preference),*];
    };
}
for_all_transports!(declare_table);

impl Transport {
    pub(super) fn spec(self) -> &'static Spec {
        &SPECS[self as usize]
    }

    pub(super) fn device_spec(self) -> Result<&'static DeviceSpec> {
        match self.spec() {
            Spec::Device(spec) => Ok(spec),
            Spec::Host(_) => Err(error!(Unsupported, "{self} does not join devices")),
        }
    }

    /// Whether this process can use it. If so, notes on what slows it and the remedy; if not, why not.
    pub fn probe(self) -> Result<Vec<String>> {
        match self.spec() {
            Spec::Host(spec) => (spec.probe)(),
            Spec::Device(spec) => (spec.probe)(self).map(|()| Vec::new()),
        }
    }

    /// Whether it is a transport for that kind of memory.
    pub(crate) fn serves(self, device: Device) -> bool {
        match self.spec() {
            Spec::Host(_) => device.is_host(),
            Spec::Device(spec) => (spec.serves)(self, device),
        }
    }

    /// Whether its links are unix sockets: they stay on one machine, and pass descriptors for the reader to map.
    pub(crate) fn shares_memory(self) -> bool {
        matches!(self.spec(), Spec::Host(spec) if spec.shares_memory)
    }

    /// What carries the pulls that its channel cannot, if both peers allow that.
    pub(crate) fn fallback(self) -> Option<Self> {
        if let Spec::Host(spec) = self.spec() { spec.fallback } else { None }
    }

    /// The longest read that rides on its link, behind the verdict.
    pub(crate) fn inline_bytes(self, config: &Config) -> u64 {
        if let Spec::Host(spec) = self.spec() { (spec.inline_bytes)(config) } else { 0 }
    }

    /// Whether its reader maps the owner's device allocations, which must be exportable for that.
    pub(crate) fn maps_devices(self) -> bool {
        matches!(self.spec(), Spec::Device(spec) if spec.maps_devices)
    }

    /// Whether only groups use it, unless the caller has named it.
    pub(crate) fn needs_naming(self) -> bool {
        matches!(self.spec(), Spec::Device(spec) if spec.needs_naming)
    }

    /// Whether its transfers block each other, and so run in the device order.
    pub(crate) fn is_ordered(self) -> bool {
        matches!(self.spec(), Spec::Device(spec) if spec.is_ordered)
    }
}

impl Transports {
    /// The best first.
    pub(crate) fn by_preference(self) -> Vec<Transport> {
        let mut sorted: Vec<_> = self.iter().collect();
        sorted.sort_by_key(|&transport| PREFERENCES[transport as usize]);
        sorted
    }
}

impl Path {
    /// How the bytes of a grant are counted.
    pub(crate) fn of(grant: &Grant) -> Self {
        match grant {
            Grant::Exposed(exposure) if matches!(**exposure, Exposure::Unmapped(_)) => Self::Readv,
            Grant::Exposed(_) => Self::Mapped,
            Grant::Device { transport, .. } if transport.maps_devices() => Self::Mapped,
            _ => Self::Streamed,
        }
    }
}
