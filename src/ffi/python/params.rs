//! The plain arguments of a call from Python.
//!
//! Built-in values in range are read here. Any other goes to the package, which converts it or says what is wrong.

use std::ffi::CStr;
use std::time::Duration;

use smallvec::SmallVec;

use super::cpython::{Builtin, Name, Object, PyResult, name};
use crate::ffi::args;
use crate::ffi::guard::Failure;
use crate::ffi::handle::Handle;
use crate::limits::VERSION_MAX;

pub(super) type Objects = SmallVec<[Object; 1]>;

/// The functions and classes that the package has given the library: see `_hooks.py`.
pub(super) struct Package<'a>(pub &'a Object);

/// The id in a `ctypes.c_uint64`.
pub(super) fn handle_in<H: Handle>(word: &Object) -> PyResult<H> {
    Ok(H::from_id(word.get(name!(c"value"))?.as_u64().unwrap_or(0)))
}

/// What a `Handle` of the package stands for.
pub(super) fn object_of<H: Handle>(handle: &Object) -> PyResult<H::Object> {
    Ok(handle_in::<H>(&handle.get(name!(c"_id"))?)?.get()?)
}

/// Makes a `Handle` of the package the owner of a new one.
pub(super) fn give<H: Handle>(handle: &Object, object: H::Object) -> PyResult<()> {
    let (word, new) = (handle.get(name!(c"_id"))?, H::insert(object)?);
    word.int(new.id()).and_then(|id| word.set(name!(c"value"), &id)).inspect_err(|_| _ = new.remove())
}

fn converted<T>(value: Option<T>) -> PyResult<T> {
    Ok(value.ok_or_else(|| Failure::invalid("the package and the library are of different releases"))?)
}

impl Package<'_> {
    pub fn call(&self, function: &Name, arguments: &[&Object]) -> PyResult<Object> {
        self.0.get(function)?.call(arguments)
    }

    pub fn integer(&self, value: &Object, name: &CStr, low: u64, high: u64) -> PyResult<u64> {
        if let Some(number) = value.as_u64().filter(|number| (low..=high).contains(number)) {
            return Ok(number);
        }
        let bounds = [value, &value.str(name)?, &value.int(low)?, &value.int(high)?];
        converted(self.call(name!(c"integer"), &bounds)?.as_u64())
    }

    pub fn version(&self, value: &Object) -> PyResult<u64> {
        self.integer(value, c"version", 0, VERSION_MAX)
    }

    pub fn optional_version(&self, value: &Object) -> PyResult<Option<u64>> {
        (!value.is_none()).then(|| self.version(value)).transpose()
    }

    pub fn seconds(&self, value: &Object, name: &CStr) -> PyResult<Duration> {
        let seconds = value.as_f64().or_else(|| value.as_u64().map(|seconds| seconds as f64));
        if let Some(seconds) = seconds.filter(|seconds| (0.0..1e9).contains(seconds)) {
            return Ok(Duration::from_nanos((seconds * 1e9).round() as u64));
        }
        if value.is_none() {
            return Ok(crate::FOREVER);
        }
        let time_ns = converted(self.call(name!(c"nanoseconds"), &[value, &value.str(name)?])?.as_u64())?;
        Ok(args::duration(time_ns as i64, "a time")?)
    }

    pub fn meta(&self, value: &Object) -> PyResult<Vec<u8>> {
        match value.is_exactly(Builtin::Bytes) {
            true if !value.is_true()? => Ok(Vec::new()),
            true => converted(value.buffer()?.to_vec()),
            false => converted(self.call(name!(c"meta"), &[value])?.buffer()?.to_vec()),
        }
    }

    pub fn optional_text(&self, value: &Object, name: &CStr) -> PyResult<Option<String>> {
        if value.is_none() {
            return Ok(None);
        }
        match value.as_str() {
            Some(text) => Ok(Some(text.to_owned())),
            None => self.call(name!(c"text"), &[value, &value.str(name)?]).and_then(|_| converted(None)),
        }
    }

    pub fn key<'k>(&self, key: &'k Object) -> PyResult<&'k str> {
        match key.as_str().filter(|text| !text.contains('\0')) {
            Some(text) => Ok(text),
            None => self.call(name!(c"refuse_key"), &[key]).and_then(|_| converted(None)),
        }
    }

    pub fn keys(&self, keys: &Object) -> PyResult<Objects> {
        match keys.is_exactly(Builtin::List) || keys.is_exactly(Builtin::Tuple) {
            true => keys.entries(),
            false => self.call(name!(c"strings"), &[keys])?.entries(),
        }
    }

    /// The keys and the values.
    pub fn batch(&self, batch: &Object) -> PyResult<(Objects, Objects)> {
        if batch.is_exactly(Builtin::Dict) {
            return Ok(batch.pairs().unzip());
        }
        let both = self.call(name!(c"batch"), &[batch])?;
        Ok((both.at(0)?.entries()?, both.at(1)?.entries()?))
    }

    /// Block ids.
    pub fn ids(&self, ids: &Object) -> PyResult<Vec<i64>> {
        let in_place = |ids: &Object| {
            let buffer =
                ids.buffer().ok().filter(|buffer| buffer.shape().len() == 1 && buffer.0.item_bytes == 8)?;
            let bytes = matches!(buffer.format(), b"q" | b"l").then(|| buffer.to_vec())??;
            Some(bytes.as_chunks().0.iter().map(|&id| i64::from_ne_bytes(id)).collect())
        };
        let plain = if ids.is_exactly(Builtin::List) {
            ids.entries::<Vec<_>>()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
        } else {
            self.source_of(ids)?.is_buffer().then(|| in_place(ids)).flatten()
        };
        match plain {
            Some(ids) => Ok(ids),
            None => converted(in_place(&self.call(name!(c"ids"), &[ids])?)),
        }
    }

    pub fn source_of(&self, value: &Object) -> PyResult<Source> {
        Ok(match self.0.get(name!(c"sources"))?.item(&value.kind())?.as_u64() {
            Some(1) => Source::Buffer,
            Some(2) => Source::Array,
            Some(3) => Source::View,
            Some(4) => Source::Capsule,
            Some(5) => Source::Tensor,
            _ => Source::Other,
        })
    }
}

/// How the memory of an object is found, by its class.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Other,
    /// `bytes`, `bytearray` or `memoryview`.
    Buffer,
    /// NumPy's, whose `base` may be a tensor.
    Array,
    View,
    Capsule,
    /// PyTorch's, or something that may lie over one.
    Tensor,
}

impl Source {
    fn is_buffer(self) -> bool {
        matches!(self, Self::Buffer | Self::Array)
    }
}
