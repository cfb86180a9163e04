//! The compute quota. `gpuslice_timeshare::launcher` decides; this is its way to the driver.
//!
//! A launch that need not wait takes two locks for a moment, and makes no system call.

mod port;
mod queues;
mod routes;
mod shapes;
mod timing;
mod watcher;

pub use gpuslice_timeshare::launcher::{Break, Shape};
pub use port::Pacing;
pub use queues::create_stream;
pub use shapes::Kernel;
pub use timing::{create_event, destroy_event, read_elapsed, record_event};

use crate::cuda::*;
use crate::lock::Mutex;
use crate::tenant::{self, Slice, Tenant};
use crate::{driver, sys};
use alloc::collections::BTreeSet;
use core::sync::atomic::{AtomicU32, Ordering::*};
use gpuslice_timeshare::launcher::{Admitted, Launch, Stream};
use routes::Route;

#[derive(Default)]
pub struct Compute {
    routes: Mutex<routes::Routes>,
    /// Held to destroy a stream, and to mark one that the calling thread has not named.
    closing: Mutex<()>,
    captures: AtomicU32,
    streams: Mutex<queues::Streams>,
    timed_events: Mutex<BTreeSet<CUevent>>,
}

impl Compute {
    #[inline]
    pub fn has_captures(&self) -> bool {
        self.captures.load(SeqCst) > 0
    }

    #[inline]
    pub fn is_captured(&self, stream: CUstream) -> bool {
        self.has_captures() && driver::is_captured(stream)
    }
}

impl Tenant {
    /// Keeps the watchers off the contexts that `call` may end, and forgets those that `has_ended` names.
    pub fn while_ending(
        &'static self,
        doomed: &[CUcontext],
        call: impl FnOnce() -> Outcome,
        has_ended: impl Fn(CUcontext) -> bool,
    ) -> Outcome {
        for slice in &self.slices {
            slice.launcher().look();
            slice.pacing.suspend(doomed);
        }
        let (began, result) = (sys::now(), call());
        let waited = sys::now() - began;
        for &context in doomed {
            let has_ended = result.is_ok() && has_ended(context);
            if has_ended {
                self.slices.iter().for_each(|slice| slice.retire(context, waited));
                self.compute.routes.lock().forget_streams();
            } else {
                self.slices.iter().for_each(|slice| slice.pacing.resume(context));
            }
        }
        result
    }
}

#[inline(always)]
pub fn is_unlimited() -> bool {
    tenant::joined().is_some_and(|tenant| tenant.folder.limits.paced.load(Relaxed) == 0)
}

#[derive(Clone, Copy)]
pub enum Work {
    Kernel(Kernel),
    Other(Shape),
}

/// A fill or a copy on the card, of `count` elements.
#[inline(always)]
pub fn transfer(count: usize) -> Work {
    Work::Other(Shape::of(0).sized(count as u64))
}

#[inline(always)]
pub fn launch(stream: CUstream, work: Work, call: impl Fn() -> Outcome) -> Outcome {
    if is_unlimited() { call() } else { paced_launch(stream, work, &call) }
}

/// None where the work is not limited: it goes into a capture, or the driver is about to refuse it.
#[inline]
fn paced_route(tenant: &'static Tenant, stream: CUstream) -> Outcome<Option<Route>> {
    if tenant.compute.is_captured(stream) {
        return Ok(None);
    }
    Ok(tenant.route(stream)?.filter(|route| tenant.folder.limits.is_paced(route.slice.number)))
}

#[inline(never)]
fn paced_launch(stream: CUstream, work: Work, call: &dyn Fn() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let Some(Route { slice, stream }) = paced_route(tenant, stream)? else { return call() };
    let shape = match work {
        Work::Kernel(kernel) => tenant.shape_of(kernel),
        Work::Other(shape) => shape,
    };
    let launcher = slice.launcher();
    let mut launch = Launch::new(stream, shape);
    let ticket = wait_at_gate(slice, || launcher.admit(&mut launch));
    let result = call();
    launcher.launched(stream, ticket, result.is_ok());
    result
}

/// Sleeps for as long as `admit` says, or until the daemon changes the gate.
#[inline]
fn wait_at_gate<T>(slice: &Slice, mut admit: impl FnMut() -> Admitted<T>) -> T {
    loop {
        let gate = slice.limits.gate.load(Acquire);
        match admit() {
            Ok(admitted) => return admitted,
            Err(nap) => sys::wait(&slice.limits.gate, gate, Some(nap)),
        }
    }
}

pub fn launch_on_each(list: Ptr<CUDA_LAUNCH_PARAMS>, count: u32, call: &dyn Fn() -> Outcome) -> Outcome {
    let Some(entry) = count.checked_sub(1).and_then(|last| list.offset(last as usize).get()) else {
        return call();
    };
    let kernel = Kernel { function: entry.function, sizes: entry.sizes, arguments: entry.arguments };
    launch(entry.stream, Work::Kernel(kernel), || launch_on_each(list, count - 1, call))
}

