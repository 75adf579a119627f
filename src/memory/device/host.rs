//! Refuses a device's address that is passed as host memory, which would crash the first copy.
//!
//! The test is a system call, so only processes that may have device memory pay for it.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicU8, Ordering};

use super::VENDORS;
use crate::error::{Result, ensure};

const UNKNOWN: u8 = 0;
const ABSENT: u8 = 1;
const PRESENT: u8 = 2;
static DRIVER: AtomicU8 = AtomicU8::new(UNKNOWN);

pub(super) fn note_driver() {
    DRIVER.store(PRESENT, Ordering::Relaxed);
}

fn has_driver() -> bool {
    unsafe extern "C" fn is_driver(library: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a record whose name is NULL or a C string.
        let name = unsafe { (*library).dlpi_name.as_ref().map(|_| CStr::from_ptr((*library).dlpi_name)) };
        let name = name.unwrap_or_default().to_string_lossy();
        VENDORS.iter().flat_map(|vendor| vendor.driver_libraries).any(|file| name.contains(file)).into()
    }
    if DRIVER.load(Ordering::Relaxed) == UNKNOWN {
        let installed = VENDORS.iter().any(|vendor| std::fs::exists(vendor.driver_file).unwrap_or(false));
        // SAFETY: the callback has the loader's signature, and does not unwind.
        let found = installed || unsafe { libc::dl_iterate_phdr(Some(is_driver), std::ptr::null_mut()) } != 0;
        DRIVER.fetch_max(if found { PRESENT } else { ABSENT }, Ordering::Relaxed);
    }
    DRIVER.load(Ordering::Relaxed) == PRESENT
}

/// Whether the processor can read the byte at `address`.
pub(super) fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel loads the word and reports a fault; with no thread to wake or move, it does no more.
    let result = unsafe {
        let (word, operation) = (address & !3, libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG);
        libc::syscall(libc::SYS_futex, word, operation, 0usize, 0usize, word, 0usize)
    };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

pub(in crate::memory) fn ensure_host(address: u64) -> Result<()> {
    ensure!(
        !has_driver() || is_readable(address),
        InvalidArgument,
        "{address:#x} is not host memory; if it is device memory, name its device"
    );
    Ok(())
}
