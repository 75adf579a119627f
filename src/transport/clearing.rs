//! Writes zeros over what a failed pull has written, on the host or on a device.
//!
//! Those bytes have not passed the check, so they may be what the owner's memory held after the offer.

use std::sync::Arc;

use super::{Completion, Landed, Workers, spread};
use crate::error::Error;
use crate::layout::Batch;
use crate::limits::STAGING_SLOT_BYTES;
use crate::memory::copy::{self, Stores};
use crate::memory::device::{Accelerator, Direction, StagingSlot};

/// The targets are all on `accelerator`, or without one on the host. It blocks only for a few host bytes.
///
/// # Safety
/// The targets stay writable until the completion fires.
pub(crate) unsafe fn clear(
    targets: Batch,
    accelerator: Option<&'static Accelerator>,
    workers: &Arc<Workers>,
    completion: Arc<Completion>,
) {
    // SAFETY: the caller's contract. `spread` holds the completion.
    unsafe {
        match accelerator {
            Some(accelerator) => clear_on_device(targets, accelerator, completion),
            None => spread(workers, targets.len(), &completion, move |range| clear_on_host(&targets, range)),
        }
    }
}

/// # Safety
/// As for [`clear`].
pub(super) unsafe fn clear_on_device(
    targets: Batch,
    accelerator: &'static Accelerator,
    completion: Arc<Completion>,
) {
    accelerator.staging(Direction::ToDevice).await_slot(move |slot| match slot {
        // SAFETY: the slot is this call's alone, and the caller vouches for the targets.
        Ok(slot) => unsafe {
            let len = targets.len().min(STAGING_SLOT_BYTES);
            copy::clear(&slot.sg_list(0, len), 0..len, Stores::Cached);
            copy_zeros(slot, targets, 0, completion)
        },
        Err(error) => completion.abort(&error),
    });
}

/// # Safety
/// The targets are writable.
pub(crate) unsafe fn clear_on_host(targets: &Batch, range: std::ops::Range<u64>) {
    for (index, share) in targets.split(range) {
        // SAFETY: the caller's contract.
        unsafe { copy::clear(targets.sg_list(index), share, Stores::for_transfer(targets.len())) };
    }
}

/// Copies a slot of zeros to the targets from `start` on, over and over, so that other copies get their turns.
///
/// # Safety
/// As for [`clear`].
unsafe fn copy_zeros(slot: StagingSlot, targets: Batch, start: u64, completion: Arc<Completion>) {
    let (accelerator, end) = (slot.accelerator(), targets.len().min(start + STAGING_SLOT_BYTES));
    let pairs = targets
        .split(start..end)
        .map(|(index, share)| (slot.sg_list(0, share.end - share.start), targets.sg_list(index).slice(share)))
        .collect();
    // SAFETY: the caller's contract; the callback holds the slot and the completion.
    unsafe {
        accelerator.dma.copy(Direction::ToDevice, pairs, move |copied| {
            completion.settle(end - start);
            copied.unwrap_or_else(|error| completion.abort(&error));
            if end < targets.len() {
                copy_zeros(slot, targets, end, completion);
            }
        })
    };
}

/// The failure of a transfer, which also tells if its bytes have stayed.
pub(crate) fn after_clearing(failure: Error, cleared: &Landed) -> Error {
    match cleared {
        Ok(_) => failure,
        Err(cause) => {
            Error::new(failure.kind(), format!("{failure}; what had been written cannot be cleared: {cause}"))
        }
    }
}
