//! Measures what the shim adds to a launch. Runs differ by more than that, so batches alternate in one process.

use crate::gpu::{self, Burn, Gpu, sys};
use anyhow::{Result, ensure};
use libloading::os::unix::Library;
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_char, c_void};
use std::{ptr::null_mut, time::Instant};

const BATCH: u32 = 512;
const PAIRS: usize = 101;

pub type Launch = unsafe extern "C" fn(
    sys::CUfunction,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    sys::CUstream,
    *mut *mut c_void,
    *mut *mut c_void,
) -> i32;

/// Medians, in nanoseconds a launch.
#[derive(Debug, Serialize, Deserialize)]
pub struct LaunchCost {
    pub bare: f64,
    pub hooked: f64,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The driver's own export, from the C library's `dlsym` rather than the shim's.
///
/// # Safety
/// `T` must be the export's type.
pub unsafe fn past_shim<T: Copy>(name: &CStr) -> Result<T> {
    let library = if name.to_bytes().starts_with(b"nvml") { "libnvidia-ml.so.1" } else { "libcuda.so.1" };
    // SAFETY: both libraries are loaded already, and the first type is that of `dlsym`.
    unsafe {
        let dlsym = *Library::new("libdl.so.2")?
            .get::<unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void>(b"dlsym")?;
        let found = dlsym(Library::new(library)?.into_raw(), name.as_ptr());
        ensure!(!found.is_null(), "the driver lacks {name:?}");
        Ok(std::mem::transmute_copy(&found))
    }
}

pub fn run(gpu: &Gpu) -> Result<LaunchCost> {
    // SAFETY: `Launch` is the type of `cuLaunchKernel`.
    let forms: [Launch; 2] =
        unsafe { [past_shim(c"cuLaunchKernel")?, *sys::culib().get(b"cuLaunchKernel")?] };
    // The kernels are too short to queue up, which leaves waits out.
    let burn = Burn::new(0, None);
    let mut arguments = burn.arguments();
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..PAIRS {
        for (launch, times) in forms.iter().zip(&mut times) {
            gpu.synchronize()?;
            let began = Instant::now();
            for _ in 0..BATCH {
                // SAFETY: the arguments are those of `burn`.
                let code = unsafe {
                    launch(gpu.burn, 1, 1, 1, 32, 1, 1, 0, gpu.stream, arguments.as_mut_ptr(), null_mut())
                };
                gpu::outcome("cuLaunchKernel", code)?;
            }
            times.push(began.elapsed().as_nanos() as f64 / f64::from(BATCH));
        }
    }
    let [bare, hooked] = times.map(median);
    Ok(LaunchCost { bare, hooked })
}
