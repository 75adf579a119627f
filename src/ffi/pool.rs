//! The pool, its requests, and sizes written as text.

use std::ffi::c_char;

use super::args::{self, Growable, Out, OutStruct};
use super::device;
use super::dlpack::tw_dtype;
use super::guard::{Failure, guard};
use super::handle::{Handle, tw_pool, tw_request, tw_tensor};
use super::status::tw_status;
use super::tensor::TensorEntry;
use crate::{Pool, parse_size};

/// The state of a pool.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_pool_usage {
    pub struct_size: usize,
    pub len_bytes: u64,
    /// What no tensor uses.
    pub free_bytes: u64,
    /// The largest tensor that would fit.
    pub largest_hole_bytes: u64,
    /// Requests that wait.
    pub waiting: u64,
}

// SAFETY: 8-byte integers, with the size first.
unsafe impl Growable for tw_pool_usage {}

/// Reads a size such as "4096", "512 MiB" or "1.5GB".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_parse_size(text: *const c_char, out_len_bytes: *mut u64) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    guard(|| unsafe { Out::new(out_len_bytes, "out_len_bytes")?.put(parse_size(args::text(text, "text")?)?) })
}

/// Allocates a pool, of memory like `tw_tensor_empty`'s. It and its tensors take whole lines of 64
/// bytes. Needs no peer. Free it with `tw_pool_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_pool_new(len_bytes: u64, out_pool: *mut tw_pool) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_pool, "out_pool") }?.insert(Pool::new(len_bytes)?))
}

/// `tw_pool_new` on a device: "cpu", "cuda:N" or "npu:N".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_pool_new_on(
    device: *const c_char,
    len_bytes: u64,
    out_pool: *mut tw_pool,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    guard(|| unsafe {
        let out = Out::new(out_pool, "out_pool")?;
        out.insert(Pool::on(device::named(device)?, len_bytes)?)
    })
}

/// Takes a tensor from the smallest hole that fits, and blocks up to `wait_ns` for others to be
/// freed. Callers are served in order of arrival. `TW_OUT_OF_MEMORY` after the wait, or at once if
/// the pool is too small. Free it with `tw_tensor_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_pool_empty(
    pool: tw_pool,
    dtype: tw_dtype,
    shape: *const i64,
    ndim: usize,
    wait_ns: i64,
    out_tensor: *mut tw_tensor,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover both pointers.
        let (shape, out) =
            unsafe { (args::extents(shape, ndim, "shape")?, Out::new(out_tensor, "out_tensor")?) };
        let tensor = pool.get()?.empty(dtype.try_into()?, shape, args::duration(wait_ns, "wait_ns")?)?;
        out.insert(TensorEntry::new(tensor))
    })
}

/// Starts `tw_pool_empty`: joins the wait queue, and never blocks. Free the request with
/// `tw_request_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_pool_request(
    pool: tw_pool,
    dtype: tw_dtype,
    shape: *const i64,
    ndim: usize,
    wait_ns: i64,
    out_request: *mut tw_request,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover both pointers.
        let (shape, out) =
            unsafe { (args::extents(shape, ndim, "shape")?, Out::new(out_request, "out_request")?) };
        let request = pool.get()?.request(dtype.try_into()?, shape, args::duration(wait_ns, "wait_ns")?)?;
        out.insert(request)
    })
}

/// Gives the pool's present state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_pool_stats(pool: tw_pool, out_usage: *mut tw_pool_usage) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_usage, "out_usage") }?;
        let stats = pool.get()?.stats()?;
        out.put(tw_pool_usage {
            struct_size: 0,
            len_bytes: stats.len_bytes,
            free_bytes: stats.free_bytes,
            largest_hole_bytes: stats.largest_hole_bytes,
            waiting: stats.waiting,
        })
    })
}

/// Ends the handle. The memory goes once no tensor or request uses it.
#[unsafe(no_mangle)]
pub extern "C" fn tw_pool_free(pool: tw_pool) -> tw_status {
    pool.free(drop)
}

/// Waits up to `timeout_ns` for the request's tensor or error, which it gives once. `TW_PENDING`:
/// it still waits, and keeps its place. Free the tensor with `tw_tensor_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_request_wait(
    request: tw_request,
    timeout_ns: i64,
    out_tensor: *mut tw_tensor,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_tensor, "out_tensor") }?;
        let answer = request.get()?.wait(args::duration(timeout_ns, "timeout_ns")?);
        let tensor = answer.ok_or(Failure::pending(c"the request is still in line"))??;
        out.insert(TensorEntry::new(tensor))
    })
}

/// Ends the handle. Once no thread waits on it, the request leaves the queue, and gives back a
/// tensor that was not collected.
#[unsafe(no_mangle)]
pub extern "C" fn tw_request_free(request: tw_request) -> tw_status {
    request.free(drop)
}
