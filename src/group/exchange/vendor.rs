//! Hands a reduction in device memory to the vendor's library, if every rank can.
//!
//! Each rank's proposal says whether it can, so all decide alike. A group that has no communicator opens
//! one and agrees once more, which tells every rank that rank 0 has opened it.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use super::message::Services;
use crate::error::{Error, Result};
use crate::group::call::{CollectiveCall, GroupRank};
use crate::id::OpId;
use crate::memory::View;
use crate::order::{GroupId, RankId};
use crate::progress::Traffic;
use crate::transport::ordered::{Candidate, GroupCommunicator};
use crate::wire::directory::Contact;
use crate::wire::group::{Proposal, ReduceOp, VendorQueue};

pub(super) enum Decision {
    /// The ranks exchange messages.
    Declined,
    AgreeAgain,
    Started,
}

pub(super) struct VendorReducer {
    services: Services,
    me: GroupRank,
    comm: Option<GroupCommunicator>,
    /// What this rank has last proposed to reduce with.
    candidate: Option<Candidate>,
    /// The communicator was joined for the collective that is being agreed.
    is_fresh: bool,
    running: Option<(OpId, Arc<OnceLock<Result<Traffic>>>)>,
    has_warned: bool,
}

/// The output, the input and the operator of a call that reduces some elements within one device.
fn operands(call: &CollectiveCall) -> Option<(&View, &View, ReduceOp)> {
    let (out, input, op) = match call {
        CollectiveCall::AllReduce { view, op } => (&view.view, &view.view, *op),
        CollectiveCall::ReduceScatter { out, input, op } => (out, &input.view, *op),
        _ => return None,
    };
    let is_on_one_device = out.accelerator().is_some() && out.device() == input.device();
    (out.len_bytes() > 0 && is_on_one_device).then_some((out, input, op))
}

impl VendorReducer {
    pub fn new(services: Services, me: GroupRank) -> Self {
        Self { services, me, comm: None, candidate: None, is_fresh: false, running: None, has_warned: false }
    }

    pub fn abort(&self, cause: &Error) {
        if let (Some(comm), Some(_)) = (&self.comm, &self.running) {
            comm.close(cause);
        }
    }

    fn warn(&mut self, reason: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(%reason, "falling back to reducing on the host");
        }
    }

    pub fn propose(&mut self, call: &CollectiveCall) -> Option<VendorQueue> {
        let (out, input, op) = operands(call).filter(|_| self.me.size > 1)?;
        let device_queues = self.services.support.device_queues_for(out.device())?;
        let candidate = Candidate::new(device_queues, out.accelerator()?, input.dtype(), op);
        let candidate = candidate.inspect_err(|reason| self.warn(reason)).ok()?;
        let candidate = self.candidate.insert(candidate);
        let (queue, rank) = (candidate.address(), self.me.rank as usize);
        let comm = self.comm.as_ref().filter(|comm| comm.ranks()[rank].0 == queue.rank_id);
        let open = comm.and_then(GroupCommunicator::group_id).map(|group_id| group_id.0);
        let next = crate::os::random_u64().ok()?;
        Some(VendorQueue { transport: candidate.transport(), queue, open, next })
    }

    pub fn decide(
        &mut self,
        id: OpId,
        call: &CollectiveCall,
        proposals: &[Proposal],
        rank_0: &Contact,
    ) -> Decision {
        let Some((out, input, op)) = operands(call) else { return Decision::Declined };
        let (candidate, was_fresh) = (self.candidate.take(), std::mem::take(&mut self.is_fresh));
        let Some(candidate) = candidate else { return Decision::Declined };
        let vendors: Vec<VendorQueue> = proposals.iter().filter_map(|proposal| proposal.vendor).collect();
        if vendors.len() < proposals.len() || vendors.iter().any(|one| one.transport != candidate.transport())
        {
            self.warn(format_args!("another rank cannot use {}", candidate.transport()));
            return Decision::Declined;
        }
        if vendors.iter().map(|one| one.queue.device).collect::<BTreeSet<_>>().len() < vendors.len() {
            self.warn("two ranks share one device");
            return Decision::Declined;
        }
        let is_open = vendors.iter().all(|one| one.open.is_some() && one.open == vendors[0].open);
        let Some(comm) = self.comm.as_mut().filter(|_| is_open || was_fresh) else {
            let ranks = vendors.iter().map(|vendor| RankId(vendor.queue.rank_id)).collect();
            let dialer = self.services.support.dialer(rank_0);
            self.comm = Some(candidate.join(GroupId(vendors[0].next), ranks, dialer));
            self.is_fresh = true;
            return Decision::AgreeAgain;
        };
        let (outcome, completions) = (Arc::<OnceLock<_>>::default(), self.services.completions.clone());
        self.running = Some((id, Arc::clone(&outcome)));
        let traffic = Traffic::over(candidate.transport(), input.len_bytes());
        comm.reduce(out, input, op, move |result| {
            let _ = outcome.set(result.map(|()| traffic));
            completions.push(id.0);
        });
        Decision::Started
    }

    pub fn take_result(&mut self, id: OpId) -> Option<Result<Traffic>> {
        let (_, outcome) = self.running.take_if(|running| running.0 == id)?;
        let result = outcome.get().expect("it is set before its id is pushed").clone();
        // The other ranks may be waiting for this one's step.
        if let Err(cause) = &result
            && let Some(comm) = self.comm.take()
        {
            comm.close(cause);
        }
        Some(result)
    }
}
