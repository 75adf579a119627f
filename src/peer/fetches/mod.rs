//! Follows each key of a peer's fetches: find sources, read every piece, and start over if one fails.
//!
//! A retry begins only when all pieces of the attempt have ended, and reads the whole key again. So
//! a key that succeeds holds the bytes of one answer of the directory, and thus of one version.

mod at_once;
mod direct;
mod fetch;
mod index;
mod retry;
mod sends;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::offers::{Offers, Relay};
use super::options::ReadOptions;
use crate::engine::Context;
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::{Key, OpId, PeerId, ReadId};
use crate::memory::device::Accelerator;
use crate::memory::{Tensor, is_at_hand};
use crate::progress::{KeyId, Mailer, Outcome, Traffic};
use crate::session::Outage;
use crate::transfer::{Origin, PieceEnd, ReadSink};
use crate::wire::direct::{DirectAnswer, DirectRequest};
use crate::wire::directory::{Answer, Contact, Found, Located, OfferFlags, Request};
use crate::wire::message::OfferName;
pub(crate) use at_once::Fetched;
use at_once::Unchecked;
pub(super) use at_once::{AtOnce, Attempt};
use direct::DirectSkips;
pub(super) use fetch::{Destination, Fetch};
use fetch::{FetchKey, Stage};
use sends::RecentSends;

/// A `get` that needs more memory than this, or has the heap grow by more, has it populated on a worker, away from the heartbeats.
const ALLOCATED_AT_ONCE_BYTES: u64 = 1 << 20;

/// What the directory has found for keys of one fetch, and their owners sorted by peer.
pub(crate) struct Resolved<F = Found> {
    pub op: OpId,
    pub keys: Vec<(u32, F)>,
    pub contacts: Vec<Contact>,
}

/// A tensor for each of the keys of a `get`.
pub(crate) struct Allocated(Resolved, Vec<Result<Tensor>>);

pub(super) enum FetchEvent {
    /// Each key is to be pinned, or else given to [`Fetches::allocate`].
    Pin(Resolved),
    /// The key waits for [`Fetches::end_relayed`].
    Relay(Relay),
}

pub(super) struct Fetches {
    mailer: Mailer<Allocated>,
    running: FxHashMap<OpId, Fetch>,
    recent_sends: RecentSends,
    direct_skips: DirectSkips,
    /// The owner of the last single key, which a speculative read asks for the next.
    likely_owner: Option<PeerId>,
    /// The keys whose presumed answers have failed in this turn.
    unconfirmed: Vec<KeyId>,
    events: VecDeque<FetchEvent>,
}

impl Fetches {
    pub fn new(mailer: Mailer<Allocated>) -> Self {
        let (running, recent_sends, direct_skips, events) = Default::default();
        Self {
            mailer,
            running,
            recent_sends,
            direct_skips,
            likely_owner: None,
            unconfirmed: Vec::new(),
            events,
        }
    }

    pub fn poll_event(&mut self) -> Option<FetchEvent> {
        self.events.pop_front()
    }

    pub fn key(&self, (op, index): KeyId) -> Option<&Key> {
        self.running.get(&op).map(|fetch| &fetch.keys[index as usize].key)
    }

    fn key_at(&mut self, (op, index): KeyId, stage: Stage) -> Option<&mut FetchKey> {
        self.running.get_mut(&op)?.keys.get_mut(index as usize).filter(|key| key.stage == stage)
    }

    pub fn skip(&mut self, cx: &mut Context, op: OpId, keys: &[Key], options: &ReadOptions) {
        if let Some(source) = &options.source {
            self.direct_skips.insert(op, source.peer);
        }
        self.recent_sends.skip(cx, op, keys, options);
    }

    pub fn start(&mut self, cx: &mut Context, offers: &mut Offers, op: OpId, mut fetch: Fetch) {
        for (key, view) in fetch.keys.iter().map_while(|key| Some((&key.key, key.view.as_ref()?))) {
            offers.end_relays_under(cx, key, view);
        }
        let (answers, contacts) = match fetch.options.source.clone() {
            Some(source) => (direct::look_up(cx, source.peer, &mut fetch), vec![source]),
            None => index::look_up(cx, offers, &fetch),
        };
        if let [FetchKey { key, view: Some(view), .. }] = &fetch.keys[..]
            && let Some(owner) = self.likely_owner.filter(|_| answers.is_empty() && !fetch.options.relay)
            && view.device().is_host()
            && fetch.options.source.is_none()
        {
            let name = OfferName { key: Key::clone(key), version: fetch.options.version };
            cx.reader.speculate(owner, op, name, view.len_bytes());
        }
        let is_open = |index: &u32| answers.binary_search_by_key(index, |answer| answer.0).is_err();
        resolve(cx, op, &fetch, &(0..fetch.keys.len() as u32).filter(is_open).collect::<SmallVec<[_; 4]>>());
        self.running.insert(op, fetch);
        if !answers.is_empty() {
            self.handle_resolved(cx, offers, Resolved { op, keys: answers, contacts });
        }
    }

