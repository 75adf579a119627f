//! The copy kernels.
//!
//! Either side may be memory that another thread or process is using. So every access is one of [`racy`], or
//! assembly for which the same holds. What a source held after its withdrawal fails the check after the copy,
//! and is then cleared.

#[cfg(target_arch = "x86_64")]
mod avx2;
pub(crate) mod racy;

use std::cell::Cell;
use std::ops::Range;

use crate::layout::{Batch, CopyStep, Layout, SgList};

/// A transfer this large does not stay in the cache, so reading its destination first is wasted.
const STREAMING_TRANSFER_BYTES: u64 = 8 << 20;
pub(crate) const STAGING_BYTES: u64 = 256 << 10;

/// How the destination is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// It will not stay in the cache, so stores go past that where they are faster so.
    Streaming,
    /// Likewise, and neither will the source, which is no buffer of ours.
    Passing,
    /// It is a buffer that is about to be read, and the source is not in the cache.
    Packing,
}

impl Stores {
    pub fn for_transfer(len_bytes: u64) -> Self {
        if len_bytes >= STREAMING_TRANSFER_BYTES { Self::Streaming } else { Self::Cached }
    }

    /// For a copy straight from one tensor to another.
    pub fn between_tensors(len_bytes: u64) -> Self {
        if len_bytes >= STREAMING_TRANSFER_BYTES { Self::Passing } else { Self::Cached }
    }

    /// Whether they go past the cache on this processor. The kernel's never do, so it is then faster to have
    /// the kernel fill the staging buffer, and to copy a second time.
    pub fn bypass_cache(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self, Self::Streaming | Self::Passing)
            && is_x86_feature_detected!("avx2")
            && *avx2::STREAMS_WELL;
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

/// Calls `work` with the address of [`STAGING_BYTES`] that nothing else uses meanwhile. The buffer is this
/// thread's, and stays in its core's cache, for bytes on their way to or from the kernel.
pub(crate) fn with_staging<T>(work: impl FnOnce(u64) -> T) -> T {
    thread_local!(static STAGING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    // A caller's thread may be ending, and have no locals any more.
    let mut buffer = STAGING.try_with(Cell::take).unwrap_or_default();
    buffer.resize(STAGING_BYTES as usize + 4096, 0);
    // Tensors start near the start of a page. On an EPYC, a copy to just past the same offset is a third as fast.
    let start = buffer.as_mut_ptr().expose_provenance() as u64;
    let result = work(start + 2048u64.wrapping_sub(start) % 4096);
    let _ = STAGING.try_with(|staging| staging.set(buffer));
    result
}

/// A source of this many zeros.
pub(crate) fn zeros(len: u64) -> SgList {
    static ZEROS: [u8; 64 << 10] = [0; _];
    SgList::cycling(ZEROS.as_ptr().expose_provenance() as u64, ZEROS.len() as u64, len)
}

/// Writes zeros over a range of an SG list.
///
/// # Safety
/// The SG list's memory is writable.
pub(crate) unsafe fn clear(target: &SgList, range: Range<u64>, stores: Stores) {
    let len = range.end - range.start;
    // SAFETY: the caller vouches for the target, and the source is static.
    unsafe { run(zeros(len).steps(0..len, target, range.start), stores) };
}

/// Appends the bytes of an SG list.
///
/// # Safety
/// The SG list's memory is readable.
pub(crate) unsafe fn append(source: &SgList, bytes: &mut Vec<u8>) {
    let len = source.len();
    bytes.reserve(len as usize);
    let target = SgList::contiguous(bytes.spare_capacity_mut().as_mut_ptr().expose_provenance() as u64, len);
    // SAFETY: the caller vouches for the source. The target was just reserved, and the copy fills it.
    unsafe {
        run(source.steps(0..len, &target, 0), Stores::Cached);
        bytes.set_len(bytes.len() + len as usize);
    }
}

/// [`append`] for a range of a batch.
///
/// # Safety
/// The batch is readable.
pub(crate) unsafe fn append_range(source: &Batch, range: Range<u64>, bytes: &mut Vec<u8>) {
    let len = (range.end - range.start) as usize;
    bytes.reserve(len);
    let target = bytes.spare_capacity_mut().as_mut_ptr().expose_provenance() as u64;
    // SAFETY: the caller vouches for the source. The target was just reserved, and the copy fills it.
    unsafe {
        gather(source, range, target, Stores::Cached);
        bytes.set_len(bytes.len() + len);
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
            None => run(layout.sg_list().steps(0..len, &SgList::contiguous(address, len), 0), Stores::Cached),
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
            None => run(SgList::contiguous(address, len).steps(0..len, &layout.sg_list(), 0), Stores::Cached),
        }
    }
}

/// Packs a range of a batch into the memory at `address`.
///
/// # Safety
/// The batch is readable, and as many bytes as the range has are writable at `address`.
pub(crate) unsafe fn gather(batch: &Batch, range: Range<u64>, address: u64, stores: Stores) {
    let (packed, mut at) = (SgList::contiguous(address, range.end - range.start), 0);
    for (index, share) in batch.split(range) {
        let len = share.end - share.start;
        // SAFETY: the caller's contract.
        unsafe { run(batch.sg_list(index).steps(share, &packed, at), stores) };
        at += len;
    }
}

/// Unpacks the memory at `address` into a range of a batch.
///
/// # Safety
/// The batch is writable, and as many bytes as the range has are readable at `address`.
pub(crate) unsafe fn scatter(address: u64, batch: &Batch, range: Range<u64>, stores: Stores) {
    let (packed, mut at) = (SgList::contiguous(address, range.end - range.start), 0);
    let steps = batch.split(range).flat_map(|(index, share)| {
        let start = at;
        at += share.end - share.start;
        packed.steps(start..at, batch.sg_list(index), share.start)
    });
    // SAFETY: the caller's contract.
    unsafe { run(steps, stores) };
}

/// # Safety
/// `len` bytes are readable at `source` and writable at `target`.
pub(crate) unsafe fn contiguous(source: u64, target: u64, len: u64) {
    // SAFETY: the caller's contract.
    unsafe { racy::bytes(source as *const u8, target as *mut u8, len as usize) };
}

/// A run, for the kernel to copy.
pub(crate) fn iovec((address, len): (u64, u64)) -> libc::iovec {
    libc::iovec { iov_base: address as *mut libc::c_void, iov_len: len as usize }
}

/// Carries out steps. Their stores are visible to other threads when it returns.
///
/// # Safety
/// Every source run is readable, and every target run writable.
pub(crate) unsafe fn run(steps: impl Iterator<Item = CopyStep>, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores != Stores::Cached && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's contract, and AVX2 was just detected.
        return unsafe {
            match stores {
                _ if !*avx2::STREAMS_WELL => avx2::run::<{ avx2::PREFETCHED }>(steps),
                Stores::Passing if *avx2::IS_AMD => avx2::run::<{ avx2::PASSING }>(steps),
                Stores::Streaming | Stores::Passing => avx2::run::<{ avx2::NON_TEMPORAL }>(steps),
                _ => avx2::run::<{ avx2::PLAIN }>(steps),
            }
        };
    }
    let _ = stores;
    for step in steps {
        // SAFETY: the caller's contract.
        unsafe { cached(step) };
    }
}

