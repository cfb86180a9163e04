//! The calls of NVML that its wrapper lacks or gets wrong.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

/// Total and used bytes by NVML's first query, which its wrapper does not offer.
pub fn memory_by_first_query(device: &Device) -> Result<(u64, u64), NvmlError> {
    let query = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    // SAFETY: the handle is a live device's, and the answer is three integers.
    unsafe {
        let mut memory = std::mem::zeroed();
        nvml_try(query(device.handle(), &mut memory))?;
        Ok((memory.total, memory.used))
    }
}

/// The ids of a MIG device's GPU instance and compute instance.
pub fn instance_ids(instance: &Device) -> Result<(u32, u32), NvmlError> {
    let library = instance.nvml().lib();
    let of_gpu = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let of_compute = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut ids = (0, 0);
    // SAFETY: the handle is a live device's, and each answer is one integer.
    unsafe {
        nvml_try(of_gpu(instance.handle(), &mut ids.0))?;
        nvml_try(of_compute(instance.handle(), &mut ids.1))?;
    }
    Ok(ids)
}

/// Lists each process's pid and bytes. NVML's wrapper would misread a driver with wide entries, and overrun its list.
fn processes(device: &Device, of_mps: bool) -> Result<Vec<(i32, u64)>, NvmlError> {
    const MOST: usize = 1024;
    static VERSION: OnceLock<String> = OnceLock::new();
    let version = match VERSION.get() {
        Some(version) => version,
        None => {
            let version = device.nvml().sys_driver_version()?;
            VERSION.get_or_init(|| version)
        }
    };
    let library = device.nvml().lib();
    let [third, second] = match of_mps {
        true => [
            &library.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &library.nvmlDeviceGetMPSComputeRunningProcesses_v2,
        ],
        false => [
            &library.nvmlDeviceGetComputeRunningProcesses_v3,
            &library.nvmlDeviceGetComputeRunningProcesses_v2,
        ],
    };
    let query = nvml_sym(third.as_ref().or(second.as_ref()))?;
    let words = if gpuslice_abi::has_wide_process_entries(version) { 4 } else { 3 };
    let mut count = MOST as u32;
    let mut list = vec![0u64; MOST * 4];
    // SAFETY: the handle is a live device's, and the list has room for entries of either size.
    nvml_try(unsafe { query(device.handle(), &mut count, list.as_mut_ptr().cast()) })?;
    let zero_if_unknown = |bytes| if bytes == u64::MAX { 0 } else { bytes };
    let entries = list.chunks(words).take(count as usize);
    Ok(entries.map(|entry| (entry[0] as i32, zero_if_unknown(entry[1]))).collect())
}

pub fn running_processes(device: &Device) -> Result<Vec<(i32, u64)>, NvmlError> {
    processes(device, false)
}

pub fn mps_clients(device: &Device) -> Result<Vec<(i32, u64)>, NvmlError> {
    processes(device, true)
}

/// `nvmlGetMemoryLimits_v1_t`. The type for setting is the same without its last field.
#[repr(C)]
struct RawLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

type LimitsCall = unsafe extern "C" fn(usize, *mut RawLimits) -> u32;

/// The calls for a cgroup's memory limit, which came with driver 615.
pub struct LimitCalls {
    set: LimitsCall,
    get: LimitsCall,
    _library: libloading::Library,
}

impl LimitCalls {
    /// Returns None where this NVML lacks the calls.
    pub fn find(nvml: &Path) -> Option<Self> {
        // SAFETY: it is NVIDIA's library or our stand-in, and these are the functions' types in `nvml.h`.
        unsafe {
            let library = libloading::Library::new(nvml).ok()?;
            let set = *library.get("nvmlDeviceSetMemoryLimits_v1").ok()?;
            let get = *library.get("nvmlDeviceGetMemoryLimits_v1").ok()?;
            Some(Self { set, get, _library: library })
        }
    }

    /// The soft limit is always zero: only MPS acts on it, and one that is left behind stays in the cgroups above.
    fn call(call: LimitsCall, device: &Device, cgroup: &Path, hard: u64) -> Result<RawLimits, NvmlError> {
        let cgroup = CString::new(cgroup.as_os_str().as_bytes())?;
        let mut limits = RawLimits { cgroup: cgroup.as_ptr(), soft: 0, hard, used: 0 };
        // SAFETY: the handle is a live device's, and the path outlasts the call.
        nvml_try(unsafe { call(device.handle() as usize, &mut limits) })?;
        Ok(limits)
    }

    pub fn set(&self, device: &Device, cgroup: &Path, bytes: u64) -> Result<(), NvmlError> {
        Self::call(self.set, device, cgroup, bytes).map(drop)
    }

    pub fn clear(&self, device: &Device, cgroup: &Path) -> Result<(), NvmlError> {
        self.set(device, cgroup, u64::MAX)
    }

    pub fn used(&self, device: &Device, cgroup: &Path) -> Result<u64, NvmlError> {
        Self::call(self.get, device, cgroup, 0).map(|limits| limits.used)
    }
}