    /// Starts a fetch whose caller has copied all of its keys already.
    pub fn start_checking(&mut self, cx: &mut Context, op: OpId, mut fetch: Fetch, unchecked: &Unchecked) {
        let mut owners = [(unchecked.owner.clone(), Vec::new())];
        for position in 0..fetch.keys.len() {
            let found = unchecked.found(position, fetch.keys[position].view.as_ref().expect("it was copied"));
            fetch.plan(position as u32, &found, &mut owners).expect("a whole offer covers its view");
        }
        let ([(_, pieces)], readers) = (owners, fetch.options.readers);
        self.running.insert(op, fetch);
        cx.reader.vouch(&unchecked.claimed, Origin { sink: ReadSink::Fetch, op, readers }, pieces);
    }

    /// The answer of a peer that was named as a source.
    pub fn handle_direct(&mut self, cx: &mut Context, offers: &Offers, from: PeerId, answer: DirectAnswer) {
        let (op, answers, implied) = match answer {
            DirectAnswer::Resolved { op, answers, read } => (op, answers, read),
            DirectAnswer::Skipped { op, first, count, failures } => {
                return self.direct_skips.end_keys(cx, from, op, first, count, failures);
            }
        };
        // An implied ask is for all that was found, and writes only host memory.
        let expects = |fetch: &&Fetch| {
            let may_land = |index: u32| {
                let view = fetch.keys[index as usize].view.as_ref().filter(|_| !fetch.allocates);
                implied.is_none() || view.is_some_and(|view| view.device().is_host())
            };
            answers.iter().all(|&(index, _): &Answer| fetch.is_at(index, Stage::Resolving) && may_land(index))
        };
        let source = self.running.get(&op).filter(expects).and_then(|fetch| fetch.options.source.clone());
        match (source.filter(|source| source.peer == from), implied) {
            (Some(source), _) => {
                self.take_answers(cx, offers, Resolved { op, keys: answers, contacts: vec![source] }, implied)
            }
            (None, Some(read)) => {
                direct::abandon(cx, from, op, read, &answers, error!(Cancelled, "the op was cancelled"))
            }
            (None, None) => {}
        }
    }

    /// The ops that wait for an answer of their source, each with that.
    pub fn awaited_sources(&self) -> impl Iterator<Item = (OpId, PeerId)> {
        let awaited = |(&op, fetch): (&OpId, &Fetch)| {
            let source = fetch.options.source.as_ref()?;
            fetch.keys.iter().any(|key| key.stage == Stage::Resolving).then_some((op, source.peer))
        };
        self.running.iter().filter_map(awaited).chain(self.direct_skips.sources())
    }

    /// Fails the keys that wait for an answer of this peer.
    pub fn handle_lost(&mut self, cx: &mut Context, owner: PeerId, cause: &Error) {
        #[cfg(test)]
        if crate::testing::planted::Bug::WaitOutlastsLink.is_planted() {
            return;
        }
        let mut ops: Vec<_> = self.awaited_sources().filter(|op| op.1 == owner).map(|op| op.0).collect();
        ops.sort_unstable();
        for op in ops {
            let error = cause.context(format_args!("its source, peer {owner}"));
            cx.reader.follow_up(owner, DirectRequest::Settle { op, is_cancelled: true });
            self.direct_skips.fail(cx, op, &error);
            self.fail_at_stage(cx, op, Stage::Resolving, &error);
        }
    }

    /// The `wait` of a fetch with a source is over.
    pub fn end_wait(&self, cx: &mut Context, op: OpId) {
        #[cfg(test)]
        if crate::testing::planted::Bug::NoSettle.is_planted() {
            return;
        }
        if let Some(source) = self.running.get(&op).and_then(|fetch| fetch.options.source.as_ref()) {
            cx.reader.follow_up(source.peer, DirectRequest::Settle { op, is_cancelled: false });
        }
    }

    pub fn handle_resolved(&mut self, cx: &mut Context, offers: &Offers, resolved: Resolved<Result<Found>>) {
        self.take_answers(cx, offers, resolved, None);
    }

