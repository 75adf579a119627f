//! Handles, and the tables that turn them into objects.
//!
//! From its top bit down, an id holds the kind, the fork generation, the slot and the slot's
//! generation. No id is given out twice in a process. A table is locked only to look up, insert or
//! remove: objects are used and dropped outside it.

use std::sync::{Arc, Mutex, MutexGuard};

use slab::Slab;

use super::args::{self, Out};
use super::group::GroupEntry;
use super::guard::{Failure, Outcome, ensure, guard};
use super::insight::ListedOp;
use super::node::NodeEntry;
use super::op::OpEntry;
use super::status::{TW_CLOSED, TW_INVALID_HANDLE, tw_status};
use super::tensor::TensorEntry;
use crate::os::fork::{self, PerProcess};
use crate::os::thread::lock;
use crate::{Peer, Pool, PoolRequest, Queue, Reservation, View};

/// A node embedded in this process.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_node {
    pub id: u64,
}

/// A client connected to a node.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_peer {
    pub id: u64,
}

/// Memory with a dtype and a logical shape. A view never changes and belongs to no peer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_view {
    pub id: u64,
}

/// Row-major memory that the library allocated, or a value or slot in the store.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_tensor {
    pub id: u64,
}

/// One batch in flight, and then its results.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_op {
    pub id: u64,
}

/// A queue of 64-bit tags with a file descriptor to wait on.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_queue {
    pub id: u64,
}

/// One region of memory from which tensors are taken.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_pool {
    pub id: u64,
}

/// A place in a pool's wait queue.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_request {
    pub id: u64,
}

/// Slots on nodes, or a request for them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_reservation {
    pub id: u64,
}

/// This process's rank in a group.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_group {
    pub id: u64,
}

/// The ops that a peer had in flight at one moment.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_op_list {
    pub id: u64,
}

const GENERATION_BITS: u32 = 26;
const SLOT_BITS: u32 = 26;
const FORK_SHIFT: u32 = GENERATION_BITS + SLOT_BITS;
const KIND_SHIFT: u32 = FORK_SHIFT + u8::BITS;
const GENERATION_MAX: u32 = (1 << GENERATION_BITS) - 1;
/// Live handles of one type.
pub(super) const HANDLES_MAX: usize = 1 << SLOT_BITS;

pub(super) struct Table<T> {
    /// `None` retires a slot that has used up its generations.
    slots: Slab<Option<T>>,
    generations: Vec<u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Slab::new(), generations: Vec::new() }
    }
}

impl<T> Table<T> {
    /// Returns the slot and its generation, as the low bits of an id.
    fn insert(&mut self, object: T) -> u64 {
        let slot = self.slots.insert(Some(object));
        if slot == self.generations.len() {
            self.generations.push(0);
        }
        (slot as u64) << GENERATION_BITS | u64::from(self.generations[slot])
    }

    fn slot(&self, id: u64) -> Option<usize> {
        let slot = (id >> GENERATION_BITS) as usize % HANDLES_MAX;
        (*self.generations.get(slot)? == id as u32 & GENERATION_MAX).then_some(slot)
    }

    fn get(&self, id: u64) -> Option<&T> {
        self.slots.get(self.slot(id)?)?.as_ref()
    }

    fn remove(&mut self, id: u64) -> Option<T> {
        let slot = self.slot(id)?;
        let object = self.slots.get_mut(slot)?.take()?;
        if self.generations[slot] < GENERATION_MAX {
            self.generations[slot] += 1;
            self.slots.remove(slot);
        }
        Some(object)
    }
}

pub(super) trait Handle: Copy {
    /// Cheap to clone.
    type Object: Clone + 'static;
    const KIND: u64;
    const NAME: &str;

    fn from_id(id: u64) -> Self;
    fn id(self) -> u64;
    fn lock() -> MutexGuard<'static, Table<Self::Object>>;

    fn insert(object: Self::Object) -> Outcome<Self> {
        let mut table = lock_with_room::<Self>(1)?;
        Ok(Self::from_id(prefix::<Self>() | table.insert(object)))
    }

    /// Inserts all of them or none.
    fn insert_all(objects: Vec<Self::Object>) -> Outcome<Vec<Self>> {
        let mut table = lock_with_room::<Self>(objects.len())?;
        let prefix = prefix::<Self>();
        let insert = |object| Self::from_id(prefix | table.insert(object));
        Ok(objects.into_iter().map(insert).collect())
    }

