//! How much host memory a process's cgroups allow it.

use alloc::{format, string::String};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance {
    pub limit: u64,
    /// The bytes that are left under the limit, counting file cache as free since the kernel can drop it.
    pub room: u64,
}

struct Layout {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const VERSION_1: Layout = Layout {
    mount: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};
const VERSION_2: Layout = Layout {
    mount: "/sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
};

/// Returns the tightest allowance of the process's own cgroup and its ancestors. `read` gives a file's text.
pub fn allowance(read: impl Fn(&str) -> Option<String>) -> Allowance {
    let memberships = read("/proc/self/cgroup").unwrap_or_default();
    let path_of = |controller: &str| {
        let mut entries = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        entries.find(|(names, _)| names.split(',').any(|name| name == controller)).map(|(_, path)| path)
    };
    let (layout, own) = match path_of("memory") {
        Some(path) => (VERSION_1, Some(path)),
        None => (VERSION_2, path_of("")),
    };
    // A container may see its own cgroup at the mount's root, so folders that are missing are passed over.
    let levels = core::iter::successors(own, |path| Some(path.rsplit_once('/')?.0));
    let of_level = |path: &str| {
        let file = |name: &str| read(&format!("{}{path}/{name}", layout.mount));
        let number = |name| file(name)?.trim().parse::<u64>().ok();
        let limit = number(layout.limit)?;
        let statistics = file("memory.stat").unwrap_or_default();
        let entries = statistics.lines().filter_map(|line| line.split_once(' '));
        let cache = entries.filter(|(name, _)| layout.cache.contains(name));
        let cache = cache.filter_map(|(_, bytes)| bytes.parse().ok()).fold(0, u64::saturating_add);
        let used = number(layout.usage)?.saturating_sub(cache);
        Some(Allowance { limit, room: limit.saturating_sub(used) })
    };
    levels.filter_map(of_level).fold(Allowance { limit: u64::MAX, room: u64::MAX }, |least, level| {
        Allowance { limit: least.limit.min(level.limit), room: least.room.min(level.room) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(files: &[(&str, &str)]) -> Allowance {
        allowance(|path| files.iter().find(|(name, _)| *name == path).map(|(_, text)| text.to_string()))
    }

    #[test]
    fn a_parents_limit_counts_and_its_cache_is_room() {
        let files = [
            ("/proc/self/cgroup", "0::/user.slice/job\n"),
            ("/sys/fs/cgroup/user.slice/job/memory.max", "max\n"),
            ("/sys/fs/cgroup/user.slice/memory.max", "1000\n"),
            ("/sys/fs/cgroup/user.slice/memory.current", "900\n"),
            ("/sys/fs/cgroup/user.slice/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(with(&files), Allowance { limit: 1000, room: 400 });
        assert_eq!(with(&files[..2]).room, u64::MAX);
    }

    #[test]
    fn a_container_on_version_1_has_its_cgroup_at_the_root() {
        let files = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n0::/\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n"),
        ];
        assert_eq!(with(&files), Allowance { limit: 500, room: 400 });
    }
}
