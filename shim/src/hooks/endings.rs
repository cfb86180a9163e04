//! The end of a context, which both the memory's books and the gate must hear of.

use crate::driver::cuda::{CUcontext, CUdevice, CUgreenCtx, Outcome};
use crate::memory::{self, contexts::CHANGING, place};
use crate::tenant::{self, contexts};
use crate::{compute, driver};
use alloc::{vec, vec::Vec};

/// Makes a call that may end the `doomed` contexts. `has_ended` is asked once the call has succeeded.
fn end(
    doomed: impl FnOnce() -> Vec<CUcontext>,
    has_ended: impl Fn(CUcontext) -> bool,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let _alone = CHANGING.lock();
    let doomed = doomed();
    compute::while_ending(&doomed, call, &has_ended)?;
    for context in doomed {
        if has_ended(context) {
            memory::contexts::forget(context);
        }
    }
    Ok(())
}

pub fn destroy(context: CUcontext, call: impl FnOnce() -> Outcome) -> Outcome {
    end(|| vec![context], |_| true, call)
}

/// A green context holds its card's primary one, and may be the last to do so.
pub fn destroy_green(green: CUgreenCtx, call: impl FnOnce() -> Outcome) -> Outcome {
    let own = driver::context_from_green(green).ok();
    let doomed =
        || tenant::slices().iter().flat_map(|slice| contexts::primaries(slice.device)).chain(own).collect();
    let has_ended = |context| {
        Some(context) == own
            || place::slice_of(context).is_ok_and(|slice| !driver::primary_is_active(slice.device))
    };
    end(doomed, has_ended, call)
}

/// Handles the release or the reset of a card's primary context.
pub fn drop_primary(device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    end(|| contexts::primaries(device), |_| !driver::primary_is_active(device), call)
}
