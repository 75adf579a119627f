//! The receiver's end of a message. The n-th recv of a rank and tag takes that rank's n-th send of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::message::{
    CREDIT_BYTES, DESCRIPTION_BYTES_MAX, Finished, Posting, Requester, Services, cost_bytes,
};
use super::partners::{Endpoint, Partners};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::group::call::signature_of;
use crate::group::pipe::EagerBytes;
use crate::id::{OfferId, OpId};
use crate::layout::SgList;
use crate::limits::OPS_MAX;
use crate::memory::copy::{self, Stores};
use crate::progress::{Op, Path, Traffic};
use crate::wire::group::{Message, Protocol, Signature};

/// What a recv copies in one turn.
const SLICE_BYTES: u64 = 2 << 20;

/// A send that another rank has announced.
pub(super) struct Announcement {
    pub rank: u32,
    pub tag: u64,
    pub id: OpId,
    pub signature: Signature,
    pub protocol: Protocol,
    /// The bytes of an eager send, unless they went straight into its recv.
    pub bytes: Option<Vec<u8>>,
}

/// A rendezvous in which the recv reads the sender's memory itself.
struct DirectRead {
    from: Box<SgList>,
    /// The value of the sender's generation word, for as long as the send stands.
    generation: u64,
    /// The sender is this rank itself.
    is_own: bool,
    copied_bytes: u64,
}

impl DirectRead {
    /// Copies on up to `end`. False if the memory cannot be read, or the send may have been cancelled; what
    /// it has written is then cleared.
    ///
    /// # Safety
    /// `to` is writable. If the read `is_own`, this rank has announced the memory itself.
    unsafe fn copy(&mut self, sender: &Endpoint, to: &SgList, end: u64, stores: Stores) -> bool {
        let range = std::mem::replace(&mut self.copied_bytes, end)..end;
        if self.is_own {
            let is_current =
                sender.generation.as_ref().is_some_and(|word| word.get().value == self.generation);
            if is_current {
                let steps = self.from.steps(range.clone(), to, range.start);
                // SAFETY: the caller's contract, and the send holds its view while the word has this value.
                unsafe { copy::run(steps.filter(|step| !step.is_in_place()), stores) };
            }
            return is_current;
        }
        let Some((process, word)) = sender.process.as_ref().filter(|(process, _)| process.is_readable())
        else {
            return false;
        };
        // SAFETY: the caller's contract.
        unsafe {
            let is_current = process.read(&self.from, to, range.clone(), stores).is_ok()
                && process.read_word(*word) == Ok(self.generation);
            if !is_current {
                copy::clear(to, range, stores);
            }
            is_current
        }
    }
}

enum RecvStage {
    Posted,
    Copying(DirectRead),
    /// The sender will lend the memory, or say that it has cancelled the send.
    Asking,
    /// The peer fills the view. With an error, the recv fails once the peer has let go of the memory.
    Borrowing(Op, Option<Error>),
}

struct Recv {
    // The stage drops first, which waits for the peer.
    stage: RecvStage,
    posting: Posting,
    /// The rendezvous send that it reads.
    send: Option<OpId>,
}

/// The state of the recvs from one rank.
#[derive(Default)]
struct Sender {
    /// Recvs that wait for a send, and sends that wait for a recv: by tag, then oldest first.
    posted: BTreeSet<(u64, OpId)>,
    unexpected: BTreeMap<(u64, OpId), Announcement>,
    /// The recv that is reading each of its rendezvous sends.
    matched: FxHashMap<OpId, OpId>,
    /// The credit that its unexpected eager sends take, and the credit that it has yet to be given back.
    held_bytes: u64,
    owed_bytes: u64,
}

impl Sender {
    fn give_credit(&mut self, partners: &mut Partners, rank: u32, len_bytes: u64) {
        self.owed_bytes += cost_bytes(len_bytes);
        if self.owed_bytes >= CREDIT_BYTES / 4 {
            partners.tell(rank, Message::Credit(std::mem::take(&mut self.owed_bytes)));
        }
    }
}

