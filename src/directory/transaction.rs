//! Puts of many keys that take effect together, or not at all.
//!
//! Their writer first stores them as pending values: ordinary ones, under a prefix of its own. A commit
//! moves them all to their keys in one turn. Whatever is still pending ends with its writer's lease.
//!
//! A pending value gets no stamp. So its first stamp tells a store that it has been committed.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::catalog::Source;
use super::{Directory, Removal};
use crate::error::{Result, ensure};
use crate::id::{Key, OfferId, PeerId};
use crate::layout::Footprint;
use crate::limits::BATCH_KEYS_MAX;
use crate::wire::directory::{
    Commit, Listing, ListingReason, Reply, Tombstone, pending_prefix, split_pending,
};

/// A pending key: each of its copies, as its store would announce it under the real key.
type Copies = Vec<(PeerId, Listing)>;

impl Directory {
    /// A store may announce a pending value after its writer has gone.
    pub(super) fn check_pending(&self, key: &str) -> Result<()> {
        let is_orphan = split_pending(key).is_some_and(|(writer, _)| !self.has_lease(writer));
        ensure!(!is_orphan, Unavailable, "its writer has lost the leader");
        Ok(())
    }

    pub(super) fn is_pending(&self, store: PeerId, offer: OfferId) -> bool {
        self.catalog.key_of((store, offer)).is_some_and(|key| split_pending(key).is_some())
    }

    /// Ends the values that a writer has not committed.
    pub(super) fn roll_back(&mut self, writer: PeerId) {
        for key in self.catalog.keys_under(&pending_prefix(writer)) {
            let sources = self.catalog.entries(&key, None).flat_map(|entry| &entry.sources);
            for (store, offer) in Vec::from_iter(sources.map(|source| source.id)) {
                self.unlist((store, offer));
                self.reply(store, Reply::revoke(vec![offer]));
            }
        }
    }

    /// A store that has lost its connection may have missed a commit.
    pub(super) fn repeat_stamps(&mut self, store: PeerId, offers: impl Iterator<Item = OfferId>) {
        if !self.is_recoverable() || !self.cluster.outlives_leader(store) {
            return;
        }
        let stamp = |offer| Some((offer, self.catalog.find((store, offer))?.1.stamp));
        let stamps: Vec<_> =
            offers.filter(|&offer| !self.is_pending(store, offer)).filter_map(stamp).collect();
        if !stamps.is_empty() {
            self.reply(store, Reply::Stamped { stamps });
        }
    }

    pub(super) fn commit(&mut self, writer: PeerId, commit: &Commit) {
        let mut removal = Removal::default();
        let outcome =
            self.prepare(writer, commit).and_then(|pending| self.apply(pending, commit, &mut removal));
        let failures = outcome.err().map(|error| (0, error)).into_iter().collect();
        let answer = Reply::Finished { op: commit.op, first: 0, count: 1, failures };
        self.conclude(removal, Some((writer, answer)));
    }

    /// Checks everything, and changes nothing.
    fn prepare(&mut self, writer: PeerId, commit: &Commit) -> Result<Vec<Copies>> {
        let (prefix, version, mut pending) = (pending_prefix(writer), commit.version, Vec::new());
        for pending_key in self.catalog.keys_under(&prefix) {
            let Some(entry) = self.catalog.complete_entry(&pending_key, Some(version)) else { continue };
            let key = Key::from(&pending_key[prefix.len()..]);
            let is_free = commit.replace || self.catalog.complete_entry(&key, Some(version)).is_none();
            ensure!(is_free, AlreadyExists, "{key:?} exists at version {version}");
            let stored = entry.sources.iter().filter(|source| source.flags.stored && !source.flags.shard);
            let copies = Copies::from_iter(stored.map(|&Source { id: (store, offer), flags, .. }| {
                let (footprint, meta) = (Footprint::whole(&entry.spec), entry.meta().to_vec());
                let reason = ListingReason::Replacing;
                (store, Listing { offer, key: Key::clone(&key), version, footprint, flags, meta, reason })
            }));
            pending.extend((!copies.is_empty()).then_some(copies));
        }
        let (left, count) = (pending.len(), commit.count);
        ensure!(
            left == count,
            NotFound,
            "{left} of {count} keys are left; the others were evicted or deleted, have expired, or went with a lease"
        );
        Ok(pending)
    }

    fn apply(&mut self, pending: Vec<Copies>, commit: &Commit, removal: &mut Removal) -> Result<()> {
        self.delete_obsolete(commit, &pending.iter().map(|copies| &*copies[0].1.key).collect(), removal);
        let mut results = BTreeMap::<_, Vec<_>>::new();
        for copies in pending {
            removal.fenced.insert(copies.iter().map(|copy| copy.0).collect());
            let mut reason = ListingReason::Replacing;
            for (store, listing) in copies {
                self.unlist((store, listing.offer));
                let stamp = self.list(store, &Listing { reason, ..listing }, removal)?;
                results.entry(store).or_default().push((listing.offer, Ok(stamp)));
                reason = ListingReason::Kept(stamp);
            }
        }
        // A store whose connection breaks in between must have taken on the new values before it drops the old.
        for (store, results) in results {
            for results in results.chunks(BATCH_KEYS_MAX) {
                let answer = self.answer_listings(store, results.to_vec());
                self.reply(store, answer);
            }
        }
        Ok(())
    }

    fn delete_obsolete(&mut self, commit: &Commit, replaced: &FxHashSet<&str>, removal: &mut Removal) {
        let (version, meta) = (Some(commit.version), &commit.obsolete_meta);
        for prefix in &commit.obsolete_prefixes {
            self.tombstone_for_unseen(removal, |stamp| Tombstone::under(prefix, meta, commit.version, stamp));
            for key in self.catalog.keys_under(prefix) {
                if self.catalog.entries(&key, version).any(|entry| entry.meta().starts_with(meta))
                    && !replaced.contains(&*key)
                    && split_pending(&key).is_none()
                {
                    self.delete_key(&key, version, removal);
                }
            }
        }
    }
}
