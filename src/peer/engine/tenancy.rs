//! A peer's link to its node's store, and on the same machine its mappings of the arena.
//!
//! The tensor of a slot or pinned value owns a [`Hold`], the mappings and the lifeline, so the store
//! cannot reuse memory that this process can still reach, even after the link has broken or the peer
//! has closed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use super::ops::{KeyId, Work};
use super::{Engine, Event, Mailbox};
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::{OfferId, OpId, PeerId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::{MappedArena, StoreSlot, Tensor, View};
use crate::wire::directory::{Contact, Found};
use crate::wire::message::{ToOwner, Transport};
use crate::wire::store::{FromStore, StoreAnswer, ToStore};

#[derive(Debug, Clone)]
pub(super) struct Tenancy {
    /// The token of the link that it came over.
    id: u64,
    pub arena: Arc<MappedArena>,
}

/// One use of a slot or value, which ends when this drops.
struct Hold {
    tenancy: u64,
    value: OfferId,
    /// That of a slot's tensor.
    address: AtomicU64,
    mailbox: Arc<Mailbox>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (tenancy, value, address) = (self.tenancy, self.value, *self.address.get_mut());
        self.mailbox.post(Event::Vacated { tenancy, value, address });
    }
}

#[derive(Default)]
pub(super) struct StoreLink {
    /// `None` if the node has no store.
    pub contact: Option<Contact>,
    /// The store that the ops below are using, which after a restart of the node is not the new one.
    using: Option<PeerId>,
    pub tenancy: Option<Tenancy>,
    /// The slots of `create` that have not been committed, by the address of their tensor.
    slots: FxHashMap<u64, (OfferId, StoreSlot, Weak<Hold>)>,
    releases: Vec<OfferId>,
    puts: FxHashSet<OpId>,
    pub pins: BTreeMap<KeyId, Found>,
}

impl StoreLink {
    pub fn new(contact: Option<Contact>) -> Self {
        Self { contact, ..Self::default() }
    }

    /// Whether a put has used the present link.
    pub fn is_used_by(&self, op: OpId) -> bool {
        self.puts.contains(&op)
    }

    pub fn release(&mut self, value: OfferId) {
        self.releases.push(value);
    }

    /// The uncommitted slot that a view is, which it is no longer afterwards.
    pub fn take_slot(&mut self, view: &View) -> Option<(OfferId, StoreSlot)> {
        let (address, len_bytes) = view.layout().sg_list().single_run()?;
        // Other memory may have the address of a slot that has just been dropped.
        let (_, slot, hold) = self.slots.get(&address)?;
        if slot.len_bytes != len_bytes || hold.strong_count() == 0 {
            return None;
        }
        self.slots.remove(&address).map(|(value, slot, _)| (value, slot))
    }

    pub fn vacate(&mut self, tenancy: u64, value: OfferId, address: u64) {
        if self.tenancy.as_ref().is_some_and(|current| current.id == tenancy) {
            // A later slot may have the address already.
            if self.slots.get(&address).is_some_and(|slot| slot.0 == value) {
                self.slots.remove(&address);
            }
            self.release(value);
        }
    }
}

impl Engine {
    /// The transport of the link to the store once that is open; until then it is being dialled.
    pub(super) fn reach_store(&mut self, put: Option<OpId>) -> Result<Option<Transport>> {
        if let Some(far) = put.and_then(|op| self.far_store(op)).cloned() {
            return Ok(self.open_link(&far));
        }
        let contact = self.store.contact.clone().ok_or_else(|| {
            error!(Unsupported, "the node has no store; start it with a store size above 0")
        })?;
        self.store.using = Some(contact.peer);
        self.store.puts.extend(put);
        Ok(self.open_link(&contact))
    }

    /// What was released before goes first, since it may make the room that this asks for.
    pub(super) fn tell_store(&mut self, request: ToStore) {
        self.send_releases();
        let far = match request {
            ToStore::Put { op, .. } | ToStore::Cancel { op } => self.far_store(op).map(|store| store.peer),
            _ => None,
        };
        if let Some(store) = far.or(self.store.using) {
            self.tell(store, &ToOwner::Store(request));
        }
    }

    pub(super) fn send_releases(&mut self) {
        let (Some(store), false) = (self.store.using, self.store.releases.is_empty()) else { return };
        for values in std::mem::take(&mut self.store.releases).chunks(MESSAGE_ITEMS_MAX) {
            self.tell(store, &ToOwner::Store(ToStore::Release { values: values.to_vec() }));
        }
    }

    /// The stores for which something waits.
    pub(super) fn awaited_stores(&mut self) -> Vec<PeerId> {
        self.store.puts.retain(|&op| self.ops.work(op).is_some());
        self.store.pins.retain(|key, _| self.ops.work(key.0).is_some());
        let mut stores = self.awaited_far_stores();
        stores
            .extend(self.store.using.filter(|_| !self.store.puts.is_empty() || !self.store.pins.is_empty()));
        stores
    }

    pub(super) fn handle_store_opened(&mut self, owner: PeerId) {
        self.far_puts_at(owner).into_iter().for_each(|op| self.dispatch_waiting(op));
        if self.store.using == Some(owner) {
            let mut puts: Vec<_> = self.store.puts.iter().copied().collect();
            puts.sort_unstable();
            puts.into_iter().for_each(|op| self.dispatch_waiting(op));
            self.send_pins(&self.store.pins.keys().copied().collect::<Vec<_>>());
        }
    }

