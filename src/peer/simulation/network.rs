//! Carries packets between sockets, late but in order, and makes the connections that engines ask for.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::calls::Call;
use super::channel;
use super::dice::{below, one_in};
use super::ledger::Step;
use super::plan::{LEADER, SECOND, Time};
use super::world::{Event, World};
use crate::error::error;
use crate::id::PeerId;
use crate::link::Link;
use crate::os::Fd;
use crate::os::thread::lock;
use crate::peer::engine;
use crate::peer::home::Joined;
use crate::peer::setup::Opened;
use crate::testing::kernel::{self, Packet};
use crate::wire::directory::{Reply, Request};
use crate::wire::frame;
use crate::wire::message::{ToOwner, ToReader, Transport, Welcome};

/// How often a connection that gets no answer is tried again.
const RETRY: Time = SECOND / 5;

/// What a wire carries.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cargo {
    /// It is a tenant's lifeline.
    #[default]
    Nothing,
    Requests,
    Replies,
    ToOwner,
    ToReader,
}

/// One direction of a connection.
#[derive(Default)]
pub(super) struct Wire {
    pub cargo: Cargo,
    /// The machines that it leads from and to.
    pub ends: (usize, usize),
    queue: VecDeque<(Packet, Step)>,
    /// Packets that came due during a partition.
    held: usize,
    /// It has yet to send them again, and nothing overtakes them.
    stalled_until: Time,
    /// It has taken its last packet.
    pub closed: bool,
}

impl World {
    pub fn latency(&self) -> Time {
        below(2 * self.plan.latency) * if one_in(32) { 8 } else { 1 }
    }

    pub fn is_cut(&self, one: usize, other: usize) -> bool {
        self.cuts[one][other] + self.cuts[other][one] > 0
    }

    /// Whether a process would complete a handshake with this machine.
    pub fn answers(&self, process: usize, machine: usize) -> bool {
        self.processes[process].runs() && !self.is_cut(self.processes[process].machine, machine)
    }

    /// The dialler is first, and each receives its `cargo`.
    fn connect(&mut self, processes: [usize; 2], cargo: [Cargo; 2]) -> [Fd; 2] {
        let sockets = kernel::with(|kernel| kernel.connect(processes));
        let machines = processes.map(|process| self.processes[process].machine);
        self.wires.resize_with(kernel::socket(&sockets[0]).expect("it is simulated"), Wire::default);
        self.wires.extend([0, 1].map(|to| Wire {
            cargo: cargo[to],
            ends: (machines[1 - to], machines[to]),
            ..Wire::default()
        }));
        sockets
    }

    pub fn transmit(&mut self, mut packet: Packet) {
        let to = packet.to;
        if self.wires.len() <= to | 1 {
            self.wires.resize_with((to | 1) + 1, Wire::default);
        }
        if std::mem::replace(&mut self.wires[to].closed, packet.bytes.is_empty()) {
            self.wires[to].closed = true;
            return;
        }
        if self.traced {
            self.describe(&packet);
        }
        let rest =
            (packet.bytes.len() > 1 && one_in(16)).then(|| packet.bytes.split_off(packet.bytes.len() / 2));
        for packet in std::iter::once(packet).chain(rest.map(|bytes| Packet { to, bytes, fds: Vec::new() })) {
            self.wires[to].queue.push_back((packet, self.ledger.step));
            self.after(self.latency(), Event::Arrive(to));
        }
    }

    fn describe(&self, Packet { to, bytes, .. }: &Packet) {
        fn messages<T: DeserializeOwned + Debug>(mut bytes: &[u8]) -> Vec<String> {
            let mut messages = Vec::new();
            while let Some((header, _)) = bytes.split_first_chunk() {
                let decoded = frame::decode::<T>(bytes).ok().flatten();
                messages.extend(decoded.map(|(message, _)| format!("{message:?}")));
                bytes = &bytes[header.len() + u32::from_le_bytes(*header) as usize..];
            }
            messages
        }
        let messages = match self.wires[*to].cargo {
            _ if bytes.is_empty() => vec!["Close".into()],
            Cargo::Requests => messages::<Request>(bytes),
            Cargo::Replies => messages::<Reply>(bytes),
            Cargo::ToOwner => messages::<ToOwner>(bytes),
            Cargo::ToReader | Cargo::Nothing => messages::<ToReader>(bytes),
        };
        let [from, receiver] = kernel::with(|kernel| [to ^ 1, *to].map(|end| kernel.sockets[end].process));
        messages
            .iter()
            .for_each(|message| trace!(self, "  {from} > {receiver} on {}: {message:.400}", to / 2));
    }

    pub fn arrive(&mut self, to: usize) {
        let wire = &mut self.wires[to];
        if self.cuts[wire.ends.0][wire.ends.1] > 0 {
            wire.held += 1;
            return;
        }
        if let Some(delay @ 1..) = wire.stalled_until.checked_sub(self.now) {
            return self.after(delay, Event::Arrive(to));
        }
        let Some((mut packet, sent)) = wire.queue.pop_front() else { return };
        // TCP takes one more write after the other end has closed, and a unix socket none.
        let refuses_writes = packet.bytes.is_empty() && one_in(2);
        let (process, is_open) = kernel::with(|kernel| {
            let socket = &mut kernel.sockets[to];
            if socket.descriptors > 0 {
                (socket.ended, socket.refuses_writes) = (packet.bytes.is_empty(), refuses_writes);
                socket.input.append(&mut packet.bytes);
                socket.fds.append(&mut packet.fds);
            }
            (socket.process, socket.descriptors > 0)
        });
        drop(packet);
        if !is_open {
            return self.collect(process);
        }
        if self.wires[to].cargo == Cargo::ToReader {
            let oldest = self.processes[process].oldest_answer.get_or_insert(sent);
            *oldest = sent.min(*oldest);
        }
        // A process that is busy finds several sockets ready at once.
        if one_in(8) { self.wake(process, self.latency()) } else { self.serve(process, false) }
    }

