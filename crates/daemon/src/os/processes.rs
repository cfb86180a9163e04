//! The processes of tenants, from `/proc`.

use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use procfs::{ProcError, ProcResult};
use rustix::process::{PidfdFlags, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime::Handle;

/// A pid together with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub started: u64,
}

/// Gives None for a process that has ended or is closed to us.
/// An error, such as a lack of descriptors, says nothing about the process, and is passed on.
pub(super) fn found<T>(answer: ProcResult<T>) -> io::Result<Option<T>> {
    match answer {
        Err(ProcError::Io(cause, _))
            if !matches!(cause.raw_os_error(), None | Some(libc::ESRCH | libc::EINVAL)) =>
        {
            Err(cause)
        }
        answer => Ok(answer.ok()),
    }
}

pub fn boot_id() -> io::Result<String> {
    procfs::sys::kernel::random::boot_id().map_err(io::Error::other)
}

/// Tells whether the id is a process's. It is not for any thread but a process's first, nor if nothing has it.
fn is_process(id: i32) -> bool {
    // SAFETY: signal zero is never delivered.
    let outcome = unsafe { libc::syscall(libc::SYS_tgkill, id, id, 0) };
    outcome == 0 || nix::errno::Errno::last() == nix::errno::Errno::EPERM
}

/// The process that a live thread belongs to.
pub fn process_of(thread: i32) -> Option<i32> {
    if is_process(thread) {
        return Some(thread);
    }
    Some(Process::new(thread).ok()?.status().ok()?.tgid)
}

/// Reading another process's arguments may block.
pub fn arguments(pid: i32) -> Vec<String> {
    Process::new(pid).and_then(|process| process.cmdline()).unwrap_or_default()
}

/// A user could give any program the server's name, so its file must belong to root or the daemon's user.
pub fn is_mps_server(pid: i32) -> bool {
    let link = format!("/proc/{pid}/exe");
    let has_name = |file: std::path::PathBuf| {
        file.to_string_lossy().trim_end_matches(" (deleted)").ends_with("/nvidia-cuda-mps-server")
    };
    let is_trusted = |file: std::fs::Metadata| [0, nix::unistd::geteuid().as_raw()].contains(&file.uid());
    std::fs::read_link(&link).is_ok_and(has_name) && std::fs::metadata(&link).is_ok_and(is_trusted)
}

/// Tells whether the signal would end the process at once.
pub fn dies_of(pid: i32, signal: Signal) -> bool {
    let Ok(status) = Process::new(pid).and_then(|process| process.status()) else { return true };
    let caught_ignored_or_blocked = status.sigcgt | status.sigign | status.sigblk;
    let bit = 1 << (signal as i32 - 1);
    caught_ignored_or_blocked & bit == 0
}

/// Tells whether the process is stopped, as by Ctrl-Z.
pub fn is_stopped(pid: i32) -> bool {
    Process::new(pid).and_then(|process| process.stat()).is_ok_and(|stat| stat.state == 'T')
}

impl ProcessId {
    /// A container has this as its first process, since gpuslice does not start its processes.
    pub const NONE: Self = Self { pid: 0, started: 0 };

    /// Returns None once the process has ended, even if its parent has not collected it.
    pub fn find(pid: i32) -> io::Result<Option<Self>> {
        let Some(process) = found(Process::new(pid))? else { return Ok(None) };
        Self::of(&process)
    }

    fn of(process: &Process) -> io::Result<Option<Self>> {
        // A main thread that ends before the others shows as a zombie too.
        let running =
            found(process.stat())?.filter(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1);
        Ok(running.map(|stat| Self { pid: stat.pid, started: stat.starttime }))
    }

    /// Returns false where `/proc` cannot be read.
    pub fn has_ended(&self) -> bool {
        Self::find(self.pid).is_ok_and(|now| now != Some(*self))
    }

    /// This is far cheaper than `has_ended`, but is fooled by a zombie or a reused pid.
    pub fn may_be_running(&self) -> bool {
        kill(Pid::from_raw(self.pid), None) != Err(nix::errno::Errno::ESRCH)
    }

    /// Opens a pidfd, which becomes readable once the process has ended. Returns None before Linux 5.3.
    pub fn open(&self) -> Option<OwnedFd> {
        pidfd_open(rustix::process::Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()
    }

    /// Opens a pidfd with which a task of this runtime can await the process's end.
    pub fn open_in(&self, runtime: &Handle) -> Option<AsyncFd<OwnedFd>> {
        let pidfd = self.open()?;
        let _entered = runtime.enter();
        // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
        unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.ok()
    }

    /// Returns the process's real uid, or None unless it is known to run.
    pub fn user(&self) -> Option<u32> {
        let process = Process::new(self.pid).ok()?;
        let uid = process.status().ok()?.ruid;
        let is_same_process = Self::of(&process).is_ok_and(|now| now == Some(*self));
        is_same_process.then_some(uid)
    }

    /// Tells whether the process runs, and the user `owner` could signal it.
    pub fn answers_to(&self, owner: u32) -> bool {
        self.user().is_some_and(|user| owner == 0 || user == owner)
    }

    /// The signal goes through a pidfd, so that it cannot reach a later process with the same pid. Before Linux 5.3, it
    /// goes by the pid.
    pub fn signal(&self, signal: Signal) {
        // The pidfd is opened before the check, so that both are about the same process.
        let descriptor = self.open();
        if !Self::find(self.pid).is_ok_and(|now| now == Some(*self)) {
            return;
        }
        // A process that has just ended, or may not be signalled, is left alone.
        // Callers look for themselves whether it ends.
        match descriptor.zip(rustix::process::Signal::from_named_raw(signal as i32)) {
            Some((descriptor, signal)) => _ = pidfd_send_signal(descriptor, signal),
            None => _ = kill(Pid::from_raw(self.pid), signal),
        }
    }

    /// Returns the children of all the process's threads.
    pub fn children(&self) -> Vec<Self> {
        let threads =
            Process::new(self.pid).and_then(|process| process.tasks()).into_iter().flatten().flatten();
        let pids = threads.flat_map(|thread| thread.children().unwrap_or_default());
        pids.filter_map(|pid| Self::find(pid as i32).ok()?).collect()
    }

    /// Yields the process itself, then its parent, and so on.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |child| {
            let parent = Process::new(child.pid).ok()?.stat().ok()?.ppid;
            Self::find(parent).ok()?
        })
    }
}
