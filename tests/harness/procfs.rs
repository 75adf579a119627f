//! What the kernel says about this process and its children.

use std::fs;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    entries.flatten().map(|entry| entry.path()).collect()
}

/// A line of a process's or thread's `status` file. None once it has exited.
pub fn status(task: impl AsRef<Path>, field: &str) -> Option<String> {
    let text = fs::read_to_string(task.as_ref().join("status")).ok()?;
    let mut lines = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = lines.find(|(name, _)| *name == field)?;
    Some(value.trim().to_owned())
}

/// One of this process's memory figures, such as `VmRSS`.
pub fn memory_bytes(field: &str) -> usize {
    let value = status("/proc/self", field).unwrap();
    value.trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

pub fn is_stopped(pid: u32) -> bool {
    let threads = entries(format!("/proc/{pid}/task"));
    let mut states = threads.iter().filter_map(|task| status(task, "State"));
    states.all(|state| state.starts_with('T'))
}

pub fn threads() -> Vec<PathBuf> {
    entries("/proc/self/task")
}

pub fn descriptors() -> Vec<RawFd> {
    // The listing includes the descriptor that made it, whose link is gone afterwards.
    let links = entries("/proc/self/fd").into_iter();
    links
        .filter(|link| fs::read_link(link).is_ok())
        .map(|link| link.file_name().unwrap().to_str().unwrap().parse().unwrap())
        .collect()
}

/// The files that a process has open or mapped shared, and that have a name in some folder.
pub fn named_files(pid: u32) -> Vec<String> {
    let open = entries(format!("/proc/{pid}/fd")).into_iter();
    let open = open.filter_map(|link| Some(fs::read_link(link).ok()?.display().to_string()));
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mapped = maps.lines().filter(|line| line.contains("s 0"));
    let mapped = mapped.filter_map(|line| Some(line[line.find('/')?..].to_owned()));
    open.chain(mapped)
        .filter(|name| name.starts_with('/') && !name.ends_with("(deleted)"))
        .filter(|name| Path::new(name).is_file())
        .collect()
}
