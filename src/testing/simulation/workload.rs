//! The callers: they start verbs at random, and bring each outcome to the oracle.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::faults::Fault;
use super::memory;
use super::oracle::{Content, Deletion, Invariant, Read, Skip, SourceKind, StepNumber};
use super::random::{self, below, index, one_in, pick};
use super::scenario::{JOINED, KeyKind, KeySpec, LEADER, SECOND, Time};
use super::survival;
use super::world::World;
use crate::error::{ErrorKind, Result};
use crate::memory::{Tensor, View};
use crate::peer::{FetchOptions, OfferOptions, Peer};
use crate::progress::{KeyReceipt, Op};
use crate::store::{IfExists, PutOptions};

#[derive(Debug, Clone, Copy)]
pub(super) enum Verb {
    Publish { source: usize },
    Send { source: usize },
    Put { source: usize, replaces: bool },
    Create,
    Fetch { buffer: usize, relay: Option<usize>, named: Option<u64>, from: Option<usize> },
    Get { from: Option<usize> },
    Pin,
    Withdraw { version: Option<u64> },
    Delete { deletion: usize },
    Skip { skip: usize },
    Exists,
}

/// One key of a running op.
pub(super) struct PendingKey {
    pub process: usize,
    pub key: usize,
    pub verb: Verb,
    op: Rc<Op>,
    position: usize,
    started: StepNumber,
}

struct Pin {
    process: usize,
    tensor: Tensor,
    bytes: &'static [u8],
}

#[derive(Default)]
pub(super) struct Callers {
    pub pending_keys: Vec<PendingKey>,
    pins: Vec<Option<Pin>>,
    /// Slots that have been created, with their process and key.
    slots: Vec<(usize, usize, Tensor)>,
    /// The keys and versions that have been fetched since this was cleared, with the source that was named.
    pub fetched: Vec<(usize, u64, Option<usize>)>,
    /// Each key of an op that has been cancelled, and when.
    pub cancels: Vec<(usize, Time)>,
    last_version: u64,
}

/// Keys that are not spread take their versions from this many, so that offers clash.
const SHARED_VERSIONS: u64 = 3;

fn some_time() -> Duration {
    Duration::from_millis(pick(&[0, 30, 300, 1200]))
}

impl World {
    /// A client that is running.
    pub fn any_client(&self) -> Option<usize> {
        let clients = self.scenario.clients().filter_map(|service| self.services[service]);
        random::any(clients.filter(|&client| self.processes[client].runs()))
    }

    /// Likewise, on any other machine.
    pub fn client_apart_from(&self, machine: usize) -> Option<usize> {
        let clients = self.scenario.clients().filter_map(|service| self.services[service]);
        let is_apart = |client: &usize| self.processes[*client].machine != machine;
        random::any(clients.filter(is_apart).filter(|&client| self.processes[client].runs()))
    }

    /// One that no other offer has, or will have.
    pub fn new_version(&mut self) -> u64 {
        self.callers.last_version += SHARED_VERSIONS;
        self.callers.last_version
    }

    pub fn act(&mut self) {
        let Some(client) = self.any_client() else { return };
        let key = index(self.scenario.keys.len());
        if let Some(slot) = self.callers.slots.iter().position(|slot| self.processes[slot.0].runs()) {
            return self.commit(slot);
        }
        let KeySpec { name, family, spread, len } = self.scenario.keys[key];
        match (below(20), family) {
            (0..2, KeyKind::Stored) => {
                let options = FetchOptions::default().wait(some_time());
                self.call(client, &[(key, Verb::Pin)], |peer| peer.pin_async([name], &options));
            }
            (0, KeyKind::Sent) if self.scenario.skips => {
                let options = FetchOptions::default().wait(some_time()).readers(self.scenario.readers);
                let (from, skip) = (self.some_source(key), self.oracle.skips.len());
                let wait = options.wait.as_micros() as Time;
                self.oracle.skips.push(Skip { key, from, wait, succeeded_at: None });
                let options = self.with_source(options, from);
                self.call(client, &[(key, Verb::Skip { skip })], |peer| peer.skip_async([name], &options));
            }
            (1, _) if self.scenario.direct > 0 => {
                let options = FetchOptions::default().wait(some_time()).readers(self.scenario.readers);
                let from = self.some_source(key);
                let options = self.with_source(options, from);
                self.call(client, &[(key, Verb::Get { from })], |peer| peer.get_async([name], &options));
            }
            (2, _) if self.scenario.unlisted > 0 && one_in(2) => {
                let exists = |peer: &Peer| peer.exists_async([name], None, Duration::ZERO);
                self.call(client, &[(key, Verb::Exists)], exists);
            }
            (0..9, _) => self.fetch_some(client, key),
            (9, KeyKind::Stored) if !spread => {
                let (sizes, wait) = ([(name, len as u64)], some_time());
                self.call(client, &[(key, Verb::Create)], |peer| peer.create_async(sizes, wait));
            }
            (9, KeyKind::Published) if !spread => self.offer(client, key, KeyKind::Stored),
            (9..15, _) => self.offer(client, key, family),
            (15, KeyKind::Stored) => {
                let hold = some_time();
                self.call(client, &[(key, Verb::Exists)], |peer| peer.exists_async([name], None, hold));
            }
            (15 | 16, _) => {
                let offered =
                    self.oracle.sources.iter().filter(|source| source.key == key && source.ended.is_none());
                let owners =
                    offered.map(|source| source.process).filter(|&owner| self.processes[owner].runs());
                let (owner, version) = (random::any(owners).unwrap_or(client), self.some_version(key));
                self.withdraw(owner, key, version, if one_in(2) { Duration::ZERO } else { some_time() });
            }
            (17, _) => self.delete(client, key, self.some_version(key)),
            _ => self.cancel(),
        }
    }

