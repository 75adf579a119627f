//! `tensorwire run`: starts a program as the ranks of one job on this machine.
//!
//! A process that is killed cannot clean up, so there are two. The launcher only passes signals on.
//! Its child, the supervisor, runs the node and the ranks. Each adopts orphans, and each kills all
//! of its descendants when the other has gone.

mod args;
mod descendants;
mod output;
mod signals;
mod status;
mod supervisor;

use std::{io, process, time::Duration};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::{
    failure::{Failure, Result},
    terminal,
};
pub use args::Args;
use signals::Signals;
use status::{describe, exit_code};
pub use supervisor::{Supervisor, connection_variables};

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
        child => forward_signals(Pid::from_raw(child).expect("it is positive"), &signals)?,
    };
    process::exit(code)
}

/// Passes signals to the supervisor until it has ended, and gives its exit code.
fn forward_signals(supervisor: Pid, signals: &Signals) -> Result<i32> {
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
