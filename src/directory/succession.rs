//! How a leader takes over from an earlier one, whose directory it has to learn from the owners.
//!
//! A leader keeps its owners told of a [`Census`] of them all. They bring it to the next one, which
//! thus sees when all are back. Until then, and for at most a lease, it holds back changes and the
//! news that a key is missing. While some stay away, it remembers what it has deleted or replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{ClusterRequest, Directory, Listing, RETURN_WITHIN, Reply, Request, Standing, Timer};
use crate::id::{Key, PeerId};
use crate::limits::BATCH_KEYS_MAX;

/// A healthy peer finds a new leader within this time, or within half a lease if that is less.
const MUSTER: Duration = Duration::from_millis(1250);
/// The pause between two censuses, for each owner that is told.
const CENSUS_PAUSE: Duration = Duration::from_micros(200);
/// Keys in held requests. With more, the hold ends.
const HELD_MAX: usize = 4 * BATCH_KEYS_MAX;
/// Deleted and replaced keys that are remembered.
const BURIED_MAX: usize = BATCH_KEYS_MAX;

/// The owners of a leader at one moment: the peers that have offers, values or reservations, and the nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Census {
    pub era: u64,
    serial: u64,
    /// Of their ids, which are random.
    sum: u64,
    /// The one that ran in the leader's process, and has most likely gone with it.
    own: Option<PeerId>,
}

/// The requests of one peer that wait for the end of the hold.
#[derive(Debug, Default)]
struct Held {
    requests: Vec<Request>,
    /// Those that they change. A fetch of one must not overtake them.
    keys: FxHashSet<Key>,
}

#[derive(Debug, Default)]
pub(super) struct Succession {
    /// 0 for a directory that has no predecessor and no successor.
    era: u64,
    since: Duration,
    /// Whether there was an earlier leader, even if no owner has said so yet.
    is_heir: bool,
    /// The latest census that an owner has brought.
    awaited: Option<Census>,
    returned: FxHashSet<PeerId>,
    /// The sum of their ids, by the era that they came from.
    sums: FxHashMap<u64, u64>,
    holding: bool,
    held: BTreeMap<PeerId, Held>,
    held_keys: usize,
    buried: FxHashSet<u64>,
    /// Members that have owned something, and those of them that have a lease.
    owners: FxHashSet<PeerId>,
    counted: BTreeSet<PeerId>,
    sum: u64,
    serial: u64,
    /// The census that all owners have, and when the next may go out.
    told: u64,
    quiet_until: Duration,
}

fn grave(key: &str, version: Option<u64>) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((key, version))
}

impl Succession {
    pub fn is_holding(&self) -> bool {
        self.holding
    }

    /// Whether every awaited owner is back, taking `excused` to be.
    fn is_complete(&self, excused: Option<PeerId>) -> bool {
        self.awaited.is_some_and(|census| {
            let excused = excused.filter(|peer| !self.returned.contains(peer)).map_or(0, |peer| peer.0);
            self.sums.get(&census.era).unwrap_or(&0).wrapping_add(excused) == census.sum
        })
    }

    fn misses_owners(&self) -> bool {
        (self.is_heir || self.awaited.is_some()) && !self.is_complete(None)
    }

    pub fn is_buried(&self, Listing { key, version, standing, .. }: &Listing) -> bool {
        standing.is_old()
            && !self.buried.is_empty()
            && [None, Some(*version)].into_iter().any(|version| self.buried.contains(&grave(key, version)))
    }
}

impl Directory {
    /// Makes it one of a line of leaders. `era` is above 0, and a later leader's is far enough above
    /// an earlier one's to count its offers in between. A first leader is no `heir`, and holds nothing back.
    pub fn succeed(&mut self, now: Duration, era: u64, is_heir: bool) {
        self.succession = Succession { era, since: now, is_heir, holding: is_heir, ..Succession::default() };
        self.catalog.begin_era(era);
        let times = [self.muster(), self.roll_call(), self.lease, RETURN_WITHIN];
        self.timers.extend(times.map(|time| (now.saturating_add(time), Timer::Succession)));
    }

