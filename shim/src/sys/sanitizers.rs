//! What lets a sanitized program run with the shim. The user's own settings go before these defaults.

use super::loader;
use core::ffi::c_char;
use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static IGNORE_THREAD: AtomicUsize = AtomicUsize::new(0);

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

/// Before a thread is started, which must not wait for the loader's lock itself.
pub fn prepare_to_hide_thread() {
    IGNORE_THREAD.store(loader::global(c"__tsan_ignore_thread_begin").unwrap_or(0), SeqCst);
}

/// For a thread that never ends. It calls the driver on events that the program's threads have used, and
/// ThreadSanitizer would report that with no frame of ours to suppress it by.
pub fn hide_thread() {
    // SAFETY: the address is zero or that function's, which takes nothing.
    if let Some(ignore) = unsafe { transmute::<usize, Option<extern "C" fn()>>(IGNORE_THREAD.load(SeqCst)) } {
        ignore();
    }
}
