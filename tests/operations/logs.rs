//! Text from other processes stays text in the records that C and Python read, and in errors.

use std::ffi::{CStr, c_char, c_int};

use crate::harness::*;

const HOSTILE: &str = "a\u{1b}[2J\nforged\r\u{9b}\u{202e}é";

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

#[test]
fn a_log_record_is_one_line_without_control_characters_whatever_its_fields_hold() {
    scenario(|_| {
        let mut record =
            Record { struct_size: size_of::<Record>(), unread: [0; 3], message: std::ptr::null() };
        // SAFETY: both pointers are to locals of the header's types, and the message is a C string.
        let message = unsafe {
            assert_eq!(tw_log_open(1, &mut 0), 0);
            tracing::error!(cause = %HOSTILE, "{HOSTILE}");
            assert_eq!(tw_log_next(&mut record), 0);
            CStr::from_ptr(record.message).to_str().unwrap()
        };
        let escaped = r"a\u{1b}[2J\nforged\r\u{9b}\u{202e}é";
        assert_eq!(message, format!("{escaped} cause={escaped}"));
    });
}

#[test]
fn errors_spell_out_the_control_characters_of_keys_groups_labels_and_selectors() {
    scenario(|site| {
        let peer = site.peer();
        let errors = [
            peer.get([HOSTILE], &not_waiting()).unwrap_err(),
            peer.group(HOSTILE, 0, 2, Duration::ZERO).unwrap_err(),
            tensorwire::Labels::new([("key", HOSTILE)]).unwrap_err(),
            tensorwire::Labels::new([(HOSTILE, "value")]).unwrap_err(),
            HOSTILE.parse::<tensorwire::Selector>().unwrap_err(),
            HOSTILE.parse::<tensorwire::Resources>().unwrap_err(),
        ];
        for error in errors {
            assert_eq!(tensorwire::printable(error.message()), error.message());
        }
    });
}
