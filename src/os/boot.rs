//! The machine's present boot: a clock that runs on while it is suspended, and a number that names it.

use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::time::ClockId;

use super::Fd;

/// Leases are counted on this clock. `Instant` stands still while the machine sleeps, and others' leases do not.
pub(crate) fn uptime() -> Duration {
    #[cfg(test)]
    let suspended = match crate::testing::planted::Bug::SleepingClock.is_planted() {
        true => Duration::ZERO,
        false => crate::testing::kernel::suspended(),
    };
    #[cfg(test)]
    return crate::testing::kernel::clock().unwrap_or_else(|| super::clock(ClockId::Boottime)) + suspended;
    #[cfg(not(test))]
    super::clock(ClockId::Boottime)
}

/// It changes whenever the kernel forgets all connections: at a boot, and in a new network namespace.
pub(crate) fn id() -> u64 {
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    let open = || socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    if let Ok(socket) = Fd::open(open) {
        let (fd, into) = (socket.as_raw_fd(), (&raw mut cookie).cast());
        // SAFETY: the kernel writes at most `len` bytes. One before Linux 5.14 writes none.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, into, &mut len) };
    }
    super::machine() ^ cookie
}
