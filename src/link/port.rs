//! A link in an epoll set, watched for exactly what it is waiting for.

use std::sync::Arc;

use rustix::event::epoll::EventFlags;

use super::{Link, UNSENT_BYTES_PAUSE};
use crate::error::Result;
use crate::os::Poller;

#[derive(Debug)]
pub(crate) struct Port {
    pub link: Link,
    pub token: u64,
    poller: Arc<Poller>,
    watched: EventFlags,
    /// It answers requests, so it stops reading while the other end does. Only one end may.
    answers: bool,
}

impl Port {
    pub fn new(link: Link, poller: &Arc<Poller>, token: u64, answers: bool) -> Result<Self> {
        poller.add(link.socket(), token, EventFlags::IN)?;
        if let Some(stream) = &link.stream {
            poller.add_pollable(token, Arc::clone(&stream.watch) as _);
        }
        Ok(Self { link, token, poller: Arc::clone(poller), watched: EventFlags::IN, answers })
    }

    /// Whether the other end has so much to read that its requests wait.
    pub fn is_paused(&self) -> bool {
        self.answers && self.link.unsent_bytes() >= UNSENT_BYTES_PAUSE
    }

    /// The next message, unless it is paused.
    pub fn take<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if self.is_paused() { Ok(None) } else { self.link.take() }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.link.flush()?;
        let wanted = self.link.interest(self.is_paused());
        if wanted != self.watched {
            self.poller.modify(self.link.socket(), self.token, wanted)?;
            self.watched = wanted;
        }
        Ok(())
    }

    /// Reads once; true if anything came.
    pub fn fill(&mut self) -> Result<bool> {
        if self.watched.contains(EventFlags::IN) { self.link.fill() } else { Ok(false) }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.poller.remove(self.link.socket());
        self.poller.remove_pollable(self.token);
    }
}
