//! Follows each key of a `put`, `commit` or `create`.
//!
//! A small batch rides in its request. Otherwise, on the store's machine the writer reserves slots,
//! fills them and commits; elsewhere it lends its views, and the store reads them.

use std::sync::{Arc, Weak};

use super::copies::{Part, Tally};
use super::ops::{KeyId, Work};
use super::reads::INLINE_BYTES_MAX;
use super::{Engine, Event};
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::{Key, OfferId, OpId};
use crate::layout::{Batch, DType, SgList};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::copy::{self, Stores};
use crate::memory::device::Readiness;
use crate::memory::{Tensor, View};
use crate::peer::{IfExists, PutOptions};
use crate::progress::Outcome;
use crate::progress::Traffic;
use crate::transport::{Completion, Download, Downloading, spread};
use crate::wire::directory::{ClusterRequest, Listing, ListingReason, OfferFlags, Request};
use crate::wire::message::Transport;
use crate::wire::store::{PutItem, PutParams, PutSource, StoreAnswer, ToStore};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The directory is being asked whether the key exists.
    Vetting,
    /// For the work on the caller's stream.
    Unready,
    /// For the link to the store.
    Waiting,
    Reserving,
    Copying(OfferId),
    Lent(OfferId),
    Committing,
    /// It is in the puts of its copies.
    Divided,
    Ended,
}

#[derive(Clone)]
struct Item {
    key: Key,
    /// `None` for `create`.
    view: Option<View>,
    len_bytes: u64,
    stage: Stage,
    /// The view is a slot of `create`, whose tensor gives the slot back.
    is_slot: bool,
}

pub(super) struct Put {
    items: Vec<Item>,
    pub options: PutOptions,
    /// Set while the leader chooses its node.
    pub placing_since: Option<std::time::Instant>,
    pub part: Part,
    /// A `commit`.
    in_place: bool,
    transport: Transport,
    copies: Vec<Weak<Completion>>,
    downloads: Vec<Weak<Downloading>>,
    /// Why its keys are to end as soon as their copies have stopped.
    doom: Option<Error>,
}

impl Put {
    fn new(items: Vec<Item>, options: PutOptions, part: Part, in_place: bool) -> Self {
        let (transport, copies) = (Transport::Shm, Vec::new());
        Self {
            items,
            options,
            placing_since: None,
            part,
            in_place,
            transport,
            copies,
            downloads: Default::default(),
            doom: None,
        }
    }

    fn copy_of(&self) -> Option<OpId> {
        if let Part::CopyOf(op) = self.part { Some(op) } else { None }
    }

    pub fn abort_copies(&self, cause: &Error) {
        self.copies.iter().filter_map(Weak::upgrade).for_each(|copy| copy.abort(cause));
        self.downloads.iter().filter_map(Weak::upgrade).for_each(|download| download.fail(cause));
    }

    fn readiness(&self, indices: &[u32]) -> Readiness {
        let views = indices.iter().filter_map(|&index| self.items[index as usize].view.as_ref());
        Readiness::of_all(views.map(View::readiness))
    }

    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        self.items.iter().map(|item| item.len_bytes)
    }

    fn at_stage(&self, matches: impl Fn(Stage) -> bool) -> Vec<u32> {
        (0..).zip(&self.items).filter_map(|(index, item)| matches(item.stage).then_some(index)).collect()
    }

    fn deposit(&mut self, index: u32, stage: Stage, source: PutSource) -> Option<PutItem> {
        let item = &mut self.items[index as usize];
        let layout = item.view.as_ref()?.layout();
        item.stage = stage;
        Some(PutItem {
            index,
            key: Key::clone(&item.key),
            footprint: layout.footprint(),
            shard: layout.is_shard(),
            source,
        })
    }
}

impl Engine {
    /// `put`, or `in_place`, `commit`.
    pub fn put(&mut self, op: OpId, keys: Vec<Key>, views: Vec<View>, options: &PutOptions, in_place: bool) {
        let item = |(key, view): (Key, View)| Item {
            key,
            len_bytes: view.len_bytes(),
            view: Some(view),
            stage: Stage::Vetting,
            is_slot: false,
        };
        self.start_put(op, keys.into_iter().zip(views).map(item).collect(), options.clone(), in_place);
    }

