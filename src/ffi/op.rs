//! An op's life: starting, waiting, cancelling and freeing. Its results are in `receipt`.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::args::{self, Out, OutStruct};
use super::guard::{Failure, Outcome, c_string, guard};
use super::handle::{Handle, tw_op, tw_queue, tw_tensor};
use super::receipt::tw_receipt;
use super::status::{TW_BATCH_KEYS_MAX, tw_status};
use super::tensor::TensorEntry;
use crate::os::thread::lock;
use crate::{FOREVER, KeyReceipt, Op, Receipt, Tensor};

pub(super) const STILL_RUNNING: Failure = Failure::pending(c"the op is still running");

/// An op, and what C has been given pointers into.
pub(super) struct OpEntry {
    pub(super) op: Op,
    detached: AtomicBool,
    receipt: OnceLock<Arc<Receipt>>,
    /// Moved out of the receipt, which C points into and so cannot change, to be freed on their own.
    tensors: Mutex<Vec<Option<Tensor>>>,
    strings: Mutex<HashMap<Box<str>, CString>>,
}

impl OpEntry {
    pub(super) fn new(op: Op) -> Self {
        let (detached, receipt, tensors, strings) = Default::default();
        Self { op, detached, receipt, tensors, strings }
    }

    pub(super) fn detach(&self) {
        self.op.detach();
        self.detached.store(true, Ordering::Relaxed);
    }

    /// `TW_PENDING` while the op runs.
    pub(super) fn receipt(&self) -> Outcome<&Receipt> {
        if !self.op.is_done() {
            return Err(STILL_RUNNING);
        }
        Ok(self.receipt.get_or_init(|| {
            let mut tensors = lock(&self.tensors);
            *tensors = self.op.take_tensors();
            self.op.receipt()
        }))
    }

    /// `None` while that key runs.
    pub(super) fn key(&self, index: usize) -> Option<KeyReceipt> {
        let tensors = lock(&self.tensors);
        let mut key = self.op.key(index)?;
        key.tensor = key.tensor.or_else(|| tensors.get(index)?.clone());
        Some(key)
    }

    /// `TW_PENDING` while the op runs.
    pub(super) fn free_tensors(&self) -> Outcome {
        self.receipt()?;
        let tensors = std::mem::take(&mut *lock(&self.tensors));
        drop(tensors);
        Ok(())
    }

    /// A NUL-terminated copy of `text` that lasts as long as `self`.
    pub(super) fn c_text(&self, text: &str) -> *const c_char {
        lock(&self.strings).entry(text.into()).or_insert_with(|| c_string(text)).as_ptr()
    }
}

/// The body of an entry point that gives an op.
///
/// # Safety
/// `out_op` follows the header's rules.
pub(super) unsafe fn give_op(out_op: *mut tw_op, start: impl FnOnce() -> Outcome<Op>) -> tw_status {
    guard(|| {
        // SAFETY: by this function's contract.
        let out = unsafe { Out::new(out_op, "out_op") }?;
        out.insert(OpEntry::new(start()?))
    })
}

/// The body of a blocking verb that gives a receipt, unless `out_receipt` is NULL.
///
/// # Safety
/// `out_receipt` follows the header's rules.
pub(super) unsafe fn give_receipt<R: Into<tw_receipt>>(
    out_receipt: *mut tw_receipt,
    run: impl FnOnce() -> Outcome<R>,
) -> tw_status {
    guard(|| {
        // SAFETY: by this function's contract.
        let out = (!out_receipt.is_null()).then(|| unsafe { OutStruct::new(out_receipt, "out_receipt") });
        let (out, receipt) = (out.transpose()?, run()?);
        out.map_or(Ok(()), |out| out.put(receipt.into()))
    })
}

/// The body of a blocking verb that gives a tensor for each of its `count` keys.
///
/// # Safety
/// `out_tensors` follows the header's rules.
pub(super) unsafe fn run_for_tensors(
    out_tensors: *mut tw_tensor,
    count: usize,
    start: impl FnOnce() -> Outcome<Op>,
) -> tw_status {
    guard(|| {
        // SAFETY: by this function's contract.
        let out = unsafe { Out::array(out_tensors, count, "out_tensors") }?;
        let receipt = finish(start()?)?;
        let tensors = receipt.keys.iter().filter_map(|key| key.tensor.clone());
        out.put_all(tw_tensor::insert_all(tensors.map(TensorEntry::new).collect())?)
    })
}

/// Waits for the op to succeed, and gives its results.
pub(super) fn finish(op: Op) -> Outcome<Arc<Receipt>> {
    let receipt = op.receipt();
    check(&receipt)?;
    Ok(receipt)
}

/// Waits for the op to succeed, and gives it back.
pub(super) fn ended(op: Op) -> Outcome<Op> {
    check(&op.receipt())?;
    Ok(op)
}

fn check(receipt: &Receipt) -> Outcome {
    let Some(error) = &receipt.error else { return Ok(()) };
    let index = receipt.keys.iter().position(|key| key.error.is_some());
    Err(Failure::from(error).at(index))
}

/// Waits up to `timeout_ns` for the op to end. `TW_PENDING`: it still runs, and nothing is
/// cancelled. Once it has ended, every wait returns its outcome: `TW_OK`, or the status of its
/// first failed key, whose message and position are then in `tw_last_error` and
/// `tw_last_error_index`.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_wait(op: tw_op, timeout_ns: i64) -> tw_status {
    guard(|| {
        let entry = op.get()?;
        entry.op.wait(args::duration(timeout_ns, "timeout_ns")?);
        check(entry.receipt()?)
    })
}

/// As `tw_op_wait`, for the keys at these positions of the batch only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_wait_keys(
    op: tw_op,
    indices: *const usize,
    count: usize,
    timeout_ns: i64,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let indices = unsafe { args::array(indices, count, TW_BATCH_KEYS_MAX, "indices") }?;
        let timeout = args::duration(timeout_ns, "timeout_ns")?;
        let entry = op.get()?;
        if !entry.op.wait_keys(indices, timeout)? {
            return Err(STILL_RUNNING);
        }
        for &index in indices {
            if let Some(error) = entry.op.key(index).and_then(|key| key.error) {
                return Err(Failure::from(error).at(Some(index)));
            }
        }
        Ok(())
    })
}

/// Asks the op to end, and does not wait: its memory is in use until it has. Harmless on an ended
/// op.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_cancel(op: tw_op) -> tw_status {
    guard(|| op.get().map(|entry| entry.op.cancel()))
}

/// Makes `tw_op_free` leave the op running. You still free the handle; `tw_op_notify` or a release
/// tag can tell you when the op's memory is yours again.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_detach(op: tw_op) -> tw_status {
    guard(|| op.get().map(|entry| entry.detach()))
}

/// Puts `tag` in the queue when the op ends, at once if it has. Each call adds one tag.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_notify(op: tw_op, queue: tw_queue, tag: u64) -> tw_status {
    guard(|| {
        op.get()?.op.notify(&queue.get()?, tag);
        Ok(())
    })
}

/// Ends the handle. Unless the op is detached, this cancels it and blocks until it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_free(op: tw_op) -> tw_status {
    // Dropping would not do: a wait on another thread shares the op.
    op.free(|entry| {
        if !entry.detached.load(Ordering::Relaxed) && !entry.op.is_done() {
            entry.op.cancel();
            entry.op.wait(FOREVER);
        }
    })
}
