//! The log records of a scenario, as C and Python read them.

use std::ffi::{CStr, c_char, c_int};

/// `tw_log_record`.
#[repr(C)]
struct Record {
    struct_size: usize,
    unread: [u64; 3],
    message: *const c_char,
}

unsafe extern "C" {
    fn tw_log_open(level: u32, out_fd: *mut c_int) -> i32;
    fn tw_log_next(out_record: *mut Record) -> i32;
}

/// This process's warnings and errors.
pub struct Warnings(());

impl Warnings {
    pub fn collect() -> Self {
        const TW_LOG_WARN: u32 = 2;
        // SAFETY: the pointer is to an `int`.
        assert_eq!(unsafe { tw_log_open(TW_LOG_WARN, &mut 0) }, 0);
        Self(())
    }

    /// Those since the last call.
    pub fn take(&self) -> Vec<String> {
        let mut record =
            Record { struct_size: size_of::<Record>(), unread: [0; 3], message: std::ptr::null() };
        // SAFETY: the pointer is to the header's type, and a record's message is a C string.
        let next = || unsafe {
            (tw_log_next(&mut record) == 0)
                .then(|| CStr::from_ptr(record.message).to_str().unwrap().to_owned())
        };
        std::iter::from_fn(next).collect()
    }

    /// One of those since the last call contains each of `mentions`.
    #[track_caller]
    pub fn assert_one_says(&self, mentions: &[&str]) {
        let all = self.take();
        let found = all.iter().any(|message| mentions.iter().all(|mention| message.contains(mention)));
        assert!(found, "no warning says {mentions:?}: {all:#?}");
    }
}
