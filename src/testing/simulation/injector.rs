//! Chooses the faults of a run: at random, or in a sequence that chance would rarely find.

use super::faults::Fault;
use super::network::FlowKind;
use super::oracle::{Source, SourceKind};
use super::random::{self, below, index, one_in, pick};
use super::scenario::{JOINED, KeyKind, KeySpec, LEADER, MACHINES, SECOND, Time};
use super::world::World;
use crate::testing::kernel;

pub(super) fn inject(world: &mut World) {
    if world.scenario.direct > 0 && one_in(4) && ask_returning_source(world).is_some() {
        return;
    }
    if one_in(4) && outwait_lease(world).is_some() {
        return;
    }
    if one_in(4) && isolate_owner(world).is_some() {
        return;
    }
    if one_in(12) && world.services[LEADER].is_some() {
        return restart_and_look(world);
    }
    let Some(process) = random::any(world.services.iter().copied().flatten()) else { return };
    let (service, from) = (world.processes[process].service, world.processes[process].machine);
    let fault = match below(8) {
        0 if world.scenario.is_elected && one_in(2) => Fault::Outage,
        0 | 1 => some_pause(world, process),
        2 | 3 => Fault::Partition { from, to: one_in(2).then(|| index(MACHINES)), both: !one_in(4) },
        4 | 5 => {
            let open = world.network.open_sockets(|kind| kind != FlowKind::Lifeline);
            let Some(socket) = random::any(open) else { return };
            Fault::Reset(socket)
        }
        _ => Fault::Down(service),
    };
    let fault = world.begin(fault);
    // One in five outlasts the workload, whose ops must end all the same.
    if !one_in(5) {
        let longest =
            pick(&[SECOND / 20, SECOND / 2, 2 * world.scenario.lease, 2 * world.scenario.stall_timeout]);
        world.timeline.after(below(longest), move |world| world.repair(fault));
    }
}

fn some_pause(world: &World, process: usize) -> Fault {
    if one_in(2) && world.processes[process].runs() { Fault::Suspend(process) } else { Fault::Pause(process) }
}

fn restart_leader(world: &mut World, longest: Time) {
    let fault = world.begin(Fault::Down(LEADER));
    world.sleep(below(longest));
    world.repair(fault);
}

/// Asks a new leader for every key while its owners are still on their way.
fn restart_and_look(world: &mut World) {
    restart_leader(world, pick(&[SECOND / 20, 2 * world.scenario.lease]));
    world.sleep(below(world.scenario.lease));
    (0..world.scenario.keys.len()).for_each(|key| world.look(key, None));
}

/// Keeps an owner away while its key is deleted or replaced, and the leader changes before or after that.
pub(super) fn isolate_owner(world: &mut World) -> Option<()> {
    let owner_of = |source: &Source| match source.kind {
        SourceKind::Stored { stores } => stores.into_iter().flatten().last(),
        kind => (kind == SourceKind::Published).then_some(source.process),
    };
    let listed = world.oracle.sources.iter().filter(|source| source.stands());
    let owners = listed.filter_map(|source| Some((owner_of(source)?, source.key)));
    let is_member = |owner: usize| world.processes[owner].runs() && world.processes[owner].service != LEADER;
    let (owner, key) = random::any(owners.filter(|&(owner, _)| is_member(owner)))?;
    let partition = Fault::Partition { from: world.processes[owner].machine, to: None, both: true };
    let first = world.begin(if one_in(2) { some_pause(world, owner) } else { partition });
    if one_in(3) {
        let sessions = world.network.open_sockets(|kind| kind == FlowKind::Replies);
        if let Some(socket) = sessions.filter(|&socket| kernel::ends(socket)[0] == owner).last() {
            world.begin(Fault::Reset(socket));
        }
    }
    let longest = pick(&[SECOND / 20, world.scenario.lease / 2, 3 * world.scenario.lease]);
    let (is_touched, is_alone) = (!one_in(3), one_in(2));
    for restarts in [one_in(3), false, true] {
        if restarts && world.services[LEADER].is_some() {
            // Nobody else lives to tell the next leader.
            for service in (JOINED..world.services.len()).filter(|_| is_alone) {
                if world.services[service].is_some_and(|process| process != owner) {
                    let fault = world.begin(Fault::Down(service));
                    world.timeline.after(0, move |world| world.repair(fault));
                }
            }
            restart_leader(world, longest / 2);
        } else if let Some(client) = world.any_client().filter(|_| is_touched) {
            match one_in(2) {
                true => world.delete(client, key, None),
                false => world.offer(client, key, world.scenario.keys[key].family),
            }
        }
        world.sleep(below(longest));
    }
    (first..world.faults.len()).for_each(|fault| world.repair(fault));
    world.sleep(below(2 * world.scenario.lease));
    world.look(key, None);
    Some(())
}

