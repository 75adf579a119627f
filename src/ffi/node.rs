//! The embedded node.

use std::ffi::{CString, c_char};

use super::args::{self, Growable, Out};
use super::guard::{c_string, guard};
use super::handle::{Handle, tw_node};
use super::status::tw_status;
use crate::{Node, NodeOptions};

/// As the size of a node's store: none, so that put is `TW_UNSUPPORTED`.
pub const TW_NO_STORE: u64 = u64::MAX;

/// Options of `tw_node_start`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_node_options {
    pub struct_size: usize,
    /// HOST:PORT to bind. Default: "127.0.0.1:0", a free port on loopback.
    pub listen: *const c_char,
    /// The address that clients dial, where that is not the bound one.
    pub advertise: *const c_char,
    /// The shared secret. Default: TENSORWIRE_TOKEN, TENSORWIRE_TOKEN_FILE, else a per-user file.
    pub token: *const c_char,
    /// How long a silent peer's keys stay listed. Default: 10 s. Only a leader takes one.
    pub lease_ns: i64,
    /// The size of the store, which takes memory only as it fills, or `TW_NO_STORE`. Default: 1 GiB.
    pub store_bytes: u64,
    /// A folder on a disk to which the store moves cold values. Set both or neither.
    pub spill_dir: *const c_char,
    /// How much may lie there.
    pub spill_bytes: u64,
    /// HOST:PORT of any node of a cluster to join, or several with commas. Default: this node leads.
    pub join: *const c_char,
    /// For selectors to match, as in "gpu=A100,zone=a". Keys under "tensorwire/" are built in.
    pub labels: *const c_char,
    /// For reservations to take, as in "cpu=4,fpga=0.5". cpu, gpu and npu default to what is found.
    pub resources: *const c_char,
    /// The RDMA ports of its store, as in `tw_peer_options`.
    pub nics: *const c_char,
}

// SAFETY: 8-byte integers and pointers, with the size first.
unsafe impl Growable for tw_node_options {}

pub(super) struct NodeEntry {
    node: Node,
    address: CString,
}

/// Starts a node on a thread of this process. Free it with `tw_node_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_node_start(options: *const tw_node_options, out_node: *mut tw_node) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover both pointers, and the strings in the options.
        let (out, options) = unsafe {
            let given = args::options(options)?;
            let options = NodeOptions {
                listen: args::optional_text(given.listen, "listen")?,
                advertise: args::optional_text(given.advertise, "advertise")?,
                token: args::optional_text(given.token, "token")?,
                lease: args::optional_duration(given.lease_ns, "lease_ns")?,
                store_bytes: match given.store_bytes {
                    0 => None,
                    TW_NO_STORE => Some(0),
                    len_bytes => Some(len_bytes),
                },
                spill_dir: args::optional_text(given.spill_dir, "spill_dir")?.map(Into::into),
                nics: args::optional_text(given.nics, "nics")?.map(super::peer::split_nics),
                spill_bytes: (given.spill_bytes != 0).then_some(given.spill_bytes),
                elected: false,
                join: args::optional_text(given.join, "join")?,
                labels: args::parsed(given.labels, "labels")?,
                resources: args::parsed(given.resources, "resources")?,
            };
            (Out::new(out_node, "out_node")?, options)
        };
        let node = Node::start(&options)?;
        let address = c_string(node.address());
        out.insert(NodeEntry { node, address })
    })
}

/// The HOST:PORT to pass to `tw_peer_connect`. The string lasts until the node is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_node_address(node: tw_node, out_address: *mut *const c_char) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_address, "out_address") }?.put(node.get()?.address.as_ptr()))
}

/// The node's random id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_node_id(node: tw_node, out_id: *mut u64) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_id, "out_id") }?.put(node.get()?.node.id().get()))
}

/// Stops the node and waits for its thread. The handle stays valid; closing again does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tw_node_close(node: tw_node) -> tw_status {
    guard(|| node.get().map(|entry| entry.node.close()))
}

/// Closes the node and ends the handle.
#[unsafe(no_mangle)]
pub extern "C" fn tw_node_free(node: tw_node) -> tw_status {
    node.free(|entry| entry.node.close())
}
