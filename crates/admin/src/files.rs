//! The identities of files and their locks, which a client and the daemon both look at.

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::{ops::Range, path::Path};

pub fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    std::fs::symlink_metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Returns whether `path` leads to this open file.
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

/// Returns whether anyone holds a lock within `length` bytes from `start`; zero means to the end.
/// An error counts as a lock, since a missing lock frees a slice.
pub fn is_locked(file: &File, start: usize, length: usize) -> bool {
    let mut lock = write_lock(start, length);
    match fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)) {
        Ok(_) => i32::from(lock.l_type) != libc::F_UNLCK,
        Err(_) => true,
    }
}

/// Returns the range of one lock that overlaps `range`, if there is any.
pub fn lock_within(file: &File, range: &Range<u64>) -> Option<Range<u64>> {
    let mut lock = write_lock(range.start as usize, (range.end - range.start) as usize);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
    if i32::from(lock.l_type) == libc::F_UNLCK {
        return None;
    }
    let start = lock.l_start as u64;
    Some(start..start.saturating_add(lock.l_len as u64))
}
