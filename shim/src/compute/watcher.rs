//! The thread that turns marks into busy time.

use super::lane::Lane;
use crate::cuda::{OPERATING_SYSTEM, Outcome};
use crate::driver::{self, Relaxed};
use crate::sys;
use crate::tenant::{self, Slice, Tenant};
use alloc::vec::Vec;
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use gpuslice_abi::{MICROS, MILLIS, Nanos};

const SHORTEST_PAUSE: Nanos = 40 * MICROS;
const LONGEST_PAUSE: Nanos = 250 * MICROS;
const OBSTACLE_PAUSE: Nanos = MILLIS;
/// A gap shorter than this is no reason to give up the card, and counts as busy.
const LINGER: Nanos = 250 * MICROS;
/// If the watcher itself did not run for longer, the process was stopped, not busy.
const LONGEST_REPORT: Nanos = 250 * MILLIS;

#[derive(Default)]
pub struct Watcher {
    started: AtomicBool,
    stopped: AtomicBool,
    wakes: AtomicU32,
}

impl Watcher {
    /// Only behind the fence.
    pub fn start(&self) -> Outcome {
        if !self.started.load(SeqCst) {
            sys::spawn(run).then_some(()).ok_or(OPERATING_SYSTEM)?;
            // Registered after the driver's own handlers, so it runs before them.
            sys::at_exit(stop);
            self.started.store(true, SeqCst);
        }
        Ok(())
    }

    pub fn wake(&self) {
        self.wakes.fetch_add(1, SeqCst);
        sys::wake_one(&self.wakes);
    }
}

/// Waits only briefly: `exit` may come from a signal handler on a thread that holds the fence.
extern "C" fn stop(_: usize) {
    let Some(compute) = tenant::joined().map(|tenant| &tenant.compute) else { return };
    compute.watcher.stopped.store(true, SeqCst);
    let deadline = sys::now() + 100 * MILLIS;
    while compute.fence.try_lock().is_none() && sys::now() < deadline {
        sys::sleep(SHORTEST_PAUSE);
    }
}

/// The watcher's notes on one slice.
#[derive(Default)]
struct Record {
    reported_until: Nanos,
    /// When the work ran out, while the slice lingers.
    ended_at: Option<Nanos>,
    announced: bool,
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    let Some(tenant) = tenant::joined() else { return core::ptr::null_mut() };
    sys::become_timekeeper(c"gpuslice");
    let (compute, _relaxed) = (&tenant.compute, Relaxed::enter());
    let mut records: Vec<Record> = tenant.slices.iter().map(|_| Record::default()).collect();
    loop {
        let wakes = compute.watcher.wakes.load(SeqCst);
        let fence = compute.fence();
        if compute.watcher.stopped.load(SeqCst) {
            drop(fence);
            // The thread never ends: the driver's destructors for it could run after the driver's own end.
            loop {
                sys::wait(&AtomicU32::new(0), 0, None);
            }
        }
        let now = sys::now();
        compute
            .lanes
            .iter()
            .filter(|lane| lane.has_work() || lane.is_obstructed())
            .for_each(|lane| look_at(tenant, lane, now));
        drop(fence);
        let pauses = tenant
            .slices
            .iter()
            .zip(&mut records)
            .filter_map(|(slice, record)| report(tenant, slice, record, now));
        let for_obstacles = compute.lanes.iter().any(Lane::is_obstructed).then_some(OBSTACLE_PAUSE);
        sys::wait(&compute.watcher.wakes, wakes, pauses.chain(for_obstacles).min());
    }
}

fn look_at(tenant: &Tenant, lane: &Lane, now: Nanos) {
    // A stream that is being fed is busy, and our calls would only compete with the launcher's.
    if lane.is_suspended() || !lane.has_gone_quiet() {
        return;
    }
    let _ = driver::set_context(lane.context);
    lane.poll(now);
    if tenant.compute.watcher_may_mark(lane) {
        lane.mark_tail();
    }
    let _ = driver::set_context(0);
}

/// When the slice's work should end, if it has any.
fn expected_end(tenant: &Tenant, slice: &Slice) -> Option<Nanos> {
    let runs =
        |lane: &&Lane| lane.has_marked_work() || (lane.has_work() && tenant.compute.watcher_may_mark(lane));
    let on_slice = tenant.compute.lanes.iter().filter(|lane| lane.slice.number == slice.number);
    on_slice.filter(runs).filter(|lane| !lane.is_parked()).map(Lane::expected_end).max()
}

/// Brings the slice's busy time up to date. Returns how soon to look again, unless it is idle.
fn report(tenant: &Tenant, slice: &Slice, record: &mut Record, now: Nanos) -> Option<Nanos> {
    let expected_end = expected_end(tenant, slice);
    if expected_end.is_some() {
        slice.turn_busy(tenant);
    }
    let since = Some(slice.activity.busy_since.load(SeqCst)).filter(|&since| since != 0)?;
    let from = record.reported_until.max(since).max(now.saturating_sub(LONGEST_REPORT));
    let is_open = slice.limits.gate.load(Acquire) != 0;
    let Some(end) = expected_end else {
        // The work ended at some time since the last look.
        let ended_at = *record.ended_at.get_or_insert(from.midpoint(now));
        if is_open && now < ended_at + LINGER {
            return Some(LINGER / 2);
        }
        slice.usage.report_busy(from, ended_at);
        *record = Record { reported_until: ended_at, ..Record::default() };
        slice.turn_idle();
        tenant.folder.ring();
        return Some(0);
    };
    slice.usage.report_busy(from, now);
    slice.own.busy_at.store(now, Release);
    if !record.announced {
        tenant.folder.ring();
    }
    *record = Record { reported_until: now, ended_at: None, announced: true };
    // Behind a closed gate the next tenant is waiting for the end. Otherwise only the charge depends on it.
    let pause = if is_open { now.saturating_sub(since) / 8 } else { end.abs_diff(now) / 4 };
    Some(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
}
