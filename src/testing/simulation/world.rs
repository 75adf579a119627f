//! Hands out the events, and runs the turns that processes take when theirs come.

use std::mem::take;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::election::Election;
use super::faults::FaultSpan;
use super::leader::FIRST_TOKEN;
use super::network::Network;
use super::oracle::{Invariant, Oracle};
use super::process::{Job, Process};
use super::random::{self, below};
use super::scenario::{Scenario, Time};
use super::timeline::Timeline;
use super::workload::Callers;
use crate::os::thread::lock;
use crate::testing::kernel;

/// A run takes a few thousand. One that gets here spins.
const STEPS_MAX: u64 = 300_000;

pub(super) struct World {
    pub scenario: Scenario,
    pub timeline: Timeline,
    pub processes: Vec<Process>,
    /// The process that each service has.
    pub services: Vec<Option<usize>>,
    pub network: Network,
    pub faults: Vec<FaultSpan>,
    pub election: Election,
    pub callers: Callers,
    pub oracle: Oracle,
}

impl Drop for World {
    fn drop(&mut self) {
        kernel::with(|kernel| kernel.exiting = true);
    }
}

impl World {
    pub fn new(scenario: Scenario, traced: bool) -> Self {
        Self {
            timeline: Timeline::new(scenario.latency, traced),
            processes: Vec::new(),
            services: vec![None; scenario.services.len()],
            network: Network::default(),
            faults: Vec::new(),
            election: Election::default(),
            callers: Callers::default(),
            oracle: Oracle::new(&scenario),
            scenario,
        }
    }

    /// Lets time pass until `done`, for at most `limit`. False if that ran out, or an invariant was broken.
    pub fn run_until(&mut self, limit: Time, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.timeline.now() + limit;
        while self.oracle.broken.is_none() {
            if done(self) {
                return true;
            }
            let Some(event) = self.timeline.advance(end) else { break };
            event(self);
        }
        false
    }

    pub fn sleep(&mut self, time: Time) {
        self.run_until(time, |_| false);
    }

    /// What runs from here on is a new step of this process.
    pub fn enter(&mut self, process: usize) {
        self.oracle.step += 1;
        if self.oracle.step > STEPS_MAX {
            self.oracle.report(Invariant::NoHang, format!("process {process} spins"));
        }
        let own = &mut self.processes[process];
        (own.last_turn, self.oracle.now) = (self.timeline.now(), self.timeline.now());
        kernel::enter(process, Duration::from_nanos((self.timeline.now() - own.slept) * own.clock_rate));
        kernel::set_suspended(Duration::from_nanos(own.slept * own.clock_rate));
    }

    /// Has a process served within this time.
    pub fn wake(&mut self, process: usize, delay: Time) {
        if self.timeline.now() + delay < self.processes[process].wake {
            self.processes[process].wake = self.timeline.now() + delay;
            self.timeline.after(delay, move |world| {
                if world.processes[process].wake == world.timeline.now() {
                    world.processes[process].wake = Time::MAX;
                    world.serve(process, false);
                }
            });
        }
    }

    /// Takes over what a process has started outside a turn, and then serves it.
    pub fn resume(&mut self, process: usize, call: bool) {
        self.collect(process);
        self.serve(process, call);
    }

    /// Runs a process until it has nothing to do. After a `call`, its engine takes a turn in any case.
    pub fn serve(&mut self, process: usize, mut call: bool) {
        while self.processes[process].runs() && self.oracle.broken.is_none() {
            self.enter(process);
            let mut ready: SmallVec<[u64; 8]> = kernel::with(|kernel| {
                let own = kernel.sockets.iter().filter(|socket| socket.process == process);
                let readable = own.filter(|socket| socket.ended || !socket.input.is_empty());
                readable.filter_map(|socket| socket.token).collect()
            });
            random::shuffle(&mut ready);
            let own = &mut self.processes[process];
            let (now, rate) = (self.timeline.now(), own.clock_rate);
            let in_world_time =
                |left: Duration| u64::try_from(left.as_nanos()).unwrap_or(u64::MAX).div_ceil(rate);
            let (was_ready, mut leader_due) = (!ready.is_empty(), None);
            if let Some(tasks) = &own.leader_tasks {
                let mut tasks = lock(tasks);
                ready.iter().filter(|&&token| token >= FIRST_TOKEN).for_each(|&token| tasks.serve(token));
                ready.retain(|token| *token < FIRST_TOKEN);
                leader_due = tasks.keep_time().map(in_world_time);
            }
            let turns = take(&mut call) || !ready.is_empty() || (own.has_mail)() || own.due <= now;
            if turns {
                match own.running.as_ref().expect("it runs").turn(&ready) {
                    Ok((due, ended)) => {
                        own.due = now + in_world_time(due.saturating_duration_since(Instant::now()));
                        ended.post();
                    }
                    Err(error) => {
                        self.oracle.report(Invariant::TypedError, format!("process {process}: {error}"))
                    }
                }
                self.observe(process);
            }
            self.collect(process);
            if !turns && !was_ready {
                self.processes[process].oldest_answer = None;
                let due = self.processes[process].due - now;
                return self.wake(process, leader_due.map_or(due, |leader_due| leader_due.min(due)));
            }
        }
    }

    /// Takes over what a process has started in its last step.
    pub fn collect(&mut self, process: usize) {
        let (sent, spawned, calls) = kernel::with(|kernel| {
            (take(&mut kernel.sent), take(&mut kernel.spawned), take(&mut kernel.calls))
        });
        for packet in sent {
            self.network.transmit(&mut self.timeline, self.oracle.step, packet);
        }
        for call in calls {
            self.handle_call(process, call);
        }
        self.hurry(process);
        self.collect_from_leader(process);
        let own = &mut self.processes[process];
        own.jobs.extend(spawned.into_iter().map(Job::Task));
        own.jobs.extend(lock(&own.pulls).drain(..).map(Job::Pull));
        if !own.is_alive() {
            own.jobs.clear();
        }
        self.plan_work(process);
    }

    fn ready_jobs(&self, process: usize) -> impl Iterator<Item = usize> {
        let own = &self.processes[process];
        (0..own.jobs.len()).filter(move |&job| match &own.jobs[job] {
            _ if !own.runs() => false,
            Job::Task(_) => true,
            Job::Pull(pull) => {
                let owner = &self.processes[pull.owner];
                pull.is_ready(self.network.is_cut(own.machine, owner.machine), owner.is_paused())
            }
        })
    }

    pub fn plan_work(&mut self, process: usize) {
        if !self.processes[process].working && self.ready_jobs(process).next().is_some() {
            self.processes[process].working = true;
            self.timeline.after(below(2 * self.scenario.copy_step), move |world| world.work(process));
        }
    }

    fn work(&mut self, process: usize) {
        self.processes[process].working = false;
        let Some(job) = random::any(self.ready_jobs(process)) else { return };
        trace!(self.timeline, "process {process} takes a step of a copy or job");
        self.enter(process);
        let jobs = &mut self.processes[process].jobs;
        let more = match &mut jobs[job] {
            Job::Task(task) => task(),
            Job::Pull(pull) => pull.step(),
        };
        if !more {
            jobs.swap_remove(job);
        }
        self.serve(process, false);
    }
}
