//! The CUDA driver: streams, events and copies.

use std::ffi::{c_int, c_uint};

use super::cuda::*;
use super::cuda_memory::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST, CUdeviceptr};
use super::{In, Out, Outcome, Pointer, check};
use crate::call::Call;
use crate::device::DeviceId;
use crate::stream::{Role, Rows};

const CU_STREAM_NON_BLOCKING: c_uint = 1;
const CU_MEMORYTYPE_UNIFIED: c_int = 4;
const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_int = 1;

#[repr(C)]
struct CUDA_MEMCPY2D {
    srcXInBytes: usize,
    srcY: usize,
    srcMemoryType: c_int,
    srcHost: Pointer,
    srcDevice: CUdeviceptr,
    srcArray: Pointer,
    srcPitch: usize,
    dstXInBytes: usize,
    dstY: usize,
    dstMemoryType: c_int,
    dstHost: Pointer,
    dstDevice: CUdeviceptr,
    dstArray: Pointer,
    dstPitch: usize,
    WidthInBytes: usize,
    Height: usize,
}

#[repr(C)]
struct CUmemLocation {
    r#type: c_int,
    id: c_int,
}

#[repr(C)]
struct CUmemcpyAttributes {
    srcAccessOrder: c_int,
    srcLocHint: CUmemLocation,
    dstLocHint: CUmemLocation,
    flags: c_uint,
}

