//! Ops as their callers see them: waiting, results by key, and cancelling.
//!
//! The engine decides how keys end, and posts each [`Outcome`] here only after it has let go of that
//! key's memory.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::Queue;
use super::receipt::{KeyReceipt, Receipt, Traffic};
use crate::error::{Error, Result, ensure};
use crate::id::{Key, OpId};
use crate::memory::Tensor;
use crate::os::fork::ForkGuard;
use crate::os::thread::{lock, wait_while};
use crate::wire::directory::{Awaited, NodeInfo, OpInfo, Stat};

/// What runs an op: a peer or a group.
pub(crate) trait Runner: Any + Send + Sync {
    /// Works on the caller's thread for a short while, until `done` or for at most `limit`.
    fn drive(&self, limit: Duration, done: &dyn Fn() -> bool);

    fn cancel(&self, op: OpId);
}

/// How one key ends, or an op that has none.
#[derive(Debug)]
pub(crate) enum Outcome {
    Failed(Error),
    Done {
        version: Option<u64>,
        traffic: Traffic,
        tensor: Option<Tensor>,
    },
    /// It gets its key when it is posted.
    Stat(Box<Stat>),
    List(Vec<Stat>),
    Nodes(Vec<NodeInfo>),
    Obstacle(Option<String>),
}

impl Outcome {
    pub fn done(version: Option<u64>) -> Self {
        Self::Done { version, traffic: Traffic::default(), tensor: None }
    }
}

#[derive(Debug, Default)]
struct Progress {
    /// Shared only once the op has ended.
    receipt: Arc<Receipt>,
    traffic: Traffic,
    ended: Vec<bool>,
    open: usize,
    queues: Vec<(Queue, u64)>,
    /// Callers that must be woken for every key, not only for the last.
    key_waiters: usize,
    /// Waking nobody would cost a system call.
    sleepers: usize,
}

#[derive(Debug)]
pub(crate) struct OpState {
    progress: Mutex<Progress>,
    changed: Condvar,
    done: AtomicBool,
    started: Duration,
}

/// The kernel's last tick, which costs a few loads and no look at the hardware's clock.
fn coarse_time() -> Duration {
    crate::os::clock(rustix::time::ClockId::MonotonicCoarse)
}

impl OpState {
    /// `outcomes` is the number of keys, or 1 for an op without keys that has a result of its own.
    pub fn new(keys: &[Key], outcomes: usize) -> Arc<Self> {
        let keys = keys.iter().cloned().map(KeyReceipt::new).collect();
        let receipt = Arc::new(Receipt { keys, ..Receipt::default() });
        let progress =
            Progress { receipt, ended: vec![false; outcomes], open: outcomes, ..Progress::default() };
        Arc::new(Self {
            progress: Mutex::new(progress),
            changed: Condvar::new(),
            done: AtomicBool::new(outcomes == 0),
            started: coarse_time(),
        })
    }

    pub fn key(&self, index: usize) -> Option<String> {
        lock(&self.progress).receipt.keys.get(index).map(|key| key.key.to_string())
    }

    /// For its runner to complete.
    pub fn describe(&self, verb: &str, waits_for: Awaited) -> OpInfo {
        let (verb, age) = (verb.to_owned(), coarse_time().saturating_sub(self.started));
        let (key, keys_left, group, tag, peers, ranks) = Default::default();
        OpInfo { verb, age, key, keys_left, group, tag, waits_for, peers, ranks }
    }

