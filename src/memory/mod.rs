//! Memory: views of the caller's, shared segments of our own, the copy kernels, and devices.

mod area;
mod arena;
mod budget;
pub(crate) mod copy;
pub(crate) mod device;
mod fit;
mod heap;
mod inherit;
mod mapped_arena;
mod pool;
mod segment;
mod seqlock;
mod view;
mod wait_queue;
pub(crate) mod words;

pub(crate) use area::{Area, AreaKind};
pub(crate) use arena::Arena;
pub(crate) use fit::{BestFit, lines_for};
pub(crate) use heap::is_at_hand;
pub(crate) use mapped_arena::{MappedArena, StoreSlot};
pub use pool::{Pool, PoolRequest, PoolStats};
pub(crate) use segment::{Mapping, Segment, prefer_huge_pages, sealed_memfd};
pub(crate) use seqlock::{EntrySeq, SeqlockTable};
pub use view::{Owner, Tensor, View};
pub(crate) use wait_queue::{AllocAttempt, Allocator, WaitQueue};

use crate::error::{Result, error};

/// Reads a size such as `4096`, `512 MiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.0);
    size.filter(|&size| size <= i64::MAX as u64)
        .ok_or_else(|| error!(InvalidArgument, "{text:?} is not a size; write it like 4096, 512MiB or 1.5GB"))
}
