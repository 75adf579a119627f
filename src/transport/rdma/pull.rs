//! One pull at the reader: what is left of it, and how each of its pieces travels.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::buffer::SLOT_BYTES;
use super::chain::Chain;
use super::control::Description;
use super::look::Step;
use super::registrar::MemoryKeys;
use crate::error::{Error, Result, ensure, error};
use crate::layout::{Batch, SgList};
use crate::memory::View;
use crate::transport::{Completion, PieceFailure, Target};
use crate::wire::message::Exposure;
use crate::wire::regions::Table;

/// Which sides copy through a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct CopyMode {
    pub owner_packs: bool,
    pub reader_unpacks: bool,
}

impl CopyMode {
    pub fn needs_slot(self) -> bool {
        self.owner_packs || self.reader_unpacks
    }
}

/// A slot as one side of a chain: its address and its keys.
pub(super) type SlotSide<'a> = Option<(u64, &'a Table)>;

pub(super) struct Pull {
    pub targets: Batch,
    /// How the completion names each piece.
    pub indices: Vec<u32>,
    /// They own the registrations that the NIC writes through.
    pub views: Vec<View>,
    pub ours: Option<MemoryKeys>,
    pub theirs: Option<Description>,
    /// Bytes that no rail or slot has taken.
    pub untaken: VecDeque<Range<u64>>,
    pub unlanded_bytes: u64,
    /// Its chains that a NIC may be writing.
    pub posted: usize,
    /// It starts again over `tcp`, once nothing is posted.
    pub falls_back: bool,
    /// The owner has only exposed its pieces, and can neither pack nor send them.
    pub exposed: bool,
    /// Set if the read is claimed.
    pub step: Option<Step>,
    /// It drops last.
    pub completion: Arc<Completion>,
}

impl Pull {
    pub fn new(targets: Vec<Target>, completion: Arc<Completion>) -> Self {
        let (mut batch, mut indices, mut views) = (Batch::default(), Vec::new(), Vec::new());
        for Target { index, sg_list, view, .. } in targets {
            batch.push(sg_list);
            indices.push(index);
            views.push(view);
        }
        let len = batch.len();
        Self {
            targets: batch,
            indices,
            views,
            ours: None,
            theirs: None,
            untaken: (len > 0).then_some(0..len).into_iter().collect(),
            unlanded_bytes: len,
            posted: 0,
            falls_back: false,
            exposed: false,
            step: None,
            completion,
        }
    }

    /// One whose targets all have exposures.
    pub fn of_exposed(mut targets: Vec<Target>, completion: Arc<Completion>) -> Result<Self> {
        let mut description = Description::default();
        for target in &mut targets {
            let Some(Exposure::Registered(sg_list, table)) = target.locator.take().map(|exposure| *exposure)
            else {
                return Err(error!(Io, "the owner exposed memory of its own machine over rdma"));
            };
            description.sg_lists.push(sg_list);
            description.keys.push(table);
        }
        let mut pull = Self { exposed: true, ..Self::new(targets, completion) };
        pull.describe(description).map(|()| pull)
    }

    /// One that fills `target` through a slot, and has no part in its completion but to hold it.
    pub fn of_look(
        (source, table): (SgList, Table),
        target: SgList,
        step: Step,
        completion: Arc<Completion>,
    ) -> Self {
        let mut theirs = Description { sg_lists: vec![source], keys: MemoryKeys::default() };
        theirs.keys.push(table);
        Self {
            untaken: std::iter::once(0..target.len()).collect(),
            unlanded_bytes: target.len(),
            targets: [target].into_iter().collect(),
            theirs: Some(theirs),
            exposed: true,
            step: Some(step),
            ..Self::new(Vec::new(), completion)
        }
    }

    pub fn is_look(&self) -> bool {
        self.step.as_ref().is_some_and(Step::is_look)
    }

    /// A NIC is about to write these bytes.
    pub fn touch(&self, range: Range<u64>) {
        if !self.is_look() {
            self.completion.touch_batch(&self.targets, &self.indices, range);
        }
    }

    /// The owner's NIC has refused the key for this byte, so the owner has withdrawn and freed something.
    pub fn handle_stale_key(&mut self, position: u64) {
        match (&mut self.theirs, self.targets.split(position..position + 1).next()) {
            (Some(theirs), Some((piece, _))) if self.exposed => {
                theirs.keys.refuse(piece, error!(Unsupported, "its memory is no longer registered"))
            }
            // It packs the rest, with filler for what has gone.
            (theirs, _) => *theirs = Some(Description::default()),
        }
    }

    /// The piece in which these bytes begin, if it is exposed.
    fn exposed_piece(&self, range: &Range<u64>) -> Option<usize> {
        let (piece, _) = self.targets.split(range.clone()).find(|(_, share)| !share.is_empty())?;
        self.exposed.then_some(piece)
    }

    /// Whether these bytes begin in an exposed piece whose key has been refused.
    pub fn is_withdrawn(&self, range: &Range<u64>) -> bool {
        let piece = self.exposed_piece(range).zip(self.theirs.as_ref());
        piece.is_some_and(|(piece, theirs)| theirs.keys.of(piece).is_err())
    }

    /// Whether they begin in an exposed piece that has lost a key on either side. Asked for again, it is staged.
    pub fn needs_staging(&self, range: &Range<u64>) -> bool {
        let piece = self.exposed_piece(range).zip(self.ours.as_ref());
        self.is_withdrawn(range)
            || piece.is_some_and(|(piece, ours)| {
                matches!(ours.of(piece), Ok(None)) && !self.targets.sg_list(piece).device().is_host()
            })
    }

