//! Puts that take effect together, with which the command replaces a checkpoint. They are not public API.

use std::time::Duration;

use super::Peer;
use crate::error::{Result, ensure};
use crate::id::OpId;
use crate::limits::BATCH_KEYS_MAX;
use crate::memory::View;
use crate::progress::{Op, Query};
use crate::store::{IfExists, PutOptions};
use crate::wire::directory::{Commit, Request, pending_prefix};

impl Peer {
    /// Like [`put_async`](Self::put_async) for whole tensors, but the keys do not change before
    /// [`commit_pending`](Self::commit_pending). Until then the values end with this peer's lease.
    #[doc(hidden)]
    pub fn put_pending<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &PutOptions,
    ) -> Result<Op> {
        let prefix = pending_prefix(self.id);
        let batch = batch.into_iter().map(|(key, view)| (format!("{prefix}{}", key.as_ref()), view));
        self.put_async(batch, &options.clone().if_exists(IfExists::Error))
    }

    /// Gives all pending values their `keys` in one step, or fails and changes nothing.
    ///
    /// The same step deletes this version of the other keys that lie under `obsolete_prefixes` and whose
    /// `meta` begins with `obsolete_meta`.
    #[doc(hidden)]
    pub fn commit_pending(
        &self,
        keys: &[&str],
        version: u64,
        replace: bool,
        obsolete_prefixes: &[String],
        obsolete_meta: &[u8],
    ) -> Result<()> {
        let commit = |op| Commit {
            op,
            version,
            count: keys.len(),
            replace,
            obsolete_prefixes: obsolete_prefixes.to_vec(),
            obsolete_meta: obsolete_meta.to_vec(),
        };
        ensure!(commit(OpId(0)).is_sound(), InvalidArgument, "the commit is past the limits");
        self.query(Query::Other, [pending_prefix(self.id)], Some(version), |keys| {
            Request::Commit(Box::new(commit(keys.op)))
        })?
        .result()?;
        // A store confirms a hold after all that the leader has told it before, so the commit outlasts the leader.
        keys.chunks(BATCH_KEYS_MAX)
            .try_for_each(|keys| self.exists(keys, Some(version), Duration::from_nanos(1)).map(drop))
    }
}
