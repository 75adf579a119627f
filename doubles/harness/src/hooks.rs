//! The functions of `doubles.h`, which describes them. They abort on a wrong address or handle.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::time::Duration;

use sys_loader::{Library, table};

/// Every byte of new and freed memory, and of what an aborted sender did not send.
pub const POISON: u8 = 0xdb;

table! {
    Hooks
    required {
        fn doubles_alloc(device: *const c_char, len_bytes: usize, exportable: c_int) -> *mut c_void;
        fn doubles_free(address: *mut c_void) -> ();
        fn doubles_write(address: *mut c_void, bytes: *const u8, len_bytes: usize) -> ();
        fn doubles_read(bytes: *mut c_void, address: *const c_void, len_bytes: usize) -> ();
        fn doubles_stream(device: *const c_char) -> *mut c_void;
        fn doubles_default_stream(device: *const c_char) -> *mut c_void;
        fn doubles_stream_write(stream: *mut c_void, address: *mut c_void, bytes: *const u8, len_bytes: usize) -> ();
        fn doubles_stream_delay(stream: *mut c_void, milliseconds: u64) -> ();
        fn doubles_stream_hold(stream: *mut c_void) -> ();
        fn doubles_stream_release(stream: *mut c_void) -> ();
        fn doubles_stream_synchronize(stream: *mut c_void) -> ();
        fn doubles_counter(name: *const c_char) -> u64;
        fn doubles_fault(text: *const c_char) -> ();
    }
    optional {}
}

static HOOKS: LazyLock<Hooks> = LazyLock::new(|| {
    // SAFETY: the library is ours, and the declarations are checked against its header.
    let hooks =
        unsafe { Library::open(None, &["libdoubles.so"]).and_then(|library| Hooks::resolve(&library)) };
    hooks.expect("this process was not started on a doubles::Machine")
});

macro_rules! call {
    ($hook:ident($($argument:expr),*)) => {
        // SAFETY: host pointers come from live slices and strings, and the doubles check the rest.
        unsafe { (HOOKS.$hook)($($argument as _),*) }
    };
}

fn text(text: &str) -> CString {
    CString::new(text).unwrap()
}

/// Writes to any device memory at once.
pub fn write(address: usize, bytes: &[u8]) {
    call!(doubles_write(address, bytes.as_ptr(), bytes.len()));
}

/// Reads any device memory at once.
pub fn read(address: usize, len_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; len_bytes];
    call!(doubles_read(bytes.as_mut_ptr(), address, len_bytes));
    bytes
}

/// A counter of this process, or how often it has called a vendor's function.
pub fn counter(name: &str) -> u64 {
    call!(doubles_counter(text(name).as_ptr()))
}

/// Adds a fault, whose calls count from now. The empty text removes them all.
pub fn fault(fault: &str) {
    call!(doubles_fault(text(fault).as_ptr()));
}

/// Device memory of the test's own, freed on drop.
#[derive(Debug)]
pub struct Memory {
    address: usize,
    len_bytes: usize,
}

impl Memory {
    pub fn new(device: &str, len_bytes: usize) -> Self {
        Self::allocate(device, len_bytes, true)
    }

    /// Memory that CUDA IPC refuses.
    pub fn unexportable(device: &str, len_bytes: usize) -> Self {
        Self::allocate(device, len_bytes, false)
    }

    fn allocate(device: &str, len_bytes: usize, exportable: bool) -> Self {
        let pointer = call!(doubles_alloc(text(device).as_ptr(), len_bytes, exportable));
        Self { address: pointer as usize, len_bytes }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len_bytes == 0
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len_bytes);
        write(self.address + offset, bytes);
    }

    pub fn read(&self) -> Vec<u8> {
        read(self.address, self.len_bytes)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        call!(doubles_free(self.address));
    }
}

/// A stream of the test's own, on which it queues stand-ins for kernels.
#[derive(Debug, Clone, Copy)]
pub struct Stream(usize);

impl Stream {
    pub fn new(device: &str) -> Self {
        Self(call!(doubles_stream(text(device).as_ptr())) as usize)
    }

    /// The stream that the handle 0 means on the device.
    pub fn default_of(device: &str) -> Self {
        Self(call!(doubles_default_stream(text(device).as_ptr())) as usize)
    }

    /// The `CUstream` or `aclrtStream`.
    pub fn handle(&self) -> usize {
        self.0
    }

    pub fn write(&self, address: usize, bytes: &[u8]) {
        call!(doubles_stream_write(self.0, address, bytes.as_ptr(), bytes.len()));
    }

    pub fn delay(&self, time: Duration) {
        call!(doubles_stream_delay(self.0, time.as_millis()));
    }

    /// Nothing queued after this runs until `release`.
    pub fn hold(&self) {
        call!(doubles_stream_hold(self.0));
    }

    pub fn release(&self) {
        call!(doubles_stream_release(self.0));
    }

    pub fn synchronize(&self) {
        call!(doubles_stream_synchronize(self.0));
    }
}
