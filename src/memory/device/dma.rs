//! The thread that issues one device's copies and polls its events.
//!
//! Nothing that it calls waits for the device or for a peer. It polls only while work is in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::ready::Mark;
use super::{Accelerator, DeviceEvent, DeviceStream, Direction, survive};
use crate::error::{Error, Result, error};
use crate::layout::Stream;
use crate::os::thread::spin_until;

/// Between polls it sleeps for an eighth of the time for which nothing has happened, within these.
const NAPS: std::ops::RangeInclusive<Duration> = Duration::from_micros(20)..=Duration::from_millis(1);

type Enqueue = Box<dyn FnOnce(&DeviceStream) -> Result<()> + Send>;
type Done = Box<dyn FnOnce(Result<()>) + Send>;

pub(super) enum Job {
    Copy(Direction, Enqueue, Done),
    Watch(Arc<Mark>, DeviceEvent),
    Call(Box<dyn FnOnce() + Send>),
}

impl Accelerator {
    /// Makes a call that does not block, away from the caller's locks.
    pub(super) fn soon(&self, call: impl FnOnce() + Send + 'static) {
        let _ = self.dma.send(Job::Call(Box::new(call)));
    }

    /// Has `enqueue` queue copies on the stream of their direction. `done` is called once the device
    /// has let go of their memory, after a failure too. Neither may block.
    pub fn transfer(
        &self,
        direction: Direction,
        enqueue: impl FnOnce(&DeviceStream) -> Result<()> + Send + 'static,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let _ = self.dma.send(Job::Copy(direction, Box::new(enqueue), Box::new(done)));
    }

    /// Copies each source to its target, which is as long.
    ///
    /// # Safety
    /// They stay readable and writable until `done` is called. Those in host memory are pinned.
    pub unsafe fn copy(
        &self,
        direction: Direction,
        pairs: Vec<(Stream, Stream)>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let enqueue = move |stream: &DeviceStream| {
            let steps =
                pairs.iter().flat_map(|(source, target)| source.device_steps(0..source.len(), target, 0));
            // SAFETY: the caller's contract.
            unsafe { stream.copy(direction, steps) }
        };
        self.transfer(direction, enqueue, done);
    }
}

struct Flight {
    event: Result<DeviceEvent>,
    failure: Option<Error>,
    /// An event has failed, and this one is its replacement.
    retried: bool,
    done: Done,
}

/// Each direction has its own, so that the two ways of a bus work at once.
#[derive(Default)]
struct Queue {
    stream: Option<DeviceStream>,
    flights: VecDeque<Flight>,
}

impl Queue {
    fn start(&mut self, accelerator: &'static Accelerator, enqueue: Enqueue, done: Done) {
        let stream = match self.stream.take().map_or_else(|| accelerator.stream(), Ok) {
            Ok(stream) => self.stream.insert(stream),
            Err(error) => return done(Err(error)),
        };
        let queued = survive(|| enqueue(stream)).unwrap_or_else(|| Err(error!(Internal, "a copy panicked")));
        self.flights.push_back(Flight {
            event: stream.record(),
            failure: queued.err(),
            retried: false,
            done,
        });
    }

    /// Ends the first flight if it has landed.
    fn poll(&mut self, accelerator: &Accelerator) -> bool {
        let (Some(flight), Some(stream)) = (self.flights.front_mut(), &self.stream) else { return false };
        match flight.event.as_ref().map_err(Error::clone).and_then(DeviceEvent::has_fired) {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => {
                flight.failure.get_or_insert(error);
                // The copies may still be running. Only a second failure shows that the context is lost.
                if !std::mem::replace(&mut flight.retried, true) {
                    flight.event = stream.record();
                    return true;
                }
            }
        }
        let Flight { failure, done, .. } = self.flights.pop_front().expect("just polled");
        done(failure.map_or(Ok(()), |error| Err(error.context(accelerator.device()))));
        true
    }
}

struct Dma {
    accelerator: &'static Accelerator,
    queues: [Queue; 3],
    watched: Vec<(Arc<Mark>, DeviceEvent)>,
}

impl Dma {
    fn start(&mut self, job: Job) {
        match job {
            Job::Copy(direction, enqueue, done) => {
                self.queues[direction as usize].start(self.accelerator, enqueue, done)
            }
            Job::Watch(mark, event) => self.watched.push((mark, event)),
            Job::Call(call) => call(),
        }
    }

    /// Whether anything has ended.
    fn poll(&mut self) -> bool {
        let before = self.watched.len();
        self.watched.retain(|(mark, event)| match event.has_fired() {
            Ok(false) => Arc::strong_count(mark) > 1,
            fired => {
                mark.pass(fired.map(drop).map_err(|error| error.context(self.accelerator.device())));
                false
            }
        });
        let landed = self.queues.iter_mut().fold(false, |any, queue| queue.poll(self.accelerator) | any);
        landed || self.watched.len() < before
    }

    fn turn(&mut self, jobs: &Receiver<Job>, last_event: &mut Instant) {
        let job = if self.watched.is_empty() && self.queues.iter().all(|queue| queue.flights.is_empty()) {
            jobs.recv().ok()
        } else {
            let mut job = None;
            let mut stirs = || {
                job = jobs.try_recv().ok();
                self.poll() || job.is_some()
            };
            let quiet = last_event.elapsed();
            if if quiet < *NAPS.start() { spin_until(stirs) } else { stirs() } {
                *last_event = Instant::now();
                job
            } else {
                jobs.recv_timeout((quiet / 8).clamp(*NAPS.start(), *NAPS.end())).ok()
            }
        };
        if let Some(job) = job {
            self.start(job);
            *last_event = Instant::now();
        }
    }
}

pub(super) fn run(accelerator: &'static Accelerator, jobs: &Receiver<Job>) {
    // The default slack of 50 us would be longer than the shortest naps.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
    // Without the context every call fails, and reports that.
    let _context = accelerator.enter();
    let (mut dma, mut last_event) =
        (Dma { accelerator, queues: Default::default(), watched: Vec::new() }, Instant::now());
    loop {
        survive(|| dma.turn(jobs, &mut last_event));
    }
}
