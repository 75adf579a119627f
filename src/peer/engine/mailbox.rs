//! How the set-up thread and the workers reach the engine without taking its lock.

use std::sync::{Arc, Mutex};

use crate::directory::{Contact, Found};
use crate::error::Result;
use crate::id::{OpId, PeerId, ReadId};
use crate::memory::Tensor;
use crate::os::Bell;
use crate::os::thread::lock;
use crate::peer::setup::{Joined, Opened};
use crate::transport::{Landed, OwnerEnd, ReaderEnd};

/// Keys of a `get`, each with its sources and its new memory.
pub(in crate::peer) type Allocated = Vec<(u32, Found, Result<Tensor>)>;

pub(in crate::peer) enum Event {
    Joined(Box<Result<Joined>>),
    Dialled(PeerId, Box<Result<Opened<dyn ReaderEnd>>>),
    Accepted(PeerId, Box<Opened<dyn OwnerEnd>>),
    Landed(ReadId, Landed),
    Allocated(OpId, Allocated, Vec<Contact>),
}

/// Holds at most one event for each connection being made and each read in flight.
pub(in crate::peer) struct Mailbox {
    /// `None` once the engine has stopped.
    events: Mutex<Option<Vec<Event>>>,
    bell: Bell,
}

impl std::fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Mailbox")
    }
}

impl Mailbox {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { events: Mutex::new(Some(Vec::new())), bell: Bell::new()? }))
    }

    /// Readable exactly while events wait.
    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    pub fn post(&self, event: Event) {
        if let Some(events) = &mut *lock(&self.events) {
            if events.is_empty() {
                self.bell.ring();
            }
            events.push(event);
        }
    }

    pub fn take(&self) -> Vec<Event> {
        let mut events = lock(&self.events);
        let taken = events.as_mut().map(std::mem::take).unwrap_or_default();
        if !taken.is_empty() {
            self.bell.clear();
        }
        taken
    }

    pub fn close(&self) {
        let events = lock(&self.events).take();
        drop(events);
    }
}
