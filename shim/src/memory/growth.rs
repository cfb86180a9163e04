//! Asks the daemon for a larger quota, where the slice may grow.
//!
//! The wish is a claim beyond the quota. The daemon reads it in the ledger, and raises the quota or counts a refusal.

use crate::sys;
use crate::tenant::Slice;
use core::sync::atomic::Ordering::SeqCst;
use gpuslice_abi::{MILLIS, Nanos};

/// The daemon may be restarting.
const PATIENCE: Nanos = 10_000 * MILLIS;
/// A wish is in the way of other claims, so it is withdrawn this often.
const LONGEST_WISH: Nanos = 200 * MILLIS;
const PAUSE: Nanos = 4 * MILLIS;

pub(super) fn is_covered(slice: &Slice, bytes: u64) -> bool {
    slice.used().saturating_add(bytes) <= slice.quota()
}

pub(super) fn is_within_limit(slice: &Slice, bytes: u64) -> bool {
    slice.used().saturating_add(bytes) <= slice.limits.limit()
}

/// The first refusal since `earlier` may be of an older wish.
fn is_refused(slice: &Slice, earlier: u32) -> bool {
    slice.limits.growth_refusals.load(SeqCst).wrapping_sub(earlier) >= 2
}

/// For while the wish is published.
fn await_answer(slice: &Slice, bytes: u64, earlier_refusals: u32) {
    let signal = &slice.folder.limits.orders.signal;
    let deadline = sys::now() + LONGEST_WISH;
    loop {
        let seen = signal.load(SeqCst);
        let left = deadline.saturating_sub(sys::now());
        if is_covered(slice, bytes) || is_refused(slice, earlier_refusals) || left == 0 {
            return;
        }
        slice.folder.ring_for_growth();
        sys::wait(signal, seen, Some(left));
    }
}

/// Returns whether the quota has become large enough for `bytes` more.
#[cold]
pub(super) fn make_room(slice: &Slice, bytes: u64) -> bool {
    if is_covered(slice, bytes) {
        return false;
    }
    let (usage, began) = (slice.folder.usage, sys::now());
    let mut earlier_refusals = slice.limits.growth_refusals.load(SeqCst);
    // The daemon answers all claims together. So a wish that is refused in company is made again by itself.
    let mut is_alone = false;
    while is_within_limit(slice, bytes) {
        let room = if is_alone { usage.held(slice.number).saturating_add(bytes) } else { u64::MAX };
        let wish = slice.own.memory.claim(usage.holdings(slice.number), bytes, room);
        if wish.is_ok() {
            await_answer(slice, bytes, earlier_refusals);
        }
        let was_refused = wish.is_ok() && is_refused(slice, earlier_refusals);
        let was_blocked = wish.is_err();
        drop(wish);
        if is_covered(slice, bytes) {
            return true;
        }
        let now = sys::now();
        if (was_refused && is_alone) || (now - began).max(slice.limits.unattended_for(now)) > PATIENCE {
            return false;
        }
        is_alone |= was_refused;
        slice.sweep();
        // Uneven pauses, so that two wishes do not keep withdrawing together.
        sys::sleep(now % PAUSE);
        if was_refused || was_blocked {
            earlier_refusals = slice.limits.growth_refusals.load(SeqCst);
        }
    }
    false
}
