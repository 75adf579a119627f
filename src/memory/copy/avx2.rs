//! The kernel for long copies on x86-64. It prefetches into the next runs, which the hardware cannot guess.

use std::arch::asm;
use std::arch::x86_64::{__cpuid, _MM_HINT_NTA, _MM_HINT_T0, _mm_prefetch, _mm_sfence};
use std::sync::LazyLock;

use smallvec::SmallVec;

use super::racy;
use crate::layout::CopyStep;

const LINE_BYTES: usize = 64;
/// Shorter runs would leave write-combining buffers partly filled.
const RUN_BYTES_MIN: u64 = 256;
const AHEAD_BYTES: usize = 2048;
/// Beside non-temporal stores on an EPYC, this is a twentieth faster.
const AMD_AHEAD_BYTES: usize = 512;
/// Runs are worked out this many at a time: between two, that work would wait for their stores.
const RUNS_AT_ONCE: usize = 64;
/// Short runs are prefetched this many side by side, which is a third faster on scattered pages.
const SIDE_BY_SIDE: usize = 4;
const SHORT_RUN_BYTES_MAX: usize = 8 << 10;

/// How the target is written. The source is always prefetched.
type Store = u8;
pub(super) const PLAIN: Store = 0;
pub(super) const PREFETCHED: Store = 1;
pub(super) const NON_TEMPORAL: Store = 2;
/// The prefetches are non-temporal too. On an EPYC that gains a twentieth from memory, and loses a quarter
/// on a buffer that should have stayed in the cache.
pub(super) const PASSING: Store = 3;

/// The register holds the start of "AuthenticAMD".
pub(super) static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");

const fn is_non_temporal(store: Store) -> bool {
    matches!(store, NON_TEMPORAL | PASSING)
}

/// Whether non-temporal stores are the fast ones. On the Xeons from Skylake to Cooper Lake, family 6 and
/// model 85, plain stores to prefetched lines are a quarter faster from memory, and more from the cache.
pub(super) static STREAMS_WELL: LazyLock<bool> =
    LazyLock::new(|| __cpuid(1).eax & 0x0fff_0ff0 != 0x0005_0650);

#[derive(Clone, Copy)]
struct Run {
    source: *const u8,
    target: *mut u8,
    len: usize,
}

/// # Safety
/// As for [`super::run`], on a processor with AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn run<const STORE: Store>(steps: impl Iterator<Item = CopyStep>) {
    let mut planned = SmallVec::<[Run; RUNS_AT_ONCE]>::new();
    // SAFETY: the caller's contract.
    let copy_all = |runs: &[Run]| unsafe {
        runs.array_windows::<{ SIDE_BY_SIDE + 1 }>().for_each(|[run, next @ ..]| copy::<STORE>(run, next))
    };
    for step in steps {
        if step.len < RUN_BYTES_MIN {
            // SAFETY: the caller's contract.
            unsafe { super::cached(step) };
            continue;
        }
        for (source, target) in super::runs(step) {
            if planned.len() + SIDE_BY_SIDE == RUNS_AT_ONCE {
                copy_all(&planned);
                planned.drain(..planned.len() - SIDE_BY_SIDE);
            }
            planned.push(Run { source, target, len: step.len as usize });
        }
    }
    if let Some(&last) = planned.last() {
        planned.extend([last; SIDE_BY_SIDE]);
        copy_all(&planned);
    }
    if is_non_temporal(STORE) {
        _mm_sfence();
    }
}

