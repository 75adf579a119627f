//! Living in someone else's process: descriptors, fork, threads, sockets and settings.

pub(crate) mod boot;
pub(crate) mod env;
mod fd;
pub(crate) mod fork;
pub(crate) mod owner_died;
mod poll;
pub(crate) mod socket;
pub(crate) mod splice;
pub(crate) mod thread;
pub(crate) mod token;

use std::time::Duration;

use rustix::time::ClockId;

pub(crate) use fd::{Borrowed, Fd};
pub(crate) use poll::{Pollable, Poller, Timer, Tokens, Waker, wait_readable};

use crate::error::{Error, Result};

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    #[cfg(test)]
    if crate::testing::kernel::is_on() {
        return Ok(std::array::from_fn(|_| crate::testing::kernel::random() as u8));
    }
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::os("get random bytes", std::io::Error::other(cause.to_string())))?;
    Ok(bytes)
}

pub(crate) fn random_u64() -> Result<u64> {
    random().map(u64::from_le_bytes)
}

/// What one of the kernel's monotonic clocks shows. A time namespace may shift it.
pub(crate) fn clock(id: ClockId) -> Duration {
    rustix::time::clock_gettime(id).try_into().unwrap_or_default()
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A number that processes under one running kernel share.
pub(crate) fn machine() -> u64 {
    #[cfg(test)]
    if crate::testing::kernel::is_on() {
        return 0;
    }
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u64::from_le_bytes(*blake3::hash(&boot).as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

/// Whether a write to this address would not fault. No byte changes.
pub(crate) fn is_writable(address: usize) -> bool {
    let (word, unused) = (address & !3, 0_u32);
    let or_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let op = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address, and atomically sets no bit of its word. Nobody waits on
    // `unused`, and whoever waits on the word must expect to be woken for nothing.
    let woken = unsafe { libc::syscall(libc::SYS_futex, &raw const unused, op, 0, 0_usize, word, or_zero) };
    woken >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
