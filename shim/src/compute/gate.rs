//! The two waits before a launch. The gate comes last, so that its answer is fresh.

use super::lane::Lane;
use crate::driver::Relaxed;
use crate::sys;
use crate::tenant::{Slice, Tenant};
use core::sync::atomic::{AtomicU64, Ordering};
use gpuslice_abi::{MICROS, Nanos, Usage};
use gpuslice_shim_logic::pacing;

/// A sleep takes longer than this, and would leave the card idle behind short kernels.
const SPIN: Nanos = 60 * MICROS;
const LONGEST_NAP: Nanos = 250 * MICROS;
const LEASE_RENEWAL: Nanos = Usage::LEASE * 2 / 5;
/// So many forced launches and no progress: the work in flight was not waiting for them.
const TELLING_PASSES: u64 = 64;

/// Counts the launches that were let through since work last made progress.
#[derive(Default)]
pub struct Stall {
    since: AtomicU64,
    passes: AtomicU64,
}

impl Stall {
    fn lets_pass(&self, slice: &Slice, progress_at: Nanos, now: Nanos) -> bool {
        use Ordering::Relaxed;
        let allowed = pacing::passes_for_stall(
            now.saturating_sub(progress_at),
            slice.usage.longest_batch.load(Relaxed),
        );
        if allowed > 0 && self.since.swap(progress_at, Relaxed) != progress_at {
            self.passes.store(0, Relaxed);
        }
        let taken =
            self.passes.fetch_update(Relaxed, Relaxed, |passes| (passes < allowed).then_some(passes + 1));
        if taken.is_ok_and(|earlier| earlier < TELLING_PASSES) {
            slice.usage.forced_at.store(now, Relaxed);
        }
        taken.is_ok()
    }
}

/// Tells the arbiter that the slice wants the card, until the launch has made it busy.
pub struct Waiter<'a> {
    tenant: &'a Tenant,
    slice: &'a Slice,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.slice.activity.waiters.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.slice.account.presence().waiting_at.store(0, Ordering::Release);
            if self.slice.activity.busy_since.load(Ordering::SeqCst) == 0 {
                self.tenant.folder.ring();
            }
        }
    }
}

#[inline]
pub fn pass<'a>(tenant: &'a Tenant, lane: &'a Lane) -> Option<Waiter<'a>> {
    let between_batches = lane.is_between_batches();
    if between_batches {
        wait_for_room(tenant, lane);
    }
    let is_open = lane.slice.limits.gate.load(Ordering::Acquire) != 0;
    // A dead daemon may have left the gate open. The clock is read only once a batch.
    if is_open && (!between_batches || tenant.folder.limits.daemon_is_alive(sys::now())) {
        return None;
    }
    wait_at_gate(tenant, lane)
}

fn wait_for_room(tenant: &Tenant, lane: &Lane) {
    let (_relaxed, began) = (Relaxed::enter(), sys::now());
    let mut now = began;
    loop {
        lane.end_batch();
        if !lane.has_room(now) {
            lane.poll(now);
            lane.end_batch();
        }
        // Behind a host function, waiting could deadlock: it may need a lock that this thread holds.
        if lane.has_room(now)
            || tenant.compute.lanes.iter().any(Lane::is_obstructed)
            || lane.stall.lets_pass(lane.slice, lane.progress_at(), now)
        {
            return;
        }
        if now - began > SPIN {
            sys::sleep(((now - began) / 4).min(LONGEST_NAP));
        }
        now = sys::now();
    }
}

#[cold]
fn wait_at_gate<'a>(tenant: &'a Tenant, lane: &'a Lane) -> Option<Waiter<'a>> {
    let (slice, folder) = (lane.slice, &tenant.folder);
    let mut waiter = None;
    loop {
        let (now, gate) = (sys::now(), slice.limits.gate.load(Ordering::Acquire));
        let pause = match folder.limits.daemon_is_alive(now) {
            true if gate != 0 => 0,
            true => LEASE_RENEWAL,
            false => slice.limits.window().opens_in(now).min(LEASE_RENEWAL),
        };
        let progress_at = slice.usage.progress_at.load(Ordering::Relaxed);
        if pause == 0
            || (folder.usage.is_busy(slice.number, now)
                && slice.activity.stall.lets_pass(slice, progress_at, now))
        {
            return waiter;
        }
        slice.account.presence().waiting_at.store(now, Ordering::Release);
        if waiter.is_none() {
            slice.activity.waiters.fetch_add(1, Ordering::SeqCst);
            waiter = Some(Waiter { tenant, slice });
            lane.mark_tail();
            folder.ring();
        }
        sys::wait(&slice.limits.gate, gate, Some(pause));
    }
}
