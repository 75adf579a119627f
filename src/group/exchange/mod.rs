//! All the state of one rank of a group, changed under one lock by calls that never block.
//!
//! `sends` and `recvs` are the two ends of a message, `quick` is a short cut for both, and
//! `collectives` runs schedules of them. This file has the other ranks: their pipes, and noticing that
//! one is dead or frozen.

mod collectives;
mod delegate;
mod insight;
mod quick;
mod recvs;
mod sends;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::call::{Place, content_of};
use super::pipe::Pipe;
use super::seal::OwnSeal;
use crate::error::{Error, Result, ensure, error};
use crate::id::OpId;
use crate::limits::OPS_MAX;
use crate::memory::View;
use crate::os::Poller;
use crate::peer::{Moved, Support, Tally};
use crate::progress::{Ended, OpState, Outcome, Queue, Receipt, Silence, Traffic};
use crate::transport::Process;
use crate::wire::directory::Contact;
use crate::wire::group::{Message, Proposal, Source};
use crate::wire::message::Transport;
use collectives::Collectives;
use delegate::Delegate;
pub(super) use quick::Attempt;
use recvs::{Arrival, Recv};
use sends::{CREDIT_BYTES, Send};

/// The poller's token for the queue of the peer's ops. Each rank's is its number.
pub(super) const LOANS: u64 = u64::MAX;
/// How long closing waits for the other ranks to take the last messages.
const FAREWELL: Duration = Duration::from_secs(1);

/// A connection to another rank.
pub(super) struct Meeting {
    pub pipe: Pipe,
    /// `Shm` or `Tcp`.
    pub transport: Transport,
    /// On one machine: this rank's seal, and the other's process with the address of its own.
    pub seal: Option<OwnSeal>,
    pub process: Option<(Process, u64)>,
}

struct Partner {
    contact: Contact,
    /// Or why it is lost.
    pipe: Result<Pipe>,
    transport: Transport,
    /// Whether the peer may move tensors over that transport, and not only messages.
    carries_tensors: bool,
    seal: Option<OwnSeal>,
    process: Option<(Process, u64)>,
    /// Recvs that wait for a send, and sends that wait for a recv: by tag, then oldest first.
    posted: BTreeSet<(u64, OpId)>,
    arrived: BTreeMap<(u64, OpId), Arrival>,
    /// The recv that is reading each of its sends.
    matched: FxHashMap<OpId, OpId>,
    proposals: VecDeque<Proposal>,
    /// What this rank may still attach, what it holds of the other's, and what it has not yet given back.
    credit_bytes: u64,
    held_bytes: u64,
    owed_bytes: u64,
    /// Attached sends that end when the pipe is flushed.
    unflushed: Vec<OpId>,
    /// Sends and recvs that have not ended.
    open: usize,
    silence: Silence,
}

enum Taken {
    /// It was the send that a caller without an op waits for, and has filled that view.
    Awaited,
    Other,
}

/// Whom a send or recv reports to.
pub(super) enum Waiter {
    Op(Arc<OpState>),
    Collective,
}

fn outcome_of(result: Result<Traffic>) -> Outcome {
    result.map_or_else(Outcome::Failed, |traffic| Outcome::Done { version: None, traffic, tensor: None })
}

pub(super) struct Exchange {
    place: Place,
    support: Support,
    tally: Arc<Tally>,
    /// Takes the id of a send or recv when the peer's op for it has ended.
    loans: Queue,
    partners: Vec<Partner>,
    sends: FxHashMap<OpId, Send>,
    recvs: FxHashMap<OpId, Recv>,
    /// Recvs that copy their sender's memory themselves, a slice at a turn.
    copying: VecDeque<OpId>,
    collectives: Collectives,
    delegate: Delegate,
    /// Ranks with something to write at the end of this turn.
    unflushed: SmallVec<[u32; 8]>,
    ended: Ended,
    last_id: u64,
    last_receipt: Option<Arc<Receipt>>,
    /// Whether the other ranks have been asked to wake this one.
    wants_waking: bool,
}

