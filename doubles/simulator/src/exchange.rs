//! Transfers between two ranks: a strict rendezvous, first in and first out in each direction.
//!
//! A sender moves nothing until its receiver is running, and ends only once the receiver has taken
//! the last byte. So nothing is buffered, however small.

use std::slice;

use crate::comm::{Comm, WINDOW_BYTES};
use crate::device::Vendor;
use crate::faults::Trip;
use crate::memory::{Memory, POISON, Span};

/// The connections that a rank needs to a peer, each made on first use.
pub mod connection {
    pub const SEND: u64 = 1;
    pub const RECEIVE: u64 = 2;
    pub const COLLECTIVE: u64 = 4;

    /// The connection that the peer must ask for to complete this one.
    pub fn partner(bit: u64) -> u64 {
        if bit == COLLECTIVE { bit } else { bit ^ (SEND | RECEIVE) }
    }
}

pub enum Buffer {
    Device(Span),
    /// One rank's part of a reduction.
    Part(Vec<u8>),
}

pub struct Transfer {
    pub comm: usize,
    pub peer: usize,
    pub sending: bool,
    pub buffer: Buffer,
    /// What both ends must agree on beside the length: the call, its type and its operator.
    pub tag: u64,
    /// Which of its step's reductions it serves.
    pub reduction: Option<usize>,
    /// Its place in its lane.
    pub number: u64,
    pub done_bytes: usize,
    /// How much of the window's content a receiver has taken.
    taken_bytes: usize,
    pub is_done: bool,
}

impl Transfer {
    pub fn new(comm: usize, peer: usize, sending: bool, buffer: Buffer, tag: u64) -> Self {
        let (number, done_bytes, taken_bytes) = (0, 0, 0);
        Self {
            comm,
            peer,
            sending,
            buffer,
            tag,
            reduction: None,
            number,
            done_bytes,
            taken_bytes,
            is_done: false,
        }
    }

    fn len_bytes(&self) -> usize {
        match &self.buffer {
            Buffer::Device(span) => span.len_bytes,
            Buffer::Part(bytes) => bytes.len(),
        }
    }

    /// Indexes what a lane keeps for each of its ends.
    pub fn end(&self) -> usize {
        usize::from(!self.sending)
    }

    pub fn connection(&self) -> u64 {
        match (self.reduction, self.sending) {
            (Some(_), _) => connection::COLLECTIVE,
            (None, true) => connection::SEND,
            (None, false) => connection::RECEIVE,
        }
    }

    /// Whether the peer has started the step that holds this transfer's other end.
    pub fn has_partner(&self, comm: &Comm) -> bool {
        comm.lane(self.peer, self.sending).horizons[1 - self.end()].get() >= self.number
    }

    /// The device range that a receive would write next.
    pub fn next_write(&self) -> Option<(usize, usize)> {
        let Buffer::Device(span) = self.buffer else { return None };
        let rest_bytes = span.len_bytes - self.done_bytes;
        (!self.sending && rest_bytes > 0)
            .then_some((span.address + self.done_bytes, rest_bytes.min(WINDOW_BYTES)))
    }

    /// Moves one window at most. Only the first unfinished transfer of a lane may run.
    pub fn run(&mut self, comm: &mut Comm, memory: &Memory, trip: &mut Option<Trip>) {
        let has_news =
            if self.sending { self.send(comm, memory, trip) } else { self.receive(comm, memory, trip) };
        if has_news {
            comm.ring(self.peer);
        }
    }

    fn send(&mut self, comm: &Comm, memory: &Memory, trip: &mut Option<Trip>) -> bool {
        let (lane, len_bytes) = (comm.lane(self.peer, true), self.len_bytes());
        if lane.posted.get() < self.number || lane.read.get() != lane.written.get() {
            return false;
        }
        if self.done_bytes == len_bytes {
            self.is_done = true;
            return false;
        }
        if self.done_bytes == 0 {
            let rule = if comm.device.vendor() == Vendor::Cuda { "N4" } else { "H4" };
            let (peer, expected) = (self.peer, lane.posted_bytes.get());
            require!(
                expected == len_bytes as u64,
                rule,
                "{len_bytes} bytes go to rank {peer}, which expects {expected}"
            );
            require!(
                lane.posted_tag.get() == self.tag,
                rule,
                "rank {peer} differs in call, type or operator"
            );
        }
        let chunk_bytes = Trip::allow(trip, WINDOW_BYTES.min(len_bytes - self.done_bytes));
        let Buffer::Device(span) = self.buffer else { unreachable!("only receives have parts") };
        // SAFETY: the chunk fits the window, which is the sender's until `written` grows.
        let window = unsafe { slice::from_raw_parts_mut(comm.window(self.peer, true), chunk_bytes) };
        memory.read(span, self.done_bytes, window);
        self.done_bytes += chunk_bytes;
        lane.written.set(lane.written.get() + chunk_bytes as u64);
        chunk_bytes > 0
    }

    fn receive(&mut self, comm: &Comm, memory: &Memory, trip: &mut Option<Trip>) -> bool {
        let lane = comm.lane(self.peer, false);
        let is_new = lane.posted.get() < self.number;
        if is_new {
            lane.posted_bytes.set(self.len_bytes() as u64);
            lane.posted_tag.set(self.tag);
            lane.posted.set(self.number);
        }
        let sender_aborted = comm.members()[self.peer].left.get() != 0 && self.has_partner(comm);
        let waiting_bytes = (lane.written.get() - lane.read.get()) as usize;
        if waiting_bytes == 0 {
            // An aborted sender stops copying but still signals progress, so the receive succeeds.
            if sender_aborted {
                self.store(memory, &vec![POISON; self.len_bytes() - self.done_bytes]);
            }
            return is_new;
        }
        let chunk_bytes = Trip::allow(trip, waiting_bytes);
        // SAFETY: the sender has filled this part of the window, and leaves it until `read` catches up.
        let chunk = unsafe {
            slice::from_raw_parts(comm.window(self.peer, false).add(self.taken_bytes), chunk_bytes)
        };
        self.store(memory, chunk);
        self.taken_bytes = if chunk_bytes == waiting_bytes { 0 } else { self.taken_bytes + chunk_bytes };
        lane.read.set(lane.read.get() + chunk_bytes as u64);
        chunk_bytes > 0
    }

    fn store(&mut self, memory: &Memory, bytes: &[u8]) {
        match &mut self.buffer {
            Buffer::Device(span) => memory.write(*span, self.done_bytes, bytes),
            Buffer::Part(part) => part[self.done_bytes..][..bytes.len()].copy_from_slice(bytes),
        }
        self.done_bytes += bytes.len();
        self.is_done = self.done_bytes == self.len_bytes();
    }
}
