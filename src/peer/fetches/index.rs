//! Answers that a reader on the leader's machine finds in the leader's index, without a message.
//!
//! The index is a cache, so whatever it lacks, and every retry, asks the directory. A fetch follows this peer's own
//! deletes and offers, which the index may not show yet, so it then asks too.

use super::fetch::{Fetch, FetchKey};
use crate::engine::Context;
use crate::id::PeerId;
use crate::layout::Footprint;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::View;
use crate::peer::offers::Offers;
use crate::wire::directory::{Answer, Contact, IndexEntry};
use crate::wire::transport::Transport;

/// All of a fetch of one small, whole key, if the index or its `source` and then its owner's offer table have it.
/// Returns its version.
pub(in crate::peer) fn fetch_without_op(
    cx: &mut Context,
    offers: &Offers,
    (key, view): (&str, &View),
    version: Option<u64>,
    source: Option<PeerId>,
) -> Option<(u64, Transport)> {
    if !view.device().is_host() || !view.is_writable() {
        return None;
    }
    let index = cx.session.index().filter(|_| source.is_none() && !cx.ops.awaits_leader());
    index.inspect(|index| index.warm(key));
    let Footprint { spec, region, open_ended } = view.layout().footprint();
    let target = view.layout().sg_list();
    let found = match source {
        Some(source) => cx.reader.find(source, key)?,
        None => index?.find(key).filter(|_| !offers.has_key(key))?,
    };
    let [source] = &found.sources[..] else { return None };
    let is_whole =
        spec == found.spec && region == source.region && region.extent == spec.shape && !open_ended;
    if !is_whole || version.is_some_and(|version| version != found.version) {
        return None;
    }
    // SAFETY: the view is held, and was just found to be writable host memory.
    unsafe { cx.reader.copy_offer(source.owner, source.offer, &target) }
        .map(|transport| (found.version, transport))
}

/// The keys that the index answers, in order, and their owners sorted by peer.
pub(super) fn look_up(cx: &Context, offers: &Offers, fetch: &Fetch) -> (Vec<Answer>, Vec<Contact>) {
    let Fetch { keys, options, .. } = fetch;
    let (mut answers, mut contacts) = (Vec::new(), Vec::new());
    if options.relay || cx.ops.awaits_leader() || keys.len() > MESSAGE_ITEMS_MAX {
        return (answers, contacts);
    }
    let Some(index) = cx.session.index() else { return (answers, contacts) };
    for (position, FetchKey { key, .. }) in (0..).zip(keys).filter(|(_, key)| !offers.has_key(&key.key)) {
        if let Some(IndexEntry { found, owner, .. }) = index.look_up(key)
            && options.version.is_none_or(|version| version == found.version)
        {
            answers.push((position, Ok(found)));
            contacts.push(owner);
        }
    }
    contacts.sort_unstable_by_key(|contact| contact.peer);
    contacts.dedup_by_key(|contact| contact.peer);
    (answers, contacts)
}
