//! Host memory: views of the caller's, shared segments of our own, and the copy kernels.

mod budget;
pub(crate) mod copy;
mod fit;
mod heap;
mod segment;
mod view;

pub(crate) use segment::{Mapping, Segment, sealed_memfd};
pub use view::{Owner, Tensor, View};
