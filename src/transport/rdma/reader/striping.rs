//! Divides the pulls among the rails. The next chain goes to the rail with the least in flight, so
//! rails share a transfer by their own speed, and transfers take turns.

use super::ReaderTask;
use crate::error::{Result, error};
use crate::memory::copy::{self, Stores};
use crate::os::thread::lock;
use crate::transport::rdma::buffer::{Buffer, SLOT_BYTES};
use crate::transport::rdma::chain::Chain;
use crate::transport::rdma::control::ToOwner;
use crate::transport::rdma::queue_pair::Fault;
use crate::transport::rdma::rail::{CHAIN_REQUESTS, RailState, SLOT_CHAIN_REQUESTS, Stripe};

/// The bytes of a chain: enough to hide its completion, and at the end few enough that rails end together.
const CHAIN_SIZES: std::ops::RangeInclusive<u64> = 1 << 20..=4 << 20;
const CHAINS_PER_RAIL: u64 = 4;

impl ReaderTask {
    /// Posts chains while a rail has room and a pull has work.
    pub(super) fn feed(&mut self) {
        let mut idle_turns = 0;
        loop {
            let with_room = self.rails.iter().enumerate().filter(|(_, rail)| rail.has_room());
            let Some((rail, _)) = with_room.min_by_key(|(_, rail)| rail.flight_bytes) else { return };
            if let Some((stripe, remote)) = self.packed.pop_front() {
                self.post(rail, stripe, Some(&remote), SLOT_BYTES);
            } else if idle_turns < self.turns.len() {
                self.turns.rotate_left(1);
                idle_turns = if self.take_turn(rail) { 0 } else { idle_turns + 1 };
            } else {
                return;
            }
        }
    }

    /// Starts a stripe of the pull whose turn it is; false if it has none to start.
    fn take_turn(&mut self, rail: usize) -> bool {
        let (read, step) = (self.turns[0], *CHAIN_SIZES.start());
        let rails = self.rails.iter().filter(|rail| rail.state == RailState::Up).count() as u64;
        let pull = self.pulls.get_mut(&read).expect("pulls leave the turns when they end");
        let left: u64 = pull.untaken.iter().map(|rest| rest.end - rest.start).sum();
        let budget_bytes = (left / (rails * CHAINS_PER_RAIL) / step * step).clamp(step, *CHAIN_SIZES.end());
        let Some((range, mode)) = pull.next(2 * budget_bytes) else { return false };
        if mode.as_ref().is_ok_and(|mode| mode.needs_slot()) && self.free_slots.is_empty() {
            return false;
        }
        pull.take(range.end - range.start);
        let mode = mode.and_then(|mode| {
            if mode.reader_unpacks { self.slots.get(&self.registrar).map(|_| mode) } else { Ok(mode) }
        });
        match mode {
            Err(error) => self.fall_back(read, range, &error),
            Ok(mode) => {
                let slot = mode.needs_slot().then(|| self.free_slots.pop()).flatten();
                let stripe = Stripe { read, range: range.clone(), mode, slot, requests: 0 };
                match slot.filter(|_| mode.owner_packs) {
                    Some(slot) => {
                        self.context.tell(&ToOwner::Pack { slot, read, range });
                        self.packing.push(stripe);
                    }
                    None => self.post(rail, stripe, None, budget_bytes),
                }
            }
        }
        true
    }

    pub(super) fn handle_packed(&mut self, slot: u8, remote: Result<Buffer>) -> Result<()> {
        let asked = self.packing.iter().position(|stripe| stripe.slot == Some(slot));
        let stripe = self.packing.remove(asked.ok_or_else(|| error!(Io, "the owner packed a slot unasked"))?);
        match remote {
            Ok(remote) => self.packed.push_back((stripe, remote)),
            Err(error) => {
                self.free_slots.push(slot);
                self.fall_back(stripe.read, stripe.range, &error);
            }
        }
        Ok(())
    }

