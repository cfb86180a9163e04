//! Takes this process through a checkpoint and a restore, and checks its data. The daemon runs it as a child.

use libloading::Library;
use nix::libc;
use std::ffi::{OsStr, c_void};
use std::{ptr::null_mut, thread};

const WORDS: usize = 2 << 20;

/// Tenants have no privileges, so the trial must work without them.
fn drop_capabilities() {
    const VERSION_3: u32 = 0x2008_0522;
    let (header, none) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: the kernel only reads the two, which have the layouts of that version.
    unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), none.as_ptr()) };
}

/// On the first card that the driver in `library` shows.
pub fn try_checkpoint(library: &OsStr) -> Result<(), String> {
    // SAFETY: it is NVIDIA's driver, or our stand-in.
    let driver = unsafe { Library::new(library) }.map_err(|_| format!("{library:?} cannot be loaded"))?;
    macro_rules! call {
        ($name:ident($($argument:expr => $type:ty),*)) => {
            // SAFETY: these are the function's types in `cuda.h`, and each pointer is to enough room.
            match unsafe { driver.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name)).map(|call| call($($argument),*)) } {
                Ok(0) => Ok(()),
                Ok(code) => Err(format!("{} gave CUDA error {code}", stringify!($name))),
                Err(_) => Err(format!("the driver lacks {}", stringify!($name))),
            }
        };
    }
    let (mut context, mut address, pid) = (0, 0, std::process::id() as i32);
    let written = Vec::from_iter((0..WORDS as u32).map(|word| word.wrapping_mul(0x9e37_79b9)));
    let (mut read, bytes) = (vec![0u32; WORDS], size_of_val(&written[..]));
    call!(cuInit(0 => u32))?;
    drop_capabilities();
    call!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, 0 => i32))?;
    call!(cuCtxSetCurrent(context => usize))?;
    call!(cuMemAlloc_v2(&mut address => *mut u64, bytes => usize))?;
    call!(cuMemcpyHtoD_v2(address => u64, written.as_ptr() => *const u32, bytes => usize))?;
    // On a thread without a context, as in the shim.
    let cycle = || {
        call!(cuCheckpointProcessLock(pid => i32, null_mut() => *mut c_void))?;
        call!(cuCheckpointProcessCheckpoint(pid => i32, null_mut() => *mut c_void))?;
        call!(cuCheckpointProcessRestore(pid => i32, null_mut() => *mut c_void))?;
        call!(cuCheckpointProcessUnlock(pid => i32, null_mut() => *mut c_void))
    };
    thread::scope(|scope| scope.spawn(cycle).join()).expect("the cycle does not panic")?;
    call!(cuMemcpyDtoH_v2(read.as_mut_ptr() => *mut u32, address => u64, bytes => usize))?;
    std::mem::forget(driver);
    if read == written { Ok(()) } else { Err("its data came back changed".into()) }
}
