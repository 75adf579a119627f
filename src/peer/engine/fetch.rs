//! Follows each key of a fetch: find sources, read every piece, and start over if one fails.
//!
//! A retry begins only when all pieces of the attempt have ended, and reads the whole key again. So
//! a key that succeeds holds the bytes of one answer of the directory, and thus of one version.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::ops::{KeyId, Work};
use super::reads::Piece;
use super::sends::{Claims, sent_sources};
use super::{Engine, deadline_after};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::{Key, OfferId, OpId, PeerId, ReadId};
use crate::layout::{Plan, Selection, SgList};
use crate::limits::AVOIDED_MAX;
use crate::memory::device::Accelerator;
use crate::memory::{Tensor, View};
use crate::peer::FetchOptions;
use crate::progress::Outcome;
use crate::progress::Traffic;
use crate::wire::directory::{Answer, Contact, Found, Located, Request, Want};
use crate::wire::message::Transport;

/// Attempts at one key. Each is caused by a source that went away.
const ATTEMPTS_MAX: u32 = 64;
/// Times that a source is asked again when its refusal may pass.
const SECOND_CHANCES: u32 = 4;
/// A `get` that needs more memory than this has it populated on a worker, away from the heartbeats.
const ALLOCATED_AT_ONCE_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Resolving,
    Reading {
        pieces: usize,
    },
    /// It has landed, and waits for the directory to list its replica.
    Relaying,
    Ended,
}

/// What failed attempts leave behind.
#[derive(Default)]
struct Setbacks {
    attempts: u32,
    avoid: Vec<(PeerId, OfferId)>,
    /// This attempt has failed, and if `faulted`, not only because an offer had gone.
    failed: bool,
    faulted: bool,
    /// The key fails with this at once.
    fatal: Option<Error>,
    /// The key fails with this, without more waiting, if no other source has it.
    loss: Option<Error>,
    /// A source was withdrawn in mid-read: only replicas of the same bytes will do.
    pinned: bool,
}

struct Wanted {
    key: Key,
    /// For a `get`, `None` until the key has been found.
    view: Option<View>,
    tensor: Option<Tensor>,
    stage: Stage,
    version: u64,
    epoch: u64,
    /// The sends among the sources of this attempt.
    sends: Vec<Located>,
    traffic: Traffic,
    /// Some attempt has written to the view.
    is_written: bool,
    setbacks: Option<Box<Setbacks>>,
}

pub(super) struct Fetch {
    keys: Vec<Wanted>,
    options: FetchOptions,
    /// A `get` or a `pin`.
    allocates: bool,
    pins: bool,
    deadline: Option<Instant>,
    cancelled: Option<Error>,
    pub reads: FxHashSet<ReadId>,
    claims: Claims,
}

impl Fetch {
    fn want(&self, index: u32) -> Want {
        let wanted = &self.keys[index as usize];
        let setbacks = wanted.setbacks.as_deref();
        let pinned = setbacks.is_some_and(|setbacks| setbacks.pinned);
        Want {
            index,
            key: Key::clone(&wanted.key),
            footprint: wanted.view.as_ref().filter(|_| !self.allocates).map(|view| view.layout().footprint()),
            // An older version is no substitute for one whose source has failed.
            version: if setbacks.is_some_and(|setbacks| setbacks.loss.is_some()) {
                Some(wanted.version)
            } else {
                self.options.version
            },
            epoch: pinned.then_some(wanted.epoch),
            avoid: setbacks.map_or_else(Vec::new, |setbacks| setbacks.avoid.clone()),
            wait: match setbacks {
                None => self.options.wait,
                Some(Setbacks { loss: Some(_), .. }) => Duration::ZERO,
                Some(_) => self.wait_left(),
            },
            relay: self.options.relay,
            in_place: self.pins,
        }
    }

    pub fn key(&self, index: u32) -> Key {
        Key::clone(&self.keys[index as usize].key)
    }

