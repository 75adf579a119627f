//! An owner's allocations as the reader has opened them.
//!
//! Opening and closing may wait for the device, so both happen on its worker.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;

use super::Export;
use crate::error::{Result, error};
use crate::layout::{CopyStep, Residence, SgList};
use crate::memory::device::{Accelerator, contained, cuda};
use crate::os::Fd;
use crate::transport::device::Outbox;

/// An export, of whose end the owner is told once no device has it open.
pub(super) struct ReceivedExport {
    pub export: Export,
    pub outbox: Arc<Outbox>,
    pub _latch: Arc<Fd>,
}

impl Drop for ReceivedExport {
    fn drop(&mut self) {
        self.outbox.send(&self.export.id);
    }
}

/// An export on one device of the reader.
pub(super) struct Import {
    pub accelerator: &'static Accelerator,
    received: Arc<ReceivedExport>,
    address: OnceLock<Result<u64>>,
}

impl Import {
    pub fn new(received: &Arc<ReceivedExport>, accelerator: &'static Accelerator) -> Self {
        Self { accelerator, received: Arc::clone(received), address: OnceLock::new() }
    }

    pub fn is_open(&self) -> bool {
        self.address.get().is_some_and(Result::is_ok)
    }

    /// Only for the device's worker.
    pub fn open(&self) -> Result<u64> {
        let open = || {
            let reserved = self.received.export.handle.map(|byte| std::ffi::c_char::from_ne_bytes([byte]));
            let (mut address, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
            // SAFETY: the pointer is to a local, and the driver checks the handle.
            let result =
                unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, sys::CUipcMemHandle { reserved }, flags) };
            cuda::check("cuIpcOpenMemHandle", result).map(|()| address)
        };
        self.address.get_or_init(|| contained(open)).clone()
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(&Ok(address)) = self.address.get() {
            let received = Arc::clone(&self.received);
            self.accelerator.on_worker(move || {
                // SAFETY: each copy holds its imports until it has ended.
                let _ = unsafe { sys::cuIpcCloseMemHandle(address) };
                drop(received);
            });
        }
    }
}

/// A piece in the owner's addresses, and the imports in which it lies.
pub(super) struct Remote {
    pub sg_list: SgList,
    /// Sorted by the owner's addresses.
    pub imports: Vec<Arc<Import>>,
}

impl Remote {
    pub fn new(sg_list: SgList, mut imports: Vec<Arc<Import>>, accelerator: &Accelerator) -> Self {
        imports.sort_unstable_by_key(|import| import.received.export.addresses.start);
        let ranges = imports.iter().map(|import| &import.received.export.addresses);
        let boundaries = ranges.flat_map(|addresses| [addresses.start, addresses.end]).collect();
        Self { sg_list: sg_list.residing(&Residence::new(accelerator.device(), boundaries)), imports }
    }

    /// The step with our address for its source. A step crosses no boundary, so its first byte decides.
    pub fn translate(&self, step: CopyStep) -> Result<CopyStep> {
        let after =
            self.imports.partition_point(|import| import.received.export.addresses.start <= step.source);
        let import = after.checked_sub(1).map(|index| &self.imports[index]);
        match import.map(|import| (&import.received.export.addresses, import.address.get())) {
            Some((addresses, Some(Ok(base)))) if step.source < addresses.end => {
                Ok(CopyStep { source: base + (step.source - addresses.start), ..step })
            }
            _ => Err(error!(Io, "the owner named memory outside its exports")),
        }
    }
}
