//! Views made from other views, and what can be asked of any view.

use std::ffi::{c_char, c_void};

use super::args::{self, Growable, Out, OutStruct};
use super::dlpack::tw_dtype;
use super::guard::{Outcome, ensure, guard};
use super::handle::{HANDLES_MAX, Handle, tw_peer, tw_view};
use super::status::{TW_BLOCKS_MAX, tw_status};
use crate::View;

/// As the length of a raw view: up to the end.
pub const TW_TO_END: u64 = u64::MAX;
/// As the source offset of a raw view: the whole offer, whose size must equal the view's.
pub const TW_WHOLE_SOURCE: u64 = u64::MAX;

/// What a view looks like to the other side.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_view_info {
    pub struct_size: usize,
    pub dtype: tw_dtype,
    /// 1 if it can be fetched into.
    pub writable: u32,
    pub ndim: usize,
    /// Lasts until the view is freed.
    pub shape: *const i64,
    pub len_bytes: u64,
}

// SAFETY: integers and a pointer, with the size first and the 4-byte fields in a pair.
unsafe impl Growable for tw_view_info {}

/// # Safety
/// `out_view` follows the header's rules.
unsafe fn derive(out_view: *mut tw_view, make: impl FnOnce() -> Outcome<View>) -> tw_status {
    // SAFETY: by this function's contract.
    guard(|| unsafe { Out::new(out_view, "out_view") }?.insert(make()?))
}

/// # Safety
/// `first` follows the header's rules for an array of `count` entries.
pub(super) unsafe fn views(first: *const tw_view, count: usize, name: &str) -> Outcome<Vec<View>> {
    // SAFETY: by this function's contract.
    tw_view::get_all(unsafe { args::array(first, count, HANDLES_MAX, name) }?, name)
}

/// Pairs a verb's two arrays.
///
/// # Safety
/// Both follow the header's rules for `count` entries, while the result is used.
pub(super) unsafe fn batch<'a>(
    keys: *const *const c_char,
    handles: *const tw_view,
    count: usize,
) -> Outcome<impl Iterator<Item = (&'a str, View)>> {
    // SAFETY: by this function's contract.
    let (keys, views) = unsafe { (args::keys(keys, count)?, views(handles, count, "views")?) };
    Ok(keys.into_iter().zip(views))
}

/// Joins layers of one dtype and shape into a view of shape `[count, ...]`.
///
/// This and the six functions after it give a new view, to be freed with `tw_view_free`. It does
/// not depend on the handles that it was made from.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_stack(
    layers: *const tw_view,
    count: usize,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    unsafe { derive(out_view, || Ok(View::stack(&views(layers, count, "layers")?)?)) }
}

/// `tw_view_stack`, prepared for the peer's transports. Do it once for a paged cache; each
/// `tw_view_blocks` of the result then costs only its ids.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_register(
    peer: tw_peer,
    layers: *const tw_view,
    count: usize,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    unsafe { derive(out_view, || Ok(peer.get()?.register(&views(layers, count, "layers")?)?)) }
}

/// A raw view of the bytes of each part in turn. The parts may differ in size, dtype and strides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_concat(
    parts: *const tw_view,
    count: usize,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    unsafe { derive(out_view, || Ok(View::concat(&views(parts, count, "parts")?)?)) }
}

/// Entry `index` of the leading dimension, which is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_layer(view: tw_view, index: u64, out_view: *mut tw_view) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { derive(out_view, || Ok(view.get()?.layer(index)?)) }
}

/// The entries `ids` of dimension `axis`, in that order; the dimension's size becomes `count`. In a
/// stacked or registered view the layers are axis 0, so a layer's own axis 0 is axis 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_blocks(
    view: tw_view,
    ids: *const i64,
    count: usize,
    axis: usize,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    unsafe {
        derive(out_view, || {
            let ids = args::array(ids, count, TW_BLOCKS_MAX, "ids")?;
            Ok(view.get()?.blocks(ids, axis)?)
        })
    }
}

/// Places the view at `origin` inside a tensor of shape `of`. Both have `ndim` entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_shard(
    view: tw_view,
    origin: *const i64,
    of: *const i64,
    ndim: usize,
    out_view: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover all three pointers.
    unsafe {
        derive(out_view, || {
            let origin = args::extents(origin, ndim, "origin")?;
            Ok(view.get()?.shard(origin, args::extents(of, ndim, "of")?)?)
        })
    }
}

