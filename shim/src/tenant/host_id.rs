//! Makes each tenant a host of its own to NCCL.
//!
//! NCCL up to 2.21 looks in NVML for the card of each peer on its host, and other tenants' cards are hidden.
//! Launchers copy `NCCL_*` to other machines, so each process works the name out itself, and no child gets it
//! but the shell of `system` or `popen`, which does not pass it on.

use crate::sys;
use alloc::format;
use core::ffi::CStr;

const VARIABLE: &CStr = c"NCCL_HOSTID";
const PREFIX: &str = "gpuslice-";

/// The card tells machines apart, and the device and inode tell tenants apart. A name that the user has set stays.
pub fn set(card: &str, (device, inode): (u64, u64)) {
    if sys::variable(VARIABLE).is_none_or(|name| name.starts_with(PREFIX.as_bytes())) {
        sys::set_variable(VARIABLE, Some(format!("{PREFIX}{card}-{device}-{inode}").as_bytes()));
    }
}

pub(super) fn is_ours(entry: &CStr) -> bool {
    sys::value_of(entry, VARIABLE.to_bytes()).is_some_and(|name| name.starts_with(PREFIX.as_bytes()))
}
