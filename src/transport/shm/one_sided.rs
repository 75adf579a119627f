//! The pieces of a pull that the reader copies by itself: from mapped segments, or with `process_vm_readv`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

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

struct Source {
    index: u32,
    sg_list: SgList,
    is_mapped: bool,
    /// The rest of the piece is left alone, and so need not be cleared.
    has_failed: AtomicBool,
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
            let (sg_list, is_mapped) = match locator.map(|exposure| *exposure) {
                Some(Exposure::Mapped(sg_list)) => (sg_list, true),
                Some(Exposure::Unmapped(sg_list)) => (sg_list, false),
                _ => return Err(error!(Io, "the owner exposed memory to a NIC over shm")),
            };
            let fits = sg_list.is_sound() && sg_list.len() == target.len();
            ensure!(fits, Io, "the owner described its memory wrongly");
            sources.push(Source { index, sg_list, is_mapped, has_failed: false.into() });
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
        let (len, total_bytes) = (range.end - range.start, self.completion.len_bytes);
        let OwnerMemory { segments, process, copied_bytes } = &self.owner;
        for (piece, share) in self.targets.split(range) {
            let (source, target) = (&self.sources[piece], self.targets.sg_list(piece));
            if source.has_failed.load(Ordering::Relaxed) {
                continue;
            }
            self.completion.touch(source.index, share.end);
            let result = if source.is_mapped {
                let (start, mut strayed) = (share.start, false);
                let steps = segments.translated(source.sg_list.steps(share, target, start), &mut strayed);
                // SAFETY: translated sources lie in mappings that `self` holds, of memfds that cannot shrink.
                unsafe { copy::run(steps, Stores::between_tensors(total_bytes)) };
                if strayed { Err(error!(Io, "the owner named memory outside its segments")) } else { Ok(()) }
            } else {
                // SAFETY: the caller's contract.
                unsafe { process.read(&source.sg_list, target, share, Stores::for_transfer(total_bytes)) }
            };
            if let Err(error) = result {
                source.has_failed.store(true, Ordering::Relaxed);
                // Once `process_vm_readv` is forbidden, the owner is asked to use the ring.
                let is_retryable = !source.is_mapped && !process.is_readable();
                self.completion.add_failure(PieceFailure { index: source.index, error, is_retryable });
            }
        }
        copied_bytes.fetch_add(len, Ordering::Relaxed);
    }
}
