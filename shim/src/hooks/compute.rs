//! The driver's calls that put work on a card, or change how it can be timed.

use super::declare::hooks;
use crate::compute::{
    self, Break, Kernel, Shape, Work, copy, copy_area, copy_batch, interrupt, launch, transfer,
};
use crate::driver::cuda::*;
use crate::memory::{code, graphs};
use core::ffi::{c_float, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

#[inline(always)]
fn needs_nothing(function: CUfunction) -> bool {
    compute::is_unlimited() && code::is_surely_known(function)
}

fn kernel(
    function: CUfunction,
    sizes: [c_uint; 7],
    arguments: Ptr<*mut c_void>,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    let work = Work::Kernel(Kernel { function, sizes, arguments });
    // A first launch's memory is measured outside its marks, or the measurement would hide the kernel's time.
    code::launch(function, stream, || launch(stream, work, &call))
}

/// Handles the launches of CUDA 3, whose arguments were set by earlier calls.
fn old_kernel(
    function: CUfunction,
    [width, height]: [c_int; 2],
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    kernel(function, [width as c_uint, height as c_uint, 1, 1, 1, 1, 0], Ptr::NULL, stream, call)
}

fn dependency(stream: CUstream, call: impl FnOnce() -> Outcome) -> Outcome {
    interrupt(stream, Break::Dependency, call)
}

hooks! {
    CUDA, NOT_FOUND, call, on;

    // Kernels and graphs
    fn cuLaunchKernel | cuLaunchKernel_ptsz(function: CUfunction, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint,
        by: c_uint, bz: c_uint, shared: c_uint, stream: CUstream, arguments: Ptr<*mut c_void>, extra: Ptr<*mut c_void>)
        => kernel(function, [gx, gy, gz, bx, by, bz, shared], arguments, on(stream), call),
        unless needs_nothing(function);
    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(function: CUfunction, gx: c_uint, gy: c_uint,
        gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream: CUstream, arguments: Ptr<*mut c_void>)
        => kernel(function, [gx, gy, gz, bx, by, bz, shared], arguments, on(stream), call),
        unless needs_nothing(function);
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(configuration: Const<CUlaunchConfig>, function: CUfunction,
        arguments: Ptr<*mut c_void>, extra: Ptr<*mut c_void>)
        => configuration.get().map_or_else(call, |given| kernel(function, given.sizes, arguments, on(given.stream), call)),
        unless needs_nothing(function);
    fn cuLaunchCooperativeKernelMultiDevice(list: Ptr<CUDA_LAUNCH_PARAMS>, count: c_uint, flags: c_uint)
        => compute::launch_on_each(list, count, &call);
    fn cuLaunch(function: CUfunction) => old_kernel(function, [1, 1], on(0), call),
        unless needs_nothing(function);
    fn cuLaunchGrid(function: CUfunction, width: c_int, height: c_int)
        => old_kernel(function, [width, height], on(0), call),
        unless needs_nothing(function);
    fn cuLaunchGridAsync(function: CUfunction, width: c_int, height: c_int, stream: CUstream)
        => old_kernel(function, [width, height], on(stream), call),
        unless needs_nothing(function);
    fn cuGraphLaunch | cuGraphLaunch_ptsz(graph: CUgraphExec, stream: CUstream)
        => launch(on(stream), Work::Other(Shape::of(graph)), || graphs::launch(graph, on(stream), call));

    // Fills
    fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(to: CUdeviceptr, value: c_uchar, count: usize)
        => launch(on(0), transfer(count), call);
    fn cuMemsetD16_v2 | cuMemsetD16_v2_ptds(to: CUdeviceptr, value: c_ushort, count: usize)
        => launch(on(0), transfer(count), call);
    fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(to: CUdeviceptr, value: c_uint, count: usize)
        => launch(on(0), transfer(count), call);
    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(to: CUdeviceptr, value: c_uchar, count: usize, stream: CUstream)
        => launch(on(stream), transfer(count), call);
    fn cuMemsetD16Async | cuMemsetD16Async_ptsz(to: CUdeviceptr, value: c_ushort, count: usize, stream: CUstream)
        => launch(on(stream), transfer(count), call);
    fn cuMemsetD32Async | cuMemsetD32Async_ptsz(to: CUdeviceptr, value: c_uint, count: usize, stream: CUstream)
        => launch(on(stream), transfer(count), call);
    fn cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds(to: CUdeviceptr, pitch: usize, value: c_uchar, width: usize,
        height: usize) => launch(on(0), transfer(width.saturating_mul(height)), call);
    fn cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds(to: CUdeviceptr, pitch: usize, value: c_ushort, width: usize,
        height: usize) => launch(on(0), transfer(width.saturating_mul(height)), call);
    fn cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds(to: CUdeviceptr, pitch: usize, value: c_uint, width: usize,
        height: usize) => launch(on(0), transfer(width.saturating_mul(height)), call);
    fn cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz(to: CUdeviceptr, pitch: usize, value: c_uchar, width: usize,
        height: usize, stream: CUstream) => launch(on(stream), transfer(width.saturating_mul(height)), call);
    fn cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz(to: CUdeviceptr, pitch: usize, value: c_ushort, width: usize,
        height: usize, stream: CUstream) => launch(on(stream), transfer(width.saturating_mul(height)), call);
    fn cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz(to: CUdeviceptr, pitch: usize, value: c_uint, width: usize,
        height: usize, stream: CUstream) => launch(on(stream), transfer(width.saturating_mul(height)), call);

    // Copies that may stay on the card
    fn cuMemcpy | cuMemcpy_ptds(to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => copy([to, from], bytes, on(0), call);
    fn cuMemcpyAsync | cuMemcpyAsync_ptsz(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => copy([to, from], bytes, on(stream), call);
    fn cuMemcpyWithAttributesAsync | cuMemcpyWithAttributesAsync_ptsz(to: CUdeviceptr, from: CUdeviceptr,
        bytes: usize, attributes: Ptr<CUmemcpyAttributes>, stream: CUstream)
        => copy([to, from], bytes, on(stream), call);
    fn cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => launch(on(0), transfer(bytes), call);
    fn cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to: CUdeviceptr, from: CUdeviceptr, bytes: usize,
        stream: CUstream) => launch(on(stream), transfer(bytes), call);
    fn cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds(to: CUarray, offset: usize, from: CUdeviceptr, bytes: usize)
        => launch(on(0), transfer(bytes), call);
    fn cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds(to: CUdeviceptr, from: CUarray, offset: usize, bytes: usize)
        => launch(on(0), transfer(bytes), call);
    fn cuMemcpyAtoA_v2 | cuMemcpyAtoA_v2_ptds(to: CUarray, to_offset: usize, from: CUarray, from_offset: usize,
        bytes: usize) => launch(on(0), transfer(bytes), call);
    fn cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds
        (area: Const<CUDA_MEMCPY2D>) => copy_area(area, on(0), call);
    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(area: Const<CUDA_MEMCPY2D>, stream: CUstream)
        => copy_area(area, on(stream), call);
    fn cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds(area: Const<CUDA_MEMCPY3D>) => copy_area(area, on(0), call);
    fn cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz(area: Const<CUDA_MEMCPY3D>, stream: CUstream)
        => copy_area(area, on(stream), call);
    fn cuMemcpyPeer | cuMemcpyPeer_ptds(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr,
        from_context: CUcontext, bytes: usize) => launch(on(0), transfer(bytes), call);
    fn cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr,
        from_context: CUcontext, bytes: usize, stream: CUstream) => launch(on(stream), transfer(bytes), call);
    fn cuMemcpy3DPeer | cuMemcpy3DPeer_ptds(area: Const<CUDA_MEMCPY3D_PEER>) => copy_area(area, on(0), call);
    fn cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz(area: Const<CUDA_MEMCPY3D_PEER>, stream: CUstream)
        => copy_area(area, on(stream), call);
    fn cuMemcpy3DWithAttributesAsync | cuMemcpy3DWithAttributesAsync_ptsz(area: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
        flags: c_ulonglong, stream: CUstream) => launch(on(stream), transfer(0), call);
    fn cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(to: Ptr<CUdeviceptr>, from: Ptr<CUdeviceptr>, sizes: Ptr<usize>,
        count: usize, attributes: Ptr<CUmemcpyAttributes>, indices: Ptr<usize>, attribute_count: usize,
        failed: Ptr<usize>, stream: CUstream) => copy_batch([to, from], sizes, count, on(stream), call);
    fn cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(to: Ptr<CUdeviceptr>, from: Ptr<CUdeviceptr>,
        sizes: Ptr<usize>, count: usize, attributes: Ptr<CUmemcpyAttributes>, indices: Ptr<usize>,
        attribute_count: usize, stream: CUstream) => copy_batch([to, from], sizes, count, on(stream), call);
    fn cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(count: usize, areas: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
        failed: Ptr<usize>, flags: c_ulonglong, stream: CUstream) => launch(on(stream), transfer(count), call);
    fn cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(count: usize, areas: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
        flags: c_ulonglong, stream: CUstream) => launch(on(stream), transfer(count), call);

    // Calls that hold up a stream without using the card
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: CUstream, event: CUevent, flags: c_uint)
        => dependency(on(stream), call);
    fn cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(to: CUdeviceptr, from: *const c_void, bytes: usize,
        stream: CUstream) => dependency(on(stream), call);
    fn cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to: *mut c_void, from: CUdeviceptr, bytes: usize,
        stream: CUstream) => dependency(on(stream), call);
    fn cuMemcpyHtoAAsync_v2 | cuMemcpyHtoAAsync_v2_ptsz(to: CUarray, offset: usize, from: *const c_void, bytes: usize,
        stream: CUstream) => dependency(on(stream), call);
    fn cuMemcpyAtoHAsync_v2 | cuMemcpyAtoHAsync_v2_ptsz(to: *mut c_void, from: CUarray, offset: usize, bytes: usize,
        stream: CUstream) => dependency(on(stream), call);
    fn cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz(address: CUdeviceptr, bytes: usize, to: CUdevice, stream: CUstream)
        => dependency(on(stream), call);
    fn cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz(address: CUdeviceptr, bytes: usize, to: CUmemLocation,
        flags: c_uint, stream: CUstream) => dependency(on(stream), call);
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: CUstream, function: CUhostFn, data: *mut c_void)
        => dependency(on(stream), call);
    fn cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz(stream: CUstream, function: CUhostFn, data: *mut c_void,
        mode: c_uint) => dependency(on(stream), call);
    fn cuStreamAddCallback | cuStreamAddCallback_ptsz(stream: CUstream, function: CUstreamCallback,
        data: *mut c_void, flags: c_uint) => dependency(on(stream), call);
    fn cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz
        (stream: CUstream, address: CUdeviceptr, value: cuuint32_t, flags: c_uint) => dependency(on(stream), call);
    fn cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz
        (stream: CUstream, address: CUdeviceptr, value: cuuint64_t, flags: c_uint) => dependency(on(stream), call);
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz
        (stream: CUstream, count: c_uint, operations: Ptr<CUstreamBatchMemOpParams>, flags: c_uint)
        => dependency(on(stream), call);
    fn cuWaitExternalSemaphoresAsync | cuWaitExternalSemaphoresAsync_ptsz(semaphores: Const<CUexternalSemaphore>,
        parameters: Const<CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS>, count: c_uint, stream: CUstream)
        => dependency(on(stream), call);

    // Calls that end a run of launches. The synchronisations are among the hooks for memory.
    fn cuEventRecord | cuEventRecord_ptsz(event: CUevent, stream: CUstream)
        => compute::record_event(event, on(stream), call);
    fn cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event: CUevent, stream: CUstream, flags: c_uint)
        => compute::record_event(event, on(stream), call);
    fn cuStreamQuery | cuStreamQuery_ptsz(stream: CUstream) => interrupt(on(stream), Break::Event, call);
    fn cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to: CUdeviceptr, from: *const c_void, bytes: usize)
        => interrupt(on(0), Break::Synchronisation, call);
    fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: *mut c_void, from: CUdeviceptr, bytes: usize)
        => interrupt(on(0), Break::Synchronisation, call);

    // The program's own timings
    fn cuEventCreate(made: Ptr<CUevent>, flags: c_uint) => compute::create_event(made, flags, call);
    fn cuEventDestroy | cuEventDestroy_v2(event: CUevent) => compute::destroy_event(event, call);
    fn cuEventElapsedTime | cuEventElapsedTime_v2(milliseconds: *mut c_float, start: CUevent, end: CUevent)
        => compute::read_elapsed(call);

    // Streams and capture
    fn cuStreamCreate(made: Ptr<CUstream>, flags: c_uint) => compute::create_stream(call);
    fn cuStreamCreateWithPriority(made: Ptr<CUstream>, flags: c_uint, priority: c_int) => compute::create_stream(call);
    fn cuGreenCtxStreamCreate(made: Ptr<CUstream>, context: CUgreenCtx, flags: c_uint, priority: c_int)
        => compute::create_stream(call);
    fn cuStreamDestroy | cuStreamDestroy_v2(stream: CUstream) => compute::destroy_stream(stream, call);
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: CUstream) => compute::begin_capture(on(stream), call);
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: CUstream, mode: CUstreamCaptureMode)
        => compute::begin_capture(on(stream), call);
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(stream: CUstream, graph: CUgraph,
        after: Const<CUgraphNode>, edges: Const<CUgraphEdgeData>, count: usize, mode: CUstreamCaptureMode)
        => compute::begin_capture(on(stream), call);
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: CUstream, made: Ptr<CUgraph>)
        => compute::end_capture(on(stream), call);
}