/// For a call that ends a burst of launches on `stream`.
#[inline(always)]
pub fn interrupt(stream: CUstream, reason: Break, call: impl FnOnce() -> Outcome) -> Outcome {
    if let Some(tenant) = tenant::joined().filter(|_| !is_unlimited()) {
        mark(tenant, stream, reason);
    }
    call()
}

#[inline(never)]
fn mark(tenant: &'static Tenant, stream: CUstream, reason: Break) {
    if let Ok(Some(Route { slice, stream })) = paced_route(tenant, stream) {
        slice.launcher().interrupt(stream, reason);
    }
}

/// For a wait on all streams of `context`, or of the current one.
pub fn synchronize(context: CUcontext, call: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant::joined().filter(|tenant| !is_unlimited() && !tenant.compute.has_captures());
    let context = || if context == 0 { driver::current_context().unwrap_or(0) } else { context };
    // Another thread that holds the lock is marking the same streams, or waits for the card.
    if let Some((tenant, _alone)) =
        tenant.and_then(|tenant| Some((tenant, tenant.compute.closing.try_lock()?)))
    {
        let mark_all = |slice: &'static Slice| {
            let is_usable = |stream: &Stream| tenant.compute.routes.lock().is_usable(*stream);
            let unmarked = slice.pacing.unmarked(context()).into_iter().filter(is_usable);
            unmarked.for_each(|stream| slice.launcher().interrupt(stream, Break::Synchronisation));
        };
        tenant.slices.iter().for_each(mark_all);
    }
    call()
}

/// Copies over the bus use the copy engines, not the time that is shared out.
fn copy_if(
    is_on_card: impl FnOnce() -> bool,
    bytes: usize,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    match () {
        _ if is_unlimited() => call(),
        _ if is_on_card() => launch(stream, transfer(bytes), call),
        _ => interrupt(stream, Break::Obstacle, call),
    }
}

pub fn copy(ends: [CUdeviceptr; 2], bytes: usize, stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    copy_if(|| ends.into_iter().all(driver::is_on_card), bytes, stream, call)
}

pub fn copy_area<const BEFORE: usize, const AFTER: usize, const SIDES: usize>(
    area: Ptr<CopyArea<BEFORE, AFTER, SIDES>>,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    const HOST: u32 = 1;
    const UNIFIED: u32 = 4;
    let Some(CopyArea { ends, extent }) = area.get() else { return call() };
    let on_card = |side: &CopySide<BEFORE, AFTER>| match side.memory_kind {
        UNIFIED => driver::is_on_card(side.device),
        kind => kind != HOST,
    };
    copy_if(|| ends.iter().all(on_card), extent.into_iter().fold(1, usize::saturating_mul), stream, call)
}

/// A batch is charged whole if any of its copies stays on the card.
pub fn copy_batch(
    ends: [Ptr<CUdeviceptr>; 2],
    sizes: Ptr<usize>,
    count: usize,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    let bytes = (0..count).map_while(|index| sizes.offset(index).get()).fold(0, usize::saturating_add);
    let stays = |index| ends.iter().all(|end| end.offset(index).get().is_some_and(driver::is_on_card));
    copy_if(|| (0..count).any(stays), bytes, stream, call)
}

pub fn begin_capture(call: impl FnOnce() -> Outcome) -> Outcome {
    let compute = &tenant::get()?.compute;
    compute.captures.fetch_add(1, SeqCst);
    call().inspect_err(|_| _ = compute.captures.fetch_sub(1, SeqCst))
}

/// A failed call may or may not have ended the capture, so the driver is asked.
pub fn end_capture(stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    let compute = &tenant::get()?.compute;
    let was_captured = compute.is_captured(stream);
    let result = call();
    if was_captured && !driver::is_captured(stream) {
        let _ = compute.captures.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
    result
}

/// A destroyed stream runs on, so its last launches get their mark first.
pub fn destroy_stream(stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    if let Some(tenant) = tenant::joined() {
        let alone = tenant.compute.closing.lock();
        let route = tenant.compute.routes.lock().forget_stream(stream);
        drop(alone);
        if let Some(route) = route.filter(|_| !tenant.compute.is_captured(stream)) {
            route.slice.launcher().interrupt(route.stream, Break::Destruction);
        }
    }
    call()?;
    if let Some(tenant) = tenant::joined() {
        tenant.count_streams(|streams| streams.created = streams.created.saturating_sub(1));
    }
    Ok(())
}

/// The driver gives the handle to the next graph, which may take far longer.
pub fn destroy_graph(graph: CUgraphExec, call: impl FnOnce() -> Outcome) -> Outcome {
    tenant::joined()
        .iter()
        .flat_map(|tenant| &tenant.slices)
        .for_each(|slice| slice.pacing.forget(Shape::of(graph)));
    call()
}

/// How many launches of this process have passed the gate. With a profiler's count of kernels, it
/// shows whether a library has a way round the gate.
#[unsafe(no_mangle)]
extern "C" fn gpuslice_gated_launches() -> u64 {
    tenant::joined().iter().flat_map(|tenant| &tenant.slices).map(|slice| slice.pacing.launches()).sum()
}
