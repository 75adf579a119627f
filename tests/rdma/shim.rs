//! The knobs of `shim.c`, which stands between the library and libibverbs.

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicI32, Ordering};

use crate::harness::*;

pub fn path() -> String {
    std::env::var("TEST_VERBS_SHIM").unwrap()
}

/// Runs `body` in a process that loads the shim.
pub fn with_shim(site: &Site, body: fn(&Site, &Pipe)) {
    // SAFETY: the scenario's only other threads are those of an idle node.
    unsafe { std::env::set_var("TENSORWIRE_VERBS_LIBRARY", path()) };
    site.spawn(body).join();
}

fn knob(name: &CStr) -> &'static AtomicI32 {
    let path = CString::new(path()).unwrap();
    // SAFETY: every knob is an `atomic_int`, and the library is never closed.
    unsafe {
        let address = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        address.cast::<AtomicI32>().as_ref().expect("the shim has that knob")
    }
}

pub fn set(name: &CStr, value: i32) {
    knob(name).store(value, Ordering::SeqCst);
}

pub fn get(name: &CStr) -> i32 {
    knob(name).load(Ordering::SeqCst)
}
