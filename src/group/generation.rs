//! The generation word: it tells a rank of the same machine whether the send that it has read still stood.
//!
//! The reader looks at it after its copy. It is random, so a process that has since been given this
//! one's pid does not have it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::wire::group::GenerationWord;

pub(super) struct OwnGeneration(Box<AtomicU64>);

impl OwnGeneration {
    pub fn new() -> Result<Self> {
        Ok(Self(Box::new(crate::os::random_u64()?.into())))
    }

    pub fn get(&self) -> GenerationWord {
        let address = self.0.as_ptr().expose_provenance() as u64;
        GenerationWord { address, value: self.0.load(Ordering::SeqCst) }
    }

    /// Fails every copy that is under way.
    pub fn change(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Drop for OwnGeneration {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The write is volatile because only another process reads it.
        unsafe { self.0.as_ptr().write_volatile(!self.get().value) };
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}
