//! Asks the daemon for a larger quota, where the slice may grow.

use crate::sys;
use crate::tenant::Slice;
use core::sync::atomic::Ordering::SeqCst;
use gpuslice_abi::{MILLIS, Nanos};

/// The daemon may be restarting.
const PATIENCE: Nanos = 10_000 * MILLIS;
const REMINDER: Nanos = 50 * MILLIS;

pub(super) fn is_covered(slice: &Slice, bytes: u64) -> bool {
    slice.used().saturating_add(bytes) <= slice.quota()
}

pub(super) fn is_within_limit(slice: &Slice, bytes: u64) -> bool {
    slice.used().saturating_add(bytes) <= slice.limits.limit()
}

/// Asks for a quota with room for `bytes` more. Returns false if none comes, or if the quota had that room already.
#[cold]
pub(super) fn make_room(slice: &Slice, bytes: u64) -> bool {
    if is_covered(slice, bytes) {
        return false;
    }
    let limits = slice.limits;
    let signal = &slice.folder.limits.orders.signal;
    let began = sys::now();
    let earlier_refusal = limits.last_refusal();
    loop {
        let seen = signal.load(SeqCst);
        let now = sys::now();
        let wanted = slice.used().saturating_add(bytes);
        if wanted <= slice.quota() {
            return true;
        }
        let has_waited_enough = (now - began).max(limits.unattended_for(now)) > PATIENCE;
        if wanted > limits.limit() || limits.has_refused(wanted, earlier_refusal) || has_waited_enough {
            return false;
        }
        slice.folder.usage.set_wish(slice.number, wanted);
        slice.folder.ring_for_growth();
        sys::wait(signal, seen, Some(REMINDER));
    }
}
