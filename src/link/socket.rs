//! The system calls by which a link's socket carries bytes and descriptors. None blocks.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::broken;
use crate::error::{Error, Result, ensure, error};
use crate::os::Fd;

/// Descriptors in one system call.
pub(super) const FDS_AT_ONCE: usize = 64;
/// Descriptors that may arrive ahead of their messages.
const FDS_WAITING_MAX: usize = 1 << 16;

/// Sends a prefix of the bytes, and with it takes the first descriptors; 0 if that would block.
pub(super) fn send(socket: &Fd, bytes: &[u8], fds: &mut VecDeque<Arc<Fd>>) -> Result<usize> {
    let first: Vec<_> = fds.iter().take(FDS_AT_ONCE).map(|fd| fd.as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FDS_AT_ONCE))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !first.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&first));
    }
    let send = || net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
    match rustix::io::retry_on_intr(send) {
        Ok(len) => {
            fds.drain(..first.len());
            Ok(len)
        }
        Err(Errno::AGAIN) => Ok(0),
        Err(cause) => Err(broken(cause)),
    }
}

/// Makes the other end's socket readable. If this fails, that is readable already, or has closed.
pub(super) fn wake(socket: &Fd) {
    let _ = rustix::io::retry_on_intr(|| net::send(socket, &[0], SendFlags::NOSIGNAL));
}

pub(super) fn receive_with_fds(
    socket: &Fd,
    room: &mut [u8],
    fds: &mut VecDeque<Fd>,
) -> rustix::io::Result<usize> {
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

/// The bytes that a call has received; `None` if there was nothing. `fds` are those that wait after it.
pub(super) fn checked(received: rustix::io::Result<usize>, fds: &VecDeque<Fd>) -> Result<Option<usize>> {
    ensure!(fds.len() <= FDS_WAITING_MAX, Io, "the peer sent descriptors without messages");
    match received {
        Ok(0) => Err(error!(PeerLost, "the connection was closed")),
        Ok(len) => Ok(Some(len)),
        Err(Errno::AGAIN) => Ok(None),
        Err(Errno::INTR) => Ok(Some(0)),
        Err(Errno::MFILE) => Err(Error::os("receive a descriptor", Errno::MFILE)),
        Err(cause) => Err(broken(cause)),
    }
}
