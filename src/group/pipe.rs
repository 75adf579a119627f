//! The ordered messages between this rank and one other: over rings, a socket, or to itself.

use std::collections::VecDeque;

use crate::error::{Result, ensure, error};
use crate::layout::SgList;
use crate::limits::OPS_MAX;
use crate::link::{Payload, Port, Rings};
use crate::memory::{View, copy};
use crate::wire::group::{Frame, Message};

/// Each op of either rank causes at most two messages.
const UNSENT_MESSAGES_MAX: usize = 4 * OPS_MAX + 4096;
const UNSENT_BYTES_MAX: usize = 256 << 20;

/// The bytes that came with an eager message.
pub(super) enum EagerBytes<'a> {
    Owned(Vec<u8>),
    InRing(Payload<'a>),
}

impl EagerBytes<'_> {
    /// The address and length.
    fn run(&self) -> (u64, u64) {
        match self {
            Self::Owned(bytes) => run_of(bytes),
            Self::InRing(payload) => (payload.address, payload.len_bytes),
        }
    }

    pub fn len_bytes(&self) -> u64 {
        self.run().1
    }

    pub fn into_vec(self) -> Vec<u8> {
        if let Self::Owned(bytes) = self {
            return bytes;
        }
        let (mut bytes, (address, len)) = (Vec::new(), self.run());
        // SAFETY: the payload borrows the rings that hold it.
        unsafe { copy::append(&SgList::contiguous(address, len), &mut bytes) };
        bytes
    }

    /// Fills a writable view of host memory that has its size.
    pub fn copy_to(&self, view: &View) {
        let (address, len) = self.run();
        assert!(view.is_writable() && view.len_bytes() == len);
        // SAFETY: `self` keeps the source readable, and the view its memory writable.
        unsafe { copy::unpack(address, view.layout()) };
    }
}

fn run_of(bytes: &[u8]) -> (u64, u64) {
    (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64)
}

/// With rings, the socket only wakes the other rank, and shows when it has ended.
#[derive(Default)]
pub(super) struct Pipe {
    port: Option<Port>,
    rings: Option<Rings>,
    /// What the ring did not take; `flush` tries again, and reports any failure.
    /// A rank's messages to itself wait here to be taken.
    backlog: VecDeque<(Message, Vec<u8>)>,
    /// Something has gone into the ring since the last flush.
    wrote: bool,
    /// The other rank has been asked to empty the ring, and has not answered.
    said_full: bool,
    /// The other rank is to be woken whether or not it has asked for that.
    owes_wake: bool,
}

impl Pipe {
    pub fn new(port: Port, rings: Option<Rings>) -> Self {
        Self { port: Some(port), rings, ..Self::default() }
    }

    pub fn is_socket(&self) -> bool {
        self.port.is_some() && self.rings.is_none()
    }

    /// [`Self::send`], if there is a ring that takes the message at once.
    pub fn write_to_ring(&mut self, message: &Message, eager: Option<&View>) -> bool {
        let Some(rings) = self.rings.as_mut().filter(|_| self.backlog.is_empty()) else { return false };
        let fill = |address| {
            if let Some(view) = eager {
                // SAFETY: the ring gives room for the view's size, and the view keeps its memory readable.
                unsafe { copy::pack(view.layout(), address) }
            }
        };
        let wrote = rings.write(message, eager.map_or(0, View::len_bytes), fill) == Ok(true);
        self.wrote |= wrote;
        wrote
    }

    /// `eager` is host memory, and is copied before the call returns. True as for [`Self::flush`].
    pub fn send(&mut self, message: Message, eager: Option<&View>) -> bool {
        // A ping is answered also by a rank that waits for nothing.
        self.owes_wake |= matches!(message, Message::Ping);
        if self.write_to_ring(&message, eager) {
            return true;
        }
        let bytes = eager.map_or_else(Vec::new, View::to_vec);
        match (&mut self.port, &self.rings) {
            (Some(port), None) => port.link.queue(&Frame::Message(message, bytes)),
            _ => self.backlog.push_back((message, bytes)),
        }
        self.port.is_none()
    }

