//! Gives a job a cgroup, in which its processes stay whatever their user, parent or environment.
//!
//! The new cgroup lies beneath the job's own and has no controllers, so the job's limits go on as before.

use procfs::process::Process;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

const PREFIX: &str = "gpuslice-";
/// This subfolder of a tenant's folder has a link to each of its cgroups, so that the next daemon finds them too.
const LINKS: &str = "cgroups";
/// Programs read these in their own cgroup to size their heaps and pools, and would find none in ours.
const LIMITS: [&str; 4] = ["memory.max", "memory.high", "cpu.max", "cpuset.cpus"];

/// `path` is from the top of the hierarchy. `read` gives a file of that cgroup, or nothing.
fn may_have_child(path: &Path, read: impl Fn(&str) -> String) -> bool {
    // systemd looks beneath its units for their processes. Slurm does not look beneath its tasks.
    let is_unit = path.extension().is_some_and(|kind| kind == "scope" || kind == "service");
    let is_set = |name: &&str| read(name).split_whitespace().next().is_some_and(|value| value != "max");
    let passes_controllers_on = !read("cgroup.subtree_control").trim().is_empty();
    (is_unit || path.as_os_str().is_empty()) && !LIMITS.iter().any(is_set) && !passes_controllers_on
}

/// Returns where the hierarchy is mounted, and the process's place in it.
fn locate(pid: i32) -> Option<(PathBuf, PathBuf)> {
    let mounts = Process::myself().ok()?.mountinfo().ok()?;
    let top = mounts.into_iter().find(|mount| mount.fs_type == "cgroup2" && mount.root == "/")?.mount_point;
    let cgroups = Process::new(pid).ok()?.cgroups().ok()?;
    let place = cgroups.into_iter().find(|cgroup| cgroup.hierarchy == 0)?.pathname;
    // A path that starts with `..` is outside this daemon's namespace.
    let place = Path::new(&place).strip_prefix("/").ok().filter(|place| !place.starts_with(".."))?;
    Some((top, place.into()))
}

fn is_tenants(place: &Path) -> bool {
    place.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
}

/// The cgroup beneath which a process gets its new one. Returns None if the process is to stay where it is.
fn parent_for(pid: i32) -> Option<PathBuf> {
    let (top, mut place) = locate(pid)?;
    // A nested job's cgroup lies beside the outer job's, which may end first.
    if is_tenants(&place) {
        place.pop();
    }
    let parent = top.join(&place);
    may_have_child(&place, |name| fs::read_to_string(parent.join(name)).unwrap_or_default()).then_some(parent)
}

/// Moves the daemon out of the cgroup of a job that started it. It would keep that job's slice, and be stopped with it.
pub fn leave() {
    let pid = std::process::id();
    if let Some((top, place)) = locate(pid as i32).filter(|(_, place)| is_tenants(place)) {
        // A daemon that cannot leave can still serve.
        let _ = fs::write(top.join(place).with_file_name("cgroup.procs"), pid.to_string());
    }
}

/// Returns a path for a cgroup of the daemon's own, or None where it may make none.
pub fn beside_daemon(name: &str) -> Option<PathBuf> {
    Some(parent_for(std::process::id() as i32)?.join(format!("{PREFIX}{name}")))
}

/// Moves a process into the tenant's cgroup, which takes the kernel some milliseconds.
/// `id` stands for the tenant, and is no secret.
pub fn enter(pid: i32, tenant: &Path, id: &str) -> io::Result<()> {
    let Some(parent) = parent_for(pid) else { return Ok(()) };
    let cgroup = parent.join(format!("{PREFIX}{id}"));
    if !cgroup.exists() {
        let links = tenant.join(LINKS);
        // The folder may be there from an earlier cgroup.
        // After any other failure, such as the tenant's end, the link fails too.
        let _ = DirBuilder::new().mode(0o700).create(&links);
        let link = links.join(uuid::Uuid::new_v4().simple().to_string());
        fs::create_dir_all(&cgroup)?;
        if let Err(cause) = symlink(&cgroup, link) {
            remove_if_empty(&cgroup);
            return Err(cause);
        }
    }
    fs::write(cgroup.join("cgroup.procs"), pid.to_string())
}

fn remove_if_empty(cgroup: &Path) {
    // The kernel refuses while the cgroup has processes, and systemd may have removed it already.
    let _ = fs::remove_dir(cgroup);
}

fn links_of(tenant: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(tenant.join(LINKS)).into_iter().flatten().flatten().map(|link| link.path())
}

pub fn pids(tenant: &Path) -> Vec<i32> {
    let mut pids = Vec::new();
    for link in links_of(tenant) {
        match fs::read_to_string(link.join("cgroup.procs")) {
            Ok(list) => pids.extend(list.lines().filter_map(|pid| pid.parse::<i32>().ok())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                // systemd has removed the cgroup with its unit. A link that stays is tried again at the next call.
                let _ = fs::remove_file(link);
            }
            // The processes of an unreadable cgroup can still be found by their marks and ancestors.
            Err(_) => {}
        }
    }
    pids
}

pub fn of_tenant(tenant: &Path) -> Vec<PathBuf> {
    links_of(tenant).filter_map(|link| fs::read_link(link).ok()).collect()
}

/// Dropping this removes those of its cgroups that are empty.
pub struct Removal(pub Vec<PathBuf>);

impl Drop for Removal {
    fn drop(&mut self) {
        for cgroup in &self.0 {
            remove_if_empty(cgroup);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_unit_of_systemd_without_limits_of_its_own_gets_a_child() {
        let allows = |path: &str, file: &str, content: &str| {
            may_have_child(path.as_ref(), |name| if name == file { content.into() } else { String::new() })
        };
        let session = "user.slice/user-1000.slice/session-3.scope";
        assert!(allows(session, "cpu.max", "max 100000\n"));
        assert!(!allows(session, "cpu.max", "200000 100000\n"));
        assert!(!allows("system.slice/chat.service", "memory.max", "1073741824\n"));
        assert!(!allows("system.slice/slurmstepd.scope/job_7/step_0/user/task_0", "", ""));
        assert!(allows("", "", "") && !allows("", "cgroup.subtree_control", "cpu memory\n"));
    }
}
