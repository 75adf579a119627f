//! Notices that the node, an owner or a reader has frozen.
//!
//! Silence is counted in ticks of this process, not read off the clock. So a peer that was itself
//! stopped does not blame everyone else when it resumes.

use std::time::Duration;

/// A peer that is waited for is pinged this many times in a stall timeout.
pub(crate) const TICKS_PER_STALL: u32 = 8;

/// How long something that is waited for has given no sign.
#[derive(Debug, Default)]
pub(crate) struct Silence(Option<Duration>);

impl Silence {
    pub fn reset(&mut self) {
        self.0 = None;
    }

    /// Counts a tick; true once the limit has passed. The first tick only starts the count.
    pub fn outlasts(&mut self, period: Duration, limit: Duration) -> bool {
        #[cfg(test)]
        if crate::testing::planted::Bug::NoStallTimeout.is_planted() {
            return false;
        }
        *self.0.insert(self.0.map_or(Duration::ZERO, |silent| silent + period)) >= limit
    }

    /// [`Self::outlasts`] while it `is_awaited`. Otherwise the count starts afresh.
    pub fn outlasts_while(&mut self, is_awaited: bool, period: Duration, limit: Duration) -> bool {
        if !is_awaited {
            self.reset();
        }
        is_awaited && self.outlasts(period, limit)
    }
}
