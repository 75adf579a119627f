//! Runs a group's collectives, one at a time in the order in which they were posted.
//!
//! Each starts with every rank telling every other what it is about to run, so a disagreement fails it
//! everywhere before a byte has moved. One that fails later leaves the ranks out of step for good.

use std::collections::VecDeque;
use std::sync::Arc;

use super::message::{Services, outcome_of};
use super::partners::Partners;
use super::vendor::{Decision, VendorReducer};
use crate::error::{Error, Result, ensure, error};
use crate::group::call::{CollectiveCall, GroupRank};
use crate::group::schedule::{CollectiveStep, Reduction, Schedule};
use crate::id::OpId;
use crate::progress::{Ended, OpState, Traffic};
use crate::wire::group::{CollectiveKind, Message, Proposal};

struct Collective {
    op: OpId,
    state: Arc<OpState>,
    call: CollectiveCall,
}

impl Collective {
    fn end(self, ended: &mut Ended, result: Result<Traffic>) {
        self.call.views().for_each(|view| ended.let_go(view.clone()));
        ended.push_sole(self.state, outcome_of(result.map_err(|error| error.context(self.call.kind()))));
    }
}

#[derive(PartialEq, Eq)]
enum CollectiveStage {
    Queued,
    Agreeing,
    Running,
    /// The vendor's library runs it.
    WithVendor,
}

pub(super) struct Collectives {
    me: GroupRank,
    queue: VecDeque<Collective>,
    /// The number and progress of the first in the queue, which is the running one.
    number: u64,
    stage: CollectiveStage,
    open_parts: usize,
    traffic: Traffic,
    /// What the recvs of its present step write together.
    step_bytes: u64,
    /// What its present step does once its messages have ended.
    reduction: Option<Reduction>,
    /// What each rank has proposed, from the running collective on.
    proposals: Vec<VecDeque<Proposal>>,
    /// The first number that fails, and why.
    broken: Option<(u64, Error)>,
    schedule: Schedule,
    vendor: VendorReducer,
}

