//! A reliable-connected queue pair with its own completion queue.
//!
//! It is connected once. After any failure it is dropped, which drains it, and a new one is made.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ibverbs_sys::*;
use serde::{Deserialize, Serialize};

use super::address::Address;
use super::chain::ReadRequest;
use super::nic::Nic;
use super::verbs::{Hca, done, made};
use crate::error::{Result, error};
use crate::os::{self, Borrowed};

/// Requests in a reader's send queue. With the marker that drains it they make a power of two.
pub(super) const REQUESTS_MAX: usize = 1023;
/// Seven means for ever on Soft-RoCE.
const RETRIES: u8 = 6;
const MARKER: u64 = u64::MAX;
/// A working device flushes a queue in far less.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const HOP_LIMIT: u8 = 64;

/// What the other end needs to connect to a queue pair.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct QueuePairInfo {
    pub address: Address,
    lid: u16,
    needs_routing_header: bool,
    mtu: u32,
    message_bytes_max: u32,
    /// READs that it answers at a time.
    reads_max: u8,
    number: u32,
    first_packet: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Owner,
    Reader,
}

/// Why a request failed. The queue pair is then of no more use.
pub(super) struct Fault {
    /// The position in its chain of a request whose key was refused: that memory has been deregistered.
    pub stale_key: Option<u64>,
    pub reason: String,
}

pub(super) struct QueuePair {
    hca: Arc<Hca>,
    ops: ibv_context_ops,
    channel: *mut ibv_comp_channel,
    descriptor: Option<Borrowed>,
    completions: *mut ibv_cq,
    pair: *mut ibv_qp,
    pub endpoint: QueuePairInfo,
    /// Chains whose completion has not been seen.
    unfinished: usize,
    pub message_bytes_max: u64,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for QueuePair {}

/// The exponent of a queue pair's timeout, such that all its tries fit in `budget`.
fn timeout_exponent(budget: Duration) -> u8 {
    let units = budget.as_nanos() / u128::from(RETRIES + 1) / 4096;
    units.max(1).ilog2().clamp(12, 18) as u8
}

impl QueuePair {
    /// It has the `wanted` GID, or else another of that family.
    pub fn new(nic: &Nic, wanted: Address, side: Side) -> Result<Self> {
        static NEXT_VECTOR: AtomicU32 = AtomicU32::new(0);
        let (up, hca) = (nic.up().map_err(|reason| reason.context(&nic.name))?, &nic.hca);
        let family = up.addresses.iter().filter(|address| address.family == wanted.family);
        let address = family.min_by_key(|address| address.gid != wanted.gid);
        let endpoint = QueuePairInfo {
            address: *address.ok_or_else(|| error!(Unsupported, "{} has lost its address", nic.name))?,
            lid: up.lid,
            needs_routing_header: up.needs_routing_header,
            mtu: up.mtu,
            message_bytes_max: up.message_bytes_max,
            reads_max: hca.limits.max_qp_rd_atom.clamp(1, 128) as u8,
            number: 0,
            first_packet: os::random_u64()? as u32 & 0xFF_FFFF,
        };
        let (verbs, depth) = (hca.verbs, if side == Side::Reader { REQUESTS_MAX as u32 + 1 } else { 1 });
        let failed = |cause| hca.failure("create a queue pair", cause);
        // SAFETY: the device is open, and each call gets what an earlier one made. The drop frees what is there.
        unsafe {
            let mut this = Self {
                hca: Arc::clone(hca),
                ops: (*hca.context).ops,
                channel: null_mut(),
                descriptor: None,
                completions: null_mut(),
                pair: null_mut(),
                endpoint,
                unfinished: 0,
                message_bytes_max: 0,
            };
            if side == Side::Reader {
                this.channel = made((verbs.ibv_create_comp_channel)(hca.context)).map_err(failed)?;
                this.descriptor = Some(Borrowed::new((*this.channel).fd));
                rustix::io::ioctl_fionbio(this.descriptor(), true).map_err(|cause| failed(cause.into()))?;
            }
            let vector =
                NEXT_VECTOR.fetch_add(1, Ordering::Relaxed) % (*hca.context).num_comp_vectors.max(1) as u32;
            // A flush completes every request, signalled or not.
            let completions =
                (verbs.ibv_create_cq)(hca.context, depth as i32, null_mut(), this.channel, vector as i32);
            this.completions = made(completions).map_err(failed)?;
            let mut attributes = ibv_qp_init_attr {
                send_cq: this.completions,
                recv_cq: this.completions,
                cap: ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: 1,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            this.pair = made((verbs.ibv_create_qp)(hca.domain, &raw mut attributes)).map_err(failed)?;
            this.endpoint.number = (*this.pair).qp_num;
            let initial = ibv_qp_attr {
                qp_state: IBV_QPS_INIT,
                pkey_index: nic.choice.partition_index.into(),
                port_num: nic.port,
                qp_access_flags: if side == Side::Owner { IBV_ACCESS_REMOTE_READ } else { 0 },
                ..Default::default()
            };
            this.modify(initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS).map_err(failed)?;
            if side == Side::Reader {
                this.arm().map_err(failed)?;
            }
            Ok(this)
        }
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: libc::c_int) -> io::Result<()> {
        // SAFETY: the queue pair exists.
        done(unsafe { (self.hca.verbs.ibv_modify_qp)(self.pair, &raw mut attributes, IBV_QP_STATE | mask) })
    }

    /// A request that gets no answer fails within about `budget`.
    pub fn connect(&mut self, nic: &Nic, theirs: &QueuePairInfo, budget: Duration) -> Result<()> {
        let ours = self.endpoint;
        let routed = ours.needs_routing_header
            || theirs.needs_routing_header
            || !ours.address.shares_subnet(&theirs.address);
        let grh = ibv_global_route {
            dgid: theirs.address.words(),
            flow_label: 0,
            sgid_index: ours.address.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: nic.choice.traffic_class,
        };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr {
                grh,
                dlid: theirs.lid,
                sl: nic.choice.service_level,
                is_global: routed.into(),
                port_num: nic.port,
                ..Default::default()
            },
            path_mtu: ours.mtu.min(theirs.mtu),
            dest_qp_num: theirs.number,
            rq_psn: theirs.first_packet,
            sq_psn: ours.first_packet,
            max_dest_rd_atomic: ours.reads_max,
            max_rd_atomic: self.hca.limits.max_qp_init_rd_atom.min(theirs.reads_max.into()).max(1) as u8,
            timeout: timeout_exponent(budget),
            retry_cnt: RETRIES,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let sending =
            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.message_bytes_max = ours.message_bytes_max.min(theirs.message_bytes_max).max(1).into();
        let gid = theirs.address.gid.to_canonical();
        self.modify(attributes, path | receiving)
            .and_then(|()| self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes }, sending))
            .map_err(|cause| error!(PeerLost, "{} finds no path to {gid}: {cause}", nic.name))
    }

