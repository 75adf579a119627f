//! Runs steps on the device's worker: pack, create the communicator, call the vendor, unpack.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::queue::{Command, DeviceQueue};
use super::task::{INPUT, Load, OUT, Parcel, Parts, Task};
use crate::error::{Error, Result, ensure, error};
use crate::layout::{DType, SgList, Spec};
use crate::limits::DEVICE_STEP_BYTES;
use crate::memory::device::collective::{Call, Communicator};
use crate::memory::device::{Direction, awaited};
use crate::memory::{Tensor, View};
use crate::order::Comm;
use crate::os::thread::{self, spin_until};

/// Between polls it sleeps for an eighth of the time that it has waited, within these.
const NAPS: std::ops::RangeInclusive<Duration> = Duration::from_micros(20)..=Duration::from_millis(1);
/// How long staging memory that an aborted call may still write is kept from any other use.
const QUARANTINE: Duration = Duration::from_secs(5);
const QUARANTINED_MAX: usize = 8;
/// Past the staged bytes, for a pair's first calls.
const GREETING_BYTES: u64 = 512;

pub(super) enum Work {
    Send(Arc<Parcel>),
    /// A share of a task of this device's.
    Own(Load, Arc<Task>),
}

/// From the control thread to a running step. Their channel closes when the step is to stop.
pub(super) enum Signal {
    MakeId { plain: bool },
    Id(Vec<u8>),
}

