//! Spreads a copy over as many threads as its size is worth.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use super::workers::TURN_BYTES;
use super::{Completion, TaskStatus, Workers};
use crate::error::error;
use crate::os::thread::spin_until;

/// Up to this size, copying at once takes less time than handing the copy on, and holds up no event loop for long.
const AT_ONCE_BYTES_MAX: u64 = 512 << 10;
/// A copy is worth one thread for each this many bytes. A second one must wake, and has none of them in its cache.
pub(super) const THREAD_BYTES: u64 = 1 << 20;
/// Each thread has this many turns, so that one which wakes late leaves its share to the others.
const TURNS_MIN: u64 = 4;

/// Calls `copy` for disjoint ranges that make up `0..len`, unless the completion is aborted. It holds
/// the completion until the last call has returned.
pub(crate) fn spread(
    workers: &Arc<Workers>,
    len: u64,
    completion: &Arc<Completion>,
    copy: impl Fn(Range<u64>) + Send + Sync + 'static,
) {
    if len <= AT_ONCE_BYTES_MAX {
        copy(0..len);
        return completion.settle(len);
    }
    if let Err(error) = workers.start() {
        return completion.abort(&error);
    }
    let threads = (workers.count as u64).min(len.div_ceil(THREAD_BYTES));
    let turn_bytes = (len / (TURNS_MIN * threads)).min(TURN_BYTES).next_multiple_of(4096);
    // The completion drops last, after whatever `copy` holds.
    let job = Arc::new((copy, AtomicU64::new(0), Arc::clone(completion)));
    workers.spawn_copies(threads as usize, move || {
        let (copy, next_byte, completion) = &*job;
        let start = next_byte.fetch_add(turn_bytes, Ordering::Relaxed);
        if start >= len || completion.is_aborted() {
            return TaskStatus::Done;
        }
        let end = len.min(start + turn_bytes);
        copy(start..end);
        completion.settle(end - start);
        if end < len { TaskStatus::More } else { TaskStatus::Done }
    });
}

/// [`spread`] in which this thread takes part. It returns after the last call, and says whether all have succeeded.
pub(crate) fn spread_and_wait(
    workers: &Arc<Workers>,
    len: u64,
    copy: impl Fn(Range<u64>) -> bool + Send + Sync + 'static,
) -> bool {
    if len <= THREAD_BYTES {
        return copy(0..len);
    }
    let (done, outcome) = mpsc::channel();
    let completion = Completion::new(len, move |landed| _ = done.send(landed.is_ok()));
    let held = Arc::clone(&completion);
    spread(workers, len, &completion, move |range| {
        if !copy(range) {
            held.abort(&error!(Io, "a copy has failed"));
        }
    });
    drop(completion);
    let mut received = None;
    let mut has_ended = || {
        received = received.or_else(|| outcome.try_recv().ok());
        received.is_some()
    };
    while !has_ended() && workers.help(&mut has_ended) {}
    spin_until(has_ended);
    received.or_else(|| outcome.recv().ok()) == Some(true)
}
