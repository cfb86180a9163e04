//! NVML as a tenant sees it: its own cards, numbered from 0, each the size of its slice.
//!
//! NVML is part of a checkpoint. So while the process is away, the answers come from the tenant's files alone.

use crate::driver::cuda::{Outcome, Ptr};
use crate::driver::nvml::{self, *};
use crate::suspension::barrier;
use crate::sys;
use crate::tenant::{
    self, auto,
    folder::{self, Folder},
};
use alloc::vec::Vec;
use core::ffi::{c_char, c_uint};
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::{CardId, SliceLimits, Slot};

fn folder() -> Outcome<&'static Folder> {
    folder::get().ok_or(NO_PERMISSION)
}

/// Asks NVML, or returns None while the process is away.
fn unless_away<T>(ask: impl FnOnce() -> T) -> Option<T> {
    let _on_card = barrier::enter_if_on_card()?;
    Some(ask())
}

fn sweep(folder: &Folder) {
    unless_away(|| folder.sweep(tenant::joined().map(|tenant| tenant.slot)));
}

fn remembered() -> Outcome<&'static tenant::Remembered> {
    tenant::joined().and_then(|tenant| tenant.remembered.as_ref()).ok_or(NOT_FOUND)
}

/// A suspendable process has one card, and knows its handle.
fn handle_of(card: CardId) -> Outcome<nvmlDevice_t> {
    unless_away(|| nvml::device(card)).unwrap_or_else(|| Ok(remembered()?.card))
}

/// Refuses a null pointer. NVML would do so itself, but is not asked while the process is away.
fn check_given<T: Copy>(answer: Ptr<T>) -> Outcome {
    if answer.is_null() { Err(INVALID_ARGUMENT) } else { Ok(()) }
}

/// Answers without waking the process, since some bindings ask for the version each time that they start NVML.
pub fn driver_version(text: Ptr<c_char>, room: c_uint, call: impl FnOnce() -> Outcome) -> Outcome {
    if let Some(outcome) = unless_away(call) {
        return outcome;
    }
    let version = remembered()?.driver_version.as_bytes_with_nul();
    check_given(text)?;
    if version.len() > room as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    for (index, &byte) in version.iter().enumerate() {
        text.offset(index).set(byte as c_char);
    }
    Ok(())
}

/// In a process that may be suspended, the shim keeps NVML started for good.
pub fn start_or_end(call: impl FnOnce() -> Outcome) -> Outcome {
    if barrier::own().is_some() && nvml::is_initialized() {
        return Ok(());
    }
    let _on_card = barrier::enter()?;
    call()
}

/// NVML gives one handle for a card, however it is asked.
fn slice_on(device: nvmlDevice_t) -> Outcome<(&'static Folder, usize, &'static SliceLimits)> {
    let folder = folder()?;
    let mut error = INVALID_ARGUMENT;
    for (number, (limits, card)) in folder.limits.granted().zip(folder.limits.cards()).enumerate() {
        match handle_of(card) {
            Ok(own) if own == device => return Ok((folder, number, limits)),
            Ok(_) => {}
            // One lost card must not take the others with it.
            Err(cause) => error = cause,
        }
    }
    Err(error)
}

/// Under `gpuslice auto` a program may have handles of other cards, for which NVML answers as on the bare machine.
pub fn may_be_another_card(outcome: Outcome) -> bool {
    outcome == Err(INVALID_ARGUMENT) && auto::visible_cards().is_some()
}

/// Lets NVML answer as on the bare machine, which wakes a suspended process.
pub fn of_machine(call: impl FnOnce() -> Outcome) -> Outcome {
    let _on_card = barrier::enter()?;
    call()
}

pub fn count(count: Ptr<c_uint>, call: impl FnOnce() -> Outcome) -> Outcome {
    if auto::has_named_its_cards() {
        return of_machine(call);
    }
    unless_away(call).transpose()?;
    check_given(count)?;
    count.set(folder()?.limits.granted().count() as c_uint);
    Ok(())
}

