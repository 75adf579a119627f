//! Answers that a reader on the leader's machine finds in the leader's index, without a message.
//!
//! The index is a cache, so whatever it lacks, and every retry, asks the directory. A fetch follows this peer's own
//! deletes and offers, which the index may not show yet, so it then asks too.

use super::fetch::{Fetch, FetchKey};
use crate::engine::Context;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::peer::offers::Offers;
use crate::wire::directory::{Answer, Contact};

/// The keys that the index answers, in order, and their owners sorted by peer.
pub(super) fn look_up(cx: &Context, offers: &Offers, fetch: &Fetch) -> (Vec<Answer>, Vec<Contact>) {
    let Fetch { keys, options, .. } = fetch;
    let (mut answers, mut contacts) = (Vec::new(), Vec::new());
    if options.relay || cx.ops.awaits_leader() || keys.len() > MESSAGE_ITEMS_MAX {
        return (answers, contacts);
    }
    let Some(index) = cx.session.index() else { return (answers, contacts) };
    for (position, FetchKey { key, .. }) in (0..).zip(keys).filter(|(_, key)| !offers.has_key(&key.key)) {
        if let Some(offer) = index.find(key)
            && options.version.is_none_or(|version| version == offer.version)
        {
            if let Err(place) = contacts.binary_search_by_key(&offer.owner, |known: &Contact| known.peer) {
                let Some(contact) = index.contact(offer.owner) else { continue };
                contacts.insert(place, contact);
            }
            answers.push((position, Ok(offer.into())));
        }
    }
    (answers, contacts)
}
