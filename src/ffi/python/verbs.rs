//! The verbs of a peer, each as one call from Python.
//!
//! Each takes the `Peer`, an `Op` and `partial`, and then its own arguments. It starts the verb and gives it to the
//! `Op`, or if that is None, waits for the end and returns the result.

use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::{Access, Batch, Lasts};
use super::cpython::{Object, PyResult, name};
use super::params::{Objects, Package, give, object_of};
use super::results::SLICE;
use crate::ffi::handle::{tw_op, tw_peer};
use crate::ffi::op::OpEntry;
use crate::ffi::store::put_options;
use crate::peer::{Started, Views};
use crate::{FetchOptions, OfferOptions, Op, Peer, PutOptions, Receipt, Result, View};

type Keys<'a> = SmallVec<[&'a str; 1]>;
type Pairs<'a> = SmallVec<[(&'a str, View); 1]>;
type Decode<'a> = fn(&Package<'a>, &Receipt, &[Object], &Object) -> PyResult<Object>;

/// What follows from a verb's kind.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    /// Dropping its `Op` cancels it.
    Reads,
    /// It goes on without its `Op`, and its end may let go of memory.
    Frees,
    Asks,
}

pub(super) struct Call<'a> {
    package: Package<'a>,
    peer: Arc<Peer>,
    op: Option<&'a Object>,
    partial: &'a Object,
    decode: Decode<'a>,
}

impl<'a> Call<'a> {
    pub fn new(package: Package<'a>, [peer, op, partial]: &'a [Object; 3]) -> PyResult<Self> {
        let op = (!op.is_none()).then_some(op);
        Ok(Self { package, peer: object_of::<tw_peer>(peer)?, op, partial, decode: Package::receipt })
    }

