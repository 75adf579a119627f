//! A peer's mapping of its home's arena, and the slots and pins that it has there.
//!
//! The tensor of a slot or pinned value owns a [`SlotGuard`], the mapping and the lifeline. So the store cannot reuse
//! memory that this process can still reach, even after the link has broken or the peer has closed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::ClientMail;
use crate::error::Result;
use crate::id::{OfferId, PeerId};
use crate::layout::Spec;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::{MappedArena, StoreSlot, Tensor, View};
use crate::os::thread::lock;
use crate::progress::{Mailer, Traffic};
use crate::transfer::Reader;
use crate::wire::message::ToOwner;
use crate::wire::store::ToStore;
use crate::wire::transport::Transport;

/// The guards that have been dropped, on any thread: each one's value, and the address of a slot's tensor.
struct Dropped {
    guards: Mutex<Vec<(OfferId, u64)>>,
    mailer: Mailer<ClientMail>,
}

/// One use of a slot or value, which ends when this drops.
struct SlotGuard {
    value: OfferId,
    address: AtomicU64,
    dropped: Arc<Dropped>,
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        let mut guards = lock(&self.dropped.guards);
        guards.push((self.value, *self.address.get_mut()));
        if guards.len() == 1 {
            self.dropped.mailer.post(ClientMail::GuardsDropped);
        }
    }
}

/// It ends with the link that it came over.
pub(super) struct ArenaMapping {
    store: PeerId,
    transport: Transport,
    pub arena: Arc<MappedArena>,
    /// The slots of `create` that have not been committed, by the address of their tensor.
    slots: FxHashMap<u64, (OfferId, StoreSlot, Weak<SlotGuard>)>,
    dropped: Arc<Dropped>,
    releases: Vec<OfferId>,
}

impl ArenaMapping {
    /// Takes the descriptors that have come with the store's message.
    pub fn new(
        store: PeerId,
        len_bytes: u64,
        reader: &mut Reader,
        mailer: &Mailer<ClientMail>,
    ) -> Result<Self> {
        let (transport, [memory, lifeline]) = reader.take_fds(store)?;
        let arena = MappedArena::new(memory, lifeline, len_bytes)?;
        let dropped = Arc::new(Dropped { guards: Mutex::default(), mailer: mailer.clone() });
        Ok(Self { store, transport, arena, slots: FxHashMap::default(), dropped, releases: Vec::new() })
    }

    fn guard(&self, value: OfferId) -> Arc<SlotGuard> {
        Arc::new(SlotGuard { value, address: AtomicU64::new(0), dropped: Arc::clone(&self.dropped) })
    }

    pub fn pin(&self, value: OfferId, offset: u64, spec: &Spec) -> Result<(Tensor, Traffic)> {
        let tensor = self.arena.pin(offset, spec, self.guard(value))?;
        let traffic = Traffic::over(self.transport, tensor.len_bytes());
        Ok((tensor, traffic))
    }

    /// The tensor for a slot of `create`.
    pub fn open_slot(&mut self, value: OfferId, offset: u64, len_bytes: u64) -> Result<Tensor> {
        let guard = self.guard(value);
        let (tensor, slot) = self.arena.slot(offset, len_bytes, Arc::clone(&guard) as _)?;
        guard.address.store(tensor.as_ptr() as u64, Ordering::Relaxed);
        self.slots.insert(tensor.as_ptr() as u64, (value, slot, Arc::downgrade(&guard)));
        Ok(tensor)
    }

    /// Removes and returns the uncommitted slot of a `create`, if `view` is exactly that.
    pub fn take_slot(&mut self, view: &View) -> Option<(OfferId, StoreSlot)> {
        let (address, len_bytes) = view.layout().sg_list().single_run()?;
        // Other memory may have the address of a slot that has just been dropped.
        let (_, slot, guard) = self.slots.get(&address)?;
        if slot.len_bytes != len_bytes || guard.strong_count() == 0 {
            return None;
        }
        self.slots.remove(&address).map(|(value, slot, _)| (value, slot))
    }

    /// Ends a use that has no guard.
    pub fn release(&mut self, value: OfferId) {
        self.releases.push(value);
    }

    /// Releases the slots and pins that the caller has dropped.
    pub fn release_dropped(&mut self) {
        for (value, address) in std::mem::take(&mut *lock(&self.dropped.guards)) {
            // A later slot may have the address already.
            if self.slots.get(&address).is_some_and(|slot| slot.0 == value) {
                self.slots.remove(&address);
            }
            self.releases.push(value);
        }
    }

    pub fn send_releases(&mut self, reader: &mut Reader) {
        for values in std::mem::take(&mut self.releases).chunks(MESSAGE_ITEMS_MAX) {
            reader.tell(self.store, &ToOwner::Store(ToStore::Release { values: values.to_vec() }));
        }
    }
}
