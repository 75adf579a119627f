//! What direct hand-offs add to the callers, and to the judgement of their outcomes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::oracle::{Invariant, Source, SourceKind, StepNumber};
use super::random::{self, below, pick};
use super::scenario::KeyKind;
use super::survival;
use super::workload::Verb;
use super::world::World;
use crate::error::{Error, ErrorKind};
use crate::peer::FetchOptions;

/// Without faults, a source has heard of a cancel within this many mean delays of a packet.
const CANCEL_DELAYS: u64 = 64;
/// No run lasts as long.
const LONG_WAIT: Duration = Duration::from_secs(3600);

impl World {
    /// The process that a read or skip is to name, if any: mostly one that has offered the key, else any client,
    /// also the caller itself or one that has ended.
    pub fn some_source(&self, key: usize) -> Option<usize> {
        if below(4) >= self.scenario.direct {
            return None;
        }
        let owners = |is_chosen: fn(&Source) -> bool| {
            let sources = self.oracle.sources.iter().filter(|source| source.key == key && is_chosen(source));
            random::any(sources.map(|source| source.process))
        };
        let owner = match below(4) {
            0 => None,
            1 => owners(|_| true),
            _ => owners(|source| source.ended.is_none()),
        };
        let clients = (0..self.processes.len()).filter(|&one| self.processes[one].contact_text.is_some());
        owner.or_else(|| random::any(clients))
    }

    pub fn with_source(&self, options: FetchOptions, from: Option<usize>) -> FetchOptions {
        FetchOptions { source: from.and_then(|from| self.processes[from].contact_text.clone()), ..options }
    }

    /// A fetch waits at its source for offers that then come one by one. Only they, or a fault, can end it in time.
    pub fn wait_then_publish(&mut self) {
        let (Some(reader), Some(owner)) = (self.any_client(), self.any_client()) else { return };
        let mut parts: Vec<_> = self.scenario.keys.iter().map(|key| 0..key.len).enumerate().collect();
        let version = self.new_version();
        let options = FetchOptions::default().wait(LONG_WAIT).version(version);
        self.fetch(reader, parts.clone(), options, Some(owner));
        random::shuffle(&mut parts);
        for (key, whole) in parts {
            self.sleep(below(self.scenario.latency * pick(&[2, 16])));
            let content = self.oracle.add_content(key, version);
            self.oracle.contents[content].is_unlisted = true;
            self.offer_part(owner, content, whole, KeyKind::Published, false);
        }
    }

    /// A fetch waits at its source, and is cancelled just as a `send` comes, or long before.
    pub fn cancel_then_send(&mut self) {
        let (Some(reader), Some(owner)) = (self.any_client(), self.any_client()) else { return };
        let keys = &self.scenario.keys;
        let Some(key) = random::any((0..keys.len()).filter(|&key| keys[key].family == KeyKind::Sent)) else {
            return;
        };
        let (whole, latency, readers) = (0..keys[key].len, self.scenario.latency, self.scenario.readers);
        let version = self.new_version();
        // Only a resolve on an open link implies its ask.
        self.fetch_whole(reader, key, Some(version), readers, Some(owner));
        self.sleep(8 * latency);
        let options = FetchOptions::default().wait(LONG_WAIT).version(version).readers(readers);
        self.fetch(reader, vec![(key, whole.clone())], options, Some(owner));
        self.sleep(4 * latency);
        let is_ours = |verb| matches!(verb, Verb::Fetch { named, .. } if named == Some(version));
        if let Some(position) = self.callers.pending_keys.iter().rposition(|pending| is_ours(pending.verb)) {
            self.cancel_at(position);
        }
        self.sleep(pick(&[0, 2 * CANCEL_DELAYS]) * latency);
        let content = self.oracle.add_content(key, version);
        self.oracle.contents[content].is_unlisted = true;
        self.offer_part(owner, content, whole, KeyKind::Sent, false);
    }

    fn is_unlisted(&self, source: &Source) -> bool {
        source.content.is_some_and(|content| self.oracle.contents[content].is_unlisted)
    }

