//! The machine's present boot: a clock that runs on while it is suspended, and a number that names it.

use std::time::Duration;

use rustix::time::ClockId;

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

/// Names the boot. It changes whenever the kernel forgets all connections: at a boot, and in a new network namespace.
pub(crate) fn id() -> u64 {
    super::machine() ^ super::socket::namespace_cookie()
}
