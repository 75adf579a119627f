//! The store's side: how the peer that a node runs takes values in, lends them out, and lists them.
//!
//! Its values are read through `grants` like any offer, but a grant is a use, and is never revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::EventFlags;

use super::guests::ATTEMPTS_MAX;
use super::parked::Parked;
use super::reads::Piece;
use super::{Engine, deadline_after, relisting};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::{OfferId, OpId, PeerId, ReadId};
use crate::layout::{Selection, Spec};
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::memory::{Arena, View};
use crate::os::{Fd, socket};
use crate::store::spill::SpillFile;
use crate::store::{Successors, Table, TableEvent, TableJob};
use crate::transport::{OfferTable, Workers};
use crate::wire::directory::{Contact, CopyOrigin, Listing, ListingReason, Request, Usage};
use crate::wire::message::{ToReader, Transport};
use crate::wire::store::{FromStore, PutItem, PutParams, PutSource, StoreAnswer, ToStore};

/// Threads for the disk and for new pages, apart from those that serve readers.
const JOB_THREADS: usize = 2;
/// A hold without end lasts this long.
const HOLD_MAX: Duration = Duration::from_secs(365 * 86_400);

/// One key of one op of the peer at a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Client {
    token: u64,
    op: OpId,
    index: u32,
}

/// A value on its way in.
pub(super) struct Arrival {
    client: Client,
    deposit: PutItem,
    params: Arc<PutParams>,
    writer: PeerId,
}

/// A read of a writer's offer into a slot.
struct Intake {
    slot: OfferId,
    arrival: Box<Arrival>,
    writer: Arc<Contact>,
    attempts: u32,
}

pub(super) enum Waiter {
    /// For a slot to write, or a value to read, in place.
    Tenant(Client),
    Lender(Box<Arrival>, Arc<Contact>, OfferId),
    Ask(u64, ReadId),
}

/// A peer that has the arena mapped. It outlives its link.
struct Tenant {
    lifeline: Fd,
    uses: FxHashMap<OfferId, u32>,
    unfilled: FxHashSet<OfferId>,
}

pub(in crate::peer) struct Keeper {
    pub(super) store: Table<Waiter>,
    arena: Arena,
    spill: Option<Arc<SpillFile>>,
    jobs: Arc<Workers>,
    /// By the token of their link, and that by the token of their lifeline.
    tenants: FxHashMap<u64, Tenant>,
    lifelines: FxHashMap<u64, u64>,
    /// The tickets of the keys that wait for room.
    in_line: BTreeMap<Client, u64>,
    pub(super) parked: FxHashMap<(u64, ReadId), Parked>,
    pulling: FxHashMap<(PeerId, OfferId), Intake>,
    /// Announced to the directory, each with one use.
    pub(super) listing: FxHashMap<OfferId, Client>,
    /// Announced again, and not yet confirmed.
    pub(super) relisting: BTreeSet<OfferId>,
    answers: BTreeMap<(u64, OpId), Answers>,
    reported: Usage,
    pub(super) successors: Successors,
    pub(super) offer_table: Option<Arc<OfferTable>>,
}

type Answers = Vec<(u32, Result<StoreAnswer>)>;

impl Keeper {
    pub fn new(len_bytes: u64, spill: Option<(SpillFile, u64)>) -> Result<Self> {
        let (tenants, lifelines, parked, pulling, listing, answers, reported, successors) =
            Default::default();
        let store = Table::new(len_bytes, spill.as_ref().map_or(0, |spill| spill.1));
        let (arena, spill, jobs) =
            (Arena::new(len_bytes)?, spill.map(|spill| Arc::new(spill.0)), Workers::new(JOB_THREADS)?);
        Ok(Self {
            store,
            arena,
            spill,
            jobs,
            tenants,
            lifelines,
            in_line: BTreeMap::new(),
            parked,
            pulling,
            listing,
            relisting: BTreeSet::new(),
            answers,
            reported,
            successors,
            offer_table: None,
        })
    }

    fn reserve(
        &mut self,
        client: Client,
        len_bytes: u64,
        deadline: Option<Instant>,
        waiter: Waiter,
    ) -> Result<()> {
        ensure!(!self.in_line.contains_key(&client), Io, "it asked for one key's room twice");
        self.in_line.extend(self.store.reserve(len_bytes, deadline, waiter).map(|ticket| (client, ticket)));
        Ok(())
    }

