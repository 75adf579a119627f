//! The threads that run an engine: a waiting caller while it polls, else one in the background.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::shifts::Shifts;
use super::{Context, Engine, Groups, Mail, Role, Settings, Start, Wiring};
use crate::error::{Error, Result, error};
use crate::id::{Key, OpId, PeerId};
use crate::os::thread::{self, Pace, Runtime, lock};
use crate::os::{Tokens, Waker, wait_readable};
use crate::progress::{Ended, Mailer, Op, OpState, Query, Runner, Verb, guarded};
use crate::session::Uplink;
use crate::transfer::Connector;
use crate::wire::directory::Request;

/// How long a waiting caller serves the links. It is short, since a signal may take the caller away.
const DRIVE: Duration = Duration::from_millis(2);

/// An engine, as its threads and its callers share it.
pub(crate) struct Shared<R: Role> {
    /// The engine, or why it has stopped.
    engine: Mutex<Result<Engine<R>>>,
    /// Its poller has the engine's links and its inbox.
    pub connector: Arc<Connector>,
    pub groups: Arc<Groups>,
    shifts: Shifts,
    callers_pace: Pace,
    /// While a caller that serves the links is asleep, whoever ends an op wakes `ended`.
    driver_asleep: AtomicBool,
    ended: Waker,
}

impl<R: Role> Shared<R> {
    /// Changes the engine, writes what that has queued, and ends the ops that it has ended.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine<R>) -> T) -> Result<T> {
        let mut guard = lock(&self.engine);
        let engine = guard.as_mut().map_err(|stopped| stopped.clone())?;
        engine.inbox.attend();
        match guarded("the peer", || (change(engine), engine.end_turn(), engine.alarm_moved())) {
            Ok((value, ended, alarm_moved)) => {
                engine.inbox.leave();
                drop(guard);
                if alarm_moved {
                    self.shifts.wake();
                }
                self.post(ended);
                Ok(value)
            }
            Err(error) => {
                self.stop(guard, error.clone());
                Err(error)
            }
        }
    }

    /// For a call that queues nothing and ends no op, and so leaves no turn to be ended.
    pub fn without_turn<T>(&self, call: impl FnOnce(&R, &mut Context) -> T) -> Result<T> {
        let mut guard = lock(&self.engine);
        let Engine { role, cx, .. } = guard.as_mut().map_err(|stopped| stopped.clone())?;
        guarded("the peer", || call(role, cx)).inspect_err(|error| self.stop(guard, error.clone()))
    }

    /// A turn for a call that needs no clock.
    pub fn with_role<T>(&self, change: impl FnOnce(&mut R, &mut Context) -> T) -> Result<T> {
        self.with_engine(|engine| change(&mut engine.role, &mut engine.cx))
    }

    /// Starts an op with an outcome for each key. One without keys has ended already.
    pub fn start(
        self: &Arc<Self>,
        verb: Verb,
        keys: Vec<Key>,
        begin: impl FnOnce(&mut R, &mut Context, OpId, Vec<Key>),
    ) -> Result<Op> {
        self.open(verb, keys.len(), keys, begin)
    }

    /// Starts an op that has no keys, and one outcome.
    pub fn start_keyless(
        self: &Arc<Self>,
        verb: Verb,
        begin: impl FnOnce(&mut R, &mut Context, OpId),
    ) -> Result<Op> {
        self.open(verb, 1, Vec::new(), |role, cx, op, _| begin(role, cx, op))
    }

    fn open(
        self: &Arc<Self>,
        verb: Verb,
        outcomes: usize,
        keys: Vec<Key>,
        begin: impl FnOnce(&mut R, &mut Context, OpId, Vec<Key>),
    ) -> Result<Op> {
        let (len, state) = (keys.len(), OpState::new(&keys, outcomes));
        // A refused batch comes back out, so that its views are not dropped under the engine's lock.
        let mut begin = Some(begin);
        let id = self.with_engine(|engine| {
            let id = engine.cx.ops.open(verb, &state, outcomes)?;
            if let Some(begin) = begin.take_if(|_| outcomes > 0) {
                engine.read_clock();
                begin(&mut engine.role, &mut engine.cx, id, keys);
            }
            Ok(id)
        })??;
        Ok(Op::new(id, len, state, Arc::downgrade(self) as _))
    }

    /// Asks the leader for the live nodes.
    pub fn nodes(self: &Arc<Self>) -> Result<Op> {
        self.start_keyless(Verb::Query(Query::Nodes), |_, cx, op| cx.session.push(Request::Nodes { op }))
    }

    fn post(&self, ended: Ended) {
        if ended.post() && self.driver_asleep.load(Ordering::SeqCst) {
            self.ended.wake();
        }
    }

    fn poll(&self, ready: &mut Tokens) -> bool {
        *ready = self.connector.poller.poll();
        // These links are polled from now on, and so would not wake a caller that sleeps on them.
        if !ready.is_empty() && self.driver_asleep.load(Ordering::SeqCst) {
            self.ended.wake();
        }
        !ready.is_empty()
    }

    /// The background thread.
    fn run(&self) {
        if let Err(error) = guarded("the peer", || self.serve()) {
            self.stop(lock(&self.engine), error);
        }
    }

    fn serve(&self) {
        let (mut ready, pace) = (Tokens::new(), Pace::default());
        while let Ok(alarm) = self.with_engine(|engine| {
            engine.handle_ready(&ready);
            engine.handle_time()
        }) {
            // One message is often followed by the next, sooner than a sleeping core would wake.
            let (yields, start) = (|| self.shifts.is_with_callers(), Instant::now());
            let has_heard = !std::mem::take(&mut ready).is_empty();
            if has_heard && pace.spin_until(|| yields() || self.poll(&mut ready)) && !ready.is_empty() {
                continue;
            }
            while !self.shifts.sleep(alarm, || self.poll(&mut ready)) {}
            if has_heard {
                pace.record_sleep(start.elapsed());
            }
        }
    }

    /// Ends everything. Ops end only after the workers have been joined, and so touch no memory.
    fn stop(&self, mut guard: MutexGuard<'_, Result<Engine<R>>>, reason: Error) {
        if guard.is_err() {
            return;
        }
        let Ok(mut engine) = std::mem::replace(&mut *guard, Err(reason.clone())) else { return };
        // The lock is held until the memory has been let go, since whoever gets `reason` may reuse it.
        self.connector.workers.stop();
        let _ = catch_unwind(AssertUnwindSafe(|| engine.say_goodbye()));
        let _ = catch_unwind(AssertUnwindSafe(|| engine.cx.reader.clear_unchecked()));
        drop(guard);
        self.shifts.wake();
        self.post(engine.into_ended(&reason));
    }
}

