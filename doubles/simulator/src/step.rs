//! Steps: the inits, groups and collectives of a device, which run one at a time in issue order.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::comm::stage;
use crate::deadlock::{Node, Watch};
use crate::device::DeviceId;
use crate::engine::Turn;
use crate::exchange::{Buffer, Transfer, connection};
use crate::faults::Trip;
use crate::memory::Span;
use crate::reduce::{Dtype, Operator, reduce};
use crate::sim::Sim;
use crate::stream::Work;

/// How long a kernel goes on writing after its communicator was aborted.
const ABORT_LAG: Duration = Duration::from_millis(3);

/// A collective, run as a transfer from every rank to every rank.
pub struct Reduction {
    pub output: Span,
    pub input_bytes: usize,
    pub dtype: Dtype,
    pub operator: Operator,
}

/// What one call, batch or group asks for.
#[derive(Default)]
pub struct Group {
    pub comms: BTreeSet<usize>,
    pub stream: Option<usize>,
    pub transfers: Vec<Transfer>,
    pub reductions: Vec<Reduction>,
    pub trip: Option<Trip>,
    /// What its communicators report once it runs.
    pub async_error: Option<i32>,
    /// What its stream reports once it has ended, with poison for its output.
    pub failure: Option<i32>,
    /// The first error of a call in it.
    pub error: Option<i32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Init,
    /// An init that never starts.
    Absent,
    Connecting,
    /// Connected, but the host has not put it on its stream.
    Unlaunched,
    Launched,
    /// Its stream has come to it.
    Reached,
    Running,
    /// Aborted; it ends at this time.
    Ending(Instant),
}

pub struct Step {
    pub id: u64,
    pub phase: Phase,
    pub group: Group,
    pub watch: Watch,
}

impl Sim {
    pub fn add_step(&mut self, device: DeviceId, phase: Phase, group: Group) -> u64 {
        let id = self.new_id();
        self.device(device).steps.push_back(Step { id, phase, group, watch: Watch::default() });
        self.board.ring();
        id
    }

    /// `None` once the step has ended.
    pub fn phase(&self, device: DeviceId, id: u64) -> Option<Phase> {
        self.devices[device.index()].steps.iter().find(|step| step.id == id).map(|step| step.phase)
    }

    pub fn awaits_partners(&self, device: DeviceId, id: u64) -> bool {
        matches!(self.phase(device, id), Some(Phase::Init | Phase::Absent | Phase::Connecting))
    }

    /// Puts a step on its stream, if it is connected and not there yet.
    pub fn launch(&mut self, device: DeviceId, id: u64) {
        let mut steps = self.device(device).steps.iter_mut();
        if let Some(step) = steps.find(|step| step.id == id && step.phase == Phase::Unlaunched) {
            step.phase = Phase::Launched;
            let stream = step.group.stream.expect("a group with transfers has a stream");
            self.enqueue(stream, Work::Step(id));
        }
    }

    /// Lets a step run, and says whether it has ended.
    pub fn reach_step(&mut self, device: DeviceId, id: u64) -> bool {
        let step = self.device(device).steps.iter_mut().find(|step| step.id == id);
        let Some(step) = step else { return true };
        if step.phase == Phase::Launched {
            step.phase = Phase::Reached;
        }
        false
    }

    pub fn has_steps(&self, comm: usize) -> bool {
        self.devices.iter().flat_map(|device| &device.steps).any(|step| step.group.comms.contains(&comm))
    }

    pub fn remove_steps(&mut self, device: DeviceId, which: impl Fn(&Step) -> bool) -> Vec<Step> {
        let (removed, kept): (Vec<_>, Vec<_>) = self.device(device).steps.drain(..).partition(which);
        self.device(device).steps = kept.into();
        self.board.waiting[device.index()].seen_ms.set(0);
        self.board.ring();
        removed
    }

    pub fn drop_unlaunched_steps(&mut self, comm: usize) {
        let is_early =
            |phase| matches!(phase, Phase::Init | Phase::Absent | Phase::Connecting | Phase::Unlaunched);
        let device = self.comm(comm).device;
        self.remove_steps(device, |step| is_early(step.phase) && step.group.comms.contains(&comm));
    }

    pub fn run_step(&mut self, device: DeviceId, turn: &mut Turn) {
        let Some(mut step) = self.device(device).steps.pop_front() else { return };
        let progress = |step: &Step| {
            let transfers = step.group.transfers.iter();
            (
                step.phase,
                transfers.map(|transfer| transfer.done_bytes + usize::from(transfer.is_done)).sum::<usize>(),
            )
        };
        let before = progress(&step);
        let has_ended = self.advance(&mut step, turn);
        if has_ended || progress(&step) != before {
            turn.moved = true;
            step.watch = Watch::default();
            self.board.waiting[device.index()].seen_ms.set(0);
        } else {
            self.watch(device, &mut step, turn);
        }
        if !has_ended {
            self.device(device).steps.push_front(step);
        }
    }

