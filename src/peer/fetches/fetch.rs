//! The state of one `fetch`, `get` or `pin`, key by key, and how a key is cut into pieces.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::retry::RetryState;
use super::sends::{SendReports, sent_sources};
use crate::error::{Error, Result, error};
use crate::id::Key;
use crate::layout::{Plan, Selection, SgList};
use crate::memory::{Tensor, View};
use crate::peer::Views;
use crate::peer::options::ReadOptions;
use crate::progress::{Outcome, Traffic};
use crate::transfer::Piece;
use crate::wire::directory::{Contact, Found, Located, Want};

/// Where the bytes of a fetch go.
pub(in crate::peer) enum Destination {
    /// `is_written`: an attempt without an op has already written to them.
    Views { views: Views, is_written: bool },
    /// New tensors, for `get`.
    Allocated,
    /// Nowhere if they are in the home's store, for `pin`; else new tensors.
    InPlace,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Resolving,
    /// It has been found, and waits for the store to pin it.
    Pinning,
    Reading {
        pieces: usize,
    },
    /// It has landed, and waits for the directory to list its replica.
    Relaying,
    Ended,
}

pub(super) struct FetchKey {
    pub key: Key,
    /// For a `get`, `None` until the key has been found.
    pub view: Option<View>,
    pub tensor: Option<Tensor>,
    pub stage: Stage,
    pub version: u64,
    pub epoch: u64,
    /// The sends among the sources of this attempt.
    pub sends: Vec<Located>,
    pub traffic: Traffic,
    /// Some attempt has written to the view.
    pub is_written: bool,
    /// This attempt has its answer from a permit, and not from the source.
    pub is_presumed: bool,
    pub retry: Option<Box<RetryState>>,
}

impl FetchKey {
    pub fn landed(&mut self) -> Outcome {
        Outcome::Done { version: Some(self.version), traffic: self.traffic, tensor: self.tensor.take() }
    }

    /// The error with which it ends if no other source has it.
    pub fn loss(&self) -> Option<&Error> {
        self.retry.as_ref()?.loss.as_ref()
    }
}

pub(in crate::peer) struct Fetch {
    pub(super) keys: Vec<FetchKey>,
    pub(super) options: ReadOptions,
    pub(super) allocates: bool,
    pub(super) pins: bool,
    pub(super) deadline: Option<Instant>,
    pub(super) cancelled: Option<Error>,
    /// Its unresolved keys wait for the next leader.
    pub(super) outlasts_outage: bool,
    pub(super) reports: SendReports,
}

impl Fetch {
    pub fn new(now: Instant, keys: Vec<Key>, destination: Destination, options: ReadOptions) -> Self {
        let is_written = matches!(destination, Destination::Views { is_written: true, .. });
        let (allocates, pins, views) = match destination {
            Destination::Views { views, .. } => (false, false, views),
            Destination::Allocated => (true, false, Views::new()),
            Destination::InPlace => (true, true, Views::new()),
        };
        let mut views = views.into_iter();
        let key = |key| FetchKey {
            key,
            view: views.next(),
            tensor: None,
            stage: Stage::Resolving,
            version: 0,
            epoch: 0,
            sends: Vec::new(),
            traffic: Traffic::default(),
            is_written,
            is_presumed: false,
            retry: None,
        };
        Self {
            keys: keys.into_iter().map(key).collect(),
            deadline: now.checked_add(options.wait),
            options,
            allocates,
            pins,
            cancelled: None,
            outlasts_outage: false,
            reports: SendReports::default(),
        }
    }

    fn wait_left(&self, now: Instant) -> Duration {
        self.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now))
    }

    /// Whether its `wait` still runs.
    pub fn is_waiting(&self, now: Instant) -> bool {
        !self.wait_left(now).is_zero()
    }

    pub(super) fn is_at(&self, index: u32, stage: Stage) -> bool {
        self.keys.get(index as usize).is_some_and(|key| key.stage == stage)
    }

    pub(super) fn at_stage(&self, stage: Stage) -> Vec<u32> {
        (0..).zip(&self.keys).filter_map(|(index, key)| (key.stage == stage).then_some(index)).collect()
    }

    /// What the directory or the source is asked about a key.
    pub(super) fn want(&self, now: Instant, index: u32) -> Want {
        let key = &self.keys[index as usize];
        let (retry, is_lost) = (key.retry.as_deref(), key.loss().is_some());
        Want {
            index,
            key: Key::clone(&key.key),
            footprint: key.view.as_ref().filter(|_| !self.allocates).map(|view| view.layout().footprint()),
            // An older version is no substitute for one whose source has failed.
            version: if is_lost { Some(key.version) } else { self.options.version },
            epoch: retry.is_some_and(|retry| retry.needs_same_epoch).then_some(key.epoch),
            avoid: retry.map_or_else(Vec::new, |retry| retry.avoid.clone()),
            wait: if is_lost { Duration::ZERO } else { self.wait_left(now) },
            relay: self.options.relay,
            in_place: self.pins,
        }
    }

    /// Cuts a key into pieces, and adds each to the list of its owner. `owners` are sorted by peer.
    pub fn plan(&mut self, index: u32, found: &Found, owners: &mut [(Contact, Vec<Piece>)]) -> Result<()> {
        let malformed = || error!(Io, "the node's answer does not cover the view");
        let view = self.keys[index as usize].view.clone().ok_or_else(malformed)?;
        let layout = view.layout();
        if !found.sources.iter().all(|source| source.region.fits(&found.spec.shape)) {
            return Err(malformed());
        }
        let (footprint, order) = (layout.footprint(), layout.memory_order());
        let plan = Plan::new(&footprint, &found.spec)?;
        let owner = |peer| owners.binary_search_by_key(&peer, |owner| owner.0.peer).map_err(|_| malformed());

        let mut pieces = SmallVec::<[_; 1]>::new();
        for piece in plan.cover(found.sources.iter().map(|source| &source.region)).ok_or_else(malformed)? {
            let source = &found.sources[piece.source];
            let order = if source.flags.reorderable { &order[..] } else { &[] };
            let (theirs, ours) = plan.selections(&piece, &source.region, order);
            pieces.push((owner(source.owner)?, source.offer, theirs, layout.select(&ours)?));
        }
        if pieces.is_empty() {
            let source = found.sources.first().ok_or_else(malformed)?;
            pieces.push((owner(source.owner)?, source.offer, Selection::Nothing, SgList::default()));
        }

        let sends: Vec<_> = sent_sources(found).cloned().collect();
        if !sends.is_empty() {
            let open = self.keys.iter().filter(|key| !matches!(key.stage, Stage::Ended | Stage::Relaying));
            self.reports.add(&self.keys[index as usize].key, found, open.map(|key| &key.key));
        }
        let key = &mut self.keys[index as usize];
        (key.stage, key.traffic) = (Stage::Reading { pieces: pieces.len() }, Traffic::default());
        (key.version, key.epoch, key.sends) = (found.version, found.epoch, sends);
        for (owner, offer, selection, target) in pieces {
            owners[owner]
                .1
                .push(Piece::new(index, offer, selection, target, &view).presumed(key.is_presumed));
        }
        Ok(())
    }
}