    fn wait_left(&self) -> Duration {
        self.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Whether its `wait` still runs.
    pub fn is_waiting(&self) -> bool {
        !self.wait_left().is_zero()
    }

    /// A piece of this key has written to its view, although it has failed.
    pub fn note_written(&mut self, index: u32) {
        self.keys[index as usize].is_written = true;
    }

    fn at_stage(&self, stage: Stage) -> Vec<u32> {
        (0..).zip(&self.keys).filter_map(|(index, wanted)| (wanted.stage == stage).then_some(index)).collect()
    }

    fn is_resolving(&self, index: u32) -> bool {
        self.keys.get(index as usize).is_some_and(|wanted| wanted.stage == Stage::Resolving)
    }

    /// Cuts a key into pieces, and adds each to its owner's list.
    fn plan(
        &mut self,
        index: u32,
        found: &Found,
        contacts: &[Contact],
        by_owner: &mut [Vec<Piece>],
    ) -> Result<()> {
        let malformed = || error!(Io, "the node's answer does not cover the view");
        let view = self.keys[index as usize].view.clone().ok_or_else(malformed)?;
        let layout = view.layout();
        found.spec.checked_bytes()?;
        ensure!(
            found.sources.iter().all(|source| source.region.fits(&found.spec.shape)),
            Io,
            "{}",
            malformed()
        );
        let footprint = layout.footprint();
        let plan = Plan::new(&footprint, &found.spec)?;
        let order = layout.memory_order();

        let mut pieces = smallvec::SmallVec::<[_; 1]>::new();
        for piece in plan.cover(found.sources.iter().map(|source| &source.region)).ok_or_else(malformed)? {
            let source = &found.sources[piece.source];
            let (theirs, ours) =
                plan.selections(&piece, &source.region, if source.flags.reorderable { &order } else { &[] });
            pieces.push((source, theirs, layout.select(&ours)?));
        }
        if pieces.is_empty() {
            pieces.push((
                found.sources.first().ok_or_else(malformed)?,
                Selection::Nothing,
                SgList::default(),
            ));
        }
        let owner = |peer: PeerId| {
            contacts.binary_search_by_key(&peer, |contact| contact.peer).map_err(|_| malformed())
        };
        pieces.iter().try_for_each(|(source, ..)| owner(source.owner).map(drop))?;

        let sends: Vec<_> = sent_sources(found).cloned().collect();
        if !sends.is_empty() {
            let open = self
                .keys
                .iter()
                .filter(|wanted| wanted.stage != Stage::Ended && wanted.stage != Stage::Relaying)
                .map(|wanted| &wanted.key);
            self.claims.add(&self.keys[index as usize].key, found, open);
        }
        let wanted = &mut self.keys[index as usize];
        (wanted.stage, wanted.traffic) = (Stage::Reading { pieces: pieces.len() }, Traffic::default());
        (wanted.version, wanted.epoch, wanted.sends) = (found.version, found.epoch, sends);
        for (source, selection, target) in pieces {
            by_owner[owner(source.owner)?].push(Piece::new(index, source.offer, selection, target, &view));
        }
        Ok(())
    }
}

impl Engine {
    /// `fetch`; without views `get`, or if it `pins`, `pin`.
    pub fn fetch(
        &mut self,
        op: OpId,
        keys: Vec<Key>,
        views: Option<Vec<View>>,
        pins: bool,
        options: &FetchOptions,
    ) {
        keys.iter().zip(views.iter().flatten()).for_each(|(key, view)| self.end_relays_under(key, view));
        let (answers, contacts) = self.look_up(&keys, options);
        if let ([key], Some([view])) = (&keys[..], views.as_deref())
            && answers.is_empty()
            && !options.relay
        {
            self.guess(op, key, view, options.version);
        }
        let (allocates, mut views) = (views.is_none(), views.into_iter().flatten());
        let wanted = |key| {
            let (view, traffic) = (views.next(), Traffic::default());
            Wanted {
                key,
                view,
                tensor: None,
                stage: Stage::Resolving,
                version: 0,
                epoch: 0,
                sends: Vec::new(),
                traffic,
                is_written: false,
                setbacks: None,
            }
        };
        let (keys, deadline) = (keys.into_iter().map(wanted).collect(), deadline_after(options.wait));
        let fetch = Fetch {
            keys,
            options: options.clone(),
            allocates,
            pins,
            deadline,
            cancelled: None,
            reads: FxHashSet::default(),
            claims: Claims::default(),
        };
        (0..fetch.keys.len() as u32)
            .filter(|index| answers.binary_search_by_key(index, |answer| answer.0).is_err())
            .for_each(|index| self.session.push(Request::Resolve { op, wants: vec![fetch.want(index)] }));
        self.ops.begin(op, Work::Fetch(Box::new(fetch)), None);
        if !answers.is_empty() {
            self.handle_resolved(op, answers, contacts);
        }
    }