    /// One that has been used, or more often none.
    fn some_version(&self, key: usize) -> Option<u64> {
        let contents = self.oracle.contents.iter().filter(|content| content.key == key);
        random::any(contents.map(|content| content.version)).filter(|_| one_in(3))
    }

    fn call(&mut self, process: usize, keys: &[(usize, Verb)], begin: impl FnOnce(&Peer) -> Result<Op>) {
        trace!(self.timeline, "CALL by {process}: {keys:?}");
        self.enter(process);
        self.oracle.counts.ops += 1;
        let op = match begin(self.processes[process].peer()) {
            Ok(op) => Rc::new(op),
            Err(error) => {
                return self.oracle.report(Invariant::TypedError, format!("a call failed: {error}"));
            }
        };
        op.detach();
        for (position, &(key, verb)) in keys.iter().enumerate() {
            let (op, started) = (Rc::clone(&op), self.oracle.step);
            self.callers.pending_keys.push(PendingKey { process, key, verb, op, position, started });
        }
        self.resume(process, true);
    }

    pub fn offer(&mut self, client: usize, key: usize, family: KeyKind) {
        let KeySpec { len, spread, .. } = self.scenario.keys[key];
        let version = if spread { self.new_version() } else { below(SHARED_VERSIONS) };
        let content = self.oracle.add_content(key, version);
        self.oracle.contents[content].is_unlisted =
            family != KeyKind::Stored && below(4) < self.scenario.unlisted;
        let replica = spread && family == KeyKind::Published && one_in(2);
        let other = self.any_client().unwrap_or(client);
        let parts = match (spread, replica) {
            (false, _) => vec![(client, 0..len)],
            (true, false) => vec![(client, 0..len / 2), (other, len / 2..len)],
            (true, true) => vec![(client, 0..len), (other, 0..len)],
        };
        parts
            .into_iter()
            .for_each(|(process, range)| self.offer_part(process, content, range, family, replica));
    }

    pub fn offer_part(
        &mut self,
        process: usize,
        content: usize,
        range: Range<usize>,
        family: KeyKind,
        replica: bool,
    ) {
        let Content { key, version, is_unlisted, .. } = self.oracle.contents[content];
        let KeySpec { name, len, .. } = self.scenario.keys[key];
        let options = OfferOptions::default().version(version).replica(replica).listed(!is_unlisted);
        let buffer = self.oracle.add_buffer(range, Some(content));
        let view = self.oracle.buffers[buffer].view(len);
        if family == KeyKind::Stored {
            return self.put(process, content, view, Some(buffer));
        }
        let kind = if family == KeyKind::Sent { SourceKind::Sent } else { SourceKind::Published };
        let source = self.oracle.add_source(key, Some(content), kind, process, Some(buffer));
        let batch = [(name, view)];
        if kind == SourceKind::Sent {
            let ttl = some_time().max(Duration::from_millis(100));
            self.call(process, &[(key, Verb::Send { source })], |peer| peer.send(batch, ttl, &options));
        } else {
            let publish = |peer: &Peer| peer.publish_async(batch, &options);
            self.call(process, &[(key, Verb::Publish { source })], publish);
        }
    }

