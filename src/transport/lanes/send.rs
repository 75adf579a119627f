//! The owner's side of the lanes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::{Pipe, REQUEST_BYTES, Request, SCRATCH_BYTES, WINDOW};
use crate::error::{Result, ensure, error};
use crate::id::ReadId;
use crate::layout::{Batch, Stream};
use crate::link::broken;
use crate::os::thread::lock;
use crate::transport::workers::{Attached, Progress, TURN_BYTES, Workers};

/// A lane holds the read lock while it reads the memory, never longer than one call that does not block.
type Served = Arc<RwLock<Batch>>;
type Reads = Arc<Mutex<FxHashMap<ReadId, Served>>>;

fn filler(len: u64) -> Stream {
    static ZEROS: [u8; SCRATCH_BYTES] = [0; SCRATCH_BYTES];
    Stream::cycling(ZEROS.as_ptr().expose_provenance() as u64, SCRATCH_BYTES as u64, len)
}

#[derive(Debug)]
pub(in crate::transport) struct Sender {
    reads: Reads,
    workers: Arc<Workers>,
    _lanes: Vec<Attached>,
}

impl Sender {
    pub fn new<P: Pipe>(pipes: Vec<P>, workers: &Arc<Workers>) -> Result<Self> {
        let reads = Reads::default();
        let attach = |pipe: P| {
            let socket = Arc::clone(pipe.socket());
            let mut lane =
                Lane { pipe, reads: Arc::clone(&reads), input: Vec::new(), requests: VecDeque::new() };
            workers.attach(socket, P::SENDER_EVENTS, move || {
                // Ending the task closes the socket, which tells the reader.
                lane.turn()
                    .inspect_err(|error| tracing::debug!(%error, "a lane ended"))
                    .unwrap_or(Progress::Done)
            })
        };
        let lanes = pipes.into_iter().map(attach).collect::<Result<_>>()?;
        Ok(Self { reads, workers: Arc::clone(workers), _lanes: lanes })
    }

    /// # Safety
    /// As for `OwnerEnd::serve`.
    pub unsafe fn serve(&self, read: ReadId, pieces: Batch) -> Result<()> {
        self.workers.start()?;
        self.release(read);
        lock(&self.reads).insert(read, Arc::new(RwLock::new(pieces)));
        Ok(())
    }

    pub fn recall(&self, read: ReadId, piece: usize) {
        let Some(served) = lock(&self.reads).get(&read).cloned() else { return };
        let mut batch = served.write().unwrap_or_else(PoisonError::into_inner);
        let len = batch.stream(piece).len();
        batch.replace(piece, filler(len));
    }

    pub fn release(&self, read: ReadId) {
        let served = lock(&self.reads).remove(&read);
        served.iter().for_each(let_go);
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

struct Lane<P> {
    pipe: P,
    reads: Reads,
    /// The start of a request whose rest has not come.
    input: Vec<u8>,
    requests: VecDeque<Request>,
}

impl<P: Pipe> Lane<P> {
    fn turn(&mut self) -> Result<Progress> {
        let mut sent = 0;
        while sent < TURN_BYTES {
            match self.send_some()? {
                0 if self.read_requests()? => sent += SCRATCH_BYTES as u64,
                0 => return Ok(Progress::Idle),
                len => sent += len,
            }
        }
        Ok(Progress::More)
    }

    fn send_some(&mut self) -> Result<u64> {
        let Some(request) = self.requests.front_mut() else { return Ok(0) };
        let range =
            request.range.start..request.range.end.min(request.range.start.saturating_add(TURN_BYTES));
        let served = lock(&self.reads).get(&request.read).cloned();
        let batch = served.as_ref().map(|served| served.read().unwrap_or_else(PoisonError::into_inner));
        let sent = match batch.filter(|batch| batch.len() > 0) {
            Some(batch) => {
                ensure!(
                    request.range.end <= batch.len(),
                    Io,
                    "the reader asked for bytes past the end of its grant"
                );
                // SAFETY: by the contract of `serve`, and the read lock keeps out `recall` and `release`.
                unsafe { self.pipe.send(&batch, range) }
            }
            None => {
                let len = range.end - range.start;
                // SAFETY: the filler is a static.
                unsafe { self.pipe.send(&Batch::from_iter([filler(len)]), 0..len) }
            }
        }?;
        request.range.start += sent;
        if request.range.is_empty() {
            self.requests.pop_front();
        }
        Ok(sent)
    }

    /// False once the socket is drained.
    fn read_requests(&mut self) -> Result<bool> {
        let mut buffer = [0; 4 * WINDOW * REQUEST_BYTES];
        match net::recv(self.pipe.socket(), &mut buffer, RecvFlags::empty()) {
            Ok((0, _)) => return Err(error!(PeerLost, "the reader closed the lane")),
            Ok((len, _)) => self.input.extend(&buffer[..len]),
            Err(Errno::AGAIN) => return Ok(false),
            Err(Errno::INTR) => {}
            Err(cause) => return Err(broken(cause)),
        }
        let (whole, _) = self.input.as_chunks();
        self.requests.extend(whole.iter().map(Request::decode).filter(|request| !request.range.is_empty()));
        self.input.drain(..whole.len() * REQUEST_BYTES);
        ensure!(self.requests.len() <= WINDOW, Io, "the reader has more than {WINDOW} requests on one lane");
        Ok(true)
    }
}
