//! Devices and their contexts. A device has one context: CUDA's primary one, or ACL's default one.

use std::collections::VecDeque;
use std::fmt;

use crate::sim::Sim;
use crate::step::Step;

pub const DEVICES_MAX: usize = 64;
const FIRST_CONTEXT: usize = 0xc0de_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Ascend,
}

/// A physical device, which is the same in every process, whatever its ordinal there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId(pub u8);

impl DeviceId {
    pub fn vendor(self) -> Vendor {
        if self.index() < DEVICES_MAX { Vendor::Cuda } else { Vendor::Ascend }
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn uuid(self) -> [u8; 16] {
        let mut uuid = *b"simulated-chip-?";
        uuid[15] = self.0;
        uuid
    }

    pub fn context(self) -> usize {
        FIRST_CONTEXT + self.index()
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.vendor() == Vendor::Cuda { "GPU" } else { "NPU" };
        write!(f, "{kind} {}", self.index() % DEVICES_MAX)
    }
}

#[derive(Default)]
pub struct Device {
    /// Retains, or `aclrtSetDevice` calls, that have not been undone.
    pub references: u64,
    /// The test's own memory and streams keep the context alive, as a framework's would.
    pub used_by_test: bool,
    pub lost: bool,
    pub used_bytes: usize,
    /// The communication call that some thread is in.
    pub issuing: Option<&'static str>,
    /// Inits and communication, which run one at a time in the order of issue.
    pub steps: VecDeque<Step>,
}

impl Device {
    pub fn is_active(&self) -> bool {
        self.references > 0 || self.used_by_test
    }
}

impl Sim {
    pub fn device(&mut self, id: DeviceId) -> &mut Device {
        &mut self.devices[id.index()]
    }

    pub fn by_ordinal(&self, vendor: Vendor, ordinal: i32) -> Option<DeviceId> {
        let physical = self.settings.visible(vendor).get(usize::try_from(ordinal).ok()?)?;
        Some(DeviceId(vendor as u8 * DEVICES_MAX as u8 + physical))
    }

    pub fn ordinal(&self, id: DeviceId) -> Option<i32> {
        let visible = self.settings.visible(id.vendor());
        visible
            .iter()
            .position(|&physical| usize::from(physical) == id.index() % DEVICES_MAX)
            .map(|n| n as i32)
    }

    pub fn by_context(&self, vendor: Vendor, context: usize) -> DeviceId {
        let index = context.wrapping_sub(FIRST_CONTEXT);
        let live = self.devices.get(index).is_some_and(Device::is_active);
        require!(live && DeviceId(index as u8).vendor() == vendor, "G1", "{context:#x} is no live context");
        DeviceId(index as u8)
    }

    /// The calling thread's context, if it has a live one.
    pub fn current(&mut self, vendor: Vendor) -> Option<DeviceId> {
        let top = self.thread().contexts[vendor as usize].last().copied();
        top.filter(|&id| self.device(id).is_active())
    }

    pub fn context(&mut self, vendor: Vendor) -> DeviceId {
        self.current(vendor).unwrap_or_else(|| violation!("G1", "this thread has no current context"))
    }

    /// Replaces the top of the calling thread's stack of contexts.
    pub fn make_current(&mut self, vendor: Vendor, id: Option<DeviceId>) {
        let stack = &mut self.thread().contexts[vendor as usize];
        stack.pop();
        stack.extend(id);
    }

    /// The last release destroys the context with all that is in it.
    pub fn release(&mut self, id: DeviceId) {
        let device = self.device(id);
        require!(device.references > 0, "G1", "{id} is released more often than it was taken");
        device.references -= 1;
        if device.is_active() {
            return;
        }
        let in_use = self.comms.values().any(|comm| comm.device == id) || !self.has_run(Some(id), u64::MAX);
        require!(!in_use || self.device(id).lost, "G1", "the context of {id} is destroyed while in use");
        self.streams.retain(|_, stream| stream.device != id);
        self.events.retain(|_, event| event.device != id);
        self.free_all(id);
    }

    /// Drops all of a device's work. Its events never fire.
    pub fn lose(&mut self, id: DeviceId) {
        self.device(id).lost = true;
        self.device(id).steps.clear();
        self.board.waiting[id.index()].seen_ms.set(0);
        self.streams.values_mut().filter(|stream| stream.device == id).for_each(|stream| stream.ops.clear());
    }
}
