//! Searches every interleaving for 3 devices, and simulates seeded ones for 64.

use std::hash::BuildHasher;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustc_hash::FxHashSet;

use super::world::{Event, Job, Workload, World};
use super::*;
use crate::error::ErrorKind;

fn read(reader: usize, owner: usize) -> Job {
    Job::Read { reader, owner }
}

fn three_devices(jobs: &[Job], pairs_max: usize) -> Workload {
    let groups = vec![vec![0, 1, 2], vec![2, 1]];
    let used = |group| jobs.iter().any(|job| matches!(job, Job::Collect(other) if *other >= group));
    let groups = groups.into_iter().enumerate().filter(|group| used(group.0)).map(|group| group.1).collect();
    Workload { devices: 3, groups, jobs: jobs.to_vec(), pairs_max, by_arrival: false }
}

fn ring() -> Workload {
    three_devices(&[read(0, 1), read(1, 2), read(2, 0)], 2)
}

/// Visits every state that at most `faults` faults lead to. Returns their number, or the stuck devices.
fn search(load: &Workload, faults: usize) -> Result<usize, Vec<usize>> {
    let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
    let (mut seen, mut open) = (FxHashSet::default(), vec![(World::new(load), faults)]);
    while let Some((world, faults)) = open.pop() {
        let events: Vec<_> = (0..load.devices).flat_map(|device| world.events(load, device)).collect();
        if events.is_empty() {
            world.verdict(load)?;
        }
        let possible_faults =
            (0..load.devices).filter(|_| faults > 0).flat_map(|device| world.faults(device));
        let free = events.into_iter().map(|event| (event, 0));
        for (event, cost) in free.chain(possible_faults.map(|fault| (fault, 1))) {
            let mut next = (world.clone(), faults - cost);
            next.0.apply(load, event);
            if seen.insert(hasher.hash_one(&next)) {
                open.push(next);
            }
            assert!(open.len() < 10_000, "a run of {load:?} does not end");
        }
    }
    Ok(seen.len())
}

#[track_caller]
fn assert_sound(load: &Workload, faults: usize) -> usize {
    search(load, faults).unwrap_or_else(|stuck| panic!("devices {stuck:?} are stuck in {load:?}"))
}

/// Every multiset of `count` transfers and collectives among 3 devices.
fn patterns(count: usize) -> Vec<Vec<Job>> {
    let reads = (0..3).flat_map(|reader| [1, 2].map(|step| read(reader, (reader + step) % 3)));
    let kinds: Vec<_> = reads.chain([Job::Collect(0), Job::Collect(1)]).collect();
    let mut picks = vec![vec![]];
    for _ in 0..count {
        let grow = |pick: &Vec<usize>| -> Vec<_> {
            let first = pick.last().copied().unwrap_or(0);
            (first..kinds.len()).map(|kind| [&pick[..], &[kind]].concat()).collect()
        };
        picks = picks.iter().flat_map(grow).collect();
    }
    picks.iter().map(|pick| pick.iter().map(|&kind| kinds[kind].clone()).collect()).collect()
}

#[test]
fn no_interleaving_deadlocks_a_ring_of_three() {
    assert_sound(&ring(), 0);
}

#[test]
fn arrival_order_deadlocks_a_ring_of_three() {
    assert_eq!(search(&Workload { by_arrival: true, ..ring() }, 0), Err(vec![0, 1, 2]));
}

#[test]
fn a_cancel_kill_or_freeze_at_any_moment_fails_only_its_own_steps() {
    assert_sound(&three_devices(&[read(0, 1), read(1, 0)], 2), 1);
    assert_sound(&three_devices(&[read(0, 1), read(1, 2)], 1), 1);
    assert_sound(&three_devices(&[Job::Collect(0)], 2), 1);
}

#[test]
fn a_full_cache_aborts_no_call() {
    assert_sound(&three_devices(&[read(0, 1), read(0, 1), read(0, 2)], 1), 0);
    assert_sound(&three_devices(&[read(1, 0), read(1, 0), read(2, 0)], 1), 0);
}

#[test]
#[ignore = "for make test-full"]
fn every_pattern_among_three_devices_is_sound() {
    for (count, pairs_max, faults) in [(2, 1, 1), (2, 2, 1), (3, 1, 0), (3, 2, 0)] {
        let states_of = |jobs: &Vec<Job>| assert_sound(&three_devices(jobs, pairs_max), faults);
        let states: usize = patterns(count).iter().map(states_of).sum();
        println!("{count} steps, {pairs_max} communicators, {faults} faults: {states} states");
    }
    println!("a ring with a fault: {} states", assert_sound(&ring(), 1));
    for jobs in [&[read(0, 1), read(1, 0)][..], &[Job::Collect(0)]] {
        println!("{jobs:?} with two faults: {} states", assert_sound(&three_devices(jobs, 2), 2));
    }
}

