//! `nccl` and `hccl`: transports whose calls block each other, run in the order of [`crate::order`].
//!
//! Each device has one `queue` in a process. Its `control` thread agrees on steps with other queues over
//! `links`, and has the `executor` run them on the vendor's library. Steps come from the `ends` of a
//! channel, and from a group's `reduction`.

mod control;
mod ends;
mod executor;
mod links;
mod queue;
mod reduction;
mod task;

use super::registry::{DeviceSpec, Spec};
use crate::error::{Result, ensure};
use crate::memory::device::{VENDORS, Vendor};
use crate::wire::message::Transport;
pub(crate) use queue::{Dialer, QueueHandles};
pub(crate) use reduction::{Candidate, GroupCommunicator};

/// NCCL's steps can deadlock with the application's own.
pub(super) const NCCL: Spec = Spec::Device(DeviceSpec { needs_naming: true, ..LIBRARY });
pub(super) const HCCL: Spec = Spec::Device(LIBRARY);

/// Any vendor's collective library.
const LIBRARY: DeviceSpec = DeviceSpec {
    serves: |transport, device| Vendor::of(device).is_some_and(|vendor| vendor.collectives == transport),
    maps_devices: false,
    is_ordered: true,
    needs_naming: false,
    probe,
    open_owner: ends::open_owner,
    open_reader: ends::open_reader,
};

/// Loads the library, if there is a device for it.
fn probe(transport: Transport) -> Result<()> {
    let vendor = VENDORS.iter().find(|vendor| vendor.collectives == transport).expect("a vendor has it");
    let count = vendor.count().map_err(|reason| reason.context(format_args!("{transport} has no device")))?;
    ensure!(count > 0, Unsupported, "{transport} has no device that this process sees");
    queue::pairs_max().and(vendor.library()).map(drop)
}
