//! A socket that carries framed messages and descriptors, without ever blocking. A message may announce a **payload**:
//! bare bytes that follow it, and that go straight from one view to another.
//!
//! Whoever holds a [`Link`] decides when to read and write: a [`Conn`] for tokio while it is set up
//! and at the node, a [`Port`] for a peer's own threads after that. [`Rings`] carry messages beside one, or its own bytes.

mod conn;
mod index;
mod port;
mod ring_stream;
mod rings;
mod socket;
pub(crate) mod vectored;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::net::{self, RecvFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, ensure, error};
use crate::layout::Batch;
use crate::memory::copy::{self, Stores};
use crate::os::Fd;
use crate::os::thread::SPIN;
use crate::wire::frame;
pub(crate) use conn::{Acceptor, Conn, within};
pub(crate) use index::Index;
pub(crate) use port::Port;
use ring_stream::RingStream;
pub(crate) use rings::{PAYLOAD_BYTES_MAX, Payload, Rings};
use socket::FDS_AT_ONCE;

const BUFFER_BYTES_MIN: usize = 4096;
/// A larger buffer is given back once it is empty.
const BUFFER_BYTES_KEPT: usize = 1 << 20;
/// A shorter payload is copied behind its message, and leaves with whatever else is queued.
const DIRECT_PAYLOAD_BYTES_MIN: u64 = 8 << 10;
/// This much is written before more is encoded, so that the other end works meanwhile.
pub(crate) const FLUSH_BYTES: usize = 8 << 10;
/// An end that answers requests reads no more of them while this much waits to be sent.
pub(crate) const UNSENT_BYTES_PAUSE: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Link {
    socket: Fd,
    is_local: bool,
    /// It has the bytes in place of the socket.
    stream: Option<RingStream>,
    /// Its unread bytes are `input[read..filled]`.
    input: Vec<u8>,
    read: usize,
    filled: usize,
    fds_in: VecDeque<Fd>,
    output: Vec<u8>,
    written: usize,
    fds_out: VecDeque<Arc<Fd>>,
    /// A message that could not be encoded fails the next flush.
    failure: Option<Error>,
}

impl Link {
    pub fn new(socket: Fd) -> Self {
        let is_local = net::sockopt::socket_domain(&socket) == Ok(net::AddressFamily::UNIX);
        let (stream, input, read, filled, fds_in, output, written, fds_out, failure) = Default::default();
        Self { socket, is_local, stream, input, read, filled, fds_in, output, written, fds_out, failure }
    }

    /// Moves the bytes of a unix socket to rings. Each end does it right after its last message on the socket.
    pub fn move_to(&mut self, rings: Rings) {
        // All that can have come since is a wake-up, so the ring is to be read once unasked.
        (self.input, self.read, self.filled) = (Vec::new(), 0, 0);
        self.stream = Some(RingStream::new(rings));
    }

    /// The events of its socket that call for a turn, after a flush. While it `is_paused`, no bytes are to be read.
    fn interest(&mut self, is_paused: bool) -> EventFlags {
        if let Some(stream) = &mut self.stream {
            return stream.interest(is_paused, !self.fds_out.is_empty());
        }
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::OUT, self.unsent_bytes() > 0);
        wanted.set(EventFlags::IN, !is_paused);
        wanted
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    /// Whether it is a unix socket, which can carry descriptors.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// The bare socket, once both directions are idle.
    pub fn into_socket(self) -> Result<Fd> {
        ensure!(self.read == self.filled && self.unsent_bytes() == 0, Io, "the peer sent data out of turn");
        Ok(self.socket)
    }

    pub fn queue(&mut self, message: &impl Serialize) {
        if let Err(error) = frame::encode(message, &mut self.output) {
            self.failure.get_or_insert(error);
        }
    }

    /// Queues a descriptor for the message that is queued next. It arrives no later than that does.
    pub fn queue_fd(&mut self, fd: Arc<Fd>) {
        self.fds_out.push_back(fd);
    }

