//! Every function that the shim replaces, declared once. The export, the `dlsym` and
//! `cuGetProcAddress` routes and the test against `cuda.h` all follow from the declaration.
#![allow(non_snake_case, clippy::too_many_arguments)]

use crate::compute::{self, Work::*, copy, copy_area, launch, obstacle};
use crate::cuda::*;
use crate::library::{CUDA, Symbol};
use crate::memory::{self, blocks, pools, vmm};
use crate::route::{self, Hook};
use crate::{contexts, tenant};
use core::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

/// The stream that a null handle means in the form of this name.
const fn default_stream(name: &str) -> CUstream {
    match name.as_bytes() {
        [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'] => PER_THREAD_STREAM,
        _ => LEGACY_STREAM,
    }
}

/// In a body, `$call()` calls the driver's function with the same arguments, and `$on(stream)`
/// gives the stream that a handle means.
macro_rules! hooks {
    ($call:ident, $on:ident; $(fn $($name:ident)|+ ($($arguments:tt)*) => $body:expr;)*) => {
        $(hooks!(@each $call, $on, [$($name)+] ($($arguments)*) $body);)*
        pub static HOOKS: &[Hook] = &[$($(
            Hook { name: stringify!($name), real: &$name::REAL, address: || $name as *const () as usize },
        )+)*];
    };
    (@each $call:ident, $on:ident, [$($name:ident)+] $arguments:tt $body:expr) => {
        $(hooks!(@one $call, $on, $name $arguments $body);)+
    };
    (@one $call:ident, $on:ident, $name:ident ($($argument:ident: $type:ty),* $(,)?) $body:expr) => {
        mod $name {
            pub static REAL: super::Symbol = super::Symbol::new(&super::CUDA, concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> CUresult {
            type Function = extern "C" fn($($type),*) -> CUresult;
            let Some(address) = $name::REAL.address() else { return NOT_FOUND };
            // SAFETY: the driver's export of this name has this type, as a test holds against its header.
            let real = unsafe { core::mem::transmute::<usize, Function>(address) };
            let $call = || outcome(real($($argument),*));
            #[allow(unused_variables)]
            let $on = |stream: CUstream| if stream == 0 { const { default_stream(stringify!($name)) } } else { stream };
            $body.err().unwrap_or(SUCCESS)
        }
    };
}

hooks! {
    call, on;

    fn cuInit(flags: c_uint) => tenant::initialize(call);
    fn cuGetProcAddress(name: Const<c_char>, found: Ptr<*mut c_void>, version: c_int, flags: cuuint64_t)
        => route::procedure(found, call);
    fn cuGetProcAddress_v2(name: Const<c_char>, found: Ptr<*mut c_void>, version: c_int, flags: cuuint64_t,
        status: Ptr<CUdriverProcAddressQueryResult>) => route::procedure(found, call);

    // Contexts
    fn cuCtxCreate | cuCtxCreate_v2(made: Ptr<CUcontext>, flags: c_uint, device: CUdevice)
        => contexts::create(made, device, call);
    fn cuCtxCreate_v3(made: Ptr<CUcontext>, affinity: Ptr<CUexecAffinityParam>, count: c_int, flags: c_uint,
        device: CUdevice) => contexts::create(made, device, call);
    fn cuCtxCreate_v4(made: Ptr<CUcontext>, parameters: Ptr<CUctxCreateParams>, flags: c_uint, device: CUdevice)
        => contexts::create(made, device, call);
    fn cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach(context: CUcontext) => contexts::destroy(context, call);
    fn cuGreenCtxDestroy(green: CUgreenCtx) => contexts::destroy_green(green, call);
    fn cuDevicePrimaryCtxRetain(made: Ptr<CUcontext>, device: CUdevice) => contexts::retain_primary(made, device, call);
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2
        (device: CUdevice) => contexts::drop_primary(device, call);

    // Memory
    fn cuDeviceTotalMem_v2(bytes: Ptr<usize>, device: CUdevice) => memory::total(bytes, device, call);
    fn cuMemGetInfo_v2(free: Ptr<usize>, total: Ptr<usize>) => memory::info(free, total, call);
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
    fn cuMemPoolCreate(made: Ptr<CUmemoryPool>, properties: Const<CUmemPoolProps>) => pools::create(made, properties, call);
    fn cuMemPoolDestroy(pool: CUmemoryPool) => pools::destroy(pool, call);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize) => pools::may_shrink(call);
    fn cuCtxSynchronize() => pools::may_shrink(call);
    fn cuCtxSynchronize_v2(context: CUcontext) => pools::may_shrink(call);
    fn cuEventSynchronize(event: CUevent) => pools::may_shrink(call);
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: CUstream) => pools::may_shrink(call);
    fn cuMemCreate(made: Ptr<CUmemGenericAllocationHandle>, bytes: usize, properties: Const<CUmemAllocationProp>,
        flags: c_ulonglong) => vmm::create(made, bytes, properties, call);
    fn cuMemRelease(handle: CUmemGenericAllocationHandle) => vmm::release(handle, call);
    fn cuMemMap(address: CUdeviceptr, bytes: usize, offset: usize, handle: CUmemGenericAllocationHandle,
        flags: c_ulonglong) => vmm::map(address, bytes, handle, call);
    fn cuMemUnmap(address: CUdeviceptr, bytes: usize) => vmm::unmap(address, bytes, call);
    fn cuMemRetainAllocationHandle(found: Ptr<CUmemGenericAllocationHandle>, address: *mut c_void)
        => vmm::retain(found, address as CUdeviceptr, call);

    // Kernels and graphs
    fn cuLaunchKernel | cuLaunchKernel_ptsz(function: CUfunction, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint,
        by: c_uint, bz: c_uint, shared: c_uint, stream: CUstream, arguments: Ptr<*mut c_void>, extra: Ptr<*mut c_void>)
        => launch(on(stream), Single, call);
    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(function: CUfunction, gx: c_uint, gy: c_uint,
        gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream: CUstream, arguments: Ptr<*mut c_void>)
        => launch(on(stream), Single, call);
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(configuration: Const<CUlaunchConfig>, function: CUfunction,
        arguments: Ptr<*mut c_void>, extra: Ptr<*mut c_void>)
        => launch(on(configuration.get().map_or(0, |configuration| configuration.stream)), Single, call);
    fn cuLaunchCooperativeKernelMultiDevice(list: Ptr<CUDA_LAUNCH_PARAMS>, count: c_uint, flags: c_uint)
        => compute::launch_on_each(list, count, &call);
    fn cuLaunch(function: CUfunction) => launch(on(0), Single, call);
    fn cuLaunchGrid(function: CUfunction, width: c_int, height: c_int) => launch(on(0), Single, call);
    fn cuLaunchGridAsync(function: CUfunction, width: c_int, height: c_int, stream: CUstream)
        => launch(on(stream), Single, call);
    fn cuGraphLaunch | cuGraphLaunch_ptsz(graph: CUgraphExec, stream: CUstream) => launch(on(stream), Graph, call);

    // Fills
    fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(to: CUdeviceptr, value: c_uchar, count: usize) => launch(on(0), Single, call);
    fn cuMemsetD16_v2 | cuMemsetD16_v2_ptds(to: CUdeviceptr, value: c_ushort, count: usize) => launch(on(0), Single, call);
    fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(to: CUdeviceptr, value: c_uint, count: usize) => launch(on(0), Single, call);
    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(to: CUdeviceptr, value: c_uchar, count: usize, stream: CUstream)
        => launch(on(stream), Single, call);
    fn cuMemsetD16Async | cuMemsetD16Async_ptsz(to: CUdeviceptr, value: c_ushort, count: usize, stream: CUstream)
        => launch(on(stream), Single, call);
    fn cuMemsetD32Async | cuMemsetD32Async_ptsz(to: CUdeviceptr, value: c_uint, count: usize, stream: CUstream)
        => launch(on(stream), Single, call);
    fn cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds(to: CUdeviceptr, pitch: usize, value: c_uchar, width: usize,
        height: usize) => launch(on(0), Single, call);
    fn cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds(to: CUdeviceptr, pitch: usize, value: c_ushort, width: usize,
        height: usize) => launch(on(0), Single, call);
    fn cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds(to: CUdeviceptr, pitch: usize, value: c_uint, width: usize,
        height: usize) => launch(on(0), Single, call);
    fn cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz(to: CUdeviceptr, pitch: usize, value: c_uchar, width: usize,
        height: usize, stream: CUstream) => launch(on(stream), Single, call);
    fn cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz(to: CUdeviceptr, pitch: usize, value: c_ushort, width: usize,
        height: usize, stream: CUstream) => launch(on(stream), Single, call);
    fn cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz(to: CUdeviceptr, pitch: usize, value: c_uint, width: usize,
        height: usize, stream: CUstream) => launch(on(stream), Single, call);

    // Copies that may stay on the card
    fn cuMemcpy | cuMemcpy_ptds(to: CUdeviceptr, from: CUdeviceptr, bytes: usize) => copy([to, from], on(0), call);
    fn cuMemcpyAsync | cuMemcpyAsync_ptsz(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => copy([to, from], on(stream), call);
    fn cuMemcpyWithAttributesAsync | cuMemcpyWithAttributesAsync_ptsz(to: CUdeviceptr, from: CUdeviceptr,
        bytes: usize, attributes: Ptr<CUmemcpyAttributes>, stream: CUstream) => copy([to, from], on(stream), call);
    fn cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => launch(on(0), Single, call);
    fn cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to: CUdeviceptr, from: CUdeviceptr, bytes: usize,
        stream: CUstream) => launch(on(stream), Single, call);
    fn cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds(to: CUarray, offset: usize, from: CUdeviceptr, bytes: usize)
        => launch(on(0), Single, call);
    fn cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds(to: CUdeviceptr, from: CUarray, offset: usize, bytes: usize)
        => launch(on(0), Single, call);
    fn cuMemcpyAtoA_v2 | cuMemcpyAtoA_v2_ptds(to: CUarray, to_offset: usize, from: CUarray, from_offset: usize,
        bytes: usize) => launch(on(0), Single, call);
    fn cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds
        (area: Const<CUDA_MEMCPY2D>) => copy_area(area, on(0), call);
    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(area: Const<CUDA_MEMCPY2D>, stream: CUstream)
        => copy_area(area, on(stream), call);
    fn cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds(area: Const<CUDA_MEMCPY3D>) => copy_area(area, on(0), call);
    fn cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz(area: Const<CUDA_MEMCPY3D>, stream: CUstream)
        => copy_area(area, on(stream), call);
    fn cuMemcpyPeer | cuMemcpyPeer_ptds(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr,
        from_context: CUcontext, bytes: usize) => launch(on(0), Single, call);
    fn cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr,
        from_context: CUcontext, bytes: usize, stream: CUstream) => launch(on(stream), Single, call);
    fn cuMemcpy3DPeer | cuMemcpy3DPeer_ptds(area: Const<CUDA_MEMCPY3D_PEER>) => launch(on(0), Single, call);
    fn cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz(area: Const<CUDA_MEMCPY3D_PEER>, stream: CUstream)
        => launch(on(stream), Single, call);
    fn cuMemcpy3DWithAttributesAsync | cuMemcpy3DWithAttributesAsync_ptsz(area: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
        flags: c_ulonglong, stream: CUstream) => launch(on(stream), Single, call);
    fn cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(to: Ptr<CUdeviceptr>, from: Ptr<CUdeviceptr>, sizes: Ptr<usize>,
        count: usize, attributes: Ptr<CUmemcpyAttributes>, indices: Ptr<usize>, attribute_count: usize,
        failed: Ptr<usize>, stream: CUstream) => launch(on(stream), Graph, call);
    fn cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(to: Ptr<CUdeviceptr>, from: Ptr<CUdeviceptr>,
        sizes: Ptr<usize>, count: usize, attributes: Ptr<CUmemcpyAttributes>, indices: Ptr<usize>,
        attribute_count: usize, stream: CUstream) => launch(on(stream), Graph, call);
    fn cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(count: usize, areas: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
        failed: Ptr<usize>, flags: c_ulonglong, stream: CUstream) => launch(on(stream), Graph, call);
    fn cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(count: usize, areas: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
        flags: c_ulonglong, stream: CUstream) => launch(on(stream), Graph, call);

    // What holds up a stream without using the card
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: CUstream, function: CUhostFn, data: *mut c_void)
        => obstacle(on(stream), call);
    fn cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz(stream: CUstream, function: CUhostFn, data: *mut c_void,
        mode: c_uint) => obstacle(on(stream), call);
    fn cuStreamAddCallback | cuStreamAddCallback_ptsz(stream: CUstream, function: CUstreamCallback,
        data: *mut c_void, flags: c_uint) => obstacle(on(stream), call);
    fn cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz
        (stream: CUstream, address: CUdeviceptr, value: cuuint32_t, flags: c_uint) => obstacle(on(stream), call);
    fn cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz
        (stream: CUstream, address: CUdeviceptr, value: cuuint64_t, flags: c_uint) => obstacle(on(stream), call);
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz
        (stream: CUstream, count: c_uint, operations: Ptr<CUstreamBatchMemOpParams>, flags: c_uint)
        => obstacle(on(stream), call);
    fn cuWaitExternalSemaphoresAsync | cuWaitExternalSemaphoresAsync_ptsz(semaphores: Const<CUexternalSemaphore>,
        parameters: Const<CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS>, count: c_uint, stream: CUstream)
        => obstacle(on(stream), call);

    // Streams and capture
    fn cuStreamDestroy | cuStreamDestroy_v2(stream: CUstream) => compute::destroy_stream(stream, call);
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: CUstream) => compute::begin_capture(call);
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: CUstream, mode: CUstreamCaptureMode)
        => compute::begin_capture(call);
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(stream: CUstream, graph: CUgraph,
        after: Const<CUgraphNode>, edges: Const<CUgraphEdgeData>, count: usize, mode: CUstreamCaptureMode)
        => compute::begin_capture(call);
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: CUstream, made: Ptr<CUgraph>)
        => compute::end_capture(on(stream), call);
}
