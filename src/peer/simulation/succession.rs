//! What passes outside the connections when leaders change: probes, dismissals and an election's journal.

use std::time::Duration;

use super::dice::one_in;
use super::plan::{LEADER, SECOND, Time};
use super::world::{Event, World};
use crate::directory::{Delivery, Dismissal, Predecessor, Takeover};
use crate::os::thread::lock;
use crate::peer::engine::{self, Leader, Sighting, Sign};
use crate::wire::directory::{JournalCopy, JournalPage};

const RETRY: Time = SECOND / 10;
/// A machine that reboots refuses connections for this long after its leader's end, and is then silent.
const SHUTDOWN: Time = SECOND / 2;

/// Stands in for etcd.
#[derive(Default)]
pub(super) struct Election {
    journal: JournalCopy,
    /// Pages on their way there, with their leader.
    unstored: Vec<(usize, JournalPage)>,
    pub outages: u32,
}

impl World {
    /// Oldest first.
    pub fn leaders(&self) -> impl Iterator<Item = usize> {
        (0..self.processes.len()).filter(|&process| self.processes[process].seat == LEADER)
    }

    pub fn term_of(&self, leader: usize) -> u64 {
        if self.plan.is_elected { leader as u64 + 1 } else { 0 }
    }

    pub fn takeover(&mut self, leader: usize) -> Takeover {
        let has_rebooted = self.plan.reboots && self.leaders().nth(1) == Some(leader);
        let predecessor = match leader {
            0 => Predecessor::None,
            // Connections linger for a while only.
            _ if has_rebooted || (!self.plan.is_elected && one_in(4)) => Predecessor::Traceless,
            _ => Predecessor::Unknown,
        };
        let mut journal = JournalCopy::default();
        self.election.journal.pages().iter().for_each(|page| journal.push(page.clone()));
        self.election.unstored.clear();
        let (boot, journal) =
            (u64::from(self.plan.reboots && leader > 0), self.plan.is_elected.then_some(journal));
        Takeover { incarnation: (leader as u64 + 1) << 20, boot, predecessor, journal }
    }

    /// Takes over the dismissals and pages of a leader's last turns.
    pub fn collect_from_leader(&mut self, leader: usize) {
        let Some(hub) = self.processes[leader].hub.clone() else { return };
        let directory = &mut lock(&hub).directory;
        while let Some(dismissal) = directory.poll_dismissal() {
            // The leader need not be able to dial its members.
            if !one_in(4) {
                self.after(
                    self.latency(),
                    Event::Dismissal { leader, dismissal, deadline: self.now + self.plan.lease },
                );
            }
        }
        while let Some(page) = directory.poll_page() {
            self.election.unstored.push((leader, page));
            self.after(self.latency(), Event::Store);
        }
    }

    pub fn store_page(&mut self) {
        if self.election.outages > 0 && !self.election.unstored.is_empty() {
            return self.after(RETRY, Event::Store);
        }
        let Some((leader, page)) = self.election.unstored.extract_if(.., |_| true).next() else { return };
        if page.ends_write {
            self.after(self.latency(), Event::Stored { leader, serial: page.header.serial });
        }
        self.election.journal.push(page);
    }

    pub fn confirm_stored(&mut self, leader: usize, serial: u64) {
        if !self.tell_leader(leader, |directory, now| directory.handle_stored(now, serial)) {
            self.after(RETRY, Event::Stored { leader, serial });
        }
    }

    /// No term outlasts an outage of a lease.
    pub fn end_term(&mut self) {
        if let Some(leader) = self.seats[LEADER].filter(|_| self.election.outages > 0) {
            self.end(leader, true);
            self.start(LEADER);
        }
    }

    pub fn give_dismissal(&mut self, leader: usize, dismissal: Dismissal, deadline: Time) {
        let member = self.processes.iter().position(|process| process.contact.peer == dismissal.to.peer);
        let Some(member) = member.filter(|_| self.processes[leader].is_alive() && self.now < deadline) else {
            return;
        };
        let (own, machine) = (&self.processes[member], self.processes[leader].machine);
        let delivery = match self.processes[leader].runs() && !self.is_cut(own.machine, machine) {
            true if own.runs() => Delivery::Acknowledged,
            true if !own.is_alive() => Delivery::Dead,
            _ => return self.after(RETRY, Event::Dismissal { leader, dismissal, deadline }),
        };
        trace!(self, "NOTICE to {member}: {delivery:?}");
        own.mailbox.post(engine::Event::Call(Box::new(|engine| engine.handle_dismissal())));
        self.serve(member, false);
        self.after(self.latency(), Event::Delivered { leader, dismissal, delivery });
    }

    pub fn report_delivery(&mut self, leader: usize, dismissal: Dismissal, delivery: Delivery) {
        if !self.tell_leader(leader, |directory, now| directory.handle_delivery(now, &dismissal, delivery)) {
            self.after(RETRY, Event::Delivered { leader, dismissal, delivery });
        }
    }

    /// False if it is paused.
    fn tell_leader(
        &mut self,
        leader: usize,
        turn: impl FnOnce(&mut crate::directory::Directory, Duration),
    ) -> bool {
        let Some(hub) = self.processes[leader].hub.clone() else { return true };
        if !self.processes[leader].runs() {
            return false;
        }
        self.enter(leader);
        lock(&hub).turn(turn);
        self.collect(leader);
        self.serve(leader, false);
        true
    }

    /// A probe that set out at `from` has reached the leader's address. It may have `connected` earlier.
    pub fn probe(&mut self, process: usize, leader: Leader, from: Time, connected: Option<Time>) {
        let own = &self.processes[process];
        let last = self.leaders().last().expect("one has started");
        let target = &self.processes[last];
        let is_rebooting =
            self.plan.reboots && last == 0 && target.ended.is_some_and(|at| self.now > at + SHUTDOWN);
        if connected.is_none()
            && (self.is_cut(own.machine, target.machine) || is_rebooting || target.is_suspended)
        {
            return;
        }
        let is_same = (target.node, self.term_of(last)) == leader;
        let sign = match connected {
            None if !target.is_alive() => Sign::Refused,
            None if target.runs() && !is_same => Sign::Replaced,
            None if !target.runs() => {
                let patience =
                    engine::probe_patience(Duration::from_micros(self.plan.lease)).as_micros() as Time;
                return self
                    .after(patience, Event::Probe { process, leader, from, connected: Some(self.now) });
            }
            Some(at) if target.is_alive() && !target.runs() && target.last_turn <= at => Sign::Stopped,
            _ => return,
        };
        let latency = self.latency();
        let uptime = |time: Time| Duration::from_nanos(time * own.clock_rate);
        let to = uptime(connected.unwrap_or(self.now + latency));
        let sighting = Sighting { sign, from: uptime(from), to };
        trace!(self, "PROBE by {process}: {sign:?}");
        let call = Box::new(move |engine: &mut engine::Engine| engine.handle_sighting(leader, sighting));
        self.after(latency, Event::Mail(process, engine::Event::Call(call)));
    }
}
