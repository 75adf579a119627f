//! `tensorwire run`: starts a program as the ranks of one job on this machine.
//!
//! A process that is killed cannot clean up, so there are two. The launcher only passes signals on.
//! Its child, the supervisor, runs the node and the ranks. Each adopts orphans, and each kills all
//! of its descendants when the other has gone.

mod descendants;
mod output;
mod signals;
mod supervisor;

use std::{ffi::OsString, io, process, time::Duration};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, waitpid};
use tensorwire::{limits::RANKS_MAX, parse_size};

use crate::{
    connection::Connection,
    failure::{Failure, Result},
    terminal, units,
};
use signals::Signals;
pub use supervisor::{Supervisor, connection_variables};

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is that of the first rank that failed, or 128 plus its signal.",
    mut_arg("address", |address| {
        address.help("The node, or a comma-separated list [default: $TENSORWIRE_ADDRESS, else a new one]")
    })
)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS_MAX)))]
    ranks: u32,
    /// Start each line of output with its rank, and keep lines whole
    #[arg(long)]
    tag_output: bool,
    /// How long ranks have between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, default_value = "10")]
    grace: Duration,
    /// The store of the job's own node, taken as it fills; 0 for none [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "address")]
    store: Option<u64>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    connection: Connection,
}

/// Returns only if it fails itself. The process must have no other thread.
pub fn run(args: &Args) -> Result<()> {
    supervised(|supervisor| supervisor::supervise(args, supervisor))
}

/// Runs `job` in the supervisor, and exits with the code that it gives. The process must have no other thread.
pub fn supervised(job: impl FnOnce(Supervisor<'_>) -> Result<i32>) -> Result<()> {
    let (launcher, signals) = (getpid(), Signals::take());
    descendants::adopt_orphans()?;
    // SAFETY: the process has one thread, so the child may do all that its parent could.
    let code = match unsafe { libc::fork() } {
        ..0 => return Err(Failure::io("start a process", io::Error::last_os_error())),
        0 => job(Supervisor::begin(launcher, &signals)?)?,
        child => attend(Pid::from_raw(child).expect("it is positive"), &signals)?,
    };
    process::exit(code)
}

/// Passes signals to the supervisor until it has ended, and gives its exit code.
fn attend(supervisor: Pid, signals: &Signals) -> Result<i32> {
    let status = loop {
        let ended = waitpid(Some(supervisor), WaitOptions::NOHANG);
        if let Some((_, status)) = ended.map_err(|cause| Failure::io("wait for the ranks", cause))? {
            break status;
        }
        // The ranks share this process group, so what the keyboard sent has reached them already.
        let received = signals.next(Duration::MAX).filter(|received| !received.from_keyboard);
        if let Some(received) = received.filter(|received| received.signal != Signal::CHILD) {
            let _ = kill_process(supervisor, received.signal);
        }
    };
    descendants::kill_all(|_, _| {});
    if status.signaled() {
        terminal::remark("error", format_args!("the ranks' supervisor {}", describe(status)));
    }
    Ok(exit_code(status))
}

/// As a shell gives it.
fn exit_code(status: WaitStatus) -> i32 {
    status.terminating_signal().map_or(status.exit_status().unwrap_or(1), |signal| 128 + signal)
}

fn describe(status: WaitStatus) -> String {
    match status.terminating_signal() {
        None => format!("exited with {}", exit_code(status)),
        Some(signal) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("was ended by {name}"),
            None => format!("was ended by signal {signal}"),
        },
    }
}
