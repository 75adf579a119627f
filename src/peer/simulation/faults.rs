//! Pauses, partitions, lost connections, restarts and outages of the election.

use std::ops::Range;
use std::time::Duration;

use super::dice::{self, below, index, one_in, pick};
use super::ledger::{Kind, Source};
use super::network::Cargo;
use super::plan::{JOINED, LEADER, MACHINES, SECOND, Time};
use super::world::{Event, World};
use crate::peer::FetchOptions;
use crate::testing::kernel;

#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    Pause(usize),
    /// A pause that its monotonic clock does not count, and in which its machine is silent.
    Suspend(usize),
    /// Packets from one machine to another, or with `None` to all others, are held; and if `both`, those back.
    Partition {
        from: usize,
        to: Option<usize>,
        both: bool,
    },
    /// Of the connection of this socket.
    Reset(usize),
    /// The seat is empty.
    Down(usize),
    /// The election stores nothing, and chooses no leader.
    Outage,
}

pub(super) struct Span {
    pub fault: Fault,
    /// Its end is the maximum while it lasts.
    pub time: Range<Time>,
}

impl World {
    pub fn inject(&mut self) {
        if one_in(4) && self.ambush().is_some() {
            return;
        }
        if one_in(4) && self.strand().is_some() {
            return;
        }
        if one_in(12) && self.seats[LEADER].is_some() {
            return self.restart_and_look();
        }
        let Some(process) = dice::any(self.seats.iter().copied().flatten()) else { return };
        let (seat, from) = (self.processes[process].seat, self.processes[process].machine);
        let fault = match below(8) {
            0 if self.plan.is_elected && one_in(2) => Fault::Outage,
            0 | 1 => self.some_pause(process),
            2 | 3 => Fault::Partition { from, to: one_in(2).then(|| index(MACHINES)), both: !one_in(4) },
            4 | 5 => {
                let is_open = |&socket: &usize| {
                    self.wires[socket].cargo != Cargo::Nothing && !self.wires[socket].closed
                };
                let Some(socket) = dice::any((0..self.wires.len()).filter(is_open)) else { return };
                Fault::Reset(socket)
            }
            _ => Fault::Down(seat),
        };
        self.begin(fault);
        // One in five outlasts the workload, whose ops must end all the same.
        if !one_in(5) {
            let longest = pick(&[SECOND / 20, SECOND / 2, 2 * self.plan.lease, 2 * self.plan.stall_timeout]);
            self.after(below(longest), Event::Repair(self.faults.len() - 1));
        }
    }

    fn some_pause(&self, process: usize) -> Fault {
        if one_in(2) && self.processes[process].runs() {
            Fault::Suspend(process)
        } else {
            Fault::Pause(process)
        }
    }

    fn restart_leader(&mut self, longest: Time) {
        let fault = self.faults.len();
        self.begin(Fault::Down(LEADER));
        self.sleep(below(longest));
        self.repair(fault);
    }

    /// Asks a new leader for every key while its owners are still on their way.
    fn restart_and_look(&mut self) {
        self.restart_leader(pick(&[SECOND / 20, 2 * self.plan.lease]));
        self.sleep(below(self.plan.lease));
        (0..self.plan.keys.len()).for_each(|key| self.look(key, None));
    }

    /// Fetches all of a key, without waiting for an offer.
    pub fn look(&mut self, key: usize, version: Option<u64>) {
        let mut options = FetchOptions::default().wait(Duration::ZERO).readers(self.plan.readers);
        options.version = version;
        if let Some(client) = self.any_client() {
            self.fetch(client, vec![(key, 0..self.plan.keys[key].len)], &options);
        }
    }

