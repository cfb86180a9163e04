//! The thread that reads a slice's marks. Each slice has its own, since a call can block in the driver.

use crate::cuda::{OPERATING_SYSTEM, Outcome};
use crate::driver::Relaxed;
use crate::suspension::gate;
use crate::sys;
use crate::tenant::{self, Slice};
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use gpuslice_abi::MILLIS;

#[derive(Default)]
pub struct Watcher {
    is_started: AtomicBool,
    is_stopped: AtomicBool,
    is_working: AtomicBool,
    wakes: AtomicU32,
}

impl Watcher {
    pub fn wake(&self) {
        self.wakes.fetch_add(1, SeqCst);
        sys::wake_one(&self.wakes);
    }
}

impl Slice {
    pub(super) fn start_watcher(&self) -> Outcome {
        let watcher = &self.pacing.watcher;
        if watcher.is_started.swap(true, SeqCst) {
            return Ok(());
        }
        if !sys::spawn(run, self.number) {
            watcher.is_started.store(false, SeqCst);
            return Err(OPERATING_SYSTEM);
        }
        // Registered after the driver's own handlers, so it runs before them.
        sys::at_exit(stop, self.number);
        Ok(())
    }
}

/// Waits only briefly: `exit` may come from a signal handler, on a thread that the watcher waits for.
extern "C" fn stop(number: usize) {
    let Some(slice) = tenant::joined().and_then(|tenant| tenant.slice_numbered(number)) else { return };
    let (watcher, deadline) = (&slice.pacing.watcher, sys::now() + 100 * MILLIS);
    watcher.is_stopped.store(true, SeqCst);
    while watcher.is_working.load(SeqCst) && sys::now() < deadline {
        sys::sleep(MILLIS / 20);
    }
    // The card is free now, and the next turn need not wait for the leases to lapse.
    slice.own.busy_at.store(0, Release);
    slice.own.waiting_at.store(0, Release);
    slice.folder.ring();
}

/// It never ends: the driver's destructors for the thread could run after the driver's own end.
extern "C" fn run(number: usize) -> *mut c_void {
    let Some(slice) = tenant::joined().and_then(|tenant| tenant.slice_numbered(number)) else {
        return core::ptr::null_mut();
    };
    sys::become_timekeeper(c"gpuslice");
    let (watcher, mut relaxed) = (&slice.pacing.watcher, None);
    loop {
        let wakes = watcher.wakes.load(SeqCst);
        watcher.is_working.store(true, SeqCst);
        let pause = gate::glance().filter(|_| !watcher.is_stopped.load(SeqCst)).and_then(|_on_card| {
            relaxed.get_or_insert_with(Relaxed::enter);
            slice.launcher().watch()
        });
        watcher.is_working.store(false, SeqCst);
        sys::wait(&watcher.wakes, wakes, pause);
    }
}
