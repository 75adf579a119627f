//! The answers that do not depend on who asks, for a node to show to the peers of its machine.
//!
//! Such a key's newest version is one whole offer that stays. Its answer is renewed when the key
//! changes or is asked for, and is to be shown before any reply of that turn is sent.

use super::Directory;
use crate::wire::directory::{Change, Contact, Found, Indexed};

impl Directory {
    pub fn poll_change(&mut self) -> Option<Change> {
        if std::mem::take(&mut self.catalog.all_changed) {
            return Some(Change::All);
        }
        let key = self.catalog.changed.pop()?;
        Some(match self.indexed(&key) {
            Some((found, owner)) => Change::Answer(Box::new(Indexed { key, found, owner })),
            None => Change::NoAnswer(key),
        })
    }

    fn indexed(&self, key: &str) -> Option<(Found, Contact)> {
        let entry = self.catalog.entries(key, None).next().filter(|_| !self.is_mustering())?;
        let [source] = &entry.sources[..] else { return None };
        let owner = self.members.get(&source.id.0).filter(|_| entry.is_complete(&self.catalog.away))?;
        let found = Found {
            version: entry.version,
            epoch: entry.epoch,
            spec: entry.spec.clone(),
            sources: [source.locate(&entry.whole())].into(),
            spread: false,
        };
        (!source.traits.sent).then(|| (found, owner.contact.clone()))
    }
}
