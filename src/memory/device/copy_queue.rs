//! The copies of one direction, from their stream to their outcome. They end in the order of their start.
//!
//! A submission ends only once the device has let go of its memory, whichever of the runtime's calls fail.
//! Where a failure shows only on an idle stream, each submission has a stream to itself.

use std::collections::VecDeque;
use std::rc::Rc;

use super::{Accelerator, DeviceEvent, DeviceStream, contained};
use crate::error::{Error, Result, ensure};

/// The streams of one direction, on a runtime that hides failures. Enough to keep the bus busy.
const STREAMS_MAX: usize = 4;

pub(super) type Enqueue = Box<dyn FnOnce(&DeviceStream) -> Result<()> + Send>;
pub(super) type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// Copies that were queued on a stream together.
struct Submission {
    /// `None` once it has fired, or if there is none to be had. The stream itself is asked then.
    event: Option<DeviceEvent>,
    stream: Rc<DeviceStream>,
    failure: Option<Error>,
    /// The device's count from before the copies were queued.
    failed_syncs: u64,
    done: Done,
}

impl Submission {
    /// After an error, too, the device has let go of its memory.
    fn has_ended(&mut self, accelerator: &Accelerator) -> Result<bool> {
        match self.event.as_ref().map(DeviceEvent::has_fired) {
            Some(Ok(fired)) if !fired || !accelerator.properties.hides_failures => return Ok(fired),
            Some(Err(error)) => _ = self.failure.get_or_insert(error),
            _ => {}
        }
        self.event = None;
        if !self.stream.is_idle()? {
            return Ok(false);
        }
        let syncs = accelerator.runtime.syncs();
        ensure!(
            syncs.failures == self.failed_syncs,
            Device,
            "a task on the device failed during the copy, and may have been the copy"
        );
        Ok(!syncs.is_running)
    }
}

#[derive(Default)]
pub(super) struct CopyQueue {
    streams: Vec<Rc<DeviceStream>>,
    in_flight: VecDeque<Submission>,
    /// Copies that wait for a stream. Each holds a staging slot, or is one of the few of a pull or a step.
    waiting: VecDeque<(Enqueue, Done)>,
}

impl CopyQueue {
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.waiting.is_empty()
    }

    pub fn start(&mut self, accelerator: &'static Accelerator, enqueue: Enqueue, done: Done) {
        self.waiting.push_back((enqueue, done));
        self.launch(accelerator);
    }

    /// `None` while the next submission has to wait for an earlier one.
    fn stream(&mut self, accelerator: &'static Accelerator) -> Option<Result<Rc<DeviceStream>>> {
        let hides_failures = accelerator.properties.hides_failures;
        // A submission that asks its stream ends only when that is idle.
        let shares = !hides_failures && self.in_flight.iter().all(|submission| submission.event.is_some());
        if let Some(stream) = self.streams.iter().find(|stream| shares || Rc::strong_count(stream) == 1) {
            return Some(Ok(Rc::clone(stream)));
        }
        if self.streams.len() == if hides_failures { STREAMS_MAX } else { 1 } {
            return None;
        }
        let made = DeviceStream::new(accelerator).map(|new| Rc::clone(self.streams.push_mut(Rc::new(new))));
        (made.is_ok() || self.in_flight.is_empty()).then_some(made)
    }

    fn launch(&mut self, accelerator: &'static Accelerator) {
        while !self.waiting.is_empty()
            && let Some(stream) = self.stream(accelerator)
            && let Some((enqueue, done)) = self.waiting.pop_front()
        {
            let stream = match stream {
                Ok(stream) => stream,
                Err(error) => {
                    done(Err(error));
                    continue;
                }
            };
            let failed_syncs = accelerator.runtime.syncs().failures;
            let queued = contained(|| enqueue(&stream));
            let (event, failure) = (stream.record().ok(), queued.err());
            self.in_flight.push_back(Submission { event, stream, failure, failed_syncs, done });
        }
    }

    /// Ends the first submission if the device is done with it.
    pub fn poll(&mut self, accelerator: &'static Accelerator) -> bool {
        self.launch(accelerator);
        let Some(first) = self.in_flight.front_mut() else { return false };
        let ended = first.has_ended(accelerator);
        if ended == Ok(false) {
            return false;
        }
        let Submission { event, stream, failure, done, .. } =
            self.in_flight.pop_front().expect("just polled");
        drop(event);
        // An NPU's stream may go on reporting its failure, and is stopped in case that was the question's own.
        if ended.is_err() && accelerator.properties.hides_failures {
            self.streams.retain(|other| !Rc::ptr_eq(other, &stream));
            if let Some(stream) = Rc::into_inner(stream) {
                stream.abandon();
            }
        }
        done(failure.or(ended.err()).map_or(Ok(()), |error| Err(error.context(accelerator.device()))));
        true
    }
}
