//! An op's results, as a whole and by key.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use super::args::{Growable, Out, OutStruct};
use super::dlpack::tw_dtype;
use super::guard::{Failure, Outcome, ensure, guard};
use super::handle::{Handle, tw_op, tw_tensor};
use super::op::{OpEntry, STILL_RUNNING};
use super::status::{TW_NO_VERSION, TW_OK, TW_PENDING, tw_status};
use super::tensor::TensorEntry;
use super::transport;
use crate::peer::Fetched;
use crate::{Error, KeyReceipt, Receipt, Stat};

/// The result of a whole op. Pointers in this and the next three structs last until the op is
/// freed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_receipt {
    pub struct_size: usize,
    /// `TW_OK`, or the status of the first failed key, or that of an op without keys.
    pub status: tw_status,
    /// Keys that failed.
    pub failed_count: u32,
    /// Describes `status`; empty with `TW_OK`.
    pub message: *const c_char,
    /// Bytes moved.
    pub bytes: u64,
    /// Bit `1 << t` is set for each `tw_transport` t that moved them.
    pub transports: u64,
    /// Keys in the batch.
    pub key_count: usize,
    /// Keys that a list found.
    pub listed_count: usize,
    /// Nodes that `tw_peer_nodes` found, or slots that a reservation has.
    pub node_count: usize,
}

// SAFETY: integers and a pointer, with the size first and the 4-byte fields in a pair.
unsafe impl Growable for tw_receipt {}

/// The result of one key.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_key_receipt {
    pub struct_size: usize,
    pub key: *const c_char,
    /// Describes `status`; empty with `TW_OK`.
    pub message: *const c_char,
    /// The version that was read, stored or found, or `TW_NO_VERSION`.
    pub version: u64,
    pub status: tw_status,
    /// 1 if `tw_op_tensor` has a tensor for the key.
    pub has_tensor: u32,
}

// SAFETY: integers and pointers, with the size first and the 4-byte fields in a pair.
unsafe impl Growable for tw_key_receipt {}

/// What the directory knows of a key: of the named version, else the newest complete, else the
/// newest.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_stat {
    pub struct_size: usize,
    pub key: *const c_char,
    /// 0 for a missing key; the fields below are then zero too.
    pub found: u8,
    /// 1 if the offers cover the whole tensor.
    pub complete: u8,
    /// 1 if it was offered as raw bytes.
    pub raw: u8,
    /// 1 if it was offered by `tw_peer_send`.
    pub sent: u8,
    pub dtype: tw_dtype,
    pub ndim: usize,
    pub shape: *const i64,
    pub len_bytes: u64,
    pub version: u64,
    /// Offers of this version: shards and replicas.
    pub sources: u64,
    pub meta: *const c_void,
    pub meta_len_bytes: usize,
    /// The newest 64 complete versions, ascending.
    pub versions: *const u64,
    pub version_count: usize,
    /// 1 if it lies in a store.
    pub stored: u64,
}

// SAFETY: integers and pointers, with the size first and the small fields filling 8 bytes.
unsafe impl Growable for tw_stat {}

/// One node.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_node_info {
    pub struct_size: usize,
    pub id: u64,
    pub address: *const c_char,
    pub host: *const c_char,
    /// 1 if it holds the directory.
    pub leader: u64,
    /// Peers that have connected to it.
    pub peers: u64,
    /// Keys in the whole cluster; 0 unless it leads.
    pub keys: u64,
    /// The size of its store, and how much of that values and slots take.
    pub store_bytes: u64,
    pub store_used_bytes: u64,
    /// The size of its spill file, and how much of that values take.
    pub spill_bytes: u64,
    pub spill_used_bytes: u64,
    /// Values in its store, spilled ones included.
    pub values: u64,
    /// For `tw_op_node_label` and `tw_op_node_resource`.
    pub label_count: usize,
    pub resource_count: usize,
}

// SAFETY: 8-byte integers and pointers, with the size first.
unsafe impl Growable for tw_node_info {}

fn status_of(error: &Option<Error>) -> tw_status {
    error.as_ref().map_or(TW_OK, |error| error.kind().status())
}

