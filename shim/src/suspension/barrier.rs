//! The barrier. Each of the program's calls passes it, so that none enters the driver while the process is away.

use crate::driver::cuda::{OPERATING_SYSTEM, Outcome};
use crate::{sys, tenant};
use core::sync::atomic::{AtomicU8, Ordering::*};
use gpuslice_abi::{MILLIS, Nanos, Place, Whereabouts};

/// A lost ring is repeated after this long.
pub(super) const REMINDER: Nanos = 250 * MILLIS;
const DAEMON_PATIENCE: Nanos = 10_000 * MILLIS;

/// Returns this process's whereabouts. It has none in a resident tenant, or before it has joined its tenant.
#[inline(always)]
pub fn own() -> Option<&'static Whereabouts> {
    tenant::joined()?.whereabouts
}

/// While a pass lives, the process stays on the card.
pub struct Pass {
    own: Option<&'static Whereabouts>,
    /// The amount that dropping the pass takes off `Whereabouts::calls`.
    counted: u64,
}

impl Drop for Pass {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(own) = self.own {
            own.calls.fetch_sub(self.counted, Release);
        }
    }
}

/// Begins one of the program's calls, and wakes the process if it is away.
#[inline(always)]
pub fn enter() -> Outcome<Pass> {
    let Some(own) = own() else { return Ok(Pass { own: None, counted: 0 }) };
    own.calls.fetch_add(Whereabouts::BEGUN + Whereabouts::CALL, SeqCst);
    let pass = Pass { own: Some(own), counted: Whereabouts::CALL };
    if own.place.get() != Place::Card {
        step_out(|| ())?;
    }
    Ok(pass)
}

/// Begins a *glance*: a use of the driver that is not worth waking the process.
/// Returns None while it is away, or about to be.
pub fn enter_if_on_card() -> Option<Pass> {
    // The whereabouts are read once, since another thread may join the tenant meanwhile.
    let Some(own) = own() else { return Some(Pass { own: None, counted: 0 }) };
    own.calls.fetch_add(Whereabouts::GLANCE, SeqCst);
    let pass = Pass { own: Some(own), counted: Whereabouts::GLANCE };
    if own.place.get() != Place::Card {
        return None;
    }
    Some(pass)
}

/// Lets a thread of the shim's sleep after its glance has failed. It may return before the process is back.
pub fn await_return() {
    let Some(own) = own() else { return };
    let place = own.place.get();
    if place != Place::Card {
        sys::wait(&own.place.0, place as u32, None);
    }
}

/// Runs `wait` in the midst of a call, and lets the process be moved meanwhile. It is back on the card afterwards.
#[cold]
pub(super) fn step_out(wait: impl FnOnce()) -> Outcome {
    let Some(own) = own() else {
        wait();
        return Ok(());
    };
    own.calls.fetch_sub(Whereabouts::CALL, SeqCst);
    wait();
    let began = sys::now();
    loop {
        own.calls.fetch_add(Whereabouts::CALL, SeqCst);
        let place = own.place.get();
        match place {
            Place::Card => return Ok(()),
            Place::Lost => return Err(OPERATING_SYSTEM),
            _ => own.calls.fetch_sub(Whereabouts::CALL, SeqCst),
        };
        ask_to_return(own);
        sys::wait(&own.place.0, place as u32, Some(REMINDER));
        explain_long_wait(began);
    }
}

pub(super) fn ask_to_return(own: &Whereabouts) {
    own.wants_back.store(1, SeqCst);
    if let Some(tenant) = tenant::joined() {
        tenant.folder.ring_mover();
    }
}

pub(super) fn has_daemon() -> bool {
    tenant::joined()
        .is_some_and(|tenant| tenant.folder.limits.granted().any(|slice| slice.is_granted(sys::now())))
}

/// Tells the user why a wait that `began` long ago goes on. Each reason is given only once.
pub(super) fn explain_long_wait(began: Nanos) {
    static TOLD: AtomicU8 = AtomicU8::new(0);
    if sys::now() - began <= DAEMON_PATIENCE {
        return;
    }
    let fault = tenant::joined().and_then(|tenant| tenant.folder.fault());
    let (bit, reason) = match &fault {
        Some(fault) => (1, fault.as_str()),
        None if !has_daemon() => (2, "only the daemon can make it; start it again"),
        None if own().is_none() => (4, "a suspendable tenant has not left yet; see `gpuslice status`"),
        None => (8, "the card is overbooked, and others have their turn; see `gpuslice status`"),
    };
    let told_before = TOLD.fetch_or(bit, Relaxed);
    if told_before & bit == 0 {
        sys::warn(format_args!("waiting for room on the card: {reason}"));
    }
}
