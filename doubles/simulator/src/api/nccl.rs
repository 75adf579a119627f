//! NCCL. A non-blocking communicator moves on only when it is polled, and never at the first poll.

use std::ffi::{c_char, c_int, c_uint};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::issue::{Collective, Request};
use super::{In, Out, Outcome, Pointer, check, pack, run, unpack};
use crate::call::Call;
use crate::comm::{Joining, Pending};
use crate::device::Vendor;
use crate::reduce::{Dtype, Operator};
use crate::step::Group;

type ncclResult_t = c_int;

const ncclSuccess: ncclResult_t = 0;
const ncclUnhandledCudaError: ncclResult_t = 1;
const ncclSystemError: ncclResult_t = 2;
const ncclInternalError: ncclResult_t = 3;
const ncclInvalidArgument: ncclResult_t = 4;
const ncclInvalidUsage: ncclResult_t = 5;
const ncclRemoteError: ncclResult_t = 6;
const ncclInProgress: ncclResult_t = 7;

const ncclInt8: c_int = 0;
const ncclUint8: c_int = 1;
const ncclInt32: c_int = 2;
const ncclUint32: c_int = 3;
const ncclInt64: c_int = 4;
const ncclUint64: c_int = 5;
const ncclFloat16: c_int = 6;
const ncclFloat32: c_int = 7;
const ncclFloat64: c_int = 8;
const ncclBfloat16: c_int = 9;

const ncclSum: c_int = 0;
const ncclProd: c_int = 1;
const ncclMax: c_int = 2;
const ncclMin: c_int = 3;

const NCCL_VERSION_CODE: c_uint = 22809;
const NCCL_CONFIG_MAGIC: c_uint = 0xcafe_beef;

#[repr(C)]
struct ncclUniqueId {
    internal: [u8; 128],
}

#[repr(C)]
struct ncclConfig_t {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cgaClusterSize: c_int,
    minCTAs: c_int,
    maxCTAs: c_int,
    netName: *const c_char,
    splitShare: c_int,
    trafficClass: c_int,
    commName: *const c_char,
    collnetEnable: c_int,
    CTAPolicy: c_int,
    shrinkShare: c_int,
    nvlsCTAs: c_int,
    nChannelsPerNetPeer: c_int,
    nvlinkCentricSched: c_int,
}

impl ncclConfig_t {
    fn is_blocking(&self) -> bool {
        let names_layout = self.size == size_of::<Self>() && self.version / 100 == NCCL_VERSION_CODE / 100;
        require!(
            self.magic == NCCL_CONFIG_MAGIC && names_layout,
            "N2",
            "the config's magic, size or version is wrong"
        );
        let unset_or = |value: c_int, least: c_int| value == c_int::MIN || value >= least;
        let counts = [self.minCTAs, self.maxCTAs, self.nvlsCTAs, self.nChannelsPerNetPeer];
        let is_valid =
            unset_or(self.blocking, 0) && self.blocking <= 1 && counts.iter().all(|&n| unset_or(n, 1));
        require!(is_valid, "N2", "a config field is out of range; unset is INT_MIN, not zero");
        self.blocking != 0
    }
}

