//! Takes each launch through its slice's gate.

use super::port::{self, launcher};
use super::routes::{self, Route};
use super::shapes::{Kernel, shape_of};
use crate::driver::cuda::{CUDA_LAUNCH_PARAMS, CUgraphExec, CUstream, Outcome, Ptr};
use crate::tenant::{self, Slice};
use crate::{driver, sys};
use core::sync::atomic::Ordering::*;
use gpuslice_timeshare::launcher::{Admitted, Break, Launch, Shape};

#[inline(always)]
pub fn is_unlimited() -> bool {
    tenant::joined().is_some_and(|tenant| tenant.folder.limits.paced.load(Relaxed) == 0)
}

#[derive(Clone, Copy)]
pub enum Work {
    Kernel(Kernel),
    Other(Shape),
}

#[inline(always)]
pub fn launch(stream: CUstream, work: Work, call: impl Fn() -> Outcome) -> Outcome {
    if is_unlimited() { call() } else { paced_launch(stream, work, &call) }
}

/// Returns None where the work is not limited: its slice is not paced, it goes into a capture, or the driver is about
/// to refuse it.
#[inline]
pub(super) fn paced_route(stream: CUstream) -> Outcome<Option<Route>> {
    if driver::is_captured(stream) {
        return Ok(None);
    }
    Ok(routes::route(stream)?.filter(|Route { slice, .. }| slice.folder.limits.is_paced(slice.number)))
}

#[inline(never)]
fn paced_launch(stream: CUstream, work: Work, call: &dyn Fn() -> Outcome) -> Outcome {
    let Some(Route { slice, stream }) = paced_route(stream)? else { return call() };
    let shape = match work {
        Work::Kernel(kernel) => shape_of(kernel),
        Work::Other(shape) => shape,
    };
    let launcher = launcher(slice);
    let mut launch = Launch::new(stream, shape);
    let ticket = wait_at_gate(slice, || launcher.admit(&mut launch));
    let result = call();
    launcher.launched(stream, ticket, result.is_ok());
    result
}

/// Sleeps for as long as `admit` says, or until the daemon changes the gate.
#[inline]
pub(super) fn wait_at_gate<T>(slice: &Slice, mut admit: impl FnMut() -> Admitted<T>) -> T {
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

/// Makes a call that ends a run of launches on `stream`, after giving those launches their mark.
#[inline(always)]
pub fn interrupt(stream: CUstream, reason: Break, call: impl FnOnce() -> Outcome) -> Outcome {
    if !is_unlimited() {
        mark(stream, reason);
    }
    call()
}

#[inline(never)]
fn mark(stream: CUstream, reason: Break) {
    if let Ok(Some(Route { slice, stream })) = paced_route(stream) {
        launcher(slice).interrupt(stream, reason);
    }
}

/// Forgets the graph's price, since the driver gives its handle to the next graph, which may take far longer.
pub fn destroy_graph(graph: CUgraphExec, call: impl FnOnce() -> Outcome) -> Outcome {
    for slice in tenant::slices() {
        port::charges(slice).lock().forget(Shape::of(graph));
    }
    call()
}

/// Returns how many launches of this process have passed the gate. Beside a profiler's count of kernels, this
/// shows whether a library has a way round the gate.
#[unsafe(no_mangle)]
extern "C" fn gpuslice_gated_launches() -> u64 {
    tenant::slices().iter().map(|slice| port::charges(slice).lock().launches()).sum()
}
