//! Where the ranks of a group meet.
//!
//! A rank takes a member under the group's name, and keeps it until it leaves or its lease ends. When
//! every rank waits in its member, each is told where the others are.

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

type Holder = (PeerId, MemberId);

#[derive(Debug)]
struct Waiting {
    wait: Duration,
    until: Duration,
}

#[derive(Debug)]
struct Dispute {
    error: Error,
    untold: BTreeSet<u32>,
    until: Duration,
}

#[derive(Debug, Default)]
struct Table {
    /// Also those of an earlier group of this name, which the next one waits for.
    seats: BTreeMap<u32, Holder>,
    waiting: BTreeMap<u32, Waiting>,
    /// The size that the waiting ranks gave, and the ranks that have waited beside them and gone.
    size: u32,
    gone: BTreeSet<u32>,
    dispute: Option<Dispute>,
}

#[derive(Debug, Default)]
pub(super) struct Rosters {
    tables: FxHashMap<Key, Table>,
    held: BTreeMap<Holder, (Key, u32)>,
}

impl Rosters {
    fn seats_of(&self, peer: PeerId) -> impl Iterator<Item = Holder> {
        self.held.range((peer, MemberId(0))..=(peer, MemberId(u64::MAX))).map(|(&holder, _)| holder)
    }
}

impl Directory {
    pub(super) fn join(&mut self, peer: PeerId, join: &Join) {
        if let Err(error) = self.seat(peer, join) {
            self.reply(peer, Reply::Roster { member: join.member, roster: Err(error) });
        }
        self.tidy_table(&join.name);
    }

    fn seat(&mut self, peer: PeerId, join: &Join) -> Result<()> {
        join.check()?;
        let (&Join { member, ref name, rank, size, wait }, now) = (join, self.now);
        ensure!(!self.rosters.held.contains_key(&(peer, member)), InvalidArgument, "the member is in use");
        ensure!(
            self.rosters.seats_of(peer).count() < GROUPS_MAX,
            LimitExceeded,
            "this peer is already in the limit of {GROUPS_MAX} groups"
        );
        let may_dispute = self.rosters.tables.len() < self.rosters.held.len() + DISPUTES_MAX;
        let table = self.rosters.tables.entry(Key::clone(name)).or_default();
        if let Some((other, _)) = table.seats.get(&rank) {
            return Err(error!(AlreadyExists, "rank {rank} is already taken, by peer {other}"));
        }
        if let Some(dispute) = &mut table.dispute {
            if dispute.untold.remove(&rank) {
                return Err(dispute.error.clone());
            }
            // A rank that has been told and comes back starts afresh.
            self.timers.remove(&(dispute.until, Timer::Dispute(Key::clone(name))));
            table.dispute = None;
        }
        if let Some(first) = table.waiting.keys().next().filter(|_| table.size != size) {
            let error =
                error!(Mismatch, "rank {first} gave the size {}, but rank {rank} gave {size}", table.size);
            let untold = (0..size.max(table.size))
                .filter(|other| *other != rank && !table.waiting.contains_key(other))
                .collect();
            let until = now + wait.min(DISPUTE_MAX);
            if may_dispute {
                table.dispute = Some(Dispute { error: error.clone(), untold, until });
                self.timers.insert((until, Timer::Dispute(Key::clone(name))));
            }
            let waiting: Vec<_> = table.waiting.keys().map(|rank| table.seats[rank]).collect();
            waiting.into_iter().for_each(|holder| self.unseat(holder, &error));
            return Err(error);
        }

        let until = now.saturating_add(wait);
        table.size = size;
        table.seats.insert(rank, (peer, member));
        table.waiting.insert(rank, Waiting { wait, until });
        self.rosters.held.insert((peer, member), (Key::clone(name), rank));
        self.timers.insert((until, Timer::Join(peer, member)));
        if table.waiting.len() == size as usize {
            let holders = || table.seats.values().take(size as usize).copied();
            let roster: Roster =
                holders().map(|(peer, member)| (self.members[&peer].contact.clone(), member)).collect();
            for ((peer, member), waiting) in holders().zip(table.waiting.values()) {
                self.timers.remove(&(waiting.until, Timer::Join(peer, member)));
                self.outbox.push_back((peer, Reply::Roster { member, roster: Ok(Arc::clone(&roster)) }));
            }
            table.waiting.clear();
        }
        Ok(())
    }

    pub(super) fn leave(&mut self, peer: PeerId, member: MemberId) {
        self.unseat((peer, member), &error!(Cancelled, "it has left"));
    }

    pub(super) fn leave_groups(&mut self, peer: PeerId) {
        for holder in self.rosters.seats_of(peer).collect::<Vec<_>>() {
            self.unseat(holder, &error!(Unavailable, "this peer's lease ended while it waited"));
        }
    }

    /// Frees a member. A rank that still waits in it is given `error`.
    fn unseat(&mut self, (peer, member): Holder, error: &Error) {
        let Some((name, rank)) = self.rosters.held.remove(&(peer, member)) else { return };
        let table = self.rosters.tables.get_mut(&name).expect("a held member has its table");
        table.seats.remove(&rank);
        if let Some(waiting) = table.waiting.remove(&rank) {
            table.gone.insert(rank);
            self.timers.remove(&(waiting.until, Timer::Join(peer, member)));
            self.reply(peer, Reply::Roster { member, roster: Err(error.clone()) });
        }
        self.tidy_table(&name);
    }

    pub(super) fn end_join(&mut self, peer: PeerId, member: MemberId) {
        let (name, rank) = &self.rosters.held[&(peer, member)];
        let table = &self.rosters.tables[name];
        let (gone, absent): (Vec<_>, Vec<_>) = (0..table.size)
            .filter(|rank| !table.waiting.contains_key(rank))
            .partition(|rank| table.gone.contains(rank));
        let wait = table.waiting[rank].wait;
        let error = if absent.is_empty() {
            error!(Timeout, "{} joined, but left before the others had", listed(&gone))
        } else {
            error!(Timeout, "{} did not join within {wait:?}", listed(&absent))
        };
        self.unseat((peer, member), &error);
    }

    pub(super) fn end_dispute(&mut self, name: &Key) {
        self.rosters.tables.get_mut(name).into_iter().for_each(|table| table.dispute = None);
        self.tidy_table(name);
    }

    fn tidy_table(&mut self, name: &Key) {
        let Some(table) = self.rosters.tables.get_mut(name) else { return };
        if table.waiting.is_empty() {
            table.gone.clear();
        }
        if table.seats.is_empty() && table.dispute.is_none() {
            self.rosters.tables.remove(name);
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
