//! A slice's launcher, with the driver's events, the clock and the bell behind it.

use crate::driver::cuda::{CUcontext, Outcome};
use crate::driver::{self, Relaxed};
use crate::sys::{self, Mutex};
use crate::tenant::{PerSlice, Slice};
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use gpuslice_abi::Nanos;
use gpuslice_timeshare::launcher::{Charges, Context, Event, Launcher, Port, Shared, Stream};

static CHARGES: PerSlice<Mutex<Charges>> = PerSlice::new();
/// The futex word on which each slice's watcher sleeps.
pub static WAKES: PerSlice<AtomicU32> = PerSlice::new();

#[inline]
pub fn charges(slice: &Slice) -> &'static Mutex<Charges> {
    CHARGES.of(slice)
}

#[inline]
pub fn launcher(slice: &'static Slice) -> Launcher<'static, &'static Slice> {
    let Slice { number, limits, usage, own, folder, .. } = *slice;
    let shared = Shared {
        all_limits: folder.limits,
        all_usage: folder.usage,
        number,
        limits,
        usage,
        own,
        without: None,
    };
    Launcher { port: slice, shared }
}

/// Makes a call with `context` current, and in relaxed mode, so that it cannot break another thread's capture.
fn quietly<T>(context: CUcontext, call: impl FnOnce() -> Outcome<T>) -> Option<T> {
    let _relaxed = Relaxed::enter();
    driver::within(context, call).ok()
}

impl Port for &Slice {
    #[inline]
    fn now(&self) -> Nanos {
        sys::now()
    }

    #[inline]
    fn charges<T>(&self, change: impl FnOnce(&mut Charges) -> T) -> T {
        change(&mut charges(self).lock())
    }

    fn record(&self, stream: Stream, spare: Option<Event>, is_timed: bool) -> Option<Event> {
        let handle = match spare {
            Some(event) => event.handle,
            None => quietly(stream.context, || driver::create_event(is_timed))?,
        };
        if driver::record(handle, stream.handle).is_err() {
            quietly(stream.context, || driver::destroy_event(handle));
            return None;
        }
        Some(Event { handle, is_timed })
    }

    fn reading<T>(&self, context: Context, read: impl FnOnce() -> T) -> Option<T> {
        quietly(context, || Ok(read()))
    }

    fn is_reached(&self, event: Event) -> bool {
        driver::is_reached(event.handle)
    }

    fn elapsed(&self, from: Event, to: Event) -> Option<i64> {
        driver::elapsed(from.handle, to.handle).ok()
    }

    fn ring(&self) {
        self.folder.ring();
    }

    fn wake_watcher(&self) {
        WAKES.of(self).fetch_add(1, SeqCst);
        sys::wake_one(WAKES.of(self));
    }
}
