//! The owner's side of the lanes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::{LaneIo, REQUEST_BYTES, RangeRequest, SCRATCH_BYTES, WINDOW};
use crate::error::{Result, ensure, error};
use crate::id::ReadId;
use crate::layout::{Batch, SgList};
use crate::link::{Link, broken};
use crate::memory::View;
use crate::memory::copy::{self, Stores};
use crate::os::thread::lock;
use crate::transport::OwnerEnd;
use crate::transport::workers::{TURN_BYTES, TaskHandle, TaskStatus, Workers};
use crate::wire::message::Exposure;

/// A lane holds the read lock while it reads the memory, never longer than one call that does not block.
type Served = Arc<RwLock<Batch>>;
type Reads = Arc<Mutex<FxHashMap<ReadId, Served>>>;

#[derive(Debug)]
pub(in crate::transport) struct Sender {
    reads: Reads,
    workers: Arc<Workers>,
    _lanes: Vec<TaskHandle>,
}

impl Sender {
    pub fn new<P: LaneIo>(lanes: Vec<P>, workers: &Arc<Workers>) -> Result<Self> {
        let reads = Reads::default();
        let attach = |io: P| {
            let socket = Arc::clone(io.socket());
            let mut lane =
                SendLane { io, reads: Arc::clone(&reads), input: Vec::new(), requests: VecDeque::new() };
            workers.attach(socket, P::SENDER_EVENTS, move || {
                // Ending the task closes the socket, which tells the reader.
                lane.turn()
                    .inspect_err(|error| tracing::debug!(%error, "a lane ended"))
                    .unwrap_or(TaskStatus::Done)
            })
        };
        let lanes = lanes.into_iter().map(attach).collect::<Result<_>>()?;
        Ok(Self { reads, workers: Arc::clone(workers), _lanes: lanes })
    }

    /// One that only its [`Packer`] reads from.
    pub fn without_lanes(workers: &Arc<Workers>) -> Self {
        Self { reads: Reads::default(), workers: Arc::clone(workers), _lanes: Vec::new() }
    }

    pub fn packer(&self) -> Packer {
        Packer(Arc::clone(&self.reads))
    }
}

impl OwnerEnd for Sender {
    fn expose(&mut self, _: &View, _: &SgList, _: bool, _: &mut Link) -> Option<Exposure> {
        None
    }

    unsafe fn serve(&mut self, read: ReadId, pieces: Batch, _: &[View]) -> Result<()> {
        self.workers.start()?;
        self.release(read);
        lock(&self.reads).insert(read, Arc::new(RwLock::new(pieces)));
        Ok(())
    }

    fn recall(&mut self, read: ReadId, piece: usize) {
        let Some(served) = lock(&self.reads).get(&read).cloned() else { return };
        let mut batch = served.write().unwrap_or_else(PoisonError::into_inner);
        let len = batch.sg_list(piece).len();
        batch.replace(piece, copy::zeros(len));
    }

    fn release(&mut self, read: ReadId) {
        let served = lock(&self.reads).remove(&read);
        if let Some(served) = served {
            let_go(&served);
        }
    }
}

/// Reads what a [`Sender`] serves, under the same rules as a lane.
pub(in crate::transport) struct Packer(Reads);

impl Packer {
    /// Copies a range of a read, or filler if that has been released.
    ///
    /// # Safety
    /// As many bytes as the range has are writable at `address`.
    pub unsafe fn pack(&self, read: ReadId, range: Range<u64>, address: u64) -> Result<()> {
        with_source(&self.0, read, range.end, range, |batch, range| {
            // SAFETY: the caller vouches for the target, and `with_source` for the batch.
            unsafe { copy::gather(batch, range, address, Stores::Packing) };
            Ok(())
        })
    }
}

/// Calls `send` with a readable batch and the range of it that stands for `range` of a read. The
/// reader has asked for the bytes up to `asked_end`.
fn with_source<T>(
    reads: &Reads,
    read: ReadId,
    asked_end: u64,
    range: Range<u64>,
    send: impl FnOnce(&Batch, Range<u64>) -> Result<T>,
) -> Result<T> {
    let served = lock(reads).get(&read).cloned();
    // By the contract of `serve` it is readable while this lock keeps out `recall` and `release`.
    let batch = served.as_ref().map(|served| served.read().unwrap_or_else(PoisonError::into_inner));
    match batch.filter(|batch| batch.len() > 0) {
        Some(batch) => {
            ensure!(asked_end <= batch.len(), Io, "the reader asked for bytes past the end of its grant");
            send(&batch, range)
        }
        None => {
            let len = range.end - range.start;
            send(&Batch::from_iter([copy::zeros(len)]), 0..len)
        }
    }
}

fn let_go(served: &Served) {
    *served.write().unwrap_or_else(PoisonError::into_inner) = Batch::default();
}

impl Drop for Sender {
    fn drop(&mut self) {
        let reads = std::mem::take(&mut *lock(&self.reads));
        reads.values().for_each(let_go);
    }
}

struct SendLane<P> {
    io: P,
    reads: Reads,
    /// The start of a request whose rest has not come.
    input: Vec<u8>,
    requests: VecDeque<RangeRequest>,
}

impl<P: LaneIo> SendLane<P> {
    fn turn(&mut self) -> Result<TaskStatus> {
        let mut sent = 0;
        while sent < TURN_BYTES {
            match self.send_some()? {
                0 if self.read_requests()? => sent += SCRATCH_BYTES as u64,
                0 => return Ok(TaskStatus::Idle),
                len => sent += len,
            }
        }
        Ok(TaskStatus::More)
    }

    fn send_some(&mut self) -> Result<u64> {
        let Some(request) = self.requests.front_mut() else { return Ok(0) };
        let range =
            request.range.start..request.range.end.min(request.range.start.saturating_add(TURN_BYTES));
        let sent = with_source(&self.reads, request.read, request.range.end, range, |batch, range| {
            // SAFETY: `with_source` gives a readable batch.
            unsafe { self.io.send(batch, range) }
        })?;
        request.range.start += sent;
        if request.range.is_empty() {
            self.requests.pop_front();
        }
        Ok(sent)
    }

    /// False once the socket is drained.
    fn read_requests(&mut self) -> Result<bool> {
        let mut buffer = [0; 4 * WINDOW * REQUEST_BYTES];
        match net::recv(self.io.socket(), &mut buffer, RecvFlags::empty()) {
            Ok((0, _)) => return Err(error!(PeerLost, "the reader closed the lane")),
            Ok((len, _)) => self.input.extend(&buffer[..len]),
            Err(Errno::AGAIN) => return Ok(false),
            Err(Errno::INTR) => {}
            Err(cause) => return Err(broken(cause)),
        }
        let (whole, _) = self.input.as_chunks();
        self.requests
            .extend(whole.iter().map(RangeRequest::decode).filter(|request| !request.range.is_empty()));
        self.input.drain(..whole.len() * REQUEST_BYTES);
        ensure!(self.requests.len() <= WINDOW, Io, "the reader has more than {WINDOW} requests on one lane");
        Ok(true)
    }
}
