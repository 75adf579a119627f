//! Device memory, pinned host memory and IPC mappings.
//!
//! Device pointers lie in a reservation that the host cannot touch. Their bytes are at the same
//! offset in this process's memfd, where an importer can map them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::ptr;

use range_alloc::RangeAllocator;

use crate::device::{DeviceId, Vendor};
use crate::shared::{self, Address, HEAP_OFFSET, Mapping, PAGE_BYTES, PROCESS_FILE, Process};
use crate::sim::Sim;

pub const POISON: u8 = 0xdb;
/// Allocations lie back to back at this alignment, as small real ones do.
const ALIGN_BYTES: usize = 512;
/// Past this, freed memory goes back to the system and reads as zeroes.
const FREED_POISON_BYTES: usize = 8 << 20;

pub enum Kind {
    Allocated { exportable: bool, export_slot: Option<usize> },
    Imported { from: Export, opens: u64, _bytes: Mapping },
    PinnedAllocation { _bytes: Mapping },
    PinnedRegistration,
}

pub struct Block {
    pub kind: Kind,
    pub len_bytes: usize,
    /// CUDA's `BUFFER_ID`.
    pub id: u64,
    /// The context that it was made in.
    pub device: DeviceId,
    pub of_test: bool,
    /// Where the host finds its bytes.
    host: usize,
}

impl Block {
    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::PinnedAllocation { .. } | Kind::PinnedRegistration)
    }
}

/// A range that lay inside one block when an operation was issued.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub len_bytes: usize,
    base: usize,
    block_id: u64,
}

/// The content of an IPC handle.
#[derive(Clone, Copy, PartialEq)]
pub struct Export {
    pub process: Address,
    pub device: DeviceId,
    pub slot: usize,
    pub block_id: u64,
    pub offset: usize,
    pub len_bytes: usize,
}

pub struct Memory {
    pub file: File,
    pub blocks: BTreeMap<usize, Block>,
    reservation: Mapping,
    heap: Mapping,
    offsets: RangeAllocator<usize>,
}

impl Memory {
    pub fn new(device_bytes: usize) -> Self {
        // Room for several full devices and for imports, yet little enough for valgrind.
        let len_bytes = 3 * device_bytes + (1 << 30);
        let file = shared::create(PROCESS_FILE, HEAP_OFFSET + len_bytes);
        Self {
            reservation: Mapping::private(len_bytes, libc::PROT_NONE),
            heap: Mapping::of(&file, HEAP_OFFSET, len_bytes),
            file,
            blocks: BTreeMap::new(),
            offsets: RangeAllocator::new(0..len_bytes),
        }
    }

    /// The block that holds `address`, and its base.
    pub fn find(&self, vendor: Vendor, address: usize) -> Option<(usize, &Block)> {
        self.find_any(address).filter(|(_, block)| block.device.vendor() == vendor)
    }

    pub fn find_any(&self, address: usize) -> Option<(usize, &Block)> {
        let (&base, block) = self.blocks.range(..=address).next_back()?;
        (address - base < block.len_bytes).then_some((base, block))
    }

    pub fn overlaps(&self, range: Range<usize>) -> bool {
        self.find_any(range.start).is_some() || self.blocks.range(range).next().is_some()
    }

    pub fn is_reserved(&self, address: usize) -> bool {
        self.offsets.initial_range().contains(&address.wrapping_sub(self.reservation.address))
    }

    pub fn span(&self, address: usize, len_bytes: usize) -> Span {
        let Some((base, block)) = self.find_any(address) else {
            require!(
                !self.is_reserved(address),
                "range",
                "{address:#x} is device memory that is not allocated"
            );
            violation!("G5", "{address:#x} is pageable host memory");
        };
        let room = block.len_bytes - (address - base);
        require!(
            len_bytes <= room,
            "range",
            "{len_bytes} bytes at {address:#x}, but its allocation has {room}"
        );
        Span { address, len_bytes, base, block_id: block.id }
    }

