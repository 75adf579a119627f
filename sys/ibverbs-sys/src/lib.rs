//! The part of libibverbs that one-sided reads need, loaded at run time.
//!
//! `tests/headers.rs` holds every declaration against the installed `infiniband/verbs.h`.

#![allow(non_camel_case_types)]

mod types;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

use sys_loader::{Library, table};
pub use sys_loader::{LoadError, message};
pub use types::*;

table! {
    /// The exported functions. Posting and polling are in each context's [`ibv_context_ops`].
    Verbs
    required {
        fn ibv_fork_init() -> c_int;
        fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(list: *mut *mut ibv_device) -> ();
        fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(context: *mut ibv_context) -> c_int;
        fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut ibv_port_attr) -> c_int;
        /// From rdma-core 32.
        fn _ibv_query_gid_table(
            context: *mut ibv_context,
            entries: *mut ibv_gid_entry,
            capacity: usize,
            flags: u32,
            entry_bytes: usize,
        ) -> isize;
        fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
        fn ibv_reg_mr_iova2(pd: *mut ibv_pd, address: *mut c_void, len: usize, iova: u64, access: c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(
            context: *mut ibv_context,
            entries: c_int,
            cq_context: *mut c_void,
            channel: *mut ibv_comp_channel,
            vector: c_int,
        ) -> *mut ibv_cq;
        fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) -> ();
        fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
        fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
        fn ibv_wc_status_str(status: c_uint) -> *const c_char;
    }
    optional {
        /// From rdma-core 34.
        fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int) -> *mut ibv_mr;
        /// From rdma-core 35.
        fn ibv_is_fork_initialized() -> c_uint;
    }
}

/// Loads `path`, or else `libibverbs.so.1`. The first call decides.
pub fn load(path: Option<&Path>) -> Result<&'static Verbs, LoadError> {
    static VERBS: OnceLock<Result<Verbs, LoadError>> = OnceLock::new();
    // SAFETY: the soname fixes the ABI, and the tests check these declarations against its header.
    let load = || unsafe { Verbs::resolve(&Library::open(path, &["libibverbs.so.1"])?) };
    VERBS.get_or_init(load).as_ref().map_err(LoadError::clone)
}
