//! Stream order: the events in the caller's streams that a view must wait for.
//!
//! They are polled, never waited for on a stream of ours, so one caller's long kernel holds up no
//! other's copy.

use std::sync::{Arc, Mutex, OnceLock};

use super::dma::Job;
use super::{Accelerator, DeviceEvent, UseGuard};
use crate::error::Result;
use crate::os::thread::lock;

/// One event in a caller's stream.
#[derive(Debug)]
pub(super) struct Mark {
    outcome: OnceLock<Result<()>>,
    /// `None` once there is an outcome.
    waiters: Mutex<Option<Vec<Arc<UseGuard>>>>,
}

impl Mark {
    /// # Safety
    /// `stream` is a stream of this device, or one of the vendor's numbers for a default stream.
    pub unsafe fn record(accelerator: &'static Accelerator, stream: u64) -> Result<Arc<Self>> {
        let _context = accelerator.enter()?;
        let event = DeviceEvent::record(accelerator, stream as usize)
            .map_err(|error| error.context(format_args!("stream {stream:#x} of {}", accelerator.device())))?;
        let mark = Arc::new(Self { outcome: OnceLock::new(), waiters: Mutex::new(Some(Vec::new())) });
        if event.has_fired() == Ok(true) {
            mark.pass(Ok(()));
        } else {
            let _ = accelerator.dma.send(Job::Watch(Arc::clone(&mark), event));
        }
        Ok(mark)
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
    marks: Vec<Arc<Mark>>,
    /// The caller has named a stream, or has said that there is nothing to wait for.
    pub(super) is_ordered: bool,
}

impl Readiness {
    pub fn of_all<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Self { marks: Vec::new(), is_ordered: true };
        for part in parts {
            all.is_ordered &= part.is_ordered;
            all.marks.extend(part.open().cloned());
        }
        all.marks.sort_unstable_by_key(Arc::as_ptr);
        all.marks.dedup_by_key(|mark| Arc::as_ptr(mark));
        all
    }

    pub(super) fn with(&self, mark: Option<Arc<Mark>>) -> Self {
        Self { marks: self.open().cloned().chain(mark).collect(), is_ordered: true }
    }

    fn open(&self) -> impl Iterator<Item = &Arc<Mark>> {
        self.marks.iter().filter(|mark| mark.outcome.get() != Some(&Ok(())))
    }

    /// `None` while the caller's work is still running, and then whether it succeeded.
    #[inline]
    pub fn outcome(&self) -> Option<Result<()>> {
        self.marks.iter().try_fold(Ok(()), |all, mark| Some(all.and(mark.outcome.get()?.clone())))
    }

    /// Calls `then` once there is an outcome: at once, or on a device's thread, which it may not block.
    pub fn when_ready(self, then: impl FnOnce(Result<()>) + Send + 'static) {
        let all = Arc::<UseGuard>::default();
        for mark in &self.marks {
            lock(&mark.waiters).iter_mut().for_each(|waiters| waiters.push(Arc::clone(&all)));
        }
        all.on_end(move || then(self.outcome().expect("each mark lets go only when it has passed")));
    }
}
