//! Staging: pieces that meet a device go over the host channel in chunks, a few ahead, through pinned slots.
//!
//! The host channel sees each chunk as a small read of host memory. So no host transport knows of staging, and the
//! check after the last byte covers it unchanged. Each link has a pipeline at either end.

mod receive;
mod send;

use crate::error::Result;
use crate::limits::STAGING_SLOTS;
use crate::memory::device::{Accelerator, Direction, StagingSlot};
use crate::progress::Mailer;
pub(super) use receive::{ReceiveMail, ReceivePipeline};
pub(super) use send::{SendMail, SendPipeline};

/// Chunks in flight on one link.
const CHUNKS_MAX: usize = STAGING_SLOTS / 2;

/// A slot, or why the device gives none.
type Slot = Result<StagingSlot>;

/// How one pipeline gets its slots.
struct SlotSupply {
    direction: Direction,
    /// Brings a slot that it has had to wait for.
    mailer: Mailer<Slot>,
    is_waiting: bool,
    /// That slot, until the end of the call that brings it.
    delivered: Option<Slot>,
}

impl SlotSupply {
    fn new(direction: Direction, mailer: Mailer<Slot>) -> Self {
        Self { direction, mailer, is_waiting: false, delivered: None }
    }

    fn deliver(&mut self, slot: Slot) {
        (self.is_waiting, self.delivered) = (false, Some(slot));
    }

    /// A slot, if one is free. Otherwise a pipeline that `holds` none queues for one.
    fn take(&mut self, accelerator: &'static Accelerator, holds: bool) -> Option<Slot> {
        let staging = accelerator.staging(self.direction);
        let fits = |slot: &Slot| slot.iter().all(|slot| slot.accelerator().device() == accelerator.device());
        let slot = self.delivered.take().filter(fits).or_else(|| staging.try_slot(holds).map(Ok));
        if slot.is_none() && !holds && !self.is_waiting {
            self.is_waiting = true;
            staging.await_slot(self.mailer.callback(|slot| slot));
        }
        slot
    }
}
