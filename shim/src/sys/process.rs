//! This process: who it is, its stderr, and its forks and exit.

use super::loader;
use alloc::format;
use core::ffi::c_int;
use core::{fmt, mem};

pub fn pid() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::getpid() as u32 }
}

pub fn thread_id() -> usize {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

/// The kernel's number for the calling thread.
pub fn thread_number() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn is_own_thread(number: u32) -> bool {
    // SAFETY: signal zero is never delivered.
    unsafe { libc::syscall(libc::SYS_tgkill, pid(), number, 0) == 0 }
}

/// Prints one line on stderr, in one write.
pub fn warn(message: fmt::Arguments) {
    let line = format!("gpuslice: {message}\n");
    // SAFETY: the kernel only reads the line.
    unsafe { libc::syscall(libc::SYS_write, 2, line.as_ptr(), line.len()) };
}

/// Returns whether the program is set-user-id or the like.
pub fn is_privileged() -> bool {
    // SAFETY: it takes only a number.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

pub fn is_root() -> bool {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_getuid) == 0 }
}

pub fn in_forked_child(handler: extern "C" fn()) {
    type Register = unsafe extern "C" fn(usize, usize, extern "C" fn(), usize) -> c_int;
    // glibc has only the first name, and musl only the second, which ignores the last argument.
    if let Some(register) = loader::global(c"__register_atfork").or_else(|| loader::global(c"pthread_atfork"))
    {
        // SAFETY: `Register` fits both, and this library is never unloaded.
        unsafe { mem::transmute::<usize, Register>(register)(0, 0, handler, 0) };
    }
}

pub fn at_exit(handler: extern "C" fn(usize), argument: usize) {
    unsafe extern "C" {
        fn __cxa_atexit(handler: extern "C" fn(usize), argument: usize, owner: usize) -> c_int;
    }
    // SAFETY: this library is never unloaded.
    unsafe { __cxa_atexit(handler, argument, 0) };
}
