//! The peers that have the arena mapped, and the slots and pins that each may still reach.
//!
//! A mapping outlives its link. With it the peer holds one end of a socket pair, the lifeline, which closes only when
//! it has unmapped the arena or has ended. Only then does the store take back what that peer did not release.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::EventFlags;

use crate::error::{Error, Result};
use crate::id::OfferId;
use crate::os::{Fd, Poller, socket};
use crate::transfer::LinkId;

struct Mapping {
    lifeline: Fd,
    uses: FxHashMap<OfferId, u32>,
    /// The slots among those that it has not committed.
    unfilled: FxHashSet<OfferId>,
}

#[derive(Default)]
pub(super) struct Mappings {
    by_link: FxHashMap<LinkId, Mapping>,
    /// By the token of the lifeline.
    lifelines: FxHashMap<u64, LinkId>,
}

impl Mappings {
    /// Returns the peer's end of the lifeline, unless the link has a mapping already.
    pub fn open(&mut self, link: LinkId, poller: &Poller) -> Result<Option<Arc<Fd>>> {
        if self.by_link.contains_key(&link) {
            return Ok(None);
        }
        let (lifeline, theirs) = socket::pair().map_err(|cause| Error::os("create a unix socket", cause))?;
        let token = poller.new_token();
        poller.add(&lifeline, token, EventFlags::RDHUP)?;
        self.lifelines.insert(token, link);
        let mapping = Mapping { lifeline, uses: FxHashMap::default(), unfilled: FxHashSet::default() };
        self.by_link.insert(link, mapping);
        Ok(Some(Arc::new(theirs)))
    }

    /// Hands one use of a value, or of a slot to fill, to an open mapping.
    pub fn add_use(&mut self, link: LinkId, id: OfferId, is_unfilled: bool) {
        let mapping = self.by_link.get_mut(&link).expect("it is open");
        *mapping.uses.entry(id).or_default() += 1;
        mapping.unfilled.extend(is_unfilled.then_some(id));
    }

    /// Hands one of a mapping's uses back to the caller, if it has one.
    pub fn take_use(&mut self, link: LinkId, id: OfferId) -> bool {
        let Some(mapping) = self.by_link.get_mut(&link) else { return false };
        let Some(uses) = mapping.uses.get_mut(&id) else { return false };
        *uses -= 1;
        if *uses == 0 {
            mapping.uses.remove(&id);
            mapping.unfilled.remove(&id);
        }
        true
    }

    /// False unless the mapping has this slot, and had not committed it.
    pub fn commit(&mut self, link: LinkId, slot: OfferId) -> bool {
        self.by_link.get_mut(&link).is_some_and(|mapping| mapping.unfilled.remove(&slot))
    }

    /// The link of the lifeline with this token, which is ready only once it has closed. It tells only once.
    pub fn take_lifeline(&mut self, token: u64) -> Option<LinkId> {
        self.lifelines.remove(&token)
    }

    /// Returns each use that the mapping still had.
    pub fn close(&mut self, link: LinkId, poller: &Poller) -> impl Iterator<Item = OfferId> + use<> {
        let mapping = self.by_link.remove(&link).inspect(|mapping| poller.remove(&mapping.lifeline));
        #[cfg(test)]
        let mapping = mapping.filter(|_| !crate::testing::planted::Bug::KeepDeadMapping.is_planted());
        let uses = mapping.into_iter().flat_map(|mapping| mapping.uses);
        uses.flat_map(|(id, uses)| std::iter::repeat_n(id, uses as usize))
    }
}
