//! Divides the pulls among the rails. The next chain goes to the rail with the least in flight, so
//! rails share a transfer by their own speed, and transfers take turns.

use super::Pulling;
use crate::error::{Result, error};
use crate::memory::copy::{self, Stores};
use crate::transport::rdma::buffer::SLOT_BYTES;
use crate::transport::rdma::chain::Chain;
use crate::transport::rdma::control::{Place, ToOwner};
use crate::transport::rdma::queue::Fault;
use crate::transport::rdma::rail::{CHAIN_REQUESTS, Chunk, SLOT_CHAIN_REQUESTS, Stage};

/// The bytes of a chain: enough to hide its completion, and at the end few enough that rails end together.
const CHAIN_SIZES: std::ops::RangeInclusive<u64> = 1 << 20..=4 << 20;
const CHAINS_PER_RAIL: u64 = 4;

impl Pulling {
    /// Posts chains while a rail has room and a pull has work.
    pub(super) fn feed(&mut self) {
        let mut idle_turns = 0;
        loop {
            let with_room = self.rails.iter().enumerate().filter(|(_, rail)| rail.has_room());
            let Some((rail, _)) = with_room.min_by_key(|(_, rail)| rail.flight_bytes) else { return };
            if let Some((chunk, place)) = self.packed.pop_front() {
                self.post(rail, chunk, Some(&place), SLOT_BYTES);
            } else if idle_turns < self.turns.len() {
                self.turns.rotate_left(1);
                idle_turns = if self.take_turn(rail) { 0 } else { idle_turns + 1 };
            } else {
                return;
            }
        }
    }

    /// Starts a chunk of the pull whose turn it is; false if it has none to start.
    fn take_turn(&mut self, rail: usize) -> bool {
        let (read, step) = (self.turns[0], *CHAIN_SIZES.start());
        let rails = self.rails.iter().filter(|rail| rail.stage == Stage::Up).count() as u64;
        let pull = self.pulls.get_mut(&read).expect("pulls leave the turns when they end");
        let left: u64 = pull.untaken.iter().map(|rest| rest.end - rest.start).sum();
        let budget_bytes = (left / (rails * CHAINS_PER_RAIL) / step * step).clamp(step, *CHAIN_SIZES.end());
        let Some((range, way)) = pull.next(2 * budget_bytes) else { return false };
        if way.as_ref().is_ok_and(|way| way.needs_slot()) && self.free_slots.is_empty() {
            return false;
        }
        pull.take(range.end - range.start);
        let way = way.and_then(|way| {
            if way.reader_unpacks { self.slots.get(&self.registry).map(|_| way) } else { Ok(way) }
        });
        match way {
            Err(error) => self.divert(read, range, &error),
            Ok(way) => {
                let slot = way.needs_slot().then(|| self.free_slots.pop()).flatten();
                let chunk = Chunk { read, range: range.clone(), way, slot };
                match slot.filter(|_| way.owner_packs) {
                    Some(slot) => {
                        self.tell(&ToOwner::Pack { slot, read, range });
                        self.packing.push(chunk);
                    }
                    None => self.post(rail, chunk, None, budget_bytes),
                }
            }
        }
        true
    }

    pub(super) fn handle_packed(&mut self, slot: u8, place: Result<Place>) -> Result<()> {
        let asked = self.packing.iter().position(|chunk| chunk.slot == Some(slot));
        let chunk = self.packing.remove(asked.ok_or_else(|| error!(Io, "the owner packed a slot unasked"))?);
        match place {
            Ok(place) => self.packed.push_back((chunk, place)),
            Err(error) => {
                self.free_slots.push(slot);
                self.divert(chunk.read, chunk.range, &error);
            }
        }
        Ok(())
    }

