//! Allocations of device memory, ours and the caller's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::runtime::Extent;
use super::{Accelerator, UseGuard, contained};
use crate::error::{Result, ensure};
use crate::memory::{Area, AreaKind, lines_for};
use crate::os::thread::lock;

/// The allocations that views use, by address.
pub(super) type Allocations = Mutex<BTreeMap<u64, Weak<DeviceAllocation>>>;

/// Memory that we allocated. It is freed on the worker, between steps, since freeing may wait for the device.
#[derive(Debug)]
pub(crate) struct Owned {
    pub accelerator: &'static Accelerator,
    address: u64,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let Self { accelerator, address } = *self;
        // SAFETY: whatever may still queue work on the memory holds this value.
        accelerator.on_worker(move || unsafe { accelerator.runtime.free(address) });
    }
}

/// One allocation, for as long as any view uses it.
#[derive(Debug)]
pub(crate) struct DeviceAllocation {
    pub accelerator: &'static Accelerator,
    /// Never reused in this process.
    pub id: u64,
    pub extent: Extent,
    /// The same addresses, for NICs. It drops before the memory is freed.
    pub area: Area,
    /// Ends with the last view.
    pub life: UseGuard,
    /// `None` for the caller's memory.
    pub owned: Option<Arc<Owned>>,
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        if self.accelerator.is_inherited() {
            return std::mem::forget(std::mem::take(&mut self.life));
        }
        let (mut known, start) = (lock(&self.accelerator.allocations), self.extent.addresses.start);
        if known.get(&start).is_some_and(|entry| entry.strong_count() == 0) {
            known.remove(&start);
        }
    }
}

impl DeviceAllocation {
    fn record(accelerator: &'static Accelerator, extent: Extent, owned: Option<Arc<Owned>>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, start) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), extent.addresses.start);
        let area = Area::new(extent.addresses.clone(), true, AreaKind::Device(accelerator));
        let allocation = Arc::new(Self { accelerator, id, extent, area, life: UseGuard::default(), owned });
        lock(&accelerator.allocations).insert(start, Arc::downgrade(&allocation));
        allocation
    }

    /// Allocates on this thread, which has the context and may wait for the device.
    pub(super) fn new(accelerator: &'static Accelerator, len_bytes: u64) -> Result<Arc<Self>> {
        let failed = |error: crate::Error| {
            error.context(format_args!("cannot allocate {len_bytes} bytes on {}", accelerator.device()))
        };
        let len = lines_for(len_bytes);
        let address = contained(|| accelerator.runtime.allocate(len)).map_err(failed)?;
        let owned = Arc::new(Owned { accelerator, address });
        let extent = accelerator.runtime.inspect(address..address + len).map_err(failed)?;
        Ok(Self::record(accelerator, extent, Some(owned)))
    }

    /// The allocation that holds all of these addresses. One of ours then lives as long as the result.
    pub(super) fn holding(accelerator: &'static Accelerator, addresses: Range<u64>) -> Result<Arc<Self>> {
        let runtime = accelerator.enter()?;
        let start = addresses.start;
        let known =
            lock(&accelerator.allocations).range(..=start).next_back().and_then(|entry| entry.1.upgrade());
        let known = known.filter(|known| start < known.extent.addresses.end);
        let extent = match &known {
            Some(ours) if ours.owned.is_some() => ours.extent.clone(),
            _ => runtime.inspect(addresses.clone())?,
        };
        let excess = addresses.end.saturating_sub(extent.addresses.end);
        ensure!(excess == 0, InvalidArgument, "it reaches {excess} bytes past the end of its allocation");
        let same = known.filter(|known| known.extent == extent);
        Ok(same.unwrap_or_else(|| Self::record(accelerator, extent, None)))
    }
}