    /// A value or slot in memory.
    fn view(&self, id: OfferId) -> Result<View> {
        let (offset, spec) = self.store.locate(id).ok_or_else(gone)?;
        self.arena.view(offset, spec)
    }

    pub(super) fn unlist(&mut self, id: OfferId) {
        self.offer_table.iter().for_each(|offer_table| offer_table.remove(id));
        self.store.unlist(id);
    }

    pub(super) fn listed_view(&self, id: OfferId) -> Result<View> {
        if self.store.is_listed(id) { self.view(id) } else { Err(gone()) }
    }

    pub(super) fn answer(&mut self, client: Client, result: Result<StoreAnswer>) {
        self.answers.entry((client.token, client.op)).or_default().push((client.index, result));
    }

    /// Ends one of a tenant's uses, if it has one, and hands it to the caller.
    fn take_use(&mut self, token: u64, id: OfferId) -> bool {
        let Some(tenant) = self.tenants.get_mut(&token) else { return false };
        let Some(uses) = tenant.uses.get_mut(&id) else { return false };
        *uses -= 1;
        if *uses == 0 {
            tenant.uses.remove(&id);
            tenant.unfilled.remove(&id);
        }
        true
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.jobs.stop();
    }
}

pub(super) fn gone() -> Error {
    error!(NotFound, "it is no longer stored")
}

impl Engine {
    pub(super) fn keeper(&mut self) -> &mut Keeper {
        self.keeper.as_mut().expect("only the store's peer gets here")
    }

