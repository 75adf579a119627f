//! The one queue of a device in this process, and each peer's handle on it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::control::Control;
use super::executor::Report;
use super::task::Subtask;
use crate::error::{Error, Result, error};
use crate::id::{PeerId, ReadId};
use crate::layout::Device;
use crate::limits::COMMUNICATORS_DEFAULT;
use crate::link::Link;
use crate::memory::device::collective::Library;
use crate::memory::device::{Accelerator, Vendor};
use crate::order::{GroupId, RankId};
use crate::os::fork::PerProcess;
use crate::os::thread::{self, lock};
use crate::os::{self, env};
use crate::progress::Inbox;
use crate::transport::device::{DeviceSource, ServedSources};
use crate::wire::device::QueueAddress;
use crate::wire::message::Transport;

/// How long the last peer's closing waits for the worker, which may be in a call that cannot be interrupted.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(5);

static QUEUES: PerProcess<Mutex<BTreeMap<Device, Arc<DeviceQueue>>>> = PerProcess::new();

pub(super) fn pairs_max() -> Result<usize> {
    Ok(env::number("COMMUNICATORS", 1..=4096)?.unwrap_or(COMMUNICATORS_DEFAULT))
}

/// Dials another peer's device queues.
pub(crate) trait Dialer: Send + Sync {
    fn peer(&self) -> PeerId;

    /// The other peer hands its end to [`QueueHandles::admit`]. If this peer closes first, `then` is dropped.
    fn dial(&self, from: RankId, to: RankId, then: Box<dyn FnOnce(Result<Link>) + Send>);
}

pub(super) enum Command {
    /// Subtasks of one task, and the rank that they need a link to. Without subtasks it only opens that link.
    Submit(Option<(RankId, Arc<dyn Dialer>)>, Vec<Subtask>),
    Close(GroupId, Error),
    Accepted(RankId, PeerId, Link),
    Dialled(u64, Result<Link>),
    Report(Report),
    /// The sender drops once the worker has let go of everything.
    Stop(mpsc::Sender<()>),
}

/// A group that a rank has joined, for the control thread to open.
pub(super) struct JoinedGroup {
    pub id: GroupId,
    pub ranks: Arc<[RankId]>,
    /// The control thread keeps it for as long as the group is open.
    pub open: Arc<()>,
}

pub(super) struct DeviceQueue {
    pub accelerator: &'static Accelerator,
    pub transport: Transport,
    pub library: &'static dyn Library,
    pub address: QueueAddress,
    /// Apart from the inbox, since no message that another rank sends about a group may overtake its joining.
    pub joined: Mutex<Vec<JoinedGroup>>,
    /// Closed once the control thread has ended.
    pub inbox: Arc<Inbox<Command>>,
    /// One for each peer that uses the queue.
    stall_timeouts: Mutex<Vec<Duration>>,
}

impl DeviceQueue {
    fn start(accelerator: &'static Accelerator, stall_timeout: Duration) -> Result<Arc<Self>> {
        let Accelerator { identity, vendor, .. } = accelerator;
        let (transport, library) = (vendor.collectives, vendor.library()?);
        let host = library.host_id();
        let name =
            blake3::hash(&[&identity.machine.to_le_bytes()[..], &identity.uuid, host.as_bytes()].concat());
        let device = u64::from_le_bytes(*name.as_bytes().first_chunk().expect("a hash has 32 bytes"));
        let queue = Arc::new(Self {
            accelerator,
            transport,
            library,
            address: QueueAddress { rank_id: os::random_u64()?, device },
            joined: Mutex::default(),
            inbox: Inbox::new()?,
            stall_timeouts: Mutex::new(vec![stall_timeout]),
        });
        let control = Control::new(&queue, pairs_max()?)?;
        thread::spawn("order", move || control.run())?;
        Ok(queue)
    }

    pub fn rank_id(&self) -> RankId {
        RankId(self.address.rank_id)
    }

    pub fn post(&self, command: Command) {
        drop(self.inbox.post(command));
    }

    /// A granted piece, if it is on this device.
    pub fn source(&self, channel: u64, read: ReadId, index: u32) -> Option<Arc<DeviceSource>> {
        let source = ServedSources::find((self.transport, channel), read, index)?;
        (source.sg_list.device() == self.accelerator.device()).then_some(source)
    }

    /// The shortest among those of the queue's peers.
    pub fn stall_timeout(&self) -> Duration {
        lock(&self.stall_timeouts).iter().copied().min().unwrap_or(Duration::MAX)
    }
}

/// The queues that one peer uses. Each runs from its first peer's first use until its last peer closes.
pub(crate) struct QueueHandles {
    stall_timeout: Duration,
    /// `None` once it is closed.
    queues: Mutex<Option<Vec<Arc<DeviceQueue>>>>,
}

impl QueueHandles {
    pub fn new(stall_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { stall_timeout, queues: Mutex::new(Some(Vec::new())) })
    }

    pub(super) fn queue(&self, accelerator: &'static Accelerator) -> Result<Arc<DeviceQueue>> {
        let (mut held, device) = (lock(&self.queues), accelerator.device());
        let held = held.as_mut().ok_or_else(|| error!(Closed, "the peer is closed"))?;
        if let Some(queue) = held.iter().find(|queue| queue.accelerator.device() == device) {
            return Ok(Arc::clone(queue));
        }
        let mut all = lock(QUEUES.get());
        let queue = match all.get(&device) {
            Some(queue) => {
                lock(&queue.stall_timeouts).push(self.stall_timeout);
                Arc::clone(queue)
            }
            None => DeviceQueue::start(accelerator, self.stall_timeout)?,
        };
        all.insert(device, Arc::clone(&queue));
        held.push(Arc::clone(&queue));
        Ok(queue)
    }

    /// Loads the library of a device's vendor, which can take seconds, and so is done ahead of any lock.
    pub fn load_library(device: Device) {
        // Whoever needs it gets the same outcome.
        let _ = Vendor::of(device).map(Vendor::library);
    }

    /// Where others find a device's queue, or why its vendor's library cannot be used.
    pub fn address(&self, accelerator: &'static Accelerator) -> Result<QueueAddress> {
        self.queue(accelerator).map(|queue| queue.address)
    }

    /// Takes a link that `peer` has dialled. One for an unknown queue is closed.
    pub fn admit(&self, peer: PeerId, from: RankId, to: RankId, link: Link) {
        let held = lock(&self.queues);
        if let Some(queue) = held.iter().flatten().find(|queue| queue.rank_id() == to && from != to) {
            queue.post(Command::Accepted(from, peer, link));
        }
    }

    /// Stops the queues that no other peer uses, and waits for their communicators to go.
    pub fn close(&self) {
        let (stopped, stopping) = mpsc::channel();
        let held = lock(&self.queues).take();
        for queue in held.into_iter().flatten() {
            let (mut all, mut users) = (lock(QUEUES.get()), lock(&queue.stall_timeouts));
            if let Some(own) = users.iter().position(|&timeout| timeout == self.stall_timeout) {
                users.swap_remove(own);
            }
            if users.is_empty() {
                all.remove(&queue.accelerator.device());
                queue.post(Command::Stop(stopped.clone()));
            }
        }
        drop(stopped);
        let _ = stopping.recv_timeout(CLOSING_TIMEOUT);
    }
}
