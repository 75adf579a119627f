//! Memory that processes share: memfds, reached through `/proc`, so that no file outlives a process.
//!
//! Shared words are atomics and nothing is locked, because any process may be killed or stopped.

use std::ffi::CString;
use std::fs::File;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::comm::RANKS_MAX;
use crate::device::DEVICES_MAX;

pub const EXPORTS_MAX: usize = 1 << 14;
/// Mappings start at multiples of this, which is the largest page size.
pub const PAGE_BYTES: usize = 1 << 16;
/// A process's memfd holds its [`Board`], and from here on the bytes of its device memory.
pub const HEAP_OFFSET: usize = size_of::<Board>().next_multiple_of(PAGE_BYTES);
pub const PROCESS_FILE: &str = "doubles-process";

#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Sets a word that is still 0, or gives its value.
    pub fn claim(&self, value: u64) -> Result<u64, u64> {
        self.0.compare_exchange(0, value, SeqCst, SeqCst)
    }
}

/// A descriptor of some process: its pid above its number. The low byte is free for a device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(pub u64);

impl Address {
    pub fn of(file: &File) -> Self {
        Self(u64::from(std::process::id()) << 32 | (file.as_raw_fd() as u64) << 8)
    }

    pub fn pid(self) -> u64 {
        self.0 >> 32
    }

    /// `None` if the process has gone, or the descriptor is no longer the memfd of that name.
    pub fn open(self, name: &str) -> Option<File> {
        let path = format!("/proc/{}/fd/{}", self.pid(), self.0 as u32 >> 8);
        let target = std::fs::read_link(&path).ok()?;
        let named = target.to_str()?.strip_prefix("/memfd:")?.starts_with(name);
        File::options().read(true).write(true).open(named.then_some(path)?).ok()
    }
}

pub fn create(name: &str, len_bytes: usize) -> File {
    let name = CString::new(name).expect("names have no NUL");
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    assert!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new, so nobody else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len_bytes as u64).expect("a memfd can grow");
    file
}

pub struct Mapping {
    pub address: usize,
    len_bytes: usize,
}

impl Mapping {
    pub fn of(file: &File, offset: usize, len_bytes: usize) -> Self {
        Self::new(len_bytes, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    pub fn private(len_bytes: usize, protection: i32) -> Self {
        Self::new(len_bytes, protection, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    fn new(len_bytes: usize, protection: i32, flags: i32, fd: i32, offset: usize) -> Self {
        let flags = flags | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let address = unsafe { libc::mmap(ptr::null_mut(), len_bytes, protection, flags, fd, offset as _) };
        assert!(address != libc::MAP_FAILED, "mmap of {len_bytes}: {}", std::io::Error::last_os_error());
        Self { address: address as usize, len_bytes }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and references into it borrow from it.
        unsafe { libc::munmap(self.address as _, self.len_bytes) };
    }
}

/// What a device of this process waits for. See `deadlock`.
#[repr(C)]
pub struct Waiting {
    /// When this was written, or 0 while the device is not blocked.
    pub seen_ms: Word,
    pub since_ms: Word,
    pub edge_count: Word,
    pub edges: [Word; RANKS_MAX],
}

/// What one process shows the others.
#[repr(C)]
pub struct Board {
    bell: AtomicU32,
    asleep: AtomicU32,
    pub waiting: [Waiting; 2 * DEVICES_MAX],
    /// The buffer ids of exported allocations that are still alive.
    pub exports: [Word; EXPORTS_MAX],
}

impl Board {
    /// Wakes the process's engine.
    pub fn ring(&self) {
        self.bell.fetch_add(1, SeqCst);
        if self.asleep.load(SeqCst) != 0 {
            // SAFETY: the word is mapped.
            unsafe { libc::syscall(libc::SYS_futex, self.bell.as_ptr(), libc::FUTEX_WAKE, 1) };
        }
    }

    pub fn rings(&self) -> u32 {
        self.bell.load(SeqCst)
    }

    /// Sleeps until there have been more than `rings`.
    pub fn sleep(&self, rings: u32, limit: Option<Duration>) {
        let limit =
            limit.map(|t| libc::timespec { tv_sec: t.as_secs() as _, tv_nsec: t.subsec_nanos() as _ });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        self.asleep.store(1, SeqCst);
        // SAFETY: the word is mapped, and the limit is NULL or a local.
        unsafe { libc::syscall(libc::SYS_futex, self.bell.as_ptr(), libc::FUTEX_WAIT, rings, limit) };
        self.asleep.store(0, SeqCst);
    }
}

/// A process's board, mapped.
pub struct Process(Mapping);

impl Process {
    pub fn of(file: &File) -> Self {
        Self(Mapping::of(file, 0, HEAP_OFFSET))
    }

    pub fn open(address: Address) -> Option<Self> {
        address.open(PROCESS_FILE).map(|file| Self::of(&file))
    }
}

impl Deref for Process {
    type Target = Board;

    fn deref(&self) -> &Board {
        // SAFETY: the mapping is large enough and aligned, and a board is only atomics.
        unsafe { &*(self.0.address as *const Board) }
    }
}

/// A clock that all processes share.
pub fn now_ms() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
