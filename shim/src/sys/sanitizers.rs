//! Defaults that let a sanitized program run with the shim. The user's own settings take precedence.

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

/// Looks up what `hide_thread` needs before the thread is started, since that must not wait for the loader's lock.
pub fn prepare_to_hide_thread() {
    IGNORE_THREAD.store(loader::global(c"__tsan_ignore_thread_begin").unwrap_or(0), SeqCst);
}

/// Hides the calling thread, which must never end, from ThreadSanitizer. It calls the driver on events that the
/// program's threads have used, which would be reported with no frame of ours to suppress it by.
pub fn hide_thread() {
    // SAFETY: the address is zero or that function's, which takes nothing.
    if let Some(ignore) = unsafe { transmute::<usize, Option<extern "C" fn()>>(IGNORE_THREAD.load(SeqCst)) } {
        ignore();
    }
}
