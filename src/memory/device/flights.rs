//! The copies of one direction, from their stream to their verdict. They end in the order of their start.
//!
//! A flight ends only once the device has let go of its memory, whichever of the runtime's calls fail.
//! Where a failure shows only on an idle stream, each flight has a stream to itself.

use std::collections::VecDeque;
use std::rc::Rc;

use super::{Accelerator, DeviceEvent, DeviceStream, contained};
use crate::error::{Error, Result, ensure};

/// Of one direction, on a runtime that hides failures. Enough to keep the bus busy.
const STREAMS_MAX: usize = 4;

pub(super) type Enqueue = Box<dyn FnOnce(&DeviceStream) -> Result<()> + Send>;
pub(super) type Done = Box<dyn FnOnce(Result<()>) + Send>;

struct Flight {
    /// `None` once it has fired, or if there is none to be had. The stream itself is asked then.
    event: Option<DeviceEvent>,
    stream: Rc<DeviceStream>,
    failure: Option<Error>,
    /// Of the device, before the copies were queued.
    failed_sweeps: u64,
    done: Done,
}

impl Flight {
    /// An error too means that it has.
    fn has_ended(&mut self, accelerator: &Accelerator) -> Result<bool> {
        let runtime = &accelerator.runtime;
        match self.event.as_ref().map(DeviceEvent::has_fired) {
            Some(Ok(fired)) if !fired || !runtime.hides_failures() => return Ok(fired),
            Some(Err(error)) => _ = self.failure.get_or_insert(error),
            _ => {}
        }
        self.event = None;
        if !self.stream.is_idle()? {
            return Ok(false);
        }
        let sweeps = runtime.sweeps();
        ensure!(
            sweeps.failures == self.failed_sweeps,
            Device,
            "a task on the device failed during the copy, and may have been the copy"
        );
        Ok(!sweeps.is_running)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    streams: Vec<Rc<DeviceStream>>,
    flights: VecDeque<Flight>,
    /// For a stream. Each holds a staging slot, or is one of a pull's or a step's few turns.
    waiting: VecDeque<(Enqueue, Done)>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.flights.is_empty() && self.waiting.is_empty()
    }

    pub fn start(&mut self, accelerator: &'static Accelerator, enqueue: Enqueue, done: Done) {
        self.waiting.push_back((enqueue, done));
        self.launch(accelerator);
    }

    /// `None` while the next flight has to wait for an earlier one.
    fn stream(&mut self, accelerator: &'static Accelerator) -> Option<Result<Rc<DeviceStream>>> {
        // A flight that asks its stream ends only when that is idle.
        let shares =
            !accelerator.runtime.hides_failures() && self.flights.iter().all(|flight| flight.event.is_some());
        if let Some(stream) = self.streams.iter().find(|stream| shares || Rc::strong_count(stream) == 1) {
            return Some(Ok(Rc::clone(stream)));
        }
        if self.streams.len() == if accelerator.runtime.hides_failures() { STREAMS_MAX } else { 1 } {
            return None;
        }
        let made = accelerator.stream().map(|stream| Rc::clone(self.streams.push_mut(Rc::new(stream))));
        (made.is_ok() || self.flights.is_empty()).then_some(made)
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
            let failed_sweeps = accelerator.runtime.sweeps().failures;
            let queued = contained(|| enqueue(&stream));
            let (event, failure) = (stream.record().ok(), queued.err());
            self.flights.push_back(Flight { event, stream, failure, failed_sweeps, done });
        }
    }

    /// Ends the first flight if it has landed.
    pub fn poll(&mut self, accelerator: &'static Accelerator) -> bool {
        self.launch(accelerator);
        let Some(ended) = self.flights.front_mut().map(|flight| flight.has_ended(accelerator)) else {
            return false;
        };
        if ended == Ok(false) {
            return false;
        }
        let Flight { event, stream, failure, done, .. } = self.flights.pop_front().expect("just polled");
        drop(event);
        // An NPU's stream may go on reporting its failure, and is stopped in case that was the question's own.
        if ended.is_err() && accelerator.runtime.hides_failures() {
            self.streams.retain(|other| !Rc::ptr_eq(other, &stream));
            Rc::into_inner(stream).into_iter().for_each(DeviceStream::abandon);
        }
        done(failure.or(ended.err()).map_or(Ok(()), |error| Err(error.context(accelerator.device()))));
        true
    }
}
