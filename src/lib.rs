//! A tensor data plane: move tensors between processes by name.
//!
//! Peers meet at a [`Node`]. One [`Peer`] offers a [`View`] of its memory under a key, another
//! fetches that key into a view of its own, and the bytes go directly from one to the other.
//!
//! ```
//! use tensorwire::{DType, FetchOptions, Node, NodeOptions, OfferOptions, Peer, PeerOptions, Tensor, View};
//!
//! let node = Node::start(&NodeOptions::default().token("example"))?;
//! let options = PeerOptions::default().address(node.address()).token("example");
//! let (owner, reader) = (Peer::connect(&options)?, Peer::connect(&options)?);
//!
//! let weights = View::from_bytes(vec![1, 2, 3, 4, 5, 6], DType::U8, &[3, 2])?;
//! owner.publish([("rows", weights.blocks(&[2, 0], 0)?)], &OfferOptions::default())?;
//!
//! let copy = Tensor::empty(DType::U8, &[2, 2])?;
//! reader.fetch([("rows", copy.view())], &FetchOptions::default())?;
//! assert_eq!(copy.view().to_vec(), [5, 6, 1, 2]);
//! # Ok::<(), tensorwire::Error>(())
//! ```
//!
//! `docs/concepts.md` has the verbs and the promises, and `docs/architecture.md` the modules.

#![warn(missing_docs)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tensorwire needs 64-bit Linux");

/// Gives an options struct one chaining setter for each field.
macro_rules! setters {
    ($options:ident { $($field:ident: $argument:ty => $value:expr),* $(,)? }) => {
        impl $options {
            $(#[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
            #[must_use]
            pub fn $field(mut self, $field: $argument) -> Self {
                self.$field = $value;
                self
            })*
        }
    };
}

mod cache;
mod directory;
mod engine;
mod error;
mod ffi;
mod group;
mod id;
mod launch;
mod layout;
pub mod limits;
mod link;
mod memory;
mod node;
mod order;
mod os;
mod peer;
mod placement;
mod printable;
mod progress;
mod session;
mod store;
#[cfg(test)]
mod testing;
mod transfer;
mod transport;
mod wire;

pub use engine::Stats;
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use id::{NodeId, PeerId};
pub use layout::{DType, Device};
pub use memory::{Owner, Pool, PoolRequest, PoolStats, Tensor, View, parse_size};
pub use node::{DEFAULT_LEASE, DEFAULT_STORE_BYTES, Journal, JournalEntry, Node, NodeOptions};
pub use peer::{DEFAULT_ADDRESS, FetchOptions, OfferOptions, Peer, PeerOptions, Reservation, ReserveOptions};
pub use placement::{Labels, Resources, Selector};
pub use printable::printable;
pub use progress::{KeyReceipt, Op, Queue, Receipt, TransportStats};
pub use store::{IfExists, PutOptions};
pub use transport::{NicInfo, NicStats, nics};
pub use wire::PROTOCOL_VERSION;
pub use wire::directory::{Activity, Awaited, Membership, OpInfo, PeerInfo};
pub use wire::directory::{NodeInfo, Stat};
pub use wire::group::ReduceOp;
pub use wire::message::Transport;

/// A time that never runs out.
pub const FOREVER: std::time::Duration = std::time::Duration::MAX;
