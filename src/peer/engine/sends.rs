//! What a reader owes the senders of a key when that key ends.
//!
//! Each sender that it asked gets a report. If the key was sent in shards or replicas, the reader
//! also counts, through the directory, as having skipped those that it did not need.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Engine;
use crate::error::{Error, Result, ensure};
use crate::id::{Key, OfferId, OpId, PeerId};
use crate::wire::directory::{Consumer, Found, KeyList, Keys, Located, Request};
use crate::wire::message::ToOwner;

/// Sends that a peer remembers having read, and skips that it keeps until the directory answers.
const REMEMBERED_MAX: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Claim {
    /// Positions of the batch with this key that have not ended. They count as one reader.
    open: u32,
    /// With their versions.
    asked: Vec<(PeerId, u64, OfferId)>,
    /// Those of the attempts that succeeded, and the versions that these got.
    read: Vec<Located>,
    landed: Vec<u64>,
    version: u64,
    spread: bool,
    failure: Option<Error>,
}

impl Claim {
    /// What the senders of a version are told. One may have passed its check in an attempt that then failed.
    fn report(&self, version: u64) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        ensure!(
            self.landed.contains(&version),
            NotFound,
            "it could not get all of this version, and read another"
        );
        Ok(())
    }
}

/// The claims of one fetch; empty until it meets a `send`.
#[derive(Debug, Default)]
pub(super) struct Claims(FxHashMap<Key, Claim>);

impl Claims {
    /// `open` are the keys of the fetch that have not ended, this one included.
    pub fn add<'a>(&mut self, key: &Key, found: &Found, open: impl Iterator<Item = &'a Key>) {
        if self.0.is_empty() {
            open.for_each(|key| self.0.entry(Key::clone(key)).or_default().open += 1);
        }
        let Some(claim) = self.0.get_mut(key) else { return };
        claim.asked.extend(sent_sources(found).map(|source| (source.owner, found.version, source.offer)));
        (claim.version, claim.spread) = (found.version, claim.spread || found.spread);
    }

    /// One position has ended, having read a version from these sends. Returns the claim if it was the last
    /// of a key that has one.
    pub fn end(&mut self, key: &Key, result: Result<(u64, Vec<Located>)>) -> Option<Claim> {
        let claim = self.0.get_mut(key)?;
        claim.open -= 1;
        match result {
            Ok((version, read)) => {
                claim.read.extend(read);
                claim.landed.push(version);
            }
            Err(error) => _ = claim.failure.get_or_insert(error),
        }
        if claim.open > 0 {
            return None;
        }
        self.0.remove(key).filter(|claim| !claim.asked.is_empty())
    }
}

pub(super) fn sent_sources(found: &Found) -> impl Iterator<Item = &Located> {
    found.sources.iter().filter(|source| source.flags.sent)
}

/// The last sends that this peer has read, as hashes of their keys, with their versions.
#[derive(Debug, Default)]
pub(super) struct RecentlyRead {
    versions: FxHashMap<u64, u64>,
    order: VecDeque<u64>,
    /// The skips that go with them, until they are answered. Nobody waits for these, so none can be told of a loss.
    unconfirmed: BTreeMap<OpId, Request>,
}

impl RecentlyRead {
    pub fn confirm(&mut self, skip: OpId) {
        self.unconfirmed.remove(&skip);
    }

    fn insert(&mut self, key: &str, version: u64) {
        let hash = FxBuildHasher.hash_one(key);
        if self.versions.insert(hash, version).is_none() {
            self.order.push_back(hash);
        }
        if self.order.len() > REMEMBERED_MAX {
            self.order.pop_front().map(|oldest| self.versions.remove(&oldest));
        }
    }

    pub fn contains(&self, key: &str, version: Option<u64>) -> bool {
        self.versions
            .get(&FxBuildHasher.hash_one(key))
            .is_some_and(|&read| version.is_none_or(|named| named == read))
    }
}

impl Engine {
    pub(super) fn settle_claim(
        &mut self,
        op: OpId,
        key: &Key,
        mut claim: Claim,
        readers: u32,
        wait: Duration,
    ) {
        claim.asked.sort_unstable();
        claim.asked.dedup();
        for sources in claim.asked.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (offers, result) =
                (sources.iter().map(|source| source.2).collect(), claim.report(sources[0].1));
            self.tell(sources[0].0, &ToOwner::Report { op, offers, result });
        }
        let Claim { mut read, version, spread, failure, .. } = claim;
        if failure.is_some() || read.is_empty() {
            return;
        }
        read.sort_unstable_by_key(|source| (source.owner, source.offer));
        read.dedup_by_key(|source| (source.owner, source.offer));
        self.recently_read.insert(key, version);
        if readers == 1 {
            read.iter().for_each(|source| {
                self.session.push(Request::Spent { owner: source.owner, offer: source.offer })
            });
        }
        if spread {
            let id = self.ops.spare_id();
            let keys = Keys { op: id, first: 0, keys: KeyList::from_iter([key]), version: Some(version) };
            let consumer = Consumer { reader: self.setup.peer(), op: Some(op), readers };
            let skip = Request::Skip { keys, consumer, read, wait, patience: Duration::ZERO };
            let unconfirmed = &mut self.recently_read.unconfirmed;
            if unconfirmed.len() == REMEMBERED_MAX {
                unconfirmed.pop_first();
            }
            unconfirmed.insert(id, skip.clone());
            self.session.push(skip);
        }
    }

    /// For a new connection to the leader.
    pub(super) fn repeat_skips(&mut self) {
        self.recently_read.unconfirmed.values().for_each(|skip| self.session.push(skip.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::layout::{DType, Region, Spec};
    use crate::wire::directory::OfferFlags;

    fn found(version: u64) -> Found {
        let (spec, flags) = (
            Spec { dtype: DType::U8, shape: [8][..].into(), raw: false },
            OfferFlags { sent: true, ..OfferFlags::default() },
        );
        let source =
            Located { owner: PeerId(1), offer: OfferId(version), region: Region::whole(&spec.shape), flags };
        Found { version, epoch: 0, spec, sources: [source].into(), spread: true }
    }

    #[test]
    fn the_sender_of_a_version_that_its_reader_gave_up_is_told_of_a_failure() {
        let (mut claims, key) = (Claims::default(), Key::from("k"));
        [5, 6].into_iter().for_each(|version| claims.add(&key, &found(version), [&key].into_iter()));
        let claim = claims.end(&key, Ok((6, found(6).sources.into_vec()))).unwrap();
        assert_eq!(claim.report(5).unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(claim.report(6), Ok(()));
    }
}
