//! What a client and the daemon both ask of a file: which one it is, and who has it locked.

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::{ops::Range, path::Path};

pub fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    std::fs::symlink_metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Whether `path` leads to this open file.
pub fn leads_to(path: &Path, file: &File) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    fs::metadata(path).ok().map(identity) == file.metadata().ok().map(identity)
}

fn write_lock(start: usize, length: usize) -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: start as _, l_len: length as _, l_pid: 0 }
}

/// Locks the whole file until it is closed. Unlike `flock`, others can test this without taking it.
pub fn lock(file: &File) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&write_lock(0, 0))).map(drop)
}

/// Whether anyone holds a lock within `length` bytes from `start`; zero means to the end.
/// An error counts as a lock, since a missing lock frees a slice.
pub fn is_locked(file: &File, start: usize, length: usize) -> bool {
    let mut lock = write_lock(start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err() || i32::from(lock.l_type) != libc::F_UNLCK
}

/// Any one lock that meets `range`.
pub fn lock_within(file: &File, range: &Range<u64>) -> Option<Range<u64>> {
    let mut lock = write_lock(range.start as usize, (range.end - range.start) as usize);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok().filter(|_| i32::from(lock.l_type) != libc::F_UNLCK)?;
    Some(lock.l_start as u64..(lock.l_start as u64).saturating_add(lock.l_len as u64))
}
