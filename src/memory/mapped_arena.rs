//! Slots and pins: how a peer reaches the store's memory, so that no write changes a stored value.
//!
//! Values share pages with their neighbours. So whatever may be written gets a mapping of its own. A slot's
//! is shared until its commit and private afterwards, and that of an exported pin is private from the start.
//! Where a copy costs less than a mapping, a buffer takes its place.

use std::alloc::{Layout, alloc_zeroed};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use super::inherit::{self, ForkEntry, Inheritable};
use super::segment::HUGE_PAGE_BYTES;
use super::{Area, Mapping, Owner, Tensor, View};
use crate::error::{Result, ensure, error};
use crate::layout::{DType, Device, Spec};
use crate::os::Fd;
use crate::os::fork::ForkGuard;

/// Making and ending a mapping takes as long as copying twice this.
const BUFFERED_BYTES_MAX: u64 = 64 << 10;
/// Each [`OwnMapping`] takes up to three of the 65,530 mappings that Linux allows a process by default.
const OWN_MAPPINGS_MAX: usize = 8192;
const ALIGNMENT_BYTES: u64 = 64;

static OWN_MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A store's arena, as a peer on its machine has mapped it.
#[derive(Debug)]
pub(crate) struct MappedArena {
    writable: Mapping,
    /// Pins are read through this.
    readable: Mapping,
    memory: Fd,
    // The lifeline closes after the mappings have gone.
    lifeline: Fd,
    /// In a forked child the descriptors' numbers may name other files.
    process: ForkGuard<()>,
}

impl MappedArena {
    pub fn new(memory: Fd, lifeline: Fd, len_bytes: u64) -> Result<Arc<Self>> {
        let writable = Mapping::of_peer(&memory, len_bytes, true)?;
        let readable = Mapping::of_peer(&memory, len_bytes, false)?;
        Ok(Arc::new(Self { writable, readable, memory, lifeline, process: ForkGuard::new(()) }))
    }

    /// Where the library itself writes a slot.
    pub fn address(&self, offset: u64, len_bytes: u64) -> Result<u64> {
        let is_inside = offset.checked_add(len_bytes).is_some_and(|end| end <= self.writable.len_bytes());
        ensure!(is_inside, Io, "the store named memory outside its arena");
        Ok(self.writable.address() + offset)
    }

    /// The value at an offset, read-only. `hold` keeps the store from reusing the memory until it drops.
    pub fn pin(self: &Arc<Self>, offset: u64, spec: &Spec, hold: Owner) -> Result<Tensor> {
        let guard = self.held_range(offset, spec.len_bytes(), hold)?.into_guard(None);
        // SAFETY: the range lies in a mapping that the guard holds, and the store keeps it for the guard.
        unsafe { Tensor::on(Device::Cpu, guard.addresses().start, spec.dtype, &spec.shape, false, guard) }
    }

    /// A tensor to fill for the slot at an offset. `hold` is as for [`Self::pin`].
    pub fn slot(self: &Arc<Self>, offset: u64, len_bytes: u64, hold: Owner) -> Result<(Tensor, StoreSlot)> {
        let range = self.held_range(offset, len_bytes, hold)?;
        let own = OwnMapping::open(&range);
        let (address, owner) = range.into_writable(own)?;
        let guard = Arc::clone(&owner).downcast().as_ref().map_or_else(|_| Weak::new(), Arc::downgrade);
        // SAFETY: the owner keeps these bytes writable, and the store keeps the slot for it.
        let tensor = unsafe { Tensor::on(Device::Cpu, address, DType::U8, &[len_bytes], true, owner) }?;
        Ok((tensor, StoreSlot { offset, len_bytes, guard }))
    }

    fn held_range(self: &Arc<Self>, offset: u64, len_bytes: u64, hold: Owner) -> Result<HeldRange> {
        self.address(offset, len_bytes)?;
        Ok(HeldRange { arena: Arc::clone(self), offset, len_bytes, _hold: hold })
    }
}

/// A slot that has not been committed.
#[derive(Debug)]
pub(crate) struct StoreSlot {
    pub offset: u64,
    pub len_bytes: u64,
    /// Empty if its tensor is a buffer.
    guard: Weak<SlotGuard>,
}

impl StoreSlot {
    /// Keeps later writes to the slot's tensor, of which this is a view, out of the store. False if
    /// the store does not have its bytes: they are still to be copied to `offset`.
    pub fn make_private(&self, view: &View) -> Result<bool> {
        let Some(guard) = self.guard.upgrade() else { return Ok(false) };
        let (mapping, memory) = guard.mapping();
        mapping.make_private(memory)?;
        view.areas().into_iter().for_each(Area::detach);
        Ok(true)
    }
}