    /// Sends a payload after what is queued, and keeps a copy of whatever the socket does not take now.
    ///
    /// # Safety
    /// The payload is readable host memory.
    pub unsafe fn queue_payload(&mut self, payload: &Batch) {
        let mut rest = 0..payload.len();
        let is_direct =
            rest.end >= DIRECT_PAYLOAD_BYTES_MIN && self.fds_out.is_empty() && self.is_plain_socket();
        while is_direct
            && !rest.is_empty()
            && self.failure.is_none()
            && let Some(mut runs) = vectored::long_runs(payload, rest.clone())
        {
            let unsent = &self.output[self.written..];
            let queued = (unsent.as_ptr().expose_provenance() as u64, unsent.len() as u64);
            runs.insert(0, copy::iovec(queued));
            // SAFETY: the first run is the buffer's, and the caller vouches for the others.
            match unsafe { vectored::send(&self.socket, &mut runs) } {
                Ok(0) => break,
                Ok(len) => {
                    self.written += len.min(queued.1) as usize;
                    rest.start += len.saturating_sub(queued.1);
                }
                Err(error) => self.failure = Some(error),
            }
        }
        if self.failure.is_none() {
            // SAFETY: the caller's contract.
            unsafe { copy::append_range(payload, rest, &mut self.output) };
        }
    }

    /// Whether the kernel has its bytes, and nothing else travels with them.
    fn is_plain_socket(&self) -> bool {
        #[cfg(test)]
        if crate::testing::kernel::socket(&self.socket).is_some() {
            return false;
        }
        !self.is_local
    }

    /// Lands a prefix of a non-empty range of a payload; 0 if none has come.
    ///
    /// # Safety
    /// The target is writable host memory.
    pub unsafe fn take_payload(&mut self, target: &Batch, range: Range<u64>) -> Result<u64> {
        if self.read == self.filled && self.is_plain_socket() {
            // SAFETY: the caller's contract.
            return unsafe { vectored::receive(&self.socket, target, range, Stores::Cached) };
        }
        let len = self.skip_payload(range.end - range.start)?;
        let source = self.input[self.read - len as usize..].as_ptr().expose_provenance() as u64;
        // SAFETY: the caller vouches for the target, and the buffer still holds what was just skipped.
        unsafe { copy::scatter(source, target, range.start..range.start + len, Stores::Cached) };
        Ok(len)
    }

    /// Discards up to this much of a payload; 0 if none has come.
    pub fn skip_payload(&mut self, len_bytes: u64) -> Result<u64> {
        if self.read == self.filled {
            self.fill()?;
        }
        let len = len_bytes.min((self.filled - self.read) as u64);
        self.read += len as usize;
        Ok(len)
    }

    pub fn unsent_bytes(&self) -> usize {
        self.output.len() - self.written
    }

