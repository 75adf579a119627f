//! What NCCL's and HCCL's calls have in common: building a group, and handing it to the device.

use crate::call::Call;
use crate::comm::Joining;
use crate::device::{DeviceId, Vendor};
use crate::exchange::{Buffer, Transfer};
use crate::faults::{Fault, Trip};
use crate::memory::Span;
use crate::reduce::{Dtype, Operator};
use crate::sim::Sim;
use crate::step::{Group, Phase, Reduction};

/// The elements that a call moves, and where it runs.
#[derive(Clone, Copy)]
pub struct Request {
    pub comm: usize,
    pub stream: usize,
    pub count: usize,
    pub dtype: Dtype,
}

impl Request {
    fn len_bytes(&self) -> usize {
        self.count.saturating_mul(self.dtype.size_bytes())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    AllReduce = 1,
    ReduceScatter,
}

impl Sim {
    pub fn require_no_open_group(&mut self) {
        require!(
            self.thread().group_depth == 0,
            "N6",
            "this thread has a group open, so nothing in it has started"
        );
    }

    fn require_no_issuer(&mut self, device: DeviceId) {
        if let Some(other) = self.device(device).issuing {
            violation!("G1", "another thread is in {other} on {device}");
        }
    }

    fn device_span(&self, device: DeviceId, address: usize, len_bytes: usize) -> Span {
        require!(self.memory.is_reserved(address), "range", "{address:#x} is not device memory");
        let span = self.memory.span(address, len_bytes);
        let owner = self.memory.block(span).device;
        require!(owner == device, "G1", "the buffer is on {owner}, but the communicator on {device}");
        span
    }
}

impl Call {
    /// Runs `body` as the device's only communication call.
    pub fn issuing<T>(&mut self, device: DeviceId, comms: &[usize], body: impl FnOnce(&mut Self) -> T) -> T {
        self.require_no_issuer(device);
        self.set_issuing(device, comms, Some(self.name));
        // Real calls take time, in which a second thread can be caught.
        let delay = self.delay();
        self.sleep(delay);
        let result = body(self);
        self.set_issuing(device, comms, None);
        result
    }

    fn set_issuing(&mut self, device: DeviceId, comms: &[usize], name: Option<&'static str>) {
        self.device(device).issuing = name;
        for (_, comm) in self.comms.iter_mut().filter(|(handle, _)| comms.contains(handle)) {
            comm.in_call = name.is_some();
        }
    }

    /// Returns the communicator and its init, or `None` if the id's maker has gone.
    pub fn start_init(&mut self, device: DeviceId, mut joining: Joining) -> Option<(usize, u64)> {
        joining.absent = matches!(self.fault, Some(Fault::Absent));
        let comm = self.join(device, &joining)?;
        let phase = if joining.absent { Phase::Absent } else { Phase::Init };
        Some((comm, self.add_step(device, phase, Group { comms: [comm].into(), ..Group::default() })))
    }

    /// Checks the context and stream of a call in `group`, and notes its fault.
    fn extend(&mut self, group: &mut Group, request: Request) -> DeviceId {
        let device = self.comm(request.comm).device;
        let current = self.context(device.vendor());
        require!(current == device, "G1", "the communicator is of {device}, but the context of {current}");
        self.require_no_issuer(device);
        let stream = self.resolve_stream(device, request.stream);
        require!(
            *group.stream.get_or_insert(stream) == stream,
            "limit",
            "the doubles run a group on one stream"
        );
        group.comms.insert(request.comm);
        group.trip = group.trip.or(self.trip());
        group.failure = group.failure.or(self.failure(stream));
        if let Some(Fault::Async(code)) = self.fault {
            (group.async_error, group.trip) = (Some(code), Some(Trip::STALL));
        }
        device
    }

    pub fn add_transfer(
        &mut self,
        group: &mut Group,
        request: Request,
        peer: usize,
        sending: bool,
        at: usize,
    ) {
        let device = self.extend(group, request);
        let buffer = Buffer::Device(self.device_span(device, at, request.len_bytes()));
        group.transfers.push(Transfer::new(request.comm, peer, sending, buffer, request.dtype as u64));
    }

    pub fn add_reduction(
        &mut self,
        group: &mut Group,
        request: Request,
        (collective, operator): (Collective, Operator),
        [input, output]: [usize; 2],
    ) {
        let device = self.extend(group, request);
        let (Request { comm, dtype, .. }, len_bytes) = (request, request.len_bytes());
        let (rank, size) = (self.comm(comm).rank, self.comm(comm).size);
        let stride = if collective == Collective::ReduceScatter { len_bytes } else { 0 };
        let input_bytes = stride.saturating_mul(size - 1).saturating_add(len_bytes);
        self.device_span(device, input, input_bytes);
        let span = self.device_span(device, output, len_bytes);
        let is_apart = output + len_bytes <= input || input + input_bytes <= output;
        require!(
            is_apart || output == input + rank * stride,
            "range",
            "the buffers overlap, but not in place"
        );
        require!(
            (input | output).is_multiple_of(dtype.size_bytes()),
            "range",
            "a buffer is not aligned to its type"
        );
        let tag = (collective as u64) << 16 | (operator as u64) << 8 | dtype as u64;
        for peer in 0..size {
            let part = Buffer::Device(self.device_span(device, input + peer * stride, len_bytes));
            for (sending, buffer) in [(true, part), (false, Buffer::Part(vec![0; len_bytes]))] {
                let mut transfer = Transfer::new(comm, peer, sending, buffer, tag);
                transfer.reduction = Some(group.reductions.len());
                group.transfers.push(transfer);
            }
        }
        group.reductions.push(Reduction { output: span, input_bytes, dtype, operator });
    }

    /// Gives a group its place in its device's order. It has yet to connect and to be launched.
    pub fn add_group(&mut self, device: DeviceId, mut group: Group) -> u64 {
        let mut phase = Phase::Unlaunched;
        for transfer in &mut group.transfers {
            let comm = self.comm(transfer.comm);
            comm.issued[transfer.peer][transfer.end()] += 1;
            transfer.number = comm.issued[transfer.peer][transfer.end()];
            if comm.connected[transfer.peer] & transfer.connection() == 0 {
                phase = Phase::Connecting;
            }
        }
        for comm in group.comms.iter().map(|comm| &self.comms[comm]) {
            let [sends, receives] = comm.issued[comm.rank];
            require!(sends == receives, "N6", "a send to oneself needs its receive in the same group");
        }
        self.add_step(device, phase, group)
    }

    /// Whether the init has ended, or the group has connected, in the time that the vendor gives it.
    pub fn wait_for_partners(&mut self, device: DeviceId, step: u64) -> bool {
        let limit = (device.vendor() == Vendor::Ascend).then_some(self.settings.hccl_timeout);
        self.wait("the other ranks", limit, |sim| !sim.awaits_partners(device, step))
    }
}
