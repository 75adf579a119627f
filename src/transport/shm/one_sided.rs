//! The pieces of a pull that the reader copies by itself: from mapped segments, or with `process_vm_readv`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::READV_RUN_BYTES_MIN;
use super::readv::Process;
use super::segment_map::SegmentMap;
use super::tuning::tuned;
use crate::error::{Result, ensure, error};
use crate::layout::{Batch, SgList};
use crate::memory::copy::{self, Stores};
use crate::transport::spread::{THREAD_BYTES, spread_and_wait};
use crate::transport::{Completion, PieceFailure, Workers, spread};
use crate::wire::message::Exposure;

/// The reader's two ways into the owner's memory.
#[derive(Clone)]
pub(crate) struct OwnerMemory {
    /// Copied on change, so that a running pull keeps the mappings that it started with.
    pub(super) segments: Arc<SegmentMap>,
    pub(super) process: Arc<Process>,
    pub(super) copied_bytes: Arc<AtomicU64>,
}

impl OwnerMemory {
    /// Copies each of the sources, which it may take, to its target. It returns when nothing writes those any more.
    /// False if any has failed.
    ///
    /// # Safety
    /// The targets are writable host memory.
    pub unsafe fn copy_all(
        &self,
        sources: &mut [Option<Exposure>],
        mut targets: impl Iterator<Item = SgList>,
        workers: &Arc<Workers>,
    ) -> bool {
        if let [Some(source @ (Exposure::Mapped(sg_list) | Exposure::Unmapped(sg_list)))] = &*sources
            && let len @ ..=THREAD_BYTES = sg_list.len()
            && let Some(target) = targets.next()
        {
            // SAFETY: the caller's contract.
            return check(source, &target)
                .and_then(|()| unsafe { self.copy(source, &target, 0..len, Stores::Cached) })
                .is_ok();
        }
        let pieces =
            sources.iter_mut().zip(targets).filter_map(|(source, target)| Some((0, source.take()?, target)));
        let Ok(pull) = OneSidedPull::new(pieces, self.clone(), None) else { return false };
        // SAFETY: the caller's contract, and no copy outlasts the call.
        spread_and_wait(workers, pull.targets.len(), move |range| unsafe { pull.copy(range) })
    }

    /// Copies a range of a piece to the same range of `target`.
    ///
    /// # Safety
    /// The target is writable.
    unsafe fn copy(
        &self,
        source: &Exposure,
        target: &SgList,
        range: Range<u64>,
        stores: Stores,
    ) -> Result<()> {
        match source {
            Exposure::Mapped(source) => {
                let (start, mut strayed) = (range.start, false);
                let steps = self.segments.translated(source.steps(range, target, start), &mut strayed);
                // SAFETY: translated sources lie in mappings that `self` holds, of memfds that cannot shrink.
                unsafe { copy::run(steps, stores) };
                ensure!(!strayed, Io, "the owner named memory outside its segments");
                Ok(())
            }
            // SAFETY: the caller's contract.
            Exposure::Unmapped(source) => unsafe { self.process.read(source, target, range, stores) },
            Exposure::Registered(..) => Err(error!(Io, "the owner exposed memory to a NIC over shm")),
        }
    }
}

fn check(source: &Exposure, target: &SgList) -> Result<()> {
    let (Exposure::Mapped(sg_list) | Exposure::Unmapped(sg_list)) = source else {
        return Err(error!(Io, "the owner exposed memory to a NIC over shm"));
    };
    ensure!(
        sg_list.is_sound() && sg_list.len() == target.len(),
        Io,
        "the owner described its memory wrongly"
    );
    Ok(())
}

struct Source {
    index: u32,
    exposure: Exposure,
    /// The rest of the piece is left alone, and so need not be cleared.
    has_failed: AtomicBool,
}

impl Source {
    /// Its addresses in the owner, unless it is mapped.
    fn unmapped(&self) -> Option<&SgList> {
        let Exposure::Unmapped(sg_list) = &self.exposure else { return None };
        Some(sg_list)
    }
}

pub(super) struct OneSidedPull {
    sources: Vec<Source>,
    targets: Batch,
    owner: OwnerMemory,
    /// Hears what has been written, and why a piece has failed.
    completion: Option<Arc<Completion>>,
}

