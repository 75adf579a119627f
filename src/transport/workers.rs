//! The threads that move one peer's bytes.
//!
//! Tasks take turns of about a megabyte, so a small transfer never waits for a large one, and an
//! abort is noticed at once. Threads start at the first large transfer and sleep when idle. A task that panics
//! is dropped, and its panic goes to the supervisor, since nothing else knows what waited for the task.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;

use crate::error::Result;
use crate::os::thread::{self, Panic, lock};
use crate::os::{Poller, Waker};
use crate::progress::Mailer;

/// The bytes that a task moves in one turn.
pub(super) const TURN_BYTES: u64 = 1 << 20;
const WAKER: u64 = 0;

/// Whether a task has more to do after a turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskStatus {
    More,
    /// It sleeps until it is woken, or its socket becomes ready.
    Idle,
    Done,
}

type Task = Box<dyn FnMut() -> TaskStatus + Send>;
type Supervisor = Arc<dyn Fn(Panic) + Send + Sync>;

struct Entry {
    /// `None` while a thread runs it.
    task: Option<Task>,
    /// It is in the queue, or is to go there when its turn ends.
    woken: bool,
    /// It only copies, and so may run on a caller's thread.
    is_copy: bool,
}

#[derive(Default)]
struct State {
    tasks: FxHashMap<u64, Entry>,
    queue: VecDeque<u64>,
    last_id: u64,
    threads: Vec<JoinHandle<()>>,
    sleeping: usize,
    /// Callers that are running a task.
    helping: usize,
    stopped: bool,
}

impl State {
    fn wake(&mut self, id: u64) {
        if let Some(entry) = self.tasks.get_mut(&id)
            && !std::mem::replace(&mut entry.woken, true)
            && entry.task.is_some()
        {
            self.queue.push_back(id);
        }
    }
}

pub(crate) struct Workers {
    state: Mutex<State>,
    poller: Poller,
    waker: Waker,
    /// Set while there may be a copy to help with.
    has_copies: AtomicBool,
    pub count: usize,
    supervisor: Supervisor,
}

impl Workers {
    /// Workers with no supervisor, for tasks that report their own panics.
    pub fn new(count: usize) -> Result<Arc<Self>> {
        Self::supervised(count, Arc::new(drop))
    }

    pub fn supervised(count: usize, supervisor: Supervisor) -> Result<Arc<Self>> {
        let (poller, waker) = (Poller::new()?, Waker::new()?);
        poller.add(&waker, WAKER, EventFlags::IN | EventFlags::ET)?;
        Ok(Arc::new(Self {
            state: Mutex::default(),
            poller,
            waker,
            has_copies: false.into(),
            count,
            supervisor,
        }))
    }

    /// As many threads again, with the same supervisor.
    pub(super) fn twin(&self) -> Result<Arc<Self>> {
        Self::supervised(self.count, Arc::clone(&self.supervisor))
    }

