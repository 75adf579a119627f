//! The end of a pull.
//!
//! Whatever may still touch a pull's memory holds its completion, and the completion fires when it
//! is dropped. So a pull ends exactly once, only after the transport has let go, on every path.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result, error};
use crate::layout::Batch;
use crate::os::thread::lock;

/// How a pull has ended, or why all of it has failed.
pub(crate) type Landed = Result<Pulled>;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Pulled {
    /// The pieces that failed on their own.
    pub failures: Vec<PieceFailure>,
    /// The bytes came over the fallback of the link's transport.
    pub used_fallback: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct PieceFailure {
    pub index: u32,
    pub error: Error,
    /// If the piece is asked for again on this link, the channel takes another path.
    pub is_retryable: bool,
}

/// How far a pull may have written into each of its pieces, and so what has to be cleared if one fails.
///
/// Every transport fills a piece roughly from its start, so one high-water mark for each is close enough.
pub(crate) struct Watermarks(Box<[AtomicU64]>);

impl Watermarks {
    pub fn new(pieces: usize) -> Self {
        Self((0..pieces).map(|_| AtomicU64::new(0)).collect())
    }

    /// No byte of the piece from here on has been written. It is final once the pull's completion has fired.
    pub fn get(&self, index: usize) -> u64 {
        self.0[index].load(Ordering::Relaxed)
    }
}

pub(crate) struct Completion {
    pub len_bytes: u64,
    settled_bytes: AtomicU64,
    aborted: AtomicBool,
    landed: Mutex<Landed>,
    watermarks: Option<Arc<Watermarks>>,
    fire: Option<Box<dyn FnOnce(Landed) + Send + Sync>>,
}

impl Completion {
    pub fn new(len_bytes: u64, fire: impl FnOnce(Landed) + Send + Sync + 'static) -> Arc<Self> {
        Self::with_watermarks(len_bytes, None, fire)
    }

    pub fn with_watermarks(
        len_bytes: u64,
        watermarks: Option<Arc<Watermarks>>,
        fire: impl FnOnce(Landed) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            len_bytes,
            settled_bytes: AtomicU64::new(0),
            aborted: AtomicBool::new(false),
            landed: Mutex::new(Ok(Pulled::default())),
            watermarks,
            fire: Some(Box::new(fire)),
        })
    }

    /// Bytes of a piece below `end` have been written, or are about to be.
    pub fn touch(&self, index: u32, end: u64) {
        if let Some(marks) = &self.watermarks {
            marks.0[index as usize].fetch_max(end, Ordering::Relaxed);
        }
    }

    /// [`Self::touch`] for a range of a batch, whose SG lists are the pieces with these indices.
    pub fn touch_batch(&self, targets: &Batch, indices: &[u32], range: Range<u64>) {
        if !range.is_empty() {
            targets.split(range).for_each(|(piece, share)| self.touch(indices[piece], share.end));
        }
    }

    /// Counts bytes that have landed, or that belong to a piece that has failed.
    pub fn settle(&self, len_bytes: u64) {
        self.settled_bytes.fetch_add(len_bytes, Ordering::Relaxed);
    }

    /// Fails one piece. Its first failure stands.
    pub fn fail_piece(&self, index: u32, error: Error) {
        self.add_failure(PieceFailure { index, error, is_retryable: false });
    }

    /// [`Self::fail_piece`], for a failure that may be retryable.
    pub fn add_failure(&self, failure: PieceFailure) {
        if let Ok(Pulled { failures, .. }) = &mut *lock(&self.landed)
            && failures.iter().all(|earlier| earlier.index != failure.index)
        {
            failures.push(failure);
        }
    }

    /// Says that the bytes come over the fallback transport.
    pub fn mark_fallback(&self) {
        if let Ok(pulled) = &mut *lock(&self.landed) {
            pulled.used_fallback = true;
        }
    }

    /// Takes over the outcome of a pull of some of this one's bytes. It settles none of them.
    pub fn merge(&self, part: Landed) {
        match part {
            Ok(Pulled { failures, used_fallback }) => {
                failures.into_iter().for_each(|failure| self.add_failure(failure));
                if used_fallback {
                    self.mark_fallback();
                }
            }
            Err(cause) => self.abort(&cause),
        }
    }

    /// Fails the whole pull. The first cause stands.
    pub fn abort(&self, cause: &Error) {
        if !self.aborted.swap(true, Ordering::Relaxed) {
            *lock(&self.landed) = Err(cause.clone());
        }
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::Relaxed)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        let mut landed = std::mem::replace(&mut *lock(&self.landed), Ok(Pulled::default()));
        let (settled_bytes, len_bytes) = (*self.settled_bytes.get_mut(), self.len_bytes);
        if landed.is_ok() && settled_bytes != len_bytes {
            landed = Err(error!(Internal, "the transport let go after {settled_bytes} of {len_bytes} bytes"));
        }
        if let Some(fire) = self.fire.take() {
            fire(landed);
        }
    }
}
