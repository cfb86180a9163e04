//! The driver's calls, with their results as values.

use super::captures;
use super::cuda::*;
use super::libraries::{CUDA, ask, imports};
use crate::sys;
use core::ffi::{c_float, c_int, c_uint, c_void};
use core::ptr::null_mut;

imports! {
    CUDA, NOT_FOUND;
    fn cuArrayDestroy(array: CUarray);
    fn cuCheckpointProcessCheckpoint(pid: c_int, arguments: *mut CUcheckpointCheckpointArgs);
    fn cuCheckpointProcessLock(pid: c_int, arguments: *mut CUcheckpointLockArgs);
    fn cuCheckpointProcessRestore(pid: c_int, arguments: *mut CUcheckpointRestoreArgs);
    fn cuCheckpointProcessUnlock(pid: c_int, arguments: *mut CUcheckpointUnlockArgs);
    fn cuCtxDestroy_v2(context: CUcontext);
    fn cuCtxFromGreenCtx(context: *mut CUcontext, green: CUgreenCtx);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxGetLimit(value: *mut usize, limit: CUlimit);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuCtxSetLimit(limit: CUlimit, value: usize);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    fn cuDeviceGetGraphMemAttribute(device: CUdevice, attribute: CUgraphMem_attribute, value: *mut c_void);
    fn cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    fn cuDeviceGetUuid(uuid: *mut CUuuid, device: CUdevice);
    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    fn cuDeviceGraphMemTrim(device: CUdevice);
    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventElapsedTime(milliseconds: *mut c_float, start: CUevent, end: CUevent);
    fn cuEventQuery(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuGraphExecDestroy(graph: CUgraphExec);
    fn cuGraphUpload(graph: CUgraphExec, stream: CUstream);
    fn cuLibraryUnload(library: CUlibrary);
    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    fn cuMemFree_v2(address: CUdeviceptr);
    fn cuMemGetAllocationPropertiesFromHandle(found: *mut CUmemAllocationProp, handle: CUmemGenericAllocationHandle);
    fn cuMemPoolDestroy(pool: CUmemoryPool);
    fn cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: CUmemPool_attribute, value: *mut c_void);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
    fn cuMipmappedArrayDestroy(array: CUmipmappedArray);
    fn cuModuleUnload(module: CUmodule);
    fn cuPointerGetAttributes(count: c_uint, attributes: *mut CUpointer_attribute, values: *mut *mut c_void,
        address: CUdeviceptr);
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    fn cuStreamGetCtx_v2(stream: CUstream, context: *mut CUcontext, green: *mut CUgreenCtx);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
}

macro_rules! tell {
    ($call:expr) => {
        // SAFETY: a handle is the program's argument to the call in progress, or one that the shim
        // drops from its books before the driver destroys it.
        unsafe { $call }
    };
}

pub fn device_count() -> Outcome<c_int> {
    ask!(count => cuDeviceGetCount(count))
}

/// Only the second version, from CUDA 11.4, tells a MIG instance from its card.
pub fn device_uuid(device: CUdevice) -> Outcome<CUuuid> {
    ask!(uuid => cuDeviceGetUuid_v2(uuid, device)).or_else(|_| ask!(uuid => cuDeviceGetUuid(uuid, device)))
}

#[inline]
pub fn current_context() -> Outcome<CUcontext> {
    ask!(context => cuCtxGetCurrent(context))
        .and_then(|context| (context != 0).then_some(context).ok_or(INVALID_CONTEXT))
}

/// For a green context's stream, this gives the primary context, which any thread may make current. Some drivers
/// refuse such a stream in the older call, so the newer is tried first.
pub fn context_of(stream: CUstream) -> Outcome<CUcontext> {
    ask!(context => cuStreamGetCtx_v2(stream, context, &mut 0)).or_else(|_| match stream {
        ..=PER_THREAD_STREAM => current_context(),
        _ => ask!(context => cuStreamGetCtx(stream, context)),
    })
}

pub fn context_from_green(green: CUgreenCtx) -> Outcome<CUcontext> {
    ask!(context => cuCtxFromGreenCtx(context, green))
}

pub fn set_context(context: CUcontext) -> Outcome {
    tell!(cuCtxSetCurrent(context))
}

/// Runs `action` with `context` current, and leaves the thread as it was.
pub fn within<T>(context: CUcontext, action: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let before = current_context().unwrap_or(0);
    if before == context {
        return action();
    }
    set_context(context)?;
    let result = action();
    set_context(before).and(result)
}

