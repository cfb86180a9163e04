//! Tells processes why they are ended.

use super::errand::Errand;
use super::processes::ProcessId;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::socket::{MsgFlags, send};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

pub struct Message {
    /// The line goes to the first of these processes whose stderr can be written to.
    pub recipients: Vec<ProcessId>,
    pub line: String,
}

/// Returns when all messages are written, or when one hangs.
pub fn tell(messages: Vec<Message>) {
    let write_all = move || {
        for Message { recipients, line } in messages {
            for process in recipients {
                let was_written = write_line(process, &line).is_some();
                if was_written {
                    break;
                }
            }
        }
    };
    // The messages only explain, so they are left out where no thread can be started.
    if let Ok(errand) = Errand::start(write_all) {
        errand.wait();
    }
}

/// Copies the process's own descriptor. That takes Linux 5.6, and the right to trace the process.
fn borrow_stderr(process: ProcessId) -> Option<File> {
    pidfd_getfd(process.open()?, 2, PidfdGetfdFlags::empty()).ok().map(File::from)
}

/// Writes a line to the process's stderr. Returns None if that is a full pipe, or a file that its user may not write.
fn write_line(process: ProcessId, line: &str) -> Option<()> {
    // The process's own descriptor is best: a socket cannot be opened again,
    // and the process would write over what another descriptor adds to a file.
    let shared = borrow_stderr(process);
    let path = match &shared {
        Some(own) => format!("/proc/self/fd/{}", own.as_raw_fd()),
        None => format!("/proc/{}/fd/2", process.pid),
    };
    let target = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    let is_writable = |own: &File| {
        fcntl(own, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
    };
    let metadata = target.metadata().ok()?;
    let user = process.user()?;
    let may_write = shared.as_ref().map_or(metadata.uid() == user, is_writable);
    if !may_write {
        return None;
    }
    let line = format!("gpuslice: {line}\n");
    let kind = metadata.file_type();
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
