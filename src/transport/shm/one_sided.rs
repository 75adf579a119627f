//! The pieces of a pull that the reader copies by itself: from mapped segments, or with `process_vm_readv`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::READV_RUN_BYTES_MIN;
use super::readv::Process;
use super::segment_map::SegmentMap;
use crate::error::{Result, ensure, error};
use crate::layout::{Batch, SgList};
use crate::memory::copy::{self, Stores};
use crate::transport::{Completion, PieceFailure, Target, Workers, spread};
use crate::wire::message::Exposure;

/// The reader's two ways into the owner's memory.
#[derive(Clone)]
pub(super) struct OwnerMemory {
    /// Copied on change, so that a running pull keeps the mappings that it started with.
    pub segments: Arc<SegmentMap>,
    pub process: Arc<Process>,
    pub copied_bytes: Arc<AtomicU64>,
}

impl OwnerMemory {
    /// Copies a range of a piece to the same range of `target`, as part of a transfer of `total_bytes`.
    ///
    /// # Safety
    /// The target is writable.
    pub unsafe fn copy(
        &self,
        source: &Exposure,
        target: &SgList,
        range: Range<u64>,
        total_bytes: u64,
    ) -> Result<()> {
        match source {
            Exposure::Mapped(source) => {
                let (start, mut strayed) = (range.start, false);
                let steps = self.segments.translated(source.steps(range, target, start), &mut strayed);
                // SAFETY: translated sources lie in mappings that `self` holds, of memfds that cannot shrink.
                unsafe { copy::run(steps, Stores::between_tensors(total_bytes)) };
                ensure!(!strayed, Io, "the owner named memory outside its segments");
                Ok(())
            }
            // SAFETY: the caller's contract.
            Exposure::Unmapped(source) => unsafe {
                self.process.read(source, target, range, Stores::for_transfer(total_bytes))
            },
            Exposure::Registered(..) => Err(error!(Io, "the owner exposed memory to a NIC over shm")),
        }
    }
}

struct Source {
    index: u32,
    exposure: Box<Exposure>,
    /// The rest of the piece is left alone, and so need not be cleared.
    has_failed: AtomicBool,
}

impl Source {
    /// Its addresses in the owner, unless it is mapped.
    fn unmapped(&self) -> Option<&SgList> {
        let Exposure::Unmapped(sg_list) = &*self.exposure else { return None };
        Some(sg_list)
    }
}

pub(super) struct OneSidedPull {
    sources: Vec<Source>,
    targets: Batch,
    owner: OwnerMemory,
    completion: Arc<Completion>,
}

impl OneSidedPull {
    pub fn new(exposed: Vec<Target>, owner: &OwnerMemory, completion: &Arc<Completion>) -> Result<Self> {
        let (mut sources, mut targets) = (Vec::new(), Batch::default());
        for Target { index, sg_list: target, locator, .. } in exposed {
            let Some(Exposure::Mapped(sg_list) | Exposure::Unmapped(sg_list)) = locator.as_deref() else {
                return Err(error!(Io, "the owner exposed memory to a NIC over shm"));
            };
            let fits = sg_list.is_sound() && sg_list.len() == target.len();
            ensure!(fits, Io, "the owner described its memory wrongly");
            sources.extend(locator.map(|exposure| Source { index, exposure, has_failed: false.into() }));
            targets.push(target);
        }
        Ok(Self { sources, targets, owner: owner.clone(), completion: Arc::clone(completion) })
    }

    /// # Safety
    /// The targets stay writable until the completion fires.
    pub unsafe fn start(self, workers: &Arc<Workers>) {
        let completion = Arc::clone(&self.completion);
        // SAFETY: the caller's contract; `self` holds the completion.
        spread(workers, self.targets.len(), &completion, move |range| unsafe { self.copy(range) });
    }

    /// # Safety
    /// The targets are writable.
    unsafe fn copy(&self, range: Range<u64>) {
        // SAFETY: the caller's contract.
        unsafe {
            if !self.copy_together(range.clone()) {
                self.targets.split(range.clone()).for_each(|(piece, share)| self.copy_piece(piece, share));
            }
        }
        self.owner.copied_bytes.fetch_add(range.end - range.start, Ordering::Relaxed);
    }

    /// Reads many small pieces with few system calls. After false, each is to be copied on its own.
    ///
    /// # Safety
    /// The targets are writable.
    unsafe fn copy_together(&self, range: Range<u64>) -> bool {
        let shares = || self.targets.split(range.clone());
        let is_cached = !Stores::for_transfer(self.completion.len_bytes).bypass_cache();
        let is_small = |(piece, share): (usize, Range<u64>)| {
            let source = &self.sources[piece];
            source.unmapped().is_some()
                && !source.has_failed.load(Ordering::Relaxed)
                && (is_cached || share.end - share.start < READV_RUN_BYTES_MIN)
        };
        if shares().nth(1).is_none() || !shares().all(is_small) {
            return false;
        }
        shares().for_each(|(piece, share)| self.completion.touch(self.sources[piece].index, share.end));
        let sources = shares()
            .flat_map(|(piece, share)| self.sources[piece].unmapped().map(|source| source.runs(share)));
        let len_bytes = range.end - range.start;
        // SAFETY: the caller's contract.
        unsafe {
            self.owner.process.read_runs(sources.flatten(), self.targets.runs(range.clone()), len_bytes)
        }
        .is_ok()
    }

    /// # Safety
    /// The targets are writable.
    unsafe fn copy_piece(&self, piece: usize, share: Range<u64>) {
        let (Source { index, exposure, has_failed }, target) =
            (&self.sources[piece], self.targets.sg_list(piece));
        if has_failed.load(Ordering::Relaxed) {
            return;
        }
        self.completion.touch(*index, share.end);
        // SAFETY: the caller's contract.
        if let Err(error) = unsafe { self.owner.copy(exposure, target, share, self.completion.len_bytes) } {
            has_failed.store(true, Ordering::Relaxed);
            // Once `process_vm_readv` is forbidden, the owner is asked to use the ring.
            let is_retryable =
                matches!(**exposure, Exposure::Unmapped(_)) && !self.owner.process.is_readable();
            self.completion.add_failure(PieceFailure { index: *index, error, is_retryable });
        }
    }
}
