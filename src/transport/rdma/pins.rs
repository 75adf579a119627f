//! The registrations of an [`Area`]. They hang on it, so every view of that memory shares them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::nic::Nic;
use super::verbs::{Key, Registration};
use crate::error::{ErrorKind, Result};
use crate::memory::device::Accelerator;
use crate::memory::{Area, Origin, View};
use crate::os::thread::lock;

/// Memory is registered in slices, so that a reader sees progress within any stall timeout.
const SLICE_BYTES: u64 = 1 << 30;
/// Pinning gives pages to all of a slice, so the store's are small.
const ARENA_SLICE_BYTES: u64 = 64 << 20;

/// What hangs on an area.
#[derive(Default)]
pub(super) struct Pins {
    /// By the slice's first address, and the device. It is never held for long.
    slices: Mutex<FxHashMap<(u64, usize), Registration>>,
    /// Held while registering, so that no slice is pinned twice.
    pinning: Mutex<()>,
    pub copied_bytes: AtomicU64,
    /// No NIC reaches this memory.
    refused: AtomicBool,
}

pub(super) struct Slice<'a> {
    pub area: &'a Area,
    pub pins: &'a Pins,
    pub addresses: Range<u64>,
}

impl Slice<'_> {
    pub fn len_bytes(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    fn entry(&self, nic: &Nic) -> (u64, usize) {
        (self.addresses.start, Arc::as_ptr(&nic.hca).addr())
    }

    pub fn key(&self, nic: &Nic) -> Option<Key> {
        lock(&self.pins.slices).get(&self.entry(nic)).map(|registration| registration.key)
    }

    /// `None` if its area is memory that NICs do not reach.
    pub fn register(&self, nic: &Nic) -> Result<Option<Key>> {
        let _pinning = lock(&self.pins.pinning);
        if let Some(key) = self.key(nic) {
            return Ok(Some(key));
        }
        let registered = match self.area.origin {
            // A device's window for other devices is small, so this may fail at any time.
            Origin::Device(accelerator) => self.register_on(accelerator, nic).inspect_err(|reason| {
                tracing::warn!(device = %accelerator.device(), %reason, "memory that cannot be registered for GPUDirect is staged");
            }),
            _ => match nic.hca.register(&self.addresses, self.area.writable) {
                Err(limit) if limit.kind() != ErrorKind::Io => return Err(limit),
                other => other.inspect_err(|reason| tracing::info!(%reason, "memory that cannot be registered is packed")),
            },
        };
        let Ok(registration) = registered else {
            self.pins.refused.store(true, Ordering::Relaxed);
            return Ok(None);
        };
        nic.counters.registrations.add(1);
        Ok(Some(lock(&self.pins.slices).entry(self.entry(nic)).or_insert(registration).key))
    }

    fn register_on(&self, accelerator: &Accelerator, nic: &Nic) -> Result<Registration> {
        let access = accelerator.nic_access();
        accelerator.prepare_for_nics(self.area.addresses.start)?;
        let exported = || nic.hca.register_exported(&self.addresses, &accelerator.export(&self.addresses)?);
        match access.dma_buf.then(exported) {
            Some(outcome) if outcome.is_ok() || !access.peer_memory => outcome,
            _ => nic.hca.register(&self.addresses, true),
        }
    }
}

/// The slices of a view's memory that meet `hull`; `None` if any cannot be registered.
pub(super) fn slices<'a>(view: &'a View, hull: &Range<u64>) -> Option<Vec<Slice<'a>>> {
    let mut slices = Vec::new();
    for area in view.areas() {
        let Range { start, end } = area.addresses;
        if start >= hull.end || end <= hull.start {
            continue;
        }
        if matches!(area.origin, Origin::Device(device) if !device.nic_access().dma_buf && !device.nic_access().peer_memory)
        {
            return None;
        }
        let pins = area.attachment::<Pins>().filter(|pins| !pins.refused.load(Ordering::Relaxed))?;
        let len = if matches!(area.origin, Origin::Arena) { ARENA_SLICE_BYTES } else { SLICE_BYTES };
        let first = start + hull.start.saturating_sub(start) / len * len;
        let starts = (first..end.min(hull.end)).step_by(len as usize);
        slices.extend(starts.map(|at| Slice { area, pins, addresses: at..end.min(at + len) }));
    }
    (!slices.is_empty()).then_some(slices)
}
