//! Memory that the library allocates, and its export through DLPack.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use super::args::{self, Growable, Out};
use super::device;
use super::dlpack::{
    DLPACK_MAJOR, DLPACK_MINOR, TW_DLPACK_READ_ONLY, tw_dlmanaged, tw_dlmanaged_versioned, tw_dltensor,
    tw_dtype,
};
use super::guard::{Failure, guard};
use super::handle::{Handle, tw_tensor, tw_view};
use super::status::tw_status;
use crate::Tensor;
use crate::os::fork;

/// Options of `tw_tensor_empty`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_tensor_options {
    pub struct_size: usize,
    /// "cpu", the default, "cuda:N" or "npu:N".
    pub device: *const c_char,
}

// SAFETY: an 8-byte integer and a pointer, with the size first.
unsafe impl Growable for tw_tensor_options {}

/// A tensor and the arrays that its `tw_dltensor` points to.
pub(super) struct TensorEntry {
    tensor: Tensor,
    strides: Vec<i64>,
    fork_generation: u32,
}

impl TensorEntry {
    pub(super) fn new(tensor: Tensor) -> Arc<Self> {
        let mut strides = vec![0; tensor.shape().len()];
        let mut stride = 1_i64;
        for (slot, &extent) in strides.iter_mut().zip(tensor.shape()).rev() {
            *slot = stride;
            // Only a tensor with no elements can saturate.
            stride = stride.saturating_mul(extent.max(1) as i64);
        }
        Arc::new(Self { tensor, strides, fork_generation: fork::generation() })
    }

    fn describe(&self) -> tw_dltensor {
        tw_dltensor {
            data: self.tensor.as_ptr().cast(),
            device: self.tensor.device().into(),
            ndim: self.strides.len() as i32,
            dtype: self.tensor.dtype().into(),
            shape: self.tensor.shape().as_ptr().cast(),
            strides: self.strides.as_ptr(),
            byte_offset: 0,
        }
    }
}

fn into_context(entry: Arc<TensorEntry>) -> *mut c_void {
    Arc::into_raw(entry).cast_mut().cast()
}

/// # Safety
/// `context` comes from `into_context`, and is not used again.
unsafe fn release(context: *mut c_void) {
    // SAFETY: by this function's contract.
    let entry = unsafe { Arc::from_raw(context.cast::<TensorEntry>()) };
    if entry.fork_generation == fork::generation() {
        guard(|| {
            drop(entry);
            Ok(())
        });
    } else {
        // The memory is the parent's, and so are the allocator's locks.
        std::mem::forget(entry);
    }
}

unsafe extern "C" fn delete(managed: *mut tw_dlmanaged) {
    if !managed.is_null() {
        // SAFETY: DLPack's consumer passes the box of `tw_tensor_export`, once.
        unsafe { release(Box::from_raw(managed).manager_ctx) }
    }
}

unsafe extern "C" fn delete_versioned(managed: *mut tw_dlmanaged_versioned) {
    if !managed.is_null() {
        // SAFETY: DLPack's consumer passes the box of `tw_tensor_export_versioned`, once.
        unsafe { release(Box::from_raw(managed).manager_ctx) }
    }
}

/// Allocates a row-major tensor that readers on this machine map, which is the fastest path. It is
/// 64-byte aligned and its contents are unspecified. Needs no peer. Free it with `tw_tensor_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_empty(
    dtype: tw_dtype,
    shape: *const i64,
    ndim: usize,
    options: *const tw_tensor_options,
    out_tensor: *mut tw_tensor,
) -> tw_status {
    // SAFETY: the header's rules cover all three pointers, and the string in the options.
    guard(|| unsafe {
        let shape = args::extents(shape, ndim, "shape")?;
        let device = device::named(args::options(options)?.device)?;
        let out = Out::new(out_tensor, "out_tensor")?;
        out.insert(TensorEntry::new(Tensor::empty_on(device, dtype.try_into()?, shape)?))
    })
}

/// Gives the tensor's address, dtype, shape and strides. The pointers last until it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_describe(tensor: tw_tensor, out_dltensor: *mut tw_dltensor) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_dltensor, "out_dltensor") }?.put(tensor.get()?.describe()))
}

/// Gives 0 for a value that is pinned in the store, else 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_is_writable(tensor: tw_tensor, out_writable: *mut u8) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_writable, "out_writable") }?;
        out.put(tensor.get()?.tensor.is_writable().into())
    })
}

/// A writable twin of a pinned value, which keeps it pinned. A write to the twin changes neither the
/// stored value nor any other tensor, and above 64 KiB only the pages that are written are copied.
/// Any other tensor is `TW_INVALID_ARGUMENT`. Free the twin with `tw_tensor_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_copy_on_write(tensor: tw_tensor, out_tensor: *mut tw_tensor) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_tensor, "out_tensor") }?;
        out.insert(TensorEntry::new(tensor.get()?.tensor.copy_on_write()?))
    })
}

/// A view of the whole tensor, writable if that is, which keeps the memory alive. Free it with
/// `tw_view_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_view(tensor: tw_tensor, out_view: *mut tw_view) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_view, "out_view") }?.insert(tensor.get()?.tensor.view()))
}

/// Shares the tensor as a `DLManagedTensor`, which keeps the memory alive until you call its
/// `deleter`: once, from any thread, also while the process exits or in a forked child. A
/// read-only tensor is `TW_UNSUPPORTED`, because this struct cannot say so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_export(
    tensor: tw_tensor,
    out_managed: *mut *mut tw_dlmanaged,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_managed, "out_managed") }?;
        let entry = tensor.get()?;
        if !entry.tensor.is_writable() {
            return Err(Failure::unsupported(
                "the tensor is read-only, which only a versioned DLPack export can say",
            ));
        }
        out.put(Box::into_raw(Box::new(tw_dlmanaged {
            dl_tensor: entry.describe(),
            manager_ctx: into_context(entry),
            deleter: Some(delete),
        })))
    })
}

/// As `tw_tensor_export`, for a `DLManagedTensorVersioned`. A pinned value has the flag
/// `TW_DLPACK_READ_ONLY`. PyTorch ignores that, so what is exported is its `tw_tensor_copy_on_write`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_tensor_export_versioned(
    tensor: tw_tensor,
    out_managed: *mut *mut tw_dlmanaged_versioned,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_managed, "out_managed") }?;
        let (entry, flags) = match tensor.get()? {
            entry if entry.tensor.is_writable() => (entry, 0),
            pin => (TensorEntry::new(pin.tensor.copy_on_write()?), TW_DLPACK_READ_ONLY),
        };
        out.put(Box::into_raw(Box::new(tw_dlmanaged_versioned {
            version_major: DLPACK_MAJOR,
            version_minor: DLPACK_MINOR,
            flags,
            dl_tensor: entry.describe(),
            manager_ctx: into_context(entry),
            deleter: Some(delete_versioned),
        })))
    })
}

/// Ends the handle. The memory goes, or returns to its pool or store, once no
/// view, offer, op or export uses it.
#[unsafe(no_mangle)]
pub extern "C" fn tw_tensor_free(tensor: tw_tensor) -> tw_status {
    tensor.free(drop)
}
