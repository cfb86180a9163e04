//! Measures what the shim adds to an allocation that needs no new memory. Batches alternate, as for launches.

use super::launch_cost::{median, past_shim};
use crate::gpu::{self, Gpu, sys};
use anyhow::Result;
use serde::Serialize;
use std::ffi::CStr;
use std::time::Instant;

const BATCH: usize = 200;
const PAIRS: usize = 201;
const BLOCK: usize = 512;

/// The plain calls ignore the stream.
type Allocate = unsafe extern "C" fn(*mut sys::CUdeviceptr, usize, sys::CUstream) -> i32;
type Free = unsafe extern "C" fn(sys::CUdeviceptr, sys::CUstream) -> i32;

/// Medians, in nanoseconds added to an allocation.
#[derive(Serialize)]
pub struct AllocationCost {
    live_blocks: usize,
    from_a_page: f64,
    from_a_pool: f64,
}

/// # Safety
/// The names must be those of an allocation and its free.
unsafe fn added(gpu: &Gpu, allocate: &CStr, free: &CStr, live_blocks: usize) -> Result<f64> {
    // SAFETY: the caller's promise.
    let bare: (Allocate, Free) = unsafe { (past_shim(allocate)?, past_shim(free)?) };
    // SAFETY: the caller's promise.
    let hooked: (Allocate, Free) =
        unsafe { (*sys::culib().get(allocate.to_bytes())?, *sys::culib().get(free.to_bytes())?) };
    let take = |allocate: Allocate, block: &mut u64| {
        // SAFETY: `block` is writable.
        gpu::outcome("allocating", unsafe { allocate(block, BLOCK, gpu.stream) })
    };
    let nanos_each = |(allocate, free): (Allocate, Free)| -> gpu::Outcome<f64> {
        let mut blocks = [0; BATCH];
        let began = Instant::now();
        for block in &mut blocks {
            take(allocate, block)?;
        }
        let nanos = began.elapsed().as_nanos() as f64 / BATCH as f64;
        for block in blocks {
            // SAFETY: the block was just allocated.
            gpu::outcome("freeing", unsafe { free(block, gpu.stream) })?;
        }
        gpu.synchronize()?;
        Ok(nanos)
    };
    for _ in 0..live_blocks {
        take(hooked.0, &mut 0)?;
    }
    let mut differences = Vec::new();
    for _ in 0..PAIRS {
        let bare_nanos = nanos_each(bare);
        let hooked_nanos = nanos_each(hooked);
        differences.push(hooked_nanos? - bare_nanos?);
    }
    Ok(median(differences).round())
}

pub fn run(gpu: &Gpu, live_blocks: usize) -> Result<AllocationCost> {
    // SAFETY: each pair of names is an allocation and its free.
    unsafe {
        let from_a_page = added(gpu, c"cuMemAlloc_v2", c"cuMemFree_v2", live_blocks)?;
        let from_a_pool = added(gpu, c"cuMemAllocAsync", c"cuMemFreeAsync", live_blocks)?;
        Ok(AllocationCost { live_blocks, from_a_page, from_a_pool })
    }
}
