//! The types of `nvml.h`, and the NVML calls that the shim makes for itself.
#![allow(non_camel_case_types)]

use crate::cuda::Outcome;
use crate::library::imports;
use crate::sys;
use alloc::{ffi::CString, vec::Vec};
use core::ffi::{c_char, c_int, c_uint, c_ulonglong};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use gpuslice_shim_logic::visible::uuid_text;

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
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: *mut nvmlDevice_t);
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut c_uint, list: *mut nvmlProcessInfo_t);
    fn nvmlDeviceGetProcessUtilization(device: nvmlDevice_t, list: *mut nvmlProcessUtilizationSample_t,
        count: *mut c_uint, since: c_ulonglong);
}

pub fn device(uuid: [u8; 16]) -> Outcome<nvmlDevice_t> {
    let (uuid, mut device) = (CString::new(uuid_text(uuid)).unwrap_or_default(), 0);
    // SAFETY: `uuid` is a C string, and `device` is writable.
    unsafe { nvmlDeviceGetHandleByUUID(uuid.as_ptr(), &mut device) }.map(|()| device)
}

/// # Safety
/// On success, `fill` must have written as many entries as it leaves in the count.
unsafe fn list<T>(fill: impl FnOnce(*mut c_uint, *mut T) -> Outcome) -> Outcome<Vec<T>> {
    let (mut count, mut entries) = (MOST_ENTRIES as c_uint, Vec::with_capacity(MOST_ENTRIES));
    fill(&mut count, entries.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    unsafe { entries.set_len(MOST_ENTRIES.min(count as usize)) };
    Ok(entries)
}

pub fn utilization_samples(device: nvmlDevice_t, since: u64) -> Outcome<Vec<nvmlProcessUtilizationSample_t>> {
    // SAFETY: NVML fills in the list, and `device` is the program's own argument.
    unsafe { list(|count, entries| nvmlDeviceGetProcessUtilization(device, entries, count, since)) }
}

/// None where NVML is missing, knows the process by another pid, or has no figure for it.
pub fn memory_of(pid: u32, uuid: [u8; 16]) -> Option<u64> {
    static INITIALIZED_IN: AtomicU32 = AtomicU32::new(0);
    if !crate::library::NVML.load() {
        return None;
    }
    // SAFETY: NVML fills in the list, for a device that it has just named.
    let processes = unsafe {
        if INITIALIZED_IN.load(Relaxed) != sys::pid() {
            nvmlInit_v2().ok()?;
            INITIALIZED_IN.store(sys::pid(), Relaxed);
        }
        // The program may have shut NVML down once too often.
        let device = device(uuid).or_else(|_| nvmlInit_v2().and_then(|()| device(uuid))).ok()?;
        list(|count, entries| nvmlDeviceGetComputeRunningProcesses_v3(device, count, entries)).ok()?
    };
    let own = processes.iter().find(|entry| entry.process.pid == pid)?;
    Some(own.process.used).filter(|&used| used != 0 && used != NOT_AVAILABLE)
}
