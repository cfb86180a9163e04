//! The shim's file as a program of its own, for a question that this process cannot ask.

use super::clock::{now, sleep};
use super::elf::search;
use super::environment::Strings;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int};
use core::{mem, ptr};
use gpuslice_abi::{MILLIS, Nanos};

/// Has the loader start the shim at its entry point. Returns whether that succeeded in time.
pub fn run_shim(environment: &[&CStr], patience: Nanos) -> bool {
    let Some(child) = start(environment) else { return false };
    succeeds(child, now() + patience)
}

fn start(environment: &[&CStr]) -> Option<c_int> {
    type Spawn = unsafe extern "C" fn(*mut c_int, *const c_char, usize, usize, Strings, Strings) -> c_int;
    let spawn = search::next(b"posix_spawn")?;
    let loader = search::loaders_path()?.as_ptr();
    let arguments = [loader, search::own_path()?.as_ptr(), ptr::null()];
    let entries: Vec<_> = environment.iter().map(|entry| entry.as_ptr()).chain([ptr::null()]).collect();
    let mut child = 0;
    // SAFETY: `Spawn` is the function's type, and both lists end with a null pointer.
    let error = unsafe {
        mem::transmute::<usize, Spawn>(spawn)(&mut child, loader, 0, 0, arguments.as_ptr(), entries.as_ptr())
    };
    (error == 0).then_some(child)
}

/// Waits for the child, and kills it at the deadline. A child that the program has waited for first counts as failed.
fn succeeds(child: c_int, deadline: Nanos) -> bool {
    let mut status: c_int = 0;
    loop {
        // SAFETY: the kernel only writes the status.
        match unsafe { libc::syscall(libc::SYS_wait4, child, &raw mut status, libc::WNOHANG, 0usize) } {
            0 => {}
            ended => return ended > 0 && status == 0,
        }
        if now() > deadline {
            // SAFETY: it takes only numbers.
            unsafe { libc::syscall(libc::SYS_kill, child, libc::SIGKILL) };
            return false;
        }
        sleep(5 * MILLIS);
    }
}

/// Ends the process that `run_shim` has started. No other process may call this.
pub fn end_shim(has_succeeded: bool) {
    // SAFETY: it takes only a number.
    unsafe { libc::syscall(libc::SYS_exit_group, usize::from(!has_succeeded)) };
}
