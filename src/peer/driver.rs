//! The threads that run a peer's engine: a waiting caller while it polls, else one in the background.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::engine::{Ended, Engine, Event, Keeper, Mailbox, Uplink};
use super::options::{Candidacy, Settings};
use super::setup::Setup;
use crate::error::{Error, Result, error};
use crate::id::{OpId, PeerId};
use crate::os::thread::{self, Runtime, lock, spin_until};
use crate::os::{Poller, Tokens, Waker, wait_readable};
use crate::progress::Runner;
use crate::store::spill::SpillFile;
use crate::transport::Workers;
use crate::wire::directory::{Contact, Reply, Request};

/// How long a waiting caller serves the links. It is short, since a signal may take the caller away.
const DRIVE: Duration = Duration::from_millis(2);
/// The tokens of the background thread's poller.
const LINKS: u64 = 0;
const ALARM: u64 = 1;
/// How long closing waits for the node to take the last messages.
const FAREWELL: Duration = Duration::from_secs(1);

/// Takes messages of one kind, on any thread.
pub(crate) type Sink<T> = Box<dyn Fn(T) + Send>;

/// What makes a peer the store of a node.
pub(crate) struct Hosting {
    pub store_bytes: u64,
    pub spill: Option<(SpillFile, u64)>,
    /// For the leader's store: the interface that the node listens on, and the way to its directory.
    pub beside: Option<(std::net::IpAddr, Attach)>,
}

/// Enters the store in the directory. It is given where replies go, and returns where requests go.
type Attach = Box<dyn FnOnce(Contact, Sink<Reply>) -> Sink<Request>>;

pub(super) struct Shared {
    /// The engine, or why it has stopped.
    engine: Mutex<Result<Engine>>,
    /// The engine's links and its mailbox.
    poller: Arc<Poller>,
    /// Where the background thread sleeps: `poller`, unless a caller is polling that, and `alarm`.
    outer: Poller,
    alarm: Waker,
    /// A caller is serving the links. While it is asleep, whoever ends an op rings `ended`.
    driven: AtomicBool,
    driver_asleep: AtomicBool,
    ended: Waker,
    workers: Arc<Workers>,
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Shared")
    }
}

impl Shared {
    pub fn new(
        setup: &Arc<Setup>,
        uplink: Uplink,
        keeper: Option<Box<Keeper>>,
        workers: Arc<Workers>,
        mailbox: Arc<Mailbox>,
    ) -> Result<Arc<Self>> {
        let (poller, outer, alarm) = (Arc::new(Poller::new()?), Poller::new()?, Waker::new()?);
        outer.add(&*poller, LINKS, EventFlags::IN)?;
        outer.add(&alarm, ALARM, EventFlags::IN)?;
        let (driven, driver_asleep) = Default::default();
        let engine =
            Mutex::new(Ok(Engine::new(Arc::clone(setup), uplink, keeper, &poller, &workers, mailbox)?));
        Ok(Arc::new(Self {
            engine,
            poller,
            outer,
            alarm,
            driven,
            driver_asleep,
            ended: Waker::new()?,
            workers,
        }))
    }

    /// Changes the engine, writes what that has queued, and ends the ops that it has ended.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut guard = lock(&self.engine);
        let engine = guard.as_mut().map_err(|stopped| stopped.clone())?;
        let changed =
            catch_unwind(AssertUnwindSafe(|| (change(engine), engine.end_turn(), engine.alarm_moved())));
        let (value, ended, alarm_moved) = match changed {
            Ok(changed) => changed,
            Err(panic) => {
                let error = Error::of_panic("the peer", &*panic);
                self.stop(guard, error.clone());
                return Err(error);
            }
        };
        drop(guard);
        if alarm_moved {
            self.alarm.wake();
        }
        self.post(ended);
        Ok(value)
    }

    fn post(&self, ended: Ended) {
        if ended.post() && self.driver_asleep.load(Ordering::SeqCst) {
            self.ended.wake();
        }
    }

    fn poll(&self, ready: &mut Tokens) -> bool {
        *ready = self.poller.wait::<16>(Duration::ZERO);
        !ready.is_empty()
    }

    /// The background thread.
    fn run(&self) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.serve())) {
            self.stop(lock(&self.engine), Error::of_panic("the peer", &*panic));
        }
    }

    fn serve(&self) {
        let mut ready = Tokens::new();
        while let Ok(alarm) = self.with_engine(|engine| {
            engine.handle_ready(&ready);
            engine.handle_time(Instant::now())
        }) {
            // One message is often followed by the next, sooner than a sleeping core would wake.
            let yields = || self.driven.load(Ordering::Relaxed);
            if !std::mem::take(&mut ready).is_empty()
                && spin_until(|| yields() || self.poll(&mut ready))
                && !ready.is_empty()
            {
                continue;
            }
            if self.outer.wait::<2>(alarm.saturating_duration_since(Instant::now())).contains(&ALARM) {
                self.alarm.clear();
            }
            self.poll(&mut ready);
        }
    }

    /// Ends everything. Ops end only after the workers have been joined, and so touch no memory.
    fn stop(&self, mut guard: MutexGuard<'_, Result<Engine>>, reason: Error) {
        if guard.is_err() {
            return;
        }
        let Ok(mut engine) = std::mem::replace(&mut *guard, Err(reason.clone())) else { return };
        // The lock is held until the memory has been let go, since whoever gets `reason` may reuse it.
        self.workers.stop();
        let _ = catch_unwind(AssertUnwindSafe(|| engine.say_goodbye(FAREWELL)));
        let _ = catch_unwind(AssertUnwindSafe(|| engine.clear_unchecked()));
        drop(guard);
        self.alarm.wake();
        self.post(engine.fail_all(&reason));
    }
}

