//! A peer's life and its counters. Its verbs are in `offer`, `fetch` and `lookup`.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use super::args::{self, Growable, Out, OutStruct};
use super::guard::{Failure, Outcome, c_string, guard, keep};
use super::handle::{Handle, tw_peer};
use super::status::tw_status;
use super::transport::{self, tw_transport};
use crate::{Peer, PeerOptions, Transport};

/// Options of `tw_peer_connect`. A zero field falls back on its environment variable, such as
/// TENSORWIRE_TRANSPORTS or TENSORWIRE_STALL_TIMEOUT, and then on the default.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_peer_options {
    pub struct_size: usize,
    /// The shared secret, as in `tw_node_options`.
    pub token: *const c_char,
    /// The transports that it may use, such as "shm,tcp". Default: all that work here.
    pub transports: *const c_char,
    /// "cuda:N" or "npu:N" is opened and prepared at once. Default: "cpu". Any peer moves any memory.
    pub device: *const c_char,
    /// HOST:PORT to bind for other peers. Default: a free port on the interface to the node.
    pub listen: *const c_char,
    /// The address that other peers dial, where that is not the bound one.
    pub advertise: *const c_char,
    /// How long another peer may stay silent before it counts as lost. Default: 10 s.
    pub stall_timeout_ns: i64,
    /// The RDMA ports that it may use, such as "mlx5_0,mlx5_1:2/gid=3". Default: all.
    pub nics: *const c_char,
}

// SAFETY: 8-byte integers and pointers, with the size first.
unsafe impl Growable for tw_peer_options {}

/// A peer's present state.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_stats {
    pub struct_size: usize,
    /// Offers that stand.
    pub offers: u64,
    /// Ops that run.
    pub ops: u64,
    /// Links to other peers.
    pub links: u64,
    /// Bit `1 << t` is set for each `tw_transport` t that the peer may use.
    pub transports: u64,
    /// The RDMA ports that it may use.
    pub nics: u64,
}

// SAFETY: 8-byte integers, with the size first.
unsafe impl Growable for tw_stats {}

/// What a peer has moved over one transport. The last four fields add up to `received_bytes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_transport_stats {
    pub struct_size: usize,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// Small payloads, carried in the owner's reply.
    pub inline_bytes: u64,
    /// Copied from a mapping of the owner's memory.
    pub mapped_bytes: u64,
    /// Read with `process_vm_readv`.
    pub readv_bytes: u64,
    /// Through the ring on shm, the sockets on tcp, or the NICs on rdma.
    pub streamed_bytes: u64,
}

// SAFETY: 8-byte integers, with the size first.
unsafe impl Growable for tw_transport_stats {}

/// What a peer has done on one RDMA port.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_nic_stats {
    pub struct_size: usize,
    /// It lasts until this thread's next `tw_peer_nic_stats`.
    pub name: *const c_char,
    /// Read from owners.
    pub read_bytes: u64,
    /// The part of that which either side copied through a buffer.
    pub packed_bytes: u64,
    /// RDMA READ work requests for those bytes.
    pub requests: u64,
    /// The chains in which they were posted.
    pub doorbells: u64,
    /// Ranges of memory that it has registered.
    pub registrations: u64,
    /// Times that a rail through it failed, or could not be opened.
    pub failures: u64,
}

// SAFETY: 8-byte integers and a pointer, with the size first.
unsafe impl Growable for tw_nic_stats {}

pub(super) fn split_nics(list: String) -> Vec<String> {
    list.split(',').map(str::to_owned).collect()
}

fn parse_transports(names: String) -> Outcome<Vec<Transport>> {
    names.split(',').map(|name| Ok(name.trim().parse()?)).collect()
}

/// # Safety
/// Both pointers, and the strings in the options, follow the header's rules.
pub(super) unsafe fn peer_options(
    address: *const c_char,
    options: *const tw_peer_options,
) -> Outcome<PeerOptions> {
    // SAFETY: by this function's contract.
    unsafe {
        let given = args::options(options)?;
        let transports = args::optional_text(given.transports, "transports")?;
        Ok(PeerOptions {
            address: args::optional_text(address, "address")?,
            token: args::optional_text(given.token, "token")?,
            transports: transports.map(parse_transports).transpose()?,
            device: args::optional_text(given.device, "device")?,
            listen: args::optional_text(given.listen, "listen")?,
            advertise: args::optional_text(given.advertise, "advertise")?,
            stall_timeout: args::optional_duration(given.stall_timeout_ns, "stall_timeout_ns")?,
            nics: args::optional_text(given.nics, "nics")?.map(split_nics),
        })
    }
}

