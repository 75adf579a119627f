//! How much memory is to be had.
//!
//! A memfd of any size can be made and mapped; touching it is what gets the process killed. So an
//! allocation is compared with what the machine and the process's cgroups have left.

use std::fs;
use std::path::Path;

/// `None` where the system does not tell.
pub(super) fn available_bytes() -> Option<u64> {
    let machine = field("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    groups.lines().filter_map(cgroup_room).chain(machine).min()
}

/// The least room in one line's cgroup and its ancestors, counting idle page cache as free.
fn cgroup_room(line: &str) -> Option<u64> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let (root, limit, used, cache) = match controllers {
        "" => ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "),
        "memory" => (
            "/sys/fs/cgroup/memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file ",
        ),
        _ => return None,
    };
    let room = |group: &Path| {
        let folder = Path::new(root).join(group);
        let limit = field(folder.join(limit), "")?;
        let used = field(folder.join(used), "")?
            .saturating_sub(field(folder.join("memory.stat"), cache).unwrap_or(0));
        Some(limit.saturating_sub(used))
    };
    Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
}

/// The number after `name` on the first line that starts with it.
fn field(path: impl AsRef<Path>, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