impl Exchange {
    pub fn new(
        place: Place,
        support: Support,
        poller: &Poller,
        ranks: Vec<(Contact, Meeting)>,
    ) -> Result<Self> {
        let loans = Queue::new()?;
        poller.add(&loans, LOANS, rustix::event::epoll::EventFlags::IN)?;
        let one_machine = ranks.iter().all(|(contact, _)| contact.machine == ranks[0].0.machine);
        let partner = |(contact, Meeting { pipe, transport, seal, process })| Partner {
            contact,
            pipe: Ok(pipe),
            transport,
            carries_tensors: support.may_use(transport),
            seal,
            process,
            posted: BTreeSet::new(),
            arrived: BTreeMap::new(),
            matched: FxHashMap::default(),
            proposals: VecDeque::new(),
            credit_bytes: CREDIT_BYTES,
            held_bytes: 0,
            owed_bytes: 0,
            unflushed: Vec::new(),
            open: 0,
            silence: Silence::default(),
        };
        let mut exchange = Self {
            partners: ranks.into_iter().map(partner).collect(),
            place,
            tally: support.tally(),
            support,
            loans,
            sends: FxHashMap::default(),
            recvs: FxHashMap::default(),
            copying: VecDeque::new(),
            collectives: Collectives::new(place, one_machine),
            delegate: Delegate::default(),
            unflushed: SmallVec::new(),
            ended: Ended::default(),
            last_id: 0,
            last_receipt: None,
            wants_waking: false,
        };
        // A rank that was ready sooner may have spoken already.
        (0..place.size).for_each(|rank| exchange.serve(rank, true));
        Ok(exchange)
    }

    fn next_id(&mut self) -> OpId {
        self.last_id += 1;
        OpId(self.last_id)
    }

    fn partner(&mut self, rank: u32) -> &mut Partner {
        &mut self.partners[rank as usize]
    }

    fn pipes(&self) -> impl Iterator<Item = &Pipe> {
        self.partners.iter().flat_map(|partner| &partner.pipe)
    }

    pub fn has_sockets(&self) -> bool {
        self.pipes().any(Pipe::is_socket)
    }

    fn running(&self) -> usize {
        self.sends.len() + self.recvs.len() + self.collectives.len()
    }

    pub fn is_idle(&self) -> bool {
        self.running() == 0
    }

    pub fn ensure_room(&self) -> Result<()> {
        ensure!(
            self.running() < OPS_MAX,
            LimitExceeded,
            "this group already runs the limit of {OPS_MAX} ops"
        );
        Ok(())
    }

    /// Sends a message, unless the rank is lost. True if it needs no flush to get there.
    fn tell_with(&mut self, rank: u32, message: Message, attached: Option<&View>) -> bool {
        self.flush_later(rank);
        let Ok(pipe) = &mut self.partner(rank).pipe else { return false };
        pipe.send(message, attached)
    }

    fn tell(&mut self, rank: u32, message: Message) {
        self.tell_with(rank, message, None);
    }

    fn flush_later(&mut self, rank: u32) {
        if self.unflushed.last() != Some(&rank) {
            self.unflushed.push(rank);
        }
    }

    /// Serves the descriptors with these tokens. A token may be stale, or its descriptor not ready.
    pub fn handle_ready(&mut self, tokens: &[u64]) {
        for &token in tokens {
            if token < u64::from(self.place.size) {
                self.serve(token as u32, true);
            } else if token == LOANS {
                for id in self.loans.poll(usize::MAX, Duration::ZERO).unwrap_or_default() {
                    self.handle_loan_ended(OpId(id));
                    self.handle_borrowed(OpId(id));
                    self.handle_reduced(OpId(id));
                }
            }
        }
    }

    /// Takes what waits in the rings, and does a slice of any copy or reduction. True if there was any.
    pub fn progress(&mut self) -> bool {
        let mut found = false;
        for rank in 0..self.place.size {
            if self.partner(rank).pipe.as_ref().is_ok_and(Pipe::has_message) {
                self.serve(rank, false);
                found = true;
            }
        }
        // Answers leave before the slow part.
        found || self.copy_slice() || self.reduce()
    }

    /// Whether [`Self::progress`] has slow work to do.
    pub fn has_work(&self) -> bool {
        !self.copying.is_empty() || self.collectives.can_reduce()
    }