    /// A reader's: readable when [`Self::poll`] has something to say.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        assert!(!self.channel.is_null());
        // SAFETY: the channel stays open until the drop.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    fn arm(&self) -> io::Result<()> {
        // SAFETY: the completion queue exists, and every provider has this operation.
        done(unsafe { self.ops.req_notify_cq.expect("a provider notifies")(self.completions, 0) })
    }

    /// # Safety
    /// What the linked requests write stays writable until the last has completed, or until the drop.
    unsafe fn post(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let mut refused = null_mut();
        // SAFETY: the caller's contract.
        done(unsafe { self.ops.post_send.expect("a provider posts")(self.pair, first, &raw mut refused) })
    }

    /// Posts READs with one doorbell. Only the last is signalled.
    ///
    /// # Safety
    /// Their targets stay writable until [`Self::poll`] has counted the chain, or until the drop.
    pub unsafe fn read(&mut self, chain: &[ReadRequest]) -> io::Result<()> {
        let target = |request: &ReadRequest| ibv_sge {
            addr: request.target,
            length: request.len as u32,
            lkey: request.target_key,
        };
        let mut targets: Vec<_> = chain.iter().map(target).collect();
        let mut requests = Vec::<ibv_send_wr>::with_capacity(chain.len());
        let (first, first_target) = (requests.as_mut_ptr(), targets.as_mut_ptr());
        let mut position = 0;
        requests.extend(chain.iter().enumerate().map(|(index, request)| {
            let last = index + 1 == chain.len();
            position += request.len;
            ibv_send_wr {
                wr_id: position - request.len,
                next: if last { null_mut() } else { first.wrapping_add(index + 1) },
                sg_list: first_target.wrapping_add(index),
                num_sge: 1,
                opcode: IBV_WR_RDMA_READ,
                send_flags: if last { IBV_SEND_SIGNALED } else { 0 },
                remote_addr: request.source,
                rkey: request.source_key,
                ..Default::default()
            }
        }));
        assert!(!requests.is_empty());
        self.unfinished += 1;
        // SAFETY: the caller's contract. The provider copies both lists before it returns.
        unsafe { self.post(first) }
    }

    fn next_completion(&self) -> io::Result<Option<ibv_wc>> {
        let mut completion = ibv_wc::default();
        // SAFETY: the completion queue exists, and there is room for one entry.
        match unsafe { self.ops.poll_cq.expect("a provider polls")(self.completions, 1, &raw mut completion) }
        {
            0 => Ok(None),
            1 => Ok(Some(completion)),
            _ => Err(io::Error::other("its completion queue has failed")),
        }
    }

    /// How many more chains have landed, in the order of posting, and the fault that followed, if any.
    pub fn poll(&mut self) -> (usize, Option<Fault>) {
        let (verbs, before) = (self.hca.verbs, self.unfinished);
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel exists and does not block, and it serves only this completion queue.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel, &raw mut queue, &raw mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        // The channel of a device that has been removed fails, and stays readable.
        let events = Some(io::Error::last_os_error()).filter(|cause| cause.raw_os_error() == Some(libc::EIO));
        // Arming comes first, or a completion between the last poll and the arming would raise no event.
        let failed = events.map_or_else(|| self.arm(), Err).and_then(|()| {
            while let Some(completion) = self.next_completion()? {
                if completion.status != IBV_WC_SUCCESS {
                    return Ok(Some((completion.status, completion.wr_id)));
                }
                self.unfinished -= 1;
            }
            Ok(None)
        });
        let fault = failed.transpose().map(|status| Fault {
            stale_key: if let Ok((IBV_WC_REM_ACCESS_ERR, position)) = status { Some(position) } else { None },
            reason: match status {
                Ok((IBV_WC_RETRY_EXC_ERR, _)) => "its requests get no answer".into(),
                // SAFETY: it returns a static string for any status.
                Ok((status, _)) => unsafe { message((verbs.ibv_wc_status_str)(status)) },
                Err(cause) => cause.to_string(),
            },
        });
        (before - self.unfinished, fault)
    }

    /// Flushes every request, and waits for a marker that was posted behind them.
    fn drain(&self) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0)?;
        let mut marker = ibv_send_wr {
            wr_id: MARKER,
            opcode: IBV_WR_RDMA_WRITE,
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        // SAFETY: it names no memory.
        unsafe { self.post(&raw mut marker) }?;
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        loop {
            match self.next_completion()? {
                Some(completion) if completion.wr_id == MARKER => return Ok(()),
                Some(_) => {}
                None if Instant::now() < deadline => std::thread::sleep(Duration::from_micros(100)),
                None => return Err(io::ErrorKind::TimedOut.into()),
            }
        }
    }
}

