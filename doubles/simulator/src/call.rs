//! One call into the simulator: it holds the lock, knows its fault, and can wait.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use crate::device::{DeviceId, Vendor};
use crate::engine;
use crate::faults::{Fault, Trip};
use crate::report::{CALLING, log};
use crate::sim::Sim;
use crate::stream::{Copy, Work};

/// The simulator, and the pid that started it.
static SIM: OnceLock<(u32, Mutex<Sim>)> = OnceLock::new();
/// Threads that want the lock. The engine steps aside for them, since the lock is not fair.
pub static CALLERS: AtomicUsize = AtomicUsize::new(0);
pub static CHANGED: Condvar = Condvar::new();

const PANICKED: &str = "a panic in the simulator aborts the process";

pub fn lock() -> MutexGuard<'static, Sim> {
    let (pid, sim) = SIM.get_or_init(|| {
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(handle_exit) };
        engine::start();
        (std::process::id(), Mutex::new(Sim::new()))
    });
    require!(*pid == std::process::id(), "G7", "used in a child that was forked after the runtime started");
    CALLERS.fetch_add(1, SeqCst);
    let guard = sim.lock().expect(PANICKED);
    CALLERS.fetch_sub(1, SeqCst);
    guard
}

extern "C" fn handle_exit() {
    if SIM.get().is_some_and(|(pid, _)| *pid == std::process::id()) {
        CALLING.set("exit");
        lock().handle_exit();
    }
}

pub struct Call {
    /// `None` only while the call waits.
    sim: Option<MutexGuard<'static, Sim>>,
    pub name: &'static str,
    pub fault: Option<Fault>,
}

impl Call {
    /// A call of the test's own, which is not counted and has no fault.
    pub fn of_test(name: &'static str) -> Self {
        CALLING.set(name);
        Self { sim: Some(lock()), name, fault: None }
    }

    pub fn new(vendor: Vendor, name: &'static str) -> Self {
        let mut call = Self::of_test(name);
        call.count(name, 1);
        let sim = &mut *call;
        call.fault = sim.faults.due(name, &mut sim.fault_random);
        match call.fault {
            Some(Fault::Sleep(time)) => call.sleep(time),
            Some(Fault::Lost) => {
                // A call without a context, such as an event query, could be about any device.
                let current = call.current(vendor);
                let all: Vec<_> = (0..).map_while(|ordinal| call.by_ordinal(vendor, ordinal)).collect();
                current.map_or(all, |id| vec![id]).into_iter().for_each(|id| call.lose(id));
                call.wake_waiters();
            }
            _ => {}
        }
        call
    }

    /// The error code that the test wants from this call.
    pub fn injected(&self) -> Result<(), i32> {
        if let Some(Fault::Error(code)) = self.fault { Err(code) } else { Ok(()) }
    }

    pub fn trip(&self) -> Option<Trip> {
        if let Some(Fault::Trip(trip)) = self.fault { Some(trip) } else { None }
    }

    /// The code with which the test wants this call's task to fail on the device.
    pub fn failure(&mut self, stream: usize) -> Option<i32> {
        let Some(Fault::Fail(code)) = self.fault else { return None };
        let vendor = self.stream(stream).device.vendor();
        require!(vendor == Vendor::Ascend, "setting", "only an NPU goes on after a task has failed");
        Some(code)
    }

    pub fn sleep(&mut self, time: Duration) {
        self.sim = None;
        std::thread::sleep(time);
        self.sim = Some(lock());
    }

    /// Whether `done` came true within the limit. A long wait is logged as a stall.
    pub fn wait(&mut self, what: &str, limit: Option<Duration>, done: impl Fn(&Sim) -> bool) -> bool {
        let start = Instant::now();
        let mut stall = Some(Duration::from_millis(self.settings.stall_ms));
        while !done(self) {
            let waited = start.elapsed();
            if limit.is_some_and(|limit| waited >= limit) {
                return false;
            }
            if stall.take_if(|stall| waited >= *stall).is_some() {
                log("stall", format_args!("{} waits for {what}", self.name));
            }
            let until = limit.into_iter().chain(stall).min().unwrap_or(Duration::MAX);
            let guard = self.sim.take().expect("the call holds the lock");
            self.sim = Some(CHANGED.wait_timeout(guard, until - waited).expect(PANICKED).0);
        }
        true
    }

    /// For a change that the engine did not make.
    pub fn wake_waiters(&self) {
        CHANGED.notify_all();
    }

    pub fn enqueue_copies(&mut self, stream: usize, copies: Vec<Copy>) {
        let work = self.failure(stream).map_or(Work::Copies(copies, self.trip()), Work::Fail);
        self.enqueue(stream, work);
    }

    /// Whether all that is queued now on the stream has run within the limit.
    pub fn wait_for_stream(&mut self, stream: usize, limit: Option<Duration>) -> bool {
        let now = self.new_id();
        self.wait("a stream", limit, |sim| sim.stream_has_run(stream, now))
    }

    /// Waits for all that is queued now on a device, or with `None` on every GPU.
    pub fn wait_for_device(&mut self, device: Option<DeviceId>) {
        let now = self.new_id();
        self.wait("the whole device", None, |sim| sim.has_run(device, now));
    }
}

impl Deref for Call {
    type Target = Sim;

    fn deref(&self) -> &Sim {
        self.sim.as_ref().expect("the call holds the lock")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Sim {
        self.sim.as_mut().expect("the call holds the lock")
    }
}
