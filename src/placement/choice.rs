//! Ranks the nodes for one request, and says why none will do.
//!
//! Candidates match `require`, and their totals cover one slot. Those with room now come before busy
//! ones, and within each of the two, those that match all of `prefer` come first.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::selector::Term;
use super::{HOST_LABEL, Labels, Resources, Selector};
use crate::error::{Result, ensure};
use crate::id::NodeId;
use crate::limits::{SLOTS_MAX, check_count};

/// What a node has, whatever is reserved of it.
#[derive(Debug, Clone, Default)]
pub(crate) struct NodeCapacity {
    pub labels: Labels,
    pub totals: Resources,
    /// The largest value that its store takes; 0 without one.
    pub store_bytes: u64,
    /// In memory and on disk.
    pub store_free_bytes: u64,
}

/// What reservations hold of one node.
#[derive(Debug, Default)]
pub(super) struct Load {
    pub taken: Resources,
    pub slots: u64,
}

/// What a `put` has to store.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct StoreDemand {
    pub len_bytes: u64,
    pub largest_bytes: u64,
    /// The writer's own node, which wins within its tier.
    pub near: NodeId,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Demand {
    pub require: Selector,
    pub prefer: Selector,
    /// The resources of each slot.
    pub resources: Resources,
    /// Slots, which are granted together or not at all. With `store`, each is on another node.
    pub count: u32,
    /// Set if it only looks for a store, and holds nothing afterwards.
    pub store: Option<StoreDemand>,
}

/// How many slots lie on each node, best node first.
pub(crate) type Slots = Vec<(NodeId, u32)>;

/// A node that has a lease, as the scheduler shows it to a demand.
#[derive(Clone, Copy)]
pub(super) struct LiveNode<'a> {
    pub id: NodeId,
    pub capacity: &'a NodeCapacity,
    pub load: &'a Load,
}

impl std::fmt::Display for LiveNode<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "node {}", self.id)?;
        self.capacity.labels.get(HOST_LABEL).map_or(Ok(()), |name| write!(f, " on {name}"))
    }
}

impl Demand {
    pub fn check(&self) -> Result<()> {
        ensure!(self.count > 0, InvalidArgument, "count must be at least 1");
        check_count(self.count, "slots", SLOTS_MAX)
    }

    /// The slots that the node would hold if nothing were reserved.
    fn room_if_idle(&self, node: &LiveNode<'_>) -> u64 {
        node.capacity.totals.room_for(&self.resources, &Resources::default())
    }

    fn room(&self, node: &LiveNode<'_>) -> u64 {
        node.capacity.totals.room_for(&self.resources, &node.load.taken)
    }

    fn is_candidate(&self, node: &LiveNode<'_>) -> bool {
        self.require.matches(&node.capacity.labels)
            && self.room_if_idle(node) > 0
            && (self.store.is_none() || node.capacity.store_bytes > 0)
    }

    /// Whether the node could take one slot now.
    pub(super) fn fits(&self, node: &LiveNode<'_>) -> bool {
        self.room(node) > 0 && self.is_candidate(node)
    }

    /// The candidates, best first. The most room wins a tier, which spreads requests and keeps each one's slots together.
    fn rank<'a>(&self, nodes: impl Iterator<Item = LiveNode<'a>>) -> Vec<LiveNode<'a>> {
        let mut candidates: Vec<_> = nodes.filter(|node| self.is_candidate(node)).collect();
        candidates.sort_by_cached_key(|node| {
            let &NodeCapacity { ref labels, store_bytes, store_free_bytes, .. } = node.capacity;
            let room = if self.store.is_some() { store_free_bytes } else { self.room(node) };
            let too_small = self.store.is_some_and(|store| store.largest_bytes > store_bytes);
            let busy = room < self.store.map_or(1, |store| store.len_bytes);
            let far = self.store.is_some_and(|store| store.near != node.id);
            (too_small, busy, !self.prefer.matches(labels), far, Reverse(room), node.load.slots)
        });
        candidates
    }

    /// A full store is still chosen if there is no other: it evicts, and has a wait queue of its own.
    pub(super) fn place<'a>(&self, nodes: impl Iterator<Item = LiveNode<'a>>) -> Option<Slots> {
        let (mut slots, mut missing) = (Slots::new(), self.count);
        for node in self.rank(nodes) {
            let room = if self.store.is_some() { 1 } else { self.room(&node) };
            let taken = room.min(missing.into()) as u32;
            slots.extend((taken > 0).then_some((node.id, taken)));
            missing -= taken;
        }
        (missing == 0).then_some(slots)
    }

    /// Why [`Self::place`] finds nothing.
    pub(super) fn obstacle<'a>(&self, nodes: impl Iterator<Item = LiveNode<'a>> + Clone) -> String {
        let Self { require, resources, count, .. } = self;
        let mut matching = nodes.clone().filter(|node| require.matches(&node.capacity.labels)).peekable();
        if matching.peek().is_none() {
            let is_met = |term: &Term| nodes.clone().any(|node| term.matches(&node.capacity.labels));
            return match require.0.iter().find(|term| !is_met(term)) {
                Some(term) => format!("no node matches `{term}` of require"),
                None => format!("no node matches all of require, `{require}`"),
            };
        }
        let scope = if require.is_empty() { String::new() } else { format!(" that matches `{require}`") };
        let candidates = self.rank(nodes);
        if candidates.is_empty() && self.store.is_some() {
            return format!("no node{scope} has a store");
        }
        if self.store.is_some() && candidates.len() < *count as usize {
            let found = candidates.len();
            return format!(
                "{count} copies need {count} nodes with a store, and the number{scope} is {found}"
            );
        }
        if candidates.is_empty() {
            let most = |name| matching.clone().map(|node| node.capacity.totals.get(name)).fold(0.0, f64::max);
            let Some((name, amount)) = resources.iter().find(|&(name, amount)| most(name) < amount) else {
                return format!("no node{scope} has totals for all of {resources}");
            };
            let most = most(name);
            return format!("no node{scope} has a total of {name}={amount}; the largest is {name}={most}");
        }
        let sum = |of: fn(&Self, &LiveNode<'_>) -> u64| {
            candidates.iter().map(|node| of(self, node)).fold(0, u64::saturating_add)
        };
        let (capacity, room) = (sum(Self::room_if_idle), sum(Self::room));
        if capacity < u64::from(*count) {
            return format!(
                "every node{scope} together has totals for only {capacity} of {count} slots of {resources}"
            );
        }
        let busy = candidates.iter().find(|node| self.room(node) < self.room_if_idle(node));
        let Some(busy) = busy.filter(|_| room < u64::from(*count)) else {
            return "there is room, but the peer that asks has no lease".into();
        };
        let state = match count {
            1 => format!("every node{scope} is too busy for {resources}"),
            _ => format!("only {room} of {count} slots of {resources} are free"),
        };
        let free = busy.capacity.totals.left(&busy.load.taken, resources);
        format!("{state}; it waits for {busy}, which has {free} free")
    }
}
