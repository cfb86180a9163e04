//! Ways to take device memory.

use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, MIB, Outcome, sys::*};
use std::{mem::zeroed, ptr::null};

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
    Route { name: "array", take: array },
    Route { name: "array_3d", take: array_3d },
    Route { name: "mipmap", take: mipmap },
    Route { name: "graph_node", take: graph_node },
    Route { name: "graph_capture", take: graph_capture },
    Route { name: "module_globals", take: module_globals },
    Route { name: "stack_limit", take: stack_limit },
    Route { name: "local_memory", take: local_memory },
    Route { name: "contexts", take: context },
];

fn undo(action: impl FnOnce() -> Outcome + 'static) -> Undo {
    Box::new(action)
}

fn freeing(address: CUdeviceptr) -> Undo {
    undo(move || cu!(cuMemFree_v2(address)))
}

fn freeing_on(&Gpu { stream, .. }: &Gpu, address: CUdeviceptr) -> Undo {
    undo(move || {
        cu!(cuMemFreeAsync(address, stream))?;
        cu!(cuStreamSynchronize(stream))
    })
}

/// Returns `undo` for later if `outcome` is a success, and runs it at once if not.
fn undo_on_failure(outcome: Outcome, undo: Undo) -> Outcome<Undo> {
    if let Err(failure) = outcome {
        undo()?;
        return Err(failure);
    }
    Ok(undo)
}

/// Takes memory `count` times. If one of those fails, it gives back the others.
fn several(count: usize, take: impl Fn() -> Outcome<Undo>) -> Outcome<Undo> {
    let mut taken = Vec::new();
    let outcome = (0..count).try_for_each(|_| {
        taken.push(take()?);
        Ok(())
    });
    let undo_all = undo(|| taken.into_iter().try_for_each(|undo| undo()));
    undo_on_failure(outcome, undo_all)
}

/// The driver rounds each block up to 2 MiB.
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
    let undo_all = undo(move || {
        live()?;
        cu!(cuMemPoolDestroy(pool))
    });
    let kept = take().and_then(|free| free());
    undo_on_failure(kept, undo_all)
}

fn pool_destroyed(gpu: &Gpu) -> Outcome<Undo> {
    let pool = keeping_pool()?;
    let block = cu!(made => cuMemAllocFromPoolAsync(made, PIECE, pool, gpu.stream));
    cu!(cuMemPoolDestroy(pool))?;
    Ok(freeing_on(gpu, block?))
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
    // SAFETY: this is the type of the form that every driver has, and that the bindings leave out.
    let code = unsafe {
        let create =
            culib().get::<unsafe extern "C" fn(*mut CUcontext, u32, CUdevice) -> i32>(b"cuCtxCreate_v2");
        create.map_or(gpu::ABSENT, |create| create(&mut std::ptr::null_mut(), 0, 0))
    };
    gpu::outcome("cuCtxCreate_v2", code)?;
    let context = cu!(popped => cuCtxPopCurrent_v2(popped))?;
    Ok(undo(move || cu!(cuCtxDestroy_v2(context))))
}

const FLOAT: CUarray_format = CUarray_format::CU_AD_FORMAT_FLOAT;
const CUBE: CUDA_ARRAY3D_DESCRIPTOR = CUDA_ARRAY3D_DESCRIPTOR {
    Width: 512,
    Height: 512,
    Depth: PIECE / MIB,
    Format: FLOAT,
    NumChannels: 1,
    Flags: 0,
};

pub fn array(_: &Gpu) -> Outcome<Undo> {
    let shape =
        CUDA_ARRAY_DESCRIPTOR { Width: 8192, Height: PIECE / 4 / 8192, Format: FLOAT, NumChannels: 1 };
    cu!(made => cuArrayCreate_v2(made, &shape)).map(|array| undo(move || cu!(cuArrayDestroy(array))))
}

/// Makes and destroys an array. The shim cannot know an array's size, so it measures the process's memory.
pub fn make_shim_measure(gpu: &Gpu) -> Outcome {
    let destroy = array(gpu)?;
    destroy()
}

fn array_3d(_: &Gpu) -> Outcome<Undo> {
    cu!(made => cuArray3DCreate_v2(made, &CUBE)).map(|array| undo(move || cu!(cuArrayDestroy(array))))
}

