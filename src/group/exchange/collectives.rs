//! Runs a group's collectives, one at a time in the order in which they were posted.
//!
//! Each starts with every rank telling every other what it is about to run, so a disagreement fails it
//! everywhere before a byte has moved. One that fails later leaves the ranks out of step for good.

use std::collections::VecDeque;
use std::sync::Arc;

use super::delegate::{Decision, Operands};
use super::{Exchange, Waiter};
use crate::error::{Error, Result, error};
use crate::group::call::{Call, Place};
use crate::group::schedule::{Reduction, Scheduler, Step};
use crate::id::OpId;
use crate::progress::{OpState, Traffic};
use crate::wire::group::{Kind, Message, Proposal};

/// Above every caller's tag. One serves, since each pair's messages are matched in order.
const TAG: u64 = 1 << 32;

struct Collective {
    op: OpId,
    state: Arc<OpState>,
    call: Call,
}

#[derive(Default)]
enum Stage {
    #[default]
    Queued,
    Agreeing,
    Running {
        next_step: u64,
        reduction: Option<Reduction>,
    },
    /// The vendor's library runs it.
    Delegated,
}

pub(super) struct Collectives {
    queue: VecDeque<Collective>,
    /// The number and progress of the first in the queue.
    number: u64,
    stage: Stage,
    open: usize,
    traffic: Traffic,
    /// What the recvs of its present step write together.
    pub step_bytes: u64,
    /// The first number that fails, and why.
    broken: Option<(u64, Error)>,
    scheduler: Scheduler,
}

impl Collectives {
    pub fn new(place: Place, one_machine: bool) -> Self {
        let (queue, stage, traffic) = Default::default();
        let scheduler = Scheduler::new(place, one_machine);
        Self { queue, number: 0, stage, open: 0, traffic, step_bytes: 0, broken: None, scheduler }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn is_agreeing(&self) -> bool {
        matches!(self.stage, Stage::Agreeing)
    }

    pub fn is_delegated(&self) -> bool {
        matches!(self.stage, Stage::Delegated)
    }

    pub fn queued(&self) -> impl Iterator<Item = (Kind, &OpState)> {
        self.queue.iter().map(|collective| (collective.call.kind(), &*collective.state))
    }

    pub fn can_reduce(&self) -> bool {
        self.open == 0 && matches!(self.stage, Stage::Running { reduction: Some(_), .. })
    }

    fn failure_of(&self, number: u64) -> Option<&Error> {
        self.broken.as_ref().filter(|broken| broken.0 <= number).map(|broken| &broken.1)
    }

    pub fn take_waiters(&mut self) -> impl Iterator<Item = Waiter> {
        self.queue.drain(..).map(|collective| Waiter::Op(collective.state))
    }
}

impl Exchange {
    pub fn start(&mut self, call: Call, state: Arc<OpState>) -> OpId {
        let op = self.next_id();
        self.collectives.queue.push_back(Collective { op, state, call });
        op
    }

    pub(super) fn advance_collectives(&mut self) {
        self.fail_queued();
        while let Collectives { queue, number, stage, open: 0, scheduler, broken, .. } = &mut self.collectives
            && let Some(Collective { call, .. }) = queue.front()
        {
            let number = *number;
            if let Some((_, error)) = broken.as_ref().filter(|broken| broken.0 <= number) {
                let error = error.clone();
                self.end_collective(Err(error));
                continue;
            }
            match stage {
                Stage::Queued => {
                    *stage = Stage::Agreeing;
                    let proposals: Vec<_> = call.proposals(self.place).collect();
                    let bid = Operands::of(call).and_then(|operands| self.bid(&operands));
                    for (to, proposal) in (0..).zip(proposals) {
                        self.tell(to, Message::Propose(Proposal { bid, ..proposal }));
                    }
                }
                Stage::Agreeing => {
                    let mut silent = self.partners.iter().filter(|partner| partner.proposals.is_empty());
                    if silent.clone().next().is_some() {
                        let Some(lost) = silent.find_map(|partner| partner.pipe.as_ref().err().cloned())
                        else {
                            return;
                        };
                        self.break_collectives(number, &lost);
                        continue;
                    }
                    let proposals: Vec<_> = self
                        .partners
                        .iter_mut()
                        .filter_map(|partner| partner.proposals.pop_front())
                        .collect();
                    match call.agree(self.place.rank, &proposals).map(|()| Operands::of(call)) {
                        Ok(operands) => self.begin(operands, &proposals),
                        Err(error) => self.end_collective(Err(error)),
                    }
                }
                Stage::Delegated => self.end_collective(Ok(())),
                Stage::Running { reduction: Some(_), .. } => return,
                Stage::Running { next_step, reduction } => match scheduler.step(call, *next_step) {
                    Ok(Some(mut step)) => {
                        (*next_step, *reduction) = (*next_step + 1, step.reduction.take());
                        self.post_step(step);
                    }
                    Ok(None) => self.end_collective(Ok(())),
                    Err(error) => self.break_collectives(number, &error),
                },
            }
        }
    }

