//! The reader's side of the lanes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;
use rustix::net::{self, SendFlags};

use super::{LaneIo, RangeRequest, SCRATCH_BYTES, WINDOW};
use crate::error::{Error, Result, ensure, error};
use crate::id::ReadId;
use crate::layout::{Batch, SgList};
use crate::link::broken;
use crate::memory::copy::Stores;
use crate::os::thread::lock;
use crate::transport::workers::{TURN_BYTES, TaskHandle, TaskStatus, Workers};
use crate::transport::{Completion, ReaderEnd, Target};

/// The size of one request: large enough to hide its cost, small enough that lanes end together.
const REQUEST_SIZES: std::ops::RangeInclusive<u64> = 256 << 10..=2 << 20;

struct RunningPull {
    targets: Batch,
    /// How the completion names each target.
    indices: Vec<u32>,
    unlanded_bytes: AtomicU64,
    completion: Arc<Completion>,
}

#[derive(Default)]
struct Pulls {
    /// The only lasting holders of the pulls; a lane holds one just while it writes.
    running: FxHashMap<ReadId, Arc<RunningPull>>,
    /// What no lane has asked for yet. Reads take turns.
    unasked: VecDeque<RangeRequest>,
    failure: Option<Error>,
}

#[derive(Default)]
struct Shared {
    pulls: Mutex<Pulls>,
    received_bytes: AtomicU64,
}

impl Shared {
    fn fail(&self, cause: &Error) {
        let mut pulls = lock(&self.pulls);
        pulls.failure.get_or_insert_with(|| cause.clone());
        pulls.unasked.clear();
        let running = std::mem::take(&mut pulls.running);
        drop(pulls);
        running.values().for_each(|pull| pull.completion.abort(cause));
    }
}

pub(in crate::transport) struct Receiver {
    shared: Arc<Shared>,
    workers: Arc<Workers>,
    lanes: Vec<TaskHandle>,
}

impl Receiver {
    pub fn new<P: LaneIo>(lanes: Vec<P>, workers: &Arc<Workers>) -> Result<Self> {
        let (shared, lane_count) = (Arc::<Shared>::default(), lanes.len() as u64);
        let attach = |io: P| {
            let socket = Arc::clone(io.socket());
            let mut lane =
                ReceiveLane { io, shared: Arc::clone(&shared), lane_count, asked: VecDeque::new() };
            workers.attach(socket, EventFlags::IN, move || {
                lane.turn().inspect_err(|error| lane.shared.fail(error)).unwrap_or(TaskStatus::Done)
            })
        };
        let lanes = lanes.into_iter().map(attach).collect::<Result<_>>()?;
        Ok(Self { shared, workers: Arc::clone(workers), lanes })
    }

    /// # Safety
    /// As for `ReaderEnd::pull`.
    pub unsafe fn start(&self, read: ReadId, targets: Batch, indices: Vec<u32>, completion: Arc<Completion>) {
        let len = targets.len();
        if len == 0 {
            return;
        }
        let started = self.workers.start();
        let mut pulls = lock(&self.shared.pulls);
        if let Some(failure) = pulls.failure.as_ref().or(started.as_ref().err()) {
            return completion.abort(failure);
        }
        let pull = RunningPull { targets, indices, unlanded_bytes: len.into(), completion };
        pulls.running.insert(read, Arc::new(pull));
        pulls.unasked.push_back(RangeRequest { read, range: 0..len });
        drop(pulls);
        self.lanes.iter().take(len.div_ceil(*REQUEST_SIZES.start()) as usize).for_each(TaskHandle::wake);
    }

    pub fn cancel(&self, read: ReadId) {
        let pull = lock(&self.shared.pulls).running.remove(&read);
        drop(pull);
    }

    /// Ends every pull, also later ones.
    pub fn fail(&self, cause: &Error) {
        self.shared.fail(cause);
    }
}

