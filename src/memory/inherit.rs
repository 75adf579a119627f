//! What a forked child gets of the shared memory that tensors use.
//!
//! A plain fork would let the child write its parent's tensors, and show it whatever took their place.
//! So the child maps that memory privately. The smallest tensors are copied for it. The others it reads
//! in place, and the parent keeps their memory from reuse until the child has ended or called `exec`.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;

use super::Mapping;
use crate::os::fork::{self, ForkGuard, Hooks, PerProcess};
use crate::os::thread::{lock, spawn};
use crate::os::{Fd, socket, wait_readable};

/// What one fork copies at most. It takes about 10 ms.
const COPIED_BYTES_MAX: u64 = 16 << 20;
/// However short a copy is, the child pays for a page.
const COPIED_BYTES_MIN: u64 = 4096;

/// Part of a shared mapping. Nothing reuses it while this value lives.
pub(super) trait Inheritable: Send + Sync {
    fn addresses(&self) -> Range<u64>;

    fn len_bytes(&self) -> u64 {
        self.addresses().end - self.addresses().start
    }

    /// The mapping that it lies in, and the memfd under that.
    fn mapping(&self) -> (&Mapping, &Fd);

    /// What a child must keep open for the memory to outlast its parent.
    fn lifeline(&self) -> Option<&Fd> {
        None
    }
}

type Entries = FxHashMap<usize, Weak<dyn Inheritable>>;

/// Every [`Inheritable`] of this process, by the address of the value.
struct Inheritables(Mutex<Entries>);

impl Default for Inheritables {
    fn default() -> Self {
        fork::set_hooks(&Hooks { before, in_parent, in_child });
        Self(Mutex::default())
    }
}

static INHERITABLES: PerProcess<Inheritables> = PerProcess::new();

/// A field of an [`Inheritable`], which takes it off the list when it drops.
pub(super) type ForkEntry = ForkGuard<EntryKey>;

#[derive(Debug)]
pub(super) struct EntryKey(usize);

impl Drop for EntryKey {
    fn drop(&mut self) {
        lock(&INHERITABLES.get().0).remove(&self.0);
    }
}

/// Makes a value whose memory forked children inherit.
pub(super) fn register<T: Inheritable + 'static>(make: impl FnOnce(ForkEntry) -> T) -> Arc<T> {
    Arc::new_cyclic(|weak: &Weak<T>| {
        let key = weak.as_ptr().addr();
        let value = make(ForkGuard::new(EntryKey(key)));
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return value;
        }
        lock(&INHERITABLES.get().0).insert(key, weak.clone());
        value
    })
}

/// One fork, from just before it until both processes have done their part.
struct Fork {
    list: MutexGuard<'static, Entries>,
    copied: Vec<Arc<dyn Inheritable>>,
    /// The bytes of `copied`, in turn.
    bytes: Vec<u8>,
    shared: Vec<Arc<dyn Inheritable>>,
    /// One value for each mapping that holds any, and whether some of that mapping is shared.
    mappings: Vec<(Arc<dyn Inheritable>, bool)>,
    /// The parent's end and the child's, if anything is shared.
    sockets: Option<(Fd, Fd)>,
}

thread_local! {
    /// Has no destructor, so that it also works in a thread that forks while it ends.
    static UNDER_WAY: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

fn before() {
    let list = lock(&INHERITABLES.get().0);
    let mut copied: Vec<_> = list.values().filter_map(Weak::upgrade).collect();
    copied.sort_by_cached_key(|memory| memory.len_bytes());
    let mut total = 0;
    let fitting = copied.iter().take_while(|memory| {
        total += memory.len_bytes().max(COPIED_BYTES_MIN);
        total <= COPIED_BYTES_MAX
    });
    let shared = copied.split_off(fitting.count());
    let mut bytes = Vec::<u8>::with_capacity(copied.iter().map(|memory| memory.len_bytes() as usize).sum());
    for memory in &copied {
        let (source, len) = (memory.addresses().start as *const u8, memory.len_bytes() as usize);
        // SAFETY: the value keeps its memory mapped, and the vector has room for all of them.
        unsafe {
            source.copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), len);
            bytes.set_len(bytes.len() + len);
        }
    }
    let mut seen = FxHashSet::default();
    let mappings: Vec<_> = (shared.iter().map(|memory| (memory, true)))
        .chain(copied.iter().map(|memory| (memory, false)))
        .filter(|(memory, _)| seen.insert(memory.mapping().0.address()))
        .map(|(memory, is_shared)| (Arc::clone(memory), is_shared))
        .collect();
    mappings.iter().for_each(|(memory, _)| memory.mapping().0.admit_child(true));
    let sockets = if shared.is_empty() { None } else { socket::pair().ok() };
    UNDER_WAY.set(Some(ManuallyDrop::new(Fork { list, copied, bytes, shared, mappings, sockets })));
}

fn in_parent() {
    let Some(fork) = UNDER_WAY.take() else { return };
    let Fork { list, copied, shared, mappings, sockets, .. } = ManuallyDrop::into_inner(fork);
    mappings.iter().for_each(|(memory, _)| memory.mapping().0.admit_child(false));
    // The list goes first: a value that another thread has let go of takes itself off it.
    drop((list, copied, mappings));
    if shared.is_empty() {
        return;
    }
    // With no socket or no thread to tell when the child has gone, the memory is never reused.
    let shared = ManuallyDrop::new(shared);
    let Some((ours, _)) = sockets else { return };
    let _ = spawn("fork", move || {
        while rustix::io::read(&ours, &mut [0]) == Err(Errno::AGAIN) {
            wait_readable([ours.as_fd()], Duration::MAX);
        }
        drop(ManuallyDrop::into_inner(shared));
    });
}

/// Nothing is dropped here: the values are the parent's.
fn in_child() {
    let Some(mut fork) = UNDER_WAY.take() else { return };
    if let Some((_, theirs)) = &fork.sockets {
        theirs.keep_in_child();
    }
    let mut still_shared = Vec::new();
    for (memory, is_shared) in &fork.mappings {
        let (mapping, fd) = memory.mapping();
        let is_own = if *is_shared {
            if let Some(lifeline) = memory.lifeline() {
                lifeline.keep_in_child();
            }
            mapping.make_private(fd).is_ok()
        } else {
            // SAFETY: all of it that is in use has been copied, and is written back below.
            unsafe { mapping.clear() }.is_ok()
        };
        still_shared.extend((!is_own).then_some(mapping.address()));
    }
    let bytes = std::mem::take(&mut fork.bytes);
    let mut rest = &bytes[..];
    for memory in &fork.copied {
        let copy = rest.split_off(..memory.len_bytes() as usize);
        if let Some(copy) = copy.filter(|_| !still_shared.contains(&memory.mapping().0.address())) {
            // SAFETY: the addresses lie in a private, writable mapping, and the child has one thread.
            unsafe { copy.as_ptr().copy_to_nonoverlapping(memory.addresses().start as *mut u8, copy.len()) };
        }
    }
}
