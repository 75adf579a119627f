//! What the engine does for its peer's groups: seats at the node, and reads of offers that have no key.

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::Engine;
use super::grants::revoked;
use super::ops::Work;
use super::reads::Piece;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{Key, MemberId, OfferId, OpId, ReadId};
use crate::layout::Selection;
use crate::memory::View;
use crate::progress::Outcome;
use crate::progress::Traffic;
use crate::wire::directory::{Contact, Join, Request, Roster};

/// A channel that finds that it cannot read some memory takes another way the next time.
pub(super) const ATTEMPTS_MAX: u32 = 4;

/// The seats that wait for the node's answer.
pub(super) type Seats = FxHashMap<MemberId, oneshot::Sender<Result<Roster>>>;

/// A read of all of one lent offer.
pub(super) struct Borrow {
    owner: Contact,
    offer: OfferId,
    view: View,
    reads: Vec<ReadId>,
    attempts: u32,
    /// The offer is this peer's own, and ends with the read.
    is_upload: bool,
}

impl Engine {
    pub fn take_seat(&mut self, join: Join) -> oneshot::Receiver<Result<Roster>> {
        let (answer, roster) = oneshot::channel();
        self.seats.insert(join.member, answer);
        self.session.push(Request::Join(join));
        roster
    }

    pub fn leave(&mut self, member: MemberId) {
        self.seats.remove(&member);
        self.session.push(Request::Leave { member });
    }

    pub(super) fn handle_roster(&mut self, member: MemberId, roster: Result<Roster>) {
        self.seats.remove(&member).map(|answer| answer.send(roster));
    }

    pub(super) fn fail_seats(&mut self, error: &Error) {
        self.seats.drain().for_each(|(_, answer)| _ = answer.send(Err(error.clone())));
    }

    pub fn node_ip(&self) -> std::net::IpAddr {
        self.session.node_ip
    }

    pub fn borrow(&mut self, op: OpId, owner: Contact, offer: OfferId, view: View) {
        let borrow = Borrow { owner, offer, view, reads: Vec::new(), attempts: 0, is_upload: false };
        self.ops.begin(op, Work::Borrow(Box::new(borrow)), None);
        self.ask_lender(op);
    }

    /// Copies between two views of this peer by whatever way a read of the source would take.
    pub fn upload(&mut self, op: OpId, source: View, view: View) {
        let offer = self.lend(Key::default(), source);
        self.borrow(op, self.setup.contact.clone(), offer, view);
        if let Some(Work::Borrow(borrow)) = self.ops.work(op) {
            borrow.is_upload = true;
        }
    }

    fn ask_lender(&mut self, op: OpId) {
        let Some(Work::Borrow(borrow)) = self.ops.work(op) else { return };
        borrow.attempts += 1;
        let owner = borrow.owner.clone();
        let piece = Piece::new(0, borrow.offer, Selection::All, borrow.view.layout().sg_list(), &borrow.view);
        let reads = self.request(&owner, op, 1, vec![piece]);
        if let Some(Work::Borrow(borrow)) = self.ops.work(op) {
            borrow.reads = reads;
        }
    }

    pub(super) fn end_borrow(&mut self, op: OpId, result: Result<Traffic>) {
        let Some(Work::Borrow(borrow)) = self.ops.work(op) else { return };
        let outcome = match result {
            Ok(traffic) => Outcome::Done { version: None, traffic, tensor: None },
            Err(error) if error.kind() == ErrorKind::Unsupported && borrow.attempts < ATTEMPTS_MAX => {
                return self.ask_lender(op);
            }
            Err(error) => Outcome::Failed(error),
        };
        let (view, own) = (borrow.view.clone(), borrow.is_upload.then_some(borrow.offer));
        self.end_offers(own.as_slice(), &revoked());
        self.ops.let_go(view);
        self.ops.end((op, 0), outcome);
    }

    pub(super) fn cancel_borrow(&mut self, op: OpId, cancelled: &Error) {
        let Some(Work::Borrow(borrow)) = self.ops.work(op) else { return };
        borrow.attempts = ATTEMPTS_MAX;
        std::mem::take(&mut borrow.reads).into_iter().for_each(|read| self.abandon(read, cancelled));
    }
}
