//! The one error type: a stable kind, and a message that names the cause.
//!
//! Errors cross the wire and the C boundary, so the facts travel in the text. Each kind maps to one
//! status code and one Python exception.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The class of a failure. Variants are only ever appended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call itself is wrong; nothing was done.
    InvalidArgument,
    /// No offer covered the view before `wait` ran out. The view is untouched.
    NotFound,
    /// The offer overlaps another of the same key and version.
    AlreadyExists,
    /// The two sides disagree on dtype, shape or the number of readers.
    Mismatch,
    /// The offer was withdrawn or deleted before it had been read.
    Withdrawn,
    /// The other peer is dead, or was silent for the stall timeout.
    PeerLost,
    /// A `ttl` ran out, and the op has ended.
    Timeout,
    /// The op was cancelled.
    Cancelled,
    /// The memory is not to be had.
    OutOfMemory,
    /// No node answers.
    Unavailable,
    /// The two ends have different tokens.
    Unauthorized,
    /// A transport, device or protocol version cannot be used.
    Unsupported,
    /// A stated limit was passed.
    LimitExceeded,
    /// An accelerator reported a failure.
    Device,
    /// The operating system reported a failure.
    Io,
    /// The peer or node is closed, or was inherited across `fork`.
    Closed,
    /// A bug in tensorwire.
    Internal,
}

/// A failure of a call, an op or one key.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Characters of a key that a message shows.
const KEY_CHARS_SHOWN: usize = 200;
const SHORT_BYTES: usize = 1024;

impl Error {
    /// Makes an error, for code that wraps tensorwire and reports through the same kinds.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into().into();
        Self { kind, message }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What failed and why.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// An operating system failure while trying to do `action`.
    pub(crate) fn os(action: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (kind, remedy) = match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC) => (ErrorKind::OutOfMemory, ""),
            Some(libc::EMFILE) => (ErrorKind::LimitExceeded, "; raise `ulimit -n`"),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("cannot {action}: {cause}{remedy}"))
    }

    /// Logs a panic that has stopped `what`.
    pub(crate) fn of_panic(what: &str, panic: &(dyn std::any::Any + Send)) -> Self {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let message = format!("{what} has stopped after a bug in tensorwire: {}", text.unwrap_or("a panic"));
        let error = Self::new(ErrorKind::Internal, message);
        tracing::error!(%error);
        error
    }

    /// For where there is little room.
    pub(crate) fn shortened(&self) -> Self {
        Self::new(self.kind, &self.message[..self.message.floor_char_boundary(SHORT_BYTES)])
    }

    pub(crate) fn context(&self, context: impl Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }

    pub(crate) fn for_key(&self, key: &str) -> Self {
        self.context(shown_key(key))
    }
}

/// A key as a message names it.
pub(crate) fn shown_key(key: &str) -> impl Display {
    std::fmt::from_fn(move |f| match key.char_indices().nth(KEY_CHARS_SHOWN) {
        Some((end, _)) => write!(f, "key {:?}...", &key[..end]),
        None => write!(f, "key {key:?}"),
    })
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($kind, $($message)+)),
        }
    };
}

pub(crate) use {ensure, error};
