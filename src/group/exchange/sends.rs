//! The sender's end of a message.
//!
//! A small one is attached to its announcement, while the receiver has room for it. Otherwise the
//! receiver comes for it: it reads the described memory itself, or its peer reads an offer of ours.

use super::{Exchange, Waiter};
use crate::error::{Error, Result};
use crate::group::call::content_of;
use crate::group::pipe::Pipe;
use crate::id::{OfferId, OpId};
use crate::link::PAYLOAD_BYTES_MAX;
use crate::memory::View;
use crate::peer::Moved;
use crate::progress::{Op, Traffic};
use crate::transport::READV_RUN_BYTES_MIN;
use crate::wire::group::{Message, Source};
use crate::wire::message::Transport;

/// What one rank holds of another's attached sends, at most.
pub(super) const CREDIT_BYTES: u64 = 1 << 20;
/// Larger messages are left to the peer, which copies with several threads.
const DESCRIBED_BYTES_MAX: u64 = 8 << 20;
pub(super) const DESCRIPTION_BYTES_MAX: usize = 2048;

/// An empty message takes room too.
pub(super) fn cost_bytes(len_bytes: u64) -> u64 {
    len_bytes + 128
}

enum Stage {
    Attached,
    Described,
    Lent(Op),
    /// It ends like this once the peer has let go of the memory.
    Returning(Op, Result<Traffic>),
}

pub(super) struct Send {
    // It drops first, which waits for the peer.
    stage: Stage,
    pub rank: u32,
    pub tag: u64,
    view: View,
    pub waiter: Waiter,
}

impl Exchange {
    pub fn send(&mut self, view: View, rank: u32, tag: u64, waiter: Waiter) -> OpId {
        let (id, content) = (self.next_id(), content_of(&view));
        let (len_bytes, cost) = (content.len_bytes, cost_bytes(content.len_bytes));
        let is_small = len_bytes <= PAYLOAD_BYTES_MAX;
        if is_small && self.partner(rank).credit_bytes < cost {
            // Credit may have come back where no call has looked.
            let is_socket = self.partner(rank).pipe.as_ref().is_ok_and(Pipe::is_socket);
            self.serve(rank, is_socket);
        }
        let (to_self, partner) = (rank == self.place.rank, &mut self.partners[rank as usize]);
        partner.open += 1;
        let is_direct = len_bytes == 0 || (view.device().is_host() && (partner.carries_tensors || to_self));
        let announce = |source| Message::Send { tag, send: id, content, source };
        let stage = if let Err(lost) = &partner.pipe {
            Err(lost.clone())
        } else if is_direct && is_small && partner.credit_bytes >= cost {
            partner.credit_bytes -= cost;
            let traffic = Traffic::over(partner.transport, len_bytes);
            self.tally.count(partner.transport, Moved::Sent, len_bytes);
            if self.tell_with(rank, announce(Source::Attached), (len_bytes > 0).then_some(&view)) {
                self.end_transfer(rank, view, waiter, Ok(traffic));
                return id;
            }
            self.partner(rank).unflushed.push(id);
            Ok(Stage::Attached)
        } else if let Some(seal) = partner.seal.as_ref().filter(|_| is_direct)
            && let sg_list = view.layout().sg_list()
            && (to_self
                || (len_bytes <= DESCRIBED_BYTES_MAX
                    && sg_list.run_bytes() >= len_bytes.min(READV_RUN_BYTES_MIN)
                    && sg_list.description_bytes() <= DESCRIPTION_BYTES_MAX))
        {
            let source = Source::Described { sg_list: Box::new(sg_list), seal: seal.get().value };
            self.tell(rank, announce(source));
            Ok(Stage::Described)
        } else {
            self.lend(id, &view).map(|(offer, loan)| {
                self.tell(rank, announce(Source::Lent(offer)));
                Stage::Lent(loan)
            })
        };
        match stage {
            Ok(stage) => _ = self.sends.insert(id, Send { stage, rank, tag, view, waiter }),
            Err(error) => self.end_transfer(rank, view, waiter, Err(error)),
        }
        id
    }

    fn lend(&mut self, id: OpId, view: &View) -> Result<(OfferId, Op)> {
        self.support.lend(view.clone()).inspect(|(_, loan)| loan.notify(&self.loans, id.0))
    }

    pub(super) fn handle_flushed(&mut self, id: OpId) {
        if let Some(Send { rank, view, .. }) = self.sends.get(&id) {
            self.end_send(id, Ok(Traffic::over(self.partners[*rank as usize].transport, view.len_bytes())));
        }
    }

    pub(super) fn handle_lend(&mut self, rank: u32, id: OpId) {
        let described = |send: &&Send| send.rank == rank && matches!(send.stage, Stage::Described);
        let Some(view) = self.sends.get(&id).filter(described).map(|send| send.view.clone()) else { return };
        match self.lend(id, &view) {
            Ok((offer, loan)) => {
                self.sends.get_mut(&id).expect("just found").stage = Stage::Lent(loan);
                self.tell(rank, Message::Lent { send: id, offer });
            }
            Err(error) => self.abort_send(id, &error),
        }
    }

    pub(super) fn handle_received(&mut self, rank: u32, id: OpId, result: Result<Vec<Transport>>) {
        let Some(send) = self.sends.get(&id).filter(|send| send.rank == rank) else { return };
        let len_bytes = send.view.len_bytes();
        if result.is_ok() && matches!(send.stage, Stage::Described) {
            self.tally.count(Transport::Shm, Moved::Sent, len_bytes);
        }
        self.end_send(id, result.map(|transports| Traffic::over_all(&transports, len_bytes)));
    }

    /// An attached send may still arrive.
    pub(super) fn abort_send(&mut self, id: OpId, error: &Error) {
        let Some(&Send { ref stage, rank, tag, .. }) = self.sends.get(&id) else { return };
        if matches!(stage, Stage::Described | Stage::Lent(_)) {
            self.partner(rank).seal.iter().for_each(|seal| seal.change());
            self.tell(rank, Message::TakenBack { tag, send: id });
        }
        self.end_send(id, Err(error.clone()));
    }

    fn end_send(&mut self, id: OpId, result: Result<Traffic>) {
        let Some(send) = self.sends.remove(&id) else { return };
        let stage = match send.stage {
            Stage::Attached | Stage::Described => {
                return self.end_transfer(send.rank, send.view, send.waiter, result);
            }
            Stage::Lent(loan) => {
                loan.cancel();
                Stage::Returning(loan, result)
            }
            returning @ Stage::Returning(..) => returning,
        };
        self.sends.insert(id, Send { stage, ..send });
        self.handle_loan_ended(id);
    }

    pub(super) fn handle_loan_ended(&mut self, id: OpId) {
        match self.sends.get(&id).map(|send| &send.stage) {
            Some(Stage::Returning(loan, result)) if loan.is_done() => {
                let result = result.clone();
                let send = self.sends.remove(&id).expect("just found");
                self.end_transfer(send.rank, send.view, send.waiter, result);
            }
            // The peer has been closed.
            Some(Stage::Lent(loan)) if loan.is_done() => {
                loan.result().err().into_iter().for_each(|error| self.abort_send(id, &error))
            }
            _ => {}
        }
    }
}
