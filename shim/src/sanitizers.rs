//! Defaults that let a sanitized program run with the shim. The user's own settings still go first.

use core::ffi::c_char;

/// AddressSanitizer refuses to start behind a preloaded library, in case that replaces `malloc`. The shim does not.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// ThreadSanitizer sees the shim's allocations, but not the locks that guard them.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"race:libgpuslice\n".as_ptr()
}
