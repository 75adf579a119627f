//! Hints to the processor's cache.

const LINE_BYTES: u64 = 64;

/// Starts bringing in memory that is about to be read. Any address will do.
#[inline]
pub(crate) fn prefetch(address: u64, len_bytes: u64) {
    for line in (address & !(LINE_BYTES - 1)..address.saturating_add(len_bytes)).step_by(LINE_BYTES as usize)
    {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes no memory and never faults, and all of x86-64 has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line as *const i8)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

#[inline]
pub(crate) fn prefetch_value<T: ?Sized>(value: &T) {
    prefetch(std::ptr::from_ref(value).addr() as u64, size_of_val(value) as u64);
}
