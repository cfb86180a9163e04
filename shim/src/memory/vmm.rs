//! Virtual memory management.

use crate::cuda::{CUdeviceptr, CUmemAllocationProp, CUmemGenericAllocationHandle as Handle, Outcome, Ptr};
use crate::driver;
use crate::tenant::{self, Tenant};
use core::ffi::{c_uint, c_void};
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_shim_logic::handles::{Charge, Pin, Sharing};

fn unpin(tenant: &Tenant, pin: Pin) {
    let charge = tenant.memory.handles.lock().unpin(pin);
    let Some(Charge { slice, bytes, sharing, .. }) =
        charge.filter(|charge| !tenant.keep_for_descriptor(charge))
    else {
        return;
    };
    let Some(own) = tenant.slice_numbered(slice).map(|slice| &slice.own.memory) else { return };
    if sharing == Sharing::Imported {
        return own.adjust_imported(bytes, 0);
    }
    own.adjust_exported(if sharing == Sharing::Exported { bytes } else { 0 }, 0);
    own.adjust(bytes, 0);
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
    const DESCRIPTOR: c_uint = 1;
    call()?;
    let tenant = tenant::get()?;
    let mut handles = tenant.memory.handles.lock();
    let Some(charge) = handles.charge(handle).filter(|charge| charge.sharing != Sharing::Imported) else {
        return Ok(());
    };
    if core::mem::replace(&mut charge.sharing, Sharing::Exported) == Sharing::Private {
        tenant
            .slice_numbered(charge.slice)
            .inspect(|slice| slice.own.memory.adjust_exported(0, charge.bytes));
    }
    if let Some(descriptor) = (kind == DESCRIPTOR).then(|| made.cast().get()).flatten() {
        tenant.lock_descriptor(descriptor, charge);
    }
    Ok(())
}

/// Its size shows only when it is mapped.
pub fn import(made: Ptr<Handle>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let (tenant, handle) = (tenant::get()?, made.get().unwrap_or(0));
    if let Ok(Some(slice)) =
        driver::handle_properties(handle).and_then(|properties| tenant.slice_at(properties))
    {
        tenant
            .memory
            .handles
            .lock()
            .create(handle, Charge { slice: slice.number, bytes: 0, sharing: Sharing::Imported, lock: None });
    }
    Ok(())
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
    if let Some(charge) =
        handles.charge(handle).filter(|charge| charge.sharing == Sharing::Imported && charge.bytes < bytes)
    {
        // The memory exists whether or not it is mapped here, so refusing would free nothing.
        let before = core::mem::replace(&mut charge.bytes, bytes);
        tenant.slice_numbered(charge.slice).inspect(|slice| slice.own.memory.adjust_imported(before, bytes));
    }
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
