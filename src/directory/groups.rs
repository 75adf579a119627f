//! The registry of groups, where their ranks find each other.
//!
//! A member takes a rank under the group's name, and keeps it until it leaves or its lease ends. When
//! a member waits at every rank, each is told where the others are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Directory, Timer};
use crate::error::{Error, Result, ensure, error};
use crate::id::{Key, MemberId, PeerId};
use crate::limits::GROUPS_MAX;
use crate::wire::directory::{Join, Reply, Roster};

/// How long ranks that come late are still told that the others disagreed.
const DISPUTE_MAX: Duration = Duration::from_secs(60);
/// Names that are remembered only for such a disagreement.
const DISPUTES_MAX: usize = 1024;
/// Ranks that an error lists.
const RANKS_SHOWN: usize = 32;

type GroupMember = (PeerId, MemberId);

#[derive(Debug)]
struct Waiting {
    wait: Duration,
    until: Duration,
}

/// Ranks gave different sizes. Those that have yet to come are told so too.
#[derive(Debug)]
struct Dispute {
    error: Error,
    untold: BTreeSet<u32>,
    until: Duration,
}

#[derive(Debug, Default)]
struct Group {
    /// Includes the members of an earlier group of this name, which the next one waits for.
    ranks: BTreeMap<u32, GroupMember>,
    waiting: BTreeMap<u32, Waiting>,
    /// The size that the waiting ranks gave, and the ranks that have waited beside them and gone.
    size: u32,
    gone: BTreeSet<u32>,
    dispute: Option<Dispute>,
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    by_name: FxHashMap<Key, Group>,
    by_member: BTreeMap<GroupMember, (Key, u32)>,
}

impl Groups {
    fn members_of(&self, peer: PeerId) -> impl Iterator<Item = GroupMember> {
        self.by_member.range((peer, MemberId(0))..=(peer, MemberId(u64::MAX))).map(|(&member, _)| member)
    }
}

impl Directory {
    pub(super) fn join(&mut self, peer: PeerId, join: &Join) {
        if let Err(error) = self.add_member(peer, join) {
            self.reply(peer, Reply::Roster { member: join.member, roster: Err(error) });
        }
        self.tidy_group(&join.name);
    }

    fn add_member(&mut self, peer: PeerId, join: &Join) -> Result<()> {
        join.check()?;
        let (&Join { member, ref name, rank, size, wait }, now) = (join, self.now);
        let is_new = !self.groups.by_member.contains_key(&(peer, member));
        ensure!(is_new, InvalidArgument, "the member id is in use");
        ensure!(
            self.groups.members_of(peer).count() < GROUPS_MAX,
            LimitExceeded,
            "this peer is already in the limit of {GROUPS_MAX} groups"
        );
        let may_dispute = self.groups.by_name.len() < self.groups.by_member.len() + DISPUTES_MAX;
        let group = self.groups.by_name.entry(Key::clone(name)).or_default();
        if let Some((other, _)) = group.ranks.get(&rank) {
            return Err(error!(AlreadyExists, "rank {rank} is already taken, by peer {other}"));
        }
        if let Some(dispute) = &mut group.dispute {
            if dispute.untold.remove(&rank) {
                return Err(dispute.error.clone());
            }
            // A rank that has been told and comes back starts afresh.
            self.timers.remove(&(dispute.until, Timer::Dispute(Key::clone(name))));
            group.dispute = None;
        }
        if let Some(first) = group.waiting.keys().next().filter(|_| group.size != size) {
            let error =
                error!(Mismatch, "rank {first} gave the size {}, but rank {rank} gave {size}", group.size);
            let is_untold = |other: &u32| *other != rank && !group.waiting.contains_key(other);
            let untold = (0..size.max(group.size)).filter(is_untold).collect();
            let until = now + wait.min(DISPUTE_MAX);
            if may_dispute {
                group.dispute = Some(Dispute { error: error.clone(), untold, until });
                self.timers.insert((until, Timer::Dispute(Key::clone(name))));
            }
            let waiting: Vec<_> = group.waiting.keys().map(|rank| group.ranks[rank]).collect();
            waiting.into_iter().for_each(|member| self.remove_member(member, &error));
            return Err(error);
        }

        let until = now.saturating_add(wait);
        group.size = size;
        group.ranks.insert(rank, (peer, member));
        group.waiting.insert(rank, Waiting { wait, until });
        self.groups.by_member.insert((peer, member), (Key::clone(name), rank));
        self.timers.insert((until, Timer::Join(peer, member)));
        if group.waiting.len() == size as usize {
            let members = || group.ranks.values().take(size as usize).copied();
            let roster: Roster =
                members().map(|(peer, member)| (self.members[&peer].contact.clone(), member)).collect();
            for ((peer, member), waiting) in members().zip(group.waiting.values()) {
                self.timers.remove(&(waiting.until, Timer::Join(peer, member)));
                self.outbox.push_back((peer, Reply::Roster { member, roster: Ok(Arc::clone(&roster)) }));
            }
            group.waiting.clear();
        }
        Ok(())
    }

