//! The CUDA program of the daemon's trials.

use libloading::Library;
use nix::libc;
use std::path::Path;

const WORDS: usize = 2 << 20;

/// Tenants have no privileges, so the trial must work without them.
pub fn drop_capabilities() {
    const VERSION_3: u32 = 0x2008_0522;
    let header = [VERSION_3, 0];
    let no_capabilities = [0u32; 6];
    // SAFETY: the kernel only reads the two arrays, which have the layouts of that version.
    unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), no_capabilities.as_ptr()) };
}

/// Loads a library and never unloads it, since the shim's threads use it until the process ends.
pub fn load(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: it is one of NVIDIA's libraries, or our stand-in.
    let library = unsafe { Library::new(path) }.map_err(|_| format!("{path:?} cannot be loaded"))?;
    Ok(Box::leak(library.into()))
}

macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr => $type:ty),*)) => {
        // SAFETY: these are the function's types in `cuda.h`, and each pointer is to enough room.
        match unsafe { $driver.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name)).map(|call| call($($argument),*)) } {
            Ok(0) => Ok(()),
            Ok(code) => Err(format!("{} gave CUDA error {code}", stringify!($name))),
            Err(_) => Err(format!("the driver lacks {}", stringify!($name))),
        }
    };
}

pub fn initialize(driver: &Library) -> Result<(), String> {
    call!(driver.cuInit(0 => u32))
}

/// Opens a context on the first card.
pub fn open_context(driver: &Library) -> Result<(), String> {
    let mut context = 0;
    call!(driver.cuDevicePrimaryCtxRetain(&mut context => *mut usize, 0 => i32))?;
    call!(driver.cuCtxSetCurrent(context => usize))
}

pub fn allocate(driver: &Library, bytes: usize) -> Result<u64, String> {
    let mut address = 0;
    call!(driver.cuMemAlloc_v2(&mut address => *mut u64, bytes => usize)).map(|()| address)
}

/// Writes data to the first card, which must be the same after `meanwhile`.
pub fn keep_data(driver: &Library, meanwhile: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    let written = Vec::from_iter((0..WORDS as u32).map(|word| word.wrapping_mul(0x9e37_79b9)));
    let bytes = size_of_val(&written[..]);
    open_context(driver)?;
    let address = allocate(driver, bytes)?;
    call!(driver.cuMemcpyHtoD_v2(address => u64, written.as_ptr() => *const u32, bytes => usize))?;
    meanwhile()?;
    let mut read = vec![0u32; WORDS];
    call!(driver.cuMemcpyDtoH_v2(read.as_mut_ptr() => *mut u32, address => u64, bytes => usize))?;
    if read == written { Ok(()) } else { Err("its data came back changed".into()) }
}