    fn ensure_room(&self) -> Result<()> {
        let has_room = self.port.as_ref().is_none_or(|port| {
            self.backlog.len() <= UNSENT_MESSAGES_MAX && port.link.unsent_bytes() <= UNSENT_BYTES_MAX
        });
        ensure!(has_room, LimitExceeded, "it leaves more messages unread than it can have been sent");
        Ok(())
    }

    /// Passes on what it can. True if the other rank will get everything, even if this process ends.
    pub fn flush(&mut self) -> Result<bool> {
        self.ensure_room()?;
        let Some(port) = &mut self.port else { return Ok(true) };
        let Some(rings) = &mut self.rings else {
            port.flush()?;
            return Ok(port.link.unsent_bytes() == 0);
        };
        while let Some((message, bytes)) = self.backlog.front()
            && let (source, len) = run_of(bytes)
            // SAFETY: the source is the vector, and the ring gives room for it.
            && rings.write(message, len, |address| unsafe { copy::contiguous(source, address, len) })?
        {
            self.backlog.pop_front();
            self.wrote = true;
        }
        if !self.backlog.is_empty() && !std::mem::replace(&mut self.said_full, true) {
            port.link.queue(&Frame::Full);
        }
        let is_asked_to_wake = std::mem::take(&mut self.wrote) && rings.take_wake_request();
        if std::mem::take(&mut self.owes_wake) || is_asked_to_wake {
            port.link.queue(&Frame::Wake);
        }
        if port.link.unsent_bytes() > 0 {
            port.flush()?;
        }
        Ok(self.backlog.is_empty())
    }

    /// Reads the socket once; true if anything came.
    pub fn fill(&mut self) -> Result<bool> {
        let Some(port) = &mut self.port else { return Ok(false) };
        let filled = port.fill()?;
        while self.rings.is_some()
            && let Some(frame) = port.link.take()?
        {
            match frame {
                Frame::Wake => self.said_full = false,
                Frame::Full => self.owes_wake = true,
                Frame::Message(..) => return Err(error!(Io, "it sent a message past the ring")),
            }
        }
        Ok(filled)
    }

    /// Whether `take` would give a message, as far as that shows without a system call.
    pub fn has_message(&self) -> bool {
        match (&self.rings, &self.port) {
            (Some(rings), _) => rings.has_message(),
            (None, port) => port.is_none() && !self.backlog.is_empty(),
        }
    }

    pub fn take(&mut self) -> Result<Option<(Message, EagerBytes<'_>)>> {
        // A ring can be filled as fast as it is emptied, with messages that each want an answer.
        self.ensure_room()?;
        let owned = match (&mut self.rings, &mut self.port) {
            (Some(rings), _) => {
                return Ok(rings.take()?.map(|(message, payload)| (message, EagerBytes::InRing(payload))));
            }
            (None, Some(port)) => match port.link.take()? {
                Some(Frame::Message(message, bytes)) => Some((message, bytes)),
                Some(_) => return Err(error!(Io, "it sent a wake-up, but there is no ring")),
                None => None,
            },
            (None, None) => self.backlog.pop_front(),
        };
        Ok(owned.map(|(message, bytes)| (message, EagerBytes::Owned(bytes))))
    }

    /// A step of closing; true while the other rank may still miss something. Closing a socket with
    /// unread input discards its unsent output, so that waits for the other end to close first.
    pub fn lingers(&mut self) -> bool {
        let flushed = self.fill().and_then(|_| {
            while self.take()?.is_some() {}
            self.flush()
        });
        match (flushed, &self.port) {
            (Ok(true), Some(port)) if self.is_socket() => {
                let _ = rustix::net::shutdown(port.link.socket(), rustix::net::Shutdown::Write);
                true
            }
            (flushed, _) => flushed == Ok(false),
        }
    }

    /// Whether a message in the ring is to make the socket readable.
    pub fn want_waking(&self, wanted: bool) {
        if let Some(rings) = &self.rings {
            rings.want_waking(wanted);
        }
    }
}
