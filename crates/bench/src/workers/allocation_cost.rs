//! What the shim adds to an allocation that needs no new memory, by alternating batches as for launches.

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
    let forms: [(Allocate, Free); 2] = unsafe {
        [
            (past_shim(allocate)?, past_shim(free)?),
            (*sys::culib().get(allocate.to_bytes())?, *sys::culib().get(free.to_bytes())?),
        ]
    };
    let take = |allocate: Allocate, block: &mut u64| {
        // SAFETY: `block` is writable.

        gpu::outcome("allocating", unsafe { allocate(block, BLOCK, gpu.stream) })
    };
    (0..live_blocks).try_for_each(|_| take(forms[1].0, &mut 0))?;
    let mut differences = Vec::new();
    for _ in 0..PAIRS {
        let [bare, hooked] = forms.map(|(allocate, free)| {
            let (mut blocks, began) = ([0; BATCH], Instant::now());
            blocks.iter_mut().try_for_each(|block| take(allocate, block))?;
            let nanos = began.elapsed().as_nanos() as f64 / BATCH as f64;
            for block in blocks {
                // SAFETY: it was just allocated.
                gpu::outcome("freeing", unsafe { free(block, gpu.stream) })?;
            }
            gpu.synchronize().map(|()| nanos)
        });
        differences.push(hooked? - bare?);
    }
    Ok(median(differences).round())
}

pub fn run(gpu: &Gpu, live_blocks: usize) -> Result<AllocationCost> {
    // SAFETY: these are such pairs.
    unsafe {
        let from_a_page = added(gpu, c"cuMemAlloc_v2", c"cuMemFree_v2", live_blocks)?;
        Ok(AllocationCost {
            live_blocks,
            from_a_page,
            from_a_pool: added(gpu, c"cuMemAllocAsync", c"cuMemFreeAsync", live_blocks)?,
        })
    }
}
