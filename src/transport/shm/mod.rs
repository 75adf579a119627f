//! `shm`: three ways to read host memory on the same machine, chosen for each piece.
//!
//! Memory in a segment is mapped and copied. Other memory is read with `process_vm_readv` if that is
//! allowed and the runs are long. The reader does both with no message, by the owner's offer table.
//! Everything else the owner packs into a ring.

mod claims;
mod hazards;
mod offer_table;
mod one_sided;
mod readv;
mod ring;
mod segment_map;
mod tuning;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::lanes::{Receiver, Sender};
use super::registry::{HostSpec, Spec};
use super::{
    Backend, Backends, Claimer, Completion, Config, Exposures, Opening, OwnerEnd, ReaderEnd,
    SharedMemoryOwner, SharedMemoryReader, Target, Workers,
};
use crate::error::{Error, Result, ensure, error};
use crate::id::{OfferId, ReadId, SegmentId};
use crate::layout::{Batch, Selection, SgList};
use crate::limits::SMALL_BYTES_MAX;
use crate::link::{Conn, Link, Rings};
use crate::memory::{Mapping, Segment, View, sealed_memfd};
use crate::os::{self, socket};
use crate::wire::directory::Found;
use crate::wire::message::{ControlMessage, Exposure, ToReader};
use claims::Claims;
#[cfg(test)]
pub(crate) use offer_table::Entries as OfferEntries;
use offer_table::WatchedReader;
pub(crate) use offer_table::{OfferTable, Terms};
use one_sided::OneSidedPull;
pub(crate) use one_sided::OwnerMemory;
pub(crate) use readv::Process;
use ring::Ring;

/// `process_vm_readv` pins pages for each run; below this length the ring is faster.
pub(crate) const READV_RUN_BYTES_MIN: u64 = 16 << 10;
/// A ring keeps two cores busy, one in each process.
const RINGS_MAX: usize = 4;

pub(super) const SPEC: Spec = Spec::Host(HostSpec {
    shares_memory: true,
    fallback: None,
    inline_bytes: |_| SMALL_BYTES_MAX,
    probe,
    enable,
    start,
});

fn enable(_: &mut Config, is_named: bool) -> Result<bool> {
    match probe() {
        Err(reason) if !is_named => {
            tracing::warn!(%reason, "shm cannot be used; falling back to tcp");
            Ok(false)
        }
        probed => probed.map(|_| true),
    }
}

fn start(backends: &mut Backends, config: &Config) -> Result<Arc<dyn Backend>> {
    let offer_table = Arc::clone(backends.offer_table.insert(Arc::new(OfferTable::new()?)));
    let workers = Arc::clone(&backends.workers);
    Ok(Arc::new(Shm { offer_table, cookie: Box::new(os::random_u64()?), workers, readv: config.readv }))
}

fn probe() -> Result<Vec<String>> {
    let usable = sealed_memfd(4096)
        .and_then(|_| socket::pair().map_err(|cause| Error::os("create a unix socket", cause)));
    usable
        .map_err(|error| error!(Unsupported, "{error}; allow memfd_create and unix sockets, or use tcp"))?;
    let mut notes: Vec<_> = readv::obstacle().into_iter().collect();
    let huge_pages = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    if huge_pages.is_ok_and(|setting| setting.contains("[deny]")) {
        notes.push("shared memory cannot use huge pages; set /sys/kernel/mm/transparent_hugepage/shmem_enabled to advise".into());
    }
    Ok(notes)
}

/// The owner's first message. A memfd and a socket for each ring come with it, and then the offer table,
/// the hazards, and the rings to which the link moves.
#[derive(Debug, Serialize, Deserialize)]
struct ChannelInfo {
    rings: usize,
    /// Where the owner keeps `cookie`, for the reader to try `process_vm_readv` on.
    cookie_address: u64,
    cookie: u64,
    clock_ns: u64,
}

struct Shm {
    offer_table: Arc<OfferTable>,
    /// A word that no other process has at this address.
    cookie: Box<u64>,
    workers: Arc<Workers>,
    readv: bool,
}

impl Backend for Shm {
    fn open_owner<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn OwnerEnd> {
        Box::pin(async move {
            let mut rings = Vec::new();
            for _ in 0..(self.workers.count / 2).clamp(1, RINGS_MAX) {
                let (ring, for_reader) = Ring::create()?;
                for_reader.into_iter().for_each(|fd| conn.link().queue_fd(Arc::new(fd)));
                rings.push(ring);
            }
            let (reader, hazards) = self.offer_table.admit()?;
            conn.link().queue_fd(Arc::clone(&self.offer_table.memory));
            let (messages, memory) = Rings::create()?;
            [hazards, memory].into_iter().for_each(|fd| conn.link().queue_fd(Arc::new(fd)));
            let (cookie, cookie_address) = (*self.cookie, (&raw const *self.cookie).addr() as u64);
            let clock_ns = offer_table::clock_ns();
            conn.send(&ChannelInfo { rings: rings.len(), cookie_address, cookie, clock_ns }).await?;
            conn.receive::<()>().await?;
            conn.link().move_to(messages);
            let sender = Sender::new(rings, &self.workers)?;
            Ok(Box::new(Owner { sender, reader, shared: FxHashMap::default(), readv: self.readv }) as _)
        })
    }