    fn sleep(&self, timeout: Duration) -> MutexGuard<'_, Progress> {
        let mut progress = lock(&self.progress);
        if progress.open > 0 {
            progress.sleepers += 1;
            progress = wait_while(&self.changed, progress, timeout, |progress| progress.open > 0);
            progress.sleepers -= 1;
        }
        progress
    }

    /// Each index is posted once.
    pub fn post(&self, outcomes: impl Iterator<Item = (u32, Outcome)>) {
        let mut guard = lock(&self.progress);
        let progress = &mut *guard;
        let receipt = Arc::make_mut(&mut progress.receipt);
        for (index, outcome) in outcomes {
            progress.ended[index as usize] = true;
            progress.open -= 1;
            match (outcome, receipt.keys.get_mut(index as usize)) {
                (Outcome::Failed(error), Some(key)) => key.error = Some(error.for_key(&key.key)),
                (Outcome::Failed(error), None) => receipt.error = Some(error),
                (Outcome::Done { version, traffic, tensor }, Some(key)) => {
                    (key.version, key.tensor) = (version, tensor);
                    progress.traffic.add(traffic);
                }
                (Outcome::Stat(mut stat), Some(key)) => {
                    stat.key = Key::clone(&key.key);
                    (key.version, key.stat) = (Some(stat.version), Some(stat))
                }
                (Outcome::List(listing), _) => receipt.listing = listing,
                (Outcome::Obstacle(obstacle), _) => receipt.obstacle = obstacle,
                (Outcome::Nodes(nodes), _) => receipt.nodes = nodes,
                (Outcome::Done { traffic, .. }, None) => progress.traffic.add(traffic),
                (Outcome::Stat(_), None) => {}
            }
        }
        let ended = progress.open == 0;
        if ended {
            (receipt.bytes, receipt.transports) = (progress.traffic.bytes, progress.traffic.transports());
            receipt.error =
                receipt.error.take().or_else(|| receipt.keys.iter().find_map(|key| key.error.clone()));
            self.done.store(true, Ordering::SeqCst);
            progress.queues.drain(..).for_each(|(queue, tag)| queue.push(tag));
        }
        let wanted = (ended && progress.sleepers > 0) || progress.key_waiters > 0;
        drop(guard);
        if wanted {
            self.changed.notify_all();
        }
    }
}

#[derive(Debug, Clone)]
struct Handle {
    id: OpId,
    state: Arc<OpState>,
    runner: Weak<dyn Runner>,
}

/// One batch in flight, with a status for each key.
///
/// Dropping a running op cancels it and waits until it has ended, unless it was detached. In a
/// forked child an inherited op has ended with [`Closed`](crate::ErrorKind::Closed).
#[derive(Debug)]
#[must_use = "dropping a running op cancels it"]
pub struct Op {
    len: usize,
    detached: AtomicBool,
    handle: ForkGuard<Handle>,
}

impl Op {
    pub(crate) fn new(id: OpId, len: usize, state: Arc<OpState>, runner: Weak<dyn Runner>) -> Self {
        Self { len, detached: AtomicBool::new(false), handle: ForkGuard::new(Handle { id, state, runner }) }
    }

    /// A second handle, whose drop cancels nothing.
    pub(crate) fn detached_twin(&self) -> Result<Self> {
        let handle = ForkGuard::new(self.handle.get()?.clone());
        Ok(Self { len: self.len, detached: AtomicBool::new(true), handle })
    }

    /// Its peer, and its id there.
    pub(crate) fn origin<R: Runner>(&self) -> Result<(Arc<R>, OpId)> {
        let Handle { id, runner, .. } = self.handle.get()?;
        let peer = runner.upgrade().and_then(|runner| (runner as Arc<dyn Any + Send + Sync>).downcast().ok());
        Ok((peer.ok_or_else(|| crate::error::error!(Closed, "the peer is closed"))?, *id))
    }

    /// The number of keys in its batch.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its batch has no keys.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it has ended. From then on nothing touches its memory.
    pub fn is_done(&self) -> bool {
        self.handle.get().map_or(true, |handle| handle.state.done.load(Ordering::SeqCst))
    }

    /// Waits for it to end. False means that it is still running; nothing is cancelled.
    pub fn wait(&self, timeout: Duration) -> bool {
        let Ok(Handle { state, runner, .. }) = self.handle.get() else { return true };
        if self.is_done() || timeout.is_zero() {
            return self.is_done();
        }
        let start = Instant::now();
        runner.upgrade().inspect(|runner| runner.drive(timeout, &|| self.is_done()));
        state.sleep(timeout.saturating_sub(start.elapsed())).open == 0
    }

