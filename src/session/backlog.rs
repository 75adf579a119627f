//! The requests that wait to be written to the leader, merged into few messages.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::error::Result;
use crate::id::OfferId;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::link::{FLUSH_BYTES, Port};
use crate::wire::directory::{Reply, Request};

/// Offer ids in one `Resume`.
const KEPT_MAX: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Backlog(VecDeque<Request>);

impl Backlog {
    /// Queues a request, as part of the last one if that is of its kind and has room.
    pub fn push(&mut self, mut request: Request) {
        fn merge<T>(last: &mut Vec<T>, more: &mut Vec<T>) -> bool {
            let fits = last.len() + more.len() <= MESSAGE_ITEMS_MAX;
            if fits {
                last.append(more);
            }
            fits
        }
        let merged = match (self.0.back_mut(), &mut request) {
            (Some(Request::Announce { listings: last }), Request::Announce { listings }) => {
                merge(last, listings)
            }
            (Some(Request::Retract { offers: last }), Request::Retract { offers }) => merge(last, offers),
            (Some(Request::Resolve { op: last_op, wants: last }), Request::Resolve { op, wants }) => {
                last_op == op && merge(last, wants)
            }
            _ => false,
        };
        if !merged {
            self.0.push_back(request);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self) -> VecDeque<Request> {
        std::mem::take(&mut self.0)
    }

    /// Writes what the socket takes. The rest is not encoded yet, so a huge batch is not held twice.
    pub fn write(&mut self, port: &mut Port) -> Result<()> {
        loop {
            while port.link.unsent_bytes() < FLUSH_BYTES
                && let Some(request) = self.0.pop_front()
            {
                port.link.queue(&request);
            }
            port.flush()?;
            if self.0.is_empty() || port.link.unsent_bytes() > 0 {
                return Ok(());
            }
        }
    }

    /// Writes all, and waits for the leader to close its side. It blocks for up to `patience`.
    pub fn write_last(&mut self, mut port: Port, patience: Duration) {
        let (deadline, mut is_sent) = (Instant::now() + patience, false);
        while is_sent || self.write(&mut port).is_ok() {
            if !is_sent && port.link.unsent_bytes() == 0 {
                is_sent = rustix::net::shutdown(port.link.socket(), rustix::net::Shutdown::Write).is_ok();
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let events = if is_sent { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
            let timeout = Timespec::try_from(left).ok();
            let _ = rustix::event::poll(&mut [PollFd::new(port.link.socket(), events)], timeout.as_ref());
            if port.link.fill().is_err() {
                break;
            }
            while let Ok(Some(_)) = port.link.take::<Reply>() {}
        }
    }
}

/// `Resume` messages whose spans cover every offer id.
pub(super) fn resumptions(mut kept: Vec<OfferId>) -> impl Iterator<Item = Request> {
    kept.sort_unstable();
    (0..kept.len().max(1)).step_by(KEPT_MAX).map(move |start| {
        let end = kept.len().min(start + KEPT_MAX);
        let first = if start == 0 { OfferId(0) } else { kept[start] };
        let last = OfferId(kept.get(end).map_or(u64::MAX, |next| next.0 - 1));
        Request::Resume { kept: kept[start..end].to_vec(), span: first..=last }
    })
}
