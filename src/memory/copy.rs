//! The copy kernels.
//!
//! Sources may be memory that another process is overwriting after a withdrawal. The bytes are only
//! moved, never looked at, and the check after the copy discards them.

use std::ops::Range;
use std::ptr;

use crate::layout::{Batch, Layout, Step, Stream};

/// A transfer this large does not stay in the cache, so reading its destination first is wasted.
const STREAMING_TRANSFER_BYTES: u64 = 8 << 20;

/// How the destination is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Non-temporal, where the processor has AVX2.
    Streaming,
}

impl Stores {
    pub fn for_transfer(len_bytes: u64) -> Self {
        if len_bytes >= STREAMING_TRANSFER_BYTES { Self::Streaming } else { Self::Cached }
    }
}

/// Appends the bytes of a stream.
///
/// # Safety
/// The stream's memory is readable.
pub(crate) unsafe fn append(source: &Stream, bytes: &mut Vec<u8>) {
    let len = source.len();
    bytes.reserve(len as usize);
    let target = Stream::contiguous(bytes.spare_capacity_mut().as_mut_ptr().expose_provenance() as u64, len);
    // SAFETY: the caller vouches for the source. The target was just reserved, and the copy fills it.
    unsafe {
        run(source.steps(0..len, &target, 0), Stores::Cached);
        bytes.set_len(bytes.len() + len as usize);
    }
}

/// Packs all of a view into the memory at `address`.
///
/// # Safety
/// The view's memory is readable, and its size is writable at `address`.
pub(crate) unsafe fn pack(layout: &Layout, address: u64) {
    let len = layout.len_bytes();
    // SAFETY: the caller's contract.
    unsafe {
        match layout.dense_address() {
            Some(source) => contiguous(source, address, len),
            None => run(layout.stream().steps(0..len, &Stream::contiguous(address, len), 0), Stores::Cached),
        }
    }
}

/// Unpacks the memory at `address` into all of a view.
///
/// # Safety
/// The view's memory is writable, and its size is readable at `address`.
pub(crate) unsafe fn unpack(address: u64, layout: &Layout) {
    let len = layout.len_bytes();
    // SAFETY: the caller's contract.
    unsafe {
        match layout.dense_address() {
            Some(target) => contiguous(address, target, len),
            None => run(Stream::contiguous(address, len).steps(0..len, &layout.stream(), 0), Stores::Cached),
        }
    }
}

/// Packs a range of a batch into the memory at `address`.
///
/// # Safety
/// The batch is readable, and as many bytes as the range has are writable at `address`.
pub(crate) unsafe fn gather(batch: &Batch, range: Range<u64>, address: u64) {
    let (packed, mut at) = (Stream::contiguous(address, range.end - range.start), 0);
    for (index, share) in batch.split(range) {
        let len = share.end - share.start;
        // SAFETY: the caller's contract.
        unsafe { run(batch.stream(index).steps(share, &packed, at), Stores::Cached) };
        at += len;
    }
}

/// Unpacks the memory at `address` into a range of a batch.
///
/// # Safety
/// The batch is writable, and as many bytes as the range has are readable at `address`.
pub(crate) unsafe fn scatter(address: u64, batch: &Batch, range: Range<u64>, stores: Stores) {
    let (packed, mut at) = (Stream::contiguous(address, range.end - range.start), 0);
    let steps = batch.split(range).flat_map(|(index, share)| {
        let start = at;
        at += share.end - share.start;
        packed.steps(start..at, batch.stream(index), share.start)
    });
    // SAFETY: the caller's contract.
    unsafe { run(steps, stores) };
}

/// # Safety
/// `len` bytes are readable at `source` and writable at `target`.
pub(crate) unsafe fn contiguous(source: u64, target: u64, len: u64) {
    // SAFETY: the caller's contract.
    unsafe { ptr::copy(source as *const u8, target as *mut u8, len as usize) };
}

/// A run, for the kernel to copy.
pub(crate) fn iovec((address, len): (u64, u64)) -> libc::iovec {
    libc::iovec { iov_base: address as *mut libc::c_void, iov_len: len as usize }
}

