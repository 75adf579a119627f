//! Who holds what on which node, and who waits.
//!
//! Waiting requests are looked at oldest first, and one that cannot be placed holds up no other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::choice::{LiveNode, Load};
use super::{Demand, NodeCapacity, Resources, Slots};
use crate::error::{Result, ensure, error};
use crate::id::{NodeId, OpId, PeerId};
use crate::limits::RESERVATIONS_MAX;

/// Names a request, and then its reservation.
type ReservationId = (PeerId, OpId);

fn reservations_of(peer: PeerId) -> RangeInclusive<ReservationId> {
    (peer, OpId(0))..=(peer, OpId(u64::MAX))
}

#[derive(Debug)]
struct Waiter {
    reservation: ReservationId,
    demand: Demand,
    deadline: Duration,
    /// Its peer has no lease, and is granted nothing.
    paused: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    capacities: BTreeMap<NodeId, NodeCapacity>,
    /// Includes the nodes that are away, and may return.
    loads: FxHashMap<NodeId, Load>,
    no_load: Load,
    held: BTreeMap<ReservationId, (Resources, Slots)>,
    /// The waiting requests, by order of arrival.
    waiting: BTreeMap<u64, Waiter>,
    arrivals: BTreeMap<ReservationId, u64>,
    deadlines: BTreeSet<(Duration, u64)>,
    last_arrival: u64,
    decisions: VecDeque<(ReservationId, Result<Slots>)>,
}

