//! Threads that leave signals to the host program, and the ways in which they wait.

use std::any::Any;
use std::future::{Future, poll_fn};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::error::{Error, Result, error};

/// How long a thread polls before it sleeps.
pub(crate) const SPIN: Duration = Duration::from_micros(50);

/// What a panic carries.
pub(crate) type Panic = Box<dyn Any + Send>;

/// `catch_unwind` for a task, whose panic tokio would keep to itself.
pub(crate) async fn caught<T>(task: impl Future<Output = T>) -> Result<T, Panic> {
    let mut task = std::pin::pin!(task);
    poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(context))) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}

/// Locks, also after a panic: whoever caught that has already closed what it damaged.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps while `waiting` holds, for at most `timeout`.
pub(crate) fn wait_while<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout: Duration,
    waiting: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    changed.wait_timeout_while(guard, timeout, waiting).unwrap_or_else(PoisonError::into_inner).0
}

/// Polls briefly. It yields between tries, since whoever it waits for may share its core.
pub(crate) fn spin_until(ready: impl FnMut() -> bool) -> bool {
    spin_for(SPIN, ready)
}

/// How long to poll for something that comes again and again: longer, while that would have spared the last sleep.
#[derive(Debug, Default)]
pub(crate) struct Pace(AtomicBool);

impl Pace {
    /// Beside a longer wait, waking up costs next to nothing.
    const SPIN_MAX: Duration = Duration::from_micros(400);

    pub fn spin_until(&self, ready: impl FnMut() -> bool) -> bool {
        spin_for(if self.0.load(Ordering::Relaxed) { Self::SPIN_MAX } else { SPIN }, ready)
    }

    /// A wait that polling did not end has taken this long in all.
    pub fn record_sleep(&self, waited: Duration) {
        self.0.store(waited < Self::SPIN_MAX, Ordering::Relaxed);
    }
}

fn spin_for(limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
    if ready() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < limit {
        thread::yield_now();
        if ready() {
            return true;
        }
    }
    false
}

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Starts a thread named `tw-<name>` that takes only the signals that it causes itself.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises the set before it is read. A new thread inherits the mask.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS, libc::SIGTRAP] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(format!("tw-{name}")).spawn(body);
    // SAFETY: the call above stored the caller's mask in `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned.map_err(|cause| Error::os("start a thread", cause))
}

/// Waits for a thread, unless it is the caller's own.
pub(crate) fn join(handle: JoinHandle<()>) {
    if handle.thread().id() != thread::current().id() {
        let _ = handle.join();
    }
}

/// A tokio runtime on a thread of its own. Dropping it drops its tasks and joins the thread.
#[derive(Debug)]
pub(crate) struct Runtime {
    handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Runtime {
    /// How long closing waits for a name lookup, which cannot be interrupted.
    const LOOKUP_PATIENCE: Duration = Duration::from_millis(200);

    pub fn start(name: &str) -> Result<Self> {
        let (started, starting) = std::sync::mpsc::sync_channel(1);
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = spawn(name, move || {
            match Builder::new_current_thread().enable_all().thread_name("tw-lookup").build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                    runtime.shutdown_timeout(Self::LOOKUP_PATIENCE);
                }
                Err(cause) => drop(started.send(Err(cause))),
            }
        })?;
        let handle = starting.recv().unwrap_or_else(|gone| Err(std::io::Error::other(gone)));
        let handle = handle.map_err(|cause| Error::os("start a runtime", cause))?;
        Ok(Self { handle, running: Some((stop, thread)) })
    }

    /// Runs a future there and waits for it. Unlike `block_on`, this works inside the caller's own runtime.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = std::sync::mpsc::sync_channel(1);
        self.handle.spawn(async move { drop(done.send(work.await)) });
        result.recv().unwrap_or_else(|_| Err(error!(Internal, "a set-up task panicked")))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            join(thread);
        }
    }
}
