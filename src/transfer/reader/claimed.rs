//! A read of whole offers that a blocking caller copies by itself, outside the engine's lock, by a claim alone.

use std::sync::Arc;

use super::READ_BYTES;
use crate::id::{OfferId, PeerId, ReadId};
use crate::layout::{Selection, SgList};
use crate::progress::{Counters, Path};
use crate::transport::{Exposures, OwnerMemory, SharedMemoryReader, Workers};
use crate::wire::message::{Exposure, Transport};

/// Its hazards stay set until [`Self::release`].
pub(crate) struct Claimed {
    pub owner: PeerId,
    pub transport: Transport,
    pub(super) read: ReadId,
    sources: Exposures,
    /// `None` unless all of the offers could be claimed.
    memory: Option<OwnerMemory>,
    mapped_bytes: u64,
    pub len_bytes: u64,
}

impl Claimed {
    /// Each offer comes with its size. `None` if they are more than one read takes.
    pub(super) fn new(
        (owner, transport, read): (PeerId, Transport, ReadId),
        end: &mut dyn SharedMemoryReader,
        offers: &[(OfferId, u64)],
    ) -> Option<Self> {
        let len_bytes = offers.iter().fold(0, |sum: u64, offer| sum.saturating_add(offer.1));
        let mut pieces = offers.iter().map(|&(offer, len)| (offer, &Selection::All, len));
        let sources = (len_bytes <= READ_BYTES).then(|| end.claim(read, &mut pieces))?;
        let memory = sources.iter().all(Option::is_some).then(|| end.owner_memory());
        let mapped =
            sources.iter().zip(offers).filter(|(source, _)| matches!(source, Some(Exposure::Mapped(_))));
        let mapped_bytes = mapped.map(|(_, offer)| offer.1).sum();
        Some(Self { owner, transport, read, sources, memory, mapped_bytes, len_bytes })
    }

    /// Copies the offers, once. `None` if nothing has been written, else whether all has.
    ///
    /// # Safety
    /// The targets are writable host memory.
    pub unsafe fn copy(
        &mut self,
        targets: impl Iterator<Item = SgList>,
        workers: &Arc<Workers>,
    ) -> Option<bool> {
        // SAFETY: the caller's contract.
        Some(unsafe { self.memory.take()?.copy_all(&mut self.sources, targets, workers) })
    }

    /// How most of its bytes have come.
    pub(super) fn path(&self) -> Path {
        if self.mapped_bytes > self.len_bytes / 2 { Path::Mapped } else { Path::Readv }
    }

    pub(super) fn count(&self, counters: &Counters) {
        counters.count_received(self.transport, Path::Mapped, self.mapped_bytes);
        counters.count_received(self.transport, Path::Readv, self.len_bytes - self.mapped_bytes);
    }
}
