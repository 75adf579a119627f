//! What every event loop here needs: ops and their results, an inbox, and a count of silence.

mod inbox;
mod liveness;
mod op;
mod ops;
mod queue;
mod receipt;
mod stats;
mod turn;

pub(crate) use inbox::{Inbox, Mailer};
pub(crate) use liveness::{Silence, TICKS_PER_STALL};
pub use op::Op;
pub(crate) use op::{OpState, Outcome, Runner};
pub(crate) use ops::{KeyId, Ops, Query, Verb};
pub use queue::Queue;
pub(crate) use receipt::Traffic;
pub use receipt::{KeyReceipt, Receipt};
pub use stats::TransportStats;
pub(crate) use stats::{Counters, Path};
pub(crate) use turn::{Ended, guarded};
