//! HCCL. Inits and first transfers block their caller, and there is no abort but the stream's.

use std::ffi::{c_char, c_int};
use std::time::{Duration, Instant};

use super::issue::{Collective, Request};
use super::{In, Out, Outcome, Pointer, check, pack, run, unpack};
use crate::call::Call;
use crate::comm::Joining;
use crate::device::Vendor;
use crate::reduce::{Dtype, Operator};
use crate::step::Group;

type HcclResult = c_int;

const HCCL_E_PARA: HcclResult = 1;
const HCCL_E_INTERNAL: HcclResult = 4;
const HCCL_E_NOT_SUPPORT: HcclResult = 5;
const HCCL_E_TIMEOUT: HcclResult = 9;
const HCCL_E_TCP_CONNECT: HcclResult = 11;
const HCCL_E_RUNTIME: HcclResult = 15;
const HCCL_E_AGAIN: HcclResult = 20;
const HCCL_E_OOM: HcclResult = 24;

const HCCL_DATA_TYPE_INT8: c_int = 0;
const HCCL_DATA_TYPE_INT16: c_int = 1;
const HCCL_DATA_TYPE_INT32: c_int = 2;
const HCCL_DATA_TYPE_FP16: c_int = 3;
const HCCL_DATA_TYPE_FP32: c_int = 4;
const HCCL_DATA_TYPE_INT64: c_int = 5;
const HCCL_DATA_TYPE_UINT64: c_int = 6;
const HCCL_DATA_TYPE_UINT8: c_int = 7;
const HCCL_DATA_TYPE_UINT16: c_int = 8;
const HCCL_DATA_TYPE_UINT32: c_int = 9;
const HCCL_DATA_TYPE_FP64: c_int = 10;
const HCCL_DATA_TYPE_BFP16: c_int = 11;

const HCCL_REDUCE_SUM: c_int = 0;
const HCCL_REDUCE_PROD: c_int = 1;
const HCCL_REDUCE_MAX: c_int = 2;
const HCCL_REDUCE_MIN: c_int = 3;

const HCCL_SEND: c_int = 0;
const HCCL_RECV: c_int = 1;

const HCCL_COMM_CONFIG_MAGIC_WORD: u32 = 0xf0f0_f0f0;
const HCCL_COMM_CONFIG_VERSION: u32 = 6;
const HCCL_COMM_DEFAULT_BUFFSIZE: u32 = 200;

const COUNT_MAX: u64 = 0x7_ffff_ffff;
/// From the end of an aborted communicator to its last write.
const LATE_WRITE_LAG: Duration = Duration::from_millis(5);

#[repr(C)]
struct HcclRootInfo {
    internal: [u8; 4108],
}

#[repr(C)]
struct HcclSendRecvItem {
    sendRecvType: c_int,
    buf: Pointer,
    count: u64,
    dataType: c_int,
    remoteRank: u32,
}

#[repr(C)]
struct HcclCommConfig {
    reserved: [u8; 24],
    hcclBufferSize: u32,
    hcclDeterministic: u32,
    hcclCommName: [u8; 128],
    hcclUdi: [u8; 128],
    hcclOpExpansionMode: u32,
    hcclRdmaTrafficClass: u32,
    hcclRdmaServiceLevel: u32,
    hcclWorldRankID: u32,
    hcclJobID: u64,
}

impl HcclCommConfig {
    fn buffer_megabytes(&self) -> Outcome<u32> {
        let [size, magic_and_version] = unpack(&self.reserved);
        let expected = u64::from(HCCL_COMM_CONFIG_VERSION) << 32 | u64::from(HCCL_COMM_CONFIG_MAGIC_WORD);
        let is_valid = size == size_of::<Self>() as u64 && magic_and_version == expected;
        require!(is_valid, "H1", "the config's magic, size or version is wrong");
        check(self.hcclBufferSize > 0, HCCL_E_PARA).map(|()| self.hcclBufferSize)
    }
}

