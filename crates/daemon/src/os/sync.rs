//! The clocks, and the futexes that the daemon shares with its tenants.

use gpuslice_abi::Nanos;
use nix::libc;
use nix::time::{ClockId, clock_gettime};
use std::sync::atomic::AtomicU32;

/// The clock of the shared files.
pub fn now() -> Nanos {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as Nanos)
}

/// The milliseconds since the boot, including the time for which the machine slept.
pub fn since_boot() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map_or(0, |time| std::time::Duration::from(time).as_millis() as u64)
}

/// The milliseconds since 1970. This clock can jump, so it is only for dates.
pub fn wall_clock() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
