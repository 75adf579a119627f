//! The receiver's end of a message. The n-th recv of a rank and tag takes that rank's n-th send of it.

use std::ops::Range;

use super::sends::{CREDIT_BYTES, DESCRIPTION_BYTES_MAX, cost_bytes};
use super::{Exchange, Waiter};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::group::call::content_of;
use crate::group::pipe::{Attached, Pipe};
use crate::id::{OfferId, OpId};
use crate::layout::SgList;
use crate::limits::OPS_MAX;
use crate::memory::View;
use crate::memory::copy::{self, Stores};
use crate::peer::Moved;
use crate::progress::{Op, Traffic};
use crate::wire::group::{Content, Message, Source};
use crate::wire::message::Transport;

/// What a recv copies in one turn.
const SLICE_BYTES: u64 = 2 << 20;

/// A send that has been announced.
pub(super) struct Arrival {
    content: Content,
    source: Source,
    /// What was attached, unless it went straight into its recv.
    bytes: Option<Vec<u8>>,
}

impl Arrival {
    pub fn new(
        content: Content,
        source: Source,
        attached: Attached<'_>,
        recv: Option<&Recv>,
    ) -> Result<Self> {
        let (is_attached, len_bytes) = (matches!(source, Source::Attached), attached.len_bytes());
        let is_sound = match &source {
            Source::Attached => len_bytes == content.len_bytes,
            Source::Described { sg_list, .. } => sg_list.is_sound() && sg_list.len() == content.len_bytes,
            Source::Lent(_) => true,
        };
        ensure!(is_sound, Io, "it described a send wrongly");
        let bytes = match recv {
            _ if !is_attached => None,
            Some(Recv { view, .. }) if view.device().is_host() && content_of(view).matches(content) => {
                attached.copy_to(view);
                None
            }
            _ => Some(attached.into_vec()),
        };
        Ok(Self { content, source, bytes })
    }
}

enum Stage {
    Posted,
    Copying {
        source: Box<SgList>,
        seal: u64,
        copied_bytes: u64,
    },
    /// The sender will lend the memory, or say that it has taken it back.
    Asking,
    /// With a cause, it fails once the peer has let go of the memory.
    Borrowing(Op, Option<Error>),
}

pub(super) struct Recv {
    // It drops first, which waits for the peer.
    stage: Stage,
    pub rank: u32,
    pub tag: u64,
    view: View,
    pub waiter: Waiter,
    /// The send that waits for its word.
    send: Option<OpId>,
}

impl Recv {
    /// The sender, unless its bytes are here and only have to reach the device.
    pub fn needs(&self) -> Option<u32> {
        (self.send.is_some() || !matches!(self.stage, Stage::Borrowing(..))).then_some(self.rank)
    }
}

impl Exchange {
    pub fn recv(&mut self, view: View, rank: u32, tag: u64, waiter: Waiter) -> OpId {
        let id = self.next_id();
        let oldest = |exchange: &mut Self| {
            let found = exchange.partner(rank).arrived.range((tag, OpId(0))..).next();
            found.filter(|(key, _)| key.0 == tag).map(|(&key, arrival)| (key, arrival.bytes.is_none()))
        };
        // A send that has been taken back since is not to be matched.
        if matches!(waiter, Waiter::Op(_)) && self.partner(rank).pipe.as_ref().is_ok_and(Pipe::has_message) {
            self.serve(rank, false);
        }
        if oldest(self).is_some_and(|(_, is_awaited)| is_awaited) {
            self.serve(rank, true);
        }
        self.recvs.insert(id, Recv { stage: Stage::Posted, rank, tag, view, waiter, send: None });
        let (oldest, partner) = (oldest(self), self.partner(rank));
        partner.open += 1;
        if let Some(((_, send), arrival)) = oldest.and_then(|(key, _)| partner.arrived.remove_entry(&key)) {
            self.begin_recv(id, send, arrival);
        } else if let Err(lost) = partner.pipe.as_ref().map_err(Error::clone) {
            self.end_recv(id, Err(lost));
        } else {
            partner.posted.insert((tag, id));
        }
        id
    }

