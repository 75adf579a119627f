//! The answers that do not depend on who asks, for the index that a leader shares with the peers of its machine.
//!
//! Such a key's newest version is one whole offer that stays. Its answer is renewed when the key
//! changes or is asked for, and is to be in the index before any reply of that turn is sent.

use super::Directory;
use crate::wire::directory::{Contact, IndexChange, IndexEntry, WholeOffer};

impl Directory {
    pub fn poll_change(&mut self) -> Option<IndexChange> {
        if std::mem::take(&mut self.catalog.all_changed) {
            return Some(IndexChange::All);
        }
        if let Some(peer) = self.catalog.departed.pop() {
            return Some(IndexChange::Departed(peer));
        }
        let key = self.catalog.changed.pop()?;
        Some(match self.fixed_answer(&key) {
            Some((offer, owner)) => IndexChange::Answer(Box::new(IndexEntry { key, offer, owner })),
            None => IndexChange::NoAnswer(key),
        })
    }

    fn fixed_answer(&self, key: &str) -> Option<(WholeOffer, Contact)> {
        let entry = self.catalog.entries(key, None).next().filter(|_| !self.is_recovering())?;
        let [source] = &entry.sources[..] else { return None };
        let owner = self.members.get(&source.id.0).filter(|_| entry.is_complete(&self.catalog.away))?;
        let found = entry.found([source.locate(&entry.whole())].into(), false);
        Some((WholeOffer::of(&found)?, owner.contact.clone()))
    }
}
