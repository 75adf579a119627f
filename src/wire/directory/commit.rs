//! The keys under which a transaction stores its pending values, and the request that commits them.

use serde::{Deserialize, Serialize};

use crate::id::{OpId, PeerId};
use crate::limits::{KEY_BYTES_MAX, META_BYTES_MAX, VERSION_MAX};

/// Keys under it are tensorwire's own records, and are listed only by a prefix that starts with it.
pub(crate) const RESERVED_PREFIX: &str = ".tensorwire/";
const PENDING: &str = "pending/";
/// Each costs a walk over the keys under it.
const PREFIXES_MAX: usize = 4;

/// What a writer's pending keys begin with.
pub(crate) fn pending_prefix(writer: PeerId) -> String {
    format!("{RESERVED_PREFIX}{PENDING}{writer}/")
}

/// The writer of a pending key, and the key that it is to become.
pub(crate) fn split_pending(key: &str) -> Option<(PeerId, &str)> {
    let (writer, key) = key.strip_prefix(RESERVED_PREFIX)?.strip_prefix(PENDING)?.split_once('/')?;
    Some((PeerId(u64::from_str_radix(writer, 16).ok()?), key))
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub op: OpId,
    pub version: u64,
    /// How many keys the writer has put. If one has gone since, nothing is committed.
    pub count: usize,
    /// Otherwise nothing is committed if one of the keys exists.
    pub replace: bool,
    /// The keys under these prefixes whose `meta` begins with `obsolete_meta` are deleted in the same turn.
    pub obsolete_prefixes: Vec<String>,
    pub obsolete_meta: Vec<u8>,
}

impl Commit {
    pub fn is_sound(&self) -> bool {
        self.version <= VERSION_MAX
            && self.obsolete_prefixes.len() <= PREFIXES_MAX
            && self.obsolete_prefixes.iter().all(|prefix| prefix.len() <= KEY_BYTES_MAX)
            && self.obsolete_meta.len() <= META_BYTES_MAX
    }
}
