//! The queue of events, and the turns that processes take when theirs come.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use rustc_hash::FxHasher;
use smallvec::SmallVec;

use super::calls::Call;
use super::dice::{self, below};
use super::faults::Span;
use super::hub::FIRST_TOKEN;
use super::ledger::{Ledger, Promise};
use super::network::Wire;
use super::plan::{MACHINES, Plan, Time};
use super::process::{Job, Process};
use super::succession::Election;
use super::workload::Callers;
use crate::directory::{Delivery, Dismissal};
use crate::id::PeerId;
use crate::os::thread::lock;
use crate::peer::engine;
use crate::testing::kernel;

/// A run takes a few thousand. One that gets here spins.
const STEPS_MAX: u64 = 300_000;

/// A bare number is a process, unless it says otherwise.
pub(super) enum Event {
    /// The next packet for this socket.
    Arrive(usize),
    Wake(usize),
    /// One step of one of its jobs.
    Work(usize),
    Mail(usize, engine::Event),
    Dial {
        reader: usize,
        owner: PeerId,
        deadline: Time,
    },
    /// The delay before it tries the leader may be over.
    Rejoin(usize),
    Join {
        process: usize,
        deadline: Time,
    },
    /// In this seat.
    Start(usize),
    /// This fault ends.
    Repair(usize),
    /// This pin is dropped.
    Unpin(usize),
    Probe {
        process: usize,
        leader: engine::Leader,
        from: Time,
        connected: Option<Time>,
    },
    Dismissal {
        leader: usize,
        dismissal: Dismissal,
        deadline: Time,
    },
    Delivered {
        leader: usize,
        dismissal: Dismissal,
        delivery: Delivery,
    },
    /// The next page reaches the election.
    Store,
    Stored {
        leader: usize,
        serial: u64,
    },
    /// An outage of the election began a lease ago.
    EndTerm,
}

pub(super) struct World {
    pub plan: Plan,
    pub traced: bool,
    pub now: Time,
    /// By time, and then in order of scheduling.
    pub events: BTreeMap<(Time, u64), Box<Event>>,
    scheduled: u64,
    pub processes: Vec<Process>,
    pub seats: Vec<Option<usize>>,
    /// By the socket that they lead to.
    pub wires: Vec<Wire>,
    /// How many partitions stop packets from one machine to another.
    pub cuts: [[u32; MACHINES]; MACHINES],
    pub faults: Vec<Span>,
    pub election: Election,
    pub callers: Callers,
    pub ledger: Ledger,
    /// Of every event and outcome so far.
    pub digest: FxHasher,
}

impl World {
    pub fn new(plan: Plan, traced: bool) -> Self {
        Self {
            traced,
            now: 0,
            events: BTreeMap::new(),
            scheduled: 0,
            processes: Vec::new(),
            seats: vec![None; plan.seats.len()],
            wires: Vec::new(),
            cuts: Default::default(),
            faults: Vec::new(),
            election: Election::default(),
            callers: Callers::default(),
            ledger: Ledger::new(&plan),
            digest: FxHasher::default(),
            plan,
        }
    }

