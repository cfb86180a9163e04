//! Leads the driver's functions that have no hook through the gate, whatever their names and arguments.
//!
//! Each gets a *stub*. `cuGetProcAddress` answers with it, the driver's table of symbols is made to lead to it,
//! and libraries that are bound already are bound to it.

use super::{gate, room};
use crate::binding::Entry;
use crate::cuda::CUresult;
use crate::elf::{self, Loaded};
use crate::library::{self, CUDA};
use crate::lock::Mutex;
use crate::{folder, hooks};
use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicUsize, Ordering::*};
use gpuslice_abi::{Obstacle, ObstacleWord};
use gpuslice_shim_logic::obstacles::obstacle_of;

/// Driver 595 has about 700 functions.
const STUBS: usize = 2048;
const STUB_BYTES: usize = 16;

struct Target {
    address: AtomicUsize,
    obstacle: ObstacleWord,
}

static TARGETS: [Target; STUBS] =
    [const { Target { address: AtomicUsize::new(0), obstacle: ObstacleWord::new() } }; _];

// A stub puts its number where the eighth floating-point argument would be. No function has so many.
core::arch::global_asm!(
    ".pushsection .text.gpuslice_stubs,\"ax\"",
    ".globl gpuslice_stubs",
    ".hidden gpuslice_stubs",
    ".balign {bytes}",
    "gpuslice_stubs:",
    ".set stub_number, 0",
    ".rept {count}",
    #[cfg(target_arch = "x86_64")]
    // `mov r11d, NUMBER`, which the assembler would read as a load.
    ".byte 0x41, 0xbb; .long stub_number; movq xmm7, r11; jmp {forward}",
    #[cfg(target_arch = "aarch64")]
    "mov x9, #stub_number; fmov d7, x9; b {forward}",
    ".balign {bytes}",
    ".set stub_number, stub_number + 1",
    ".endr",
    ".popsection",
    bytes = const STUB_BYTES,
    count = const STUBS,
    forward = sym forward,
);

unsafe extern "C" {
    static gpuslice_stubs: u8;
}

/// It passes on more arguments than any function has. Those that the caller did not give are never used.
macro_rules! forwarding {
    ($($word:ident)*; $($float:ident)*) => {
        #[allow(clippy::too_many_arguments)]
        extern "C" fn forward($($word: usize,)* $($float: f64,)* number: f64) -> CUresult {
            type Function = extern "C" fn($($word: usize,)* $($float: f64),*) -> CUresult;
            let Some(target) = TARGETS.get(number.to_bits() as usize) else { return crate::cuda::NOT_FOUND };
            // SAFETY: it is a function of the driver, which gets each register and word where the caller put it.
            let function = unsafe { core::mem::transmute::<usize, Function>(target.address.load(Acquire)) };
            // Without this it could be a jump, which may write to words that are not arguments.
            core::hint::black_box(on_card(target.obstacle.get(), || function($($word,)* $($float),*)))
        }
    };
}

forwarding!(a b c d e f g h i j k l m n o p q r s t u v; x0 x1 x2 x3 x4 x5 x6);

/// Makes one of the program's calls.
#[inline(always)]
pub fn on_card(obstacle: Obstacle, call: impl FnOnce() -> CUresult) -> CUresult {
    let Some(own) = gate::own() else { return call() };
    let pass = gate::enter(own).and_then(|pass| match obstacle {
        Obstacle::None => Ok(pass),
        obstacle => room::pin(obstacle).map(|()| pass),
    });
    pass.map_or_else(|code| code, |_pass| call())
}

fn stub(number: usize) -> usize {
    (&raw const gpuslice_stubs).addr() + number * STUB_BYTES
}

pub fn stub_for(function: usize, name: &[u8]) -> Option<usize> {
    let is_its = |target: &Target| {
        let known = match target.address.load(Acquire) {
            0 => target.address.compare_exchange(0, function, AcqRel, Acquire).err().unwrap_or(function),
            known => known,
        };
        known == function
    };
    let (number, target) = TARGETS.iter().enumerate().find(|(_, target)| is_its(target))?;
    Some(obstacle_of(name))
        .filter(|found| *found != Obstacle::None)
        .inspect(|found| target.obstacle.set(*found));
    Some(stub(number))
}

fn is_drivers(name: &[u8]) -> bool {
    matches!(name, [b'c', b'u', b'A'..=b'Z', ..])
}

/// For before `dlsym` looks for `name`.
///
/// # Safety
/// `name` must be null or a C string.
pub unsafe fn before_lookup(name: *const c_char) {
    // SAFETY: the caller's promise. Each letter is read only after one that does not end the string.
    let may_be_drivers = unsafe {
        !name.is_null()
            && *name as u8 == b'c'
            && *name.add(1) as u8 == b'u'
            && is_drivers(CStr::from_ptr(name).to_bytes())
    };
    if may_be_drivers && folder::is_suspendable() {
        cover();
    }
}

/// Does nothing until the driver is loaded, and nothing the second time.
pub fn cover() {
    static IS_DONE: Mutex<bool> = Mutex::new(false);
    let Some(driver) = Loaded::of(&CUDA) else { return };
    // From here on, a lookup would give us the stubs.
    library::resolve_all();
    let mut is_done = IS_DONE.lock();
    if core::mem::replace(&mut *is_done, true) {
        return;
    }
    let is_hooked = |name: &CStr| hooks::of_driver().any(|hook| hook.real.name == name);
    for (name, address, symbol) in driver.functions() {
        if is_drivers(name.to_bytes()) && !is_hooked(name) {
            stub_for(address, name.to_bytes())
                .and_then(|stub| Entry::new(driver.base(), symbol).point_to(stub));
        }
    }
    let Some(code) = driver.code() else { return };
    let stub_of = |function: usize| {
        code.contains(&function).then_some(())?;
        TARGETS.iter().position(|target| target.address.load(Acquire) == function).map(stub)
    };
    elf::rebind(driver.base(), &stub_of);
}
