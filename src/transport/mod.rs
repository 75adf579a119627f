//! The back ends that move bytes, behind one set of traits.
//!
//! A [`Backend`] opens a channel over an authenticated link; the channel has an [`OwnerEnd`] and a
//! [`ReaderEnd`]. It knows SG lists of addresses and nothing of keys. Grants, the check after the
//! copy, retries and stall timeouts are in `transfer`, written once.
//!
//! For each piece the owner's end chooses between the two kinds of transfer. One-sided: `expose`
//! describes the memory, and the reader's end reads it (mapped memory, `process_vm_readv`).
//! Two-sided: `serve` sends it when the reader's end pulls (sockets, the ring), or describes it
//! once it is registered (RDMA).
//!
//! These channels move host memory. Those from device to device are in [`device`]. What each
//! transport can do is in `registry`.

mod backends;
mod clearing;
mod completion;
mod config;
#[cfg(test)]
mod conformance;
mod cuda_ipc;
pub(crate) mod device;
mod download;
mod lanes;
pub(crate) mod ordered;
mod rdma;
mod registry;
mod shm;
mod spread;
mod tcp;
mod workers;

use std::pin::Pin;
use std::sync::Arc;

use crate::error::{Error, Result, error};
use crate::id::{OfferId, ReadId};
use crate::layout::{Batch, Selection, SgList};
use crate::link::{Conn, Link};
use crate::memory::View;
use crate::wire::directory::Found;
use crate::wire::message::{ControlMessage, Exposure};
pub(crate) use backends::Backends;
pub(crate) use clearing::{after_clearing, clear, clear_on_host};
pub(crate) use completion::{Completion, Landed, PieceFailure, Pulled, Watermarks};
pub(crate) use config::Config;
pub(crate) use download::Download;
pub use rdma::{NicInfo, NicStats, nics};
pub(crate) use rdma::{Permits, Reach, Word, Words};
#[cfg(test)]
pub(crate) use shm::OfferEntries;
pub(crate) use shm::OwnerMemory;
pub(crate) use shm::{OfferTable, Process, READV_RUN_BYTES_MIN, Terms};
pub(crate) use spread::spread;
pub(crate) use workers::{TaskStatus, Workers};

pub(crate) type Opening<'a, T> = Pin<Box<dyn Future<Output = Result<Box<T>>> + Send + 'a>>;

/// Opens channels. The two calls run at the two ends of one new link, and may talk over it.
pub(crate) trait Backend: Send + Sync {
    fn open_owner<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn OwnerEnd>;
    fn open_reader<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn ReaderEnd>;
}

/// The end whose memory is read. No method waits for the other end. Dropping it releases every read.
pub(crate) trait OwnerEnd: Send {
    /// Describes a piece of a view for a one-sided read, or returns `None` if it is to be served.
    /// What the reader needs first, such as descriptors, is queued on the link as [`ControlMessage`]s.
    fn expose(&mut self, _: &View, _: &SgList, _reaches_unmapped: bool, _: &mut Link) -> Option<Exposure> {
        None
    }

    /// Stands ready to send these pieces, in this order. Each lies in the view at its position.
    ///
    /// # Safety
    /// Each piece stays readable until it is recalled or the read is released.
    unsafe fn serve(&mut self, read: ReadId, pieces: Batch, views: &[View]) -> Result<()>;

    /// Lets go of one served piece. The reader gets other bytes in its place, which fail the check.
    fn recall(&mut self, read: ReadId, piece: usize);

    /// Lets go of all the pieces of a read.
    fn release(&mut self, read: ReadId);

    /// The offers that the [`OfferTable`] holds because this end's reader is copying them.
    fn held(&self) -> Vec<OfferId> {
        Vec::new()
    }

    /// What the permits need, if this end's reader takes such.
    fn words(&self) -> Option<&Words> {
        None
    }

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemoryOwner> {
        None
    }

    fn device_direct(&self) -> Option<&dyn DeviceDirect> {
        None
    }
}

