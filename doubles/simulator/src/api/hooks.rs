//! What a test does in place of a framework and its kernels. `doubles.h` describes each function.

use std::ffi::{c_char, c_int};
use std::time::Duration;

use super::{In, Pointer};
use crate::call::Call;
use crate::device::{DeviceId, Vendor};
use crate::memory::Span;
use crate::stream::{Role, Work};

fn use_device(call: &mut Call, name: &str) -> DeviceId {
    let parse = || match name.split_once(':')? {
        ("cuda", ordinal) => call.by_ordinal(Vendor::Cuda, ordinal.parse().ok()?),
        ("npu", ordinal) => call.by_ordinal(Vendor::Ascend, ordinal.parse().ok()?),
        _ => None,
    };
    let device = parse().unwrap_or_else(|| violation!("argument", "there is no device {name:?}"));
    call.device(device).used_by_test = true;
    device
}

fn span(call: &Call, address: Pointer, len_bytes: usize) -> Option<Span> {
    (len_bytes > 0).then(|| call.memory.span(address, len_bytes))
}

#[unsafe(no_mangle)]
extern "C" fn doubles_alloc(device: In<c_char>, len_bytes: usize, exportable: c_int) -> Pointer {
    let mut call = Call::of_test("doubles_alloc");
    let device = use_device(&mut call, device.text());
    let base = call.allocate(device, len_bytes.max(1), exportable != 0);
    let base =
        base.unwrap_or_else(|| violation!("limit", "{len_bytes} bytes do not fit; see DOUBLES_MEMORY_MIB"));
    call.memory.blocks.get_mut(&base).expect("it was just made").of_test = true;
    base
}

#[unsafe(no_mangle)]
extern "C" fn doubles_free(address: Pointer) {
    Call::of_test("doubles_free").free(address, |block| block.of_test);
}

#[unsafe(no_mangle)]
extern "C" fn doubles_write(address: Pointer, bytes: In<u8>, len_bytes: usize) {
    let call = Call::of_test("doubles_write");
    span(&call, address, len_bytes).inspect(|&span| call.memory.write(span, 0, bytes.slice(len_bytes)));
}

#[unsafe(no_mangle)]
extern "C" fn doubles_read(bytes: Pointer, address: Pointer, len_bytes: usize) {
    let call = Call::of_test("doubles_read");
    if let Some(span) = span(&call, address, len_bytes) {
        // SAFETY: `host` checked the source, and by the contract in doubles.h the target is this long.
        unsafe { std::ptr::copy(call.memory.host(span, 0, len_bytes), bytes as *mut u8, len_bytes) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn doubles_stream(device: In<c_char>) -> Pointer {
    let mut call = Call::of_test("doubles_stream");
    let device = use_device(&mut call, device.text());
    call.create_stream(device, Role::NonBlocking, false)
}

#[unsafe(no_mangle)]
extern "C" fn doubles_default_stream(device: In<c_char>) -> Pointer {
    let mut call = Call::of_test("doubles_default_stream");
    let device = use_device(&mut call, device.text());
    call.resolve_stream(device, 0)
}

#[unsafe(no_mangle)]
extern "C" fn doubles_stream_write(stream: Pointer, address: Pointer, bytes: In<u8>, len_bytes: usize) {
    let mut call = Call::of_test("doubles_stream_write");
    if let Some(span) = span(&call, address, len_bytes) {
        call.enqueue(stream, Work::Write(span, bytes.slice(len_bytes).to_vec()));
    }
}

#[unsafe(no_mangle)]
extern "C" fn doubles_stream_delay(stream: Pointer, milliseconds: u64) {
    Call::of_test("doubles_stream_delay").enqueue(stream, Work::Delay(Duration::from_millis(milliseconds)));
}

#[unsafe(no_mangle)]
extern "C" fn doubles_stream_hold(stream: Pointer) {
    Call::of_test("doubles_stream_hold").enqueue(stream, Work::Hold);
}

#[unsafe(no_mangle)]
extern "C" fn doubles_stream_release(stream: Pointer) {
    let mut call = Call::of_test("doubles_stream_release");
    for op in call.stream(stream).ops.iter_mut().filter(|op| matches!(op.work, Work::Hold)) {
        op.work = Work::Delay(Duration::ZERO);
    }
    call.board.ring();
}

#[unsafe(no_mangle)]
extern "C" fn doubles_stream_synchronize(stream: Pointer) {
    let mut call = Call::of_test("doubles_stream_synchronize");
    call.stream(stream);
    call.wait_for_stream(stream, None);
}

#[unsafe(no_mangle)]
extern "C" fn doubles_counter(name: In<c_char>) -> u64 {
    Call::of_test("doubles_counter").counter(name.text())
}

#[unsafe(no_mangle)]
extern "C" fn doubles_fault(text: In<c_char>) {
    Call::of_test("doubles_fault").faults.add(text.text());
}
