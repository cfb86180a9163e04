//! Libraries that are opened with `RTLD_DEEPBIND`.
//!
//! Such a library finds the driver's functions, and the real `dlsym`, ahead of ours. Dropping the flag
//! would change what else it binds to. So before it is loaded, the driver's own table of symbols is
//! made to lead to the hooks.

use super::declare::Hook;
use super::jumping::jumping;
use super::lookups::all_hooks;
use crate::driver::{self, CUDA, NVML};
use crate::sys::{elf::entry::Entry, loader};
use crate::tenant::standing::{self, Standing};
use core::ffi::{c_char, c_int};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

const DEEPBIND: c_int = 8;

fn redirect(hook: &Hook) -> Option<()> {
    let real = hook.real.address()?;
    // A function may have several names.
    while let Some(entry) = Entry::of(real) {
        entry.point_to((hook.address)())?;
    }
    Some(())
}

extern "C" fn choose(_: *const c_char, flags: c_int) -> usize {
    extern "C" fn nothing() -> usize {
        0
    }
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    // Under `gpuslice auto` this may be any program, and the driver is not loaded for it.
    if flags & DEEPBIND != 0
        && !IS_DONE.load(SeqCst)
        && (standing::is(Standing::InTenant) || CUDA.handle().is_some())
    {
        let has_driver = CUDA.load();
        NVML.load();
        // All addresses are looked up and remembered now, since later lookups would give our own hooks.
        driver::resolve_all();
        for hook in all_hooks() {
            hook.real.address();
        }
        for hook in all_hooks() {
            // A function that is absent, or whose entry cannot be changed, must not keep the others from their hooks.
            let _ = redirect(hook);
        }
        IS_DONE.store(has_driver, SeqCst);
    }
    loader::real_dlopen().unwrap_or(nothing as *const () as usize)
}

jumping!(dlopen, choose);
