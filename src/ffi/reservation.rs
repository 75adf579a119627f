//! Reserving nodes, and reading their labels and resources.

use std::ffi::c_char;

use super::args::{self, Growable, Out};
use super::guard::{Failure, Outcome, guard};
use super::handle::{Handle, tw_op, tw_peer, tw_reservation};
use super::op::{finish, give_op};
use super::receipt::nth;
use super::status::tw_status;
use crate::{Op, Reservation, ReserveOptions};

/// Options of `tw_peer_reserve`. One of the three strings needs an entry.
///
/// A selector has the syntax of Kubernetes: terms with commas between them, all of which must hold.
/// They are `key=value`, `key!=value`, `key in (a,b)`, `key notin (a,b)`, `key`, `!key`, `key>1` and
/// `key<1`. A value with other characters than letters, digits and `-_./:+@` goes in double quotes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_reserve_options {
    pub struct_size: usize,
    /// A selector. Only nodes that match are considered.
    pub require: *const c_char,
    /// A selector. Among the nodes with room, those that match go first.
    pub prefer: *const c_char,
    /// What each slot holds of its node, as in "cpu=4,gpu=0.5".
    pub resources: *const c_char,
    /// Slots, which are granted together or not at all. Default: 1.
    pub count: u64,
}

// SAFETY: 8-byte integers and pointers, with the size first.
unsafe impl Growable for tw_reserve_options {}

// The `unsafe` functions of this module take their pointers under the header's rules.

unsafe fn reserve(
    peer: tw_peer,
    wait_ns: i64,
    options: *const tw_reserve_options,
) -> Outcome<(Reservation, Op)> {
    // SAFETY: the header's rules cover the pointer, and the strings in the options.
    let options = unsafe {
        let given = args::options(options)?;
        args::check_count(given.count as usize, crate::limits::SLOTS_MAX as usize, "count")?;
        ReserveOptions {
            require: args::parsed(given.require, "require")?,
            prefer: args::parsed(given.prefer, "prefer")?,
            resources: args::parsed(given.resources, "resources")?,
            count: given.count.max(1) as u32,
            wait: args::duration(wait_ns, "wait_ns")?,
        }
    };
    Ok(peer.get()?.reserve_async(&options)?)
}

/// Holds resources on nodes that match, and blocks up to `wait_ns` for a release or a new node.
/// The `TW_TIMEOUT` after that says why no node fits. The reservation ends with
/// `tw_reservation_free`, or with the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_reserve(
    peer: tw_peer,
    wait_ns: i64,
    options: *const tw_reserve_options,
    out_reservation: *mut tw_reservation,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    guard(|| unsafe {
        let out = Out::new(out_reservation, "out_reservation")?;
        let (reservation, op) = reserve(peer, wait_ns, options)?;
        finish(op)?;
        out.insert(reservation)
    })
}

/// Starts `tw_peer_reserve`. The reservation is held once the op has succeeded, and `tw_op_node`
/// then gives each slot's node. Free both; freeing either first cancels a request that still waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_reserve_async(
    peer: tw_peer,
    wait_ns: i64,
    options: *const tw_reserve_options,
    out_reservation: *mut tw_reservation,
    out_op: *mut tw_op,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    unsafe {
        give_op(out_op, || {
            let out = Out::new(out_reservation, "out_reservation")?;
            let (reservation, op) = reserve(peer, wait_ns, options)?;
            out.insert(reservation)?;
            Ok(op)
        })
    }
}

/// The op of a request that has succeeded.
fn granted(reservation: tw_reservation) -> Outcome<Op> {
    let request = reservation.get()?.request()?;
    if !request.is_done() {
        return Err(Failure::pending(c"the request still waits"));
    }
    request.result()?;
    Ok(request)
}

/// The id of a slot's node. `TW_PENDING` while the request waits; if it failed, its status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_reservation_node_id(
    reservation: tw_reservation,
    slot: usize,
    out_id: *mut u64,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_id, "out_id") }?;
        out.put(nth(&granted(reservation)?.receipt().nodes, slot)?.id.get())
    })
}

/// Gives an ended op that describes each slot's node, as `tw_peer_nodes` does, or fails as
/// `tw_reservation_node_id` does. Free the op with `tw_op_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_reservation_nodes(reservation: tw_reservation, out_op: *mut tw_op) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    unsafe { give_op(out_op, || granted(reservation)) }
}

/// Gives 1 if it has been granted and, as far as its peer has heard, has not ended; else 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_reservation_is_held(reservation: tw_reservation, out_held: *mut u8) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_held, "out_held") }?.put(reservation.get()?.is_held().into()))
}

/// Asks the leader why no node fits, and writes that as a string, cut to `capacity` bytes with its
/// NUL. The string is empty if the request no longer waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_reservation_why_pending(
    reservation: tw_reservation,
    capacity: usize,
    out_text: *mut c_char,
) -> tw_status {
    guard(|| {
        let room = capacity.checked_sub(1).ok_or_else(|| Failure::invalid("capacity is 0"))?;
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::array(out_text.cast::<u8>(), capacity, "out_text") }?;
        let text = reservation.get()?.why_pending()?.unwrap_or_default();
        out.put_all(text[..text.floor_char_boundary(room)].bytes().chain([0]))
    })
}

/// Gives the slots back, or cancels the request, and blocks until the leader knows or is lost. The
/// handle stays valid; releasing again does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tw_reservation_release(reservation: tw_reservation) -> tw_status {
    guard(|| reservation.get().map(|reservation| reservation.release()))
}

/// Ends the handle and releases the reservation, without waiting for the leader.
#[unsafe(no_mangle)]
pub extern "C" fn tw_reservation_free(reservation: tw_reservation) -> tw_status {
    reservation.free(drop)
}

/// Gives label `label`, below `tw_node_info.label_count`, of the node that `tw_op_node` gives for
/// `index`. Labels are sorted by key. The strings last until the op is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_node_label(
    op: tw_op,
    index: usize,
    label: usize,
    out_key: *mut *const c_char,
    out_value: *mut *const c_char,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointers.
        let (out_key, out_value) =
            unsafe { (Out::new(out_key, "out_key")?, Out::new(out_value, "out_value")?) };
        let entry = op.get()?;
        let labels: Vec<_> = nth(&entry.receipt()?.nodes, index)?.labels.iter().collect();
        let (key, value) = nth(&labels, label)?;
        out_key.put(entry.c_text(key)).and(out_value.put(entry.c_text(value)))
    })
}

/// The same for a resource, with its total and what reservations leave of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_node_resource(
    op: tw_op,
    index: usize,
    resource: usize,
    out_name: *mut *const c_char,
    out_total: *mut f64,
    out_free: *mut f64,
) -> tw_status {
    // SAFETY: the header's rules cover the pointers.
    guard(|| unsafe {
        let out_name = Out::new(out_name, "out_name")?;
        let (out_total, out_free) = (Out::new(out_total, "out_total")?, Out::new(out_free, "out_free")?);
        let entry = op.get()?;
        let node = nth(&entry.receipt()?.nodes, index)?;
        let &(name, total) = nth(&Vec::from_iter(node.resources.iter()), resource)?;
        out_name.put(entry.c_text(name)).and(out_total.put(total)).and(out_free.put(node.free.get(name)))
    })
}
