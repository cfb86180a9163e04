//! Ways to take device memory.

use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, MIB, Outcome, sys::*};
use std::mem::zeroed;

pub const PIECE: usize = 128 * MIB;

/// Gives a piece back.
pub type Undo = Box<dyn FnOnce() -> Outcome>;

pub struct Route {
    pub name: &'static str,
    /// Takes about `PIECE` more.
    pub take: fn(&Gpu) -> Outcome<Undo>,
}

pub const ROUTES: &[Route] = &[
    Route { name: "plain", take: |_| gpu::allocate(PIECE).map(freeing) },
    Route { name: "odd_sizes", take: odd_sizes },
    Route { name: "pitched", take: pitched },
    Route { name: "managed", take: |_| cu!(made => cuMemAllocManaged(made, PIECE, 1)).map(freeing) },
    Route {
        name: "stream_ordered",
        take: |gpu| cu!(made => cuMemAllocAsync(made, PIECE, gpu.stream)).map(|made| freeing_on(gpu, made)),
    },
    Route { name: "stream_ordered_small", take: stream_ordered_small },
    Route { name: "pool_that_keeps", take: pool_that_keeps },
    Route { name: "pool_destroyed", take: pool_destroyed },
    Route { name: "vmm", take: |_| new_handle().map(|handle| undo(move || cu!(cuMemRelease(handle)))) },
    Route { name: "vmm_released", take: vmm_released },
    Route { name: "contexts", take: context },
];

fn undo(action: impl FnOnce() -> Outcome + 'static) -> Undo {
    Box::new(action)
}

fn freeing(address: CUdeviceptr) -> Undo {
    undo(move || cu!(cuMemFree_v2(address)))
}

fn freeing_on(&Gpu { stream, .. }: &Gpu, address: CUdeviceptr) -> Undo {
    undo(move || cu!(cuMemFreeAsync(address, stream)).and_then(|()| cu!(cuStreamSynchronize(stream))))
}

/// All of `count` small takes, or none.
fn several(count: usize, take: impl Fn() -> Outcome<Undo>) -> Outcome<Undo> {
    let mut taken = Vec::new();
    let outcome = (0..count).try_for_each(|_| take().map(|undo| taken.push(undo)));
    let undo_all = undo(|| taken.into_iter().try_for_each(|undo| undo()));
    match outcome {
        Ok(()) => Ok(undo_all),
        Err(failure) => undo_all().and(Err(failure)),
    }
}

/// The driver rounds each up to 2 MiB.
fn odd_sizes(_: &Gpu) -> Outcome<Undo> {
    several(PIECE / (2 * MIB), || gpu::allocate(MIB + 4096).map(freeing))
}

/// Rows of 4 bytes are padded to 512.
fn pitched(_: &Gpu) -> Outcome<Undo> {
    cu!(made => cuMemAllocPitch_v2(made, &mut 0, 4, PIECE / 512, 4)).map(freeing)
}

fn stream_ordered_small(gpu: &Gpu) -> Outcome<Undo> {
    several(PIECE / (4 * MIB), || {
        cu!(made => cuMemAllocAsync(made, 4 * MIB, gpu.stream)).map(|made| freeing_on(gpu, made))
    })
}

const ON_CARD: CUmemLocation = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
const PINNED: CUmemAllocationType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

pub fn pool_properties() -> CUmemPoolProps {
    // SAFETY: zero is a valid value of every field.
    CUmemPoolProps { allocType: PINNED, location: ON_CARD, ..unsafe { zeroed() } }
}

pub fn handle_properties() -> CUmemAllocationProp {
    // SAFETY: zero is a valid value of every field.
    CUmemAllocationProp { type_: PINNED, location: ON_CARD, ..unsafe { zeroed() } }
}

/// A pool that never gives memory back by itself.
pub fn keeping_pool() -> Outcome<CUmemoryPool> {
    let pool = cu!(made => cuMemPoolCreate(made, &pool_properties()))?;
    cu!(cuMemPoolSetAttribute(
        pool,
        CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        gpu::argument(&u64::MAX)
    ))?;
    Ok(pool)
}

/// Half of each pool is live, and half is freed but kept.
fn pool_that_keeps(gpu: &Gpu) -> Outcome<Undo> {
    let pool = keeping_pool()?;
    let take = || {
        cu!(made => cuMemAllocFromPoolAsync(made, PIECE / 2, pool, gpu.stream))
            .map(|made| freeing_on(gpu, made))
    };
    let live = take()?;
    let undo_all = undo(move || live().and_then(|()| cu!(cuMemPoolDestroy(pool))));
    match take().and_then(|undo| undo()) {
        Ok(()) => Ok(undo_all),
        Err(failure) => undo_all().and(Err(failure)),
    }
}

fn pool_destroyed(gpu: &Gpu) -> Outcome<Undo> {
    let pool = keeping_pool()?;
    let block = cu!(made => cuMemAllocFromPoolAsync(made, PIECE, pool, gpu.stream));
    cu!(cuMemPoolDestroy(pool)).and(block).map(|block| freeing_on(gpu, block))
}

fn new_handle() -> Outcome<CUmemGenericAllocationHandle> {
    cu!(made => cuMemCreate(made, PIECE, &handle_properties(), 0))
}

/// The mapping keeps the memory after its handle is released.
fn vmm_released(_: &Gpu) -> Outcome<Undo> {
    let handle = new_handle()?;
    let range = cu!(made => cuMemAddressReserve(made, PIECE, 0, 0, 0))?;
    cu!(cuMemMap(range, PIECE, 0, handle, 0))?;
    cu!(cuMemRelease(handle))?;
    Ok(undo(move || cu!(cuMemUnmap(range, PIECE))))
}

fn context(_: &Gpu) -> Outcome<Undo> {
    cu!(made => cuCtxCreate_v4(made, std::ptr::null_mut(), 0, 0))?;
    let context = cu!(popped => cuCtxPopCurrent_v2(popped))?;
    Ok(undo(move || cu!(cuCtxDestroy_v2(context))))
}
