//! The thread that reads a slice's marks. Each slice has its own, since a call can block in the driver.

use super::port::{WAKES, launcher};
use crate::driver::Relaxed;
use crate::driver::cuda::{OPERATING_SYSTEM, Outcome};
use crate::suspension::barrier;
use crate::sys;
use crate::tenant::{self, PerSlice, Slice};
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, Ordering::*};
use gpuslice_abi::MILLIS;

#[derive(Default)]
struct Watcher {
    is_started: AtomicBool,
    is_stopped: AtomicBool,
    is_working: AtomicBool,
}

static WATCHERS: PerSlice<Watcher> = PerSlice::new();

pub fn start(slice: &Slice) -> Outcome {
    let watcher = WATCHERS.of(slice);
    if watcher.is_started.swap(true, SeqCst) {
        return Ok(());
    }
    if !sys::spawn(run, slice.number) {
        watcher.is_started.store(false, SeqCst);
        return Err(OPERATING_SYSTEM);
    }
    // This handler is registered after the driver's own, so it runs before them.
    sys::at_exit(stop, slice.number);
    Ok(())
}

/// Stops the watcher at exit. The wait is brief, since `exit` may come from a signal handler, on a thread that the
/// watcher waits for.
extern "C" fn stop(number: usize) {
    let Some(slice) = tenant::slice_numbered(number) else { return };
    let watcher = WATCHERS.of(slice);
    let deadline = sys::now() + 100 * MILLIS;
    watcher.is_stopped.store(true, SeqCst);
    while watcher.is_working.load(SeqCst) && sys::now() < deadline {
        sys::sleep(MILLIS / 20);
    }
    // The card is free now, and the next turn need not wait for the heartbeats to lapse.
    slice.own.busy_at.store(0, Release);
    slice.own.waiting_at.store(0, Release);
    slice.folder.ring();
}

/// The thread never ends, since the driver's destructors for it could run after the driver's own end.
extern "C" fn run(number: usize) -> *mut c_void {
    let Some(slice) = tenant::slice_numbered(number) else {
        return core::ptr::null_mut();
    };
    sys::become_timekeeper(c"gpuslice");
    let watcher = WATCHERS.of(slice);
    let mut relaxed = None;
    loop {
        let wakes = WAKES.of(slice).load(SeqCst);
        let Some(on_card) = barrier::enter_if_on_card() else {
            barrier::await_return();
            continue;
        };
        watcher.is_working.store(true, SeqCst);
        let mut pause = None;
        if !watcher.is_stopped.load(SeqCst) {
            relaxed.get_or_insert_with(Relaxed::enter);
            pause = launcher(slice).watch();
        }
        watcher.is_working.store(false, SeqCst);
        drop(on_card);
        sys::wait(WAKES.of(slice), wakes, pause);
    }
}
