//! The program's own timed events. A wait at the gate comes before a measurement, and not within it.

use super::launches::{is_unlimited, paced_route, wait_at_gate};
use super::port::{self, launcher};
use super::routes::Route;
use crate::driver::cuda::{CUevent, CUstream, EVENT_DISABLE_TIMING, Outcome, Ptr};
use crate::sys::{Mutex, PerProcess};
use crate::tenant;
use alloc::collections::BTreeSet;
use core::ffi::c_uint;
use gpuslice_timeshare::launcher::{Break, Launch, Shape};

static TIMED: PerProcess<Mutex<BTreeSet<CUevent>>> = PerProcess::new();

pub fn create_event(made: Ptr<CUevent>, flags: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let Some(event) = made.get() else { return Ok(()) };
    let mut timed = TIMED.lock();
    // An event that ended with its context leaves its handle to another.
    if flags & EVENT_DISABLE_TIMING == 0 {
        timed.insert(event);
    } else {
        timed.remove(&event);
    }
    Ok(())
}

pub fn destroy_event(event: CUevent, call: impl FnOnce() -> Outcome) -> Outcome {
    TIMED.lock().remove(&event);
    call()
}

pub fn record_event(event: CUevent, stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    if is_unlimited() {
        return call();
    }
    let Ok(Some(Route { slice, stream })) = paced_route(stream) else { return call() };
    let launcher = launcher(slice);
    launcher.interrupt(stream, Break::Event);
    let is_timed = TIMED.lock().contains(&event);
    if is_timed {
        let mut event = Launch::new(stream, Shape::of(0));
        wait_at_gate(slice, || launcher.admit_event(&mut event));
    }
    call()
}

pub fn read_elapsed(call: impl FnOnce() -> Outcome) -> Outcome {
    for slice in tenant::slices() {
        port::charges(slice).lock().stop_timing();
    }
    call()
}
