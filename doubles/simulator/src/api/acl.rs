//! The ACL runtime: start-up, devices, contexts and memory. No call here waits for the device.

use std::ffi::{c_char, c_int};

use super::{In, Out, Outcome, Pointer, check, run};
use crate::call::Call;
use crate::device::{DeviceId, Vendor};
use crate::memory::Kind;

pub type aclError = c_int;

pub const ACL_ERROR_INVALID_PARAM: aclError = 100000;
const ACL_ERROR_REPEAT_INITIALIZE: aclError = 100002;
pub const ACL_ERROR_RT_PARAM_INVALID: aclError = 107000;
const ACL_ERROR_RT_INVALID_DEVICEID: aclError = 107001;
const ACL_ERROR_RT_CONTEXT_NULL: aclError = 107002;
pub const ACL_ERROR_RT_STREAM_ABORT: aclError = 107023;
const ACL_ERROR_RT_MEMORY_ALLOCATION: aclError = 207001;
pub const ACL_ERROR_RT_STREAM_SYNC_TIMEOUT: aclError = 507046;
const ACL_ERROR_RT_DRV_INTERNAL_ERROR: aclError = 507899;

pub const ACL_MEM_LOCATION_TYPE_HOST: c_int = 0;
pub const ACL_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
const ACL_MEM_LOCATION_TYPE_UNREGISTERED: c_int = 2;

#[repr(C)]
pub struct aclrtMemLocation {
    id: u32,
    pub r#type: c_int,
}

#[repr(C)]
struct aclrtPtrAttributes {
    location: aclrtMemLocation,
    pageSize: u32,
    rsv: [u32; 4],
}

#[repr(C)]
struct aclrtUuid {
    bytes: [u8; 16],
}

fn runtime(name: &'static str, body: impl FnOnce(&mut Call) -> Outcome) -> aclError {
    run(Vendor::Ascend, name, |call| {
        require!(call.initialised[Vendor::Ascend as usize], "G1", "aclInit has not been called");
        body(call)
    })
}

pub fn in_context(name: &'static str, body: impl FnOnce(&mut Call, DeviceId) -> Outcome) -> aclError {
    runtime(name, |call| {
        let device = call.context(Vendor::Ascend);
        check_not_lost(call, device)?;
        body(call, device)
    })
}

pub fn check_not_lost(call: &mut Call, device: DeviceId) -> Outcome {
    check(!call.device(device).lost, ACL_ERROR_RT_DRV_INTERNAL_ERROR)
}

fn by_ordinal(call: &Call, ordinal: i32) -> Outcome<DeviceId> {
    call.by_ordinal(Vendor::Ascend, ordinal).ok_or(ACL_ERROR_RT_INVALID_DEVICEID)
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclInit(_config_path: In<c_char>) -> aclError {
    run(Vendor::Ascend, "aclInit", |call| {
        let again = std::mem::replace(&mut call.initialised[Vendor::Ascend as usize], true);
        check(!again, ACL_ERROR_REPEAT_INITIALIZE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclFinalize() -> aclError {
    runtime("aclFinalize", |_| violation!("G1", "this would end the runtime for the whole process"))
}

/// The runtime has no message for most failures, and then gives NULL.
#[unsafe(no_mangle)]
extern "C" fn sim_aclGetRecentErrMsg() -> *const c_char {
    std::ptr::null()
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtGetDeviceCount(count: Out<u32>) -> aclError {
    runtime("aclrtGetDeviceCount", |call| count.set(call.settings.visible(Vendor::Ascend).len() as u32))
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtDeviceGetUuid(device: i32, uuid: Out<aclrtUuid>) -> aclError {
    runtime("aclrtDeviceGetUuid", |call| uuid.set(aclrtUuid { bytes: by_ordinal(call, device)?.uuid() }))
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtSetDevice(device: i32) -> aclError {
    runtime("aclrtSetDevice", |call| {
        let device = by_ordinal(call, device)?;
        call.device(device).references += 1;
        call.make_current(Vendor::Ascend, Some(device));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtResetDevice(device: i32) -> aclError {
    runtime("aclrtResetDevice", |call| by_ordinal(call, device).map(|device| call.release(device)))
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtGetDevice(device: Out<i32>) -> aclError {
    runtime("aclrtGetDevice", |call| {
        let current = call.current(Vendor::Ascend).and_then(|current| call.ordinal(current));
        device.set(current.ok_or(ACL_ERROR_RT_CONTEXT_NULL)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtGetCurrentContext(context: Out<Pointer>) -> aclError {
    runtime("aclrtGetCurrentContext", |call| {
        context.set(call.current(Vendor::Ascend).ok_or(ACL_ERROR_RT_CONTEXT_NULL)?.context())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtSetCurrentContext(context: Pointer) -> aclError {
    runtime("aclrtSetCurrentContext", |call| {
        check(context != 0, ACL_ERROR_INVALID_PARAM)?;
        let device = call.by_context(Vendor::Ascend, context);
        call.make_current(Vendor::Ascend, Some(device));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtMalloc(pointer: Out<Pointer>, len_bytes: usize, _policy: c_int) -> aclError {
    in_context("aclrtMalloc", |call, device| {
        check(len_bytes > 0, ACL_ERROR_INVALID_PARAM)?;
        pointer.set(call.allocate(device, len_bytes, false).ok_or(ACL_ERROR_RT_MEMORY_ALLOCATION)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtFree(pointer: Pointer) -> aclError {
    in_context("aclrtFree", |call, device| {
        check(pointer != 0, ACL_ERROR_INVALID_PARAM)?;
        call.free(pointer, |block| block.device == device && matches!(block.kind, Kind::Allocated { .. }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtMallocHost(pointer: Out<Pointer>, len_bytes: usize) -> aclError {
    in_context("aclrtMallocHost", |call, device| {
        check(len_bytes > 0, ACL_ERROR_INVALID_PARAM)?;
        pointer.set(call.allocate_pinned(device, len_bytes).ok_or(ACL_ERROR_RT_MEMORY_ALLOCATION)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtFreeHost(pointer: Pointer) -> aclError {
    in_context("aclrtFreeHost", |call, _| {
        check(pointer != 0, ACL_ERROR_INVALID_PARAM)?;
        call.free(pointer, |block| matches!(block.kind, Kind::PinnedAllocation { .. }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtPointerGetAttributes(
    pointer: Pointer,
    attributes: Out<aclrtPtrAttributes>,
) -> aclError {
    runtime("aclrtPointerGetAttributes", |call| {
        let (id, r#type) = match call.memory.find(Vendor::Ascend, pointer) {
            None => (0, ACL_MEM_LOCATION_TYPE_UNREGISTERED),
            Some((_, block)) if block.is_host() => (0, ACL_MEM_LOCATION_TYPE_HOST),
            Some((_, block)) => {
                (call.ordinal(block.device).unwrap_or(-1) as u32, ACL_MEM_LOCATION_TYPE_DEVICE)
            }
        };
        attributes.set(aclrtPtrAttributes {
            location: aclrtMemLocation { id, r#type },
            pageSize: 4096,
            rsv: [0; 4],
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtMemGetAddressRange(pointer: Pointer, base: Out<Pointer>, len: Out<usize>) -> aclError {
    in_context("aclrtMemGetAddressRange", |call, _| {
        let (start, block) = call.memory.find(Vendor::Ascend, pointer).ok_or(ACL_ERROR_RT_PARAM_INVALID)?;
        base.set(start).and(len.set(block.len_bytes))
    })
}
