//! Structures and constants. A field that starts with `_` stands for members that are not used.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// A structure's layout, for the check against the header.
pub struct Layout {
    pub name: &'static str,
    /// `None` if only its first members are declared, since the library allocates it.
    pub size: Option<usize>,
    /// The C path, offset and size of each member.
    pub members: &'static [(&'static str, usize, usize)],
}

macro_rules! structs {
    ($($whole:literal $name:ident { $($field:ident $(as $path:literal)?: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: integers, raw pointers and optional functions may all be zero.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub const LAYOUTS: &[Layout] = &[$(Layout {
            name: stringify!($name),
            size: if $whole { Some(size_of::<$name>()) } else { None },
            members: &[$(([$($path,)? stringify!($field)][0], std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*
        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

const _: () = assert!(size_of::<usize>() == 8, "the unused members are laid out for 64 bits");

structs! {
    false ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64] }
    true ibv_context_ops {
        _before_polling: [usize; 11],
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<ReqNotifyCq>,
        _before_posting: [usize; 12],
        post_send: Option<PostSend>,
        _rest: [usize; 6],
    }
    false ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
    }
    false ibv_pd { context: *mut ibv_context }
    false ibv_cq { context: *mut ibv_context }
    false ibv_comp_channel { context: *mut ibv_context, fd: c_int }
    false ibv_mr { _before_keys: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    false ibv_qp { _before_handle: [usize; 6], handle: u32, qp_num: u32 }
    true ibv_device_attr {
        _identity: [u64; 10],
        max_mr_size: u64,
        _before_queues: [u32; 6],
        max_qp_wr: c_int,
        _before_reads: [u32; 7],
        max_qp_rd_atom: c_int,
        _before_initiated: [u32; 2],
        max_qp_init_rd_atom: c_int,
        _before_ports: [u8; 67],
        phys_port_cnt: u8,
    }
    true ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _before_pkeys: [u8; 8],
        pkey_tbl_len: u16,
        lid: u16,
        _before_layer: [u8; 10],
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    true ibv_gid_entry { gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    true ibv_global_route { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    true ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    true ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    true ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    true ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _before_reads: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate: [u8; 2],
        rate_limit: u32,
    }
    true ibv_sge { addr: u64, length: u32, lkey: u32 }
    true ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data: u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        _other_operations: [u64; 9],
    }
    true ibv_wc { wr_id: u64, status: c_uint, opcode: c_uint, vendor_err: u32, _rest: [u32; 7] }
}

constants! {
    c_int {
        IBV_TRANSPORT_IB = 0,
        IBV_QP_STATE = 1 << 0,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,
    }
    c_uint {
        IBV_FORK_DISABLED = 0,
        IBV_FORK_UNNEEDED = 2,
        IBV_PORT_INIT = 2,
        IBV_PORT_ARMED = 3,
        IBV_PORT_ACTIVE = 4,
        IBV_MTU_256 = 1,
        IBV_MTU_4096 = 5,
        IBV_GID_TYPE_IB = 0,
        IBV_GID_TYPE_ROCE_V1 = 1,
        IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_ACCESS_REMOTE_READ = 1 << 2,
        IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
        IBV_QPT_RC = 2,
        IBV_QPS_RESET = 0,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_READ = 4,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_WC_SUCCESS = 0,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_RETRY_EXC_ERR = 12,
    }
    u8 {
        IBV_LINK_LAYER_ETHERNET = 2,
        IBV_QPF_GRH_REQUIRED = 1,
    }
}