pub fn by_index(index: c_uint, found: Ptr<nvmlDevice_t>, call: impl FnOnce() -> Outcome) -> Outcome {
    if auto::has_named_its_cards() {
        return of_machine(call);
    }
    let card = folder()?.limits.cards().nth(index as usize).ok_or(INVALID_ARGUMENT)?;
    check_given(found)?;
    found.set(handle_of(card)?);
    Ok(())
}

/// Handles lookups by UUID, bus or serial number. Only NVML can answer those, so they wake the process.
pub fn by_name(found: Ptr<nvmlDevice_t>, call: impl FnOnce() -> Outcome) -> Outcome {
    let _on_card = barrier::enter()?;
    call()?;
    if auto::has_named_its_cards() {
        return Ok(());
    }
    match slice_on(found.get().unwrap_or(0)) {
        Ok(_) => Ok(()),
        Err(INVALID_ARGUMENT) => Err(NOT_FOUND),
        Err(code) => Err(code),
    }
}

pub fn index(device: nvmlDevice_t, index: Ptr<c_uint>, call: impl FnOnce() -> Outcome) -> Outcome {
    if auto::has_named_its_cards() {
        return of_machine(call);
    }
    unless_away(call).transpose()?;
    check_given(index)?;
    let (_, number, _) = slice_on(device)?;
    index.set(number as c_uint);
    Ok(())
}

/// Memory that an outsider has taken from the slice counts as neither free nor used.
fn memory_of(device: nvmlDevice_t, free_on_card: Option<u64>) -> Outcome<nvmlMemory_t> {
    let (folder, number, limits) = slice_on(device)?;
    sweep(folder);
    let total = limits.quota.load(Relaxed);
    let used = folder.used(number).min(total);
    let free_on_card = free_on_card.filter(|_| !folder.makes_room(number));
    Ok(nvmlMemory_t { total, free: (total - used).min(free_on_card.unwrap_or(total)), used })
}

pub fn memory(device: nvmlDevice_t, info: Ptr<nvmlMemory_t>, call: impl FnOnce() -> Outcome) -> Outcome {
    unless_away(call).transpose()?;
    check_given(info)?;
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
    unless_away(call).transpose()?;
    check_given(info)?;
    let nvmlMemory_t { total, free, used } = memory_of(device, info.get().map(|card| card.free))?;
    let version = info.get().map_or(0, |info| info.version);
    info.set(nvmlMemory_v2_t { version, total, reserved: total - used - free, free, used });
    Ok(())
}