    /// Like [`wait`](Self::wait), for these positions of the batch only.
    pub fn wait_keys(&self, indices: &[usize], timeout: Duration) -> Result<bool> {
        let len = self.len;
        for &index in indices {
            ensure!(index < len, InvalidArgument, "index {index} is out of range for an op of {len} keys");
        }
        let Ok(Handle { state, .. }) = self.handle.get() else { return Ok(true) };
        let mut seen = 0;
        let mut waiting = |progress: &mut Progress| {
            seen += indices[seen..].iter().take_while(|&&index| progress.ended[index]).count();
            seen < indices.len()
        };
        let mut progress = lock(&state.progress);
        progress.key_waiters += 1;
        progress = wait_while(&state.changed, progress, timeout, &mut waiting);
        progress.key_waiters -= 1;
        Ok(!waiting(&mut progress))
    }

    /// The outcome at one position of the batch; `None` while that key is running.
    pub fn key(&self, index: usize) -> Option<KeyReceipt> {
        let state = match self.handle.get() {
            Ok(handle) => &handle.state,
            Err(error) => return (index < self.len).then(|| inherited_key(error)),
        };
        let progress = lock(&state.progress);
        progress.receipt.keys.get(index).filter(|_| progress.ended[index]).cloned()
    }

    /// Asks it to end, without waiting. Keys that have not ended yet fail with `Cancelled`.
    ///
    /// A `withdraw` skips the rest of its grace instead. A `delete` or `skip` may still take effect.
    pub fn cancel(&self) {
        if let Ok(Handle { id, runner, .. }) = self.handle.get()
            && !self.is_done()
            && let Some(runner) = runner.upgrade()
        {
            runner.cancel(*id);
        }
    }

    /// From here on, dropping it lets it run to its end.
    pub fn detach(&self) {
        self.detached.store(true, Ordering::Relaxed);
    }

    /// Puts `tag` in `queue` when it ends, or at once if it has.
    pub fn notify(&self, queue: &Queue, tag: u64) {
        let progress = self.handle.get().map(|handle| lock(&handle.state.progress));
        match progress {
            Ok(mut progress) if progress.open > 0 => progress.queues.push((queue.clone(), tag)),
            _ => queue.push(tag),
        }
    }

    /// Waits for it to end, and returns the outcome of every key.
    pub fn receipt(&self) -> Arc<Receipt> {
        self.wait(Duration::MAX);
        match self.handle.get() {
            Ok(handle) => Arc::clone(&lock(&handle.state.progress).receipt),
            Err(error) => Arc::new(Receipt {
                keys: vec![inherited_key(error.clone()); self.len],
                error: Some(error),
                ..Receipt::default()
            }),
        }
    }

    /// Moves the tensors out of an ended op whose receipt is not shared. Empty if it has none.
    pub(crate) fn take_tensors(&self) -> Vec<Option<Tensor>> {
        let Ok(Handle { state, .. }) = self.handle.get() else { return Vec::new() };
        let receipt = &mut lock(&state.progress).receipt;
        if receipt.keys.iter().all(|key| key.tensor.is_none()) {
            return Vec::new();
        }
        Arc::make_mut(receipt).keys.iter_mut().map(|key| key.tensor.take()).collect()
    }

    pub(crate) fn tensors(&self) -> Result<Vec<Tensor>> {
        Ok(self.result()?.keys.iter().filter_map(|key| key.tensor.clone()).collect())
    }

    /// [`result`](Self::result), for a caller that has just driven it.
    pub(crate) fn into_result(self) -> Result<Arc<Receipt>> {
        let receipt = Arc::clone(&self.handle.get()?.state.sleep(Duration::MAX).receipt);
        self.detach();
        receipt.error.clone().map_or(Ok(receipt), Err)
    }

    /// Like [`receipt`](Self::receipt), but fails if any key did.
    pub fn result(&self) -> Result<Arc<Receipt>> {
        let receipt = self.receipt();
        receipt.error.clone().map_or(Ok(receipt), Err)
    }
}

fn inherited_key(error: Error) -> KeyReceipt {
    KeyReceipt { error: Some(error), ..KeyReceipt::new(Key::default()) }
}

impl Drop for Op {
    fn drop(&mut self) {
        if !*self.detached.get_mut() {
            self.cancel();
            self.wait(Duration::MAX);
        }
    }
}
