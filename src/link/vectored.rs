//! Moves a batch's bytes through a socket, straight from or to its runs unless those are short.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use super::broken;
use crate::error::{Error, Result, ensure};
use crate::layout::Batch;
use crate::memory::copy::{self, STAGING_BYTES, Stores, with_staging};
use crate::os::Fd;

/// Below this mean length the kernel's cost for each run is more than that of a second copy.
const RUN_BYTES_MIN: u64 = 512;

pub(crate) fn len_bytes(runs: &[libc::iovec]) -> u64 {
    runs.iter().map(|run| run.iov_len as u64).sum()
}

/// The runs of a prefix of the range, unless they are too short to be worth it. One more may be added.
pub(crate) fn long_runs(batch: &Batch, range: Range<u64>) -> Option<Vec<libc::iovec>> {
    let runs: Vec<_> = batch.runs(range).take(libc::UIO_MAXIOV as usize - 1).map(copy::iovec).collect();
    (runs.len() == 1 || len_bytes(&runs) >= RUN_BYTES_MIN * runs.len() as u64).then_some(runs)
}

/// Sends a prefix of the runs; 0 if that would block.
///
/// # Safety
/// The runs are readable.
pub(crate) unsafe fn send(socket: &Fd, runs: &mut [libc::iovec]) -> Result<u64> {
    // SAFETY: the caller's contract.
    call(runs, |header| unsafe { libc::sendmsg(socket.as_raw_fd(), header, libc::MSG_NOSIGNAL) })
}

/// Receives a prefix of a non-empty range; 0 if that would block.
///
/// # Safety
/// The batch is writable.
pub(crate) unsafe fn receive(socket: &Fd, batch: &Batch, range: Range<u64>, stores: Stores) -> Result<u64> {
    // SAFETY: the runs are the batch's, for which the caller vouches, or the staging buffer's.
    let fill = |runs: &mut [_]| call(runs, |header| unsafe { libc::recvmsg(socket.as_raw_fd(), header, 0) });
    if !stores.bypass_cache()
        && let Some(mut runs) = long_runs(batch, range.clone())
    {
        return fill(&mut runs);
    }
    with_staging(|address| {
        let len = fill(&mut [copy::iovec((address, STAGING_BYTES.min(range.end - range.start)))])?;
        // SAFETY: the caller's contract, and no more has been received than the staging buffer holds.
        unsafe { copy::scatter(address, batch, range.start..range.start + len, stores) };
        Ok(len)
    })
}

fn call(runs: &mut [libc::iovec], system_call: impl Fn(&mut libc::msghdr) -> isize) -> Result<u64> {
    // SAFETY: all zeros is an empty header.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (runs.as_mut_ptr(), runs.len() as _);
    loop {
        let len = system_call(&mut header);
        if len >= 0 {
            ensure!(len > 0, PeerLost, "the connection was closed");
            return Ok(len as u64);
        }
        let cause = io::Error::last_os_error();
        match cause.raw_os_error() {
            Some(libc::EAGAIN) => return Ok(0),
            Some(libc::EINTR) => {}
            Some(libc::EFAULT) => return Err(Error::os("reach the view's memory", cause)),
            _ => return Err(broken(cause)),
        }
    }
}
