//! `nccl` and `hccl`: transports whose calls block each other, run in the order of [`crate::order`].
//!
//! Each device has one `station` in a process, whose `control` thread agrees on steps with others over
//! `wires`, and has the `workshop` run them over the `vendor` interface. Steps come from the `ends` of
//! a link's channel, and from a group's `team`.

mod control;
mod ends;
mod hccl;
mod nccl;
mod station;
mod task;
mod team;
mod vendor;
mod wires;
mod workshop;

use crate::error::{Result, ensure};
use crate::layout::Device;
use crate::wire::message::Transport;
pub(crate) use ends::{Owner, Reader};
pub(crate) use station::{Desk, Route};
pub(crate) use team::{Candidate, Team};

/// Loads the library, if there is a device for it.
pub(super) fn probe(transport: Transport) -> Result<()> {
    let device = if transport == Transport::Nccl { Device::Cuda(0) } else { Device::Npu(0) };
    let count = device.count().map_err(|reason| reason.context(format_args!("{transport} has no device")))?;
    ensure!(count > 0, Unsupported, "{transport} has no device that this process sees");
    station::pairs_max().and(vendor::library(transport)).map(drop)
}
