//! Staging: pieces that meet a device go over the host channel in chunks, a few ahead, through pinned slots.
//!
//! The host channel sees each chunk as a small read of host memory. So no host transport knows of staging, and the
//! check after the last byte covers it unchanged. Each link has a pipeline at either end.

mod receive;
mod send;

use crate::error::Result;
use crate::limits::STAGING_SLOTS;
use crate::memory::device::{Accelerator, Direction, StagingSlot};
pub(super) use receive::{ReceiveMail, ReceivePipeline};
pub(super) use send::{SendMail, SendPipeline};

/// Chunks in flight on one link.
const CHUNKS_MAX: usize = STAGING_SLOTS / 2;

/// How one pipeline gets its slots.
#[derive(Default)]
struct SlotSupply {
    is_waiting: bool,
    /// The slot that it has waited for, until the end of the call that brings it.
    delivered: Option<Result<StagingSlot>>,
}

impl SlotSupply {
    fn deliver(&mut self, slot: Result<StagingSlot>) {
        *self = Self { is_waiting: false, delivered: Some(slot) };
    }

    /// A slot, if one is free. Otherwise a pipeline that `holds` none queues for one, which goes to the `callback`.
    fn take<F: FnOnce(Result<StagingSlot>) + Send + 'static>(
        &mut self,
        accelerator: &'static Accelerator,
        direction: Direction,
        holds: bool,
        callback: impl FnOnce() -> F,
    ) -> Option<Result<StagingSlot>> {
        let fits = |slot: &Result<StagingSlot>| {
            slot.iter().all(|slot| slot.accelerator().device() == accelerator.device())
        };
        let slot = self
            .delivered
            .take()
            .filter(fits)
            .or_else(|| accelerator.staging(direction).try_slot(holds).map(Ok));
        if slot.is_none() && !holds && !self.is_waiting {
            self.is_waiting = true;
            accelerator.staging(direction).await_slot(callback());
        }
        slot
    }
}
