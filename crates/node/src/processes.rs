//! The processes of tenants, from `/proc`.

use gpuslice_abi::{FOLDER_VARIABLE, USAGE_FILE};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{MMapPath, Process, all_processes};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A pid together with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub pid: i32,
    pub started: u64,
}

pub fn boot_id() -> String {
    procfs::sys::kernel::random::boot_id().unwrap_or_default()
}

pub fn folder_variable() -> &'static OsStr {
    OsStr::from_bytes(FOLDER_VARIABLE.to_bytes())
}

impl Member {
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

    /// Signals only what `owner` could signal: anyone can put a folder in their environment.
    pub fn signal(&self, owner: u32, signal: Signal) {
        let status = Process::new(self.pid).and_then(|process| process.status());
        if self.is_running() && status.is_ok_and(|status| owner == 0 || status.ruid == owner) {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }
}

/// Every process that started no earlier than `since` and belongs to a tenant, with that tenant's folder.
pub fn marked_since(since: u64) -> Vec<(Member, PathBuf)> {
    let marked = |process: Process| {
        let member = Member::of(&process).filter(|member| member.started >= since)?;
        let named = || process.environ().ok()?.remove(folder_variable()).map(PathBuf::from);
        Some((member, named().or_else(|| mapped_folder(&process))?))
    };
    all_processes().into_iter().flatten().flatten().filter_map(marked).collect()
}

/// For a GPU process that has written its title over its environment.
fn mapped_folder(process: &Process) -> Option<PathBuf> {
    process.maps().ok()?.into_iter().find_map(|map| match map.pathname {
        MMapPath::Path(path) if path.ends_with(USAGE_FILE) => Some(path.parent()?.into()),
        _ => None,
    })
}
