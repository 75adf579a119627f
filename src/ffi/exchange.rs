//! A group's verbs: send, recv and the collectives.
//!
//! The blocking ones call the blocking Rust verbs, which can do without an op.

use super::args;
use super::guard::{Failure, Outcome};
use super::handle::{Handle, tw_group, tw_op, tw_view};
use super::op::{give_op, give_receipt};
use super::receipt::tw_receipt;
use super::status::tw_status;
use crate::{Group, ReduceOp, Result, View};

/// How a reduction combines elements. Integers wrap, and min and max pass NaN on.
pub type tw_reduce = u32;
pub const TW_REDUCE_SUM: tw_reduce = 0;
pub const TW_REDUCE_PRODUCT: tw_reduce = 1;
pub const TW_REDUCE_MIN: tw_reduce = 2;
pub const TW_REDUCE_MAX: tw_reduce = 3;

fn reduction(code: tw_reduce) -> Outcome<ReduceOp> {
    match code {
        TW_REDUCE_SUM => Ok(ReduceOp::Sum),
        TW_REDUCE_PRODUCT => Ok(ReduceOp::Product),
        TW_REDUCE_MIN => Ok(ReduceOp::Min),
        TW_REDUCE_MAX => Ok(ReduceOp::Max),
        _ => Err(Failure::invalid(format_args!("reduce is {code}, which is no TW_REDUCE_*"))),
    }
}

/// Sends the view to rank `dst`, which may be this one, and blocks until its memory is yours again.
/// Up to 16 KiB of host memory that is at once; a larger send waits for its `tw_group_recv`. Messages
/// between two ranks with one tag arrive in order. In every verb of a group, `out_receipt` may be
/// NULL, and each `_async` twin gives an op without keys, to free with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_send(
    group: tw_group,
    view: tw_view,
    dst: u32,
    tag: u32,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_receipt(out_receipt, || Ok(group.get()?.group.send(&view.get()?, dst, tag)?)) }
}

/// Starts `tw_group_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_send_async(
    group: tw_group,
    view: tw_view,
    dst: u32,
    tag: u32,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(group.get()?.group.send_async(&view.get()?, dst, tag)?)) }
}

/// Fills the view with the next message from rank `src` with this tag. The two sides must agree on
/// the dtype and the number of elements, but not on the shape; a raw view matches any dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_recv(
    group: tw_group,
    view: tw_view,
    src: u32,
    tag: u32,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_receipt(out_receipt, || Ok(group.get()?.group.recv(&view.get()?, src, tag)?)) }
}

/// Starts `tw_group_recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_recv_async(
    group: tw_group,
    view: tw_view,
    src: u32,
    tag: u32,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(group.get()?.group.recv_async(&view.get()?, src, tag)?)) }
}

/// Blocks until every rank has called it. This and the verbs below are collectives: all ranks post
/// them in one order. Ranks that disagree all get `TW_MISMATCH`, and may go on. A collective that is
/// cancelled or loses a rank fails on every rank, and so do all later ones of the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_barrier(group: tw_group, out_receipt: *mut tw_receipt) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_receipt(out_receipt, || Ok(group.get()?.group.barrier()?)) }
}

/// Starts `tw_group_barrier`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_barrier_async(group: tw_group, out_op: *mut tw_op) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(group.get()?.group.barrier_async()?)) }
}

/// Copies the view of rank `root` into those of all others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_broadcast(
    group: tw_group,
    view: tw_view,
    root: u32,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_receipt(out_receipt, || Ok(group.get()?.group.broadcast(&view.get()?, root)?)) }
}

/// Starts `tw_group_broadcast`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_broadcast_async(
    group: tw_group,
    view: tw_view,
    root: u32,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(group.get()?.group.broadcast_async(&view.get()?, root)?)) }
}

/// Replaces each element by its reduction over all ranks: integers, float16, bfloat16, float32 or
/// float64. Every rank gets the same bits, in every run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_all_reduce(
    group: tw_group,
    view: tw_view,
    reduce: tw_reduce,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe {
        give_receipt(out_receipt, || Ok(group.get()?.group.all_reduce(&view.get()?, reduction(reduce)?)?))
    }
}

/// Starts `tw_group_all_reduce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_all_reduce_async(
    group: tw_group,
    view: tw_view,
    reduce: tw_reduce,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(group.get()?.group.all_reduce_async(&view.get()?, reduction(reduce)?)?)) }
}

/// Fills `target` with the `source` of rank 0, of rank 1, and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_all_gather(
    group: tw_group,
    target: tw_view,
    source: tw_view,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe {
        give_receipt(out_receipt, || Ok(group.get()?.group.all_gather(&target.get()?, &source.get()?)?))
    }
}

/// Starts `tw_group_all_gather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_all_gather_async(
    group: tw_group,
    target: tw_view,
    source: tw_view,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || Ok(group.get()?.group.all_gather_async(&target.get()?, &source.get()?)?)) }
}

/// Reduces `source` over all ranks, cuts the result into equal parts, and puts part r into the
/// `target` of rank r.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_reduce_scatter(
    group: tw_group,
    target: tw_view,
    source: tw_view,
    reduce: tw_reduce,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe {
        give_receipt(out_receipt, || {
            Ok(group.get()?.group.reduce_scatter(&target.get()?, &source.get()?, reduction(reduce)?)?)
        })
    }
}

/// Starts `tw_group_reduce_scatter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_reduce_scatter_async(
    group: tw_group,
    target: tw_view,
    source: tw_view,
    reduce: tw_reduce,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe {
        give_op(out_op, || {
            Ok(group.get()?.group.reduce_scatter_async(&target.get()?, &source.get()?, reduction(reduce)?)?)
        })
    }
}

type Splits<'a> = Option<&'a [u64]>;

/// # Safety
/// Each of `splits` is NULL or has an entry for each rank.
unsafe fn all_to_all<T>(
    group: tw_group,
    [target, source]: [tw_view; 2],
    splits: [*const u64; 2],
    verb: fn(&Group, &View, &View, Splits, Splits) -> Result<T>,
) -> Outcome<T> {
    let group = &group.get()?.group;
    let size = group.size() as usize;
    // SAFETY: by this function's contract.
    let read = |first, name| unsafe { args::optional_array(first, size, size, name) };
    let (received, sent) = (read(splits[0], "target_splits")?, read(splits[1], "source_splits")?);
    Ok(verb(group, &target.get()?, &source.get()?, received, sent)?)
}

/// Sends part r of `source` to rank r, and fills part r of `target` from rank r. Splits have an entry
/// for each rank, and count entries of dimension 0; NULL means equal parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_all_to_all(
    group: tw_group,
    target: tw_view,
    source: tw_view,
    target_splits: *const u64,
    source_splits: *const u64,
    out_receipt: *mut tw_receipt,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_receipt(out_receipt, || {
            all_to_all(group, [target, source], [target_splits, source_splits], Group::all_to_all)
        })
    }
}

/// Starts `tw_group_all_to_all`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_group_all_to_all_async(
    group: tw_group,
    target: tw_view,
    source: tw_view,
    target_splits: *const u64,
    source_splits: *const u64,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            all_to_all(group, [target, source], [target_splits, source_splits], Group::all_to_all_async)
        })
    }
}
