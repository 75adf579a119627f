//! All the state of one rank of a group, changed under one lock by calls that never block.
//!
//! `sends` and `recvs` are the two ends of a message, `collectives` runs schedules of them, and `partners`
//! has the pipes. None of the first three calls another: this file hands them the other ranks' messages, and
//! routes what they return. `fast_path` is a short cut for blocking sends and recvs.

mod collectives;
mod fast_path;
mod insight;
mod message;
mod partners;
mod recvs;
mod sends;
mod vendor;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::{CollectiveCall, GroupRank, signature_of};
use super::pipe::Pipe;
use super::schedule::CollectiveStep;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::OpId;
use crate::limits::OPS_MAX;
use crate::link::PAYLOAD_BYTES_MAX;
use crate::memory::View;
use crate::os::Poller;
use crate::peer::Support;
use crate::progress::{Ended, OpState, Outcome, Queue, Receipt, Traffic};
use crate::wire::group::{Message, Protocol};
use collectives::Collectives;
pub(super) use fast_path::FastPath;
use message::{Finished, Services, outcome_of};
pub(super) use message::{Posting, Requester};
pub(super) use partners::{Endpoint, Partners};
use recvs::{Announcement, Recvs};
use sends::Sends;

/// The poller's token for [`Services::completions`]. Each rank's is its number.
const COMPLETIONS: u64 = u64::MAX;
/// The tag of collectives, above every caller's. One serves, since each pair's messages are matched in order.
const COLLECTIVE_TAG: u64 = 1 << 32;
/// How long closing waits for the other ranks to take the last messages.
const LINGER: Duration = Duration::from_secs(1);

/// What [`Exchange::take_message`] has found.
enum Taken {
    /// It was the send that a caller without an op waits for, and has filled that view.
    Awaited,
    Other,
}

pub(super) struct Exchange {
    partners: Partners,
    sends: Sends,
    recvs: Recvs,
    collectives: Collectives,
    services: Services,
    ended: Ended,
    last_id: u64,
    last_receipt: Option<Arc<Receipt>>,
}

impl Exchange {
    pub fn new(me: GroupRank, support: Support, poller: &Poller, partners: Partners) -> Result<Self> {
        let completions = Queue::new()?;
        poller.add(&completions, COMPLETIONS, rustix::event::epoll::EventFlags::IN)?;
        let services = Services { counters: support.new_counters(), support, completions };
        let machine_of = |rank| &partners.contact(rank).machine;
        let one_machine = partners.ranks().all(|rank| machine_of(rank) == machine_of(0));
        let mut exchange = Self {
            sends: Sends::new(services.clone(), &partners),
            recvs: Recvs::new(services.clone(), &partners),
            collectives: Collectives::new(services.clone(), me, one_machine),
            partners,
            services,
            ended: Ended::default(),
            last_id: 0,
            last_receipt: None,
        };
        // A rank that was ready sooner may have spoken already.
        (0..me.size).for_each(|rank| exchange.serve(rank, true));
        Ok(exchange)
    }

    fn next_id(&mut self) -> OpId {
        self.last_id += 1;
        OpId(self.last_id)
    }

    fn running(&self) -> usize {
        self.sends.len() + self.recvs.len() + self.collectives.len()
    }

    pub fn is_idle(&self) -> bool {
        self.running() == 0
    }

    pub fn ensure_room(&self) -> Result<()> {
        let has_room = self.running() < OPS_MAX;
        ensure!(has_room, LimitExceeded, "this group already runs the limit of {OPS_MAX} ops");
        Ok(())
    }

    pub fn send(&mut self, posting: Posting) -> OpId {
        let (id, rank, len_bytes) = (self.next_id(), posting.rank, posting.view.len_bytes());
        if len_bytes <= PAYLOAD_BYTES_MAX && !self.sends.has_credit(rank, len_bytes) {
            // Credit may have come back where no call has looked.
            self.serve(rank, self.partners[rank].is_socket());
        }
        self.partners[rank].open += 1;
        let finished = self.sends.post(&mut self.partners, id, posting);
        self.finish(finished);
        id
    }

