//! What a group has of its peer: connections to other ranks, and the transports for large messages.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::Shared;
use crate::engine::GroupMember;
use crate::error::{Result, error};
use crate::id::{MemberId, OfferId};
use crate::layout::{DType, Device};
use crate::link::Conn;
use crate::memory::View;
use crate::progress::{Counters, Op, Verb};
use crate::transport::ordered::{Dialer, QueueHandles};
use crate::wire::directory::{Contact, Join, Request, Roster};
use crate::wire::message::{Greeting, Transport};

#[derive(Clone)]
pub(crate) struct Support {
    pub shared: Arc<Shared>,
}

impl Support {
    pub fn stall_timeout(&self) -> Duration {
        self.shared.connector.stall_timeout
    }

    /// For the bytes that a group moves by itself.
    pub fn new_counters(&self) -> Arc<Counters> {
        self.shared.groups.new_counters()
    }

    pub fn may_use(&self, transport: Transport) -> bool {
        self.shared.connector.config.transports.contains(transport)
    }

    /// Whether it may read other processes with `process_vm_readv`, and be read so.
    pub fn reads_processes(&self) -> bool {
        self.shared.connector.config.readv
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.shared.connector.runtime.spawn(task).abort_handle()
    }

    /// From here on, other ranks reach the member, and it is closed with the peer.
    pub fn register(&self, id: MemberId, member: Weak<dyn GroupMember>) -> Result<()> {
        self.shared.with_engine(|_| self.shared.groups.insert(id, member))
    }

    /// Tells the leader of a registered member, and waits until it knows every rank.
    pub async fn join(&self, join: Join) -> Result<Roster> {
        let (answer, roster) = oneshot::channel();
        self.shared.with_role(|peer, cx| {
            // A member that has left meanwhile would never be freed.
            if self.shared.groups.contains(join.member) {
                peer.joining.insert(join.member, answer);
                cx.session.push(Request::Join(join));
            }
        })?;
        roster.await.map_err(|_| error!(Closed, "the group is closed"))?
    }

    pub fn leave(&self, member: MemberId) {
        self.shared.groups.remove(member);
        let _ = self.shared.with_role(|peer, cx| {
            peer.joining.remove(&member);
            cx.session.push(Request::Leave { member });
        });
    }

    /// Connects to the rank that has this member id, as `rank`.
    pub async fn call_rank(&self, other: &Contact, member: MemberId, rank: u32) -> Result<Conn> {
        self.shared.connector.call(other, &Greeting::Rank { member, rank }).await
    }

    /// If it may use the collective library of this device's vendor.
    pub fn device_queues_for(&self, device: Device) -> Option<&QueueHandles> {
        let mut allowed = self.shared.connector.config.device_transports.iter();
        allowed
            .any(|transport| transport.is_ordered() && transport.serves(device))
            .then_some(&self.shared.connector.device_queues)
    }

    /// Loads the library that memory of this device may need. No lock is held.
    pub fn prepare_for(&self, device: Device) {
        if self.device_queues_for(device).is_some() {
            QueueHandles::load_library(device);
        }
    }

    pub fn dialer(&self, other: &Contact) -> Arc<dyn Dialer> {
        self.shared.connector.device_dialer(other)
    }

    /// Offers a view to whoever is told the id, until the op is cancelled.
    pub fn lend(&self, view: View) -> Result<(OfferId, Op)> {
        let mut offer = OfferId(0);
        let op = self.shared.start_keyless(Verb::Lend, |peer, cx, op| {
            offer = cx.new_offer_id();
            peer.offers.lend(offer, view, Some(op));
        })?;
        Ok((offer, op))
    }

    /// Reads all of a lent offer, which must have the view's size.
    pub fn borrow(&self, owner: &Contact, offer: OfferId, view: View) -> Result<Op> {
        self.shared.start_keyless(Verb::Borrow, |peer, cx, op| {
            peer.borrows.borrow(cx, &peer.offers, op, owner, offer, view)
        })
    }

    /// Fills a view of device memory, which has their size.
    pub fn upload(&self, bytes: Vec<u8>, view: View) -> Result<Op> {
        let source = View::from_bytes(bytes, DType::U8, &[view.len_bytes()])?;
        self.shared.start_keyless(Verb::Borrow, |peer, cx, op| {
            peer.borrows.upload(cx, &mut peer.offers, op, source, view)
        })
    }
}