    pub fn block(&self, span: Span) -> &Block {
        let block = self.blocks.get(&span.base).filter(|block| block.id == span.block_id);
        block.unwrap_or_else(|| violation!("G4", "{:#x} was freed while an operation used it", span.address))
    }

    /// Where the host finds part of a span, for as long as the lock is held.
    pub fn host(&self, span: Span, offset: usize, len_bytes: usize) -> *mut u8 {
        assert!(offset + len_bytes <= span.len_bytes);
        (self.block(span).host + (span.address - span.base) + offset) as *mut u8
    }

    pub fn write(&self, span: Span, offset: usize, bytes: &[u8]) {
        // SAFETY: `host` checked that the range lies in a live block.
        unsafe { ptr::copy(bytes.as_ptr(), self.host(span, offset, bytes.len()), bytes.len()) };
    }

    pub fn read(&self, span: Span, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `host` checked that the range lies in a live block.
        unsafe { ptr::copy(self.host(span, offset, bytes.len()), bytes.as_mut_ptr(), bytes.len()) };
    }

    /// Poisons a device range, whatever lives there now.
    pub fn scribble(&self, address: usize, len_bytes: usize) {
        assert!(len_bytes == 0 || self.is_reserved(address) && self.is_reserved(address + len_bytes - 1));
        // SAFETY: the heap is as large as the reservation, which holds the range.
        unsafe { ptr::write_bytes(self.behind(address) as *mut u8, POISON, len_bytes) };
    }

    fn behind(&self, address: usize) -> usize {
        self.heap.address + (address - self.reservation.address)
    }

    fn reserve(&mut self, len_bytes: usize) -> Option<usize> {
        let offsets = self.offsets.allocate_range(len_bytes.next_multiple_of(ALIGN_BYTES)).ok()?;
        Some(self.reservation.address + offsets.start)
    }

    fn unreserve(&mut self, base: usize, len_bytes: usize) {
        let offset = base - self.reservation.address;
        self.offsets.free_range(offset..offset + len_bytes.next_multiple_of(ALIGN_BYTES));
    }

    fn spoil(&self, base: usize, len_bytes: usize) {
        self.scribble(base, len_bytes.min(FREED_POISON_BYTES));
        let start = (self.behind(base) + FREED_POISON_BYTES).next_multiple_of(PAGE_BYTES);
        let end = (self.behind(base) + len_bytes) / PAGE_BYTES * PAGE_BYTES;
        if start < end {
            // SAFETY: these pages are the freed allocation's alone, and they stay mapped.
            unsafe { libc::madvise(start as _, end - start, libc::MADV_REMOVE) };
        }
    }
}

impl Sim {
    fn add_block(
        &mut self,
        device: DeviceId,
        base: usize,
        len_bytes: usize,
        host: usize,
        kind: Kind,
    ) -> usize {
        let block = Block { kind, len_bytes, id: self.new_id(), device, of_test: false, host };
        self.memory.blocks.insert(base, block);
        base
    }

    pub fn has_room(&mut self, device: DeviceId, len_bytes: usize) -> bool {
        len_bytes <= self.settings.memory_bytes - self.device(device).used_bytes
    }

    pub fn allocate(&mut self, device: DeviceId, len_bytes: usize, exportable: bool) -> Option<usize> {
        let base = self.has_room(device, len_bytes).then(|| self.memory.reserve(len_bytes))??;
        self.device(device).used_bytes += len_bytes;
        self.memory.scribble(base, len_bytes);
        let kind = Kind::Allocated { exportable, export_slot: None };
        Some(self.add_block(device, base, len_bytes, self.memory.behind(base), kind))
    }

    pub fn allocate_pinned(&mut self, device: DeviceId, len_bytes: usize) -> Option<usize> {
        let fits = len_bytes <= self.settings.memory_bytes;
        let bytes = fits.then(|| Mapping::private(len_bytes, libc::PROT_READ | libc::PROT_WRITE))?;
        let base = bytes.address;
        // SAFETY: the mapping is new, and this long.
        unsafe { ptr::write_bytes(base as *mut u8, POISON, len_bytes) };
        Some(self.add_block(device, base, len_bytes, base, Kind::PinnedAllocation { _bytes: bytes }))
    }

