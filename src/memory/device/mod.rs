//! Device memory, behind one interface over CUDA and ACL.
//!
//! A process opens each device once, when it is first named, and keeps it. A device has two threads.
//! The worker runs whatever may wait for the device or for a peer, one job after the other. The
//! other, in `dma`, issues copies and polls events, and never waits.

mod acl;
mod allocation;
pub(crate) mod cuda;
mod direct;
mod dma;
mod flights;
mod host;
mod ready;
mod runtime;
mod staging;
mod stream;
#[cfg(test)]
mod tests;
mod use_guard;
mod views;

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, mpsc};

use crate::error::{Error, Result, ensure, error};
use crate::layout::Device;
use crate::os::fork::{self, PerProcess};
use crate::os::thread::{self, lock};
use crate::wire::device::{Identity, Uuid};
pub(crate) use allocation::{DeviceAllocation, Owned};
pub(crate) use direct::{DmaBuf, NicAccess};
pub(super) use host::ensure_host;
pub(crate) use ready::Readiness;
pub(crate) use runtime::Direction;
use runtime::{Handle, Runtime};
pub(crate) use staging::StagingSlot;
pub(crate) use stream::{DeviceEvent, DeviceStream};
pub(crate) use use_guard::UseGuard;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Process {
    id: OnceLock<u64>,
    open: Mutex<BTreeMap<Device, &'static Accelerator>>,
    /// Held while a device is opened, which can take seconds.
    opening: Mutex<()>,
}

static PROCESS: PerProcess<Process> = PerProcess::new();

/// A device that this process has opened.
pub(crate) struct Accelerator {
    identity: Identity,
    runtime: Box<dyn Runtime>,
    generation: u32,
    worker: mpsc::Sender<Job>,
    dma: mpsc::Sender<dma::Job>,
    known: Mutex<allocation::Known>,
    staging: [staging::Staging; 2],
}

impl std::fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device().fmt(f)
    }
}

impl Device {
    /// How many devices of its kind this process sees, or why their runtime cannot be used.
    pub fn count(self) -> Result<u32> {
        /// For each vendor, the first generation of this process that started its runtime.
        static STARTED: [AtomicU32; 2] = [const { AtomicU32::new(u32::MAX) }; 2];
        let (started, count): (_, fn() -> Result<u32>) = match self {
            Self::Cpu => return Ok(1),
            Self::Cuda(_) => (&STARTED[0], cuda::count),
            Self::Npu(_) => (&STARTED[1], acl::count),
        };
        ensure!(started.load(Ordering::Relaxed) >= fork::generation(), Unsupported, "{FORKED}");
        let count = count()?;
        started.store(fork::generation(), Ordering::Relaxed);
        host::note_driver();
        Ok(count)
    }

    /// The device that an address belongs to. One that belongs to none counts as the host's.
    pub fn of(address: u64) -> Self {
        let has = |kind: Self| kind.count().is_ok_and(|count| count > 0);
        if host::is_readable(address) {
            return Self::Cpu;
        }
        let gpu = has(Self::Cuda(0)).then(|| cuda::ordinal_of(address)).flatten().map(Self::Cuda);
        gpu.or_else(|| has(Self::Npu(0)).then(|| acl::ordinal_of(address))?.map(Self::Npu))
            .unwrap_or_default()
    }
}

const FORKED: &str =
    "a process that was forked after its parent used the device cannot use it; spawn it instead";