fn on_stream(
    name: &'static str,
    stream: Pointer,
    body: impl FnOnce(&mut Call, DeviceId, usize) -> Outcome,
) -> CUresult {
    in_context(name, |call, device| {
        let stream = call.resolve_stream(device, stream);
        body(call, device, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuStreamCreate(stream: Out<Pointer>, flags: c_uint) -> CUresult {
    in_context("cuStreamCreate", |call, device| {
        check(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE)?;
        let role = if flags == CU_STREAM_NON_BLOCKING { Role::NonBlocking } else { Role::Blocking };
        stream.set(call.create_stream(device, role, true))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuStreamDestroy_v2(stream: Pointer) -> CUresult {
    on_stream("cuStreamDestroy_v2", stream, |call, _, _| {
        call.destroy_stream(stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuStreamQuery(stream: Pointer) -> CUresult {
    on_stream("cuStreamQuery", stream, |call, _, stream| {
        check(call.stream(stream).ops.is_empty(), CUDA_ERROR_NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuStreamSynchronize(stream: Pointer) -> CUresult {
    on_stream("cuStreamSynchronize", stream, |call, device, stream| {
        call.wait_for_stream(stream, None);
        check_not_lost(call, device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuStreamWaitEvent(stream: Pointer, event: Pointer, flags: c_uint) -> CUresult {
    on_stream("cuStreamWaitEvent", stream, |call, _, stream| {
        check(flags == 0, CUDA_ERROR_INVALID_VALUE).map(|()| call.wait_for_event(stream, event))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuEventCreate(event: Out<Pointer>, flags: c_uint) -> CUresult {
    in_context("cuEventCreate", |call, device| event.set(call.create_event(device, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuEventRecord(event: Pointer, stream: Pointer) -> CUresult {
    on_stream("cuEventRecord", stream, |call, _, stream| {
        call.record(event, stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuEventQuery(event: Pointer) -> CUresult {
    driver("cuEventQuery", |call| {
        let device = call.event(event).device;
        check_not_lost(call, device)?;
        check(call.event(event).has_fired(), CUDA_ERROR_NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuEventSynchronize(event: Pointer) -> CUresult {
    in_context("cuEventSynchronize", |call, _| {
        let device = call.event(event).device;
        let has_fired = |sim: &crate::sim::Sim| sim.events.get(&event).is_none_or(|event| event.has_fired());
        call.wait("an event", None, |sim| has_fired(sim) || sim.devices[device.index()].lost);
        check_not_lost(call, device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuEventDestroy_v2(event: Pointer) -> CUresult {
    in_context("cuEventDestroy_v2", |call, _| {
        call.destroy_event(event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemcpyAsync(
    dst: CUdeviceptr,
    src: CUdeviceptr,
    len_bytes: usize,
    stream: Pointer,
) -> CUresult {
    on_stream("cuMemcpyAsync", stream, |call, device, stream| {
        if len_bytes > 0 {
            let copy = call.plan_copy(device, (dst, len_bytes), (src, len_bytes), len_bytes, 1);
            call.enqueue_copies(stream, vec![copy]);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemcpy2DAsync_v2(copy: In<CUDA_MEMCPY2D>, stream: Pointer) -> CUresult {
    on_stream("cuMemcpy2DAsync_v2", stream, |call, device, stream| {
        let c = copy.get();
        check(c.srcPitch.max(c.dstPitch) <= PITCH_MAX as usize, CUDA_ERROR_INVALID_VALUE)?;
        let side = |kind, host: Pointer, on_device: CUdeviceptr, x: usize, y: usize, pitch: usize| -> Rows {
            let base = if kind == CU_MEMORYTYPE_HOST { host } else { on_device };
            let actual =
                if call.memory.is_reserved(base) { CU_MEMORYTYPE_DEVICE } else { CU_MEMORYTYPE_HOST };
            require!(
                kind == actual || kind == CU_MEMORYTYPE_UNIFIED,
                "range",
                "{base:#x} is not of type {kind}"
            );
            (base + y * pitch + x, pitch)
        };
        if c.WidthInBytes > 0 && c.Height > 0 {
            let source = side(c.srcMemoryType, c.srcHost, c.srcDevice, c.srcXInBytes, c.srcY, c.srcPitch);
            let target = side(c.dstMemoryType, c.dstHost, c.dstDevice, c.dstXInBytes, c.dstY, c.dstPitch);
            let copy = call.plan_copy(device, target, source, c.WidthInBytes, c.Height);
            call.enqueue_copies(stream, vec![copy]);
        }
        Ok(())
    })
}

struct Batch {
    lists: [In<usize>; 3],
    count: usize,
    attributes: In<CUmemcpyAttributes>,
    indexes: In<usize>,
    attribute_count: usize,
}

impl Batch {
    fn run(self, name: &'static str, since_version: c_int, handle: Pointer) -> CUresult {
        on_stream(name, handle, |call, device, stream| {
            require!(
                call.settings.cuda_version >= since_version,
                "G6",
                "this driver is too old for the call"
            );
            require!(handle > 1, "G6", "a batch cannot use the legacy default stream");
            require!(
                self.count > 0 && self.attribute_count > 0,
                "G6",
                "a batch needs copies and an attribute"
            );
            let in_order = |a: &CUmemcpyAttributes| a.srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
            let covers_all =
                *self.indexes.get() == 0 && self.attributes.slice(self.attribute_count).iter().all(in_order);
            require!(covers_all, "G6", "every copy needs an attribute that asks for stream order");
            let [dsts, srcs, sizes] = self.lists.each_ref().map(|list| list.slice(self.count));
            check(!sizes.contains(&0), CUDA_ERROR_INVALID_VALUE)?;
            let plan =
                |i: usize| call.plan_copy(device, (dsts[i], sizes[i]), (srcs[i], sizes[i]), sizes[i], 1);
            let copies = (0..self.count).map(plan).collect();
            call.enqueue_copies(stream, copies);
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemcpyBatchAsync_v2(
    dsts: In<CUdeviceptr>,
    srcs: In<CUdeviceptr>,
    sizes: In<usize>,
    count: usize,
    attributes: In<CUmemcpyAttributes>,
    indexes: In<usize>,
    attribute_count: usize,
    stream: Pointer,
) -> CUresult {
    let batch = Batch { lists: [dsts, srcs, sizes], count, attributes, indexes, attribute_count };
    batch.run("cuMemcpyBatchAsync_v2", 13000, stream)
}

#[unsafe(no_mangle)]
extern "C" fn sim_cuMemcpyBatchAsync(
    dsts: In<CUdeviceptr>,
    srcs: In<CUdeviceptr>,
    sizes: In<usize>,
    count: usize,
    attributes: In<CUmemcpyAttributes>,
    indexes: In<usize>,
    attribute_count: usize,
    fail_index: Out<usize>,
    stream: Pointer,
) -> CUresult {
    let _ = fail_index.set(usize::MAX);
    let batch = Batch { lists: [dsts, srcs, sizes], count, attributes, indexes, attribute_count };
    batch.run("cuMemcpyBatchAsync", 12080, stream)
}