impl Runner for Shared {
    /// Serves the links on the caller's thread until `done`, for at most `limit` and [`DRIVE`]. An answer
    /// then wakes the caller itself, and not first the background thread. One caller does it at a time.
    fn drive(&self, limit: Duration, done: &dyn Fn() -> bool) {
        if self.driven.swap(true, Ordering::SeqCst) {
            return;
        }
        let end = Instant::now() + limit.min(DRIVE);
        let _ = self.outer.modify(&*self.poller, LINKS, EventFlags::empty());
        while !done()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            let mut ready = Tokens::new();
            if !spin_until(|| done() || self.poll(&mut ready)) {
                // Either `done` sees an op that has ended, or whoever ended it sees this flag.
                self.driver_asleep.store(true, Ordering::SeqCst);
                if !done() {
                    wait_readable([self.poller.as_fd(), self.ended.as_fd()], left);
                }
                self.driver_asleep.store(false, Ordering::SeqCst);
                self.ended.clear();
                self.poll(&mut ready);
            }
            if !ready.is_empty() {
                let _ = self.with_engine(|engine| engine.handle_ready(&ready));
            }
        }
        let _ = self.outer.modify(&*self.poller, LINKS, EventFlags::IN);
        self.driven.store(false, Ordering::SeqCst);
    }

    fn cancel(&self, op: OpId) {
        let _ = self.with_engine(|engine| engine.cancel(op));
    }
}

#[derive(Debug)]
pub(super) struct Driver {
    pub shared: Arc<Shared>,
    pub setup: Arc<Setup>,
    threads: Mutex<Option<(JoinHandle<()>, Runtime)>>,
}

impl Driver {
    pub fn start(id: PeerId, settings: Settings, hosting: Option<Hosting>) -> Result<Self> {
        let (runtime, mailbox) = (Runtime::start("setup")?, Mailbox::new()?);
        let supervisor = Arc::downgrade(&mailbox);
        let supervisor = move |panic| _ = supervisor.upgrade().map(|mailbox| mailbox.post_panic(panic));
        let workers = Workers::supervised(settings.transport.threads, Arc::new(supervisor))?;
        let (keeper, beside) = match hosting {
            Some(Hosting { store_bytes, spill, beside }) => {
                (Some(Box::new(Keeper::new(store_bytes, spill)?)), beside)
            }
            None => (None, None),
        };
        let (setup, uplink) = match beside {
            None if let Some(Candidacy { bound, reach, lease }) = settings.candidacy => {
                let (workers, mailbox) = (Arc::clone(&workers), Arc::clone(&mailbox));
                let start = Setup::start_beside_node(id, settings, bound, reach, workers, mailbox);
                (runtime.run(start)?, Uplink::Awaited { lease })
            }
            None => {
                let (setup, joined) =
                    runtime.run(Setup::start(id, settings, Arc::clone(&workers), Arc::clone(&mailbox)))?;
                tracing::info!(peer = %id, node = joined.address, "connected");
                (setup, Uplink::Socket(Box::new(joined)))
            }
            Some((ip, attach)) => {
                let setup = runtime.run(Setup::start_beside_node(
                    id,
                    settings,
                    ip,
                    [0; 4].into(),
                    Arc::clone(&workers),
                    Arc::clone(&mailbox),
                ))?;
                let replies = Arc::clone(&mailbox);
                let requests = attach(
                    setup.contact.clone(),
                    Box::new(move |reply| replies.post(Event::Reply(Box::new(reply)))),
                );
                (setup, Uplink::Direct(requests))
            }
        };

        let shared = Shared::new(&setup, uplink, keeper, workers, mailbox)?;
        shared.with_engine(|_| ())?;
        let background = Arc::clone(&shared);
        let thread = thread::spawn("peer", move || background.run())?;
        Ok(Self { shared, setup, threads: Mutex::new(Some((thread, runtime))) })
    }

    /// One without threads, whose engine runs only when it is called.
    #[cfg(test)]
    pub fn simulated(shared: Arc<Shared>, setup: Arc<Setup>) -> Self {
        Self { shared, setup, threads: Mutex::new(None) }
    }

    pub fn close(&self) {
        let closed = error!(Closed, "the peer is closed");
        self.shared.stop(lock(&self.shared.engine), closed.clone());
        self.setup.guests.close(&closed);
        self.setup.device_queues.close();
        let threads = lock(&self.threads).take();
        if let Some((thread, runtime)) = threads {
            drop(runtime);
            thread::join(thread);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}
