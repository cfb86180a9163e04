//! Hooks that leave no frame of their own on the stack.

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
pub(super) use jumping;