/// `len_bytes` (or `TW_TO_END`) of the view's elements in row-major order, from `offset_bytes` on.
/// It matches any dtype and shape. A fetch into it reads the offer from `source_offset_bytes` on;
/// pass `TW_WHOLE_SOURCE` for the whole offer, and in a view that you will offer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_raw(
    view: tw_view,
    offset_bytes: u64,
    len_bytes: u64,
    source_offset_bytes: u64,
    out_view: *mut tw_view,
) -> tw_status {
    let length = (len_bytes != TW_TO_END).then_some(len_bytes);
    let source_offset = (source_offset_bytes != TW_WHOLE_SOURCE).then_some(source_offset_bytes);
    // SAFETY: the header's rules cover the pointer.
    unsafe { derive(out_view, || Ok(view.get()?.raw(offset_bytes, length, source_offset)?)) }
}

/// Gives the view's dtype, shape and size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_describe(view: tw_view, out_info: *mut tw_view_info) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_info, "out_info") }?;
        let view = view.get()?;
        out.put(tw_view_info {
            struct_size: 0,
            dtype: view.dtype().into(),
            writable: view.is_writable().into(),
            ndim: view.shape().len(),
            // Clones share the shape, so this points into the table's view.
            shape: view.shape().as_ptr().cast(),
            len_bytes: view.len_bytes(),
        })
    })
}

/// Gives the view's place in the whole tensor, which is all of it unless the view is a shard. `ndim` is
/// the view's, and the length of both arrays. `*out_raw` is 1 for raw bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_place(
    view: tw_view,
    ndim: usize,
    out_origin: *mut i64,
    out_of: *mut i64,
    out_raw: *mut u32,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointers.
        let (origin, of, raw) = unsafe {
            let origin = Out::array(out_origin, ndim, "out_origin")?;
            (origin, Out::array(out_of, ndim, "out_of")?, Out::new(out_raw, "out_raw")?)
        };
        let view = view.get()?;
        let actual = view.shape().len();
        ensure!(ndim == actual, TW_INVALID_ARGUMENT, "ndim is {ndim}, but the view has {actual}");
        origin.put_all(view.origin().into_iter().map(u64::cast_signed))?;
        of.put_all(view.whole_shape().into_iter().map(u64::cast_signed))?;
        raw.put(view.is_raw().into())
    })
}

fn sized(view: tw_view, len_bytes: usize) -> Outcome<View> {
    let view = view.get()?;
    let (given, actual) = (len_bytes as u64, view.len_bytes());
    ensure!(given == actual, TW_INVALID_ARGUMENT, "the buffer has {given} bytes, but the view has {actual}");
    Ok(view)
}

/// Copies the view's elements out, in row-major order. `out_bytes` must have the view's size and
/// lie outside it. No fetch may be writing the memory meanwhile. Device memory waits for its stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_copy_to(
    view: tw_view,
    len_bytes: usize,
    out_bytes: *mut c_void,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::array(out_bytes.cast::<u8>(), len_bytes, "out_bytes") }?;
        let view = sized(view, len_bytes)?;
        // SAFETY: the output has the view's size, and by this function's contract lies outside it.
        Ok(unsafe { view.copy_to(out.into_pointer()) }?)
    })
}

/// Fills a writable view from row-major `bytes`, which must have its size and lie outside it. No
/// offer or op may be using the memory meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_copy_from(
    view: tw_view,
    bytes: *const c_void,
    len_bytes: usize,
) -> tw_status {
    guard(|| {
        let view = sized(view, len_bytes)?;
        // SAFETY: the header's rules cover the pointer.
        let bytes = unsafe { args::array(bytes.cast::<u8>(), len_bytes, usize::MAX, "bytes") }?;
        Ok(view.copy_from(bytes)?)
    })
}

/// Ends the handle. Offers, ops and other views that use the view are not affected, so it may be
/// freed as soon as a verb has returned.
#[unsafe(no_mangle)]
pub extern "C" fn tw_view_free(view: tw_view) -> tw_status {
    view.free(drop)
}

/// `tw_view_free` for `count` views. It frees all that it can, and reports the first that it
/// cannot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_free_many(views: *const tw_view, count: usize) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let views = unsafe { args::array(views, count, HANDLES_MAX, "views") }?;
        let mut outcome = Ok(());
        for (index, view) in views.iter().enumerate() {
            if let (Err(failure), Ok(())) = (view.remove(), &outcome) {
                outcome = Err(failure.in_entry("views", index));
            }
        }
        outcome
    })
}
