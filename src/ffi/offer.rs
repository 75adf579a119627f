//! The verbs that begin and end offers: publish, send, withdraw and delete.

use std::ffi::{c_char, c_void};

use super::args::{self, Growable};
use super::guard::{Outcome, guard};
use super::handle::{Handle, tw_op, tw_peer, tw_view};
use super::op::{finish, give_op};
use super::status::{TW_META_BYTES_MAX, tw_status};
use super::view;
use crate::{OfferOptions, Op};

/// Options of publish and send.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_offer_options {
    pub struct_size: usize,
    /// Not 0: a promise that any other offer of this key and version holds equal bytes.
    pub replica: u64,
    /// Up to `TW_META_BYTES_MAX` bytes that `tw_stat` returns.
    pub meta: *const c_void,
    pub meta_len_bytes: usize,
    /// Not 0: the directory does not hear of the offers. Only readers that name this peer as their
    /// `source` find them, they need no leader, and `tw_peer_delete` does not reach them.
    pub unlisted: u64,
}

// SAFETY: 8-byte integers and a pointer, with the size first.
unsafe impl Growable for tw_offer_options {}

// The private `unsafe` functions of this module take their pointers under the header's rules.

unsafe fn offer_options(version: u64, options: *const tw_offer_options) -> Outcome<OfferOptions> {
    // SAFETY: the header's rules cover the pointer.
    let given = unsafe { args::options(options) }?;
    // SAFETY: the header's rules cover the pointer in the options.
    let meta = unsafe { args::array(given.meta.cast(), given.meta_len_bytes, TW_META_BYTES_MAX, "meta") }?;
    Ok(OfferOptions {
        version,
        replica: given.replica != 0,
        meta: meta.to_vec(),
        listed: given.unlisted == 0,
    })
}

unsafe fn publish(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    options: *const tw_offer_options,
) -> Outcome<Op> {
    // SAFETY: the header's rules cover all three pointers.
    let (batch, options) = unsafe { (view::batch(keys, views, count)?, offer_options(version, options)?) };
    Ok(peer.get()?.publish_async(batch, &options)?)
}

unsafe fn withdraw(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    grace_ns: i64,
) -> Outcome<Op> {
    // SAFETY: the header's rules cover the pointer.
    let keys = unsafe { args::keys(keys, count) }?;
    let (version, grace) = (args::version(version), args::duration(grace_ns, "grace_ns")?);
    Ok(peer.get()?.withdraw_async(keys, version, grace)?)
}

unsafe fn delete(peer: tw_peer, keys: *const *const c_char, count: usize, version: u64) -> Outcome<Op> {
    // SAFETY: the header's rules cover the pointer.
    let keys = unsafe { args::keys(keys, count) }?;
    Ok(peer.get()?.delete_async(keys, args::version(version))?)
}

/// Offers the views by reference, and blocks until readers can find them. Keep the memory valid
/// and unchanged until the keys are withdrawn or the peer is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_publish(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    options: *const tw_offer_options,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    guard(|| finish(unsafe { publish(peer, keys, views, count, version, options) }?).map(drop))
}

/// Starts `tw_peer_publish`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_publish_async(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    options: *const tw_offer_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || publish(peer, keys, views, count, version, options)) }
}

/// Offers the views for one hand-off, and never blocks. A key succeeds once its readers have
/// fetched or skipped it, and is `TW_TIMEOUT` after `ttl_ns`. Keep its memory valid and unchanged
/// until it has ended. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_send(
    peer: tw_peer,
    keys: *const *const c_char,
    views: *const tw_view,
    count: usize,
    version: u64,
    ttl_ns: i64,
    options: *const tw_offer_options,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            let batch = view::batch(keys, views, count)?;
            let options = offer_options(version, options)?;
            let ttl = args::duration(ttl_ns, "ttl_ns")?;
            Ok(peer.get()?.send(batch, ttl, &options)?)
        })
    }
}

/// Ends this peer's offers of the keys, of one version or `TW_ALL_VERSIONS`. Blocks while readers
/// in flight finish, for at most `grace_ns`, and then revokes. Afterwards the memory is yours
/// again. A key that is not offered is no error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_withdraw(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    grace_ns: i64,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| finish(unsafe { withdraw(peer, keys, count, version, grace_ns) }?).map(drop))
}

/// Starts `tw_peer_withdraw`; cancelling cuts the grace short. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_withdraw_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    grace_ns: i64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || withdraw(peer, keys, count, version, grace_ns)) }
}

/// Removes the keys from every source, of one version or `TW_ALL_VERSIONS`. Blocks until each
/// source has confirmed or its lease has ended. A missing key is no error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_delete(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| finish(unsafe { delete(peer, keys, count, version) }?).map(drop))
}

/// Starts `tw_peer_delete`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_delete_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || delete(peer, keys, count, version)) }
}
