//! Stream order: the events in the caller's streams that a view must wait for.
//!
//! They are polled, never waited for on a stream of ours, so one caller's long kernel holds up no
//! other's copy.

use std::sync::{Arc, Mutex, OnceLock};

use super::{Accelerator, DeviceEvent, UseGuard};
use crate::error::Result;
use crate::os::thread::lock;

/// One event in a caller's stream.
#[derive(Debug)]
pub(super) struct Fence {
    outcome: OnceLock<Result<()>>,
    /// `None` once there is an outcome.
    waiters: Mutex<Option<Vec<Arc<UseGuard>>>>,
}

impl Fence {
    /// # Safety
    /// `stream` is a stream of this device, or one of the vendor's numbers for a default stream.
    pub unsafe fn record(accelerator: &'static Accelerator, stream: u64) -> Result<Arc<Self>> {
        let _context = accelerator.enter()?;
        let event = DeviceEvent::record(accelerator, stream as usize)
            .map_err(|error| error.context(format_args!("stream {stream:#x} of {}", accelerator.device())))?;
        let fence = Arc::new(Self { outcome: OnceLock::new(), waiters: Mutex::new(Some(Vec::new())) });
        if event.has_fired() == Ok(true) {
            fence.pass(Ok(()));
        } else {
            accelerator.dma.watch(Arc::clone(&fence), event);
        }
        Ok(fence)
    }

    pub fn pass(&self, outcome: Result<()>) {
        let _ = self.outcome.set(outcome);
        let waiters = lock(&self.waiters).take();
        drop(waiters);
    }
}

/// What must have happened before a view's memory is read or written.
#[derive(Debug, Clone, Default)]
pub(crate) struct Readiness {
    fences: Vec<Arc<Fence>>,
    /// The caller has named a stream, or has said that there is nothing to wait for.
    pub(super) is_ordered: bool,
}

impl Readiness {
    pub fn of_all<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Self { fences: Vec::new(), is_ordered: true };
        for part in parts {
            all.is_ordered &= part.is_ordered;
            all.fences.extend(part.open().cloned());
        }
        all.fences.sort_unstable_by_key(Arc::as_ptr);
        all.fences.dedup_by_key(|fence| Arc::as_ptr(fence));
        all
    }

    pub(super) fn with(&self, fence: Option<Arc<Fence>>) -> Self {
        Self { fences: self.open().cloned().chain(fence).collect(), is_ordered: true }
    }

    fn open(&self) -> impl Iterator<Item = &Arc<Fence>> {
        self.fences.iter().filter(|fence| fence.outcome.get() != Some(&Ok(())))
    }

    /// `None` while the caller's work is still running, and then whether it succeeded.
    #[inline]
    pub fn outcome(&self) -> Option<Result<()>> {
        self.fences.iter().try_fold(Ok(()), |all, fence| Some(all.and(fence.outcome.get()?.clone())))
    }

    /// Calls `then` once there is an outcome: at once, or on a device's thread, which it may not block.
    pub fn when_ready(self, then: impl FnOnce(Result<()>) + Send + 'static) {
        let all = Arc::<UseGuard>::default();
        for fence in &self.fences {
            if let Some(waiters) = &mut *lock(&fence.waiters) {
                waiters.push(Arc::clone(&all));
            }
        }
        all.on_end(move || then(self.outcome().expect("each fence lets go only when it has passed")));
    }
}
