//! Checked reads of C arguments and checked writes of outputs.
//!
//! NULL, misalignment and counts past a limit are errors. Whether any other pointer is valid cannot
//! be checked: that is the safety condition of each `unsafe` function here, for as long as its
//! result is used.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::str::FromStr;
use std::time::Duration;
use std::{ptr, slice};

use super::guard::{Failure, Outcome, ensure};
use super::status::{TW_BATCH_KEYS_MAX, TW_DIMS_MAX, TW_FOREVER, TW_NEWEST};
use crate::{Error, cache};

/// A larger `struct_size` is taken for an uninitialised one.
const STRUCT_BYTES_MAX: usize = 1024;
/// How far ahead keys are prefetched, and how much of each: a 64-byte key and its terminator.
const KEYS_AHEAD: usize = 8;
const KEY_BYTES_AHEAD: u64 = 65;

fn check_pointer<T>(pointer: *const T, name: &str) -> Outcome {
    ensure!(!pointer.is_null(), TW_INVALID_ARGUMENT, "{name} is NULL");
    ensure!(pointer.is_aligned(), TW_INVALID_ARGUMENT, "{name} is misaligned");
    Ok(())
}

pub(super) fn check_count(count: usize, max: usize, name: &str) -> Outcome {
    ensure!(count <= max, TW_LIMIT_EXCEEDED, "{name} has {count} entries; the limit is {max}");
    Ok(())
}

pub(super) unsafe fn reference<'a, T>(pointer: *const T, name: &str) -> Outcome<&'a T> {
    check_pointer(pointer, name)?;
    // SAFETY: aligned and not NULL by the check; the caller vouches for the rest.
    Ok(unsafe { &*pointer })
}

pub(super) unsafe fn array<'a, T>(first: *const T, count: usize, max: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_count(count, max.min(isize::MAX as usize / size_of::<T>()), name)?;
    check_pointer(first, name)?;
    // SAFETY: aligned, not NULL and of a possible size by the checks; the caller vouches for the
    // rest.
    Ok(unsafe { slice::from_raw_parts(first, count) })
}

pub(super) unsafe fn optional_array<'a, T>(
    first: *const T,
    count: usize,
    max: usize,
    name: &str,
) -> Outcome<Option<&'a [T]>> {
    // SAFETY: the caller vouches for the pointer.
    (!first.is_null()).then(|| unsafe { array(first, count, max, name) }).transpose()
}

pub(super) unsafe fn text<'a>(first: *const c_char, name: &str) -> Outcome<&'a str> {
    check_pointer(first, name)?;
    // SAFETY: not NULL by the check; the caller vouches for the terminator.
    let text = unsafe { CStr::from_ptr(first) };
    // For the length of a key, this test takes a fraction of the time of the full one.
    if text.to_bytes().is_ascii() {
        // SAFETY: ASCII is UTF-8.
        return Ok(unsafe { str::from_utf8_unchecked(text.to_bytes()) });
    }
    text.to_str().map_err(|cause| Failure::invalid(format_args!("{name} is not UTF-8: {cause}")))
}

pub(super) unsafe fn optional_text(first: *const c_char, name: &str) -> Outcome<Option<String>> {
    // SAFETY: the caller vouches for the pointer.
    (!first.is_null()).then(|| unsafe { text(first, name) }.map(str::to_owned)).transpose()
}

/// Parses a selector, labels or resources; none for NULL.
pub(super) unsafe fn parsed<T: FromStr<Err = Error> + Default>(
    text: *const c_char,
    name: &str,
) -> Outcome<T> {
    // SAFETY: the caller vouches for the pointer.
    let Some(text) = unsafe { optional_text(text, name) }? else { return Ok(T::default()) };
    Ok(text.parse().map_err(|error: Error| error.context(name))?)
}

pub(super) unsafe fn keys<'a>(first: *const *const c_char, count: usize) -> Outcome<Vec<&'a str>> {
    // SAFETY: the caller vouches for the array and for each string in it.
    unsafe {
        let keys = array(first, count, TW_BATCH_KEYS_MAX, "keys")?;
        each(keys, "keys", |index, &key| {
            // A caller's keys lie anywhere, and measuring one waits for its memory.
            if let Some(later) = keys.get(index + KEYS_AHEAD) {
                cache::prefetch(later.addr() as u64, KEY_BYTES_AHEAD);
            }
            text(key, "the key")
        })
    }
}

/// Converts every entry of the array `name`, and blames the first that fails.
pub(super) fn each<T, U>(
    entries: &[T],
    name: &str,
    mut convert: impl FnMut(usize, &T) -> Outcome<U>,
) -> Outcome<Vec<U>> {
    let mut converted = Vec::with_capacity(entries.len());
    for (index, entry) in entries.iter().enumerate() {
        converted.push(convert(index, entry).map_err(|failure| failure.in_entry(name, index))?);
    }
    Ok(converted)
}