/// Carries out steps. Their stores are visible to other threads when it returns.
///
/// # Safety
/// Every source run is readable, and every target run writable.
pub(crate) unsafe fn run(steps: impl Iterator<Item = Step>, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's contract, and AVX2 was just detected.
        return unsafe { avx2::run(steps) };
    }
    let _ = stores;
    for step in steps {
        // SAFETY: the caller's contract.
        unsafe { cached(step) };
    }
}

/// The source and target of each run of a step.
#[inline(always)]
fn runs(step: Step) -> impl Iterator<Item = (*const u8, *mut u8)> {
    (0..step.count as i64).map(move |index| {
        let source = step.source.wrapping_add_signed(step.source_stride.wrapping_mul(index));
        let target = step.target.wrapping_add_signed(step.target_stride.wrapping_mul(index));
        (source as *const u8, target as *mut u8)
    })
}

/// # Safety
/// As for [`run`].
#[inline]
unsafe fn cached(step: Step) {
    // A constant length makes each run of a transposed view one move, not one call.
    macro_rules! each_run {
        ($len:expr) => {
            // SAFETY: the caller's contract. `copy` allows a peer to fetch its own offer in place.
            runs(step).for_each(|(source, target)| unsafe { ptr::copy(source, target, $len) })
        };
    }
    match step.len {
        1 => each_run!(1),
        2 => each_run!(2),
        4 => each_run!(4),
        8 => each_run!(8),
        16 => each_run!(16),
        len => each_run!(len as usize),
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };
    use std::ptr;

    use crate::layout::Step;

    const LINE_BYTES: usize = 64;
    /// Shorter runs would leave write-combining buffers partly filled.
    const RUN_BYTES_MIN: u64 = 256;
    /// How far the loads are prefetched. Near the end of a run this reaches into the next one, which
    /// the hardware prefetcher cannot guess.
    const AHEAD_BYTES: usize = 2048;
    /// Steps are worked out this many at a time: between runs, that work would wait for their stores.
    const STEPS_AT_ONCE: usize = 64;

    /// # Safety
    /// As for [`super::run`], on a processor with AVX2.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn run(mut steps: impl Iterator<Item = Step>) {
        let mut planned = smallvec::SmallVec::<[Step; STEPS_AT_ONCE]>::new();
        loop {
            planned.clear();
            planned.extend(steps.by_ref().take(STEPS_AT_ONCE));
            for (index, &step) in planned.iter().enumerate() {
                if step.len < RUN_BYTES_MIN {
                    // SAFETY: the caller's contract.
                    unsafe { super::cached(step) };
                    continue;
                }
                let after = planned.get(index + 1).map_or(step.source, |next| next.source) as *const u8;
                for (left, (source, target)) in (0..step.count).rev().zip(super::runs(step)) {
                    let next =
                        if left > 0 { source.wrapping_offset(step.source_stride as isize) } else { after };
                    // SAFETY: the caller's contract.
                    unsafe { stream(source, target, step.len as usize, next) };
                }
            }
            if planned.len() < STEPS_AT_ONCE {
                return _mm_sfence();
            }
        }
    }

    /// # Safety
    /// `len` bytes, at least a line, are readable at `source` and writable at `target`.
    #[target_feature(enable = "avx2")]
    #[inline]
    unsafe fn stream(source: *const u8, target: *mut u8, len: usize, next: *const u8) {
        let head = target.addr().wrapping_neg() % LINE_BYTES;
        let body_end = len - (len - head) % LINE_BYTES;
        let ahead = AHEAD_BYTES.min(len);
        // SAFETY: head, body and tail divide `len`, and the body's targets are aligned. A prefetch never faults.
        unsafe {
            if head > 0 {
                ptr::copy(source, target, head);
            }
            for at in (head..body_end).step_by(LINE_BYTES) {
                let coming = if at + ahead < len {
                    source.wrapping_add(at + ahead)
                } else {
                    next.wrapping_add(at + ahead - len)
                };
                _mm_prefetch::<_MM_HINT_T0>(coming.cast());
                let (from, to) = (source.add(at).cast::<__m256i>(), target.add(at).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            }
            if body_end < len {
                ptr::copy(source.add(body_end), target.add(body_end), len - body_end);
            }
        }
    }
}
