//! A context's stack, heap and other limits, which are memory under another name.

use super::measure::{self, Item};
use super::{place::here, quota};
use crate::driver;
use crate::driver::cuda::{CUcontext, CUlimit, Outcome};
use crate::tenant::Slice;
use gpuslice_abi::Earmark;

const STACK: CUlimit = 0;
const PRINTF_BUFFER: CUlimit = 1;
const HEAP: CUlimit = 2;
/// The stack for each thread that a new context has, and has paid for.
const DEFAULT_STACK: u64 = 1024;

/// Earmarks the memory needed to give a stack of `per_thread` bytes to every thread that the card can hold.
pub(super) fn earmark_stack(slice: &Slice, per_thread: u64) -> Outcome<Earmark<'static>> {
    let more = per_thread.saturating_sub(driver::limit(STACK).unwrap_or(DEFAULT_STACK));
    quota::earmark(slice, more.saturating_mul(driver::most_threads(slice.device)))
}

pub(super) fn estimate_stack(slice: &Slice, context: CUcontext, at_least: u64) {
    let more = driver::limit(STACK).unwrap_or(0).max(at_least).saturating_sub(DEFAULT_STACK);
    measure::estimate(
        slice,
        context,
        Item::Limit(STACK),
        more.saturating_mul(driver::most_threads(slice.device)),
    );
}

pub fn set(limit: CUlimit, value: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let (context, slice) = here()?;
    let value = value as u64;
    let Ok(before) = driver::limit(limit) else { return call() };
    let earmark = match limit {
        STACK => earmark_stack(slice, value)?,
        PRINTF_BUFFER | HEAP => quota::earmark(slice, value.saturating_sub(before))?,
        _ => quota::earmark(slice, 0)?,
    };
    call()?;
    let note = |value| match limit {
        PRINTF_BUFFER | HEAP => measure::promise(slice, context, Item::Limit(limit), value),
        _ => estimate_stack(slice, context, 0),
    };
    note(value);
    // A promise is charged in full whether or not the driver has taken the memory yet, so its earmark ends here.
    let earmark = if limit == STACK {
        Some(earmark)
    } else {
        drop(earmark);
        None
    };
    quota::settle(slice, earmark, || {
        quota::ignore_failed_undo(driver::set_limit(limit, before));
        note(before);
    })
}