impl Scheduler {
    fn node(&self, id: NodeId) -> Option<LiveNode<'_>> {
        let capacity = self.capacities.get(&id)?;
        Some(LiveNode { id, capacity, load: self.loads.get(&id).unwrap_or(&self.no_load) })
    }

    fn nodes(&self) -> impl Iterator<Item = LiveNode<'_>> + Clone {
        self.capacities.keys().filter_map(|&id| self.node(id))
    }

    pub fn add_node(&mut self, id: NodeId, capacity: NodeCapacity) {
        self.capacities.insert(id, capacity);
        self.serve(&[id]);
    }

    pub fn remove_node(&mut self, id: NodeId) {
        self.capacities.remove(&id);
    }

    pub fn set_store_free(&mut self, id: NodeId, free_bytes: u64) {
        if let Some(capacity) = self.capacities.get_mut(&id) {
            capacity.store_free_bytes = free_bytes;
        }
    }

    /// What reservations leave of a node; `None` unless it is live.
    pub fn free(&self, id: NodeId) -> Option<Resources> {
        let LiveNode { capacity, load, .. } = self.node(id)?;
        Some(capacity.totals.left(&load.taken, &capacity.totals))
    }

    /// [`Self::poll`] gives the answer, at the latest once the `deadline` has been handled.
    pub fn submit(&mut self, reservation: ReservationId, demand: Demand, deadline: Duration, paused: bool) {
        if let Err(error) = demand.check().and_then(|()| self.admit(reservation)) {
            return self.decisions.push_back((reservation, Err(error)));
        }
        self.last_arrival += 1;
        let arrival = self.last_arrival;
        self.arrivals.insert(reservation, arrival);
        self.deadlines.insert((deadline, arrival));
        self.waiting.insert(arrival, Waiter { reservation, demand, deadline, paused });
        self.attempt(arrival);
    }

    fn admit(&self, reservation: ReservationId) -> Result<()> {
        let known = self.held.contains_key(&reservation) || self.arrivals.contains_key(&reservation);
        ensure!(!known, InvalidArgument, "the request was made twice");
        ensure!(
            self.held.len() + self.waiting.len() < RESERVATIONS_MAX,
            LimitExceeded,
            "the cluster has reached the limit of {RESERVATIONS_MAX} reservations, held or waiting"
        );
        Ok(())
    }

    /// Enters a reservation that was granted over an earlier connection, unless its room has been given away.
    /// A node that is not live has given nothing away.
    pub fn reclaim(&mut self, reservation: ReservationId, resources: Resources, slots: Slots) -> bool {
        let room = |node: LiveNode<'_>| node.capacity.totals.room_for(&resources, &node.load.taken);
        let has_room =
            |&(id, count): &(NodeId, u32)| self.node(id).is_none_or(|node| room(node) >= count.into());
        let stands = self.admit(reservation).is_ok() && slots.iter().all(has_room);
        if stands {
            self.hold(reservation, resources, slots);
        }
        stands
    }

    fn attempt(&mut self, arrival: u64) {
        let waiter = self.waiting.get(&arrival).filter(|waiter| !waiter.paused);
        let Some(slots) = waiter.and_then(|waiter| waiter.demand.place(self.nodes())) else { return };
        let Waiter { reservation, demand, .. } = self.dequeue(arrival);
        if demand.store.is_none() {
            self.hold(reservation, demand.resources, slots.clone());
        }
        self.decisions.push_back((reservation, Ok(slots)));
    }

    fn dequeue(&mut self, arrival: u64) -> Waiter {
        let waiter = self.waiting.remove(&arrival).expect("the indexes name only waiters");
        self.arrivals.remove(&waiter.reservation);
        self.deadlines.remove(&(waiter.deadline, arrival));
        waiter
    }

    fn hold(&mut self, reservation: ReservationId, resources: Resources, slots: Slots) {
        self.book(&resources, &slots, 1);
        self.held.insert(reservation, (resources, slots));
    }

    fn book(&mut self, resources: &Resources, slots: &Slots, sign: i64) {
        for &(id, count) in slots {
            let (load, times) = (self.loads.entry(id).or_default(), sign * i64::from(count));
            load.taken.add(resources, times);
            load.slots = load.slots.saturating_add_signed(times);
            if load.slots == 0 {
                self.loads.remove(&id);
            }
        }
    }

    /// Only a request that one of the `changed` nodes has room for can have become placeable.
    fn serve(&mut self, changed: &[NodeId]) {
        let mut next = 0;
        while let Some((&arrival, _)) = self.waiting.range(next..).find(|(_, waiter)| {
            changed.iter().filter_map(|&id| self.node(id)).any(|node| waiter.demand.fits(&node))
        }) {
            self.attempt(arrival);
            next = arrival + 1;
        }
    }

    /// Ends a reservation, or a request without an answer.
    pub fn release(&mut self, reservation: ReservationId) {
        if let Some(&arrival) = self.arrivals.get(&reservation) {
            self.dequeue(arrival);
        }
        self.end_held(reservation..=reservation);
    }

    fn end_held(&mut self, reservations: RangeInclusive<ReservationId>) -> Vec<OpId> {
        let ended: Vec<_> = self.held.extract_if(reservations, |_, _| true).collect();
        ended.iter().for_each(|(_, (resources, slots))| self.book(resources, slots, -1));
        let freed: BTreeSet<_> = ended.iter().flat_map(|(_, (_, slots))| slots).map(|slot| slot.0).collect();
        if !freed.is_empty() {
            self.serve(&Vec::from_iter(freed));
        }
        ended.into_iter().map(|(reservation, _)| reservation.1).collect()
    }

    fn set_paused(&mut self, peer: PeerId, paused: bool) -> BTreeSet<u64> {
        let arrivals: BTreeSet<_> =
            self.arrivals.range(reservations_of(peer)).map(|(_, &arrival)| arrival).collect();
        for arrival in &arrivals {
            self.waiting.get_mut(arrival).expect("it is indexed").paused = paused;
        }
        arrivals
    }

    /// A peer has lost its lease. Its requests keep their places, and the reservations returned have ended.
    pub fn pause(&mut self, peer: PeerId) -> Vec<OpId> {
        self.set_paused(peer, true);
        self.end_held(reservations_of(peer))
    }

    pub fn resume(&mut self, peer: PeerId) {
        self.set_paused(peer, false).into_iter().for_each(|arrival| self.attempt(arrival));
    }

    /// Ends all that a peer holds or waits for.
    pub fn forget(&mut self, peer: PeerId) {
        self.set_paused(peer, true).into_iter().for_each(|arrival| drop(self.dequeue(arrival)));
        self.end_held(reservations_of(peer));
    }

    /// Why a request waits; `None` if it does not.
    pub fn explain(&self, reservation: ReservationId) -> Option<String> {
        Some(self.waiting.get(self.arrivals.get(&reservation)?)?.demand.obstacle(self.nodes()))
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.deadlines.first().map(|deadline| deadline.0)
    }

    /// Fails one request whose time is up, if there is one.
    pub fn expire_one(&mut self, now: Duration) -> bool {
        let Some(&(_, arrival)) = self.deadlines.first().filter(|deadline| deadline.0 <= now) else {
            return false;
        };
        let Waiter { reservation, demand, .. } = self.dequeue(arrival);
        let error = error!(Timeout, "no node was found within the wait: {}", demand.obstacle(self.nodes()));
        self.decisions.push_back((reservation, Err(error)));
        true
    }

    /// The next answer to a request.
    pub fn poll(&mut self) -> Option<(ReservationId, Result<Slots>)> {
        self.decisions.pop_front()
    }
}
