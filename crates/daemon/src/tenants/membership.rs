//! Whose process is this? The audit, `stop`, time limits and the end of a tenant all ask here.
//!
//! A process is the tenant's whose folder it has mounted, or else names, or else its nearest ancestor's.

use super::members::Tie;
use super::tenant::Tenant;
use crate::os::processes::{Marks, ProcessId};
use crate::os::scanner::Scanner;
use gpuslice_abi::CONTAINER_FOLDER;
use gpuslice_admin::files::identity;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Membership(Scanner);

fn by_mount(process: ProcessId, tenants: &[Tenant]) -> Option<PathBuf> {
    let mounted = process.mounted_folder()?;
    Some(tenants.iter().find(|tenant| identity(tenant.path()) == Some(mounted))?.path().into())
}

/// What it names goes first. Of a nested `run`, which keeps its pid, the inner tenant counts.
fn by_itself(process: ProcessId, tenants: &[Tenant]) -> Option<PathBuf> {
    let known = || Some(tenants.iter().rfind(|tenant| tenant.members.contains(process))?.path().into());
    process.marks().ok()?.folder.or_else(known)
}

impl Membership {
    /// The folder of the tenant of a process that uses a card.
    pub fn of(process: ProcessId, marks: Marks, tenants: &[Tenant]) -> Option<PathBuf> {
        let by_ancestor = || process.lineage().find_map(|ancestor| by_itself(ancestor, tenants));
        by_mount(process, tenants).or(marks.folder).or_else(by_ancestor)
    }

    /// For a process that has asked to enter a tenant, and may `exec` into it at any time.
    pub fn expect(&mut self, process: ProcessId) {
        self.0.expect(process);
    }

    /// Gives the tenants that are meant the processes that name them and have started since then.
    pub fn gather(
        &mut self,
        tenants: &mut [Tenant],
        is_meant: impl Fn(&Tenant) -> bool,
        since: u64,
        is_nobodys: impl Fn(i32) -> bool,
    ) -> io::Result<()> {
        for (process, named) in self.0.marked_since(since, is_nobodys)? {
            let is_in_container = named == Path::new(CONTAINER_FOLDER);
            let folder = if is_in_container { by_mount(process, tenants) } else { Some(named) };
            let tenant = tenants.iter_mut().find(|tenant| Some(tenant.path()) == folder.as_deref());
            if let Some(tenant) = tenant.filter(|tenant| is_meant(tenant)) {
                tenant.members.add(process, Tie::Claimed);
            }
        }
        Ok(())
    }

    /// Gives a tenant the descendants of its own processes, whatever their user and environment.
    pub fn gather_descendants(tenants: &mut [Tenant], position: usize) {
        let mut parents = Vec::from_iter(tenants[position].members.own());
        let mut seen = std::collections::HashSet::<i32>::from_iter(parents.iter().map(|parent| parent.pid));
        // A daemon that a job has started is nobody's.
        seen.insert(std::process::id() as i32);
        while let Some(parent) = parents.pop() {
            for child in parent.children().into_iter().filter(|child| seen.insert(child.pid)) {
                let folder = by_mount(child, tenants).or_else(|| by_itself(child, tenants));
                if folder.is_none_or(|folder| folder == tenants[position].path()) {
                    tenants[position].members.add(child, Tie::Certain);
                    parents.push(child);
                }
            }
        }
    }

    /// The tenants whose `run --in` programs run: their owner's processes that name the folder by its own path.
    pub fn entered<'a>(&mut self, tenants: impl Iterator<Item = &'a Tenant>) -> Vec<&'a Tenant> {
        let marked = std::cell::LazyCell::new(|| self.0.marked_since(0, |_| false).unwrap_or_default());
        let is_entered = |tenant: &&Tenant| {
            marked
                .iter()
                .any(|(process, named)| named == tenant.path() && process.answers_to(tenant.record().uid))
        };
        tenants.filter(is_entered).collect()
    }
}