    pub(super) fn handle_resolved(&mut self, op: OpId, answers: Vec<Answer>, contacts: Vec<Contact>) {
        let mut located = Vec::with_capacity(answers.len());
        for (index, answer) in answers {
            let Some(fetch) = self.ops.fetch(op).filter(|fetch| fetch.is_resolving(index)) else { continue };
            let loss =
                fetch.keys[index as usize].setbacks.as_ref().and_then(|setbacks| setbacks.loss.clone());
            match answer.and_then(|found| found.spec.checked_bytes().map(|_| found)) {
                Ok(found) => located.push((index, found)),
                Err(error) => self.end_key((op, index), Err(loss.unwrap_or(error))),
            }
        }
        match self.ops.fetch(op).map(|fetch| (fetch.allocates, fetch.pins)) {
            Some((true, pins)) => {
                let located = if pins { self.pin(op, located) } else { located };
                self.allocate_and_read(op, located, contacts);
            }
            _ => self.start_reading(op, located, &contacts),
        }
    }

    pub(super) fn allocate_and_read(&mut self, op: OpId, located: Vec<(u32, Found)>, contacts: Vec<Contact>) {
        let device = self.ops.fetch(op).map(|fetch| fetch.options.device).filter(|device| !device.is_host());
        if let Some(accelerator) = device.and_then(|device| Accelerator::open(device).ok()) {
            let then =
                self.resumer(move |engine, allocated| engine.handle_allocated(op, allocated, &contacts));
            return accelerator.on_worker(move || {
                let allocate = |(index, found): (u32, Found)| {
                    let tensor = Tensor::allocate_here(accelerator, &found.spec);
                    ((index, found), tensor)
                };
                then(located.into_iter().map(allocate).collect())
            });
        }
        let len_bytes = located.iter().map(|(_, found)| found.spec.len_bytes()).fold(0, u64::saturating_add);
        let allocate = move || {
            let tensors = located
                .iter()
                .map(|(_, found)| Tensor::empty(found.spec.dtype, &found.spec.shape))
                .collect::<Vec<_>>();
            located.into_iter().zip(tensors).collect()
        };
        if len_bytes <= ALLOCATED_AT_ONCE_BYTES {
            return self.handle_allocated(op, allocate(), &contacts);
        }
        self.offload(&Arc::clone(&self.workers), allocate, move |engine, allocated| {
            engine.handle_allocated(op, allocated, &contacts)
        });
    }

    /// The store has answered a pin. A value that has gone meanwhile is looked for again.
    pub(super) fn end_pin(&mut self, (op, index): KeyId, found: &Found, tensor: Result<Tensor>) {
        let Some(fetch) = self.ops.fetch(op).filter(|fetch| fetch.is_resolving(index)) else { return };
        let wanted = &mut fetch.keys[index as usize];
        (wanted.stage, wanted.version, wanted.traffic) =
            (Stage::Reading { pieces: 1 }, found.version, Traffic::default());
        let traffic =
            tensor.map(|tensor| Traffic::over(Transport::Shm, wanted.tensor.insert(tensor).len_bytes()));
        self.end_piece((op, index), (found.sources[0].owner, found.sources[0].offer), traffic);
    }

    fn handle_allocated(
        &mut self,
        op: OpId,
        allocated: Vec<((u32, Found), Result<Tensor>)>,
        contacts: &[Contact],
    ) {
        let mut located = Vec::with_capacity(allocated.len());
        for ((index, found), tensor) in allocated {
            let Some(fetch) = self.ops.fetch(op).filter(|fetch| fetch.is_resolving(index)) else { continue };
            let view = |tensor: Tensor| {
                Ok((if found.spec.raw { tensor.view().raw(0, None, None)? } else { tensor.view() }, tensor))
            };
            match tensor.and_then(view) {
                Ok((view, tensor)) => {
                    let wanted = &mut fetch.keys[index as usize];
                    (wanted.view, wanted.tensor) = (Some(view), Some(tensor));
                    located.push((index, found));
                }
                Err(error) => self.end_key((op, index), Err(error)),
            }
        }
        self.start_reading(op, located, contacts);
    }