    fn serve(&mut self, rank: u32, reads_socket: bool) {
        let Ok(pipe) = &mut self.partner(rank).pipe else { return };
        let filled = if reads_socket { pipe.fill() } else { Ok(false) };
        // A rank that has gone may have spoken first.
        if let Err(cause) = self.take_messages(rank).and(filled) {
            self.lose(rank, &cause);
        }
        self.flush_later(rank);
    }

    fn take_messages(&mut self, rank: u32) -> Result<()> {
        while self.take_message(rank, None)?.is_some() {}
        Ok(())
    }

    fn take_message(&mut self, rank: u32, awaited: Option<(u64, &View)>) -> Result<Option<Taken>> {
        let partner = &mut self.partners[rank as usize];
        let Ok(pipe) = &mut partner.pipe else { return Ok(None) };
        let Some((message, attached)) = pipe.take()? else { return Ok(None) };
        partner.silence.reset();
        match message {
            Message::Send { tag, content, source: Source::Attached, .. }
                if let Some((_, view)) = awaited.filter(|awaited| awaited.0 == tag)
                    && content_of(view).matches(content)
                    && attached.len_bytes() == content.len_bytes =>
            {
                attached.copy_to(view);
                self.tally.count(partner.transport, Moved::Attached, content.len_bytes);
                self.give_credit(rank, content.len_bytes);
                return Ok(Some(Taken::Awaited));
            }
            Message::Send { tag, send, content, source } => {
                let recv = partner.posted.range((tag, OpId(0))..).next().filter(|posted| posted.0 == tag);
                let recv = recv.map(|posted| posted.1);
                let arrival = Arrival::new(content, source, attached, recv.map(|id| &self.recvs[&id]))?;
                self.handle_arrival(rank, (tag, send), arrival, recv)?;
            }
            Message::Lend { send } => self.handle_lend(rank, send),
            Message::Lent { send, offer } => self.handle_lent(rank, send, offer),
            Message::Received { send, result } => self.handle_received(rank, send, result),
            Message::TakenBack { tag, send } => self.handle_taken_back(rank, tag, send),
            Message::Credit(bytes) => {
                partner.credit_bytes = partner.credit_bytes.saturating_add(bytes).min(CREDIT_BYTES)
            }
            Message::Propose(proposal) => {
                // It cannot start a third collective before this rank has proposed the second.
                ensure!(partner.proposals.len() < 2, Io, "it started a collective out of turn");
                partner.proposals.push_back(proposal);
            }
            Message::Broken { from, error } => self.break_collectives(from, &error),
            Message::Ping => self.tell(rank, Message::Pong),
            Message::Pong => {}
            Message::Goodbye => return Err(error!(PeerLost, "it has closed the group")),
        }
        Ok(Some(Taken::Other))
    }

