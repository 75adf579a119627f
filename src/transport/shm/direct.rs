//! The one-sided pieces of a pull.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::mapped::Mapped;
use super::readv::Process;
use crate::error::{Result, ensure, error};
use crate::layout::{Batch, SgList};
use crate::memory::copy::{self, Stores};
use crate::transport::{Completion, PieceFailure, Workers, spread};
use crate::wire::message::Exposure;

struct Source {
    index: u32,
    exposure: Exposure,
    /// The rest of it is left alone, and so need not be cleared.
    has_failed: AtomicBool,
}

pub(super) struct Direct {
    sources: Vec<Source>,
    targets: Batch,

    mapped: Arc<Mapped>,
    owner: Arc<Process>,
    copied_bytes: Arc<AtomicU64>,
    completion: Arc<Completion>,
}

impl Direct {
    pub fn new(
        mapped: &Arc<Mapped>,
        owner: &Arc<Process>,
        copied_bytes: &Arc<AtomicU64>,
        completion: &Arc<Completion>,
    ) -> Self {
        Self {
            sources: Vec::new(),
            targets: Batch::default(),

            mapped: Arc::clone(mapped),
            owner: Arc::clone(owner),
            copied_bytes: Arc::clone(copied_bytes),
            completion: Arc::clone(completion),
        }
    }

    pub fn push(&mut self, index: u32, exposure: Exposure, target: SgList) -> Result<()> {
        let (Exposure::Mapped(source) | Exposure::Unmapped(source)) = &exposure else {
            return Err(error!(Io, "the owner exposed memory to a NIC over shm"));
        };
        ensure!(
            source.is_sound() && source.len() == target.len(),
            Io,
            "the owner described its memory wrongly"
        );
        self.sources.push(Source { index, exposure, has_failed: false.into() });
        self.targets.push(target);
        Ok(())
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
        let (len, total_bytes) = (range.end - range.start, self.completion.len_bytes());
        for (piece, share) in self.targets.split(range) {
            let (Source { index, exposure, has_failed }, target) =
                (&self.sources[piece], self.targets.sg_list(piece));
            if has_failed.load(Ordering::Relaxed) {
                continue;
            }
            self.completion.touch(*index, share.end);
            let result = match exposure {
                // SAFETY: the caller's contract.
                Exposure::Unmapped(source) => unsafe {
                    self.owner.read(source, target, share, Stores::for_transfer(total_bytes))
                },
                Exposure::Registered(..) => unreachable!("`push` refuses it"),
                Exposure::Mapped(source) => {
                    let (start, mut strayed) = (share.start, false);
                    // SAFETY: translated sources lie in mappings that `self` holds, of memfds that cannot shrink.
                    unsafe {
                        copy::run(
                            self.mapped.translated(source.steps(share, target, start), &mut strayed),
                            Stores::between_tensors(total_bytes),
                        )
                    };
                    if strayed {
                        Err(error!(Io, "the owner named memory outside its segments"))
                    } else {
                        Ok(())
                    }
                }
            };
            if let Err(error) = result {
                has_failed.store(true, Ordering::Relaxed);
                // Once `process_vm_readv` is forbidden, the owner is asked to use the ring.
                let is_retryable = matches!(exposure, Exposure::Unmapped(_)) && !self.owner.is_readable();
                self.completion.add_failure(PieceFailure { index: *index, error, is_retryable });
            }
        }

        self.copied_bytes.fetch_add(len, Ordering::Relaxed);
    }
}
