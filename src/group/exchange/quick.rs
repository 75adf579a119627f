//! Blocking sends and recvs that go straight through a pipe, and so need no op.
//!
//! An op's bookkeeping takes longer than a small message does. These calls change nothing unless they
//! succeed, so the caller can then post an op as usual.

use std::sync::Arc;

use super::sends::cost_bytes;
use super::{Exchange, Taken};
use crate::group::call::content_of;
use crate::id::OpId;
use crate::link::PAYLOAD_BYTES_MAX;
use crate::memory::View;
use crate::peer::Moved;
use crate::progress::Receipt;
use crate::wire::group::{Message, Source};
use crate::wire::message::Transport;

/// Looks at the ring in one try: a few microseconds, which is the time of a round trip.
const LOOKS: u32 = 200;

pub(in crate::group) enum Attempt {
    Done(Arc<Receipt>),
    /// The pipe is empty.
    NotYet,
    NeedsOp,
}

fn is_small(view: &View) -> bool {
    view.len_bytes() <= PAYLOAD_BYTES_MAX && view.device().is_host()
}

impl Exchange {
    pub fn try_send(&mut self, view: &View, rank: u32, tag: u64) -> Attempt {
        let (send, content) = (self.next_id(), content_of(view));
        let (partner, cost) = (self.partner(rank), cost_bytes(content.len_bytes));
        let message = Message::Send { tag, send, content, source: Source::Attached };
        let is_sent = is_small(view)
            && partner.credit_bytes >= cost
            && partner.pipe.as_mut().is_ok_and(|pipe| pipe.write_to_ring(&message, Some(view)));
        if !is_sent {
            return Attempt::NeedsOp;
        }
        partner.credit_bytes -= cost;
        self.tally.count(Transport::Shm, Moved::Sent, content.len_bytes);
        self.flush_later(rank);
        self.receipt_for(Transport::Shm, content.len_bytes)
    }

    /// Running ops may want the same message, or this thread's work, so they rule it out.
    pub fn try_recv(&mut self, view: &View, rank: u32, tag: u64) -> Attempt {
        let (is_idle, partner) = (self.is_idle(), self.partner(rank));
        let has_arrived = partner.arrived.range((tag, OpId(0))..).next().is_some_and(|(key, _)| key.0 == tag);
        let (transport, pipe) = (partner.transport, partner.pipe.as_mut().ok());
        let Some(pipe) = pipe.filter(|_| is_idle && !has_arrived && is_small(view)) else {
            return Attempt::NeedsOp;
        };
        let is_socket = pipe.is_socket();
        let has_input = match pipe.has_rings() {
            true => Ok((0..LOOKS).inspect(|_| std::hint::spin_loop()).any(|_| pipe.has_message())),
            false if is_socket => pipe.fill(),
            false => return Attempt::NeedsOp,
        };
        if has_input == Ok(false) {
            return Attempt::NotYet;
        }
        match has_input.and_then(|_| self.take_message(rank, Some((tag, view)))) {
            Ok(taken) => {
                // Nothing would wake anybody for what else has been read from the socket.
                if is_socket {
                    self.serve(rank, false);
                }
                match taken {
                    Some(Taken::Awaited) => self.receipt_for(transport, view.len_bytes()),
                    _ => Attempt::NotYet,
                }
            }
            Err(cause) => {
                self.lose(rank, &cause);
                Attempt::NeedsOp
            }
        }
    }

    /// Messages of one size follow each other, so the last receipt usually serves again.
    fn receipt_for(&mut self, transport: Transport, bytes: u64) -> Attempt {
        self.last_receipt.take_if(|receipt| receipt.bytes != bytes || receipt.transports != [transport]);
        let make = || Arc::new(Receipt { bytes, transports: vec![transport], ..Receipt::default() });
        Attempt::Done(Arc::clone(self.last_receipt.get_or_insert_with(make)))
    }
}
