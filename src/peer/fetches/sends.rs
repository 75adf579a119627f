//! What a reader owes the senders of a key when that key ends, and its skips.
//!
//! Each sender that it asked gets a report. If the key was sent in shards or replicas, the reader
//! also counts as having skipped those that it did not need: through the directory, or for unlisted ones at their sender.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::engine::Context;
use crate::error::{Error, Result, ensure};
use crate::id::{Key, OfferId, OpId, PeerId};
use crate::limits::{MESSAGE_ITEMS_MAX, REMEMBERED_MAX};
use crate::peer::options::ReadOptions;
use crate::wire::direct::DirectRequest;
use crate::wire::directory::{Consumer, Found, KeyList, Keys, Located, Request};
use crate::wire::message::ToOwner;

/// The senders of one key that a reader remembers.
const SENDERS_MAX: usize = 64;

/// What is owed for one key of a fetch.
#[derive(Debug, Default)]
pub(super) struct SendReport {
    /// Positions of the batch with this key that have not ended. They count as one reader.
    open: u32,
    /// The sends that were asked for, with their versions.
    asked: Vec<(PeerId, u64, OfferId)>,
    /// The sends of the attempts that succeeded, and the versions that these got.
    read: Vec<Located>,
    landed: Vec<u64>,
    version: u64,
    spread: bool,
    failure: Option<Error>,
}

impl SendReport {
    /// What the senders of a version are told. One may have passed its check in an attempt that then failed.
    fn result(&self, version: u64) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let has_landed = self.landed.contains(&version);
        ensure!(has_landed, NotFound, "it could not get all of this version, and read another");
        Ok(())
    }

    /// What the key has read from sends is remembered in `recent`.
    pub fn send(
        mut self,
        cx: &mut Context,
        op: OpId,
        key: &Key,
        options: &ReadOptions,
        recent: &mut RecentSends,
    ) {
        self.asked.sort_unstable();
        self.asked.dedup();
        for sources in self.asked.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (owner, version, _) = sources[0];
            let offers = sources.iter().map(|source| source.2).collect();
            cx.reader.tell(owner, &ToOwner::Report { op, offers, result: self.result(version) });
        }
        let Self { mut read, version, spread, failure, .. } = self;
        if failure.is_some() || read.is_empty() {
            return;
        }
        read.sort_unstable_by_key(|source| (source.owner, source.offer));
        read.dedup_by_key(|source| (source.owner, source.offer));
        recent.insert(key, version, read.iter().map(|source| source.owner));
        if options.readers == 1 {
            for &Located { owner, offer, .. } in read.iter().filter(|source| !source.flags.unlisted) {
                cx.session.push(Request::Spent { owner, offer });
            }
        }
        if spread {
            let id = cx.ops.spare_id();
            let keys = Keys { op: id, first: 0, keys: KeyList::from_iter([key]), version: Some(version) };
            let consumer = Consumer { reader: cx.connector.peer(), op: Some(op), readers: options.readers };
            let wait = options.wait;
            match read.iter().find(|source| source.flags.unlisted).map(|source| source.owner) {
                Some(source) => {
                    cx.reader.follow_up(source, DirectRequest::Skip { keys, consumer, read, wait })
                }
                None => {
                    let skip = Request::Skip { keys, consumer, read, wait, patience: Duration::ZERO };
                    cx.session.push_until_answered(id, skip);
                }
            }
        }
    }
}

/// The reports of one fetch; empty until it meets a `send`.
#[derive(Debug, Default)]
pub(super) struct SendReports(FxHashMap<Key, SendReport>);

impl SendReports {
    /// `open` are the keys of the fetch that have not ended, this one included.
    pub fn add<'a>(&mut self, key: &Key, found: &Found, open: impl Iterator<Item = &'a Key>) {
        if self.0.is_empty() {
            open.for_each(|key| self.0.entry(Key::clone(key)).or_default().open += 1);
        }
        let Some(report) = self.0.get_mut(key) else { return };
        report.asked.extend(sent_sources(found).map(|source| (source.owner, found.version, source.offer)));
        (report.version, report.spread) = (found.version, report.spread || found.spread);
    }

    /// One position has ended, having read a version from these sends. Returns the key's report if that is due.
    pub fn end(&mut self, key: &Key, result: Result<(u64, Vec<Located>)>) -> Option<SendReport> {
        let report = self.0.get_mut(key)?;
        report.open -= 1;
        match result {
            Ok((version, read)) => {
                report.read.extend(read);
                report.landed.push(version);
            }
            Err(error) => _ = report.failure.get_or_insert(error),
        }
        if report.open > 0 {
            return None;
        }
        self.0.remove(key).filter(|report| !report.asked.is_empty())
    }
}

