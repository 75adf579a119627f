//! The peer: a connected client that offers and reads tensors.
//!
//! This file is its public face, and checks arguments. Its state is in an engine, whose role is the `router`: that
//! hands events to `offers`, `fetches`, the store's client and the smaller parts.

mod borrows;
mod contact;
mod fetches;
mod insight;
mod offers;
mod options;
mod queries;
mod reservation;
mod reserved;
mod router;
mod storing;
mod support;

use std::any::Any;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;

use crate::engine::{Driver, Start, Stats};
use crate::error::{Result, ensure, error, shown_key};
use crate::id::{Key, PeerId};
use crate::layout::{Destinations, Device};
use crate::limits::SMALL_BYTES_MAX;
use crate::limits::{BATCH_KEYS_MAX, KEY_BYTES_MAX, check_version};
use crate::memory::device::{Accelerator, Vendor};
use crate::memory::{Tensor, View};
use crate::os::fork::ForkGuard;
use crate::os::thread::lock;
use crate::progress::{KeyReceipt, Op, Query, Receipt, Verb};
use crate::wire::directory::{Keys, NodeInfo, Request, Stat};
pub(crate) use fetches::Fetched;
use fetches::{AtOnce, Attempt, Destination, Fetch};
use options::ReadOptions;
pub use options::{DEFAULT_ADDRESS, FetchOptions, OfferOptions, PeerOptions};
pub use reservation::{Reservation, ReserveOptions};
pub(crate) use router::Router;
pub(crate) use support::Support;

pub(crate) type Views = SmallVec<[View; 1]>;
type Shared = crate::engine::Shared<Router>;

/// How far a verb has come for a caller that waits.
pub(crate) enum Started {
    Ended(Fetched),
    Running(Op),
}

/// A client of a node. All of its methods may be called from any thread.
///
/// Each `_async` verb fails only for the call as a whole, before any byte moves; keys then succeed
/// or fail on their own in the [`Op`]. The blocking twin returns the first failed key's error. A key
/// may repeat in a batch, but no two destinations may share a byte. Dropping the peer closes it.
#[derive(Debug)]
pub struct Peer {
    id: PeerId,
    contact: String,
    driver: ForkGuard<Driver<Router>>,
    /// Dropped once the peer has closed.
    companion: ForkGuard<Mutex<Option<Box<dyn Any + Send>>>>,
}

impl Peer {
    pub(crate) fn new(driver: Driver<Router>) -> Self {
        let (id, contact) =
            (driver.shared.connector.peer(), contact::to_text(&driver.shared.connector.contact));
        Self { id, contact, driver: ForkGuard::new(driver), companion: ForkGuard::new(Mutex::default()) }
    }

    /// Makes it the owner of something that it needs for as long as it is open.
    pub(crate) fn keeping(mut self, companion: impl Any + Send) -> Self {
        self.companion = ForkGuard::new(Mutex::new(Some(Box::new(companion))));
        self
    }

    /// Connects to a node, and starts listening for readers.
    pub fn connect(options: &PeerOptions) -> Result<Self> {
        Driver::start(options.settings()?, Start::Join, Router::new).map(Self::new)
    }

    fn shared(&self) -> Result<&Arc<Shared>> {
        self.driver.get().map(|driver| &driver.shared)
    }

    pub(crate) fn support(&self) -> Result<Support> {
        Ok(Support { shared: Arc::clone(self.shared()?) })
    }

    /// Its id, which is new at every `connect`.
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// Text that tells another peer how to reach this one, as its [`source`](FetchOptions::source). It holds no secret.
    pub fn contact(&self) -> &str {
        &self.contact
    }

    /// Revokes its offers, ends its ops and groups with `Closed`, and joins its threads. It may be repeated.
    pub fn close(&self) {
        if let Ok(driver) = self.driver.get() {
            driver.close();
        }
        let companion = self.companion.get().map(|companion| lock(companion).take());
        drop(companion);
    }

    /// Its counters.
    pub fn stats(&self) -> Result<Stats> {
        self.shared()?.with_engine(|engine| engine.stats())
    }

    /// Prepares the layers of a cache once, so that [`View::layer`] and [`View::blocks`] of the
    /// result cost nothing for each layer. Its shape is that of [`View::stack`]. For `rdma` it
    /// also pins them, until the last view of them is dropped.
    pub fn register(&self, layers: &[View]) -> Result<View> {
        let connector = self.shared()?.with_role(|_, cx| Arc::clone(&cx.connector))?;
        let view = View::stack(layers)?;
        connector.register(&view).map(|()| view)
    }

