//! Runs steps on the device's worker: pack, create the communicator, call the vendor, unpack.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::queue::{Command, DeviceQueue};
use super::reduction::ALIGNMENT;
use super::task::{INPUT, OUT, Operation, Ranges, ReduceSlice, Task, Transfer};
use crate::error::{Error, Result, ensure, error};
use crate::layout::{DType, SgList, Spec};
use crate::limits::DEVICE_STEP_BYTES;
use crate::memory::device::collective::{Call, Communicator};
use crate::memory::device::{DeviceStream, Direction, awaited, poll_interval};
use crate::memory::{Tensor, View};
use crate::order::Comm;
use crate::os::thread::{self, spin_until};

/// How long staging memory that an aborted call may still write is kept from any other use.
const QUARANTINE: Duration = Duration::from_secs(5);
const QUARANTINED_MAX: usize = 8;
/// Past the staged bytes, for a pair's first calls.
const WARM_UP_BYTES: u64 = 512;

pub(super) enum Work {
    Send(Arc<Transfer>),
    /// A subtask that was submitted on this device.
    Own(Operation, Arc<Task>),
}

/// From the control thread to a running step. Their channel closes when the step is to stop.
pub(super) enum Signal {
    MakeId { plain: bool },
    Id(Vec<u8>),
}

/// From a running step to the control thread. `Arrived`: it stands ready to create the communicator.
pub(super) enum Report {
    Started,
    Arrived { plain: bool },
    Id(Vec<u8>),
    Ended(Result<()>),
}

pub(super) struct Job {
    pub comm: Comm,
    pub rank: u32,
    pub size: u32,
    pub creates: bool,
    pub work: Work,
    pub signals: Receiver<Signal>,
}

/// A device's communicators and their staging memory. Only the worker touches it.
pub(super) struct Executor {
    queue: Arc<DeviceQueue>,
    comms: FxHashMap<Comm, Communicator>,
    staging: Option<View>,
    quarantined: VecDeque<(Instant, View)>,
    /// A call has been issued, and has not been seen to end.
    is_busy: bool,
    /// Why a call could not be aborted. It may hold the device for good, so no step is run behind it.
    poisoned: Option<Error>,
}

fn stopped() -> Error {
    error!(Cancelled, "the step was dropped")
}

fn len_of(ranges: &Ranges) -> u64 {
    ranges.iter().map(|(_, range)| range.end.saturating_sub(range.start)).fold(0, u64::saturating_add)
}

/// Each range with its place in the staging memory.
fn packed(ranges: &Ranges, staging: &SgList) -> impl Iterator<Item = (u32, Range<u64>, SgList)> {
    ranges.iter().scan(0, |end, (index, range)| {
        let start = std::mem::replace(end, *end + (range.end - range.start));
        Some((*index, range.clone(), staging.slice(start..*end)))
    })
}

impl Executor {
    pub fn new(queue: &Arc<DeviceQueue>) -> Self {
        let (comms, quarantined) = Default::default();
        Self { queue: Arc::clone(queue), comms, staging: None, quarantined, is_busy: false, poisoned: None }
    }

    /// After a failure the communicator is gone.
    pub fn run(&mut self, job: Job) -> Result<()> {
        let result = self.poisoned.clone().map_or_else(|| self.stage_and_call(&job), Err);
        if result.is_err() {
            self.release(job.comm);
        }
        let DeviceQueue { transport, accelerator, .. } = *self.queue;
        result.map_err(|error| error.context(format_args!("{transport} on {accelerator:?}")))
    }

    pub fn release(&mut self, comm: Comm) {
        let Some(communicator) = self.comms.remove(&comm) else { return };
        tracing::debug!(device = ?self.queue.accelerator, ?comm, "retired a communicator");
        let was_busy = std::mem::take(&mut self.is_busy);
        let aborted = self.queue.library.abort(communicator, was_busy);
        match aborted.inspect_err(|error| tracing::warn!(%error, "cannot abort")) {
            Ok(false) => {
                self.quarantined.extend(self.staging.take().map(|staging| (Instant::now(), staging)))
            }
            Err(error) if was_busy => {
                std::mem::forget(self.staging.take());
                self.poisoned = Some(error.context("an earlier call could not be aborted"));
            }
            _ => {}
        }
    }