    /// Whether the step has ended.
    fn advance(&mut self, step: &mut Step, turn: &mut Turn) -> bool {
        let group = &mut step.group;
        match step.phase {
            Phase::Init => {
                let comm = self.comm(*group.comms.first().expect("an init has a communicator"));
                let (has_ended, made) = (comm.meet(), comm.is_ready);
                self.count("comms_made", made.into());
                return has_ended;
            }
            Phase::Connecting if self.connect(group) => step.phase = Phase::Unlaunched,
            Phase::Reached => {
                self.start(group);
                step.phase = Phase::Running;
            }
            Phase::Running if group.comms.iter().any(|comm| self.comms[comm].aborted) => {
                step.phase = Phase::Ending(turn.now + ABORT_LAG);
            }
            Phase::Running => {
                let has_ended = self.exchange(group);
                group.failure.filter(|_| has_ended).inspect(|&code| self.fail(group, code));
                return has_ended;
            }
            Phase::Ending(time) if turn.has_reached(time) => {
                group.unwritten().for_each(|(address, len_bytes)| self.memory.scribble(address, len_bytes));
                return true;
            }
            _ => {}
        }
        false
    }

    fn fail(&mut self, group: &Group, code: i32) {
        let received = group.transfers.iter().filter_map(|transfer| match transfer.buffer {
            Buffer::Device(span) if !transfer.sending => Some(span),
            _ => None,
        });
        for span in received.chain(group.reductions.iter().map(|reduction| reduction.output)) {
            self.memory.scribble(span.address, span.len_bytes);
        }
        if let Some(stream) = group.stream.and_then(|stream| self.streams.get_mut(&stream)) {
            stream.failure.get_or_insert(code);
        }
    }

    /// Whether every connection that the group needs stands.
    fn connect(&mut self, group: &Group) -> bool {
        let mut all = true;
        for transfer in &group.transfers {
            let (comm, peer, bit) = (self.comm(transfer.comm), transfer.peer, transfer.connection());
            let asked = &comm.me().asked[peer];
            if asked.get() & bit == 0 {
                asked.set(asked.get() | bit);
                comm.ring(peer);
            }
            if comm.members()[peer].asked[comm.rank].get() & connection::partner(bit) != 0 {
                comm.connected[peer] |= bit;
            }
            all &= comm.connected[peer] & bit != 0;
        }
        all
    }

    fn start(&mut self, group: &Group) {
        for transfer in &group.transfers {
            let comm = self.comm(transfer.comm);
            comm.lane(transfer.peer, transfer.sending).horizons[transfer.end()].set(transfer.number);
            comm.error = group.async_error.unwrap_or(comm.error);
            if comm.aborted {
                comm.ring(transfer.peer);
            }
        }
    }

    /// Whether the group has ended.
    fn exchange(&mut self, group: &mut Group) -> bool {
        let mut busy_lanes = BTreeSet::new();
        for transfer in group.transfers.iter_mut().filter(|transfer| !transfer.is_done) {
            let lane = (transfer.comm, transfer.peer, transfer.sending);
            if !busy_lanes.insert(lane) {
                continue;
            }
            let before = transfer.done_bytes;
            let comm = self.comms.get_mut(&transfer.comm).expect("a communicator outlives its steps");
            transfer.run(comm, &self.memory, &mut group.trip);
            if transfer.reduction.is_none() {
                self.count(
                    if transfer.sending { "sent_bytes" } else { "received_bytes" },
                    transfer.done_bytes - before,
                );
            }
        }
        if !group.transfers.iter().all(|transfer| transfer.is_done) {
            return false;
        }
        for (index, reduction) in group.reductions.iter().enumerate() {
            let part = |transfer: &mut Transfer| match &mut transfer.buffer {
                Buffer::Part(bytes) if transfer.reduction == Some(index) => Some(std::mem::take(bytes)),
                _ => None,
            };
            let parts = group.transfers.iter_mut().filter_map(part).collect();
            self.memory.write(reduction.output, 0, &reduce(reduction.dtype, reduction.operator, parts));
            self.count("reduced_bytes", reduction.input_bytes);
        }
        true
    }

    /// The devices that must get past their own first step before this one can end.
    pub fn waits_for(&self, step: &Step) -> BTreeSet<Node> {
        let group = &step.group;
        if step.phase == Phase::Init {
            let comm = &self.comms[group.comms.first().expect("an init has a communicator")];
            let has_maker = (0..comm.size).any(|rank| comm.node(rank).process() == comm.maker.process());
            // Nothing says who a missing rank will be, but whoever makes an id also joins.
            let missing = if has_maker || !comm.maker.has_device() { Node::ANYONE } else { comm.maker };
            let members = comm.members().iter().filter(|member| member.left.get() == 0);
            let waits = members.filter_map(|member| match member.stage.get() {
                0 => Some(missing),
                stage::CALLED => Some(Node(member.node.get())),
                _ => None,
            });
            return waits.collect();
        }
        let waits = group.transfers.iter().filter_map(|transfer| {
            let (comm, peer) = (&self.comms[&transfer.comm], transfer.peer);
            let is_waiting = match step.phase {
                Phase::Connecting => comm.connected[peer] & transfer.connection() == 0,
                Phase::Running => !transfer.is_done && !transfer.has_partner(comm),
                _ => false,
            };
            (is_waiting && comm.members()[peer].left.get() == 0).then(|| comm.node(peer))
        });
        waits.collect()
    }
}

impl Group {
    /// The device ranges that it would write next.
    pub fn unwritten(&self) -> impl Iterator<Item = (usize, usize)> {
        let outputs =
            self.reductions.iter().map(|reduction| (reduction.output.address, reduction.output.len_bytes));
        self.transfers.iter().filter_map(Transfer::next_write).chain(outputs)
    }
}
