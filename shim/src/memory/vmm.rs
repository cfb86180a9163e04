//! Virtual memory management.

use super::descriptors;
use crate::cuda::{CUdeviceptr, CUmemAllocationProp, CUmemGenericAllocationHandle as Handle, Outcome, Ptr};
use crate::driver;
use crate::tenant::{self, Tenant};
use core::ffi::{c_int, c_uint, c_void};
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_shim_logic::handles::{Charge, Pin, Sharing};

const DESCRIPTOR: c_uint = 1;

fn unpin(tenant: &Tenant, pin: Pin) {
    let Some(charge @ Charge { slice, bytes, sharing, .. }) = tenant.memory.handles.lock().unpin(pin) else {
        return;
    };
    let Some(own) = tenant.slice_numbered(slice).map(|slice| &slice.own.memory) else { return };
    if sharing == Sharing::Imported {
        // One that was exported again is this process's to answer for, as long as that descriptor is open.
        let exported = if charge.lock.is_some() { bytes } else { 0 };
        own.adjust(0, exported);
        own.adjust_exported(0, exported);
        own.adjust_imported(bytes, 0);
        if exported == 0 {
            return;
        }
    }
    if !tenant.keep_for_descriptor(&charge) {
        own.adjust_exported(if sharing == Sharing::Private { 0 } else { bytes }, 0);
        own.adjust(bytes, 0);
    }
}

pub fn create(
    made: Ptr<Handle>,
    bytes: usize,
    properties: Ptr<CUmemAllocationProp>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let (tenant, bytes) = (tenant::get()?, bytes as u64);
    let Some(slice) = properties.get().map_or(Ok(None), |properties| tenant.slice_at(properties))? else {
        return call();
    };
    let claim = tenant.claim(slice, bytes)?;
    call()?;
    claim.commit(bytes);
    let charge = Charge { slice: slice.number, bytes, sharing: Sharing::Private, lock: None };
    tenant.memory.handles.lock().create(made.get().unwrap_or(0), charge);
    Ok(())
}

pub fn export(made: Ptr<c_void>, handle: Handle, kind: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let tenant = tenant::get()?;
    let mut handles = tenant.memory.handles.lock();
    let Some(charge) = handles.charge(handle).filter(|charge| charge.bytes > 0) else { return Ok(()) };
    if charge.sharing == Sharing::Private {
        charge.sharing = Sharing::Exported;
        tenant
            .slice_numbered(charge.slice)
            .inspect(|slice| slice.own.memory.adjust_exported(0, charge.bytes));
    }
    if let Some(descriptor) = (kind == DESCRIPTOR).then(|| made.cast().get()).flatten() {
        tenant.lock_descriptor(descriptor, charge);
    }
    Ok(())
}

/// Unless a shim has exported it, its size shows only when it is mapped.
pub fn import(made: Ptr<Handle>, shared: usize, kind: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let (tenant, handle) = (tenant::get()?, made.get().unwrap_or(0));
    let Ok(Some(slice)) =
        driver::handle_properties(handle).and_then(|properties| tenant.slice_at(properties))
    else {
        return Ok(());
    };
    let bytes = if kind == DESCRIPTOR { descriptors::size_of(shared as c_int) } else { 0 };
    let mut handles = tenant.memory.handles.lock();
    handles.create(handle, Charge { slice: slice.number, bytes: 0, sharing: Sharing::Imported, lock: None });
    handles.charge(handle).iter_mut().for_each(|charge| note_size(tenant, charge, bytes));
    Ok(())
}

/// The memory exists whether or not this process has it, so refusing would free nothing.
fn note_size(tenant: &Tenant, charge: &mut Charge, bytes: u64) {
    if charge.sharing == Sharing::Imported && charge.bytes < bytes {
        let before = core::mem::replace(&mut charge.bytes, bytes);
        tenant.slice_numbered(charge.slice).inspect(|slice| slice.own.memory.adjust_imported(before, bytes));
    }
}

/// For calls that give a handle's memory to a sparse array or a multicast object.
pub fn bind(call: impl FnOnce() -> Outcome) -> Outcome {
    tenant::get()?.memory.handles_are_bound.store(true, Relaxed);
    call()
}

/// What such an object keeps alive shows in a measurement.
fn letting_go(action: impl FnOnce(&Tenant) -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    tenant.releasing(|| action(tenant))?;
    if tenant.memory.handles_are_bound.load(Relaxed) {
        tenant.active_slices().for_each(|slice| _ = tenant.measure(slice, None));
    }
    Ok(())
}

pub fn release(handle: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
    letting_go(|tenant| {
        let Some(pin) = tenant.memory.handles.lock().close(handle) else { return call() };
        let released = call();
        match released {
            Ok(()) => unpin(tenant, pin),
            Err(_) => tenant.memory.handles.lock().reopen(handle, pin),
        }
        released
    })
}

pub fn map(address: CUdeviceptr, bytes: usize, handle: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let (tenant, bytes) = (tenant::get()?, bytes as u64);
    let mut handles = tenant.memory.handles.lock();
    handles.map(address, bytes, handle);
    handles.charge(handle).iter_mut().for_each(|charge| note_size(tenant, charge, bytes));
    Ok(())
}

pub fn unmap(address: CUdeviceptr, bytes: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    letting_go(|tenant| {
        let mappings = tenant.memory.handles.lock().unmap(address, bytes as u64);
        let unmapped = call();
        for mapping in mappings {
            match unmapped {
                Ok(()) => unpin(tenant, mapping.pin),
                Err(_) => tenant.memory.handles.lock().remap(mapping),
            }
        }
        unmapped
    })
}

pub fn retain(found: Ptr<Handle>, address: CUdeviceptr, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    tenant::get()?.memory.handles.lock().retain(found.get().unwrap_or(0), address);
    Ok(())
}
