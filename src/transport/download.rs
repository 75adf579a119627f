//! Copies device memory to host memory that is not pinned, such as the store's.
//!
//! A few slots go round: while the device fills one, the copy threads empty another.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{Completion, Workers, spread};
use crate::error::{Error, Result};
use crate::layout::Batch;
use crate::limits::{STAGING_SLOT_BYTES, STAGING_SLOTS};
use crate::memory::copy::{self, Stores};
use crate::memory::device::{Accelerator, Direction, StagingSlot};
use crate::os::thread::lock;

/// Each of its rounds holds it.
pub(crate) struct Download {
    accelerator: &'static Accelerator,
    sources: Batch,
    targets: Batch,
    workers: Arc<Workers>,
    completion: Arc<Completion>,
    next_byte: AtomicU64,
    /// The rounds that wait for a slot. The pool's waiters hold none, so that an abort need not wait its turn.
    queued: Mutex<Vec<Arc<Self>>>,
}

impl Download {
    /// # Safety
    /// The two batches are equally long, and stay readable and writable until the completion fires.
    pub unsafe fn start(
        accelerator: &'static Accelerator,
        sources: Batch,
        targets: Batch,
        workers: Arc<Workers>,
        completion: Arc<Completion>,
    ) -> Weak<Self> {
        let rounds = sources.len().div_ceil(STAGING_SLOT_BYTES).min(STAGING_SLOTS as u64 / 2);
        let (next_byte, queued) = Default::default();
        let this = Arc::new(Self { accelerator, sources, targets, workers, completion, next_byte, queued });
        let handle = Arc::downgrade(&this);
        std::iter::repeat_n(this, rounds as usize).for_each(Self::queue);
        handle
    }

    fn queue(self: Arc<Self>) {
        let mut queued = lock(&self.queued);
        if self.next_byte.load(Ordering::Relaxed) >= self.sources.len() || self.completion.is_aborted() {
            return;
        }
        queued.push(Arc::clone(&self));
        drop(queued);
        let running = Arc::downgrade(&self);
        self.accelerator.staging(Direction::ToHost).await_slot(move |slot| {
            if let Some(round) = running.upgrade().and_then(|running| lock(&running.queued).pop()) {
                round.fill(slot);
            }
        });
    }

    /// The completion fires as soon as the copies in flight have ended.
    pub fn fail(&self, error: &Error) {
        self.completion.abort(error);
        lock(&self.queued).clear();
    }

    fn fill(self: Arc<Self>, slot: Result<StagingSlot>) {
        let Self { accelerator, sources, completion, .. } = &*self;
        let Ok(slot) = slot.inspect_err(|error| self.fail(error)) else { return };
        let start = self.next_byte.fetch_add(STAGING_SLOT_BYTES, Ordering::Relaxed);
        if start >= sources.len() || completion.is_aborted() {
            return;
        }
        let (end, mut at) = (sources.len().min(start + STAGING_SLOT_BYTES), 0);
        let pairs = sources.split(start..end).map(|(index, share)| {
            let len = share.end - share.start;
            at += len;
            (sources.sg_list(index).slice(share), slot.sg_list(at - len, len))
        });
        // SAFETY: the contract of `start`; the callback holds the completion and the slot.
        unsafe {
            accelerator.dma.copy(Direction::ToHost, pairs.collect(), move |copied| match copied {
                Ok(()) => self.empty(slot, start, end - start),
                Err(error) => self.fail(&error),
            })
        };
    }

    fn empty(self: Arc<Self>, slot: StagingSlot, start: u64, len: u64) {
        let (workers, running) = (Arc::clone(&self.workers), Arc::clone(&self));
        let emptied = Completion::new(len, move |landed| match landed {
            Ok(_) => {
                running.completion.settle(len);
                running.queue();
            }
            Err(error) => running.fail(&error),
        });
        spread(&workers, len, &emptied, move |range| {
            let stores = Stores::for_transfer(self.targets.len());
            let written = start + range.start..start + range.end;
            // SAFETY: the contract of `start`, and the range lies in the slot, which this closure holds.
            unsafe { copy::scatter(slot.address() + range.start, &self.targets, written, stores) };
        });
    }
}