/// Runs random transfers and overlapping groups to their end. Returns the share of jobs that succeeded.
fn simulate(seed: u8, jobs: usize, mut faults: usize, by_arrival: bool) -> Result<f64, Vec<usize>> {
    const DEVICES: usize = 64;
    let mut rng = TestRng::from_seed(RngAlgorithm::XorShift, &[seed + 1; 16]);
    let mut below = |bound: usize| (rng.next_u64() % bound as u64) as usize;
    let group = |size| {
        let (first, stride) = (below(DEVICES), 2 * below(DEVICES / 2) + 1);
        (0..size).map(|rank| (first + rank * stride) % DEVICES).collect()
    };
    let groups = [2, 3, 4, 8, 8, 8, 16, DEVICES].map(group).to_vec();
    let job = |_| match (below(DEVICES), below(16)) {
        (_, 0) => Job::Collect(below(groups.len())),
        (reader, _) => read(reader, (reader + 1 + below(DEVICES - 1)) % DEVICES),
    };
    let jobs = (0..jobs).map(job).collect();
    let load =
        Workload { devices: DEVICES, groups, jobs, pairs_max: [2, 4, 64][seed as usize % 3], by_arrival };

    let mut world = World::new(&load);
    for _ in 0..1000 * load.jobs.len() {
        let first = below(DEVICES);
        let mut choices = (0..DEVICES).map(|device| world.events(&load, (first + device) % DEVICES));
        let Some(mut events) = choices.find(|events| !events.is_empty()) else {
            return world.verdict(&load).map(|succeeded| succeeded as f64 / load.jobs.len() as f64);
        };
        if faults > 0 && below(load.jobs.len() / 2) == 0 {
            let possible_faults: Vec<Event> = world.faults(first);
            if !possible_faults.is_empty() {
                (events, faults) = (possible_faults, faults - 1);
            }
        }
        world.apply(&load, events[below(events.len())]);
    }
    panic!("seed {seed} does not end");
}

fn assert_simulations_end(seeds: std::ops::Range<u8>, jobs: usize) {
    for seed in seeds {
        assert_eq!(simulate(seed, jobs, 0, false), Ok(1.0), "seed {seed}");
        let share = simulate(seed, jobs, 12, false);
        assert!(matches!(share, Ok(0.5..1.0)), "seed {seed}: {share:?}");
    }
}

#[test]
fn sixty_four_devices_finish_through_cancels_kills_and_freezes() {
    assert_simulations_end(0..3, 400);
}

#[test]
#[ignore = "for make test-full"]
fn sixty_four_devices_finish_under_many_seeds() {
    assert_simulations_end(3..103, 2000);
}

#[test]
fn arrival_order_deadlocks_sixty_four_devices() {
    assert!(simulate(2, 400, 0, true).is_err());
}

#[test]
fn a_step_is_underway_only_once_it_has_started_on_both_ranks() {
    let (reader, owner) = (RankId(1), RankId(2));
    let mut order = Order::new(reader, 1);
    order.read(owner, ());
    let Some(Action::Send(_, Message::Request(step, _))) = order.poll_action() else { panic!("no request") };
    order.handle(owner, Message::Propose(step, 7)).unwrap();
    let actions: Vec<_> = std::iter::from_fn(|| order.poll_action()).collect();
    let [Action::Send(_, Message::Commit(_, 8)), Action::Launch(_)] = actions[..] else {
        panic!("{actions:?}")
    };
    order.start();
    assert_eq!(order.poll_action(), None);
    order.handle(owner, Message::Started(step)).unwrap();
    assert_eq!(order.poll_action(), Some(Action::Underway(step)));
}

/// A rank of which another has requested this step.
fn requested() -> (Order<()>, StepId) {
    let (me, coordinator) = (RankId(1), RankId(2));
    let comm = Comm::Pair { ranks: [me, coordinator], generation: 0 };
    let (mut order, step) = (Order::new(me, 1), StepId { coordinator, comm, serial: 1 });
    order.handle(coordinator, Message::Request(step, Some(()))).unwrap();
    (order, step)
}

#[test]
fn messages_out_of_turn_are_errors() {
    let (order, step) = requested();
    let ends = [Message::Confirm { step, is_last: false }, Message::Done { step, is_last: false }];
    for wrong in [Message::Request(step, Some(())), Message::Commit(step, 0)].into_iter().chain(ends) {
        assert_eq!(order.clone().handle(step.coordinator, wrong).unwrap_err().kind(), ErrorKind::Io);
    }
}

#[test]
fn an_ack_that_is_repeated_never_stands_in_for_another_ranks() {
    let (ranks, group_id) = ([1, 2, 3].map(RankId), GroupId(0));
    let step = StepId { coordinator: ranks[0], comm: Comm::Group(group_id), serial: 1 };
    let done = Message::Done { step, is_last: false };
    let acks = [Message::Ready(step), Message::Propose(step, 1), Message::Started(step), done];
    for (index, ack) in acks.iter().enumerate() {
        let mut coordinator = Order::new(ranks[0], 1);
        coordinator.open_group(group_id, ranks.into());
        coordinator.collect(group_id, ());
        for earlier in &acks[..index] {
            ranks[1..].iter().for_each(|&rank_id| coordinator.handle(rank_id, earlier.clone()).unwrap());
        }
        while coordinator.poll_action().is_some() {}
        coordinator.start();
        coordinator.finish();
        while coordinator.poll_action().is_some() {}
        coordinator.handle(ranks[1], ack.clone()).unwrap();
        assert_eq!(coordinator.handle(ranks[1], ack.clone()).unwrap_err().kind(), ErrorKind::Io, "{ack:?}");
        assert_eq!(coordinator.poll_action(), None, "{ack:?}");
    }
}

#[test]
fn a_step_is_not_confirmed_before_it_has_ended_here() {
    let (mut order, step @ StepId { coordinator, .. }) = requested();
    order.handle(coordinator, Message::Commit(step, 2)).unwrap();
    assert!(matches!(std::iter::from_fn(|| order.poll_action()).last(), Some(Action::Launch(_))));
    let early = order.handle(coordinator, Message::Confirm { step, is_last: false });
    assert_eq!(early.unwrap_err().kind(), ErrorKind::Io);
}
