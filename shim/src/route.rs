//! Leads `dlsym` and `cuGetProcAddress` to our hooks.
//!
//! The rule for both: ask first, and if the answer is the address of an export that we hook, give
//! our hook of the same name. So the driver alone decides what a version or a flag means.

use crate::cuda::{Outcome, Ptr};
use crate::elf;
use crate::library::{self, NEXT, Symbol};
use crate::suspension::entries;
use crate::{auto, folder, hooks};
use core::ffi::{c_char, c_void};

pub struct Hook {
    pub real: &'static Symbol,
    pub address: fn() -> usize,
}

/// For both forms of `cuGetProcAddress`.
pub fn procedure(name: Ptr<c_char>, found: Ptr<*mut c_void>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let Some(answer) = found.get().map(|address| address as usize).filter(|&address| address != 0) else {
        return Ok(());
    };
    let hook =
        hooks::of_driver().find(|hook| hook.real.address() == Some(answer)).map(|hook| (hook.address)());
    // The CUDA runtime asks for everything before `cuInit`, when a process under `gpuslice auto` has no slice yet.
    let may_be_suspended = || auto::is_unenrolled() || folder::is_suspendable();
    let stub = || may_be_suspended().then(|| entries::stub_for(answer, name.text()?.to_bytes()))?;
    hook.or_else(stub).inspect(|&ours| found.set(ours as _));
    Ok(())
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let named = |hook: &&Hook| unsafe { elf::is_named(name, hook.real.name.to_bytes()) };
    // SAFETY: as above. Most names are turned away by their first letter.
    let may_be_ours = !name.is_null() && matches!(unsafe { *name } as u8, b'c' | b'n');
    if may_be_ours { hooks::all().find(named) } else { None }
}

unsafe extern "C" fn hooked_lookup(handle: usize, name: *const c_char) -> usize {
    // SAFETY: these are the program's arguments to `dlsym`.
    unsafe {
        let (Some(dlsym), Some(hook)) = (library::real_dlsym(), hook_named(name)) else { return 0 };
        let (real, ours) = (hook.real.address(), (hook.address)());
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

unsafe extern "C" fn choose(handle: usize, name: *const c_char) -> library::Dlsym {
    // SAFETY: `name` is the program's argument to `dlsym`.
    unsafe {
        if handle != NEXT && hook_named(name).is_some() {
            return hooked_lookup;
        }
        entries::before_lookup(name);
    }
    library::real_dlsym().unwrap_or(nothing)
}

/// Exports a function of two arguments that jumps to what `$choose` returns for them. A call would
/// not do: the loader finds the caller's scope and search path by the return address.
macro_rules! jumping {
    ($name:ident, $choose:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name(_: usize, _: usize) -> usize {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(
                "push rdi", "push rsi", "push rsi",
                "call {choose}",
                "pop rsi", "pop rsi", "pop rdi",
                "jmp rax",
                choose = sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(
                "stp x29, x30, [sp, #-32]!", "stp x0, x1, [sp, #16]",
                "bl {choose}",
                "mov x16, x0",
                "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #32",
                "br x16",
                choose = sym $choose,
            );
        }
    };
}
pub(crate) use jumping;

jumping!(dlsym, choose);
