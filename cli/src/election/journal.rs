//! The leader's journal of deletions in etcd: one key for each entry, in the order of terms and numbers.

use std::{thread, time::Duration};

use tensorwire::{Journal, JournalEntry};

use super::etcd::{self, Etcd, LeaseId, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// `prefix` is that of the cluster's keys.
pub fn read(etcd: &mut Etcd, prefix: &str, lease: LeaseId) -> Result<Vec<Vec<u8>>> {
    // `0` is the character after `/`.
    etcd.values(&format!("{prefix}journal/"), &format!("{prefix}journal0"), lease)
}

/// Stores it until the term ends, as long as the key `term` still has this revision.
pub fn keep(journal: Journal, mut etcd: Etcd, prefix: &str, term: u64, revision: i64) -> Result<()> {
    let (folder, term_key) = (format!("{prefix}journal/"), format!("{prefix}term"));
    let store = move |entry: &JournalEntry| {
        let key = |number: u64| format!("{folder}{term:020}-{number:020}");
        let mut steps = vec![etcd::put(&key(entry.number), &entry.bytes, None)];
        steps.extend(entry.keep_from.map(|number| etcd::delete(&folder, &key(number))));
        let is_stored = etcd.write_if(&[(&term_key, revision)], &steps) == Ok(true);
        if !is_stored {
            thread::sleep(RETRY_PAUSE);
        }
        is_stored
    };
    let thread = thread::Builder::new().name("journal".into()).spawn(move || journal.keep(store));
    thread.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
}
