//! The word that tells a rank of the same machine whether memory that it has read was still on offer.
//!
//! The reader looks at it after its copy. It is random, so a process that has since been given this
//! one's pid does not have it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::wire::group::Seal;

pub(super) struct OwnSeal(Box<AtomicU64>);

impl OwnSeal {
    pub fn new() -> Result<Self> {
        Ok(Self(Box::new(crate::os::random_u64()?.into())))
    }

    pub fn get(&self) -> Seal {
        Seal { address: self.0.as_ptr().expose_provenance() as u64, value: self.0.load(Ordering::SeqCst) }
    }

    /// Fails every copy that is under way.
    pub fn change(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Drop for OwnSeal {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The write is volatile because only another process reads it.
        unsafe { self.0.as_ptr().write_volatile(!self.get().value) };
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}
