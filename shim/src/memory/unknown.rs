//! Calls that take or give back an amount that only a measurement shows.

use super::measure::{self, measure};
use super::{place, quota};
use crate::driver::cuda::Outcome;
use crate::tenant::contexts;

/// For a call that takes memory in the current context.
pub fn taking(call: impl FnOnce() -> Outcome, undo: impl FnOnce()) -> Outcome {
    call()?;
    place::here().map_or(Ok(()), |(_, slice)| quota::settle(slice, None, undo))
}

/// For a call that ends `object`, in whichever context it lives.
pub fn ending(object: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    for slice in contexts::active_slices() {
        measure::forget_object(slice, object);
        measure(slice, None);
    }
    Ok(())
}