/// From a running step to the control thread.
pub(super) enum Report {
    Started,
    /// It stands ready to create the communicator.
    Arrived {
        plain: bool,
    },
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

/// Only the worker touches it.
pub(super) struct Executor {
    queue: Arc<DeviceQueue>,
    comms: FxHashMap<Comm, Box<dyn Communicator>>,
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

fn len_of(parts: &Parts) -> u64 {
    parts.iter().map(|(_, range)| range.end.saturating_sub(range.start)).fold(0, u64::saturating_add)
}

/// Each part with its place in the staging memory.
fn packed<'a>(parts: &'a Parts, staging: &'a SgList) -> impl Iterator<Item = (u32, Range<u64>, SgList)> + 'a {
    parts.iter().scan(0, |end, (index, range)| {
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
        result.map_err(|error| {
            error.context(format_args!("{} on {:?}", self.queue.transport, self.queue.accelerator))
        })
    }

    pub fn release(&mut self, comm: Comm) {
        let Some(communicator) = self.comms.remove(&comm) else { return };
        tracing::debug!(device = ?self.queue.accelerator, ?comm, "retired a communicator");
        let was_busy = std::mem::take(&mut self.is_busy);
        match communicator.abort(was_busy).inspect_err(|error| tracing::warn!(%error, "cannot abort")) {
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
        while let Some(left) =
            self.quarantined.front().map(|(since, _)| QUARANTINE.saturating_sub(since.elapsed()))
            && (left.is_zero() || self.quarantined.len() >= QUARANTINED_MAX)
        {
            std::thread::sleep(left);
            self.quarantined.pop_front();
        }
        let staging = match self.staging.take() {
            Some(staging) => staging,
            None => {
                let shape = [DEVICE_STEP_BYTES + GREETING_BYTES];
                let spec = Spec { dtype: DType::U8, shape: shape[..].into(), raw: false };
                Tensor::allocate_here(self.queue.accelerator, &spec)?.view()
            }
        };
        Ok(self.staging.insert(staging).layout().sg_list())
    }

    fn stage_and_call(&mut self, job: &Job) -> Result<()> {
        let staging = self.staging()?;
        let address = self.staging.as_ref().expect("just made").layout().bounds().start;
        let partner = job.rank ^ 1;
        match &job.work {
            Work::Send(parcel) => {
                let len_bytes = len_of(&parcel.parts);
                let sound = parcel.parts.iter().all(|(_, range)| !range.is_empty());
                ensure!(
                    sound && (1..=DEVICE_STEP_BYTES).contains(&len_bytes),
                    Io,
                    "the reader asked for a malformed step"
                );
                self.pack(parcel, &staging)?;
                self.call(job, Call::Send { address, len_bytes, to: partner }, address)
            }
            Work::Own(Load::Parcel(parcel), task) => {
                self.call(
                    job,
                    Call::Receive { address, len_bytes: len_of(&parcel.parts), from: partner },
                    address,
                )?;
                let Some(memory) = task.memory() else { return Ok(()) };
                let parts = packed(&parcel.parts, &staging);
                self.copy(parts.map(|(index, range, staged)| (staged, memory.target(index, range))))
            }
            Work::Own(Load::Slice(slice), task) => {
                let has_input = task.memory().map(|memory| {
                    let parts = packed(&slice.inputs, &staging);
                    self.copy(parts.map(|(_, range, staged)| (memory.sg_lists[&INPUT].slice(range), staged)))
                });
                let (has_input, len_bytes) =
                    (has_input.transpose()?.is_some(), slice.out.end - slice.out.start);
                let at = if slice.scatters {
                    len_of(&slice.inputs).next_multiple_of(super::reduction::ALIGNMENT)
                } else {
                    0
                };
                let (count, dtype) = (len_bytes / slice.dtype.size_bytes(), slice.dtype);
                let (op, scatters) = (slice.op, slice.scatters);
                self.call(
                    job,
                    Call::Reduce { input: address, out: address + at, count, dtype, op, scatters },
                    address,
                )?;
                let memory = task.memory().filter(|_| has_input).ok_or_else(stopped)?;
                self.copy([(staging.slice(at..at + len_bytes), memory.target(OUT, slice.out.clone()))])
            }
        }
    }

    /// A piece that has been recalled leaves stale bytes in its place, and fails the reader's check.
    fn pack(&self, parcel: &Parcel, staging: &SgList) -> Result<()> {
        let (mut sources, mut pairs) = (Vec::new(), Vec::new());
        for (index, range, staged) in packed(&parcel.parts, staging) {
            let Some(source) = self.queue.source(parcel.channel, parcel.read, index) else { continue };
            ensure!(range.end <= source.sg_list.len(), Io, "the reader asked for more than a piece has");
            pairs.push((source.sg_list.slice(range), staged));
            sources.push(source);
        }
        self.copy(pairs)
    }

    /// The copies run on an SG list of their own, and so never wait for a peer.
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
        let event = self.comms[&job.comm].stream().record()?;
        // The event of a call that has failed or was aborted fires too, so the others are asked after it.
        self.wait(job, |comm| Ok((event.has_fired()? & comm.has_settled()?) && comm.stream().is_idle()?))?;
        self.is_busy = false;
        Ok(())
    }

    fn issue(&mut self, job: &Job, call: Call) -> Result<()> {
        let comm = self.comms.get_mut(&job.comm).ok_or_else(stopped)?;
        self.is_busy = true;
        // SAFETY: the call lies in the staging memory, which is next used once the call has ended or `release` has run.
        unsafe { comm.issue(call) }?;
        self.wait(job, |comm| comm.has_settled())
    }

    /// Whoever has the id goes on even if told to stop, since the others may be in a call that they cannot leave.
    fn create(&mut self, job: &Job, spare: u64) -> Result<()> {
        let library = self.queue.library;
        let comm = loop {
            let (plain, stream) = (library.is_plain(), self.queue.accelerator.stream()?);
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
        self.wait(job, |comm| comm.has_settled())?;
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

    fn wait(
        &mut self,
        job: &Job,
        mut is_over: impl FnMut(&mut dyn Communicator) -> Result<bool>,
    ) -> Result<()> {
        let (comm, start) = (self.comms.get_mut(&job.comm).ok_or_else(stopped)?, Instant::now());
        let mut over = Ok(false);
        spin_until(|| {
            over = is_over(&mut **comm);
            over != Ok(false)
        });
        while !over? {
            let nap = (start.elapsed() / 8).clamp(*NAPS.start(), *NAPS.end());
            if matches!(job.signals.recv_timeout(nap), Err(RecvTimeoutError::Disconnected)) {
                return Err(stopped());
            }
            over = is_over(&mut **comm);
        }
        Ok(())
    }

    fn report(&self, report: Report) {
        self.queue.post(Command::Report(report));
    }
}
