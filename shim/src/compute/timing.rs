//! The program's own timed events. A wait at the gate comes before a measurement, and not within it.

use super::routes::Route;
use super::{Break, Shape, is_unlimited, paced_route, wait_at_gate};
use crate::cuda::{CUevent, CUstream, EVENT_DISABLE_TIMING, Outcome, Ptr};
use crate::tenant;
use core::ffi::c_uint;
use gpuslice_timeshare::launcher::Launch;

pub fn create_event(made: Ptr<CUevent>, flags: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let (Some(tenant), Some(event)) = (tenant::joined(), made.get()) else { return Ok(()) };
    let mut timed = tenant.compute.timed_events.lock();
    // An event that ended with its context leaves its handle to another.
    if flags & EVENT_DISABLE_TIMING == 0 {
        timed.insert(event);
    } else {
        timed.remove(&event);
    }
    Ok(())
}

pub fn destroy_event(event: CUevent, call: impl FnOnce() -> Outcome) -> Outcome {
    if let Some(tenant) = tenant::joined() {
        tenant.compute.timed_events.lock().remove(&event);
    }
    call()
}

pub fn record_event(event: CUevent, stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    let Some(tenant) = tenant::joined().filter(|_| !is_unlimited()) else { return call() };
    let Ok(Some(Route { slice, stream })) = paced_route(tenant, stream) else { return call() };
    let launcher = slice.launcher();
    launcher.interrupt(stream, Break::Event);
    let is_timed = tenant.compute.timed_events.lock().contains(&event);
    if is_timed {
        let mut event = Launch::new(stream, Shape::of(0));
        wait_at_gate(slice, || launcher.admit_event(&mut event));
    }
    call()
}

pub fn read_elapsed(call: impl FnOnce() -> Outcome) -> Outcome {
    tenant::joined().iter().flat_map(|tenant| &tenant.slices).for_each(|slice| slice.pacing.stop_timing());
    call()
}