    /// `contacts` are sorted by peer.
    fn start_reading(&mut self, op: OpId, located: Vec<(u32, Found)>, contacts: &[Contact]) {
        let mut by_owner: Vec<_> = contacts.iter().map(|_| Vec::new()).collect();
        for (index, found) in located {
            let Some(fetch) = self.ops.fetch(op).filter(|fetch| fetch.is_resolving(index)) else { continue };
            match fetch.plan(index, &found, contacts, &mut by_owner) {
                Ok(()) if fetch.keys.len() == 1 => self.note_likely_owner(&found),
                Ok(()) => {}
                Err(error) => self.end_key((op, index), Err(error)),
            }
        }
        let Some(readers) = self.ops.fetch(op).map(|fetch| fetch.options.readers) else { return };
        for (owner, pieces) in contacts.iter().zip(by_owner) {
            let pieces = self.copy_shown(op, owner.peer, pieces);
            if pieces.is_empty() {
                continue;
            }
            let reads = self.request(owner, op, readers, pieces);
            self.ops.fetch(op).into_iter().for_each(|fetch| fetch.reads.extend(&reads));
            self.settle_guess(owner.peer);
        }
    }

    pub(super) fn end_piece(
        &mut self,
        (op, index): KeyId,
        source: (PeerId, OfferId),
        result: Result<Traffic>,
    ) {
        let Some(fetch) = self.ops.fetch(op) else { return };
        let wanted = &mut fetch.keys[index as usize];
        match result {
            Ok(traffic) => {
                wanted.is_written |= traffic.bytes > 0;
                wanted.traffic.add(traffic);
            }
            Err(error) => wanted.setbacks.get_or_insert_default().record(source, error),
        }
        let Stage::Reading { pieces } = &mut wanted.stage else { unreachable!("a key outlasts its pieces") };
        *pieces -= 1;
        if *pieces > 0 {
            return;
        }
        let Some(setbacks) = wanted.setbacks.as_mut().filter(|setbacks| setbacks.failed) else {
            return self.end_key((op, index), Ok(()));
        };
        // Losing races for a `send` is part of waiting, and does not count while `wait` lasts.
        let waiting = fetch.deadline.is_none_or(|deadline| Instant::now() < deadline);
        setbacks.attempts += u32::from(std::mem::take(&mut setbacks.faulted) || !waiting);
        setbacks.failed = false;
        setbacks.avoid.drain(..setbacks.avoid.len().saturating_sub(AVOIDED_MAX));
        let exhausted = (setbacks.attempts >= ATTEMPTS_MAX)
            .then(|| error!(NotFound, "its sources went away {ATTEMPTS_MAX} times in a row"));
        if let Some(error) = fetch.cancelled.clone().or(setbacks.fatal.take()).or(exhausted) {
            return self.end_key((op, index), Err(error));
        }
        wanted.stage = Stage::Resolving;
        self.session.push(Request::Resolve { op, wants: vec![fetch.want(index)] });
    }

    /// No piece of the key is in flight.
    fn end_key(&mut self, (op, index): KeyId, result: Result<()>) {
        let Some(fetch) = self.ops.fetch(op) else { return };
        let (wanted, FetchOptions { relay, readers, wait, .. }) =
            (&mut fetch.keys[index as usize], fetch.options.clone());
        let (key, version, epoch, view) =
            (Key::clone(&wanted.key), wanted.version, wanted.epoch, wanted.view.take());
        // `NotFound` tells the caller that its view is untouched.
        let result = result.map_err(|error| match error.kind() {
            ErrorKind::NotFound if wanted.is_written && !fetch.allocates => {
                error!(Withdrawn, "an offer went away after bytes had landed, and then {error}")
            }
            _ => error,
        });
        let relays = relay && result.is_ok() && wanted.sends.is_empty() && fetch.cancelled.is_none();
        wanted.stage = if relays { Stage::Relaying } else { Stage::Ended };
        let outcome = (!relays).then(|| result.clone().map_or_else(Outcome::Failed, |()| wanted.landed()));
        let read = result.map(|()| (version, std::mem::take(&mut wanted.sends)));
        if let Some(claim) = fetch.claims.end(&key, read) {
            self.settle_claim(op, &key, claim, readers, wait);
        }
        match (view, outcome) {
            (Some(view), None) => self.add_relay((op, index), key, version, epoch, view),
            (view, outcome) => {
                view.into_iter().for_each(|view| self.ops.let_go(view));
                outcome.into_iter().for_each(|outcome| self.finish((op, index), relay, outcome));
            }
        }
    }