    pub fn create(&mut self, op: OpId, keys: Vec<Key>, sizes: Vec<u64>, options: PutOptions) {
        let item =
            |(key, len_bytes)| Item { key, view: None, len_bytes, stage: Stage::Vetting, is_slot: false };
        self.start_put(op, keys.into_iter().zip(sizes).map(item).collect(), options, false);
    }

    fn start_put(&mut self, op: OpId, items: Vec<Item>, options: PutOptions, in_place: bool) {
        let is_placed = !(options.require.is_empty() && options.prefer.is_empty()) || options.copies > 1;
        let put = Put::new(items, options, Part::Only, in_place);
        self.ops.begin(op, Work::Put(Box::new(put)), None);
        // Slots and pins that the caller has dropped make room for this.
        self.take_vacated();
        if is_placed { self.place_put(op) } else { self.vet_put(op) }
    }

    /// Hands all keys of a put to each of the ops in the tally.
    pub(super) fn divide_put(&mut self, op: OpId, tally: Tally) {
        for &copy in &tally.copies {
            let Some(put) = self.ops.put(op) else { return };
            let put = Put::new(put.items.clone(), put.options.clone(), Part::CopyOf(op), put.in_place);
            self.ops.begin(copy, Work::Put(Box::new(put)), None);
        }
        let Some(put) = self.ops.put(op) else { return };
        put.items.iter_mut().for_each(|item| item.stage = Stage::Divided);
        put.part = Part::Whole(Box::new(tally));
    }

    pub(super) fn vet_put(&mut self, op: OpId) {
        let Some(Put { items, options, .. }) = self.ops.put(op) else { return };
        // Vetting saves room and a copy for keys that exist. It also waits for a node that is away.
        let (count, keeps) = (items.len() as u32, options.if_exists != IfExists::Replace);
        let vets = keeps || !self.session.is_connected();
        for (first, chunk) in
            (0..).step_by(MESSAGE_ITEMS_MAX).zip(items.chunks(MESSAGE_ITEMS_MAX)).filter(|_| vets)
        {
            let listing = |item: &Item| {
                let (layout, key) = (item.view.as_ref().filter(|_| keeps)?.layout(), Key::clone(&item.key));
                let (footprint, flags) =
                    (layout.footprint(), OfferFlags { shard: layout.is_shard(), ..OfferFlags::default() });
                Some(Listing {
                    offer: OfferId(0),
                    key,
                    version: options.version,
                    footprint,
                    flags,
                    meta: Vec::new(),
                    reason: ListingReason::New,
                })
            };
            self.session.push(Request::CheckPut { op, first, listings: chunk.iter().map(listing).collect() });
        }
        if !vets {
            self.dispatch(op, &(0..count).collect::<Vec<_>>(), true);
        }
    }

    pub(super) fn handle_vetted(
        &mut self,
        op: OpId,
        indices: std::ops::Range<u32>,
        failures: Vec<(u32, Error)>,
    ) {
        let is_vetting = |engine: &mut Self, index: u32| {
            engine
                .ops
                .put(op)
                .and_then(|put| put.items.get(index as usize))
                .is_some_and(|item| item.stage == Stage::Vetting)
        };
        for (index, error) in failures {
            if is_vetting(self, index) {
                self.end_item((op, index), Err(error));
            }
        }
        let passed: Vec<_> = indices.filter(|&index| is_vetting(self, index)).collect();
        self.dispatch(op, &passed, true);
    }

    pub(super) fn dispatch_waiting(&mut self, op: OpId) {
        let waiting =
            self.ops.put(op).map_or_else(Vec::new, |put| put.at_stage(|stage| stage == Stage::Waiting));
        self.dispatch(op, &waiting, true);
    }

