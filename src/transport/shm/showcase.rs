//! Small offers that a reader on the same machine copies without a message.
//!
//! The owner posts where an offer's bytes are, and takes that down before it lets go of them. So a
//! notice that still stands after the copy is as good as the owner's verdict.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::mapped::Mapped;
use super::readv::Process;
use crate::error::Result;
use crate::id::{OfferId, SegmentId};
use crate::layout::Stream;
use crate::memory::copy::{self, Stores};
use crate::memory::{Board, View};
use crate::os::{self, Fd};

const SHOWN_BYTES_MAX: u64 = 64 << 10;

type Offers = Board<16_384, 8>;

#[derive(Serialize, Deserialize)]
struct Notice {
    address: u64,
    len_bytes: u64,
    /// Its addresses may be those of a freed segment that the reader still has mapped.
    segment: Option<SegmentId>,
}

/// The owner's end, for all of its readers. The engine's lock keeps its callers apart.
#[derive(Debug)]
pub(crate) struct Showcase {
    board: Offers,
    pub(super) memory: Arc<Fd>,
    /// A word that no other process has at this address.
    pub(super) cookie: Box<u64>,
}

impl Showcase {
    pub fn new() -> Result<Self> {
        let (board, memory) = Offers::create()?;
        Ok(Self { board, memory: Arc::new(memory), cookie: Box::new(os::random_u64()?) })
    }

    /// Does nothing unless the view is one short run of host memory. It must stay unchanged until `hide`.
    pub fn show(&self, offer: OfferId, view: &View) {
        if view.len_bytes() <= SHOWN_BYTES_MAX
            && view.device().is_host()
            && let Some((address, len_bytes)) = view.layout().stream().single_run()
            && let segments @ ([] | [_]) = view.segments()
        {
            let segment = segments.first().map(|segment| segment.id);
            self.board.post(offer.0, &Notice { address, len_bytes, segment });
        }
    }

    pub fn hide(&self, offer: OfferId) {
        self.board.take_down(offer.0);
    }

    pub fn hide_all(&self) {
        self.board.wipe();
    }
}

/// A reader's end.
pub(super) struct Window {
    board: Offers,
    cookie: (u64, u64),
}

impl Window {
    /// `cookie` is the address and the value of the owner's.
    pub fn open(memory: &Fd, cookie: (u64, u64)) -> Result<Self> {
        Ok(Self { board: Offers::open(memory)?, cookie })
    }

    /// Copies all of an offer. False leaves the target unspecified.
    ///
    /// # Safety
    /// The target is writable host memory.
    pub unsafe fn copy(&self, offer: OfferId, target: &Stream, mapped: &Mapped, owner: &Process) -> bool {
        let Some((Notice { address, len_bytes, segment }, stamp)) = self.board.read(offer.0) else {
            return false;
        };
        let copied = match segment {
            _ if len_bytes != target.len() => false,
            Some(segment) => mapped.locate(segment, address, len_bytes).is_some_and(|address| {
                let source = Stream::contiguous(address, len_bytes);
                // SAFETY: the source lies in a mapping, and the caller vouches for the target.
                unsafe { copy::run(source.steps(0..len_bytes, target, 0), Stores::Cached) };
                true
            }),
            // SAFETY: the caller's contract.
            None => unsafe { owner.read_run(address, target, self.cookie) },
        };
        copied && self.board.stands(stamp)
    }
}
