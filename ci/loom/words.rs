//! The library's `memory::words` on loom's atomics. The orderings of one line of source can be weakened.

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};

use crate::error::Result;

/// A file, as the compiler names it, and a line.
pub type Line = (&'static str, u32);

thread_local! {
    /// All of loom's threads run on one of the system's, and so share this.
    pub static WEAKENED: Cell<Option<Line>> = const { Cell::new(None) };
}

/// Has loom try the visits of two threads in both orders. It does that only for accesses that conflict: never for
/// fences, and for a store only against the last access to its word, which may be a load by the same thread.
#[derive(Debug, Default)]
struct Conflict(loom::sync::atomic::AtomicU64);

impl Conflict {
    /// It orders nothing, since nobody loads the word.
    fn visit(&self) {
        self.0.store(0, Relaxed);
    }
}

loom::lazy_static! {
    static ref FULL_FENCES: Conflict = Conflict::default();
}

/// Comes before an execution starts threads, since loom orders the first use of a static before all others.
pub fn prepare() {
    let _ = &*FULL_FENCES;
}

#[track_caller]
fn is_weakened() -> bool {
    let caller = Location::caller();
    WEAKENED.get().is_some_and(|(file, line)| caller.line() == line && caller.file().ends_with(file))
}

#[track_caller]
fn in_effect(ordering: Ordering) -> Ordering {
    if is_weakened() { Relaxed } else { ordering }
}

/// Weakened, a full fence only acquires and releases, and any other is left out.
#[track_caller]
pub fn fence(ordering: Ordering) {
    if ordering == SeqCst {
        FULL_FENCES.visit();
        loom::sync::atomic::fence(if is_weakened() { AcqRel } else { SeqCst });
    } else if !is_weakened() {
        loom::sync::atomic::fence(ordering);
    }
}

#[derive(Debug, Default)]
pub struct AtomicU64 {
    value: loom::sync::atomic::AtomicU64,
    accesses: Conflict,
}

impl AtomicU64 {
    fn access(&self) -> &loom::sync::atomic::AtomicU64 {
        self.accesses.visit();
        &self.value
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        // Destructors load words, also after a failure has ended the execution.
        if std::thread::panicking() { 0 } else { self.access().load(in_effect(ordering)) }
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.access().store(value, in_effect(ordering));
    }

    #[track_caller]
    pub fn fetch_add(&self, value: u64, ordering: Ordering) -> u64 {
        self.access().fetch_add(value, in_effect(ordering))
    }
}

pub const fn capacity(_items: usize) -> usize {
    2
}

pub trait WordCount {
    const WORD_COUNT: usize;
}

pub type Fd = Arc<[AtomicU64]>;

#[derive(Debug)]
pub struct Words<T>(Fd, PhantomData<fn() -> T>);

impl<T: WordCount> Words<T> {
    pub fn create() -> Result<(Self, Fd)> {
        let memory = (0..T::WORD_COUNT).map(|_| AtomicU64::default()).collect();
        Ok((Self::open(&memory, true)?, memory))
    }

    pub fn open(memory: &Fd, _writable: bool) -> Result<Self> {
        Ok(Self(Arc::clone(memory), PhantomData))
    }

    pub fn all(&self) -> &[AtomicU64] {
        &self.0
    }

    pub fn arm(&self, _index: usize) {}

    pub fn is_alive(&self, _index: usize) -> bool {
        true
    }
}