fn message_of(entry: &OpEntry, error: &Option<Error>) -> *const c_char {
    error.as_ref().map_or(c"".as_ptr(), |error| entry.c_text(error.message()))
}

fn summarise(receipt: &Receipt, message: *const c_char) -> tw_receipt {
    let failed = receipt.keys.iter().filter(|key| key.error.is_some());
    tw_receipt {
        struct_size: 0,
        status: status_of(&receipt.error),
        failed_count: failed.count() as u32,
        message,
        bytes: receipt.bytes,
        transports: transport::mask(receipt.transports.iter().copied()),
        key_count: receipt.keys.len(),
        listed_count: receipt.listing.len(),
        node_count: receipt.nodes.len(),
    }
}

impl From<Arc<Receipt>> for tw_receipt {
    fn from(receipt: Arc<Receipt>) -> Self {
        summarise(&receipt, c"".as_ptr())
    }
}

impl From<Fetched> for tw_receipt {
    fn from(Fetched { versions, bytes, transport }: Fetched) -> Self {
        let (transports, key_count) = (transport::mask([transport].into_iter()), versions.len());
        Self { bytes, transports, key_count, ..summarise(&Receipt::default(), c"".as_ptr()) }
    }
}

fn describe(key: *const c_char, stat: Option<&Stat>) -> tw_stat {
    tw_stat {
        struct_size: 0,
        key,
        found: stat.is_some().into(),
        complete: stat.is_some_and(|stat| stat.complete).into(),
        raw: stat.is_some_and(|stat| stat.raw).into(),
        sent: stat.is_some_and(|stat| stat.sent).into(),
        dtype: stat.map(|stat| stat.dtype.into()).unwrap_or_default(),
        ndim: stat.map_or(0, |stat| stat.shape.len()),
        shape: stat.map_or(ptr::null(), |stat| stat.shape.as_ptr().cast()),
        len_bytes: stat.map_or(0, |stat| stat.len_bytes),
        version: stat.map_or(0, |stat| stat.version),
        sources: stat.map_or(0, |stat| stat.sources.into()),
        meta: stat.map_or(ptr::null(), |stat| stat.meta.as_ptr().cast()),
        meta_len_bytes: stat.map_or(0, |stat| stat.meta.len()),
        versions: stat.map_or(ptr::null(), |stat| stat.versions.as_ptr()),
        version_count: stat.map_or(0, |stat| stat.versions.len()),
        stored: stat.is_some_and(|stat| stat.stored).into(),
    }
}

fn out_of_range(index: usize, count: usize) -> Failure {
    Failure::invalid(format!("index {index} is out of range: the op has {count} such results"))
}

pub(super) fn nth<T>(results: &[T], index: usize) -> Outcome<&T> {
    results.get(index).ok_or_else(|| out_of_range(index, results.len()))
}

fn ended_key(entry: &OpEntry, index: usize) -> Outcome<KeyReceipt> {
    if index >= entry.op.len() {
        return Err(out_of_range(index, entry.op.len()));
    }
    entry.key(index).ok_or(STILL_RUNNING)
}

/// Writes one value for each key of the op: `read` of an ended one, else `running`.
fn by_key<T: Copy>(
    op: tw_op,
    count: usize,
    out: Out<T>,
    running: T,
    read: impl Fn(&KeyReceipt) -> T,
) -> Outcome {
    let entry = op.get()?;
    let key_count = entry.op.len();
    ensure!(count == key_count, TW_INVALID_ARGUMENT, "count is {count}, but the op has {key_count} keys");
    match entry.receipt() {
        Ok(receipt) => out.put_all(receipt.keys.iter().map(read)),
        Err(_) => out.put_all((0..count).map(|index| entry.op.key(index).as_ref().map_or(running, &read))),
    }
}

/// Gives the result of an ended op, failed or not. `TW_PENDING` while it runs: like the functions
/// after it, this never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_receipt(op: tw_op, out_receipt: *mut tw_receipt) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_receipt, "out_receipt") }?;
        let entry = op.get()?;
        let receipt = entry.receipt()?;
        out.put(summarise(receipt, message_of(&entry, &receipt.error)))
    })
}

