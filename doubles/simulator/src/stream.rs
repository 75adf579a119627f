//! Streams and events. Work runs later, in order and in chunks, and touches memory only then.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::device::{DeviceId, Vendor};
use crate::engine::Turn;
use crate::faults::Trip;
use crate::memory::{Kind, Span};
use crate::sim::Sim;

/// What one stream copies before callers and other streams get a turn.
const TURN_BYTES: usize = 256 << 10;
/// The handle of CUDA's per-thread default stream. Those below it mean the legacy one.
const PER_THREAD: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// On CUDA it takes turns with the blocking streams.
    Default,
    PerThread(u64),
    Blocking,
    NonBlocking,
}

/// Set once a stream has passed a point.
pub type Mark = Arc<AtomicBool>;

pub struct Event {
    pub device: DeviceId,
    pub flags: u32,
    /// Its latest record.
    pub mark: Option<Mark>,
}

impl Event {
    pub fn has_fired(&self) -> bool {
        self.mark.as_ref().is_none_or(|mark| mark.load(Relaxed))
    }
}

/// One side of a copy: the first row's address, and the bytes from one row to the next.
pub type Rows = (usize, usize);

pub struct Copy {
    target: (Span, usize),
    source: (Span, usize),
    width: usize,
    len_bytes: usize,
    done_bytes: usize,
    /// Which of the counters it adds to, which also names its direction.
    pub counter: &'static str,
}

pub enum Work {
    /// Run from the last to the first, since a batch promises no order.
    Copies(Vec<Copy>, Option<Trip>),
    Write(Span, Vec<u8>),
    Delay(Duration),
    /// Stands for a task that has failed with this code.
    Fail(i32),
    /// Waits until the test releases the stream.
    Hold,
    Record(Mark),
    Wait(Mark),
    /// The device's step of this id.
    Step(u64),
}

pub struct Op {
    pub id: u64,
    pub work: Work,
}

pub struct Stream {
    pub device: DeviceId,
    role: Role,
    pub ops: VecDeque<Op>,
    not_before: Instant,
    pub must_be_destroyed: bool,
    /// Its handle is dead, but its work goes on.
    pub destroyed: bool,
    pub aborted: bool,
    /// Of a task, until a wait has reported it.
    pub failure: Option<i32>,
}

impl Sim {
    pub fn create_stream(&mut self, device: DeviceId, role: Role, must_be_destroyed: bool) -> usize {
        let (handle, ops, not_before) = (self.new_handle(), VecDeque::new(), Instant::now());
        let stream = Stream {
            device,
            role,
            ops,
            not_before,
            must_be_destroyed,
            destroyed: false,
            aborted: false,
            failure: None,
        };
        self.streams.insert(handle, stream);
        handle
    }

    pub fn stream(&mut self, handle: usize) -> &mut Stream {
        let stream = self.streams.get_mut(&handle).filter(|stream| !stream.destroyed);
        stream.unwrap_or_else(|| violation!("handle", "{handle:#x} is no live stream"))
    }

    /// The stream that a caller's handle means in the current context, which is `device`'s.
    pub fn resolve_stream(&mut self, device: DeviceId, handle: usize) -> usize {
        let role = match (device.vendor(), handle) {
            (_, 0) | (Vendor::Cuda, 1) => Role::Default,
            (Vendor::Cuda, PER_THREAD) => Role::PerThread(self.thread_id()),
            _ => {
                let owner = self.stream(handle).device;
                require!(owner == device, "G1", "the stream is of {owner}, but the context of {device}");
                return handle;
            }
        };
        let found = self.streams.iter().find(|(_, stream)| stream.device == device && stream.role == role);
        found.map(|(&handle, _)| handle).unwrap_or_else(|| self.create_stream(device, role, false))
    }

    pub fn destroy_stream(&mut self, handle: usize) {
        let stream = self.stream(handle);
        (stream.destroyed, stream.must_be_destroyed) = (true, false);
        self.board.ring();
    }

    /// Returns the op's id.
    pub fn enqueue(&mut self, handle: usize, work: Work) -> u64 {
        let (id, delay) = (self.new_id(), self.delay());
        let device = self.stream(handle).device;
        if self.device(device).lost {
            return id;
        }
        let stream = self.stream(handle);
        stream.ops.push_back(Op { id, work });
        if stream.ops.len() == 1 {
            stream.not_before = Instant::now() + delay;
            self.board.ring();
        }
        id
    }

    pub fn create_event(&mut self, device: DeviceId, flags: u32) -> usize {
        let handle = self.new_handle();
        self.events.insert(handle, Event { device, flags, mark: None });
        handle
    }

    pub fn event(&mut self, handle: usize) -> &mut Event {
        self.events.get_mut(&handle).unwrap_or_else(|| violation!("handle", "{handle:#x} is no live event"))
    }

    pub fn destroy_event(&mut self, handle: usize) {
        self.event(handle);
        self.events.remove(&handle);
    }

    pub fn record(&mut self, event: usize, stream: usize) {
        let (ours, theirs) = (self.event(event).device, self.stream(stream).device);
        require!(ours == theirs, "G1", "an event of {ours} is recorded on a stream of {theirs}");
        self.require_no_open_group();
        let mark = Mark::default();
        self.event(event).mark = Some(mark.clone());
        self.enqueue(stream, Work::Record(mark));
    }

