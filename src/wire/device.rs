//! What a reader and an owner say about pieces that start or end in device memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::message::{Grant, Transport};
use crate::error::Result;
use crate::id::ReadId;
use crate::layout::Device;

/// Names a device on its machine, which ordinals do not: they differ between processes.
pub(crate) type Uuid = [u8; 16];

/// A device as one process has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub machine: u64,
    /// Random, since pids differ between namespaces.
    pub process: u64,
    pub device: Device,
    pub uuid: Uuid,
}

/// Where the queue of a device is, for `nccl` and `hccl`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct QueueAddress {
    /// Its id in the device order.
    pub rank_id: u64,
    /// Equal for queues that the vendor's library takes to be on one device.
    pub device: u64,
}

/// The device in which all the pieces of a read are to land.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TargetDevice {
    pub identity: Identity,
    /// The GPUs whose memory it is known not to reach.
    pub unreachable: Vec<Uuid>,
    /// The host channel can write to it, and so needs no staging for what the owner exposes.
    pub direct: bool,
    /// The device transports that the reader may use, in its order of preference.
    pub transports: Vec<Transport>,
    /// The reader has named no other transport, so a piece that these refuse is not staged.
    pub insists: bool,
    /// The read is a message of a group.
    pub for_group: bool,
    /// If `transports` has `nccl` or `hccl`: the reader's queue, or why it has none.
    pub queue: Option<Result<QueueAddress>>,
}

/// A range of one staged piece.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ChunkPart {
    /// The piece's position in the `Ask`.
    pub index: u32,
    pub range: Range<u64>,
    pub grant: Grant,
}

/// The next bytes of a read's staged pieces, which the host channel has as a read of their own.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub read: ReadId,
    pub id: ReadId,
    pub parts: Vec<ChunkPart>,
}
