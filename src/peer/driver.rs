//! The threads that run a peer's engine: a waiting caller while it polls, else one in the background.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::engine::{Engine, Event, Keeper, Mailbox, Uplink};
use super::options::Settings;
use super::setup::Setup;
use crate::directory::{Contact, Reply, Request};
use crate::error::{Error, Result, error};
use crate::id::PeerId;
use crate::os::Poller;
use crate::os::thread::{self, Runtime, lock, spin_until};
use crate::store::spill::SpillFile;
use crate::transport::Workers;

/// How long closing waits for the node to take the last messages.
const FAREWELL: Duration = Duration::from_secs(1);

/// Takes messages of one kind, on any thread.
pub(crate) type Sink<T> = Box<dyn Fn(T) + Send>;

/// What makes a peer the store of a node.
pub(crate) struct Hosting {
    /// The interface that the node listens on.
    pub ip: std::net::IpAddr,
    pub store_bytes: u64,
    pub spill: Option<(SpillFile, u64)>,
    /// Enters the store in the directory. It is given where replies go, and returns where requests go.
    pub attach: Box<dyn FnOnce(Contact, Sink<Reply>) -> Sink<Request>>,
}

pub(super) struct Shared {
    /// The engine, or why it has stopped.
    engine: Mutex<Result<Engine>>,
    /// The engine's links and its mailbox.
    poller: Arc<Poller>,
    /// Where the background thread sleeps: `poller`, unless a caller is polling that, and `alarm`.
    outer: Poller,
    alarm: crate::os::Bell,
    pollers: Mutex<usize>,
    workers: Arc<Workers>,
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Shared")
    }
}

impl Shared {
    /// Changes the engine, writes what that has queued, and ends the ops that it has ended.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut guard = lock(&self.engine);
        let engine = guard.as_mut().map_err(|stopped| stopped.clone())?;
        let changed =
            catch_unwind(AssertUnwindSafe(|| (change(engine), engine.end_turn(), engine.alarm_moved())));
        let (value, ended, alarm_moved) = match changed {
            Ok(changed) => changed,
            Err(panic) => {
                let text = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                let error = error!(
                    Internal,
                    "the peer has stopped after a bug in tensorwire: {}",
                    text.unwrap_or("a panic")
                );
                tracing::error!(%error);
                self.stop(guard, error.clone());
                return Err(error);
            }
        };
        drop(guard);
        if alarm_moved {
            self.alarm.ring();
        }
        ended.post();
        Ok(value)
    }

    /// Serves the links on the caller's thread for a moment, which saves two wake-ups if `done` comes soon.
    pub fn drive_briefly(&self, done: impl Fn() -> bool) -> bool {
        self.count_poller(|pollers| pollers + 1);
        let finished = spin_until(|| {
            done() || {
                self.serve_ready();
                done()
            }
        });
        self.count_poller(|pollers| pollers - 1);
        finished
    }

    fn count_poller(&self, change: impl FnOnce(usize) -> usize) {
        let mut pollers = lock(&self.pollers);
        let before = *pollers;
        *pollers = change(before);
        if before == 0 || *pollers == 0 {
            let _ = self.outer.modify(
                &*self.poller,
                0,
                if *pollers == 0 { EventFlags::IN } else { EventFlags::empty() },
            );
        }
    }

    fn serve_ready(&self) {
        let ready = self.poller.wait::<16>(Duration::ZERO);
        if !ready.is_empty() {
            let _ = self.with_engine(|engine| engine.handle_ready(&ready));
        }
    }

    fn run(&self) {
        let mut ready = Default::default();
        while let Ok(alarm) = self.with_engine(|engine| {
            engine.handle_ready(&std::mem::take::<smallvec::SmallVec<_>>(&mut ready));
            engine.handle_time(Instant::now())
        }) {
            if self.outer.wait::<2>(alarm.saturating_duration_since(Instant::now())).contains(&1) {
                self.alarm.clear();
            }
            ready = self.poller.wait::<16>(Duration::ZERO);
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
        drop(guard);
        self.alarm.ring();
        engine.fail_all(&reason);
    }
}

#[derive(Debug)]
pub(super) struct Driver {
    pub shared: Arc<Shared>,
    threads: Mutex<Option<(JoinHandle<()>, Runtime)>>,
}

impl Driver {
    pub fn start(id: PeerId, settings: Settings, hosting: Option<Hosting>) -> Result<Self> {
        let (runtime, workers, mailbox) =
            (Runtime::start("setup")?, Workers::new(settings.threads)?, Mailbox::new()?);
        let (setup, uplink, keeper) = match hosting {
            None => {
                let (setup, joined) =
                    runtime.run(Setup::start(id, settings, Arc::clone(&workers), Arc::clone(&mailbox)))?;
                tracing::info!(peer = %id, node = joined.address, "connected");
                (setup, Uplink::Socket(Box::new(joined)), None)
            }
            Some(Hosting { ip, store_bytes, spill, attach }) => {
                let keeper = Box::new(Keeper::new(store_bytes, spill)?);
                let setup = runtime.run(Setup::start_beside_node(
                    id,
                    settings,
                    ip,
                    Arc::clone(&workers),
                    Arc::clone(&mailbox),
                ))?;
                let replies = Arc::clone(&mailbox);
                let requests = attach(
                    setup.contact.clone(),
                    Box::new(move |reply| replies.post(Event::Reply(Box::new(reply)))),
                );
                (setup, Uplink::Direct(requests), Some(keeper))
            }
        };

        let (poller, outer, alarm) = (Arc::new(Poller::new()?), Poller::new()?, crate::os::Bell::new()?);
        outer.add(&*poller, 0, EventFlags::IN)?;
        outer.add(&alarm, 1, EventFlags::IN)?;
        let engine = Mutex::new(Ok(Engine::new(setup, uplink, keeper, &poller, &workers, mailbox)?));
        let shared = Arc::new(Shared { engine, poller, outer, alarm, pollers: Mutex::new(0), workers });
        shared.with_engine(|_| ())?;
        let background = Arc::clone(&shared);
        let thread = thread::spawn("peer", move || background.run())?;
        Ok(Self { shared, threads: Mutex::new(Some((thread, runtime))) })
    }

    pub fn close(&self) {
        self.shared.stop(lock(&self.shared.engine), error!(Closed, "the peer is closed"));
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
