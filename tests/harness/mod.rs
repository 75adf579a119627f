//! What the tests are written with: scenarios, child processes, payloads and assertions.

mod check;
mod frozen;
mod log;
mod memory;
mod process;
pub mod procfs;
mod scenario;

pub use std::sync::Arc;
pub use std::time::{Duration, Instant};

pub use tensorwire::{
    DType, ErrorKind, FOREVER, FetchOptions, Node, NodeOptions, OfferOptions, Op, Peer, PeerOptions, Queue,
    Tensor, Transport, View, limits,
};

pub use self::{check::*, frozen::*, log::*, memory::*, process::*, scenario::*};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// A payload that rides in the owner's reply.
pub const SMALL: usize = 1001;
/// A payload that takes the path under test, and is no multiple of a page or a vector register.
pub const LARGE: usize = MIB + 13;

/// Leases, stall timeouts, `wait` and `ttl` where a test does not want them to run out.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The deadline for what should happen at once. Well below `PATIENCE`, so that an event is never
/// mistaken for the expiry of a timer.
pub const PROMPTLY: Duration = Duration::from_secs(20);
/// A stall timeout or lease that a test lets run out, yet a healthy process on a busy machine meets.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long to watch for what must not happen. Load makes such a check weaker, never flaky.
pub const MOMENT: Duration = Duration::from_millis(60);

pub fn waiting() -> FetchOptions {
    FetchOptions::default().wait(PATIENCE)
}

pub fn not_waiting() -> FetchOptions {
    FetchOptions::default().wait(Duration::ZERO)
}

pub fn version(version: u64) -> OfferOptions {
    OfferOptions::default().version(version)
}
