//! Gets the bytes of a put into its store: inline, by filling slots, or by lending its views.

use std::sync::Arc;

use super::placing::release_placement;
use super::put::{Item, Stage};
use super::{Client, ClientEvent, ClientMail, unmapped};
use crate::engine::Context;
use crate::error::{Error, Result, error};
use crate::id::{OfferId, OpId};
use crate::layout::{Batch, DType, SgList};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::limits::SMALL_BYTES_MAX;
use crate::memory::copy::{self, Stores};
use crate::memory::{Tensor, View};
use crate::progress::KeyId;
use crate::transport::{Completion, Download, spread};
use crate::wire::store::{ItemAnswer, PutItem, PutSource, StoreAnswer, ToStore};

/// A slot that an item is to be copied into.
#[derive(Clone, Copy)]
struct ReservedSlot {
    index: u32,
    slot: OfferId,
    offset: u64,
}

impl Client {
    /// Sends items on, as soon as the work on their streams has ended and the link to their store is open.
    pub(super) fn dispatch(&mut self, cx: &mut Context, op: OpId, indices: &[u32], may_inline: bool) {
        let Some(put) = self.puts.get_mut(&op).filter(|_| !indices.is_empty()) else { return };
        let readiness = put.readiness(indices);
        if readiness.outcome() != Some(Ok(())) {
            put.set_stage(indices, Stage::Unready);
            let indices = indices.to_vec();
            let then = self.mailer.callback(move |ready| ClientMail::Ready(op, indices, ready));
            return readiness.when_ready(then);
        }
        let Some(store) = put.remote.as_ref().or(self.home.as_ref()) else {
            let error = error!(Unsupported, "the node has no store; start it with a store size above 0");
            return self.fail_items(cx, op, indices, &error);
        };
        if put.remote.is_none() {
            self.used_home = Some(store.peer);
        }
        put.store = Some(store.peer);
        let Some(transport) = cx.reader.open_link(store) else {
            return put.set_stage(indices, Stage::Dialling);
        };
        put.transports.insert(transport);
        let len_bytes =
            indices.iter().map(|&index| put.items[index as usize].len_bytes).fold(0, u64::saturating_add);
        let inline = may_inline && len_bytes <= SMALL_BYTES_MAX;
        indices.chunks(MESSAGE_ITEMS_MAX).for_each(|chunk| self.send_items(cx, op, chunk, inline));
    }

    pub fn handle_mail(&mut self, cx: &mut Context, mail: ClientMail) {
        match mail {
            ClientMail::Ready(op, indices, ready) => self.handle_ready(cx, op, indices, ready),
            ClientMail::Filled(op, indices, failure) => self.handle_filled(cx, op, &indices, failure),
            ClientMail::Allocated(op, tensors) => {
                for (index, tensor) in tensors {
                    self.end_item(cx, (op, index), tensor.map(Some));
                }
            }
            ClientMail::GuardsDropped => self.release_dropped(),
        }
    }

    fn handle_ready(&mut self, cx: &mut Context, op: OpId, mut indices: Vec<u32>, ready: Result<()>) {
        indices.retain(|&index| self.is_at((op, index), Stage::Unready));
        match ready {
            Ok(()) => self.dispatch(cx, op, &indices, true),
            Err(error) => self.fail_items(cx, op, &indices, &error),
        }
    }

