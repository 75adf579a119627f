//! How a process has ended, as an exit code and in words.

use rustix::process::WaitStatus;

/// The exit code as a shell gives it.
pub fn exit_code(status: WaitStatus) -> i32 {
    status.terminating_signal().map_or(status.exit_status().unwrap_or(1), |signal| 128 + signal)
}

pub fn describe(status: WaitStatus) -> String {
    match status.terminating_signal() {
        None => format!("exited with {}", exit_code(status)),
        Some(signal) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("was ended by {name}"),
            None => format!("was ended by signal {signal}"),
        },
    }
}