    pub(super) fn leave(&mut self, peer: PeerId, member: MemberId) {
        self.remove_member((peer, member), &error!(Cancelled, "it has left"));
    }

    pub(super) fn leave_groups(&mut self, peer: PeerId) {
        for member in self.groups.members_of(peer).collect::<Vec<_>>() {
            self.remove_member(member, &error!(Unavailable, "this peer's lease ended while it waited"));
        }
    }

    /// Frees a member's rank. A member that still waits for the others is given `error`.
    fn remove_member(&mut self, (peer, member): GroupMember, error: &Error) {
        let Some((name, rank)) = self.groups.by_member.remove(&(peer, member)) else { return };
        let group = self.groups.by_name.get_mut(&name).expect("a member has its group");
        group.ranks.remove(&rank);
        if let Some(waiting) = group.waiting.remove(&rank) {
            group.gone.insert(rank);
            self.timers.remove(&(waiting.until, Timer::Join(peer, member)));
            self.reply(peer, Reply::Roster { member, roster: Err(error.clone()) });
        }
        self.tidy_group(&name);
    }

    pub(super) fn end_join(&mut self, peer: PeerId, member: MemberId) {
        let (name, rank) = &self.groups.by_member[&(peer, member)];
        let group = &self.groups.by_name[name];
        let missing = (0..group.size).filter(|rank| !group.waiting.contains_key(rank));
        let (gone, absent): (Vec<_>, Vec<_>) = missing.partition(|rank| group.gone.contains(rank));
        let wait = group.waiting[rank].wait;
        let error = if absent.is_empty() {
            error!(Timeout, "{} joined, but left before the others had", listed(&gone))
        } else {
            error!(Timeout, "{} did not join within {wait:?}", listed(&absent))
        };
        self.remove_member((peer, member), &error);
    }

    pub(super) fn end_dispute(&mut self, name: &Key) {
        if let Some(group) = self.groups.by_name.get_mut(name) {
            group.dispute = None;
        }
        self.tidy_group(name);
    }

    fn tidy_group(&mut self, name: &Key) {
        let Some(group) = self.groups.by_name.get_mut(name) else { return };
        if group.waiting.is_empty() {
            group.gone.clear();
        }
        if group.ranks.is_empty() && group.dispute.is_none() {
            self.groups.by_name.remove(name);
        }
    }
}

fn listed(ranks: &[u32]) -> String {
    let shown: Vec<_> = ranks.iter().take(RANKS_SHOWN).map(u32::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", shown[0]),
        ..=RANKS_SHOWN => format!("ranks {}", shown.join(", ")),
        len => format!("ranks {} and {} more", shown.join(", "), len - RANKS_SHOWN),
    }
}
