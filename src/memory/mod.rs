//! Memory: views of the caller's, shared segments of our own, the copy kernels, and devices.

mod area;
mod arena;
mod budget;
pub(crate) mod copy;
pub(crate) mod device;
mod fit;
mod heap;
mod inherit;
mod line;
mod lodging;
mod pool;
mod segment;
mod seqlock;
mod view;

pub(crate) use area::{Area, Origin};
pub(crate) use arena::Arena;
pub(crate) use fit::{BestFit, lines_for};
pub(crate) use line::{Allocator, Attempt, Line};
pub(crate) use lodging::{MappedArena, Slot};
pub use pool::{Pool, PoolRequest, PoolStats};
pub(crate) use segment::{Mapping, Segment, prefer_huge_pages, sealed_memfd};
pub(crate) use seqlock::SeqlockTable;
pub use view::{Owner, Tensor, View};

/// Reads a size such as `4096`, `512 MiB` or `1.5GB`.
pub fn parse_size(text: &str) -> crate::Result<u64> {
    let size = text
        .trim()
        .parse::<bytesize::ByteSize>()
        .ok()
        .map(|size| size.0)
        .filter(|&size| size <= i64::MAX as u64);
    size.ok_or_else(|| {
        crate::error::error!(InvalidArgument, "{text:?} is not a size; write it like 4096, 512MiB or 1.5GB")
    })
}