impl<R: Role> Runner for Shared<R> {
    /// Serves the links, and copies, on the caller's thread until `done`, for at most `limit` and [`DRIVE`]. An answer
    /// then wakes the caller itself, and not first the background thread. One caller does it at a time.
    fn drive(&self, limit: Duration, done: &dyn Fn() -> bool) {
        let start = Instant::now();
        let Some(_shift) = self.shifts.take_over(start) else { return };
        let end = start + limit.min(DRIVE);
        while !done()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            let mut ready = Tokens::new();
            let has_copied = self.connector.workers.help(|| self.poll(&mut ready) || Instant::now() >= end);
            if !has_copied && !self.callers_pace.spin_until(|| done() || self.poll(&mut ready)) {
                // Either `done` sees an op that has ended, or whoever ended it sees this flag.
                self.driver_asleep.store(true, Ordering::SeqCst);
                if !done() && self.connector.poller.stop_polling() {
                    wait_readable([self.connector.poller.as_fd(), self.ended.as_fd()], left);
                }
                self.driver_asleep.store(false, Ordering::SeqCst);
                self.ended.clear();
                self.callers_pace.record_sleep((end - left).elapsed());
                self.poll(&mut ready);
            }
            if !ready.is_empty() {
                let _ = self.with_engine(|engine| engine.handle_ready(&ready));
            }
        }
    }

    fn cancel(&self, op: OpId) {
        let _ = self.with_engine(|engine| engine.cancel(op));
    }
}

/// Owns an engine's threads, and closes it when it is dropped.
pub(crate) struct Driver<R: Role> {
    pub shared: Arc<Shared<R>>,
    threads: Mutex<Option<(JoinHandle<()>, Runtime)>>,
}

impl<R: Role> std::fmt::Debug for Driver<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shared.connector.contact.fmt(f)
    }
}

impl<R: Role> Driver<R> {
    pub fn start(
        settings: Settings,
        start: Start,
        role: impl FnOnce(&Connector, Mailer<R::Mail>) -> R,
    ) -> Result<Self> {
        let (id, runtime) = (PeerId(crate::os::random_u64()?), Runtime::start("setup")?);
        let (wiring, uplink) = runtime.run(Wiring::open(id, settings, start))?;
        let driver = Self::without_threads(wiring, uplink, role)?;
        driver.shared.with_engine(|_| ())?;
        let background = Arc::clone(&driver.shared);
        *lock(&driver.threads) = Some((thread::spawn("peer", move || background.run())?, runtime));
        Ok(driver)
    }

    /// Its engine runs only when it is called.
    pub fn without_threads(
        wiring: Wiring<R>,
        uplink: Uplink,
        role: impl FnOnce(&Connector, Mailer<R::Mail>) -> R,
    ) -> Result<Self> {
        let (connector, groups) = (Arc::clone(&wiring.connector), Arc::clone(&wiring.groups));
        let (shifts, ended) = (Shifts::new(&connector.poller)?, Waker::new()?);
        let role = role(&connector, wiring.inbox.mailer(Mail::Role));
        let engine = Mutex::new(Ok(Engine::new(wiring, uplink, role)?));
        let shared = Shared {
            engine,
            connector,
            groups,
            shifts,
            callers_pace: Pace::default(),
            driver_asleep: false.into(),
            ended,
        };
        Ok(Self { shared: Arc::new(shared), threads: Mutex::new(None) })
    }

    pub fn close(&self) {
        let closed = error!(Closed, "the peer is closed");
        self.shared.stop(lock(&self.shared.engine), closed.clone());
        self.shared.groups.close(&closed);
        self.shared.connector.device_queues.close();
        let threads = lock(&self.threads).take();
        if let Some((thread, runtime)) = threads {
            drop(runtime);
            thread::join(thread);
        }
    }
}

impl<R: Role> Drop for Driver<R> {
    fn drop(&mut self) {
        self.close();
    }
}
