//! A range of addresses that lives and dies as one, and so can own a registration with a NIC.
//!
//! What is attached to an area is dropped before its memory is let go. Nothing is found by
//! address, so memory that is freed and mapped again can never meet a stale registration.

use std::any::Any;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::device::Accelerator;
use crate::os::fork::ForkGuard;

/// Where an area's memory comes from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum AreaKind {
    /// It may be used only once.
    Caller,
    /// A segment, which many tensors use in turn.
    Segment,
    /// A segment that takes pages only as it fills.
    Arena,
    /// An allocation on this device.
    Device(&'static Accelerator),
}

#[derive(Debug)]
pub(crate) struct Area {
    pub addresses: Range<u64>,
    pub writable: bool,
    pub kind: AreaKind,
    attachment: ForkGuard<OnceLock<Box<dyn Any + Send + Sync>>>,
    is_detached: AtomicBool,
}

impl Area {
    pub fn new(addresses: Range<u64>, writable: bool, kind: AreaKind) -> Self {
        let (attachment, is_detached) = (ForkGuard::new(OnceLock::new()), AtomicBool::new(false));
        Self { addresses, writable, kind, attachment, is_detached }
    }

    /// Its pages have been replaced, so a registration would reach the old ones.
    pub fn detach(&self) {
        self.is_detached.store(true, Ordering::Relaxed);
    }

    /// Its one attachment, made on first use; `None` in a forked child, and once it is detached.
    pub fn attachment<T: Any + Default + Send + Sync>(&self) -> Option<&T> {
        let attachment = self.attachment.get().ok().filter(|_| !self.is_detached.load(Ordering::Relaxed))?;
        attachment.get_or_init(|| Box::new(T::default())).downcast_ref()
    }
}
