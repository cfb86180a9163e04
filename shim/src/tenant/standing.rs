//! Says whether this process is held to a tenant at all. Only under `gpuslice auto` may it not be.

use crate::sys::{self, elf::search};
use core::sync::atomic::{AtomicU8, Ordering::*};
use gpuslice_abi::{AUTO_SHIM, AUTO_SHIM_ALIASES, LEFT_VARIABLE, WITHOUT_SHIM_FILE};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// The process is held to a tenant, or else gets no GPU.
    InTenant,
    /// The process will ask for its cards at `cuInit`.
    Unenrolled,
    /// The process has its cards, and books them once it does more than look at them.
    Looking,
    /// Every call goes straight to the driver.
    Aside,
}

static STANDING: AtomicU8 = AtomicU8::new(Standing::InTenant as u8);

#[inline]
pub fn is(standing: Standing) -> bool {
    STANDING.load(Acquire) == standing as u8
}

pub(super) fn set(standing: Standing) {
    STANDING.store(standing as u8, Release);
}

pub(super) fn begin_looking() {
    // The exchange fails where another thread has got further meanwhile, and that standing must stay.
    let _ = STANDING.compare_exchange(Standing::Unenrolled as u8, Standing::Looking as u8, AcqRel, Acquire);
}

/// Returns whether the process may still be given a slice.
#[inline]
pub fn is_undecided() -> bool {
    is(Standing::Unenrolled) || is(Standing::Looking)
}

/// Sets the standing at the start, without allocating. `tenant` is the folder that the environment names, if it exists.
pub(super) fn note_start(tenant: Option<&[u8]>) {
    if !search::is_loaded_as(AUTO_SHIM) && !AUTO_SHIM_ALIASES.into_iter().any(search::is_loaded_as) {
        return;
    }
    let is_exempt =
        |folder| sys::exists(sys::join(&mut [0; 544], &[folder, b"/", WITHOUT_SHIM_FILE.as_bytes()]));
    let has_left =
        || sys::own_entries().any(|entry| sys::value_of(entry, LEFT_VARIABLE.as_bytes()).is_some());
    set(match tenant {
        Some(folder) if is_exempt(folder) => Standing::Aside,
        Some(_) => Standing::InTenant,
        // `bench` and `selftest` leave their tenant to measure the bare card.
        None if has_left() && sys::is_root() => Standing::Aside,
        None => Standing::Unenrolled,
    });
}