    pub fn close(&mut self) {
        self.comms.keys().copied().collect::<Vec<_>>().into_iter().for_each(|comm| self.release(comm));
        self.staging = None;
        self.quarantined.retain(|(since, _)| since.elapsed() < QUARANTINE);
        if !self.quarantined.is_empty() {
            // Without a thread to wait for it, it is never freed.
            let kept = ManuallyDrop::new(std::mem::take(&mut self.quarantined));
            let _ = thread::spawn("quarantine", move || {
                std::thread::sleep(QUARANTINE);
                drop(ManuallyDrop::into_inner(kept));
            });
        }
    }

    fn staging(&mut self) -> Result<SgList> {
        while let Some((since, _)) = self.quarantined.front()
            && (since.elapsed() >= QUARANTINE || self.quarantined.len() >= QUARANTINED_MAX)
        {
            std::thread::sleep(QUARANTINE.saturating_sub(since.elapsed()));
            self.quarantined.pop_front();
        }
        let staging = match self.staging.take() {
            Some(staging) => staging,
            None => {
                let shape = [DEVICE_STEP_BYTES + WARM_UP_BYTES];
                let spec = Spec { dtype: DType::U8, shape: shape[..].into(), raw: false };
                Tensor::allocate_here(self.queue.accelerator, &spec)?.view()
            }
        };
        Ok(self.staging.insert(staging).layout().sg_list())
    }

    fn stage_and_call(&mut self, job: &Job) -> Result<()> {
        let staging = self.staging()?;
        let address = staging.bounds().start;
        let partner = job.rank ^ 1;
        match &job.work {
            Work::Send(transfer) => {
                let len_bytes = len_of(&transfer.ranges);
                let has_empty = transfer.ranges.iter().any(|(_, range)| range.is_empty());
                let is_sound = !has_empty && (1..=DEVICE_STEP_BYTES).contains(&len_bytes);
                ensure!(is_sound, Io, "the reader asked for a malformed step");
                self.pack(transfer, &staging)?;
                self.call(job, Call::Send { address, len_bytes, to: partner }, address)
            }
            Work::Own(Operation::Receive(_, transfer), task) => {
                let len_bytes = len_of(&transfer.ranges);
                self.call(job, Call::Receive { address, len_bytes, from: partner }, address)?;
                let Some(memory) = task.memory() else { return Ok(()) };
                let ranges = packed(&transfer.ranges, &staging);
                self.copy(ranges.map(|(index, range, staged)| (staged, memory.target(index, range))))
            }
            Work::Own(Operation::Reduce(_, slice), task) => {
                let has_input = task.memory().map(|memory| {
                    let ranges = packed(&slice.inputs, &staging);
                    self.copy(ranges.map(|(_, range, staged)| (memory.sg_lists[&INPUT].slice(range), staged)))
                });
                let has_input = has_input.transpose()?.is_some();
                let ReduceSlice { ref inputs, ref out, dtype, op, scatters } = **slice;
                let len_bytes = out.end - out.start;
                let at = if scatters { len_of(inputs).next_multiple_of(ALIGNMENT) } else { 0 };
                let count = len_bytes / dtype.size_bytes();
                let call = Call::Reduce { input: address, out: address + at, count, dtype, op, scatters };
                self.call(job, call, address)?;
                let memory = task.memory().filter(|_| has_input).ok_or_else(stopped)?;
                self.copy([(staging.slice(at..at + len_bytes), memory.target(OUT, out.clone()))])
            }
        }
    }