    /// Offers memory by reference until it is withdrawn. Leave it unchanged meanwhile.
    pub fn publish<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &OfferOptions,
    ) -> Result<()> {
        self.publish_async(batch, options)?.result().map(drop)
    }

    /// Starts [`publish`](Self::publish). A key ends when readers can find it.
    pub fn publish_async<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &OfferOptions,
    ) -> Result<Op> {
        self.offer(batch, None, options)
    }

    /// Offers memory for one hand-off. A key ends when its readers have read or skipped it, or after `ttl`.
    pub fn send<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        ttl: Duration,
        options: &OfferOptions,
    ) -> Result<Op> {
        self.offer(batch, Some(ttl), options)
    }

    fn offer<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        ttl: Option<Duration>,
        options: &OfferOptions,
    ) -> Result<Op> {
        options.check()?;
        let (keys, views) = checked_batch(batch, check_source)?;
        self.prepare_for(views.iter().map(View::device))?;
        let verb = if ttl.is_some() { Verb::Send } else { Verb::Publish };
        self.shared()?.start(verb, keys, |peer, cx, op, keys| {
            peer.offers.offer(cx, op, keys.into_iter().zip(views), ttl, options)
        })
    }

    /// Fills the views, waiting up to `options.wait` for offers that cover them.
    ///
    /// Each byte of a key that fails is its old one, an offered one, or zero. `NotFound` leaves them all as they were.
    pub fn fetch<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &FetchOptions,
    ) -> Result<Arc<Receipt>> {
        let (keys, views) = unzipped(batch);
        match self.fetch_for_waiter(&keys, views, options)? {
            Started::Ended(Fetched { versions, bytes, transport }) => {
                let landed = |(key, version)| KeyReceipt { version: Some(version), ..KeyReceipt::new(key) };
                let keys = owned(&keys).into_iter().zip(versions).map(landed).collect();
                Ok(Arc::new(Receipt { bytes, transports: vec![transport], keys, ..Receipt::default() }))
            }
            Started::Running(op) => op.result(),
        }
    }

    /// [`fetch_async`](Self::fetch_async) for a caller that is going to wait, and so may as well copy.
    pub(crate) fn fetch_for_waiter<K: AsRef<str>>(
        &self,
        keys: &[K],
        mut views: Views,
        options: &FetchOptions,
    ) -> Result<Started> {
        let options = options.check()?;
        self.check_destinations(keys, &mut views, &options)?;
        let source = options.source.as_ref().map(|source| source.peer);
        let (shared, at_once) =
            (self.shared()?, AtOnce { keys, views: &views, version: options.version, source });
        match if options.relay { Attempt::Missed { is_written: false } } else { at_once.fetch(shared)? } {
            Attempt::Landed(fetched) => Ok(Started::Ended(fetched)),
            Attempt::Unchecked(unchecked) => {
                let views = Destination::Views { views: views.clone(), is_written: true };
                let started = shared.start(Verb::Fetch, owned(keys), |peer, cx, op, keys| {
                    peer.fetches.start_checking(cx, op, Fetch::new(cx.now, keys, views, options), &unchecked)
                });
                started.map(Started::Running).inspect_err(|_| at_once.give_up(shared, &unchecked))
            }
            Attempt::Missed { is_written } => self
                .start_fetch(owned(keys), Destination::Views { views, is_written }, options)
                .map(Started::Running),
        }
    }

    /// Fetches one key if that takes no message and no wait, and returns its version.
    ///
    /// That is so for a whole key of up to 64 KiB in host memory, published or put on the leader's machine
    /// by a peer that this one has read before. `None` says nothing about the key, and leaves the view
    /// as it was.
    pub fn try_fetch(&self, key: &str, view: &View, version: Option<u64>) -> Result<Option<u64>> {
        check_key(0, key)?;
        check_version(version)?;
        if view.len_bytes() > SMALL_BYTES_MAX {
            return Ok(None);
        }
        check_destination(view).map_err(|error| error.for_key(key))?;
        AtOnce { keys: &[key], views: std::slice::from_ref(view), version, source: None }
            .try_fetch(self.shared()?)
    }

    /// Starts [`fetch`](Self::fetch).
    pub fn fetch_async<K: AsRef<str>>(
        &self,
        batch: impl IntoIterator<Item = (K, View)>,
        options: &FetchOptions,
    ) -> Result<Op> {
        let options = options.check()?;
        let (keys, mut views) = unzipped(batch);
        self.check_destinations(&keys, &mut views, &options)?;
        self.start_fetch(owned(&keys), Destination::Views { views, is_written: false }, options)
    }

    fn check_destinations(
        &self,
        keys: &[impl AsRef<str>],
        views: &mut [View],
        options: &ReadOptions,
    ) -> Result<()> {
        let (is_single, mut destinations) = (keys.len() == 1, Destinations::default());
        check_batch(keys, views, |view| {
            ensure!(
                !(options.relay && view.layout().footprint().open_ended),
                InvalidArgument,
                "a view with a source offset cannot relay; fetch a shard instead"
            );
            if !is_single {
                destinations.push(view.layout());
            }
            check_destination(view)
        })?;
        if let Some((first, second)) = destinations.find_overlap()? {
            let [one, other] = [first, second].map(|position| shown_key(keys[position].as_ref()));
            return Err(error!(
                InvalidArgument,
                "the destinations of {one} and {other}, at positions {first} and {second}, overlap"
            ));
        }
        self.prepare_for(views.iter().map(View::device))
    }

    /// Fetches whole tensors into new memory, on `options.device`.
    pub fn get<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        options: &FetchOptions,
    ) -> Result<Vec<Tensor>> {
        self.get_async(keys, options)?.tensors()
    }

    /// Starts [`get`](Self::get). The tensors are in [`KeyReceipt::tensor`].
    pub fn get_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        options: &FetchOptions,
    ) -> Result<Op> {
        let options = options.check()?;
        if !options.device.is_host() {
            Accelerator::open(options.device)?;
            self.prepare_for([options.device])?;
        }
        self.start_fetch(checked_keys(keys)?, Destination::Allocated, options)
    }

    /// Counts as a reader of a `send` without reading it, also if it arrives only within `options.wait`.
    ///
    /// It returns once the skip is on record, and does nothing on a key that this peer has just read.
    pub fn skip<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        options: &FetchOptions,
    ) -> Result<()> {
        self.skip_async(keys, options)?.result().map(drop)
    }

    /// Starts [`skip`](Self::skip).
    pub fn skip_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        options: &FetchOptions,
    ) -> Result<Op> {
        let options = options.check()?;
        ensure!(!options.relay, InvalidArgument, "a skip reads nothing, and so cannot relay");
        let verb = if options.source.is_some() { Verb::DirectSkip } else { Verb::Query(Query::Skip) };
        self.shared()?
            .start(verb, checked_keys(keys)?, |peer, cx, op, keys| peer.fetches.skip(cx, op, &keys, &options))
    }

    /// Ends this peer's offers of the keys, of one version or all. Readers in flight get `grace`.
    ///
    /// Afterwards the memory may be reused. A key that is not on offer is no error.
    pub fn withdraw<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
        grace: Duration,
    ) -> Result<()> {
        self.withdraw_async(keys, version, grace)?.result().map(drop)
    }

    /// Starts [`withdraw`](Self::withdraw).
    pub fn withdraw_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
        grace: Duration,
    ) -> Result<Op> {
        check_version(version)?;
        self.shared()?.start(Verb::Withdraw, checked_keys(keys)?, |peer, cx, op, keys| {
            peer.offers.withdraw(cx, op, &keys, version, grace)
        })
    }

    /// Removes the keys from every source, of one version or all. A missing key is no error.
    pub fn delete<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
    ) -> Result<()> {
        self.delete_async(keys, version)?.result().map(drop)
    }

    /// Starts [`delete`](Self::delete). A key ends when each source has confirmed or lost its lease.
    pub fn delete_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
    ) -> Result<Op> {
        self.query(Query::Delete, keys, version, Request::Delete)
    }

    /// For each key, whether the named version, or any, is on offer whole.
    ///
    /// Stored values that exist are not evicted for `hold`. Without a hold it is no use of them.
    pub fn exists<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
        hold: Duration,
    ) -> Result<Vec<bool>> {
        let receipt = self.exists_async(keys, version, hold)?.result()?;
        Ok(receipt.keys.iter().map(|key| key.version.is_some()).collect())
    }

    /// Starts [`exists`](Self::exists). A key exists if it has a [`KeyReceipt::version`].
    pub fn exists_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
        hold: Duration,
    ) -> Result<Op> {
        self.query(Query::Exists, keys, version, |keys| {
            if hold.is_zero() { Request::Exists(keys) } else { Request::Hold { keys, time: hold } }
        })
    }

    /// What the directory knows of each key; `None` for a missing one.
    pub fn stat<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
    ) -> Result<Vec<Option<Stat>>> {
        let receipt = self.stat_async(keys, version)?.result()?;
        Ok(receipt.keys.iter().map(|key| key.stat.as_deref().cloned()).collect())
    }

    /// Starts [`stat`](Self::stat). The answers are in [`KeyReceipt::stat`].
    pub fn stat_async<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
    ) -> Result<Op> {
        self.query(Query::Stat, keys, version, Request::Stat)
    }

    /// The keys that start with `prefix`, sorted. A long list is read in pages, and is no snapshot.
    pub fn list(&self, prefix: &str) -> Result<Vec<Stat>> {
        let receipt = self.list_async(prefix)?.result()?;
        Ok(Arc::unwrap_or_clone(receipt).listing)
    }

    /// Starts [`list`](Self::list). The answer is in [`Receipt::listing`].
    pub fn list_async(&self, prefix: &str) -> Result<Op> {
        ensure!(
            prefix.len() <= KEY_BYTES_MAX,
            LimitExceeded,
            "a prefix of {} bytes is over the limit of {KEY_BYTES_MAX}",
            prefix.len()
        );
        self.shared()?
            .start_keyless(Verb::Query(Query::List), |peer, cx, op| peer.queries.list(cx, op, prefix))
    }

    /// The live nodes of the cluster, the leader first.
    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        Ok(self.nodes_async()?.result()?.nodes.clone())
    }

    /// Starts [`nodes`](Self::nodes). The answer is in [`Receipt::nodes`].
    pub fn nodes_async(&self) -> Result<Op> {
        self.shared()?.nodes()
    }

    fn query<K: AsRef<str>>(
        &self,
        query: Query,
        keys: impl IntoIterator<Item = K>,
        version: Option<u64>,
        request: impl Fn(Keys) -> Request,
    ) -> Result<Op> {
        check_version(version)?;
        self.shared()?.start(Verb::Query(query), checked_keys(keys)?, |_, cx, op, keys| {
            queries::ask(cx, op, &keys, version, request)
        })
    }

    /// Loads collective libraries ahead of the engine's lock. `connect` has loaded any that needs naming.
    fn prepare_for(&self, devices: impl IntoIterator<Item = Device>) -> Result<()> {
        let is_due = |&device: &Device| Vendor::of(device).is_some_and(|of| !of.collectives.needs_naming());
        for device in devices.into_iter().filter(is_due).collect::<std::collections::BTreeSet<_>>() {
            self.support()?.prepare_for(device);
        }
        Ok(())
    }

    fn start_fetch(&self, keys: Vec<Key>, destination: Destination, options: ReadOptions) -> Result<Op> {
        self.shared()?.start(Verb::Fetch, keys, |peer, cx, op, keys| {
            peer.fetches.start(cx, &mut peer.offers, op, Fetch::new(cx.now, keys, destination, options))
        })
    }
}