    fn get(self) -> Outcome<Self::Object> {
        find(&Self::lock(), self).cloned()
    }

    /// The objects of the array `name`.
    fn get_all(handles: &[Self], name: &str) -> Outcome<Vec<Self::Object>> {
        let table = Self::lock();
        // A clone dropped on failure is never the last: the table holds another.
        args::each(handles, name, |_, &handle| find(&table, handle).cloned())
    }

    /// Ends the handle. `None` for the null handle.
    fn remove(self) -> Outcome<Option<Self::Object>> {
        if self.id() == 0 {
            return Ok(None);
        }
        let mut table = Self::lock();
        find(&table, self)?;
        Ok(table.remove(self.id()))
    }

    /// The body of a `tw_*_free`, which gives the object to `end`.
    fn free(self, end: impl FnOnce(Self::Object)) -> tw_status {
        guard(|| self.remove().map(|object| object.map_or((), end)))
    }
}

impl<H: Handle> Out<H> {
    /// Gives the caller a new handle to the object.
    pub(super) fn insert(self, object: impl Into<H::Object>) -> Outcome {
        self.put(H::insert(object.into())?)
    }
}

fn prefix<H: Handle>() -> u64 {
    H::KIND << KIND_SHIFT | u64::from(fork::generation() as u8) << FORK_SHIFT
}

fn lock_with_room<H: Handle>(count: usize) -> Outcome<MutexGuard<'static, Table<H::Object>>> {
    let table = H::lock();
    let room = HANDLES_MAX - table.slots.len();
    ensure!(count <= room, TW_LIMIT_EXCEEDED, "the limit is {HANDLES_MAX} {} handles; free some", H::NAME);
    Ok(table)
}

fn find<H: Handle>(table: &Table<H::Object>, handle: H) -> Outcome<&H::Object> {
    let (id, name) = (handle.id(), H::NAME);
    let (status, cause) = if id >> FORK_SHIFT == prefix::<H>() >> FORK_SHIFT {
        match table.get(id) {
            Some(object) => return Ok(object),
            None => (TW_INVALID_HANDLE, "has been freed"),
        }
    } else if id == 0 {
        (TW_INVALID_HANDLE, "is null")
    } else if id >> KIND_SHIFT == H::KIND && fork::generation() > 0 {
        (TW_CLOSED, "was inherited across fork; a child makes its own handles")
    } else {
        (TW_INVALID_HANDLE, "is of another type, or uninitialised")
    };
    Err(Failure::new(status, format_args!("the {name} handle {cause}")))
}

macro_rules! handle {
    ($kind:literal, $name:ident, $object:ty) => {
        impl Handle for $name {
            type Object = $object;
            const KIND: u64 = $kind;
            const NAME: &str = stringify!($name);

            fn from_id(id: u64) -> Self {
                Self { id }
            }

            fn id(self) -> u64 {
                self.id
            }

            fn lock() -> MutexGuard<'static, Table<$object>> {
                static TABLE: PerProcess<Mutex<Table<$object>>> = PerProcess::new();
                lock(TABLE.get())
            }
        }
    };
}

handle!(1, tw_node, Arc<NodeEntry>);
handle!(2, tw_peer, Arc<Peer>);
handle!(3, tw_view, View);
handle!(4, tw_tensor, Arc<TensorEntry>);
handle!(5, tw_op, Arc<OpEntry>);
handle!(6, tw_queue, Queue);
handle!(7, tw_pool, Pool);
handle!(8, tw_request, Arc<PoolRequest>);
handle!(9, tw_reservation, Arc<Reservation>);
handle!(10, tw_group, Arc<GroupEntry>);
handle!(11, tw_op_list, Arc<[ListedOp]>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_does_not_answer_to_its_old_id() {
        let mut table = Table::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(table.slot(new), Some(0));
        assert_eq!(table.remove(old), None);
        assert_eq!(table.get(new), Some(&"new"));
    }

    #[test]
    fn a_slot_is_retired_before_its_generation_wraps() {
        let mut table = Table::default();
        let first = table.insert("first");
        table.remove(first);
        table.generations[0] = GENERATION_MAX;
        let last = table.insert("last");
        assert_eq!(table.remove(last), Some("last"));
        let next = table.insert("next");
        assert_eq!(table.slot(next), Some(1));
        assert_eq!((table.get(first), table.get(last)), (None, None));
    }
}
