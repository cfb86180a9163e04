//! Asks the driver about a kernel so that no call fails, since debuggers report each failure as the program's.

use super::cuda::*;
use super::libraries::{CUDA, ask, imports};
use crate::sys::{self, Mutex, PerProcess};
use alloc::collections::BTreeMap;
use core::ffi::{CStr, c_int};

imports! {
    CUDA, NOT_FOUND;
    fn cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction);
    fn cuFuncGetParamCount(function: CUfunction, count: *mut usize);
    fn cuFuncGetParamInfo(function: CUfunction, index: usize, offset: *mut usize, size: *mut usize);
    fn cuKernelGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, kernel: CUkernel, device: CUdevice);
    fn cuKernelGetParamCount(kernel: CUkernel, count: *mut usize);
    fn cuKernelGetParamInfo(kernel: CUkernel, index: usize, offset: *mut usize, size: *mut usize);
}

const LOCAL_SIZE: CUfunction_attribute = 3;

/// One of these variables is set where the driver's log, compute-sanitizer or another injected tool sees every call.
const WATCHERS: [&CStr; 3] =
    [c"CUDA_LOG_FILE", c"NV_SANITIZER_INJECTION_PORT_BASE", c"CUDA_INJECTION64_PATH"];

/// The kernels that came from libraries. A launch takes one of these or a module's function, and does not say which.
static OF_LIBRARIES: PerProcess<Mutex<BTreeMap<CUkernel, CUlibrary>>> = PerProcess::new();

pub fn note(kernel: CUkernel, library: CUlibrary) {
    OF_LIBRARIES.lock().insert(kernel, library);
}

pub fn forget_library(library: CUlibrary) {
    OF_LIBRARIES.lock().retain(|_, owner| *owner != library);
}

/// The driver refuses the question only for a library's kernel that came past the hooks.
fn is_function(handle: CUfunction) -> bool {
    let is_of_library = OF_LIBRARIES.lock().contains_key(&handle);
    !is_of_library && ask!(bytes => cuFuncGetAttribute(bytes, LOCAL_SIZE, handle)).is_ok()
}

pub fn local_bytes(handle: CUfunction, device: CUdevice) -> u64 {
    let bytes = match is_function(handle) {
        true => ask!(bytes => cuFuncGetAttribute(bytes, LOCAL_SIZE, handle)),
        false => ask!(bytes => cuKernelGetAttribute(bytes, LOCAL_SIZE, handle, device)),
    };
    bytes.unwrap_or(0).max(0) as u64
}

/// The size of each argument, as far as the driver says.
pub fn argument_sizes(handle: CUfunction) -> impl Iterator<Item = usize> {
    let is_function = is_function(handle);
    let count = match is_function {
        true => ask!(count => cuFuncGetParamCount(handle, count)),
        false => ask!(count => cuKernelGetParamCount(handle, count)),
    };
    // Before CUDA 13.2, only a failure shows where the arguments end.
    let is_watched = || WATCHERS.iter().any(|name| sys::variable(name).is_some());
    let count = count.unwrap_or_else(|_| if is_watched() { 0 } else { usize::MAX });
    let size = move |index| match is_function {
        true => ask!(size => cuFuncGetParamInfo(handle, index, &mut 0, size)),
        false => ask!(size => cuKernelGetParamInfo(handle, index, &mut 0, size)),
    };
    (0..count).map_while(move |index| size(index).ok())
}
