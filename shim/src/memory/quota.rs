//! Room under the quota, and refusals.

use super::measure::{self, measure};
use super::{descriptors, growth, reserves};
use crate::driver::cuda::{CUresult, OUT_OF_MEMORY, Outcome};
use crate::driver::nvml;
use crate::suspension::room;
use crate::sys;
use crate::tenant::{self, Slice, folder::Sweep};
use alloc::{format, string::String};
use gpuslice_abi::{Earmark, MICROS, MILLIS, Nanos, Shortfall};
use gpuslice_shim_logic::advice;

/// How long a request waits before it is refused. Meanwhile another earmark may be withdrawn, an ended process's
/// memory may be freed, or the next audit may lower a charge.
const PATIENCE: Nanos = 1000 * MILLIS;

pub(super) fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

#[inline]
pub(super) fn earmark_now(slice: &Slice, bytes: u64) -> Result<Earmark<'static>, Shortfall> {
    let earmark = earmark_estimate_now(slice, bytes)?;
    slice.folder.usage.note_peak(slice.number, bytes);
    Ok(earmark)
}

/// Earmarks an amount that may be far too high, and so must not count towards the slice's peak.
#[inline]
pub(super) fn earmark_estimate_now(slice: &Slice, bytes: u64) -> Result<Earmark<'static>, Shortfall> {
    let quota = slice.quota();
    let room = quota.saturating_sub(slice.folder.correction(slice.number));
    let earmark = slice.own.memory.earmark(slice.folder.usage.holdings(slice.number), bytes, room)?;
    // A resize lowers the quota and then reads the earmarks, so one of the two sides sees the other.
    if slice.quota() < quota {
        return Err(Shortfall::Contended);
    }
    if !room::await_room(slice) {
        return Err(Shortfall::Full);
    }
    Ok(earmark)
}

/// Brings the ledger up to date with memory that went back unseen.
pub(super) fn tidy(slice: &Slice) -> Sweep {
    reserves::refresh();
    descriptors::refund_closed(slice.slot);
    for slice in tenant::slices() {
        if measure::is_doubtful(slice) {
            measure(slice, None);
        }
    }
    slice.sweep()
}

/// Repeats `attempt` for as long as room may still come. `wants` gives the bytes that the attempt needs.
#[cold]
pub(super) fn persist<T>(
    slice: &Slice,
    wants: impl Fn() -> u64,
    patience: Nanos,
    attempt: impl Fn() -> Result<T, Shortfall>,
) -> Option<T> {
    let mut deadline = sys::now() + patience;
    loop {
        let sweep = tidy(slice);
        let bytes = wants();
        let mut shortfall = match attempt() {
            Ok(granted) => return Some(granted),
            Err(shortfall) => shortfall,
        };
        if shortfall == Shortfall::Full {
            if reserves::trim(slice) {
                continue;
            }
            if growth::make_room(slice, bytes) {
                deadline = sys::now() + patience;
                continue;
            }
        }
        // Another thread may have made the quota grow, or freed memory, since the attempt.
        if slice.limits.may_grow() && growth::is_covered(slice, bytes) {
            shortfall = Shortfall::Contended;
        }
        let only_by_audit = slice.folder.correction(slice.number) > 0
            && slice.folder.usage.held(slice.number).saturating_add(bytes) <= slice.quota();
        let may_clear = shortfall == Shortfall::Contended || only_by_audit || sweep == Sweep::MemoryLingers;
        if !may_clear || bytes > slice.limits.limit() || sys::now() > deadline {
            return None;
        }
        // The pauses are uneven, so that two processes do not keep withdrawing their earmarks together.
        sys::sleep(sys::now() % (1000 * MICROS));
    }
}

#[inline]
pub(super) fn try_earmark(slice: &Slice, bytes: u64) -> Option<Earmark<'static>> {
    match earmark_now(slice, bytes) {
        Ok(earmark) => Some(earmark),
        Err(_) => persist(slice, || bytes, PATIENCE, || earmark_now(slice, bytes)),
    }
}