/// A range of an arena that the store keeps for this process.
#[derive(Clone)]
struct HeldRange {
    arena: Arc<MappedArena>,
    offset: u64,
    len_bytes: u64,
    _hold: Owner,
}

impl HeldRange {
    fn into_guard(self, own: Option<OwnMapping>) -> Arc<SlotGuard> {
        inherit::register(|_fork_entry| SlotGuard { _fork_entry, own, range: self })
    }

    /// The address and the owner of its own mapping, or without one, of a zeroed buffer that stands in for it.
    fn into_writable(self, own: Option<OwnMapping>) -> Result<(u64, Owner)> {
        if own.is_some() {
            let guard = self.into_guard(own);
            return Ok((guard.addresses().start, guard));
        }
        // It aligns by hand, since the allocator would then write every zero itself.
        let capacity = (self.len_bytes + ALIGNMENT_BYTES) as usize;
        // SAFETY: the size is above zero.
        let start = unsafe { alloc_zeroed(Layout::array::<u8>(capacity).expect("it lies in a mapping")) };
        ensure!(!start.is_null(), OutOfMemory, "cannot allocate {} bytes", self.len_bytes);
        // SAFETY: it was just allocated with the layout of this capacity.
        let buffer = unsafe { Vec::from_raw_parts(start, 0, capacity) };
        let address = (start.expose_provenance() as u64).next_multiple_of(ALIGNMENT_BYTES);
        // The range drops first, so that no slot is known by an address that other memory has.
        Ok((address, Arc::new((ForkGuard::new(self), buffer))))
    }
}

/// Owns the memory of a tensor that lies in the store. Without a mapping of its own it is a pin.
struct SlotGuard {
    _fork_entry: ForkEntry,
    // This mapping is unmapped before the range is given back.
    own: Option<OwnMapping>,
    range: HeldRange,
}

impl Inheritable for SlotGuard {
    fn addresses(&self) -> Range<u64> {
        let start = self.mapping().0.address_of(self.range.offset);
        start..start + self.range.len_bytes
    }

    fn mapping(&self) -> (&Mapping, &Fd) {
        let arena = &self.range.arena;
        (self.own.as_ref().map_or(&arena.readable, |own| &own.0), &arena.memory)
    }

    fn lifeline(&self) -> Option<&Fd> {
        Some(&self.range.arena.lifeline)
    }
}

/// A writable mapping of the whole huge pages around a range, so that each takes one fault.
struct OwnMapping(Mapping);

impl OwnMapping {
    /// `None` if a buffer is cheaper, or no mapping is to be had.
    fn open(range: &HeldRange) -> Option<Self> {
        if range.len_bytes <= BUFFERED_BYTES_MAX || OWN_MAPPINGS.load(Ordering::Relaxed) >= OWN_MAPPINGS_MAX {
            return None;
        }
        range.arena.process.get().ok()?;
        let start = range.offset - range.offset % HUGE_PAGE_BYTES;
        let end = (range.offset + range.len_bytes).next_multiple_of(HUGE_PAGE_BYTES);
        let mapping = Mapping::new(&range.arena.memory, start..end, true).ok()?;
        OWN_MAPPINGS.fetch_add(1, Ordering::Relaxed);
        Some(Self(mapping))
    }
}

impl Drop for OwnMapping {
    fn drop(&mut self) {
        OWN_MAPPINGS.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Tensor {
    /// A writable twin of a pinned value, for code that cannot be told that memory is read-only.
    ///
    /// A write to it changes neither the stored value nor any other tensor. Above 64 KiB only the pages
    /// that are written are copied. It keeps the value pinned. Other tensors are `InvalidArgument`.
    pub fn copy_on_write(&self) -> Result<Self> {
        let view = self.view();
        let pin = view.0.backing.owner.as_ref().and_then(|owner| owner.downcast_ref::<SlotGuard>());
        let Some(SlotGuard { range, .. }) = pin.filter(|pin| pin.own.is_none()) else {
            return Err(error!(InvalidArgument, "the tensor is no pinned value"));
        };
        let own = OwnMapping::open(range).filter(|own| own.0.make_private(&range.arena.memory).is_ok());
        let is_buffered = own.is_none();
        let (address, owner) = range.clone().into_writable(own)?;
        if is_buffered {
            // SAFETY: the buffer is new, and has the size of the view.
            unsafe { view.copy_to(address as *mut u8) }?;
        }
        // SAFETY: the owner keeps these bytes writable.
        unsafe { Self::on(Device::Cpu, address, self.dtype(), self.shape(), true, owner) }
    }
}