    fn send_items(&mut self, cx: &mut Context, op: OpId, indices: &[u32], inline: bool) {
        let Some(put) = self.puts.get_mut(&op) else { return };
        let (mut items, mut buffered, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
        let is_local =
            put.remote.is_none() && put.transports.iter().any(|transport| transport.shares_memory());
        let mut mapping = self.mapping.as_mut().filter(|_| put.in_place && put.remote.is_none());
        for &index in indices {
            let item = &mut put.items[index as usize];
            let on_host = item.view.as_ref().filter(|view| view.device().is_host());
            let own_slot = on_host.and_then(|view| {
                let (value, slot) = mapping.as_mut()?.take_slot(view)?;
                slot.make_private(view).ok().map(|is_filled| (value, slot.offset, is_filled))
            });
            item.is_slot = own_slot.is_some();
            let source = match (own_slot, on_host, &item.view) {
                (Some((slot, _, true)), ..) => PutSource::Filled { slot, kept: true },
                (Some((slot, offset, false)), ..) => {
                    buffered.push(ReservedSlot { index, slot, offset });
                    continue;
                }
                (None, Some(view), _) if inline => PutSource::Inline(view.to_vec()),
                (None, _, Some(view)) if !is_local => {
                    let offer = cx.new_offer_id();
                    self.events.push_back(ClientEvent::Lend(offer, view.clone()));
                    PutSource::Lent(offer)
                }
                _ => {
                    item.stage = Stage::Reserving;
                    sizes.push((index, item.len_bytes));
                    continue;
                }
            };
            items.extend(put.commit(index, source));
        }
        let wait = put.options.wait;
        self.commit(cx, op, items);
        self.fill(cx, op, &buffered);
        if sizes.is_empty() {
            return;
        }
        if is_local {
            return self.tell_store_of(cx, op, ToStore::Reserve { op, wait, sizes });
        }
        // A `create` that cannot map the arena gets memory of its own, which `commit` then sends.
        cx.connector.workers.offload(&self.mailer, move || {
            let allocate = |(index, len_bytes)| (index, Tensor::empty(DType::U8, &[len_bytes]));
            ClientMail::Allocated(op, sizes.into_iter().map(allocate).collect())
        });
    }

    fn commit(&mut self, cx: &mut Context, op: OpId, items: Vec<PutItem>) {
        let Some(put) = self.puts.get(&op).filter(|_| !items.is_empty()) else { return };
        let (params, wait, writer) = (put.params(), put.options.wait, cx.connector.contact.clone());
        self.tell_store_of(cx, op, ToStore::Put { op, params, wait, writer, items });
    }

    fn tell_store_of(&mut self, cx: &mut Context, op: OpId, request: ToStore) {
        if let Some(store) = self.puts.get(&op).and_then(|put| put.store) {
            self.tell(cx, store, request);
        }
    }

    pub(super) fn handle_put_answers(&mut self, cx: &mut Context, op: OpId, answers: Vec<ItemAnswer>) {
        let (mut deferred, mut slots) = (Vec::new(), Vec::new());
        for (index, answer) in answers {
            let item = self.puts.get(&op).and_then(|put| put.items.get(index as usize));
            let created_bytes = item.filter(|item| item.view.is_none()).map(|item| item.len_bytes);
            match (item.map_or(Stage::Ended, |item| item.stage), answer) {
                (Stage::Reserving, Ok(StoreAnswer::At { value: slot, offset })) => match created_bytes {
                    Some(len_bytes) => {
                        let mapping = self.mapping.as_mut().ok_or_else(unmapped);
                        let tensor = mapping.and_then(|mapping| mapping.open_slot(slot, offset, len_bytes));
                        self.end_item(cx, (op, index), tensor.map(Some));
                    }
                    None => slots.push(ReservedSlot { index, slot, offset }),
                },
                (_, Ok(StoreAnswer::At { value, .. })) => self.release(value),
                (Stage::Committing, Ok(StoreAnswer::Deferred)) => deferred.push(index),
                (Stage::Committing | Stage::Lent(_), Ok(StoreAnswer::Stored)) => {
                    self.end_item(cx, (op, index), Ok(None))
                }
                (Stage::Reserving | Stage::Committing | Stage::Lent(_), Err(error)) => {
                    self.end_item(cx, (op, index), Err(error))
                }
                _ => {}
            }
        }
        deferred.retain(|&index| self.is_at((op, index), Stage::Committing));
        self.dispatch(cx, op, &deferred, false);
        let Some(put) = self.puts.get(&op) else { return };
        let device = |slot: &ReservedSlot| put.items[slot.index as usize].view.as_ref().map(View::device);
        slots.sort_by_key(device);
        let by_device: Vec<_> = slots.chunk_by(|a, b| device(a) == device(b)).collect();
        by_device.into_iter().for_each(|slots| self.fill(cx, op, slots));
    }

    /// Copies views that are all on one device into their slots. [`Self::handle_filled`] follows.
    fn fill(&mut self, cx: &mut Context, op: OpId, slots: &[ReservedSlot]) {
        if !slots.is_empty()
            && let Err(error) = self.start_filling(cx, op, slots)
        {
            slots.iter().for_each(|failed| self.give_up_slot(cx, (op, failed.index), failed.slot, &error));
        }
    }

    fn start_filling(&mut self, cx: &Context, op: OpId, slots: &[ReservedSlot]) -> Result<()> {
        let malformed = || error!(Io, "the store answered one key twice");
        let arena = Arc::clone(&self.mapping.as_ref().ok_or_else(unmapped)?.arena);
        let put = self.puts.get_mut(&op).ok_or_else(malformed)?;
        let (mut sources, mut targets, mut accelerator) = (Batch::default(), Vec::new(), None);
        for &ReservedSlot { index, offset, .. } in slots {
            let Item { view: Some(view), len_bytes, .. } = &put.items[index as usize] else {
                return Err(malformed());
            };
            sources.push(view.layout().sg_list());
            targets.push(SgList::contiguous(arena.address(offset, *len_bytes)?, *len_bytes));
            accelerator = accelerator.or(view.accelerator());
        }
        for reserved in slots {
            put.items[reserved.index as usize].stage = Stage::Filling(reserved.slot);
        }
        let (mailer, indices) = (self.mailer.clone(), slots.iter().map(|reserved| reserved.index).collect());
        let held = (arena, accelerator.and_then(|_| cx.connector.device_use()));
        let completion = Completion::new(sources.len(), move |landed| {
            drop(held);
            mailer.post(ClientMail::Filled(op, indices, landed.err()));
        });
        if let Some(accelerator) = accelerator {
            let (targets, workers) = (targets.into_iter().collect(), Arc::clone(&cx.connector.workers));
            // SAFETY: an item holds its view until `handle_filled`, and the completion the arena's mapping.
            put.add_download(unsafe { Download::start(accelerator, sources, targets, workers, completion) });
            return Ok(());
        }
        put.add_fill(&completion);
        let (len, stores) = (sources.len(), Stores::between_tensors(sources.len()));
        spread(&cx.connector.workers, len, &completion, move |range| {
            let steps = sources.split(range).flat_map(|(index, share)| {
                sources.sg_list(index).steps(share.clone(), &targets[index], share.start)
            });
            // SAFETY: an item holds its view until `handle_filled`, and the completion the arena's mapping.
            unsafe { copy::run(steps, stores) };
        });
        Ok(())
    }

    fn handle_filled(&mut self, cx: &mut Context, op: OpId, indices: &[u32], failure: Option<Error>) {
        let mut items = Vec::new();
        for &index in indices {
            let Some(put) = self.puts.get_mut(&op) else { return };
            let Item { stage: Stage::Filling(slot), is_slot, .. } = put.items[index as usize] else {
                continue;
            };
            match put.abort.clone().or_else(|| failure.clone()) {
                None => items.extend(put.commit(index, PutSource::Filled { slot, kept: is_slot })),
                Some(error) => self.give_up_slot(cx, (op, index), slot, &error),
            }
        }
        self.commit(cx, op, items);
    }

    fn give_up_slot(&mut self, cx: &mut Context, (op, index): KeyId, slot: OfferId, error: &Error) {
        // After the link has broken, the lifeline releases the slot instead.
        if self.puts.get(&op).is_some_and(|put| put.store.is_some() && !put.items[index as usize].is_slot) {
            self.release(slot);
        }
        self.end_item(cx, (op, index), Err(error.clone()));
    }

    /// Ends one key and reports its outcome. No copy may still be reading its view.
    pub(super) fn end_item(&mut self, cx: &mut Context, (op, index): KeyId, result: Result<Option<Tensor>>) {
        let Some(put) = self.puts.get_mut(&op) else { return };
        let item = &mut put.items[index as usize];
        match std::mem::replace(&mut item.stage, Stage::Ended) {
            Stage::Ended => return,
            Stage::Lent(offer) => self.events.push_back(ClientEvent::Revoke(offer)),
            _ => {}
        }
        if let Some(view) = item.view.take() {
            cx.ops.let_go(view);
        }
        let transports = result.as_ref().map(|_| put.transports);
        let copy = put.copy_of.map(|whole| (whole, transports.map_err(Error::clone)));
        let outcome = put.outcome(index, result);
        put.open -= 1;
        if put.open == 0 {
            self.puts.remove(&op);
        }
        match copy {
            Some((whole, result)) => self.end_copy(cx, (whole, index), result),
            None => _ = cx.ops.end((op, index), outcome),
        }
    }

    pub(super) fn fail_items(&mut self, cx: &mut Context, op: OpId, indices: &[u32], error: &Error) {
        indices.iter().for_each(|&index| self.end_item(cx, (op, index), Err(error.clone())));
    }

    /// Fails every key of a put, each as soon as its slot is no longer being filled.
    pub fn fail_put(&mut self, cx: &mut Context, op: OpId, error: &Error) {
        let Some(put) = self.puts.get_mut(&op) else { return };
        if !put.copies.ops.is_empty() {
            return put.copies.ops.clone().into_iter().for_each(|copy| self.fail_put(cx, copy, error));
        }
        put.abort(error);
        if put.placing_since.take().is_some() {
            release_placement(cx, op);
        }
        self.tell_store_of(cx, op, ToStore::Cancel { op });
        let idle = self.at_stage(op, |stage| !matches!(stage, Stage::Filling(_) | Stage::Ended));
        self.fail_items(cx, op, &idle, error);
    }
}