    pub fn recv(&mut self, posting: Posting) -> OpId {
        let (id, rank) = (self.next_id(), posting.rank);
        // A send that has been cancelled since it was announced is not to be matched.
        if matches!(posting.requester, Requester::Op(_)) && self.partners.has_message(rank) {
            self.serve(rank, false);
        }
        if self.recvs.oldest_unexpected(rank, posting.tag).is_some_and(|send| send.bytes.is_none()) {
            self.serve(rank, true);
        }
        self.partners[rank].open += 1;
        let finished = self.recvs.post(&mut self.partners, id, posting);
        self.finish(finished);
        id
    }

    pub fn start(&mut self, call: CollectiveCall, state: Arc<OpState>) -> OpId {
        let op = self.next_id();
        self.collectives.push(op, state, call);
        op
    }

    pub fn cancel(&mut self, op: OpId) {
        self.abort(op, &error!(Cancelled, "the op was cancelled"));
        if let Some((number, error)) = self.collectives.cancellation_of(op) {
            self.break_collectives(number, &error);
        }
    }

    /// Serves the descriptors with these tokens. A token may be stale, or its descriptor not ready.
    pub fn handle_ready(&mut self, tokens: &[u64]) {
        for &token in tokens {
            if token < u64::from(self.partners.ranks().end) {
                self.serve(token as u32, true);
            } else if token == COMPLETIONS {
                for id in self.services.completions.poll(usize::MAX, Duration::ZERO).unwrap_or_default() {
                    self.handle_completion(OpId(id));
                }
            }
        }
    }

    fn handle_completion(&mut self, id: OpId) {
        if let Some(rank) = self.recvs.sender_of_failed(id) {
            // The sender's own account explains more.
            self.serve(rank, true);
        }
        let finished =
            self.sends.handle_completion(&mut self.partners, id).or_else(|| self.recvs.handle_completion(id));
        self.finish(finished);
        if let Some(result) = self.collectives.take_vendor_result(id) {
            self.end_step_part(result);
        }
    }

    /// Takes what waits in the rings, and does a slice of any copy or reduction. True if there was any.
    pub fn progress(&mut self) -> bool {
        let mut found = false;
        for rank in self.partners.ranks() {
            if self.partners.has_message(rank) {
                self.serve(rank, false);
                found = true;
            }
        }
        // Answers leave before the slow part.
        if !found && self.recvs.is_copying() {
            let finished = self.recvs.copy_slice(&mut self.partners, self.collectives.step_bytes());
            self.finish(finished);
            return true;
        }
        found || self.collectives.reduce()
    }

    /// Whether [`Self::progress`] has slow work to do.
    pub fn has_work(&self) -> bool {
        self.recvs.is_copying() || self.collectives.can_reduce()
    }

    fn serve(&mut self, rank: u32, reads_socket: bool) {
        let Ok(pipe) = &mut self.partners[rank].pipe else { return };
        let filled = if reads_socket { pipe.fill() } else { Ok(false) };
        // A rank that has gone may have spoken first.
        if let Err(cause) = self.take_messages(rank).and(filled) {
            self.lose(rank, &cause);
        }
        self.partners.flush_later(rank);
    }

    fn take_messages(&mut self, rank: u32) -> Result<()> {
        while self.take_message(rank, None)?.is_some() {}
        Ok(())
    }

