//! Ticks.

use std::time::Duration;

use super::Engine;
use crate::progress::TICKS_PER_STALL;

impl Engine {
    pub(super) fn tick_period(&self) -> Duration {
        (self.stall_timeout() / TICKS_PER_STALL)
            .min(self.session.renewal_period())
            .max(Duration::from_millis(1))
    }

    pub(super) fn tick(&mut self, period: Duration) {
        self.tick_node(period);
        self.tick_outbound(period);
        self.tick_inbound(period);
    }
}
