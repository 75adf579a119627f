//! How the set-up thread and the workers reach the engine without taking its lock.

use std::sync::{Arc, Mutex};

use super::Engine;
use crate::directory::Reply;
use crate::error::Result;
use crate::id::{OfferId, PeerId, ReadId};

use crate::os::Bell;
use crate::os::thread::lock;
use crate::peer::home::Joined;
use crate::peer::setup::Opened;
use crate::transport::{Landed, OwnerEnd, ReaderEnd};

pub(in crate::peer) enum Event {
    Joined(Box<Result<Joined>>),
    Dialled(PeerId, Box<Result<Opened<dyn ReaderEnd>>>),
    Accepted(PeerId, Box<Opened<dyn OwnerEnd>>),
    Landed(ReadId, Landed),
    /// A slot or pin has been dropped.
    Vacated {
        tenancy: u64,
        value: OfferId,
        address: u64,
    },
    /// From the directory, for the store that runs beside it.
    Reply(Box<Reply>),
    /// The rest of some work that was done on another thread.
    Call(Box<dyn FnOnce(&mut Engine) + Send>),
}

/// Holds at most one event for each connection being made, piece of work in flight, slot or pin.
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

    pub fn is_empty(&self) -> bool {
        lock(&self.events).as_ref().is_none_or(Vec::is_empty)
    }

    pub fn close(&self) {
        let events = lock(&self.events).take();
        drop(events);
    }
}