    /// True if the items are to be dispatched later, after the work on their streams.
    fn await_streams(&mut self, op: OpId, indices: &[u32]) -> bool {
        let Some(put) = self.ops.put(op) else { return false };
        let (readiness, indices) = match put.readiness(indices) {
            readiness if readiness.outcome() == Some(Ok(())) => return false,
            readiness => (readiness, indices.to_vec()),
        };
        indices.iter().for_each(|&index| put.items[index as usize].stage = Stage::Unready);
        readiness.when_ready(self.resumer(move |engine, ready: Result<()>| {
            let Some(put) = engine.ops.put(op) else { return };
            let mut indices = indices;
            indices.retain(|&index| put.items[index as usize].stage == Stage::Unready);
            match ready {
                Ok(()) => engine.dispatch(op, &indices, true),
                Err(error) => {
                    indices.iter().for_each(|&index| engine.end_item((op, index), Err(error.clone())))
                }
            }
        }));
        true
    }

    fn dispatch(&mut self, op: OpId, indices: &[u32], may_inline: bool) {
        if indices.is_empty() || self.await_streams(op, indices) {
            return;
        }
        let reached = self.reach_store(Some(op));
        let Some(put) = self.ops.put(op) else { return };
        indices.iter().for_each(|&index| put.items[index as usize].stage = Stage::Waiting);
        match reached {
            Ok(Some(transport)) => put.transport = transport,
            Ok(None) => return,
            Err(error) => {
                return indices.iter().for_each(|&index| self.end_item((op, index), Err(error.clone())));
            }
        }
        let len_bytes =
            indices.iter().map(|&index| put.items[index as usize].len_bytes).fold(0, u64::saturating_add);
        indices
            .chunks(MESSAGE_ITEMS_MAX)
            .for_each(|chunk| self.send_items(op, chunk, may_inline && len_bytes <= INLINE_BYTES_MAX));
    }

    fn send_items(&mut self, op: OpId, indices: &[u32], inline: bool) {
        let (mut items, mut sizes, mut unmapped) = (Vec::new(), Vec::new(), Vec::new());
        let (at_home, mut buffered) = (self.far_store(op).is_none(), Vec::new());
        for &index in indices {
            let Some(put) = self.ops.put(op) else { return };
            let (local, in_place, item) = (
                at_home && put.transport.shares_memory(),
                at_home && put.in_place,
                &mut put.items[index as usize],
            );
            let (stage, source) = match item.view.clone() {
                Some(view)
                    if in_place
                        && view.device().is_host()
                        && let Some((value, slot)) = self.store.take_slot(&view)
                        && let Ok(is_filled) = slot.make_private(&view) =>
                {
                    item.is_slot = true;
                    if !is_filled {
                        buffered.push((index, value, slot.offset));
                        continue;
                    }
                    (Stage::Committing, PutSource::Filled { slot: value, kept: true })
                }
                Some(view) if inline && view.device().is_host() => {
                    (Stage::Committing, PutSource::Inline(view.to_vec()))
                }
                Some(view) if !local => {
                    let key = Key::clone(&item.key);
                    let offer = self.lend(key, view);
                    (Stage::Lent(offer), PutSource::Lent(offer))
                }
                _ => {
                    item.stage = Stage::Reserving;
                    if local { &mut sizes } else { &mut unmapped }.push((index, item.len_bytes));
                    continue;
                }
            };
            items.extend(self.ops.put(op).and_then(|put| put.deposit(index, stage, source)));
        }
        self.send_deposits(op, items);
        if !buffered.is_empty()
            && let Err(error) = self.fill_slots(op, &buffered)
        {
            buffered.iter().for_each(|slot| self.end_item((op, slot.0), Err(error.clone())));
        }
        if let Some(wait) = self.ops.put(op).map(|put| put.options.wait).filter(|_| !sizes.is_empty()) {
            self.tell_store(ToStore::Reserve { op, wait, sizes });
        }
        // A `create` that cannot map the arena gets memory of its own, which `commit` then sends.
        if !unmapped.is_empty() {
            let allocate = move || {
                unmapped
                    .into_iter()
                    .map(|(index, len)| (index, Tensor::empty(DType::U8, &[len])))
                    .collect::<Vec<_>>()
            };
            self.offload(&Arc::clone(&self.workers), allocate, move |engine, tensors| {
                tensors
                    .into_iter()
                    .for_each(|(index, tensor)| engine.end_item((op, index), tensor.map(Some)));
            });
        }
    }