    pub(super) fn handle_arrival(
        &mut self,
        rank: u32,
        (tag, send): (u64, OpId),
        arrival: Arrival,
        recv: Option<OpId>,
    ) -> Result<()> {
        let is_too_long = matches!(&arrival.source, Source::Described { sg_list, .. }
            if rank != self.place.rank && sg_list.description_bytes() > DESCRIPTION_BYTES_MAX);
        let partner = self.partner(rank);
        if matches!(arrival.source, Source::Attached) {
            partner.held_bytes += cost_bytes(arrival.content.len_bytes);
        }
        let in_bounds =
            !is_too_long && partner.held_bytes <= CREDIT_BYTES && partner.arrived.len() < 2 * OPS_MAX;
        match recv {
            Some(id) => {
                partner.posted.remove(&(tag, id));
                self.begin_recv(id, send, arrival);
            }
            None => _ = partner.arrived.insert((tag, send), arrival),
        }
        ensure!(in_bounds, Io, "it sent more than the protocol allows");
        Ok(())
    }

    fn begin_recv(&mut self, id: OpId, send: OpId, Arrival { content, source, bytes }: Arrival) {
        let recv = self.recvs.get_mut(&id).expect("it was just posted");
        let (rank, wanted, is_host) = (recv.rank, content_of(&recv.view), recv.view.device().is_host());
        let partner = &mut self.partners[rank as usize];
        let (transport, lost) = (partner.transport, partner.pipe.as_ref().err().cloned());
        if matches!(source, Source::Attached) {
            partner.held_bytes -= cost_bytes(content.len_bytes);
            self.give_credit(rank, content.len_bytes);
        } else {
            recv.send = Some(send);
            partner.matched.insert(send, id);
        }
        if !wanted.matches(content) {
            let own = self.place.rank;
            let error = error!(Mismatch, "rank {rank} sends {content}, but rank {own} expects {wanted}");
            return self.end_recv(id, Err(error));
        }
        let stage = match (source, bytes, lost) {
            (Source::Attached, Some(bytes), _) if !is_host && !bytes.is_empty() => {
                let upload = self.support.upload(bytes, self.recvs[&id].view.clone());
                return self.await_peer(id, upload);
            }
            (Source::Attached, bytes, _) => {
                bytes
                    .filter(|_| is_host)
                    .into_iter()
                    .for_each(|bytes| Attached::Owned(bytes).copy_to(&self.recvs[&id].view));
                self.tally.count(transport, Moved::Attached, content.len_bytes);
                return self.end_recv(id, Ok(Traffic::over(transport, content.len_bytes)));
            }
            (_, _, Some(lost)) => return self.end_recv(id, Err(lost)),
            (Source::Lent(offer), ..) => return self.borrow(id, offer),
            (Source::Described { .. }, ..) if !is_host => {
                self.tell(rank, Message::Lend { send });
                Stage::Asking
            }
            (Source::Described { sg_list, seal }, ..) => {
                self.copying.push_back(id);
                Stage::Copying { source: sg_list, seal, copied_bytes: 0 }
            }
        };
        self.recvs.get_mut(&id).expect("it has not ended").stage = stage;
    }

    pub(super) fn give_credit(&mut self, rank: u32, len_bytes: u64) {
        let partner = self.partner(rank);

        partner.owed_bytes += cost_bytes(len_bytes);
        if partner.owed_bytes >= CREDIT_BYTES / 4 {
            let credit = Message::Credit(std::mem::take(&mut partner.owed_bytes));
            self.tell(rank, credit);
        }
    }

    /// Copies some of a described send. False if there is none.
    pub(super) fn copy_slice(&mut self) -> bool {
        let Some(id) = self.copying.pop_front() else { return false };
        let Some(Recv {
            stage: Stage::Copying { source, seal, copied_bytes }, rank, view, send, waiter, ..
        }) = self.recvs.get(&id)
        else {
            return true;
        };
        let (rank, send, len_bytes) = (*rank, send.expect("it has been matched"), view.len_bytes());
        let end = len_bytes.min(copied_bytes + SLICE_BYTES);
        let stores = Stores::for_transfer(match waiter {
            Waiter::Op(_) => len_bytes,
            Waiter::Collective => self.collectives.step_bytes,
        });
        let copied = self.copy(rank, source, *seal, view, *copied_bytes..end, stores);
        match &mut self.recvs.get_mut(&id).expect("just found").stage {
            stage if !copied => {
                *stage = Stage::Asking;
                self.tell(rank, Message::Lend { send });
            }
            Stage::Copying { copied_bytes, .. } if end < len_bytes => {
                *copied_bytes = end;
                self.copying.push_front(id);
            }
            _ => {
                let moved = if rank == self.place.rank { Moved::Copied } else { Moved::Read };
                self.tally.count(Transport::Shm, moved, len_bytes);
                self.end_recv(id, Ok(Traffic::over(Transport::Shm, len_bytes)))
            }
        }
        true
    }

