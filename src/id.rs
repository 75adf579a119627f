//! Identifiers. Each is its own type, because two swapped integers would compile.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The name of a tensor.
pub(crate) type Key = Arc<str>;

macro_rules! id {
    ($(#[$doc:meta])* $vis:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        $vis struct $name(pub(crate) u64);
    };
}

macro_rules! public_id {
    ($(#[$doc:meta])* $name:ident) => {
        id!($(#[$doc])* pub $name);

        impl $name {
            /// The id as a number.
            pub fn get(self) -> u64 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }
    };
}

public_id! {
    /// One life of a peer. It is random, so a restarted process is a new peer.
    PeerId
}
public_id! {
    /// One life of a node.
    NodeId
}
id! {
    /// An offer of one peer; never reused.
    pub(crate) OfferId
}
id! {
    /// An op of one peer; never reused.
    pub(crate) OpId
}
id! {
    /// One batch of pieces that a reader asks of one owner; never reused.
    pub(crate) ReadId
}
id! {
    /// A shared-memory segment of one process; never reused.
    pub(crate) SegmentId
}
id! {
    /// A peer's place in one group; random.
    pub(crate) MemberId
}