    /// Keeps an owner away while its key is deleted or replaced, and the leader changes before or after that.
    pub fn strand(&mut self) -> Option<()> {
        let owner_of = |source: &Source| match source.kind {
            Kind::Stored { keepers } => keepers.into_iter().flatten().last(),
            kind => (kind == Kind::Published).then_some(source.process),
        };
        let listed =
            self.ledger.sources.iter().filter(|source| source.listed.is_some() && source.ended.is_none());
        let owners = listed.filter_map(|source| Some((owner_of(source)?, source.key)));
        let is_member = |owner: usize| self.processes[owner].runs() && self.processes[owner].seat != LEADER;
        let (owner, key) = dice::any(owners.filter(|&(owner, _)| is_member(owner)))?;
        let (first, from) = (self.faults.len(), self.processes[owner].machine);
        self.begin(if one_in(2) {
            self.some_pause(owner)
        } else {
            Fault::Partition { from, to: None, both: true }
        });
        if one_in(3) {
            let is_session =
                |&socket: &usize| self.wires[socket].cargo == Cargo::Replies && !self.wires[socket].closed;
            let is_owners = |&socket: &usize| kernel::with(|kernel| kernel.sockets[socket].process == owner);
            (0..self.wires.len())
                .filter(is_session)
                .rfind(is_owners)
                .into_iter()
                .for_each(|socket| self.begin(Fault::Reset(socket)));
        }
        let longest = pick(&[SECOND / 20, self.plan.lease / 2, 3 * self.plan.lease]);
        let (is_touched, is_alone) = (!one_in(3), one_in(2));
        for restarts in [one_in(3), false, true] {
            if restarts && self.seats[LEADER].is_some() {
                // Nobody else lives to tell the next leader.
                for seat in (JOINED..self.seats.len()).filter(|_| is_alone) {
                    if self.seats[seat].is_some_and(|process| process != owner) {
                        self.begin(Fault::Down(seat));
                        self.after(0, Event::Repair(self.faults.len() - 1));
                    }
                }
                self.restart_leader(longest / 2);
            } else if let Some(client) = self.any_client().filter(|_| is_touched) {
                match one_in(2) {
                    true => self.delete(client, key, None),
                    false => self.offer(client, key, self.plan.keys[key].family),
                }
            }
            self.sleep(below(longest));
        }
        (first..self.faults.len()).for_each(|fault| self.repair(fault));
        self.sleep(below(2 * self.plan.lease));
        self.look(key, None);
        Some(())
    }

    /// Pauses an owner for longer than its lease, while a read and a `delete` of its key are on their way to it.
    fn ambush(&mut self) -> Option<()> {
        let is_offered = |source: &&Source| {
            source.kind == Kind::Published && source.listed.is_some() && source.ended.is_none()
        };
        let &Source { process, key, .. } = dice::any(self.ledger.sources.iter().filter(is_offered))?;
        self.begin(self.some_pause(process));
        self.after(self.plan.lease + below(self.plan.lease), Event::Repair(self.faults.len() - 1));
        if let Some(client) = self.any_client() {
            self.fetch(
                client,
                vec![(key, 0..self.plan.keys[key].len)],
                &FetchOptions::default().wait(Duration::ZERO),
            );
            self.delete(client, key, None);
        }
        Some(())
    }

    fn begin(&mut self, fault: Fault) {
        trace!(self, "FAULT {fault:?}");
        self.faults.push(Span { fault, time: self.now..Time::MAX });
        self.ledger.tally.faults += 1;
        self.count(fault, 1);
        match fault {
            Fault::Pause(_) | Fault::Suspend(_) | Fault::Partition { .. } => {}
            Fault::Reset(socket) => {
                self.ledger.lost_a_session |=
                    matches!(self.wires[socket].cargo, Cargo::Requests | Cargo::Replies);
                self.reset(socket);
            }
            Fault::Down(seat) => {
                let process = self.seats[seat].expect("only a process that is there ends");
                self.end(process, !self.processes[process].runs() || !one_in(3));
            }
            Fault::Outage => self.after(self.plan.lease, Event::EndTerm),
        }
    }

    fn count(&mut self, fault: Fault, change: i32) {
        let add = |count: &mut u32| *count = count.strict_add_signed(change);
        match fault {
            Fault::Pause(process) => add(&mut self.processes[process].pauses),
            Fault::Suspend(process) => {
                add(&mut self.processes[process].pauses);
                self.processes[process].is_suspended = change > 0;
            }
            Fault::Outage => add(&mut self.election.outages),
            Fault::Partition { from, to, both } => {
                for other in (0..MACHINES).filter(|&other| other != from && to.is_none_or(|to| to == other)) {
                    add(&mut self.cuts[from][other]);
                    if both {
                        add(&mut self.cuts[other][from]);
                    }
                }
            }
            Fault::Reset(_) | Fault::Down(_) => {}
        }
    }

    pub fn repair(&mut self, fault: usize) {
        let Span { fault, ref mut time } = self.faults[fault];
        if time.end != Time::MAX {
            return;
        }
        time.end = self.now;
        let lasted = time.end - time.start;
        trace!(self, "REPAIR {fault:?}");
        self.count(fault, -1);
        match fault {
            Fault::Pause(process) => self.serve(process, false),
            Fault::Partition { .. } => self.retransmit(),
            Fault::Suspend(process) => {
                self.processes[process].slept += lasted;
                self.serve(process, false);
            }
            Fault::Reset(_) | Fault::Outage => {}
            Fault::Down(seat) => self.start(seat),
        }
        (0..self.processes.len()).for_each(|process| self.plan_work(process));
    }
}
