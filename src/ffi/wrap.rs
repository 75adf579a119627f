//! Views of the caller's memory, and the tags that report when the library has let go of it.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::args::{self, Growable, Out};
use super::device;
use super::dlpack::{
    DLPACK_MAJOR, TW_DLPACK_IS_COPIED, TW_DLPACK_READ_ONLY, tw_dlmanaged_versioned, tw_dltensor, tw_dtype,
};
use super::guard::{Failure, Outcome, ensure, guard};
use super::handle::{HANDLES_MAX, Handle, tw_queue, tw_view};
use super::status::{TW_BLOCKS_MAX, TW_DIMS_MAX, tw_status};
use crate::{DType, Device, Owner, Queue, View, os};

/// Options of `tw_view_from_*`.
///
/// The memory under a view must stay valid while an offer or an op uses it. To be told when that is
/// over, give the view a release tag. The tag arrives in `release_queue` once the view and all
/// views made from it are freed, and no offer or op uses any of them. A call that fails releases no
/// tag.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_view_options {
    pub struct_size: usize,
    /// Not 0: the views can be offered, but not fetched into.
    pub read_only: u64,
    /// Where release tags arrive.
    pub release_queue: tw_queue,
    /// Not 0: one tag for all views of the call, released after the last of them.
    pub release_tag: u64,
    /// Not NULL: a tag for each view of the call. A view whose entry is 0 gets `release_tag`.
    pub release_tags: *const u64,
    /// For `tw_view_from_pointer` and `tw_view_from_spans`: "cpu", the default, "cuda:N" or "npu:N".
    pub device: *const c_char,
}

// SAFETY: 8-byte integers and pointers, with the size first.
unsafe impl Growable for tw_view_options {}

/// Where the tags of one call go.
struct Releases {
    queue: Queue,
    /// Set once the call has succeeded.
    armed: AtomicBool,
}

/// The `Owner` of tagged memory.
struct Release {
    releases: Arc<Releases>,
    tag: u64,
}

impl Drop for Release {
    fn drop(&mut self) {
        if self.releases.armed.load(Ordering::Acquire) {
            self.releases.queue.push(self.tag);
        }
    }
}

/// The options of one call, checked.
struct ViewParams<'a> {
    device: Device,
    writable: bool,
    releases: Option<Arc<Releases>>,
    shared_owner: Option<Owner>,
    tags: &'a [u64],
}

impl ViewParams<'_> {
    /// # Safety
    /// `options` follows the header's rules for a call that makes `count` views.
    unsafe fn read(options: *const tw_view_options, count: usize) -> Outcome<Self> {
        // SAFETY: by this function's contract.
        let given = unsafe { args::options(options) }?;
        // SAFETY: by this function's contract.
        let device = unsafe { device::named(given.device) }?;
        // SAFETY: by this function's contract.
        let tags = unsafe { args::optional_array(given.release_tags, count, HANDLES_MAX, "release_tags") }?;
        let (writable, tags) = (given.read_only == 0, tags.unwrap_or_default());
        let mut params = Self { device, writable, releases: None, shared_owner: None, tags };
        if given.release_tag != 0 || !params.tags.is_empty() {
            let queue = given.release_queue.get()?;
            params.releases = Some(Arc::new(Releases { queue, armed: AtomicBool::new(false) }));
            params.shared_owner = params.owner_with(given.release_tag);
        }
        Ok(params)
    }

    fn owner_with(&self, tag: u64) -> Option<Owner> {
        let releases = self.releases.as_ref().filter(|_| tag != 0)?.clone();
        Some(Arc::new(Release { releases, tag }))
    }

    fn owner(&self, index: usize) -> Option<Owner> {
        let own = self.tags.get(index).and_then(|&tag| self.owner_with(tag));
        own.or_else(|| self.shared_owner.clone())
    }

    /// Gives the views to the caller, who is owed their tags from here on.
    fn finish(self, views: Vec<View>, out: Out<tw_view>) -> Outcome {
        let handles = tw_view::insert_all(views)?;
        if let Some(releases) = &self.releases {
            releases.armed.store(true, Ordering::Release);
        }
        out.put_all(handles)
    }
}

