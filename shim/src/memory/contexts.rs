//! Charges a new context, and refunds its memory when it ends.

use super::measure::{self, measure};
use super::{blocks, code, quota};
use crate::driver;
use crate::driver::cuda::{CUcontext, CUdevice, CUresult, OUT_OF_MEMORY, Outcome, Ptr};
use crate::suspension::room;
use crate::sys::{self, Mutex, PerProcess};
use crate::tenant::contexts::{self, Origin};
use crate::tenant::{self, Slice, cards};
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::{MILLIS, Nanos};

/// Other processes may be making their contexts, which takes seconds on a cold card.
const CREATION_PATIENCE: Nanos = 10_000 * MILLIS;

/// This lock is held while a context is made or ended, so that each measurement covers only one context.
pub static CHANGING: PerProcess<Mutex<()>> = PerProcess::new();

fn slice_for(device: CUdevice) -> Outcome<&'static Slice> {
    let slice = tenant::slice_on(device);
    if slice.is_err() {
        cards::explain_missing(device);
    }
    slice
}

pub fn create(made: Ptr<CUcontext>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    let _alone = CHANGING.lock();
    make(made, slice_for(device)?, Origin::Created, call)
}

pub fn retain_primary(made: Ptr<CUcontext>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    let slice = slice_for(device)?;
    let _alone = CHANGING.lock();
    if driver::primary_is_active(device) { call() } else { make(made, slice, Origin::Primary, call) }
}

/// Refunds all that has ended with a context.
pub fn forget(context: CUcontext) {
    let Some(slice) = contexts::remove(context) else { return };
    blocks::refund_context(slice, context);
    measure::forget_context(slice, context);
    code::forget_all();
    measure(slice, None);
}

/// Makes a context, measures it, and undoes it if it does not fit.
fn make(made: Ptr<CUcontext>, slice: &Slice, origin: Origin, call: impl FnOnce() -> Outcome) -> Outcome {
    room::pin_unless_host_allows_copy()?;
    // Memory that the driver has taken since the last measurement must not count as this context's cost.
    if contexts::count(slice) > 0 {
        measure(slice, None);
    }
    let expected = || match slice.usage.context_bytes.load(Relaxed) {
        // The estimate is high, and must not refuse a context that would fit.
        0 => slice.limits.context_estimate.load(Relaxed).min(slice.quota().saturating_sub(slice.used())),
        measured => measured,
    };
    let attempt = || quota::earmark_estimate_now(slice, expected());
    let Some(earmark) = quota::persist(slice, expected, CREATION_PATIENCE, attempt) else {
        return Err(refuse(slice, expected()));
    };
    call()?;
    let context = made.get().unwrap_or(0);
    contexts::add(context, slice, origin);
    let cost = measure(slice, Some(earmark));
    slice.usage.context_bytes.store(cost, Relaxed);
    if quota::fits(slice) {
        return Ok(());
    }
    quota::ignore_failed_undo(match origin {
        Origin::Primary => driver::release_primary(slice.device),
        _ => driver::destroy_context(context),
    });
    forget(context);
    made.set(0);
    Err(refuse(slice, cost))
}

fn refuse(slice: &Slice, cost: u64) -> CUresult {
    slice.usage.report_refusal(cost);
    if tenant::note_first_refusal() {
        let way_out = quota::way_out(slice, cost);
        let [cost, used, quota] = [cost, slice.used(), slice.quota()].map(quota::mib);
        sys::warn(format_args!(
            "out of memory: every CUDA context takes {cost} MiB on this card, and {used} MiB of the slice's \
             {quota} MiB are in use{way_out}"
        ));
    }
    OUT_OF_MEMORY
}
