//! Queues of tags, through which callers learn of ended ops and released memory.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};

use super::args::{self, Out};
use super::guard::{Failure, ensure, guard};
use super::handle::{Handle, tw_queue};
use super::status::tw_status;
use crate::Queue;

/// Makes an empty queue, for `tw_op_notify` or release tags. Needs no peer. Free it with
/// `tw_queue_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_queue_new(out_queue: *mut tw_queue) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_queue, "out_queue") }?.insert(Queue::new()?))
}

/// A descriptor for `poll` or `epoll` that is readable exactly while tags wait. It lasts until the
/// queue is freed. Never read, write or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_queue_fd(queue: tw_queue, out_fd: *mut c_int) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_fd, "out_fd") }?.put(queue.get()?.as_fd().as_raw_fd()))
}

/// Takes from 1 to `capacity` tags, oldest first, waiting up to `timeout_ns` for the first.
/// `TW_PENDING` if none came; `*out_count` is then 0. Each tag goes to one caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_queue_poll(
    queue: tw_queue,
    timeout_ns: i64,
    capacity: usize,
    out_tags: *mut u64,
    out_count: *mut usize,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover both pointers.
        let (out_tags, out_count) =
            unsafe { (Out::array(out_tags, capacity, "out_tags")?, Out::new(out_count, "out_count")?) };
        ensure!(capacity > 0, TW_INVALID_ARGUMENT, "capacity is 0");
        let timeout = args::duration(timeout_ns, "timeout_ns")?;
        let tags = queue.get()?.poll(capacity, timeout)?;
        out_count.put(tags.len())?;
        if tags.is_empty() {
            return Err(Failure::pending(c"the queue is empty"));
        }
        out_tags.put_all(tags)
    })
}

/// Adds a tag of your own, for example to wake a thread that polls.
#[unsafe(no_mangle)]
pub extern "C" fn tw_queue_push(queue: tw_queue, tag: u64) -> tw_status {
    guard(|| queue.get().map(|queue| queue.push(tag)))
}

/// Ends the handle; tags still due are lost. It does not wake a thread that polls: push a tag
/// first.
#[unsafe(no_mangle)]
pub extern "C" fn tw_queue_free(queue: tw_queue) -> tw_status {
    queue.free(drop)
}