fn check_source(view: &View) -> Result<()> {
    let footprint = view.layout().footprint();
    ensure!(!footprint.open_ended, InvalidArgument, "a source offset is for fetching; use a shard instead");
    Ok(())
}

fn check_destination(view: &View) -> Result<()> {
    ensure!(view.is_writable(), InvalidArgument, "the destination is read-only");
    view.layout().ensure_disjoint()
}

fn checked_key(index: usize, key: &str) -> Result<Key> {
    check_key(index, key).map(|()| key.into())
}

fn check_key(index: usize, key: &str) -> Result<()> {
    if index >= BATCH_KEYS_MAX {
        return Err(error!(LimitExceeded, "the batch has more than the limit of {BATCH_KEYS_MAX} keys"));
    }
    ensure!(!key.is_empty(), InvalidArgument, "the key at position {index} is empty");
    if key.len() > KEY_BYTES_MAX {
        return Err(error!(LimitExceeded, "its {} bytes are over the limit of {KEY_BYTES_MAX}", key.len())
            .for_key(key));
    }
    // Unlike a search, this is vectorised.
    if key.bytes().fold(u8::MAX, u8::min) == 0 {
        return Err(error!(InvalidArgument, "it contains a NUL character").for_key(key));
    }
    Ok(())
}

fn checked_keys<K: AsRef<str>>(keys: impl IntoIterator<Item = K>) -> Result<Vec<Key>> {
    keys.into_iter().enumerate().map(|(index, key)| checked_key(index, key.as_ref())).collect()
}

fn checked_batch<K: AsRef<str>>(
    batch: impl IntoIterator<Item = (K, View)>,
    check: impl FnMut(&View) -> Result<()>,
) -> Result<(Vec<Key>, Vec<View>)> {
    let (keys, mut views) = unzipped(batch);
    check_batch(&keys, &mut views, check).map(|()| (owned(&keys), views.into_vec()))
}

/// It stops at the first key over the limit.
fn unzipped<K>(batch: impl IntoIterator<Item = (K, View)>) -> (SmallVec<[K; 1]>, Views) {
    batch.into_iter().take(BATCH_KEYS_MAX + 1).unzip()
}

fn owned(keys: &[impl AsRef<str>]) -> Vec<Key> {
    keys.iter().map(|key| key.as_ref().into()).collect()
}

fn check_batch(
    keys: &[impl AsRef<str>],
    views: &mut [View],
    mut check: impl FnMut(&View) -> Result<()>,
) -> Result<()> {
    for (index, (key, view)) in keys.iter().map(AsRef::as_ref).zip(&*views).enumerate() {
        check_key(index, key)?;
        check(view).map_err(|error| error.for_key(key))?;
    }
    View::order_by_default(views)
}
