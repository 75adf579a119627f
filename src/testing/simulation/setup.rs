//! Stands in for a peer's set-up and a node's tasks: dials, joins, probes, dismissals and the journal.

use std::pin::pin;
use std::time::Duration;

use super::channel;
use super::network::FlowKind;
use super::random::one_in;
use super::scenario::{LEADER, SECOND, Time};
use super::world::World;
use crate::directory::{Delivery, Directory, Dismissal};
use crate::error::error;
use crate::id::PeerId;
use crate::limits::SMALL_BYTES_MAX;
use crate::link::Link;
use crate::os::Fd;
use crate::os::thread::lock;
use crate::session::{self, Joined, LeaderId, Sighting, Sign};
use crate::testing::kernel::Call;
use crate::transfer::{self, Opened, ReaderMail, ServerMail};
use crate::wire::message::{Transport, Welcome};

/// How often a connection that gets no answer is tried again.
const RETRY: Time = SECOND / 5;
/// Likewise for a dismissal, and for news to a leader that is paused.
const LEADER_RETRY: Time = SECOND / 10;
/// A machine that reboots refuses connections for this long after its leader's end, and is then silent.
const SHUTDOWN: Time = SECOND / 2;

impl World {
    /// Whether a process would complete a handshake with this machine.
    pub fn answers(&self, process: usize, machine: usize) -> bool {
        self.processes[process].runs() && !self.network.is_cut(self.processes[process].machine, machine)
    }

    fn process_of(&self, peer: PeerId) -> Option<usize> {
        self.processes.iter().position(|process| process.contact.peer == peer)
    }

    /// The dialler is first, and each receives its kind of flow.
    fn connect(&mut self, processes: [usize; 2], kinds: [FlowKind; 2]) -> [Fd; 2] {
        self.network.connect(processes, processes.map(|process| self.processes[process].machine), kinds)
    }

    pub fn post_session(&mut self, process: usize, mail: session::Mail) {
        self.processes[process].session.post(mail);
        self.resume(process, false);
    }

    fn send_transfer(&mut self, process: usize, mail: transfer::Mail) {
        self.timeline.send(move |world| {
            world.processes[process].transfer.post(mail);
            world.resume(process, false);
        });
    }

    pub fn handle_call(&mut self, process: usize, call: Call) {
        let now = self.timeline.now();
        match call {
            Call::Dial(owner) => {
                let deadline = now + self.scenario.stall_timeout;
                self.timeline.send(move |world| world.dial(process, owner, deadline));
            }
            Call::Probe(leader) => self.timeline.send(move |world| world.probe(process, leader, now, None)),
            Call::Rejoin { delay, hurry } => {
                let delay = delay.as_micros() as Time;
                self.processes[process].rejoining = Some((hurry, now + delay));
                self.timeline.after(delay, move |world| world.rejoin(process));
            }
        }
    }

    /// Cuts short a process's delay before it tries the leader, if a caller is waiting.
    pub fn hurry(&mut self, process: usize) {
        let Some((hurry, at)) = &mut self.processes[process].rejoining else { return };
        if pin!(hurry.notified()).enable() {
            *at = self.timeline.now();
            self.timeline.after(0, move |world| world.rejoin(process));
        }
    }

    /// The delay before a process tries the leader may be over.
    fn rejoin(&mut self, process: usize) {
        let now = self.timeline.now();
        if self.processes[process].rejoining.take_if(|(_, at)| *at <= now).is_some() {
            let deadline = now + self.scenario.stall_timeout;
            self.timeline.send(move |world| world.try_leader(process, deadline));
        }
    }

    /// Whether a connection is made, or refused, or else has no answer yet.
    fn try_connect(&self, from: usize, to: Option<usize>, deadline: Time) -> Option<Result<usize, &str>> {
        let own = &self.processes[from];
        match to.filter(|&target| self.processes[target].is_alive()) {
            None => Some(Err("the connection was refused")),
            Some(target) if own.runs() && self.answers(target, own.machine) => Some(Ok(target)),
            Some(_) => (self.timeline.now() >= deadline).then_some(Err("there was no answer in time")),
        }
    }

    fn try_leader(&mut self, process: usize, deadline: Time) {
        let joined = match self.try_connect(process, self.services[LEADER], deadline) {
            _ if !self.processes[process].is_alive() => return,
            None => return self.timeline.after(RETRY, move |world| world.try_leader(process, deadline)),
            Some(Ok(_)) => Ok(self.join(process)),
            Some(Err(cause)) => Err(error!(Unavailable, "{cause}")),
        };
        self.timeline.send(move |world| world.post_session(process, session::Mail::Joined(Box::new(joined))));
    }

    /// The leader answers.
    pub fn join(&mut self, process: usize) -> Joined {
        let leader = self.services[LEADER].expect("it answers");
        let [ours, theirs] = self.connect([process, leader], [FlowKind::Replies, FlowKind::Requests]);
        let term = self.term_of(leader);
        let (own, leader) = (&self.processes[process], &self.processes[leader]);
        lock(leader.leader_tasks.as_ref().expect("it leads")).accept(theirs);
        let mut link = Link::new(ours);
        link.queue(&own.contact);
        let welcome = Welcome {
            node: leader.node,
            lease: Duration::from_micros(self.scenario.lease),
            everywhere: false,
            store: Some(leader.contact.clone()),
            leader: None,
            term,
            vacant: false,
        };
        let home = self.services[self.scenario.services[own.service].home]
            .map(|home| self.processes[home].as_home());
        Joined::new(link, welcome, home, "the simulated leader".into(), ([0; 4], 0).into())
    }

