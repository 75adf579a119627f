//! The registrations of an [`Area`]. They hang on it, so every view of that memory shares them.
//!
//! Whatever registers holds an [`AreaHandle`], which keeps no memory alive. The area's end waits for the
//! slice in progress and stops the rest, so no registration begins or lasts after it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::nic::Nic;
use super::queue_pair::Side;
use super::verbs::{self, Access, Registration};
use crate::error::{ErrorKind, Result};
use crate::memory::device::Accelerator;
use crate::memory::{Area, AreaKind, prefer_huge_pages};
use crate::os::thread::lock;

/// Memory is registered in slices, so that a reader sees progress within any stall timeout.
const SLICE_BYTES: u64 = 1 << 30;
/// Pinning gives pages to all of a slice, so the store's are small.
const ARENA_SLICE_BYTES: u64 = 64 << 20;
/// Stands for the key on a device that has been removed, which carries no request.
const NO_KEY: u32 = 0;

struct Pin {
    registration: Registration,
    /// Its key has been given out, so it stays as long as its area.
    in_use: bool,
}

#[derive(Default)]
pub(super) struct Pins {
    /// By the slice's first address, and the device. It is never held for long.
    slices: Mutex<FxHashMap<(u64, usize), Pin>>,
    /// Held while registering or undoing that, so that no slice is pinned twice or outlasts its area.
    pinning: Mutex<()>,
    pub copied_bytes: AtomicU64,
    /// No NIC reaches this memory, or it has gone.
    refused: AtomicBool,
}

/// What hangs on an area.
#[derive(Default)]
struct Anchor(Arc<Pins>);

impl Drop for Anchor {
    fn drop(&mut self) {
        self.0.refused.store(true, Ordering::Relaxed);
        let _pinning = lock(&self.0.pinning);
        let slices = std::mem::take(&mut *lock(&self.0.slices));
        drop(slices);
    }
}

/// An area, which may have ended.
pub(super) struct AreaHandle {
    pub addresses: Range<u64>,
    pub access: Access,
    pub kind: AreaKind,
    /// `None` if it is never to be registered.
    pins: Option<Arc<Pins>>,
}

impl AreaHandle {
    pub fn new(area: &Area) -> Self {
        let reachable = match area.kind {
            AreaKind::Device(device) => {
                device.properties.nic_access.dma_buf || device.properties.nic_access.peer_memory
            }
            AreaKind::Caller => verbs::spares_forks(&area.addresses),
            AreaKind::Segment | AreaKind::Arena => true,
        };
        let pins = area.attachment::<Anchor>().filter(|_| reachable).map(|anchor| Arc::clone(&anchor.0));
        let access = Access { writable: area.writable, relaxed: true };
        Self { addresses: area.addresses.clone(), access, kind: area.kind, pins }
    }
}

pub(super) struct Slice<'a> {
    pub area: &'a AreaHandle,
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

    /// The NICs that have yet to register it, one for each device.
    pub fn lacking<'n>(&self, nics: &'n [Nic]) -> SmallVec<[&'n Nic; 4]> {
        let (slices, mut lacking) = (lock(&self.pins.slices), SmallVec::<[&Nic; 4]>::new());
        for nic in nics.iter().filter(|nic| !nic.hca.is_removed() && !slices.contains_key(&self.entry(nic))) {
            if lacking.iter().all(|other| !Arc::ptr_eq(&other.hca, &nic.hca)) {
                lacking.push(nic);
            }
        }
        lacking
    }

    /// Gives out its key on each NIC, if it has them all.
    pub fn keys(&self, nics: &[Nic], side: Side) -> Option<SmallVec<[u32; 4]>> {
        let mut slices = lock(&self.pins.slices);
        let key = |nic: &Nic| {
            let Some(pin) = slices.get_mut(&self.entry(nic)) else {
                return nic.hca.is_removed().then_some(NO_KEY);
            };
            pin.in_use = true;
            Some(if side == Side::Owner { pin.registration.rkey } else { pin.registration.lkey })
        };
        nics.iter().map(key).collect()
    }

    /// Undoes the registrations whose keys nobody has.
    pub fn roll_back(&self) {
        // The area's end must wait for those that are being undone.
        let _pinning = lock(&self.pins.pinning);
        let unused: Vec<_> = lock(&self.pins.slices)
            .extract_if(|&(start, _), pin| start == self.addresses.start && !pin.in_use)
            .collect();
        drop(unused);
    }

    /// False if its area is memory that NICs do not reach, or has ended.
    pub fn register(&self, nic: &Nic) -> Result<bool> {
        let _pinning = lock(&self.pins.pinning);
        if self.pins.refused.load(Ordering::Relaxed) {
            return Ok(false);
        }
        if lock(&self.pins.slices).contains_key(&self.entry(nic)) {
            return Ok(true);
        }
        let registered = match self.area.kind {
            AreaKind::Device(accelerator) => self.register_on(accelerator, nic),
            kind => {
                if matches!(kind, AreaKind::Arena) {
                    // SAFETY: the area's end waits for `pinning`, and comes before its mapping's.
                    unsafe { prefer_huge_pages(&self.addresses) };
                }
                nic.hca.register(&self.addresses, self.area.access)
            }
        };
        match (registered, self.area.kind) {
            (Ok(registration), _) => {
                lock(&nic.stats).registrations += 1;
                lock(&self.pins.slices).insert(self.entry(nic), Pin { registration, in_use: false });
                return Ok(true);
            }
            _ if nic.hca.check_removal(nic.port) => return Ok(true),
            // A device's window for other devices is small, so this may fail at any time.
            (Err(reason), AreaKind::Device(accelerator)) => {
                tracing::warn!(device = %accelerator.device(), %reason, "memory that cannot be registered for GPUDirect is staged")
            }
            (Err(limit), _) if limit.kind() != ErrorKind::Io => return Err(limit),
            (Err(reason), _) => tracing::info!(%reason, "memory that cannot be registered is packed"),
        }
        self.pins.refused.store(true, Ordering::Relaxed);
        Ok(false)
    }

    fn register_on(&self, accelerator: &Accelerator, nic: &Nic) -> Result<Registration> {
        let access = accelerator.properties.nic_access;
        accelerator.enter()?.prepare_for_nics(self.area.addresses.start);
        match access.dma_buf.then(|| nic.hca.register_exported(&self.addresses, accelerator)) {
            Some(outcome) if outcome.is_ok() || !access.peer_memory => outcome,
            _ => nic.hca.register(&self.addresses, Access::DEVICE),
        }
    }
}

/// The slices of these areas that meet `hull`; `None` if any cannot be registered.
pub(super) fn slices<'a>(areas: &'a [AreaHandle], hull: &Range<u64>) -> Option<Vec<Slice<'a>>> {
    let mut slices = Vec::new();
    for area in areas {
        let Range { start, end } = area.addresses;
        if start >= hull.end || end <= hull.start {
            continue;
        }
        let pins = area.pins.as_deref().filter(|pins| !pins.refused.load(Ordering::Relaxed))?;
        let len = if matches!(area.kind, AreaKind::Arena) { ARENA_SLICE_BYTES } else { SLICE_BYTES };
        let first = start + hull.start.saturating_sub(start) / len * len;
        let starts = (first..end.min(hull.end)).step_by(len as usize);
        slices.extend(starts.map(|at| Slice { area, pins, addresses: at..end.min(at + len) }));
    }
    (!slices.is_empty()).then_some(slices)
}
