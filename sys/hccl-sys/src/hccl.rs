//! HCCL's declarations under their C names. `make test-headers` compares each with `hccl.h`.

use std::ffi::{c_char, c_void};

use sys_loader::{enums, table};

use crate::aclrtStream;

pub const HCCL_ROOT_INFO_BYTES: usize = 4108;
pub const HCCL_COMM_CONFIG_MAGIC_WORD: u32 = 0xf0f0_f0f0;
/// The version of the [`HcclCommConfig`] that is declared here, whichever library is loaded.
pub const HCCL_COMM_CONFIG_VERSION: u32 = 6;
pub const HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET: u32 = 0xffff_ffff;
pub const HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET: u32 = 0xffff_ffff;

pub type HcclComm = *mut c_void;

enums! {
    enum HcclResult {
        HCCL_SUCCESS = 0,
        HCCL_E_PARA = 1,
        HCCL_E_PTR = 2,
        HCCL_E_MEMORY = 3,
        HCCL_E_INTERNAL = 4,
        HCCL_E_NOT_SUPPORT = 5,
        HCCL_E_NOT_FOUND = 6,
        HCCL_E_UNAVAIL = 7,
        HCCL_E_SYSCALL = 8,
        HCCL_E_TIMEOUT = 9,
        HCCL_E_TCP_CONNECT = 11,
        HCCL_E_ROCE_CONNECT = 12,
        HCCL_E_RUNTIME = 15,
        HCCL_E_NETWORK = 19,
        HCCL_E_AGAIN = 20,
        HCCL_E_REMOTE = 21,
        HCCL_E_OOM = 24,
    }
    /// The header promises reductions of INT8, INT16, INT32, FP16, FP32 and BFP16 only.
    enum HcclDataType {
        HCCL_DATA_TYPE_INT8 = 0,
        HCCL_DATA_TYPE_INT16 = 1,
        HCCL_DATA_TYPE_INT32 = 2,
        HCCL_DATA_TYPE_FP16 = 3,
        HCCL_DATA_TYPE_FP32 = 4,
        HCCL_DATA_TYPE_INT64 = 5,
        HCCL_DATA_TYPE_UINT64 = 6,
        HCCL_DATA_TYPE_UINT8 = 7,
        HCCL_DATA_TYPE_UINT16 = 8,
        HCCL_DATA_TYPE_UINT32 = 9,
        HCCL_DATA_TYPE_FP64 = 10,
        HCCL_DATA_TYPE_BFP16 = 11,
    }
    enum HcclReduceOp { HCCL_REDUCE_SUM = 0, HCCL_REDUCE_PROD = 1, HCCL_REDUCE_MAX = 2, HCCL_REDUCE_MIN = 3 }
    enum HcclSendRecvType { HCCL_SEND = 0, HCCL_RECV = 1 }
}

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HcclRootInfo {
    pub internal: [u8; HCCL_ROOT_INFO_BYTES],
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct HcclSendRecvItem {
    pub sendRecvType: HcclSendRecvType,
    pub buf: *mut c_void,
    pub count: u64,
    pub dataType: HcclDataType,
    pub remoteRank: u32,
}

/// Version 6, from CANN 8.3, which is a prefix of the later ones.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct HcclCommConfig {
    /// The size, the magic word and the version.
    pub reserved: [u8; 24],
    /// In MB. A communicator takes twice this of device memory.
    pub hcclBufferSize: u32,
    pub hcclDeterministic: u32,
    pub hcclCommName: [c_char; 128],
    pub hcclUdi: [c_char; 128],
    pub hcclOpExpansionMode: u32,
    pub hcclRdmaTrafficClass: u32,
    pub hcclRdmaServiceLevel: u32,
    pub hcclWorldRankID: u32,
    pub hcclJobID: u64,
}

table! {
    /// The functions of `libhccl.so`.
    Hccl
    required {
        fn HcclGetRootInfo(info: *mut HcclRootInfo) -> HcclResult;
        fn HcclCommInitRootInfo(
            nranks: u32, info: *const HcclRootInfo, rank: u32, comm: *mut HcclComm,
        ) -> HcclResult;
        fn HcclSend(
            buffer: *mut c_void, count: u64, dtype: HcclDataType, peer: u32, comm: HcclComm,
            stream: aclrtStream,
        ) -> HcclResult;
        fn HcclRecv(
            buffer: *mut c_void, count: u64, dtype: HcclDataType, peer: u32, comm: HcclComm,
            stream: aclrtStream,
        ) -> HcclResult;
        fn HcclBatchSendRecv(
            items: *mut HcclSendRecvItem, item_count: u32, comm: HcclComm, stream: aclrtStream,
        ) -> HcclResult;
        fn HcclAllReduce(
            send: *mut c_void, recv: *mut c_void, count: u64, dtype: HcclDataType, op: HcclReduceOp,
            comm: HcclComm, stream: aclrtStream,
        ) -> HcclResult;
        fn HcclReduceScatter(
            send: *mut c_void, recv: *mut c_void, recv_count: u64, dtype: HcclDataType, op: HcclReduceOp,
            comm: HcclComm, stream: aclrtStream,
        ) -> HcclResult;
        fn HcclGetCommAsyncError(comm: HcclComm, error: *mut HcclResult) -> HcclResult;
        fn HcclCommDestroy(comm: HcclComm) -> HcclResult;
    }
    optional {
        fn HcclCommInitRootInfoConfig(
            nranks: u32, info: *const HcclRootInfo, rank: u32, config: *const HcclCommConfig,
            comm: *mut HcclComm,
        ) -> HcclResult;
        fn HcclGetErrorString(code: HcclResult) -> *const c_char;
    }
}
