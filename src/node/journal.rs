//! The journal of deletions as an election sees it: numbered entries of bytes, to store for the next leader.

use std::sync::Weak;
use std::sync::mpsc::Receiver;

use super::leader::Leader;
use crate::wire::PROTOCOL_VERSION;
use crate::wire::directory::{JournalCopy, JournalPage};

/// An entry takes no further page once it has this much. A page has at most 512 KiB.
const ENTRY_BYTES: usize = 128 << 10;

/// What a leader has its election store; see [`Node::lead_with_journal`](super::Node::lead_with_journal).
#[derive(Debug)]
pub struct Journal {
    pub(super) leader: Weak<Leader>,
    pub(super) pages: Receiver<JournalPage>,
}

/// One piece of a [`Journal`]. It holds hashes of keys, and no key.
#[derive(Debug)]
#[non_exhaustive]
pub struct JournalEntry {
    /// Counts from 0 in each term.
    pub number: u64,
    /// Less than 1 MiB.
    pub bytes: Vec<u8>,
    /// Once this entry is stored, those of earlier terms and those before this number may go.
    pub keep_from: Option<u64>,
}

impl Journal {
    /// Gives each entry to `store`, until the term ends. Deletes may wait for it, so run it on a thread of its own.
    ///
    /// `store` says whether the entry is safe for the next leader, and else gets it again at once. It must
    /// store nothing once a later term has begun.
    pub fn keep(self, mut store: impl FnMut(&JournalEntry) -> bool) {
        let mut snapshot = None;
        for (number, first) in (0..).zip(&self.pages) {
            let bytes = PROTOCOL_VERSION.to_le_bytes().to_vec();
            let (mut entry, mut serial) = (JournalEntry { number, bytes, keep_from: None }, None);
            for page in std::iter::once(first).chain(self.pages.try_iter()) {
                snapshot = page.begins_snapshot.then_some(number).or(snapshot);
                if page.ends_write {
                    serial = Some(page.header.serial);
                    entry.keep_from = snapshot.take().or(entry.keep_from);
                }
                entry.bytes.extend(postcard::to_stdvec(&page).expect("a page is plain data"));
                if entry.bytes.len() >= ENTRY_BYTES {
                    break;
                }
            }
            while !store(&entry) {
                if !self.leader.upgrade().is_some_and(|leader| leader.leads()) {
                    return;
                }
            }
            if let Some((leader, serial)) = self.leader.upgrade().zip(serial) {
                leader.confirm_stored(serial);
            }
        }
    }
}

/// An entry that is damaged, or of another protocol version, voids all up to the next snapshot.
pub(super) fn read(entries: &[Vec<u8>]) -> JournalCopy {
    let mut copy = JournalCopy::default();
    for entry in entries {
        let mut rest = entry.strip_prefix(&PROTOCOL_VERSION.to_le_bytes());
        while let Some(bytes) = rest.filter(|bytes| !bytes.is_empty()) {
            let decoded =
                postcard::take_from_bytes::<JournalPage>(bytes).ok().filter(|(page, _)| page.is_sound());
            rest = decoded.map(|(page, rest)| {
                copy.push(page);
                rest
            });
        }
        if rest.is_none() {
            tracing::warn!("the election holds an entry of the journal that this version cannot read");
            copy = JournalCopy::default();
        }
    }
    copy
}
