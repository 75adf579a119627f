//! Where a view's bytes are, and which of them go where in a transfer.
//!
//! Pure: addresses are numbers here, and nothing is read or written. A [`Layout`] describes a view,
//! a [`Plan`] intersects a reader's view with offers, and each side turns its [`Selection`] into an
//! [`SgList`], a scatter-gather list. The two SG lists of a piece hold the same bytes in the same order.

mod destinations;
mod device;
mod dtype;
mod grid;
mod overlap;
mod plan;
mod region;
mod sg_list;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use destinations::Destinations;
pub use device::Device;
pub(crate) use device::Residence;
pub use dtype::DType;
pub(crate) use plan::{Footprint, Plan, Selection, Spec};
pub(crate) use region::Region;
pub(crate) use sg_list::{Batch, CopyStep, SgList};
pub(crate) use view::{DESCRIBED_ITEMS_MAX, Description, Layout};

/// One number for each dimension.
pub(crate) type Dims = smallvec::SmallVec<[u64; 4]>;