    fn begin(&mut self, operands: Option<Operands>, proposals: &[Proposal]) {
        match operands.map_or(Ok(Decision::Declined), |operands| self.decide(&operands, proposals)) {
            Ok(Decision::Declined) => {
                self.collectives.stage = Stage::Running { next_step: 0, reduction: None }
            }
            Ok(Decision::AgreeAgain) => self.collectives.stage = Stage::Queued,
            Ok(Decision::Started) => (self.collectives.stage, self.collectives.open) = (Stage::Delegated, 1),
            Err(error) => self.break_collectives(self.collectives.number, &error),
        }
    }

    fn post_step(&mut self, Step { sends, recvs, .. }: Step) {
        let number = self.collectives.number;
        self.collectives.step_bytes = recvs.iter().map(|recv| recv.1.len_bytes()).sum();
        let sends = sends.into_iter().map(|send| (true, send));
        for (is_send, (rank, view)) in sends.chain(recvs.into_iter().map(|recv| (false, recv))) {
            if view.len_bytes() > 0 && self.collectives.failure_of(number).is_none() {
                self.collectives.open += 1;
                let post = if is_send { Self::send } else { Self::recv };
                post(self, view, rank, TAG, Waiter::Collective);
            }
        }
        // It may have been broken by a message that was taken while a part was being posted.
        if let Some(error) = self.collectives.failure_of(number).cloned() {
            self.abort_where(|_, waiter| matches!(waiter, Waiter::Collective), &error);
        }
    }

    pub(super) fn handle_step_part(&mut self, result: Result<Traffic>) {
        self.collectives.open -= 1;
        match result {
            Ok(traffic) => self.collectives.traffic.add(traffic),
            Err(error) => self.break_collectives(self.collectives.number, &error),
        }
    }

    /// Runs the reduction of a step whose messages have ended. False if there is none.
    pub(super) fn reduce(&mut self) -> bool {
        let Collectives { stage: Stage::Running { reduction, .. }, open: 0, number, broken, .. } =
            &mut self.collectives
        else {
            return false;
        };
        // After a failure, the slots do not hold the other ranks' parts.
        if broken.as_ref().is_some_and(|broken| broken.0 <= *number) {
            return false;
        }
        reduction.take().map(Reduction::run).is_some()
    }

    pub(super) fn cancel_collective(&mut self, op: OpId) {
        let Collectives { queue, number, .. } = &self.collectives;
        let Ok(index) = queue.binary_search_by_key(&op, |collective| collective.op) else { return };
        let (rank, kind) = (self.place.rank, queue[index].call.kind());
        let error = error!(Cancelled, "rank {rank} cancelled its {kind}, which ends the group's collectives");
        self.break_collectives(number + index as u64, &error);
    }

    /// Fails the collective with this number and all after it, on every rank.
    pub(super) fn break_collectives(&mut self, from: u64, error: &Error) {
        if self.collectives.failure_of(from).is_some() {
            return;
        }
        self.collectives.broken = Some((from, error.clone()));
        for rank in 0..self.place.size {
            self.tell(rank, Message::Broken { from, error: error.shortened() });
        }
        if from <= self.collectives.number {
            self.delegate.abort(error);
            self.abort_where(|_, waiter| matches!(waiter, Waiter::Collective), error);
        }
    }

    /// Those that are going to fail need not wait for their turn.
    fn fail_queued(&mut self) {
        while let Collectives { queue, number, broken: Some((from, error)), .. } = &mut self.collectives
            && queue.len() as u64 > from.saturating_sub(*number).max(1)
            && let Some(collective) = queue.pop_back()
        {
            let error = error.clone();
            self.post_outcome(collective, Err(error));
        }
    }

    fn end_collective(&mut self, result: Result<()>) {
        let Collectives { queue, number, stage, traffic, .. } = &mut self.collectives;
        let (collective, traffic) = (queue.pop_front().expect("it is running"), std::mem::take(traffic));
        (*number, *stage) = (*number + 1, Stage::Queued);
        self.post_outcome(collective, result.map(|()| traffic));
    }

    fn post_outcome(&mut self, Collective { state, call, .. }: Collective, result: Result<Traffic>) {
        call.views().for_each(|view| self.ended.let_go(view.clone()));
        self.ended.push_sole(state, super::outcome_of(result.map_err(|error| error.context(call.kind()))));
    }
}
