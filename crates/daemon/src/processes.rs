//! The processes of tenants, from `/proc`.

use gpuslice_abi::{CONTAINER_FOLDER, FOLDER_VARIABLE, LIMITS_FILE, USAGE_FILE};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath, Process, all_processes};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A pid together with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub started: u64,
}

pub fn boot_id() -> String {
    procfs::sys::kernel::random::boot_id().unwrap_or_default()
}

pub fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    std::fs::symlink_metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// The process that a live thread belongs to.
pub fn process_of(thread: i32) -> Option<i32> {
    if crate::os::is_process(thread) {
        return Some(thread);
    }
    Some(Process::new(thread).ok()?.status().ok()?.tgid)
}

pub fn folder_variable() -> &'static OsStr {
    OsStr::from_bytes(FOLDER_VARIABLE.to_bytes())
}

impl ProcessId {
    /// For a container, whose processes are not ours to start.
    pub const NONE: Self = Self { pid: 0, started: 0 };

    /// None once it has ended, even if its parent has not collected it.
    pub fn running(pid: i32) -> Option<Self> {
        Self::of(&Process::new(pid).ok()?)
    }

    fn of(process: &Process) -> Option<Self> {
        let stat = process.stat().ok()?;
        // A main thread that ends before the others shows as a zombie too.
        let ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
        (!ended).then_some(Self { pid: stat.pid, started: stat.starttime })
    }

    pub fn is_running(&self) -> bool {
        Self::running(self.pid) == Some(*self)
    }

    /// Far cheaper than `is_running`, but fooled by a zombie or a reused pid.
    pub fn may_be_running(&self) -> bool {
        kill(Pid::from_raw(self.pid), None) != Err(nix::errno::Errno::ESRCH)
    }

    /// Signals only what `owner` could signal: anyone can put a folder in their environment.
    pub fn signal(&self, owner: u32, signal: Signal) {
        let status = Process::new(self.pid).and_then(|process| process.status());
        if self.is_running() && status.is_ok_and(|status| owner == 0 || status.ruid == owner) {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }
}

/// What a process's own memory says of it.
#[derive(Default)]
pub struct Marks {
    /// The tenant's folder, where the shim is loaded.
    pub folder: Option<PathBuf>,
    /// It holds a slot in the ledger.
    pub has_slot: bool,
    pub has_driver: bool,
}

impl ProcessId {
    pub fn marks(&self) -> Marks {
        let mut marks = Marks::default();
        // Once the main thread has ended, only the others show the process's memory.
        let mut threads =
            Process::new(self.pid).and_then(|process| process.tasks()).into_iter().flatten().flatten();
        let thread = threads.find(|thread| thread.stat().is_ok_and(|stat| stat.state != 'Z'));
        let Some(Ok(process)) = thread.map(|thread| Process::new(thread.tid)) else { return marks };
        for map in process.maps().into_iter().flatten() {
            let MMapPath::Path(path) = map.pathname else { continue };
            let name =
                path.file_name().and_then(OsStr::to_str).unwrap_or_default().trim_end_matches(" (deleted)");
            let is_pin = !map.perms.contains(MMPermissions::READ);
            marks.has_driver |=
                name.starts_with("libcuda.so") || path.to_string_lossy().starts_with("/dev/nvidia");
            marks.has_slot |= is_pin && name == USAGE_FILE;
            if is_pin && name == LIMITS_FILE {
                marks.folder = path.parent().map(PathBuf::from);
            }
        }
        // A static program has no shim, and a new one has not loaded it yet.
        marks.folder =
            marks.folder.or_else(|| process.environ().ok()?.remove(folder_variable()).map(PathBuf::from));
        marks
    }

    /// The identity of the tenant's folder that is mounted in its container, if it is in such a one.
    pub fn mounted_folder(&self) -> Option<(u64, u64)> {
        identity(format!("/proc/{}/root{CONTAINER_FOLDER}", self.pid))
    }

    /// Itself, its parent and so on.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |child| {
            Self::running(Process::new(child.pid).ok()?.stat().ok()?.ppid)
        })
    }
}

/// Every process that started no earlier than `since` and belongs to a tenant, with that tenant's folder.
pub fn marked_since(since: u64) -> Vec<(ProcessId, PathBuf)> {
    let marked = |process: Process| {
        let member = ProcessId::of(&process).filter(|member| member.started >= since)?;
        Some((member, member.marks().folder?))
    };
    all_processes().into_iter().flatten().flatten().filter_map(marked).collect()
}