    /// The directory has listed a key's replica, or will not. The bytes have landed either way.
    pub(super) fn end_relayed(&mut self, (op, index): KeyId) {
        let Some(wanted) = self
            .ops
            .fetch(op)
            .map(|fetch| &mut fetch.keys[index as usize])
            .filter(|wanted| wanted.stage == Stage::Relaying)
        else {
            return;
        };
        wanted.stage = Stage::Ended;
        let outcome = wanted.landed();
        self.finish((op, index), true, outcome);
    }

    fn finish(&mut self, (op, index): KeyId, relay: bool, outcome: Outcome) {
        if relay {
            self.session.push(Request::Settle { op, indices: Some(vec![index]) });
        }
        self.ops.end((op, index), outcome);
    }

    /// Asks a new connection for the keys that the last one has not answered.
    pub(super) fn resolve_again(&mut self, op: OpId) {
        let Some(fetch) = self.ops.fetch(op) else { return };
        let left = fetch.wait_left();
        for index in fetch.at_stage(Stage::Resolving) {
            if !self.store.pins.contains_key(&(op, index)) {
                let want = fetch.want(index);
                self.session
                    .push(Request::Resolve { op, wants: vec![Want { wait: want.wait.min(left), ..want }] });
            }
        }
    }

    pub(super) fn fail_unresolved(&mut self, op: OpId, error: &Error) {
        let unresolved = self.ops.fetch(op).map_or_else(Vec::new, |fetch| fetch.at_stage(Stage::Resolving));
        unresolved.into_iter().for_each(|index| self.end_key((op, index), Err(error.clone())));
    }

    pub(super) fn cancel_fetch(&mut self, op: OpId, cancelled: &Error) {
        let Some(fetch) = self.ops.fetch(op).filter(|fetch| fetch.cancelled.is_none()) else { return };
        fetch.cancelled = Some(cancelled.clone());
        let (relaying, mut reads) =
            (fetch.at_stage(Stage::Relaying), fetch.reads.iter().copied().collect::<Vec<_>>());
        // The queued ones go first, or each would be asked for as the one before it ends.
        reads.sort_unstable_by_key(|&read| std::cmp::Reverse(read));
        self.session.push(Request::Settle { op, indices: None });
        self.fail_unresolved(op, cancelled);
        relaying.into_iter().for_each(|index| self.end_relayed((op, index)));
        reads.into_iter().for_each(|read| self.abandon(read, cancelled));
    }
}

impl Wanted {
    fn landed(&mut self) -> Outcome {
        Outcome::Done { version: Some(self.version), traffic: self.traffic, tensor: self.tensor.take() }
    }
}

impl Setbacks {
    fn record(&mut self, source: (PeerId, OfferId), error: Error) {
        self.failed = true;
        self.faulted |= error.kind() != ErrorKind::NotFound;
        match error.kind() {
            // The directory's answer was out of date, or another reader has taken the `send`.
            ErrorKind::NotFound => self.avoid.push(source),
            // The owner's lease may be on its way, or the channel has just found that it needs its ring.
            ErrorKind::Unavailable | ErrorKind::Unsupported if self.attempts < SECOND_CHANCES => {}
            ErrorKind::Withdrawn | ErrorKind::PeerLost | ErrorKind::Unavailable | ErrorKind::Unsupported => {
                self.pinned |= error.kind() == ErrorKind::Withdrawn;
                self.avoid.push(source);
                self.loss.get_or_insert(error);
            }
            _ => _ = self.fatal.get_or_insert(error),
        }
    }
}
