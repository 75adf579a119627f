//! Completion queues, for event loops.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::error::Result;
use crate::os::Waker;
use crate::os::fork::ForkGuard;
use crate::os::thread::{lock, wait_while};

#[derive(Debug)]
struct Inner {
    waker: Waker,
    tags: ForkGuard<(Mutex<VecDeque<u64>>, Condvar)>,
}

/// The tags of ops that have ended; see [`Op::notify`](super::Op::notify). Clones share the queue.
///
/// Its descriptor is readable exactly while tags wait. It holds at most one tag for each `notify`.
#[derive(Debug, Clone)]
pub struct Queue(Arc<Inner>);

impl Queue {
    /// An empty queue, which can serve ops of any peer.
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(Inner { waker: Waker::new()?, tags: ForkGuard::new(Default::default()) })))
    }

    /// Takes up to `max` tags, oldest first, waiting up to `timeout` for the first.
    pub fn poll(&self, max: usize, timeout: Duration) -> Result<Vec<u64>> {
        let (tags, arrived) = self.0.tags.get()?;
        let mut tags = wait_while(arrived, lock(tags), timeout, |tags| tags.is_empty());
        let count = max.min(tags.len());
        if count > 0 && count == tags.len() {
            self.0.waker.clear();
        }
        Ok(tags.drain(..count).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.tags.get().map_or(true, |tags| lock(&tags.0).is_empty())
    }

    pub(crate) fn push(&self, tag: u64) {
        let Ok((tags, arrived)) = self.0.tags.get() else { return };
        let mut tags = lock(tags);
        if tags.is_empty() {
            self.0.waker.wake();
            arrived.notify_all();
        }
        tags.push_back(tag);
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.waker.as_fd()
    }
}
