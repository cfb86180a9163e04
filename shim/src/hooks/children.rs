//! Each of the C library's ways to start a program. Its own calls among them do not come through us.

use super::jumping::jumping;
use super::next::real;
use crate::sys::{self, Strings};
use crate::tenant::children::{mend_own, with_tenant};
use core::ffi::{c_char, c_int};

/// Hooks functions whose last argument is the environment. Our other hooks call `$own`, since another preload may
/// have hooked the export and would be run twice.
macro_rules! taking_environment {
    ($(fn $name:ident($($argument:ident: $type:ty),*) as $own:ident;)*) => {$(
        unsafe fn $own($($argument: $type,)* given: Strings) -> c_int {
            // SAFETY: the C library's function of this name has this type, and the arguments are the program's.
            unsafe {
                let real: unsafe extern "C" fn($($type,)* Strings) -> c_int = core::mem::transmute(real!($name));
                with_tenant(given, |environment| real($($argument,)* environment))
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type,)* given: Strings) -> c_int {
            // SAFETY: the arguments are the program's.
            unsafe { $own($($argument,)* given) }
        }
    )*};
}

taking_environment! {
    fn execve(path: *const c_char, arguments: Strings) as by_path;
    fn execvpe(file: *const c_char, arguments: Strings) as by_search;
    fn fexecve(descriptor: c_int, arguments: Strings) as by_descriptor;
    fn posix_spawn(pid: usize, path: *const c_char, actions: usize, attributes: usize, arguments: Strings) as spawn_by_path;
    fn posix_spawnp(pid: usize, file: *const c_char, actions: usize, attributes: usize, arguments: Strings) as spawn_by_search;
}

/// Older C libraries lack this function, so the hook goes straight to the kernel.
#[unsafe(no_mangle)]
unsafe extern "C" fn execveat(
    folder: c_int,
    path: *const c_char,
    arguments: Strings,
    given: Strings,
    flags: c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        with_tenant(given, |environment| {
            libc::syscall(libc::SYS_execveat, folder, path, arguments, environment, flags) as c_int
        })
    }
}

unsafe extern "C" fn by_path_inheriting(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe { by_path(path, arguments, sys::environment()) }
}

unsafe extern "C" fn by_search_inheriting(file: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe { by_search(file, arguments, sys::environment()) }
}

unsafe extern "C" fn by_path_with_trailing_environment(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: `execle` has the environment after the null pointer that ends the arguments.
    unsafe {
        let count = sys::entries(arguments).count();
        let environment = arguments.add(count + 1).read().cast();
        by_path(path, arguments, environment)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe { by_path_inheriting(path, arguments) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe { by_search_inheriting(file, arguments) }
}

/// Rust cannot define a variadic function. This stores the arguments that came in registers right
/// before those on the stack, which makes one list of them all.
macro_rules! variadic {
    ($name:ident, $target:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(
                "pop rax", "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp", "push rax",
                "call {target}",
                "pop rcx", "add rsp, 40", "push rcx", "ret",
                target = sym $target,
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(
                "stp x29, x30, [sp, #-80]!",
                "str x1, [sp, #24]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                "add x1, sp, #24",
                "bl {target}",
                "ldp x29, x30, [sp], #80", "ret",
                target = sym $target,
            );
        }
    };
}

variadic!(execl, by_path_inheriting);
variadic!(execlp, by_search_inheriting);
variadic!(execle, by_path_with_trailing_environment);

// A thread may be cancelled inside these three, so no frame of ours stays on its stack.
extern "C" fn before_system() -> usize {
    mend_own();
    real!(system)
}

extern "C" fn before_popen() -> usize {
    mend_own();
    real!(popen)
}

extern "C" fn before_wordexp() -> usize {
    mend_own();
    real!(wordexp)
}

jumping!(wordexp, before_wordexp);
jumping!(system, before_system);
jumping!(popen, before_popen);