    /// Makes what the NICs have written visible to a device's kernels.
    pub fn flush(&mut self) {
        if let Some(device) = self.views.iter().find_map(View::accelerator)
            && device.properties.nic_access.needs_flush
            && let Err(error) = device.enter().and_then(|runtime| runtime.flush_nic_writes())
        {
            self.indices.iter().for_each(|&index| self.completion.fail_piece(index, error.clone()));
        }
    }

    pub fn describe(&mut self, description: Description) -> Result<()> {
        let Description { sg_lists, keys } = &description;
        for piece in (0..self.indices.len()).filter(|&piece| matches!(keys.of(piece), Ok(Some(_)))) {
            let len = self.targets.sg_list(piece).len();
            let fits = sg_lists.get(piece).is_some_and(|source| source.is_sound() && source.len() == len);
            ensure!(fits, Io, "the owner described its memory wrongly");
        }
        self.theirs = Some(description);
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        !self.falls_back && !self.completion.is_aborted()
    }

    fn tables(&self, piece: usize) -> Option<Result<(Option<&Table>, Option<&Table>)>> {
        Some(match (self.theirs.as_ref()?.keys.of(piece), self.ours.as_ref()?.of(piece)) {
            (Err(error), _) => Err(error.clone()),
            (_, Err(error)) => Err(error.context("this peer, reading from it")),
            (_, Ok(None)) if !self.targets.sg_list(piece).device().is_host() => {
                Err(error!(Unsupported, "no NIC reaches the target"))
            }
            (Ok(theirs), Ok(ours)) => Ok((theirs, ours)),
        })
    }

    fn mode(&self, piece: usize) -> Option<Result<CopyMode>> {
        let lacks_keys = self.tables(piece)?.map(|(theirs, ours)| (theirs.is_none(), ours.is_none()));
        Some(lacks_keys.map(|(owner_packs, reader_unpacks)| CopyMode { owner_packs, reader_unpacks }))
    }

    /// The next bytes that go one way, which stay untaken; `None` if there are none, or no keys yet.
    /// They are at most `reach_bytes`, or a slot's size if they need one.
    pub fn next(&self, reach_bytes: u64) -> Option<(Range<u64>, Result<CopyMode>)> {
        let rest = self.untaken.front().filter(|_| self.is_running())?;
        let (first, share) = self.targets.split(rest.clone()).next()?;
        let mode = match self.mode(first)? {
            Ok(mode) => mode,
            Err(error) => return Some((rest.start..rest.start + (share.end - share.start), Err(error))),
        };
        let reach_bytes = if mode.needs_slot() { SLOT_BYTES } else { reach_bytes };
        let reached = self.targets.split(rest.start..rest.end.min(rest.start + reach_bytes));
        let alike =
            reached.take_while(|(piece, share)| share.is_empty() || self.mode(*piece) == Some(Ok(mode)));
        let len_bytes: u64 = alike.map(|(_, share)| share.end - share.start).sum();
        Some((rest.start..rest.start + len_bytes, Ok(mode)))
    }

    /// Takes the first bytes of what [`Self::next`] gave.
    pub fn take(&mut self, len_bytes: u64) {
        self.untaken[0].start += len_bytes;
        self.untaken.pop_front_if(|rest| rest.is_empty());
    }

    pub fn give_back(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.untaken.push_front(range);
        }
    }

    /// Gives up bytes that have been taken, and so their pieces.
    pub fn fail(&mut self, range: Range<u64>, error: &Error, is_retryable: bool) {
        self.unlanded_bytes -= range.end - range.start;
        if self.is_look() {
            return;
        }
        for (piece, _) in self.targets.split(range).filter(|(_, share)| !share.is_empty()) {
            let (index, error) = (self.indices[piece], error.clone());
            self.completion.add_failure(PieceFailure { index, error, is_retryable });
        }
    }

    /// Fills a chain with the first bytes of `range`, between the owner's and the reader's NIC in `nics`.
    pub fn plan(
        &self,
        range: &Range<u64>,
        (source_slot, target_slot): (SlotSide<'_>, SlotSide<'_>),
        nics: (usize, usize),
        chain: &mut Chain,
    ) -> Result<()> {
        let strayed = || error!(Io, "the owner named memory that it has not registered");
        let sources = &self.theirs.as_ref().ok_or_else(strayed)?.sg_lists;
        for (piece, share) in self.targets.split(range.clone()).filter(|(_, share)| !share.is_empty()) {
            let (at, len) = (chain.len_bytes, share.end - share.start);
            let (theirs, ours) = self.tables(piece).ok_or_else(strayed)??;
            let [packed_source, packed_target] = [source_slot, target_slot].map(|slot| {
                slot.map(|(address, table)| (SgList::contiguous(address.wrapping_add(at), len), table))
            });
            let (source, source_start, source_table) = match &packed_source {
                Some((sg_list, table)) => (sg_list, 0, *table),
                None => theirs.map(|table| (&sources[piece], share.start, table)).ok_or_else(strayed)?,
            };
            let (target, target_start, target_table) = match &packed_target {
                Some((sg_list, table)) => (sg_list, 0, *table),
                None => (self.targets.sg_list(piece), share.start, ours.ok_or_else(strayed)?),
            };
            let steps = source.device_steps(source_start..source_start + len, target, target_start);
            chain.extend(steps, (source_table, nics.0), (target_table, nics.1)).ok_or_else(strayed)?;
            if chain.is_full() {
                break;
            }
        }
        Ok(())
    }
}
