//! Modules, libraries and kernels. The driver loads them as late as it can, often at a first launch.

use super::measure::{self, Item, measure};
use super::place::{self, here};
use super::{limits, quota, unknown};
use crate::driver::cuda::{CUdeviceptr, CUfunction, CUkernel, CUlibrary, CUmodule, CUstream, Outcome, Ptr};
use crate::driver::{self, Relaxed, kernels};
use crate::sys::PerProcess;
use crate::tenant::contexts;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use gpuslice_shim_logic::seen::Seen;

/// The handles whose cost has been measured.
pub(super) static LAUNCHED: PerProcess<Seen> = PerProcess::new();
static FETCHED: PerProcess<Seen> = PerProcess::new();
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// The driver reuses the handles of what has been unloaded.
pub(super) fn forget_all() {
    LAUNCHED.clear();
    FETCHED.clear();
    UNLOADS.fetch_add(1, SeqCst);
}

/// Returns a count that changes whenever a kernel's handle may have come to mean another kernel.
#[inline]
pub fn unloads() -> u64 {
    UNLOADS.load(SeqCst)
}

/// A library's kernel has one handle for all contexts, and is loaded into each.
#[inline(always)]
fn key(handle: usize) -> usize {
    if contexts::are_several() {
        handle ^ driver::current_context().unwrap_or(0).rotate_left(32)
    } else {
        handle
    }
}

pub fn load_module(made: Ptr<CUmodule>, call: impl FnOnce() -> Outcome) -> Outcome {
    unknown::taking(call, || {
        if let Some(module) = made.get() {
            quota::ignore_failed_undo(driver::unload_module(module));
        }
    })
}

/// A library may be loaded into every context at once.
pub fn load_library(made: Ptr<CUlibrary>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let unload = || {
        if let Some(library) = made.get() {
            quota::ignore_failed_undo(driver::unload_library(library));
        }
    };
    for slice in contexts::active_slices() {
        quota::settle(slice, None, unload)?;
    }
    Ok(())
}

pub fn unload(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    forget_all();
    kernels::forget_library(handle);
    unknown::ending(handle, call)
}

pub fn find_kernels(
    found: Ptr<CUkernel>,
    count: u32,
    library: CUlibrary,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    call()?;
    for kernel in (0..count as usize).map_while(|index| found.offset(index).get()) {
        kernels::note(kernel, library);
    }
    Ok(())
}

/// Makes a call that may load what it is asked for. A load cannot be undone: if it does not fit, it stays charged
/// and the call fails, as it would on a full card.
pub fn fetch(handle: impl FnOnce() -> Option<usize>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let key = key(handle().unwrap_or(0));
    if !FETCHED.contains(key)
        && let Ok((_, slice)) = here()
    {
        quota::settle(slice, None, || ())?;
        // A second try loads nothing more, so `settle` would let it pass although the slice is over its quota.
        quota::require_fit(slice)?;
        FETCHED.insert(key);
    }
    Ok(())
}

pub fn fetch_global(
    found: Ptr<CUdeviceptr>,
    bytes: Ptr<usize>,
    module: usize,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let handle = || {
        let (context, slice) = here().ok()?;
        let address = found.get()?;
        measure::estimate(slice, context, Item::Global(module, address), bytes.get().unwrap_or(0) as u64);
        Some(address as usize)
    };
    fetch(handle, call)
}

/// Returns whether the kernel's cost has surely been measured. Unlike `launch`, this never calls the driver.
#[inline(always)]
pub fn is_surely_known(function: CUfunction) -> bool {
    !contexts::are_several() && LAUNCHED.contains(function)
}

#[inline(always)]
pub fn launch(function: CUfunction, stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    if LAUNCHED.contains(key(function)) { call() } else { first_launch(function, stream, &call) }
}

/// A kernel's local memory is given to every thread that the card can hold, and never taken back.
#[cold]
fn first_launch(function: CUfunction, stream: CUstream, call: &dyn Fn() -> Outcome) -> Outcome {
    let place = driver::context_of(stream).and_then(|context| Ok((context, place::slice_of(context)?)));
    let Ok((context, slice)) = place else {
        call()?;
        LAUNCHED.insert(key(function));
        return Ok(());
    };
    quota::require_fit(slice)?;
    let relaxed = Relaxed::enter();
    let local_bytes = kernels::local_bytes(function, slice.device);
    let earmark = driver::within(context, || limits::earmark_stack(slice, local_bytes))?;
    drop(relaxed);
    call()?;
    LAUNCHED.insert(key(function));
    let _relaxed = Relaxed::enter();
    if earmark.bytes() > 0 {
        limits::estimate_stack(slice, context, local_bytes);
    }
    // The kernel is on its way, so whatever else it took can only be charged.
    measure(slice, Some(earmark));
    Ok(())
}
