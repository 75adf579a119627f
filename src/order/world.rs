//! A model of devices, wires and the vendor's library around real [`Order`]s.
//!
//! The library is as unforgiving as may be: it pairs calls by their position on a communicator,
//! buffers nothing, and lets a call end with stale bytes once a partner has aborted. Safety is
//! asserted at each event, and [`World::verdict`] judges a state in which nothing more can happen.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use super::*;
use crate::error::{Error, ErrorKind};

type Envelope = (u32, Option<Message<usize>>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Job {
    /// One transfer between two devices.
    Read { reader: usize, owner: usize },
    /// One collective of the group with this index.
    Collect(usize),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Workload {
    pub devices: usize,
    pub groups: Vec<Vec<usize>>,
    pub jobs: Vec<Job>,
    pub pairs_max: usize,
    pub by_arrival: bool,
}

impl Workload {
    fn ranks(&self, job: usize) -> Vec<usize> {
        match self.jobs[job] {
            Job::Read { reader, owner } => vec![reader, owner],
            Job::Collect(group) => self.groups[group].clone(),
        }
    }

    fn submitters(&self, job: usize) -> Vec<usize> {
        let count = if matches!(self.jobs[job], Job::Read { .. }) { 1 } else { usize::MAX };
        self.ranks(job).into_iter().take(count).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Event {
    /// A device hands a job to its order.
    Submit { device: usize, job: usize },
    /// The oldest message between two devices arrives.
    Deliver { from: usize, to: usize },
    /// The device's call returns.
    Return(usize),
    /// A device gives up on one that is down, or wrongly on one that was only frozen for a while.
    GiveUp { device: usize, on: usize },
    /// A device drops a step, or closes the group that it is of.
    Cancel { device: usize, step: StepId, job: usize },
    /// The device dies, and its connections close.
    Kill(usize),
    /// For good. Unlike a death, nobody is told.
    Freeze(usize),
}

/// A communicator, and for a pair the number of the connection on which it was agreed.
type Instance = (Comm, u32);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Call {
    instance: Instance,
    position: usize,
    job: usize,
    aborted: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Device {
    order: Order<usize>,
    down: bool,
    unsubmitted: BTreeSet<usize>,
    call: Option<Call>,
    /// The calls made on each communicator, and whether it has been aborted.
    calls: BTreeMap<Instance, (Vec<StepId>, bool)>,
    connections: BTreeMap<usize, u32>,
    /// By sender. `None` closes a connection.
    inbox: BTreeMap<usize, VecDeque<Envelope>>,
    /// The jobs whose last call here moved the right bytes.
    intact: BTreeSet<usize>,
    ended: BTreeMap<usize, bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct World {
    devices: Vec<Rc<Device>>,
    /// The jobs that a fault entitles to fail.
    excused: BTreeSet<usize>,
}

fn cause() -> Error {
    Error::new(ErrorKind::PeerLost, "")
}

impl World {
    pub fn new(load: &Workload) -> Self {
        let device = |index: usize| {
            let mut order = Order::new(RankId(index as u64), load.pairs_max).by_arrival(load.by_arrival);
            for (group_id, ranks) in (0..).zip(&load.groups).filter(|(_, ranks)| ranks.contains(&index)) {
                order.open_group(GroupId(group_id), ranks.iter().map(|&rank| RankId(rank as u64)).collect());
            }
            let unsubmitted =
                (0..load.jobs.len()).filter(|&job| load.submitters(job).contains(&index)).collect();
            let (calls, connections, inbox, intact, ended) = Default::default();
            Device { order, down: false, unsubmitted, call: None, calls, connections, inbox, intact, ended }
        };
        Self { devices: (0..load.devices).map(device).map(Rc::new).collect(), excused: BTreeSet::new() }
    }

    fn device(&mut self, index: usize) -> &mut Device {
        Rc::make_mut(&mut self.devices[index])
    }

    /// What can happen next on a device if nothing more goes wrong.
    pub fn events(&self, load: &Workload, index: usize) -> Vec<Event> {
        let device = &self.devices[index];
        if device.down {
            return Vec::new();
        }
        // The ranks of a group post its collectives in one order.
        let is_next =
            |&job: &usize| device.unsubmitted.range(..job).all(|&other| load.jobs[other] != load.jobs[job]);
        let submittable = device.unsubmitted.iter().copied().filter(is_next);
        let mut events: Vec<_> = submittable.map(|job| Event::Submit { device: index, job }).collect();
        events.extend(device.inbox.keys().map(|&from| Event::Deliver { from, to: index }));
        let outcome = device.call.as_ref().and_then(|call| self.outcome(load, call));
        events.extend(outcome.map(|_| Event::Return(index)));
        if self.devices.iter().any(|device| device.down) {
            let awaited = device.order.awaited().into_iter().map(|rank_id| rank_id.0 as usize);
            let down = awaited.filter(|&on| self.devices[on].down);
            events.extend(down.map(|on| Event::GiveUp { device: index, on }));
        }
        events
    }

    /// What can go wrong next on a device.
    pub fn faults(&self, index: usize) -> Vec<Event> {
        let device = &self.devices[index];
        if device.down {
            return Vec::new();
        }
        let cancel =
            |(step, job): (StepId, Option<&usize>)| Some(Event::Cancel { device: index, step, job: *job? });
        let suspicions =
            device.order.awaited().into_iter().map(|on| Event::GiveUp { device: index, on: on.0 as usize });
        let ends = [Event::Kill(index), Event::Freeze(index)];
        device.order.steps().filter_map(cancel).chain(suspicions).chain(ends).collect()
    }

    /// `None` while the call blocks; else whether it moved the right bytes.
    fn outcome(&self, load: &Workload, call: &Call) -> Option<bool> {
        let partners = load.ranks(call.job).into_iter().map(|rank_id| &self.devices[rank_id]);
        let mut intact = !call.aborted;
        for partner in partners.filter(|_| !call.aborted) {
            partner.calls.get(&call.instance)?.0.get(call.position)?;
            let is_same = |its: &&Call| (its.instance, its.position) == (call.instance, call.position);
            let inside = partner.call.as_ref().filter(is_same);
            if partner.down && inside.is_some() {
                return None;
            }
            intact &= inside.map_or(partner.intact.contains(&call.job), |its| !its.aborted);
        }
        Some(intact)
    }

    pub fn apply(&mut self, load: &Workload, event: Event) {
        let index = match event {
            Event::Submit { device: index, job } => {
                let device = self.device(index);
                device.unsubmitted.remove(&job);
                match load.jobs[job] {
                    Job::Read { owner, .. } => device.order.read(RankId(owner as u64), job),
                    Job::Collect(group) => device.order.collect(GroupId(group as u64), job),
                }
                index
            }
            Event::Deliver { from, to } => {
                self.deliver(from, to);
                to
            }
            Event::Return(index) => {
                let call = self.devices[index].call.clone().expect("it was offered");
                let intact = self.outcome(load, &call).expect("it was offered");
                let device = self.device(index);
                device.call = None;
                device.intact.extend(intact.then_some(call.job));
                device.order.finish();
                index
            }
            Event::GiveUp { device, on } => {
                self.excuse(load, |job| load.ranks(job).contains(&device) && load.ranks(job).contains(&on));
                self.post(device, on, None);
                self.disconnect(device, on);
                device
            }
            Event::Cancel { device, step, job } => {
                self.excuse(load, |other| other == job || (step.comm == group_of(load, other)));
                match step.comm {
                    Comm::Group(group_id) => self.device(device).order.close_group(group_id, &cause()),
                    Comm::Pair { .. } => self.device(device).order.drop_step(step, &cause()),
                }
                device
            }
            Event::Kill(index) | Event::Freeze(index) => {
                self.excuse(load, |job| load.ranks(job).contains(&index));
                if matches!(event, Event::Kill(_)) {
                    (0..load.devices).filter(|&to| to != index).for_each(|to| self.post(index, to, None));
                }
                let device = self.device(index);
                // Only what its partners can see of it matters from here on.
                (device.down, device.order) = (true, Order::new(RankId(0), 1));
                device.inbox.clear();
                device.unsubmitted.clear();
                return;
            }
        };
        while let Some(action) = self.device(index).order.poll_action() {
            self.perform(load, index, action);
        }
    }

    fn excuse(&mut self, load: &Workload, is_hit: impl Fn(usize) -> bool) {
        self.excused.extend((0..load.jobs.len()).filter(|&job| is_hit(job)));
    }

    fn connection(&self, from: usize, to: usize) -> u32 {
        self.devices[from].connections.get(&to).copied().unwrap_or(0)
    }

    fn post(&mut self, from: usize, to: usize, message: Option<Message<usize>>) {
        let connection = self.connection(from, to);
        if !self.devices[to].down {
            self.device(to).inbox.entry(from).or_default().push_back((connection, message));
        }
    }

    fn deliver(&mut self, from: usize, to: usize) {
        let (current, device) = (self.connection(to, from), self.device(to));
        let queue = device.inbox.get_mut(&from).expect("it was offered");
        let (connection, message) = queue.pop_front().expect("empty ones are removed");
        if queue.is_empty() {
            device.inbox.remove(&from);
        }
        match message {
            _ if connection != current => {}
            Some(message) => {
                device.order.handle(RankId(from as u64), message).expect("both keep to the protocol")
            }
            None => self.disconnect(to, from),
        }
    }

    fn disconnect(&mut self, index: usize, other: usize) {
        let device = self.device(index);
        *device.connections.entry(other).or_default() += 1;
        device.order.lose(RankId(other as u64), &cause());
    }

    fn perform(&mut self, load: &Workload, index: usize, action: Action<usize>) {
        match action {
            Action::Underway(_) => unreachable!("`start` only serves a timer, and is left out of the model"),
            Action::Send(to, message) => self.post(index, to.0 as usize, Some(message)),
            Action::Launch(launch) => self.launch(load, index, launch),
            Action::Release(comm) => {
                let mut calls = self.devices.iter().filter_map(|device| device.call.as_ref());
                let is_in_use = calls.any(|call| call.instance.0 == comm);
                assert!(!is_in_use || !self.excused.is_empty(), "a healthy call is aborted");
                let device = self.device(index);
                let mut live =
                    device.calls.iter_mut().filter(|(instance, calls)| instance.0 == comm && !calls.1);
                live.next().expect("only what exists is released").1.1 = true;
                device.call.iter_mut().for_each(|call| call.aborted |= call.instance.0 == comm);
            }
            Action::Ended(job, result) => {
                let device = self.device(index);
                assert!(device.ended.insert(job, result.is_ok()).is_none(), "job {job} ended twice");
                match result {
                    Ok(()) => assert!(device.intact.contains(&job), "job {job} succeeded with stale bytes"),
                    Err(_) => assert!(self.excused.contains(&job), "job {job} failed for another's fault"),
                }
            }
        }
    }

    fn launch(&mut self, load: &Workload, index: usize, launch: Launch<usize>) {
        let Launch { step, payload: job, creates, .. } = launch;
        let ranks = load.ranks(job);
        let connection = match step.comm {
            Comm::Pair { .. } => self.connection(index, ranks[0] + ranks[1] - index),
            Comm::Group(_) => 0,
        };
        let (instance, device) = ((step.comm, connection), self.device(index));
        let (calls, aborted) = device.calls.entry(instance).or_default();
        let position = calls.len();
        assert!(!*aborted && creates == calls.is_empty(), "{step:?} does not fit its communicator");
        calls.push(step);
        device.intact.remove(&job);
        let call = Call { instance, position, job, aborted: false };
        assert!(device.call.replace(call).is_none(), "two steps are in flight");
        let live = device.calls.iter().filter(|(_, (_, aborted))| !aborted);
        let pairs = live.filter(|((comm, _), _)| matches!(comm, Comm::Pair { .. }));
        assert!(pairs.count() <= load.pairs_max + 1, "too many communicators");
        for rank_id in ranks {
            let theirs = self.devices[rank_id].calls.get(&instance).and_then(|calls| calls.0.get(position));
            assert!(theirs.is_none_or(|&theirs| theirs == step), "{step:?} has met {theirs:?}");
        }
    }

    /// With no event left: how many jobs have succeeded, or the devices that are stuck.
    pub fn verdict(&self, load: &Workload) -> Result<usize, Vec<usize>> {
        let is_stuck = |index: &usize| {
            let device = &self.devices[*index];
            let unended = |job| load.submitters(job).contains(index) && !device.ended.contains_key(&job);
            let busy = device.call.is_some() || device.order.steps().next().is_some();
            !device.down && (busy || (0..load.jobs.len()).any(unended))
        };
        let stuck: Vec<_> = (0..load.devices).filter(is_stuck).collect();
        let succeeded = |&job: &usize| self.devices[load.ranks(job)[0]].ended.get(&job) == Some(&true);
        if stuck.is_empty() { Ok((0..load.jobs.len()).filter(succeeded).count()) } else { Err(stuck) }
    }
}

fn group_of(load: &Workload, job: usize) -> Comm {
    Comm::Group(GroupId(if let Job::Collect(group) = load.jobs[job] { group as u64 } else { u64::MAX }))
}
