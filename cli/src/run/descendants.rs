//! Finds and ends every process below this one, whatever session or process group it has moved to.

use std::{
    collections::HashMap,
    fs, thread,
    time::{Duration, Instant},
};

use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, set_child_subreaper, wait,
};

use crate::{
    failure::{Failure, Result},
    terminal,
};

/// SIGKILL does not end a process of another user, or one that is stuck in a driver.
const KILL_PATIENCE: Duration = Duration::from_secs(60);
const KILL_PAUSE: Duration = Duration::from_millis(10);

/// From here on, a descendant whose parent ends becomes a child of this process.
pub fn adopt_orphans() -> Result<()> {
    set_child_subreaper(Some(getpid())).map_err(|cause| Failure::io("adopt orphaned processes", cause))
}

fn parent_of(process: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    // The name comes first, and may hold any bytes.
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    Pid::from_raw(fields.split_whitespace().nth(1)?.parse().ok()?)
}

/// Parents come before their children.
pub fn list() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for process in entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)) {
        children.entry(parent_of(process)).or_default().push(process);
    }
    let (mut found, mut visited) = (vec![getpid()], 0);
    while let Some(&parent) = found.get(visited) {
        found.extend(children.remove(&Some(parent)).unwrap_or_default());
        visited += 1;
    }
    found.split_off(1)
}

pub fn send(signal: Signal, processes: impl IntoIterator<Item = Pid>) {
    for process in processes {
        // The process may have ended since it was listed.
        let _ = kill_process(process, signal);
    }
}

/// Collects the children that have ended, and says whether any remain.
pub fn reap(mut ended: impl FnMut(Pid, WaitStatus)) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((child, status))) => ended(child, status),
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Repeats until none is left, because one may fork between the listing and the signal.
pub fn kill_all(mut ended: impl FnMut(Pid, WaitStatus)) {
    let started = Instant::now();
    while reap(&mut ended) {
        let left = list();
        if started.elapsed() > KILL_PATIENCE {
            let left: Vec<_> = left.iter().map(Pid::to_string).collect();
            return terminal::remark("warning", format_args!("cannot kill processes {}", left.join(", ")));
        }
        send(Signal::KILL, left);
        thread::sleep(KILL_PAUSE);
    }
}
