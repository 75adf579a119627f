//! The channels from device to device, on the doubles. Both ends are in this process.

use std::sync::Arc;

use super::{Channel, DEADLINE, Event, Expected, Recalled};
use crate::error::{ErrorKind, Result};
use crate::id::{PeerId, ReadId};
use crate::layout::{DType, Device, SgList};
use crate::link::Link;
use crate::memory::device::Accelerator;
use crate::memory::{Tensor, View};
use crate::order::RankId;
use crate::transport::Completion;
use crate::transport::device::*;
use crate::transport::ordered::{Dialer, QueueHandles};
use crate::wire::device::TargetDevice;
use crate::wire::transport::Transport::{self, *};

macro_rules! device_suite {
    ($name:ident, $($argument:expr),*) => {
        conformance_suite!($name, DeviceChannel::open($($argument),*),
            ignore = "needs the doubles: run `make test-devices`");
    };
}

device_suite!(cuda_ipc, CudaIpc, Path::Mapped, ["cuda:0", "cuda:1"]);
device_suite!(cuda_ipc_one_process, CudaIpc, Path::OneProcess, ["cuda:0", "cuda:1"]);
device_suite!(nccl, Nccl, Path::Library, ["cuda:0", "cuda:1"]);
device_suite!(nccl_one_device, Nccl, Path::OneDevice, ["cuda:0", "cuda:0"]);
device_suite!(hccl, Hccl, Path::Library, ["npu:0", "npu:1"]);

#[derive(Clone, Copy, PartialEq)]
enum Path {
    /// The reader claims to be another process, and the doubles let it open this one's handles.
    Mapped,
    OneProcess,
    Library,
    OneDevice,
}

/// Dials the owner's queues.
struct Loopback(Arc<QueueHandles>);

impl Dialer for Loopback {
    fn peer(&self) -> PeerId {
        PeerId(1)
    }

    fn dial(&self, from: RankId, to: RankId, then: Box<dyn FnOnce(Result<Link>) + Send>) {
        let (ours, theirs) = crate::os::socket::pair().unwrap();
        self.0.admit(PeerId(2), from, to, Link::new(theirs));
        then(Ok(Link::new(ours)));
    }
}

/// Each array has the owner's, then the reader's.
struct DeviceChannel {
    path: Path,
    devices: [Device; 2],
    queues: [Arc<QueueHandles>; 2],
    owner: Option<Box<dyn DeviceOwnerEnd>>,
    reader: Option<Box<dyn DeviceReaderEnd>>,
    to_reader: Arc<Outbox>,
    target_device: TargetDevice,
    counted_at_start: u64,
}

impl Path {
    /// The bytes that the doubles have seen take it.
    fn counted_bytes(self) -> u64 {
        doubles::counter(match self {
            Self::Mapped => "ipc_bytes",
            Self::Library => "received_bytes",
            Self::OneProcess | Self::OneDevice => "d2d_bytes",
        })
    }
}

impl DeviceChannel {
    fn open(transport: Transport, path: Path, devices: [&str; 2]) -> Self {
        let devices = devices.map(|name| name.parse().unwrap());
        let queues = [DEADLINE; 2].map(QueueHandles::new);
        let outboxes = [|| {}; 2].map(Outbox::new);
        let context = |side: usize| ChannelContext {
            reader: PeerId(2),
            outbox: Arc::clone(&outboxes[side]),
            device_queues: Arc::clone(&queues[side]),
            dialer: Some(Arc::new(Loopback(Arc::clone(&queues[0])))),
        };
        let accelerator = Accelerator::open(devices[1]).unwrap();
        let mut target_device = TargetDevice {
            identity: accelerator.identity,
            unreachable: Vec::new(),
            direct: false,
            transports: vec![transport],
            insists: true,
            for_group: false,
            queue: transport.is_ordered().then(|| queues[1].address(accelerator)),
        };
        target_device.identity.process ^= u64::from(path == Path::Mapped);
        let (owner, reader) =
            (open_owner(transport, context(0)).ok(), open_reader(transport, context(1)).ok());
        let ([to_reader, _], counted_at_start) = (outboxes, path.counted_bytes());
        Self { path, devices, queues, owner, reader, to_reader, target_device, counted_at_start }
    }
}

impl Channel for DeviceChannel {
    type Locator = Vec<u8>;
    const PIECE_BYTES_MIN: u64 = 1;
    const FAILS_BY_PIECE: bool = true;

    fn expected(&self) -> Expected {
        let (recalled, without_owner) = match self.path {
            Path::Mapped => (Recalled::MayBeRead, Ok(Vec::new())),
            Path::OneProcess => (Recalled::Fails, Ok(vec![(0, ErrorKind::Withdrawn)])),
            Path::Library => (Recalled::Stale, Ok(vec![(0, ErrorKind::PeerLost)])),
            Path::OneDevice => (Recalled::Stale, Ok(Vec::new())),
        };
        Expected { recalled, without_owner }
    }

    fn allocate(&self, is_target: bool, bytes: Vec<u8>, shape: &[u64]) -> View {
        let view = Tensor::empty_on(self.devices[usize::from(is_target)], DType::U8, shape).unwrap().view();
        view.copy_from(&bytes).unwrap();
        view
    }

    fn grant(&mut self, read: ReadId, views: Vec<View>) -> Vec<Vec<u8>> {
        let (owner, reader) = (self.owner.as_mut().unwrap(), self.reader.as_mut().unwrap());
        let (mut sources, mut locators) = (Vec::new(), Vec::new());
        for (index, view) in (0..).zip(views) {
            let source =
                DeviceSource { index, sg_list: view.layout().sg_list(), view, _guards: [None, None] };
            locators.push(owner.accept(&source, &self.target_device).unwrap());
            sources.push(source);
        }
        owner.serve(read, sources, &self.target_device);
        self.to_reader.take().iter().for_each(|message| reader.handle_control(message).unwrap());
        locators
    }

    /// To `cuda_ipc` the second is an SG list in no export, and to the others an unknown rank.
    fn forge(sg_list: SgList) -> [Vec<u8>; 2] {
        [Vec::new(), encode(&(1u8, sg_list, Vec::<u64>::new()))]
    }

    unsafe fn pull(&mut self, read: ReadId, targets: Vec<DeviceTarget>, completion: Arc<Completion>) {
        // SAFETY: the caller's contract.
        unsafe { self.reader.as_mut().unwrap().pull(read, targets, completion) };
    }

    fn assert_path(&self, len_bytes: u64) {
        // A new pair of HCCL's first sends one byte each way.
        let counted = self.path.counted_bytes() - self.counted_at_start;
        assert!((len_bytes..=len_bytes + 2).contains(&counted), "{counted}");
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Abort(read) => self.reader.as_mut().unwrap().abort(read),
            Event::Recall(read, index) => self.owner.as_mut().unwrap().sources().recall(read, index),
            Event::Release(read) => self.owner.as_mut().unwrap().sources().release(read),
            Event::DropOwner => {
                self.owner = None;
                self.queues[0].close();
            }
            Event::DropReader => self.reader = None,
        }
    }
}

impl Drop for DeviceChannel {
    fn drop(&mut self) {
        self.queues.iter().for_each(|queues| queues.close());
    }
}