    pub fn after(&mut self, delay: Time, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), Box::new(event));
    }

    /// Lets time pass until `done`, for at most `limit`. False if that ran out, or a promise was broken.
    pub fn run_until(&mut self, limit: Time, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        while self.ledger.broken.is_none() {
            if done(self) {
                return true;
            }
            let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) else { break };
            let (key, event) = next.remove_entry();
            (key, std::mem::discriminant(&*event)).hash(&mut self.digest);
            self.now = key.0;
            self.handle(*event);
        }
        self.now = end;
        false
    }

    pub fn sleep(&mut self, time: Time) {
        self.run_until(time, |_| false);
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrive(socket) => self.arrive(socket),
            Event::Wake(process) if self.processes[process].wake == self.now => {
                self.processes[process].wake = Time::MAX;
                self.serve(process, false);
            }
            Event::Wake(_) => {}
            Event::Work(process) => self.work(process),
            Event::Mail(process, mail) => {
                self.processes[process].mailbox.post(mail);
                self.collect(process);
                self.serve(process, false);
            }
            Event::Dial { reader, owner, deadline } => self.dial(reader, owner, deadline),
            Event::Rejoin(process) => self.rejoin(process),
            Event::Join { process, deadline } => self.try_leader(process, deadline),
            Event::Start(seat) => self.start(seat),
            Event::Repair(fault) => self.repair(fault),
            Event::Unpin(pin) => self.unpin(pin),
            Event::Probe { process, leader, from, connected } => self.probe(process, leader, from, connected),
            Event::Dismissal { leader, dismissal, deadline } => {
                self.give_dismissal(leader, dismissal, deadline)
            }
            Event::Delivered { leader, dismissal, delivery } => {
                self.report_delivery(leader, dismissal, delivery)
            }
            Event::Store => self.store_page(),
            Event::Stored { leader, serial } => self.confirm_stored(leader, serial),
            Event::EndTerm => self.end_term(),
        }
    }

    /// What runs from here on is a new step of this process.
    pub fn enter(&mut self, process: usize) {
        self.ledger.step += 1;
        if self.ledger.step > STEPS_MAX {
            self.ledger.report(Promise::NoHang, format!("process {process} spins"));
        }
        let own = &mut self.processes[process];
        (own.last_turn, self.ledger.now) = (self.now, self.now);
        kernel::enter(process, Duration::from_nanos((self.now - own.slept) * own.clock_rate));
        kernel::set_suspended(Duration::from_nanos(own.slept * own.clock_rate));
    }

    /// Has a process served within this time.
    pub fn wake(&mut self, process: usize, delay: Time) {
        if self.now + delay < self.processes[process].wake {
            self.processes[process].wake = self.now + delay;
            self.after(delay, Event::Wake(process));
        }
    }

    /// Runs a process until it has nothing to do. After a `call`, its engine takes a turn in any case.
    pub fn serve(&mut self, process: usize, mut call: bool) {
        while self.processes[process].runs() && self.ledger.broken.is_none() {
            self.enter(process);
            let mut ready: SmallVec<[u64; 8]> = kernel::with(|kernel| {
                let own = kernel.sockets.iter().filter(|socket| socket.process == process);
                own.filter(|socket| socket.ended || !socket.input.is_empty())
                    .filter_map(|socket| socket.token)
                    .collect()
            });
            dice::shuffle(&mut ready);
            let own = &mut self.processes[process];
            let rate = own.clock_rate;
            let in_world_time =
                |left: Duration| u64::try_from(left.as_nanos()).unwrap_or(u64::MAX).div_ceil(rate);
            let (was_ready, mut hub_due) = (!ready.is_empty(), None);
            if let Some(hub) = &own.hub {
                let mut hub = lock(hub);
                ready.iter().filter(|&&token| token >= FIRST_TOKEN).for_each(|&token| hub.serve(token));
                ready.retain(|token| *token < FIRST_TOKEN);
                hub_due = hub.keep_time().map(in_world_time);
            }
            let turns = std::mem::take(&mut call)
                || !ready.is_empty()
                || !own.mailbox.is_empty()
                || own.due <= self.now;
            if turns {
                let turn = own.running.as_ref().expect("it runs").1.with_engine(|engine| {
                    engine.handle_ready(&ready);
                    engine.handle_time(Instant::now());
                    // The end of a turn may set deadlines too, for which the real thread would be woken.
                    let ended = engine.end_turn();
                    (engine.handle_time(Instant::now()), ended)
                });
                match turn {
                    Ok((due, ended)) => {
                        own.due = self.now + in_world_time(due.saturating_duration_since(Instant::now()));
                        ended.post();
                    }
                    Err(error) => {
                        self.ledger.report(Promise::TypedError, format!("process {process}: {error}"))
                    }
                }
                self.observe(process);
            }
            self.collect(process);
            if !turns && !was_ready {
                self.processes[process].oldest_answer = None;
                let due = self.processes[process].due - self.now;
                return self.wake(process, hub_due.map_or(due, |hub_due| hub_due.min(due)));
            }
        }
    }

    /// Takes over what a process has started in its last step.
    pub fn collect(&mut self, process: usize) {
        let (sent, spawned) =
            kernel::with(|kernel| (std::mem::take(&mut kernel.sent), std::mem::take(&mut kernel.spawned)));
        sent.into_iter().for_each(|packet| self.transmit(packet));
        Call::take_all().into_iter().for_each(|call| self.handle_call(process, call));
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
                pull.is_ready(self.is_cut(own.machine, owner.machine), owner.is_alive() && !owner.runs())
            }
        })
    }

    pub fn plan_work(&mut self, process: usize) {
        if !self.processes[process].working && self.ready_jobs(process).next().is_some() {
            self.processes[process].working = true;
            self.after(below(2 * self.plan.copy_step), Event::Work(process));
        }
    }

    fn work(&mut self, process: usize) {
        self.processes[process].working = false;
        let Some(job) = dice::any(self.ready_jobs(process)) else { return };
        trace!(self, "process {process} takes a step of a copy or job");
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
