//! The pinned host memory through which a device's bytes pass on their way to and from the host.
//!
//! Each direction has its own slots. A slot on the way out may wait for one on the way in, at
//! another peer, and never the reverse, so waits for slots form no cycle.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::{Accelerator, Direction, contained};
use crate::error::Result;
use crate::layout::{Device, SgList};
use crate::limits::{STAGING_SLOT_BYTES, STAGING_SLOTS};
use crate::memory::View;
use crate::os::thread::lock;

type Waiter = Box<dyn FnOnce(Result<StagingSlot>) + Send>;

#[derive(Default)]
struct State {
    /// Pinned at the first request, and kept.
    memory: Option<View>,
    free: Vec<u64>,
    waiters: VecDeque<Waiter>,
}

#[derive(Default)]
pub(super) struct Staging(Mutex<State>);

/// [`STAGING_SLOT_BYTES`] of pinned memory, which goes to the next in line when it drops.
#[derive(Debug)]
pub(crate) struct StagingSlot {
    pub accelerator: &'static Accelerator,
    direction: Direction,
    /// All the slots of its direction.
    pub memory: View,
    address: u64,
}

impl StagingSlot {
    pub fn device(&self) -> Device {
        self.accelerator.device()
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn sg_list(&self, offset: u64, len: u64) -> SgList {
        assert!(offset + len <= STAGING_SLOT_BYTES);
        SgList::contiguous(self.address + offset, len)
    }
}

impl Drop for StagingSlot {
    fn drop(&mut self) {
        let (accelerator, direction) = (self.accelerator, self.direction);
        let mut state = lock(&accelerator.staging(direction).0);
        state.free.push(self.address);
        if !state.waiters.is_empty() {
            // A waiter that has lost interest drops its slot at once, which must not recurse.
            accelerator.soon(move || accelerator.serve_line(direction));
        }
    }
}

impl Accelerator {
    fn staging(&self, direction: Direction) -> &Staging {
        &self.staging[usize::from(direction == Direction::ToHost)]
    }

    fn take_slot(&'static self, direction: Direction, state: &mut State) -> Option<StagingSlot> {
        Some(StagingSlot {
            accelerator: self,
            direction,
            memory: state.memory.clone()?,
            address: state.free.pop()?,
        })
    }

    /// A slot, if one is free now. Whoever `holds` one already gets no more once half are taken, so
    /// that a few frozen peers cannot take them all.
    pub fn try_slot(&'static self, direction: Direction, holds: bool) -> Option<StagingSlot> {
        let mut state = lock(&self.staging(direction).0);
        let spare = state.waiters.is_empty() && (!holds || state.free.len() > STAGING_SLOTS / 2);
        spare.then(|| self.take_slot(direction, &mut state))?
    }

    /// Calls `then` with a slot, in order of arrival, on a thread of the device that it may not block.
    pub fn await_slot(
        &'static self,
        direction: Direction,
        then: impl FnOnce(Result<StagingSlot>) + Send + 'static,
    ) {
        let mut state = lock(&self.staging(direction).0);
        state.waiters.push_back(Box::new(then));
        if state.memory.is_some() {
            self.soon(move || self.serve_line(direction));
        } else if state.waiters.len() == 1 {
            self.on_worker(move || self.pin_staging(direction));
        }
    }

    /// Has the memory pinned now, since later that would wait for whatever runs on the device.
    pub fn prepare_staging(&'static self) {
        [Direction::ToHost, Direction::ToDevice]
            .into_iter()
            .for_each(|direction| self.await_slot(direction, drop));
    }

    fn pin_staging(&'static self, direction: Direction) {
        let pinned = contained(|| self.runtime.pin(STAGING_SLOTS as u64 * STAGING_SLOT_BYTES));
        let mut state = lock(&self.staging(direction).0);
        match pinned {
            Ok(memory) => {
                let addresses = memory.layout().bounds().step_by(STAGING_SLOT_BYTES as usize);
                (state.free, state.memory) = (addresses.collect(), Some(memory));
                self.soon(move || self.serve_line(direction));
            }
            Err(error) => {
                let error = error.context(format_args!("cannot pin staging memory for {}", self.device()));
                let waiters = std::mem::take(&mut state.waiters);
                drop(state);
                waiters.into_iter().for_each(|waiter| waiter(Err(error.clone())));
            }
        }
    }

    fn serve_line(&'static self, direction: Direction) {
        loop {
            let mut state = lock(&self.staging(direction).0);
            let slot = (!state.waiters.is_empty()).then(|| self.take_slot(direction, &mut state));
            let Some(slot) = slot.flatten() else { return };
            let waiter = state.waiters.pop_front().expect("just seen");
            drop(state);
            waiter(Ok(slot));
        }
    }
}
