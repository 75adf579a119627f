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
use crate::layout::Batch;
use crate::link::broken;
use crate::memory::{View, copy};
use crate::os::thread::lock;
use crate::transport::OwnerEnd;
use crate::transport::workers::{TURN_BYTES, TaskHandle, TaskStatus, Workers};

/// A lane holds the read lock while it reads the memory, never longer than one call that does not block.
type Served = Arc<RwLock<Batch>>;

/// What a [`Sender`] serves. Its lanes read from here, and so may its back end.
#[derive(Clone, Default)]
pub(in crate::transport) struct ServedReads(Arc<Mutex<FxHashMap<ReadId, Served>>>);

pub(in crate::transport) struct Sender {
    pub reads: ServedReads,
    workers: Arc<Workers>,
    _lanes: Vec<TaskHandle>,
}

impl Sender {
    pub fn new<P: LaneIo>(lanes: Vec<P>, workers: &Arc<Workers>) -> Result<Self> {
        let reads = ServedReads::default();
        let attach = |io: P| {
            let socket = Arc::clone(io.socket());
            let mut lane =
                SendLane { io, reads: reads.clone(), input: Vec::new(), requests: VecDeque::new() };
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
}

impl OwnerEnd for Sender {
    unsafe fn serve(&mut self, read: ReadId, pieces: Batch, _: &[View]) -> Result<()> {
        self.workers.start()?;
        self.release(read);
        lock(&self.reads.0).insert(read, Arc::new(RwLock::new(pieces)));
        Ok(())
    }

    fn recall(&mut self, read: ReadId, piece: usize) {
        let Some(served) = lock(&self.reads.0).get(&read).cloned() else { return };
        let mut batch = served.write().unwrap_or_else(PoisonError::into_inner);
        let len = batch.sg_list(piece).len();
        batch.replace(piece, copy::zeros(len));
    }

    fn release(&mut self, read: ReadId) {
        let Some(served) = lock(&self.reads.0).remove(&read) else { return };
        let_go(&served);
    }
}

impl ServedReads {
    /// Calls `send` with a readable batch and the range of it that stands for `range` of a read: filler, if
    /// that has been released. The reader has asked for the bytes up to `asked_end`.
    pub fn with_source<T>(
        &self,
        read: ReadId,
        asked_end: u64,
        range: Range<u64>,
        send: impl FnOnce(&Batch, Range<u64>) -> Result<T>,
    ) -> Result<T> {
        let served = lock(&self.0).get(&read).cloned();
        // By the contract of `serve` it is readable while this lock keeps out `recall` and `release`.
        let batch = served.as_ref().map(|served| served.read().unwrap_or_else(PoisonError::into_inner));
        let Some(batch) = batch.filter(|batch| batch.len() > 0) else {
            let len = range.end - range.start;
            return send(&Batch::from_iter([copy::zeros(len)]), 0..len);
        };
        ensure!(asked_end <= batch.len(), Io, "the reader asked for bytes past the end of its grant");
        send(&batch, range)
    }
}

fn let_go(served: &Served) {
    *served.write().unwrap_or_else(PoisonError::into_inner) = Batch::default();
}

impl Drop for Sender {
    fn drop(&mut self) {
        let reads = std::mem::take(&mut *lock(&self.reads.0));
        reads.values().for_each(let_go);
    }
}

struct SendLane<P> {
    io: P,
    reads: ServedReads,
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
        let sent = self.reads.with_source(request.read, request.range.end, range, |batch, range| {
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
