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
    groups.lines().filter_map(|line| cgroup_room(Path::new("/sys/fs/cgroup"), line)).chain(machine).min()
}

/// The least room in one line's cgroup and its ancestors.
///
/// What the kernel reclaims before it kills counts as free: the page cache, active or not, and its own
/// caches of files. Shared memory is on neither list of file pages, so it counts as used.
fn cgroup_room(mount: &Path, line: &str) -> Option<u64> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let (limit, used, caches): (_, _, &[&str]) = match controllers {
        "" => ("max", "current", &["active_file ", "inactive_file ", "slab_reclaimable "]),
        "memory" => ("limit_in_bytes", "usage_in_bytes", &["total_active_file ", "total_inactive_file "]),
        _ => return None,
    };
    let room = |group: &Path| {
        let file = |name: &str| mount.join(controllers).join(group).join(format!("memory.{name}"));
        let limit = field(file(limit), "")?;
        let cached: u64 = caches.iter().filter_map(|name| field(file("stat"), name)).sum();
        Some(limit.saturating_sub(field(file(used), "")?.saturating_sub(cached)))
    };
    Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
}

/// The number after `name` on the first line that starts with it.
fn field(path: impl AsRef<Path>, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warm_page_cache_is_room_and_shared_memory_is_not() {
        let mount = tempfile::tempdir().unwrap();
        let stat = "file 900\nshmem 200\ninactive_file 100\nactive_file 600\nslab_reclaimable 5\n";
        for (path, text) in [
            ("pod/memory.max", "1000"),
            ("pod/memory.current", "990"),
            ("pod/memory.stat", stat),
            ("pod/app/memory.max", "max"),
            ("memory/pod/memory.limit_in_bytes", "1000"),
            ("memory/pod/memory.usage_in_bytes", "990"),
            ("memory/pod/memory.stat", "active_file 1\ntotal_inactive_file 100\ntotal_active_file 600\n"),
        ] {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_room(mount.path(), "0::/pod/app"), Some(715));
        assert_eq!(cgroup_room(mount.path(), "4:memory:/pod"), Some(710));
        assert_eq!(cgroup_room(mount.path(), "0::/elsewhere"), None);
    }
}