    fn flush(&mut self, rank: u32) {
        let partner = self.partner(rank);
        let Ok(pipe) = &mut partner.pipe else { return };
        match pipe.flush() {
            Ok(false) => {}
            Ok(true) => {
                std::mem::take(&mut partner.unflushed).into_iter().for_each(|id| self.handle_flushed(id))
            }
            Err(cause) => {
                let mut last_words = Ok(());
                while let Ok(pipe) = &mut self.partner(rank).pipe {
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
            if let Some(rank) = self.unflushed.pop() {
                self.flush(rank);
                while let Some(rank) = self.unflushed.pop() {
                    self.flush(rank);
                }
                continue;
            }
            let wanted = !polls && !self.is_idle();
            if std::mem::replace(&mut self.wants_waking, wanted) | wanted {
                self.pipes().for_each(|pipe| pipe.want_waking(wanted));
            }
            let has_message =
                |rank: &u32| self.partners[*rank as usize].pipe.as_ref().is_ok_and(Pipe::has_message);
            let watched = if wanted { 0..self.place.size } else { self.place.rank..self.place.rank + 1 };
            match watched.into_iter().find(has_message) {
                Some(rank) => self.serve(rank, false),
                None => return std::mem::take(&mut self.ended),
            }
        }
    }

    /// Pings the ranks that are waited for. One that is merely late answers from its own thread.
    pub fn tick(&mut self, period: Duration) {
        let (limit, own) = (self.support.stall_timeout(), self.place.rank);
        for rank in (0..self.place.size).filter(|&rank| rank != own) {
            self.serve(rank, false);
            let agreeing = self.collectives.is_agreeing();
            let partner = self.partner(rank);
            if partner.open == 0 && !(agreeing && partner.proposals.is_empty()) {
                partner.silence.reset();
            } else if partner.silence.outlasts(period, limit) {
                self.lose(rank, &error!(PeerLost, "it has been silent for {limit:?}"));
            } else {
                self.tell(rank, Message::Ping);
            }
        }
    }

    /// What it has attached can still be received.
    fn lose(&mut self, rank: u32, cause: &Error) {
        let partner = self.partner(rank);
        if partner.pipe.is_err() {
            return;
        }
        let (peer, awaited) = (partner.contact.peer, partner.open > 0);
        let error = error!(PeerLost, "rank {rank} (peer {peer}) is lost: {cause}");
        (partner.pipe, partner.seal) = (Err(error.clone()), None);
        if awaited {
            tracing::warn!(%peer, rank, %cause, "lost a rank");
            self.abort_where(|needed, _| needed == Some(rank), &error);
        }
    }

    /// Ends sends and recvs, each at once or when the peer has let go of its memory. They are chosen by the
    /// rank that they still need.
    fn abort_where(&mut self, chosen: impl Fn(Option<u32>, &Waiter) -> bool, error: &Error) {
        let sends =
            self.sends.iter().filter(|(_, send)| chosen(Some(send.rank), &send.waiter)).map(|(&id, _)| id);
        let recvs =
            self.recvs.iter().filter(|(_, recv)| chosen(recv.needs(), &recv.waiter)).map(|(&id, _)| id);
        for id in sends.chain(recvs).collect::<Vec<_>>() {
            self.abort_send(id, error);
            self.abort_recv(id, error);
        }
    }

    pub fn cancel(&mut self, op: OpId) {
        let cancelled = error!(Cancelled, "the op was cancelled");
        self.abort_send(op, &cancelled);
        self.abort_recv(op, &cancelled);
        self.cancel_collective(op);
    }

    /// Nothing uses the view of a send or recv any more.
    fn end_transfer(&mut self, rank: u32, view: View, waiter: Waiter, result: Result<Traffic>) {
        self.partner(rank).open -= 1;
        self.ended.let_go(view);
        match waiter {
            Waiter::Op(state) => self.ended.push_sole(state, outcome_of(result)),
            Waiter::Collective => self.handle_step_part(result),
        }
    }

    /// Ends every op, and gives the other ranks a moment to take what has been sent to them.
    pub fn close(&mut self, reason: &Error, poller: &Poller) {
        let own = self.place.rank;
        (0..self.place.size).filter(|&rank| rank != own).for_each(|rank| self.tell(rank, Message::Goodbye));
        let deadline = Instant::now() + FAREWELL.min(self.support.stall_timeout());
        let mut pipes: Vec<_> = self
            .partners
            .iter_mut()
            .flat_map(|partner| {
                partner.seal = None;
                std::mem::replace(&mut partner.pipe, Err(reason.clone()))
            })
            .collect();
        self.abort_where(|_, _| true, reason);
        self.break_collectives(0, reason);
        while !self.is_idle() {
            crate::os::wait_readable([std::os::fd::AsFd::as_fd(&self.loans)], FAREWELL);
            self.handle_ready(&[LOANS]);
            self.advance_collectives();
        }
        poller.remove(&self.loans);
        loop {
            pipes.retain_mut(Pipe::lingers);
            match deadline.checked_duration_since(Instant::now()).filter(|_| !pipes.is_empty()) {
                Some(left) => drop(poller.wait::<16>(left)),
                None => break,
            }
        }
    }

    /// Gives up whatever `close` has not ended, after waiting for the peer to let go of it.
    pub fn into_ended(mut self, reason: &Error) -> Ended {
        self.partners.clear();
        let mut waiters: Vec<_> = self.sends.drain().map(|(_, send)| send.waiter).collect();
        waiters.extend(self.recvs.drain().map(|(_, recv)| recv.waiter));
        for waiter in waiters.into_iter().chain(self.collectives.take_waiters()) {
            if let Waiter::Op(state) = waiter {
                self.ended.push_sole(state, Outcome::Failed(reason.clone()));
            }
        }
        self.ended
    }
}