    /// The node has been reached again, and may be another.
    pub(super) fn set_store(&mut self, contact: Option<Contact>) {
        if let Some(old) = self.store.using.filter(|&old| contact.as_ref().is_none_or(|new| new.peer != old))
        {
            self.lose_owner(old, &error!(PeerLost, "the node has restarted"));
        }
        self.store.contact = contact;
    }

    pub(super) fn handle_store_lost(&mut self, owner: PeerId, cause: &Error) {
        let kind = if cause.kind() == ErrorKind::PeerLost { ErrorKind::Unavailable } else { cause.kind() };
        let error = Error::new(kind, format!("cannot reach the node's store: {cause}"));
        self.fail_far_puts(owner, &error);
        if self.store.using != Some(owner) {
            return;
        }
        let contact = self.store.contact.take();
        let StoreLink { puts, pins, .. } = std::mem::replace(&mut self.store, StoreLink::new(contact));
        puts.into_iter().for_each(|op| self.fail_put(op, &error));
        pins.into_iter().for_each(|(key, found)| self.end_pin(key, &found, Err(error.clone())));
    }

    pub(super) fn handle_store_answer(&mut self, owner: PeerId, answer: FromStore) -> Result<()> {
        if self.store.using != Some(owner) {
            let FromStore::Answers { op, answers } = answer else {
                return Err(error!(Io, "it answered as this peer's store"));
            };
            if self.far_store(op).is_some_and(|store| store.peer == owner) {
                self.handle_placements(op, answers);
            }
            return Ok(());
        }
        match answer {
            FromStore::Arena { len_bytes } => {
                let port = &mut self.link_to(owner).expect("the answer came over it").port;
                let (memory, lifeline) = (port.link.take_fd()?, port.link.take_fd()?);
                let arena = MappedArena::new(memory, lifeline, len_bytes)?;
                self.store.tenancy = Some(Tenancy { id: port.token, arena });
            }
            FromStore::Answers { op, answers } if matches!(self.ops.work(op), Some(Work::Put(_))) => {
                self.handle_placements(op, answers)
            }
            FromStore::Answers { op, answers } => {
                for (index, answer) in answers {
                    match (self.store.pins.remove(&(op, index)), answer) {
                        (Some(found), Ok(StoreAnswer::At { value, offset })) => {
                            let tensor = self
                                .hold(value)
                                .and_then(|(arena, hold)| arena.pin(offset, &found.spec, hold));
                            self.end_pin((op, index), &found, tensor);
                        }
                        (Some(found), Err(error)) => self.end_pin((op, index), &found, Err(error)),
                        (Some(_), Ok(_)) => return Err(error!(Io, "it answered a pin with no place")),
                        // Its op has been cancelled.
                        (None, Ok(StoreAnswer::At { value, .. })) => self.store.release(value),
                        (None, _) => {}
                    }
                }
            }
        }
        Ok(())
    }

    /// The tensor for a slot of `create`.
    pub(super) fn open_slot(&mut self, value: OfferId, offset: u64, len_bytes: u64) -> Result<Tensor> {
        let (arena, hold) = self.hold(value)?;
        let (tensor, slot) = arena.slot(offset, len_bytes, Arc::clone(&hold) as _)?;
        hold.address.store(tensor.as_ptr() as u64, Ordering::Relaxed);
        self.store.slots.insert(tensor.as_ptr() as u64, (value, slot, Arc::downgrade(&hold)));
        Ok(tensor)
    }

    fn hold(&self, value: OfferId) -> Result<(Arc<MappedArena>, Arc<Hold>)> {
        let (Tenancy { id, arena }, mailbox) = (self.tenancy()?, Arc::clone(&self.mailbox));
        Ok((arena, Arc::new(Hold { tenancy: id, value, address: AtomicU64::new(0), mailbox })))
    }

    pub(super) fn tenancy(&self) -> Result<Tenancy> {
        self.store.tenancy.clone().ok_or_else(|| error!(Io, "the store gave a place before its arena"))
    }

    /// Pins those of the keys that are whole values of this node's store, and returns the others.
    pub(super) fn pin(&mut self, op: OpId, located: Vec<(u32, Found)>) -> Vec<(u32, Found)> {
        let store = self.store.contact.as_ref().map(|contact| contact.peer);
        let is_stored = |found: &Found| matches!(&found.sources[..], [only] if Some(only.owner) == store && only.region.extent == found.spec.shape);
        let (stored, others): (Vec<_>, _) = located.into_iter().partition(|(_, found)| is_stored(found));
        let keys: Vec<_> = stored.iter().map(|&(index, _)| (op, index)).collect();
        self.store.pins.extend(stored.into_iter().map(|(index, found)| ((op, index), found)));
        self.send_pins(&keys);
        others
    }

    fn send_pins(&mut self, keys: &[KeyId]) {
        let Some(Ok(Some(transport))) = (!keys.is_empty()).then(|| self.reach_store(None)) else { return };
        for keys in keys.chunk_by(|a, b| a.0 == b.0).flat_map(|keys| keys.chunks(MESSAGE_ITEMS_MAX)) {
            let op = keys[0].0;
            if transport.shares_memory() {
                let values = keys.iter().map(|key| (key.1, self.store.pins[key].sources[0].offer)).collect();
                self.tell_store(ToStore::Pin { op, values });
            } else {
                let located =
                    keys.iter().filter_map(|key| Some((key.1, self.store.pins.remove(key)?))).collect();
                self.allocate_and_read(op, located, self.store.contact.iter().cloned().collect());
            }
        }
    }
}