    pub(super) fn handle_store_request(
        &mut self,
        token: u64,
        transport: Transport,
        request: ToStore,
    ) -> Result<()> {
        let keeper = self.keeper.as_mut().ok_or_else(|| error!(Io, "it took this peer for a store"))?;
        request.check()?;
        let client = |op, index| Client { token, op, index };
        match request {
            ToStore::Reserve { .. } | ToStore::Pin { .. } if !transport.shares_memory() => {
                return Err(error!(Io, "it cannot map the store"));
            }
            ToStore::Reserve { op, wait, sizes } => {
                let deadline = deadline_after(wait);
                for (index, len) in sizes {
                    keeper.reserve(client(op, index), len, deadline, Waiter::Tenant(client(op, index)))?;
                }
            }
            ToStore::Pin { op, values } => {
                for (index, id) in values {
                    let id = keeper.successors.latest(id);
                    match keeper.store.acquire(id) {
                        true => keeper.store.load(id, Instant::now(), Waiter::Tenant(client(op, index))),
                        false => keeper.answer(client(op, index), Err(gone())),
                    }
                }
            }
            ToStore::Release { values } => {
                for id in values {
                    if keeper.take_use(token, id) {
                        keeper.store.release(id);
                    }
                }
            }
            ToStore::Cancel { op } => self.abandon_reservations(token, Some(op)),
            ToStore::Put { op, params, wait, writer, items } => {
                let (params, writer, deadline) = (Arc::new(params), Arc::new(writer), deadline_after(wait));
                for deposit in items {
                    self.receive(
                        Arrival {
                            client: client(op, deposit.index),
                            deposit,
                            params: Arc::clone(&params),
                            writer: writer.peer,
                        },
                        &writer,
                        deadline,
                    )?;
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, arrival: Arrival, writer: &Arc<Contact>, deadline: Option<Instant>) -> Result<()> {
        let (keeper, client, len_bytes) = (self.keeper(), arrival.client, arrival.spec().len_bytes());
        match arrival.deposit.source {
            PutSource::Inline(ref bytes) => {
                ensure!(bytes.len() as u64 == len_bytes, Io, "it sent the wrong number of bytes");
                match keeper.store.reserve_now(len_bytes) {
                    Some(Ok(id)) => {
                        keeper.view(id)?.copy_from(bytes)?;
                        self.list_value(id, &arrival);
                    }
                    Some(Err(error)) => keeper.answer(client, Err(error)),
                    None => keeper.answer(client, Ok(StoreAnswer::Deferred)),
                }
            }
            PutSource::Lent(offer) => keeper.reserve(
                client,
                len_bytes,
                deadline,
                Waiter::Lender(Box::new(arrival), Arc::clone(writer), offer),
            )?,
            PutSource::Filled { slot, kept } => {
                let owned =
                    keeper.tenants.get_mut(&client.token).is_some_and(|tenant| tenant.unfilled.remove(&slot));
                ensure!(owned, Io, "it committed a slot that it does not have");
                if kept {
                    keeper.store.share(slot);
                } else {
                    keeper.take_use(client.token, slot);
                }
                self.list_value(slot, &arrival);
            }
        }
        Ok(())
    }

    /// Announces a filled slot. The caller's use of it ends when the directory has answered.
    fn list_value(&mut self, id: OfferId, arrival: &Arrival) {
        let (Arrival { client, deposit, params, writer }, keeper) = (arrival, self.keeper());
        if let Err(error) =
            keeper.store.list(id, arrival.spec(), params.evictable, params.ttl.and_then(deadline_after))
        {
            keeper.store.release(id);
            return keeper.answer(*client, Err(error));
        }
        keeper.listing.insert(id, *client);
        // Only `unlist` takes such a value's memory, and the store need not know when it is read.
        if let Some(offer_table) = &keeper.offer_table
            && !(params.evictable || params.ttl.is_some() || keeper.spill.is_some())
        {
            keeper.view(id).iter().for_each(|view| offer_table.insert(id, view));
        }
        let listing = Listing {
            offer: id,
            key: deposit.key.clone(),
            version: params.version,
            footprint: deposit.footprint.clone(),
            flags: relisting::flags(deposit.shard),
            meta: params.meta.clone(),
            reason: match (params.copy_of, params.replace) {
                (Some(op), replace) => {
                    ListingReason::Copy(CopyOrigin { writer: *writer, op, index: deposit.index, replace })
                }
                (None, true) => ListingReason::Replacing,
                (None, false) => ListingReason::New,
            },
        };
        if self.setup.settings.joins {
            self.keeper().store.set_name(id, relisting::pack(&listing));
        }
        self.session.push(Request::Announce { listings: vec![listing] });
    }

    pub(super) fn handle_values_listed(&mut self, results: Vec<(OfferId, Result<()>)>) {
        let (keeper, mut expired) = (self.keeper(), Vec::new());
        for (id, result) in results {
            if keeper.relisting.remove(&id)
                && let Err(error) = &result
            {
                tracing::debug!(%error, "the restarted leader refused a value");
                keeper.unlist(id);
            }
            let Some(client) = keeper.listing.remove(&id) else { continue };
            if result.is_err() {
                keeper.unlist(id);
            }
            // It may have expired while it waited for the answer.
            expired.extend((result.is_ok() && !keeper.store.is_listed(id)).then_some(id));
            keeper.store.release(id);
            keeper.answer(client, result.map(|()| StoreAnswer::Stored));
        }
        expired.into_iter().for_each(|id| self.session.push(Request::Retract { offers: vec![id] }));
    }

    pub(super) fn hold_values(&mut self, values: &[OfferId], time: Duration) {
        let until = Instant::now() + time.min(HOLD_MAX);
        self.keeper.iter_mut().for_each(|keeper| values.iter().for_each(|&id| keeper.store.hold(id, until)));
    }

    /// The store has read a writer's offer, or failed to.
    pub(super) fn end_pull(&mut self, source: (PeerId, OfferId), result: Result<()>) {
        let keeper = self.keeper();
        let Some(intake) = keeper.pulling.get_mut(&source) else { return };
        intake.attempts += 1;
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
            && intake.attempts < ATTEMPTS_MAX
        {
            let (slot, writer, Client { op, index, .. }) =
                (intake.slot, Arc::clone(&intake.writer), intake.arrival.client);
            if let Ok(slot) = keeper.view(slot) {
                let piece = Piece::new(index, source.1, Selection::All, slot.layout().sg_list(), &slot);
                return drop(self.request(&writer, op, 1, vec![piece]));
            }
        }
        let Some(Intake { slot: id, arrival, .. }) = keeper.pulling.remove(&source) else { return };
        match result {
            Ok(()) => self.list_value(id, &arrival),
            Err(error) => {
                keeper.store.release(id);
                keeper.answer(arrival.client, Err(error.context("the store cannot read it")));
            }
        }
    }

    /// Does what the store has decided in this turn.
    pub(super) fn run_store(&mut self) {
        let Some(now) = self.keeper.as_ref().map(|_| Instant::now()) else { return };
        let mut pulls = BTreeMap::<(PeerId, OpId), (Arc<Contact>, Vec<Piece>)>::new();
        while let Some(action) = self.keeper().store.poll(now) {
            match &action {
                TableEvent::Reserved(Waiter::Tenant(client), _) => _ = self.keeper().in_line.remove(client),
                TableEvent::Reserved(Waiter::Lender(arrival, ..), _) => {
                    _ = self.keeper().in_line.remove(&arrival.client)
                }
                _ => {}
            }
            match action {
                // Until the store knows what this value has replaced, a delete of the key must find it.
                TableEvent::Unlisted(id) if self.keeper().listing.contains_key(&id) => {}
                TableEvent::Unlisted(id) => self.session.push(Request::Retract { offers: vec![id] }),
                TableEvent::Start(job) => self.start_job(job),
                TableEvent::Loaded(Waiter::Ask(token, read), id, result) => {
                    self.handle_loaded_for(token, read, id, result)
                }
                TableEvent::Loaded(Waiter::Tenant(client), id, result) => {
                    self.place(client, id, result, false)
                }
                TableEvent::Reserved(Waiter::Tenant(client), Ok(id)) => self.place(client, id, Ok(()), true),
                TableEvent::Reserved(Waiter::Tenant(client), Err(error)) => {
                    self.keeper().answer(client, Err(error))
                }
                TableEvent::Reserved(Waiter::Lender(arrival, ..), Err(error)) => {
                    self.keeper().answer(arrival.client, Err(error))
                }
                TableEvent::Reserved(Waiter::Lender(arrival, writer, offer), Ok(id)) => {
                    let (keeper, Client { op, index, .. }, source) =
                        (self.keeper(), arrival.client, (writer.peer, offer));
                    match keeper.view(id) {
                        // The slot's use keeps this memory for the read, until `end_pull`.
                        Ok(slot) if !keeper.pulling.contains_key(&source) => {
                            let intake =
                                Intake { slot: id, arrival, writer: Arc::clone(&writer), attempts: 0 };
                            keeper.pulling.insert(source, intake);
                            let piece =
                                Piece::new(index, offer, Selection::All, slot.layout().sg_list(), &slot);
                            pulls.entry((writer.peer, op)).or_insert((writer, Vec::new())).1.push(piece);
                        }
                        _ => keeper.store.release(id),
                    }
                }
                TableEvent::Reserved(Waiter::Ask(..), _) | TableEvent::Loaded(Waiter::Lender(..), ..) => {
                    unreachable!("they do not wait for that")
                }
            }
        }
        pulls.into_iter().for_each(|((_, op), (writer, pieces))| drop(self.request(&writer, op, 1, pieces)));

        while let Some(((token, op), answers)) = self.keeper().answers.pop_first() {
            let mut rest = answers.into_iter();
            while rest.len() > 0 {
                let answers = rest.by_ref().take(MESSAGE_ITEMS_MAX).collect();
                self.tell_reader(token, &ToReader::Store(FromStore::Answers { op, answers }));
            }
        }
        let usage = self.keeper().store.usage();
        if std::mem::replace(&mut self.keeper().reported, usage) != usage {
            self.session.push(Request::Usage(usage));
        }
    }

    /// Hands a use to a tenant, or ends it if that fails.
    fn place(&mut self, client: Client, id: OfferId, ready: Result<()>, unfilled: bool) {
        let admitted = ready.and_then(|()| self.admit_tenant(client.token));
        let keeper = self.keeper();
        let result = admitted.and_then(|()| {
            let (offset, _) = keeper.store.locate(id).ok_or_else(gone)?;
            let tenant = keeper.tenants.get_mut(&client.token).expect("just admitted");
            *tenant.uses.entry(id).or_default() += 1;
            tenant.unfilled.extend(unfilled.then_some(id));
            Ok(StoreAnswer::At { value: id, offset })
        });
        if result.is_err() {
            keeper.store.release(id);
        }
        keeper.answer(client, result);
    }

    fn admit_tenant(&mut self, token: u64) -> Result<()> {
        ensure!(self.inbound.contains_key(&token), PeerLost, "its link has closed");
        if self.keeper().tenants.contains_key(&token) {
            return Ok(());
        }
        let (lifeline, theirs) = socket::pair().map_err(|cause| Error::os("create a unix socket", cause))?;
        let lifeline_token = self.next_id();
        self.poller.add(&lifeline, lifeline_token, EventFlags::RDHUP)?;
        let keeper = self.keeper();
        keeper.lifelines.insert(lifeline_token, token);
        keeper
            .tenants
            .insert(token, Tenant { lifeline, uses: FxHashMap::default(), unfilled: FxHashSet::default() });
        let (memory, len_bytes) =
            (Arc::clone(&keeper.arena.segment().fd), keeper.arena.segment().mapping.len_bytes());
        [memory, Arc::new(theirs)].into_iter().for_each(|fd| self.link_from(token).port.link.queue_fd(fd));
        self.tell_reader(token, &ToReader::Store(FromStore::Arena { len_bytes }));
        Ok(())
    }

    /// If the token is that of a lifeline, which is ready only once it has closed, ends its tenant.
    pub(super) fn evict_tenant(&mut self, lifeline_token: u64) -> bool {
        let Some(token) = self.keeper.as_mut().and_then(|keeper| keeper.lifelines.remove(&lifeline_token))
        else {
            return false;
        };
        // Its last messages may commit some of its slots.
        self.drain_inbound(token);
        let Some(tenant) = self.keeper().tenants.remove(&token) else { return true };
        self.poller.remove(&tenant.lifeline);
        #[cfg(test)]
        if crate::testing::planted::Bug::KeepDeadTenant.is_planted() {
            return true;
        }
        let uses = tenant.uses.into_iter().flat_map(|(id, uses)| std::iter::repeat_n(id, uses as usize));
        uses.for_each(|id| self.keeper().store.release(id));
        true
    }

    /// Of one op of a link, or of all.
    pub(super) fn abandon_reservations(&mut self, token: u64, op: Option<OpId>) {
        let first = Client { token, op: op.unwrap_or(OpId(0)), index: 0 };
        let last = Client { token, op: op.unwrap_or(OpId(u64::MAX)), index: u32::MAX };
        let Keeper { in_line, store, .. } = self.keeper();
        in_line.extract_if(first..=last, |_, _| true).for_each(|(_, ticket)| store.abandon(ticket));
    }

    fn start_job(&mut self, job: TableJob) {
        let keeper = self.keeper();
        let (jobs, arena, spill) = (Arc::clone(&keeper.jobs), keeper.arena.clone(), keeper.spill.clone());
        let file = move || spill.clone().expect("a store without a spill file has no room on disk");
        match job {
            TableJob::Populate { start, needed, wanted } => {
                let up_to = move |end| arena.populate(start..end).map(|()| end);
                let work = move || up_to(wanted).or_else(|_| up_to(needed));
                self.offload(&jobs, work, |engine, result| engine.keeper().store.handle_populated(result));
            }
            TableJob::Spill(extents) => {
                // SAFETY: the store's extents lie in its arena.
                let write = move |(id, extent)| (id, unsafe { file().write(&arena, extent) });
                let work = move || extents.into_iter().map(write).collect();
                self.offload(&jobs, work, |engine, results| engine.keeper().store.handle_spilled(results));
            }
            TableJob::Load(id, extent, checksum) => {
                // SAFETY: likewise, and it has taken this memory for this job alone.
                let work = move || unsafe { file().read(&arena, extent, checksum) };
                self.offload(&jobs, work, move |engine, result| {
                    let result = result.inspect_err(|error| tracing::warn!(%error, "lost a spilled value"));
                    engine.keeper().store.handle_loaded(id, result);
                });
            }
        }
    }
}

impl Arrival {
    /// Of its own bytes, which for a shard are not the whole tensor.
    fn spec(&self) -> Spec {
        let footprint = &self.deposit.footprint;
        Spec { shape: footprint.region.extent.clone(), ..footprint.spec.clone() }
    }
}