impl ReaderEnd for Receiver {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<Target>, completion: Arc<Completion>) {
        if targets.iter().any(|target| target.locator.is_some()) {
            return completion.abort(&error!(Io, "the owner exposed memory over tcp"));
        }
        let indices = targets.iter().map(|target| target.index).collect();
        let targets = targets.into_iter().map(|target| target.sg_list).collect();
        // SAFETY: the same contract.
        unsafe { self.start(read, targets, indices, completion) };
    }

    fn abort(&mut self, read: ReadId) {
        self.cancel(read);
    }

    fn progress(&self) -> u64 {
        self.shared.received_bytes.load(Ordering::Relaxed)
    }

    fn reaches_unmapped(&self) -> bool {
        false
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.shared.fail(&error!(PeerLost, "the link was closed"));
    }
}

struct ReceiveLane<P> {
    io: P,
    shared: Arc<Shared>,
    lane_count: u64,
    asked: VecDeque<(RangeRequest, Weak<RunningPull>)>,
}

impl<P: LaneIo> ReceiveLane<P> {
    fn turn(&mut self) -> Result<TaskStatus> {
        let mut received = 0;
        while received < TURN_BYTES {
            if self.asked.len() < WINDOW {
                self.ask()?;
            }
            match self.receive_some()? {
                0 => return Ok(TaskStatus::Idle),
                len => received += len,
            }
        }
        Ok(TaskStatus::More)
    }

    /// Fills the window.
    fn ask(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        let mut pulls = lock(&self.shared.pulls);
        while self.asked.len() < WINDOW {
            let Some(mut rest) = pulls.unasked.pop_front() else { break };
            let Some(pull) = pulls.running.get(&rest.read) else { continue };
            let (start, left) = (rest.range.start, rest.range.end - rest.range.start);
            let share = (left / (self.lane_count * WINDOW as u64)).next_multiple_of(*REQUEST_SIZES.start());
            rest.range.start += share.clamp(*REQUEST_SIZES.start(), *REQUEST_SIZES.end()).min(left);
            let request = RangeRequest { read: rest.read, range: start..rest.range.start };
            bytes.extend(request.encode());
            self.asked.push_back((request, Arc::downgrade(pull)));
            if !rest.range.is_empty() {
                pulls.unasked.push_back(rest);
            }
        }
        drop(pulls);
        if !bytes.is_empty() {
            // The window keeps these few bytes far below any socket buffer.
            let sent = net::send(self.io.socket(), &bytes, SendFlags::NOSIGNAL).map_err(broken)?;
            ensure!(sent == bytes.len(), PeerLost, "the owner takes no more requests");
        }
        Ok(())
    }

    fn receive_some(&mut self) -> Result<u64> {
        let Some((request, pull)) = self.asked.front_mut() else { return Ok(0) };
        let len = (request.range.end - request.range.start).min(TURN_BYTES);
        let received = match pull.upgrade().filter(|pull| !pull.completion.is_aborted()) {
            Some(pull) => {
                let (start, stores) = (request.range.start, Stores::for_transfer(pull.completion.len_bytes));
                // SAFETY: by the contract of `start`, since `pull` holds the completion.
                let received = unsafe { self.io.receive(&pull.targets, start..start + len, stores) }?;
                pull.completion.touch_batch(&pull.targets, &pull.indices, start..start + received);
                pull.completion.settle(received);
                if pull.unlanded_bytes.fetch_sub(received, Ordering::Relaxed) == received {
                    lock(&self.shared.pulls).running.remove(&request.read);
                }
                received
            }
            None => {
                let mut scratch = Vec::<u8>::with_capacity(SCRATCH_BYTES);
                let address = scratch.as_mut_ptr().expose_provenance() as u64;
                let nowhere = SgList::cycling(address, SCRATCH_BYTES as u64, len);
                // SAFETY: the SG list stays inside `scratch`.
                unsafe { self.io.receive(&Batch::from_iter([nowhere]), 0..len, Stores::Cached) }?
            }
        };
        self.shared.received_bytes.fetch_add(received, Ordering::Relaxed);
        request.range.start += received;
        if request.range.is_empty() {
            self.asked.pop_front();
        }
        Ok(received)
    }
}
