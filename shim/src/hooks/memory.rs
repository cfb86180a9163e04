//! The driver's entry points, and its calls that take or give back memory.

use super::{declare::hooks, endings, joining};
use crate::compute::{self, Break};
use crate::driver::{self, cuda::*};
use crate::memory::{arrays, blocks, code, contexts, graphs, limits, pools, queries, unknown, vmm};
use crate::tenant::cards;
use core::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

hooks! {
    CUDA, NOT_FOUND, call, on;

    fn cuInit(flags: c_uint) => joining::initialize(call);

    fn cuDeviceGet(found: Ptr<CUdevice>, ordinal: c_int) => call().inspect_err(|_| cards::explain_missing(ordinal));

    // Contexts
    fn cuCtxCreate | cuCtxCreate_v2(made: Ptr<CUcontext>, flags: c_uint, device: CUdevice)
        => contexts::create(made, device, call);
    fn cuCtxCreate_v3(made: Ptr<CUcontext>, affinity: Ptr<CUexecAffinityParam>, count: c_int, flags: c_uint,
        device: CUdevice) => contexts::create(made, device, call);
    fn cuCtxCreate_v4(made: Ptr<CUcontext>, parameters: Ptr<CUctxCreateParams>, flags: c_uint, device: CUdevice)
        => contexts::create(made, device, call);
    fn cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach(context: CUcontext) => endings::destroy(context, call);
    fn cuGreenCtxDestroy(green: CUgreenCtx) => endings::destroy_green(green, call);
    fn cuDevicePrimaryCtxRetain(made: Ptr<CUcontext>, device: CUdevice) => contexts::retain_primary(made, device, call);
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2
        (device: CUdevice) => endings::drop_primary(device, call);
    fn cuCtxSetLimit(limit: CUlimit, value: usize) => limits::set(limit, value, call);
    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) => unknown::taking(call, || ());

    // Blocks, pools and handles
    fn cuDeviceTotalMem_v2(bytes: Ptr<usize>, device: CUdevice) => queries::total(bytes, device, call);
    fn cuMemGetInfo_v2(free: Ptr<usize>, total: Ptr<usize>) => queries::info(free, total, call);
    fn cuMemAlloc_v2(made: Ptr<CUdeviceptr>, bytes: usize) => blocks::plain(made, bytes, call);
    fn cuMemAllocManaged(made: Ptr<CUdeviceptr>, bytes: usize, flags: c_uint) => blocks::managed(made, bytes, call);
    fn cuMemAllocPitch_v2(made: Ptr<CUdeviceptr>, pitch: Ptr<usize>, width: usize, height: usize, element: c_uint)
        => blocks::pitched(made, pitch, width, height, call);
    fn cuMemFree_v2(address: CUdeviceptr) => blocks::free(address, call);
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: CUdeviceptr, stream: CUstream) => blocks::free(address, call);
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(made: Ptr<CUdeviceptr>, bytes: usize, stream: CUstream)
        => pools::allocate(made, bytes, None, on(stream), call);
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(made: Ptr<CUdeviceptr>, bytes: usize,
        pool: CUmemoryPool, stream: CUstream) => pools::allocate(made, bytes, Some(pool), on(stream), call);
    fn cuMemPoolCreate(made: Ptr<CUmemoryPool>, properties: Const<CUmemPoolProps>)
        => pools::note(made, properties.get(), call);
    fn cuMemGetDefaultMemPool | cuMemGetMemPool(found: Ptr<CUmemoryPool>, location: Ptr<CUmemLocation>,
        kind: CUmemAllocationType) => pools::note(found, MemoryProperties::at(location, kind), call);
    fn cuMemPoolDestroy(pool: CUmemoryPool) => pools::change_current(|| pools::destroy(pool, call));
    fn cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool) => pools::change_current(call);
    fn cuMemSetMemPool(location: Ptr<CUmemLocation>, kind: CUmemAllocationType, pool: CUmemoryPool)
        => pools::change_current(call);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize) => pools::may_shrink(call);
    fn cuCtxSynchronize() => compute::synchronize(0, || pools::may_shrink(call));
    fn cuCtxSynchronize_v2(context: CUcontext) => compute::synchronize(context, || pools::may_shrink(call));
    fn cuEventSynchronize(event: CUevent) => pools::may_shrink(call);
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: CUstream)
        => compute::interrupt(on(stream), Break::Synchronisation, || pools::may_shrink(call));
    fn cuMemCreate(made: Ptr<CUmemGenericAllocationHandle>, bytes: usize, properties: Const<CUmemAllocationProp>,
        flags: c_ulonglong) => vmm::create(made, bytes, properties, call);
    fn cuMemRelease(handle: CUmemGenericAllocationHandle) => vmm::release(handle, call);
    fn cuMemMap(address: CUdeviceptr, bytes: usize, offset: usize, handle: CUmemGenericAllocationHandle,
        flags: c_ulonglong) => vmm::map(address, bytes, handle, call);
    fn cuMemUnmap(address: CUdeviceptr, bytes: usize) => vmm::unmap(address, bytes, call);
    fn cuMemRetainAllocationHandle(found: Ptr<CUmemGenericAllocationHandle>, address: *mut c_void)
        => vmm::retain(found, address as CUdeviceptr, call);
    fn cuMemMapArrayAsync | cuMemMapArrayAsync_ptsz(list: Ptr<CUarrayMapInfo>, count: c_uint, stream: CUstream)
        => vmm::bind(call);
    fn cuMulticastAddDevice(group: CUmemGenericAllocationHandle, device: CUdevice) => vmm::bind(call);
    fn cuMemExportToShareableHandle(made: Ptr<c_void>, handle: CUmemGenericAllocationHandle,
        kind: CUmemAllocationHandleType, flags: c_ulonglong) => vmm::export(made, handle, kind, call);
    fn cuMemImportFromShareableHandle(made: Ptr<CUmemGenericAllocationHandle>, shared: *mut c_void,
        kind: CUmemAllocationHandleType) => vmm::import(made, shared as usize, kind, call);

    // Arrays
    fn cuArrayCreate_v2(made: Ptr<CUarray>, shape: Const<CUDA_ARRAY_DESCRIPTOR>) => arrays::flat(made, shape, call);
    fn cuArray3DCreate_v2(made: Ptr<CUarray>, shape: Const<CUDA_ARRAY3D_DESCRIPTOR>)
        => arrays::deep(made, shape, driver::destroy_array, call);
    fn cuMipmappedArrayCreate(made: Ptr<CUmipmappedArray>, shape: Const<CUDA_ARRAY3D_DESCRIPTOR>, levels: c_uint)
        => arrays::deep(made, shape, driver::destroy_mipmap, call);
    fn cuArrayDestroy(array: CUarray) => unknown::ending(array, call);
    fn cuMipmappedArrayDestroy(array: CUmipmappedArray) => unknown::ending(array, call);

    // Code
    fn cuModuleLoad(made: Ptr<CUmodule>, path: Const<c_char>) => code::load_module(made, call);
    fn cuModuleLoadData | cuModuleLoadFatBinary(made: Ptr<CUmodule>, image: *const c_void)
        => code::load_module(made, call);
    fn cuModuleLoadDataEx(made: Ptr<CUmodule>, image: *const c_void, count: c_uint, options: Ptr<CUjit_option>,
        values: Ptr<*mut c_void>) => code::load_module(made, call);
    fn cuLibraryLoadData(made: Ptr<CUlibrary>, image: *const c_void, jit_options: Ptr<CUjit_option>,
        jit_values: Ptr<*mut c_void>, jit_count: c_uint, options: Ptr<CUlibraryOption>, values: Ptr<*mut c_void>,
        count: c_uint) => code::load_library(made, call);
    fn cuLibraryLoadFromFile(made: Ptr<CUlibrary>, path: Const<c_char>, jit_options: Ptr<CUjit_option>,
        jit_values: Ptr<*mut c_void>, jit_count: c_uint, options: Ptr<CUlibraryOption>, values: Ptr<*mut c_void>,
        count: c_uint) => code::load_library(made, call);
    fn cuModuleUnload(module: CUmodule) => code::unload(module, call);
    fn cuLibraryUnload(library: CUlibrary) => code::unload(library, call);
    fn cuModuleGetFunction(found: Ptr<CUfunction>, module: CUmodule, name: Const<c_char>)
        => code::fetch(|| found.get(), call);
    fn cuKernelGetFunction(found: Ptr<CUfunction>, kernel: CUkernel) => code::fetch(|| found.get(), call);
    fn cuLibraryGetKernel(found: Ptr<CUkernel>, library: CUlibrary, name: Const<c_char>)
        => code::find_kernels(found, 1, library, call);
    fn cuLibraryEnumerateKernels(found: Ptr<CUkernel>, count: c_uint, library: CUlibrary)
        => code::find_kernels(found, count, library, call);
    fn cuLibraryGetModule(found: Ptr<CUmodule>, library: CUlibrary) => code::fetch(|| found.get(), call);
    fn cuFuncLoad(function: CUfunction) => unknown::taking(call, || ());
    fn cuModuleGetGlobal_v2(found: Ptr<CUdeviceptr>, bytes: Ptr<usize>, module: CUmodule, name: Const<c_char>)
        => code::fetch_global(found, bytes, module, call);
    fn cuLibraryGetGlobal | cuLibraryGetManaged
        (found: Ptr<CUdeviceptr>, bytes: Ptr<usize>, library: CUlibrary, name: Const<c_char>)
        => code::fetch_global(found, bytes, library, call);

    // Graphs
    fn cuGraphAddMemAllocNode(made: Ptr<CUgraphNode>, graph: CUgraph, after: Const<CUgraphNode>, count: usize,
        parameters: Ptr<CUDA_MEM_ALLOC_NODE_PARAMS>) => graphs::add_allocation(call);
    fn cuGraphAddNode(made: Ptr<CUgraphNode>, graph: CUgraph, after: Const<CUgraphNode>, count: usize,
        parameters: Ptr<CUgraphNodeParams>) => graphs::add_node(parameters, call);
    fn cuGraphAddNode_v2(made: Ptr<CUgraphNode>, graph: CUgraph, after: Const<CUgraphNode>,
        edges: Const<CUgraphEdgeData>, count: usize, parameters: Ptr<CUgraphNodeParams>)
        => graphs::add_node(parameters, call);
    fn cuGraphInstantiate | cuGraphInstantiate_v2(made: Ptr<CUgraphExec>, graph: CUgraph, failed: Ptr<CUgraphNode>,
        log: Ptr<c_char>, room: usize) => graphs::instantiate(made, call);
    fn cuGraphInstantiateWithFlags(made: Ptr<CUgraphExec>, graph: CUgraph, flags: c_ulonglong)
        => graphs::instantiate(made, call);
    fn cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(made: Ptr<CUgraphExec>, graph: CUgraph,
        parameters: Ptr<CUDA_GRAPH_INSTANTIATE_PARAMS>) => graphs::instantiate(made, call);
    fn cuGraphExecDestroy(graph: CUgraphExec) => unknown::ending(graph, || compute::destroy_graph(graph, call));
    fn cuGraphUpload | cuGraphUpload_ptsz(graph: CUgraphExec, stream: CUstream) => graphs::upload(on(stream), call);
    fn cuDeviceGraphMemTrim(device: CUdevice) => pools::may_shrink(call);
}