/// Copies `entries` into the program's list. `count` comes in as the list's room, and goes out as their number.
fn give<T: Copy>(count: Ptr<c_uint>, list: Ptr<T>, entries: &[T]) -> Outcome {
    let room = count.get().ok_or(INVALID_ARGUMENT)? as usize;
    count.set(entries.len() as c_uint);
    if entries.len() > room {
        return Err(INSUFFICIENT_SIZE);
    }
    if !entries.is_empty() && list.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    for (index, &entry) in entries.iter().enumerate() {
        list.offset(index).set(entry);
    }
    Ok(())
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

/// Lists the processes in the layout of this driver's entries, which programs tell from its version.
pub fn processes_v3(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_t>) -> Outcome {
    match unless_away(nvml::has_wide_entries) {
        Some(true) => processes(device, count, list.cast::<WideProcessInfo>()),
        // No driver with wide entries can suspend.
        _ => processes(device, count, list),
    }
}

/// Lists the processes from the ledger, so the pids are this namespace's and the figures agree with the slice's use.
pub fn processes<T: Copy + From<nvmlProcessInfo_v1_t>>(
    device: nvmlDevice_t,
    count: Ptr<c_uint>,
    list: Ptr<T>,
) -> Outcome {
    let (folder, number, _) = slice_on(device)?;
    sweep(folder);
    let describe = |slot: &Slot| {
        let process = nvmlProcessInfo_v1_t {
            pid: slot.pid.load(Relaxed),
            used: slot.slices.get(number)?.memory.held(),
        };
        (process.used > 0 && process.pid != 0).then(|| process.into())
    };
    let entries: Vec<T> = folder.usage.taken_slots().filter_map(describe).collect();
    give(count, list, &entries)
}

/// Gives an empty list for graphics and MPS, since a tenant's processes are all in the list of compute processes.
pub fn no_processes<T: Copy>(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<T>) -> Outcome {
    slice_on(device)?;
    give(count, list, &[])
}

/// Returns the slice's use in the last second, in percent of the whole card.
fn recent_use(limits: &SliceLimits) -> u32 {
    limits.recent_use.load(Relaxed).saturating_add(5) / 10
}

/// A slice that is not paced is not timed either, so NVML's own figures stand for it.
pub fn utilization(
    device: nvmlDevice_t,
    rates: Ptr<nvmlUtilization_t>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    match unless_away(call) {
        Some(outcome) => outcome?,
        None => rates.set(nvmlUtilization_t { gpu: 0, memory: 0 }),
    }
    check_given(rates)?;
    let (folder, number, limits) = slice_on(device)?;
    if let Some(card) = rates.get()
        && folder.limits.is_paced(number)
    {
        let gpu = recent_use(limits);
        rates.set(nvmlUtilization_t { gpu, memory: card.memory.min(gpu) });
    }
    Ok(())
}

/// NVML's own samples of the tenant's processes, under the pids that they know.
fn sampled(
    folder: &Folder,
    device: nvmlDevice_t,
    since: u64,
) -> Outcome<Vec<nvmlProcessUtilizationSample_t>> {
    let mut samples = unless_away(|| nvml::utilization_samples(device, since)).unwrap_or(Err(NOT_FOUND))?;
    samples.retain_mut(|sample| {
        let own = folder.usage.taken_slots().find(|slot| slot.is_known_as(sample.pid));
        let Some(slot) = own else { return false };
        sample.pid = slot.pid.load(Relaxed);
        true
    });
    Ok(samples)
}

/// NVML may give one process the load of the whole card. So a paced slice's own use is shared out evenly
/// among those of its processes that are busy, or else among all.
fn shared_out(folder: &Folder, number: usize, limits: &SliceLimits) -> Vec<nvmlProcessUtilizationSample_t> {
    let now = sys::now();
    let presences = folder.usage.taken_slots().zip(folder.usage.presences(number));
    let mut present: Vec<_> =
        presences.filter(|(slot, own)| slot.pid.load(Relaxed) != 0 && own.memory.held() > 0).collect();
    if present.iter().any(|(_, own)| own.wants_card(now)) {
        present.retain(|(_, own)| own.wants_card(now));
    }
    let percent = recent_use(limits).checked_div(present.len() as u32).unwrap_or(0);
    if percent == 0 {
        return Vec::new();
    }
    let time = sys::unix_micros();
    let sample = |slot: &Slot| nvmlProcessUtilizationSample_t {
        pid: slot.pid.load(Relaxed),
        time,
        percents: [percent, 0, 0, 0],
    };
    present.into_iter().map(|(slot, _)| sample(slot)).collect()
}

pub fn samples(
    device: nvmlDevice_t,
    list: Ptr<nvmlProcessUtilizationSample_t>,
    count: Ptr<c_uint>,
    since: u64,
) -> Outcome {
    let (folder, number, limits) = slice_on(device)?;
    sweep(folder);
    let mut samples = match folder.limits.is_paced(number) {
        true => shared_out(folder, number, limits),
        false => sampled(folder, device, since)?,
    };
    samples.retain(|sample| sample.time > since);
    if list.is_null() {
        count.set(0);
    }
    if samples.is_empty() { Err(NOT_FOUND) } else { give(count, list, &samples) }
}
