//! One run: work under faults, then repairs, an audit of what must have survived, and cleaning up.

use std::collections::BTreeSet;

use super::injector::{inject, isolate_owner};
use super::network::Network;
use super::oracle::{Counts, Invariant};
use super::random::{below, one_in, pick};
use super::scenario::{LEADER, SECOND, Scenario};
use super::survival;
use super::world::World;
use crate::os::thread::lock;
use crate::testing::kernel::{self, Machine};

const ACTIONS: usize = 32;
/// No op outlasts the workload by this many stall timeouts, whatever fault goes on.
const PATIENCE: u64 = 12;
/// How often the audit and the cleaning are tried while the cluster recovers, and how far apart.
const ROUNDS: usize = 24;
const ROUND: u64 = SECOND / 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Report {
    pub broken: Option<(Invariant, String)>,
    pub counts: Counts,
    /// Of every event, its time, and every outcome.
    pub digest: u64,
}

pub(super) fn run(seed: u64, traced: bool) -> Report {
    let _machine = Machine::boot(seed);
    let mut world = World::new(Scenario::draw(), traced);
    trace!(world.timeline, "{:?}", world.scenario);
    for phase in [exercise, recover, audit, clean_up, shut_down] {
        if world.oracle.broken.is_none() {
            phase(&mut world);
        }
    }
    let counts = Counts { microseconds: world.timeline.now(), ..world.oracle.counts };
    Report { broken: world.oracle.broken.take(), counts, digest: world.timeline.digest() }
}

fn exercise(world: &mut World) {
    (0..world.services.len()).for_each(|service| world.start(service));
    world.sleep(40 * world.scenario.latency);
    for _ in 0..ACTIONS {
        if below(32) < world.scenario.faults {
            inject(world)
        } else {
            world.act()
        }
        let (latency, copy_step) = (world.scenario.latency, world.scenario.copy_step);
        world.sleep(below(pick(&[1, latency, 4 * latency, 8 * latency, 3 * copy_step, SECOND / 3])));
    }
    // Nothing later deletes what has to survive this.
    if world.scenario.faults > 0 && one_in(4) {
        isolate_owner(world);
    }
    if world.scenario.unlisted > 0 && one_in(2) {
        world.cancel_then_send();
        world.wait_then_publish();
    }
    await_ops(world);
}

/// Waits for the ops to end, but for those of paused processes.
fn await_ops(world: &mut World) {
    let stuck = |world: &World| {
        world.callers.pending_keys.iter().position(|pending| world.processes[pending.process].runs())
    };
    if !world.run_until(PATIENCE * world.scenario.stall_timeout, |world| stuck(world).is_none())
        && let Some(pending) = stuck(world).map(|pending| &world.callers.pending_keys[pending])
    {
        let how =
            format!("{:?} of key {} by process {} never ends", pending.verb, pending.key, pending.process);
        world.oracle.report(Invariant::NoHang, how);
    }
}

fn recover(world: &mut World) {
    (0..world.faults.len()).for_each(|fault| world.repair(fault));
    world.run_until(SECOND, |world| world.services.iter().all(Option::is_some));
    await_ops(world);
}

/// Repeats a round until it finds nothing `amiss`.
fn insist(world: &mut World, invariant: Invariant, amiss: impl Fn(&mut World) -> Option<String>) {
    for round in 1..=ROUNDS {
        match amiss(world) {
            Some(how) if round == ROUNDS => world.oracle.report(invariant, how),
            Some(_) if world.oracle.broken.is_none() => world.sleep(ROUND),
            _ => return,
        }
    }
}

