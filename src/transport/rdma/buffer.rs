//! Registered memory of the channel's own: what rails are probed with, and the slots for packed runs.

use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::queue::Role;
use super::registry::Registry;
use super::verbs::page_bytes;
use crate::error::{Error, Result, error};
use crate::layout::DType;
use crate::memory::View;
use crate::wire::regions::Table;

/// Two packets of the largest MTU, so that a path that is too narrow fails its probe.
pub(super) const PROBE_BYTES: u64 = 8 << 10;
pub(super) const SLOT_BYTES: u64 = 256 << 10;
pub(super) const SLOTS: usize = 8;

/// Whole pages, since older kernels take registered pages from a forked child.
struct Pages(u64, usize);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the view that owns this value has ended.
        let _ = unsafe { mm::munmap(self.0 as *mut libc::c_void, self.1) };
    }
}

pub(super) struct Buffer {
    pub address: u64,
    pub table: Table,
    _view: View,
}

/// A buffer that is made on first use.
pub(super) struct Lazy {
    len_bytes: u64,
    role: Role,
    buffer: Option<Buffer>,
}

impl Lazy {
    pub fn probe(role: Role) -> Self {
        Self { len_bytes: PROBE_BYTES, role, buffer: None }
    }

    pub fn slots(role: Role) -> Self {
        Self { len_bytes: SLOTS as u64 * SLOT_BYTES, role, buffer: None }
    }

    pub fn made(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }

    pub fn get(&mut self, registry: &Registry) -> Result<&Buffer> {
        let buffer = self.buffer.take().map_or_else(|| self.make(registry), Ok)?;
        Ok(self.buffer.insert(buffer))
    }

    fn make(&self, registry: &Registry) -> Result<Buffer> {
        let len = self.len_bytes.next_multiple_of(page_bytes()) as usize;
        // SAFETY: the kernel chooses free addresses, and the view owns the mapping.
        let (address, view) = unsafe {
            let data = mm::mmap_anonymous(
                std::ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            )
            .map_err(|cause| Error::os("map a buffer for rdma", cause))?;
            let address = data.expose_provenance() as u64;
            let owner = Arc::new(Pages(address, len));
            (address, View::from_raw(data.cast(), DType::U8, &[len as u64], None, true, Some(owner))?)
        };
        let table = registry.register(&view, self.role)?;
        Ok(Buffer {
            address,
            table: table.ok_or_else(|| error!(Io, "a NIC registers no memory"))?,
            _view: view,
        })
    }
}
