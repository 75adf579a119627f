//! Hands a reduction in device memory to the vendor's library, if every rank can.
//!
//! Each rank's proposal carries its bid, so all decide alike. A group that has no comm opens
//! one and agrees once more, which tells every rank that rank 0 has opened it.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use super::Exchange;
use crate::error::{Error, Result};
use crate::group::call::Call;
use crate::id::OpId;
use crate::memory::View;
use crate::order::{GroupId, RankId};
use crate::progress::Traffic;
use crate::transport::ordered::{Candidate, GroupCommunicator};
use crate::wire::group::{Bid, Proposal, ReduceOp};

pub(super) enum Decision {
    /// The ranks exchange messages.
    Declined,
    AgreeAgain,
    Started,
}

#[derive(Default)]
pub(super) struct Delegate {
    comm: Option<GroupCommunicator>,
    /// Behind this rank's last bid.
    candidate: Option<Candidate>,
    /// The communicator was joined for the collective that is being agreed.
    is_fresh: bool,
    running: Option<(OpId, Arc<OnceLock<Result<Traffic>>>)>,
    has_warned: bool,
}

/// The output, the input and the operator of a call that reduces some elements within one device.
#[derive(Clone)]
pub(super) struct Operands(View, View, ReduceOp);

impl Operands {
    pub fn of(call: &Call) -> Option<Self> {
        let (out, input, op) = match call {
            Call::AllReduce { view, op } => (&view.view, &view.view, *op),
            Call::ReduceScatter { out, input, op } => (out, &input.view, *op),
            _ => return None,
        };
        (out.len_bytes() > 0 && out.accelerator().is_some() && out.device() == input.device())
            .then(|| Self(out.clone(), input.clone(), op))
    }
}

impl Delegate {
    pub fn abort(&self, cause: &Error) {
        self.comm.iter().filter(|_| self.running.is_some()).for_each(|comm| comm.close(cause));
    }

    fn warn(&mut self, reason: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(%reason, "falling back to reducing on the host");
        }
    }
}

impl Exchange {
    pub(super) fn bid(&mut self, Operands(out, input, op): &Operands) -> Option<Bid> {
        let (delegate, device_queues) = (&mut self.delegate, self.support.device_queues_for(out.device()));
        let candidate = Candidate::new(
            device_queues.filter(|_| self.place.size > 1)?,
            out.accelerator()?,
            input.dtype(),
            *op,
        );
        let candidate = candidate.inspect_err(|reason| delegate.warn(reason)).ok()?;
        let candidate = delegate.candidate.insert(candidate);
        let (queue, rank) = (candidate.address(), self.place.rank as usize);
        let comm = delegate.comm.as_ref().filter(|comm| comm.ranks()[rank].0 == queue.rank_id);
        let open = comm.and_then(GroupCommunicator::group_id).map(|group_id| group_id.0);
        Some(Bid { transport: candidate.transport(), queue, open, next: crate::os::random_u64().ok()? })
    }

    pub(super) fn decide(
        &mut self,
        Operands(out, input, op): &Operands,
        proposals: &[Proposal],
    ) -> Result<Decision> {
        let (candidate, was_fresh) =
            (self.delegate.candidate.take(), std::mem::take(&mut self.delegate.is_fresh));
        let Some(candidate) = candidate else { return Ok(Decision::Declined) };
        let bids: Vec<Bid> = proposals.iter().filter_map(|proposal| proposal.bid).collect();
        if bids.len() < proposals.len() || bids.iter().any(|bid| bid.transport != candidate.transport()) {
            self.delegate.warn(format_args!("another rank cannot use {}", candidate.transport()));
            return Ok(Decision::Declined);
        }
        if bids.iter().map(|bid| bid.queue.device).collect::<BTreeSet<_>>().len() < bids.len() {
            self.delegate.warn("two ranks share one device");
            return Ok(Decision::Declined);
        }
        let is_open = bids.iter().all(|bid| bid.open.is_some() && bid.open == bids[0].open);
        let id = self.next_id();
        let Some(comm) = self.delegate.comm.as_mut().filter(|_| is_open || was_fresh) else {
            let ranks = bids.iter().map(|bid| RankId(bid.queue.rank_id)).collect();
            let connector = self.support.connector(&self.partners[0].contact)?;
            self.delegate.comm = Some(candidate.join(GroupId(bids[0].next), ranks, connector));
            self.delegate.is_fresh = true;
            return Ok(Decision::AgreeAgain);
        };
        let (outcome, loans) = (Arc::<OnceLock<_>>::default(), self.loans.clone());
        self.delegate.running = Some((id, Arc::clone(&outcome)));
        let traffic = Traffic::over(candidate.transport(), input.len_bytes());
        comm.reduce(out, input, *op, move |result| {
            let _ = outcome.set(result.map(|()| traffic));
            loans.push(id.0);
        });
        Ok(Decision::Started)
    }

    pub(super) fn handle_reduced(&mut self, id: OpId) {
        let Some((_, outcome)) = self.delegate.running.take_if(|running| running.0 == id) else { return };
        let result = outcome.get().expect("it is set before its id is pushed").clone();
        // The other ranks may be waiting for this one's step.
        self.delegate.comm.take_if(|comm| result.as_ref().inspect_err(|cause| comm.close(cause)).is_err());
        self.handle_step_part(result);
    }
}
