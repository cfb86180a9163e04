//! A slice's launcher, with the driver's events, the clock and the bell behind it.

use super::watcher::Watcher;
use crate::cuda::{CUcontext, Outcome};
use crate::driver::{self, Relaxed};
use crate::lock::Mutex;
use crate::sys;
use crate::tenant::Slice;
use alloc::vec::Vec;
use gpuslice_abi::{MICROS, Nanos};
use gpuslice_timeshare::launcher::{Charges, Context, Event, Launcher, Port, Shape, Shared, Stream};

#[derive(Default)]
pub struct Pacing {
    charges: Mutex<Charges>,
    pub(super) watcher: Watcher,
}

impl Pacing {
    /// Returns once no thread of ours is using the events of `contexts`.
    pub(super) fn suspend(&self, contexts: &[CUcontext]) {
        contexts.iter().for_each(|&context| self.charges.lock().suspend(context, true));
        while self.charges.lock().is_reading() {
            sys::sleep(50 * MICROS);
        }
    }

    pub fn wake_watcher(&self) {
        self.watcher.wake();
    }

    pub(super) fn resume(&self, context: CUcontext) {
        self.charges.lock().suspend(context, false);
    }

    pub(super) fn unmarked(&self, context: CUcontext) -> Vec<Stream> {
        self.charges.lock().unmarked(context)
    }

    pub(super) fn forget(&self, shape: Shape) {
        self.charges.lock().forget(shape);
    }

    pub(super) fn set_streams(&self, streams: usize, hardware_queues: usize) {
        self.charges.lock().set_streams(streams, hardware_queues);
    }

    pub(super) fn stop_timing(&self) {
        self.charges.lock().stop_timing();
    }

    pub(super) fn launches(&self) -> u64 {
        self.charges.lock().launches()
    }
}

impl Slice {
    pub(super) fn retire(&'static self, context: CUcontext, waited: Nanos) {
        self.pacing.charges.lock().retire(&self.launcher().shared, context, waited);
    }

    #[inline]
    pub(super) fn launcher(&'static self) -> Launcher<'static, &'static Self> {
        let Self { number, limits, usage, own, folder, .. } = *self;
        Launcher {
            port: self,
            shared: Shared {
                all_limits: folder.limits,
                all_usage: folder.usage,
                number,
                limits,
                usage,
                own,
                without: None,
            },
        }
    }
}

/// In relaxed mode, so that the call cannot break another thread's capture.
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
        change(&mut self.pacing.charges.lock())
    }

    fn record(&self, stream: Stream, spare: Option<Event>, is_timed: bool) -> Option<Event> {
        let create = || quietly(stream.context, || driver::create_event(is_timed));
        let handle = spare.map(|event| event.handle).or_else(create)?;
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
        self.pacing.watcher.wake();
    }
}