pub fn device_of(context: CUcontext) -> Outcome<CUdevice> {
    within(context, || ask!(device => cuCtxGetDevice(device)))
}

pub fn destroy_context(context: CUcontext) -> Outcome {
    tell!(cuCtxDestroy_v2(context))
}

pub fn primary_is_active(device: CUdevice) -> bool {
    ask!(active => cuDevicePrimaryCtxGetState(device, &mut 0, active)).is_ok_and(|active| active != 0)
}

pub fn release_primary(device: CUdevice) -> Outcome {
    tell!(cuDevicePrimaryCtxRelease_v2(device))
}

/// While this guard lives, the thread's queries cannot break a capture in progress.
pub struct Relaxed(CUstreamCaptureMode);

impl Relaxed {
    pub fn enter() -> Self {
        const RELAXED: CUstreamCaptureMode = 2;
        let mut mode = RELAXED;
        exchange_capture_mode(&mut mode);
        Self(mode)
    }
}

fn exchange_capture_mode(mode: &mut CUstreamCaptureMode) {
    // The shim's queries must go ahead even where the driver cannot change the mode.
    let _ = tell!(cuThreadExchangeStreamCaptureMode(mode));
}

/// Enters relaxed mode only while there is a capture to break, which spares a frequent query two calls.
fn beside_captures() -> Option<Relaxed> {
    if captures::any() { Some(Relaxed::enter()) } else { None }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        exchange_capture_mode(&mut self.0);
    }
}

/// An error counts as a capture: the driver gives one for the legacy stream beside a captured one.
#[inline]
pub fn is_captured(stream: CUstream) -> bool {
    captures::any() && ask!(status => cuStreamIsCapturing(stream, status)) != Ok(0)
}

/// Returns whether the stream has run out. Pools give memory back only at a synchronisation.
pub fn synchronize_if_done(stream: CUstream) -> bool {
    tell!(cuStreamQuery(stream)).and_then(|()| tell!(cuStreamSynchronize(stream))) != Err(NOT_READY)
}

pub fn create_event(is_timed: bool) -> Outcome<CUevent> {
    ask!(event => cuEventCreate(event, if is_timed { 0 } else { EVENT_DISABLE_TIMING }))
}

pub fn destroy_event(event: CUevent) -> Outcome {
    tell!(cuEventDestroy_v2(event))
}

/// Returns the nanoseconds between two events, which are negative if `end` was reached first.
pub fn elapsed(start: CUevent, end: CUevent) -> Outcome<i64> {
    ask!(milliseconds => cuEventElapsedTime(milliseconds, start, end))
        .map(|time| (f64::from(time) * 1e6) as i64)
}

pub fn record(event: CUevent, stream: CUstream) -> Outcome {
    tell!(cuEventRecord(event, stream))
}

/// An error counts as reached: a context that has failed runs nothing more.
pub fn is_reached(event: CUevent) -> bool {
    tell!(cuEventQuery(event)) != Err(NOT_READY)
}

/// This uses the call for several attributes, which CUDA documents to succeed for the host's ordinary memory too.
pub fn is_on_card(address: CUdeviceptr) -> bool {
    const MEMORY_TYPE: CUpointer_attribute = 2;
    const HOST: c_uint = 1;
    let mut attribute = MEMORY_TYPE;
    let kind =
        ask!(kind => cuPointerGetAttributes(1, &mut attribute, &mut <*mut c_uint>::cast(kind), address));
    kind.is_ok_and(|kind| kind > HOST)
}

pub fn free(address: CUdeviceptr) -> Outcome {
    tell!(cuMemFree_v2(address))
}

pub fn free_async(address: CUdeviceptr, stream: CUstream) -> Outcome {
    tell!(cuMemFreeAsync(address, stream))
}

pub fn current_pool(device: CUdevice) -> Outcome<CUmemoryPool> {
    ask!(pool => cuDeviceGetMemPool(pool, device))
}

pub fn default_pool(device: CUdevice) -> Outcome<CUmemoryPool> {
    ask!(pool => cuDeviceGetDefaultMemPool(pool, device))
}

pub fn pool_reserved(pool: CUmemoryPool) -> Outcome<u64> {
    const RESERVED_NOW: CUmemPool_attribute = 5;
    let _relaxed = beside_captures();
    ask!(bytes => cuMemPoolGetAttribute(pool, RESERVED_NOW, <*mut u64>::cast(bytes)))
}