impl Drop for QueuePair {
    /// Afterwards the device writes none of the targets.
    fn drop(&mut self) {
        if self.unfinished > 0
            && let Err(cause) = self.drain()
        {
            tracing::warn!(nic = self.hca.name, %cause, "a queue pair did not drain, and is reset");
            let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_RESET, ..Default::default() }, 0);
        }
        let verbs = self.hca.verbs;
        self.descriptor = None;
        // SAFETY: this value owns all three, and every event that was taken has been acknowledged.
        unsafe {
            if !self.pair.is_null()
                && let Err(cause) = done((verbs.ibv_destroy_qp)(self.pair))
            {
                return tracing::error!(nic = self.hca.name, %cause, "cannot destroy a queue pair");
            }
            if !self.completions.is_null() {
                (verbs.ibv_destroy_cq)(self.completions);
            }
            if !self.channel.is_null() {
                (verbs.ibv_destroy_comp_channel)(self.channel);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_the_tries_of_a_request_fit_in_its_budget() {
        for budget in [0.25, 2.5, 7.0, 1e9].map(Duration::from_secs_f64) {
            let each_try = Duration::from_nanos(4096 << timeout_exponent(budget));
            assert!(each_try * u32::from(RETRIES + 1) <= budget);
        }
        assert_eq!((timeout_exponent(Duration::ZERO), timeout_exponent(Duration::MAX)), (12, 18));
    }
}
