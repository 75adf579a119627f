//! Memory that processes share as an array of atomic words.
//!
//! The code of the [reads without a message](super::seqlock) takes its memory, atomics and fences only from here,
//! so that the model check in `ci/loom` can run it on a module of its own.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
pub(crate) use std::sync::atomic::{AtomicU64, fence};

use super::{Mapping, sealed_memfd};
use crate::error::Result;
use crate::os::{Fd, owner_died};

/// Marks a size that the model check makes tiny.
pub(crate) const fn capacity(items: usize) -> usize {
    items
}

/// The length is part of the type, so that most checks of bounds cost nothing.
pub(crate) trait WordCount {
    const WORD_COUNT: usize;
}

/// Words that are zero at first, and take memory only as they are written.
#[derive(Debug)]
pub(crate) struct Words<T> {
    /// That of the mapping, one load closer.
    address: u64,
    mapping: Arc<Mapping>,
    count: PhantomData<fn() -> T>,
}

impl<T: WordCount> Words<T> {
    const LEN_BYTES: u64 = (T::WORD_COUNT * size_of::<AtomicU64>()) as u64;

    /// Writable words, and the descriptor from which others open them.
    pub fn create() -> Result<(Self, Fd)> {
        let memory = sealed_memfd(Self::LEN_BYTES)?;
        Ok((Self::open(&memory, true)?, memory))
    }

    /// Words that are not writable take only relaxed loads, since any other access may fault.
    pub fn open(memory: &Fd, writable: bool) -> Result<Self> {
        let mapping = Arc::new(Mapping::sparse(memory, Self::LEN_BYTES, writable)?);
        Ok(Self { address: mapping.address(), mapping, count: PhantomData })
    }

    pub fn all(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, has this length and cannot shrink, and atomics take any bytes.
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU64, T::WORD_COUNT) }
    }

    /// Makes a word that has no other use this thread's [owner-died flag](owner_died).
    pub fn arm(&self, index: usize) {
        // SAFETY: the word lies in the mapping.
        unsafe { owner_died::arm(self.flag(index), Arc::clone(&self.mapping) as _) };
    }

    /// Whether the thread that has armed a word lives.
    pub fn is_alive(&self, index: usize) -> bool {
        owner_died::is_alive(self.flag(index))
    }

    fn flag(&self, index: usize) -> &AtomicU32 {
        // SAFETY: it is half of an aligned word, which is used in no other way.
        unsafe { AtomicU32::from_ptr(self.all()[index].as_ptr().cast()) }
    }
}