    /// A piece that has been recalled leaves stale bytes in its place, and fails the reader's check.
    fn pack(&self, transfer: &Transfer, staging: &SgList) -> Result<()> {
        let (mut sources, mut pairs) = (Vec::new(), Vec::new());
        for (index, range, staged) in packed(&transfer.ranges, staging) {
            let Some(source) = self.queue.source(transfer.channel, transfer.read, index) else { continue };
            ensure!(range.end <= source.sg_list.len(), Io, "the reader asked for more than a piece has");
            pairs.push((source.sg_list.slice(range), staged));
            sources.push(source);
        }
        self.copy(pairs)
    }

    /// The copies run on a stream of their own, and so never wait for a peer.
    fn copy(&self, pairs: impl IntoIterator<Item = (SgList, SgList)>) -> Result<()> {
        // SAFETY: every caller holds the source or the task's memory until this returns, and `self` the staging.
        awaited(|then| unsafe {
            self.queue.accelerator.dma.copy(Direction::OnDevice, pairs.into_iter().collect(), then)
        })
    }

    fn call(&mut self, job: &Job, call: Call, staging: u64) -> Result<()> {
        self.report(Report::Started);
        if job.creates {
            self.create(job, staging + DEVICE_STEP_BYTES)?;
        }
        self.issue(job, call)?;
        let event = self.comms[&job.comm].stream.record()?;
        // The event of a call that has failed or was aborted fires too, so the others are asked after it.
        self.wait(job, |comm| {
            Ok((event.has_fired()? & self.queue.library.has_settled(comm)?) && comm.stream.is_idle()?)
        })?;
        self.is_busy = false;
        Ok(())
    }

    fn issue(&mut self, job: &Job, call: Call) -> Result<()> {
        let comm = self.comms.get(&job.comm).ok_or_else(stopped)?;
        self.is_busy = true;
        // SAFETY: the call lies in the staging memory, which is next used once the call has ended or `release` has run.
        unsafe { self.queue.library.issue(comm, call) }?;
        self.wait(job, |comm| self.queue.library.has_settled(comm))
    }

    /// Whoever has the id goes on even if told to stop, since the others may be in a call that they cannot leave.
    fn create(&mut self, job: &Job, spare: u64) -> Result<()> {
        let library = self.queue.library;
        let comm = loop {
            let (plain, stream) = (library.is_plain(), DeviceStream::new(self.queue.accelerator)?);
            self.report(Report::Arrived { plain });
            let id = loop {
                match job.signals.recv().map_err(|_| stopped())? {
                    Signal::MakeId { plain } => self.report(Report::Id(library.make_id(plain)?)),
                    Signal::Id(id) => break id,
                }
            };
            match library.create(&id, job.rank, job.size, stream) {
                Err(_) if library.is_plain() && !plain => {}
                created => break created?,
            }
        };
        self.comms.insert(job.comm, comm);
        self.wait(job, |comm| library.has_settled(comm))?;
        tracing::debug!(device = ?self.queue.accelerator, comm = ?job.comm, "created a communicator");
        // Now both are sure to come. Later one might be waiting for a partner that has evicted the pair.
        if library.connects_on_the_host() && matches!(job.comm, Comm::Pair { .. }) {
            let (address, len_bytes, partner) = (spare, 1, job.rank ^ 1);
            let mut calls = [
                Call::Send { address, len_bytes, to: partner },
                Call::Receive { address, len_bytes, from: partner },
            ];
            calls.rotate_left(job.rank as usize);
            calls.into_iter().try_for_each(|call| self.issue(job, call))?;
        }
        Ok(())
    }

    fn wait(&self, job: &Job, is_over: impl Fn(&Communicator) -> Result<bool>) -> Result<()> {
        let (comm, start) = (self.comms.get(&job.comm).ok_or_else(stopped)?, Instant::now());
        let mut over = Ok(false);
        spin_until(|| {
            over = is_over(comm);
            over != Ok(false)
        });
        while !over? {
            let pause = poll_interval(start.elapsed());
            if let Err(RecvTimeoutError::Disconnected) = job.signals.recv_timeout(pause) {
                return Err(stopped());
            }
            over = is_over(comm);
        }
        Ok(())
    }

    fn report(&self, report: Report) {
        self.queue.post(Command::Report(report));
    }
}
