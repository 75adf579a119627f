//! The public pool: best fit in one region, behind a wait queue, for threads that block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::heap::Allocation;
use super::inherit::{self, ForkEntry, Inheritable};
use super::wait_queue::{AllocAttempt, Allocator, WaitQueue};
use super::{BestFit, Mapping, Tensor, lines_for};
use crate::error::{Error, Result, ensure};
use crate::layout::{DType, Device, Spec};
use crate::os::Fd;
use crate::os::fork::ForkGuard;
use crate::os::thread::lock;

#[derive(Debug, Default)]
struct State {
    fit: BestFit,
    queue: WaitQueue<u64>,
    /// Requests that have left the queue and have not been collected.
    answers: FxHashMap<u64, Result<Range<u64>>>,
    /// Memory that was freed here while a forked child had it, by its first address.
    inherited: BTreeMap<u64, Weak<HostBlock>>,
}

impl State {
    /// Whether a forked child still has any of these addresses.
    fn is_inherited(&mut self, addresses: &Range<u64>) -> bool {
        while let Some((&start, host)) = self.inherited.range(..addresses.end).next_back() {
            match host.upgrade() {
                Some(host) => return addresses.start < host.addresses.end,
                None => _ = self.inherited.remove(&start),
            }
        }
        false
    }
}

impl Allocator<u64> for BestFit {
    type Grant = Range<u64>;

    fn attempt(&mut self, &len_bytes: &u64) -> AllocAttempt<Range<u64>> {
        let len = lines_for(len_bytes);
        self.take(len).map_or(AllocAttempt::Full, |start| AllocAttempt::Ended(Ok(start..start + len)))
    }

    fn shortage(&self, &len_bytes: &u64) -> Error {
        self.out_of_memory("the pool", len_bytes)
    }
}

#[derive(Debug)]
struct Inner {
    region: Tensor,
    state: ForkGuard<(Mutex<State>, Condvar)>,
}

impl Inner {
    /// Makes a change, then serves the queue.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<(T, MutexGuard<'_, State>)> {
        let (state, changed) = self.state.get()?;
        let mut guard = lock(state);
        let state = &mut *guard;
        let value = change(state);
        let mut served = false;
        while state.queue.len() > 0
            && let Some((ticket, _, answer)) = state.queue.serve(Instant::now(), &mut state.fit)
        {
            state.answers.insert(ticket, answer);
            served = true;
        }
        if served {
            changed.notify_all();
        }
        Ok((value, guard))
    }
}

/// One region of mappable or device memory, from which tensors are taken by best fit. Clones share it.
///
/// Requests that do not fit wait in order of arrival, and newcomers queue behind them.
#[derive(Debug, Clone)]
pub struct Pool(Arc<Inner>);

/// The state of a [`Pool`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Its size.
    pub len_bytes: u64,
    /// What no tensor uses.
    pub free_bytes: u64,
    /// The largest tensor that would fit.
    pub largest_hole_bytes: u64,
    /// Requests that wait.
    pub waiting: u64,
}

impl Pool {
    /// Allocates the region. It and every tensor take whole lines of 64 bytes.
    pub fn new(len_bytes: u64) -> Result<Self> {
        Self::on(Device::Cpu, len_bytes)
    }

    /// Like [`new`](Self::new), on any device.
    pub fn on(device: Device, len_bytes: u64) -> Result<Self> {
        ensure!(len_bytes > 0, InvalidArgument, "a pool needs at least one byte");
        let region = Tensor::empty_on(device, DType::U8, &[lines_for(len_bytes)])?;
        let mut state = State::default();
        state.fit.give(0..region.len_bytes());
        let state = ForkGuard::new((Mutex::new(state), Condvar::new()));
        Ok(Self(Arc::new(Inner { region, state })))
    }

    /// A tensor, waiting up to `wait` for others to be freed. It returns when it and its views are dropped.
    pub fn empty(&self, dtype: DType, shape: &[u64], wait: Duration) -> Result<Tensor> {
        let request = self.request(dtype, shape, wait)?;
        loop {
            if let Some(result) = request.wait(Duration::MAX) {
                return result;
            }
        }
    }

