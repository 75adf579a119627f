//! The CUDA driver: start-up, devices and contexts.

use std::ffi::{CStr, c_char, c_int, c_uint};

use super::{Out, Outcome, Pointer, check, run};
use crate::call::Call;
use crate::device::{DeviceId, Vendor};

pub type CUresult = c_int;

pub const CUDA_SUCCESS: CUresult = 0;
pub const CUDA_ERROR_INVALID_VALUE: CUresult = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
const CUDA_ERROR_NOT_INITIALIZED: CUresult = 3;
const CUDA_ERROR_DEINITIALIZED: CUresult = 4;
const CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
const CUDA_ERROR_NO_DEVICE: CUresult = 100;
const CUDA_ERROR_INVALID_DEVICE: CUresult = 101;
pub const CUDA_ERROR_INVALID_CONTEXT: CUresult = 201;
pub const CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: CUresult = 217;
pub const CUDA_ERROR_INVALID_HANDLE: CUresult = 400;
pub const CUDA_ERROR_NOT_FOUND: CUresult = 500;
pub const CUDA_ERROR_NOT_READY: CUresult = 600;
const CUDA_ERROR_ILLEGAL_ADDRESS: CUresult = 700;
pub const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: CUresult = 712;
pub const CUDA_ERROR_NOT_SUPPORTED: CUresult = 801;

const CU_DEVICE_ATTRIBUTE_MAX_PITCH: c_int = 11;
const CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: c_int = 41;
const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: c_int = 116;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: c_int = 117;
const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: c_int = 118;
pub const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_int = 124;

pub const PITCH_MAX: c_int = c_int::MAX;

#[repr(C)]
struct CUuuid {
    bytes: [u8; 16],
}

/// A call that needs `cuInit`, but no context.
pub fn driver(name: &'static str, body: impl FnOnce(&mut Call) -> Outcome) -> CUresult {
    run(Vendor::Cuda, name, |call| {
        check(call.initialised[Vendor::Cuda as usize], CUDA_ERROR_NOT_INITIALIZED)?;
        body(call)
    })
}

pub fn in_context(name: &'static str, body: impl FnOnce(&mut Call, DeviceId) -> Outcome) -> CUresult {
    driver(name, |call| {
        let device = call.context(Vendor::Cuda);
        check_not_lost(call, device)?;
        body(call, device)
    })
}

pub fn check_not_lost(call: &mut Call, device: DeviceId) -> Outcome {
    check(!call.device(device).lost, CUDA_ERROR_ILLEGAL_ADDRESS)
}

