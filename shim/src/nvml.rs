//! Asks NVML what this process holds, for costs that cannot be known before a call.
#![allow(non_camel_case_types)]

use crate::library::imports;
use crate::sys;
use alloc::{ffi::CString, vec};
use core::ffi::{c_char, c_int, c_uint};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use gpuslice_shim_logic::visible::uuid_text;

type nvmlDevice_t = usize;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct nvmlProcessInfo_t {
    pid: u32,
    used: u64,
    instances: [u32; 2],
}

const FUNCTION_NOT_FOUND: c_int = 13;
const NOT_AVAILABLE: u64 = u64::MAX;
const MOST_PROCESSES: usize = 1024;

imports! {
    NVML, FUNCTION_NOT_FOUND;
    fn nvmlInit_v2();
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: *mut nvmlDevice_t);
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut c_uint, list: *mut nvmlProcessInfo_t);
}

/// None where NVML is missing, knows the process by another pid, or has no figure for it.
pub fn own_memory(uuid: [u8; 16]) -> Option<u64> {
    static INITIALIZED_IN: AtomicU32 = AtomicU32::new(0);
    let (uuid, pid) = (CString::new(uuid_text(uuid)).ok()?, sys::pid());
    let (mut device, mut count) = (0, MOST_PROCESSES as c_uint);
    let mut list = vec![nvmlProcessInfo_t::default(); MOST_PROCESSES];
    // SAFETY: `uuid` is a C string, and `list` has room for `count` entries.
    unsafe {
        if INITIALIZED_IN.load(Relaxed) != pid {
            nvmlInit_v2().ok()?;
            INITIALIZED_IN.store(pid, Relaxed);
        }
        nvmlDeviceGetHandleByUUID(uuid.as_ptr(), &mut device).ok()?;
        nvmlDeviceGetComputeRunningProcesses_v3(device, &mut count, list.as_mut_ptr()).ok()?;
    }
    let own = list.iter().take(count as usize).find(|process| process.pid == pid)?;
    Some(own.used).filter(|&used| used != 0 && used != NOT_AVAILABLE)
}
