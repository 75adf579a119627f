//! Device memory, behind one interface over the runtimes of all vendors.
//!
//! A process opens each device once, when it is first named, and keeps it. A device has two threads.
//! The worker runs whatever may wait for the device or for a peer, one job after the other. The
//! other, in `dma`, issues copies and polls events, and never waits.

mod allocation;
pub(crate) mod collective;
mod copy_queue;
mod dma;
mod host;
mod ready;
mod runtime;
mod staging;
mod stream;
#[cfg(test)]
mod tests;
mod use_guard;
mod vendor;
mod views;

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock, mpsc};

use crate::error::{Error, Result, ensure, error};
use crate::layout::Device;
use crate::os::fork::{self, PerProcess};
use crate::os::thread::{self, lock};
use crate::wire::device::Identity;
use allocation::Allocations;
pub(crate) use allocation::{DeviceAllocation, Owned};
use dma::DmaQueue;
pub(crate) use dma::poll_interval;
pub(super) use host::ensure_host;
pub(crate) use ready::Readiness;
pub(crate) use runtime::Direction;
use runtime::{Handle, Opened, Properties, Runtime};
pub(crate) use staging::{StagingPool, StagingSlot};
pub(crate) use stream::{DeviceEvent, DeviceStream};
pub(crate) use use_guard::UseGuard;
pub(crate) use vendor::{VENDORS, Vendor, cuda};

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
    pub identity: Identity,
    pub vendor: &'static Vendor,
    pub properties: Properties,
    runtime: Box<dyn Runtime>,
    generation: u32,
    worker: mpsc::Sender<Job>,
    pub dma: DmaQueue,
    allocations: Allocations,
    staging: staging::Pools,
}

impl std::fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device().fmt(f)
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
        let (Some(vendor), Some(ordinal)) = (Vendor::of(device), device.ordinal()) else {
            return Err(error!(Internal, "it is no accelerator"));
        };
        let count = vendor.count()?;
        ensure!(
            ordinal < count,
            Unsupported,
            "it is not there: this process sees {count} devices of its kind"
        );
        Self::launch(vendor, device, process, move || (vendor.open)(ordinal, count))
    }

    /// Starts its threads, and has the worker call `open`.
    fn launch(
        vendor: &'static Vendor,
        device: Device,
        process: u64,
        open: impl FnOnce() -> Result<Opened> + Send + 'static,
    ) -> Result<&'static Self> {
        let (worker, jobs) = mpsc::channel::<Job>();
        let (hand_over, handed) = mpsc::channel();
        thread::spawn("device", move || jobs.into_iter().for_each(survive))?;
        let dma = DmaQueue::start(handed)?;
        let open = move || open().and_then(|opened| opened.0.enter().map(|_| opened));
        let (runtime, properties) = awaited(|then| _ = worker.send(Box::new(move || then(open()))))?;
        let identity = Identity { machine: crate::os::machine(), process, device, uuid: properties.uuid };

        let opened: &Self = Box::leak(Box::new(Self {
            identity,
            vendor,
            properties,
            runtime,
            generation: fork::generation(),
            worker,
            dma,
            allocations: Allocations::default(),
            staging: staging::Pools::default(),
        }));
        let _ = hand_over.send(opened);
        tracing::info!(%device, "opened a device");
        Ok(opened)
    }

    pub fn device(&self) -> Device {
        self.identity.device
    }

    /// `direction` is to or from the host.
    pub fn staging(&'static self, direction: Direction) -> StagingPool {
        StagingPool { accelerator: self, direction }
    }

    /// Has the staging memory pinned now, since later that would wait for whatever runs on the device.
    pub fn prepare_staging(&'static self) {
        self.staging(Direction::ToHost).await_slot(drop);
        self.staging(Direction::ToDevice).await_slot(drop);
    }

    fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    fn ensure_not_inherited(&self) -> Result<()> {
        ensure!(!self.is_inherited(), Unsupported, "cannot use device {}: {FORKED}", self.device());
        Ok(())
    }

    /// Makes the device's context current on this thread until the result drops.
    pub fn enter(&self) -> Result<Context<'_>> {
        self.ensure_not_inherited()?;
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
}

/// The way to a device's runtime. It gives the thread its own context back when it drops.
pub(crate) struct Context<'a> {
    accelerator: &'a Accelerator,
    previous: Handle,
    thread: PhantomData<*const ()>,
}

impl std::ops::Deref for Context<'_> {
    type Target = dyn Runtime;

    fn deref(&self) -> &Self::Target {
        &*self.accelerator.runtime
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        self.leave(self.previous);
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
