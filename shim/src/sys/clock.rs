//! The time, and waiting.

use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::AtomicU32;
use gpuslice_abi::Nanos;

const SECOND: Nanos = 1_000_000_000;

pub(super) fn timespec(span: Nanos) -> libc::timespec {
    libc::timespec { tv_sec: (span / SECOND) as _, tv_nsec: (span % SECOND) as _ }
}

pub fn unix_micros() -> u64 {
    let mut time = timespec(0);
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

pub fn now() -> Nanos {
    let mut time = timespec(0);
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

/// This avoids `nanosleep`, which would let `pthread_cancel` unwind through the shim.
pub fn sleep(span: Nanos) {
    wait(&AtomicU32::new(0), 0, Some(span));
}

/// Waits while `word` holds `expected`, but may return early. The futex is not private, as the daemon wakes some words.
pub fn wait(word: &AtomicU32, expected: u32, timeout: Option<Nanos>) {
    let timeout = timeout.map(timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel only reads the word and the timeout.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, timeout) };
}

pub fn wake_one(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, c_int::MAX) };
}