    fn dial(&mut self, reader: usize, id: PeerId, deadline: Time) {
        let opened = match self.try_connect(reader, self.process_of(id), deadline) {
            _ if !self.processes[reader].is_alive() => return,
            None => return self.timeline.after(RETRY, move |world| world.dial(reader, id, deadline)),
            Some(Err(cause)) => Err(error!(PeerLost, "{cause}")),
            Some(Ok(owner)) => {
                let [ours, theirs] = self.connect([reader, owner], [FlowKind::ToReader, FlowKind::ToOwner]);
                let own = &self.processes[reader];
                let is_local = own.machine == self.processes[owner].machine;
                let transport = if is_local { Transport::Shm } else { Transport::Tcp };
                let inline_bytes = if is_local { SMALL_BYTES_MAX } else { self.scenario.inline_bytes };
                let (their_end, end) = channel::open(owner, &own.pulls);
                let accepted =
                    Box::new(Opened { link: Link::new(theirs), transport, inline_bytes, end: their_end });
                let mail = ServerMail::Accepted(own.contact.peer, accepted);
                self.send_transfer(owner, transfer::Mail::Server(mail));
                Ok(Opened { link: Link::new(ours), transport, inline_bytes, end })
            }
        };
        self.send_transfer(reader, transfer::Mail::Reader(ReaderMail::Dialled(id, Box::new(opened))));
    }

    /// Takes over the dismissals and pages of a leader's last turns.
    pub fn collect_from_leader(&mut self, leader: usize) {
        let Some(tasks) = self.processes[leader].leader_tasks.clone() else { return };
        let directory = &mut lock(&tasks).directory;
        while let Some(dismissal) = directory.poll_dismissal() {
            // The leader need not be able to dial its members.
            if !one_in(4) {
                let deadline = self.timeline.now() + self.scenario.lease;
                self.timeline.send(move |world| world.give_dismissal(leader, dismissal, deadline));
            }
        }
        while let Some(page) = directory.poll_page() {
            self.election.write(&mut self.timeline, leader, page);
        }
    }

    fn give_dismissal(&mut self, leader: usize, dismissal: Dismissal, deadline: Time) {
        let is_current = self.processes[leader].is_alive() && self.timeline.now() < deadline;
        let Some(member) = self.process_of(dismissal.to.peer).filter(|_| is_current) else { return };
        let own = &self.processes[member];
        let delivery = match self.answers(leader, own.machine) {
            true if own.runs() => Delivery::Acknowledged,
            true if !own.is_alive() => Delivery::Dead,
            _ => {
                let retry = move |world: &mut Self| world.give_dismissal(leader, dismissal, deadline);
                return self.timeline.after(LEADER_RETRY, retry);
            }
        };
        trace!(self.timeline, "NOTICE to {member}: {delivery:?}");
        own.session.post(session::Mail::Dismissed(tokio::sync::oneshot::channel().0));
        self.serve(member, false);
        self.timeline.send(move |world| {
            world.tell_leader(leader, move |directory, now| {
                directory.handle_delivery(now, &dismissal, delivery)
            });
        });
    }

    /// Gives a leader's directory a turn, as soon as that leader is not paused.
    pub fn tell_leader(&mut self, leader: usize, turn: impl FnOnce(&mut Directory, Duration) + 'static) {
        let Some(tasks) = self.processes[leader].leader_tasks.clone() else { return };
        if !self.processes[leader].runs() {
            return self.timeline.after(LEADER_RETRY, move |world| world.tell_leader(leader, turn));
        }
        self.enter(leader);
        lock(&tasks).turn(turn);
        self.resume(leader, false);
    }

    /// A probe that set out at `from` has reached the leader's address. It may have `connected` earlier.
    fn probe(&mut self, process: usize, leader: LeaderId, from: Time, connected: Option<Time>) {
        let (own, now) = (&self.processes[process], self.timeline.now());
        let last = self.leaders().last().expect("one has started");
        let target = &self.processes[last];
        let is_rebooting =
            self.scenario.reboots && last == 0 && target.ended.is_some_and(|at| now > at + SHUTDOWN);
        let is_cut = self.network.is_cut(own.machine, target.machine);
        if connected.is_none() && (is_cut || is_rebooting || target.is_suspended) {
            return;
        }
        let is_same = (target.node, self.term_of(last)) == leader;
        let sign = match connected {
            None if !target.is_alive() => Sign::Refused,
            None if target.runs() && !is_same => Sign::Replaced,
            None if !target.runs() => {
                let patience = session::probe_patience(Duration::from_micros(self.scenario.lease));
                let again = move |world: &mut Self| world.probe(process, leader, from, Some(now));
                return self.timeline.after(patience.as_micros() as Time, again);
            }
            Some(at) if target.is_paused() && target.last_turn <= at => Sign::Stopped,
            _ => return,
        };
        let latency = self.timeline.latency();
        let uptime = |time: Time| Duration::from_nanos(time * own.clock_rate);
        let to = uptime(connected.unwrap_or(now + latency));
        let mail = session::Mail::Sighting(leader, Sighting { sign, from: uptime(from), to });
        trace!(self.timeline, "PROBE by {process}: {sign:?}");
        self.timeline.after(latency, move |world| world.post_session(process, mail));
    }
}