/// # Safety
/// `tensor` follows the header's rules, and its memory those of `tw_view_options`.
pub(super) unsafe fn wrap(tensor: &tw_dltensor, writable: bool, owner: Option<Owner>) -> Outcome<View> {
    let device = Device::of_dlpack(tensor.device)?;
    let dtype = DType::try_from(tensor.dtype)?;
    ensure!(tensor.ndim >= 0, TW_INVALID_ARGUMENT, "ndim is negative: {}", tensor.ndim);
    let ndim = tensor.ndim as usize;
    // SAFETY: by this function's contract.
    let shape = unsafe { args::extents(tensor.shape, ndim, "shape") }?;
    // SAFETY: by this function's contract.
    let strides = unsafe { args::optional_array(tensor.strides, ndim, TW_DIMS_MAX, "strides") }?;
    let strides = strides.map(|strides| in_bytes(strides, dtype)).transpose()?;
    let address = first_element(tensor)?;
    // SAFETY: by this function's contract.
    Ok(unsafe { View::from_device(device, address, dtype, shape, strides.as_deref(), writable, owner) }?)
}

fn in_bytes(strides: &[i64], dtype: DType) -> Outcome<SmallVec<[i64; TW_DIMS_MAX]>> {
    let scale = |stride: &i64| stride.checked_mul(dtype.size_bytes() as i64);
    let scaled: Option<_> = strides.iter().map(scale).collect();
    scaled.ok_or_else(|| Failure::invalid(format!("strides {strides:?} of {dtype} overflow")))
}

fn first_element(tensor: &tw_dltensor) -> Outcome<u64> {
    let offset = if tensor.data.is_null() { 0 } else { tensor.byte_offset };
    let address = (tensor.data.expose_provenance() as u64).checked_add(offset);
    address.ok_or_else(|| Failure::invalid(format!("byte_offset {offset} overflows")))
}

/// A view of memory whose first element is at `data`. `strides_bytes` has `ndim` entries,
/// which may be zero or negative; NULL means row-major. No element is copied: see `tw_view_options`
/// for how long the memory must live. An address that is not of the options' device is
/// `TW_INVALID_ARGUMENT`. Free the view with `tw_view_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_from_pointer(
    data: *mut c_void,
    dtype: tw_dtype,
    shape: *const i64,
    strides_bytes: *const i64,
    ndim: usize,
    options: *const tw_view_options,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and those of `tw_view_options` the memory.
    guard(|| unsafe {
        let out = Out::new(out_view, "out_view")?;
        let params = ViewParams::read(options, 1)?;
        let shape = args::extents(shape, ndim, "shape")?;
        let strides = args::optional_array(strides_bytes, ndim, TW_DIMS_MAX, "strides_bytes")?;
        let (address, dtype) = (data.expose_provenance() as u64, dtype.try_into()?);
        let ViewParams { device, writable, .. } = params;
        let view = View::from_device(device, address, dtype, shape, strides, writable, params.owner(0))?;
        params.finish(vec![view], out)
    })
}

/// One raw view of `count` spans of memory in turn: `sizes_bytes[i]` bytes at `addresses[i]`.
/// Otherwise as `tw_view_from_pointer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_from_spans(
    addresses: *const *mut c_void,
    sizes_bytes: *const u64,
    count: usize,
    options: *const tw_view_options,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and those of `tw_view_options` the memory.
    guard(|| unsafe {
        let out = Out::new(out_view, "out_view")?;
        let params = ViewParams::read(options, 1)?;
        let addresses = args::array(addresses, count, TW_BLOCKS_MAX, "addresses")?;
        let sizes = args::array(sizes_bytes, count, TW_BLOCKS_MAX, "sizes_bytes")?;
        let (ViewParams { device, writable, .. }, owner) = (&params, params.owner(0));
        let span = |data: *mut c_void, len_bytes| {
            let address = data.expose_provenance() as u64;
            View::from_device(*device, address, DType::U8, &[len_bytes], None, *writable, owner.clone())
        };
        let mut parts = args::each(addresses, "addresses", |index, &data| Ok(span(data, sizes[index])?))?;
        if parts.is_empty() {
            // Something must hold the release tag.
            parts.push(span(std::ptr::null_mut(), 0)?);
        }
        params.finish(vec![View::concat(&parts)?], out)
    })
}

