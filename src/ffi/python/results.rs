//! Waits for an op on behalf of Python, and makes what its verb returns or raises.

use std::time::Duration;

use super::cpython::{Object, PyResult, Raised, name};
use super::holds;
use super::params::{Objects, Package};
use crate::ffi::guard::Failure;
use crate::peer::Fetched;
use crate::{Op, Receipt, Transport};

/// Python runs signal handlers only on a thread that has the GIL, so no wait is longer than this.
pub(super) const SLICE: Duration = Duration::from_millis(100);

impl Package<'_> {
    /// Returns only once the op has ended. What a signal handler raises cancels it.
    pub fn wait(&self, op: &Op) -> PyResult<()> {
        let mut interruption = Ok(());
        while !op.is_done() {
            if let Err(raised) = interruption.and_then(|()| self.0.check_signals()) {
                self.0.without_gil(|| {
                    op.cancel();
                    op.wait(crate::FOREVER)
                });
                return Err(raised);
            }
            holds::release(self.0);
            let has_ended = self.0.without_gil(|| op.wait(SLICE));
            // Only Python code takes an exception that another thread has sent to this one.
            interruption = if has_ended { Ok(()) } else { self.call(name!(c"prepare"), &[]).map(drop) };
        }
        interruption
    }

    pub fn exception(&self, failure: &Failure) -> PyResult<Object> {
        let (status, message) = failure.parts();
        self.call(name!(c"error_of"), &[&self.0.int(status as u64)?, &self.0.bytes(message.to_bytes())?])
    }

    /// The error of each key that has failed, which is raised unless `partial`. A repeated key has its first.
    fn failures(&self, receipt: &Receipt, keys: &[Object], partial: &Object) -> PyResult<Object> {
        let failures = self.0.dict()?;
        let Some(error) = &receipt.error else { return Ok(failures) };
        for (key, error) in
            keys.iter().zip(&receipt.keys).filter_map(|(key, ended)| Some((key, ended.error.as_ref()?)))
        {
            if failures.item(key).is_err() {
                failures.set_item(key, &self.exception(&error.into())?)?;
            }
        }
        match (failures.is_true()?, partial.is_true()?) {
            (false, _) => Err(Failure::from(error).into()),
            (true, false) => Err(Raised::of(self.call(name!(c"batch_error"), &[&failures])?)),
            (true, true) => Ok(failures),
        }
    }

    pub fn receipt(&self, receipt: &Receipt, keys: &[Object], partial: &Object) -> PyResult<Object> {
        let failures = self.failures(receipt, keys, partial)?;
        let versions = keys.iter().zip(&receipt.keys).filter_map(|(key, ended)| Some((key, ended.version?)));
        let versions = versions.filter(|(key, _)| receipt.error.is_none() || failures.item(key).is_err());
        self.new_receipt(receipt.bytes, &receipt.transports, versions, &failures)
    }

    pub fn fetched(
        &self,
        Fetched { versions, bytes, transport }: Fetched,
        keys: &[Object],
    ) -> PyResult<Object> {
        self.new_receipt(bytes, &[transport], keys.iter().zip(versions), &self.0.dict()?)
    }

    fn new_receipt<'k>(
        &self,
        bytes: u64,
        transports: &[Transport],
        mut landed: impl Iterator<Item = (&'k Object, u64)>,
        failures: &Object,
    ) -> PyResult<Object> {
        let (names, versions) = (self.0.get(name!(c"transports"))?, self.0.dict()?);
        landed.try_for_each(|(key, version)| versions.set_item(key, &self.0.int(version)?))?;
        let transports = transports.iter().map(|&transport| names.at(transport as usize));
        let transports = self.0.list(transports.collect::<PyResult<Objects>>()?.into_iter())?;
        // SAFETY: it is a dataclass of the package.
        let result = unsafe { self.0.get(name!(c"Receipt"))?.allocate() }?;
        result.set(name!(c"bytes"), &self.0.int(bytes)?)?;
        result.set(name!(c"transports"), &transports)?;
        result.set(name!(c"versions"), &versions)?;
        result.set(name!(c"failures"), failures)?;
        Ok(result)
    }

    /// For each key, whether it was found.
    pub fn existence(&self, receipt: &Receipt, keys: &[Object], partial: &Object) -> PyResult<Object> {
        self.failures(receipt, keys, partial)?;
        let truths = [self.0.bool(false)?, self.0.bool(true)?];
        self.0.list(receipt.keys.iter().map(|key| truths[usize::from(key.version.is_some())].clone()))
    }
}
