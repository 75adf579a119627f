//! One run: work under faults, then repairs, an audit of what must have survived, and cleaning up.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::time::Duration;

use super::calls::Call;
use super::dice::{below, one_in, pick};
use super::ledger::{Promise, Tally};
use super::plan::{LEADER, Plan, SECOND};
use super::world::World;
use crate::os::thread::lock;
use crate::peer::FetchOptions;
use crate::testing::kernel::{self, Machine};

const ACTIONS: usize = 32;
/// No op outlasts the workload by this many stall timeouts, whatever fault goes on.
const PATIENCE: u64 = 12;
/// How often the audit and the cleaning are tried while the cluster recovers, and how far apart.
const ROUNDS: usize = 24;
const ROUND: u64 = SECOND / 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Report {
    pub broken: Option<(Promise, String)>,
    pub tally: Tally,
    /// Of every event, its time, and every outcome.
    pub digest: u64,
}

pub(super) fn run(seed: u64, traced: bool) -> Report {
    let _machine = Machine::boot(seed);
    drop(Call::take_all());
    let mut world = World::new(Plan::draw(), traced);
    trace!(world, "{:?}", world.plan);
    for phase in [World::exercise, World::recover, World::audit, World::clean_up, World::shut_down] {
        if world.ledger.broken.is_none() {
            phase(&mut world);
        }
    }
    let tally = Tally { microseconds: world.now, ..world.ledger.tally };
    Report { broken: world.ledger.broken.take(), tally, digest: world.digest.finish() }
}

impl Drop for World {
    fn drop(&mut self) {
        kernel::with(|kernel| kernel.exiting = true);
    }
}

impl World {
    fn exercise(&mut self) {
        (0..self.seats.len()).for_each(|seat| self.start(seat));
        self.sleep(40 * self.plan.latency);
        for _ in 0..ACTIONS {
            if below(32) < self.plan.faults {
                self.inject()
            } else {
                self.act()
            }
            let (latency, copy_step) = (self.plan.latency, self.plan.copy_step);
            self.sleep(below(pick(&[1, latency, 4 * latency, 8 * latency, 3 * copy_step, SECOND / 3])));
        }
        // Nothing later deletes what has to survive this.
        if self.plan.faults > 0 && one_in(4) {
            self.strand();
        }
        self.await_ops();
    }

    /// Those of paused processes need not end.
    fn await_ops(&mut self) {
        let stuck = |world: &Self| {
            world.callers.errands.iter().position(|errand| world.processes[errand.process].runs())
        };
        if !self.run_until(PATIENCE * self.plan.stall_timeout, |world| stuck(world).is_none())
            && let Some(errand) = stuck(self).map(|errand| &self.callers.errands[errand])
        {
            let how =
                format!("{:?} of key {} by process {} never ends", errand.verb, errand.key, errand.process);
            self.ledger.report(Promise::NoHang, how);
        }
    }

    fn recover(&mut self) {
        (0..self.faults.len()).for_each(|fault| self.repair(fault));
        self.run_until(SECOND, |world| world.seats.iter().all(Option::is_some));
        self.await_ops();
    }

    /// Repeats a round until it finds nothing `amiss`.
    fn insist(&mut self, promise: Promise, amiss: impl Fn(&mut Self) -> Option<String>) {
        for round in 1..=ROUNDS {
            match amiss(self) {
                Some(how) if round == ROUNDS => self.ledger.report(promise, how),
                Some(_) if self.ledger.broken.is_none() => self.sleep(ROUND),
                _ => return,
            }
        }
    }

    fn audit(&mut self) {
        // Whatever is to come back has done so when the last leader takes changes.
        if self.leaders().count() > 1 {
            self.sleep(2 * self.plan.lease);
        }
        trace!(self, "AUDIT");
        self.fetch_removed();
        let owed: Vec<_> = (0..self.ledger.contents.len()).filter(|&content| self.is_owed(content)).collect();
        let last_start = self.leaders().last().map_or(0, |leader| self.processes[leader].started);
        let is_heirloom = |&&content: &&usize| self.ledger.contents[content].made_at < last_start;
        self.ledger.tally.heirlooms += owed.iter().filter(is_heirloom).count() as u64;
        let mut owed: Vec<_> = owed
            .into_iter()
            .map(|content| &self.ledger.contents[content])
            .map(|content| (content.key, content.version))
            .collect();
        owed.sort_unstable();
        owed.dedup();
        self.ledger.tally.survivors += owed.len() as u64;
        self.callers.fetched.clear();
        self.insist(Promise::NothingIsLost, |world| {
            // A value on disk needs room to come back.
            world.unpin_all();
            for &(key, version) in &owed {
                if let Some(client) =
                    world.any_client().filter(|_| !world.callers.fetched.contains(&(key, version)))
                {
                    let options = FetchOptions::default().version(version).wait(Duration::ZERO);
                    world.fetch(client, vec![(key, 0..world.plan.keys[key].len)], &options);
                }
            }
            world.await_ops();
            let (key, version) = owed.iter().find(|owed| !world.callers.fetched.contains(owed))?;
            Some(format!("version {version} of {} is lost", world.plan.keys[*key].name))
        });
    }

    /// The ledger objects if one of them is still there.
    fn fetch_removed(&mut self) {
        let removed = self.ledger.contents.iter().filter(|content| content.removed.is_some());
        for (key, version) in BTreeSet::from_iter(removed.map(|content| (content.key, content.version))) {
            self.look(key, Some(version));
        }
        self.await_ops();
    }

    fn clean_up(&mut self) {
        trace!(self, "CLEAN UP");
        self.insist(Promise::NothingIsLeft, |world| {
            world.unpin_all();
            for key in 0..world.plan.keys.len() {
                world.any_client().into_iter().for_each(|client| world.delete(client, key, None));
            }
            world.await_ops();
            world.sleep(4 * world.plan.latency);
            world.leftover()
        });
    }

    fn leftover(&mut self) -> Option<String> {
        for seat in 0..self.seats.len() {
            let Some(process) = self.seats[seat] else { return Some(format!("seat {seat} is empty")) };
            self.enter(process);
            let stats = self.processes[process].peer().stats();
            self.collect(process);
            if !stats.as_ref().is_ok_and(|stats| stats.offers + stats.ops == 0) {
                return Some(format!("process {process} has {stats:?}"));
            }
        }
        let nodes = lock(self.processes[self.seats[LEADER]?].hub.as_ref()?).directory.nodes();
        let used =
            nodes.iter().map(|node| node.keys + node.values + node.store_used_bytes + node.spill_used_bytes);
        if nodes.len() != self.plan.nodes || used.sum::<u64>() > 0 {
            return Some(format!("the nodes are {nodes:?}"));
        }
        self.ledger
            .buffers
            .iter()
            .position(|buffer| buffer.is_lent())
            .map(|buffer| format!("buffer {buffer} is still held"))
    }

    fn shut_down(&mut self) {
        // What still copies has had no op for a while, and gets the chance to show it.
        self.run_until(SECOND, |world| world.processes.iter().all(|process| process.jobs.is_empty()));
        self.seats.clone().into_iter().rev().flatten().for_each(|process| self.end(process, false));
        self.ledger.check_memory();
        self.events.clear();
        self.wires.clear();
        drop(kernel::with(|kernel| std::mem::take(&mut kernel.sent)));
        if let Some(socket) =
            kernel::with(|kernel| kernel.sockets.iter().position(|socket| socket.descriptors > 0))
        {
            self.ledger.report(Promise::NothingIsLeft, format!("socket {socket} is still open"));
        }
    }
}
