//! Turns the errors and panics of an entry point into a status and the thread's last error.

use std::any::Any;
use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, LocalKey};

use super::status::{TW_INTERNAL, TW_INVALID_ARGUMENT, TW_OK, TW_PENDING, TW_UNSUPPORTED, tw_status};
use crate::Error;

/// Why a call does not return `TW_OK`.
#[derive(Debug)]
pub(super) struct Failure {
    status: tw_status,
    message: Cow<'static, CStr>,
    index: Option<usize>,
}

pub(super) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub(super) fn new(status: tw_status, message: impl Display) -> Self {
        Self { status, message: c_string(&message.to_string()).into(), index: None }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(TW_INVALID_ARGUMENT, message)
    }

    pub(super) fn unsupported(message: impl Display) -> Self {
        Self::new(TW_UNSUPPORTED, message)
    }

    /// Allocates nothing, because callers poll.
    pub(super) const fn pending(message: &'static CStr) -> Self {
        Self { status: TW_PENDING, message: Cow::Borrowed(message), index: None }
    }

    pub(super) fn parts(&self) -> (tw_status, &CStr) {
        (self.status, &self.message)
    }

    /// Blames a position in the batch.
    pub(super) fn at(self, index: Option<usize>) -> Self {
        Self { index, ..self }
    }

    /// Blames `array[index]`, in the message too.
    pub(super) fn in_entry(self, array: &str, index: usize) -> Self {
        let cause = self.message.to_string_lossy();
        Self::new(self.status, format_args!("{array}[{index}]: {cause}")).at(Some(index))
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self::new(error.kind().status(), error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

/// Returns a [`Failure`] with this status unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $status:ident, $($message:tt)+) => {
        if !$condition {
            return Err(super::guard::Failure::new(super::status::$status, format_args!($($message)+)));
        }
    };
}
pub(super) use ensure;

/// `text` for C, with any NUL spelled out.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Keeps `text` alive until the thread next uses `slot`. An exiting thread has no slots, and leaks
/// it.
pub(super) fn keep(slot: &'static LocalKey<RefCell<CString>>, text: CString) -> *const c_char {
    let mut text = Some(text);
    let kept = slot.try_with(|slot| {
        slot.replace(text.take().unwrap_or_default());
        slot.borrow().as_ptr()
    });
    kept.unwrap_or_else(|_| text.unwrap_or_default().into_raw())
}

thread_local! {
    // `atexit` handlers and C++ destructors call in after this is destroyed: always use `try_with`.
    static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) };
    static GUARDED: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn last_message() -> *const c_char {
    LAST.try_with(|last| match &*last.borrow() {
        Some(failure) => failure.message.as_ptr(),
        None => c"".as_ptr(),
    })
    .unwrap_or(c"no message is kept while a thread exits".as_ptr())
}

/// Why this thread's last [`guard`] has failed.
pub(super) fn take_last() -> Failure {
    LAST.try_with(RefCell::take).ok().flatten().unwrap_or_else(|| bug(&()))
}

pub(super) fn last_index() -> Option<usize> {
    LAST.try_with(|last| last.borrow().as_ref()?.index).ok()?
}

/// Runs the body of an entry point.
pub(super) fn guard(body: impl FnOnce() -> Outcome) -> tw_status {
    silence_our_panics();
    let outer = GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    GUARDED.set(outer);
    match outcome {
        Ok(Ok(())) => TW_OK,
        Ok(Err(failure)) => record(failure),
        Err(payload) => record(bug(&*payload)),
    }
}

fn record(failure: Failure) -> tw_status {
    let status = failure.status;
    let _ = LAST.try_with(|last| last.replace(Some(failure)));
    status
}

fn bug(payload: &dyn Any) -> Failure {
    let literal = payload.downcast_ref::<&str>().copied();
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let text = literal.or(formatted).unwrap_or("a panic with no message");
    Failure::new(TW_INTERNAL, format_args!("a bug in tensorwire: {text}"))
}

/// Sends panics of ours to the log instead of stderr. Those of a Rust host reach its own hook.
fn silence_our_panics() {
    // Not a `Once`: a child forked in the middle of one would wait on it for ever.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if INSTALLED.load(Ordering::Relaxed) || thread::panicking() || INSTALLED.swap(true, Ordering::Relaxed) {
        return;
    }
    let host_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let thread = thread::current();
        if GUARDED.get() || thread.name().is_some_and(|name| name.starts_with("tw-")) {
            tracing::error!(panic = %info, "a bug in tensorwire");
        } else {
            host_hook(info);
        }
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_only_the_hosts_panics_print() {
        const IN_CHILD: &str = "TENSORWIRE_TEST_PANICS";
        if env::var_os(IN_CHILD).is_some() {
            assert_eq!(guard(|| panic!("secret {}", 1)), TW_INTERNAL);
            let message = LAST.take().unwrap().message;
            assert_eq!(&*message, c"a bug in tensorwire: secret 1");
            for (name, text) in [("tw-copy", "secret 2"), ("host", "the host's own")] {
                let thread = thread::Builder::new().name(name.into());
                assert!(thread.spawn(move || panic!("{text}")).unwrap().join().is_err());
            }
            return;
        }
        // Only another process can see what reaches stderr.
        let child = Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_becomes_a_status"])
            .env(IN_CHILD, "1")
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&child.stderr);
        assert!(child.status.success(), "{stderr}");
        assert!(stderr.contains("the host's own") && !stderr.contains("secret"), "{stderr}");
    }
}
