//! Shows an owner that has lost its link whether the reader may still have its memory open.
//!
//! A latch is a name among the abstract unix sockets, which one socket at a time can have. The kernel
//! frees it when its process ends, and never for one that is frozen. Nobody listens or connects.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::error::{Error, Result};
use crate::memory::device::Owned;
use crate::os::{Fd, thread};

/// Between attempts it sleeps for as long as it has waited, within these.
const SLEEPS: std::ops::RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(1);

/// The latch is held for as long as the socket is open.
pub(super) fn take(name: u64) -> Result<Arc<Fd>> {
    let bind = || {
        let (family, name) = (AddressFamily::UNIX, format!("tensorwire-ipc-{name:016x}"));
        let socket = Fd::open(|| net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None))?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| Arc::new(socket))
    };
    bind().map_err(|cause| Error::os("keep the memory of cuda_ipc's owner from being freed", cause))
}

/// Keeps memory until the reader has let go of the latch. Without a thread to wait, it is never freed.
pub(super) fn keep_while_taken(name: u64, memory: Vec<Arc<Owned>>) {
    let (memory, start) = (ManuallyDrop::new(memory), Instant::now());
    let _ = thread::spawn("latch", move || {
        let latch = loop {
            match take(name) {
                Ok(latch) => break latch,
                Err(_) => std::thread::sleep(start.elapsed().clamp(*SLEEPS.start(), *SLEEPS.end())),
            }
        };
        for owned in ManuallyDrop::into_inner(memory) {
            // A reader that only now hears of the memory must not open it before the worker has freed it.
            let (accelerator, latch) = (owned.accelerator, Arc::clone(&latch));
            drop(owned);
            accelerator.on_worker(move || drop(latch));
        }
    });
}
