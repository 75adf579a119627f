//! A socket that carries framed messages and descriptors, without ever blocking.
//!
//! Whoever holds a [`Link`] decides when to read and write: a [`Conn`] for tokio while it is set up
//! and at the node, a [`Port`] for a peer's own threads after that. [`Rings`] carry messages beside one.

mod conn;
mod index;
mod port;
mod rings;

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, ensure, error};
use crate::os::Fd;
use crate::wire::frame;
pub(crate) use conn::{Acceptor, Conn, within};
pub(crate) use index::Index;
pub(crate) use port::Port;
pub(crate) use rings::{PAYLOAD_BYTES_MAX, Payload, Rings};

/// Descriptors in one system call.
const FDS_AT_ONCE: usize = 64;
/// Descriptors that may arrive ahead of their messages.
const FDS_WAITING_MAX: usize = 1 << 16;
const BUFFER_BYTES_MIN: usize = 4096;
/// A larger buffer is given back once it is empty.
const BUFFER_BYTES_KEPT: usize = 1 << 20;
/// This much is written before more is encoded, so that the other end works meanwhile.
pub(crate) const FLUSH_BYTES: usize = 8 << 10;
/// An end that answers requests reads no more of them while this much waits to be sent.
pub(crate) const UNSENT_BYTES_PAUSE: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Link {
    socket: Fd,
    is_local: bool,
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
        let (input, output, fds_in, fds_out, failure) = Default::default();
        Self { socket, is_local, input, read: 0, filled: 0, fds_in, output, written: 0, fds_out, failure }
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
            let fds: Vec<_> = self.fds_out.iter().take(FDS_AT_ONCE).map(|fd| fd.as_fd()).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FDS_AT_ONCE))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&fds));
            }
            // While more descriptors wait, one byte goes with each lot, so that no message overtakes its own.
            let end = if self.fds_out.len() > FDS_AT_ONCE { self.written + 1 } else { self.output.len() };
            let bytes = [IoSlice::new(&self.output[self.written..end])];
            match net::sendmsg(&self.socket, &bytes, &mut control, SendFlags::NOSIGNAL) {
                Ok(len) => self.written += len,
                Err(Errno::INTR) => continue,
                Err(Errno::AGAIN) => {
                    if self.written > self.output.len() / 2 {
                        self.output.drain(..std::mem::take(&mut self.written));
                    }
                    return Ok(false);
                }
                Err(cause) => return Err(broken(cause)),
            }
            self.fds_out.drain(..fds.len());
        }
        self.written = 0;
        self.output.clear();
        self.output.shrink_to(BUFFER_BYTES_KEPT);
        Ok(true)
    }

    /// Reads once; false if there was nothing. Take every message before calling it again: the buffer
    /// then grows only with a frame's bytes as they arrive.
    pub fn fill(&mut self) -> Result<bool> {
        self.make_room();
        let received = self.receive();
        ensure!(self.fds_in.len() <= FDS_WAITING_MAX, Io, "the peer sent descriptors without messages");
        match received {
            Ok(0) => Err(error!(PeerLost, "the connection was closed")),
            Ok(len) => {
                self.filled += len;
                Ok(true)
            }
            Err(Errno::AGAIN) => Ok(false),
            Err(Errno::INTR) => Ok(true),
            Err(Errno::MFILE) => Err(Error::os("receive a descriptor", Errno::MFILE)),
            Err(cause) => Err(broken(cause)),
        }
    }

    fn receive(&mut self) -> rustix::io::Result<usize> {
        let room = &mut self.input[self.filled..];
        #[cfg(test)]
        if let Some(socket) = crate::testing::kernel::socket(&self.socket) {
            return crate::testing::kernel::receive(socket, room, &mut self.fds_in);
        }
        if self.is_local {
            receive_with_fds(&self.socket, room, &mut self.fds_in)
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

pub(crate) fn broken(cause: impl Into<std::io::Error>) -> Error {
    error!(PeerLost, "the connection broke: {}", cause.into())
}

fn receive_with_fds(socket: &Fd, room: &mut [u8], fds: &mut VecDeque<Fd>) -> rustix::io::Result<usize> {
    Fd::open_with(|list| {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FDS_AT_ONCE))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            net::recvmsg(socket, &mut [IoSliceMut::new(room)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights.map(&mut *list));
            }
        }
        // At the descriptor limit the call succeeds, and drops them.
        if received.flags.contains(ReturnFlags::CTRUNC) { Err(Errno::MFILE) } else { Ok(received.bytes) }
    })
}
