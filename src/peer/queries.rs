//! The verbs that only ask the leader: `exists`, `stat`, `list` and `delete`.

use rustc_hash::FxHashMap;

use crate::engine::Context;
use crate::id::{Key, OpId};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::progress::Outcome;
use crate::wire::directory::{Description, Keys, RESERVED_PREFIX, Reply, Request, Stat};

/// A query goes in parts of this many keys, so that the leader answers one while the next is written.
const PART_KEYS: usize = 256;

pub(super) fn ask(
    cx: &mut Context,
    op: OpId,
    keys: &[Key],
    version: Option<u64>,
    request: impl Fn(Keys) -> Request,
) {
    for (first, keys) in (0..).step_by(PART_KEYS).zip(keys.chunks(PART_KEYS)) {
        cx.session.push(request(Keys { op, first, keys: keys.iter().collect(), version }));
    }
}

#[derive(Default)]
pub(super) struct Queries {
    /// The prefix of each running `list`, and its pages so far.
    lists: FxHashMap<OpId, (String, Vec<Stat>)>,
}

impl Queries {
    pub fn list(&mut self, cx: &mut Context, op: OpId, prefix: &str) {
        self.lists.insert(op, (prefix.to_owned(), Vec::new()));
        cx.session.push(Request::List { op, prefix: prefix.to_owned(), after: None });
    }

    /// Drops what is kept for queries that have failed.
    pub fn forget_ended(&mut self, cx: &Context) {
        self.lists.retain(|&op, _| cx.ops.verb(op).is_some());
    }

    pub fn handle_reply(&mut self, cx: &mut Context, reply: Reply) {
        match reply {
            Reply::Finished { op, first, count, failures } => {
                let failures = failures.into_iter().map(|(index, error)| (index, Outcome::Failed(error)));
                let indices = (first..=u32::MAX).take(MESSAGE_ITEMS_MAX.min(count as usize));
                cx.ops.answer(op, failures.chain(indices.map(|index| (index, Outcome::done(None)))));
            }
            Reply::Exists { op, first, versions } => {
                cx.ops.answer(op, (first..=u32::MAX).zip(versions.into_iter().map(Outcome::done)))
            }
            Reply::Stat { op, first, stats } => {
                let outcome = |stat: Description| Outcome::Stat(Box::new(stat.named(Key::default())));
                let outcomes = stats.into_iter().map(|stat| stat.map_or(Outcome::done(None), outcome));
                cx.ops.answer(op, (first..=u32::MAX).zip(outcomes));
            }
            Reply::List { op, stats, more } => {
                let Some((prefix, mut listed)) = self.lists.remove(&op) else { return };
                let shows_reserved = prefix.starts_with(RESERVED_PREFIX);
                let shown =
                    stats.into_iter().filter(|(key, _)| shows_reserved || !key.starts_with(RESERVED_PREFIX));
                listed.extend(shown.map(|(key, stat)| stat.named(key)));
                if more.is_none() {
                    return cx.ops.answer(op, [(0, Outcome::List(listed))]);
                }
                cx.session.push(Request::List { op, prefix: prefix.clone(), after: more });
                self.lists.insert(op, (prefix, listed));
            }
            _ => {}
        }
    }
}
