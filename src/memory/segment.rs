//! Memory that other processes can map: sealed memfds, on huge pages where the kernel has them.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{Area, AreaKind};
use crate::error::{Error, Result, ensure};
use crate::id::SegmentId;
use crate::os::{Fd, fork};

pub(super) const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// Linux 6.1. It works whatever `shmem_enabled` says, short of `deny`.
const MADV_COLLAPSE: libc::c_int = 25;

/// Puts part of a sparse segment on huge pages, as far as the kernel has them, and keeps its contents.
/// Pages that have been pinned can no longer be moved there.
///
/// # Safety
/// The addresses are whole huge pages of a segment that lives throughout the call.
pub(crate) unsafe fn prefer_huge_pages(addresses: &Range<u64>) {
    // SAFETY: the caller's contract, and neither advice changes any byte.
    unsafe {
        // Collapsing needs one page in each huge one.
        for address in addresses.clone().step_by(HUGE_PAGE_BYTES as usize) {
            let _ = mm::madvise(address as *mut c_void, 1, Advice::LinuxPopulateWrite);
        }
        let len = (addresses.end - addresses.start) as usize;
        libc::madvise(addresses.start as *mut c_void, len, MADV_COLLAPSE);
    }
}

/// A memfd whose size is fixed, so that no process can make another's mapping fault.
pub(crate) fn sealed_memfd(len_bytes: u64) -> Result<Fd> {
    // Past this limit the kernel would send SIGXFSZ.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX);
    ensure!(
        len_bytes <= limit,
        LimitExceeded,
        "{len_bytes} bytes of shared memory are over the file size limit of {limit}; raise `ulimit -f`"
    );
    let make = || {
        let fd =
            Fd::open(|| fs::memfd_create("tensorwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        fs::ftruncate(&fd, len_bytes)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW).map(|()| fd)
    };
    make().map_err(|cause| Error::os(format_args!("create {len_bytes} bytes of shared memory"), cause))
}

/// A shared mapping, aligned for huge pages. Unused addresses follow it, so no two ever touch.
#[derive(Debug)]
pub(crate) struct Mapping {
    reserved: Range<u64>,
    address: u64,
    /// Where it starts in its memfd.
    offset: u64,
    len_bytes: u64,
    is_private: AtomicBool,
    is_kept_from_children: bool,
}

impl Mapping {
    /// Maps a memfd that a peer may have sent. A forked child does not inherit it.
    pub fn of_peer(fd: &Fd, len_bytes: u64, writable: bool) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let fits = fs::fstat(fd).is_ok_and(|stat| len_bytes > 0 && stat.st_size as u64 >= len_bytes);
        ensure!(sealed && fits, Io, "the peer sent shared memory that is unsealed or too short");
        let mut mapping = Self::new(fd, 0..len_bytes, writable)?;
        mapping.keep_from_children();
        Ok(mapping)
    }

    /// [`Self::of_peer`] for memory of which little is touched, where a huge page would be waste.
    pub fn sparse(fd: &Fd, len_bytes: u64, writable: bool) -> Result<Self> {
        let mapping = Self::of_peer(fd, len_bytes, writable)?;
        let _ = mapping.advise(Advice::LinuxNoHugepage);
        Ok(mapping)
    }

    /// Keeps it from forked children and core dumps.
    fn keep_from_children(&mut self) {
        self.is_kept_from_children = true;
        self.admit_child(false);
        let _ = self.advise(Advice::LinuxDontDump);
    }

    /// Whether the next fork inherits it, if it is one that is kept from children.
    pub(super) fn admit_child(&self, admits: bool) {
        if self.is_kept_from_children {
            let _ = self.advise(if admits { Advice::LinuxDoFork } else { Advice::LinuxDontFork });
        }
    }

    /// Maps a range of a memfd, which starts at a huge page.
    pub(super) fn new(fd: &Fd, range: Range<u64>, writable: bool) -> Result<Self> {
        let len_bytes = range.end - range.start;
        let failed = |cause| Error::os(format_args!("map {len_bytes} bytes of shared memory"), cause);
        let reserved_bytes = len_bytes + 2 * HUGE_PAGE_BYTES;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses free addresses.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), reserved_bytes as usize, ProtFlags::empty(), flags) };
        let start = start.map_err(failed)? as u64;
        let mapping = Self {
            reserved: start..start + reserved_bytes,
            address: start.next_multiple_of(HUGE_PAGE_BYTES),
            offset: range.start,
            len_bytes,
            is_private: AtomicBool::new(false),
            is_kept_from_children: false,
        };
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: nothing uses the reservation yet.
        unsafe { mapping.replace(fd, protection, MapFlags::SHARED) }.map_err(failed)?;
        Ok(mapping)
    }

    /// Makes it writable and copy-on-write. Pages that are not written go on showing `fd`, its memfd.
    pub(super) fn make_private(&self, fd: &Fd) -> Result<()> {
        if !self.is_private.load(Ordering::Acquire) {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            // SAFETY: in one step the same bytes take the place of the old ones.
            unsafe { self.replace(fd, ProtFlags::READ | ProtFlags::WRITE, flags) }
                .map_err(|cause| Error::os("map shared memory privately", cause))?;
            self.is_private.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Puts ordinary memory in its place.
    ///
    /// # Safety
    /// Nothing relies on its contents.
    pub(super) unsafe fn clear(&self) -> rustix::io::Result<()> {
        let (start, protection) = (self.address as *mut c_void, ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the caller's contract, and the range is this mapping.
        unsafe { mm::mmap_anonymous(start, self.len_bytes as usize, protection, flags) }.map(drop)
    }

    /// # Safety
    /// Whatever uses these addresses can use the new mapping.
    unsafe fn replace(&self, fd: &Fd, protection: ProtFlags, flags: MapFlags) -> rustix::io::Result<()> {
        let (start, len) = (self.address as *mut c_void, self.len_bytes as usize);
        // SAFETY: the caller's contract, and the range is this mapping.
        unsafe { mm::mmap(start, len, protection, flags | MapFlags::FIXED, fd, self.offset) }?;
        let _ = self.advise(Advice::LinuxHugepage);
        Ok(())
    }

    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is this mapping, and no advice given here changes its contents.
        unsafe { mm::madvise(self.address as *mut c_void, self.len_bytes as usize, advice) }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address of an offset in its memfd.
    pub(super) fn address_of(&self, offset: u64) -> u64 {
        self.address + (offset - self.offset)
    }

    pub fn len_bytes(&self) -> u64 {
        self.len_bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Range { start, end } = self.reserved;
        // SAFETY: whoever uses these addresses holds this value.
        let _ = unsafe { mm::munmap(start as *mut c_void, (end - start) as usize) };
    }
}

/// Populated memory of this process that readers map read-only.
#[derive(Debug)]
pub(crate) struct Segment {
    /// It drops before the mapping.
    pub area: Area,
    pub id: SegmentId,
    pub fd: Arc<Fd>,
    pub mapping: Mapping,
    generation: u32,
}

impl Segment {
    /// `len_bytes` is a multiple of the huge page size, and has passed the budget.
    pub(super) fn new(len_bytes: u64) -> Result<Self> {
        let segment = Self::map(len_bytes, AreaKind::Segment)?;
        segment.populate(0..len_bytes)?;
        // From Linux 5.1 on, this keeps readers from mapping it writable.
        let _ = fs::fcntl_add_seals(&*segment.fd, SealFlags::FUTURE_WRITE | SealFlags::SEAL);
        Ok(segment)
    }

    /// One without pages, which peers may also write, and which a forked child does not inherit.
    pub(super) fn sparse(len_bytes: u64) -> Result<Self> {
        let mut segment = Self::map(len_bytes, AreaKind::Arena)?;
        segment.mapping.keep_from_children();
        Ok(segment)
    }

    fn map(len_bytes: u64, kind: AreaKind) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let fd = Arc::new(sealed_memfd(len_bytes)?);
        let mapping = Mapping::new(&fd, 0..len_bytes, true)?;
        Ok(Self {
            area: Area::new(mapping.address..mapping.address + len_bytes, true, kind),
            id: SegmentId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            fd,
            mapping,
            generation: fork::generation(),
        })
    }

    /// Gives pages to a range of whole huge pages that is not in use yet.
    pub(super) fn populate(&self, range: Range<u64>) -> Result<()> {
        assert!(range.end <= self.mapping.len_bytes);
        let (start, len) = ((self.mapping.address + range.start) as *mut c_void, range.end - range.start);
        // Collapsing needs one page in each huge one, and zeroes the rest without copying it.
        for offset in range.clone().step_by(HUGE_PAGE_BYTES as usize) {
            let _ = rustix::io::pwrite(&*self.fd, &[0], offset);
        }
        // SAFETY: the range lies in this mapping, and neither advice changes its contents.
        let populated = unsafe {
            libc::madvise(start, len as usize, MADV_COLLAPSE);
            mm::madvise(start, len as usize, Advice::LinuxPopulateWrite)
        };
        let populated = match populated {
            Err(Errno::INVAL) if len == 0 => Ok(()),
            // Before Linux 5.14.
            Err(Errno::INVAL) => fs::fallocate(&*self.fd, fs::FallocateFlags::empty(), range.start, len),
            result => result,
        };
        populated.map_err(|cause| Error::os(format_args!("populate {len} bytes of shared memory"), cause))
    }

    /// A forked child has the memory, and not the descriptor.
    pub(super) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    pub fn addresses(&self) -> Range<u64> {
        self.mapping.address..self.mapping.address + self.mapping.len_bytes
    }
}
