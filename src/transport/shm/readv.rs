//! Reading another process with `process_vm_readv`.
//!
//! The pid comes from the kernel (`SO_PEERCRED`), since one that the owner reported would name another
//! process across pid namespaces. A reused pid cannot give wrong bytes either: a read counts only if
//! the owner answers the check afterwards, or its offer table still stands, and so it was alive throughout.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use crate::error::{Error, ErrorKind, Result, error};
use crate::layout::SgList;
use crate::memory::copy::{self, STAGING_BYTES, Stores, iovec, with_staging};

#[derive(Debug)]
pub(crate) struct Process {
    pid: libc::pid_t,
    readable: AtomicBool,
}

impl Process {
    /// Tries to read a word whose value the process has told.
    pub fn probe(pid: Option<libc::pid_t>, address: u64, expected: u64) -> Self {
        let process = Self { pid: pid.unwrap_or(0), readable: AtomicBool::new(false) };
        let read = pid.map(|_| process.read_word(address));
        if let Some(Err(error)) = &read {
            tracing::debug!(%error, "ordinary memory of this owner will go through the ring");
        }
        process.readable.store(read == Some(Ok(expected)), Ordering::Relaxed);
        process
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut word = 0u64;
        let target = SgList::contiguous((&raw mut word).expose_provenance() as u64, 8);
        // SAFETY: the target is `word`.
        unsafe { self.read_directly(&SgList::contiguous(address, 8), 0..8, &target, 0) }.map(|()| word)
    }

    pub fn is_readable(&self) -> bool {
        self.readable.load(Ordering::Relaxed)
    }

    /// Copies a range of `source`, which is in that process, to the same range of `target`.
    ///
    /// # Safety
    /// `target` is writable.
    pub unsafe fn read(
        &self,
        source: &SgList,
        target: &SgList,
        range: Range<u64>,
        stores: Stores,
    ) -> Result<()> {
        if !stores.bypass_cache() {
            // SAFETY: the caller's contract.
            return unsafe { self.read_directly(source, range.clone(), target, range.start) };
        }
        with_staging(|address| {
            for start in range.clone().step_by(STAGING_BYTES as usize) {
                let len = STAGING_BYTES.min(range.end - start);
                let staged = SgList::contiguous(address, len);
                // SAFETY: the caller vouches for the target, and `len` bytes fit the staging buffer.
                unsafe {
                    self.read_directly(source, start..start + len, &staged, 0)?;
                    copy::run(staged.steps(0..len, target, start), Stores::Streaming);
                }
            }
            Ok(())
        })
    }

    /// Has the kernel copy a range of `source` to `target`, from its byte `at` on.
    ///
    /// # Safety
    /// `target` is writable.
    unsafe fn read_directly(
        &self,
        source: &SgList,
        range: Range<u64>,
        target: &SgList,
        at: u64,
    ) -> Result<()> {
        let len_bytes = range.end - range.start;
        // SAFETY: the caller's contract.
        unsafe { self.read_runs(source.runs(range), target.runs(at..at + len_bytes), len_bytes) }
    }

    /// Has the kernel copy runs of that process to runs of this one. Each side's make up `len_bytes`.
    ///
    /// # Safety
    /// The targets are writable.
    pub unsafe fn read_runs(
        &self,
        mut sources: impl Iterator<Item = (u64, u64)>,
        mut targets: impl Iterator<Item = (u64, u64)>,
        mut len_bytes: u64,
    ) -> Result<()> {
        let (mut remote, mut local) = (Runs::default(), Runs::default());
        while len_bytes > 0 {
            // SAFETY: the caller vouches for the local runs, and the kernel checks the remote ones.
            let len = unsafe { readv(self.pid, local.top_up(&mut targets), remote.top_up(&mut sources)) };
            // After a short count the next call starts at the bad page, and fails.
            if len <= 0 {
                return Err(self.failure(io::Error::last_os_error()));
            }
            len_bytes -= len as u64;
            if len_bytes > 0 {
                remote.advance(len as usize);
                local.advance(len as usize);
            }
        }
        Ok(())
    }

    fn failure(&self, cause: io::Error) -> Error {
        let kind = match cause.raw_os_error() {
            Some(libc::ESRCH) => return error!(PeerLost, "its process has ended"),
            Some(libc::EFAULT) => ErrorKind::Io,
            // Whatever forbids the call does not affect the ring, which later reads take.
            _ => {
                self.readable.store(false, Ordering::Relaxed);
                ErrorKind::Unsupported
            }
        };
        Error::new(kind, format!("cannot read the owner's memory into the view: {cause}"))
    }
}

/// One side's runs of the next system call.
#[derive(Default)]
struct Runs(SmallVec<[libc::iovec; 4]>);

impl Runs {
    fn top_up(&mut self, runs: impl Iterator<Item = (u64, u64)>) -> &[libc::iovec] {
        for run in runs.take(libc::UIO_MAXIOV as usize - self.0.len()).map(iovec) {
            match self.0.last_mut() {
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == run.iov_base => {
                    last.iov_len += run.iov_len
                }
                _ => self.0.push(run),
            }
        }
        &self.0
    }

    fn advance(&mut self, mut len_bytes: usize) {
        self.0.retain(|run| {
            let len = len_bytes.min(run.iov_len);
            (run.iov_base, run.iov_len) = (run.iov_base.wrapping_byte_add(len), run.iov_len - len);
            len_bytes -= len;
            run.iov_len > 0
        });
    }
}

/// # Safety
/// The local runs are writable.
unsafe fn readv(pid: libc::pid_t, local: &[libc::iovec], remote: &[libc::iovec]) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        libc::process_vm_readv(pid, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
    }
}

/// What keeps processes of this machine from reading each other, if anything is known to.
pub(super) fn obstacle() -> Option<String> {
    const EFFECT: &str = "so ordinary memory goes through the ring, which also uses a core of the owner; \
                          tensors from `empty` are not affected";
    let word = 1u64;
    let (pid, address) = (std::process::id() as libc::pid_t, (&raw const word).expose_provenance() as u64);
    if !Process::probe(Some(pid), address, word).is_readable() {
        return Some(format!("process_vm_readv is forbidden, {EFFECT}; allow it in the seccomp profile"));
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?;
    let scope = scope.trim();
    (scope != "0").then(|| {
        format!("kernel.yama.ptrace_scope is {scope}, {EFFECT}; set it to 0 or grant CAP_SYS_PTRACE")
    })
}