impl Accelerator {
    /// It blocks only the first time, so a device that a view has is safe to ask for under any lock.
    pub fn open(device: Device) -> Result<&'static Self> {
        let process = PROCESS.get();
        let find = || lock(&process.open).get(&device).copied();
        if let Some(open) = find() {
            return Ok(open);
        }
        let _opening = lock(&process.opening);
        if let Some(open) = find() {
            return Ok(open);
        }
        let fresh = crate::os::random_u64()?;
        let opened = Self::start(device, *process.id.get_or_init(|| fresh))
            .map_err(|error| error.context(format_args!("cannot use device {device}")))?;
        lock(&process.open).insert(device, opened);
        Ok(opened)
    }

    fn start(device: Device, process: u64) -> Result<&'static Self> {
        let (Device::Cuda(ordinal) | Device::Npu(ordinal)) = device else {
            return Err(error!(Internal, "it is no accelerator"));
        };
        let count = device.count()?;
        ensure!(
            ordinal < count,
            Unsupported,
            "it is not there: this process sees {count} devices of its kind"
        );
        Self::launch(device, process, move || match device {
            Device::Cuda(_) => Ok(Box::new(cuda::Cuda::open(ordinal, count)?)),
            _ => Ok(Box::new(acl::Acl::open(ordinal)?)),
        })
    }

    /// Starts its threads, and has the worker call `open`.
    fn launch(
        device: Device,
        process: u64,
        open: impl FnOnce() -> Result<Box<dyn Runtime>> + Send + 'static,
    ) -> Result<&'static Self> {
        let ((worker, jobs), (dma, copies)) = (mpsc::channel::<Job>(), mpsc::channel());
        let (hand_over, handed) = mpsc::channel();
        thread::spawn("device", move || jobs.into_iter().for_each(survive))?;
        thread::spawn("dma", move || handed.recv().into_iter().for_each(|opened| dma::run(opened, &copies)))?;
        let open = move || open().and_then(|runtime| runtime.enter().map(|_| runtime));
        let runtime = awaited(|then| _ = worker.send(Box::new(move || then(open()))))?;
        let identity = Identity { machine: crate::os::machine(), process, device, uuid: runtime.uuid() };
        let (known, staging) = Default::default();
        let opened: &Self = Box::leak(Box::new(Self {
            identity,
            runtime,
            generation: fork::generation(),
            worker,
            dma,
            known,
            staging,
        }));
        let _ = hand_over.send(opened);
        tracing::info!(%device, "opened a device");
        Ok(opened)
    }

    pub fn device(&self) -> Device {
        self.identity.device
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// The devices whose memory this one is known not to reach.
    pub fn unreachable(&self) -> &[Uuid] {
        self.runtime.unreachable()
    }

    fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    fn ensure_at_home(&self) -> Result<()> {
        ensure!(!self.is_inherited(), Unsupported, "cannot use device {}: {FORKED}", self.device());
        Ok(())
    }

    /// Makes the device's context current on this thread until the result drops.
    pub fn enter(&self) -> Result<Context<'_>> {
        self.ensure_at_home()?;
        let previous = self.runtime.enter().map_err(|error| error.context(self.device()))?;
        Ok(Context { accelerator: self, previous, thread: PhantomData })
    }

    /// Runs a job on the worker, in the device's context, once those before it have ended.
    pub fn on_worker(&self, job: impl FnOnce() + Send + 'static) {
        if self.is_inherited() {
            return std::mem::forget(job);
        }
        let _ = self.worker.send(Box::new(job));
    }

    /// A new stream. It needs the device's context to be current.
    pub fn stream(&'static self) -> Result<DeviceStream> {
        DeviceStream::new(self).map_err(|error| error.context(self.device()))
    }
}

/// Gives a thread its own context back when it drops.
pub(crate) struct Context<'a> {
    accelerator: &'a Accelerator,
    previous: Handle,
    thread: PhantomData<*const ()>,
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        self.accelerator.runtime.leave(self.previous);
    }
}

/// Makes a panic the call's error, which then takes the way of any other.
pub(crate) fn contained<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(Error::of_panic("a device's job", &*panic)))
}

/// A panic must not end a thread that every peer of the process needs. It drops the job's callback, which
/// whoever waits for the job notices.
fn survive(job: impl FnOnce()) {
    let _ = contained(|| {
        job();
        Ok(())
    });
}

/// Blocks until the callback that `start` is given has been called.
pub(crate) fn awaited<T: Send + 'static>(start: impl FnOnce(Box<dyn FnOnce(Result<T>) + Send>)) -> Result<T> {
    let (done, result) = mpsc::channel();
    start(Box::new(move |outcome| _ = done.send(outcome)));
    result.recv().unwrap_or_else(|_| Err(error!(Internal, "a device's thread dropped a job")))
}
