//! The clock, futexes and file locks that the daemon shares with its tenants.

use gpuslice_abi::Nanos;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::time::{ClockId, clock_gettime};
use std::{fs::File, ops::Range, sync::atomic::AtomicU32};

/// The clock of the shared files.
pub fn now() -> Nanos {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as Nanos)
}

/// In milliseconds, with the time for which the machine slept.
pub fn since_boot() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map_or(0, |time| std::time::Duration::from(time).as_millis() as u64)
}

/// Milliseconds since 1970. It can jump, so it is only for dates.
pub fn wall_clock() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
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