impl Collectives {
    pub fn new(services: Services, me: GroupRank, one_machine: bool) -> Self {
        Self {
            me,
            queue: VecDeque::new(),
            number: 0,
            stage: CollectiveStage::Queued,
            open_parts: 0,
            traffic: Traffic::default(),
            step_bytes: 0,
            reduction: None,
            proposals: vec![VecDeque::new(); me.size as usize],
            broken: None,
            schedule: Schedule::new(me, one_machine),
            vendor: VendorReducer::new(services, me),
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn step_bytes(&self) -> u64 {
        self.step_bytes
    }

    pub fn awaits_proposal(&self, rank: u32) -> bool {
        self.stage == CollectiveStage::Agreeing && self.proposals[rank as usize].is_empty()
    }

    pub fn is_with_vendor(&self) -> bool {
        self.stage == CollectiveStage::WithVendor
    }

    pub fn queued(&self) -> impl Iterator<Item = (CollectiveKind, &Arc<OpState>)> {
        self.queue.iter().map(|collective| (collective.call.kind(), &collective.state))
    }

    /// Why the running collective fails, if it does.
    pub fn failure(&self) -> Option<&Error> {
        self.failure_of(self.number)
    }

    fn failure_of(&self, number: u64) -> Option<&Error> {
        self.broken.as_ref().filter(|broken| broken.0 <= number).map(|broken| &broken.1)
    }

    pub fn push(&mut self, op: OpId, state: Arc<OpState>, call: CollectiveCall) {
        self.queue.push_back(Collective { op, state, call });
    }

    pub fn handle_proposal(&mut self, rank: u32, proposal: Proposal) -> Result<()> {
        let proposals = &mut self.proposals[rank as usize];
        // A rank cannot start a third collective before this one has proposed the second.
        ensure!(proposals.len() < 2, Io, "it started a collective out of turn");
        proposals.push_back(proposal);
        Ok(())
    }

    /// Goes on until it has to wait, or has a step whose sends and recvs are to be opened and closed as parts.
    /// After an error, the running collective is to be broken.
    pub fn advance(&mut self, partners: &mut Partners, ended: &mut Ended) -> Result<Option<CollectiveStep>> {
        while self.open_parts == 0
            && let Some(&Collective { op, ref call, .. }) = self.queue.front()
        {
            if let Some(error) = self.failure() {
                self.end_first(ended, Err(error.clone()));
                continue;
            }
            match self.stage {
                CollectiveStage::Queued => {
                    self.stage = CollectiveStage::Agreeing;
                    let vendor = self.vendor.propose(call);
                    for (to, proposal) in (0..).zip(call.proposals(self.me)) {
                        partners.tell(to, Message::Propose(Proposal { vendor, ..proposal }));
                    }
                }
                CollectiveStage::Agreeing => {
                    let mut silent = partners.ranks().filter(|&rank| self.awaits_proposal(rank));
                    if silent.clone().next().is_some() {
                        return silent.find_map(|rank| partners.loss_of(rank)).map_or(Ok(None), Err);
                    }
                    let proposals: Vec<_> =
                        self.proposals.iter_mut().filter_map(VecDeque::pop_front).collect();
                    if let Err(error) = call.agree(self.me.rank, &proposals) {
                        self.end_first(ended, Err(error));
                        continue;
                    }
                    match self.vendor.decide(op, call, &proposals, partners.contact(0)) {
                        Decision::Declined => self.stage = CollectiveStage::Running,
                        Decision::AgreeAgain => self.stage = CollectiveStage::Queued,
                        Decision::Started => (self.stage, self.open_parts) = (CollectiveStage::WithVendor, 1),
                    }
                }
                CollectiveStage::WithVendor => self.end_first(ended, Ok(())),
                CollectiveStage::Running if self.reduction.is_some() => break,
                CollectiveStage::Running => match self.schedule.next_step(call)? {
                    Some(mut step) => {
                        self.reduction = step.reduction.take();
                        self.step_bytes = step.recvs.iter().map(|recv| recv.1.len_bytes()).sum();
                        return Ok(Some(step));
                    }
                    None => self.end_first(ended, Ok(())),
                },
            }
        }
        Ok(None)
    }

    pub fn open_part(&mut self) {
        self.open_parts += 1;
    }

    /// Passes on the part's error, for which the collective is to be broken.
    pub fn close_part(&mut self, result: Result<Traffic>) -> Result<()> {
        self.open_parts -= 1;
        result.map(|traffic| self.traffic.add(traffic))
    }

    /// If the vendor's library has ended this op, the result of its only part.
    pub fn take_vendor_result(&mut self, op: OpId) -> Option<Result<Traffic>> {
        self.vendor.take_result(op)
    }

    pub fn can_reduce(&self) -> bool {
        self.open_parts == 0 && self.reduction.is_some()
    }

    /// Runs the reduction of a step whose messages have ended. False if there is none.
    pub fn reduce(&mut self) -> bool {
        // After a failure, the slots do not hold the other ranks' parts.
        let may_run = self.open_parts == 0 && self.failure().is_none();
        self.reduction.take_if(|_| may_run).map(Reduction::run).is_some()
    }

    /// If the op is a collective: its number, and the error to break it with.
    pub fn cancellation_of(&self, op: OpId) -> Option<(u64, Error)> {
        let index = self.queue.binary_search_by_key(&op, |collective| collective.op).ok()?;
        let (rank, kind) = (self.me.rank, self.queue[index].call.kind());
        let error = error!(Cancelled, "rank {rank} cancelled its {kind}, which ends the group's collectives");
        Some((self.number + index as u64, error))
    }

    /// Fails the collectives from this number on, and tells every rank. True if that has failed the running
    /// one, whose parts are then to be aborted.
    pub fn break_from(&mut self, partners: &mut Partners, from: u64, error: &Error) -> bool {
        if self.failure_of(from).is_some() {
            return false;
        }
        self.broken = Some((from, error.clone()));
        for rank in partners.ranks() {
            partners.tell(rank, Message::Broken { from, error: error.shortened() });
        }
        if from <= self.number {
            self.vendor.abort(error);
        }
        from <= self.number
    }

    /// Collectives that are going to fail need not wait for their turn.
    pub fn fail_queued(&mut self, ended: &mut Ended) {
        while let Some((from, error)) = &self.broken
            && self.queue.len() as u64 > from.saturating_sub(self.number).max(1)
            && let Some(collective) = self.queue.pop_back()
        {
            collective.end(ended, Err(error.clone()));
        }
    }

    fn end_first(&mut self, ended: &mut Ended, result: Result<()>) {
        let collective = self.queue.pop_front().expect("it is running");
        let traffic = std::mem::take(&mut self.traffic);
        (self.number, self.stage, self.reduction) = (self.number + 1, CollectiveStage::Queued, None);
        self.schedule.restart();
        collective.end(ended, result.map(|()| traffic));
    }
}