/// Connects to the node at `address`: HOST:PORT, or a comma-separated list. NULL means
/// TENSORWIRE_ADDRESS, else "127.0.0.1:7470". Blocks until connected. Free it with `tw_peer_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_connect(
    address: *const c_char,
    options: *const tw_peer_options,
    out_peer: *mut tw_peer,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover all three pointers, and the strings in the options.
        let (options, out) = unsafe { (peer_options(address, options)?, Out::new(out_peer, "out_peer")?) };
        out.insert(Peer::connect(&options)?)
    })
}

/// Text that tells another peer how to reach this one, for the `source` of `tw_fetch_options`. It
/// holds no secret, and lasts until this thread's next `tw_peer_contact`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_contact(peer: tw_peer, out_contact: *mut *const c_char) -> tw_status {
    thread_local!(static CONTACT: RefCell<CString> = RefCell::default());
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_contact, "out_contact") }?;
        out.put(keep(&CONTACT, c_string(peer.get()?.contact())))
    })
}

/// The peer's random id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_id(peer: tw_peer, out_id: *mut u64) -> tw_status {
    // SAFETY: the header's rules cover the pointer.
    guard(|| unsafe { Out::new(out_id, "out_id") }?.put(peer.get()?.id().get()))
}

/// Reads the peer's present state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_stats(peer: tw_peer, out_stats: *mut tw_stats) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_stats, "out_stats") }?;
        let stats = peer.get()?.stats()?;
        out.put(tw_stats {
            struct_size: 0,
            offers: stats.offers,
            ops: stats.ops,
            links: stats.links,
            transports: transport::mask(stats.transports.iter().map(|stats| stats.transport)),
            nics: stats.nics.len() as u64,
        })
    })
}

/// Reads the counters of one transport. `TW_UNSUPPORTED` for one that the peer may not use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_transport_stats(
    peer: tw_peer,
    transport: tw_transport,
    out_stats: *mut tw_transport_stats,
) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_stats, "out_stats") }?;
        let transport = transport::from_code(transport)?;
        let all = peer.get()?.stats()?.transports;
        let stats = all.iter().find(|stats| stats.transport == transport);
        let stats =
            stats.ok_or_else(|| Failure::unsupported(format!("this peer does not use {transport}")))?;
        out.put(tw_transport_stats {
            struct_size: 0,
            sent_bytes: stats.sent_bytes,
            received_bytes: stats.received_bytes,
            inline_bytes: stats.inline_bytes,
            mapped_bytes: stats.mapped_bytes,
            readv_bytes: stats.readv_bytes,
            streamed_bytes: stats.streamed_bytes,
        })
    })
}

/// Reads the counters of one RDMA port. `index` is below `tw_stats.nics`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_peer_nic_stats(
    peer: tw_peer,
    index: usize,
    out_stats: *mut tw_nic_stats,
) -> tw_status {
    thread_local!(static NAME: RefCell<CString> = RefCell::default());
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { OutStruct::new(out_stats, "out_stats") }?;
        let all = peer.get()?.stats()?.nics;
        let stats = all.get(index).ok_or_else(|| {
            Failure::invalid(format!("index {index} is past the peer's {} NICs", all.len()))
        })?;
        out.put(tw_nic_stats {
            struct_size: 0,
            name: keep(&NAME, c_string(&stats.name)),
            read_bytes: stats.read_bytes,
            packed_bytes: stats.packed_bytes,
            requests: stats.requests,
            doorbells: stats.doorbells,
            registrations: stats.registrations,
            failures: stats.failures,
        })
    })
}

/// Ends the peer's running ops with `TW_CLOSED`, revokes its offers and waits for its threads; it
/// then touches none of your memory. The handle stays valid, and its verbs return `TW_CLOSED`.
/// Closing again does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tw_peer_close(peer: tw_peer) -> tw_status {
    guard(|| peer.get().map(|peer| peer.close()))
}

/// Closes the peer and ends the handle. Its ops keep their results until they are freed.
#[unsafe(no_mangle)]
pub extern "C" fn tw_peer_free(peer: tw_peer) -> tw_status {
    // Dropping would not do: a call that blocks on another thread shares the peer.
    peer.free(|peer| peer.close())
}