#[inline]
pub(super) fn earmark(slice: &Slice, bytes: u64) -> Outcome<Earmark<'static>> {
    try_earmark(slice, bytes).ok_or_else(|| refuse(slice, bytes))
}

/// Checks the quota after a charge that could not be earmarked beforehand. It makes room and waits for it if need be.
pub(super) fn fits(slice: &Slice) -> bool {
    let within = || if slice.used() <= slice.quota() { Ok(()) } else { Err(Shortfall::Full) };
    if within().is_err() && persist(slice, || 0, PATIENCE, within).is_none() {
        return false;
    }
    room::await_room(slice)
}

/// Fails unless the slice is within its quota. This guards a call whose cost can be neither known nor undone.
pub(super) fn require_fit(slice: &Slice) -> Outcome {
    if fits(slice) { Ok(()) } else { Err(refuse(slice, 1)) }
}

/// Takes the outcome of undoing a call that did not fit. A failure is dropped: the program gets the refusal either
/// way, and the audit charges any memory that the books then miss.
pub(super) fn ignore_failed_undo(_outcome: Outcome) {}

/// Charges what a call has just taken. If that puts the slice over its quota, the call is undone, and fails.
pub(super) fn settle(slice: &Slice, earmark: Option<Earmark>, undo: impl FnOnce()) -> Outcome {
    let growth = measure(slice, earmark);
    if growth == 0 || fits(slice) {
        return Ok(());
    }
    undo();
    measure(slice, None);
    Err(refuse(slice, growth))
}

/// Returns advice on a refusal of `asked` bytes, as the last part of a line.
pub(super) fn way_out(slice: &Slice, asked: u64) -> String {
    let needed = slice.used().saturating_add(asked);
    let line = if needed > slice.quota() && growth::is_within_limit(slice, asked) {
        let has_daemon = slice.limits.is_granted(sys::now());
        let cause = slice.folder.why_no_growth().filter(|_| has_daemon);
        Some(format!("it cannot grow, as {}", cause.as_deref().unwrap_or("the daemon does not answer")))
    } else {
        slice.folder.advice().and_then(|advice| advice::for_need(&advice, mib(needed)))
    };
    line.map(|line| format!("; {line}")).unwrap_or_default()
}

#[cold]
pub(super) fn refuse(slice: &Slice, asked: u64) -> CUresult {
    slice.usage.report_refusal(asked);
    if tenant::note_first_refusal() {
        let way_out = way_out(slice, asked);
        let [asked, used, quota] = [asked, slice.used(), slice.quota()].map(mib);
        sys::warn(format_args!(
            "out of memory: {asked} MiB asked for, with {used} MiB of the slice's {quota} MiB in use{way_out}"
        ));
    }
    OUT_OF_MEMORY
}

/// Tells the user once why the driver itself is out of memory, although the quota has room.
#[cold]
pub fn explain_refusal() {
    let Some(tenant) = tenant::joined() else { return };
    if tenant::has_refused() {
        return;
    }
    let squeezed = |slice: &Slice| {
        let free = nvml::free_memory(slice.card)?;
        let left = slice.quota().saturating_sub(slice.used());
        (free < left).then_some([free >> 20, left >> 20])
    };
    let Some([free, left]) = tenant::slices().iter().find_map(squeezed) else { return };
    if !tenant::note_first_refusal() {
        return;
    }
    // The daemon may need its next audit to learn who holds the memory.
    let deadline = sys::now() + PATIENCE;
    while tenant.folder.outsiders().is_none() && sys::now() < deadline {
        sys::sleep(20 * MILLIS);
    }
    let cause = tenant.folder.outsiders().unwrap_or_else(|| "see `gpuslice status`".into());
    sys::warn(format_args!(
        "out of memory: the slice has {left} MiB left, but the card only {free} MiB; {cause}"
    ));
}
