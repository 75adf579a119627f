//! The ACL runtime: streams, events and copies.

use std::ffi::c_int;
use std::time::Duration;

use super::acl::*;
use super::{In, Out, Outcome, Pointer, check};
use crate::call::Call;
use crate::device::DeviceId;
use crate::step::Phase;
use crate::stream::{Copy, Role, Work};

const ACL_EVENT_SYNC: u32 = 1;
const ACL_MEMCPY_HOST_TO_HOST: c_int = 0;
const ACL_MEMCPY_HOST_TO_DEVICE: c_int = 1;
const ACL_MEMCPY_DEVICE_TO_HOST: c_int = 2;
const ACL_MEMCPY_DEVICE_TO_DEVICE: c_int = 3;

#[repr(C)]
struct aclrtMemcpyBatchAttr {
    dstLoc: aclrtMemLocation,
    srcLoc: aclrtMemLocation,
    rsv: [u8; 16],
}

fn on_any_stream(
    name: &'static str,
    stream: Pointer,
    body: impl FnOnce(&mut Call, DeviceId, usize) -> Outcome,
) -> aclError {
    in_context(name, |call, device| {
        let stream = call.resolve_stream(device, stream);
        body(call, device, stream)
    })
}

/// Refuses a stream that has been aborted.
fn on_stream(
    name: &'static str,
    stream: Pointer,
    body: impl FnOnce(&mut Call, DeviceId, usize) -> Outcome,
) -> aclError {
    on_any_stream(name, stream, |call, device, stream| {
        check(!call.stream(stream).aborted, ACL_ERROR_RT_STREAM_ABORT)?;
        body(call, device, stream)
    })
}

