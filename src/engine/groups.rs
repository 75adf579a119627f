//! The groups of which a peer is a member, as its listeners and its operator see them.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use crate::error::{Error, Result, error};
use crate::id::MemberId;
use crate::link::Conn;
use crate::os::thread::lock;
use crate::progress::Counters;
use crate::wire::directory::Activity;

/// One rank of a group, as its peer sees it.
pub(crate) trait GroupMember: Send + Sync {
    /// Takes the connection of another rank.
    fn admit(&self, rank: u32, conn: Conn);

    fn close(&self, reason: &Error);

    /// Adds itself, and the oldest `ops_max` of its ops.
    fn describe(&self, activity: &mut Activity, ops_max: usize);
}

/// A peer's groups.
#[derive(Debug, Default)]
pub(crate) struct Groups {
    members: Mutex<FxHashMap<MemberId, Weak<dyn GroupMember>>>,
    /// The bytes that they move by themselves, without the engine: the sum of past groups, and each present one's.
    counters: Mutex<(Counters, Vec<Arc<Counters>>)>,
}

impl Groups {
    pub fn get(&self, member: MemberId) -> Result<Arc<dyn GroupMember>> {
        let member = lock(&self.members).get(&member).and_then(Weak::upgrade);
        member.ok_or_else(|| error!(PeerLost, "it has left the group"))
    }

    pub fn insert(&self, id: MemberId, member: Weak<dyn GroupMember>) {
        lock(&self.members).insert(id, member);
    }

    pub fn remove(&self, id: MemberId) {
        lock(&self.members).remove(&id);
    }

    pub fn contains(&self, id: MemberId) -> bool {
        lock(&self.members).contains_key(&id)
    }

    /// Keeps the activity's oldest `ops_max` ops. It takes the groups' locks, so the engine's must not be held.
    pub fn describe(&self, activity: &mut Activity, ops_max: usize) {
        let members: Vec<_> = lock(&self.members).values().filter_map(Weak::upgrade).collect();
        members.iter().for_each(|member| member.describe(activity, ops_max));
        activity.groups.sort_by(|a, b| a.group.cmp(&b.group));
        // The engine's own order is exact, and ages are not.
        if !activity.groups.is_empty() {
            activity.ops.sort_by_key(|op| Reverse(op.age));
        }
        activity.ops.truncate(ops_max);
    }

    pub fn new_counters(&self) -> Arc<Counters> {
        let (past, present) = &mut *lock(&self.counters);
        let ended = present.extract_if(.., |counters| Arc::get_mut(counters).is_some());
        ended.for_each(|ended| past.add(&ended));
        Arc::clone(present.push_mut(Arc::default()))
    }

    pub fn add_counters_to(&self, sum: &Counters) {
        let (past, present) = &*lock(&self.counters);
        sum.add(past);
        present.iter().for_each(|counters| sum.add(counters));
    }

    pub fn close(&self, reason: &Error) {
        let members = std::mem::take(&mut *lock(&self.members));
        members.values().filter_map(Weak::upgrade).for_each(|member| member.close(reason));
    }
}
