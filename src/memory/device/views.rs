//! Views and tensors in device memory.

use std::sync::Arc;

use super::ready::Fence;
use super::{Accelerator, DeviceAllocation, Direction, Readiness, awaited};
use crate::error::{Error, Result, ensure};
use crate::layout::{DType, Device, Layout, Residence, SgList, Spec};
use crate::limits::STAGING_SLOT_BYTES;
use crate::memory::copy::{self, Stores};
use crate::memory::view::{Backing, Inner};
use crate::memory::{Owner, Tensor, View};

/// No stream has an address in the first page.
const HANDLE_MIN: u64 = 4096;

impl View {
    /// Like [`from_raw`](Self::from_raw), for memory of any device. The address is checked against the device.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_device(
        device: Device,
        address: u64,
        dtype: DType,
        shape: &[u64],
        strides_bytes: Option<&[i64]>,
        writable: bool,
        owner: Option<Owner>,
    ) -> Result<Self> {
        if device.is_host() {
            let data = address as *mut u8;
            // SAFETY: the same contract.
            return unsafe { Self::from_raw(data, dtype, shape, strides_bytes, writable, owner) };
        }
        let accelerator = Accelerator::open(device)?;
        let mut layout = Layout::strided(address, dtype, shape, strides_bytes)?;
        let mut allocations = Vec::new();
        if layout.len_bytes() > 0 {
            let unusable =
                |error: Error| error.context(format_args!("cannot use {address:#x} as memory of {device}"));
            allocations.push(DeviceAllocation::holding(accelerator, layout.bounds()).map_err(unusable)?);
        }
        let starts = allocations.iter().map(|allocation| allocation.extent.addresses.start);
        layout.residence = Residence::new(device, starts.collect());
        let backing = Arc::new(Backing { owner, allocations, ..Backing::default() });
        Ok(Self::new(layout, writable, backing, Readiness::default()))
    }

    /// Where its memory is.
    pub fn device(&self) -> Device {
        self.layout().residence.device()
    }

    /// This view, to be read or written only after the work that is queued on `stream` now.
    ///
    /// With `None` it waits for nothing. A verb treats any other device view as if it were after the
    /// default stream, which is 0. Host memory waits for no stream.
    ///
    /// # Safety
    /// `stream` is a live `CUstream` or `aclrtStream` of the view's device, or 0. CUDA also has 1 for
    /// the legacy default stream, and 2 for the calling thread's.
    pub unsafe fn after(&self, stream: Option<u64>) -> Result<Self> {
        let mut view = self.clone();
        // SAFETY: the same contract.
        unsafe { order(std::iter::once(&mut view), stream) }?;
        Ok(view)
    }

    /// Replaces each view with what [`after`](Self::after) gives, at the cost of one event for all.
    ///
    /// # Safety
    /// As for [`after`](Self::after).
    pub unsafe fn after_all(views: &mut [Self], stream: Option<u64>) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { order(views.iter_mut(), stream) }
    }

    /// Puts the device views that have no stream yet after the default one.
    pub(crate) fn order_by_default(views: &mut [Self]) -> Result<()> {
        // SAFETY: every device has stream 0.
        unsafe { order(views.iter_mut().filter(|view| !view.0.readiness.is_ordered), Some(0)) }
    }

    pub(crate) fn readiness(&self) -> &Readiness {
        &self.0.readiness
    }

    /// The allocations that hold its bytes, by id; none for host memory.
    pub(crate) fn allocations(&self) -> &[Arc<DeviceAllocation>] {
        &self.0.backing.allocations
    }

    /// `None` for host memory, and for a view without elements.
    pub(crate) fn accelerator(&self) -> Option<&'static Accelerator> {
        self.allocations().first().map(|allocation| allocation.accelerator)
    }

    /// Copies its elements to or from the host memory at `address`, and waits for that.
    ///
    /// # Safety
    /// The view's size is readable or writable at `address`, and the view is writable if it is the target.
    pub(in crate::memory) unsafe fn copy_staged(&self, direction: Direction, address: u64) -> Result<()> {
        let Some(accelerator) = self.accelerator() else { return Ok(()) };
        accelerator.ensure_not_inherited()?;
        let mut view = [self.clone()];
        Self::order_by_default(&mut view)?;
        awaited(|then| view[0].readiness().clone().when_ready(then))?;
        let sg_list = self.layout().sg_list();
        let slot = awaited(|then| accelerator.staging(direction).await_slot(then))?;
        for start in (0..sg_list.len()).step_by(STAGING_SLOT_BYTES as usize) {
            let len = STAGING_SLOT_BYTES.min(sg_list.len() - start);
            let (host, pinned) = (SgList::contiguous(address + start, len), slot.sg_list(0, len));
            let device = sg_list.slice(start..start + len);
            // SAFETY: the caller's contract. The view and the slot outlive the wait.
            unsafe {
                if direction == Direction::ToDevice {
                    copy::run(host.steps(0..len, &pinned, 0), Stores::Cached);
                    awaited(|then| accelerator.dma.copy(direction, vec![(pinned, device)], then))?;
                } else {
                    awaited(|then| accelerator.dma.copy(direction, vec![(device, pinned.clone())], then))?;
                    copy::run(pinned.steps(0..len, &host, 0), Stores::Cached);
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`View::after`].
unsafe fn order<'a>(views: impl Iterator<Item = &'a mut View>, stream: Option<u64>) -> Result<()> {
    let mut fences = Vec::<(Device, Option<Arc<Fence>>)>::new();
    for view in views {
        let Some(accelerator) = view.accelerator() else { continue };
        let device = accelerator.device();
        if fences.iter().all(|fence| fence.0 != device) {
            let number = stream.unwrap_or(0);
            ensure!(
                number >= HANDLE_MIN || number < accelerator.vendor.default_streams,
                InvalidArgument,
                "{number} is not a stream of {device}"
            );
            ensure!(
                number < HANDLE_MIN || fences.is_empty(),
                InvalidArgument,
                "a stream belongs to one device, but the views are on {} and {device}",
                fences[0].0
            );
            // SAFETY: the caller's contract.
            let fence = stream.map(|stream| unsafe { Fence::record(accelerator, stream) });
            fences.push((device, fence.transpose()?));
        }
        let fence = fences.iter().find(|fence| fence.0 == device).and_then(|fence| fence.1.clone());
        let Inner { layout, writable, backing, readiness } = &*view.0;
        *view = View::new(layout.clone(), *writable, Arc::clone(backing), readiness.with(fence));
    }
    Ok(())
}

impl Tensor {
    /// Like [`empty`](Self::empty), on any device. CUDA memory from here can always go over `cuda_ipc`.
    pub fn empty_on(device: Device, dtype: DType, shape: &[u64]) -> Result<Self> {
        if device.is_host() {
            return Self::empty(dtype, shape);
        }
        let spec = Spec { dtype, shape: shape.into(), raw: false };
        spec.checked_bytes()?;
        let accelerator = Accelerator::open(device)?;
        awaited(|then| accelerator.on_worker(move || then(Self::allocate_here(accelerator, &spec))))
    }

    /// Where its memory is.
    pub fn device(&self) -> Device {
        self.view().device()
    }

    /// Allocates on this thread, which has the context and may wait for the device.
    pub(crate) fn allocate_here(accelerator: &'static Accelerator, spec: &Spec) -> Result<Self> {
        let allocation = DeviceAllocation::new(accelerator, spec.checked_bytes()?)?;
        let address = allocation.extent.addresses.start;
        // SAFETY: the allocation holds the whole tensor, and is its owner.
        unsafe { Self::on(accelerator.device(), address, spec.dtype, &spec.shape, true, allocation) }
    }
}