    /// Without a buffer, the view is a slot to commit.
    fn put(&mut self, process: usize, content: usize, view: View, buffer: Option<usize>) {
        let Content { key, version, .. } = self.oracle.contents[content];
        let if_exists =
            pick(&[IfExists::Replace, IfExists::Replace, IfExists::Replace, IfExists::Keep, IfExists::Error]);
        let mut options = PutOptions::default().version(version).if_exists(if_exists).wait(some_time());
        let mut nodes = [self.scenario.services[self.processes[process].service].home; 2];
        if one_in(4) {
            nodes = [index(self.scenario.nodes); 2];
            options.require = format!("service={}", nodes[0]).parse().expect("it is a selector");
        } else if self.scenario.nodes == 2 && one_in(4) {
            (options.copies, nodes) = (2, [LEADER, JOINED]);
        }
        (options.evictable, options.ttl) = (one_in(4), one_in(8).then(some_time));
        let stores =
            nodes.map(|node| self.services[node].filter(|_| !options.evictable && options.ttl.is_none()));
        let source =
            self.oracle.add_source(key, Some(content), SourceKind::Stored { stores }, process, buffer);
        let replaces = if_exists == IfExists::Replace && !self.scenario.keys[key].spread;
        let batch = [(self.scenario.keys[key].name, view)];
        trace!(self.timeline, "content {content} is put: {options:?}");
        self.call(process, &[(key, Verb::Put { source, replaces })], |peer| match buffer {
            Some(_) => peer.put_async(batch, &options),
            None => peer.commit_async(batch, &options),
        });
    }

    fn commit(&mut self, slot: usize) {
        let (process, key, tensor) = self.callers.slots.swap_remove(slot);
        let content = self.oracle.add_content(key, below(SHARED_VERSIONS));
        let bytes = self.oracle.bytes(content, &(0..self.scenario.keys[key].len));
        tensor.view().copy_from(bytes).expect("a slot has the size that was asked for");
        self.put(process, content, tensor.view(), None);
        self.hold(Pin { process, tensor, bytes });
    }

    fn fetch_some(&mut self, client: usize, key: usize) {
        let mut keys = vec![key];
        keys.extend((0..self.scenario.keys.len()).filter(|&other| other != key && one_in(3)));
        let mut options = FetchOptions::default().wait(some_time()).readers(self.scenario.readers);
        options.version = self.some_version(key);
        let from = self.some_source(key);
        options.relay = from.is_none()
            && one_in(4)
            && keys.iter().all(|&key| self.scenario.keys[key].family != KeyKind::Sent);
        let part = |key: usize| match self.scenario.keys[key] {
            whole if whole.spread && (whole.family != KeyKind::Sent || from.is_some()) && one_in(3) => {
                let start = pick(&[0, whole.len / 4, whole.len / 2]);
                (key, start..start + whole.len / 2)
            }
            whole => (key, 0..whole.len),
        };
        self.fetch(client, keys.into_iter().map(part).collect(), options, from);
    }

    pub fn fetch(
        &mut self,
        client: usize,
        parts: Vec<(usize, Range<usize>)>,
        options: FetchOptions,
        from: Option<usize>,
    ) {
        let options = self.with_source(options, from);
        let (mut keys, mut batch) = (Vec::new(), Vec::new());
        for (key, range) in parts {
            let buffer = self.oracle.add_buffer(range, None);
            let add_relay = || self.oracle.add_source(key, None, SourceKind::Relayed, client, Some(buffer));
            let relay = options.relay.then(add_relay);
            let KeySpec { name, len, .. } = self.scenario.keys[key];
            batch.push((name, self.oracle.buffers[buffer].view(len)));
            keys.push((key, Verb::Fetch { buffer, relay, named: options.version, from }));
        }
        self.call(client, &keys, |peer| peer.fetch_async(batch, &options));
    }

    /// Fetches all of a key, without waiting for an offer.
    pub fn fetch_whole(
        &mut self,
        client: usize,
        key: usize,
        version: Option<u64>,
        readers: u32,
        from: Option<usize>,
    ) {
        let options = FetchOptions { version, readers, wait: Duration::ZERO, ..FetchOptions::default() };
        self.fetch(client, vec![(key, 0..self.scenario.keys[key].len)], options, from);
    }

    /// `fetch_whole` by any client, as one of the readers of a `send`.
    pub fn look(&mut self, key: usize, version: Option<u64>) {
        if let Some(client) = self.any_client() {
            let from = self.some_source(key);
            self.fetch_whole(client, key, version, self.scenario.readers, from);
        }
    }

