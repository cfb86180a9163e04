//! The path of the tenant's folder, as it was when the process started.

use super::{children, standing};
use crate::sys::{self, Errno, File, Mutex};
use alloc::ffi::CString;
use core::ffi::CStr;
use gpuslice_abi::{CONTAINER_FOLDER, FOLDER_VARIABLE, LIMITS_FILE};

/// This is small enough to share a page with the shim's other data. The daemon's folders have shorter paths.
const LONGEST_PATH: usize = 512;

/// The path ends with a zero. It is not on the heap, since starting `malloc` would slow every process down.
static PATH_AT_START: Mutex<[u8; LONGEST_PATH]> = Mutex::new([0; _]);

/// Programs clear their environment, or write their title over it, long before they use a GPU.
/// So the path is copied, and a mapping tells the daemon whose process this is.
#[used]
#[unsafe(link_section = ".init_array")]
static REMEMBER_PATH: extern "C" fn() = {
    extern "C" fn remember() {
        let mut path = PATH_AT_START.lock();
        if pin(CONTAINER_FOLDER.as_bytes(), &mut path) {
            return;
        }
        // A set-user-id program must not open what its caller names.
        let named = sys::variable(FOLDER_VARIABLE).filter(|_| !sys::is_privileged());
        let folder = named.unwrap_or_default();
        let is_there = if folder.is_empty() {
            cut(&mut path, 0);
            false
        } else {
            pin(folder, &mut path)
        };
        children::remember(folder);
        standing::note_start(is_there.then_some(folder));
    }
    remember
};

/// Sets the path in a process that was given its tenant after its start.
pub fn adopt(folder: &[u8]) {
    pin(folder, &mut PATH_AT_START.lock());
}

/// Another library's constructor may use the GPU before ours has run.
pub fn ensure_remembered() {
    if PATH_AT_START.lock().first() == Some(&0) {
        REMEMBER_PATH();
    }
}

/// Ends the path after `length` bytes.
fn cut(path: &mut [u8; LONGEST_PATH], length: usize) {
    if let Some(end) = path.get_mut(length) {
        *end = 0;
    }
}

/// Maps the folder's `limits` for good, and leaves `folder` in `path`. Returns whether that file exists.
fn pin(folder: &[u8], path: &mut [u8; LONGEST_PATH]) -> bool {
    let limits = folder.iter().chain(b"/").chain(LIMITS_FILE.as_bytes()).chain(&[0]);
    for (to, from) in path.iter_mut().take(LONGEST_PATH - 1).zip(limits) {
        *to = *from;
    }
    let limits = CStr::from_bytes_until_nul(path).unwrap_or_default();
    let pinned = File::open(limits, libc::O_RDONLY).and_then(|file| file.map(1, libc::PROT_NONE));
    cut(path, folder.len());
    !matches!(pinned, Err(Errno(libc::ENOENT)))
}

pub fn get() -> Option<CString> {
    ensure_remembered();
    let at_start = *PATH_AT_START.lock();
    CStr::from_bytes_until_nul(&at_start).ok().filter(|path| !path.is_empty()).map(CString::from)
}
