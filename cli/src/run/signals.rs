//! The signals that a job takes. They stay blocked and are read in turn, so there is no handler.

use std::{mem, ptr, time::Duration};

use rustix::process::{Pid, Signal};

const PASSED_ON: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];
const SLEEP_MAX: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub struct Signals {
    taken: libc::sigset_t,
    blocked_before: libc::sigset_t,
}

pub struct Received {
    pub signal: Signal,
    /// With SIGCHLD, the first child that has ended since the last one was read.
    pub sender: Option<Pid>,
    /// Whether a terminal sent it to the whole process group.
    pub from_keyboard: bool,
}

impl Signals {
    /// Blocks SIGCHLD and the signals to pass on, except those that are ignored, as under `nohup`.
    pub fn take() -> Signals {
        // SAFETY: zeros are a value of these C structs, and every pointer is to a local one.
        unsafe {
            let (mut taken, mut blocked_before) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&mut taken);
            for signal in PASSED_ON.map(Signal::as_raw) {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut taken, signal);
                }
            }
            // While SIGCHLD is ignored, exit statuses are discarded.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigaddset(&mut taken, libc::SIGCHLD);
            libc::pthread_sigmask(libc::SIG_BLOCK, &taken, &mut blocked_before);
            Signals { taken, blocked_before }
        }
    }

    /// Gives them their usual effect again. It may be called between `fork` and `exec`.
    pub fn release(&self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.blocked_before, ptr::null_mut()) };
    }

    /// Waits for one. It may return early with none.
    pub fn next(&self, timeout: Duration) -> Option<Received> {
        let timeout = timeout.min(SLEEP_MAX);
        let timeout =
            libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: zeros are a value of `siginfo_t`, whichever member is read, and the pointers are to locals.
        let (number, sender, code) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            (libc::sigtimedwait(&self.taken, &mut info, &timeout), info.si_pid(), info.si_code)
        };
        let signal = Signal::from_named_raw(number)?;
        let from_keyboard = code == libc::SI_KERNEL && [Signal::INT, Signal::QUIT].contains(&signal);
        Some(Received { signal, sender: Pid::from_raw(sender.max(0)), from_keyboard })
    }
}