    pub fn wait_for_event(&mut self, stream: usize, event: usize) {
        if let Some(mark) = self.event(event).mark.clone() {
            self.enqueue(stream, Work::Wait(mark));
        }
    }

    /// Checks a copy of `height` rows, none of them empty, for a stream of `device`.
    pub fn plan_copy(
        &self,
        device: DeviceId,
        target: Rows,
        source: Rows,
        width: usize,
        height: usize,
    ) -> Copy {
        let side = |(address, pitch): Rows| {
            require!(pitch >= width, "range", "rows of {width} bytes have a pitch of {pitch}");
            let span = self.memory.span(address, pitch.saturating_mul(height - 1).saturating_add(width));
            let block = self.memory.block(span);
            let imported = matches!(block.kind, Kind::Imported { .. });
            // CUDA's unified addresses reach the allocations of every GPU of the process.
            let anywhere = block.is_host() || device.vendor() == Vendor::Cuda && !imported;
            let reachable = block.device == device || anywhere && block.device.vendor() == device.vendor();
            require!(reachable, "G1", "{address:#x} belongs to {}, but the stream to {device}", block.device);
            ((span, pitch), block.is_host(), imported)
        };
        let ((target, to_host, _), (source, from_host, imported)) = (side(target), side(source));
        let counter = match (from_host, to_host) {
            _ if imported => "ipc_bytes",
            (true, true) => "h2h_bytes",
            (true, false) => "h2d_bytes",
            (false, true) => "d2h_bytes",
            (false, false) => "d2d_bytes",
        };
        Copy { target, source, width, len_bytes: width * height, done_bytes: 0, counter }
    }

    /// Whether all that was queued before `id` has run on a device, or with `None` on every GPU.
    pub fn has_run(&self, device: Option<DeviceId>, id: u64) -> bool {
        let counts = |of: DeviceId| device.map_or(of.vendor() == Vendor::Cuda, |device| device == of);
        self.streams.values().all(|stream| !counts(stream.device) || stream.has_run(id))
    }

    pub fn stream_has_run(&self, handle: usize, id: u64) -> bool {
        self.streams.get(&handle).is_none_or(|stream| stream.has_run(id))
    }

    pub fn run_streams(&mut self, turn: &mut Turn) {
        self.streams.retain(|_, stream| !stream.destroyed || !stream.ops.is_empty());
        let busy = self.streams.iter().filter(|(_, stream)| !stream.ops.is_empty());
        for handle in busy.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            let mut stream = self.streams.remove(&handle).expect("it was just listed");
            let mut budget_bytes = TURN_BYTES;
            while self.run_first(&mut stream, &mut budget_bytes, turn) {
                stream.ops.pop_front();
                turn.moved = true;
            }
            turn.moved |= budget_bytes < TURN_BYTES;
            self.streams.insert(handle, stream);
        }
    }

    /// Whether the stream's first op has ended.
    fn run_first(&mut self, stream: &mut Stream, budget_bytes: &mut usize, turn: &mut Turn) -> bool {
        let Some(id) = stream.ops.front().map(|op| op.id) else { return false };
        let is_ahead = |other: &Stream| stream.takes_turns_with(other) && !other.has_run(id);
        if !turn.has_reached(stream.not_before) || self.streams.values().any(is_ahead) {
            return false;
        }
        match &mut stream.ops[0].work {
            Work::Copies(copies, trip) => {
                while copies.pop_if(|copy| self.run_copy(copy, trip, budget_bytes)).is_some() {}
                copies.is_empty()
            }
            Work::Write(span, bytes) => {
                self.memory.write(*span, 0, bytes);
                true
            }
            Work::Delay(time) => {
                stream.not_before = turn.now + std::mem::take(time);
                turn.has_reached(stream.not_before)
            }
            Work::Fail(code) => {
                stream.failure.get_or_insert(*code);
                true
            }
            Work::Hold => false,
            Work::Record(mark) => {
                mark.store(true, Relaxed);
                true
            }
            Work::Wait(mark) => mark.load(Relaxed),
            Work::Step(id) => self.reach_step(stream.device, *id),
        }
    }

    /// Whether the copy has ended.
    fn run_copy(&mut self, copy: &mut Copy, trip: &mut Option<Trip>, budget_bytes: &mut usize) -> bool {
        let before = copy.done_bytes;
        while copy.done_bytes < copy.len_bytes && *budget_bytes > 0 {
            let (row, column) = (copy.done_bytes / copy.width, copy.done_bytes % copy.width);
            let len_bytes = Trip::allow(trip, (copy.width - column).min(*budget_bytes));
            if len_bytes == 0 {
                break;
            }
            let at = |(span, pitch): (Span, usize)| self.memory.host(span, row * pitch + column, len_bytes);
            // SAFETY: `host` checked that both ranges lie in live blocks.
            unsafe { std::ptr::copy(at(copy.source), at(copy.target), len_bytes) };
            copy.done_bytes += len_bytes;
            *budget_bytes -= len_bytes;
        }
        self.count(copy.counter, copy.done_bytes - before);
        copy.done_bytes == copy.len_bytes
    }
}

impl Stream {
    fn has_run(&self, id: u64) -> bool {
        self.ops.front().is_none_or(|op| op.id > id)
    }

    fn takes_turns_with(&self, other: &Stream) -> bool {
        let roles = [self.role, other.role];
        self.device == other.device && roles.contains(&Role::Default) && !roles.contains(&Role::NonBlocking)
    }
}
