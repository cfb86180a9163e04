//! The clock that all simulated time is worked out from.

pub type Nanos = u64;

pub fn now() -> Nanos {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Makes a call cost its caller what it was measured to cost.
pub fn costing<T>(cost: Nanos, call: impl FnOnce() -> T) -> T {
    let until = now() + cost;
    let result = call();
    while now() < until {
        std::hint::spin_loop();
    }
    result
}