    /// `awaited` is the tag and the view of a blocking recv that has no op.
    fn take_message(&mut self, rank: u32, awaited: Option<(u64, &View)>) -> Result<Option<Taken>> {
        let endpoint = &mut self.partners[rank];
        let Ok(pipe) = &mut endpoint.pipe else { return Ok(None) };
        let Some((message, eager)) = pipe.take()? else { return Ok(None) };
        endpoint.silence.reset();
        let mut finished = None;
        match message {
            Message::Send { tag, signature, protocol: Protocol::Eager, .. }
                if let Some((_, view)) = awaited.filter(|awaited| awaited.0 == tag)
                    && signature_of(view).matches(signature)
                    && eager.len_bytes() == signature.len_bytes =>
            {
                eager.copy_to(view);
                self.recvs.count_eager(&mut self.partners, rank, signature.len_bytes);
                return Ok(Some(Taken::Awaited));
            }
            Message::Send { tag, send, signature, protocol } => {
                let mut send = Announcement { rank, tag, id: send, signature, protocol, bytes: None };
                let recv = self.recvs.admit(&mut send, eager)?;
                let in_bounds = self.recvs.charge(&send, self.partners.own_rank());
                let finished = self.recvs.deliver(&mut self.partners, send, recv);
                self.finish(finished);
                ensure!(in_bounds, Io, "it sent more than the protocol allows");
            }
            Message::Lend { send } => finished = self.sends.handle_lend(&mut self.partners, rank, send),
            Message::Lent { send, offer } => {
                let recv = self.recvs.asking_for(rank, send);
                finished = recv.and_then(|id| self.recvs.borrow(&self.partners, id, offer));
            }
            Message::Received { send, result } => finished = self.sends.handle_received(rank, send, result),
            Message::Cancelled { tag, send } => finished = self.recvs.handle_cancelled(rank, tag, send),
            Message::Credit(bytes) => self.sends.handle_credit(rank, bytes),
            Message::Propose(proposal) => self.collectives.handle_proposal(rank, proposal)?,
            Message::Broken { from, error } => self.break_collectives(from, &error),
            Message::Ping => self.partners.tell(rank, Message::Pong),
            Message::Pong => {}
            Message::Goodbye => return Err(error!(PeerLost, "it has closed the group")),
        }
        self.finish(finished);
        Ok(Some(Taken::Other))
    }

    fn flush(&mut self, rank: u32) {
        let Ok(pipe) = &mut self.partners[rank].pipe else { return };
        match pipe.flush() {
            Ok(false) => {}
            Ok(true) => {
                for id in self.sends.take_unflushed(rank) {
                    let finished = self.sends.handle_flushed(id);
                    self.finish(finished);
                }
            }
            Err(cause) => {
                let mut last_words = Ok(());
                while let Ok(pipe) = &mut self.partners[rank].pipe {
                    let filled = pipe.fill();
                    last_words = self.take_messages(rank);
                    if filled != Ok(true) || last_words.is_err() {
                        break;
                    }
                }
                self.lose(rank, &last_words.err().unwrap_or(cause));
            }
        }
    }

    /// Starts what has become possible, and writes what is queued. Messages thus leave before the ops
    /// that caused them end. Unless somebody `polls`, a message for a running op will wake the poller.
    pub fn end_turn(&mut self, polls: bool) -> Ended {
        loop {
            self.advance_collectives();
            if let Some(rank) = self.partners.pop_unflushed() {
                self.flush(rank);
                while let Some(rank) = self.partners.pop_unflushed() {
                    self.flush(rank);
                }
                continue;
            }
            match self.partners.want_waking(!polls && !self.is_idle()) {
                Some(rank) => self.serve(rank, false),
                None => return std::mem::take(&mut self.ended),
            }
        }
    }

    /// Notices ranks that are waited for, and are dead or frozen.
    pub fn tick(&mut self, period: Duration) {
        let limit = self.services.support.stall_timeout();
        for rank in self.partners.others() {
            self.serve(rank, false);
            let owes_proposal = self.collectives.awaits_proposal(rank);
            if let Err(cause) = self.partners.tick(rank, owes_proposal, period, limit) {
                self.lose(rank, &cause);
            }
        }
    }

    /// The eager sends that have come from the rank can still be received.
    fn lose(&mut self, rank: u32, cause: &Error) {
        if let Some(error) = self.partners.lose(rank, cause) {
            self.abort_where(|recvs, id, posting| posting.rank == rank && !recvs.is_uploading(id), &error);
        }
    }