    fn run(
        &self,
        batch: Batch,
        effect: Effect,
        start: impl FnOnce(&Peer, Keys<'_>, Views) -> Result<Op> + Send,
    ) -> PyResult<Object> {
        let Some(handle) = self.op else {
            return self.run_and_wait(batch, effect, |peer, keys, views| {
                start(peer, keys, views).map(Started::Running)
            });
        };
        let (Self { package, peer, .. }, Batch { keys, views, owners, destinations, .. }) = (self, batch);
        let names = keys.iter().map(|key| package.key(key)).collect::<PyResult<_>>()?;
        package.call(name!(c"prepare"), &[])?;
        handle.set(name!(c"keys"), &handle.tuple(keys.iter().cloned())?)?;
        owners.map_or(Ok(()), |owners| handle.set(name!(c"_owners"), &owners))?;
        destinations.map_or(Ok(()), |destinations| handle.set(name!(c"_destinations"), &destinations))?;
        let entry = OpEntry::new(package.0.without_gil(|| start(peer, names, views))?);
        if effect != Effect::Reads {
            entry.detach();
        }
        give::<tw_op>(handle, Arc::new(entry)).map(|()| handle.none())
    }

    fn run_and_wait(
        &self,
        Batch { keys, views, owners: _owners, destinations, lent: _lent }: Batch,
        effect: Effect,
        start: impl FnOnce(&Peer, Keys<'_>, Views) -> Result<Started> + Send,
    ) -> PyResult<Object> {
        let Self { package, peer, .. } = self;
        let names = keys.iter().map(|key| package.key(key)).collect::<PyResult<_>>()?;
        package.call(name!(c"prepare"), &[])?;
        let begin = || {
            start(peer, names, views).inspect(|started| {
                if let Started::Running(op) = started {
                    op.wait(SLICE);
                }
            })
        };
        let started = package.0.without_gil(begin)?;
        let waited = if let Started::Running(op) = &started { package.wait(op) } else { Ok(()) };
        if let Some(destinations) = destinations {
            destinations.get(name!(c"mark"))?.call(&[])?;
        }
        if effect == Effect::Frees {
            self.package.call(name!(c"release_now"), &[])?;
        }
        match waited.map(|()| started)? {
            Started::Ended(fetched) => package.fetched(fetched, &keys),
            Started::Running(op) => (self.decode)(package, &op.receipt(), &keys, self.partial),
        }
    }

    fn run_batch(
        &self,
        batch: Batch,
        effect: Effect,
        start: impl FnOnce(&Peer, Pairs<'_>) -> Result<Op> + Send,
    ) -> PyResult<Object> {
        self.run(batch, effect, |peer, keys, views| start(peer, keys.into_iter().zip(views).collect()))
    }

    fn run_keys(
        &self,
        keys: &Object,
        effect: Effect,
        start: impl FnOnce(&Peer, Keys<'_>) -> Result<Op> + Send,
    ) -> PyResult<Object> {
        let keys: Objects = self.package.keys(keys)?;
        self.run(Batch { keys, ..Batch::default() }, effect, |peer, keys, _| start(peer, keys))
    }

    fn offer_options(&self, [version, replica, meta, listed]: [&Object; 4]) -> PyResult<OfferOptions> {
        let (version, meta) = (self.package.version(version)?, self.package.meta(meta)?);
        Ok(OfferOptions { version, replica: replica.is_true()?, meta, listed: listed.is_true()? })
    }

    fn fetch_options(&self, [wait, version, readers, relay, source]: [&Object; 5]) -> PyResult<FetchOptions> {
        Ok(FetchOptions {
            readers: self.package.integer(readers, c"readers", 1, u32::MAX.into())? as u32,
            version: self.package.optional_version(version)?,
            wait: self.package.seconds(wait, c"wait")?,
            relay: relay.is_true()?,
            source: self.package.optional_text(source, c"source")?,
            ..FetchOptions::default()
        })
    }

    /// `params` are a version, a wait in nanoseconds and a `tw_put_options`.
    fn put_options(&self, params: &Object) -> PyResult<PutOptions> {
        let [version, wait_ns] = [params.at(0)?, params.at(1)?].map(|number| number.as_u64().unwrap_or(0));
        let options = params.at(2)?.buffer()?;
        // SAFETY: the package has made the struct by the header's rules, and it holds its strings.
        Ok(unsafe { put_options(version, wait_ns as i64, options.0.data.cast()) }?)
    }

    fn offered(&self, batch: &Object, stream: &Object) -> PyResult<Batch> {
        self.package.views(batch, stream, Access { fills: false, lasts: Lasts::Beyond })
    }

    pub fn publish(self, [batch, stream, version, replica, meta, listed]: &[Object; 6]) -> PyResult<Object> {
        let options = self.offer_options([version, replica, meta, listed])?;
        self.run_batch(self.offered(batch, stream)?, Effect::Frees, |peer, batch| {
            peer.publish_async(batch, &options)
        })
    }

    pub fn send(
        self,
        [batch, stream, version, replica, meta, listed, ttl]: &[Object; 7],
    ) -> PyResult<Object> {
        let (ttl, options) =
            (self.package.seconds(ttl, c"ttl")?, self.offer_options([version, replica, meta, listed])?);
        self.run_batch(self.offered(batch, stream)?, Effect::Frees, |peer, batch| {
            peer.send(batch, ttl, &options)
        })
    }

    pub fn fetch(
        self,
        [batch, stream, wait, version, readers, relay, source]: &[Object; 7],
    ) -> PyResult<Object> {
        let options = self.fetch_options([wait, version, readers, relay, source])?;
        let lasts = match (options.relay, self.op) {
            (true, _) => Lasts::Beyond,
            (false, Some(_)) => Lasts::Op,
            (false, None) => Lasts::Call,
        };
        let batch = self.package.views(batch, stream, Access { fills: true, lasts })?;
        if self.op.is_some() {
            return self.run_batch(batch, Effect::Reads, |peer, batch| peer.fetch_async(batch, &options));
        }
        self.run_and_wait(batch, Effect::Reads, |peer, keys, views| {
            peer.fetch_for_waiter(&keys, views, &options)
        })
    }

    pub fn put(self, [batch, stream, params]: &[Object; 3]) -> PyResult<Object> {
        let options = self.put_options(params)?;
        // A call that waits keeps the tensors alive itself, which is cheaper.
        let (lasts, effect) =
            if self.op.is_some() { (Lasts::Beyond, Effect::Frees) } else { (Lasts::Call, Effect::Reads) };
        let batch = self.package.views(batch, stream, Access { fills: false, lasts })?;
        self.run_batch(batch, effect, |peer, batch| peer.put_async(batch, &options))
    }

    pub fn commit(self, [batch, params]: &[Object; 2]) -> PyResult<Object> {
        let (options, batch) = (self.put_options(params)?, self.offered(batch, &batch.none())?);
        self.run_batch(batch, Effect::Asks, |peer, batch| peer.commit_async(batch, &options))
    }

    pub fn get(
        self,
        [keys, wait, version, readers, relay, source, device]: &[Object; 7],
    ) -> PyResult<Object> {
        let device = self.package.optional_text(device, c"device")?.unwrap_or_default().parse()?;
        let options = self.fetch_options([wait, version, readers, relay, source])?.device(device);
        self.run_keys(keys, Effect::Reads, |peer, keys| peer.get_async(keys, &options))
    }

    pub fn pin(self, [keys, wait, version]: &[Object; 3]) -> PyResult<Object> {
        let options = self.fetch_options([wait, version, &keys.int(1)?, &keys.none(), &keys.none()])?;
        self.run_keys(keys, Effect::Reads, |peer, keys| peer.pin_async(keys, &options))
    }

    pub fn skip(self, [keys, wait, version, readers, source]: &[Object; 5]) -> PyResult<Object> {
        let options = self.fetch_options([wait, version, readers, &keys.none(), source])?;
        self.run_keys(keys, Effect::Asks, |peer, keys| peer.skip_async(keys, &options))
    }

    pub fn withdraw(self, [keys, version, grace]: &[Object; 3]) -> PyResult<Object> {
        let (version, grace) =
            (self.package.optional_version(version)?, self.package.seconds(grace, c"grace")?);
        self.run_keys(keys, Effect::Frees, |peer, keys| peer.withdraw_async(keys, version, grace))
    }

    pub fn delete(self, [keys, version]: &[Object; 2]) -> PyResult<Object> {
        let version = self.package.optional_version(version)?;
        self.run_keys(keys, Effect::Frees, |peer, keys| peer.delete_async(keys, version))
    }

    pub fn exists(mut self, [keys, version, hold]: &[Object; 3]) -> PyResult<Object> {
        let (version, hold) = (self.package.optional_version(version)?, self.package.seconds(hold, c"hold")?);
        self.decode = Package::existence;
        self.run_keys(keys, Effect::Asks, |peer, keys| peer.exists_async(keys, version, hold))
    }

    pub fn stat(self, [keys, version]: &[Object; 2]) -> PyResult<Object> {
        let version = self.package.optional_version(version)?;
        self.run_keys(keys, Effect::Asks, |peer, keys| peer.stat_async(keys, version))
    }
}
