//! `nccl` and `hccl`: transports whose calls block each other, run in the order of [`crate::order`].
//!
//! Each device has one `queue` in a process, whose `control` thread agrees on steps with others over
//! `wires`, and has the `executor` run them over the `vendor` interface. Steps come from the `ends` of
//! a link's channel, and from a group's `reduction`.

mod control;
mod ends;
mod executor;
mod queue;
mod reduction;
mod task;
mod wires;

use crate::error::{Result, ensure};
use crate::memory::device::VENDORS;
use crate::wire::message::Transport;
pub(crate) use ends::{Owner, Reader};
pub(crate) use queue::{Connector, QueueHandles};
pub(crate) use reduction::{Candidate, GroupCommunicator};

/// Loads the library, if there is a device for it.
pub(super) fn probe(transport: Transport) -> Result<()> {
    let vendor = VENDORS.iter().find(|vendor| vendor.collectives == transport).expect("a vendor has it");
    let count = vendor.count().map_err(|reason| reason.context(format_args!("{transport} has no device")))?;
    ensure!(count > 0, Unsupported, "{transport} has no device that this process sees");
    queue::pairs_max().and(vendor.library()).map(drop)
}
