//! A thin layer over cudarc's raw bindings: these programs choose each driver call themselves.

use anyhow::{Result, ensure};
use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::AtomicU64;

pub use cudarc::driver::sys;
use sys::{CUcontext, CUdevice_attribute, CUdeviceptr, CUfunction, CUgraphExec, CUmodule, CUstream};

pub const MIB: usize = 1 << 20;
pub const OUT_OF_MEMORY: i32 = 2;
/// This code stands for a call that the driver lacks. It is not one of the driver's own.
pub const ABSENT: i32 = -1;
pub const THREADS_PER_BLOCK: u32 = 256;
const KERNELS: &str = concat!(include_str!("kernels.ptx"), "\0");

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{call} {}", if *code == ABSENT { "is not in this driver".into() } else { format!("gave CUDA error {code}") })]
pub struct Failure {
    pub call: &'static str,
    pub code: i32,
}

pub type Outcome<T = ()> = Result<T, Failure>;

pub fn outcome(call: &'static str, code: i32) -> Outcome {
    if code == 0 { Ok(()) } else { Err(Failure { call, code }) }
}

/// Older drivers lack some calls, and cudarc would panic.
pub fn driver_has(name: &str) -> bool {
    // SAFETY: the symbol is only looked up.
    unsafe { sys::culib().get::<*const c_void>(name.as_bytes()).is_ok() }
}

/// A call that fails only because the driver is too old gives None.
pub fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(|failure: &Failure| failure.code == ABSENT) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Calls the driver. In `cu!(out => cuThing(out))`, `out` points to the result.
#[macro_export]
macro_rules! cu {
    ($out:ident => $name:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::MaybeUninit::uninit();
        let $out = value.as_mut_ptr();
        // SAFETY: the driver has filled in the result when it reports success.
        $crate::cu!($name($($argument),*)).map(|()| unsafe { value.assume_init() })
    }};
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static IS_THERE: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        #[allow(clippy::macro_metavars_in_unsafe)]
        let code = match IS_THERE.get_or_init(|| $crate::gpu::driver_has(stringify!($name))) {
            // SAFETY: callers pass pointers to live values, and handles that the driver gave them.
            true => (unsafe { $crate::gpu::sys::$name($($argument),*) }) as i32,
            false => $crate::gpu::ABSENT,
        };
        $crate::gpu::outcome(stringify!($name), code)
    }};
}

/// The primary context of the first card, with our kernels and a stream.
pub struct Gpu {
    pub context: CUcontext,
    pub stream: CUstream,
    module: CUmodule,
    pub burn: CUfunction,
    /// Enough blocks to fill the card twice.
    pub blocks: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Gpu {}

/// A count of `burn` rounds that the card keeps up to date in host memory.
#[derive(Clone, Copy)]
pub struct Tally {
    total: CUdeviceptr,
    mirror: CUdeviceptr,
    pub seen: &'static AtomicU64,
}

/// The arguments of one `burn`.
pub struct Burn(u32, CUdeviceptr, CUdeviceptr);

impl Burn {
    /// The kernel runs for about `micros` on an H100.
    pub fn new(micros: u32, tally: Option<Tally>) -> Self {
        let (total, mirror) = tally.map_or((0, 0), |tally| (tally.total, tally.mirror));
        Self(Self::rounds(micros), total, mirror)
    }

    pub fn rounds(micros: u32) -> u32 {
        (micros * 15).max(1)
    }

