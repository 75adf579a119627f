//! The state of one `put`, `commit` or `create`, key by key.

use std::iter::zip;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{IfExists, PutOptions};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{Key, OfferId, OpId, PeerId};
use crate::memory::device::Readiness;
use crate::memory::{Tensor, View};
use crate::progress::{Outcome, Traffic};
use crate::transport::{Completion, Download};
use crate::wire::directory::{Contact, Listing, ListingReason, OfferFlags};
use crate::wire::store::{PutItem, PutParams, PutSource};
use crate::wire::transport::Transports;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The leader is being asked for a store, or whether the key exists.
    AtLeader,
    /// It waits for the work on the caller's stream.
    Unready,
    /// It waits for the link to the store.
    Dialling,
    Reserving,
    /// Its bytes are being copied into this slot.
    Filling(OfferId),
    /// The store is to read this offer.
    Lent(OfferId),
    Committing,
    /// It is in the puts of its copies.
    Replicating,
    Ended,
}

#[derive(Clone)]
pub(super) struct Item {
    key: Key,
    /// `None` for `create`.
    pub view: Option<View>,
    pub len_bytes: u64,
    pub stage: Stage,
    /// The view is a slot of `create`, whose tensor gives the slot back.
    pub is_slot: bool,
}

impl Item {
    fn new(key: Key, len_bytes: u64, view: Option<View>) -> Self {
        Self { key, view, len_bytes, stage: Stage::AtLeader, is_slot: false }
    }
}

/// A put with several copies runs one put of its own for each store.
#[derive(Default)]
pub(super) struct Copies {
    pub ops: Vec<OpId>,
    /// For each key, the copies that have not ended, and the first failure.
    pub keys: Vec<(usize, Option<Error>)>,
}

#[derive(Default)]
pub(crate) struct Put {
    pub(super) items: Vec<Item>,
    /// The items that have not ended.
    pub(super) open: usize,
    pub(super) options: PutOptions,
    /// It is a `commit`.
    pub(super) in_place: bool,
    /// Set while the leader chooses its store.
    pub(super) placing_since: Option<Instant>,
    /// The store that the leader has chosen, unless that is the home's.
    pub(super) remote: Option<Contact>,
    /// The store whose link it uses.
    pub(super) store: Option<PeerId>,
    /// That link's transport once it is open, or those of its copies.
    pub(super) transports: Transports,
    pub(super) copies: Copies,
    /// The put of which it is a copy.
    pub(super) copy_of: Option<OpId>,
    fills: Vec<Weak<Completion>>,
    downloads: Vec<Weak<Download>>,
    /// Why its keys are to end as soon as their slots are no longer being filled.
    pub(super) abort: Option<Error>,
}

impl Put {
    /// A `put` of these views, or a `commit` if `in_place`.
    pub fn of_views(keys: Vec<Key>, views: Vec<View>, options: &PutOptions, in_place: bool) -> Self {
        let items = zip(keys, views).map(|(key, view)| Item::new(key, view.len_bytes(), Some(view)));
        Self::new(items.collect(), options.clone(), in_place)
    }

    /// A `create` of slots of these sizes.
    pub fn of_sizes(keys: Vec<Key>, sizes: Vec<u64>, wait: Duration) -> Self {
        let items = zip(keys, sizes).map(|(key, len_bytes)| Item::new(key, len_bytes, None));
        Self::new(items.collect(), PutOptions::default().wait(wait), false)
    }

    pub(super) fn new(items: Vec<Item>, options: PutOptions, in_place: bool) -> Self {
        Self { open: items.len(), items, options, in_place, ..Self::default() }
    }

    pub(super) fn set_stage(&mut self, indices: &[u32], stage: Stage) {
        indices.iter().for_each(|&index| self.items[index as usize].stage = stage);
    }

    pub fn readiness(&self, indices: &[u32]) -> Readiness {
        let views = indices.iter().filter_map(|&index| self.items[index as usize].view.as_ref());
        Readiness::of_all(views.map(View::readiness))
    }

    pub fn add_fill(&mut self, fill: &Arc<Completion>) {
        self.fills.retain(|fill| fill.strong_count() > 0);
        self.fills.push(Arc::downgrade(fill));
    }

    pub fn add_download(&mut self, download: Weak<Download>) {
        self.downloads.retain(|download| download.strong_count() > 0);
        self.downloads.push(download);
    }

    /// Stops filling slots.
    pub fn abort(&mut self, cause: &Error) {
        self.abort.get_or_insert_with(|| cause.clone());
        self.fills.iter().filter_map(Weak::upgrade).for_each(|fill| fill.abort(cause));
        self.downloads.iter().filter_map(Weak::upgrade).for_each(|download| download.fail(cause));
    }

    /// What the directory needs to tell whether an item exists; `None` if it is to be stored in any case.
    pub(super) fn listing(&self, item: &Item) -> Option<Listing> {
        let layout = item.view.as_ref().filter(|_| self.options.if_exists != IfExists::Replace)?.layout();
        Some(Listing {
            offer: OfferId(0),
            key: Key::clone(&item.key),
            version: self.options.version,
            footprint: layout.footprint(),
            flags: OfferFlags { shard: layout.is_shard(), ..OfferFlags::default() },
            meta: Vec::new(),
            reason: ListingReason::New,
        })
    }

    pub fn params(&self) -> PutParams {
        let PutOptions { version, ref meta, if_exists, evictable, ttl, .. } = self.options;
        let replace = if_exists == IfExists::Replace;
        PutParams { version, replace, evictable, ttl, meta: meta.clone(), copy_of: self.copy_of }
    }

    /// The message for an item that has a view, which then waits for the store's answer.
    pub fn commit(&mut self, index: u32, source: PutSource) -> Option<PutItem> {
        let item = &mut self.items[index as usize];
        let (layout, key) = (item.view.as_ref()?.layout(), Key::clone(&item.key));
        item.stage = if let PutSource::Lent(offer) = source { Stage::Lent(offer) } else { Stage::Committing };
        Some(PutItem { index, key, footprint: layout.footprint(), shard: layout.is_shard(), source })
    }

    /// How an item ends. A tensor is the slot of a `create`.
    pub fn outcome(&self, index: u32, result: Result<Option<Tensor>>) -> Outcome {
        let (item, PutOptions { version, if_exists, .. }) = (&self.items[index as usize], &self.options);
        let traffic = |bytes| Traffic { bytes, transports: self.transports };
        match result {
            Ok(Some(slot)) => Outcome::Done { version: None, traffic: traffic(0), tensor: Some(slot) },
            Ok(None) => {
                Outcome::Done { version: Some(*version), traffic: traffic(item.len_bytes), tensor: None }
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists && *if_exists == IfExists::Keep => {
                Outcome::done(None)
            }
            Err(error) => Outcome::Failed(error),
        }
    }
}