/// As `tw_view_from_pointer`, from DLPack's description. That also names the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_from_dltensor(
    tensor: *const tw_dltensor,
    options: *const tw_view_options,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and those of `tw_view_options` the memory.
    guard(|| unsafe {
        let out = Out::new(out_view, "out_view")?;
        let params = ViewParams::read(options, 1)?;
        let tensor = args::reference(tensor, "tensor")?;
        let view = wrap(tensor, params.writable, params.owner(0))?;
        params.finish(vec![view], out)
    })
}

/// `tw_view_from_dltensor` for `count` tensors at once. It makes all the views or none;
/// `tw_last_error_index` tells which tensor was refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_from_dltensors(
    tensors: *const *const tw_dltensor,
    count: usize,
    options: *const tw_view_options,
    out_views: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and those of `tw_view_options` the memory.
    guard(|| unsafe {
        let out = Out::array(out_views, count, "out_views")?;
        let params = ViewParams::read(options, count)?;
        let tensors = args::array(tensors, count, HANDLES_MAX, "tensors")?;
        let views = args::each(tensors, "tensors", |index, &tensor| {
            let tensor = args::reference(tensor, "the tensor")?;
            wrap(tensor, params.writable, params.owner(index))
        })?;
        params.finish(views, out)
    })
}

/// As `tw_view_from_dltensors`; a tensor flagged `TW_DLPACK_READ_ONLY` gives a read-only view. So does
/// one flagged `TW_DLPACK_IS_COPIED`, since a fetch into it would not reach the original. The tensors
/// stay yours: their deleters are never called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_from_versioned(
    tensors: *const *const tw_dlmanaged_versioned,
    count: usize,
    options: *const tw_view_options,
    out_views: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and those of `tw_view_options` the memory.
    // Every DLPack version starts with its major number, and the rest is read only for the known
    // one.
    guard(|| unsafe {
        let out = Out::array(out_views, count, "out_views")?;
        let params = ViewParams::read(options, count)?;
        let tensors = args::array(tensors, count, HANDLES_MAX, "tensors")?;
        let views = args::each(tensors, "tensors", |index, &managed| {
            let major = *args::reference(managed.cast::<u32>(), "the tensor")?;
            let is_known = major == DLPACK_MAJOR;
            ensure!(is_known, TW_UNSUPPORTED, "DLPack {major} is not supported; only {DLPACK_MAJOR} is");
            let managed = args::reference(managed, "the tensor")?;
            let writable =
                params.writable && managed.flags & (TW_DLPACK_READ_ONLY | TW_DLPACK_IS_COPIED) == 0;
            wrap(&managed.dl_tensor, writable, params.owner(index))
        })?;
        params.finish(views, out)
    })
}

/// `TW_INVALID_ARGUMENT` if a write to one of these host addresses would fault; `tw_last_error_index`
/// tells which. NULL is skipped. It is for bindings whose framework calls all memory writable, as
/// PyTorch does a read-only file. It changes no byte, and costs a system call for each page.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_check_writable(addresses: *const *mut c_void, count: usize) -> tw_status {
    const PAGE_BYTES: usize = 4096;
    guard(|| {
        // SAFETY: the header's rules cover the array, and only the kernel follows its entries.
        let addresses = unsafe { args::array(addresses, count, HANDLES_MAX, "addresses") }?;
        let last_page = Cell::new(usize::MAX);
        let check = |_, address: &*mut c_void| {
            let page = address.addr() / PAGE_BYTES;
            if address.is_null() || last_page.replace(page) == page || os::is_writable(address.addr()) {
                return Ok(());
            }
            Err(Failure::invalid("the memory is read-only, or is not mapped"))
        };
        args::each(addresses, "addresses", check).map(drop)
    })
}
