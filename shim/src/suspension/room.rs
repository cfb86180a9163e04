//! Waits until the card has room for what the quota allows, and asks for a tenant to be made resident.

use super::barrier::{self, REMINDER};
use crate::driver::cuda::{CUresult, OUT_OF_MEMORY, Outcome};
use crate::sys;
use crate::tenant::{self, Slice, folder::Sweep};
use core::sync::atomic::Ordering::SeqCst;
use gpuslice_abi::{MILLIS, Obstacle, Residency, room_needed, tenant_total};
use gpuslice_shim_logic::cgroups;

/// Host memory that must be left beside the copy, since the process goes on running while it is away.
pub(super) const CGROUP_RESERVE: u64 = 128 << 20;

fn is_suspendable(slice: &Slice) -> bool {
    slice.folder.limits.orders.residency.get() == Residency::Suspendable
}

pub(super) fn has_room(slice: &Slice) -> bool {
    let usage = slice.folder.usage;
    let quota = slice.quota();
    let needed = || match slice.folder.whereabouts.filter(|_| is_suspendable(slice)) {
        Some(processes) => room_needed(usage, processes, quota),
        None => tenant_total(usage.holdings(slice.number), true),
    };
    slice.limits.ceiling().is_none_or(|ceiling| ceiling >= quota || ceiling >= needed())
}

/// Waits until the card has room for what has just been earmarked or charged. Returns false if no room can be made.
#[inline]
pub fn await_room(slice: &Slice) -> bool {
    slice.limits.ceiling().is_none() || wait_for_ceiling(slice)
}

#[cold]
fn wait_for_ceiling(slice: &Slice) -> bool {
    let orders = &slice.folder.limits.orders;
    let began = sys::now();
    loop {
        let signal = orders.signal.load(SeqCst);
        if has_room(slice) {
            return true;
        }
        // The daemon does not count processes that have ended, so their slots are cleared here too.
        let sweep = slice.sweep();
        let pause = if sweep == Sweep::MemoryLingers { 5 * MILLIS } else { REMINDER };
        if has_room(slice) {
            return true;
        }
        if orders.is_denied.load(SeqCst) != 0 {
            if tenant::note_first_refusal() {
                sys::warn(format_args!(
                    "out of memory: the card is overbooked, and nobody can move out; see `gpuslice status`"
                ));
            }
            return false;
        }
        slice.folder.ring_mover();
        if barrier::step_out(|| sys::wait(&orders.signal, signal, Some(pause))).is_err() {
            return false;
        }
        barrier::explain_long_wait(began);
    }
}

fn require_room(slice: &Slice) -> Outcome {
    if await_room(slice) { Ok(()) } else { Err(OUT_OF_MEMORY) }
}

fn suspendable_slice() -> Option<&'static Slice> {
    tenant::slices().first().filter(|slice| is_suspendable(slice))
}

/// Waits for room for the whole quota, since the process may from now on take memory without earmarking it.
pub fn reserve_quota() -> Outcome {
    let Some((own, slice)) = barrier::own().zip(suspendable_slice()) else { return Ok(()) };
    // The exchange fails only where the process has asked for its quota already.
    let _ = own.needs_quota.compare_exchange(0, 1, SeqCst, SeqCst);
    require_room(slice)
}

/// Repeats a call that the driver has refused, with room for the whole quota. Its cost was not known, so no room
/// had been made for it.
#[cold]
pub fn retry_with_quota(call: impl FnOnce() -> Outcome) -> Outcome {
    let is_short = |slice: &&Slice| slice.limits.ceiling().is_some_and(|ceiling| ceiling < slice.quota());
    let (own, slice) = barrier::own().zip(suspendable_slice().filter(is_short)).ok_or(OUT_OF_MEMORY)?;
    own.needs_quota.fetch_add(1, SeqCst);
    let outcome = if await_room(slice) { call() } else { Err(OUT_OF_MEMORY) };
    own.needs_quota.fetch_sub(1, SeqCst);
    outcome
}

/// Has the tenant made resident, before a call after which the process cannot move. This fails if other tenants
/// could then never come back.
#[cold]
pub fn pin(obstacle: Obstacle) -> Outcome {
    let Some((own, slice)) = barrier::own().zip(suspendable_slice()) else { return Ok(()) };
    let orders = &slice.folder.limits.orders;
    let began = sys::now();
    let earlier = own.obstacle.get();
    let refusals = orders.pin_refusals.load(SeqCst);
    own.obstacle.set(obstacle);
    loop {
        let signal = orders.signal.load(SeqCst);
        // With no daemon, room for the whole quota is enough. The next daemon will find the obstacle.
        let has_all_room = !barrier::has_daemon() && slice.limits.ceiling() >= Some(slice.quota());
        if !is_suspendable(slice) || has_all_room {
            return require_room(slice);
        }
        if orders.pin_refusals.load(SeqCst) != refusals {
            own.obstacle.set(earlier);
            if tenant::note_first_refusal() {
                sys::warn(format_args!(
                    "out of memory: a program that {} cannot be suspended, and the card has no room to keep \
                     this slice resident; ask for a slice that is not suspendable",
                    obstacle.in_words()
                ));
            }
            return Err(OUT_OF_MEMORY);
        }
        slice.folder.ring_mover();
        barrier::step_out(|| sys::wait(&orders.signal, signal, Some(REMINDER)))?;
        barrier::explain_long_wait(began);
    }
}

/// Makes one of the program's calls once it has passed the barrier. If the call makes an `obstacle`, the tenant is
/// made resident first.
#[inline(always)]
pub fn on_card(obstacle: Obstacle, call: impl FnOnce() -> CUresult) -> CUresult {
    let _pass = match barrier::enter() {
        Ok(pass) => pass,
        Err(code) => return code,
    };
    if obstacle != Obstacle::None
        && let Err(code) = pin(obstacle)
    {
        return code;
    }
    call()
}

pub(super) fn host_allowance() -> cgroups::Allowance {
    cgroups::allowance(sys::text_of)
}

/// Has the tenant made resident if its cgroup has no room for a copy of the slice. Call this before making a context.
pub fn pin_unless_host_allows_copy() -> Outcome {
    let Some(slice) = suspendable_slice() else { return Ok(()) };
    if host_allowance().limit < slice.quota().saturating_add(CGROUP_RESERVE) {
        return pin(Obstacle::CgroupLimit);
    }
    Ok(())
}