/// # Safety
/// The run, of at least a line, is readable at its source and writable at its target.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn copy<const STORE: Store>(run: &Run, next: &[Run; SIDE_BY_SIDE]) {
    let prefetch_source = |address: *const u8| match STORE {
        PASSING => _mm_prefetch::<_MM_HINT_NTA>(address.cast()),
        _ => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
    };
    if STORE != PREFETCHED && run.len <= SHORT_RUN_BYTES_MAX {
        // Each run gets a part while each of those before it is copied.
        let parts: [_; SIDE_BY_SIDE] = std::array::from_fn(|index| {
            next[index].source.wrapping_add(next[index].len / SIDE_BY_SIDE * (SIDE_BY_SIDE - 1 - index))
        });
        let line = |at: usize| {
            parts[at / LINE_BYTES % SIDE_BY_SIDE].wrapping_add(at / (SIDE_BY_SIDE * LINE_BYTES) * LINE_BYTES)
        };
        // SAFETY: the caller's contract.
        return unsafe { copy_lines::<STORE>(run, |at| prefetch_source(line(at))) };
    }
    let ahead = run.len.min(if is_non_temporal(STORE) && *IS_AMD { AMD_AHEAD_BYTES } else { AHEAD_BYTES });
    let prefetch = |at: usize| {
        let (coming, offset) =
            if at + ahead < run.len { (run, at + ahead) } else { (&next[0], at + ahead - run.len) };
        prefetch_source(coming.source.wrapping_add(offset));
        if STORE == PREFETCHED {
            let address = coming.target.addr().wrapping_add(offset);
            // SAFETY: a prefetch changes no memory and never faults, and all of x86-64 takes this one.
            unsafe { asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags)) };
        }
    };
    // SAFETY: the caller's contract.
    unsafe { copy_lines::<STORE>(run, prefetch) }
}

/// Calls `prefetch` with the offset of each whole line, before it copies that.
///
/// # Safety
/// As for [`copy`].
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn copy_lines<const STORE: Store>(&Run { source, target, len }: &Run, prefetch: impl Fn(usize)) {
    let head = target.addr().wrapping_neg() % LINE_BYTES;
    let body_end = len - (len - head) % LINE_BYTES;
    macro_rules! copy_line {
        ($store:literal, $at:expr) => {
            asm!(
                "vmovdqu {low}, [{source} + {at}]",
                "vmovdqu {high}, [{source} + {at} + 32]",
                concat!($store, " [{target} + {at}], {low}"),
                concat!($store, " [{target} + {at} + 32], {high}"),
                source = in(reg) source,
                target = in(reg) target,
                at = in(reg) $at,
                low = out(ymm_reg) _,
                high = out(ymm_reg) _,
                options(nostack, preserves_flags),
            )
        };
    }
    // SAFETY: head, body and tail divide `len`, and the body's targets are aligned. A line moves in assembly,
    // since the intrinsics count as plain accesses, which may not race; see `racy`.
    unsafe {
        if head > 0 {
            racy::bytes(source, target, head);
        }
        for at in (head..body_end).step_by(LINE_BYTES) {
            prefetch(at);
            if is_non_temporal(STORE) { copy_line!("vmovntdq", at) } else { copy_line!("vmovdqa", at) }
        }
        if body_end < len {
            racy::bytes(source.add(body_end), target.add(body_end), len - body_end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::copy::assert_copies;

    #[test]
    #[ignore = "needs AVX2: run `make test-avx2`"]
    fn any_number_of_runs_is_copied_whole() {
        assert!(is_x86_feature_detected!("avx2"));
        for count in 0..200 {
            let step =
                CopyStep { source: 0, target: 0, len: 300, count, source_stride: 300, target_stride: 300 };
            // SAFETY: the runs lie inside both buffers, and AVX2 was detected.
            assert_copies(300 * 200, step, |step| unsafe { run::<PLAIN>([step].into_iter()) });
        }
    }

    /// No processor uses all four.
    #[test]
    #[ignore = "needs AVX2: run `make test-avx2`"]
    fn each_kind_of_store_copies_every_length_at_every_alignment() {
        assert!(is_x86_feature_detected!("avx2"));
        let kernels: [unsafe fn(_); 4] =
            [run::<PLAIN>, run::<PREFETCHED>, run::<NON_TEMPORAL>, run::<PASSING>];
        let (source_stride, target_stride) = (9003, 10_000);
        for kernel in kernels {
            for len in [255, 256, 257, 319, 2048, 2111, 9000] {
                for target in 0..64 {
                    let step = CopyStep { source: 0, target, len, count: 3, source_stride, target_stride };
                    // SAFETY: the runs lie inside both buffers, and AVX2 was detected.
                    assert_copies(30_000, step, |step| unsafe { kernel([step].into_iter()) });
                }
            }
        }
    }
}