    fn take_answers(
        &mut self,
        cx: &mut Context,
        offers: &Offers,
        resolved: Resolved<Result<Found>>,
        implied: Option<ReadId>,
    ) {
        let Resolved { op, keys: answers, contacts } = resolved;
        let Some(&Fetch { allocates, pins, .. }) = self.running.get(&op) else { return };
        let mut keys = Vec::with_capacity(answers.len());
        for (index, answer) in answers {
            let Some(key) = self.key_at((op, index), Stage::Resolving) else { continue };
            match answer.and_then(|found| found.spec.checked_bytes().map(|_| found)) {
                Ok(found) => {
                    key.stage = if pins { Stage::Pinning } else { Stage::Resolving };
                    keys.push((index, found));
                }
                Err(error) => {
                    let error = key.loss().cloned().unwrap_or(error);
                    self.end_key(cx, (op, index), Err(error));
                }
            }
        }
        let resolved = Resolved { op, keys, contacts };
        match (pins, allocates) {
            (true, _) => self.events.push_back(FetchEvent::Pin(resolved)),
            (false, true) => self.allocate(cx, offers, resolved),
            (false, false) => self.read(cx, offers, resolved, implied),
        }
    }

    /// Reads keys into new tensors.
    pub fn allocate(&mut self, cx: &mut Context, offers: &Offers, resolved: Resolved) {
        let Some(device) = self.running.get(&resolved.op).map(|fetch| fetch.options.device) else { return };
        for &(index, _) in &resolved.keys {
            if let Some(key) = self.key_at((resolved.op, index), Stage::Pinning) {
                key.stage = Stage::Resolving;
            }
        }
        let accelerator = if device.is_host() { None } else { Accelerator::open(device).ok() };
        let sizes = resolved.keys.iter().map(|(_, found)| found.spec.len_bytes());
        let is_quick =
            sizes.clone().fold(0, u64::saturating_add) <= ALLOCATED_AT_ONCE_BYTES && is_at_hand(sizes);
        let allocate = move || {
            let tensor = |(_, Found { spec, .. }): &(u32, Found)| match accelerator {
                Some(accelerator) => Tensor::allocate_here(accelerator, spec),
                None => Tensor::empty(spec.dtype, &spec.shape),
            };
            let tensors = resolved.keys.iter().map(tensor).collect();
            Allocated(resolved, tensors)
        };
        match accelerator {
            Some(accelerator) => {
                let then = self.mailer.callback(|allocated| allocated);
                accelerator.on_worker(move || then(allocate()));
            }
            None if is_quick => self.handle_allocated(cx, offers, allocate()),
            None => cx.connector.workers.offload(&self.mailer, allocate),
        }
    }

    pub fn handle_allocated(&mut self, cx: &mut Context, offers: &Offers, allocated: Allocated) {
        let Allocated(resolved, tensors) = allocated;
        for ((index, found), tensor) in resolved.keys.iter().zip(tensors) {
            let Some(key) = self.key_at((resolved.op, *index), Stage::Resolving) else { continue };
            let view = |tensor: Tensor| {
                Ok((if found.spec.raw { tensor.view().raw(0, None, None)? } else { tensor.view() }, tensor))
            };
            match tensor.and_then(view) {
                Ok((view, tensor)) => (key.view, key.tensor) = (Some(view), Some(tensor)),
                Err(error) => self.end_key(cx, (resolved.op, *index), Err(error)),
            }
        }
        self.read(cx, offers, resolved, None);
    }

    fn read(
        &mut self,
        cx: &mut Context,
        offers: &Offers,
        Resolved { op, keys, contacts }: Resolved,
        implied: Option<ReadId>,
    ) {
        let mut owners: Vec<_> = contacts.into_iter().map(|contact| (contact, Vec::new())).collect();
        for (index, found) in keys {
            let fetch = self.running.get_mut(&op).filter(|fetch| fetch.is_at(index, Stage::Resolving));
            let Some(fetch) = fetch else { continue };
            match fetch.plan(index, &found, &mut owners) {
                Ok(()) if fetch.keys.len() == 1 && fetch.options.source.is_none() => {
                    self.likely_owner = likely_owner(&found)
                }
                Ok(()) => {}
                Err(_) if fetch.keys[index as usize].is_presumed => self.unconfirmed.push((op, index)),
                Err(error) => self.end_key(cx, (op, index), Err(error)),
            }
        }
        let Some(readers) = self.running.get(&op).map(|fetch| fetch.options.readers) else { return };
        for (owner, mut pieces) in owners.into_iter().filter(|(_, pieces)| !pieces.is_empty()) {
            if owner.peer == cx.connector.peer() {
                pieces.iter_mut().for_each(|piece| piece.note_own_offer(|id| offers.view(id)));
            }
            let origin = Origin { sink: ReadSink::Fetch, op, readers };
            match implied {
                Some(read) => cx.reader.adopt(owner.peer, origin, read, pieces),
                None => cx.reader.read(&owner, origin, pieces),
            }
        }
    }

