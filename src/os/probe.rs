//! Asks the kernel about memory whose owner may be wrong about it.

/// Whether a write to this address would not fault. No byte changes.
pub(crate) fn is_writable(address: usize) -> bool {
    let (word, unused) = (address & !3, 0_u32);
    let or_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let op = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address, and atomically sets no bit of its word. Nobody waits on
    // `unused`, and whoever waits on the word must expect to be woken for nothing.
    let woken = unsafe { libc::syscall(libc::SYS_futex, &raw const unused, op, 0, 0_usize, word, or_zero) };
    woken >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