    /// The unlisted offers that have been published, and that their owners have not begun to end.
    pub fn lasting_unlisted(&self) -> impl Iterator<Item = &Source> {
        let is_lasting = |source: &&Source| source.stands() && !source.withdrawing;
        self.oracle.sources.iter().filter(is_lasting).filter(|source| self.is_unlisted(source))
    }

    /// Those of them that an op which started at that step must have met at their owner.
    fn met_at(
        &self,
        owner: usize,
        key: usize,
        version: Option<u64>,
        started: StepNumber,
    ) -> impl Iterator<Item = &Source> {
        self.lasting_unlisted().filter(move |source| {
            source.process == owner
                && source.listed.is_some_and(|listed| listed < started)
                && source.content.is_some_and(|content| self.oracle.contents[content].is_named(key, version))
        })
    }

    pub fn withdraw_unlisted(&mut self) {
        let sources = self.oracle.sources.iter().filter(|source| source.stands() && self.is_unlisted(source));
        for (owner, key) in BTreeSet::from_iter(sources.map(|source| (source.process, source.key))) {
            self.withdraw(owner, key, None, Duration::ZERO);
        }
    }

    /// A `publish` that started at that step has succeeded.
    pub fn check_clash(&mut self, source: usize, started: StepNumber) {
        let Source { key, content, process, .. } = self.oracle.sources[source];
        let version = content.map(|content| self.oracle.contents[content].version);
        if self.met_at(process, key, version, started).any(|other| other.content != content) {
            let how = format!("process {process} offers two contents as version {version:?} of key {key}");
            self.oracle.report(Invariant::RightBytes, how);
        }
    }

    /// A key has failed. The leader is no excuse for what is unlisted, and a source finds what it has.
    pub fn check_direct_failure(&mut self, key: usize, verb: Verb, started: StepNumber, error: &Error) {
        let has_listed = |owner: usize| {
            let is_listed = |source: &Source| {
                !self.is_unlisted(source) && !matches!(source.kind, SourceKind::Stored { .. })
            };
            self.oracle.sources.iter().any(|one| (one.process, one.key) == (owner, key) && is_listed(one))
        };
        let broken = match (verb, error.kind()) {
            (Verb::Publish { source }, ErrorKind::Unavailable) => {
                self.is_unlisted(&self.oracle.sources[source]).then_some(Invariant::TypedError)
            }
            // A key that was cancelled long before has not stayed to take it.
            (Verb::Send { source }, ErrorKind::Cancelled) if self.faults.is_empty() => {
                let made_at =
                    self.oracle.contents[self.oracle.sources[source].content.expect("it is sent")].made_at;
                let since = made_at.saturating_sub(CANCEL_DELAYS * self.scenario.latency);
                let is_explained = self.callers.cancels.iter().any(|&(one, at)| one == key && at >= since);
                (!is_explained).then_some(Invariant::TypedError)
            }
            (Verb::Skip { skip }, ErrorKind::Unavailable) => {
                self.oracle.skips[skip].from.map(|_| Invariant::TypedError)
            }
            (
                Verb::Fetch { from: Some(from), .. } | Verb::Get { from: Some(from) },
                ErrorKind::Unavailable,
            ) => (!has_listed(from)).then_some(Invariant::TypedError),
            (Verb::Fetch { from: Some(from), named, buffer, .. }, ErrorKind::NotFound) => {
                let wanted = &self.oracle.buffers[buffer].range;
                let covers = |source: &Source| {
                    let range = self.oracle.range_of(source);
                    range.start <= wanted.start && wanted.end <= range.end
                };
                let listed = self.oracle.sources.iter().filter(|source| {
                    (source.process, source.kind) == (from, SourceKind::Published)
                        && source.listed.is_some_and(|listed| listed < started)
                        && self.has_lost_only_leaders()
                        && source.content.is_some_and(|content| {
                            self.oracle.contents[content].is_named(key, named)
                                && survival::is_owed(self, content)
                                && self.oracle.is_only_one(content)
                        })
                });
                let is_covered = self.met_at(from, key, named, started).chain(listed).any(covers);
                is_covered.then_some(Invariant::NothingIsMissed)
            }
            _ => None,
        };
        if let Some(invariant) = broken {
            self.oracle.report(invariant, format!("{verb:?} of key {key} failed: {error}"));
        }
    }
}
