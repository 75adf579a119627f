//! Asks a fetch's `source` for its keys in place of the directory, and follows the skips that are left with a source.

use rustc_hash::FxHashMap;

use super::fetch::Fetch;
use crate::engine::Context;
use crate::error::Error;
use crate::id::{OpId, PeerId, ReadId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::View;
use crate::progress::Outcome;
use crate::transfer::{OP_READS_MAX, ReadSink, pieces_in_read};
use crate::wire::direct::DirectRequest;
use crate::wire::directory::{Answer, Contact};
use crate::wire::message::ToOwner;

/// The keys that the source's offer table or its permits answer, in order.
pub(super) fn look_up(cx: &mut Context, source: PeerId, fetch: &mut Fetch) -> Vec<Answer> {
    let (presumes, options) = (cx.reader.presumes(source), &fetch.options);
    let find = |(index, key): (u32, &mut super::FetchKey)| {
        let on_host = key.view.as_ref().map_or(options.device, View::device).is_host();
        let found = cx.reader.find(source, &key.key).filter(|_| on_host || !presumes)?;
        options.version.is_none_or(|version| version == found.version).then(|| {
            key.is_presumed = presumes;
            (index, Ok(found))
        })
    };
    (0..).zip(&mut fetch.keys).filter_map(find).collect()
}

/// Whether a read into it could start at once, in the order in which the owner would walk it unasked.
fn may_imply(view: &View) -> bool {
    view.device().is_host()
        && view.layout().memory_order().is_empty()
        && view.readiness().outcome() == Some(Ok(()))
}

/// Asks for keys, in messages that each make one read. The first few may imply their ask.
pub(super) fn resolve(cx: &mut Context, source: &Contact, op: OpId, fetch: &Fetch, mut indices: &[u32]) {
    let view = |index: &u32| fetch.keys[*index as usize].view.as_ref().filter(|_| !fetch.allocates);
    let size = |index: &u32| view(index).map_or(0, View::len_bytes);
    let (read_bytes, mut implied_left) =
        (cx.reader.read_bytes(source.peer, ReadSink::Fetch, indices.iter().map(size)), OP_READS_MAX);
    while !indices.is_empty() {
        let count = if implied_left > 0 {
            pieces_in_read(indices.iter().map(size), read_bytes)
        } else {
            MESSAGE_ITEMS_MAX
        };
        let keys = indices.split_off(..count.min(indices.len())).expect("they are there");
        let implies = implied_left > 0 && keys.iter().all(|index| view(index).is_some_and(may_imply));
        let implied = implies.then(|| cx.reader.imply(source.peer, keys.len())).flatten();
        implied_left = implied_left.saturating_sub(1);
        let wants = keys.iter().map(|&index| fetch.want(cx.now, index)).collect();
        cx.reader
            .request(source, DirectRequest::Resolve { op, readers: fetch.options.readers, implied, wants });
    }
}

/// Undoes an implied ask whose fetch has ended. It may have used up sends, whose owner waits for a word.
pub(super) fn abandon(
    cx: &mut Context,
    source: PeerId,
    op: OpId,
    read: ReadId,
    answers: &[Answer],
    cause: Error,
) {
    let sources = answers.iter().flat_map(|answer| &answer.1).flat_map(super::sends::sent_sources);
    let offers = sources.map(|source| source.offer).collect();
    cx.reader.tell(source, &ToOwner::Abandon { read });
    #[cfg(test)]
    if crate::testing::planted::Bug::ConfirmAbandoned.is_planted() {
        return cx.reader.tell(source, &ToOwner::Report { op, offers, result: Ok(()) });
    }
    cx.reader.tell(source, &ToOwner::Report { op, offers, result: Err(cause) });
}

/// The running skips that have a source, each with that.
#[derive(Default)]
pub(super) struct DirectSkips(FxHashMap<OpId, PeerId>);

impl DirectSkips {
    pub fn insert(&mut self, op: OpId, source: PeerId) {
        self.0.insert(op, source);
    }

    pub fn sources(&self) -> impl Iterator<Item = (OpId, PeerId)> {
        self.0.iter().map(|(&op, &source)| (op, source))
    }

    /// A source has answered for `count` keys from `first` on.
    pub fn end_keys(
        &mut self,
        cx: &mut Context,
        source: PeerId,
        op: OpId,
        first: u32,
        count: u32,
        failures: Vec<(u32, Error)>,
    ) {
        if self.0.get(&op) != Some(&source) {
            return;
        }
        let failed = failures.into_iter().map(|(index, error)| (index, Outcome::Failed(error)));
        let done = (first..first.saturating_add(count.min(MESSAGE_ITEMS_MAX as u32)))
            .map(|index| (index, Outcome::done(None)));
        failed.chain(done).for_each(|(index, outcome)| _ = cx.ops.end((op, index), outcome));
        if cx.ops.verb(op).is_none() {
            self.0.remove(&op);
        }
    }

    pub fn fail(&mut self, cx: &mut Context, op: OpId, error: &Error) {
        if self.0.remove(&op).is_some() {
            cx.ops.fail(op, error);
        }
    }
}