    /// Loses what is on its way in both directions. Each end hears of it in its own time.
    pub fn reset(&mut self, socket: usize) {
        for to in [socket, socket ^ 1] {
            if self.wires[to].queue.is_empty() && self.wires[to].closed {
                continue;
            }
            self.wires[to].queue.clear();
            self.wires[to].closed = false;
            self.transmit(Packet { to, bytes: Vec::new(), fds: Vec::new() });
        }
    }

    /// After a partition, each connection sends again when its own timer runs out.
    pub fn retransmit(&mut self) {
        for to in 0..self.wires.len() {
            let wire = &mut self.wires[to];
            if wire.held > 0 && self.cuts[wire.ends.0][wire.ends.1] == 0 {
                let delay = below(if one_in(4) { SECOND } else { SECOND / 50 });
                wire.stalled_until = self.now + delay;
                (0..std::mem::take(&mut wire.held)).for_each(|_| self.after(delay, Event::Arrive(to)));
            }
        }
    }

    pub fn handle_call(&mut self, process: usize, call: Call) {
        match call {
            Call::Dial(owner) => {
                let deadline = self.now + self.plan.stall_timeout;
                self.after(self.latency(), Event::Dial { reader: process, owner, deadline });
            }
            Call::Probe(leader) => {
                self.after(self.latency(), Event::Probe { process, leader, from: self.now, connected: None })
            }
            Call::Rejoin { delay, hurry } => {
                let delay = delay.as_micros() as Time;
                self.processes[process].rejoining = Some((hurry, self.now + delay));
                self.after(delay, Event::Rejoin(process));
            }
        }
    }

    /// Cuts short a process's delay before it tries the leader, if a caller is waiting.
    pub fn hurry(&mut self, process: usize) {
        let Some((hurry, at)) = &mut self.processes[process].rejoining else { return };
        if pin!(hurry.notified()).enable() {
            *at = self.now;
            self.after(0, Event::Rejoin(process));
        }
    }

    pub fn rejoin(&mut self, process: usize) {
        if self.processes[process].rejoining.take_if(|rejoining| rejoining.1 <= self.now).is_some() {
            let deadline = self.now + self.plan.stall_timeout;
            self.after(self.latency(), Event::Join { process, deadline });
        }
    }

    /// Whether a connection to `target` is made, or refused, or else has no answer yet.
    fn knock(
        &self,
        caller: usize,
        target: Option<usize>,
        deadline: Time,
    ) -> Option<Result<usize, &'static str>> {
        match target.filter(|&target| self.processes[target].is_alive()) {
            None => Some(Err("the connection was refused")),
            Some(target)
                if self.processes[caller].runs() && self.answers(target, self.processes[caller].machine) =>
            {
                Some(Ok(target))
            }
            Some(_) => (self.now >= deadline).then_some(Err("there was no answer in time")),
        }
    }

    pub fn try_leader(&mut self, process: usize, deadline: Time) {
        let joined = match self.knock(process, self.seats[LEADER], deadline) {
            _ if !self.processes[process].is_alive() => return,
            None => return self.after(RETRY, Event::Join { process, deadline }),
            Some(Ok(_)) => Ok(self.join(process)),
            Some(Err(cause)) => Err(error!(Unavailable, "{cause}")),
        };
        self.after(self.latency(), Event::Mail(process, engine::Event::Joined(Box::new(joined))));
    }

    /// The leader answers.
    pub fn join(&mut self, process: usize) -> Joined {
        let leader = self.seats[LEADER].expect("it answers");
        let [ours, theirs] = self.connect([process, leader], [Cargo::Replies, Cargo::Requests]);
        let term = self.term_of(leader);
        let (own, leader) = (&self.processes[process], &self.processes[leader]);
        lock(leader.hub.as_ref().expect("it leads")).accept(theirs);
        let mut link = Link::new(ours);
        link.queue(&own.contact);
        let welcome = Welcome {
            node: leader.node,
            lease: Duration::from_micros(self.plan.lease),
            everywhere: false,
            store: Some(leader.contact.clone()),
            leader: None,
            term,
            vacant: false,
        };
        let home = self.seats[self.plan.seats[own.seat].home].map(|home| self.processes[home].as_home());
        Joined::simulated(link, welcome, home)
    }

    pub fn dial(&mut self, reader: usize, id: PeerId, deadline: Time) {
        let owner = self.processes.iter().position(|process| process.contact.peer == id);
        let opened = match self.knock(reader, owner, deadline) {
            _ if !self.processes[reader].is_alive() => return,
            None => return self.after(RETRY, Event::Dial { reader, owner: id, deadline }),
            Some(Err(cause)) => Err(error!(PeerLost, "{cause}")),
            Some(Ok(owner)) => {
                let [ours, theirs] = self.connect([reader, owner], [Cargo::ToReader, Cargo::ToOwner]);
                let own = &self.processes[reader];
                let is_local = own.machine == self.processes[owner].machine;
                let transport = if is_local { Transport::Shm } else { Transport::Tcp };
                let (their_end, end) = channel::open(owner, &own.pulls);
                let accepted = Box::new(Opened { link: Link::new(theirs), transport, end: their_end });
                self.after(
                    self.latency(),
                    Event::Mail(owner, engine::Event::Accepted(own.contact.peer, accepted)),
                );
                Ok(Opened { link: Link::new(ours), transport, end })
            }
        };
        self.after(self.latency(), Event::Mail(reader, engine::Event::Dialled(id, Box::new(opened))));
    }
}
