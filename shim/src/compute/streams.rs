//! The beginning and the end of streams, captures and contexts, and waits for all of a context's streams.

use super::launches::is_unlimited;
use super::port::{self, launcher};
use super::{queues, routes};
use crate::driver::cuda::{CUcontext, CUstream, Outcome};
use crate::driver::{self, Relaxed, captures};
use crate::sys::{self, Mutex, PerProcess};
use crate::tenant;
use gpuslice_abi::MICROS;
use gpuslice_timeshare::launcher::Break;

/// Keeps a stream from being destroyed while `mark_all` marks it, in a thread that has not named that stream.
static CLOSING: PerProcess<Mutex<()>> = PerProcess::new();

pub fn create_stream(call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    queues::count(|streams| streams.created += 1);
    Ok(())
}

/// A destroyed stream runs on, so its last launches get their mark first.
pub fn destroy_stream(stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    let alone = CLOSING.lock();
    let route = routes::forget_stream(stream);
    drop(alone);
    let is_captured = driver::is_captured(stream);
    if !is_captured && let Some(route) = route {
        launcher(route.slice).interrupt(route.stream, Break::Destruction);
    }
    call()?;
    if is_captured {
        captures::remove(stream);
    }
    queues::count(|streams| streams.created = streams.created.saturating_sub(1));
    Ok(())
}

pub fn begin_capture(stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    let relaxed = Relaxed::enter();
    captures::add(stream, driver::context_of(stream).unwrap_or(0));
    drop(relaxed);
    let result = call();
    if result.is_err() {
        captures::remove(stream);
    }
    result
}

/// A failed call may or may not have ended the capture, so the driver is asked.
pub fn end_capture(stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    let result = call();
    if !driver::is_captured(stream) {
        captures::remove(stream);
    }
    result
}

/// Marks the streams of `context` before the program waits for all of them. Zero means the current context.
pub fn synchronize(context: CUcontext, call: impl FnOnce() -> Outcome) -> Outcome {
    if !is_unlimited() && !captures::any() {
        mark_all(if context == 0 { driver::current_context().unwrap_or(0) } else { context });
    }
    call()
}

fn mark_all(context: CUcontext) {
    // Another thread that holds the lock is marking the same streams, or waits for the card.
    let Some(_alone) = CLOSING.try_lock() else { return };
    for slice in tenant::slices() {
        let unmarked = port::charges(slice).lock().unmarked(context);
        for stream in unmarked.into_iter().filter(|stream| routes::is_usable(*stream)) {
            launcher(slice).interrupt(stream, Break::Synchronisation);
        }
    }
}

/// Keeps the watchers off the contexts that `call` may end, and forgets those that `has_ended` names.
pub fn while_ending(
    doomed: &[CUcontext],
    call: impl FnOnce() -> Outcome,
    has_ended: impl Fn(CUcontext) -> bool,
) -> Outcome {
    for slice in tenant::slices() {
        launcher(slice).look();
        for &context in doomed {
            port::charges(slice).lock().suspend(context, true);
        }
        while port::charges(slice).lock().is_reading() {
            sys::sleep(50 * MICROS);
        }
    }
    let began = sys::now();
    let result = call();
    let waited = sys::now() - began;
    for &context in doomed {
        if result.is_ok() && has_ended(context) {
            for slice in tenant::slices() {
                port::charges(slice).lock().retire(&launcher(slice).shared, context, waited);
            }
            routes::forget_streams();
            captures::forget_context(context);
        } else {
            for slice in tenant::slices() {
                port::charges(slice).lock().suspend(context, false);
            }
        }
    }
    result
}