    pub(super) fn has_era(&self) -> bool {
        self.succession.era != 0
    }

    fn muster(&self) -> Duration {
        MUSTER.min(self.lease / 2)
    }

    /// The same time, allowing for what a peer may spend on an elected leader that is frozen.
    fn roll_call(&self) -> Duration {
        if self.mandate_end == Duration::MAX { self.muster() } else { self.lease / 2 }
    }

    fn age(&self) -> Duration {
        self.now.saturating_sub(self.succession.since)
    }

    /// Whether healthy owners may still be on their way, with newer versions than those listed.
    pub(super) fn is_mustering(&self) -> bool {
        self.succession.holding && self.age() < self.roll_call()
    }

    /// An owner of an earlier leader is about to announce all that it has, or is `done` with that.
    pub(super) fn handle_return(&mut self, peer: PeerId, census: Census, done: bool) {
        if !self.has_era() || census.era == self.succession.era || self.age() >= RETURN_WITHIN {
            return;
        }
        let succession = &mut self.succession;
        succession.awaited = succession.awaited.max(Some(census));
        if done && succession.returned.insert(peer) {
            let sum = succession.sums.entry(census.era).or_default();
            *sum = sum.wrapping_add(peer.0);
        }
    }

    /// Keeps an owner that is still away from bringing the key back.
    pub(super) fn bury(&mut self, key: &str, version: Option<u64>) {
        if self.succession.misses_owners() && self.succession.buried.len() < BURIED_MAX {
            self.succession.buried.insert(grave(key, version));
        }
    }

    /// Returns what is to be done of a request now. Each peer's changes keep their order.
    pub(super) fn hold_back(&mut self, peer: PeerId, request: Request) -> Option<Request> {
        if !self.succession.holding {
            return Some(request);
        }
        let earlier = self.succession.held.get(&peer);
        let is_changed = |key: &str| earlier.is_some_and(|held| held.keys.contains(key));
        let mut changed = Vec::new();
        let (now, later) = match request {
            Request::Announce { listings } => {
                let (old, new): (Vec<_>, Vec<_>) =
                    listings.into_iter().partition(|listing| listing.standing.is_old());
                // A relay's copy changes nothing, and its fetch waits for the answer.
                let (relayed, new): (Vec<_>, Vec<_>) =
                    new.into_iter().partition(|listing| matches!(listing.standing, Standing::CopyOf(_)));
                changed.extend(new.iter().map(|listing| Key::clone(&listing.key)));
                let announce =
                    |listings: Vec<_>| (!listings.is_empty()).then(|| Request::Announce { listings });
                (announce([old, relayed].concat()), announce(new))
            }
            Request::Delete(ref keys) | Request::Skip { ref keys, .. } => {
                changed.extend(keys.keys.iter().map(Key::from));
                (None, Some(request))
            }
            Request::Resolve { ref wants, .. } if wants.iter().any(|want| is_changed(&want.key)) => {
                (None, Some(request))
            }
            Request::Exists(ref keys)
                if (keys.version.is_some() || !self.is_mustering())
                    && keys.keys.iter().all(|key| {
                        !is_changed(key) && self.catalog.complete_entry(key, keys.version).is_some()
                    }) =>
            {
                (Some(request), None)
            }
            Request::Exists(_)
            | Request::Stat(_)
            | Request::List { .. }
            | Request::Hold { .. }
            | Request::Vet { .. }
            | Request::Commit(_)
            | Request::Cluster(ClusterRequest::Place { .. }) => (None, Some(request)),
            // These may concern a held request, or an earlier one.
            Request::Retract { .. } | Request::Settle { .. } if earlier.is_some() => {
                (Some(request.clone()), Some(request))
            }
            Request::Cluster(ClusterRequest::Release { .. } | ClusterRequest::Explain { .. })
                if earlier.is_some() =>
            {
                (None, Some(request))
            }
            _ => (Some(request), None),
        };
        if let Some(request) = later {
            self.succession.held_keys += weight(&request);
            let held = self.succession.held.entry(peer).or_default();
            held.keys.extend(changed);
            held.requests.push(request);
        }
        now
    }

