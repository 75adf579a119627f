//! Sending memory to a socket without copying it: the socket takes the pages themselves, through a pipe.
//!
//! The kernel reads them later, at the latest when the other end receives them. A pipe lives for one call.
//! That costs a few microseconds, and in return nothing is left in one, and a user's small budget of pipe
//! buffers stays free for other programs.

use std::os::fd::AsRawFd;

use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use super::Fd;

/// The largest that an unprivileged process gets by default.
const PIPE_BYTES: usize = 1 << 20;

/// Sends a prefix of the runs to a non-blocking socket. `None` if it cannot be done this way, and nothing was
/// sent: the call is forbidden, descriptors have run out, or the memory is a driver's.
///
/// A closed socket raises `SIGPIPE`, so this is for our own threads, which block it.
pub(crate) fn send(socket: &Fd, runs: &[libc::iovec]) -> Option<rustix::io::Result<usize>> {
    // Pages that the socket does not take have been looked up in vain.
    if event::poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())).ok()? == 0 {
        return Some(Err(Errno::AGAIN));
    }
    let make = || pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK);
    let (outlet, inlet) = Fd::open_with(|list| make().map(|ends| (list(ends.0), list(ends.1)))).ok()?;
    pipe::fcntl_setpipe_size(&inlet, PIPE_BYTES).ok()?;
    // SAFETY: at a pipe's inlet the call only reads, and the kernel checks the runs.
    let len =
        unsafe { libc::vmsplice(inlet.as_raw_fd(), runs.as_ptr(), runs.len(), libc::SPLICE_F_NONBLOCK) };
    let len = usize::try_from(len).ok().filter(|&len| len > 0)?;
    match pipe::splice(&outlet, None, socket, None, len, SpliceFlags::NONBLOCK) {
        Err(Errno::PERM | Errno::NOSYS | Errno::INVAL | Errno::INTR) => None,
        sent => Some(sent),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    fn connection() -> (Fd, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        sender.set_nonblocking(true).unwrap();
        (Fd::open(|| Ok(sender.into())).unwrap(), listener.accept().unwrap().0)
    }

    fn run(bytes: &[u8]) -> libc::iovec {
        libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
    }

    #[test]
    fn exactly_what_was_counted_arrives_although_the_socket_fills() {
        let (sender, mut receiver) = connection();
        rustix::net::sockopt::set_socket_send_buffer_size(&sender, 100_000).unwrap();
        let bytes: Vec<u8> = (0..4u32 << 20).flat_map(u32::to_le_bytes).collect();
        let (mut sent, mut received, mut refusals) = (1, bytes[..1].to_vec(), 0);
        while received.len() < bytes.len() {
            let runs: Vec<_> = bytes[sent..].chunks(70_001).map(run).collect();
            match (!runs.is_empty()).then(|| send(&sender, &runs).unwrap()) {
                Some(Ok(len)) => sent += len,
                refusal => {
                    assert!(matches!(refusal, None | Some(Err(Errno::AGAIN))));
                    (&mut receiver).take((sent - received.len()) as u64).read_to_end(&mut received).unwrap();
                    refusals += 1;
                }
            }
        }
        drop(sender);
        receiver.read_to_end(&mut received).unwrap();
        assert!(received == bytes && refusals > 1);
    }

    #[test]
    fn memory_without_pages_is_left_to_the_caller_and_a_closed_socket_is_an_error() {
        let (sender, _receiver) = connection();
        assert_eq!(send(&sender, &[libc::iovec { iov_base: 4096 as _, iov_len: 4096 }]), None);
        rustix::net::shutdown(&sender, rustix::net::Shutdown::Write).unwrap();
        assert_eq!(send(&sender, &[run(b"late")]), Some(Err(Errno::PIPE)));
    }
}