fn mipmap(_: &Gpu) -> Outcome<Undo> {
    cu!(made => cuMipmappedArrayCreate(made, &CUBE, 1))
        .map(|array| undo(move || cu!(cuMipmappedArrayDestroy(array))))
}

/// The graph's block outlives its launch.
fn run_graph(gpu: &Gpu, graph: CUgraphExec, block: CUdeviceptr) -> Outcome<Undo> {
    let launched = cu!(cuGraphLaunch(graph, gpu.stream)).and_then(|()| gpu.synchronize());
    cu!(cuGraphExecDestroy(graph))?;
    launched?;
    let free = freeing_on(gpu, block);
    Ok(undo(move || {
        free()?;
        cu!(cuDeviceGraphMemTrim(0))
    }))
}

fn graph_node(gpu: &Gpu) -> Outcome<Undo> {
    let mut node = CUDA_MEM_ALLOC_NODE_PARAMS {
        poolProps: pool_properties(),
        accessDescs: null(),
        accessDescCount: 0,
        bytesize: PIECE,
        dptr: 0,
    };
    let graph = cu!(made => cuGraphCreate(made, 0))?;
    cu!(made => cuGraphAddMemAllocNode(made, graph, null(), 0, &mut node))?;
    run_graph(gpu, cu!(made => cuGraphInstantiateWithFlags(made, graph, 0))?, node.dptr)
}

fn graph_capture(gpu: &Gpu) -> Outcome<Undo> {
    let mut block = 0;
    let graph = gpu.capture(|| cu!(cuMemAllocAsync(&mut block, PIECE, gpu.stream)))?;
    run_graph(gpu, graph, block)
}

pub fn ptx(body: &str) -> String {
    format!(".version 7.0\n.target sm_70\n.address_size 64\n{body}\n\0")
}

pub fn global_table(bytes: usize) -> String {
    ptx(&format!(".visible .global .align 8 .b8 table[{bytes}];"))
}

/// Loads a module, and unloads it again if `use_it` fails.
fn with_module(ptx: &str, use_it: impl FnOnce(CUmodule) -> Outcome) -> Outcome<Undo> {
    let module = cu!(made => cuModuleLoadData(made, ptx.as_ptr().cast()))?;
    let unload = undo(move || cu!(cuModuleUnload(module)));
    undo_on_failure(use_it(module), unload)
}

fn module_globals(_: &Gpu) -> Outcome<Undo> {
    with_module(&global_table(PIECE), |module| {
        cu!(cuModuleGetGlobal_v2(&mut 0, &mut 0, module, c"table".as_ptr()))
    })
}

/// Returns each thread's stack size now, and the size at which all stacks together take `PIECE` more.
fn stack_sizes() -> Outcome<(usize, usize)> {
    use CUdevice_attribute::*;
    let threads = gpu::attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
        * gpu::attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    let now = cu!(size => cuCtxGetLimit(size, CUlimit::CU_LIMIT_STACK_SIZE))?;
    Ok((now, now + (PIECE / threads as usize).next_multiple_of(16)))
}

fn set_stack(size: usize) -> Outcome {
    cu!(cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, size))
}

fn stack_limit(_: &Gpu) -> Outcome<Undo> {
    let (before, larger) = stack_sizes()?;
    set_stack(larger)?;
    Ok(undo(move || set_stack(before)))
}

/// Launches the kernel `run` of a module once, with a pointer for its result.
pub fn run_once(gpu: &Gpu, ptx: &str) -> Outcome<Undo> {
    let result = gpu::allocate(8)?;
    let module = with_module(ptx, |module| {
        let kernel = cu!(found => cuModuleGetFunction(found, module, c"run".as_ptr()))?;
        gpu::launch(kernel, 1, gpu.stream, &mut [gpu::argument(&result)])?;
        gpu.synchronize()
    });
    cu!(cuMemFree_v2(result))?;
    module
}

/// One launch of a kernel with a large local array makes the driver reserve it for every thread.
fn local_memory(gpu: &Gpu) -> Outcome<Undo> {
    let (before, larger) = stack_sizes()?;
    let unload = run_once(gpu, &ptx(&format!(include_str!("local_array.ptx"), larger)))?;
    Ok(undo(move || {
        unload()?;
        set_stack(before)
    }))
}