/// Gives every key's status, `TW_PENDING` for one that still runs. `count` is the batch's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_statuses(op: tw_op, count: usize, out_statuses: *mut tw_status) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::array(out_statuses, count, "out_statuses") }?;
        by_key(op, count, out, TW_PENDING, |key| status_of(&key.error))
    })
}

/// Gives every key's version, `TW_NO_VERSION` for one without. `count` is the batch's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_versions(op: tw_op, count: usize, out_versions: *mut u64) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::array(out_versions, count, "out_versions") }?;
        by_key(op, count, out, TW_NO_VERSION, |key| key.version.unwrap_or(TW_NO_VERSION))
    })
}

/// Gives the result of the key at `index`, failed or not. `TW_PENDING` while that key runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_key(op: tw_op, index: usize, out_key: *mut tw_key_receipt) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_key, "out_key") }?;
        let entry = op.get()?;
        let key = ended_key(&entry, index)?;
        out.put(tw_key_receipt {
            struct_size: 0,
            key: entry.c_text(&key.key),
            message: message_of(&entry, &key.error),
            version: key.version.unwrap_or(TW_NO_VERSION),
            status: status_of(&key.error),
            has_tensor: key.tensor.is_some().into(),
        })
    })
}

/// Gives the tensor of the key at `index` of a get, pin or create, or returns that key's status if
/// it has none. Each call makes a new handle to the same memory, which outlives the op: free it
/// with `tw_tensor_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_tensor(op: tw_op, index: usize, out_tensor: *mut tw_tensor) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_tensor, "out_tensor") }?;
        let key = ended_key(&*op.get()?, index)?;
        match (key.error, key.tensor) {
            (Some(error), _) => Err(Failure::from(error).at(Some(index))),
            (None, Some(tensor)) => out.insert(TensorEntry::new(tensor)),
            (None, None) => Err(Failure::invalid(
                "only the op of a get, pin or create has tensors, until tw_op_free_tensors",
            )),
        }
    })
}

/// Lets go of the op's own share of its tensors, as `tw_op_free` would, and keeps its other
/// results. Pins and slots then last only as long as the handles from `tw_op_tensor`. `TW_PENDING`
/// while the op runs.
#[unsafe(no_mangle)]
pub extern "C" fn tw_op_free_tensors(op: tw_op) -> tw_status {
    guard(|| op.get()?.free_tensors())
}

/// Gives answer `index` of a stat or a list. `TW_PENDING` while the op runs; for a key that failed,
/// that key's status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_stat(op: tw_op, index: usize, out_stat: *mut tw_stat) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_stat, "out_stat") }?;
        let entry = op.get()?;
        let receipt = entry.receipt()?;
        if receipt.keys.is_empty() {
            let stat = nth(&receipt.listing, index)?;
            return out.put(describe(entry.c_text(&stat.key), Some(stat)));
        }
        let key = nth(&receipt.keys, index)?;
        match &key.error {
            Some(error) => Err(Failure::from(error).at(Some(index))),
            None => out.put(describe(entry.c_text(&key.key), key.stat.as_deref())),
        }
    })
}

/// Gives answer `index` of `tw_peer_nodes`, or the node of a reservation's slot.
/// `TW_PENDING` while the op runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_op_node(op: tw_op, index: usize, out_info: *mut tw_node_info) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_info, "out_info") }?;
        let entry = op.get()?;
        let node = nth(&entry.receipt()?.nodes, index)?;
        out.put(tw_node_info {
            struct_size: 0,
            id: node.id.get(),
            address: entry.c_text(&node.address),
            host: entry.c_text(&node.host),
            leader: node.leader.into(),
            peers: node.peers,
            keys: node.keys,
            store_bytes: node.store_bytes,
            store_used_bytes: node.store_used_bytes,
            spill_bytes: node.spill_bytes,
            spill_used_bytes: node.spill_used_bytes,
            values: node.values,
            label_count: node.labels.iter().len(),
            resource_count: node.resources.iter().len(),
        })
    })
}
