//! Before a program has a slice, NVML shows it the bare machine. It is told once where that stops being true for it.

use crate::sys;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

static HAS_COUNTED: AtomicBool = AtomicBool::new(false);
static HAS_READ_MEMORY: AtomicBool = AtomicBool::new(false);

pub fn note_call(name: &str) {
    if name.starts_with("nvmlDeviceGetCount") {
        HAS_COUNTED.store(true, Relaxed);
    } else if name.starts_with("nvmlDeviceGetMemoryInfo") {
        HAS_READ_MEMORY.store(true, Relaxed);
    }
}

pub(super) fn explain_count(shown: usize, on_machine: usize) {
    static TOLD: AtomicBool = AtomicBool::new(false);
    if !HAS_COUNTED.load(Relaxed) || shown >= on_machine {
        return;
    }
    if !TOLD.swap(true, Relaxed) {
        sys::warn(format_args!(
            "the machine has {on_machine} cards, and this program gets {shown}, counted from 0; for more, name them in \
             CUDA_VISIBLE_DEVICES"
        ));
    }
}

pub(super) fn explain_memory() {
    if HAS_READ_MEMORY.swap(false, Relaxed) {
        sys::warn(format_args!(
            "this program has seen a whole card's memory, and from now on sees what it has booked; see `gpuslice me`"
        ));
    }
}