    /// The store has answered a pin. A value that has gone meanwhile is looked for again.
    pub fn end_pin(&mut self, cx: &mut Context, id: KeyId, found: &Found, pinned: Result<(Tensor, Traffic)>) {
        let Some(key) = self.key_at(id, Stage::Pinning) else { return };
        key.stage = Stage::Reading { pieces: 1 };
        (key.version, key.traffic) = (found.version, Traffic::default());
        let result = pinned.map(|(tensor, traffic)| {
            key.tensor = Some(tensor);
            traffic
        });
        let Located { owner, offer, .. } = found.sources[0];
        let origin = Origin { sink: ReadSink::Fetch, op: id.0, readers: 1 };
        self.end_piece(cx, PieceEnd { origin, index: id.1, owner, offer, is_written: false, result });
    }

    pub fn end_piece(&mut self, cx: &mut Context, end: PieceEnd) {
        let PieceEnd { origin: Origin { op, .. }, index, owner, offer, is_written, result } = end;
        let Some(fetch) = self.running.get_mut(&op) else { return };
        let (is_waiting, key) = (fetch.is_waiting(cx.now), &mut fetch.keys[index as usize]);
        key.is_written |= is_written || result.as_ref().is_ok_and(|traffic| traffic.bytes > 0);
        match result {
            Ok(traffic) => key.traffic.add(traffic),
            Err(error) => key.retry.get_or_insert_default().record((owner, offer), error),
        }
        let Stage::Reading { pieces } = &mut key.stage else { unreachable!("a key outlasts its pieces") };
        *pieces -= 1;
        if *pieces > 0 {
            return;
        }
        let Some(retry) = key.retry.as_mut().filter(|retry| retry.has_failed) else {
            return self.end_key(cx, (op, index), Ok(()));
        };
        // A source has no other to stand in for it.
        let loss = retry.loss.clone().filter(|_| fetch.options.source.is_some());
        match fetch.cancelled.clone().or(retry.end_attempt(is_waiting)).or(loss) {
            Some(error) => self.end_key(cx, (op, index), Err(error)),
            None => {
                key.stage = Stage::Resolving;
                if key.is_presumed {
                    self.unconfirmed.push((op, index));
                } else {
                    resolve(cx, op, fetch, &[index]);
                }
            }
        }
    }

    /// Asks their sources for the keys whose presumed answers have failed, those of one fetch together.
    pub fn resolve_unconfirmed(&mut self, cx: &mut Context) {
        let mut keys = std::mem::take(&mut self.unconfirmed);
        keys.sort_unstable();
        for keys in keys.chunk_by(|a, b| a.0 == b.0) {
            let Some(fetch) = self.running.get_mut(&keys[0].0) else { continue };
            keys.iter().for_each(|key| fetch.keys[key.1 as usize].is_presumed = false);
            let indices = keys.iter().map(|key| key.1).filter(|&index| fetch.is_at(index, Stage::Resolving));
            resolve(cx, keys[0].0, fetch, &indices.collect::<Vec<_>>());
        }
    }

    /// No piece of the key is in flight.
    fn end_key(&mut self, cx: &mut Context, (op, index): KeyId, result: Result<()>) {
        let Some(fetch) = self.running.get_mut(&op) else { return };
        let key = &mut fetch.keys[index as usize];
        // `NotFound` tells the caller that its view is untouched.
        let result = result.map_err(|error| match error.kind() {
            ErrorKind::NotFound if key.is_written && !fetch.allocates => {
                error!(Withdrawn, "an offer went away after bytes had landed, and then {error}")
            }
            _ => error,
        });
        let relays =
            fetch.options.relay && result.is_ok() && key.sends.is_empty() && fetch.cancelled.is_none();
        let read = result.clone().map(|()| (key.version, std::mem::take(&mut key.sends)));
        let report = fetch.reports.end(&key.key, read);
        if let Some(report) = report {
            report.send(cx, op, &key.key, &fetch.options, &mut self.recent_sends);
        }
        match key.view.take() {
            Some(view) if relays => {
                key.stage = Stage::Relaying;
                let FetchKey { ref key, version, epoch, .. } = *key;
                let relay = Relay { waiter: (op, index), key: Key::clone(key), version, epoch, view };
                return self.events.push_back(FetchEvent::Relay(relay));
            }
            Some(view) => cx.ops.let_go(view),
            None => {}
        }
        self.finish(cx, (op, index), result);
    }