    fn hold(&mut self, pin: Pin) {
        self.callers.pins.push(Some(pin));
        let pin = self.callers.pins.len() - 1;
        self.timeline.after(below(pick(&[SECOND / 50, 2 * SECOND])), move |world| world.unpin(pin));
    }

    fn unpin(&mut self, pin: usize) {
        let held = self.callers.pins[pin].take_if(|pin| !self.processes[pin.process].is_paused());
        let Some(Pin { process, tensor, bytes }) = held else { return };
        if !memory::holds(&tensor, bytes) {
            self.oracle.report(Invariant::RightBytes, format!("a pin of process {process} has changed"));
        }
        drop(tensor);
        self.resume(process, false);
    }

    /// Drops every pin and slot.
    pub fn unpin_all(&mut self) {
        (0..self.callers.pins.len()).for_each(|pin| self.unpin(pin));
        while let Some((process, ..)) = self.callers.slots.pop() {
            self.resume(process, false);
        }
    }

    pub fn withdraw(&mut self, client: usize, key: usize, version: Option<u64>, grace: Duration) {
        for source in self.oracle.withdrawn_by(client, key, version, self.oracle.step + 1) {
            self.oracle.sources[source].withdrawing = true;
        }
        let name = self.scenario.keys[key].name;
        let withdraw = |peer: &Peer| peer.withdraw_async([name], version, grace);
        self.call(client, &[(key, Verb::Withdraw { version })], withdraw);
    }

    pub fn delete(&mut self, client: usize, key: usize, version: Option<u64>) {
        let (name, deletion) = (self.scenario.keys[key].name, self.oracle.deletions.len());
        self.oracle.deletions.push(Deletion { key, version, succeeded: None });
        self.call(client, &[(key, Verb::Delete { deletion })], |peer| peer.delete_async([name], version));
    }

    fn cancel(&mut self) {
        let running = self
            .callers
            .pending_keys
            .iter()
            .enumerate()
            .filter(|(_, key)| self.processes[key.process].runs());
        if let Some(position) = random::any(running.map(|(position, _)| position)) {
            self.cancel_at(position);
        }
    }

    /// Cancels the op of this one of the pending keys.
    pub fn cancel_at(&mut self, position: usize) {
        let PendingKey { process, op, verb, .. } = &self.callers.pending_keys[position];
        trace!(self.timeline, "CANCEL by {process}: {verb:?}");
        let (process, op) = (*process, Rc::clone(op));
        let keys = self.callers.pending_keys.iter().filter(|pending| Rc::ptr_eq(&pending.op, &op));
        self.callers.cancels.extend(keys.map(|pending| (pending.key, self.timeline.now())));
        self.enter(process);
        op.cancel();
        drop(op);
        self.resume(process, true);
    }

    /// Settles the keys of a process that have ended.
    pub fn observe(&mut self, process: usize) {
        let mut next = 0;
        while let Some(pending) = self.callers.pending_keys.get(next) {
            let may_have_ended = pending.process == process && (pending.op.len() > 1 || pending.op.is_done());
            if may_have_ended && let Some(receipt) = pending.op.key(pending.position) {
                let pending = self.callers.pending_keys.remove(next);
                self.settle(&pending, receipt);
            } else {
                next += 1;
            }
        }
    }

