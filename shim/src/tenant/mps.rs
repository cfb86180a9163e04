//! Under MPS, a tenant takes no turns. Its share is a part of the card's multiprocessors, which MPS enforces.

use super::folder::Folder;
use crate::driver::nvml;
use crate::sys;
use alloc::{ffi::CString, format};
use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::{MPS_VARIABLE, USUAL_MPS_FOLDER};

const PERCENTAGE: &CStr = c"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

/// Returns whether the driver may find an MPS control daemon.
pub fn is_in_reach() -> bool {
    let mut socket = sys::settled_variable(MPS_VARIABLE).unwrap_or(USUAL_MPS_FOLDER.into());
    socket.extend(b"/control");
    CString::new(socket).is_ok_and(|socket| sys::exists(&socket))
}

/// The whole percentage that the program has set for itself.
fn own_percentage() -> Option<u32> {
    let text = sys::settled_variable(PERCENTAGE)?;
    str::from_utf8(&text).ok()?.split('.').next()?.parse().ok()
}

/// Sets the variables for MPS before `cuInit`. They stay set, since the driver may read them again for each context.
pub fn prepare(folder: &Folder) {
    if let Some(pipes) = folder.mps_folder() {
        sys::set_variable(MPS_VARIABLE, Some(pipes.as_bytes()));
    }
    if !is_in_reach() {
        return;
    }
    nvml::MAY_BE_MPS_CLIENT.store(true, Relaxed);
    let share = folder.limits.share.load(Relaxed);
    if share > 0 && own_percentage().is_none_or(|own| own == 0 || own >= share) {
        sys::set_variable(PERCENTAGE, Some(format!("{share}").as_bytes()));
    }
}