    /// False if the memory cannot be read, or may have been taken back. What it has written is then cleared.
    fn copy(
        &self,
        rank: u32,
        source: &SgList,
        seal: u64,
        view: &View,
        range: Range<u64>,
        stores: Stores,
    ) -> bool {
        let (partner, target) = (&self.partners[rank as usize], view.layout().sg_list());
        if rank == self.place.rank {
            let stands = partner.seal.as_ref().is_some_and(|own| own.get().value == seal);
            let steps = source.steps(range.clone(), &target, range.start);
            // SAFETY: this rank described the source itself, and its send holds that view while the seal stands.
            stands.then(|| unsafe { copy::run(steps.filter(|step| !step.is_in_place()), stores) });
            return stands;
        }
        let Some((process, seal_address)) =
            partner.process.as_ref().filter(|(process, _)| process.is_readable())
        else {
            return false;
        };
        // SAFETY: the recv holds its writable view.
        unsafe {
            let stands = process.read(source, &target, range.clone(), stores).is_ok()
                && process.read_word(*seal_address) == Ok(seal);
            if !stands {
                copy::clear(&target, range, stores);
            }
            stands
        }
    }

    pub(super) fn handle_lent(&mut self, rank: u32, send: OpId, offer: OfferId) {
        let id = self.partner(rank).matched.get(&send).copied();
        if let Some(id) = id.filter(|id| matches!(self.recvs[id].stage, Stage::Asking)) {
            self.borrow(id, offer);
        }
    }

    fn borrow(&mut self, id: OpId, offer: OfferId) {
        let Recv { rank, view, .. } = &self.recvs[&id];
        let read = self.support.borrow(&self.partners[*rank as usize].contact, offer, view.clone());
        self.await_peer(id, read);
    }

    fn await_peer(&mut self, id: OpId, op: Result<Op>) {
        match op {
            Ok(op) => {
                op.notify(&self.loans, id.0);
                self.recvs.get_mut(&id).expect("it has not ended").stage = Stage::Borrowing(op, None);
            }
            Err(error) => self.end_recv(id, Err(error)),
        }
    }

    pub(super) fn handle_borrowed(&mut self, id: OpId) {
        let Some(Recv { stage: Stage::Borrowing(op, _), rank, .. }) = self.recvs.get(&id) else { return };
        let (rank, result) = (*rank, op.result());
        if result.is_err() {
            // The sender's own account explains more.
            self.serve(rank, true);
        }
        let Some(recv) = self.recvs.get_mut(&id) else { return };
        let Stage::Borrowing(_, doom) = std::mem::replace(&mut recv.stage, Stage::Asking) else { return };
        match (result, doom) {
            (_, Some(doom)) => self.end_recv(id, Err(doom)),
            (Ok(receipt), None) => {
                self.end_recv(id, Ok(Traffic::over_all(&receipt.transports, receipt.bytes)))
            }
            (Err(error), None) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Withdrawn) => {}
            (Err(error), None) => self.end_recv(id, Err(error.context(format_args!("rank {rank}")))),
        }
    }

    pub(super) fn handle_taken_back(&mut self, rank: u32, tag: u64, send: OpId) {
        let partner = self.partner(rank);
        if partner.arrived.get(&(tag, send)).is_some_and(|arrival| arrival.bytes.is_none()) {
            partner.arrived.remove(&(tag, send));
        } else if let Some(&id) = partner.matched.get(&send) {
            self.abort_recv(id, &error!(Withdrawn, "rank {rank} cancelled its send"));
        }
    }

    pub(super) fn abort_recv(&mut self, id: OpId, error: &Error) {
        match self.recvs.get_mut(&id) {
            Some(Recv { stage: Stage::Borrowing(op, doom), .. }) => {
                doom.get_or_insert_with(|| error.clone());
                op.cancel();
            }
            Some(&mut Recv { rank, tag, .. }) => {
                self.partner(rank).posted.remove(&(tag, id));
                self.end_recv(id, Err(error.clone()));
            }
            None => {}
        }
    }

    /// Nothing is writing its view.
    fn end_recv(&mut self, id: OpId, result: Result<Traffic>) {
        let Some(Recv { rank, view, waiter, send, .. }) = self.recvs.remove(&id) else { return };
        // A failed collective says so first, since that explains the rest.
        self.end_transfer(rank, view, waiter, result.clone());
        if let Some(send) = send {
            self.partner(rank).matched.remove(&send);
            let own = self.place.rank;
            let result = result.map(Traffic::transports).map_err(|error| match error.kind() {
                ErrorKind::Mismatch => error,
                _ => error.context(format_args!("the recv of rank {own} failed")).shortened(),
            });
            self.tell(rank, Message::Received { send, result });
        }
    }
}
