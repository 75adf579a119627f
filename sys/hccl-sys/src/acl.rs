//! The ACL runtime's declarations under their C names. `make test-headers` compares each with `acl.h`.

use std::ffi::{c_char, c_void};

use sys_loader::{enums, table};

/// An event that a stream waits for needs this flag.
pub const ACL_EVENT_SYNC: u32 = 1;
pub const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 2;

pub type aclrtContext = *mut c_void;
pub type aclrtStream = *mut c_void;
pub type aclrtEvent = *mut c_void;

enums! {
    enum aclError {
        ACL_SUCCESS = 0,
        ACL_ERROR_INVALID_PARAM = 100000,
        ACL_ERROR_REPEAT_INITIALIZE = 100002,
        ACL_ERROR_RT_PARAM_INVALID = 107000,
        ACL_ERROR_RT_INVALID_DEVICEID = 107001,
        ACL_ERROR_RT_CONTEXT_NULL = 107002,
        ACL_ERROR_RT_STREAM_CONTEXT = 107003,
        ACL_ERROR_RT_STREAM_ABORT = 107023,
        ACL_ERROR_RT_FEATURE_NOT_SUPPORT = 207000,
        ACL_ERROR_RT_MEMORY_ALLOCATION = 207001,
        ACL_ERROR_RT_STREAM_SYNC_TIMEOUT = 507046,
    }
    enum aclrtMemcpyKind {
        ACL_MEMCPY_HOST_TO_DEVICE = 1,
        ACL_MEMCPY_DEVICE_TO_HOST = 2,
        ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
    }
    enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST = 0 }
    enum aclrtEventRecordedStatus {
        ACL_EVENT_RECORDED_STATUS_NOT_READY = 0,
        ACL_EVENT_RECORDED_STATUS_COMPLETE = 1,
    }
    enum aclrtMemLocationType {
        ACL_MEM_LOCATION_TYPE_HOST = 0,
        ACL_MEM_LOCATION_TYPE_DEVICE = 1,
        ACL_MEM_LOCATION_TYPE_UNREGISTERED = 2,
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct aclrtMemLocation {
    pub id: u32,
    pub r#type: aclrtMemLocationType,
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct aclrtPtrAttributes {
    pub location: aclrtMemLocation,
    pub pageSize: u32,
    pub rsv: [u32; 4],
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct aclrtMemcpyBatchAttr {
    pub dstLoc: aclrtMemLocation,
    pub srcLoc: aclrtMemLocation,
    pub rsv: [u8; 16],
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct aclrtUuid {
    pub bytes: [u8; 16],
}

table! {
    /// The functions of `libascendcl.so`. CANN 8.3 declares only the first of the optional ones.
    Acl
    required {
        fn aclInit(config_path: *const c_char) -> aclError;
        fn aclGetRecentErrMsg() -> *const c_char;
        fn aclrtGetDeviceCount(count: *mut u32) -> aclError;
        fn aclrtSetDevice(device: i32) -> aclError;
        fn aclrtResetDevice(device: i32) -> aclError;
        fn aclrtGetDevice(device: *mut i32) -> aclError;
        fn aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError;
        fn aclrtSetCurrentContext(context: aclrtContext) -> aclError;
        fn aclrtMalloc(pointer: *mut *mut c_void, size: usize, policy: aclrtMemMallocPolicy) -> aclError;
        fn aclrtFree(pointer: *mut c_void) -> aclError;
        fn aclrtMallocHost(pointer: *mut *mut c_void, size: usize) -> aclError;
        fn aclrtFreeHost(pointer: *mut c_void) -> aclError;
        fn aclrtMemcpyAsync(
            dst: *mut c_void, dst_max: usize, src: *const c_void, count: usize, kind: aclrtMemcpyKind,
            stream: aclrtStream,
        ) -> aclError;
        /// Between host and device only.
        fn aclrtMemcpy2dAsync(
            dst: *mut c_void, dst_pitch: usize, src: *const c_void, src_pitch: usize, width: usize,
            height: usize, kind: aclrtMemcpyKind, stream: aclrtStream,
        ) -> aclError;
        fn aclrtCreateStream(stream: *mut aclrtStream) -> aclError;
        fn aclrtDestroyStream(stream: aclrtStream) -> aclError;
        fn aclrtDestroyStreamForce(stream: aclrtStream) -> aclError;
        fn aclrtSynchronizeStreamWithTimeout(stream: aclrtStream, timeout_ms: i32) -> aclError;
        fn aclrtSynchronizeDevice() -> aclError;
        fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
        fn aclrtCreateEventExWithFlag(event: *mut aclrtEvent, flag: u32) -> aclError;
        fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
        fn aclrtQueryEventStatus(event: aclrtEvent, status: *mut aclrtEventRecordedStatus) -> aclError;
        fn aclrtDestroyEvent(event: aclrtEvent) -> aclError;
    }
    optional {
        /// Between host and device only, in one direction a call.
        fn aclrtMemcpyBatchAsync(
            dsts: *mut *mut c_void, dst_maxes: *mut usize, srcs: *mut *mut c_void, sizes: *mut usize,
            count: usize, attrs: *mut aclrtMemcpyBatchAttr, attr_indexes: *mut usize, attr_count: usize,
            fail_index: *mut usize, stream: aclrtStream,
        ) -> aclError;
        fn aclrtStreamAbort(stream: aclrtStream) -> aclError;
        fn aclrtPointerGetAttributes(pointer: *const c_void, attributes: *mut aclrtPtrAttributes) -> aclError;
        fn aclrtMemGetAddressRange(pointer: *mut c_void, base: *mut *mut c_void, size: *mut usize) -> aclError;
        fn aclrtDeviceGetUuid(device: i32, uuid: *mut aclrtUuid) -> aclError;
    }
}