pub(super) struct Recvs {
    running: FxHashMap<OpId, Recv>,
    by_rank: Vec<Sender>,
    /// Recvs that copy their sender's memory themselves, a slice at a turn.
    copying: VecDeque<OpId>,
    services: Services,
}

impl Recvs {
    pub fn new(services: Services, partners: &Partners) -> Self {
        let by_rank = partners.ranks().map(|_| Sender::default()).collect();
        Self { running: FxHashMap::default(), by_rank, copying: VecDeque::new(), services }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (OpId, &Posting)> {
        self.running.iter().map(|(&id, recv)| (id, &recv.posting))
    }

    /// Whether the recv has its bytes here, and needs its sender no more: they only have to reach the device.
    pub fn is_uploading(&self, id: OpId) -> bool {
        matches!(self.running.get(&id), Some(Recv { stage: RecvStage::Borrowing(..), send: None, .. }))
    }

    pub fn is_copying(&self) -> bool {
        !self.copying.is_empty()
    }

    /// The send that the next recv of this tag would match.
    pub fn oldest_unexpected(&self, rank: u32, tag: u64) -> Option<&Announcement> {
        let (_, send) = self.by_rank[rank as usize].unexpected.range((tag, OpId(0))..).next()?;
        (send.tag == tag).then_some(send)
    }

    pub fn post(&mut self, partners: &mut Partners, id: OpId, posting: Posting) -> Option<Finished> {
        let Posting { rank, tag, .. } = posting;
        self.running.insert(id, Recv { stage: RecvStage::Posted, posting, send: None });
        let oldest = self.oldest_unexpected(rank, tag).map(|send| (tag, send.id));
        let sender = &mut self.by_rank[rank as usize];
        if let Some(send) = oldest.and_then(|key| sender.unexpected.remove(&key)) {
            self.begin(partners, id, send)
        } else if let Some(lost) = partners.loss_of(rank) {
            self.end(id, Err(lost))
        } else {
            sender.posted.insert((tag, id));
            None
        }
    }

    /// Checks a send, and takes its bytes out of the pipe. Returns the recv that it matches.
    pub fn admit(&self, send: &mut Announcement, eager: EagerBytes<'_>) -> Result<Option<OpId>> {
        let Announcement { rank, tag, signature, .. } = *send;
        let is_sound = match &send.protocol {
            Protocol::Eager => eager.len_bytes() == signature.len_bytes,
            Protocol::RendezvousRead { sg_list, .. } => {
                sg_list.is_sound() && sg_list.len() == signature.len_bytes
            }
            Protocol::RendezvousOffer(_) => true,
        };
        ensure!(is_sound, Io, "it described a send wrongly");
        let oldest = self.by_rank[rank as usize].posted.range((tag, OpId(0))..).next();
        let recv = oldest.filter(|posted| posted.0 == tag).map(|posted| posted.1);
        match recv.map(|id| &self.running[&id].posting.view) {
            _ if !matches!(send.protocol, Protocol::Eager) => {}
            Some(view) if view.device().is_host() && signature_of(view).matches(signature) => {
                eager.copy_to(view)
            }
            _ => send.bytes = Some(eager.into_vec()),
        }
        Ok(recv)
    }

    /// Charges a send to its sender's credit. False if the sender has passed a bound of the protocol.
    pub fn charge(&mut self, send: &Announcement, own_rank: u32) -> bool {
        let is_too_long = matches!(&send.protocol, Protocol::RendezvousRead { sg_list, .. }
            if send.rank != own_rank && sg_list.description_bytes() > DESCRIPTION_BYTES_MAX);
        let sender = &mut self.by_rank[send.rank as usize];
        if matches!(send.protocol, Protocol::Eager) {
            sender.held_bytes += cost_bytes(send.signature.len_bytes);
        }
        !is_too_long && sender.held_bytes <= CREDIT_BYTES && sender.unexpected.len() < 2 * OPS_MAX
    }

    /// Gives a send that has been admitted and charged to its recv, or keeps it for a later one.
    pub fn deliver(
        &mut self,
        partners: &mut Partners,
        send: Announcement,
        recv: Option<OpId>,
    ) -> Option<Finished> {
        let sender = &mut self.by_rank[send.rank as usize];
        let Some(id) = recv else {
            sender.unexpected.insert((send.tag, send.id), send);
            return None;
        };
        sender.posted.remove(&(send.tag, id));
        self.begin(partners, id, send)
    }

    fn begin(&mut self, partners: &mut Partners, id: OpId, send: Announcement) -> Option<Finished> {
        let Announcement { rank, id: send, signature, protocol, bytes, .. } = send;
        let recv = self.running.get_mut(&id).expect("it was just posted");
        let view = &recv.posting.view;
        let (wanted, is_host) = (signature_of(view), view.device().is_host());
        let sender = &mut self.by_rank[rank as usize];
        if matches!(protocol, Protocol::Eager) {
            sender.held_bytes -= cost_bytes(signature.len_bytes);
            sender.give_credit(partners, rank, signature.len_bytes);
        } else {
            recv.send = Some(send);
            sender.matched.insert(send, id);
        }
        if !wanted.matches(signature) {
            let own = partners.own_rank();
            let error = error!(Mismatch, "rank {rank} sends {signature}, but rank {own} expects {wanted}");
            return self.end(id, Err(error));
        }
        recv.stage = match (protocol, bytes, partners.loss_of(rank)) {
            (Protocol::Eager, Some(bytes), _) if !is_host && !bytes.is_empty() => {
                let upload = self.services.support.upload(bytes, view.clone());
                return self.await_peer(id, upload);
            }
            (Protocol::Eager, bytes, _) => {
                if let Some(bytes) = bytes.filter(|_| is_host) {
                    EagerBytes::Owned(bytes).copy_to(view);
                }
                let transport = partners[rank].transport;
                self.services.counters.count_received(transport, Path::Inline, signature.len_bytes);
                return self.end(id, Ok(Traffic::over(transport, signature.len_bytes)));
            }
            (_, _, Some(lost)) => return self.end(id, Err(lost)),
            (Protocol::RendezvousOffer(offer), ..) => return self.borrow(partners, id, offer),
            (Protocol::RendezvousRead { .. }, ..) if !is_host => {
                partners.tell(rank, Message::Lend { send });
                RecvStage::Asking
            }
            (Protocol::RendezvousRead { sg_list, generation }, ..) => {
                self.copying.push_back(id);
                let is_own = rank == partners.own_rank();
                RecvStage::Copying(DirectRead { from: sg_list, generation, is_own, copied_bytes: 0 })
            }
        };
        None
    }

    /// Accounts for an eager send that has filled a view without a recv.
    pub fn count_eager(&mut self, partners: &mut Partners, rank: u32, len_bytes: u64) {
        self.services.counters.count_received(partners[rank].transport, Path::Inline, len_bytes);
        self.by_rank[rank as usize].give_credit(partners, rank, len_bytes);
    }

    /// Copies a slice of a rendezvous send. `step_bytes` is what the recvs of a collective write together.
    pub fn copy_slice(&mut self, partners: &mut Partners, step_bytes: u64) -> Option<Finished> {
        let id = self.copying.pop_front()?;
        let Recv { stage, posting: Posting { rank, view, requester, .. }, send } =
            self.running.get_mut(&id)?;
        let RecvStage::Copying(read) = stage else { return None };
        let (len_bytes, is_own) = (view.len_bytes(), read.is_own);
        let end = len_bytes.min(read.copied_bytes + SLICE_BYTES);
        let written_bytes = if matches!(requester, Requester::Collective) { step_bytes } else { len_bytes };
        let (to, stores) = (view.layout().sg_list(), Stores::for_transfer(written_bytes));
        // SAFETY: the recv holds its writable view, and `is_own` says who has announced the memory.
        if !unsafe { read.copy(&partners[*rank], &to, end, stores) } {
            *stage = RecvStage::Asking;
            partners.tell(*rank, Message::Lend { send: send.expect("it has been matched") });
            return None;
        }
        if end < len_bytes {
            self.copying.push_front(id);
            return None;
        }
        let transport = partners[*rank].transport;
        let path = if is_own { Path::Mapped } else { Path::Readv };
        self.services.counters.count_received(transport, path, len_bytes);
        self.end(id, Ok(Traffic::over(transport, len_bytes)))
    }

    /// The recv that waits for this send to be lent.
    pub fn asking_for(&self, rank: u32, send: OpId) -> Option<OpId> {
        let id = *self.by_rank[rank as usize].matched.get(&send)?;
        matches!(self.running[&id].stage, RecvStage::Asking).then_some(id)
    }

    /// Has the peer fill a matched recv from its sender's offer.
    pub fn borrow(&mut self, partners: &Partners, id: OpId, offer: OfferId) -> Option<Finished> {
        let Posting { rank, view, .. } = &self.running[&id].posting;
        let read = self.services.support.borrow(partners.contact(*rank), offer, view.clone());
        self.await_peer(id, read)
    }

    fn await_peer(&mut self, id: OpId, op: Result<Op>) -> Option<Finished> {
        let op = match op {
            Ok(op) => op,
            Err(error) => return self.end(id, Err(error)),
        };
        op.notify(&self.services.completions, id.0);
        self.running.get_mut(&id).expect("it has not ended").stage = RecvStage::Borrowing(op, None);
        None
    }

    /// The sender of a recv for which the peer's op has failed. That op has ended.
    pub fn sender_of_failed(&self, id: OpId) -> Option<u32> {
        let Recv { stage: RecvStage::Borrowing(op, _), posting, .. } = self.running.get(&id)? else {
            return None;
        };
        op.result().is_err().then_some(posting.rank)
    }

    /// The peer's op that fills the view has ended.
    pub fn handle_completion(&mut self, id: OpId) -> Option<Finished> {
        let Recv { stage, posting: Posting { rank, .. }, .. } = self.running.get_mut(&id)?;
        let RecvStage::Borrowing(op, aborted) = stage else { return None };
        let result = match (op.result(), aborted.take()) {
            (_, Some(cause)) => Err(cause),
            (Ok(receipt), None) => Ok(Traffic::over_all(&receipt.transports, receipt.bytes)),
            (Err(error), None) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Withdrawn) => {
                *stage = RecvStage::Asking;
                return None;
            }
            (Err(error), None) => Err(error.context(format_args!("rank {rank}"))),
        };
        self.end(id, result)
    }

