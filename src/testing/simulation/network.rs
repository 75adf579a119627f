//! Carries packets between sockets, late but in order.

use std::collections::VecDeque;
use std::fmt::Debug;

use serde::de::DeserializeOwned;

use super::oracle::StepNumber;
use super::random::{below, one_in};
use super::scenario::{MACHINES, SECOND, Time};
use super::timeline::Timeline;
use super::world::World;
use crate::os::Fd;
use crate::testing::kernel::{self, Packet};
use crate::wire::directory::{Reply, Request};
use crate::wire::frame;
use crate::wire::message::{ToOwner, ToReader};

/// What a flow carries.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum FlowKind {
    /// The lifeline of a client that has mapped a store, which carries nothing.
    #[default]
    Lifeline,
    Requests,
    Replies,
    ToOwner,
    ToReader,
}

/// One direction of a connection.
#[derive(Default)]
struct Flow {
    kind: FlowKind,
    /// The machines that it leads from and to.
    ends: (usize, usize),
    queue: VecDeque<(Packet, StepNumber)>,
    /// Packets that came due during a partition.
    held: usize,
    /// Until then the held packets are not sent again, and nothing overtakes them.
    stalled_until: Time,
    /// It has taken its last packet.
    closed: bool,
    /// For the trace: the start of a message whose rest is yet to be sent, and what is left of a payload.
    untraced: Vec<u8>,
    payload_bytes: usize,
}

impl Flow {
    /// The messages that these bytes complete, without the payloads that follow them.
    fn trace<T: DeserializeOwned + Debug>(&mut self, bytes: &[u8], payload_of: fn(&T) -> u64) -> Vec<String> {
        let mut messages = Vec::new();
        self.untraced.extend(bytes);
        loop {
            self.payload_bytes -= self.untraced.drain(..self.payload_bytes.min(self.untraced.len())).len();
            let Ok(Some((message, len))) = frame::decode::<T>(&self.untraced) else { return messages };
            self.untraced.drain(..len);
            self.payload_bytes = payload_of(&message) as usize;
            messages.push(format!("{message:?}"));
        }
    }
}

#[derive(Default)]
pub(super) struct Network {
    /// By the socket that they lead to.
    flows: Vec<Flow>,
    /// How many partitions stop packets from one machine to another.
    cuts: [[u32; MACHINES]; MACHINES],
}

impl Network {
    pub fn is_cut(&self, one: usize, other: usize) -> bool {
        self.cuts[one][other] + self.cuts[other][one] > 0
    }

    pub fn count_cuts(&mut self, from: usize, to: usize, change: i32) {
        self.cuts[from][to] = self.cuts[from][to].strict_add_signed(change);
    }

    /// Whether the socket is an end of a connection to the leader.
    pub fn is_session(&self, socket: usize) -> bool {
        matches!(self.flows[socket].kind, FlowKind::Requests | FlowKind::Replies)
    }

    /// The sockets that may still receive a kind of flow.
    pub fn open_sockets(&self, chosen: impl Fn(FlowKind) -> bool) -> impl Iterator<Item = usize> {
        (0..self.flows.len()).filter(move |&to| chosen(self.flows[to].kind) && !self.flows[to].closed)
    }

    pub fn connect(&mut self, processes: [usize; 2], machines: [usize; 2], kinds: [FlowKind; 2]) -> [Fd; 2] {
        let sockets = kernel::with(|kernel| kernel.connect(processes));
        self.flows.resize_with(kernel::socket(&sockets[0]).expect("it is simulated"), Flow::default);
        let [one, other] = machines;
        let flow = |kind, ends| Flow { kind, ends, ..Flow::default() };
        self.flows.extend([flow(kinds[0], (other, one)), flow(kinds[1], (one, other))]);
        sockets
    }

    pub fn transmit(&mut self, timeline: &mut Timeline, step: StepNumber, mut packet: Packet) {
        let to = packet.to;
        if self.flows.len() <= to | 1 {
            self.flows.resize_with((to | 1) + 1, Flow::default);
        }
        if self.flows[to].closed {
            return;
        }
        self.flows[to].closed = packet.bytes.is_empty();
        if timeline.is_traced() {
            self.describe(timeline, &packet);
        }
        let rest =
            (packet.bytes.len() > 1 && one_in(16)).then(|| packet.bytes.split_off(packet.bytes.len() / 2));
        for packet in std::iter::once(packet).chain(rest.map(|bytes| Packet { to, bytes, fds: Vec::new() })) {
            self.flows[to].queue.push_back((packet, step));
            timeline.send(move |world| arrive(world, to));
        }
    }

    fn describe(&mut self, timeline: &Timeline, Packet { to, bytes, .. }: &Packet) {
        let flow = &mut self.flows[*to];
        let messages = match flow.kind {
            _ if bytes.is_empty() => vec!["Close".into()],
            FlowKind::Requests => flow.trace::<Request>(bytes, |_| 0),
            FlowKind::Replies => flow.trace::<Reply>(bytes, |_| 0),
            FlowKind::ToOwner => flow.trace::<ToOwner>(bytes, |_| 0),
            FlowKind::ToReader | FlowKind::Lifeline => flow.trace(bytes, |message| match message {
                &ToReader::Verdict { payload_bytes, .. } => payload_bytes,
                _ => 0,
            }),
        };
        let [receiver, from] = kernel::ends(*to);
        for message in messages {
            trace!(timeline, "  {from} > {receiver} on {}: {message:.400}", to / 2);
        }
    }

    /// Loses what is on its way in both directions. Each end hears of it in its own time.
    pub fn reset(&mut self, timeline: &mut Timeline, step: StepNumber, socket: usize) {
        for to in [socket, socket ^ 1] {
            if self.flows[to].queue.is_empty() && self.flows[to].closed {
                continue;
            }
            self.flows[to].queue.clear();
            self.flows[to].closed = false;
            self.transmit(timeline, step, Packet { to, bytes: Vec::new(), fds: Vec::new() });
        }
    }

    /// After a partition, each connection sends again when its own timer runs out.
    pub fn retransmit(&mut self, timeline: &mut Timeline) {
        for to in 0..self.flows.len() {
            let flow = &mut self.flows[to];
            if flow.held > 0 && self.cuts[flow.ends.0][flow.ends.1] == 0 {
                let delay = below(if one_in(4) { SECOND } else { SECOND / 50 });
                flow.stalled_until = timeline.now() + delay;
                for _ in 0..std::mem::take(&mut flow.held) {
                    timeline.after(delay, move |world| arrive(world, to));
                }
            }
        }
    }
}

/// The next packet for a socket comes due.
fn arrive(world: &mut World, to: usize) {
    let flow = &mut world.network.flows[to];
    if world.network.cuts[flow.ends.0][flow.ends.1] > 0 {
        flow.held += 1;
        return;
    }
    if let Some(delay @ 1..) = flow.stalled_until.checked_sub(world.timeline.now()) {
        return world.timeline.after(delay, move |world| arrive(world, to));
    }
    let Some((mut packet, sent)) = flow.queue.pop_front() else { return };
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
        return world.collect(process);
    }
    // The directory's answer may let the bytes of a speculative read land, which have come at any earlier time.
    if flow.kind == FlowKind::Replies {
        world.processes[process].oldest_answer = Some(0);
    }
    if flow.kind == FlowKind::ToReader {
        let oldest = world.processes[process].oldest_answer.get_or_insert(sent);
        *oldest = sent.min(*oldest);
    }
    // A process that is busy finds several sockets ready at once.
    if one_in(8) { world.wake(process, world.timeline.latency()) } else { world.serve(process, false) }
}
