//! The verbs that ask the directory: exists, stat, list and nodes.

use std::ffi::c_char;

use super::args::{self, Out};
use super::guard::{Outcome, guard};
use super::handle::{Handle, tw_op, tw_peer};
use super::op::{ended, finish, give_op};
use super::status::tw_status;
use crate::Op;

// The private `unsafe` functions of this module take their pointers under the header's rules.

unsafe fn exists(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    hold_ns: i64,
) -> Outcome<Op> {
    // SAFETY: the header's rules cover the pointer.
    let keys = unsafe { args::keys(keys, count) }?;
    Ok(peer.get()?.exists_async(keys, args::version(version), args::duration(hold_ns, "hold_ns")?)?)
}

unsafe fn stat(peer: tw_peer, keys: *const *const c_char, count: usize, version: u64) -> Outcome<Op> {
    // SAFETY: the header's rules cover the pointer.
    let keys = unsafe { args::keys(keys, count) }?;
    Ok(peer.get()?.stat_async(keys, args::version(version))?)
}

unsafe fn list(peer: tw_peer, prefix: *const c_char) -> Outcome<Op> {
    // SAFETY: the header's rules cover the pointer.
    let prefix = unsafe { args::text(prefix, "prefix") }?;
    Ok(peer.get()?.list_async(prefix)?)
}

/// Sets `out_found[i]` to 1 if `keys[i]` is offered completely at `version` (`TW_NEWEST`: at any),
/// else to 0. Stored values that exist are not evicted for `hold_ns`. Blocks until the directory
/// has answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_exists(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    hold_ns: i64,
    out_found: *mut u8,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    guard(|| unsafe {
        let out = Out::array(out_found, count, "out_found")?;
        let receipt = finish(exists(peer, keys, count, version, hold_ns)?)?;
        out.put_all(receipt.keys.iter().map(|key| key.version.is_some().into()))
    })
}

/// Starts `tw_peer_exists`. A key exists if `tw_op_versions` gives other than `TW_NO_VERSION` for
/// it. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_exists_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    hold_ns: i64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || exists(peer, keys, count, version, hold_ns)) }
}

/// Describes the keys at `version`, or `TW_NEWEST`; a missing key is no error. Blocks, and gives an
/// ended op that holds the answers: read them with `tw_op_stat`, then call `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_stat(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || ended(stat(peer, keys, count, version)?)) }
}

/// Starts `tw_peer_stat`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_stat_async(
    peer: tw_peer,
    keys: *const *const c_char,
    count: usize,
    version: u64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || stat(peer, keys, count, version)) }
}

/// Describes the keys that start with `prefix`, sorted. Blocks, and gives an ended op that holds
/// `tw_receipt.listed_count` answers: read them with `tw_op_stat`, then call `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_list(peer: tw_peer, prefix: *const c_char, out_op: *mut tw_op) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || ended(list(peer, prefix)?)) }
}

/// Starts `tw_peer_list`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_list_async(
    peer: tw_peer,
    prefix: *const c_char,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe { give_op(out_op, || list(peer, prefix)) }
}

/// Describes the nodes. Blocks, and gives an ended op that holds `tw_receipt.node_count` answers:
/// read them with `tw_op_node`, then call `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_nodes(peer: tw_peer, out_op: *mut tw_op) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || ended(peer.get()?.nodes_async()?)) }
}

/// Starts `tw_peer_nodes`. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_nodes_async(peer: tw_peer, out_op: *mut tw_op) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(peer.get()?.nodes_async()?)) }
}
