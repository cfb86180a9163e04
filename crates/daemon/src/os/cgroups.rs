//! Gives a job a cgroup, in which its processes stay whatever their user, parent or environment.
//!
//! It lies beneath the job's own and has no controllers, so the job's limits go on as before.

use procfs::process::Process;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

const PREFIX: &str = "gpuslice-";
/// In a tenant's folder: a link to each of its cgroups, for the next daemon too.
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

/// Where the hierarchy is mounted, and a process's place in it.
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

/// None where a process is to stay as it is.
fn parent_for(pid: i32) -> Option<PathBuf> {
    let (top, mut place) = locate(pid)?;
    // A nested job's lies beside the outer one's, which may end first.
    if is_tenants(&place) {
        place.pop();
    }
    let parent = top.join(&place);
    may_have_child(&place, |name| fs::read_to_string(parent.join(name)).unwrap_or_default()).then_some(parent)
}

/// For a daemon that a job has started. It would keep that job's slice, and be stopped with it.
pub fn leave() {
    let pid = std::process::id();
    if let Some((top, place)) = locate(pid as i32).filter(|(_, place)| is_tenants(place)) {
        let _ = fs::write(top.join(place).with_file_name("cgroup.procs"), pid.to_string());
    }
}

/// A place for a cgroup of the daemon's own. None where it may make none.
pub fn beside_daemon(name: &str) -> Option<PathBuf> {
    Some(parent_for(std::process::id() as i32)?.join(format!("{PREFIX}{name}")))
}

/// The kernel takes some milliseconds for it. `id` stands for the tenant, and is no secret.
pub fn enter(pid: i32, tenant: &Path, id: &str) -> io::Result<()> {
    let Some(parent) = parent_for(pid) else { return Ok(()) };
    let cgroup = parent.join(format!("{PREFIX}{id}"));
    if !cgroup.exists() {
        let links = tenant.join(LINKS);
        // The first one makes it. If the tenant has ended, the link fails too.
        let _ = DirBuilder::new().mode(0o700).create(&links);
        let link = links.join(uuid::Uuid::new_v4().simple().to_string());
        fs::create_dir_all(&cgroup)?;
        symlink(&cgroup, link).inspect_err(|_| _ = fs::remove_dir(&cgroup))?;
    }
    fs::write(cgroup.join("cgroup.procs"), pid.to_string())
}

fn links_of(tenant: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(tenant.join(LINKS)).into_iter().flatten().flatten().map(|link| link.path())
}

pub fn pids(tenant: &Path) -> Vec<i32> {
    let mut pids = Vec::new();
    for link in links_of(tenant) {
        match fs::read_to_string(link.join("cgroup.procs")) {
            Ok(list) => pids.extend(list.lines().filter_map(|pid| pid.parse::<i32>().ok())),
            // systemd has removed it with its unit.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => _ = fs::remove_file(link),
            Err(_) => {}
        }
    }
    pids
}

pub fn of_tenant(tenant: &Path) -> Vec<PathBuf> {
    links_of(tenant).filter_map(|link| fs::read_link(link).ok()).collect()
}

/// When it is dropped, it removes those of its cgroups that are empty.
pub struct Removal(pub Vec<PathBuf>);

impl Drop for Removal {
    fn drop(&mut self) {
        self.0.iter().for_each(|cgroup| _ = fs::remove_dir(cgroup));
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
