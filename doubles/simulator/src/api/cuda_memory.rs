//! The CUDA driver: allocation, pinning, pointer attributes, IPC and GPUDirect.
//!
//! Every call that may wait for the whole device does so (G4).

use std::ffi::{c_int, c_uint};
use std::os::fd::IntoRawFd;

use super::cuda::*;
use super::{In, Out, Pointer, check, pack, unpack};
use crate::call::Call;
use crate::device::{DeviceId, Vendor};
use crate::memory::{Export, Kind};
use crate::shared::Address;

pub type CUdeviceptr = usize;

pub const CU_MEMORYTYPE_HOST: c_int = 1;
pub const CU_MEMORYTYPE_DEVICE: c_int = 2;
const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_int = 7;
const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8;
const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: c_int = 10;
const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_int = 11;
const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_int = 12;
const CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: c_int = 15;
const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;

const HANDLE_MAGIC: u64 = u64::from_le_bytes(*b"doublipc");

#[repr(C)]
struct CUipcMemHandle {
    reserved: [u8; 64],
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemAlloc_v2(pointer: Out<CUdeviceptr>, len_bytes: usize) -> CUresult {
    in_context("cuMemAlloc_v2", |call, device| {
        check(len_bytes > 0, CUDA_ERROR_INVALID_VALUE)?;
        call.wait_for_device(Some(device));
        pointer.set(call.allocate(device, len_bytes, true).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemFree_v2(pointer: CUdeviceptr) -> CUresult {
    in_context("cuMemFree_v2", |call, device| {
        if pointer != 0 {
            call.wait_for_device(Some(device));
            call.free(pointer, |block| {
                block.device == device && matches!(block.kind, Kind::Allocated { .. })
            });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> CUresult {
    in_context("cuMemGetInfo_v2", |call, device| {
        total.set(call.settings.memory_bytes)?;
        free.set(call.settings.memory_bytes - call.device(device).used_bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemGetAddressRange_v2(
    base: Out<CUdeviceptr>,
    len: Out<usize>,
    at: CUdeviceptr,
) -> CUresult {
    in_context("cuMemGetAddressRange_v2", |call, _| {
        let (start, block) = call.memory.find(Vendor::Cuda, at).ok_or(CUDA_ERROR_NOT_FOUND)?;
        for (out, value) in [(base, start), (len, block.len_bytes)] {
            if !out.0.is_null() {
                out.set(value)?;
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemHostAlloc(pointer: Out<Pointer>, len_bytes: usize, _flags: c_uint) -> CUresult {
    in_context("cuMemHostAlloc", |call, device| {
        check(len_bytes > 0, CUDA_ERROR_INVALID_VALUE)?;
        call.wait_for_device(Some(device));
        pointer.set(call.allocate_pinned(device, len_bytes).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemFreeHost(pointer: Pointer) -> CUresult {
    in_context("cuMemFreeHost", |call, _| {
        call.wait_for_device(None);
        call.free(pointer, |block| matches!(block.kind, Kind::PinnedAllocation { .. }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemHostRegister_v2(pointer: Pointer, len_bytes: usize, _flags: c_uint) -> CUresult {
    in_context("cuMemHostRegister_v2", |call, device| {
        check(pointer != 0 && len_bytes > 0 && !call.memory.is_reserved(pointer), CUDA_ERROR_INVALID_VALUE)?;
        call.wait_for_device(Some(device));
        let is_new = !call.memory.overlaps(pointer..pointer.saturating_add(len_bytes));
        check(is_new, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
        call.register(device, pointer, len_bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemHostUnregister(pointer: Pointer) -> CUresult {
    in_context("cuMemHostUnregister", |call, _| {
        call.wait_for_device(None);
        call.free(pointer, |block| matches!(block.kind, Kind::PinnedRegistration));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuPointerGetAttribute(out: Pointer, attribute: c_int, pointer: CUdeviceptr) -> CUresult {
    driver("cuPointerGetAttribute", |call| {
        let (base, block) = call.memory.find(Vendor::Cuda, pointer).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let int = |value: c_int| Out::at(out).set(value);
        match attribute {
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE if block.is_host() => int(CU_MEMORYTYPE_HOST),
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE => int(CU_MEMORYTYPE_DEVICE),
            CU_POINTER_ATTRIBUTE_BUFFER_ID => Out::at(out).set(block.id),
            CU_POINTER_ATTRIBUTE_IS_MANAGED => int(0),
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => int(call.ordinal(block.device).unwrap_or(-1)),
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
                int(matches!(block.kind, Kind::Allocated { exportable: true, .. }).into())
            }
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => Out::at(out).set(base),
            CU_POINTER_ATTRIBUTE_RANGE_SIZE => Out::at(out).set(block.len_bytes),
            CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => int(call.settings.gpudirect.into()),
            _ => violation!("limit", "the doubles have no pointer attribute {attribute}"),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuPointerSetAttribute(value: Pointer, attribute: c_int, pointer: CUdeviceptr) -> CUresult {
    in_context("cuPointerSetAttribute", |call, _| {
        let is_valid = attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && *In::<u8>::at(value).get() <= 1;
        check(is_valid && call.memory.find(Vendor::Cuda, pointer).is_some(), CUDA_ERROR_INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuIpcGetMemHandle(handle: Out<CUipcMemHandle>, pointer: CUdeviceptr) -> CUresult {
    in_context("cuIpcGetMemHandle", |call, _| {
        let Export { process, device, slot, block_id, offset, len_bytes } =
            call.export(pointer).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let [device, slot, offset, len_bytes] = [device.index(), slot, offset, len_bytes].map(|n| n as u64);
        let reserved = pack(&[HANDLE_MAGIC, process.0, block_id, device, slot, offset, len_bytes]);
        handle.set(CUipcMemHandle { reserved })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuIpcOpenMemHandle_v2(
    out: Out<CUdeviceptr>,
    handle: CUipcMemHandle,
    flags: c_uint,
) -> CUresult {
    in_context("cuIpcOpenMemHandle_v2", |call, ours| {
        let [magic, process, block_id, rest @ ..] = unpack::<7>(&handle.reserved);
        check(
            magic == HANDLE_MAGIC && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
            CUDA_ERROR_INVALID_VALUE,
        )?;
        let [device, slot, offset, len_bytes] = rest.map(|n| n as usize);
        let (process, device) = (Address(process), DeviceId(device as u8));
        check(process != call.address || call.settings.own_handles, CUDA_ERROR_INVALID_CONTEXT)?;
        check(can_reach(call, ours, device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
        let export = Export { process, device, slot, block_id, offset, len_bytes };
        out.set(call.import(ours, export).ok_or(CUDA_ERROR_INVALID_HANDLE)?)
    })
}

/// A GPU that this process cannot see is out of its reach.
fn can_reach(call: &Call, ours: DeviceId, theirs: DeviceId) -> bool {
    ours == theirs || call.settings.peer_access && call.ordinal(theirs).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuIpcCloseMemHandle(pointer: CUdeviceptr) -> CUresult {
    in_context("cuIpcCloseMemHandle", |call, device| {
        call.wait_for_device(Some(device));
        call.close_import(device, pointer);
        Ok(())
    })
}

/// The descriptor is no dma-buf, so a NIC refuses it. A test can map it from its file position.
#[unsafe(no_mangle)]
extern "C" fn sim_cuMemGetHandleForAddressRange(
    fd: Pointer,
    pointer: CUdeviceptr,
    len_bytes: usize,
    kind: c_int,
    _flags: u64,
) -> CUresult {
    in_context("cuMemGetHandleForAddressRange", |call, _| {
        check(device_attribute(call, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0, CUDA_ERROR_NOT_SUPPORTED)?;
        // SAFETY: `sysconf` has no preconditions.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        require!((pointer | len_bytes).is_multiple_of(page_bytes), "R1", "the range is not aligned to pages");
        let is_on_device = call.memory.is_reserved(pointer) && len_bytes > 0;
        check(is_on_device && kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, CUDA_ERROR_INVALID_VALUE)?;
        Out::at(fd).set(call.open_at(pointer).into_raw_fd())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuFlushGPUDirectRDMAWrites(_target: c_int, _scope: c_int) -> CUresult {
    in_context("cuFlushGPUDirectRDMAWrites", |call, _| {
        let options = device_attribute(call, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        check(options & 1 != 0, CUDA_ERROR_NOT_SUPPORTED)
    })
}
