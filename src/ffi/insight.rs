//! A peer's ops in flight, and whom each waits for.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::Arc;

use super::args::{Growable, Out, OutStruct};
use super::guard::{c_string, ensure, guard};
use super::handle::{Handle, tw_op_list, tw_peer};
use super::status::tw_status;
use crate::OpInfo;

/// An op that was in flight. Its pointers last until the list is freed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_op_info {
    pub struct_size: usize,
    /// Such as "fetch", "recv" or "all_reduce".
    pub verb: *const c_char,
    /// How long it had run, to a few milliseconds.
    pub age_ns: i64,
    /// The first of its keys that had not ended, or NULL.
    pub key: *const c_char,
    /// How many of its keys had not ended.
    pub keys_left: u64,
    /// The name of its group, or NULL.
    pub group: *const c_char,
    /// The tag of a group's send or recv, or -1.
    pub tag: i64,
    /// "node", "offer", "owner", "reader", "store", "placement", "rank", "turn" or "device".
    pub waits_for: *const c_char,
    /// The ids of the peers that it waited for, where they are known.
    pub peers: *const u64,
    pub peer_count: usize,
    /// In a group, the rank of each of those peers; else NULL.
    pub ranks: *const u32,
}

// SAFETY: 8-byte integers and pointers, with the size first.
unsafe impl Growable for tw_op_info {}

/// An op, and what C is given pointers into.
pub(super) struct ListedOp {
    info: OpInfo,
    /// The verb, the key, the group and what it waits for.
    strings: [Option<CString>; 4],
    peers: Vec<u64>,
}

impl From<OpInfo> for ListedOp {
    fn from(info: OpInfo) -> Self {
        let strings =
            [Some(&*info.verb), info.key.as_deref(), info.group.as_deref(), Some(info.waits_for.name())];
        let peers = info.peers.iter().map(|peer| peer.get()).collect();
        Self { strings: strings.map(|text| text.map(c_string)), peers, info }
    }
}

/// Lists the ops in flight of the peer and its groups, oldest first. It asks no other process, and
/// may be called while other threads wait in those ops. Read the `*out_count` entries with
/// `tw_op_list_get`, then call `tw_op_list_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_ops(
    peer: tw_peer,
    out_list: *mut tw_op_list,
    out_count: *mut usize,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointers.
        let (list, count) = unsafe { (Out::new(out_list, "out_list")?, Out::new(out_count, "out_count")?) };
        let ops: Arc<[ListedOp]> = peer.get()?.ops()?.into_iter().map(ListedOp::from).collect();
        let len = ops.len();
        list.insert(ops)?;
        count.put(len)
    })
}

/// Gives entry `index` of the list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_list_get(
    list: tw_op_list,
    index: usize,
    out_info: *mut tw_op_info,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let (out, ops) = (unsafe { OutStruct::new(out_info, "out_info") }?, list.get()?);
        ensure!(index < ops.len(), TW_INVALID_ARGUMENT, "index {index} is past the list's {} ops", ops.len());
        let ListedOp { info, strings, peers } = &ops[index];
        let [verb, key, group, waits_for] =
            strings.each_ref().map(|text| text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
        out.put(tw_op_info {
            struct_size: 0,
            verb,
            age_ns: info.age.as_nanos() as i64,
            key,
            keys_left: info.keys_left,
            group,
            tag: info.tag.map_or(-1, i64::from),
            waits_for,
            peers: if peers.is_empty() { ptr::null() } else { peers.as_ptr() },
            peer_count: peers.len(),
            ranks: if info.ranks.is_empty() { ptr::null() } else { info.ranks.as_ptr() },
        })
    })
}

/// Ends the handle. The ops that it lists go on.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_list_free(list: tw_op_list) -> tw_status {
    list.free(drop)
}
