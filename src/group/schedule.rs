//! The steps of each collective: messages that are posted together, then perhaps a reduction.
//!
//! Every rank exchanges directly with every other, in the order of the pairwise rounds. An element is
//! reduced by one rank, in rank order, so all ranks get the same bits whatever the timing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::call::{CollectiveCall, GroupRank, Split, are_same, bytes_of};
use super::reduce;
use crate::error::Result;
use crate::layout::DType;
use crate::link::PAYLOAD_BYTES_MAX;
use crate::memory::View;
use crate::memory::copy::{self, Stores};
use crate::order::rounds;
use crate::wire::group::ReduceOp;

/// A reduction takes this much from all ranks together in one step. On one machine it stays in the
/// cache; between machines it has to be worth the round trips.
const STEP_BYTES_LOCAL: u64 = 2 << 20;
const STEP_BYTES_REMOTE: u64 = 16 << 20;
const CHUNK_BYTES_MIN: u64 = 64 << 10;
/// Up to this much from all ranks together, each reduces everything itself, which saves a step.
const GATHERED_BYTES_MAX: u64 = 128 << 10;
/// From this size, a broadcast between machines spares the root's link by having all ranks pass it on.
const SCATTERED_BYTES_MIN: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct CollectiveStep {
    pub sends: Vec<(u32, View)>,
    pub recvs: Vec<(u32, View)>,
    pub reduction: Option<Reduction>,
}

pub(super) struct Reduction {
    op: ReduceOp,
    dtype: DType,
    /// Room for each rank's part. This rank's is used only if its own views need packing.
    slots: Vec<View>,
    rank: usize,
    own: View,
    out: View,
}

impl Reduction {
    pub fn run(self) {
        let (len, spare) = (self.own.len_bytes(), &self.slots[self.rank]);
        let address = |view: &View| {
            let run = view.layout().sg_list().single_run();
            run.map(|run| run.0).filter(|address| address.is_multiple_of(self.dtype.size_bytes()))
        };
        let pack = |from: &View, to: &View| {
            let (from, to) = (from.layout().sg_list(), to.layout().sg_list());
            // SAFETY: the views have one size and keep their memory; targets were checked to be writable.
            unsafe { copy::run(from.steps(0..len, &to, 0), Stores::Cached) }
        };
        let mut parts: Vec<_> =
            self.slots.iter().map(|slot| address(slot).expect("slots are aligned")).collect();
        let (out, packed) = (address(&self.out), parts[self.rank]);
        match address(&self.own) {
            Some(own) => parts[self.rank] = own,
            None => pack(&self.own, spare),
        }
        let kernel = reduce::kernel(self.dtype).expect("the call was checked");
        // SAFETY: the addresses are aligned runs of views that `self` holds, and the step's messages have
        // ended. The other ranks' slots are the schedule's alone. `CollectiveCall` lets `out` overlap the input only
        // where it is exactly `own`.
        reduce::with_default_rounding(|| unsafe {
            kernel(self.op, &parts, self.rank, out.unwrap_or(packed), len)
        });
        if out.is_none() {
            pack(spare, &self.out);
        }
    }
}

/// Cuts this rank's collectives into steps.
pub(super) struct Schedule {
    me: GroupRank,
    one_machine: bool,
    /// Where the parts of a reduction land. It is kept, since fresh pages cost more than the copy.
    scratch: Option<View>,
    next_index: u64,
    /// Of a collective in device memory: the rounds that are left of its last step.
    rounds: VecDeque<CollectiveStep>,
}

impl Schedule {
    pub fn new(me: GroupRank, one_machine: bool) -> Self {
        Self { me, one_machine, scratch: None, next_index: 0, rounds: VecDeque::new() }
    }

    fn others(&self) -> impl Iterator<Item = u32> + use<> {
        rounds(self.me.rank, self.me.size).flatten()
    }

    fn everyone(&self) -> impl Iterator<Item = u32> + use<> {
        [self.me.rank].into_iter().chain(self.others())
    }

    /// A collective has ended, so the next step is another's first.
    pub fn restart(&mut self) {
        self.next_index = 0;
        self.rounds.clear();
    }