    pub fn handle_cancelled(&mut self, rank: u32, tag: u64, send: OpId) -> Option<Finished> {
        let sender = &mut self.by_rank[rank as usize];
        if sender.unexpected.get(&(tag, send)).is_some_and(|send| send.bytes.is_none()) {
            sender.unexpected.remove(&(tag, send));
            return None;
        }
        let id = *sender.matched.get(&send)?;
        self.abort(id, &error!(Withdrawn, "rank {rank} cancelled its send"))
    }

    pub fn abort(&mut self, id: OpId, error: &Error) -> Option<Finished> {
        let Recv { stage, posting, .. } = self.running.get_mut(&id)?;
        if let RecvStage::Borrowing(op, aborted) = stage {
            aborted.get_or_insert_with(|| error.clone());
            op.cancel();
            return None;
        }
        self.by_rank[posting.rank as usize].posted.remove(&(posting.tag, id));
        self.end(id, Err(error.clone()))
    }

    /// Nothing is writing the recv's view.
    fn end(&mut self, id: OpId, result: Result<Traffic>) -> Option<Finished> {
        let Recv { posting, send, .. } = self.running.remove(&id)?;
        if let Some(send) = send {
            self.by_rank[posting.rank as usize].matched.remove(&send);
        }
        Some(Finished { posting, result, send })
    }
}
