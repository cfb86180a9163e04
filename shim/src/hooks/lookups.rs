//! Leads `dlsym` and `cuGetProcAddress` to our hooks.
//!
//! The rule for both: ask first, and if the answer is the address of an export that we hook, give
//! our hook of the same name. So the driver alone decides what a version or a flag means.

use super::declare::{Hook, hooks};
use super::jumping::jumping;
use super::{compute, memory, nvml, stubs};
use crate::driver::cuda::*;
use crate::sys::elf::object::is_named;
use crate::sys::loader::{self, NEXT};
use crate::tenant::folder;
use crate::tenant::standing;
use core::ffi::{c_char, c_int, c_void};

hooks! {
    CUDA, NOT_FOUND, call, on;

    fn cuGetProcAddress(name: Const<c_char>, found: Ptr<*mut c_void>, version: c_int, flags: cuuint64_t)
        => procedure(name, found, call);
    fn cuGetProcAddress_v2(name: Const<c_char>, found: Ptr<*mut c_void>, version: c_int, flags: cuuint64_t,
        status: Ptr<CUdriverProcAddressQueryResult>) => procedure(name, found, call);
}

fn drivers_hooks() -> impl Iterator<Item = &'static Hook> {
    HOOKS.iter().chain(memory::HOOKS).chain(compute::HOOKS)
}

pub fn all_hooks() -> impl Iterator<Item = &'static Hook> {
    drivers_hooks().chain(nvml::HOOKS)
}

/// Handles both forms of `cuGetProcAddress`.
fn procedure(name: Ptr<c_char>, found: Ptr<*mut c_void>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let Some(answer) = found.get().map(|address| address as usize).filter(|&address| address != 0) else {
        return Ok(());
    };
    if let Some(hook) = drivers_hooks().find(|hook| hook.real.address() == Some(answer)) {
        found.set((hook.address)() as _);
        return Ok(());
    }
    // The CUDA runtime asks for everything before `cuInit`, when a process under `gpuslice auto` has no slice yet.
    let may_be_suspended = standing::is_undecided() || folder::is_suspendable();
    if may_be_suspended
        && let Some(name) = name.text()
        && let Some(stub) = stubs::stub_for(answer, name.to_bytes())
    {
        found.set(stub as _);
    }
    Ok(())
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let named = |hook: &&Hook| unsafe { is_named(name, hook.real.name.to_bytes()) };
    // SAFETY: as above. Most names are turned away by their first letter.
    let may_be_ours = !name.is_null() && matches!(unsafe { *name } as u8, b'c' | b'n');
    if may_be_ours { all_hooks().find(named) } else { None }
}

unsafe extern "C" fn hooked_lookup(handle: usize, name: *const c_char) -> usize {
    // SAFETY: these are the program's arguments to `dlsym`.
    unsafe {
        let Some(dlsym) = loader::real_dlsym() else { return 0 };
        let Some(hook) = hook_named(name) else { return 0 };
        let real = hook.real.address();
        let ours = (hook.address)();
        match dlsym(handle, name) {
            found if Some(found) == real => ours,
            // With no driver behind it, our export must not make the name exist.
            found if found == ours && real.is_none() => match dlsym(NEXT, name) {
                // Old glibc sets no `dlerror` for that miss, so one is made with a name that nothing has.
                0 => dlsym(handle, [hook.real.name.to_bytes(), b" \0"].concat().as_ptr().cast()),
                further => further,
            },
            found => found,
        }
    }
}

extern "C" fn nothing(_: usize, _: *const c_char) -> usize {
    0
}

unsafe extern "C" fn choose(handle: usize, name: *const c_char) -> loader::Dlsym {
    // SAFETY: `name` is the program's argument to `dlsym`.
    unsafe {
        if handle != NEXT && hook_named(name).is_some() {
            return hooked_lookup;
        }
        stubs::before_lookup(name);
    }
    loader::real_dlsym().unwrap_or(nothing)
}

jumping!(dlsym, choose);