    /// Writes what the socket takes; true if that was everything.
    pub fn flush(&mut self) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        #[cfg(test)]
        if let Some(socket) = crate::testing::kernel::socket(&self.socket) {
            crate::testing::kernel::send(socket, &mut self.output, &mut self.fds_out).map_err(broken)?;
        }
        while self.unsent_bytes() > 0 {
            let (socket, unsent, fds) = (&self.socket, &self.output[self.written..], &mut self.fds_out);
            let len = match &mut self.stream {
                Some(stream) => stream.send(socket, unsent, fds),
                // While more descriptors wait, one byte goes with each lot, so that no message overtakes its own.
                None if fds.len() > FDS_AT_ONCE => socket::send(socket, &unsent[..1], fds),
                None => socket::send(socket, unsent, fds),
            }?;
            if len == 0 {
                if self.written > self.output.len() / 2 {
                    self.output.drain(..std::mem::take(&mut self.written));
                }
                return Ok(false);
            }
            self.written += len;
        }
        self.written = 0;
        self.output.clear();
        self.output.shrink_to(BUFFER_BYTES_KEPT);
        Ok(true)
    }

    /// Reads once; false if there was nothing. Take every message before calling it again: the buffer
    /// then grows only with a frame's bytes as they arrive.
    pub fn fill(&mut self) -> Result<bool> {
        self.fill_up_to(usize::MAX)
    }

    /// [`Self::fill`] that reads little ahead, and so leaves most of a payload for [`Self::take_payload`].
    pub fn fill_sparingly(&mut self) -> Result<bool> {
        let ahead = 2 * DIRECT_PAYLOAD_BYTES_MIN as usize;
        self.fill_up_to(if self.is_plain_socket() { ahead.max(self.filled - self.read) } else { usize::MAX })
    }

    fn fill_up_to(&mut self, len_bytes: usize) -> Result<bool> {
        if let Some(stream) = &mut self.stream {
            self.input.drain(..std::mem::take(&mut self.read));
            self.input.shrink_to(BUFFER_BYTES_KEPT.max(2 * self.input.len()));
            let has_come = stream.receive(&self.socket, &mut self.input, &mut self.fds_in);
            self.filled = self.input.len();
            return has_come;
        }
        self.make_room();
        let received = self.receive(len_bytes.min(self.input.len() - self.filled));
        let len = socket::checked(received, &self.fds_in)?;
        self.filled += len.unwrap_or(0);
        Ok(len.is_some())
    }

    fn receive(&mut self, len_bytes: usize) -> rustix::io::Result<usize> {
        let room = &mut self.input[self.filled..][..len_bytes];
        #[cfg(test)]
        if let Some(socket) = crate::testing::kernel::socket(&self.socket) {
            return crate::testing::kernel::receive(socket, room, &mut self.fds_in);
        }
        if self.is_local {
            socket::receive_with_fds(&self.socket, room, &mut self.fds_in)
        } else {
            net::recv(&self.socket, room, RecvFlags::empty()).map(|(len, _)| len)
        }
    }

    fn make_room(&mut self) {
        let was_full = self.filled == self.input.len();
        if self.read > 0 {
            self.input.copy_within(self.read..self.filled, 0);
            (self.read, self.filled) = (0, self.filled - self.read);
        }
        if self.input.is_empty() {
            self.input = vec![0; BUFFER_BYTES_MIN];
        } else if self.filled == self.input.len() || (was_full && self.input.len() < BUFFER_BYTES_KEPT / 4) {
            self.input.resize(self.input.len() * 2, 0);
        } else if self.filled == 0 && self.input.len() > BUFFER_BYTES_KEPT {
            self.input = vec![0; BUFFER_BYTES_KEPT];
        }
    }

    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((message, len)) = frame::decode(&self.input[self.read..self.filled])? else {
            return Ok(None);
        };
        self.read += len;
        Ok(Some(message))
    }

    pub fn take_fd(&mut self) -> Result<Fd> {
        self.fds_in.pop_front().ok_or_else(|| error!(Io, "a message came without its descriptor"))
    }

    fn queue_bytes(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    fn take_bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.input[self.read..self.filled].first_chunk()?;
        self.read += N;
        Some(bytes)
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// Writes what links that are about to close have queued, for as long as their other ends take it, up to `patience`.
pub(crate) fn flush_last(mut links: Vec<&mut Link>, patience: Duration) {
    let deadline = Instant::now() + patience;
    while links.iter_mut().map(|link| link.flush()).filter(|flushed| *flushed == Ok(false)).count() > 0
        && Instant::now() < deadline
    {
        // Discarding what comes shows which have closed, and frees an end that is closing too.
        links.retain_mut(|link| {
            link.read = link.filled;
            link.fill().is_ok()
        });
        std::thread::sleep(SPIN);
    }
}

pub(crate) fn broken(cause: impl Into<std::io::Error>) -> Error {
    error!(PeerLost, "the connection broke: {}", cause.into())
}
