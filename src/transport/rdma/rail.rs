//! One path from a NIC of the reader to one of the owner: its queue pair, and when to try it again.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::address::PortPair;
use super::buffer::Buffer;
use super::pull::CopyMode;
use super::queue_pair::{QueuePair, REQUESTS_MAX};
use crate::error::{Error, error};
use crate::id::ReadId;

/// Requests in a chain of runs that are read in place.
pub(super) const CHAIN_REQUESTS: usize = 64;
/// Requests in a chain that fills or empties a slot, which is enough for the shortest runs.
pub(super) const SLOT_CHAIN_REQUESTS: usize = 160;
/// Bytes in flight on a rail: enough to cover the time that a sleeping thread takes to post more.
const WINDOW_BYTES: u64 = 8 << 20;
const RETRY_DELAYS: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(2);

/// Some bytes of a pull.
pub(super) struct Stripe {
    pub read: ReadId,
    pub range: Range<u64>,
    pub mode: CopyMode,
    pub slot: Option<u8>,
    /// The length of its chain, once that is posted.
    pub requests: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RailState {
    Down,
    /// The owner has been asked for a queue pair.
    Dialling,
    /// Another thread has the queue pair.
    Connecting,
    Probing,
    Up,
}

pub(super) struct Rail {
    pub pair: PortPair,
    /// Such as `mlx5_0 to mlx5_1`.
    pub name: String,
    pub state: RailState,
    /// There is one unless it is down or connecting.
    pub queue: Option<QueuePair>,
    /// What its probes read, once it has been connected.
    pub probed: Option<Buffer>,
    /// In the order of posting.
    flight: VecDeque<Stripe>,
    flight_requests: usize,
    pub flight_bytes: u64,
    /// Why it last failed, unless it has been up since.
    pub failure: Option<Error>,
    pub retry_at: Instant,
    retry_delay: Duration,
}

impl Rail {
    pub fn new(pair: PortPair, name: String) -> Self {
        Self {
            pair,
            name,
            state: RailState::Down,
            queue: None,
            probed: None,
            flight: VecDeque::new(),
            flight_requests: 0,
            flight_bytes: 0,
            failure: (!pair.up).then(|| error!(PeerLost, "one of its ports is down")),
            retry_at: Instant::now() + if pair.up { Duration::ZERO } else { *RETRY_DELAYS.end() },
            retry_delay: *if pair.up { RETRY_DELAYS.start() } else { RETRY_DELAYS.end() },
        }
    }

    pub fn has_room(&self) -> bool {
        self.state == RailState::Up
            && self.flight_bytes < WINDOW_BYTES
            && self.flight_requests + SLOT_CHAIN_REQUESTS <= REQUESTS_MAX
    }

    pub fn push(&mut self, stripe: Stripe) {
        self.flight_bytes += stripe.range.end - stripe.range.start;
        self.flight_requests += stripe.requests;
        self.flight.push_back(stripe);
    }

    /// The oldest stripe in flight.
    pub fn pop(&mut self) -> Option<Stripe> {
        let stripe = self.flight.pop_front()?;
        self.flight_bytes -= stripe.range.end - stripe.range.start;
        self.flight_requests -= stripe.requests;
        Some(stripe)
    }

    pub fn oldest(&self) -> Option<&Stripe> {
        self.flight.front()
    }

    pub fn mark_up(&mut self) {
        if self.failure.take().is_some() {
            tracing::info!(rail = self.name, "a rail has returned");
        }
        (self.state, self.retry_delay) = (RailState::Up, *RETRY_DELAYS.start());
    }

    pub fn mark_failed(&mut self, reason: Error) {
        if self.failure.is_none() && !self.pair.spare {
            tracing::warn!(rail = self.name, %reason, "a rail has failed");
        }
        self.failure = Some(reason);
        self.retry_at = Instant::now() + self.retry_delay;
        self.retry_delay = (self.retry_delay * 2).min(*RETRY_DELAYS.end());
    }
}
