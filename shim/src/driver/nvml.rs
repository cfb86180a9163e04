//! The types of `nvml.h`, and the NVML calls that the shim makes for itself.
#![allow(non_camel_case_types)]

use super::cuda::Outcome;
use super::libraries::{NVML, imports};
use crate::sys::{self, Mutex, elf::loaded::Loaded};
use alloc::{ffi::CString, string::ToString, vec::Vec};
use core::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong};
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use gpuslice_abi::{CardId, Slot};

pub const INVALID_ARGUMENT: c_int = 2;
pub const NOT_SUPPORTED: c_int = 3;
pub const NO_PERMISSION: c_int = 4;
pub const NOT_FOUND: c_int = 6;
pub const INSUFFICIENT_SIZE: c_int = 7;
pub const FUNCTION_NOT_FOUND: c_int = 13;
const NOT_AVAILABLE: u64 = u64::MAX;
const MOST_ENTRIES: usize = 1024;

pub type nvmlDevice_t = usize;
pub type nvmlUUID_t = core::ffi::c_void;
pub type nvmlProcessDetailList_t = core::ffi::c_void;
pub type nvmlProcessesUtilizationInfo_t = core::ffi::c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct nvmlProcessInfo_v1_t {
    pub pid: u32,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct nvmlProcessInfo_t {
    pub process: nvmlProcessInfo_v1_t,
    pub instances: [u32; 2],
}

/// See `has_wide_entries`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WideProcessInfo {
    pub info: nvmlProcessInfo_t,
    pub protected: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct nvmlMemory_t {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct nvmlMemory_v2_t {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct nvmlUtilization_t {
    pub gpu: u32,
    pub memory: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct nvmlProcessUtilizationSample_t {
    pub pid: u32,
    pub time: u64,
    pub percents: [u32; 4],
}

imports! {
    NVML, FUNCTION_NOT_FOUND;
    fn nvmlInit_v2();
    fn nvmlSystemGetDriverVersion(version: *mut c_char, room: c_uint);
    fn nvmlDeviceGetMemoryInfo(device: nvmlDevice_t, memory: *mut nvmlMemory_t);
    fn nvmlDeviceGetComputeRunningProcesses_v2(device: nvmlDevice_t, count: *mut c_uint, list: *mut nvmlProcessInfo_t);
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: *mut nvmlDevice_t);
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut c_uint, list: *mut nvmlProcessInfo_t);
    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut c_uint, list: *mut nvmlProcessInfo_t);
    fn nvmlDeviceGetProcessUtilization(device: nvmlDevice_t, list: *mut nvmlProcessUtilizationSample_t,
        count: *mut c_uint, since: c_ulonglong);
}

pub fn device(card: CardId) -> Outcome<nvmlDevice_t> {
    let uuid = CString::new(card.to_string()).unwrap_or_default();
    let mut device = 0;
    // SAFETY: `uuid` is a C string, and `device` is writable.
    unsafe { nvmlDeviceGetHandleByUUID(uuid.as_ptr(), &mut device) }.map(|()| device)
}

/// # Safety
/// On success, `fill` must have written as many entries as it leaves in the count.
unsafe fn list<T>(fill: impl FnOnce(*mut c_uint, *mut T) -> Outcome) -> Outcome<Vec<T>> {
    let mut count = MOST_ENTRIES as c_uint;
    let mut entries = Vec::with_capacity(MOST_ENTRIES);
    fill(&mut count, entries.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    unsafe { entries.set_len(MOST_ENTRIES.min(count as usize)) };
    Ok(entries)
}

pub fn utilization_samples(device: nvmlDevice_t, since: u64) -> Outcome<Vec<nvmlProcessUtilizationSample_t>> {
    // SAFETY: NVML fills in the list, and `device` is the program's own argument.
    unsafe { list(|count, entries| nvmlDeviceGetProcessUtilization(device, entries, count, since)) }
}

pub fn driver_version() -> Option<CString> {
    let mut version = [0u8; 80];
    // SAFETY: NVML writes no more than the room.
    unsafe { nvmlSystemGetDriverVersion(version.as_mut_ptr().cast(), version.len() as c_uint) }.ok()?;
    CStr::from_bytes_until_nul(&version).ok().map(CString::from)
}

pub fn has_wide_entries() -> bool {
    driver_version().is_some_and(|version| gpuslice_abi::has_wide_process_entries(&version.to_string_lossy()))
}

/// NVML calls its own functions through the loader, and must find the machine there, not the tenant's view of it.
pub fn bind_to_itself() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    static BINDING: Mutex<()> = Mutex::new(());
    if IS_DONE.load(Acquire) {
        return;
    }
    let Some(library) = Loaded::of(&NVML) else { return };
    let _alone = BINDING.lock();
    if !IS_DONE.load(Acquire) {
        library.bind_to_itself(b"nvml");
        IS_DONE.store(true, Release);
    }
}

/// The pid of the process in which the shim has started NVML.
static INITIALIZED_IN: AtomicU32 = AtomicU32::new(0);

pub fn is_initialized() -> bool {
    INITIALIZED_IN.load(Relaxed) == sys::pid()
}

/// Starts NVML once in each process. Returns None if NVML is not loaded, or fails to start.
pub fn initialize() -> Option<()> {
    if !is_initialized() {
        if !NVML.is_open() {
            return None;
        }
        // SAFETY: it takes nothing.
        unsafe { nvmlInit_v2() }.ok()?;
        INITIALIZED_IN.store(sys::pid(), Relaxed);
    }
    Some(())
}

fn open(card: CardId) -> Option<nvmlDevice_t> {
    initialize()?;
    if let Ok(device) = device(card) {
        return Some(device);
    }
    // The program may have shut NVML down once too often.
    // SAFETY: it takes nothing.
    unsafe { nvmlInit_v2() }.ok()?;
    device(card).ok()
}

pub fn free_memory(card: CardId) -> Option<u64> {
    let mut memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: `memory` is writable, and NVML has just named the device.
    unsafe { nvmlDeviceGetMemoryInfo(open(card)?, &mut memory) }.ok().map(|()| memory.free)
}

/// # Safety
/// `fill` must be one of NVML's queries for a list of processes, in the layout of their third version.
unsafe fn listed(
    fill: impl Fn(*mut c_uint, *mut nvmlProcessInfo_t) -> Outcome,
) -> Option<Vec<nvmlProcessInfo_t>> {
    // SAFETY: NVML fills in the list with entries of that size.
    unsafe {
        if !has_wide_entries() {
            return list(fill).ok();
        }
        let entries = list(|count, entries: *mut WideProcessInfo| fill(count, entries.cast())).ok()?;
        Some(entries.iter().map(|wide| wide.info).collect())
    }
}

/// Some drivers show the clients of MPS only in a list of their own. That list is read too once this is set.
pub static MAY_BE_MPS_CLIENT: AtomicBool = AtomicBool::new(false);

/// Lists the card's processes for which NVML has a figure of memory.
fn processes(card: CardId) -> Option<Vec<nvmlProcessInfo_v1_t>> {
    let device = open(card)?;
    // SAFETY: they are such queries, for a device that NVML has just named. No driver with wide entries lacks the third.
    let entries = unsafe {
        let mut entries =
            listed(|count, entries| match nvmlDeviceGetComputeRunningProcesses_v3(device, count, entries) {
                Err(FUNCTION_NOT_FOUND) => nvmlDeviceGetComputeRunningProcesses_v2(device, count, entries),
                outcome => outcome,
            })?;
        if MAY_BE_MPS_CLIENT.load(Relaxed) {
            let clients =
                listed(|count, entries| nvmlDeviceGetMPSComputeRunningProcesses_v3(device, count, entries));
            entries.extend(clients.unwrap_or_default());
        }
        entries
    };
    let has_figure = |process: &nvmlProcessInfo_v1_t| process.used != 0 && process.used != NOT_AVAILABLE;
    Some(entries.iter().map(|entry| entry.process).filter(has_figure).collect())
}

pub fn lists(slot: &Slot, card: CardId) -> bool {
    processes(card).is_some_and(|all| all.iter().any(|process| slot.is_known_as(process.pid)))
}

/// Returns None where NVML is missing, knows the process by another namespace's pid, or has no figure for it.
pub fn own_memory(slot: &Slot, card: CardId) -> Option<u64> {
    let all = processes(card)?;
    if let Some(own) = all.iter().find(|process| slot.is_known_as(process.pid)) {
        return Some(own.used);
    }
    // Of threads that raced into `cuInit`, another may have been the one to open the driver.
    let own = all.iter().find(|process| sys::is_own_thread(process.pid))?;
    slot.opener.store(own.pid, Relaxed);
    Some(own.used)
}
