//! Deletes and replacements, from unlisting their sources until no later leader could list those again.
//!
//! A removal is answered once each of its owners has confirmed it, or else is past its promise and has a
//! tombstone in the journal, or has proved dead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Directory;
use super::catalog::SourceId;
use super::confirmations::Owed;
use crate::error::error;
use crate::id::{Key, OfferId, PeerId};
use crate::layout::Footprint;
use crate::wire::directory::{Keys, Listing, ListingReason, Reply, Tombstone};

/// A source that has been unlisted, with what its tombstone would say.
#[derive(Debug)]
struct Revoked {
    source: SourceId,
    key: Key,
    version: Option<u64>,
    shard: Option<Box<Footprint>>,
}

/// What one request removes.
#[derive(Debug, Default)]
pub(super) struct Removal {
    /// Owners that need not confirm: the request succeeds only with an answer that they read later.
    informed: SmallVec<[PeerId; 2]>,
    /// Stores that have to confirm all that they were told before, even if they lose nothing.
    /// Each group has the copies of a new value. The request fails if all of one group are lost first.
    pub fenced: BTreeSet<BTreeSet<PeerId>>,
    /// The fenced stores that were lost.
    lost: BTreeSet<PeerId>,
    /// The keys that count against the asker's limit.
    keys: usize,
    revoked: Vec<Revoked>,
    pub needs_journal: bool,
}

/// A removal whose owners have been told, and whose answer waits for them or for the journal.
#[derive(Debug)]
struct PendingRevocation {
    removal: Removal,
    answer: Option<(PeerId, Reply)>,
    stamp: u64,
    owed: Owed,
}

#[derive(Debug, Default)]
pub(super) struct Removals {
    open: BTreeMap<u64, PendingRevocation>,
    /// The sources of the open removals. They may still grant or return, so a later removal must not overtake them.
    unconfirmed: FxHashMap<Key, SmallVec<[SourceId; 1]>>,
    /// Removals that wait only for a write of the journal: that write's serial, and their id.
    journaled: VecDeque<(u64, u64)>,
}

impl Removal {
    pub fn by(informed: impl IntoIterator<Item = PeerId>) -> Self {
        Self { informed: informed.into_iter().collect(), ..Self::default() }
    }

    fn lose(&mut self, owner: PeerId) {
        if !self.fenced.is_empty() {
            self.lost.insert(owner);
        }
    }
}

impl Removals {
    fn unconfirmed_of(&self, key: &str) -> impl Iterator<Item = SourceId> + use<> {
        let sources = (!self.unconfirmed.is_empty()).then(|| self.unconfirmed.get(key).cloned());
        sources.flatten().into_iter().flatten()
    }
}

impl Directory {
    pub(super) fn delete(&mut self, asker: PeerId, keys: &Keys) {
        let mut removal = Removal { keys: keys.keys.len(), ..Removal::default() };
        keys.keys.iter().for_each(|key| self.delete_key(key, keys.version, &mut removal));
        self.conclude(removal, Some((asker, keys.finished(Vec::new()))));
    }

    pub(super) fn delete_key(&mut self, key: &str, version: Option<u64>, removal: &mut Removal) {
        let listed = self.catalog.entries(key, version).flat_map(|entry| &entry.sources);
        let mut sources: SmallVec<[_; 2]> = listed.map(|source| source.id).collect();
        sources.iter().for_each(|&source| self.unlist(source));
        sources.extend(self.removals.unconfirmed_of(key));
        let revoked = |source| Revoked { source, key: key.into(), version, shard: None };
        removal.revoked.extend(sources.into_iter().map(revoked));
        self.tombstone_for_unseen(removal, |stamp| Tombstone::new(key, version, None, None, stamp));
    }

    /// An offer has been listed, and has taken the place of these sources.
    pub(super) fn displace(&mut self, listing: &Listing, mut sources: Vec<SourceId>, removal: &mut Removal) {
        let (key, version) = (&listing.key, Some(listing.version));
        let shard = listing.flags.shard.then_some(&listing.footprint);
        if listing.reason == ListingReason::Replacing || !sources.is_empty() {
            sources.extend(self.removals.unconfirmed_of(key));
        }
        for source @ (holder, offer) in sources {
            if removal.informed.contains(&holder) || self.cluster.is_own_store(holder) {
                self.reply(holder, Reply::revoke(vec![offer]));
            } else {
                let shard = shard.cloned().map(Box::new);
                removal.revoked.push(Revoked { source, key: Key::clone(key), version, shard });
            }
        }
        // Any other new offer takes the place of one whose owner is away.
        if matches!(listing.reason, ListingReason::New | ListingReason::Replacing) && !listing.flags.replica {
            self.tombstone_for_unseen(removal, |stamp| Tombstone::new(key, version, shard, None, stamp));
        }
    }

