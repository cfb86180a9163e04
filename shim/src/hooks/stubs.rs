//! Makes the functions of the driver and of NVML that have no hook pass the barrier, whatever their arguments.
//!
//! Each gets a *stub*. `cuGetProcAddress` answers with it, the library's table of symbols is made to lead to it,
//! and libraries that are bound already are bound to it.

use crate::driver::cuda::{CUresult, NOT_FOUND};
use crate::driver::{self, CUDA, NVML};
use crate::suspension::room::on_card;
use crate::sys::elf::loaded::{self, Function, Loaded};
use crate::sys::elf::{entry::Entry, search};
use crate::sys::{Mutex, loader::Library};
use crate::tenant::folder;
use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicUsize, Ordering::*};
use gpuslice_abi::{Obstacle, ObstacleWord};
use gpuslice_shim_logic::obstacles::obstacle_of;

/// Driver 595 has about 700 functions, and NVML about 400.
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

/// `forward` passes on more arguments than any function has. Those that the caller did not give are never used.
macro_rules! forwarding {
    ($($word:ident)*; $($float:ident)*) => {
        #[allow(clippy::too_many_arguments)]
        extern "C" fn forward($($word: usize,)* $($float: f64,)* number: f64) -> CUresult {
            type Any = extern "C" fn($($word: usize,)* $($float: f64),*) -> CUresult;
            let Some(target) = TARGETS.get(number.to_bits() as usize) else { return NOT_FOUND };
            // SAFETY: it is a function of the driver, which gets each register and word where the caller put it.
            let function = unsafe { core::mem::transmute::<usize, Any>(target.address.load(Acquire)) };
            // Without `black_box` the call could become a jump, which may write to words that are not arguments.
            core::hint::black_box(on_card(target.obstacle.get(), || function($($word,)* $($float),*)))
        }
    };
}

forwarding!(a b c d e f g h i j k l m n o p q r s t u v; x0 x1 x2 x3 x4 x5 x6);

fn stub(number: usize) -> usize {
    (&raw const gpuslice_stubs).addr() + number * STUB_BYTES
}

/// Returns the function's stub, and gives it the first free one if it has none yet. None means that all are taken.
pub fn stub_for(function: usize, name: &[u8]) -> Option<usize> {
    for (number, target) in TARGETS.iter().enumerate() {
        let owner = match target.address.load(Acquire) {
            // Another thread may take the free stub first, for this function or for another.
            0 => target.address.compare_exchange(0, function, AcqRel, Acquire).err().unwrap_or(function),
            owner => owner,
        };
        if owner != function {
            continue;
        }
        let obstacle = obstacle_of(name);
        if obstacle != Obstacle::None {
            target.obstacle.set(obstacle);
        }
        return Some(stub(number));
    }
    None
}

/// A library whose functions get stubs.
struct Covered {
    library: &'static Library,
    prefix: &'static [u8],
    is_done: Mutex<bool>,
}

static LIBRARIES: [Covered; 2] = [
    Covered { library: &CUDA, prefix: b"cu", is_done: Mutex::new(false) },
    Covered { library: &NVML, prefix: b"nvml", is_done: Mutex::new(false) },
];

impl Covered {
    fn has(&self, name: &CStr) -> bool {
        let rest = name.to_bytes().strip_prefix(self.prefix);
        // `nvmlErrorString` returns a pointer where the others return a code, and it needs no card.
        matches!(rest, Some([b'A'..=b'Z', ..])) && name != c"nvmlErrorString"
    }

    /// Does nothing until the library is loaded, and nothing the second time.
    fn cover(&self) {
        let Some(library) = Loaded::of(self.library) else { return };
        // The shim's own imports are looked up now, since later lookups would give the stubs.
        driver::resolve_all();
        let mut is_done = self.is_done.lock();
        if *is_done {
            return;
        }
        *is_done = true;
        let unhooked =
            library.functions().filter(|own| self.has(own.name) && !search::is_own_export(own.name));
        for Function { name, address, line } in unhooked {
            if let Some(stub) = stub_for(address, name.to_bytes()) {
                // A call that gets past the barrier is still found, by `suspension::blocked`.
                let _ = Entry::new(library.base(), line).point_to(stub);
            }
        }
        let Some(code) = library.code() else { return };
        let stub_of = |function: usize| {
            if !code.contains(&function) {
                return None;
            }
            TARGETS.iter().position(|target| target.address.load(Acquire) == function).map(stub)
        };
        loaded::rebind(library.base(), &stub_of);
    }
}

pub fn cover_all() {
    LIBRARIES.iter().for_each(Covered::cover);
}

/// In a suspendable tenant, gives stubs to the library that has `name`, before `dlsym` looks for that name.
///
/// # Safety
/// `name` must be null or a C string.
pub unsafe fn before_lookup(name: *const c_char) {
    // SAFETY: the caller's promise. Sanitizers call this before their `strlen` works, but with no such name.
    let name = unsafe {
        if name.is_null() || !matches!(*name as u8, b'c' | b'n') || !matches!(*name.add(1) as u8, b'u' | b'v')
        {
            return;
        }
        CStr::from_ptr(name)
    };
    let Some(owner) = LIBRARIES.iter().find(|library| library.has(name)) else { return };
    if folder::is_suspendable() {
        owner.cover();
    }
}
