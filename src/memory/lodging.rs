//! Slots and pins: how a peer reaches the store's memory, so that no write changes a stored value.
//!
//! Values share pages with their neighbours. So whatever may be written gets a window, which is a
//! mapping of its own. A slot's window is shared until its commit and private afterwards, and that of an
//! exported pin is private from the start. Where a copy costs less than a window, a buffer takes its place.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use super::inherit::{self, Inheritable, Listed};
use super::segment::HUGE_PAGE_BYTES;
use super::{Area, Mapping, Owner, Tensor, View};
use crate::error::{Result, ensure, error};
use crate::layout::{DType, Spec};
use crate::os::Fd;
use crate::os::fork::ForkGuard;

/// Making and ending a window takes as long as copying twice this.
const BUFFERED_BYTES_MAX: u64 = 64 << 10;
/// Each takes up to three of the 65,530 mappings that Linux allows a process by default.
const WINDOWS_MAX: usize = 8192;
const ALIGNMENT_BYTES: u64 = 64;

static WINDOWS: AtomicUsize = AtomicUsize::new(0);

/// A store's arena, as a peer on its machine has mapped it.
#[derive(Debug)]
pub(crate) struct MappedArena {
    writable: Mapping,
    /// Pins are read through this.
    readable: Mapping,
    memory: Fd,
    // It closes after the mappings have gone.
    lifeline: Fd,
    /// In a forked child the descriptors' numbers may name other files.
    process: ForkGuard<()>,
}

impl MappedArena {
    pub fn new(memory: Fd, lifeline: Fd, len_bytes: u64) -> Result<Arc<Self>> {
        let (writable, readable) =
            (Mapping::of_peer(&memory, len_bytes, true)?, Mapping::of_peer(&memory, len_bytes, false)?);
        Ok(Arc::new(Self { writable, readable, memory, lifeline, process: ForkGuard::new(()) }))
    }

    /// Where the library itself writes a slot.
    pub fn address(&self, offset: u64, len_bytes: u64) -> Result<u64> {
        ensure!(
            offset.checked_add(len_bytes).is_some_and(|end| end <= self.writable.len_bytes()),
            Io,
            "the store named memory outside its arena"
        );
        Ok(self.writable.address() + offset)
    }

    /// The value at an offset, read-only. `hold` keeps the store from reusing the memory until it drops.
    pub fn pin(self: &Arc<Self>, offset: u64, spec: &Spec, hold: Owner) -> Result<Tensor> {
        let lodging = self.room(offset, spec.len_bytes(), hold)?.lodge(None);
        // SAFETY: the range lies in a mapping that the lodging holds, and the store keeps it for the lodging.
        unsafe { Tensor::at(lodging.addresses().start, spec.dtype, &spec.shape, false, lodging) }
    }

    /// A tensor to fill for the slot at an offset. `hold` is as for [`Self::pin`].
    pub fn slot(self: &Arc<Self>, offset: u64, len_bytes: u64, hold: Owner) -> Result<(Tensor, Slot)> {
        let room = self.room(offset, len_bytes, hold)?;
        let (address, owner, lodging): (_, Owner, _) = match Window::open(&room) {
            Some(window) => {
                let lodging = room.lodge(Some(window));
                (lodging.addresses().start, Arc::clone(&lodging) as _, Arc::downgrade(&lodging))
            }
            None => {
                let buffer = Buffer::new(room)?;
                (buffer.address(), Arc::new(buffer), Weak::new())
            }
        };
        // SAFETY: the owner keeps these bytes writable, and the store keeps the slot for it.
        let tensor = unsafe { Tensor::at(address, DType::U8, &[len_bytes], true, owner) }?;
        Ok((tensor, Slot { offset, len_bytes, lodging }))
    }

    fn room(self: &Arc<Self>, offset: u64, len_bytes: u64, hold: Owner) -> Result<Room> {
        self.address(offset, len_bytes)?;
        Ok(Room { arena: Arc::clone(self), offset, len_bytes, _hold: hold })
    }
}

/// A slot that has not been committed.
#[derive(Debug)]
pub(crate) struct Slot {
    pub offset: u64,
    pub len_bytes: u64,
    /// Empty if its tensor is a buffer.
    lodging: Weak<Lodging>,
}

impl Slot {
    /// Keeps later writes to the slot's tensor, of which this is a view, out of the store. False if
    /// the store does not have its bytes: they are still to be copied to `offset`.
    pub fn seal(&self, view: &View) -> Result<bool> {
        let Some(lodging) = self.lodging.upgrade() else { return Ok(false) };
        let (mapping, memory) = lodging.mapping();
        mapping.make_private(memory)?;
        view.areas().into_iter().for_each(Area::detach);
        Ok(true)
    }
}