    /// Posts as much of a chunk as one chain holds, and gives back the rest.
    fn post(&mut self, index: usize, mut chunk: Chunk, packed: Option<&Place>, budget_bytes: u64) {
        let Some(pull) = self.pulls.get_mut(&chunk.read).filter(|pull| pull.is_running()) else {
            return self.free_slots.extend(chunk.slot);
        };
        let rail = &mut self.rails[index];
        let queue = rail.queue.as_mut().expect("a rail that is up has one");
        let requests_max = if chunk.slot.is_some() { SLOT_CHAIN_REQUESTS } else { CHAIN_REQUESTS };
        let mut chain = Chain::new(requests_max, budget_bytes, queue.message_bytes_max);
        let source = packed.map(|place| (place.address, &place.table));
        let target = chunk.slot.zip(self.slots.made()).filter(|_| chunk.way.reader_unpacks);
        let target = target.map(|(slot, slots)| (slots.address + u64::from(slot) * SLOT_BYTES, &slots.table));
        if let Err(error) =
            pull.plan(&chunk.range, (source, target), (rail.pair.theirs, rail.pair.ours), &mut chain)
        {
            self.free_slots.extend(chunk.slot);
            return pull.completion.abort(&error);
        }
        let end = chunk.range.start + chain.len_bytes;
        pull.give_back(end..std::mem::replace(&mut chunk.range.end, end));
        pull.posted += 1;
        pull.completion.touch_batch(&pull.targets, &pull.indices, chunk.range.clone());
        // SAFETY: the targets lie in the pull's views or in the chunk's slot, and both are kept until the
        // chunk has left the rail: when it has landed, or after the queue pair was dropped.
        let posted = unsafe { queue.read(&chain.requests) };
        rail.push(chunk, chain.requests.len());
        if let Err(cause) = posted {
            self.lose_rail(index, Some(error!(PeerLost, "it takes no requests: {cause}")));
        }
    }

    /// Takes a rail's completions.
    pub(super) fn harvest(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        let Some((landed, fault)) = rail.queue.as_mut().map(|queue| queue.poll()) else { return };
        if rail.stage == Stage::Probing && landed > 0 {
            rail.mark_up();
        } else {
            (0..landed).for_each(|_| self.land(index));
        }
        let Some(Fault { stale_key, reason }) = fault else { return };
        match self.rails[index].oldest().filter(|chunk| !chunk.way.owner_packs).zip(stale_key) {
            // The rail is none the worse once it has a new queue pair.
            Some((chunk, position)) => {
                let pull = self.pulls.get_mut(&chunk.read).expect("a pull outlasts what it has posted");
                pull.handle_stale_key(chunk.range.start + position);
                tracing::debug!(
                    rail = self.rails[index].name,
                    "a read met memory that is no longer registered"
                );
                self.lose_rail(index, None);
            }
            None => self.lose_rail(index, Some(error!(PeerLost, "{reason}"))),
        }
    }

    fn land(&mut self, index: usize) {
        let (Chunk { read, range, way, slot }, requests) =
            self.rails[index].pop().expect("each chain is a chunk");
        let len_bytes = range.end - range.start;
        let counters = &self.registry.nics[self.rails[index].pair.ours].counters;
        counters.read_bytes.add(len_bytes);
        counters.packed_bytes.add(slot.map_or(0, |_| len_bytes));
        counters.requests.add(requests as u64);
        counters.doorbells.add(1);
        let pull = self.pulls.get_mut(&read).expect("a pull outlasts what it has posted");
        if let Some((slot, slots)) = slot.zip(self.slots.made()).filter(|_| way.reader_unpacks) {
            let (address, stores) =
                (slots.address + u64::from(slot) * SLOT_BYTES, Stores::for_transfer(pull.targets.len()));
            // SAFETY: the slot holds the chunk, and the pull holds the completion that keeps its targets writable.
            unsafe { copy::scatter(address, &pull.targets, range, stores) };
        }
        (pull.posted, pull.unlanded_bytes) = (pull.posted - 1, pull.unlanded_bytes - len_bytes);
        self.free_slots.extend(slot);
        self.advance(len_bytes);
    }
}