fn nccl(name: &'static str, body: impl FnOnce(&mut Call) -> Outcome) -> ncclResult_t {
    run(Vendor::Cuda, name, body)
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclGetVersion(version: Out<c_int>) -> ncclResult_t {
    nccl("ncclGetVersion", |call| version.set(call.settings.nccl_version))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclGetErrorString(result: ncclResult_t) -> *const c_char {
    let text = match result {
        ncclSuccess => c"no error",
        ncclUnhandledCudaError => c"simulated CUDA error",
        ncclSystemError => c"simulated system error",
        ncclInternalError => c"simulated internal error",
        ncclInvalidArgument => c"invalid argument",
        ncclInvalidUsage => c"invalid usage",
        ncclRemoteError => c"simulated remote error",
        ncclInProgress => c"in progress",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclGetLastError(_comm: Pointer) -> *const c_char {
    let call = Call::new(Vendor::Cuda, "ncclGetLastError");
    if call.comms.values().any(|comm| comm.shares_device) { c"Duplicate GPU detected" } else { c"" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclGetUniqueId(id: Out<ncclUniqueId>) -> ncclResult_t {
    nccl("ncclGetUniqueId", |call| {
        require!(std::env::var_os("NCCL_COMM_ID").is_none(), "N1", "NCCL_COMM_ID makes all ids the same");
        id.set(ncclUniqueId { internal: pack(&call.create_id(Vendor::Cuda)) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclCommInitRankConfig(
    out: Out<Pointer>,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: In<ncclConfig_t>,
) -> ncclResult_t {
    nccl("ncclCommInitRankConfig", |call| {
        let forced = std::env::var_os("NCCL_COMM_BLOCKING").map(|value| value == "1");
        let blocking = forced.unwrap_or(config.0.is_null() || config.get().is_blocking());
        let device = call.context(Vendor::Cuda);
        require!(call.thread().group_depth == 0, "limit", "the doubles take no init inside a group");
        check((0..size).contains(&rank), ncclInvalidArgument)?;
        check(!call.device(device).lost, ncclUnhandledCudaError)?;
        let mut host = DefaultHasher::new();
        std::env::var_os("NCCL_HOSTID").hash(&mut host);
        let (id, rank, size) = (unpack(&id.internal), rank as usize, size as usize);
        let joining = Joining { id, rank, size, config: 1, host: host.finish(), absent: false };
        call.issuing(device, &[], |call| {
            let (comm, step) = call.start_init(device, joining).ok_or(ncclSystemError)?;
            call.comm(comm).blocking = blocking;
            if !blocking {
                begin(call, comm, Some(step));
                return out.set(comm).and(Err(ncclInProgress));
            }
            call.wait_for_partners(device, step);
            health(call, comm).inspect_err(|_| call.remove_comm(comm))?;
            out.set(comm)
        })
    })
}

fn begin(call: &mut Call, comm: usize, step: Option<u64>) {
    call.comm(comm).pending = Some(Pending { step, polled: false });
}

fn health(call: &mut Call, comm: usize) -> Outcome {
    let device = call.comm(comm).device;
    check(!call.device(device).lost, ncclUnhandledCudaError)?;
    let comm = call.comm(comm);
    check(!comm.shares_device, ncclInvalidUsage)?;
    check(comm.error == 0, comm.error)
}

fn poll(call: &mut Call, comm: usize) -> Outcome {
    let device = call.comm(comm).device;
    if let Some(Pending { step, polled }) = call.comm(comm).pending {
        if !polled || step.is_some_and(|step| call.awaits_partners(device, step)) {
            call.comm(comm).pending = Some(Pending { step, polled: true });
            return Err(ncclInProgress);
        }
        step.inspect(|&step| call.launch(device, step));
        call.comm(comm).pending = None;
    }
    health(call, comm)
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclCommGetAsyncError(comm: Pointer, state: Out<ncclResult_t>) -> ncclResult_t {
    nccl("ncclCommGetAsyncError", |call| {
        require!(!call.comm(comm).aborted, "N9", "the communicator is being aborted");
        state.set(poll(call, comm).err().unwrap_or(ncclSuccess))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclGroupStart() -> ncclResult_t {
    nccl("ncclGroupStart", |call| {
        call.thread().group_depth += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclGroupEnd() -> ncclResult_t {
    let mut call = Call::new(Vendor::Cuda, "ncclGroupEnd");
    require!(call.thread().group_depth > 0, "N6", "this thread has no group open");
    call.thread().group_depth -= 1;
    let (error, trip) = (call.injected().err(), call.trip());
    let group = &mut call.thread().group;
    (group.error, group.trip) = (group.error.or(error), group.trip.or(trip));
    end_group(&mut call).err().unwrap_or(ncclSuccess)
}

/// Issues the thread's group, unless an outer one is open.
fn end_group(call: &mut Call) -> Outcome {
    if call.thread().group_depth > 0 {
        return Ok(());
    }
    let group = std::mem::take(&mut call.thread().group);
    let comms: Vec<_> = group.comms.iter().copied().collect();
    if let Some(error) = group.error {
        comms.iter().for_each(|&comm| call.comm(comm).error = error);
        return Err(error);
    }
    let Some(first) = group.transfers.first() else { return Ok(()) };
    let (device, blocking) = (call.comm(first.comm).device, call.comm(first.comm).blocking);
    call.issuing(device, &comms, |call| {
        let step = call.add_group(device, group);
        if !blocking {
            comms.iter().for_each(|&comm| begin(call, comm, Some(step)));
            return Err(ncclInProgress);
        }
        call.wait_for_partners(device, step);
        call.launch(device, step);
        Ok(())
    })
}

/// Adds an operation to the thread's group. Outside a group, it is a group of its own.
fn operate(
    name: &'static str,
    comm: Pointer,
    add: impl FnOnce(&mut Call, &mut Group) -> Outcome,
) -> ncclResult_t {
    let mut call = Call::new(Vendor::Cuda, name);
    let state = call.comm(comm);
    require!(state.pending.is_none(), "N3", "the communicator has not been polled until it left InProgress");
    require!(!state.aborted && !state.finalized, "N9", "the communicator is finalized or being aborted");
    let mut group = std::mem::take(&mut call.thread().group);
    let added =
        call.injected().and_then(|()| health(&mut call, comm)).and_then(|()| add(&mut call, &mut group));
    if let Err(error) = added {
        group.comms.insert(comm);
        group.error.get_or_insert(error);
    }
    call.thread().group = group;
    added.and(end_group(&mut call)).err().unwrap_or(ncclSuccess)
}

fn request(count: usize, dtype: c_int, comm: Pointer, stream: Pointer) -> Outcome<Request> {
    let dtype = match dtype {
        ncclInt8 => Dtype::I8,
        ncclUint8 => Dtype::U8,
        ncclInt32 => Dtype::I32,
        ncclUint32 => Dtype::U32,
        ncclInt64 => Dtype::I64,
        ncclUint64 => Dtype::U64,
        ncclFloat16 => Dtype::F16,
        ncclFloat32 => Dtype::F32,
        ncclFloat64 => Dtype::F64,
        ncclBfloat16 => Dtype::Bf16,
        _ => return Err(ncclInvalidArgument),
    };
    Ok(Request { comm, stream, count, dtype })
}

fn transfer(
    sending: bool,
    at: Pointer,
    peer: c_int,
    comm: Pointer,
    request: Outcome<Request>,
) -> ncclResult_t {
    operate(if sending { "ncclSend" } else { "ncclRecv" }, comm, |call, group| {
        check((0..call.comm(comm).size as c_int).contains(&peer), ncclInvalidArgument)?;
        require!(request?.count > 0, "N4", "an empty transfer must be skipped on both sides");
        call.add_transfer(group, request?, peer as usize, sending, at);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclSend(
    at: Pointer,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Pointer,
    stream: Pointer,
) -> ncclResult_t {
    transfer(true, at, peer, comm, request(count, dtype, comm, stream))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclRecv(
    at: Pointer,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Pointer,
    stream: Pointer,
) -> ncclResult_t {
    transfer(false, at, peer, comm, request(count, dtype, comm, stream))
}

fn reduce(
    kind: Collective,
    buffers: [Pointer; 2],
    op: c_int,
    comm: Pointer,
    request: Outcome<Request>,
) -> ncclResult_t {
    let name = if kind == Collective::AllReduce { "ncclAllReduce" } else { "ncclReduceScatter" };
    operate(name, comm, |call, group| {
        let operator = match op {
            ncclSum => Operator::Sum,
            ncclProd => Operator::Product,
            ncclMax => Operator::Max,
            ncclMin => Operator::Min,
            _ => return Err(ncclInvalidArgument),
        };
        if request?.count > 0 {
            call.add_reduction(group, request?, (kind, operator), buffers);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclAllReduce(
    input: Pointer,
    output: Pointer,
    count: usize,
    dtype: c_int,
    op: c_int,
    comm: Pointer,
    stream: Pointer,
) -> ncclResult_t {
    reduce(Collective::AllReduce, [input, output], op, comm, request(count, dtype, comm, stream))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclReduceScatter(
    input: Pointer,
    output: Pointer,
    count: usize,
    dtype: c_int,
    op: c_int,
    comm: Pointer,
    stream: Pointer,
) -> ncclResult_t {
    reduce(Collective::ReduceScatter, [input, output], op, comm, request(count, dtype, comm, stream))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclCommRegister(
    _comm: Pointer,
    _at: Pointer,
    _len: usize,
    _handle: Out<Pointer>,
) -> ncclResult_t {
    nccl("ncclCommRegister", |_| violation!("N11", "the peer could write beyond the reach of an abort"))
}

fn require_healthy_and_idle(call: &mut Call, comm: usize) {
    call.require_no_open_group();
    let state = call.comm(comm);
    require!(state.pending.is_none(), "N3", "the communicator has not been polled until it left InProgress");
    let is_healthy = state.is_ready && state.error == 0 && !state.aborted;
    require!(is_healthy && !call.has_steps(comm), "N8", "a failed or busy communicator must be aborted");
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclCommFinalize(comm: Pointer) -> ncclResult_t {
    nccl("ncclCommFinalize", |call| {
        require_healthy_and_idle(call, comm);
        check(!std::mem::replace(&mut call.comm(comm).finalized, true), ncclInvalidArgument)?;
        check(call.comm(comm).blocking, ncclInProgress).inspect_err(|_| begin(call, comm, None))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclCommDestroy(comm: Pointer) -> ncclResult_t {
    nccl("ncclCommDestroy", |call| {
        if comm != 0 {
            require_healthy_and_idle(call, comm);
            end(call, comm);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ncclCommAbort(comm: Pointer) -> ncclResult_t {
    nccl("ncclCommAbort", |call| {
        if comm != 0 {
            call.require_no_open_group();
            call.count("aborts", 1);
            end(call, comm);
        }
        Ok(())
    })
}

/// Stops the communicator's kernels and frees its memory, which waits for the whole device.
fn end(call: &mut Call, comm: usize) {
    let state = call.comm(comm);
    require!(!state.in_call && !state.aborted, "N9", "another thread is in a call on this communicator");
    state.aborted = true;
    state.leave();
    let device = state.device;
    call.drop_unlaunched_steps(comm);
    call.wait_for_device(Some(device));
    call.remove_comm(comm);
}
