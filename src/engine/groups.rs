//! The groups of which a peer is a member, as its listeners and its operator see them.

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
        lock(&self.members)
            .get(&member)
            .and_then(Weak::upgrade)
            .ok_or_else(|| error!(PeerLost, "it has left the group"))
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

    pub fn all(&self) -> Vec<Arc<dyn GroupMember>> {
        lock(&self.members).values().filter_map(Weak::upgrade).collect()
    }

    pub fn new_counters(&self) -> Arc<Counters> {
        let (past, present) = &mut *lock(&self.counters);
        present
            .extract_if(.., |counters| Arc::get_mut(counters).is_some())
            .for_each(|ended| past.add(&ended));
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