    /// The directory has listed a key's replica, or will not. The bytes have landed either way.
    pub fn end_relayed(&mut self, cx: &mut Context, id: KeyId) {
        if self.key_at(id, Stage::Relaying).is_some() {
            self.finish(cx, id, Ok(()));
        }
    }

    fn finish(&mut self, cx: &mut Context, (op, index): KeyId, result: Result<()>) {
        let fetch = self.running.get_mut(&op).expect("the caller has seen it");
        let key = &mut fetch.keys[index as usize];
        key.stage = Stage::Ended;
        if fetch.options.relay {
            cx.session.push(Request::Settle { op, indices: Some(vec![index]) });
        }
        if cx.ops.end((op, index), result.map_or_else(Outcome::Failed, |()| key.landed())) {
            self.running.remove(&op);
        }
    }

    fn fail_at_stage(&mut self, cx: &mut Context, op: OpId, stage: Stage, error: &Error) {
        let indices = self.running.get(&op).map_or_else(Vec::new, |fetch| fetch.at_stage(stage));
        indices.into_iter().for_each(|index| self.end_key(cx, (op, index), Err(error.clone())));
    }

    pub fn cancel(&mut self, cx: &mut Context, op: OpId, cancelled: &Error) {
        self.direct_skips.fail(cx, op, cancelled);
        let Some(fetch) = self.running.get_mut(&op).filter(|fetch| fetch.cancelled.is_none()) else { return };
        fetch.cancelled = Some(cancelled.clone());
        let relaying = fetch.at_stage(Stage::Relaying);
        match &fetch.options.source {
            Some(source) => {
                cx.reader.follow_up(source.peer, DirectRequest::Settle { op, is_cancelled: true })
            }
            None => cx.session.push(Request::Settle { op, indices: None }),
        }
        self.fail_at_stage(cx, op, Stage::Resolving, cancelled);
        self.fail_at_stage(cx, op, Stage::Pinning, cancelled);
        relaying.into_iter().for_each(|index| self.end_relayed(cx, (op, index)));
        cx.reader.cancel(op, cancelled);
    }

    /// Only fetches that were running when the leader was lost wait for the next, and for a fixed one only within
    /// their `wait`. Keys that have their sources go on.
    pub fn handle_outage(&mut self, cx: &mut Context, outage: &Outage) {
        let mut failing = Vec::new();
        for (&op, fetch) in self.running.iter_mut().filter(|(_, fetch)| fetch.options.source.is_none()) {
            fetch.outlasts_outage = (outage.is_new || fetch.outlasts_outage)
                && outage.lasts
                && (cx.session.leader().is_elected || fetch.is_waiting(cx.now));
            failing.extend((!fetch.outlasts_outage).then_some(op));
        }
        failing.into_iter().for_each(|op| self.fail_at_stage(cx, op, Stage::Resolving, &outage.error));
    }

    /// Asks a new connection for the keys that the last one has not answered, oldest first.
    pub fn resolve_again(&self, cx: &mut Context) {
        let mut fetches: Vec<_> =
            self.running.iter().filter(|(_, fetch)| fetch.options.source.is_none()).collect();
        fetches.sort_unstable_by_key(|fetch| fetch.0);
        for (&op, fetch) in fetches {
            resolve(cx, op, fetch, &fetch.at_stage(Stage::Resolving));
        }
    }
}

/// Asks the fetch's source, or else the directory, about these keys.
fn resolve(cx: &mut Context, op: OpId, fetch: &Fetch, indices: &[u32]) {
    match &fetch.options.source {
        Some(source) => {
            cx.ops
                .set_deadline(op, fetch.deadline.filter(|_| fetch.is_waiting(cx.now) && !indices.is_empty()));
            direct::resolve(cx, source, op, fetch, indices);
        }
        None => {
            for &index in indices {
                cx.session.push(Request::Resolve { op, wants: vec![fetch.want(cx.now, index)] });
            }
        }
    }
}

/// Reading a `send` consumes it, a store knows its values by id alone, and replicas take turns.
fn likely_owner(found: &Found) -> Option<PeerId> {
    let is_plain = |flags: OfferFlags| !(flags.sent || flags.stored || flags.replica);
    match &found.sources[..] {
        [source] if is_plain(source.flags) => Some(source.owner),
        _ => None,
    }
}
