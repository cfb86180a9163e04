//! Virtual memory management.

use super::measure::{self, HANDLES_ARE_BOUND, measure};
use super::{descriptors, place, quota};
use crate::driver;
use crate::driver::cuda::{
    CUdeviceptr, CUmemAllocationProp, CUmemGenericAllocationHandle as Handle, Outcome, Ptr,
};
use crate::sys::{Mutex, PerProcess};
use crate::tenant::{self, contexts};
use core::ffi::{c_int, c_uint, c_void};
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_shim_logic::handles::{Charge, Handles, Pin, Sharing};

const DESCRIPTOR: c_uint = 1;

static HANDLES: PerProcess<Mutex<Handles>> = PerProcess::new();

fn unpin(pin: Pin) {
    let Some(charge @ Charge { slice, bytes, sharing, .. }) = HANDLES.lock().unpin(pin) else {
        return;
    };
    let Some(slice) = tenant::slice_numbered(slice) else { return };
    let own = &slice.own.memory;
    if sharing == Sharing::Imported {
        // An import that was exported again is charged to this process for as long as that descriptor is open.
        let exported = if charge.lock.is_some() { bytes } else { 0 };
        own.adjust(0, exported);
        own.adjust_exported(0, exported);
        own.adjust_imported(bytes, 0);
        if exported == 0 {
            return;
        }
    }
    if !descriptors::keep(slice.slot, &charge) {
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
    let bytes = bytes as u64;
    let Some(slice) = properties.get().map_or(Ok(None), place::slice_at)? else {
        return call();
    };
    let earmark = quota::earmark(slice, bytes)?;
    call()?;
    earmark.commit(bytes);
    let charge = Charge { slice: slice.number, bytes, sharing: Sharing::Private, lock: None };
    HANDLES.lock().create(made.get().unwrap_or(0), charge);
    Ok(())
}

pub fn export(made: Ptr<c_void>, handle: Handle, kind: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let mut handles = HANDLES.lock();
    let Some(charge) = handles.charge(handle).filter(|charge| charge.bytes > 0) else { return Ok(()) };
    let Some(slice) = tenant::slice_numbered(charge.slice) else { return Ok(()) };
    if charge.sharing == Sharing::Private {
        charge.sharing = Sharing::Exported;
        slice.own.memory.adjust_exported(0, charge.bytes);
    }
    if kind == DESCRIPTOR
        && let Some(descriptor) = made.cast().get()
    {
        descriptors::lock(slice.slot, descriptor, charge);
    }
    Ok(())
}

/// The size of an import shows only when it is mapped, unless a shim has exported it.
pub fn import(made: Ptr<Handle>, shared: usize, kind: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let handle = made.get().unwrap_or(0);
    let Ok(Some(slice)) = driver::handle_properties(handle).and_then(place::slice_at) else {
        return Ok(());
    };
    let bytes = if kind == DESCRIPTOR { descriptors::size_of(shared as c_int) } else { 0 };
    let mut handles = HANDLES.lock();
    handles.create(handle, Charge { slice: slice.number, bytes: 0, sharing: Sharing::Imported, lock: None });
    if let Some(charge) = handles.charge(handle) {
        note_size(charge, bytes);
    }
    Ok(())
}

/// Raises an import's size. This is never refused, since the memory exists whether or not this process has it.
fn note_size(charge: &mut Charge, bytes: u64) {
    if charge.sharing == Sharing::Imported && charge.bytes < bytes {
        let before = core::mem::replace(&mut charge.bytes, bytes);
        if let Some(slice) = tenant::slice_numbered(charge.slice) {
            slice.own.memory.adjust_imported(before, bytes);
        }
    }
}

/// Makes a call that gives a handle's memory to a sparse array or a multicast object.
pub fn bind(call: impl FnOnce() -> Outcome) -> Outcome {
    HANDLES_ARE_BOUND.store(true, Relaxed);
    call()
}

/// Runs an `action` that lets go of handles. A sparse array or a multicast object may keep their memory alive, which
/// only a measurement shows.
fn letting_go(action: impl FnOnce() -> Outcome) -> Outcome {
    measure::releasing(action)?;
    if HANDLES_ARE_BOUND.load(Relaxed) {
        for slice in contexts::active_slices() {
            measure(slice, None);
        }
    }
    Ok(())
}

pub fn release(handle: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
    letting_go(|| {
        let Some(pin) = HANDLES.lock().close(handle) else { return call() };
        let released = call();
        match released {
            Ok(()) => unpin(pin),
            Err(_) => HANDLES.lock().reopen(handle, pin),
        }
        released
    })
}

pub fn map(address: CUdeviceptr, bytes: usize, handle: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let bytes = bytes as u64;
    let mut handles = HANDLES.lock();
    handles.map(address, bytes, handle);
    if let Some(charge) = handles.charge(handle) {
        note_size(charge, bytes);
    }
    Ok(())
}

pub fn unmap(address: CUdeviceptr, bytes: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    letting_go(|| {
        let mappings = HANDLES.lock().unmap(address, bytes as u64);
        let unmapped = call();
        for mapping in mappings {
            match unmapped {
                Ok(()) => unpin(mapping.pin),
                Err(_) => HANDLES.lock().remap(mapping),
            }
        }
        unmapped
    })
}

pub fn retain(found: Ptr<Handle>, address: CUdeviceptr, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    HANDLES.lock().retain(found.get().unwrap_or(0), address);
    Ok(())
}