    fn settle(&mut self, pending: &PendingKey, KeyReceipt { error, version, tensor, .. }: KeyReceipt) {
        use ErrorKind::*;
        let &PendingKey { process, key, verb, started, .. } = pending;
        trace!(self.timeline, "END at {process}: key {key}, {verb:?}: version {version:?}, {error:?}");
        self.timeline.record((&error, version));
        if let Some(error) = &error {
            self.oracle.counts.failures += 1;
            match error.kind() {
                NotFound | AlreadyExists | Withdrawn | Timeout | Cancelled | OutOfMemory => {}
                PeerLost | Unavailable | Closed if !self.faults.is_empty() => {}
                kind => self
                    .oracle
                    .report(Invariant::TypedError, format!("{verb:?} failed with {kind:?}: {error}")),
            }
            if let (Verb::Fetch { named, from: None, .. }, NotFound) = (verb, error.kind()) {
                self.check_miss(key, named, started);
            }
            self.check_direct_failure(key, verb, started, error);
        } else if let Verb::Fetch { named: named @ Some(_), .. } = verb
            && named != version
        {
            self.oracle.report(Invariant::RightBytes, format!("{verb:?} got version {version:?}"));
        } else if let Verb::Publish { source } = verb {
            self.check_clash(source, started);
        }
        let (oracle, succeeded, whole) = (&mut self.oracle, error.is_none(), 0..self.scenario.keys[key].len);
        let judged = self.processes[process].oldest_answer.unwrap_or(0).max(started);
        let inline = pending.op.len() == 1 && self.scenario.keys[key].is_inline();
        match verb {
            Verb::Publish { source } if succeeded => oracle.sources[source].listed = Some(oracle.step),
            Verb::Send { source } if succeeded => {
                oracle.check_send(source);
                oracle.end_source(source);
            }
            Verb::Publish { source } | Verb::Send { source } => oracle.end_source(source),
            Verb::Put { source, replaces } => {
                oracle.end_source(source);
                if succeeded && version.is_some() {
                    oracle.sources[source].listed = Some(oracle.step);
                    if replaces {
                        oracle.remove(key, version, started, false);
                    }
                }
            }
            Verb::Create => self.callers.slots.extend(tensor.map(|tensor| (process, key, tensor))),
            Verb::Fetch { buffer, relay, from, .. } => {
                let tensor = &oracle.buffers[buffer].tensor.clone();
                let range = oracle.buffers[buffer].range.clone();
                // A relay ends on the leader's word, some time after its last verdict.
                let judged = if relay.is_some() { started } else { judged };
                if let Some(relay) = relay {
                    oracle.sources[relay].ended = Some(0);
                }
                let read = Read { key, version, from, tensor, range, started, judged, inline };
                if !succeeded {
                    oracle.check_failed_read(&read);
                }
                let content = succeeded.then(|| oracle.check_read(&read)).flatten();
                self.callers.fetched.extend(version.map(|version| (key, version, from)));
                match relay.filter(|_| content.is_some()).map(|relay| &mut oracle.sources[relay]) {
                    Some(relay) => (relay.content, relay.offered, relay.ended) = (content, oracle.step, None),
                    None => oracle.buffers[buffer].reuse(),
                }
            }
            Verb::Get { from } => {
                let Some(tensor) = &tensor else { return };
                oracle.check_read(&Read {
                    key,
                    version,
                    from,
                    tensor,
                    range: whole,
                    started,
                    judged,
                    inline,
                });
            }
            Verb::Pin => {
                let Some(tensor) = tensor else { return };
                let read = Read {
                    key,
                    version,
                    from: None,
                    tensor: &tensor,
                    range: whole.clone(),
                    started,
                    judged,
                    inline,
                };
                if let Some(content) = oracle.check_read(&read) {
                    let bytes = oracle.bytes(content, &whole);
                    self.hold(Pin { process, tensor, bytes });
                }
            }
            Verb::Withdraw { version } => {
                for source in oracle.withdrawn_by(process, key, version, started) {
                    oracle.end_source(source);
                }
            }
            Verb::Delete { deletion } if succeeded => {
                oracle.deletions[deletion].succeeded = Some(oracle.step);
                oracle.remove(key, oracle.deletions[deletion].version, started, true);
            }
            Verb::Skip { skip } if succeeded => oracle.skips[skip].succeeded_at = Some(oracle.now),
            Verb::Exists => {
                if let Some(version) = version {
                    oracle.check_listed(key, version);
                }
            }
            Verb::Delete { .. } | Verb::Skip { .. } => {}
        }
    }

    pub fn has_lost_only_leaders(&self) -> bool {
        self.faults.iter().all(|span| matches!(span.fault, Fault::Down(LEADER)))
    }

    /// A fetch that started at that step is `NotFound`. Ends of the leader alone are no excuse.
    fn check_miss(&mut self, key: usize, version: Option<u64>, started: StepNumber) {
        if self.has_lost_only_leaders()
            && let Some(content) = self.oracle.only_match(key, version, started)
            && survival::is_owed(self, content)
        {
            self.oracle.report(Invariant::NothingIsMissed, format!("content {content} was not found"));
        }
    }

    /// A process has ended, and its memory is reused. One that has only closed its peer keeps its pins.
    pub fn forget(&mut self, process: usize, killed: bool) {
        if !killed && self.callers.pending_keys.iter().any(|pending| pending.process == process) {
            self.oracle.report(Invariant::NoHang, format!("an op of process {process} outlasted its peer"));
        }
        self.callers.pending_keys.retain(|pending| pending.process != process);
        self.callers.slots.retain(|slot| slot.0 != process);
        for pin in &mut self.callers.pins {
            pin.take_if(|pin| killed && pin.process == process);
        }
        for source in 0..self.oracle.sources.len() {
            if self.oracle.sources[source].process == process {
                self.oracle.end_source(source);
            }
        }
    }
}