    /// The next step, once the one before it has ended; `None` after the last.
    pub fn next_step(&mut self, call: &CollectiveCall) -> Result<Option<CollectiveStep>> {
        if self.rounds.is_empty()
            && let Some(step) = self.whole_step(call, self.next_index)?
        {
            self.next_index += 1;
            if call.views().all(|view| view.device().is_host()) {
                return Ok(Some(step));
            }
            self.rounds = self.in_rounds(step);
        }
        Ok(self.rounds.pop_front())
    }

    /// Exchanges with one partner at a time, since a device runs one transfer at a time. Device memory comes to
    /// a reduction, and returns from it, as a message of this rank to itself.
    fn in_rounds(&self, mut step: CollectiveStep) -> VecDeque<CollectiveStep> {
        let rank = self.me.rank;
        let messages = |sends, recvs| CollectiveStep { sends, recvs, reduction: None };
        let to_self = |from: View, to: View| messages(vec![(rank, from)], vec![(rank, to)]);
        let mut all = VecDeque::new();
        for partner in self.everyone() {
            let sends: Vec<_> = step.sends.extract_if(.., |send| send.0 == partner).collect();
            let recvs: Vec<_> = step.recvs.extract_if(.., |recv| recv.0 == partner).collect();
            let is_in_place = partner == rank
                && matches!((&sends[..], &recvs[..]), ([from], [to]) if are_same(&from.1, &to.1));
            all.push_back(if is_in_place { CollectiveStep::default() } else { messages(sends, recvs) });
        }
        if let Some(mut reduction) = step.reduction {
            let slot = reduction.slots[reduction.rank].clone();
            let stage =
                |view: &mut View| (!view.device().is_host()).then(|| std::mem::replace(view, slot.clone()));
            let (own, out) = (stage(&mut reduction.own), stage(&mut reduction.out));
            all.extend(own.map(|own| to_self(own, slot.clone())));
            all.push_back(CollectiveStep { reduction: Some(reduction), ..CollectiveStep::default() });
            all.extend(out.map(|out| to_self(slot, out)));
        }
        all
    }

    fn whole_step(&mut self, call: &CollectiveCall, index: u64) -> Result<Option<CollectiveStep>> {
        let GroupRank { rank, size } = self.me;
        let mut step = CollectiveStep::default();
        match (call, index) {
            (CollectiveCall::Broadcast { view, root }, _) => return Ok(self.broadcast(view, *root, index)),
            (CollectiveCall::AllGather { out, input }, 0) => {
                step.sends.extend(self.everyone().map(|to| (to, bytes_of(input, 0..input.len_bytes()))));
                step.recvs.extend(self.everyone().map(|from| (from, out.part(from))));
            }
            (CollectiveCall::AllToAll { out, input }, 0) => {
                step.sends.extend(self.everyone().map(|to| (to, input.part(to))));
                step.recvs.extend(self.everyone().map(|from| (from, out.part(from))));
            }
            (CollectiveCall::ReduceScatter { out, input, op }, _) if index < self.chunks(input) => {
                let (own, start) = (self.chunk(input, rank, index), input.range(rank).start);
                let out = bytes_of(out, own.start - start..own.end - start);
                let chunk = |rank| bytes_of(&input.view, self.chunk(input, rank, index));
                step.sends.extend(self.others().map(|to| (to, chunk(to))));
                step.reduction = self.reduction(*op, input.view.dtype(), bytes_of(&input.view, own), out)?;
            }
            (CollectiveCall::AllReduce { .. }, _) if size == 1 => return Ok(None),
            (CollectiveCall::AllReduce { view: Split { view, .. }, op }, _) if self.is_gathered(view) => {
                if index > 0 {
                    return Ok(None);
                }
                let whole = bytes_of(view, 0..view.len_bytes());
                step.sends.extend(self.others().map(|to| (to, whole.clone())));
                step.reduction = self.reduction(*op, view.dtype(), whole.clone(), whole)?;
            }
            (CollectiveCall::AllReduce { view, op }, _) if index <= self.chunks(view) => {
                let chunk = |rank, index| bytes_of(&view.view, self.chunk(view, rank, index));
                if let Some(reduced) = index.checked_sub(1) {
                    step.sends.extend(self.others().map(|to| (to, chunk(rank, reduced))));
                    step.recvs.extend(self.others().map(|from| (from, chunk(from, reduced))));
                }
                step.sends.extend(self.others().map(|to| (to, chunk(to, index))));
                let own = chunk(rank, index);
                step.reduction = self.reduction(*op, view.view.dtype(), own.clone(), own)?;
            }
            _ => return Ok(None),
        }
        if let Some(Reduction { slots, .. }) = &step.reduction {
            step.recvs.extend(self.others().map(|from| (from, slots[from as usize].clone())));
        }
        Ok(Some(step))
    }

