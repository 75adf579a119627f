//! The kernel for long copies on x86-64. It prefetches into the next run, which the hardware cannot guess.

use std::arch::asm;
use std::arch::x86_64::{
    __cpuid, __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_store_si256,
    _mm256_stream_si256,
};
use std::ptr;
use std::sync::LazyLock;

use crate::layout::Step;

const LINE_BYTES: usize = 64;
/// Shorter runs would leave write-combining buffers partly filled.
const RUN_BYTES_MIN: u64 = 256;
const AHEAD_BYTES: usize = 2048;
/// Steps are worked out this many at a time: between runs, that work would wait for their stores.
const STEPS_AT_ONCE: usize = 64;

/// How the target is written. The source is always prefetched.
type Store = u8;
pub(super) const PLAIN: Store = 0;
pub(super) const PREFETCHED: Store = 1;
pub(super) const NON_TEMPORAL: Store = 2;

/// Whether non-temporal stores are the fast ones. On the Xeons from Skylake to Cooper Lake, family 6 and
/// model 85, plain stores to prefetched lines are a quarter faster from memory, and more from the cache.
pub(super) static STREAMS_WELL: LazyLock<bool> =
    LazyLock::new(|| __cpuid(1).eax & 0x0fff_0ff0 != 0x0005_0650);

#[inline(always)]
pub(super) fn prefetch(address: *const u8, to_write: bool) {
    // SAFETY: a prefetch changes no memory and never faults, and all of x86-64 takes both kinds.
    unsafe {
        if to_write {
            asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        } else {
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        }
    }
}

/// # Safety
/// As for [`super::run`], on a processor with AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn run<const STORE: Store>(mut steps: impl Iterator<Item = Step>) {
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
            let after = planned.get(index + 1).unwrap_or(&step);
            for (left, (source, target)) in (0..step.count).rev().zip(super::runs(step)) {
                let next = match left {
                    0 => (after.source as *const u8, after.target as *const u8),
                    _ => (
                        source.wrapping_offset(step.source_stride as isize),
                        target.cast_const().wrapping_offset(step.target_stride as isize),
                    ),
                };
                // SAFETY: the caller's contract.
                unsafe { copy::<STORE>(source, target, step.len as usize, next) };
            }
        }
        if planned.len() < STEPS_AT_ONCE {
            break;
        }
    }
    if STORE == NON_TEMPORAL {
        _mm_sfence();
    }
}

/// `next` is the source and the target of the following run.
///
/// # Safety
/// `len` bytes, at least a line, are readable at `source` and writable at `target`.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn copy<const STORE: Store>(
    source: *const u8,
    target: *mut u8,
    len: usize,
    next: (*const u8, *const u8),
) {
    let head = target.addr().wrapping_neg() % LINE_BYTES;
    let body_end = len - (len - head) % LINE_BYTES;
    let ahead = AHEAD_BYTES.min(len);
    // SAFETY: head, body and tail divide `len`, and the body's targets are aligned.
    unsafe {
        if head > 0 {
            ptr::copy(source, target, head);
        }
        for at in (head..body_end).step_by(LINE_BYTES) {
            let (coming, offset) = if at + ahead < len {
                ((source, target.cast_const()), at + ahead)
            } else {
                (next, at + ahead - len)
            };
            prefetch(coming.0.wrapping_add(offset), false);
            let (from, to) = (source.add(at).cast::<__m256i>(), target.add(at).cast::<__m256i>());
            let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            if STORE == NON_TEMPORAL {
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            } else {
                if STORE == PREFETCHED {
                    prefetch(coming.1.wrapping_add(offset), true);
                }
                _mm256_store_si256(to, low);
                _mm256_store_si256(to.add(1), high);
            }
        }
        if body_end < len {
            ptr::copy(source.add(body_end), target.add(body_end), len - body_end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No processor uses all three.
    #[test]
    fn each_kind_of_store_copies_every_length_at_every_alignment() {
        if !is_x86_feature_detected!("avx2") {
            return eprintln!("SKIPPED: this processor has no AVX2");
        }
        let bytes: Vec<_> = (0..20_000u32).map(|at| (at % 251) as u8 + 1).collect();
        for (kind, len, shift) in [PLAIN, PREFETCHED, NON_TEMPORAL].into_iter().flat_map(|kind| {
            [255, 256, 257, 319, 2048, 2111, 5000]
                .into_iter()
                .flat_map(move |len| (0..64).map(move |shift| (kind, len, shift)))
        }) {
            let (mut copied, mut expected) = (vec![0u8; 20_000], vec![0u8; 20_000]);
            (0..3).for_each(|row| {
                expected[shift + row * 6000..][..len].copy_from_slice(&bytes[row * 5003..][..len])
            });
            let (source, target) =
                (bytes.as_ptr().expose_provenance(), copied[shift..].as_mut_ptr().expose_provenance());
            let (source, target, len) = (source as u64, target as u64, len as u64);
            let steps = [Step { source, target, len, count: 3, source_stride: 5003, target_stride: 6000 }];
            // SAFETY: three runs lie inside both buffers, and AVX2 was detected.
            unsafe {
                match kind {
                    PLAIN => run::<PLAIN>(steps.into_iter()),
                    PREFETCHED => run::<PREFETCHED>(steps.into_iter()),
                    _ => run::<NON_TEMPORAL>(steps.into_iter()),
                }
            };
            assert!(copied == expected, "kind {kind}, {len} bytes at {shift}");
        }
    }
}