/// The source and target of each run of a step.
#[inline(always)]
fn runs(step: CopyStep) -> impl Iterator<Item = (*const u8, *mut u8)> {
    (0..step.count as i64).map(move |index| {
        let source = step.source.wrapping_add_signed(step.source_stride.wrapping_mul(index));
        let target = step.target.wrapping_add_signed(step.target_stride.wrapping_mul(index));
        (source as *const u8, target as *mut u8)
    })
}

/// # Safety
/// As for [`run`].
#[inline]
unsafe fn cached(step: CopyStep) {
    // SAFETY: the caller's contract. The two sides may be the same, as when a peer fetches its own offer in place.
    unsafe {
        // A constant length makes each run of a transposed view one move, not one call.
        match step.len {
            1 => racy::words::<1>(step),
            2 => racy::words::<2>(step),
            4 => racy::words::<4>(step),
            8 => racy::words::<8>(step),
            16 => racy::words::<16>(step),
            len => runs(step).for_each(|(source, target)| racy::bytes(source, target, len as usize)),
        }
    }
}

/// Has `kernel` carry out a step between two buffers of `buffer_bytes`, and checks every byte of the target.
/// The step's addresses are offsets, and the kernel is called only if its runs lie inside the buffers.
#[cfg(test)]
fn assert_copies(buffer_bytes: usize, step: CopyStep, kernel: impl FnOnce(CopyStep)) {
    let bytes: Vec<_> = (0..buffer_bytes).map(|at| (at % 251) as u8 + 1).collect();
    let (mut copied, mut expected, len) = (vec![0; buffer_bytes], vec![0; buffer_bytes], step.len as usize);
    for index in 0..step.count as i64 {
        let source = (step.source as i64 + index * step.source_stride) as usize;
        let target = (step.target as i64 + index * step.target_stride) as usize;
        expected[target..][..len].copy_from_slice(&bytes[source..][..len]);
    }
    let [source, target] = [bytes.as_ptr(), copied.as_mut_ptr()].map(|at| at.expose_provenance() as u64);
    kernel(CopyStep { source: source + step.source, target: target + step.target, ..step });
    assert!(copied == expected, "{step:?}");
}
