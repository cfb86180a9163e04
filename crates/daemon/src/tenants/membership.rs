//! Whose process is this? The audit, `stop`, time limits and the end of a tenant all ask here.
//!
//! A process belongs to the tenant whose folder it has mounted. Failing that, these count in turn: the folder that it
//! names, the cgroup that it is in, and the tenant of its nearest ancestor.

use super::members::Tie;
use super::tenant::Tenant;
use crate::os::{cgroups, marks::Marks, processes::ProcessId, scanner::Scanner};
use gpuslice_abi::CONTAINER_FOLDER;
use gpuslice_admin::files::identity;
use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Membership(Scanner);

fn by_mount(marks: &Marks, tenants: &[Tenant]) -> Option<PathBuf> {
    let mounted = marks.mounted?;
    let tenant = tenants.iter().find(|tenant| identity(tenant.path()) == Some(mounted))?;
    Some(tenant.path().into())
}

fn by_marks(marks: Marks, tenants: &[Tenant]) -> Option<PathBuf> {
    let is_tenants = |named: &PathBuf| tenants.iter().any(|tenant| tenant.path() == named);
    by_mount(&marks, tenants).or(marks.folder.filter(is_tenants))
}

fn by_cgroup(process: ProcessId, tenants: &[Tenant]) -> Option<PathBuf> {
    let tenant = tenants.iter().find(|tenant| cgroups::pids(tenant.path()).contains(&process.pid))?;
    Some(tenant.path().into())
}

/// Finds a process's tenant by its marks, or else among the known members. A nested `run` keeps its pid, and then the
/// inner tenant counts.
fn by_itself(process: ProcessId, tenants: &[Tenant]) -> Option<PathBuf> {
    // A process that has ended or cannot be read has no marks.
    let marks = Marks::of(process).ok().flatten().unwrap_or_default();
    if let Some(folder) = by_marks(marks, tenants) {
        return Some(folder);
    }
    let newest = tenants.iter().rfind(|tenant| tenant.members.contains(process))?;
    Some(newest.path().into())
}

/// Gives the tenant at `position` a process that is in its cgroup, or descends from one of its own. Returns false if
/// the process is another tenant's.
fn adopt(process: ProcessId, tenants: &mut [Tenant], position: usize) -> bool {
    let is_own = by_itself(process, tenants).is_none_or(|folder| folder == tenants[position].path());
    if is_own {
        tenants[position].members.add(process, Tie::Certain);
    }
    is_own
}

impl Membership {
    /// The folder of the tenant of a process that uses a card.
    pub fn of(process: ProcessId, marks: Marks, tenants: &[Tenant]) -> Option<PathBuf> {
        let by_ancestor = || process.lineage().find_map(|ancestor| by_itself(ancestor, tenants));
        by_marks(marks, tenants).or_else(|| by_cgroup(process, tenants)).or_else(by_ancestor)
    }

    /// Notes a process that has asked to enter a tenant, and may `exec` into it at any time.
    pub fn expect(&mut self, process: ProcessId) {
        self.0.expect(process);
    }

    /// Adds members to the tenants that are meant: the processes in their cgroups, and those that name their folders
    /// and have started after `since`. Fails where some processes may have been missed.
    pub fn gather(
        &mut self,
        tenants: &mut [Tenant],
        is_meant: impl Fn(&Tenant) -> bool,
        since: u64,
        is_nobodys: impl Fn(i32) -> bool,
    ) -> io::Result<()> {
        for position in 0..tenants.len() {
            if !is_meant(&tenants[position]) {
                continue;
            }
            for pid in cgroups::pids(tenants[position].path()).into_iter().filter(|&pid| !is_nobodys(pid)) {
                if let Some(process) = ProcessId::find(pid)? {
                    adopt(process, tenants, position);
                }
            }
        }
        let scan = self.0.scan(since, is_nobodys)?;
        for (process, marks) in scan.marked {
            let is_in_container = marks.folder.as_deref() == Some(Path::new(CONTAINER_FOLDER));
            let folder = if is_in_container { by_mount(&marks, tenants) } else { marks.folder };
            let tenant = tenants.iter_mut().find(|tenant| Some(tenant.path()) == folder.as_deref());
            if let Some(tenant) = tenant
                && is_meant(tenant)
            {
                tenant.members.add(process, Tie::Named);
            }
        }
        if scan.is_incomplete { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }

    /// Gives a tenant the descendants of its own processes, whatever their user and environment.
    pub fn gather_descendants(tenants: &mut [Tenant], position: usize) {
        let mut parents = Vec::from_iter(tenants[position].members.own());
        let mut seen = HashSet::<i32>::from_iter(parents.iter().map(|parent| parent.pid));
        // A daemon that a job has started is nobody's.
        seen.insert(std::process::id() as i32);
        while let Some(parent) = parents.pop() {
            for child in parent.children() {
                let is_new = seen.insert(child.pid);
                if !is_new {
                    continue;
                }
                let is_own = adopt(child, tenants, position);
                if is_own {
                    parents.push(child);
                }
            }
        }
    }

    /// Returns the tenants in which a program of `run --in` runs. Such a program is in the tenant's cgroup, or is the
    /// owner's and names the folder by its real path, which a container does not.
    pub fn entered<'a>(&mut self, tenants: impl Iterator<Item = &'a Tenant>) -> Vec<&'a Tenant> {
        let scan = std::cell::LazyCell::new(|| self.0.scan(0, |_| false).unwrap_or_default());
        let is_entered = |tenant: &&Tenant| {
            let names_it = |(process, marks): &(ProcessId, Marks)| {
                marks.folder.as_deref() == Some(tenant.path()) && process.answers_to(tenant.record().uid)
            };
            !cgroups::pids(tenant.path()).is_empty() || scan.marked.iter().any(names_it)
        };
        tenants.filter(is_entered).collect()
    }
}