    fn send_deposits(&mut self, op: OpId, items: Vec<PutItem>) {
        let Some(put) = self.ops.put(op).filter(|_| !items.is_empty()) else { return };
        let PutOptions { version, ref meta, if_exists, evictable, ttl, wait, .. } = put.options;
        let (replace, copy_of) = (if_exists == IfExists::Replace, put.copy_of());
        let params = PutParams { version, replace, evictable, ttl, meta: meta.clone(), copy_of };
        self.tell_store(ToStore::Put { op, params, wait, writer: self.setup.contact.clone(), items });
    }

    pub(super) fn handle_placements(&mut self, op: OpId, answers: Vec<(u32, Result<StoreAnswer>)>) {
        let (mut deferred, mut slots) = (Vec::new(), Vec::new());
        for (index, answer) in answers {
            let item = self.ops.put(op).and_then(|put| put.items.get(index as usize));
            let (stage, creates, len_bytes) = item
                .map_or((Stage::Ended, false, 0), |item| (item.stage, item.view.is_none(), item.len_bytes));
            match (stage, answer) {
                (Stage::Reserving, Ok(StoreAnswer::At { value, offset })) if creates => {
                    let tensor = self.open_slot(value, offset, len_bytes);
                    self.end_item((op, index), tensor.map(Some));
                }
                (Stage::Reserving, Ok(StoreAnswer::At { value, offset })) => {
                    slots.push((index, value, offset))
                }
                (_, Ok(StoreAnswer::At { value, .. })) => self.store.release(value),
                (Stage::Committing, Ok(StoreAnswer::Deferred)) => deferred.push(index),
                (Stage::Committing | Stage::Lent(_), Ok(StoreAnswer::Stored)) => {
                    self.end_item((op, index), Ok(None))
                }
                (Stage::Reserving | Stage::Committing | Stage::Lent(_), Err(error)) => {
                    self.end_item((op, index), Err(error))
                }
                _ => {}
            }
        }
        self.dispatch(op, &deferred, false);
        let Some(put) = self.ops.put(op) else { return };
        let device = |slot: &(u32, _, _)| put.items[slot.0 as usize].view.as_ref().map(View::device);
        slots.sort_by_key(device);
        for slots in slots.chunk_by(|a, b| device(a) == device(b)).collect::<Vec<_>>() {
            if let Err(error) = self.fill_slots(op, slots) {
                slots.iter().for_each(|slot| self.store.release(slot.1));
                slots.iter().for_each(|slot| self.end_item((op, slot.0), Err(error.clone())));
            }
        }
    }

    /// The views are all on one device.
    fn fill_slots(&mut self, op: OpId, slots: &[(u32, OfferId, u64)]) -> Result<()> {
        let (tenancy, malformed) = (self.tenancy()?, || error!(Io, "the store answered one key twice"));
        let put = self.ops.put(op).ok_or_else(malformed)?;
        let (mut sources, mut targets) = (Batch::default(), Vec::new());
        for &(index, _, offset) in slots {
            let Item { view, len_bytes, .. } = &put.items[index as usize];
            sources.push(view.as_ref().ok_or_else(malformed)?.layout().sg_list());
            targets.push(SgList::contiguous(tenancy.arena.address(offset, *len_bytes)?, *len_bytes));
        }
        slots.iter().for_each(|&(index, value, _)| put.items[index as usize].stage = Stage::Copying(value));
        let (mailbox, indices) =
            (Arc::clone(&self.mailbox), slots.iter().map(|slot| slot.0).collect::<Vec<_>>());
        let views = || indices.iter().filter_map(|&index| put.items[index as usize].view.as_ref());
        let accelerator = views().find_map(View::accelerator);
        let held = (tenancy, accelerator.map(|_| Arc::clone(&self.device_work)));
        let completion = Completion::new(sources.len(), move |landed| {
            drop(held);
            mailbox
                .post(Event::Call(Box::new(move |engine| engine.handle_filled(op, &indices, landed.err()))));
        });
        if let Some(accelerator) = accelerator {
            let (targets, workers) = (targets.into_iter().collect(), Arc::clone(&self.workers));
            // SAFETY: an item holds its view until `handle_filled`, and the completion the tenancy's mapping.
            let download = unsafe { Download { accelerator, sources, targets, workers, completion }.start() };
            put.downloads.retain(|download| download.strong_count() > 0);
            put.downloads.push(download);
            return Ok(());
        }
        put.copies.retain(|copy| copy.strong_count() > 0);
        put.copies.push(Arc::downgrade(&completion));
        let (len, stores) = (sources.len(), Stores::between_tensors(sources.len()));
        spread(&self.workers, len, &completion, move |range| {
            let steps = sources.split(range).flat_map(|(index, share)| {
                sources.sg_list(index).steps(share.clone(), &targets[index], share.start)
            });
            // SAFETY: an item holds its view until `handle_filled`, and the slots lie in the tenancy's mapping.
            unsafe { copy::run(steps, stores) };
        });
        Ok(())
    }