    fn broadcast(&self, view: &Split, root: u32, index: u64) -> Option<CollectiveStep> {
        let (GroupRank { rank, size }, len_bytes) = (self.me, view.view.len_bytes());
        let scattered = !self.one_machine && size > 2 && len_bytes >= SCATTERED_BYTES_MIN;
        let first = |rank| if scattered { view.part(rank) } else { bytes_of(&view.view, 0..len_bytes) };
        let mut step = CollectiveStep::default();
        match index {
            0 if rank == root => step.sends.extend(self.others().map(|to| (to, first(to)))),
            0 => step.recvs.push((root, first(rank))),
            1 if scattered => {
                step.sends.extend(self.others().filter(|&to| to != root).map(|to| (to, view.part(rank))));
                step.recvs.extend(self.others().filter(|_| rank != root).map(|from| (from, view.part(from))));
            }
            _ => return None,
        }
        Some(step)
    }

    fn is_gathered(&self, view: &View) -> bool {
        view.len_bytes() <= PAYLOAD_BYTES_MAX.min(GATHERED_BYTES_MAX / u64::from(self.me.size))
    }

    fn chunk_bytes(&self) -> u64 {
        let step_bytes = if self.one_machine { STEP_BYTES_LOCAL } else { STEP_BYTES_REMOTE };
        (step_bytes / u64::from(self.me.size)).next_multiple_of(CHUNK_BYTES_MIN)
    }

    /// The chunks of the longest part, which is the last.
    fn chunks(&self, split: &Split) -> u64 {
        split.len_bytes(self.me.size - 1).div_ceil(self.chunk_bytes())
    }

    /// A chunk of one rank's part; empty past its end.
    fn chunk(&self, split: &Split, rank: u32, index: u64) -> Range<u64> {
        let part = split.range(rank);
        let at = |index: u64| part.end.min(part.start + index * self.chunk_bytes());
        at(index)..at(index + 1)
    }

    /// Reduces `own` and the other ranks' counterparts of it into `out`, unless it is empty.
    fn reduction(&mut self, op: ReduceOp, dtype: DType, own: View, out: View) -> Result<Option<Reduction>> {
        let (len, size) = (own.len_bytes(), u64::from(self.me.size));
        if len == 0 {
            return Ok(None);
        }
        let slot_bytes = len.next_multiple_of(64);
        let scratch = self.scratch(size * slot_bytes)?;
        let slot = |rank| bytes_of(scratch, rank * slot_bytes..rank * slot_bytes + len);
        let slots = (0..size).map(slot).collect();
        Ok(Some(Reduction { op, dtype, slots, rank: self.me.rank as usize, own, out }))
    }

    fn scratch(&mut self, len_bytes: u64) -> Result<&View> {
        self.scratch.take_if(|scratch| scratch.len_bytes() < len_bytes);
        if let Some(ref scratch) = self.scratch {
            return Ok(scratch);
        }
        let mut words = vec![0u64; len_bytes as usize / 8];
        let data = words.as_mut_ptr().cast();
        // SAFETY: the view covers exactly the vector, which it owns and which nothing else uses.
        let view =
            unsafe { View::from_raw(data, DType::U8, &[len_bytes], None, true, Some(Arc::new(words))) }?;
        Ok(self.scratch.insert(view))
    }
}