/// Asks the owner of a listed offer directly while it is without a leader, and just as it finds one again.
/// Either it is cut off while its offer is deleted or replaced, or the leader changes, or both.
fn ask_returning_source(world: &mut World) -> Option<()> {
    let keys = &world.scenario.keys;
    let key = random::any((0..keys.len()).filter(|&key| keys[key].family == KeyKind::Published))?;
    let (KeySpec { len, spread, .. }, lease, first) = (keys[key], world.scenario.lease, world.faults.len());
    let to = world.scenario.services[LEADER].machine;
    let (owner, reader) = (world.client_apart_from(to)?, world.client_apart_from(to)?);
    let (from, version) = (world.processes[owner].machine, world.new_version());
    let content = world.oracle.add_content(key, version);
    world.offer_part(owner, content, 0..len, KeyKind::Published, false);
    world.sleep(8 * world.scenario.latency);
    let ask = |world: &mut World| {
        if world.processes[reader].runs() {
            world.fetch_whole(reader, key, Some(version), 1, Some(owner));
        }
    };
    let remover = world.client_apart_from(from).filter(|_| !one_in(3));
    if let Some(remover) = remover {
        world.begin(Fault::Partition { from, to: Some(to), both: true });
        if !spread && one_in(3) {
            let replacement = world.oracle.add_content(key, version);
            world.offer_part(remover, replacement, 0..len, KeyKind::Stored, false);
        } else {
            world.delete(remover, key, Some(version));
        }
        let pause = one_in(2).then(|| world.begin(some_pause(world, owner)));
        world.run_until(2 * lease, |world| world.oracle.contents[content].removed.is_some());
        if let Some(pause) = pause {
            world.repair(pause);
        }
    }
    ask(world);
    if (remover.is_none() || one_in(2)) && world.services[LEADER].is_some() {
        restart_leader(world, SECOND / 20);
    }
    (first..world.faults.len()).for_each(|fault| world.repair(fault));
    let session = |world: &World| {
        let sessions = world.network.open_sockets(|kind| kind == FlowKind::Replies);
        sessions.filter(|&socket| kernel::ends(socket)[0] == owner).max()
    };
    let last = session(world);
    world.run_until(lease, |world| session(world) > last);
    for _ in 0..3 {
        ask(world);
        world.sleep(below(3 * world.scenario.latency));
    }
    Some(())
}

/// Pauses an owner for longer than its lease, while a read and a `delete` of its key are on their way to it.
fn outwait_lease(world: &mut World) -> Option<()> {
    let is_offered = |source: &&Source| source.kind == SourceKind::Published && source.stands();
    let &Source { process, key, .. } = random::any(world.oracle.sources.iter().filter(is_offered))?;
    let (fault, lease) = (world.begin(some_pause(world, process)), world.scenario.lease);
    world.timeline.after(lease + below(lease), move |world| world.repair(fault));
    if let Some(client) = world.any_client() {
        world.fetch_whole(client, key, None, 1, (world.scenario.direct > 0).then_some(process));
        world.delete(client, key, None);
    }
    Some(())
}
