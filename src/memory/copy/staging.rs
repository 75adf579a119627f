//! A buffer for each thread that stays in its core's cache, for bytes on their way to or from the kernel.

use std::cell::Cell;

pub(crate) const STAGING_BYTES: u64 = 256 << 10;

thread_local! {
    static STAGING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Calls `work` with the address of [`STAGING_BYTES`] that nothing else uses meanwhile.
pub(crate) fn with_staging<T>(work: impl FnOnce(u64) -> T) -> T {
    // A caller's thread may be ending, and have no locals any more.
    let mut buffer = STAGING.try_with(Cell::take).unwrap_or_default();
    buffer.resize(STAGING_BYTES as usize, 0);
    let result = work(buffer.as_mut_ptr().expose_provenance() as u64);
    let _ = STAGING.try_with(|staging| staging.set(buffer));
    result
}
