//! A ring of bytes in shared memory, which one core fills while another drains it.
//!
//! It is small enough to stay in the cache. A side that finds it full or empty polls briefly, then
//! sets its flag and sleeps; the other side then wakes it over the lane's socket. The other side's
//! counter is checked like a message, and our own is never read back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::tuning::StoreTuner;
use crate::error::{Error, Result, ensure, error};
use crate::layout::Batch;
use crate::link::broken;
use crate::memory::copy::{self, Stores};
use crate::memory::{Mapping, sealed_memfd};
use crate::os::thread::spin_until;
use crate::os::{Fd, socket};
use crate::transport::lanes::{LaneIo, REQUEST_BYTES};

const CAPACITY_BYTES: u64 = 2 << 20;
/// Each side passes on this much at a time, so that both work at once.
const BURST_BYTES: u64 = 256 << 10;
const HEADER_BYTES: u64 = 4096;

/// What one side writes, on cache lines of its own.
#[repr(C, align(128))]
struct Cursor {
    moved_bytes: AtomicU64,
    asleep: AtomicU64,
}

#[repr(C)]
struct Header {
    owner: Cursor,
    reader: Cursor,
}

pub(super) struct Ring {
    mapping: Mapping,
    socket: Arc<Fd>,
    moved_bytes: u64,
    tuner: StoreTuner,
}

impl Ring {
    /// The owner's side, and the descriptors for [`Self::open`].
    pub fn create() -> Result<(Self, [Fd; 2])> {
        let memory = sealed_memfd(HEADER_BYTES + CAPACITY_BYTES)?;
        let (ours, theirs) = socket::pair().map_err(|cause| Error::os("create a unix socket", cause))?;
        Ok((Self::open(&memory, ours)?, [memory, theirs]))
    }

    pub fn open(memory: &Fd, socket: Fd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true).map_err(broken)?;
        Ok(Self {
            mapping: Mapping::of_peer(memory, HEADER_BYTES + CAPACITY_BYTES, true)?,
            socket: Arc::new(socket),
            moved_bytes: 0,
            tuner: StoreTuner::default(),
        })
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with an aligned page that cannot shrink, and atomics take any bytes.
        unsafe { &*(self.mapping.address() as *const Header) }
    }

    /// The address and length of the next burst; `None` if the caller is to sleep. The owner may be
    /// `lead` bytes ahead of the other side's counter, and the reader none.
    fn burst(&self, ours: &Cursor, theirs: &Cursor, lead: u64, wanted: u64) -> Result<Option<(u64, u64)>> {
        let available =
            || theirs.moved_bytes.load(Ordering::SeqCst).wrapping_add(lead).wrapping_sub(self.moved_bytes);
        if !spin_until(|| available() > 0) {
            // Either the load below sees their progress, or they see this flag after making it.
            ours.asleep.store(1, Ordering::SeqCst);
        }
        let (available, offset) = (available(), self.moved_bytes % CAPACITY_BYTES);
        ensure!(available <= CAPACITY_BYTES, Io, "the peer damaged the ring");
        let len = available.min(wanted).min(BURST_BYTES - offset % BURST_BYTES);
        Ok((len > 0).then_some((self.mapping.address() + HEADER_BYTES + offset, len)))
    }

    /// Publishes progress, and wakes the other side if it sleeps. A wake-up reads as an empty request.
    fn advance(&self, ours: &Cursor, theirs: &Cursor) -> Result<()> {
        ours.moved_bytes.store(self.moved_bytes, Ordering::SeqCst);
        if theirs.asleep.load(Ordering::SeqCst) != 0 && theirs.asleep.swap(0, Ordering::SeqCst) != 0 {
            match net::send(&self.socket, &[0; REQUEST_BYTES], SendFlags::NOSIGNAL) {
                // A full socket already holds wake-ups.
                Ok(_) | Err(Errno::AGAIN) => {}
                Err(cause) => return Err(broken(cause)),
            }
        }
        Ok(())
    }

    /// Takes the wake-ups that the owner has sent; true if there were any.
    fn take_wakeups(&self) -> Result<bool> {
        match net::recv(&self.socket, &mut [0; 64 * REQUEST_BYTES], RecvFlags::empty()) {
            Ok((0, _)) => Err(error!(PeerLost, "the connection was closed")),
            Ok(_) | Err(Errno::INTR) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(cause) => Err(broken(cause)),
        }
    }
}

impl LaneIo for Ring {
    const SENDER_EVENTS: EventFlags = EventFlags::IN;

    fn socket(&self) -> &Arc<Fd> {
        &self.socket
    }

    unsafe fn send(&mut self, batch: &Batch, range: Range<u64>) -> Result<u64> {
        let Header { owner, reader } = self.header();
        let Some((address, len)) = self.burst(owner, reader, CAPACITY_BYTES, range.end - range.start)? else {
            return Ok(0);
        };
        let has_choice = Stores::for_transfer(batch.len()).bypass_cache();
        let (stores, start) =
            (if has_choice { self.tuner.stores() } else { Stores::Packing }, Instant::now());
        // SAFETY: the caller vouches for the batch, and a burst lies inside the mapping.
        unsafe { copy::gather(batch, range.start..range.start + len, address, stores) };
        if has_choice && len == BURST_BYTES {
            self.tuner.record(start.elapsed());
        }
        self.moved_bytes += len;
        self.advance(&self.header().owner, &self.header().reader).map(|()| len)
    }

    unsafe fn receive(&mut self, batch: &Batch, range: Range<u64>, stores: Stores) -> Result<u64> {
        let Header { owner, reader } = self.header();
        let (address, len) = loop {
            match self.burst(reader, owner, 0, range.end - range.start)? {
                Some(burst) => break burst,
                None if self.take_wakeups()? => {}
                None => return Ok(0),
            }
        };
        // SAFETY: the caller vouches for the batch, and a burst lies inside the mapping.
        unsafe { copy::scatter(address, batch, range.start..range.start + len, stores) };
        self.moved_bytes += len;
        // The caller must hear of the bytes that have landed. A broken socket shows when the ring is empty.
        let _ = self.advance(&self.header().reader, &self.header().owner);
        Ok(len)
    }
}
