//! The processes of tenants, from `/proc`.

use gpuslice_abi::{CONTAINER_FOLDER, LIMITS_FILE, USAGE_FILE};
use gpuslice_admin::{environment::folder_variable, files::identity};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{MsgFlags, send};
use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath, Process};
use procfs::{ProcError, ProcResult};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

/// A pid together with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub started: u64,
}

/// None for a process that has ended or is closed to us. An error, such as a lack of descriptors, says nothing of it.
fn found<T>(answer: ProcResult<T>) -> io::Result<Option<T>> {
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

/// False for any other thread than a process's first, and for an id that nothing has.
fn is_process(id: i32) -> bool {
    // SAFETY: signal zero is never delivered.
    unsafe {
        libc::syscall(libc::SYS_tgkill, id, id, 0) == 0
            || nix::errno::Errno::last() == nix::errno::Errno::EPERM
    }
}

/// The process that a live thread belongs to.
pub fn process_of(thread: i32) -> Option<i32> {
    if is_process(thread) {
        return Some(thread);
    }
    Some(Process::new(thread).ok()?.status().ok()?.tgid)
}

/// As by Ctrl-Z.
pub fn is_stopped(pid: i32) -> bool {
    Process::new(pid).and_then(|process| process.stat()).is_ok_and(|stat| stat.state == 'T')
}

/// What a process's own memory says of it.
#[derive(Default)]
pub struct Marks {
    /// The tenant's folder, as the process names it.
    pub folder: Option<PathBuf>,
    /// It holds a slot in the ledger.
    pub has_slot: bool,
    pub has_driver: bool,
}

impl ProcessId {
    /// For a container, whose processes are not ours to start.
    pub const NONE: Self = Self { pid: 0, started: 0 };

    /// None once it has ended, even if its parent has not collected it.
    pub fn find(pid: i32) -> io::Result<Option<Self>> {
        found(Process::new(pid))?.as_ref().map_or(Ok(None), Self::of)
    }

    fn of(process: &Process) -> io::Result<Option<Self>> {
        // A main thread that ends before the others shows as a zombie too.
        let running =
            found(process.stat())?.filter(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1);
        Ok(running.map(|stat| Self { pid: stat.pid, started: stat.starttime }))
    }

    /// False where that cannot be told.
    pub fn has_ended(&self) -> bool {
        Self::find(self.pid).is_ok_and(|now| now != Some(*self))
    }

    /// Far cheaper than `has_ended`, but fooled by a zombie or a reused pid.
    pub fn may_be_running(&self) -> bool {
        kill(Pid::from_raw(self.pid), None) != Err(nix::errno::Errno::ESRCH)
    }

    /// A descriptor that can be read once it has ended.
    pub fn open(&self) -> Option<OwnedFd> {
        pidfd_open(rustix::process::Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()
    }

    pub fn arguments(&self) -> Vec<String> {
        Process::new(self.pid).and_then(|process| process.cmdline()).unwrap_or_default()
    }

    /// None unless it is known to run.
    pub fn user(&self) -> Option<u32> {
        let process = Process::new(self.pid).ok()?;
        Some(process.status().ok()?.ruid).filter(|_| Self::of(&process).ok().flatten() == Some(*self))
    }

    /// Whether it runs, and the user `owner` could signal it.
    pub fn answers_to(&self, owner: u32) -> bool {
        self.user().is_some_and(|user| owner == 0 || user == owner)
    }

    /// With a descriptor, which takes Linux 5.3, it cannot reach a later process with the same pid.
    pub fn signal(&self, signal: Signal) {
        let descriptor = self.open();
        if !Self::find(self.pid).is_ok_and(|now| now == Some(*self)) {
            return;
        }
        match descriptor.zip(rustix::process::Signal::from_named_raw(signal as i32)) {
            Some((descriptor, signal)) => _ = pidfd_send_signal(descriptor, signal),
            None => _ = kill(Pid::from_raw(self.pid), signal),
        }
    }

    /// Writes a line to its stderr, unless that would block, or is a file that its user may not write.
    pub fn tell(&self, line: &str) -> Option<()> {
        // A socket cannot be opened again, and a file's own writers would write over what another descriptor adds.
        let shared = self.borrow_stderr();
        let path = shared
            .as_ref()
            .map_or(format!("/proc/{}/fd/2", self.pid), |own| format!("/proc/self/fd/{}", own.as_raw_fd()));
        let target = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        let is_writable = |own: &File| {
            fcntl(own, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
        };
        let (metadata, user) = (target.metadata().ok()?, self.user()?);
        shared.as_ref().map_or(metadata.uid() == user, is_writable).then_some(())?;
        let (line, kind) = (format!("gpuslice: {line}\n"), metadata.file_type());
        match shared {
            Some(socket) if kind.is_socket() => {
                send(socket.as_raw_fd(), line.as_bytes(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)
                    .ok()
                    .map(drop)
            }
            Some(mut file) if kind.is_file() => file.write_all(line.as_bytes()).ok(),
            _ => {
                let same = format!("/proc/self/fd/{}", target.as_raw_fd());
                let opened =
                    File::options().append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(same);
                opened.ok()?.write_all(line.as_bytes()).ok()
            }
        }
    }

    /// It takes Linux 5.6, and the right to trace the process.
    fn borrow_stderr(&self) -> Option<File> {
        pidfd_getfd(self.open()?, 2, PidfdGetfdFlags::empty()).ok().map(File::from)
    }

    /// Once the main thread has ended, only the others show the process's memory.
    fn live_thread(&self) -> io::Result<Option<Process>> {
        let Some(process) = found(Process::new(self.pid))? else { return Ok(None) };
        if found(process.stat())?.is_some_and(|stat| stat.state != 'Z') {
            return Ok(Some(process));
        }
        let mut threads = found(process.tasks())?.into_iter().flatten().flatten();
        let thread = threads.find(|thread| thread.stat().is_ok_and(|stat| stat.state != 'Z'));
        thread.map_or(Ok(None), |thread| found(Process::new(thread.tid)))
    }

    pub fn marks(&self) -> io::Result<Marks> {
        let mut marks = Marks::default();
        let Some(process) = self.live_thread()? else { return Ok(marks) };
        for map in found(process.maps())?.into_iter().flatten() {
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
        if marks.folder.is_none() {
            marks.folder = found(process.environ())?
                .and_then(|mut all| all.remove(folder_variable()))
                .map(PathBuf::from);
        }
        Ok(marks)
    }

    /// The identity of the tenant's folder that is mounted in its container, if it is in such a one.
    pub fn mounted_folder(&self) -> Option<(u64, u64)> {
        identity(format!("/proc/{}/root{CONTAINER_FOLDER}", self.pid))
    }

    /// Those of all its threads.
    pub fn children(&self) -> Vec<Self> {
        let threads =
            Process::new(self.pid).and_then(|process| process.tasks()).into_iter().flatten().flatten();
        let pids = threads.flat_map(|thread| thread.children().unwrap_or_default());
        pids.filter_map(|pid| Self::find(pid as i32).ok()?).collect()
    }

    /// Itself, its parent and so on.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |child| {
            Self::find(Process::new(child.pid).ok()?.stat().ok()?.ppid).ok()?
        })
    }
}
