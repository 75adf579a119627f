//! Whose offers and values must outlive the changes of leader. It goes by the faults alone.
//!
//! An election carries the deletions for everyone. Without one, a member must have been undisturbed at
//! every change: the owner itself, or one that is sure to be a carrier.

use std::ops::Range;

use super::faults::Fault;
use super::scenario::{JOINED, SECOND, Time};
use super::world::World;
use crate::testing::kernel;

/// A member has been admitted, and has heard from its leader, this long after it could.
const SETTLED: Time = SECOND / 2;
/// The longest that a connection takes to resume after a partition.
const RETRANSMISSION: Time = SECOND;
/// Clients are all carriers only if there are no more than this.
const PEER_CARRIERS: usize = 2;

/// Whether a content must be there once every fault is over.
pub(super) fn is_owed(world: &World, content: usize) -> bool {
    let made_at = world.oracle.contents[content].made_at;
    let keeps = |owner: usize| world.processes[owner].is_alive() && must_survive(world, owner, made_at);
    world.oracle.is_owed(content, keeps)
}

/// Whether an owner must keep what it had listed at that time.
fn must_survive(world: &World, owner: usize, listed: Time) -> bool {
    let (World { scenario, processes, .. }, leaders) = (world, Vec::from_iter(world.leaders()));
    let is_later = |pair: &&[usize]| processes[pair[0]].ended.is_some_and(|ended| ended >= listed);
    let changes = || leaders.windows(2).filter(is_later);
    let is_carrier = |process: usize| {
        let service = processes[process].service;
        let first_end = changes().next().and_then(|pair| processes[pair[0]].ended);
        let has_few_clients = scenario.clients().len() <= PEER_CARRIERS;
        let is_chosen = if service < scenario.nodes { service == JOINED } else { has_few_clients };
        is_chosen && first_end.is_some_and(|end| processes[process].started + SETTLED < end)
    };
    let is_witness =
        |process| changes().all(|pair| is_undisturbed(world, process, pair, is_carrier(process)));
    scenario.is_elected
        || is_witness(owner)
        || (0..processes.len()).any(|process| is_carrier(process) && is_witness(process))
}

fn is_undisturbed(world: &World, process: usize, leaders: &[usize], is_carrier: bool) -> bool {
    let World { scenario, processes, faults, network, .. } = world;
    let (own, old, new) = (&processes[process], &processes[leaders[0]], &processes[leaders[1]]);
    let (ended, lease) = (old.ended.expect("it has a successor"), scenario.lease);
    // A member has its place again a lease after a fault, and a new leader has admitted it after another.
    let change = ended.saturating_sub(2 * lease + RETRANSMISSION)..new.started + 2 * lease + SETTLED;
    let meets = |time: &Range<Time>| time.start < change.end && change.start < time.end;
    let disturbs = |fault: Fault, time: &Range<Time>| match fault {
        // A carrier sees that the leader is stopped, and so that it does not go on.
        Fault::Pause(paused) if paused == leaders[0] && is_carrier && time.end > ended => {
            time.start < own.started + SETTLED || (leaders[0] > 0 && time.start < old.started + 2 * lease)
        }
        Fault::Pause(paused) | Fault::Suspend(paused) => paused == process || leaders.contains(&paused),
        Fault::Partition { from, to, .. } => {
            let cuts = |one, other| from == one && to.is_none_or(|to| to == other);
            own.machine != old.machine && (cuts(own.machine, old.machine) || cuts(old.machine, own.machine))
        }
        Fault::Reset(socket) => network.is_session(socket) && kernel::ends(socket).contains(&process),
        Fault::Down(_) | Fault::Outage => false,
    };
    // After a reboot, members count only on that leader which they have seen start.
    let is_cut_short = scenario.reboots && leaders[0] == 0 && new.ended.is_some_and(|end| end < change.end);
    own.ended.is_none_or(|end| end > change.end)
        && !is_cut_short
        && !faults.iter().any(|span| meets(&span.time) && disturbs(span.fault, &span.time))
}
