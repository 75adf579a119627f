//! Keeps Python's objects alive under views, and gives them back once the library has let go.
//!
//! A view may end on any thread, and only one with the GIL may drop an object. So ended holds wait here: for the call
//! from Python in which they ended, or else for the package's thread, which a tag in its queue wakes.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use super::cpython::{Buffer, Object};
use crate::os::fork::{self, PerProcess};
use crate::os::thread::lock;
use crate::{Owner, Queue};

#[expect(dead_code, reason = "they are only dropped")]
pub(super) enum Held {
    Buffer(Buffer),
    Object(Object),
}

/// It is only passed on, until a thread with the GIL unwraps it.
struct Parcel(ManuallyDrop<Held>);

// SAFETY: nothing reads or drops its contents but `release`, whose caller has the GIL.
unsafe impl Send for Parcel {}
// SAFETY: a shared one gives access to nothing.
unsafe impl Sync for Parcel {}

#[derive(Default)]
struct Ended {
    parcels: Vec<Parcel>,
    /// The package's thread waits for it.
    queue: Option<Queue>,
    is_woken: bool,
}

/// What a parent had held stays held in a forked child, where dropping it would run the parent's finalizers.
static ENDED: PerProcess<Mutex<Ended>> = PerProcess::new();

thread_local!(static IS_IN_CALL: Cell<bool> = const { Cell::new(false) });

struct Hold(Option<Parcel>, u32);

impl Drop for Hold {
    fn drop(&mut self) {
        if self.1 != fork::generation() {
            return;
        }
        let Ended { parcels, queue, is_woken } = &mut *lock(ENDED.get());
        parcels.extend(self.0.take());
        if !IS_IN_CALL.get() && !std::mem::replace(is_woken, true) {
            queue.iter().for_each(|queue| queue.push(0));
        }
    }
}

pub(super) fn hold(held: Held) -> Owner {
    Arc::new(Hold(Some(Parcel(ManuallyDrop::new(held))), fork::generation()))
}

pub(super) fn set_queue(queue: Queue) {
    lock(ENDED.get()).queue = Some(queue);
}

/// Whether tags wait for the package's thread.
pub(super) fn has_tags() -> bool {
    lock(ENDED.get()).queue.as_ref().is_some_and(|queue| !queue.is_empty())
}

/// Drops what has ended. It takes one at a time, since a finalizer may block, and another thread must then find the rest.
pub(super) fn release(_with_gil: &Object) {
    let take = || {
        let mut ended = lock(ENDED.get());
        ended.is_woken = false;
        ended.parcels.pop()
    };
    while let Some(Parcel(held)) = take() {
        drop(ManuallyDrop::into_inner(held));
    }
}

/// Runs a call from Python, and drops what has ended by its end.
pub(super) fn in_call<T>(with_gil: &Object, call: impl FnOnce() -> T) -> T {
    let outer = IS_IN_CALL.replace(true);
    let result = call();
    IS_IN_CALL.set(outer);
    release(with_gil);
    result
}