fn hccl(name: &'static str, body: impl FnOnce(&mut Call) -> Outcome) -> HcclResult {
    run(Vendor::Ascend, name, body)
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclGetErrorString(code: HcclResult) -> *const c_char {
    if code == 0 { c"no error" } else { c"simulated error" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclGetRootInfo(info: Out<HcclRootInfo>) -> HcclResult {
    hccl("HcclGetRootInfo", |call| {
        require!(call.current(Vendor::Ascend).is_some(), "H2", "the device must be set first");
        info.set(HcclRootInfo { internal: pack(&call.create_id(Vendor::Ascend)) })
    })
}

fn init(call: &mut Call, size: u32, info: &HcclRootInfo, rank: u32, megabytes: u32) -> Outcome<Pointer> {
    let device = call.context(Vendor::Ascend);
    check(rank < size, HCCL_E_PARA)?;
    check(!call.device(device).lost, HCCL_E_RUNTIME)?;
    let (id, rank, size) = (unpack(&info.internal), rank as usize, size as usize);
    let joining = Joining { id, rank, size, config: megabytes.into(), host: 0, absent: false };
    let buffer_bytes = (2 * megabytes as usize) << 20;
    call.issuing(device, &[], |call| {
        check(call.has_room(device, buffer_bytes), HCCL_E_OOM)?;
        let (comm, step) = call.start_init(device, joining).ok_or(HCCL_E_TCP_CONNECT)?;
        call.comm(comm).buffer_bytes = buffer_bytes;
        call.device(device).used_bytes += buffer_bytes;
        let met = check(call.wait_for_partners(device, step), HCCL_E_TIMEOUT);
        let state = call.comm(comm);
        let made =
            met.and(check(!state.shares_device, HCCL_E_PARA)).and(check(state.is_ready, HCCL_E_RUNTIME));
        made.map(|()| comm).inspect_err(|_| call.remove_comm(comm))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclCommInitRootInfo(
    size: u32,
    info: In<HcclRootInfo>,
    rank: u32,
    out: Out<Pointer>,
) -> HcclResult {
    hccl("HcclCommInitRootInfo", |call| {
        out.set(init(call, size, info.get(), rank, HCCL_COMM_DEFAULT_BUFFSIZE)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclCommInitRootInfoConfig(
    size: u32,
    info: In<HcclRootInfo>,
    rank: u32,
    config: In<HcclCommConfig>,
    out: Out<Pointer>,
) -> HcclResult {
    hccl("HcclCommInitRootInfoConfig", |call| {
        out.set(init(call, size, info.get(), rank, config.get().buffer_megabytes()?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclGetCommAsyncError(comm: Pointer, error: Out<HcclResult>) -> HcclResult {
    hccl("HcclGetCommAsyncError", |call| error.set(call.comm(comm).error))
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclCommDestroy(comm: Pointer) -> HcclResult {
    hccl("HcclCommDestroy", |call| {
        let state = call.comm(comm);
        check(!state.aborted || std::mem::replace(&mut state.said_again, true), HCCL_E_AGAIN)?;
        let (time, unwritten) = (Instant::now() + LATE_WRITE_LAG, std::mem::take(&mut state.unwritten));
        call.late_writes.extend(unwritten.into_iter().map(|(address, len_bytes)| (time, address, len_bytes)));
        call.remove_comm(comm);
        require!(!call.has_steps(comm), "H7", "the communicator has work on a stream that was not aborted");
        call.wake_waiters();
        Ok(())
    })
}

/// Builds a group, waits until it has connected, and puts it on its stream.
fn operate(
    name: &'static str,
    comm: Pointer,
    add: impl FnOnce(&mut Call, &mut Group) -> Outcome,
) -> HcclResult {
    hccl(name, |call| {
        require!(!call.comm(comm).aborted, "H7", "the communicator has been given up");
        let (device, mut group) = (call.comm(comm).device, Group::default());
        check(!call.device(device).lost, HCCL_E_RUNTIME)?;
        add(call, &mut group)?;
        let Some(stream) = group.stream else { return Ok(()) };
        call.issuing(device, &[comm], |call| {
            // Another thread may destroy the communicator to free this call.
            let exists = |call: &Call| check(call.comms.contains_key(&comm), HCCL_E_INTERNAL);
            exists(call)?;
            let step = call.add_group(device, group);
            let connected = check(call.wait_for_partners(device, step), HCCL_E_TIMEOUT);
            exists(call)?;
            let can_run = call.streams.get(&stream).is_some_and(|stream| !stream.aborted);
            connected.and(check(can_run, HCCL_E_RUNTIME)).map(|()| call.launch(device, step)).inspect_err(
                |_| {
                    call.comm(comm).aborted = true;
                    call.drop_unlaunched_steps(comm);
                },
            )
        })
    })
}

fn request(count: u64, dtype: c_int, comm: Pointer, stream: Pointer) -> Outcome<Request> {
    let dtype = match dtype {
        HCCL_DATA_TYPE_INT8 => Dtype::I8,
        HCCL_DATA_TYPE_INT16 => Dtype::I16,
        HCCL_DATA_TYPE_INT32 => Dtype::I32,
        HCCL_DATA_TYPE_FP16 => Dtype::F16,
        HCCL_DATA_TYPE_FP32 => Dtype::F32,
        HCCL_DATA_TYPE_INT64 => Dtype::I64,
        HCCL_DATA_TYPE_UINT64 => Dtype::U64,
        HCCL_DATA_TYPE_UINT8 => Dtype::U8,
        HCCL_DATA_TYPE_UINT16 => Dtype::U16,
        HCCL_DATA_TYPE_UINT32 => Dtype::U32,
        HCCL_DATA_TYPE_FP64 => Dtype::F64,
        HCCL_DATA_TYPE_BFP16 => Dtype::Bf16,
        _ => return Err(HCCL_E_NOT_SUPPORT),
    };
    require!(stream != 0, "H7", "a communicator needs a stream of its own, not the default one");
    check(count <= COUNT_MAX, HCCL_E_PARA).map(|()| Request { comm, stream, count: count as usize, dtype })
}

fn transfer(name: &'static str, items: &[HcclSendRecvItem], comm: Pointer, stream: Pointer) -> HcclResult {
    operate(name, comm, |call, group| {
        check(!items.is_empty(), HCCL_E_PARA)?;
        for (index, item) in items.iter().enumerate() {
            let (peer, kind) = (item.remoteRank as usize, item.sendRecvType);
            let repeats = items[..index]
                .iter()
                .any(|other| (other.remoteRank as usize, other.sendRecvType) == (peer, kind));
            require!(!repeats, "H5", "two items are for rank {peer} and one direction");
            let request = request(item.count, item.dataType, comm, stream)?;
            check(peer < call.comm(comm).size && matches!(kind, HCCL_SEND | HCCL_RECV), HCCL_E_PARA)?;
            check(peer != call.comm(comm).rank, HCCL_E_NOT_SUPPORT)?;
            if request.count > 0 {
                call.add_transfer(group, request, peer, kind == HCCL_SEND, item.buf);
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclSend(
    buf: Pointer,
    count: u64,
    dataType: c_int,
    remoteRank: u32,
    comm: Pointer,
    stream: Pointer,
) -> HcclResult {
    transfer(
        "HcclSend",
        &[HcclSendRecvItem { sendRecvType: HCCL_SEND, buf, count, dataType, remoteRank }],
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclRecv(
    buf: Pointer,
    count: u64,
    dataType: c_int,
    remoteRank: u32,
    comm: Pointer,
    stream: Pointer,
) -> HcclResult {
    transfer(
        "HcclRecv",
        &[HcclSendRecvItem { sendRecvType: HCCL_RECV, buf, count, dataType, remoteRank }],
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclBatchSendRecv(
    items: In<HcclSendRecvItem>,
    count: u32,
    comm: Pointer,
    stream: Pointer,
) -> HcclResult {
    transfer("HcclBatchSendRecv", items.slice(count as usize), comm, stream)
}

/// Takes only what every Ascend model reduces.
fn reduce(
    kind: Collective,
    buffers: [Pointer; 2],
    op: c_int,
    comm: Pointer,
    request: impl FnOnce() -> Outcome<Request>,
) -> HcclResult {
    let name = if kind == Collective::AllReduce { "HcclAllReduce" } else { "HcclReduceScatter" };
    operate(name, comm, |call, group| {
        use Dtype::*;
        let request = request()?;
        check(matches!(request.dtype, I8 | I16 | I32 | F16 | F32 | Bf16), HCCL_E_NOT_SUPPORT)?;
        let operator = match op {
            HCCL_REDUCE_SUM => Operator::Sum,
            HCCL_REDUCE_PROD if !matches!(request.dtype, I16 | Bf16) => Operator::Product,
            HCCL_REDUCE_MAX => Operator::Max,
            HCCL_REDUCE_MIN => Operator::Min,
            _ => return Err(HCCL_E_NOT_SUPPORT),
        };
        if request.count > 0 {
            call.add_reduction(group, request, (kind, operator), buffers);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclAllReduce(
    input: Pointer,
    output: Pointer,
    count: u64,
    dtype: c_int,
    op: c_int,
    comm: Pointer,
    stream: Pointer,
) -> HcclResult {
    reduce(Collective::AllReduce, [input, output], op, comm, || request(count, dtype, comm, stream))
}

#[unsafe(no_mangle)]
extern "C" fn sim_HcclReduceScatter(
    input: Pointer,
    output: Pointer,
    count: u64,
    dtype: c_int,
    op: c_int,
    comm: Pointer,
    stream: Pointer,
) -> HcclResult {
    reduce(Collective::ReduceScatter, [input, output], op, comm, || request(count, dtype, comm, stream))
}
