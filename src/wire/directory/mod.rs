//! All that peers, the directory and nodes say to each other. [`Request`] and [`Reply`] are the messages.

mod bounds;
mod cluster;
mod commit;
mod index;
mod journal;
mod key_list;
mod message;
mod offer;
mod recovery;
mod roster;
mod stat;
mod survey;

pub(super) use bounds::{few, sound_keys, sound_want};
pub use cluster::*;
pub(crate) use commit::*;
pub(crate) use index::*;
pub(crate) use journal::*;
pub(crate) use key_list::*;
pub(crate) use message::*;
pub(crate) use offer::*;
pub(crate) use recovery::*;
pub(crate) use roster::*;
pub use stat::*;
pub use survey::*;
