//! The store's client, in each peer: its puts and its pins, over the links of `transfer`.
//!
//! A `put` asks the leader what its options need (`placing`), and then goes to its store (`sending`). `mapping` is
//! the arena of the home, the store of the node that the peer connected to.

mod mapping;
mod options;
mod placing;
mod put;
mod sending;

use std::collections::{BTreeMap, VecDeque};

use crate::engine::Context;
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::{OfferId, OpId, PeerId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::{Tensor, View};
use crate::progress::{KeyId, Mailer, Traffic};
use crate::wire::directory::{Awaited, Contact, Found};
use crate::wire::message::ToOwner;
use crate::wire::store::{FromStore, StoreAnswer, ToStore};
use mapping::ArenaMapping;
pub use options::{IfExists, PutOptions};
pub(crate) use put::Put;
use put::Stage;

pub(crate) enum ClientMail {
    /// The work on the streams of these items has ended.
    Ready(OpId, Vec<u32>, Result<()>),
    /// Nothing is copying these items any more.
    Filled(OpId, Vec<u32>, Option<Error>),
    Allocated(OpId, Vec<(u32, Result<Tensor>)>),
    GuardsDropped,
}

/// Each is to be handled in the turn that has caused it.
pub(crate) enum ClientEvent {
    /// The store is about to read this view, as an offer without a key.
    Lend(OfferId, View),
    Revoke(OfferId),
    Pinned(KeyId, Found, Result<(Tensor, Traffic)>),
    /// This peer cannot map the store, so these keys are to be read.
    Unpinned(OpId, Vec<(u32, Found)>, Contact),
}

pub(crate) struct Client {
    mailer: Mailer<ClientMail>,
    /// The store of the peer's home, if that has one.
    home: Option<Contact>,
    /// The home's store while its link has had puts or pins. After a restart of the node it is not the new one.
    used_home: Option<PeerId>,
    mapping: Option<ArenaMapping>,
    puts: BTreeMap<OpId, Put>,
    /// The keys that wait for the home's store to pin them.
    pins: BTreeMap<KeyId, Found>,
    events: VecDeque<ClientEvent>,
}

fn unmapped() -> Error {
    error!(Io, "the store gave a place before its arena")
}

impl Client {
    pub fn new(mailer: Mailer<ClientMail>) -> Self {
        let (puts, pins, events) = Default::default();
        Self { mailer, home: None, used_home: None, mapping: None, puts, pins, events }
    }

    pub fn poll_event(&mut self) -> Option<ClientEvent> {
        self.events.pop_front()
    }

    pub fn has_put(&self, op: OpId) -> bool {
        self.puts.contains_key(&op)
    }

    fn is_at(&self, (op, index): KeyId, stage: Stage) -> bool {
        let item = self.puts.get(&op).and_then(|put| put.items.get(index as usize));
        item.is_some_and(|item| item.stage == stage)
    }

    fn at_stage(&self, op: OpId, matches: impl Fn(Stage) -> bool) -> Vec<u32> {
        let items = self.puts.get(&op).into_iter().flat_map(|put| &put.items);
        (0..).zip(items).filter_map(|(index, item)| matches(item.stage).then_some(index)).collect()
    }

    /// The puts that use the link to a store, oldest first.
    fn puts_at(&self, store: PeerId) -> Vec<OpId> {
        self.puts.iter().filter_map(|(&op, put)| (put.store == Some(store)).then_some(op)).collect()
    }

    /// The stores whose answer something waits for.
    pub fn awaited_stores(&self) -> Vec<PeerId> {
        let for_pins = self.used_home.filter(|_| !self.pins.is_empty());
        let mut stores: Vec<_> = self.puts.values().filter_map(|put| put.store).chain(for_pins).collect();
        stores.sort_unstable();
        stores.dedup();
        stores
    }

    /// What a put, or a fetch with pins, waits for.
    pub fn describe(&self, op: OpId) -> Option<(Awaited, Vec<PeerId>)> {
        let Some(put) = self.puts.get(&op) else {
            self.pins.range((op, 0)..=(op, u32::MAX)).next()?;
            return Some((Awaited::Store, Vec::from_iter(self.used_home)));
        };
        if put.placing_since.is_some() {
            return Some((Awaited::Placement, Vec::new()));
        }
        let ops = if put.copies.ops.is_empty() { &[op][..] } else { &put.copies.ops };
        let store_of = |op| Some(self.puts.get(op)?.remote.as_ref().or(self.home.as_ref())?.peer);
        Some((Awaited::Store, ops.iter().filter_map(store_of).collect()))
    }

    /// The home has been reached, and may be another node than before.
    pub fn set_home(&mut self, cx: &mut Context, home: Option<Contact>) {
        if let Some(old) = self.used_home.filter(|&old| home.as_ref().is_none_or(|new| new.peer != old)) {
            cx.reader.close_link(old, &error!(PeerLost, "the node has restarted"));
        }
        self.home = home;
    }

    /// What was released before goes first, since it may make the room that this asks for.
    fn tell(&mut self, cx: &mut Context, store: PeerId, request: ToStore) {
        self.send_releases(cx);
        cx.reader.tell(store, &ToOwner::Store(request));
    }

    fn release(&mut self, value: OfferId) {
        if let Some(mapping) = &mut self.mapping {
            mapping.release(value);
        }
    }

    fn release_dropped(&mut self) {
        if let Some(mapping) = &mut self.mapping {
            mapping.release_dropped();
        }
    }

    pub fn send_releases(&mut self, cx: &mut Context) {
        if let Some(mapping) = &mut self.mapping {
            mapping.send_releases(&mut cx.reader);
        }
    }

    pub fn close(&mut self, cx: &mut Context) {
        self.puts.values_mut().for_each(|put| put.abort(&error!(Closed, "the peer is closed")));
        // Pins that the caller still has keep the lifeline open, so those that it has dropped are named.
        self.release_dropped();
        self.send_releases(cx);
    }

    pub fn handle_opened(&mut self, cx: &mut Context, owner: PeerId) {
        for op in self.puts_at(owner) {
            self.dispatch(cx, op, &self.at_stage(op, |stage| stage == Stage::Dialling), true);
        }
        if self.used_home == Some(owner) {
            self.send_pins(cx, &self.pins.keys().copied().collect::<Vec<_>>());
        }
    }

    pub fn handle_lost(&mut self, cx: &mut Context, owner: PeerId, cause: &Error) {
        let kind = if cause.kind() == ErrorKind::PeerLost { ErrorKind::Unavailable } else { cause.kind() };
        let error = Error::new(kind, format!("cannot reach the node's store: {cause}"));
        if self.used_home.take_if(|home| *home == owner).is_some() {
            self.mapping = None;
            let pins = std::mem::take(&mut self.pins).into_iter();
            self.events.extend(pins.map(|(key, found)| ClientEvent::Pinned(key, found, Err(error.clone()))));
        }
        for op in self.puts_at(owner) {
            self.puts.entry(op).and_modify(|put| put.store = None);
            self.fail_put(cx, op, &error);
        }
    }

    /// An error is to close the link.
    pub fn handle_message(&mut self, cx: &mut Context, owner: PeerId, message: FromStore) -> Result<()> {
        match (message, self.used_home == Some(owner)) {
            (FromStore::Arena { len_bytes }, true) => {
                self.mapping = Some(ArenaMapping::new(owner, len_bytes, &mut cx.reader, &self.mailer)?)
            }
            (FromStore::Arena { .. }, false) => return Err(error!(Io, "it answered as this peer's store")),
            (FromStore::Answers { op, answers }, _)
                if self.puts.get(&op).is_some_and(|put| put.store == Some(owner)) =>
            {
                self.handle_put_answers(cx, op, answers)
            }
            (FromStore::Answers { op, answers }, true) => {
                answers.into_iter().for_each(|(index, answer)| self.handle_pin_answer((op, index), answer))
            }
            (FromStore::Answers { .. }, false) => {}
        }
        Ok(())
    }

    fn handle_pin_answer(&mut self, key: KeyId, answer: Result<StoreAnswer>) {
        let Some(found) = self.pins.remove(&key) else {
            // Its op has been cancelled.
            if let Ok(StoreAnswer::At { value, .. }) = answer {
                self.release(value);
            }
            return;
        };
        let pinned = match answer {
            Ok(StoreAnswer::At { value, offset }) => {
                let mapping = self.mapping.as_ref().ok_or_else(unmapped);
                mapping.and_then(|mapping| mapping.pin(value, offset, &found.spec))
            }
            Ok(_) => Err(error!(Io, "the store answered a pin with no place")),
            Err(error) => Err(error),
        };
        self.events.push_back(ClientEvent::Pinned(key, found, pinned));
    }

    /// Pins those of the keys that are whole values of the home's store, and returns the others.
    pub fn pin(&mut self, cx: &mut Context, op: OpId, located: Vec<(u32, Found)>) -> Vec<(u32, Found)> {
        let home = self.home.as_ref().map(|home| home.peer);
        let is_stored = |found: &Found| match &found.sources[..] {
            [only] => Some(only.owner) == home && only.region.extent == found.spec.shape,
            _ => false,
        };
        let (stored, others): (Vec<_>, _) = located.into_iter().partition(|(_, found)| is_stored(found));
        let keys: Vec<_> = stored.iter().map(|&(index, _)| (op, index)).collect();
        self.pins.extend(stored.into_iter().map(|(index, found)| ((op, index), found)));
        self.send_pins(cx, &keys);
        others
    }

    /// Forgets the pins of a fetch whose keys no longer wait for them.
    pub fn cancel_pins(&mut self, op: OpId) {
        self.pins.extract_if((op, 0)..=(op, u32::MAX), |_, _| true).for_each(drop);
    }

    fn send_pins(&mut self, cx: &mut Context, keys: &[KeyId]) {
        let Some(home) = self.home.clone().filter(|_| !keys.is_empty()) else { return };
        self.used_home = Some(home.peer);
        let Some(transport) = cx.reader.open_link(&home) else { return };
        for keys in keys.chunk_by(|a, b| a.0 == b.0).flat_map(|keys| keys.chunks(MESSAGE_ITEMS_MAX)) {
            let op = keys[0].0;
            if transport.shares_memory() {
                let values = keys.iter().map(|key| (key.1, self.pins[key].sources[0].offer)).collect();
                self.tell(cx, home.peer, ToStore::Pin { op, values });
            } else {
                let located = keys.iter().filter_map(|key| Some((key.1, self.pins.remove(key)?))).collect();
                self.events.push_back(ClientEvent::Unpinned(op, located, home.clone()));
            }
        }
    }
}
