//! A group's life: joining, describing and closing. Its verbs are in `exchange`.

use std::ffi::{CString, c_char};
use std::sync::Arc;

use super::args::{self, Out};
use super::guard::{Outcome, c_string, guard};
use super::handle::{Handle, tw_group, tw_op, tw_peer};
use super::op::give_op;
use super::peer::{peer_options, tw_peer_options};
use super::status::tw_status;
use crate::{Group, Peer};

/// Ranks in a group.
pub const TW_RANKS_MAX: u32 = 1024;
const _: () = assert!(TW_RANKS_MAX == crate::limits::RANKS_MAX);

pub(super) struct GroupEntry {
    pub(super) group: Group,
    name: CString,
}

fn insert(group: Group) -> Outcome<tw_group> {
    tw_group::insert(Arc::new(GroupEntry { name: c_string(group.name()), group }))
}

/// Gives both handles or neither.
fn insert_with_peer(peer: Peer, group: Group) -> Outcome<(tw_peer, tw_group)> {
    let group = insert(group)?;
    Ok((tw_peer::insert(Arc::new(peer)).inspect_err(|_| drop(group.remove()))?, group))
}

/// Connects as `tw_peer_connect` does, and joins the other ranks of this process's job, waiting up to
/// `wait_ns` for them. The rank and size come from `tensorwire run`, `torchrun`, an `mpirun`, Slurm, Flux,
/// PALS or PMI. Without a launcher the group has one rank, and under an unknown one the call fails.
/// Free the group with
/// `tw_group_free`, and then the peer with `tw_peer_free`.
///
/// If `address` is NULL and TENSORWIRE_ADDRESS is unset, a job on several machines is
/// `TW_UNAVAILABLE`, and in a job on one machine a rank runs a node. Closing that rank's peer waits
/// up to 10 s for the others to close theirs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_from_env(
    address: *const c_char,
    wait_ns: i64,
    options: *const tw_peer_options,
    out_peer: *mut tw_peer,
    out_group: *mut tw_group,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and the strings in the options.
    guard(|| unsafe {
        let options = peer_options(address, options)?;
        let (out_peer, out_group) = (Out::new(out_peer, "out_peer")?, Out::new(out_group, "out_group")?);
        let (peer, group) = Group::from_env(&options, args::duration(wait_ns, "wait_ns")?)?;
        let (peer, group) = insert_with_peer(peer, group)?;
        out_peer.put(peer).and(out_group.put(group))
    })
}

/// Connects, and starts the join of `tw_group_from_env`. The group is usable once the op has
/// succeeded. Free all three handles, whether it does or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_from_env_async(
    address: *const c_char,
    wait_ns: i64,
    options: *const tw_peer_options,
    out_peer: *mut tw_peer,
    out_group: *mut tw_group,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers, and the strings in the options.
    unsafe {
        give_op(out_op, || {
            let (out_peer, out_group) = (Out::new(out_peer, "out_peer")?, Out::new(out_group, "out_group")?);
            let (options, wait) = (peer_options(address, options)?, args::duration(wait_ns, "wait_ns")?);
            let (peer, group, joining) = Group::from_env_async(&options, wait)?;
            let (peer, group) = insert_with_peer(peer, group)?;
            out_peer.put(peer).and(out_group.put(group)).map(|()| joining)
        })
    }
}

/// Joins the group `name` as `rank` of `size`, and blocks until all ranks have. `TW_TIMEOUT` names
/// those that are missing after `wait_ns`, a rank that is taken is `TW_ALREADY_EXISTS`, and sizes
/// that differ are `TW_MISMATCH`. A peer may be in many groups. Free it with `tw_group_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_group(
    peer: tw_peer,
    name: *const c_char,
    rank: u32,
    size: u32,
    wait_ns: i64,
    out_group: *mut tw_group,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover both pointers.
        let (name, out) = unsafe { (args::text(name, "name")?, Out::new(out_group, "out_group")?) };
        out.put(insert(peer.get()?.group(name, rank, size, args::duration(wait_ns, "wait_ns")?)?)?)
    })
}

/// Starts `tw_peer_group`. The group is usable once the op has succeeded. Free both handles,
/// whether it does or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_group_async(
    peer: tw_peer,
    name: *const c_char,
    rank: u32,
    size: u32,
    wait_ns: i64,
    out_group: *mut tw_group,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            let (name, out) = (args::text(name, "name")?, Out::new(out_group, "out_group")?);
            let (group, joining) =
                peer.get()?.group_async(name, rank, size, args::duration(wait_ns, "wait_ns")?)?;
            out.put(insert(group)?).map(|()| joining)
        })
    }
}

/// The group's name. The string lasts until the group is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_name(group: tw_group, out_name: *mut *const c_char) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_name, "out_name") }?.put(group.get()?.name.as_ptr()))
}

/// This member's rank, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_rank(group: tw_group, out_rank: *mut u32) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_rank, "out_rank") }?.put(group.get()?.group.rank()))
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_size(group: tw_group, out_size: *mut u32) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_size, "out_size") }?.put(group.get()?.group.size()))
}

/// Leaves the group, and ends its running ops with `TW_CLOSED`. The handle stays valid, and so does
/// the peer. Closing again does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tw_group_close(group: tw_group) -> tw_status {
    guard(|| group.get().map(|entry| entry.group.close()))
}

/// Closes the group and ends the handle.
#[unsafe(no_mangle)]
pub extern "C" fn tw_group_free(group: tw_group) -> tw_status {
    // Dropping would not do: a call that blocks on another thread shares the group.
    group.free(|entry| entry.group.close())
}
