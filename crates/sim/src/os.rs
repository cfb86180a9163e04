//! The system calls behind the board.

use crate::clock::Nanos;
use std::ffi::{CStr, OsStr, c_void};
use std::os::{fd::AsRawFd, unix::ffi::OsStrExt};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::{fs::File, io, mem, path::PathBuf, ptr};

/// The file of the library that this code is linked into.
pub fn own_path() -> Option<PathBuf> {
    // SAFETY: zero is a valid `Dl_info`, and on success its name is a C string of the loader's.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr(own_path as *const c_void, &mut info) == 0 {
            return None;
        }
        Some(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// Maps the file for the rest of the process's life.
pub fn map(file: &File, length: usize) -> io::Result<*mut c_void> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
    let address =
        unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) }
}

fn byte_lock(file: &impl AsRawFd, command: i32, kind: i32, byte: usize) -> Option<libc::flock> {
    // SAFETY: zero is a valid `flock`, and both lock commands take a pointer to one.
    unsafe {
        let mut lock: libc::flock = mem::zeroed();
        lock.l_type = kind as _;
        lock.l_start = byte as _;
        lock.l_len = 1;
        let result = libc::fcntl(file.as_raw_fd(), command, &mut lock);
        (result == 0).then_some(lock)
    }
}

/// Holds a lock on one byte until this process dies or calls `exec`.
pub fn lock_for_life(file: &File, byte: usize) -> bool {
    if !lock(file, byte) {
        return false;
    }
    // A mapping keeps the file's opening, and so the lock, even if the program closes the descriptor.
    let Ok(pin) = map(file, 1) else { return false };
    // SAFETY: the advice applies to the mapping that was just made.
    unsafe { libc::madvise(pin, 1, libc::MADV_DONTFORK) == 0 }
}

pub fn lock(file: &File, byte: usize) -> bool {
    byte_lock(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte).is_some()
}

pub fn unlock(file: &File, byte: usize) {
    byte_lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte);
}

/// Says whether another opening of the file holds a lock on the byte.
pub fn is_locked(file: &impl AsRawFd, byte: usize) -> bool {
    let lock = byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte);
    lock.is_none_or(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
}

pub fn thread_id() -> u32 {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// A zombie exists too.
pub fn exists(pid: u32) -> bool {
    // SAFETY: signal zero is never delivered.
    unsafe {
        libc::kill(pid as i32, 0) == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
    }
}

/// Sleeps while `word` holds `value`, for less than a second. Returns false if the time ran out.
pub fn wait_for_change(word: &AtomicU32, value: u32, limit: Nanos) -> bool {
    let limit = libc::timespec { tv_sec: 0, tv_nsec: limit as _ };
    // SAFETY: the kernel only reads the word and the limit.
    let result = unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &limit) };
    result == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ETIMEDOUT)
}

pub fn wake_one(word: &AtomicU32) {
    // SAFETY: the kernel uses only the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}

/// Raises a count that only grows. With a plain store, a process that has lost the board's lock could set it back.
pub fn raise(count: &mut u64, to: u64) {
    // SAFETY: the reference is valid and aligned.
    unsafe { AtomicU64::from_ptr(count) }.fetch_max(to, Ordering::Relaxed);
}