    fn handle_filled(&mut self, op: OpId, indices: &[u32], failure: Option<Error>) {
        let mut items = Vec::new();
        for &index in indices {
            let Some(put) = self.ops.put(op) else { return };
            let Item { stage: Stage::Copying(slot), is_slot, .. } = put.items[index as usize] else {
                continue;
            };
            match put.doom.clone().or_else(|| failure.clone()) {
                None => items.extend(put.deposit(
                    index,
                    Stage::Committing,
                    PutSource::Filled { slot, kept: is_slot },
                )),
                Some(error) => {
                    // After the link has broken, the lifeline releases it instead.
                    if !is_slot && self.store.is_used_by(op) {
                        self.store.release(slot);
                    }
                    self.end_item((op, index), Err(error));
                }
            }
        }
        self.send_deposits(op, items);
    }

    /// Nothing is copying its view.
    pub(super) fn end_item(&mut self, (op, index): KeyId, result: Result<Option<Tensor>>) {
        let Some(put) = self.ops.put(op) else { return };
        let copy = put
            .copy_of()
            .map(|whole| (whole, put.transport, result.as_ref().map(drop).map_err(Error::clone)));
        let (item, options) = (&mut put.items[index as usize], &put.options);
        let outcome = match result {
            Ok(Some(tensor)) => Outcome::Done {
                version: None,
                traffic: Traffic::over(put.transport, 0),
                tensor: Some(tensor),
            },
            Ok(None) => Outcome::Done {
                version: Some(options.version),
                traffic: match &put.part {
                    Part::Whole(tally) => Traffic::over_all(&tally.transports, item.len_bytes),
                    _ => Traffic::over(put.transport, item.len_bytes),
                },
                tensor: None,
            },
            Err(error) if error.kind() == ErrorKind::AlreadyExists && options.if_exists == IfExists::Keep => {
                Outcome::done(None)
            }
            Err(error) => Outcome::Failed(error),
        };
        let (stage, view) = (std::mem::replace(&mut item.stage, Stage::Ended), item.view.take());
        if let Stage::Lent(offer) = stage {
            self.end_offers(&[offer], &error!(Withdrawn, "the put has ended"));
        }
        view.into_iter().for_each(|view| self.ops.let_go(view));
        self.ops.end((op, index), outcome);
        if let Some((whole, transport, result)) = copy.filter(|_| stage != Stage::Ended) {
            self.end_copy((whole, index), transport, result);
        }
    }

    pub(super) fn fail_unvetted(&mut self, op: OpId, error: &Error) {
        let unvetted =
            self.ops.put(op).map_or_else(Vec::new, |put| put.at_stage(|stage| stage == Stage::Vetting));
        unvetted.into_iter().for_each(|index| self.end_item((op, index), Err(error.clone())));
    }

    pub(super) fn fail_put(&mut self, op: OpId, error: &Error) {
        let Some(put) = self.ops.put(op) else { return };
        if let Part::Whole(tally) = &put.part {
            return tally.copies.clone().into_iter().for_each(|copy| self.fail_put(copy, error));
        }
        put.doom.get_or_insert_with(|| error.clone());
        put.abort_copies(error);
        let idle = put.at_stage(|stage| !matches!(stage, Stage::Copying(_) | Stage::Ended));
        if put.placing_since.take().is_some() {
            self.ask_cluster(ClusterRequest::Release { reservation: op, op: None });
        }
        self.tell_store(ToStore::Cancel { op });
        idle.into_iter().for_each(|index| self.end_item((op, index), Err(error.clone())));
    }
}