    /// Does work on this thread. `None` if it has panicked, and the supervisor has been told.
    pub(super) fn supervise<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|panic| (self.supervisor)(panic)).ok()
    }

    /// Starts the threads if they are not running. It fails only if there is none.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return Ok(());
        }
        let mut state = lock(&self.state);
        while state.threads.len() < self.count && !state.stopped {
            let workers = Arc::clone(self);
            match thread::spawn("copy", move || workers.work()) {
                Ok(thread) => state.threads.push(thread),
                Err(error) if state.threads.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// Runs a task until it is done. After [`Self::stop`] it is dropped instead.
    pub fn spawn(&self, task: impl FnMut() -> TaskStatus + Send + 'static) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            let mut task = task;
            let task = Box::new(move || task() != TaskStatus::Done);
            return crate::testing::kernel::with(|kernel| kernel.spawned.push(task));
        }
        let id = self.insert(Box::new(task));
        self.wake(id);
    }

    /// [`Self::spawn`] for tasks that only copy, with which a waiting caller may [help](Self::help).
    pub(super) fn spawn_copies(
        &self,
        count: usize,
        task: impl FnMut() -> TaskStatus + Clone + Send + 'static,
    ) {
        let tasks = std::iter::repeat_n(task, count);
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return tasks.for_each(|task| self.spawn(task));
        }
        let mut state = lock(&self.state);
        if state.stopped {
            drop(state);
            return drop(tasks);
        }
        for task in tasks {
            state.last_id += 1;
            let id = state.last_id;
            state.tasks.insert(id, Entry { task: Some(Box::new(task)), woken: false, is_copy: true });
            state.wake(id);
        }
        self.has_copies.store(true, Ordering::Relaxed);
        self.share(state);
    }

    /// Runs a queued copy on this thread, which is awake already, until that is done or `is_needed` elsewhere. False
    /// if there is none.
    pub fn help(&self, mut is_needed: impl FnMut() -> bool) -> bool {
        if !self.has_copies.load(Ordering::Relaxed) {
            return false;
        }
        let mut state = lock(&self.state);
        let is_copy = |id: &u64| state.tasks.get(id).is_some_and(|entry| entry.is_copy);
        let Some(position) = state.queue.iter().position(is_copy).filter(|_| !state.stopped) else {
            self.has_copies.store(false, Ordering::Relaxed);
            return false;
        };
        let id = state.queue.remove(position).expect("just found");
        let entry = state.tasks.get_mut(&id).expect("just found");
        let mut task = entry.task.take().expect("it was queued");
        entry.woken = false;
        state.helping += 1;
        drop(state);
        let status = loop {
            match self.supervise(&mut task).unwrap_or(TaskStatus::Done) {
                TaskStatus::More if !is_needed() && !lock(&self.state).stopped => {}
                status => break status,
            }
        };
        let mut state = self.end_turn(lock(&self.state), id, task, status);
        state.helping -= 1;
        if status != TaskStatus::Done {
            self.share(state);
        }
        true
    }

    /// Does slow work on a worker, where it holds up no heartbeat, and posts its result or its panic.
    pub fn offload<T: 'static>(
        self: &Arc<Self>,
        mailer: &Mailer<T>,
        work: impl FnOnce() -> T + Send + 'static,
    ) {
        let mailer = mailer.clone();
        let run = move || match catch_unwind(AssertUnwindSafe(work)) {
            Ok(result) => mailer.post(result),
            Err(panic) => mailer.post_panic(panic),
        };
        if self.start().is_ok() { self.spawn_once(run) } else { run() }
    }

    /// [`Self::spawn`] for work of one turn.
    pub(super) fn spawn_once(&self, work: impl FnOnce() + Send + 'static) {
        let mut work = Some(work);
        self.spawn(move || {
            if let Some(work) = work.take() {
                work();
            }
            TaskStatus::Done
        });
    }

    /// Holds a task that runs when it is woken or its socket has an event. It must then use up that event.
    pub(super) fn attach(
        self: &Arc<Self>,
        socket: impl AsFd,
        events: EventFlags,
        task: impl FnMut() -> TaskStatus + Send + 'static,
    ) -> Result<TaskHandle> {
        let handle = TaskHandle { id: self.insert(Box::new(task)), workers: Arc::clone(self) };
        self.poller.add(socket, handle.id, events | EventFlags::ET)?;
        Ok(handle)
    }

    fn insert(&self, task: Task) -> u64 {
        let mut state = lock(&self.state);
        state.last_id += 1;
        let id = state.last_id;
        if !state.stopped {
            state.tasks.insert(id, Entry { task: Some(task), woken: false, is_copy: false });
        }
        id
    }

    fn wake(&self, id: u64) {
        let mut state = lock(&self.state);
        state.wake(id);
        self.share(state);
    }

    /// Wakes one more thread if there is work for it. That one does the same in its turn.
    fn share(&self, state: MutexGuard<'_, State>) {
        let needed = state.sleeping > 0 && (state.stopped || !state.queue.is_empty());
        drop(state);
        if needed {
            self.waker.wake();
        }
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        while !state.stopped {
            let Some(id) = state.queue.pop_front() else {
                state.sleeping += 1;
                drop(state);
                let ready = self.poller.wait::<1>(Duration::MAX);
                state = lock(&self.state);
                state.sleeping -= 1;
                ready.into_iter().for_each(|id| state.wake(id));
                continue;
            };
            let Some(entry) = state.tasks.get_mut(&id) else { continue };
            entry.woken = false;
            let Some(mut task) = entry.task.take() else { continue };
            let nobody_watches = state.sleeping == 0;
            self.share(state);

            let status = self.supervise(&mut task).unwrap_or(TaskStatus::Done);
            let ready =
                if nobody_watches { self.poller.wait::<16>(Duration::ZERO) } else { Default::default() };

            state = lock(&self.state);
            ready.into_iter().for_each(|id| state.wake(id));
            state = self.end_turn(state, id, task, status);
        }
        self.share(state);
    }

    /// Puts a task back, or drops it without the lock.
    fn end_turn<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        id: u64,
        task: Task,
        status: TaskStatus,
    ) -> MutexGuard<'a, State> {
        let Some(entry) = state.tasks.get_mut(&id).filter(|_| status != TaskStatus::Done) else {
            state.tasks.remove(&id);
            drop(state);
            self.supervise(|| drop(task));
            return lock(&self.state);
        };
        entry.task = Some(task);
        if std::mem::take(&mut entry.woken) || status == TaskStatus::More {
            state.wake(id);
        }
        state
    }

    /// Joins the threads and drops every task. Afterwards no task touches any memory.
    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.stopped = true;
        let threads = std::mem::take(&mut state.threads);
        self.share(state);
        threads.into_iter().for_each(thread::join);
        while lock(&self.state).helping > 0 {
            std::thread::sleep(thread::SPIN);
        }
        let tasks = std::mem::take(&mut lock(&self.state).tasks);
        drop(tasks);
    }
}

/// A task of [`Workers::attach`]. Dropping it drops the task, at the latest when its turn ends.
pub(super) struct TaskHandle {
    id: u64,
    workers: Arc<Workers>,
}

impl TaskHandle {
    pub fn wake(&self) {
        self.workers.wake(self.id);
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        let entry = lock(&self.workers.state).tasks.remove(&self.id);
        drop(entry);
    }
}