    fn open_reader<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn ReaderEnd> {
        Box::pin(async move {
            let info: ChannelInfo = conn.receive().await?;
            ensure!((1..=RINGS_MAX).contains(&info.rings), Io, "the owner offered {} rings", info.rings);
            let link = conn.link();
            let open_ring = |_| Ring::open(&link.take_fd()?, link.take_fd()?);
            let rings = (0..info.rings).map(open_ring).collect::<Result<_>>()?;
            let claims = Claims::open(&link.take_fd()?, &link.take_fd()?, info.clock_ns)?;
            let messages = Rings::open(&link.take_fd()?)?;
            let pid = socket::remote_pid(link.socket()).filter(|_| self.readv);
            let process = Arc::new(Process::probe(pid, info.cookie_address, info.cookie));
            conn.send(&()).await?;
            conn.link().move_to(messages);
            let (receiver, workers) = (Receiver::new(rings, &self.workers)?, Arc::clone(&self.workers));
            let (segments, copied_bytes) = Default::default();
            let owner = OwnerMemory { segments, process, copied_bytes };
            Ok(Box::new(Reader { receiver, claims, workers, owner, one_sided: Vec::new() }) as _)
        })
    }
}

struct Owner {
    sender: Sender,
    reader: WatchedReader,
    /// The segments that the reader has mapped.
    shared: FxHashMap<SegmentId, Weak<Segment>>,
    readv: bool,
}

impl Owner {
    fn share(&mut self, view: &View, link: &mut Link) {
        for segment in view.segments() {
            if !self.shared.contains_key(&segment.id) {
                // The new segment may have the addresses of a freed one, which must go first.
                self.unshare_freed(link);
                self.shared.insert(segment.id, Arc::downgrade(segment));
                let (id, address, len_bytes) =
                    (segment.id, segment.mapping.address(), segment.mapping.len_bytes());
                link.queue_fd(Arc::clone(&segment.fd));
                link.queue(&ToReader::Control(ControlMessage::Segment { id, address, len_bytes }));
            }
        }
    }
}

impl OwnerEnd for Owner {
    fn expose(&mut self, view: &View, piece: &SgList, may_readv: bool, link: &mut Link) -> Option<Exposure> {
        if view.segments().is_empty() {
            let is_readable = self.readv && may_readv && piece.run_bytes() >= READV_RUN_BYTES_MIN;
            return is_readable.then(|| Exposure::Unmapped(piece.clone()));
        }
        self.share(view, link);
        Some(Exposure::Mapped(piece.clone()))
    }

    unsafe fn serve(&mut self, read: ReadId, pieces: Batch, views: &[View]) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.sender.serve(read, pieces, views) }
    }

    fn recall(&mut self, read: ReadId, piece: usize) {
        self.sender.recall(read, piece);
    }

    fn release(&mut self, read: ReadId) {
        self.sender.release(read);
    }

    fn held(&self) -> Vec<OfferId> {
        self.reader.held()
    }

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemoryOwner> {
        Some(self)
    }
}

impl SharedMemoryOwner for Owner {
    fn share_segments(&mut self, view: &View, link: &mut Link) {
        self.share(view, link);
    }

    fn unshare_freed(&mut self, link: &mut Link) {
        for (id, _) in self.shared.extract_if(|_, segment| segment.strong_count() == 0) {
            link.queue(&ToReader::Control(ControlMessage::Freed { id }));
        }
    }
}

struct Reader {
    receiver: Receiver,
    claims: Claims,
    workers: Arc<Workers>,
    owner: OwnerMemory,
    /// The one-sided pulls that may still be running.
    one_sided: Vec<Weak<Completion>>,
}

impl ReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, mut targets: Vec<Target>, completion: Arc<Completion>) {
        let served = targets.extract_if(.., |target| target.locator.is_none()).collect();
        let exposed = targets
            .into_iter()
            .filter_map(|Target { index, sg_list, locator, .. }| Some((index, *locator?, sg_list)));
        let one_sided = match OneSidedPull::new(exposed, self.owner.clone(), Some(Arc::clone(&completion))) {
            Ok(one_sided) => one_sided,
            Err(error) => return completion.abort(&error),
        };
        self.one_sided.retain(|pull| pull.strong_count() > 0);
        self.one_sided.push(Arc::downgrade(&completion));
        // SAFETY: the same contract.
        unsafe {
            self.receiver.pull(read, served, Arc::clone(&completion));
            one_sided.start(&self.workers, &completion);
        }
    }

    fn abort(&mut self, read: ReadId) {
        self.receiver.abort(read);
    }

    fn progress(&self) -> u64 {
        self.receiver.progress() + self.owner.copied_bytes.load(Ordering::Relaxed)
    }

    fn reaches_unmapped(&self) -> bool {
        self.owner.process.is_readable()
    }

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemoryReader> {
        Some(self)
    }
}

impl Claimer for Reader {
    fn find(&self, key: &str) -> Option<Found> {
        self.claims.find(key)
    }

    fn claim(
        &mut self,
        read: ReadId,
        pieces: &mut dyn ExactSizeIterator<Item = (OfferId, &Selection, u64)>,
    ) -> Exposures {
        self.claims.claim(read, pieces, &self.owner)
    }

    fn stands(&self, read: ReadId) -> bool {
        self.claims.stands(read)
    }

    fn release(&mut self, read: ReadId, is_copied: bool) -> bool {
        self.claims.release(read, is_copied)
    }
}

impl SharedMemoryReader for Reader {
    fn owner_memory(&self) -> OwnerMemory {
        self.owner.clone()
    }

    fn update_segments(&mut self, message: ControlMessage, link: &mut Link) -> Result<()> {
        let mapped = Arc::make_mut(&mut self.owner.segments);
        match message {
            ControlMessage::Segment { id, address, len_bytes } => {
                mapped.insert(id, address, Mapping::of_peer(&link.take_fd()?, len_bytes, false)?)
            }
            ControlMessage::Freed { id } => mapped.remove(id),
        }
        Ok(())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let cause = error!(PeerLost, "the link was closed");
        self.one_sided.iter().filter_map(Weak::upgrade).for_each(|completion| completion.abort(&cause));
    }
}
