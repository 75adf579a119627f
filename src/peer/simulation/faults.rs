//! Pauses, partitions, lost connections and restarts.

use std::time::Duration;

use super::dice::{self, below, index, one_in, pick};
use super::ledger::{Kind, Source};
use super::network::Cargo;
use super::plan::{LEADER, MACHINES, SECOND};
use super::world::{Event, World};
use crate::peer::FetchOptions;

#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    Pause(usize),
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
}

impl World {
    pub fn inject(&mut self) {
        if one_in(4) && self.ambush().is_some() {
            return;
        }
        let Some(process) = dice::any(self.seats.iter().copied().flatten()) else { return };
        let (seat, from) = (self.processes[process].seat, self.processes[process].machine);
        let fault = match below(8) {
            0 | 1 => Fault::Pause(process),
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
        self.record(fault);
        match fault {
            Fault::Pause(_) | Fault::Partition { .. } => self.count(fault, 1),
            Fault::Reset(socket) => {
                self.ledger.lost_a_session |=
                    matches!(self.wires[socket].cargo, Cargo::Requests | Cargo::Replies);
                self.reset(socket);
                self.collect(process);
            }
            Fault::Down(_) => {
                if seat == LEADER {
                    self.ledger.leader_ended = self.ledger.step + 1;
                }
                self.end(process, !self.processes[process].runs() || !one_in(3));
            }
        }
        // One in five outlasts the workload, whose ops must end all the same.
        if !one_in(5) {
            let longest = pick(&[SECOND / 20, SECOND / 2, 2 * self.plan.lease, 2 * self.plan.stall_timeout]);
            self.after(below(longest), Event::Repair(self.faults.len() - 1));
        }
    }

    /// Pauses an owner for longer than its lease, while a read and a `delete` of its key are on their way to it.
    fn ambush(&mut self) -> Option<()> {
        let is_offered = |source: &&Source| {
            source.kind == Kind::Published && source.listed.is_some() && source.ended.is_none()
        };
        let &Source { process, key, .. } = dice::any(self.ledger.sources.iter().filter(is_offered))?;
        self.record(Fault::Pause(process));
        self.count(Fault::Pause(process), 1);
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

    fn record(&mut self, fault: Fault) {
        trace!(self, "FAULT {fault:?}");
        self.faults.push(Some(fault));
        self.ledger.tally.faults += 1;
    }

    fn count(&mut self, fault: Fault, change: i32) {
        let add = |count: &mut u32| *count = count.strict_add_signed(change);
        match fault {
            Fault::Pause(process) => add(&mut self.processes[process].pauses),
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
        let Some(fault) = self.faults[fault].take() else { return };
        trace!(self, "REPAIR {fault:?}");
        self.count(fault, -1);
        match fault {
            Fault::Pause(process) => self.serve(process, false),
            Fault::Partition { .. } => self.retransmit(),
            Fault::Reset(_) => {}
            Fault::Down(seat) => self.start(seat),
        }
        (0..self.processes.len()).for_each(|process| self.plan_work(process));
    }
}
