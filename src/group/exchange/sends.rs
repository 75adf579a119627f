//! The sender's end of a message.
//!
//! A small one is eager, while the receiver has room for it: its bytes go with its announcement. Any other
//! is a rendezvous: the receiver reads the announced memory itself, or its peer reads an offer of ours.

use rustc_hash::FxHashMap;

use super::message::{CREDIT_BYTES, DESCRIPTION_BYTES_MAX, Finished, Posting, Services, cost_bytes};
use super::partners::Partners;
use crate::error::{Error, Result};
use crate::group::call::signature_of;
use crate::id::{OfferId, OpId};
use crate::link::PAYLOAD_BYTES_MAX;
use crate::memory::View;
use crate::progress::{Op, Traffic};
use crate::transport::READV_RUN_BYTES_MIN;
use crate::wire::group::{Message, Protocol};
use crate::wire::message::Transport;

/// Larger messages are left to the peer, which copies with several threads.
const READ_BYTES_MAX: u64 = 8 << 20;

enum SendStage {
    /// It ends when the pipe is flushed.
    Eager,
    /// The receiver reads the view itself.
    Readable,
    Lent(Op),
    /// It ends with this result once the peer has let go of the memory.
    Returning(Op, Result<Traffic>),
}

struct Send {
    // The stage drops first, which waits for the peer.
    stage: SendStage,
    posting: Posting,
}

/// The state of the sends to one rank.
struct Destination {
    transport: Transport,
    /// Whether the peer may move tensors over the pipe's transport, and not only messages.
    carries_tensors: bool,
    /// What may still be sent eagerly.
    credit_bytes: u64,
    /// The sends that are [`SendStage::Eager`].
    unflushed: Vec<OpId>,
}

pub(super) struct Sends {
    running: FxHashMap<OpId, Send>,
    by_rank: Vec<Destination>,
    services: Services,
}

