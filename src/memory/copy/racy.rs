//! Moves of bytes that other threads may be reading or writing.
//!
//! Safe code can use a view from any number of threads and ops at once, so a plain load or store of its
//! memory could be a data race. Rust has no atomic `memcpy`. These moves are machine code that the compiler
//! cannot see into, and whatever that code does, a loop of relaxed `AtomicU8` loads and stores could have done.
//! So a race leaves in each byte one of the values that were written to it, and is no undefined behaviour.
//! They are the instructions that `ptr::copy` compiles to.

use std::arch::asm;

/// Like `ptr::copy`.
///
/// # Safety
/// `len` bytes are readable at `source` and writable at `target`. Whatever else touches them meanwhile is
/// atomic for each byte, or only reads the source.
#[inline(always)]
pub(crate) unsafe fn bytes(source: *const u8, target: *mut u8, len: usize) {
    // Called by name, the compiler would take it for a plain copy, and assume that nothing races with it.
    let mut memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the block is empty, so the address is still that of `memmove`, for which the caller vouches.
    unsafe {
        asm!("/* {} */", inout(reg) memmove, options(pure, nomem, nostack, preserves_flags));
        memmove(target.cast(), source.cast(), len);
    }
}

/// [`bytes`] without a call, for a length of 1, 2, 4, 8 or 16.
///
/// # Safety
/// As for [`bytes`].
#[inline(always)]
pub(super) unsafe fn word<const LEN: usize>(source: *const u8, target: *mut u8) {
    #[allow(unused_macros, reason = "other processors make the call")]
    macro_rules! through {
        ($register:ident, $load:literal, $store:literal) => {
            asm!(
                $load,
                $store,
                source = in(reg) source,
                target = in(reg) target,
                word = out($register) _,
                options(nostack, preserves_flags),
            )
        };
    }
    // SAFETY: the caller's contract. Each pair loads `LEN` bytes at any alignment, and stores them.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match LEN {
            1 => return through!(reg, "movzx {word:e}, byte ptr [{source}]", "mov [{target}], {word:l}"),
            2 => return through!(reg, "movzx {word:e}, word ptr [{source}]", "mov [{target}], {word:x}"),
            4 => return through!(reg, "mov {word:e}, [{source}]", "mov [{target}], {word:e}"),
            8 => return through!(reg, "mov {word:r}, [{source}]", "mov [{target}], {word:r}"),
            _ => {}
        }
        #[cfg(target_arch = "aarch64")]
        match LEN {
            1 => return through!(reg, "ldrb {word:w}, [{source}]", "strb {word:w}, [{target}]"),
            2 => return through!(reg, "ldrh {word:w}, [{source}]", "strh {word:w}, [{target}]"),
            4 => return through!(reg, "ldr {word:w}, [{source}]", "str {word:w}, [{target}]"),
            8 => return through!(reg, "ldr {word:x}, [{source}]", "str {word:x}, [{target}]"),
            _ => {}
        }
        if LEN == 16 {
            // Not a vector register: among AVX2 code, an SSE instruction stalls some processors.
            word::<8>(source, target);
            word::<8>(source.add(8), target.add(8));
        } else {
            bytes(source, target, LEN);
        }
    }
}