/// Drops a stream's work. Its events never fire, and the communicators that it served are ended.
fn abort(call: &mut Call, device: DeviceId, stream: usize) {
    call.stream(stream).aborted = true;
    let ops = std::mem::take(&mut call.stream(stream).ops);
    let is_on_stream = |id| ops.iter().any(|op| matches!(op.work, Work::Step(step) if step == id));
    for step in call.remove_steps(device, |step| is_on_stream(step.id)) {
        call.count("aborts", 1);
        let comm = call.comm(*step.group.comms.first().expect("a step has a communicator"));
        comm.aborted = true;
        comm.leave();
        if step.phase == Phase::Running {
            comm.unwritten.extend(step.group.unwritten());
        }
    }
    call.wake_waiters();
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtCreateStream(stream: Out<Pointer>) -> aclError {
    in_context("aclrtCreateStream", |call, device| {
        stream.set(call.create_stream(device, Role::NonBlocking, true))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtDestroyStream(stream: Pointer) -> aclError {
    on_any_stream("aclrtDestroyStream", stream, |call, _, _| {
        require!(call.stream(stream).ops.is_empty(), "handle", "the stream still has work");
        call.destroy_stream(stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtDestroyStreamForce(stream: Pointer) -> aclError {
    on_any_stream("aclrtDestroyStreamForce", stream, |call, device, _| {
        abort(call, device, stream);
        call.destroy_stream(stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtStreamAbort(stream: Pointer) -> aclError {
    on_any_stream("aclrtStreamAbort", stream, |call, device, _| {
        abort(call, device, stream);
        Ok(())
    })
}

fn synchronize(name: &'static str, stream: Pointer, timeout_ms: i32) -> aclError {
    on_stream(name, stream, |call, device, stream| {
        check(timeout_ms == -1 || timeout_ms > 0, ACL_ERROR_RT_PARAM_INVALID)?;
        let limit = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
        check(call.wait_for_stream(stream, limit), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT)?;
        check(call.streams.get(&stream).is_some_and(|stream| !stream.aborted), ACL_ERROR_RT_STREAM_ABORT)?;
        check_not_lost(call, device)?;
        call.stream(stream).failure.take().map_or(Ok(()), Err)
    })
}

/// It takes the failures of all streams, whose own waits then succeed.
#[unsafe(no_mangle)]
extern "C" fn sim_aclrtSynchronizeDevice() -> aclError {
    in_context("aclrtSynchronizeDevice", |call, device| {
        call.wait_for_device(Some(device));
        check_not_lost(call, device)?;
        let streams = call.streams.values_mut().filter(|stream| stream.device == device);
        streams.filter_map(|stream| stream.failure.take()).last().map_or(Ok(()), Err)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtSynchronizeStream(stream: Pointer) -> aclError {
    synchronize("aclrtSynchronizeStream", stream, -1)
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtSynchronizeStreamWithTimeout(stream: Pointer, timeout_ms: i32) -> aclError {
    synchronize("aclrtSynchronizeStreamWithTimeout", stream, timeout_ms)
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtStreamWaitEvent(stream: Pointer, event: Pointer) -> aclError {
    on_stream("aclrtStreamWaitEvent", stream, |call, _, stream| {
        require!(call.event(event).flags & ACL_EVENT_SYNC != 0, "argument", "the event lacks ACL_EVENT_SYNC");
        call.wait_for_event(stream, event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtCreateEventExWithFlag(event: Out<Pointer>, flags: u32) -> aclError {
    in_context("aclrtCreateEventExWithFlag", |call, device| event.set(call.create_event(device, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtRecordEvent(event: Pointer, stream: Pointer) -> aclError {
    on_stream("aclrtRecordEvent", stream, |call, _, stream| {
        call.record(event, stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtQueryEventStatus(event: Pointer, status: Out<c_int>) -> aclError {
    in_context("aclrtQueryEventStatus", |call, _| status.set(call.event(event).has_fired().into()))
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtDestroyEvent(event: Pointer) -> aclError {
    in_context("aclrtDestroyEvent", |call, _| {
        call.destroy_event(event);
        Ok(())
    })
}

fn of_kind(copy: Copy, kind: c_int) -> Copy {
    let stated = match kind {
        ACL_MEMCPY_HOST_TO_HOST => "h2h_bytes",
        ACL_MEMCPY_HOST_TO_DEVICE => "h2d_bytes",
        ACL_MEMCPY_DEVICE_TO_HOST => "d2h_bytes",
        ACL_MEMCPY_DEVICE_TO_DEVICE => "d2d_bytes",
        _ => "",
    };
    require!(stated == copy.counter, "range", "the pointers do not fit the copy's kind, {kind}");
    copy
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtMemcpyAsync(
    dst: Pointer,
    dst_max: usize,
    src: Pointer,
    count: usize,
    kind: c_int,
    stream: Pointer,
) -> aclError {
    on_stream("aclrtMemcpyAsync", stream, |call, device, stream| {
        require!(count <= dst_max, "range", "{count} bytes go into a destination of {dst_max}");
        if count > 0 {
            let copy = of_kind(call.plan_copy(device, (dst, count), (src, count), count, 1), kind);
            call.enqueue_copies(stream, vec![copy]);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtMemcpy2dAsync(
    dst: Pointer,
    dst_pitch: usize,
    src: Pointer,
    src_pitch: usize,
    width: usize,
    height: usize,
    kind: c_int,
    stream: Pointer,
) -> aclError {
    on_stream("aclrtMemcpy2dAsync", stream, |call, device, stream| {
        let crosses = matches!(kind, ACL_MEMCPY_HOST_TO_DEVICE | ACL_MEMCPY_DEVICE_TO_HOST);
        require!(crosses, "G6", "a 2D copy goes between host and device only");
        check(width > 0 && height > 0, ACL_ERROR_INVALID_PARAM)?;
        let copy = of_kind(call.plan_copy(device, (dst, dst_pitch), (src, src_pitch), width, height), kind);
        call.enqueue_copies(stream, vec![copy]);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_aclrtMemcpyBatchAsync(
    dsts: In<Pointer>,
    dst_maxes: In<usize>,
    srcs: In<Pointer>,
    sizes: In<usize>,
    count: usize,
    attributes: In<aclrtMemcpyBatchAttr>,
    indexes: In<usize>,
    attribute_count: usize,
    fail_index: Out<usize>,
    stream: Pointer,
) -> aclError {
    on_stream("aclrtMemcpyBatchAsync", stream, |call, device, stream| {
        fail_index.set(usize::MAX)?;
        require!(
            count > 0 && attribute_count > 0 && *indexes.get() == 0,
            "G6",
            "every copy needs an attribute"
        );
        let kind_of =
            |attribute: &aclrtMemcpyBatchAttr| match (attribute.srcLoc.r#type, attribute.dstLoc.r#type) {
                _ if attribute.rsv != [0; 16] => {
                    violation!("G6", "an attribute's reserved bytes are not zero")
                }
                (ACL_MEM_LOCATION_TYPE_HOST, ACL_MEM_LOCATION_TYPE_DEVICE) => ACL_MEMCPY_HOST_TO_DEVICE,
                (ACL_MEM_LOCATION_TYPE_DEVICE, ACL_MEM_LOCATION_TYPE_HOST) => ACL_MEMCPY_DEVICE_TO_HOST,
                _ => violation!("G6", "a batch goes between host and device only"),
            };
        let kind = kind_of(attributes.get());
        let one_way = attributes.slice(attribute_count).iter().all(|attribute| kind_of(attribute) == kind);
        require!(one_way, "G6", "a batch goes in one direction");
        let [dsts, dst_maxes, srcs, sizes] = [&dsts, &dst_maxes, &srcs, &sizes].map(|list| list.slice(count));
        check(
            sizes.iter().zip(dst_maxes).all(|(size, max)| (1..=*max).contains(size)),
            ACL_ERROR_INVALID_PARAM,
        )?;
        let plan = |i: usize| call.plan_copy(device, (dsts[i], sizes[i]), (srcs[i], sizes[i]), sizes[i], 1);
        let copies = (0..count).map(|i| of_kind(plan(i), kind)).collect();
        call.enqueue_copies(stream, copies);
        Ok(())
    })
}