    /// A member has lost its connection, and with it the answers that it waited for.
    pub(super) fn drop_held(&mut self, peer: PeerId) {
        self.succession.held.remove(&peer);
        self.succession.owners.remove(&peer);
    }

    /// Counts a member in from the request with which it comes to own something.
    pub(super) fn note_owner(&mut self, peer: PeerId, request: &Request) {
        let owns = match request {
            Request::Cluster(ClusterRequest::Place { demand, .. }) => demand.cargo.is_none(),
            Request::Cluster(ClusterRequest::Enlist(_) | ClusterRequest::Reclaim { .. }) => true,
            // Whoever carries a census has to be kept told, or the next leader would get this old one.
            Request::Announce { .. } | Request::Return { .. } => true,
            _ => matches!(request, Request::Resume { kept, .. } if !kept.is_empty()),
        };
        if owns && self.has_era() && self.succession.owners.insert(peer) {
            self.recount(peer);
        }
    }

    /// A member has gained or lost its lease.
    pub(super) fn recount(&mut self, peer: PeerId) {
        let leased = self.members.get(&peer).is_some_and(|member| member.lease_end.is_some());
        let succession = &mut self.succession;
        let counts = leased && succession.owners.contains(&peer);
        if counts && succession.counted.insert(peer) {
            succession.sum = succession.sum.wrapping_add(peer.0);
        } else if !counts && succession.counted.remove(&peer) {
            succession.sum = succession.sum.wrapping_sub(peer.0);
        } else {
            return;
        }
        succession.serial += 1;
        // It knows before it owns anything, so the next leader hears of it from somebody.
        if counts && !succession.holding {
            self.reply(peer, Reply::Census(self.census()));
        }
    }

    fn census(&self) -> Census {
        let Succession { era, serial, sum, ref counted, .. } = self.succession;
        Census { era, serial, sum, own: self.cluster.own_peer().filter(|peer| counted.contains(peer)) }
    }

    /// Ends each turn: begins or ends the hold, and tells the owners of a changed census.
    pub(super) fn review_succession(&mut self) {
        let age = self.age();
        let (mustered, called) = (age >= self.muster(), age >= self.roll_call());
        let succession = &mut self.succession;
        if succession.misses_owners() && age >= RETURN_WITHIN.max(self.lease) {
            (succession.is_heir, succession.awaited) = (false, None);
        }
        if !succession.misses_owners() && !succession.buried.is_empty() {
            succession.buried = FxHashSet::default();
        }
        let awaits = match succession.awaited {
            Some(census) => !succession.is_complete(census.own.filter(|_| mustered)),
            None => succession.is_heir && !called,
        };
        let holds = awaits && age < self.lease && succession.held_keys <= HELD_MAX;
        if std::mem::replace(&mut succession.holding, holds) && !holds {
            tracing::info!(after = ?age, all_back = !awaits, "the new leader takes changes");
            for (peer, held) in std::mem::take(&mut succession.held) {
                held.requests.into_iter().for_each(|request| self.carry_out(peer, request));
            }
            self.touch_all();
        }

        let succession = &mut self.succession;
        if holds || succession.told == succession.serial {
            return;
        }
        if self.now < succession.quiet_until {
            self.timers.insert((succession.quiet_until, Timer::Census));
            return;
        }
        succession.told = succession.serial;
        succession.quiet_until = self.now.saturating_add(CENSUS_PAUSE * succession.counted.len() as u32);
        let census = self.census();
        self.outbox.extend(self.succession.counted.iter().map(|&peer| (peer, Reply::Census(census))));
    }
}

/// The keys that a request carries, and at least 1.
fn weight(request: &Request) -> usize {
    1 + match request {
        Request::Announce { listings } => listings.len(),
        Request::Vet { listings, .. } => listings.len(),
        Request::Resolve { wants, .. } => wants.len(),
        Request::Retract { offers } => offers.len(),
        Request::Delete(keys) | Request::Exists(keys) | Request::Stat(keys) => keys.keys.len(),
        Request::Skip { keys, .. } | Request::Hold { keys, .. } => keys.keys.len(),
        _ => 0,
    }
}