impl OneSidedPull {
    /// Each piece has its index in the read, its source and its target.
    pub fn new(
        pieces: impl Iterator<Item = (u32, Exposure, SgList)>,
        owner: OwnerMemory,
        completion: Option<Arc<Completion>>,
    ) -> Result<Self> {
        let len = pieces.size_hint().1.unwrap_or(0);
        let (mut sources, mut targets) = (Vec::with_capacity(len), Batch::with_capacity(len));
        for (index, exposure, target) in pieces {
            check(&exposure, &target)?;
            sources.push(Source { index, exposure, has_failed: false.into() });
            targets.push(target);
        }
        Ok(Self { sources, targets, owner, completion })
    }

    /// # Safety
    /// The targets stay writable until the completion fires.
    pub unsafe fn start(self, workers: &Arc<Workers>, completion: &Arc<Completion>) {
        spread(workers, self.targets.len(), completion, move |range| {
            // SAFETY: the caller's contract; `spread` holds the completion.
            unsafe { self.copy(range.clone()) };
            self.owner.copied_bytes.fetch_add(range.end - range.start, Ordering::Relaxed);
        });
    }

    /// The size of the whole transfer, of which other ways may move a part.
    fn total_bytes(&self) -> u64 {
        self.completion.as_ref().map_or(self.targets.len(), |completion| completion.len_bytes)
    }

    fn touch(&self, piece: usize, end: u64) {
        self.completion.as_ref().inspect(|completion| completion.touch(self.sources[piece].index, end));
    }

    /// False if a piece of the range has failed.
    ///
    /// # Safety
    /// The targets are writable.
    unsafe fn copy(&self, range: Range<u64>) -> bool {
        // SAFETY: the caller's contract.
        let copy = |stores| unsafe {
            let has_failed = |(piece, share): &(_, Range<_>)| !self.copy_piece(*piece, share.clone(), stores);
            self.copy_together(range.clone(), stores)
                || self.targets.split(range.clone()).filter(has_failed).count() == 0
        };
        let stores = Stores::between_tensors(self.total_bytes());
        let is_unmapped = |(piece, _): (usize, _)| self.sources[piece].unmapped().is_some();
        if stores.bypass_cache() && !range.is_empty() && self.targets.split(range.clone()).all(is_unmapped) {
            return tuned(range.end - range.start, copy);
        }
        copy(stores)
    }

    /// Reads many small pieces with few system calls. After false, each is to be copied on its own.
    ///
    /// # Safety
    /// The targets are writable.
    unsafe fn copy_together(&self, range: Range<u64>, stores: Stores) -> bool {
        let shares = || self.targets.split(range.clone());
        let is_cached = !stores.bypass_cache();
        let is_small = |(piece, share): (usize, Range<u64>)| {
            let source = &self.sources[piece];
            source.unmapped().is_some()
                && !source.has_failed.load(Ordering::Relaxed)
                && (is_cached || share.end - share.start < READV_RUN_BYTES_MIN)
        };
        if shares().nth(1).is_none() || !shares().all(is_small) {
            return false;
        }
        shares().for_each(|(piece, share)| self.touch(piece, share.end));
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
    unsafe fn copy_piece(&self, piece: usize, share: Range<u64>, stores: Stores) -> bool {
        let (Source { index, exposure, has_failed }, target) =
            (&self.sources[piece], self.targets.sg_list(piece));
        if has_failed.load(Ordering::Relaxed) {
            return false;
        }
        self.touch(piece, share.end);
        // SAFETY: the caller's contract.
        let Err(error) = (unsafe { self.owner.copy(exposure, target, share, stores) }) else {
            return true;
        };
        has_failed.store(true, Ordering::Relaxed);
        // Once `process_vm_readv` is forbidden, the owner is asked to use the ring.
        let is_retryable = matches!(exposure, Exposure::Unmapped(_)) && !self.owner.process.is_readable();
        if let Some(completion) = &self.completion {
            completion.add_failure(PieceFailure { index: *index, error, is_retryable });
        }
        false
    }
}
