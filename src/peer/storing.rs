//! The verbs of the store.

use std::sync::Arc;
use std::time::Duration;

use super::{Destination, FetchOptions, Peer, check_source, checked_batch, checked_key, checked_keys};
use crate::error::{Result, ensure, error};
use crate::id::OpId;
use crate::limits::BATCH_KEYS_MAX;
use crate::memory::{Tensor, View};
use crate::progress::{Op, Query, Receipt, Verb};
use crate::store::{IfExists, Put, PutOptions};
use crate::wire::directory::{Commit, Request, pending_prefix};

impl Peer {
    /// Copies the views into the node's store, where they outlive this peer.
    ///
    /// A full store evicts what it may, and waits up to `options.wait` for room. Readers in flight
    /// finish on a value that is replaced, and a failed replacement leaves it.
    pub fn put<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &PutOptions,
    ) -> Result<Arc<Receipt>> {
        self.put_async(batch, options)?.result()
    }

    /// Starts [`put`](Self::put). A cancelled key may still be stored.
    pub fn put_async<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &PutOptions,
    ) -> Result<Op> {
        self.store(batch, options, false)
    }

    /// Reserves slots of these sizes in the store, to be filled in place and then committed.
    ///
    /// They are `uint8` tensors; a peer that cannot map the store gets ordinary ones. The keys only name
    /// errors. Dropping a slot and its views uncommitted gives it back.
    pub fn create<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, u64)>,
        wait: Duration,
    ) -> Result<Vec<Tensor>> {
        self.create_async(batch, wait)?.tensors()
    }

    /// Starts [`create`](Self::create). The slots are in [`KeyReceipt::tensor`](super::KeyReceipt::tensor).
    pub fn create_async<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, u64)>,
        wait: Duration,
    ) -> Result<Op> {
        let checked = |(index, (key, len_bytes)): (usize, (K, u64))| {
            let key = checked_key(index, key.as_ref())?;
            if len_bytes > i64::MAX as u64 {
                return Err(error!(InvalidArgument, "a size of {len_bytes} bytes overflows").for_key(&key));
            }
            Ok((key, len_bytes))
        };
        let (keys, sizes): (_, Vec<_>) = batch.into_iter().enumerate().map(checked).collect::<Result<_>>()?;
        self.shared()?.start(Verb::Put, keys, |peer, cx, op, keys| {
            peer.store.start(cx, op, Put::of_sizes(keys, sizes, wait))
        })
    }

    /// Like [`put`](Self::put), but a row-major view of exactly one uncommitted slot is stored in place.
    ///
    /// Once its key has ended, a write changes only the slot's tensor, which keeps the value pinned while
    /// it lives. A slot of up to 64 KiB is a buffer that this copies into the room that it has reserved.
    pub fn commit<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &PutOptions,
    ) -> Result<Arc<Receipt>> {
        self.commit_async(batch, options)?.result()
    }

    /// Starts [`commit`](Self::commit).
    pub fn commit_async<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &PutOptions,
    ) -> Result<Op> {
        self.store(batch, options, true)
    }

    fn store<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &PutOptions,
        in_place: bool,
    ) -> Result<Op> {
        options.check()?;
        let (keys, views) = checked_batch(batch, check_source)?;
        self.shared()?.start(Verb::Put, keys, |peer, cx, op, keys| {
            peer.store.start(cx, op, Put::of_views(keys, views, options, in_place))
        })
    }

    /// Like [`put_async`](Self::put_async) for whole tensors, but the keys do not change before
    /// [`commit_pending`](Self::commit_pending). Until then the values end with this peer's lease.
    /// The command replaces a checkpoint with these two, which are not public API.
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

    /// Like [`get`](Self::get), but a whole value in this machine's store comes in place, read-only.
    ///
    /// It stays valid and unchanged until it and its views are dropped, even after it is replaced or
    /// deleted, or this peer has closed.
    pub fn pin<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        options: &FetchOptions,
    ) -> Result<Vec<Tensor>> {
        self.pin_async(keys, options)?.tensors()
    }

    /// Starts [`pin`](Self::pin). The values are in [`KeyReceipt::tensor`](super::KeyReceipt::tensor).
    pub fn pin_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        options: &FetchOptions,
    ) -> Result<Op> {
        let options = options.check()?;
        ensure!(!options.relay, InvalidArgument, "a pin makes no copy, and so cannot relay");
        ensure!(
            options.source.is_none(),
            InvalidArgument,
            "a pin is for stored values, and so takes no source"
        );
        let is_host = options.device.is_host();
        ensure!(is_host, InvalidArgument, "the store is host memory; use get for a copy on a device");
        self.start_fetch(checked_keys(keys)?, Destination::InPlace, options)
    }
}
