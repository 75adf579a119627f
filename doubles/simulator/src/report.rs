//! What the doubles tell a test: lines of `KIND PID TEXT` in the file that `DOUBLES_LOG` names.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Write;

thread_local! {
    /// The vendor function that this thread is in.
    pub static CALLING: Cell<&'static str> = const { Cell::new("the device") };
}

/// Reports that a rule is broken, and aborts so that no caller can swallow it.
macro_rules! violation {
    ($rule:expr, $($text:tt)*) => {
        $crate::report::fatal(
            "violation",
            format_args!("{}: {}: {}", $rule, $crate::report::CALLING.get(), format_args!($($text)*)),
        )
    };
}

macro_rules! require {
    ($holds:expr, $rule:expr, $($text:tt)*) => {{
        let holds: bool = $holds;
        if !holds {
            violation!($rule, $($text)*)
        }
    }};
}

pub fn log(kind: &str, text: impl Display) {
    let Some(path) = std::env::var_os("DOUBLES_LOG") else { return };
    // One write, so that the lines of several processes do not mix. A test that has removed its
    // log no longer wants it.
    if let Ok(mut file) = std::fs::OpenOptions::new().append(true).open(path) {
        let _ = file.write_all(format!("{kind} {} {text}\n", std::process::id()).as_bytes());
    }
}

/// The texts of one kind that all processes have logged.
pub fn logged(kind: &str) -> Vec<String> {
    let log = std::env::var_os("DOUBLES_LOG").and_then(|path| std::fs::read_to_string(path).ok());
    let text = |line: &str| Some(line.strip_prefix(kind)?.trim_start().split_once(' ')?.1.to_owned());
    log.unwrap_or_default().lines().filter_map(text).collect()
}

pub fn fatal(kind: &str, text: impl Display) -> ! {
    log(kind, &text);
    let line = format!("simulated device: {kind}: {text}\n");
    // SAFETY: both pointers are to locals. A core file of these mappings would take gigabytes, and
    // Rust's stderr has a lock that a forked child may have inherited taken.
    unsafe {
        libc::write(2, line.as_ptr().cast(), line.len());
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    }
    std::process::abort()
}