    pub fn register(&mut self, device: DeviceId, base: usize, len_bytes: usize) {
        self.add_block(device, base, len_bytes, base, Kind::PinnedRegistration);
    }

    /// Frees the block at `base`, which must be of the kind that the calling function frees.
    pub fn free(&mut self, base: usize, is_right: impl Fn(&Block) -> bool) {
        let Some(block) = self.memory.blocks.remove(&base).filter(is_right) else {
            violation!("handle", "{base:#x} is not the start of live memory that this call can free");
        };
        if let Kind::Allocated { export_slot, .. } = block.kind {
            export_slot.inspect(|&slot| self.board.exports[slot].set(0));
            self.memory.spoil(base, block.len_bytes);
            self.device(block.device).used_bytes -= block.len_bytes;
        }
        if !block.is_host() {
            self.memory.unreserve(base, block.len_bytes);
        }
    }

    pub fn free_all(&mut self, device: DeviceId) {
        let blocks = self.memory.blocks.iter().filter(|(_, block)| block.device == device);
        let bases: Vec<_> = blocks.map(|(&base, _)| base).collect();
        bases.into_iter().for_each(|base| self.free(base, |_| true));
    }

    /// The memfd, opened afresh and positioned at the bytes of a device address.
    pub fn open_at(&self, address: usize) -> File {
        let mut file = self.address.open(PROCESS_FILE).expect("a process can open its own memfd");
        let offset = HEAP_OFFSET + (address - self.memory.reservation.address);
        file.seek(SeekFrom::Start(offset as u64)).expect("a memfd can seek");
        file
    }

    /// `None` for memory that cannot be exported. A handle stands for the whole allocation.
    pub fn export(&mut self, address: usize) -> Option<Export> {
        let (base, _) = self.memory.find(Vendor::Cuda, address)?;
        let block = self.memory.blocks.get_mut(&base)?;
        let Kind::Allocated { exportable: true, export_slot } = &mut block.kind else { return None };
        let slot = export_slot.or_else(|| self.board.exports.iter().position(|slot| slot.get() == 0))?;
        *export_slot = Some(slot);
        self.board.exports[slot].set(block.id);
        Some(Export {
            process: self.address,
            device: block.device,
            slot,
            block_id: block.id,
            offset: base - self.memory.reservation.address,
            len_bytes: block.len_bytes,
        })
    }

    /// `None` if the allocation or its process has gone.
    pub fn import(&mut self, device: DeviceId, export: Export) -> Option<usize> {
        let file = export.process.open(PROCESS_FILE)?;
        if Process::of(&file).exports.get(export.slot)?.get() != export.block_id {
            return None;
        }
        self.count("ipc_opens", 1);
        for (&base, block) in self.memory.blocks.iter_mut().filter(|(_, block)| block.device == device) {
            if let Kind::Imported { from, opens, .. } = &mut block.kind
                && *from == export
            {
                *opens += 1;
                return Some(base);
            }
        }
        let lead_bytes = export.offset % PAGE_BYTES;
        let bytes =
            Mapping::of(&file, HEAP_OFFSET + export.offset - lead_bytes, lead_bytes + export.len_bytes);
        let (base, host) = (self.memory.reserve(export.len_bytes)?, bytes.address + lead_bytes);
        let kind = Kind::Imported { from: export, opens: 1, _bytes: bytes };
        Some(self.add_block(device, base, export.len_bytes, host, kind))
    }

    pub fn close_import(&mut self, device: DeviceId, base: usize) {
        match self.memory.blocks.get_mut(&base).map(|block| &mut block.kind) {
            Some(Kind::Imported { opens, .. }) if *opens > 1 => *opens -= 1,
            _ => {
                self.free(base, |block| block.device == device && matches!(block.kind, Kind::Imported { .. }))
            }
        }
    }
}
