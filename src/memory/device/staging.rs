//! The pinned host memory through which a device's bytes pass on their way to and from the host.
//!
//! Each direction has its own slots. A slot on the way out may wait for one on the way in, at
//! another peer, and never the reverse, so waits for slots form no cycle.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use super::{Accelerator, Direction, contained};
use crate::error::Result;
use crate::layout::SgList;
use crate::limits::{STAGING_SLOT_BYTES, STAGING_SLOTS};
use crate::memory::View;
use crate::os::thread::lock;

type Waiter = Box<dyn FnOnce(Result<StagingSlot>) + Send>;

#[derive(Default)]
pub(super) struct State {
    /// Pinned at the first request, and kept.
    memory: Option<View>,
    free: Vec<u64>,
    waiters: VecDeque<Waiter>,
}

/// The state of a device's two pools.
pub(super) type Pools = [Mutex<State>; 2];

/// The staging slots of one device and direction.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StagingPool {
    pub(super) accelerator: &'static Accelerator,
    pub(super) direction: Direction,
}

impl StagingPool {
    /// A slot, if one is free now. Whoever `holds` one already gets no more once half are taken, so
    /// that a few frozen peers cannot take them all.
    pub fn try_slot(self, holds: bool) -> Option<StagingSlot> {
        let mut state = self.state();
        let spare = state.waiters.is_empty() && (!holds || state.free.len() > STAGING_SLOTS / 2);
        spare.then(|| self.take_slot(&mut state))?
    }

    /// Calls `then` with a slot, in order of arrival, on a thread of the device that it may not block.
    pub fn await_slot(self, then: impl FnOnce(Result<StagingSlot>) + Send + 'static) {
        let mut state = self.state();
        state.waiters.push_back(Box::new(then));
        if state.memory.is_some() {
            self.serve_waiters_soon();
        } else if state.waiters.len() == 1 {
            self.accelerator.on_worker(move || self.pin());
        }
    }

    fn state(self) -> MutexGuard<'static, State> {
        lock(&self.accelerator.staging[usize::from(self.direction == Direction::ToHost)])
    }

    fn take_slot(self, state: &mut State) -> Option<StagingSlot> {
        Some(StagingSlot { pool: self, memory: state.memory.clone()?, address: state.free.pop()? })
    }

    fn pin(self) {
        let pinned = contained(|| self.accelerator.runtime.pin(STAGING_SLOTS as u64 * STAGING_SLOT_BYTES));
        let mut state = self.state();
        match pinned {
            Ok(memory) => {
                state.free = memory.layout().bounds().step_by(STAGING_SLOT_BYTES as usize).collect();
                state.memory = Some(memory);
                self.serve_waiters_soon();
            }
            Err(error) => {
                let device = self.accelerator.device();
                let error = error.context(format_args!("cannot pin staging memory for {device}"));
                let waiters = std::mem::take(&mut state.waiters);
                drop(state);
                waiters.into_iter().for_each(|waiter| waiter(Err(error.clone())));
            }
        }
    }

    /// Not on this thread: a waiter that has lost interest drops its slot at once, which must not recurse.
    fn serve_waiters_soon(self) {
        self.accelerator.dma.soon(move || {
            while let Some((waiter, slot)) = self.next_served() {
                waiter(Ok(slot));
            }
        });
    }

    fn next_served(self) -> Option<(Waiter, StagingSlot)> {
        let mut state = self.state();
        state.waiters.front()?;
        let slot = self.take_slot(&mut state)?;
        Some((state.waiters.pop_front().expect("just seen"), slot))
    }
}

/// [`STAGING_SLOT_BYTES`] of pinned memory, which goes to the next waiter when it drops.
#[derive(Debug)]
pub(crate) struct StagingSlot {
    pool: StagingPool,
    /// All the slots of its pool.
    pub memory: View,
    /// Private, since a `move` closure that named it would take the number and leave the slot to drop.
    address: u64,
}

impl StagingSlot {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn accelerator(&self) -> &'static Accelerator {
        self.pool.accelerator
    }

    pub fn sg_list(&self, offset: u64, len: u64) -> SgList {
        assert!(offset + len <= STAGING_SLOT_BYTES);
        SgList::contiguous(self.address + offset, len)
    }
}

impl Drop for StagingSlot {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        state.free.push(self.address);
        if !state.waiters.is_empty() {
            self.pool.serve_waiters_soon();
        }
    }
}
