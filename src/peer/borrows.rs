//! A group's large messages, which the receiver's peer reads from an offer that the sender's has lent.

use rustc_hash::FxHashMap;

use super::offers::Offers;
use crate::engine::Context;
use crate::id::{OfferId, OpId};
use crate::memory::View;
use crate::progress::Outcome;
use crate::transfer::{Origin, Piece, PieceEnd, ReadSink, revoked};
use crate::wire::directory::Contact;

/// The destination of each running read, and for an upload its offer, which ends with the read.
#[derive(Default)]
pub(super) struct Borrows(FxHashMap<OpId, (View, Option<OfferId>)>);

impl Borrows {
    /// Reads all of a lent offer.
    pub fn borrow(
        &mut self,
        cx: &mut Context,
        offers: &Offers,
        op: OpId,
        owner: &Contact,
        offer: OfferId,
        view: View,
    ) {
        let mut piece = Piece::whole(0, offer, &view);
        if owner.peer == cx.connector.peer() {
            piece.note_own_offer(|id| offers.view(id));
        }
        self.0.insert(op, (view, None));
        cx.reader.read(owner, Origin { sink: ReadSink::Group, op, readers: 1 }, vec![piece]);
    }

    /// Copies between two views of this peer by whatever way a read of the source would take.
    pub fn upload(&mut self, cx: &mut Context, offers: &mut Offers, op: OpId, source: View, view: View) {
        let (offer, own) = (cx.new_offer_id(), cx.connector.contact.clone());
        offers.lend(offer, source, None);
        self.borrow(cx, offers, op, &own, offer, view);
        self.0.entry(op).and_modify(|borrow| borrow.1 = Some(offer));
    }

    pub fn end(&mut self, cx: &mut Context, offers: &mut Offers, PieceEnd { origin, result, .. }: PieceEnd) {
        let Some((view, own)) = self.0.remove(&origin.op) else { return };
        if let Some(own) = own {
            offers.end(cx, &[own], &revoked());
        }
        cx.ops.let_go(view);
        let done = |traffic| Outcome::Done { version: None, traffic, tensor: None };
        cx.ops.end((origin.op, 0), result.map_or_else(Outcome::Failed, done));
    }
}
