//! What a group has of its peer: connections to other ranks, and the transports for large messages.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::task::AbortHandle;

use super::driver::Shared;
use super::engine::Engine;
use super::setup::Setup;
use super::tally::{Tallies, Tally};
use crate::error::{Error, Result, error};
use crate::id::{MemberId, OfferId, OpId};
use crate::layout::DType;
use crate::layout::Device;
use crate::link::Conn;
use crate::memory::View;
use crate::os::thread::lock;
use crate::progress::{Op, OpState};
use crate::transport::ordered::{Connector, QueueHandles};
use crate::wire::directory::{Activity, Contact, Join, Roster};
use crate::wire::message::{Greeting, Transport};

/// One rank of a group, as its peer sees it.
pub(crate) trait Seated: Send + Sync {
    /// Takes the connection of another rank.
    fn admit(&self, rank: u32, conn: Conn);

    fn close(&self, reason: &Error);

    /// Adds itself, and the oldest `ops_max` of its ops.
    fn describe(&self, activity: &mut Activity, ops_max: usize);
}

/// A peer's groups.
#[derive(Debug, Default)]
pub(super) struct Guests {
    seats: Mutex<FxHashMap<MemberId, Weak<dyn Seated>>>,
    pub tallies: Tallies,
}

impl Guests {
    pub fn get(&self, member: MemberId) -> Result<Arc<dyn Seated>> {
        lock(&self.seats)
            .get(&member)
            .and_then(Weak::upgrade)
            .ok_or_else(|| error!(PeerLost, "it has left the group"))
    }

    pub fn all(&self) -> Vec<Arc<dyn Seated>> {
        lock(&self.seats).values().filter_map(Weak::upgrade).collect()
    }

    pub fn close(&self, reason: &Error) {
        let guests = std::mem::take(&mut *lock(&self.seats));
        guests.values().filter_map(Weak::upgrade).for_each(|guest| guest.close(reason));
    }
}

#[derive(Clone)]
pub(crate) struct Support {
    pub(super) shared: Arc<Shared>,
    pub(super) setup: Arc<Setup>,
}

impl Support {
    pub fn stall_timeout(&self) -> Duration {
        self.setup.settings.stall_timeout
    }

    /// For the bytes that a group moves by itself.
    pub fn tally(&self) -> Arc<Tally> {
        self.setup.guests.tallies.open()
    }

    pub fn may_use(&self, transport: Transport) -> bool {
        self.setup.settings.transport.transports.contains(transport)
    }

    /// Whether it may read other processes with `process_vm_readv`, and be read so.
    pub fn reads_processes(&self) -> bool {
        self.setup.settings.transport.readv
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.setup.runtime.spawn(task).abort_handle()
    }

    /// From here on, other ranks reach the guest, and it is closed with the peer.
    pub fn seat(&self, member: MemberId, guest: Weak<dyn Seated>) -> Result<()> {
        self.shared.with_engine(|_| _ = lock(&self.setup.guests.seats).insert(member, guest))
    }

    pub async fn take_seat(&self, join: Join) -> Result<Roster> {
        // A membership that has been left meanwhile would never be freed.
        let is_wanted = |member| lock(&self.setup.guests.seats).contains_key(&member);
        let roster =
            self.shared.with_engine(|engine| is_wanted(join.member).then(|| engine.take_seat(join)))?;
        let closed = || error!(Closed, "the group is closed");
        roster.ok_or_else(closed)?.await.map_err(|_| closed())?
    }

    pub fn leave(&self, member: MemberId) {
        lock(&self.setup.guests.seats).remove(&member);
        let _ = self.shared.with_engine(|engine| engine.leave(member));
    }

    /// Connects to the rank that has this member id, as `rank`.
    pub async fn call_rank(&self, other: &Contact, member: MemberId, rank: u32) -> Result<Conn> {
        let node_ip = self.shared.with_engine(|engine| engine.node_ip())?;
        self.setup.call(other, node_ip, &Greeting::Rank { member, rank }).await
    }

    /// If it may use the collective library of this device's vendor.
    pub fn device_queues_for(&self, device: Device) -> Option<&QueueHandles> {
        let mut allowed = self.setup.settings.transport.device_transports.iter();
        allowed
            .any(|transport| transport.is_ordered() && transport.serves(device))
            .then_some(&self.setup.device_queues)
    }

    /// Loads the library that memory of this device may need. No lock is held.
    pub fn prepare_for(&self, device: Device) {
        if self.device_queues_for(device).is_some() {
            QueueHandles::load_library(device);
        }
    }

    pub fn connector(&self, other: &Contact) -> Result<Arc<dyn Connector>> {
        Ok(self.setup.connector(other, self.shared.with_engine(|engine| engine.node_ip())?))
    }

    /// Offers a view to whoever is told the id, until the op is cancelled.
    pub fn lend(&self, view: View) -> Result<(OfferId, Op)> {
        self.start(|engine, op| engine.lend_for(op, view))
    }

    /// Reads all of a lent offer, which must have the view's size.
    pub fn borrow(&self, owner: &Contact, offer: OfferId, view: View) -> Result<Op> {
        self.start(|engine, op| engine.borrow(op, owner.clone(), offer, view)).map(|started| started.1)
    }

    /// Fills a view of device memory, which has their size.
    pub fn upload(&self, bytes: Vec<u8>, view: View) -> Result<Op> {
        let source = View::from_bytes(bytes, DType::U8, &[view.len_bytes()])?;
        self.start(|engine, op| engine.upload(op, source, view)).map(|started| started.1)
    }

    fn start<T>(&self, begin: impl FnOnce(&mut Engine, OpId) -> T) -> Result<(T, Op)> {
        let state = OpState::new(&[], 1);
        let (value, id) = self
            .shared
            .with_engine(|engine| engine.ops.open(&state, 1).map(|id| (begin(engine, id), id)))??;
        Ok((value, Op::new(id, 0, state, Arc::downgrade(&self.shared) as _)))
    }
}
