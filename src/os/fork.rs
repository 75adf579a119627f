//! What a forked child inherits, and how it starts afresh.
//!
//! The child has none of our threads, and any of our locks may be held for good. So inherited state
//! is leaked, never locked or dropped, and its descriptors are replaced (see `fd`).

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use super::fd;
use crate::error::{Result, ensure};

static GENERATION: AtomicU32 = AtomicU32::new(0);

static NO_HOOKS: Hooks = Hooks { before: || (), in_parent: || (), in_child: || () };
static HOOKS: AtomicPtr<Hooks> = AtomicPtr::new(ptr::from_ref(&NO_HOOKS).cast_mut());

/// What `memory` does around a fork, on the forking thread. None of them may unwind.
pub(crate) struct Hooks {
    pub before: fn(),
    /// Also runs if the fork has failed.
    pub in_parent: fn(),
    /// Runs while the child still has its parent's descriptors, and so cannot open or drop an `Fd`.
    pub in_child: fn(),
}

pub(crate) fn set_hooks(hooks: &'static Hooks) {
    HOOKS.store(ptr::from_ref(hooks).cast_mut(), Ordering::Release);
}

fn hooks() -> &'static Hooks {
    // SAFETY: it only ever points to static hooks, and nothing writes through it.
    unsafe { &*HOOKS.load(Ordering::Acquire) }
}

/// 0 in the first process, and one more in each generation of forked children.
pub(crate) fn generation() -> u32 {
    extern "C" fn before() {
        (hooks().before)();
        fd::before_fork();
    }
    extern "C" fn in_parent() {
        fd::after_fork_in_parent();
        (hooks().in_parent)();
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
        (hooks().in_child)();
        fd::after_fork_in_child();
    }
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers do not unwind, and `-z nodelete` keeps their code loaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
    GENERATION.load(Ordering::Relaxed)
}

/// A value that only the process that made it may use or drop.
#[derive(Debug)]
pub(crate) struct ForkGuard<T> {
    generation: u32,
    value: ManuallyDrop<T>,
}

impl<T> ForkGuard<T> {
    pub fn new(value: T) -> Self {
        Self { generation: generation(), value: ManuallyDrop::new(value) }
    }

    pub fn get(&self) -> Result<&T> {
        ensure!(
            self.generation == generation(),
            Closed,
            "this object was inherited across fork; make a new one in the child"
        );
        Ok(&self.value)
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.generation == generation() {
            // SAFETY: this is the value's only drop, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// One `T` for each process: made on first use, and afresh in a forked child.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        let generation = generation();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: a pointer that was stored here came from a box that is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(made_in, _)| *made_in == generation) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation, T::default())));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread was first, so this box was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
