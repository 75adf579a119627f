//! The thread that issues one device's copies and polls its events.
//!
//! Nothing that it calls waits for the device or for a peer. It polls only while work is in flight.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use super::copy_queue::{CopyQueue, Done, Enqueue};
use super::ready::Fence;
use super::{Accelerator, DeviceEvent, DeviceStream, Direction, survive};
use crate::error::Result;
use crate::layout::SgList;
use crate::os::thread::{self, spin_until};

const POLL_INTERVAL_MIN: Duration = Duration::from_micros(20);

/// How long to sleep before the next poll of a device, on which nothing has happened for a while.
pub(crate) fn poll_interval(quiet: Duration) -> Duration {
    (quiet / 8).clamp(POLL_INTERVAL_MIN, Duration::from_millis(1))
}

enum Job {
    Copy(Direction, Enqueue, Done),
    Watch(Arc<Fence>, DeviceEvent),
    Call(Box<dyn FnOnce() + Send>),
}

/// The way to a device's `dma` thread. Jobs start in the order of their calls.
pub(crate) struct DmaQueue(Sender<Job>);

impl DmaQueue {
    /// The thread waits to be handed its device, and ends if that could not be opened.
    pub(super) fn start(handed: Receiver<&'static Accelerator>) -> Result<Self> {
        let (queue, jobs) = mpsc::channel();
        thread::spawn("dma", move || {
            if let Ok(accelerator) = handed.recv() {
                run(accelerator, &jobs);
            }
        })?;
        Ok(Self(queue))
    }

    /// Has the fence passed once the event has fired.
    pub(super) fn watch(&self, fence: Arc<Fence>, event: DeviceEvent) {
        let _ = self.0.send(Job::Watch(fence, event));
    }

    /// Makes a call that does not block, away from the caller's locks.
    pub(super) fn soon(&self, call: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Job::Call(Box::new(call)));
    }

    /// Has `enqueue` queue copies on a stream of their direction. `done` is called once the device
    /// has let go of their memory, after a failure too. Neither may block.
    pub fn submit(
        &self,
        direction: Direction,
        enqueue: impl FnOnce(&DeviceStream) -> Result<()> + Send + 'static,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let _ = self.0.send(Job::Copy(direction, Box::new(enqueue), Box::new(done)));
    }

    /// Copies each source to its target, which is as long.
    ///
    /// # Safety
    /// They stay readable and writable until `done` is called. Those in host memory are pinned.
    pub unsafe fn copy(
        &self,
        direction: Direction,
        pairs: Vec<(SgList, SgList)>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let enqueue = move |stream: &DeviceStream| {
            let steps =
                pairs.iter().flat_map(|(source, target)| source.device_steps(0..source.len(), target, 0));
            // SAFETY: the caller's contract.
            unsafe { stream.copy(direction, steps) }
        };
        self.submit(direction, enqueue, done);
    }
}

struct Dma {
    accelerator: &'static Accelerator,
    /// Each direction has its own, so that the two ways of a bus work at once.
    queues: [CopyQueue; 3],
    watched: Vec<(Arc<Fence>, DeviceEvent)>,
}

impl Dma {
    fn start(&mut self, job: Job) {
        match job {
            Job::Copy(direction, enqueue, done) => {
                self.queues[direction as usize].start(self.accelerator, enqueue, done)
            }
            Job::Watch(fence, event) => self.watched.push((fence, event)),
            Job::Call(call) => call(),
        }
    }

    /// Whether anything has ended.
    fn poll(&mut self) -> bool {
        let before = self.watched.len();
        self.watched.retain(|(fence, event)| match event.has_fired() {
            Ok(false) => Arc::strong_count(fence) > 1,
            fired => {
                fence.pass(fired.map(drop).map_err(|error| error.context(self.accelerator.device())));
                false
            }
        });
        let ended = self.queues.iter_mut().fold(false, |any, queue| queue.poll(self.accelerator) | any);
        ended || self.watched.len() < before
    }

    fn turn(&mut self, jobs: &Receiver<Job>, last_event: &mut Instant) {
        let job = if self.watched.is_empty() && self.queues.iter().all(CopyQueue::is_empty) {
            jobs.recv().ok()
        } else {
            let mut job = None;
            let mut progress = || {
                job = jobs.try_recv().ok();
                self.poll() || job.is_some()
            };
            let quiet = last_event.elapsed();
            let progressed = if quiet < POLL_INTERVAL_MIN { spin_until(progress) } else { progress() };
            if progressed {
                *last_event = Instant::now();
                job
            } else {
                jobs.recv_timeout(poll_interval(quiet)).ok()
            }
        };
        if let Some(job) = job {
            self.start(job);
            *last_event = Instant::now();
        }
    }
}

fn run(accelerator: &'static Accelerator, jobs: &Receiver<Job>) {
    // The default slack of 50 us would be longer than the shortest sleeps.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
    // Without the context every call fails, and reports that.
    let _context = accelerator.enter();
    let mut dma = Dma { accelerator, queues: Default::default(), watched: Vec::new() };
    let mut last_event = Instant::now();
    loop {
        survive(|| dma.turn(jobs, &mut last_event));
    }
}
