//! The allocator and the panic handler, which `alloc` needs in the absence of std.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr;

struct Malloc;

// SAFETY: `posix_memalign` honours size and alignment, and `free` takes what it returns.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut block = ptr::null_mut();
        // SAFETY: `block` is writable, and stays null on failure.
        unsafe { libc::posix_memalign(&mut block, layout.align().max(size_of::<usize>()), layout.size()) };
        block.cast()
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller passes a block from `alloc`.
        unsafe { libc::free(block.cast()) }
    }
}

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

/// The shim panics only if the host itself has no memory left.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it takes nothing.
    unsafe { libc::abort() }
}

// The prebuilt `alloc` refers to these though nothing unwinds. Hidden, they shadow no program's own.
core::arch::global_asm!(
    ".pushsection .text",
    ".globl rust_eh_personality, _Unwind_Resume",
    ".hidden rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality:",
    "_Unwind_Resume:",
    #[cfg(target_arch = "x86_64")]
    "ud2",
    #[cfg(target_arch = "aarch64")]
    "udf #0",
    ".popsection",
);
