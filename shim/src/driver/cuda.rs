//! The types of `cuda.h` under their own names, so that a test can hold our declarations against it.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub type CUresult = c_int;
const SUCCESS: CUresult = 0;
pub const OUT_OF_MEMORY: CUresult = 2;
pub const INVALID_DEVICE: CUresult = 101;
pub const INVALID_CONTEXT: CUresult = 201;
pub const OPERATING_SYSTEM: CUresult = 304;
pub const NOT_FOUND: CUresult = 500;
pub const NOT_READY: CUresult = 600;

pub type Outcome<T = ()> = Result<T, CUresult>;

pub fn outcome(code: CUresult) -> Outcome {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

macro_rules! aliases {
    ($($type:ty: $($name:ident)+;)*) => { $($(pub type $name = $type;)+)* };
}

aliases! {
    // Opaque pointers, which the shim only compares and hands back.
    usize: CUarray CUcontext CUevent CUfunction CUgraph CUgraphExec CUgraphNode CUgreenCtx CUhostFn CUmemoryPool
        CUkernel CUlibrary CUmipmappedArray CUmodule CUstream CUstreamCallback;
    c_int: CUdevice;
    u32: cuuint32_t;
    u64: CUdeviceptr CUmemGenericAllocationHandle cuuint64_t;
    c_uint: CUdriverProcAddressQueryResult CUmemPool_attribute CUpointer_attribute CUstreamCaptureMode
        CUstreamCaptureStatus CUdevice_attribute CUfunction_attribute CUgraphMem_attribute CUjit_option
        CUlibraryOption CUlimit CUmemAllocationHandleType CUmemAllocationType;
    // Only the first field is declared, which says what kind of node the parameters are for.
    c_uint: CUgraphNodeParams;
    [u8; 16]: CUuuid;
    c_void: CUDA_MEMCPY3D_BATCH_OP CUctxCreateParams CUexecAffinityParam CUexternalSemaphore
        CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS CUgraphEdgeData CUmemcpyAttributes CUstreamBatchMemOpParams
        CUarrayMapInfo CUDA_GRAPH_INSTANTIATE_PARAMS CUDA_MEM_ALLOC_NODE_PARAMS;
    c_void: CUcheckpointCheckpointArgs CUcheckpointRestoreArgs CUcheckpointUnlockArgs;
    // A time limit in milliseconds, and then reserved words.
    [c_uint; 16]: CUcheckpointLockArgs;
    ArrayShape<2>: CUDA_ARRAY_DESCRIPTOR;
    MemoryProperties: CUmemAllocationProp CUmemPoolProps;
}

pub const MANAGED: CUmemAllocationType = 2;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const LEGACY_STREAM: CUstream = 1;
pub const PER_THREAD_STREAM: CUstream = 2;

/// How `CUmemAllocationProp` and `CUmemPoolProps` both begin.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemoryProperties {
    pub kind: c_uint,
    pub handle_kinds: c_uint,
    pub location_kind: c_uint,
    pub location_id: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUmemLocation {
    pub kind: c_uint,
    pub id: c_int,
}

impl MemoryProperties {
    pub fn at(location: Ptr<CUmemLocation>, kind: CUmemAllocationType) -> Option<Self> {
        location.get().map(|location| Self {
            kind,
            handle_kinds: 0,
            location_kind: location.kind,
            location_id: location.id,
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUlaunchConfig {
    pub sizes: [c_uint; 7],
    pub stream: CUstream,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUDA_LAUNCH_PARAMS {
    pub function: CUfunction,
    pub sizes: [c_uint; 7],
    pub stream: CUstream,
    pub arguments: Ptr<*mut c_void>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ArrayShape<const SIDES: usize> {
    pub extent: [usize; SIDES],
    pub format: c_uint,
    pub channels: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUDA_ARRAY3D_DESCRIPTOR {
    pub shape: ArrayShape<3>,
    pub flags: c_uint,
}

/// The source or the destination of a 2D or 3D copy.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopySide<const BEFORE: usize, const AFTER: usize> {
    pub origin: [usize; BEFORE],
    pub memory_kind: c_uint,
    pub host: usize,
    pub device: CUdeviceptr,
    pub rest: [usize; AFTER],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopyArea<const BEFORE: usize, const AFTER: usize, const SIDES: usize> {
    pub ends: [CopySide<BEFORE, AFTER>; 2],
    pub extent: [usize; SIDES],
}

pub type CUDA_MEMCPY2D = CopyArea<2, 2, 2>;
pub type CUDA_MEMCPY3D = CopyArea<4, 4, 3>;
/// This has contexts where `CUDA_MEMCPY3D` has reserved fields.
pub type CUDA_MEMCPY3D_PEER = CUDA_MEMCPY3D;

/// A pointer argument of a hook. Only the C caller makes one, and promises that it is null or valid.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

/// Like `Ptr`, where the header says `const`.
pub type Const<T> = Ptr<T>;

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    /// Retypes an argument whose type the call's other arguments, or the driver's version, decide.
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }
}

impl Ptr<c_char> {
    /// Reads an argument that is a C string.
    pub fn text(&self) -> Option<&CStr> {
        // SAFETY: the caller's promise.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

impl Ptr<*mut c_void> {
    /// Reads one of a kernel's arguments. The driver must have said that it has the size of `T`.
    #[inline]
    pub fn argument<T: Copy>(self, index: usize) -> Option<T> {
        Ptr(self.offset(index).get()?.cast()).get()
    }
}

impl<T: Copy> Ptr<T> {
    pub const NULL: Self = Self(core::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// An element of an array that the call's other arguments say is long enough.
    pub fn offset(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    pub fn get(self) -> Option<T> {
        // SAFETY: the caller's promise.
        (!self.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    pub fn set(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller's promise.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}