/// One piece of a pull.
#[derive(Debug)]
pub(crate) struct Target<Locator = Option<Box<Exposure>>> {
    /// Its position in the `Ask`, by which the completion names it.
    pub index: u32,
    pub sg_list: SgList,
    /// The SG list lies in it.
    pub view: View,
    /// Where the owner's end has said that the piece is. On a host channel it is `None` for the pieces that
    /// the owner serves, which come in its order.
    pub locator: Locator,
}

/// The end whose memory is written. No method waits for the other end. Dropping it aborts every pull.
pub(crate) trait ReaderEnd: Send {
    /// Starts moving bytes. The end holds `completion` for as long as it may touch a target, and tells it
    /// how far it has written.
    ///
    /// # Safety
    /// The targets stay writable until the completion fires.
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<Target>, completion: Arc<Completion>);

    /// Drops a pull whose completion has been aborted, without waiting for the owner.
    fn abort(&mut self, read: ReadId);

    /// A count that grows while bytes land.
    fn progress(&self) -> u64;

    /// Whether the owner may expose memory that this end has not mapped.
    fn reaches_unmapped(&self) -> bool;

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemoryReader> {
        None
    }

    fn permits(&mut self) -> Option<&mut Permits> {
        None
    }

    fn claimer(&mut self) -> Option<&mut dyn Claimer> {
        if self.permits().is_some() { Some(self.permits()?) } else { Some(self.shared_memory()?) }
    }

    fn device_direct(&self) -> Option<&dyn DeviceDirect> {
        None
    }
}

/// The owner's end of a channel whose reader maps the owner's segments and its [`OfferTable`].
pub(crate) trait SharedMemoryOwner {
    /// Sends an offer's segments, so that the reader can copy the other offers in them without asking.
    fn share_segments(&mut self, view: &View, link: &mut Link);

    /// Called now and then, to tell the reader of segments that have been freed.
    fn unshare_freed(&mut self, link: &mut Link);
}

/// The reader's end of such a channel.
pub(crate) trait SharedMemoryReader: Claimer {
    /// Maps a segment that the owner has shared, or unmaps one that it has freed.
    fn update_segments(&mut self, message: ControlMessage, link: &mut Link) -> Result<()>;

    /// The owner's memory, for a caller that copies claimed pieces by itself.
    fn owner_memory(&self) -> OwnerMemory;
}

/// Where each piece of a claim lies.
pub(crate) type Exposures = smallvec::SmallVec<[Option<Exposure>; 1]>;

/// A reader's end that reads some offers with no message: those in the [`OfferTable`], or those of its [`Permits`].
pub(crate) trait Claimer {
    /// The owner's own answer for a key. That of a permit is only **presumed**, until the pull of a claim confirms it.
    fn find(&self, key: &str) -> Option<Found>;

    /// Where each piece lies, given by its offer, selection and size, or `None` for one that is to be asked for. The
    /// owner lets a read that has claimed pieces finish, as it does after a grant, until it is released.
    fn claim(
        &mut self,
        read: ReadId,
        pieces: &mut dyn ExactSizeIterator<Item = (OfferId, &Selection, u64)>,
    ) -> Exposures;

    /// Whether the offers of a claim are known to have stood until the last byte that it has copied.
    fn stands(&self, read: ReadId) -> bool;

    /// Ends a read's claim, if it has one. True if the owner may be waiting for that.
    fn release(&mut self, read: ReadId, is_copied: bool) -> bool;
}

/// The failure of a presumed piece, of which nothing has been written. Its owner is to be asked for the key.
pub(crate) fn unconfirmed() -> Error {
    error!(Unavailable, "its permit could not be confirmed")
}

/// Either end of a host channel that also reads and writes device memory, with no staging.
pub(crate) trait DeviceDirect {
    /// [`OwnerEnd::expose`] for a piece with a device on either side; `None` if it is to be staged.
    fn expose(&self, view: &View, piece: &SgList) -> Option<Exposure>;

    /// Whether exposed pieces can be pulled straight into all of these targets, which are on one device.
    fn can_write(&self, targets: &mut dyn Iterator<Item = (&SgList, &View)>) -> bool;
}
