//! A fake operating system for the simulation: a clock, random numbers, sockets and worker threads.
//!
//! In test builds, the library asks `is_on` wherever it would use the real ones, and on a thread that runs the
//! simulation it comes here instead. This file only records what was sent, spawned or dialled;
//! `testing::simulation` decides when any of that arrives or runs.
//!
//! A simulated descriptor has a number that the real kernel never gives out, so a system call that
//! has no seam fails with `EBADF` and touches nothing.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::{self, Errno};
use tokio::sync::Notify;

use crate::id::PeerId;
use crate::os::Fd;
use crate::session::LeaderId;

/// The descriptor of socket 0. The one below it stands for every poller and waker.
const FIRST_FD: RawFd = 1 << 30;

thread_local! {
    /// The clock of the running process; `None` outside a simulation.
    static CLOCK: Cell<Option<Duration>> = const { Cell::new(None) };
    /// For how long its machine has been suspended, which that clock has not counted.
    static SUSPENDED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static KERNEL: RefCell<Kernel> = RefCell::default();
    static RECYCLED: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
}

/// What one write, or with no bytes a close, has put on the network.
pub(crate) struct Packet {
    pub to: usize,
    pub bytes: Vec<u8>,
    pub fds: Vec<Fd>,
}

/// One end of a connection. The other end of socket `n` is `n ^ 1`.
#[derive(Default)]
pub(crate) struct Socket {
    pub process: usize,
    pub descriptors: u32,
    /// Set while a poller watches it.
    pub token: Option<u64>,
    pub input: Vec<u8>,
    pub fds: Vec<Fd>,
    /// Nothing comes after `input`.
    pub ended: bool,
    pub refuses_writes: bool,
}

/// A worker's task, which says whether it has more to do.
pub(crate) type Task = Box<dyn FnMut() -> bool>;

/// A connection that an engine has asked for, which the simulation makes in place of tokio.
pub(crate) enum Call {
    Dial(PeerId),
    Probe(LeaderId),
    Rejoin { delay: Duration, hurry: Arc<Notify> },
}

impl Call {
    pub fn place(self) {
        with(|kernel| kernel.calls.push(self));
    }
}

#[derive(Default)]
pub(crate) struct Kernel {
    pub sockets: Vec<Socket>,
    pub sent: Vec<Packet>,
    pub spawned: Vec<Task>,
    pub calls: Vec<Call>,
    /// The one that is running.
    pub process: usize,
    /// It is closing, and nothing that it waits for can come.
    pub exiting: bool,
    random: u64,
    recycled: usize,
}

impl Kernel {
    pub fn connect(&mut self, processes: [usize; 2]) -> [Fd; 2] {
        processes.map(|process| {
            self.sockets.push(Socket { process, descriptors: 1, ..Socket::default() });
            Fd::simulated(FIRST_FD + self.sockets.len() as RawFd - 1)
        })
    }
}

/// Simulates this thread until it is dropped.
pub(crate) struct Machine(());

impl Machine {
    pub fn boot(seed: u64) -> Self {
        KERNEL.set(Kernel { random: seed, ..Kernel::default() });
        CLOCK.set(Some(Duration::ZERO));
        Self(())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        CLOCK.set(None);
        SUSPENDED.take();
        drop(KERNEL.take());
    }
}

pub(crate) fn is_on() -> bool {
    CLOCK.get().is_some()
}

pub(crate) fn clock() -> Option<Duration> {
    CLOCK.get()
}

pub(crate) fn suspended() -> Duration {
    SUSPENDED.get()
}

/// This also works on a thread that is not simulated.
pub(crate) fn set_suspended(time: Duration) {
    SUSPENDED.set(time);
}

/// `change` must drop no simulated descriptor.
pub(crate) fn with<T>(change: impl FnOnce(&mut Kernel) -> T) -> T {
    KERNEL.with_borrow_mut(change)
}

/// Code that runs from here on is that process's, and reads that time.
pub(crate) fn enter(process: usize, clock: Duration) {
    with(|kernel| kernel.process = process);
    CLOCK.set(Some(clock));
}

