//! Moves of bytes that other threads may be reading or writing.
//!
//! Safe code can use a view from any number of threads and ops at once, so a plain load or store of its
//! memory could be a data race. Rust has no atomic `memcpy`. These moves are machine code that the compiler
//! cannot see into, and whatever that code does, a loop of relaxed `AtomicU8` loads and stores could have done.
//! So a race leaves in each byte one of the values that were written to it, and is no undefined behaviour.
//! They are the instructions that `ptr::copy` compiles to.

use std::arch::asm;

use crate::layout::CopyStep;

/// Like `ptr::copy`.
///
/// # Safety
/// `len` bytes are readable at `source` and writable at `target`. Whatever else touches them meanwhile is
/// atomic for each byte, or only reads the source.
#[inline(always)]
#[expect(clippy::pointers_in_nomem_asm_block, reason = "the block follows no pointer")]
pub(crate) unsafe fn bytes(source: *const u8, target: *mut u8, len: usize) {
    // Called by name, the compiler would take it for a plain copy, and assume that nothing races with it.
    let mut memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the block is empty, so the address is still that of `memmove`, for which the caller vouches.
    unsafe {
        asm!("/* {} */", inout(reg) memmove, options(pure, nomem, nostack, preserves_flags));
        memmove(target.cast(), source.cast(), len);
    }
}

/// [`bytes`] for each run of a step, whose runs have `LEN` bytes: 1, 2, 4, 8 or 16.
///
/// # Safety
/// As for [`bytes`].
// Inlined among AVX2 code, its SSE instructions would stall some processors.
#[inline(never)]
pub(super) unsafe fn words<const LEN: usize>(step: CopyStep) {
    let CopyStep { mut source, mut target, count, source_stride, target_stride, .. } = step;
    // SAFETY: the caller's contract; each run is moved once. The compiler unrolls no loop of assembly.
    unsafe {
        for _ in 0..count / 2 {
            word::<LEN>(source, 0, target, 0);
            word::<LEN>(source, source_stride, target, target_stride);
            source = source.wrapping_add_signed(source_stride.wrapping_mul(2));
            target = target.wrapping_add_signed(target_stride.wrapping_mul(2));
        }
        if count % 2 == 1 {
            word::<LEN>(source, 0, target, 0);
        }
    }
}

/// # Safety
/// As for [`bytes`], at `source + from` and `target + to`.
#[inline(always)]
unsafe fn word<const LEN: usize>(source: u64, from: i64, target: u64, to: i64) {
    #[allow(unused_macros, reason = "other processors call `bytes`")]
    macro_rules! through {
        ($register:ident, $load:literal, $store:literal) => {
            return asm!(
                $load,
                $store,
                source = in(reg) source,
                from = in(reg) from,
                target = in(reg) target,
                to = in(reg) to,
                word = out($register) _,
                options(nostack, preserves_flags),
            )
        };
    }
    // SAFETY: the caller's contract. Each pair loads `LEN` bytes at any alignment, and stores them.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match LEN {
            1 => through!(
                reg,
                "movzx {word:e}, byte ptr [{source} + {from}]",
                "mov [{target} + {to}], {word:l}"
            ),
            2 => through!(
                reg,
                "movzx {word:e}, word ptr [{source} + {from}]",
                "mov [{target} + {to}], {word:x}"
            ),
            4 => through!(reg, "mov {word:e}, [{source} + {from}]", "mov [{target} + {to}], {word:e}"),
            8 => through!(reg, "mov {word:r}, [{source} + {from}]", "mov [{target} + {to}], {word:r}"),
            16 => through!(xmm_reg, "movups {word}, [{source} + {from}]", "movups [{target} + {to}], {word}"),
            _ => {}
        }
        #[cfg(target_arch = "aarch64")]
        match LEN {
            1 => through!(reg, "ldrb {word:w}, [{source}, {from}]", "strb {word:w}, [{target}, {to}]"),
            2 => through!(reg, "ldrh {word:w}, [{source}, {from}]", "strh {word:w}, [{target}, {to}]"),
            4 => through!(reg, "ldr {word:w}, [{source}, {from}]", "str {word:w}, [{target}, {to}]"),
            8 => through!(reg, "ldr {word:x}, [{source}, {from}]", "str {word:x}, [{target}, {to}]"),
            16 => through!(vreg, "ldr {word:q}, [{source}, {from}]", "str {word:q}, [{target}, {to}]"),
            _ => {}
        }
        bytes(source.wrapping_add_signed(from) as _, target.wrapping_add_signed(to) as _, LEN);
    }
}

#[cfg(test)]
mod tests {
    use crate::layout::CopyStep;
    use crate::memory::copy::{Stores, assert_copies, run};

    #[test]
    fn short_runs_are_copied_at_any_stride_and_no_further() {
        for len in [1, 2, 3, 4, 8, 16] {
            for count in 0..6 {
                let step =
                    CopyStep { source: 150, target: 1, len, count, source_stride: -23, target_stride: 17 };
                // SAFETY: the runs lie inside both buffers.
                assert_copies(200, step, |step| unsafe { run([step].into_iter(), Stores::Cached) });
            }
        }
    }
}
