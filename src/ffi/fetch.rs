//! The reader's verbs: fetch, get and skip.

use std::ffi::c_char;

use super::args::{self, Growable, Out};
use super::guard::{Failure, Outcome, guard};
use super::handle::{Handle, tw_op, tw_peer, tw_tensor, tw_view};
use super::op::{finish, give_op, give_receipt, run_for_tensors};
use super::receipt::tw_receipt;
use super::status::tw_status;
use super::{device, view};
use crate::peer::Started;
use crate::{FetchOptions, Op, Peer, Result};

/// Options of fetch, get, skip and pin.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_fetch_options {
    pub struct_size: usize,
    /// How many peers fetch or skip a sent key; all of them must say the same. Default: 1.
    pub readers: u32,
    /// Not 0: fetch and get offer each key as a replica once it has landed, until it is withdrawn.
    pub relay: u32,
    /// Where get allocates: "cpu", the default, "cuda:N" or "npu:N".
    pub device: *const c_char,
    /// Not NULL: the `tw_peer_contact` of the one peer to ask, and to wait at, in place of the directory.
    pub source: *const c_char,
}

// SAFETY: integers and pointers, with the size first and the 4-byte fields in a pair.
unsafe impl Growable for tw_fetch_options {}

// The private `unsafe` functions of this module take their pointers under the header's rules.

unsafe fn fetch_options(
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
) -> Outcome<FetchOptions> {
    // SAFETY: the header's rules cover the pointer.
    let given = unsafe { args::options(options) }?;
    Ok(FetchOptions {
        wait: args::duration(wait_ns, "wait_ns")?,
        version: args::version(version),
        readers: given.readers.max(1),
        relay: given.relay != 0,
        // SAFETY: the header's rules cover the string.
        device: unsafe { device::named(given.device) }?,
        // SAFETY: the header's rules cover the string.
        source: unsafe { args::optional_text(given.source, "source") }?,
    })
}

/// Starts a verb that takes keys and no views.
pub(super) unsafe fn start_read<'a>(
    verb: impl FnOnce(&Peer, Vec<&'a str>, &FetchOptions) -> Result<Op>,
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
) -> Outcome<Op> {
    // SAFETY: the header's rules cover both pointers.
    unsafe {
        let options = fetch_options(version, wait_ns, options)?;
        Ok(verb(&*peer.get()?, args::keys(keys, count)?, &options)?)
    }
}

/// Fills the views, waiting up to `wait_ns` for offers that cover them; a key that is still missing
/// then is `TW_NOT_FOUND`. `version` may be `TW_NEWEST`. Blocks until every key has ended, and
/// nothing writes the memory afterwards. Each byte of a key that fails is its old one, an offered
/// one, or zero; `TW_NOT_FOUND` leaves them all as they were. No two views may share a byte.
/// `out_receipt` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_fetch(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_receipt(out_receipt, || {
            let options = fetch_options(version, wait_ns, options)?;
            let (keys, views) = (args::keys(keys, count)?, view::views(views, count, "views")?);
            match peer.get()?.fetch_for_waiter(&keys, views.into(), &options)? {
                Started::Ended(fetched) => Ok(tw_receipt::from(fetched)),
                Started::Running(op) => finish(op).map(Into::into),
            }
        })
    }
}

/// Fetches one key if that takes no message and no wait, and gives its version and size. That is so
/// for a whole key of up to 64 KiB in host memory, published or put on the leader's machine by a peer
/// that this one has read before. `TW_PENDING` says nothing about the key, and leaves the view
/// as it was. It is for callers that must not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_try_fetch(
    peer: tw_peer,
    key: *const c_char,
    view: tw_view,
    version: u64,
    out_version: *mut u64,
    out_len_bytes: *mut u64,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointers.
        let (key, out_version, out_len_bytes) = unsafe {
            let key = args::text(key, "key")?;
            (key, Out::new(out_version, "out_version")?, Out::new(out_len_bytes, "out_len_bytes")?)
        };
        let view = view.get()?;
        let found = peer.get()?.try_fetch(key, &view, args::version(version))?;
        out_version.put(found.ok_or(Failure::pending(c"this key takes a fetch"))?)?;
        out_len_bytes.put(view.len_bytes())
    })
}

/// Starts `tw_peer_fetch`. Keep a key's memory valid, and leave it alone, until that key has ended.
/// Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_fetch_async(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            let options = fetch_options(version, wait_ns, options)?;
            let batch = view::batch(keys, views, count)?;
            Ok(peer.get()?.fetch_async(batch, &options)?)
        })
    }
}

/// `tw_peer_fetch` into new tensors, one for each key; a raw offer comes as 1-D uint8. Free each
/// with `tw_tensor_free`. If any key fails, none is returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_get(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
    out_tensors: *mut tw_tensor,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        run_for_tensors(out_tensors, count, || {
            start_read(Peer::get_async, peer, keys, count, version, wait_ns, options)
        })
    }
}

/// Starts `tw_peer_get`; `tw_op_tensor` gives the results. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_get_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || start_read(Peer::get_async, peer, keys, count, version, wait_ns, options)) }
}

/// Counts as a reader of sent keys without reading them, also if they only arrive within `wait_ns`.
/// Blocks until that is recorded, not for the whole wait. Harmless on a key already read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_skip(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    let start = || unsafe { start_read(Peer::skip_async, peer, keys, count, version, wait_ns, options) };
    guard(|| finish(start()?).map(drop))
}

/// Starts `tw_peer_skip`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_skip_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || start_read(Peer::skip_async, peer, keys, count, version, wait_ns, options)) }
}
