//! Streams and events of our own, and the batching of copies.

use std::ffi::c_void;

use super::runtime::{Direction, Handle, Runs};
use super::{Accelerator, contained};
use crate::error::Result;
use crate::layout::CopyStep;

/// Fewer runs than this at one stride are better off in a batch with others.
const STRIDED_RUNS_MIN: u64 = 8;
/// The most that ACL takes in one batch.
const BATCH_RUNS_MAX: usize = 4096;

/// A stream that waits for no other. Its methods need the device's context to be current.
#[derive(Debug)]
pub(crate) struct DeviceStream {
    accelerator: &'static Accelerator,
    handle: Handle,
}

impl DeviceStream {
    pub fn new(accelerator: &'static Accelerator) -> Result<Self> {
        let handle = contained(|| accelerator.runtime.create_stream());
        Ok(Self { accelerator, handle: handle.map_err(|error| error.context(accelerator.device()))? })
    }

    pub fn raw(&self) -> *mut c_void {
        self.handle as _
    }

    /// Destroys it without waiting for what is queued.
    pub fn abandon(self) {
        std::mem::ManuallyDrop::new(self).destroy(true);
    }

    fn destroy(&self, abort: bool) {
        if let Ok(runtime) = self.accelerator.enter() {
            runtime.destroy_stream(self.handle, abort);
        }
    }

    /// An event behind all that is queued.
    pub fn record(&self) -> Result<DeviceEvent> {
        DeviceEvent::record(self.accelerator, self.handle)
    }

    /// Whether all that is queued has ended well. On an NPU nothing else shows that a task has failed.
    pub fn is_idle(&self) -> Result<bool> {
        contained(|| self.accelerator.runtime.is_idle(self.handle))
    }

    /// Queues steps from `SgList::device_steps` in as few calls as the runtime allows, and in any order.
    ///
    /// # Safety
    /// The runs stay readable and writable until the stream has passed them, also after an error.
    /// Those in host memory are pinned.
    pub unsafe fn copy(&self, direction: Direction, steps: impl Iterator<Item = CopyStep>) -> Result<()> {
        let (runtime, mut runs) = (&self.accelerator.runtime, Runs::default());
        // SAFETY: the caller's contract.
        let flush =
            |runs: &mut Runs| unsafe { runtime.copy_runs(self.handle, direction, &mut std::mem::take(runs)) };
        for step in steps {
            let regular = step.count >= STRIDED_RUNS_MIN
                && step.source_stride.min(step.target_stride) >= step.len as i64;
            // SAFETY: the caller's contract.
            if regular && unsafe { runtime.copy_strided(self.handle, direction, step) }? {
                continue;
            }
            for run in (0..step.count).map(|index| step.without(index)) {
                runs.sources.push(run.source);
                runs.targets.push(run.target);
                runs.lens.push(run.len as usize);
                if runs.lens.len() == BATCH_RUNS_MAX {
                    flush(&mut runs)?;
                }
            }
        }
        flush(&mut runs)
    }
}

impl Drop for DeviceStream {
    fn drop(&mut self) {
        self.destroy(false);
    }
}

/// A point in a stream.
#[derive(Debug)]
pub(crate) struct DeviceEvent {
    accelerator: &'static Accelerator,
    handle: Handle,
}

impl DeviceEvent {
    pub(super) fn record(accelerator: &'static Accelerator, stream: Handle) -> Result<Self> {
        Ok(Self { accelerator, handle: contained(|| accelerator.runtime.record(stream))? })
    }

    /// It needs the device's context to be current.
    pub fn has_fired(&self) -> Result<bool> {
        contained(|| self.accelerator.runtime.has_fired(self.handle))
    }
}

impl Drop for DeviceEvent {
    fn drop(&mut self) {
        if let Ok(runtime) = self.accelerator.enter() {
            runtime.destroy_event(self.handle);
        }
    }
}
