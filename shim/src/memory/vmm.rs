//! Virtual memory management.

use crate::cuda::{CUdeviceptr, CUmemAllocationProp, CUmemGenericAllocationHandle as Handle, Outcome, Ptr};
use crate::tenant::{self, Tenant};
use gpuslice_shim_logic::handles::{Charge, Pin};

fn unpin(tenant: &Tenant, pin: Pin) {
    let freed = tenant.memory.handles.lock().unpin(pin);
    if let Some((slice, bytes)) =
        freed.and_then(|charge| Some((tenant.slice_numbered(charge.slice)?, charge.bytes)))
    {
        slice.account.refund(bytes);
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
    tenant.memory.handles.lock().create(made.get().unwrap_or(0), Charge { slice: slice.number, bytes });
    Ok(())
}

pub fn release(handle: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let Some(pin) = tenant.memory.handles.lock().close(handle) else { return call() };
    let released = call();
    match released {
        Ok(()) => unpin(tenant, pin),
        Err(_) => tenant.memory.handles.lock().reopen(handle, pin),
    }
    released
}

pub fn map(address: CUdeviceptr, bytes: usize, handle: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    tenant::get()?.memory.handles.lock().map(address, bytes as u64, handle);
    Ok(())
}

pub fn unmap(address: CUdeviceptr, bytes: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let mappings = tenant.memory.handles.lock().unmap(address, bytes as u64);
    let unmapped = call();
    for mapping in mappings {
        match unmapped {
            Ok(()) => unpin(tenant, mapping.pin),
            Err(_) => tenant.memory.handles.lock().remap(mapping),
        }
    }
    unmapped
}

pub fn retain(found: Ptr<Handle>, address: CUdeviceptr, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    tenant::get()?.memory.handles.lock().retain(found.get().unwrap_or(0), address);
    Ok(())
}
