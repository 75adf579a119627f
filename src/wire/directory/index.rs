//! The entries of the leader's index, which peers of its machine read from shared memory.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::{Contact, Found};
use crate::id::Key;

/// The directory's answer for one key. Some readers decode only the first two fields.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct IndexEntry {
    pub key: Key,
    pub found: Found,
    pub owner: Contact,
}

impl IndexEntry {
    pub fn tag(key: &str) -> u64 {
        FxBuildHasher.hash_one(key)
    }
}

#[derive(Debug)]
pub(crate) enum IndexChange {
    Answer(Box<IndexEntry>),
    NoAnswer(Key),
    /// An owner's lease has ended, and any answer may name it.
    All,
}