/// A range of an arena that the store keeps for this process.
#[derive(Clone)]
struct Room {
    arena: Arc<MappedArena>,
    offset: u64,
    len_bytes: u64,
    _hold: Owner,
}

impl Room {
    fn lodge(self, window: Option<Window>) -> Arc<Lodging> {
        inherit::listed(|_listed| Lodging { _listed, window, room: self })
    }
}

/// Owns the memory of a tensor that lies in the store. Without a window it is a pin.
struct Lodging {
    _listed: Listed,
    // It is unmapped before the room is given back.
    window: Option<Window>,
    room: Room,
}

impl Inheritable for Lodging {
    fn addresses(&self) -> Range<u64> {
        let start = self.mapping().0.address_of(self.room.offset);
        start..start + self.room.len_bytes
    }

    fn mapping(&self) -> (&Mapping, &Fd) {
        let arena = &self.room.arena;
        (self.window.as_ref().map_or(&arena.readable, |window| &window.0), &arena.memory)
    }

    fn lifeline(&self) -> Option<&Fd> {
        Some(&self.room.arena.lifeline)
    }
}

/// A writable mapping of the whole huge pages around a room, so that each takes one fault.
struct Window(Mapping);

impl Window {
    /// `None` if a buffer is cheaper, or no window is to be had.
    fn open(room: &Room) -> Option<Self> {
        if room.len_bytes <= BUFFERED_BYTES_MAX || WINDOWS.load(Ordering::Relaxed) >= WINDOWS_MAX {
            return None;
        }
        room.arena.process.get().ok()?;
        let start = room.offset - room.offset % HUGE_PAGE_BYTES;
        let end = (room.offset + room.len_bytes).next_multiple_of(HUGE_PAGE_BYTES);
        let mapping = Mapping::new(&room.arena.memory, start..end, true).ok()?;
        WINDOWS.fetch_add(1, Ordering::Relaxed);
        Some(Self(mapping))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        WINDOWS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Ordinary memory that stands in for a room.
struct Buffer {
    start: NonNull<u8>,
    layout: Layout,
    room: Option<ForkGuard<Room>>,
}

// SAFETY: it owns its allocation, and gives out only the address.
unsafe impl Send for Buffer {}
// SAFETY: likewise.
unsafe impl Sync for Buffer {}

impl Buffer {
    fn new(room: Room) -> Result<Self> {
        // It aligns by hand, since the allocator would then write every zero itself.
        let layout = Layout::array::<u8>((room.len_bytes + ALIGNMENT_BYTES) as usize);
        let layout = layout.expect("the room lies in a mapping");
        // SAFETY: the size is above zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) });
        let start = start.ok_or_else(|| error!(OutOfMemory, "cannot allocate {} bytes", room.len_bytes))?;
        Ok(Self { start, layout, room: Some(ForkGuard::new(room)) })
    }

    fn address(&self) -> u64 {
        (self.start.as_ptr().expose_provenance() as u64).next_multiple_of(ALIGNMENT_BYTES)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // The room goes first, so that no slot is known by an address that other memory has.
        drop(self.room.take());
        // SAFETY: `new` allocated it with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) };
    }
}

impl Tensor {
    /// A writable twin of a pinned value, for code that cannot be told that memory is read-only.
    ///
    /// A write to it changes neither the stored value nor any other tensor. Above 64 KiB only the pages
    /// that are written are copied. It keeps the value pinned. Other tensors are `InvalidArgument`.
    pub fn copy_on_write(&self) -> Result<Self> {
        let view = self.view();
        let pin = view.0.backing._owner.as_ref().and_then(|owner| owner.downcast_ref::<Lodging>());
        let Some(Lodging { room, .. }) = pin.filter(|pin| pin.window.is_none()) else {
            return Err(error!(InvalidArgument, "the tensor is no pinned value"));
        };
        let window = Window::open(room).filter(|window| window.0.make_private(&room.arena.memory).is_ok());
        let (address, owner): (_, Owner) = if window.is_some() {
            let lodging = room.clone().lodge(window);
            (lodging.addresses().start, lodging)
        } else {
            let buffer = Buffer::new(room.clone())?;
            // SAFETY: the buffer is new, and has the size of the view.
            unsafe { view.copy_to(buffer.address() as *mut u8) }?;
            (buffer.address(), Arc::new(buffer))
        };
        // SAFETY: the owner keeps these bytes writable.
        unsafe { Self::at(address, self.dtype(), self.shape(), true, owner) }
    }
}
