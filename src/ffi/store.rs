//! The verbs of the store: put, create, commit and pin.

use std::ffi::{c_char, c_void};

use super::args::{self, Growable, parsed};
use super::fetch::{start_read, tw_fetch_options};
use super::guard::{Failure, Outcome};
use super::handle::{Handle, tw_op, tw_peer, tw_tensor, tw_view};
use super::op::{finish, give_op, give_receipt, run_for_tensors};
use super::receipt::tw_receipt;
use super::status::{TW_BATCH_KEYS_MAX, TW_META_BYTES_MAX, tw_status};
use super::view;
use crate::{IfExists, Op, Peer, PutOptions};

/// What put and commit do where any offer of the key and version overlaps the new value.
pub type tw_if_exists = u32;

/// Replace it atomically. Readers in flight finish on the old value, and a failure leaves it.
pub const TW_IF_EXISTS_REPLACE: tw_if_exists = 0;
/// Succeed and move nothing. The key's version in the results is `TW_NO_VERSION`.
pub const TW_IF_EXISTS_KEEP: tw_if_exists = 1;
/// Fail the key with `TW_ALREADY_EXISTS`.
pub const TW_IF_EXISTS_ERROR: tw_if_exists = 2;

/// Options of put and commit.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_put_options {
    pub struct_size: usize,
    pub if_exists: tw_if_exists,
    /// Not 0: the store may drop the values to make room, least recently used first.
    pub evictable: u32,
    /// How long a value stays once it is stored. Default: until it is deleted.
    pub ttl_ns: i64,
    /// Up to `TW_META_BYTES_MAX` bytes that `tw_stat` returns.
    pub meta: *const c_void,
    pub meta_len_bytes: usize,
    /// Selectors, as in `tw_reserve_options`. With either, the batch goes to the store of a node that
    /// matches, and is `TW_TIMEOUT` if none has joined within the wait. Default: the peer's own node.
    pub require: *const c_char,
    pub prefer: *const c_char,
    /// On how many nodes each value is stored, up to `TW_COPIES_MAX`. With fewer nodes than that within
    /// the wait, the keys are `TW_TIMEOUT`. Default: 1.
    pub copies: u64,
}

// SAFETY: integers and pointers, with the size first and the 4-byte fields in a pair.
unsafe impl Growable for tw_put_options {}

fn if_exists(code: tw_if_exists) -> Outcome<IfExists> {
    match code {
        TW_IF_EXISTS_REPLACE => Ok(IfExists::Replace),
        TW_IF_EXISTS_KEEP => Ok(IfExists::Keep),
        TW_IF_EXISTS_ERROR => Ok(IfExists::Error),
        _ => Err(Failure::invalid(format_args!("if_exists is {code}; pass one of TW_IF_EXISTS_*"))),
    }
}

// The private `unsafe` functions of this module take their pointers under the header's rules.

pub(super) unsafe fn put_options(
    version: u64,
    wait_ns: i64,
    options: *const tw_put_options,
) -> Outcome<PutOptions> {
    // SAFETY: the header's rules cover the pointer.
    let given = unsafe { args::options(options) }?;
    // SAFETY: the header's rules cover the pointer in the options.
    let meta = unsafe { args::array(given.meta.cast(), given.meta_len_bytes, TW_META_BYTES_MAX, "meta") }?;
    // SAFETY: the header's rules cover the strings in the options.
    let (require, prefer) = unsafe { (parsed(given.require, "require")?, parsed(given.prefer, "prefer")?) };
    Ok(PutOptions {
        version,
        meta: meta.to_vec(),
        if_exists: if_exists(given.if_exists)?,
        evictable: given.evictable != 0,
        ttl: args::optional_duration(given.ttl_ns, "ttl_ns")?.filter(|&ttl| ttl != crate::FOREVER),
        wait: args::duration(wait_ns, "wait_ns")?,
        require,
        prefer,
        copies: given.copies.clamp(1, u32::MAX.into()) as u32,
    })
}

unsafe fn create(
    peer: tw_peer,
    keys: *const *const c_char,
    sizes_bytes: *const u64,
    count: usize,
    wait_ns: i64,
) -> Outcome<Op> {
    // SAFETY: the header's rules cover both pointers.
    let (keys, sizes) = unsafe {
        (args::keys(keys, count)?, args::array(sizes_bytes, count, TW_BATCH_KEYS_MAX, "sizes_bytes")?)
    };
    let wait = args::duration(wait_ns, "wait_ns")?;
    Ok(peer.get()?.create_async(keys.into_iter().zip(sizes.iter().copied()), wait)?)
}

/// Copies the views into the node's store, where they outlive this peer. A full store evicts what
/// it may and waits up to `wait_ns` for room; a key that has none then is `TW_OUT_OF_MEMORY`.
/// Blocks until every key has ended, and nothing reads the memory afterwards. `out_receipt` may be
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_put(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_put_options,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_receipt(out_receipt, || {
            let options = put_options(version, wait_ns, options)?;
            finish(peer.get()?.put_async(view::batch(keys, views, count)?, &options)?)
        })
    }
}

/// Starts `tw_peer_put`. Keep a key's memory valid and unchanged until that key has ended. A
/// cancelled key may still be stored. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_put_async(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_put_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            let options = put_options(version, wait_ns, options)?;
            Ok(peer.get()?.put_async(view::batch(keys, views, count)?, &options)?)
        })
    }
}

/// Reserves a slot in the store for each size, waiting for room as `tw_peer_put` does. Slots are
/// 1-D uint8 tensors to fill in place and commit; a peer that cannot map the store gets ordinary
/// ones. The keys only name errors. Free each with `tw_tensor_free`, which gives an uncommitted
/// slot back. If any key fails, none is returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_create(
    peer: tw_peer,
    keys: *const *const c_char,
    sizes_bytes: *const u64,
    count: usize,
    wait_ns: i64,
    out_tensors: *mut tw_tensor,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { run_for_tensors(out_tensors, count, || create(peer, keys, sizes_bytes, count, wait_ns)) }
}

/// Starts `tw_peer_create`; `tw_op_tensor` gives the slots. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_create_async(
    peer: tw_peer,
    keys: *const *const c_char,
    sizes_bytes: *const u64,
    count: usize,
    wait_ns: i64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || create(peer, keys, sizes_bytes, count, wait_ns)) }
}

/// `tw_peer_put`, except that a row-major or raw view of exactly one uncommitted slot of this peer
/// is stored in the slot's room, and above 64 KiB with no copy. A later write changes only the slot's
/// tensor. Until that and its views are freed, the value is pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_commit(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_put_options,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_receipt(out_receipt, || {
            let options = put_options(version, wait_ns, options)?;
            finish(peer.get()?.commit_async(view::batch(keys, views, count)?, &options)?)
        })
    }
}

/// Starts `tw_peer_commit`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_commit_async(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_put_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            let options = put_options(version, wait_ns, options)?;
            Ok(peer.get()?.commit_async(view::batch(keys, views, count)?, &options)?)
        })
    }
}

/// `tw_peer_get`, except that a whole value in this machine's store comes in place, read-only: to
/// write it, use `tw_tensor_copy_on_write`. It stays valid and unchanged until the tensor, its views
/// and its exports are freed, even if it is replaced or deleted, or the peer is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_pin(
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
            start_read(Peer::pin_async, peer, keys, count, version, wait_ns, options)
        })
    }
}

/// Starts `tw_peer_pin`; `tw_op_tensor` gives the values. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_pin_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    wait_ns: i64,
    options: *const tw_fetch_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || start_read(Peer::pin_async, peer, keys, count, version, wait_ns, options)) }
}
