//! `cuda_ipc`: the reader maps the owner's allocation, and copies on its own device.
//!
//! A handle stands for a whole allocation, and is costly to open. So it is sent once for each link,
//! and stays open until the owner's last view of that allocation has gone. Within one process a
//! handle cannot be opened, and the reader copies from the owner's own view instead.

mod import;
mod latch;
mod reader;

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::device::{ChannelContext, DeviceOwnerEnd, DeviceSource, Outbox, ServedSources, decode, encode};
use super::registry::{DeviceSpec, Spec};
use crate::error::{Result, ensure, error};
use crate::id::ReadId;
use crate::layout::{Device, SgList};
use crate::memory::device::{DeviceAllocation, Owned, cuda};
use crate::wire::device::TargetDevice;
use crate::wire::message::Transport;
use reader::Reader;

pub(super) const SPEC: Spec = Spec::Device(DeviceSpec {
    serves: |_, device| matches!(device, Device::Cuda(_)),
    maps_devices: true,
    is_ordered: false,
    needs_naming: false,
    probe: |_| probe(),
    open_owner: |_, context| Ok(Box::new(Owner::new(context)?)),
    open_reader: |context| Ok(Box::new(Reader::new(context))),
});

fn probe() -> Result<()> {
    let count = Device::Cuda(0).count().map_err(|reason| reason.context("cuda_ipc needs CUDA"))?;
    ensure!(count > 0, Unsupported, "cuda_ipc needs a GPU, and the CUDA driver shows none");
    Ok(())
}

#[derive(Debug, Serialize, Deserialize)]
struct Export {
    id: u64,
    /// The reader takes it before it opens the handle. All the exports of a channel name the same one.
    latch: u64,
    /// In the owner.
    addresses: Range<u64>,
    #[serde(with = "serde_bytes")]
    handle: [u8; 64],
}

/// From the owner. The reader answers `Unused` with the id, once it has closed the handle.
#[derive(Debug, Serialize, Deserialize)]
enum ControlMessage {
    Exported(Export),
    Unused(u64),
}

#[derive(Debug, Serialize, Deserialize)]
enum Locator {
    /// In the reader's own process.
    Local,
    /// In the owner's addresses, with the ids of the exports in which it lies.
    Exported { sg_list: SgList, exports: Vec<u64> },
}

struct Owner {
    outbox: Arc<Outbox>,
    latch: u64,
    /// What the reader may have open. Memory of our own is not freed meanwhile.
    exported: FxHashMap<u64, Option<Arc<Owned>>>,
    /// The pieces for a reader in this process, which finds them by its own id.
    local: ServedSources,
}

impl Owner {
    fn new(context: ChannelContext) -> Result<Self> {
        let latch = crate::os::random_u64()?;
        let local = ServedSources::new((Transport::CudaIpc, context.reader.get()));
        Ok(Self { outbox: context.outbox, latch, exported: FxHashMap::default(), local })
    }

    fn export(&mut self, allocation: &DeviceAllocation) -> Result<u64> {
        let DeviceAllocation { id, ref extent, accelerator, .. } = *allocation;
        if self.exported.contains_key(&id) {
            return Ok(id);
        }
        ensure!(extent.exportable, Unsupported, "the offer's memory cannot be exported");
        let (_context, mut handle) = (accelerator.enter()?, sys::CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the pointer is to a local, and the driver only looks the address up.
        let result = unsafe { sys::cuIpcGetMemHandle(&mut handle, extent.addresses.start) };
        cuda::check("cuIpcGetMemHandle", result)?;
        let (addresses, handle) =
            (extent.addresses.clone(), handle.reserved.map(|byte| byte.to_ne_bytes()[0]));
        self.outbox.send(&ControlMessage::Exported(Export { id, latch: self.latch, addresses, handle }));
        let outbox = Arc::clone(&self.outbox);
        allocation.life.on_end(move || outbox.send(&ControlMessage::Unused(id)));
        self.exported.insert(id, allocation.owned.clone());
        Ok(id)
    }
}

fn is_local(source: &DeviceSource, target_device: &TargetDevice) -> bool {
    source.view.accelerator().is_some_and(|ours| ours.identity.process == target_device.identity.process)
}

impl DeviceOwnerEnd for Owner {
    fn accept(&mut self, source: &DeviceSource, target_device: &TargetDevice) -> Result<Vec<u8>> {
        let gpu = source.view.accelerator().filter(|ours| Transport::CudaIpc.serves(ours.device()));
        let gpu = gpu.ok_or_else(|| error!(Unsupported, "the offer is not on a GPU"))?;
        if is_local(source, target_device) {
            return Ok(encode(&Locator::Local));
        }
        let (ours, theirs) = (gpu.identity, target_device.identity);
        ensure!(ours.machine == theirs.machine, Unsupported, "the two GPUs are in different machines");
        let are_apart = target_device.unreachable.contains(&ours.uuid)
            || gpu.properties.unreachable.contains(&theirs.uuid);
        ensure!(!are_apart, Unsupported, "the two GPUs have no peer access to each other");
        let (all, bounds) = (source.view.allocations(), source.view.layout().bounds());
        let meets_view =
            |addresses: &Range<u64>| addresses.start < bounds.end && bounds.start < addresses.end;
        let used = all.iter().filter(|allocation| meets_view(&allocation.extent.addresses));
        let exports = used.map(|allocation| self.export(allocation)).collect::<Result<_>>()?;
        Ok(encode(&Locator::Exported { sg_list: source.sg_list.clone(), exports }))
    }

    fn serve(&mut self, read: ReadId, sources: Vec<DeviceSource>, target_device: &TargetDevice) {
        if sources.iter().any(|source| is_local(source, target_device)) {
            self.local.insert(read, sources);
        }
    }

    fn sources(&mut self) -> &mut ServedSources {
        &mut self.local
    }

    fn handle_control(&mut self, message: &[u8]) -> Result<()> {
        decode(message).map(|closed: u64| _ = self.exported.remove(&closed))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let open: Vec<_> = self.exported.drain().filter_map(|(_, owned)| owned).collect();
        if !open.is_empty() {
            latch::keep_while_taken(self.latch, open);
        }
    }
}