fn audit(world: &mut World) {
    // Whatever is to come back has done so when the last leader takes changes.
    if world.leaders().count() > 1 {
        world.sleep(2 * world.scenario.lease);
    }
    trace!(world.timeline, "AUDIT");
    fetch_removed(world);
    let last_start = world.leaders().last().map_or(0, |leader| world.processes[leader].started);
    let mut owed = BTreeSet::new();
    for (index, content) in world.oracle.contents.iter().enumerate() {
        if survival::is_owed(world, index) {
            world.oracle.counts.inherited += u64::from(content.made_at < last_start);
            owed.insert((content.key, content.version, None));
        }
    }
    for source in world.lasting_unlisted() {
        let content = &world.oracle.contents[source.content.expect("only a relay has none")];
        if world.oracle.range_of(source).len() == world.scenario.keys[source.key].len {
            owed.insert((source.key, content.version, Some(source.process)));
        }
    }
    world.oracle.counts.survivors += owed.len() as u64;
    world.callers.fetched.clear();
    insist(world, Invariant::NothingIsLost, |world| {
        // A value on disk needs room to come back.
        world.unpin_all();
        for &(key, version, from) in &owed {
            if let Some(client) = world.any_client()
                && !world.callers.fetched.contains(&(key, version, from))
            {
                world.fetch_whole(client, key, Some(version), 1, from);
            }
        }
        await_ops(world);
        let (key, version, _) = owed.iter().find(|owed| !world.callers.fetched.contains(owed))?;
        Some(format!("version {version} of {} is lost", world.scenario.keys[*key].name))
    });
}

/// Fetches what has been deleted or replaced. The oracle objects if any is still there.
fn fetch_removed(world: &mut World) {
    let removed = world.oracle.contents.iter().filter(|content| content.removed.is_some());
    for (key, version) in BTreeSet::from_iter(removed.map(|content| (content.key, content.version))) {
        world.look(key, Some(version));
    }
    await_ops(world);
}

fn clean_up(world: &mut World) {
    trace!(world.timeline, "CLEAN UP");
    insist(world, Invariant::NothingIsLeft, |world| {
        world.unpin_all();
        world.withdraw_unlisted();
        for key in 0..world.scenario.keys.len() {
            if let Some(client) = world.any_client() {
                world.delete(client, key, None);
            }
        }
        await_ops(world);
        world.sleep(4 * world.scenario.latency);
        leftover(world)
    });
}

fn leftover(world: &mut World) -> Option<String> {
    for service in 0..world.services.len() {
        let Some(process) = world.services[service] else {
            return Some(format!("service {service} has no process"));
        };
        world.enter(process);
        let stats = world.processes[process].running.as_ref().expect("it is alive").stats();
        world.collect(process);
        if !stats.as_ref().is_ok_and(|stats| stats.offers + stats.ops == 0) {
            return Some(format!("process {process} has {stats:?}"));
        }
    }
    let nodes = lock(world.processes[world.services[LEADER]?].leader_tasks.as_ref()?).directory.nodes();
    let used =
        nodes.iter().map(|node| node.keys + node.values + node.store_used_bytes + node.spill_used_bytes);
    if nodes.len() != world.scenario.nodes || used.sum::<u64>() > 0 {
        return Some(format!("the nodes are {nodes:?}"));
    }
    let lent = world.oracle.buffers.iter().position(|buffer| buffer.is_lent())?;
    Some(format!("buffer {lent} is still held"))
}

fn shut_down(world: &mut World) {
    // What still copies has had no op for a while, and gets the chance to show it.
    world.run_until(SECOND, |world| world.processes.iter().all(|process| process.jobs.is_empty()));
    world.services.clone().into_iter().rev().flatten().for_each(|process| world.end(process, false));
    world.oracle.check_memory();
    world.timeline.clear();
    world.network = Network::default();
    drop(kernel::with(|kernel| std::mem::take(&mut kernel.sent)));
    let open = kernel::with(|kernel| kernel.sockets.iter().position(|socket| socket.descriptors > 0));
    if let Some(socket) = open {
        world.oracle.report(Invariant::NothingIsLeft, format!("socket {socket} is still open"));
    }
}
