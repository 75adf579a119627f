//! Status codes, the last error, the library's version and its limits.

use std::ffi::c_char;

use super::guard;
use crate::{ErrorKind, limits};

/// The outcome of a call or of one key: `TW_OK`, `TW_PENDING` or an error. Later releases add
/// codes.
pub type tw_status = i32;

/// Success.
pub const TW_OK: tw_status = 0;
/// Not an error: the op still runs, or the queue is empty. Nothing was cancelled.
pub const TW_PENDING: tw_status = 1;
/// An argument is wrong.
pub const TW_INVALID_ARGUMENT: tw_status = 2;
/// A handle is null, freed or of another type.
pub const TW_INVALID_HANDLE: tw_status = 3;
/// No offer covered the key before the wait ran out.
pub const TW_NOT_FOUND: tw_status = 4;
/// An offer of this key and version overlaps another.
pub const TW_ALREADY_EXISTS: tw_status = 5;
/// The two sides differ in dtype, shape or number of readers.
pub const TW_MISMATCH: tw_status = 6;
/// The offer was withdrawn or deleted.
pub const TW_WITHDRAWN: tw_status = 7;
/// The other peer is dead or frozen.
pub const TW_PEER_LOST: tw_status = 8;
/// A time to live ran out, and the op has ended.
pub const TW_TIMEOUT: tw_status = 9;
/// The op was cancelled.
pub const TW_CANCELLED: tw_status = 10;
/// There is not enough memory.
pub const TW_OUT_OF_MEMORY: tw_status = 11;
/// No node answers.
pub const TW_UNAVAILABLE: tw_status = 12;
/// The tokens differ.
pub const TW_UNAUTHORIZED: tw_status = 13;
/// This library or machine cannot do what was asked.
pub const TW_UNSUPPORTED: tw_status = 14;
/// One of the `TW_*_MAX` limits was passed.
pub const TW_LIMIT_EXCEEDED: tw_status = 15;
/// A device reported an error.
pub const TW_DEVICE_ERROR: tw_status = 16;
/// The operating system reported an error.
pub const TW_IO_ERROR: tw_status = 17;
/// The peer is closed, or the handle was inherited across `fork`.
pub const TW_CLOSED: tw_status = 18;
/// A bug in tensorwire.
pub const TW_INTERNAL: tw_status = 19;

/// As a time: no limit.
pub const TW_FOREVER: i64 = i64::MAX;
/// As the version to read: each key's newest complete one.
pub const TW_NEWEST: u64 = u64::MAX;
/// As the version to withdraw or delete: all of them.
#[allow(dead_code, reason = "for C callers")]
pub const TW_ALL_VERSIONS: u64 = u64::MAX;
/// As a key's version in a result: it has none.
pub const TW_NO_VERSION: u64 = u64::MAX;
/// From `tw_last_error_index`: no single entry is known to be at fault.
pub const TW_NO_INDEX: i64 = -1;

/// Bytes in a key, which has at least one.
pub const TW_KEY_BYTES_MAX: usize = 4096;
/// Bytes of an offer's `meta`.
pub const TW_META_BYTES_MAX: usize = 1024;
/// Keys in a batch.
pub const TW_BATCH_KEYS_MAX: usize = 1 << 20;
/// Block ids in a view.
pub const TW_BLOCKS_MAX: usize = 1 << 24;
/// Dimensions of a view.
pub const TW_DIMS_MAX: usize = 16;
/// The largest version.
pub const TW_VERSION_MAX: i64 = i64::MAX;
/// Copies of one put.
pub const TW_COPIES_MAX: usize = 16;

// cbindgen copies expressions and cannot follow them into `limits`.
const _: () = assert!(
    TW_KEY_BYTES_MAX == limits::KEY_BYTES_MAX
        && TW_META_BYTES_MAX == limits::META_BYTES_MAX
        && TW_BATCH_KEYS_MAX == limits::BATCH_KEYS_MAX
        && TW_BLOCKS_MAX == limits::BLOCKS_MAX
        && TW_COPIES_MAX == limits::COPIES_MAX as usize
        && TW_DIMS_MAX == limits::DIMS_MAX
        && TW_VERSION_MAX as u64 == limits::VERSION_MAX
);

impl ErrorKind {
    pub(super) fn status(self) -> tw_status {
        match self {
            Self::InvalidArgument => TW_INVALID_ARGUMENT,
            Self::NotFound => TW_NOT_FOUND,
            Self::AlreadyExists => TW_ALREADY_EXISTS,
            Self::Mismatch => TW_MISMATCH,
            Self::Withdrawn => TW_WITHDRAWN,
            Self::PeerLost => TW_PEER_LOST,
            Self::Timeout => TW_TIMEOUT,
            Self::Cancelled => TW_CANCELLED,
            Self::OutOfMemory => TW_OUT_OF_MEMORY,
            Self::Unavailable => TW_UNAVAILABLE,
            Self::Unauthorized => TW_UNAUTHORIZED,
            Self::Unsupported => TW_UNSUPPORTED,
            Self::LimitExceeded => TW_LIMIT_EXCEEDED,
            Self::Device => TW_DEVICE_ERROR,
            Self::Io => TW_IO_ERROR,
            Self::Closed => TW_CLOSED,
            Self::Internal => TW_INTERNAL,
        }
    }
}

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn tw_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The name of a status, such as "TW_NOT_FOUND", or "unknown". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn tw_status_name(status: tw_status) -> *const c_char {
    macro_rules! name_among {
        ($($name:ident)*) => {
            match status {
                $($name => concat!(stringify!($name), "\0").as_ptr().cast(),)*
                _ => c"unknown".as_ptr(),
            }
        };
    }
    name_among! {
        TW_OK TW_PENDING TW_INVALID_ARGUMENT TW_INVALID_HANDLE TW_NOT_FOUND TW_ALREADY_EXISTS TW_MISMATCH
        TW_WITHDRAWN TW_PEER_LOST TW_TIMEOUT TW_CANCELLED TW_OUT_OF_MEMORY TW_UNAVAILABLE TW_UNAUTHORIZED
        TW_UNSUPPORTED TW_LIMIT_EXCEEDED TW_DEVICE_ERROR TW_IO_ERROR TW_CLOSED TW_INTERNAL
    }
}

/// Describes this thread's latest call that did not return `TW_OK`. Never NULL. The library owns
/// the string, which lasts until this thread's next such call.
#[unsafe(no_mangle)]
pub extern "C" fn tw_last_error() -> *const c_char {
    guard::last_message()
}

/// The position, in its array or batch, of the entry that `tw_last_error` is about. `TW_NO_INDEX`
/// if there is none, or if a verb refused a whole batch: the message then names the key at fault.
#[unsafe(no_mangle)]
pub extern "C" fn tw_last_error_index() -> i64 {
    guard::last_index().map_or(TW_NO_INDEX, |index| index as i64)
}
