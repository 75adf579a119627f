//! Blocking sends and recvs that go straight through a pipe, and so need no op.
//!
//! An op's bookkeeping takes longer than a small message does. These calls change nothing unless they
//! succeed, so the caller can then post an op as usual.

use std::sync::Arc;

use super::{Exchange, Taken};
use crate::group::call::signature_of;
use crate::link::PAYLOAD_BYTES_MAX;
use crate::memory::View;
use crate::progress::Receipt;
use crate::wire::group::{Message, Protocol};

/// Looks at the ring in one try: a few microseconds, which is the time of a round trip.
const LOOKS: u32 = 200;

pub(in crate::group) enum FastPath {
    Done(Arc<Receipt>),
    /// The pipe is empty.
    NotYet,
    NeedsOp,
}

fn is_small(view: &View) -> bool {
    view.len_bytes() <= PAYLOAD_BYTES_MAX && view.device().is_host()
}

impl Exchange {
    pub fn try_send(&mut self, view: &View, rank: u32, tag: u64) -> FastPath {
        let (send, signature) = (self.next_id(), signature_of(view));
        let message = Message::Send { tag, send, signature, protocol: Protocol::Eager };
        let is_sent = is_small(view)
            && self.sends.has_credit(rank, signature.len_bytes)
            && self.partners[rank].pipe.as_mut().is_ok_and(|pipe| pipe.write_to_ring(&message, Some(view)));
        if !is_sent {
            return FastPath::NeedsOp;
        }
        self.sends.spend_credit(rank, signature.len_bytes);
        self.partners.flush_later(rank);
        self.receipt_for(rank, signature.len_bytes)
    }

    /// Running ops may want the same message, or this thread's work, so they rule it out.
    pub fn try_recv(&mut self, view: &View, rank: u32, tag: u64) -> FastPath {
        let is_first = self.is_idle() && self.recvs.oldest_unexpected(rank, tag).is_none();
        let is_eligible = is_first && is_small(view) && rank != self.partners.own_rank();
        let (true, Ok(pipe)) = (is_eligible, &mut self.partners[rank].pipe) else { return FastPath::NeedsOp };
        let is_socket = pipe.is_socket();
        let has_input = match is_socket {
            true => pipe.fill(),
            false => Ok((0..LOOKS).inspect(|_| std::hint::spin_loop()).any(|_| pipe.has_message())),
        };
        if has_input == Ok(false) {
            return FastPath::NotYet;
        }
        match has_input.and_then(|_| self.take_message(rank, Some((tag, view)))) {
            Ok(taken) => {
                // Nothing would wake anybody for what else has been read from the socket.
                if is_socket {
                    self.serve(rank, false);
                }
                match taken {
                    Some(Taken::Awaited) => self.receipt_for(rank, view.len_bytes()),
                    _ => FastPath::NotYet,
                }
            }
            Err(cause) => {
                self.lose(rank, &cause);
                FastPath::NeedsOp
            }
        }
    }

    /// Messages of one size follow each other, so the last receipt usually serves again.
    fn receipt_for(&mut self, rank: u32, bytes: u64) -> FastPath {
        let transport = self.partners[rank].transport;
        self.last_receipt.take_if(|receipt| receipt.bytes != bytes || receipt.transports != [transport]);
        let make = || Arc::new(Receipt { bytes, transports: vec![transport], ..Receipt::default() });
        FastPath::Done(Arc::clone(self.last_receipt.get_or_insert_with(make)))
    }
}
