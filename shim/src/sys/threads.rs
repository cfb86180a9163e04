//! The shim's own threads.

use super::{loader, sanitizers};
use core::ffi::{CStr, c_int, c_void};
use core::{mem, ptr};

/// Starts a thread that takes none of the program's signals.
pub fn spawn(run: extern "C" fn(usize) -> *mut c_void, argument: usize) -> bool {
    type Create =
        unsafe extern "C" fn(*mut usize, usize, extern "C" fn(usize) -> *mut c_void, usize) -> c_int;
    let Some(create) = loader::threads(c"pthread_create") else { return false };
    sanitizers::prepare_to_hide_thread();
    // SAFETY: `Create` is the type of `pthread_create`, and the masks are initialised before use.
    unsafe {
        let mut all = mem::zeroed();
        let mut before = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, &mut before);
        let started = mem::transmute::<usize, Create>(create)(&mut 0, 0, run, argument) == 0;
        libc::sigprocmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        started
    }
}

/// Names the calling thread, which never ends, and makes its short sleeps exact.
pub fn become_timekeeper(name: &CStr) {
    sanitizers::hide_thread();
    // SAFETY: the kernel only reads the name. Valgrind wants the unused arguments set too.
    unsafe {
        libc::syscall(libc::SYS_prctl, libc::PR_SET_NAME, name.as_ptr(), 0usize, 0usize, 0usize);
        libc::syscall(libc::SYS_prctl, libc::PR_SET_TIMERSLACK, 1000usize, 0usize, 0usize, 0usize);
    }
}
