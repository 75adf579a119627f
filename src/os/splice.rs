//! Sending memory to a socket without copying it: the socket takes the pages themselves, through a pipe.
//!
//! The kernel reads them later, at the latest when the other end receives them. A pipe lives for one call.
//! That costs a few microseconds, and in return nothing is left in one, and an idle process holds none.

use std::os::fd::AsRawFd;

use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use tokio::sync::Semaphore;

use super::Fd;
use super::fork::PerProcess;

/// The largest that an unprivileged process gets by default.
const PIPE_BYTES: usize = 1 << 20;
/// Once a user has 64 of these, the kernel gives all of that user's programs tiny ones.
const PIPES_MAX: usize = 4;
/// Earlier ones may hand a spliced page to a forked child, which can then change it.
const KERNEL_MIN: [u32; 2] = [5, 19];

struct Pipes(Semaphore);

impl Default for Pipes {
    fn default() -> Self {
        let is_usable = is_sound(&rustix::system::uname().release().to_string_lossy());
        Self(Semaphore::new(if is_usable { PIPES_MAX } else { 0 }))
    }
}

fn is_sound(kernel: &str) -> bool {
    kernel.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok()).ge(KERNEL_MIN)
}

/// Sends a prefix of the runs to a non-blocking socket. `None` if it cannot be done this way, and nothing was
/// sent: the kernel is old, the call is forbidden, no pipe is to be had, or the memory is a driver's.
///
/// A closed socket raises `SIGPIPE`, so this is for our own threads, which block it.
pub(crate) fn send(socket: &Fd, runs: &[libc::iovec]) -> Option<rustix::io::Result<usize>> {
    static PIPES: PerProcess<Pipes> = PerProcess::new();
    let _turn = PIPES.get().0.try_acquire().ok()?;
    send_through_pipe(socket, runs)
}

fn send_through_pipe(socket: &Fd, runs: &[libc::iovec]) -> Option<rustix::io::Result<usize>> {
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
    fn only_kernels_that_keep_a_spliced_page_from_a_child_are_used() {
        assert!(["5.19", "5.19.0-1-amd64", "6.1.0", "10.0"].into_iter().all(is_sound));
        assert!(!["5.4.0-150-generic", "5.18.19", "4.20", "5", ""].into_iter().any(is_sound));
    }

    #[test]
    fn exactly_what_was_counted_arrives_although_the_socket_fills() {
        let (sender, mut receiver) = connection();
        rustix::net::sockopt::set_socket_send_buffer_size(&sender, 100_000).unwrap();
        let bytes: Vec<u8> = (0..4u32 << 20).flat_map(u32::to_le_bytes).collect();
        let (mut sent, mut received, mut refusals) = (1, bytes[..1].to_vec(), 0);
        while received.len() < bytes.len() {
            let runs: Vec<_> = bytes[sent..].chunks(70_001).map(run).collect();
            match (!runs.is_empty()).then(|| send_through_pipe(&sender, &runs).unwrap()) {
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
        assert_eq!(send_through_pipe(&sender, &[libc::iovec { iov_base: 4096 as _, iov_len: 4096 }]), None);
        rustix::net::shutdown(&sender, rustix::net::Shutdown::Write).unwrap();
        assert_eq!(send_through_pipe(&sender, &[run(b"late")]), Some(Err(Errno::PIPE)));
    }
}