    /// Posts as much of a stripe as one chain holds, and gives back the rest.
    fn post(&mut self, index: usize, mut stripe: Stripe, packed: Option<&Buffer>, budget_bytes: u64) {
        let Some(pull) = self.pulls.get_mut(&stripe.read).filter(|pull| pull.is_running()) else {
            return self.free_slots.extend(stripe.slot);
        };
        let rail = &mut self.rails[index];
        let queue = rail.queue.as_mut().expect("a rail that is up has one");
        let requests_max = if stripe.slot.is_some() { SLOT_CHAIN_REQUESTS } else { CHAIN_REQUESTS };
        let mut chain = Chain::new(requests_max, budget_bytes, queue.message_bytes_max);
        let source = packed.map(|remote| (remote.address, &remote.table));
        let target = stripe.slot.zip(self.slots.made()).filter(|_| stripe.mode.reader_unpacks);
        let target = target.map(|(slot, slots)| (slots.slot(slot), &slots.table));
        let nics = (rail.pair.theirs, rail.pair.ours);
        if let Err(error) = pull.plan(&stripe.range, (source, target), nics, &mut chain) {
            self.free_slots.extend(stripe.slot);
            return pull.completion.abort(&error);
        }
        let end = stripe.range.start + chain.len_bytes;
        pull.give_back(end..std::mem::replace(&mut stripe.range.end, end));
        pull.posted += 1;
        pull.touch(stripe.range.clone());
        // SAFETY: the targets lie in the pull's views or in the stripe's slot, and both are kept until the
        // stripe has left the rail: when it has landed, or after the queue pair was dropped.
        let posted = unsafe { queue.read(&chain.requests) };
        rail.push(Stripe { requests: chain.requests.len(), ..stripe });
        if let Err(cause) = posted {
            self.lose_rail(index, Some(error!(PeerLost, "it takes no requests: {cause}")));
        }
    }

    /// Takes a rail's completions.
    pub(super) fn poll_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        let Some((landed, fault)) = rail.queue.as_mut().map(|queue| queue.poll()) else { return };
        if rail.state == RailState::Probing && landed > 0 {
            rail.mark_up();
        } else {
            (0..landed).for_each(|_| self.land(index));
        }
        let Some(Fault { stale_key, reason }) = fault else { return };
        let rail = &self.rails[index];
        match rail.oldest().filter(|stripe| !stripe.mode.owner_packs).zip(stale_key) {
            // The rail is none the worse once it has a new queue pair.
            Some((stripe, position)) => {
                let pull = self.pulls.get_mut(&stripe.read).expect("a pull outlasts what it has posted");
                pull.handle_stale_key(stripe.range.start + position);
                tracing::debug!(rail = rail.name, "a read met memory that is no longer registered");
                self.lose_rail(index, None);
            }
            None => self.lose_rail(index, Some(error!(PeerLost, "{reason}"))),
        }
    }

    fn land(&mut self, index: usize) {
        let Stripe { read, range, mode, slot, requests } =
            self.rails[index].pop().expect("each chain is a stripe");
        let len_bytes = range.end - range.start;
        let pull = self.pulls.get_mut(&read).expect("a pull outlasts what it has posted");
        if !pull.is_look() {
            let mut stats = lock(&self.registrar.nics[self.rails[index].pair.ours].stats);
            stats.read_bytes += len_bytes;
            stats.packed_bytes += slot.map_or(0, |_| len_bytes);
            stats.requests += requests as u64;
            stats.doorbells += 1;
        }
        if let Some((slot, slots)) = slot.zip(self.slots.made()).filter(|_| mode.reader_unpacks) {
            let (address, stores) = (slots.slot(slot), Stores::for_transfer(pull.targets.len()));
            // SAFETY: the slot holds the stripe, and the pull holds the completion or the look that keeps its
            // targets writable.
            unsafe { copy::scatter(address, &pull.targets, range, stores) };
        }
        (pull.posted, pull.unlanded_bytes) = (pull.posted - 1, pull.unlanded_bytes - len_bytes);
        self.free_slots.extend(slot);
        self.advance(len_bytes);
    }
}
