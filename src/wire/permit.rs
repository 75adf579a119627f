//! What lets a reader with a NIC read an unlisted offer again with no message.

use serde::{Deserialize, Serialize};

use super::directory::Found;
use super::regions::Table;
use crate::id::{Key, OfferId};

/// What the permits of one link take at most, by [`Permit::size_bytes`].
pub(crate) const PERMITS_BYTES_MAX: usize = 16 << 20;

const _: () = assert!(PERMITS_BYTES_MAX <= crate::limits::FRAME_BYTES_MAX / 2);

/// One of an owner's words, and the value that it has until it changes for good. That is never zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WordValue {
    pub position: u16,
    pub value: u64,
}

/// While its word has that value, this is the owner's answer for the key, and the offer stands.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Permit {
    pub key: Key,
    pub found: Found,
    pub offer: OfferId,
    pub word: WordValue,
    /// The encoded `Description` of the offer's view.
    #[serde(with = "serde_bytes")]
    pub view: Vec<u8>,
    pub table: Table,
}

impl Permit {
    /// An upper bound on its size on the wire.
    pub fn size_bytes(&self) -> usize {
        640 + self.key.len() + self.view.len() + self.table.description_bytes()
    }
}

/// Where NICs find an owner's words.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct WordArray {
    pub address: u64,
    pub table: Table,
}