pub fn pool_used(pool: CUmemoryPool) -> Outcome<u64> {
    const USED_NOW: CUmemPool_attribute = 7;
    let _relaxed = beside_captures();
    ask!(bytes => cuMemPoolGetAttribute(pool, USED_NOW, <*mut u64>::cast(bytes)))
}

pub fn trim_pool(pool: CUmemoryPool) -> Outcome {
    tell!(cuMemPoolTrimTo(pool, 0))
}

pub fn destroy_pool(pool: CUmemoryPool) -> Outcome {
    tell!(cuMemPoolDestroy(pool))
}

/// Returns the card to its default pool if `pool` is its current one, as destroying `pool` would.
pub fn stop_using_pool(device: CUdevice, pool: CUmemoryPool) -> Outcome {
    if current_pool(device)? != pool {
        return Ok(());
    }
    let default = default_pool(device)?;
    tell!(cuDeviceSetMemPool(device, default))
}

pub fn handle_properties(handle: CUmemGenericAllocationHandle) -> Outcome<MemoryProperties> {
    // The whole structure is twice the size of the part that we declare.
    type Room = [MemoryProperties; 2];
    let [properties, _] =
        ask!(found => cuMemGetAllocationPropertiesFromHandle(<*mut Room>::cast(found), handle))?;
    Ok(properties)
}

pub fn destroy_array(array: CUarray) -> Outcome {
    tell!(cuArrayDestroy(array))
}

pub fn destroy_mipmap(array: CUmipmappedArray) -> Outcome {
    tell!(cuMipmappedArrayDestroy(array))
}

pub fn unload_module(module: CUmodule) -> Outcome {
    tell!(cuModuleUnload(module))
}

pub fn unload_library(library: CUlibrary) -> Outcome {
    tell!(cuLibraryUnload(library))
}

pub fn limit(limit: CUlimit) -> Outcome<u64> {
    ask!(value => cuCtxGetLimit(value, limit)).map(|value| value as u64)
}

pub fn set_limit(limit: CUlimit, value: u64) -> Outcome {
    tell!(cuCtxSetLimit(limit, value as usize))
}

/// Returns how many threads the card can hold at once.
pub fn most_threads(device: CUdevice) -> u64 {
    const MULTIPROCESSORS: CUdevice_attribute = 16;
    const THREADS_PER_MULTIPROCESSOR: CUdevice_attribute = 39;
    let attribute =
        |which| ask!(value => cuDeviceGetAttribute(value, which, device)).unwrap_or(0).max(0) as u64;
    attribute(MULTIPROCESSORS) * attribute(THREADS_PER_MULTIPROCESSOR)
}

pub fn graph_reserve(device: CUdevice) -> Outcome<u64> {
    const RESERVED_NOW: CUgraphMem_attribute = 2;
    let _relaxed = beside_captures();
    ask!(bytes => cuDeviceGetGraphMemAttribute(device, RESERVED_NOW, <*mut u64>::cast(bytes)))
}

pub fn trim_graphs(device: CUdevice) -> Outcome {
    tell!(cuDeviceGraphMemTrim(device))
}

pub fn upload_graph(graph: CUgraphExec, stream: CUstream) -> Outcome {
    tell!(cuGraphUpload(graph, stream))
}

pub fn destroy_graph(graph: CUgraphExec) -> Outcome {
    tell!(cuGraphExecDestroy(graph))
}

/// Waits for the work on the card. From then on, the process's other calls block.
pub fn lock_process(within_millis: c_uint) -> Outcome {
    #[repr(align(8))]
    struct Aligned(CUcheckpointLockArgs);
    let mut arguments = Aligned([0; _]);
    arguments.0[0] = within_millis;
    tell!(cuCheckpointProcessLock(sys::pid() as c_int, &mut arguments.0))
}

pub fn checkpoint_process() -> Outcome {
    tell!(cuCheckpointProcessCheckpoint(sys::pid() as c_int, null_mut()))
}

pub fn restore_process() -> Outcome {
    tell!(cuCheckpointProcessRestore(sys::pid() as c_int, null_mut()))
}

pub fn unlock_process() -> Outcome {
    tell!(cuCheckpointProcessUnlock(sys::pid() as c_int, null_mut()))
}