/// Takes the place of the C library's in the test binary, so that every `Instant::now()` is simulated.
///
/// # Safety
/// `time` is writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    let Some(now) = CLOCK.get() else {
        // SAFETY: the caller's contract.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) as libc::c_int };
    };
    // SAFETY: likewise.
    unsafe { time.write(libc::timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() }) };
    0
}

/// The next number of the seed's sequence (SplitMix64).
pub(crate) fn random() -> u64 {
    let mut mixed = with(|kernel| {
        kernel.random = kernel.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        kernel.random
    });
    mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// A value that takes long to make, and that an earlier run on this thread has finished with.
pub(crate) fn recycled<T: Any + Clone>(make: impl FnOnce() -> T) -> T {
    let index = with(|kernel| {
        kernel.recycled += 1;
        kernel.recycled - 1
    });
    RECYCLED.with_borrow_mut(|made| {
        if index == made.len() {
            made.push(Box::new(make()));
        }
        made[index].downcast_ref::<T>().expect("one type is recycled").clone()
    })
}

/// For a poller or a waker. The simulation looks at sockets and inboxes itself.
pub(crate) fn inert() -> Fd {
    Fd::simulated(FIRST_FD - 1)
}

/// Which socket a descriptor is, if it is a simulated one.
pub(crate) fn socket(fd: impl AsFd) -> Option<usize> {
    usize::try_from(fd.as_fd().as_raw_fd() - FIRST_FD).ok()
}

/// The processes at this socket and at the other end of its connection.
pub(crate) fn ends(socket: usize) -> [usize; 2] {
    with(|kernel| [socket, socket ^ 1].map(|end| kernel.sockets[end].process))
}

pub(crate) fn watch(fd: impl AsFd, token: Option<u64>) {
    if let Some(index) = socket(fd) {
        with(|kernel| kernel.sockets[index].token = token);
    }
}

/// False for a real descriptor.
pub(crate) fn close(fd: &Fd) -> bool {
    if let Some(index) = socket(fd).filter(|_| is_on()) {
        let unread = with(|kernel| {
            let socket = &mut kernel.sockets[index];
            socket.descriptors -= 1;
            (socket.descriptors == 0).then(|| {
                socket.token = None;
                kernel.sent.push(Packet { to: index ^ 1, bytes: Vec::new(), fds: Vec::new() });
                std::mem::take(&mut socket.fds)
            })
        });
        drop(unread);
    }
    fd.as_raw_fd() >= FIRST_FD - 1
}

fn duplicate(fd: &Fd) -> io::Result<Fd> {
    let Some(index) = socket(fd) else { return Fd::open(|| io::fcntl_dupfd_cloexec(fd, 0)) };
    with(|kernel| kernel.sockets[index].descriptors += 1);
    Ok(Fd::simulated(fd.as_raw_fd()))
}

/// Takes all the bytes and descriptors, or fails.
pub(crate) fn send(index: usize, bytes: &mut Vec<u8>, fds: &mut VecDeque<Arc<Fd>>) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    if with(|kernel| kernel.sockets[index].refuses_writes) {
        return Err(Errno::PIPE);
    }
    let fds = fds.drain(..).map(|fd| duplicate(&fd)).collect::<io::Result<_>>()?;
    let packet = Packet { to: index ^ 1, bytes: bytes.clone(), fds };
    bytes.clear();
    with(|kernel| kernel.sent.push(packet));
    Ok(())
}

pub(crate) fn receive(index: usize, room: &mut [u8], fds: &mut VecDeque<Fd>) -> io::Result<usize> {
    with(|kernel| {
        let socket = &mut kernel.sockets[index];
        if socket.input.is_empty() && !socket.ended && !kernel.exiting {
            return Err(Errno::AGAIN);
        }
        let len = room.len().min(socket.input.len());
        room[..len].copy_from_slice(&socket.input[..len]);
        socket.input.drain(..len);
        fds.extend(socket.fds.drain(..));
        Ok(len)
    })
}
