//! What the two ends of a channel say on their own socket.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::address::Address;
use super::buffer::Buffer;
use super::queue_pair::QueuePairInfo;
use super::registrar::MemoryKeys;
use crate::error::Result;
use crate::id::ReadId;
use crate::layout::SgList;

/// Where the pieces of a read lie in the owner. By default all are packed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Description {
    /// Empty for the pieces that are packed.
    pub sg_lists: Vec<SgList>,
    pub keys: MemoryKeys,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToOwner {
    /// Replaces the queue pair between these two NICs.
    Connect { rail: u32, owner_nic: u32, owner_address: Address, endpoint: QueuePairInfo },
    /// The pull has begun without a description. Only a read that has gone needs an answer.
    Awaiting { read: ReadId },
    /// The reader is done with what was in that slot.
    Pack { slot: u8, read: ReadId, range: Range<u64> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToReader {
    /// With the buffer that the rail's probe may read.
    Connected { rail: u32, answer: Result<(QueuePairInfo, Buffer)> },
    /// Sent unasked, so it may come before the grant.
    Described { read: ReadId, description: Description },
    /// The owner is still pinning memory.
    Registering,
    /// The owner no longer serves this read.
    Released { read: ReadId },
    /// The answer to `Pack`, with the owner's slot.
    Packed { slot: u8, remote: Result<Buffer> },
}