    fn abort_where(&mut self, chosen: impl Fn(&Recvs, OpId, &Posting) -> bool, error: &Error) {
        let all = self.sends.iter().chain(self.recvs.iter());
        let ids: Vec<_> =
            all.filter(|&(id, posting)| chosen(&self.recvs, id, posting)).map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| self.abort(id, error));
    }

    /// Ends a send or recv, at once or when the peer has let go of its memory.
    fn abort(&mut self, id: OpId, error: &Error) {
        let finished =
            self.sends.abort(&mut self.partners, id, error).or_else(|| self.recvs.abort(id, error));
        self.finish(finished);
    }

    #[inline]
    fn finish(&mut self, finished: Option<Finished>) {
        let Some(Finished { posting: Posting { rank, view, requester, .. }, result, send }) = finished else {
            return;
        };
        let answer = send.map(|send| self.answer_to(send, &result));
        self.partners[rank].open -= 1;
        self.ended.let_go(view);
        match requester {
            Requester::Op(state) => self.ended.push_sole(state, outcome_of(result)),
            Requester::Collective => self.end_step_part(result),
        }
        // A failed collective has said so first, since that explains the rest.
        if let Some(answer) = answer {
            self.partners.tell(rank, answer);
        }
    }

    /// What tells a rendezvous send how its recv has ended.
    fn answer_to(&self, send: OpId, result: &Result<Traffic>) -> Message {
        let own = self.partners.own_rank();
        let result = result.clone().map(Traffic::transports).map_err(|error| match error.kind() {
            ErrorKind::Mismatch => error,
            _ => error.context(format_args!("the recv of rank {own} failed")).shortened(),
        });
        Message::Received { send, result }
    }

    fn advance_collectives(&mut self) {
        self.collectives.fail_queued(&mut self.ended);
        while let Some(next) = self.collectives.advance(&mut self.partners, &mut self.ended).transpose() {
            match next {
                Ok(step) => self.post_step(step),
                Err(error) => self.break_collectives(self.collectives.number(), &error),
            }
        }
    }

    fn post_step(&mut self, CollectiveStep { sends, recvs, .. }: CollectiveStep) {
        let sends = sends.into_iter().map(|send| (true, send));
        for (is_send, (rank, view)) in sends.chain(recvs.into_iter().map(|recv| (false, recv))) {
            if view.len_bytes() > 0 && self.collectives.failure().is_none() {
                self.collectives.open_part();
                let post = if is_send { Self::send } else { Self::recv };
                post(self, Posting { rank, tag: COLLECTIVE_TAG, view, requester: Requester::Collective });
            }
        }
        // The collective may have been broken by a message that was taken while a part was being posted.
        if let Some(error) = self.collectives.failure().cloned() {
            self.abort_step(&error);
        }
    }

    fn end_step_part(&mut self, result: Result<Traffic>) {
        if let Err(error) = self.collectives.close_part(result) {
            self.break_collectives(self.collectives.number(), &error);
        }
    }

    /// Fails the collective with this number and all after it, on every rank.
    fn break_collectives(&mut self, from: u64, error: &Error) {
        if self.collectives.break_from(&mut self.partners, from, error) {
            self.abort_step(error);
        }
    }

    fn abort_step(&mut self, error: &Error) {
        self.abort_where(|_, _, posting| matches!(posting.requester, Requester::Collective), error);
    }

    /// Ends every op, and gives the other ranks a moment to take what has been sent to them.
    pub fn close(&mut self, reason: &Error, poller: &Poller) {
        let mut pipes = self.partners.close(reason);
        let deadline = Instant::now() + LINGER.min(self.services.support.stall_timeout());
        self.abort_where(|_, _, _| true, reason);
        self.break_collectives(0, reason);
        while !self.is_idle() {
            crate::os::wait_readable([std::os::fd::AsFd::as_fd(&self.services.completions)], LINGER);
            self.handle_ready(&[COMPLETIONS]);
            self.advance_collectives();
        }
        poller.remove(&self.services.completions);
        loop {
            pipes.retain_mut(Pipe::lingers);
            match deadline.checked_duration_since(Instant::now()).filter(|_| !pipes.is_empty()) {
                Some(left) => drop(poller.wait::<16>(left)),
                None => break,
            }
        }
    }

    /// Gives up whatever `close` has not ended. Dropping the sends and recvs waits for the peer to let go of them.
    pub fn into_ended(mut self, reason: &Error) -> Ended {
        for (_, posting) in self.sends.iter().chain(self.recvs.iter()) {
            if let Requester::Op(state) = &posting.requester {
                self.ended.push(state, 0, Outcome::Failed(reason.clone()));
            }
        }
        for (_, state) in self.collectives.queued() {
            self.ended.push(state, 0, Outcome::Failed(reason.clone()));
        }
        self.ended
    }
}
