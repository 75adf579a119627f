//! The entry points, declared apart from the product's and checked against the same headers.
//!
//! They trust their C callers with pointers exactly as the vendors' do, through [`Out`] and [`In`].

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod acl;
mod acl_streams;
mod cuda;
mod cuda_memory;
mod cuda_streams;
mod hccl;
mod hooks;
mod issue;
mod nccl;

use std::ffi::{CStr, c_char};

use crate::call::Call;
use crate::device::Vendor;

/// A vendor's code for a failure.
type Outcome<T = ()> = Result<T, i32>;

/// A handle or an address, which C passes as `void *`.
type Pointer = usize;

/// Where the caller wants a result.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Outcome {
        require!(!self.0.is_null(), "argument", "an output pointer is NULL");
        // SAFETY: by the vendor's contract it is writable.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For a `void *` whose type depends on another argument.
    fn at(pointer: Pointer) -> Self {
        Self(pointer as *mut T)
    }
}

/// An argument that is passed by pointer.
#[repr(transparent)]
struct In<T>(*const T);

impl<T> In<T> {
    fn slice(&self, len: usize) -> &[T] {
        require!(!self.0.is_null() && self.0.is_aligned(), "argument", "a pointer is NULL or misaligned");
        // SAFETY: by the vendor's contract it holds `len` values for the length of the call.
        unsafe { std::slice::from_raw_parts(self.0, len) }
    }

    fn get(&self) -> &T {
        &self.slice(1)[0]
    }

    fn at(pointer: Pointer) -> Self {
        Self(pointer as *const T)
    }
}

impl In<c_char> {
    fn text(&self) -> &str {
        self.get();
        // SAFETY: by the contract in doubles.h it is a C string.
        unsafe { CStr::from_ptr(self.0) }.to_str().unwrap_or_default()
    }
}

/// Runs a call, unless the test wants it to fail. Success is 0 with every vendor.
fn run(vendor: Vendor, name: &'static str, body: impl FnOnce(&mut Call) -> Outcome) -> i32 {
    let mut call = Call::new(vendor, name);
    call.injected().and_then(|()| body(&mut call)).err().unwrap_or(0)
}

fn check(holds: bool, code: i32) -> Outcome {
    if holds { Ok(()) } else { Err(code) }
}

/// Fills the start of an opaque struct.
fn pack<const BYTES: usize>(words: &[u64]) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    bytes.as_chunks_mut().0.iter_mut().zip(words).for_each(|(chunk, word)| *chunk = word.to_ne_bytes());
    bytes
}

fn unpack<const WORDS: usize>(bytes: &[u8]) -> [u64; WORDS] {
    std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index]))
}
