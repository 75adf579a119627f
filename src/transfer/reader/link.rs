//! What a reader keeps for one owner: the link, once it is open, and the reads that take turns on it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::speculation::Speculation;
use super::{Mail, ReadSink};
use crate::error::{Error, Result, ensure};
use crate::id::{OpId, ReadId};
use crate::layout::Batch;
use crate::limits::SMALL_BYTES_MAX;
use crate::link::Port;
use crate::progress::{Mailer, Silence};
use crate::transfer::channels::DeviceChannels;
use crate::transfer::connector::Opened;
use crate::transfer::staging::ReceivePipeline;
use crate::transfer::{Connector, LINK_READS_MAX, OP_READS_MAX};
use crate::transport::ReaderEnd;
use crate::transport::device::{self, DeviceReaderEnd};
use crate::wire::directory::Contact;
use crate::wire::message::{ToOwner, Transport};

pub(super) struct OwnerState {
    pub contact: Contact,
    /// `None` while it is being dialled.
    pub link: Option<Outbound>,
    /// What is to be sent once it has been dialled.
    pub unsent: Vec<ToOwner>,
    pub window: ReadWindow,
    pub speculation: Option<Speculation>,
}

/// The reads of one link that have been asked for, and those that wait for room.
#[derive(Default)]
pub(super) struct ReadWindow {
    /// A read that ends while it is queued stays here until its turn comes.
    queued: BTreeMap<OpId, VecDeque<ReadId>>,
    active: Vec<(ReadId, OpId)>,
}

impl ReadWindow {
    pub fn queue_of(&mut self, op: OpId) -> &mut VecDeque<ReadId> {
        self.queued.entry(op).or_default()
    }

    /// Takes the next queued read for which there is room.
    pub fn pop(&mut self) -> Option<ReadId> {
        let has_room = |op: OpId| {
            self.active.len() < LINK_READS_MAX
                && self.active.iter().filter(|active| active.1 == op).count() < OP_READS_MAX
        };
        let (&op, reads) = self.queued.iter_mut().find(|(op, _)| has_room(**op))?;
        let next = reads.pop_front();
        if reads.is_empty() {
            self.queued.remove(&op);
        }
        next
    }

    pub fn activate(&mut self, read: ReadId, op: OpId) {
        self.active.push((read, op));
    }

    pub fn deactivate(&mut self, read: ReadId) {
        self.active.retain(|active| active.0 != read);
    }

    pub fn active(&self) -> impl Iterator<Item = ReadId> {
        self.active.iter().map(|active| active.0)
    }

    pub fn all(&self) -> impl Iterator<Item = ReadId> {
        self.active().chain(self.queued.values().flatten().copied())
    }
}

/// An open link to an owner, and the channels beside it.
pub(super) struct Outbound {
    pub end: Box<dyn ReaderEnd>,
    pub devices: DeviceChannels<dyn DeviceReaderEnd>,
    pub staging: ReceivePipeline,
    pub port: Port,
    pub transport: Transport,
    inline_bytes: u64,
    /// The read whose payload is next on the link, and how much of that has yet to be taken.
    pub payload: Option<(ReadId, u64)>,
    pub connector: Arc<Connector>,
    pub mailer: Mailer<Mail>,
    /// Writing has failed. It closes when its last messages have been taken, since those may be verdicts.
    pub write_error: Option<Error>,
    /// Until the owner has answered once it may not know the link, so nothing is claimed.
    pub has_heard: bool,
    silence: Silence,
    /// How long the channel's progress has stood at `progress` while it had work.
    stuck: Silence,
    progress: u64,
}

impl Outbound {
    pub fn new(
        owner: &Contact,
        Opened { link, transport, end, inline_bytes }: Opened<dyn ReaderEnd>,
        connector: &Arc<Connector>,
        mailer: &Mailer<Mail>,
    ) -> Result<Self> {
        let (token, dialer) = (connector.poller.new_token(), Some(connector.device_dialer(owner)));
        let wake = mailer.map(move |()| Mail::Outbox(token));
        let devices = DeviceChannels::new(connector, connector.peer(), dialer, wake, device::open_reader);
        Ok(Self {
            end,
            devices,
            staging: ReceivePipeline::new(mailer.map(move |mail| Mail::Staging(token, mail))),
            port: Port::new(link, &connector.poller, token, false)?,
            transport,
            inline_bytes,
            payload: None,
            connector: Arc::clone(connector),
            mailer: mailer.clone(),
            write_error: None,
            has_heard: false,
            silence: Silence::default(),
            stuck: Silence::default(),
            progress: 0,
        })
    }

    /// The longest inline read. Ranks tend to send to each other at once, and so would copy long answers aside.
    pub fn inline_bytes(&self, sink: ReadSink) -> u64 {
        if sink == ReadSink::Group { SMALL_BYTES_MAX } else { self.inline_bytes }
    }

    pub fn fill(&mut self) -> Result<()> {
        if self.payload.is_none() && self.port.link.fill_sparingly()? {
            self.has_heard = true;
            self.silence.reset();
        }
        Ok(())
    }

    /// Takes some of the payload, into the end of `target` or else nowhere. False if none has come.
    ///
    /// # Safety
    /// The target is writable host memory, and as long as the whole payload.
    pub unsafe fn take_payload(&mut self, target: Option<&Batch>) -> Result<bool> {
        let Some((_, left_bytes)) = &mut self.payload else { return Ok(false) };
        let len = match target {
            Some(target) => {
                // SAFETY: the caller's contract.
                unsafe { self.port.link.take_payload(target, target.len() - *left_bytes..target.len()) }?
            }
            None => self.port.link.skip_payload(*left_bytes)?,
        };
        *left_bytes -= len;
        self.payload.take_if(|payload| payload.1 == 0);
        if len > 0 {
            self.silence.reset();
        }
        Ok(len > 0)
    }

    pub fn flush(&mut self) -> Result<()> {
        for (transport, message) in self.devices.take_messages() {
            self.port.link.queue(&ToOwner::Device { transport, message });
        }
        self.port.flush()
    }

    /// Has every channel drop a pull whose completion has been aborted.
    pub fn abort(&mut self, read: ReadId, cause: &Error) {
        self.end.abort(read);
        self.staging.abort(read, cause, &mut *self.end);
        self.devices.ends().for_each(|(_, end)| end.abort(read));
    }

    /// Pings an owner that `is_awaited`. The error says why the link is given up.
    pub fn tick(&mut self, period: Duration, is_awaited: bool, is_moving: bool) -> Result<()> {
        // Pings may wait behind the payload on a slow network, so bytes that land count as an answer.
        if std::mem::replace(&mut self.progress, self.end.progress()) != self.progress {
            self.silence.reset();
            self.stuck.reset();
        }
        if is_awaited {
            self.port.link.queue(&ToOwner::Ping);
        }
        let limit = self.connector.stall_timeout;
        let is_silent = self.silence.outlasts_while(is_awaited, period, limit);
        ensure!(!is_silent, PeerLost, "it has been silent for {limit:?}");
        let is_pulling = is_awaited && (is_moving || self.staging.is_pulling());
        let is_stuck = self.stuck.outlasts_while(is_pulling, period, limit);
        ensure!(!is_stuck, PeerLost, "no byte has come from it for {limit:?}");
        Ok(())
    }
}
