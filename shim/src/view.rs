//! NVML as a tenant sees it: its own cards, numbered from 0, each the size of its slice.

use crate::cuda::{Outcome, Ptr};
use crate::folder::{self, Folder};
use crate::nvml::{self, *};
use alloc::vec::Vec;
use core::ffi::c_uint;
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::SliceLimits;

fn folder() -> Outcome<&'static Folder> {
    folder::get().ok_or(NO_PERMISSION)
}

/// NVML gives one handle for a card, however it is asked.
fn slice_on(device: nvmlDevice_t) -> Outcome<(&'static Folder, usize, &'static SliceLimits)> {
    let folder = folder()?;
    let mut error = INVALID_ARGUMENT;
    for (number, limits) in folder.limits.granted().enumerate() {
        match nvml::device(limits.uuid()) {
            Ok(own) if own == device => return Ok((folder, number, limits)),
            Ok(_) => {}
            // One lost card must not take the others with it.
            Err(cause) => error = cause,
        }
    }
    Err(error)
}

pub fn count(count: Ptr<c_uint>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    count.set(folder()?.limits.granted().count() as c_uint);
    Ok(())
}

pub fn by_index(index: c_uint, found: Ptr<nvmlDevice_t>) -> Outcome {
    let limits = folder()?.limits.granted().nth(index as usize).filter(|_| !found.is_null());
    nvml::device(limits.ok_or(INVALID_ARGUMENT)?.uuid()).map(|device| found.set(device))
}

/// For lookups by UUID, bus or serial number.
pub fn by_name(found: Ptr<nvmlDevice_t>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    slice_on(found.get().unwrap_or(0))
        .map(drop)
        .map_err(|code| if code == INVALID_ARGUMENT { NOT_FOUND } else { code })
}

pub fn index(device: nvmlDevice_t, index: Ptr<c_uint>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    index.set(slice_on(device)?.1 as c_uint);
    Ok(())
}

/// What an outsider has taken of the slice is neither free nor the tenant's.
fn memory_of(device: nvmlDevice_t, free_on_card: Option<u64>) -> Outcome<nvmlMemory_t> {
    let (folder, number, limits) = slice_on(device)?;
    folder.sweep();
    let total = limits.quota.load(Relaxed);
    let (used, free_on_card) =
        (folder.used(number).min(total), free_on_card.filter(|_| !folder.makes_room(number)));
    Ok(nvmlMemory_t { total, free: (total - used).min(free_on_card.unwrap_or(total)), used })
}

pub fn memory(device: nvmlDevice_t, info: Ptr<nvmlMemory_t>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    // This version counts as used all that is not free.
    let memory = memory_of(device, info.get().map(|card| card.free))?;
    info.set(nvmlMemory_t { used: memory.total - memory.free, ..memory });
    Ok(())
}

pub fn memory_v2(
    device: nvmlDevice_t,
    info: Ptr<nvmlMemory_v2_t>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    call()?;
    let (nvmlMemory_t { total, free, used }, version) =
        (memory_of(device, info.get().map(|card| card.free))?, info.get().map_or(0, |info| info.version));
    info.set(nvmlMemory_v2_t { version, total, reserved: total - used - free, free, used });
    Ok(())
}

/// `count` brings the room and takes back the length.
fn give<T: Copy>(count: Ptr<c_uint>, list: Ptr<T>, entries: &[T]) -> Outcome {
    let room = count.get().ok_or(INVALID_ARGUMENT)? as usize;
    count.set(entries.len() as c_uint);
    match entries.len() {
        needed if needed > room => Err(INSUFFICIENT_SIZE),
        1.. if list.is_null() => Err(INVALID_ARGUMENT),
        _ => {
            entries.iter().enumerate().for_each(|(index, &entry)| list.offset(index).set(entry));
            Ok(())
        }
    }
}

impl From<nvmlProcessInfo_v1_t> for nvmlProcessInfo_t {
    fn from(process: nvmlProcessInfo_v1_t) -> Self {
        Self { process, instances: [u32::MAX; 2] }
    }
}

impl From<nvmlProcessInfo_v1_t> for WideProcessInfo {
    fn from(process: nvmlProcessInfo_v1_t) -> Self {
        Self { info: process.into(), protected: 0 }
    }
}

/// In the driver's own layout, which programs tell from its version.
pub fn processes_v3(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_t>) -> Outcome {
    match nvml::has_wide_entries() {
        true => processes(device, count, list.cast::<WideProcessInfo>()),
        false => processes(device, count, list),
    }
}

/// From the ledger, so the pids are this namespace's and the figures agree with the slice's use.
pub fn processes<T: Copy + From<nvmlProcessInfo_v1_t>>(
    device: nvmlDevice_t,
    count: Ptr<c_uint>,
    list: Ptr<T>,
) -> Outcome {
    let (folder, number, _) = slice_on(device)?;
    folder.sweep();
    let describe = |slot: &gpuslice_abi::Slot| {
        let process = nvmlProcessInfo_v1_t {
            pid: slot.pid.load(Relaxed),
            used: slot.slices.get(number)?.memory.held(),
        };
        (process.used > 0 && process.pid != 0).then(|| process.into())
    };
    give(count, list, &folder.usage.taken_slots().filter_map(describe).collect::<Vec<T>>())
}

/// For graphics and MPS: a tenant's processes are all in the list of compute processes.
pub fn no_processes<T: Copy>(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<T>) -> Outcome {
    slice_on(device).and_then(|_| give(count, list, &[]))
}

/// In percent of the whole card. A slice that is not timed has the card to itself.
pub fn utilization(
    device: nvmlDevice_t,
    rates: Ptr<nvmlUtilization_t>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    call()?;
    let (folder, number, limits) = slice_on(device)?;
    if let Some(card) = rates.get().filter(|_| folder.limits.is_paced(number)) {
        let gpu = limits.recent_use.load(Relaxed).saturating_add(5) / 10;
        rates.set(nvmlUtilization_t { gpu, memory: card.memory.min(gpu) });
    }
    Ok(())
}

pub fn samples(
    device: nvmlDevice_t,
    list: Ptr<nvmlProcessUtilizationSample_t>,
    count: Ptr<c_uint>,
    since: u64,
) -> Outcome {
    let (folder, ..) = slice_on(device)?;
    let mut samples = nvml::utilization_samples(device, since)?;
    samples.retain_mut(|sample| {
        let own = folder.usage.taken_slots().find(|slot| slot.is_known_as(sample.pid));
        own.inspect(|slot| sample.pid = slot.pid.load(Relaxed)).is_some()
    });
    if list.is_null() {
        count.set(0);
    }
    if samples.is_empty() { Err(NOT_FOUND) } else { give(count, list, &samples) }
}
