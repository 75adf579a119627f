//! What tensorwire needs of a vendor's runtime. Each folder in `vendor` provides it.

use std::ops::Range;

use crate::error::{Result, error};
use crate::layout::CopyStep;
use crate::memory::View;
use crate::os::Fd;
use crate::wire::device::Uuid;

/// A stream, an event or a context of the vendor's.
pub(crate) type Handle = usize;

/// Which way a copy goes. Host memory is always pinned, since only that copies asynchronously.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToDevice,
    ToHost,
    OnDevice,
}

/// An allocation as the runtime describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Extent {
    pub addresses: Range<u64>,
    /// Unlike the addresses, never reused. 0 where the runtime has none.
    pub buffer_id: u64,
    /// Whether CUDA IPC can share it.
    pub exportable: bool,
}

/// The waits for the whole device, each of which takes the failures of all its streams.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct DeviceSyncs {
    pub is_running: bool,
    pub failures: u64,
}

/// What a device offers to a NIC (GPUDirect RDMA). By default nothing, and its memory is staged.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct NicAccess {
    pub dma_buf: bool,
    /// The kernel pins its addresses like the host's.
    pub peer_memory: bool,
    /// Kernels see what a NIC has written, at the latest after a flush.
    pub writable: bool,
    pub needs_flush: bool,
}

/// What is fixed about an open device.
#[derive(Default)]
pub(crate) struct Properties {
    pub uuid: Uuid,
    /// The devices whose memory this one is known not to reach.
    pub unreachable: Vec<Uuid>,
    /// A stream goes on after a task has failed, and fires its events. Only `is_idle` then tells, once.
    pub hides_failures: bool,
    pub nic_access: NicAccess,
}

pub(super) type Opened = (Box<dyn Runtime>, Properties);

/// One device. Every method but `enter` needs its context to be current, and handles that it made.
pub(crate) trait Runtime: Send + Sync {
    /// Makes the context current, and returns what `leave` needs.
    fn enter(&self) -> Result<Handle>;
    fn leave(&self, previous: Handle);

    fn create_stream(&self) -> Result<Handle>;
    /// With `abort`, work that is queued need not end.
    fn destroy_stream(&self, stream: Handle, abort: bool);

    /// Whether all that is queued on a stream has ended. An error means that it has, and has failed.
    fn is_idle(&self, stream: Handle) -> Result<bool>;

    fn syncs(&self) -> DeviceSyncs {
        DeviceSyncs::default()
    }

    /// A new event behind the work that is queued on a stream.
    fn record(&self, stream: Handle) -> Result<Handle>;
    fn has_fired(&self, event: Handle) -> Result<bool>;
    fn destroy_event(&self, event: Handle);

    fn allocate(&self, len_bytes: u64) -> Result<u64>;
    /// It first waits for all that is queued on the device, since the caller's kernels may use the memory.
    ///
    /// # Safety
    /// The address came from `allocate`, and no more work on the memory is queued from now on.
    unsafe fn free(&self, address: u64);
    /// Pinned host memory, which is never freed.
    fn pin(&self, len_bytes: u64) -> Result<View>;
    /// The allocation that holds these addresses, or why they are not this device's.
    fn inspect(&self, addresses: Range<u64>) -> Result<Extent>;

    /// Keeps the driver's own copies in order with a NIC's accesses to the allocation at `address`.
    /// This method and the next two are called only as far as the device's [`NicAccess`] allows.
    fn prepare_for_nics(&self, _address: u64) {}
    /// A dma-buf of whole host pages.
    fn export(&self, _pages: Range<u64>) -> Result<Fd> {
        Err(error!(Unsupported, "the device exports no dma-buf"))
    }
    /// Makes the writes that a NIC has completed visible to kernels.
    fn flush_nic_writes(&self) -> Result<()> {
        Ok(())
    }

    /// Queues a step with ascending strides as one call; false if the runtime has no such call.
    ///
    /// # Safety
    /// The runs stay readable and writable until the stream has passed the copy.
    unsafe fn copy_strided(&self, stream: Handle, direction: Direction, step: CopyStep) -> Result<bool>;

    /// Queues single runs, in any order.
    ///
    /// # Safety
    /// As for `copy_strided`.
    unsafe fn copy_runs(&self, stream: Handle, direction: Direction, runs: &mut Runs) -> Result<()>;
}

/// Runs in the form that both vendors' batch calls take.
#[derive(Debug, Default)]
pub(crate) struct Runs {
    pub sources: Vec<u64>,
    pub targets: Vec<u64>,
    pub lens: Vec<usize>,
}

impl Runs {
    /// The source, target and length of each.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64, usize)> {
        (0..self.lens.len()).map(|index| (self.sources[index], self.targets[index], self.lens[index]))
    }
}
