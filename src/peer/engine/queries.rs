//! The verbs that only ask the node: `exists`, `stat`, `list`, `nodes`, `delete` and `skip`.

use std::time::Duration;

use super::Engine;
use super::ops::Work;
use crate::id::{Key, OpId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::peer::FetchOptions;
use crate::progress::Outcome;
use crate::wire::directory::{Consumer, Description, Keys, RESERVED_PREFIX, Reply, Request};

/// A query goes in parts of this many keys, so that the node answers one while the next is written.
const PART_KEYS: usize = 256;

impl Engine {
    pub fn query(&mut self, op: OpId, keys: &[Key], version: Option<u64>, request: impl Fn(Keys) -> Request) {
        for (first, keys) in (0..).step_by(PART_KEYS).zip(keys.chunks(PART_KEYS)) {
            let request = request(Keys { op, first, keys: keys.iter().collect(), version });
            let verb = match request {
                Request::Delete(_) => "delete",
                Request::Stat(_) => "stat",
                _ => "exists",
            };
            self.ops.name_query(op, verb);
            self.session.push(request);
        }
    }

    pub fn skip(&mut self, op: OpId, keys: &[Key], options: &FetchOptions) {
        self.ops.name_query(op, "skip");
        let consumer = Consumer { reader: self.setup.peer(), op: None, readers: options.readers };
        let (version, patience, mut first) = (options.version, self.stall_timeout(), 0);
        // Left on record, the skip of a key just read would take the next `send` of that name.
        let wait_for =
            |key: &Key| if self.recently_read.contains(key, version) { Duration::ZERO } else { options.wait };
        for run in
            keys.chunk_by(|a, b| wait_for(a) == wait_for(b)).flat_map(|run| run.chunks(MESSAGE_ITEMS_MAX))
        {
            let (keys, wait) = (Keys { op, first, keys: run.iter().collect(), version }, wait_for(&run[0]));
            self.session.push(Request::Skip { keys, consumer, read: Vec::new(), wait, patience });
            first += run.len() as u32;
        }
    }

    pub fn list(&mut self, op: OpId, prefix: &str) {
        self.ops.begin(op, Work::List(prefix.to_owned(), Vec::new()), None);
        self.session.push(Request::List { op, prefix: prefix.to_owned(), after: None });
    }

    pub fn nodes(&mut self, op: OpId) {
        self.ops.name_query(op, "nodes");
        self.session.push(Request::Nodes { op });
    }

    pub(super) fn handle_answer(&mut self, answer: Reply) {
        match answer {
            Reply::Finished { op, first, count, failures } if self.ops.put(op).is_some() => {
                self.handle_vetted(
                    op,
                    first..first.saturating_add(count.min(MESSAGE_ITEMS_MAX as u32)),
                    failures,
                );
            }
            Reply::Finished { op, first, count, failures } => {
                self.recently_read.confirm(op);
                let failures = failures.into_iter().map(|(index, error)| (index, Outcome::Failed(error)));
                self.answer(
                    op,
                    failures.chain(
                        (first..=u32::MAX)
                            .take(MESSAGE_ITEMS_MAX.min(count as usize))
                            .map(|index| (index, Outcome::done(None))),
                    ),
                );
            }
            Reply::Exists { op, first, versions } => {
                self.answer(op, (first..=u32::MAX).zip(versions.into_iter().map(Outcome::done)))
            }
            Reply::Stat { op, first, stats } => {
                let outcome = |stat: Description| Outcome::Stat(Box::new(stat.named(Key::default())));
                let outcomes = stats.into_iter().map(|stat| stat.map_or(Outcome::done(None), outcome));
                self.answer(op, (first..=u32::MAX).zip(outcomes));
            }
            Reply::Survey(reply) => self.handle_survey(reply),
            Reply::Nodes { op, nodes } => self.answer(op, [(0, Outcome::Nodes(nodes))]),
            Reply::List { op, stats, more } => {
                let Some(Work::List(prefix, listing)) = self.ops.work(op) else { return };
                let shows_own_keys = prefix.starts_with(RESERVED_PREFIX);
                let shown =
                    stats.into_iter().filter(|(key, _)| shows_own_keys || !key.starts_with(RESERVED_PREFIX));
                listing.extend(shown.map(|(key, stat)| stat.named(key)));
                if more.is_some() {
                    self.session.push(Request::List { op, prefix: prefix.clone(), after: more });
                } else {
                    let listing = std::mem::take(listing);
                    self.ops.end((op, 0), Outcome::Listing(listing));
                }
            }
            _ => {}
        }
    }

    /// Only a query ends on the node's word alone; other ops hold memory.
    pub(super) fn answer(&mut self, op: OpId, outcomes: impl IntoIterator<Item = (u32, Outcome)>) {
        if matches!(self.ops.work(op), Some(Work::Query)) {
            self.ops.end_each(op, outcomes);
        }
    }
}
