//! Launchers set `CUDA_VISIBLE_DEVICES=0` and mean the tenant's first card, not the machine's.

use super::{auto, path};
use crate::driver::{self, cuda::CUdevice, cuda::Outcome};
use crate::sys::{self, Mutex, PerProcess};
use alloc::{string::String, vec::Vec};
use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use gpuslice_abi::{CONTAINER_FOLDER, MAX_SLICES};
use gpuslice_shim_logic::visible;

const VISIBLE_DEVICES: &CStr = c"CUDA_VISIBLE_DEVICES";

#[derive(Default)]
struct Initializing {
    /// How many threads are in `cuInit`.
    threads: u32,
    /// The program's own value of the variable, which is put back when the last thread leaves `cuInit`.
    choice: Option<Vec<u8>>,
    has_warned: bool,
}

static INITIALIZING: PerProcess<Mutex<Initializing>> = PerProcess::new();

impl Initializing {
    fn show_own_cards(&mut self, cards: &[String]) {
        self.choice = sys::settled_variable(VISIBLE_DEVICES);
        let asked = auto::visible_cards().map(CStr::to_bytes).or(self.choice.as_deref());
        let asked = asked.map(String::from_utf8_lossy);
        let complaint = asked.as_deref().and_then(|asked| visible::complaint(asked, cards));
        if !self.has_warned
            && let Some(complaint) = complaint
        {
            sys::warn(format_args!("{complaint}"));
            self.has_warned = true;
        }
        show(Some(visible::translate(asked.as_deref(), cards).as_bytes()));
    }
}

fn show(cards: Option<&[u8]>) {
    if sys::settled_variable(VISIBLE_DEVICES).as_deref() != cards {
        sys::set_variable(VISIBLE_DEVICES, cards);
    }
}

/// Tells the user once that a call has failed because the tenant has no card with this number.
#[cold]
pub fn explain_missing(device: CUdevice) {
    static TOLD: AtomicBool = AtomicBool::new(false);
    let count = driver::device_count().unwrap_or(0);
    if count == 0 || !(count..MAX_SLICES as CUdevice).contains(&device) {
        return;
    }
    if TOLD.swap(true, Relaxed) {
        return;
    }
    let is_in_container = path::get().is_some_and(|folder| folder.to_bytes() == CONTAINER_FOLDER.as_bytes());
    let advice = if is_in_container {
        ""
    } else {
        "; for more, start the job with `gpuslice run --cards COUNT -- COMMAND`"
    };
    sys::warn(format_args!(
        "this program asks for device {device}, but has {count} card(s), counted from 0{advice}"
    ));
}

/// Makes the variable name the tenant's `cards`, which are UUIDs, for as long as `cuInit` may read it.
pub fn with_own_visible(cards: &[String], call: impl FnOnce() -> Outcome) -> Outcome {
    let mut initializing = INITIALIZING.lock();
    initializing.threads += 1;
    if initializing.threads == 1 {
        initializing.show_own_cards(cards);
    }
    drop(initializing);
    let result = call();
    let mut initializing = INITIALIZING.lock();
    initializing.threads = initializing.threads.saturating_sub(1);
    if initializing.threads == 0 {
        show(initializing.choice.as_deref());
    }
    result
}
