//! `cuda_ipc`: the reader maps the owner's allocation, and copies on its own device.
//!
//! A handle stands for a whole allocation, and is costly to open. So it is sent once for each link,
//! and stays open until the owner's last view of that allocation has gone. Within one process a
//! handle cannot be opened, and the reader borrows the owner's piece instead.

mod import;
mod latch;
mod reader;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::device::{ChannelContext, DeviceOwnerEnd, DeviceSource, decode, encode};
use super::registry::{DeviceSpec, Spec};
use crate::error::{Result, ensure, error};
use crate::id::{PeerId, ReadId};
use crate::layout::{Device, SgList};
use crate::memory::device::{DeviceAllocation, Owned, cuda};
use crate::os::fork::PerProcess;
use crate::os::thread::lock;
use crate::wire::device::TargetDevice;
pub(super) use reader::Reader;

type LocalSources = FxHashMap<(PeerId, ReadId), FxHashMap<u32, Arc<DeviceSource>>>;

/// The pieces that are granted to readers of this process.
static LOCAL_SOURCES: PerProcess<Mutex<LocalSources>> = PerProcess::new();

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
    Local,
    Exported { sg_list: SgList, exports: Vec<u64> },
}

pub(super) struct Owner {
    context: ChannelContext,
    latch: u64,
    /// What the reader may have open. Memory of our own is not freed meanwhile.
    exported: FxHashMap<u64, Option<Arc<Owned>>>,
    local: FxHashSet<ReadId>,
}

impl Owner {
    pub fn new(context: ChannelContext) -> Result<Self> {
        let latch = crate::os::random_u64()?;
        Ok(Self { context, latch, exported: FxHashMap::default(), local: FxHashSet::default() })
    }

    fn export(&mut self, allocation: &DeviceAllocation) -> Result<u64> {
        let DeviceAllocation { id, ref extent, accelerator, .. } = *allocation;
        if self.exported.contains_key(&id) {
            return Ok(id);
        }
        ensure!(extent.exportable, Unsupported, "the offer's memory cannot be exported");
        let (_context, mut handle) = (accelerator.enter()?, sys::CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the pointer is to a local, and the driver only looks the address up.
        cuda::check("cuIpcGetMemHandle", unsafe {
            sys::cuIpcGetMemHandle(&mut handle, extent.addresses.start)
        })?;
        let (handle, outbox) =
            (handle.reserved.map(|byte| byte.to_ne_bytes()[0]), Arc::clone(&self.context.outbox));
        outbox.send(&ControlMessage::Exported(Export {
            id,
            latch: self.latch,
            addresses: extent.addresses.clone(),
            handle,
        }));
        allocation.life.on_end(move || outbox.send(&ControlMessage::Unused(id)));
        self.exported.insert(id, allocation.owned.clone());
        Ok(id)
    }
}

fn is_at_home(source: &DeviceSource, target_device: &TargetDevice) -> bool {
    source.view.accelerator().is_some_and(|ours| ours.identity().process == target_device.identity.process)
}

impl DeviceOwnerEnd for Owner {
    fn accept(&mut self, source: &DeviceSource, target_device: &TargetDevice) -> Result<Vec<u8>> {
        let gpu = source.view.accelerator().filter(|ours| matches!(ours.device(), Device::Cuda(_)));
        let gpu = gpu.ok_or_else(|| error!(Unsupported, "the offer is not on a GPU"))?;
        if is_at_home(source, target_device) {
            return Ok(encode(&Locator::Local));
        }
        let (ours, theirs) = (gpu.identity(), target_device.identity);
        ensure!(ours.machine == theirs.machine, Unsupported, "the two GPUs are in different machines");
        ensure!(
            !target_device.unreachable.contains(&ours.uuid) && !gpu.unreachable().contains(&theirs.uuid),
            Unsupported,
            "the two GPUs have no peer access to each other"
        );
        let (all, bounds) = (source.view.allocations(), source.view.layout().bounds());
        let used = all.iter().filter(|allocation| {
            allocation.extent.addresses.start < bounds.end && bounds.start < allocation.extent.addresses.end
        });
        let exports = used.map(|allocation| self.export(allocation)).collect::<Result<_>>()?;
        Ok(encode(&Locator::Exported { sg_list: source.sg_list.clone(), exports }))
    }

    fn serve(&mut self, read: ReadId, sources: Vec<DeviceSource>, target_device: &TargetDevice) {
        if sources.iter().any(|source| is_at_home(source, target_device)) {
            let sources = sources.into_iter().map(|source| (source.index, Arc::new(source))).collect();
            lock(LOCAL_SOURCES.get()).insert((self.context.reader, read), sources);
            self.local.insert(read);
        }
    }

    fn recall(&mut self, read: ReadId, index: u32) {
        let source = lock(LOCAL_SOURCES.get())
            .get_mut(&(self.context.reader, read))
            .and_then(|local| local.remove(&index));
        drop(source);
    }

    fn release(&mut self, read: ReadId) {
        let sources = self
            .local
            .take(&read)
            .and_then(|read| lock(LOCAL_SOURCES.get()).remove(&(self.context.reader, read)));
        drop(sources);
    }

    fn handle_control(&mut self, message: &[u8]) -> Result<()> {
        decode(message).map(|closed: u64| _ = self.exported.remove(&closed))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.local.clone().into_iter().for_each(|read| self.release(read));
        let open: Vec<_> = self.exported.drain().filter_map(|(_, owned)| owned).collect();
        if !open.is_empty() {
            latch::keep_while_taken(self.latch, open);
        }
    }
}
