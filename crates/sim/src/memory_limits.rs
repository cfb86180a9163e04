//! The limits that driver 615 keeps for cgroups, on one card.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MOST_LIMITS: usize = 64;
const LEVELS: usize = 4;

/// The inode of a cgroup's folder. Zero is none.
pub type Cgroup = u64;

/// A process's cgroup and the nearest ones above it.
pub type Lineage = [Cgroup; LEVELS];

pub fn cgroup_at(folder: &Path) -> Option<Cgroup> {
    if !folder.join("cgroup.procs").exists() {
        return None;
    }
    Some(fs::metadata(folder).ok()?.ino())
}

pub fn own_lineage() -> Lineage {
    let find = || {
        let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
        let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some("cgroup2"))?;
        let top = mount.split(' ').nth(1)?;
        let places = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = Path::new(top).join(places.lines().find_map(|line| line.strip_prefix("0::/"))?);
        let mut cgroups = own.ancestors().filter_map(cgroup_at);
        Some(std::array::from_fn(|_| cgroups.next().unwrap_or(0)))
    };
    find().unwrap_or_default()
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemoryLimit {
    pub cgroup: Cgroup,
    pub soft: u64,
    pub hard: u64,
}

/// From the kernel modules: a limit outlasts its cgroup, unless it is cleared.
#[repr(C)]
pub struct MemoryLimits([MemoryLimit; MOST_LIMITS]);

impl MemoryLimits {
    pub fn all(&self) -> impl Iterator<Item = &MemoryLimit> {
        self.0.iter().filter(|limit| limit.cgroup != 0)
    }

    pub fn of(&self, cgroup: Cgroup) -> Option<MemoryLimit> {
        self.all().find(|limit| limit.cgroup == cgroup).copied()
    }

    /// Documented: the nearest limited ancestor counts, and limits do not nest.
    pub fn nearest(&self, lineage: Lineage) -> Option<MemoryLimit> {
        lineage.into_iter().take_while(|&cgroup| cgroup != 0).find_map(|cgroup| self.of(cgroup))
    }

    pub fn clear(&mut self, cgroup: Cgroup) {
        self.0.iter_mut().filter(|limit| limit.cgroup == cgroup).for_each(|limit| limit.cgroup = 0);
    }

    /// Returns whether there was room for the limit.
    pub fn set(&mut self, new: MemoryLimit) -> bool {
        self.clear(new.cgroup);
        let Some(free) = self.0.iter_mut().find(|limit| limit.cgroup == 0) else { return false };
        *free = new;
        true
    }
}