    /// Tells the owners, and gives the answer when the removal is for good.
    pub(super) fn conclude(&mut self, mut removal: Removal, answer: Option<(PeerId, Reply)>) {
        if removal.revoked.is_empty() && removal.fenced.is_empty() && !removal.needs_journal {
            return self.outbox.extend(answer);
        }
        let (id, stamp) = (self.confirmations.next_id(), self.catalog.next_stamp());
        let mut by_owner: BTreeMap<_, BTreeSet<OfferId>> =
            removal.fenced.iter().flatten().map(|&owner| (owner, BTreeSet::new())).collect();
        for Revoked { source, key, .. } in &removal.revoked {
            by_owner.entry(source.0).or_default().insert(source.1);
            let unconfirmed = self.removals.unconfirmed.entry(Key::clone(key)).or_default();
            if !unconfirmed.contains(source) {
                unconfirmed.push(*source);
            }
        }
        let mut owed = Owed::default();
        for (owner, offers) in by_owner {
            let may_grant = self.members.contains_key(&owner) && !self.catalog.away.contains(&owner);
            let is_awaited = may_grant || self.absences.has_promise(owner);
            if !is_awaited {
                removal.lose(owner);
            }
            let revoke = |confirm_id, offers| Reply::Revoke { confirm_id, offers };
            self.tell_owner(owner, offers, is_awaited.then_some(id), &mut owed, revoke);
        }
        self.tombstone_revoked(&mut removal, stamp, |owner| !owed.0.contains_key(&owner));
        #[cfg(test)]
        if crate::testing::planted::Bug::UnconfirmedDelete.is_planted() && removal.keys > 0 {
            (owed, removal.needs_journal) = (Owed::default(), false);
        }
        if let Some((asker, _)) = answer {
            self.confirmations.count_in(asker, removal.keys);
        }
        self.removals.open.insert(id, PendingRevocation { removal, answer, stamp, owed });
        self.review_removal(id);
    }

    fn tombstone_revoked(&mut self, removal: &mut Removal, stamp: u64, has_missed: impl Fn(PeerId) -> bool) {
        for Revoked { source: (owner, _), key, version, shard } in &removal.revoked {
            if has_missed(*owner) {
                if self.is_recoverable() && stamp > self.journal.header.horizon {
                    self.add_tombstone(Tombstone::new(key, *version, shard.as_deref(), Some(*owner), stamp));
                }
                // A dead owner's tombstone is only for the case that a firewall made it look so.
                removal.needs_journal |= !self.members.get(owner).is_some_and(|member| member.is_dead);
            }
        }
    }

    pub(super) fn confirm_removal(&mut self, owner: PeerId, id: u64) {
        let Some(open) = self.removals.open.get_mut(&id) else { return };
        if open.owed.confirm(owner) {
            self.review_removal(id);
        }
    }

    /// The removals up to `last` stop waiting for an owner, which gets tombstones instead.
    pub(super) fn go_on_without(&mut self, owner: PeerId, last: u64) {
        let owing = self.removals.open.extract_if(..=last, |_, open| open.owed.0.remove(&owner).is_some());
        for (id, mut open) in owing.collect::<Vec<_>>() {
            self.tombstone_revoked(&mut open.removal, open.stamp, |other| other == owner);
            if self.catalog.away.contains(&owner) {
                open.removal.lose(owner);
            }
            self.removals.open.insert(id, open);
            self.review_removal(id);
        }
    }

    fn review_removal(&mut self, id: u64) {
        let Some(open) = self.removals.open.get(&id).filter(|open| open.owed.0.is_empty()) else { return };
        match open.removal.needs_journal {
            true => self.removals.journaled.push_back((self.journal.due(), id)),
            false => self.finish_removal(id),
        }
    }

    /// Ends each turn: answers the removals whose tombstones every carrier has.
    pub(super) fn finish_journaled(&mut self) {
        while let Some((_, id)) =
            self.removals.journaled.pop_front_if(|next| next.0 <= self.journal.carried())
        {
            self.finish_removal(id);
        }
    }

    fn finish_removal(&mut self, id: u64) {
        let Some(open) = self.removals.open.remove(&id) else { return };
        let PendingRevocation { removal, mut answer, .. } = open;
        let lost_group = removal.fenced.iter().find(|group| group.is_subset(&removal.lost));
        if let Some((_, Reply::Finished { failures, .. })) = &mut answer
            && let Some(store) = lost_group.and_then(BTreeSet::first)
        {
            let error = error!(
                Unavailable,
                "the store {store} was lost during the commit; the old values are gone, and the new may be: put them again"
            );
            failures.push((0, error));
        }
        for Revoked { source, key, .. } in &removal.revoked {
            let Some(sources) = self.removals.unconfirmed.get_mut(key) else { continue };
            sources.retain(|other| other != source);
            if sources.is_empty() {
                self.removals.unconfirmed.remove(key);
            }
        }
        if let Some((asker, reply)) = answer {
            self.confirmations.count_out(asker, removal.keys);
            self.reply(asker, reply);
        }
    }
}
