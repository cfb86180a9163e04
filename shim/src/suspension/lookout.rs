//! Asks NVML from a child process. NVML is part of a checkpoint, so a process that is away cannot ask.

use crate::driver::{NVML, nvml};
use crate::sys::{self, elf::loaded::Loaded};
use alloc::{ffi::CString, format};
use core::ffi::CStr;
use gpuslice_abi::{CardId, MILLIS, Nanos};

/// The variable that gives the child a card's UUID as a number, and the bytes that must be free on that card.
const QUESTION: &CStr = c"GPUSLICE_NEEDS";
const PATIENCE: Nanos = 10_000 * MILLIS;

/// Returns whether the card has `bytes` free. No answer counts as no.
pub fn is_free(card: [u8; 16], bytes: u64) -> bool {
    let Some(library) = Loaded::of(&NVML) else { return false };
    let question = format!("={} {bytes}", u128::from_be_bytes(card));
    let entries = [[b"LD_PRELOAD=", library.path().to_bytes()], [QUESTION.to_bytes(), question.as_bytes()]];
    let entries = entries.map(|pieces| CString::new(pieces.concat()).unwrap_or_default());
    sys::run_shim(&entries.each_ref().map(CString::as_c_str), PATIENCE)
}

fn answer() -> Option<bool> {
    let (card, bytes) = str::from_utf8(sys::variable(QUESTION)?).ok()?.split_once(' ')?;
    let card: u128 = card.parse().ok()?;
    NVML.load();
    nvml::bind_to_itself();
    // Nothing is suspended on a MIG instance.
    let card = CardId { uuid: card.to_be_bytes(), is_instance: false };
    Some(nvml::free_memory(card)? >= bytes.parse().ok()?)
}

extern "C" fn main() {
    sys::end_shim(answer() == Some(true));
}

// The entry point of the shim's file. A process starts with an aligned stack and no return address.
core::arch::global_asm!(
    ".pushsection .text.gpuslice_start,\"ax\"",
    ".globl gpuslice_start",
    ".hidden gpuslice_start",
    ".balign 16",
    "gpuslice_start:",
    #[cfg(target_arch = "x86_64")]
    "and rsp, -16; call {main}",
    #[cfg(target_arch = "aarch64")]
    "bl {main}",
    ".popsection",
    main = sym main,
);