    pub fn arguments(&self) -> [*mut c_void; 3] {
        [argument(&self.0), argument(&self.1), argument(&self.2)]
    }
}

pub fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

pub fn attribute(which: CUdevice_attribute) -> Outcome<u32> {
    cu!(value => cuDeviceGetAttribute(value, which, 0)).map(|value| value as u32)
}

pub fn new_stream() -> Outcome<CUstream> {
    cu!(stream => cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
}

pub fn allocate(bytes: usize) -> Outcome<CUdeviceptr> {
    cu!(address => cuMemAlloc_v2(address, bytes))
}

/// Returns the free and the total memory.
pub fn memory_info() -> Outcome<(usize, usize)> {
    let mut total = 0;
    let free = cu!(free => cuMemGetInfo_v2(free, &mut total))?;
    Ok((free, total))
}

pub fn read<T: Copy>(address: CUdeviceptr) -> Outcome<T> {
    cu!(value => cuMemcpyDtoH_v2(<*mut T>::cast(value), address, size_of::<T>()))
}

#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "they are the driver's handles")]
pub fn launch(function: CUfunction, blocks: u32, stream: CUstream, arguments: &mut [*mut c_void]) -> Outcome {
    cu!(cuLaunchKernel(
        function,
        blocks,
        1,
        1,
        THREADS_PER_BLOCK,
        1,
        1,
        0,
        stream,
        arguments.as_mut_ptr(),
        null_mut()
    ))
}

/// Uses the first version of `cuEventElapsedTime`, which every driver has, and the shim uses.
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "they are the driver's handles")]
pub fn millis_between(start: sys::CUevent, end: sys::CUevent) -> Outcome<f32> {
    type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> i32;
    const NOT_FOUND: i32 = 500;
    let mut millis = 0.0;
    // SAFETY: this is the call's type, and the events are the driver's handles.
    let code = unsafe {
        match sys::culib().get::<Elapsed>(b"cuEventElapsedTime") {
            Ok(call) => call(&mut millis, start, end),
            Err(_) => NOT_FOUND,
        }
    };
    outcome("cuEventElapsedTime", code).map(|()| millis)
}

pub fn initialize() -> Result<()> {
    // SAFETY: it only loads the driver. Without this check, cudarc would panic.
    ensure!(unsafe { sys::is_culib_present() }, "libcuda.so.1 cannot be loaded");
    Ok(cu!(cuInit(0))?)
}

impl Gpu {
    pub fn open() -> Result<Self> {
        initialize()?;
        let context = cu!(context => cuDevicePrimaryCtxRetain(context, 0))?;
        cu!(cuCtxSetCurrent(context))?;
        let module = cu!(module => cuModuleLoadData(module, KERNELS.as_ptr().cast()))?;
        let blocks = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? * 16;
        let burn = cu!(function => cuModuleGetFunction(function, module, c"burn".as_ptr()))?;
        Ok(Self { context, stream: new_stream()?, module, burn, blocks })
    }

    pub fn kernel(&self, name: &CStr) -> Outcome<CUfunction> {
        cu!(function => cuModuleGetFunction(function, self.module, name.as_ptr()))
    }

    pub fn tally(&self) -> Outcome<Tally> {
        let total = allocate(16)?;
        cu!(cuMemsetD8_v2(total, 0, 16))?;
        let host = cu!(host => cuMemHostAlloc(host, 8, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        cu!(cuCtxSynchronize())?;
        // SAFETY: the block is aligned, eight bytes long and never freed.
        let seen = unsafe { AtomicU64::from_ptr(host.cast()) };
        seen.store(0, std::sync::atomic::Ordering::Relaxed);
        let mirror = cu!(mirror => cuMemHostGetDevicePointer_v2(mirror, host, 0))?;
        Ok(Tally { total, mirror, seen })
    }

    pub fn burn_on(&self, stream: CUstream, count: u32, micros: u32, tally: Option<Tally>) -> Outcome {
        let burn = Burn::new(micros, tally);
        (0..count).try_for_each(|_| launch(self.burn, self.blocks, stream, &mut burn.arguments()))
    }

    pub fn burn(&self, count: u32, micros: u32, tally: Option<Tally>) -> Outcome {
        self.burn_on(self.stream, count, micros, tally)
    }

    pub fn synchronize(&self) -> Outcome {
        cu!(cuStreamSynchronize(self.stream))
    }

    /// A graph of whatever `record` puts on the stream.
    pub fn capture(&self, record: impl FnOnce() -> Outcome) -> Outcome<CUgraphExec> {
        cu!(cuStreamBeginCapture_v2(self.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL))?;
        let recorded = record();
        // The capture must end even if recording has failed.
        let ended = cu!(graph => cuStreamEndCapture(self.stream, graph));
        recorded?;
        let graph = ended?;
        cu!(made => cuGraphInstantiateWithFlags(made, graph, 0))
    }
}
