//! Pauses, partitions, lost connections, restarts and outages of the election.

use std::ops::Range;

use super::random::one_in;
use super::scenario::{LEADER, MACHINES, Time};
use super::world::World;

#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    /// The process takes no turns.
    Pause(usize),
    /// A pause that its monotonic clock does not count, and in which its machine is silent.
    Suspend(usize),
    /// Packets from one machine to another, or with `None` to all others, are held; and if `both`, those back.
    Partition { from: usize, to: Option<usize>, both: bool },
    /// The connection of this socket is reset.
    Reset(usize),
    /// The service has no process.
    Down(usize),
    /// The election stores nothing, and chooses no leader.
    Outage,
}

pub(super) struct FaultSpan {
    pub fault: Fault,
    /// The end is `Time::MAX` while the fault lasts.
    pub time: Range<Time>,
}

impl World {
    /// Returns the number by which to repair it.
    pub fn begin(&mut self, fault: Fault) -> usize {
        trace!(self.timeline, "FAULT {fault:?}");
        self.faults.push(FaultSpan { fault, time: self.timeline.now()..Time::MAX });
        self.oracle.counts.faults += 1;
        self.count(fault, 1);
        match fault {
            Fault::Pause(_) | Fault::Partition { .. } => {}
            Fault::Suspend(_) => self.oracle.stopped_a_clock = true,
            Fault::Reset(socket) => {
                self.oracle.lost_a_session |= self.network.is_session(socket);
                self.network.reset(&mut self.timeline, self.oracle.step, socket);
            }
            Fault::Down(service) => {
                let process = self.services[service].expect("only a process that is there ends");
                self.end(process, !self.processes[process].runs() || !one_in(3));
            }
            Fault::Outage => self.timeline.after(self.scenario.lease, Self::end_term),
        }
        self.faults.len() - 1
    }

    /// No term outlasts an outage of a lease.
    fn end_term(&mut self) {
        if let Some(leader) = self.services[LEADER].filter(|_| self.election.is_out()) {
            self.end(leader, true);
            self.start(LEADER);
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
            Fault::Outage => self.election.count_outages(change),
            Fault::Partition { from, to, both } => {
                for other in (0..MACHINES).filter(|&other| other != from && to.is_none_or(|to| to == other)) {
                    self.network.count_cuts(from, other, change);
                    if both {
                        self.network.count_cuts(other, from, change);
                    }
                }
            }
            Fault::Reset(_) | Fault::Down(_) => {}
        }
    }

    pub fn repair(&mut self, fault: usize) {
        let FaultSpan { fault, ref mut time } = self.faults[fault];
        if time.end != Time::MAX {
            return;
        }
        time.end = self.timeline.now();
        let lasted = time.end - time.start;
        trace!(self.timeline, "REPAIR {fault:?}");
        self.count(fault, -1);
        match fault {
            Fault::Pause(process) => self.serve(process, false),
            Fault::Partition { .. } => self.network.retransmit(&mut self.timeline),
            Fault::Suspend(process) => {
                self.processes[process].slept += lasted;
                self.serve(process, false);
            }
            Fault::Reset(_) | Fault::Outage => {}
            Fault::Down(service) => self.start(service),
        }
        (0..self.processes.len()).for_each(|process| self.plan_work(process));
    }
}