pub(super) fn sent_sources(found: &Found) -> impl Iterator<Item = &Located> {
    found.sources.iter().filter(|source| source.flags.sent)
}

/// The last sends that this peer has read, by the hashes of their keys.
#[derive(Debug, Default)]
pub(super) struct RecentSends {
    reads: FxHashMap<u64, RecentSend>,
    order: VecDeque<u64>,
}

#[derive(Debug, Default)]
struct RecentSend {
    version: u64,
    /// Oldest first.
    senders: SmallVec<[PeerId; 2]>,
}

impl RecentSends {
    fn insert(&mut self, key: &str, version: u64, senders: impl Iterator<Item = PeerId>) {
        let hash = FxBuildHasher.hash_one(key);
        let read = self.reads.entry(hash).or_insert_with(|| {
            self.order.push_back(hash);
            RecentSend::default()
        });
        if read.version != version {
            *read = RecentSend { version, ..RecentSend::default() };
        }
        for sender in senders {
            if !read.senders.contains(&sender) {
                read.senders.push(sender);
            }
        }
        read.senders.drain(..read.senders.len().saturating_sub(SENDERS_MAX));
        if self.order.len() > REMEMBERED_MAX {
            self.order.pop_front().map(|oldest| self.reads.remove(&oldest));
        }
    }

    /// A skip that names its source is about that sender alone.
    fn contains(&self, key: &str, ReadOptions { version, source, .. }: &ReadOptions) -> bool {
        self.reads.get(&FxBuildHasher.hash_one(key)).is_some_and(|read| {
            version.is_none_or(|named| named == read.version)
                && source.as_ref().is_none_or(|source| read.senders.contains(&source.peer))
        })
    }

    pub fn skip(&self, cx: &mut Context, op: OpId, keys: &[Key], options: &ReadOptions) {
        let consumer = Consumer { reader: cx.connector.peer(), op: None, readers: options.readers };
        let (version, patience, mut first) = (options.version, cx.connector.stall_timeout, 0);
        // Left on record, the skip of a key just read would take the next `send` of that name.
        let wait_for = |key: &Key| if self.contains(key, options) { Duration::ZERO } else { options.wait };
        let runs = keys.chunk_by(|a, b| wait_for(a) == wait_for(b));
        for run in runs.flat_map(|run| run.chunks(MESSAGE_ITEMS_MAX)) {
            let (keys, wait) = (Keys { op, first, keys: run.iter().collect(), version }, wait_for(&run[0]));
            match &options.source {
                Some(source) => {
                    cx.reader.request(source, DirectRequest::Skip { keys, consumer, read: Vec::new(), wait })
                }
                None => cx.session.push(Request::Skip { keys, consumer, read: Vec::new(), wait, patience }),
            }
            first += run.len() as u32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::layout::{DType, Region, Spec};
    use crate::wire::directory::OfferFlags;

    fn found(version: u64) -> Found {
        let spec = Spec { dtype: DType::U8, shape: [8][..].into(), raw: false };
        let flags = OfferFlags { sent: true, ..OfferFlags::default() };
        let source =
            Located { owner: PeerId(1), offer: OfferId(version), region: Region::whole(&spec.shape), flags };
        Found { version, epoch: 0, spec, sources: [source].into(), spread: true }
    }

    #[test]
    fn the_sender_of_a_version_that_its_reader_gave_up_is_told_of_a_failure() {
        let (mut reports, key) = (SendReports::default(), Key::from("k"));
        [5, 6].into_iter().for_each(|version| reports.add(&key, &found(version), [&key].into_iter()));
        let report = reports.end(&key, Ok((6, found(6).sources.into_vec()))).unwrap();
        assert_eq!(report.result(5).unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(report.result(6), Ok(()));
    }
}
