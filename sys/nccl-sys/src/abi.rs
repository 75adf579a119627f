//! NCCL's declarations under their C names. `make test-headers` compares each with `nccl.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use sys_loader::{enums, table};

/// The release whose [`ncclConfig_t`] is declared here, whichever library is loaded.
pub const NCCL_VERSION_CODE: c_uint = 22809;
/// The header has it only inside `NCCL_CONFIG_INITIALIZER`.
pub const NCCL_CONFIG_MAGIC: c_uint = 0xcafe_beef;
pub const NCCL_UNIQUE_ID_BYTES: usize = 128;

pub type ncclComm_t = *mut c_void;
/// The CUDA driver's `CUstream`.
pub type cudaStream_t = *mut c_void;

enums! {
    enum ncclResult_t {
        ncclSuccess = 0,
        ncclUnhandledCudaError = 1,
        ncclSystemError = 2,
        ncclInternalError = 3,
        ncclInvalidArgument = 4,
        ncclInvalidUsage = 5,
        ncclRemoteError = 6,
        ncclInProgress = 7,
    }
    /// There are no 16-bit integers.
    enum ncclDataType_t {
        ncclInt8 = 0,
        ncclUint8 = 1,
        ncclInt32 = 2,
        ncclUint32 = 3,
        ncclInt64 = 4,
        ncclUint64 = 5,
        ncclFloat16 = 6,
        ncclFloat32 = 7,
        ncclFloat64 = 8,
        ncclBfloat16 = 9,
    }
    enum ncclRedOp_t { ncclSum = 0, ncclProd = 1, ncclMax = 2, ncclMin = 3 }
}

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ncclUniqueId {
    pub internal: [u8; NCCL_UNIQUE_ID_BYTES],
}

/// The struct only grows, and a library reads the part that it knows, so one layout serves all.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ncclConfig_t {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
    pub splitShare: c_int,
    pub trafficClass: c_int,
    pub commName: *const c_char,
    pub collnetEnable: c_int,
    pub CTAPolicy: c_int,
    pub shrinkShare: c_int,
    pub nvlsCTAs: c_int,
    pub nChannelsPerNetPeer: c_int,
    pub nvlinkCentricSched: c_int,
}

table! {
    /// The functions of `libnccl.so.2`.
    Nccl
    required {
        fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
        fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
        fn ncclCommInitRankConfig(
            comm: *mut ncclComm_t, nranks: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t,
        ) -> ncclResult_t;
        fn ncclSend(
            buffer: *const c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t,
            stream: cudaStream_t,
        ) -> ncclResult_t;
        fn ncclRecv(
            buffer: *mut c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t,
            stream: cudaStream_t,
        ) -> ncclResult_t;
        fn ncclAllReduce(
            send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t, op: ncclRedOp_t,
            comm: ncclComm_t, stream: cudaStream_t,
        ) -> ncclResult_t;
        fn ncclReduceScatter(
            send: *const c_void, recv: *mut c_void, recv_count: usize, dtype: ncclDataType_t,
            op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t,
        ) -> ncclResult_t;
        fn ncclGroupStart() -> ncclResult_t;
        fn ncclGroupEnd() -> ncclResult_t;
        fn ncclCommGetAsyncError(comm: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t;
        fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t;
        fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
        fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
        fn ncclGetErrorString(result: ncclResult_t) -> *const c_char;
        fn ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    }
    optional {}
}