    /// Takes a place in the wait queue without blocking. A tensor larger than the pool is refused at once.
    pub fn request(&self, dtype: DType, shape: &[u64], wait: Duration) -> Result<PoolRequest> {
        let spec = Spec { dtype, shape: shape.into(), raw: false };
        let (len_bytes, capacity) = (spec.checked_bytes()?, self.0.region.len_bytes());
        let (ticket, _state) = self.0.change(|state| match len_bytes <= capacity {
            true => Ok(state.queue.join(len_bytes, Instant::now().checked_add(wait))),
            false => Err(state.fit.out_of_memory(format_args!("the pool of {capacity} bytes"), len_bytes)),
        })?;
        Ok(PoolRequest { ticket: ticket?, pool: Arc::clone(&self.0), spec, collected: Default::default() })
    }

    /// Its present state.
    pub fn stats(&self) -> Result<PoolStats> {
        let ((), state) = self.0.change(|_| ())?;
        Ok(PoolStats {
            len_bytes: self.0.region.len_bytes(),
            free_bytes: state.fit.free(),
            largest_hole_bytes: state.fit.largest_hole(),
            waiting: state.queue.len() as u64,
        })
    }
}

/// A place in a pool's wait queue. Dropping it leaves the queue.
#[derive(Debug)]
pub struct PoolRequest {
    pool: Arc<Inner>,
    ticket: u64,
    spec: Spec,
    collected: AtomicBool,
}

impl PoolRequest {
    /// The tensor or the error, once; `None` if it still waits after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<Tensor>> {
        self.wait_for_range(timeout).transpose().map(|range| self.tensor_at(range?))
    }

    fn tensor_at(&self, range: Range<u64>) -> Result<Tensor> {
        let Inner { region, state } = &*self.pool;
        let view = region.view();
        let mut address = region.as_ptr() as u64 + range.start;
        let addresses = address..region.as_ptr() as u64 + range.end;
        let mut block = Block { pool: Arc::clone(&self.pool), range, host: None, substitute: None };
        if lock(&state.get()?.0).is_inherited(&addresses) {
            address = block.substitute.insert(Allocation::new(addresses.end - address)?).addresses.start;
        } else if let Some(region) = view.0.backing._allocation.clone() {
            block.host = Some(inherit::register(|_fork_entry| HostBlock { addresses, region, _fork_entry }));
        }
        let Spec { dtype, shape, .. } = &self.spec;
        // SAFETY: the memory is this block's alone, and the block keeps it alive.
        unsafe { Tensor::on(view.device(), address, *dtype, shape, true, Arc::new(block)) }
    }

    fn wait_for_range(&self, timeout: Duration) -> Result<Option<Range<u64>>> {
        let end = Instant::now().checked_add(timeout);
        loop {
            let ((), mut state) = self.pool.change(|_| ())?;
            if let Some(answer) = state.answers.remove(&self.ticket) {
                self.collected.store(true, Ordering::Relaxed);
                return answer.map(Some);
            }
            let is_answered = self.collected.load(Ordering::Relaxed);
            ensure!(!is_answered, InvalidArgument, "the request has already been answered");
            let now = Instant::now();
            if end.is_some_and(|end| end <= now) {
                return Ok(None);
            }
            // Whoever waits also keeps the deadlines of those ahead, who may not be waiting just now.
            let until = end.into_iter().chain(state.queue.next_deadline()).min();
            let sleep = until.map_or(Duration::MAX, |until| until.saturating_duration_since(now));
            drop(self.pool.state.get()?.1.wait_timeout(state, sleep));
        }
    }
}

impl Drop for PoolRequest {
    fn drop(&mut self) {
        if !*self.collected.get_mut() {
            let _ = self.pool.change(|state| {
                state.queue.leave(self.ticket);
                if let Some(Ok(range)) = state.answers.remove(&self.ticket) {
                    state.fit.give(range);
                }
            });
        }
    }
}

/// The range of the pool that one tensor has.
struct Block {
    pool: Arc<Inner>,
    range: Range<u64>,
    /// `None` on a device, and beside a substitute.
    host: Option<Arc<HostBlock>>,
    /// From the heap, in place of memory that a forked child has. So no child can exhaust the pool.
    substitute: Option<Arc<Allocation>>,
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.pool.change(|state| {
            if let Some(host) = &self.host
                && Arc::strong_count(host) > 1
            {
                state.inherited.insert(host.addresses.start, Arc::downgrade(host));
            }
            state.fit.give(self.range.clone())
        });
    }
}

/// The host memory of a block, which a forked child may have for longer than the block lives.
#[derive(Debug)]
struct HostBlock {
    addresses: Range<u64>,
    region: Arc<Allocation>,
    _fork_entry: ForkEntry,
}

impl Inheritable for HostBlock {
    fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    fn mapping(&self) -> (&Mapping, &Fd) {
        self.region.mapping()
    }
}