fn by_ordinal(call: &Call, ordinal: c_int) -> Outcome<DeviceId> {
    call.by_ordinal(Vendor::Cuda, ordinal).ok_or(CUDA_ERROR_INVALID_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuInit(flags: c_uint) -> CUresult {
    run(Vendor::Cuda, "cuInit", |call| {
        check(flags == 0, CUDA_ERROR_INVALID_VALUE)?;
        check(!call.settings.visible(Vendor::Cuda).is_empty(), CUDA_ERROR_NO_DEVICE)?;
        call.initialised[Vendor::Cuda as usize] = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDriverGetVersion(version: Out<c_int>) -> CUresult {
    run(Vendor::Cuda, "cuDriverGetVersion", |call| version.set(call.settings.cuda_version))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuGetErrorName(error: CUresult, name: Out<*const c_char>) -> CUresult {
    macro_rules! name_of {
        ($($code:ident),*) => {
            match error {
                $($code => CStr::from_bytes_with_nul(concat!(stringify!($code), "\0").as_bytes()).ok(),)*
                _ => None,
            }
        };
    }
    let known = name_of! {
        CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NOT_INITIALIZED,
        CUDA_ERROR_DEINITIALIZED, CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_INVALID_DEVICE,
        CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, CUDA_ERROR_INVALID_HANDLE,
        CUDA_ERROR_NOT_FOUND, CUDA_ERROR_NOT_READY, CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, CUDA_ERROR_NOT_SUPPORTED
    };
    let _ = name.set(known.map_or(std::ptr::null(), CStr::as_ptr));
    known.map_or(CUDA_ERROR_INVALID_VALUE, |_| CUDA_SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuGetErrorString(error: CUresult, text: Out<*const c_char>) -> CUresult {
    sim_cuGetErrorName(error, text)
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDeviceGetCount(count: Out<c_int>) -> CUresult {
    driver("cuDeviceGetCount", |call| count.set(call.settings.visible(Vendor::Cuda).len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> CUresult {
    driver("cuDeviceGet", |call| by_ordinal(call, ordinal).and_then(|_| device.set(ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDeviceGetName(name: Out<c_char>, len: c_int, device: c_int) -> CUresult {
    driver("cuDeviceGetName", |call| {
        by_ordinal(call, device)?;
        let text = *b"simulated GPU\0";
        check(len >= text.len() as c_int, CUDA_ERROR_INVALID_VALUE)?;
        Out::at(name.0 as Pointer).set(text)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDeviceGetUuid_v2(uuid: Out<CUuuid>, device: c_int) -> CUresult {
    driver("cuDeviceGetUuid_v2", |call| uuid.set(CUuuid { bytes: by_ordinal(call, device)?.uuid() }))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) -> CUresult {
    driver("cuDeviceCanAccessPeer", |call| {
        let differ = by_ordinal(call, device)? != by_ordinal(call, peer)?;
        can.set((differ && call.settings.peer_access).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, device: c_int) -> CUresult {
    driver("cuDeviceGetAttribute", |call| {
        by_ordinal(call, device)?;
        value.set(device_attribute(call, attribute))
    })
}

pub fn device_attribute(call: &Call, attribute: c_int) -> c_int {
    call.settings.attributes.get(&attribute).copied().unwrap_or_else(|| match attribute {
        CU_DEVICE_ATTRIBUTE_MAX_PITCH => PITCH_MAX,
        CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING => 1,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS
        | CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => call.settings.gpudirect.into(),
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING => 0,
        _ => violation!("limit", "the doubles have no device attribute {attribute}"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDevicePrimaryCtxRetain(context: Out<Pointer>, device: c_int) -> CUresult {
    driver("cuDevicePrimaryCtxRetain", |call| {
        let device = by_ordinal(call, device)?;
        call.device(device).references += 1;
        context.set(device.context())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuDevicePrimaryCtxRelease_v2(device: c_int) -> CUresult {
    driver("cuDevicePrimaryCtxRelease_v2", |call| by_ordinal(call, device).map(|device| call.release(device)))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuCtxPushCurrent_v2(context: Pointer) -> CUresult {
    driver("cuCtxPushCurrent_v2", |call| {
        let device = call.by_context(Vendor::Cuda, context);
        call.thread().contexts[Vendor::Cuda as usize].push(device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuCtxPopCurrent_v2(context: Out<Pointer>) -> CUresult {
    driver("cuCtxPopCurrent_v2", |call| {
        let top = call.thread().contexts[Vendor::Cuda as usize].pop();
        let device = top.unwrap_or_else(|| violation!("G1", "this thread has no context to pop"));
        if context.0.is_null() { Ok(()) } else { context.set(device.context()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuCtxSetCurrent(context: Pointer) -> CUresult {
    driver("cuCtxSetCurrent", |call| {
        let device = (context != 0).then(|| call.by_context(Vendor::Cuda, context));
        call.make_current(Vendor::Cuda, device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuCtxGetCurrent(context: Out<Pointer>) -> CUresult {
    driver("cuCtxGetCurrent", |call| context.set(call.current(Vendor::Cuda).map_or(0, DeviceId::context)))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuCtxGetDevice(device: Out<c_int>) -> CUresult {
    driver("cuCtxGetDevice", |call| {
        let current = call.current(Vendor::Cuda).and_then(|current| call.ordinal(current));
        device.set(current.ok_or(CUDA_ERROR_INVALID_CONTEXT)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuCtxSynchronize() -> CUresult {
    in_context("cuCtxSynchronize", |call, device| {
        call.wait_for_device(Some(device));
        check_not_lost(call, device)
    })
}