impl Sends {
    pub fn new(services: Services, partners: &Partners) -> Self {
        let destination = |rank: u32| Destination {
            transport: partners[rank].transport,
            carries_tensors: rank == partners.own_rank()
                || services.support.may_use(partners[rank].transport),
            credit_bytes: CREDIT_BYTES,
            unflushed: Vec::new(),
        };
        Self { running: FxHashMap::default(), by_rank: partners.ranks().map(destination).collect(), services }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (OpId, &Posting)> {
        self.running.iter().map(|(&id, send)| (id, &send.posting))
    }

    pub fn has_credit(&self, rank: u32, len_bytes: u64) -> bool {
        self.by_rank[rank as usize].credit_bytes >= cost_bytes(len_bytes)
    }

    /// Accounts for an eager send, for which there is credit.
    pub fn spend_credit(&mut self, rank: u32, len_bytes: u64) {
        let destination = &mut self.by_rank[rank as usize];
        destination.credit_bytes -= cost_bytes(len_bytes);
        self.services.counters.count_sent(destination.transport, len_bytes);
    }

    pub fn handle_credit(&mut self, rank: u32, bytes: u64) {
        let credit_bytes = &mut self.by_rank[rank as usize].credit_bytes;
        *credit_bytes = credit_bytes.saturating_add(bytes).min(CREDIT_BYTES);
    }

    pub fn post(&mut self, partners: &mut Partners, id: OpId, posting: Posting) -> Option<Finished> {
        let Posting { rank, tag, ref view, .. } = posting;
        let (signature, endpoint) = (signature_of(view), &partners[rank]);
        let (len_bytes, transport) = (signature.len_bytes, endpoint.transport);
        let is_direct =
            len_bytes == 0 || (view.device().is_host() && self.by_rank[rank as usize].carries_tensors);
        let announce = |protocol| Message::Send { tag, send: id, signature, protocol };
        let stage = if let Some(lost) = partners.loss_of(rank) {
            return finished(posting, Err(lost));
        } else if is_direct && len_bytes <= PAYLOAD_BYTES_MAX && self.has_credit(rank, len_bytes) {
            self.spend_credit(rank, len_bytes);
            if partners.tell_with(rank, announce(Protocol::Eager), (len_bytes > 0).then_some(view)) {
                return finished(posting, Ok(Traffic::over(transport, len_bytes)));
            }
            self.by_rank[rank as usize].unflushed.push(id);
            SendStage::Eager
        } else if let Some(generation) = endpoint.generation.as_ref().filter(|_| is_direct)
            && let sg_list = view.layout().sg_list()
            && (rank == partners.own_rank()
                || (len_bytes <= READ_BYTES_MAX
                    && sg_list.run_bytes() >= len_bytes.min(READV_RUN_BYTES_MIN)
                    && sg_list.description_bytes() <= DESCRIPTION_BYTES_MAX))
        {
            let protocol =
                Protocol::RendezvousRead { sg_list: Box::new(sg_list), generation: generation.get().value };
            partners.tell(rank, announce(protocol));
            SendStage::Readable
        } else {
            let (offer, op) = match lend(&self.services, id, view) {
                Ok(lent) => lent,
                Err(error) => return finished(posting, Err(error)),
            };
            partners.tell(rank, announce(Protocol::RendezvousOffer(offer)));
            SendStage::Lent(op)
        };
        self.running.insert(id, Send { stage, posting });
        None
    }

    /// The eager sends to a rank whose pipe has been flushed, for [`Self::handle_flushed`].
    pub fn take_unflushed(&mut self, rank: u32) -> Vec<OpId> {
        std::mem::take(&mut self.by_rank[rank as usize].unflushed)
    }

    pub fn handle_flushed(&mut self, id: OpId) -> Option<Finished> {
        let Posting { rank, view, .. } = &self.running.get(&id)?.posting;
        self.end(id, Ok(Traffic::over(self.by_rank[*rank as usize].transport, view.len_bytes())))
    }

    /// The receiver cannot read the view itself.
    pub fn handle_lend(&mut self, partners: &mut Partners, rank: u32, id: OpId) -> Option<Finished> {
        let send = self.running.get_mut(&id)?;
        if send.posting.rank != rank || !matches!(send.stage, SendStage::Readable) {
            return None;
        }
        match lend(&self.services, id, &send.posting.view) {
            Ok((offer, op)) => {
                send.stage = SendStage::Lent(op);
                partners.tell(rank, Message::Lent { send: id, offer });
                None
            }
            Err(error) => self.abort(partners, id, &error),
        }
    }

    pub fn handle_received(&mut self, rank: u32, id: OpId, used: Result<Vec<Transport>>) -> Option<Finished> {
        let send = self.running.get(&id).filter(|send| send.posting.rank == rank)?;
        let len_bytes = send.posting.view.len_bytes();
        if used.is_ok() && matches!(send.stage, SendStage::Readable) {
            self.services.counters.count_sent(self.by_rank[rank as usize].transport, len_bytes);
        }
        self.end(id, used.map(|transports| Traffic::over_all(&transports, len_bytes)))
    }

    /// The peer's op that lends the view may have ended.
    pub fn handle_completion(&mut self, partners: &mut Partners, id: OpId) -> Option<Finished> {
        match &self.running.get(&id)?.stage {
            SendStage::Returning(op, result) if op.is_done() => self.end(id, result.clone()),
            // The peer has been closed.
            SendStage::Lent(op) if op.is_done() => self.abort(partners, id, &op.result().err()?),
            _ => None,
        }
    }

    /// An eager send may still arrive.
    pub fn abort(&mut self, partners: &mut Partners, id: OpId, error: &Error) -> Option<Finished> {
        let &Send { ref stage, posting: Posting { rank, tag, .. } } = self.running.get(&id)?;
        if matches!(stage, SendStage::Readable | SendStage::Lent(_)) {
            if let Some(generation) = &partners[rank].generation {
                generation.change();
            }
            partners.tell(rank, Message::Cancelled { tag, send: id });
        }
        self.end(id, Err(error.clone()))
    }

    /// A send that has lent its view ends only when that op has, and with the first result that it was given.
    fn end(&mut self, id: OpId, result: Result<Traffic>) -> Option<Finished> {
        let Send { stage, posting } = self.running.remove(&id)?;
        let (op, result) = match stage {
            SendStage::Eager | SendStage::Readable => return finished(posting, result),
            SendStage::Lent(op) => {
                op.cancel();
                (op, result)
            }
            SendStage::Returning(op, first) => (op, first),
        };
        if op.is_done() {
            return finished(posting, result);
        }
        self.running.insert(id, Send { stage: SendStage::Returning(op, result), posting });
        None
    }
}

fn finished(posting: Posting, result: Result<Traffic>) -> Option<Finished> {
    Some(Finished { posting, result, send: None })
}

fn lend(services: &Services, id: OpId, view: &View) -> Result<(OfferId, Op)> {
    services.support.lend(view.clone()).inspect(|(_, op)| op.notify(&services.completions, id.0))
}