/// A shape or an origin, which C spells with DLPack's signed integers.
pub(super) unsafe fn extents<'a>(first: *const i64, ndim: usize, name: &str) -> Outcome<&'a [u64]> {
    // SAFETY: the caller vouches for the array, and `u64` has the layout of `i64`.
    let extents = unsafe { array(first.cast::<u64>(), ndim, TW_DIMS_MAX, name) }?;
    for (axis, extent) in extents.iter().map(|extent| extent.cast_signed()).enumerate() {
        ensure!(extent >= 0, TW_INVALID_ARGUMENT, "{name}[{axis}] is negative: {extent}");
    }
    Ok(extents)
}

pub(super) fn duration(time_ns: i64, name: &str) -> Outcome<Duration> {
    ensure!(time_ns >= 0, TW_INVALID_ARGUMENT, "{name} is negative: {time_ns}; pass TW_FOREVER for no limit");
    Ok(if time_ns == TW_FOREVER { crate::FOREVER } else { Duration::from_nanos(time_ns as u64) })
}

/// A time in an option struct, where zero asks for the default.
pub(super) fn optional_duration(time_ns: i64, name: &str) -> Outcome<Option<Duration>> {
    (time_ns != 0).then(|| duration(time_ns, name)).transpose()
}

/// `None` for `TW_NEWEST`, which equals `TW_ALL_VERSIONS`.
pub(super) fn version(version: u64) -> Option<u64> {
    (version != TW_NEWEST).then_some(version)
}

/// A struct that grows at its end from release to release.
///
/// # Safety
/// It is `repr(C)`, starts with `struct_size: usize`, has no padding, and any bytes are a value of
/// it.
pub(super) unsafe trait Growable: Copy {}

unsafe fn struct_size<T: Growable>(pointer: *const T, name: &str) -> Outcome<usize> {
    // SAFETY: `Growable` puts the size first; the caller vouches for the pointer.
    let size = *unsafe { reference(pointer.cast::<usize>(), name) }?;
    let is_sane = size != 0 && size <= STRUCT_BYTES_MAX && size.is_multiple_of(size_of::<usize>());
    ensure!(is_sane, TW_INVALID_ARGUMENT, "{name}->struct_size is {size}; set it to the sizeof the struct");
    Ok(size)
}

/// The caller's options, with zeros for NULL and for the fields that its header did not have.
pub(super) unsafe fn options<T: Growable>(pointer: *const T) -> Outcome<T> {
    let mut options = MaybeUninit::<T>::zeroed();
    if !pointer.is_null() {
        // SAFETY: the caller vouches for the `struct_size` bytes at the pointer.
        let bytes = unsafe { slice::from_raw_parts(pointer.cast::<u8>(), struct_size(pointer, "options")?) };
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(Failure::unsupported(concat!(
                "options sets a field that tensorwire ",
                env!("CARGO_PKG_VERSION"),
                " does not have; use a newer library"
            )));
        }
        // SAFETY: `known` is no longer than the local `options`.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), options.as_mut_ptr().cast(), known.len()) };
    }
    // SAFETY: every byte is set, and `Growable` allows any.
    Ok(unsafe { options.assume_init() })
}

/// Where outputs go. It is made before the call acts, so that a bad pointer has no side effect.
pub(super) struct Out<T> {
    first: *mut T,
    count: usize,
}

impl<T> Out<T> {
    pub(super) unsafe fn new(pointer: *mut T, name: &str) -> Outcome<Self> {
        // SAFETY: the caller vouches for the pointer.
        unsafe { Self::array(pointer, 1, name) }
    }

    pub(super) unsafe fn array(first: *mut T, count: usize, name: &str) -> Outcome<Self> {
        if count > 0 {
            check_pointer(first, name)?;
        }
        Ok(Self { first, count })
    }

    /// For a caller that writes all the entries itself.
    pub(super) fn into_pointer(self) -> *mut T {
        self.first
    }

    pub(super) fn put(self, value: T) -> Outcome {
        self.put_all([value])
    }

    pub(super) fn put_all(self, values: impl IntoIterator<Item = T>) -> Outcome {
        for (index, value) in values.into_iter().take(self.count).enumerate() {
            // SAFETY: the maker of `self` vouched for `count` entries.
            unsafe { self.first.add(index).write(value) };
        }
        Ok(())
    }
}

/// `Out` for a struct whose size the caller states.
pub(super) struct OutStruct<T> {
    pointer: *mut T,
    size: usize,
}

impl<T: Growable> OutStruct<T> {
    pub(super) unsafe fn new(pointer: *mut T, name: &str) -> Outcome<Self> {
        // SAFETY: the caller vouches for the pointer.
        let size = unsafe { struct_size(pointer, name) }?;
        Ok(Self { pointer, size })
    }

    /// Keeps the caller's `struct_size`, whatever `value` has there.
    pub(super) fn put(self, value: T) -> Outcome {
        let target = self.pointer.cast::<u8>();
        let known = self.size.min(size_of::<T>());
        // SAFETY: the maker of `self` vouched for `size` bytes, which hold at least an aligned
        // `usize`.
        unsafe {
            ptr::copy_nonoverlapping((&raw const value).cast(), target, known);
            target.add(known).write_bytes(0, self.size - known);
            target.cast::<usize>().write(self.size);
        }
        Ok(())
    }
}
