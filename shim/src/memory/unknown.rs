//! Calls that take or give back an amount that only a measurement shows.

use super::measure::{self, measure};
use super::{place, quota};
use crate::driver::cuda::Outcome;
use crate::tenant::contexts;

/// Makes a call that takes memory in the current context, and charges that.
pub fn taking(call: impl FnOnce() -> Outcome, undo: impl FnOnce()) -> Outcome {
    call()?;
    let Ok((_, slice)) = place::here() else { return Ok(()) };
    quota::settle(slice, None, undo)
}

/// Makes a call that ends `object`, and refunds its memory in whichever context it lived.
pub fn ending(object: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    for slice in contexts::active_slices() {
        measure::forget_object(slice, object);
        measure(slice, None);
    }
    Ok(())
}
