//! The calls of NVML that its wrapper lacks or gets wrong.

use std::sync::OnceLock;

/// Total and used bytes by NVML's first query, which its wrapper does not offer.
pub fn memory_by_first_query(
    device: &nvml_wrapper::Device,
) -> Result<(u64, u64), nvml_wrapper::error::NvmlError> {
    let query = nvml_wrapper::error::nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    // SAFETY: the handle is a live device's, and the answer is three integers.
    unsafe {
        let mut memory = std::mem::zeroed();
        nvml_wrapper::error::nvml_try(query(device.handle(), &mut memory))?;
        Ok((memory.total, memory.used))
    }
}

/// Each one's pid and bytes. NVML's wrapper would misread a driver with wide entries, and overrun its list.
pub fn running_processes(
    device: &nvml_wrapper::Device,
) -> Result<Vec<(i32, u64)>, nvml_wrapper::error::NvmlError> {
    const MOST: usize = 1024;
    static VERSION: OnceLock<String> = OnceLock::new();
    let version = match VERSION.get() {
        Some(version) => version,
        None => device.nvml().sys_driver_version().map(|version| VERSION.get_or_init(|| version))?,
    };
    let library = device.nvml().lib();
    let third = library.nvmlDeviceGetComputeRunningProcesses_v3.as_ref();
    let query =
        nvml_wrapper::error::nvml_sym(third.or(library.nvmlDeviceGetComputeRunningProcesses_v2.as_ref()))?;
    let words = if gpuslice_abi::has_wide_process_entries(version) { 4 } else { 3 };
    let (mut count, mut list) = (MOST as u32, vec![0u64; MOST * 4]);
    // SAFETY: the handle is a live device's, and the list has room for entries of either size.
    nvml_wrapper::error::nvml_try(unsafe { query(device.handle(), &mut count, list.as_mut_ptr().cast()) })?;
    let not_available = |bytes| if bytes == u64::MAX { 0 } else { bytes };
    Ok(list
        .chunks(words)
        .take(count as usize)
        .map(|entry| (entry[0] as i32, not_available(entry[1])))
        .collect())
}
