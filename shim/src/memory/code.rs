//! Modules, libraries and kernels. The driver loads them as late as it can, often at a first launch.

use super::measure::{self, Item};
use super::{here, limits};
use crate::cuda::{CUdeviceptr, CUfunction, CUlibrary, CUmodule, CUstream, Outcome, Ptr};
use crate::driver::{self, Relaxed};
use crate::tenant::{self, Tenant};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use gpuslice_shim_logic::seen::Seen;

/// The handles whose cost has been measured.
#[derive(Default)]
pub struct Code {
    pub(super) launched: Seen,
    fetched: Seen,
    unloads: AtomicU64,
}

impl Code {
    /// The driver reuses the handles of what has been unloaded.
    pub(super) fn forget_all(&self) {
        self.launched.clear();
        self.fetched.clear();
        self.unloads.fetch_add(1, SeqCst);
    }
}

impl Tenant {
    /// It changes whenever a kernel's handle may have come to mean another.
    #[inline]
    pub fn unloads(&self) -> u64 {
        self.memory.code.unloads.load(SeqCst)
    }
}

/// A library's kernel has one handle for all contexts, and is loaded into each.
#[inline(always)]
fn key(tenant: &Tenant, handle: usize) -> usize {
    if tenant.has_several_contexts() {
        handle ^ driver::current_context().unwrap_or(0).rotate_left(32)
    } else {
        handle
    }
}

pub fn load_module(made: Ptr<CUmodule>, call: impl FnOnce() -> Outcome) -> Outcome {
    measure::measured(call, || _ = made.get().map(driver::unload_module))
}

/// A library may be loaded into every context at once.
pub fn load_library(made: Ptr<CUlibrary>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let Some(tenant) = tenant::joined() else { return Ok(()) };
    tenant
        .active_slices()
        .try_for_each(|slice| tenant.settle(slice, None, || _ = made.get().map(driver::unload_library)))
}

pub fn unload(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    tenant::joined().inspect(|tenant| tenant.memory.code.forget_all());
    measure::released(handle, call)
}

/// For calls that may load what they are asked for. That cannot be undone: if it does not fit, it
/// stays charged and the call fails, as it would on a full card.
pub fn fetch(handle: impl FnOnce() -> Option<usize>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let tenant = tenant::get()?;
    let key = key(tenant, handle().unwrap_or(0));
    if !tenant.memory.code.fetched.contains(key)
        && let Ok((_, _, slice)) = here()
    {
        tenant.settle(slice, None, || ())?;
        // A second try loads nothing more, and must not succeed for that.
        tenant.require_fit(slice)?;
        tenant.memory.code.fetched.insert(key);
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
        let ((_, context, slice), address) = (here().ok()?, found.get()?);
        slice.estimate(context, Item::Global(module, address), bytes.get().unwrap_or(0) as u64);
        Some(address as usize)
    };
    fetch(handle, call)
}

/// Unlike `is_new`, it never calls the driver.
#[inline(always)]
pub fn is_surely_known(function: CUfunction) -> bool {
    tenant::joined().is_some_and(|tenant| {
        !tenant.has_several_contexts() && tenant.memory.code.launched.contains(function)
    })
}

#[inline(always)]
fn is_new(tenant: &Tenant, function: CUfunction) -> bool {
    !tenant.memory.code.launched.contains(key(tenant, function))
}

#[inline(always)]
pub fn launch(function: CUfunction, stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    match tenant::joined() {
        Some(tenant) if is_new(tenant, function) => first_launch(tenant, function, stream, &call),
        _ => call(),
    }
}

/// A kernel's local memory is given to every thread that the card can hold, and never taken back.
#[cold]
fn first_launch(
    tenant: &Tenant,
    function: CUfunction,
    stream: CUstream,
    call: &dyn Fn() -> Outcome,
) -> Outcome {
    let place = driver::context_of(stream).and_then(|context| Ok((context, tenant.slice_of(context)?)));
    let Ok((context, slice)) = place else {
        return call().inspect(|()| _ = tenant.memory.code.launched.insert(key(tenant, function)));
    };
    tenant.require_fit(slice)?;
    let relaxed = Relaxed::enter();
    let local_bytes = driver::local_bytes(function, slice.device);
    let claim = driver::within(context, || tenant.claim_stack(slice, local_bytes))?;
    drop(relaxed);
    call()?;
    tenant.memory.code.launched.insert(key(tenant, function));
    let _relaxed = Relaxed::enter();
    if claim.bytes() > 0 {
        limits::estimate_stack(slice, context, local_bytes);
    }
    // The kernel is on its way, so whatever else it took can only be charged.
    tenant.measure(slice, Some(claim));
    Ok(())
}
