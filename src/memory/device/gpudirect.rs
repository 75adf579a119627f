//! What it takes for a NIC to reach device memory itself (GPUDirect RDMA).

use std::ops::Range;

use super::Accelerator;
use crate::error::Result;
use crate::os::Fd;

/// What a device offers. By default nothing, and its memory is staged.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct NicAccess {
    pub dma_buf: bool,
    /// The kernel pins its addresses like the host's.
    pub peer_memory: bool,
    /// Kernels see what a NIC has written, at the latest after a flush.
    pub writable: bool,
    pub needs_flush: bool,
}

/// Exported device memory, in which the wanted addresses begin at `offset`.
pub(crate) struct DmaBuf {
    pub fd: Fd,
    pub offset: u64,
}

impl Accelerator {
    pub fn nic_access(&self) -> NicAccess {
        self.runtime.nic_access()
    }

    /// Keeps the driver's own copies in order with a NIC's accesses to the allocation at `address`.
    pub fn prepare_for_nics(&self, address: u64) -> Result<()> {
        self.enter().map(|_context| self.runtime.prepare_for_nics(address))
    }

    pub fn export(&self, addresses: &Range<u64>) -> Result<DmaBuf> {
        // SAFETY: it has no preconditions.
        let (_context, page_bytes) = (self.enter()?, unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64);
        let pages = addresses.start / page_bytes * page_bytes..addresses.end.next_multiple_of(page_bytes);
        Ok(DmaBuf { offset: addresses.start - pages.start, fd: self.runtime.export(pages)? })
    }

    /// Makes the writes that a NIC has completed visible to kernels.
    pub fn flush_nic_writes(&self) -> Result<()> {
        if !self.nic_access().needs_flush {
            return Ok(());
        }
        let _context = self.enter()?;
        self.runtime.flush_nic_writes()
    }
}
