//! Every function that the shim replaces, declared once. The export, the `dlsym` and
//! `cuGetProcAddress` routes and the test against the headers all follow from the declaration.
#![allow(non_snake_case, clippy::too_many_arguments)]

use crate::cuda::{CUstream, LEGACY_STREAM, PER_THREAD_STREAM};
use crate::route::Hook;

/// The stream that a null handle means in the form of this name.
const fn default_stream(name: &str) -> CUstream {
    match name.as_bytes() {
        [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'] => PER_THREAD_STREAM,
        _ => LEGACY_STREAM,
    }
}

/// Whether it is `cuInit`, or a way to find that.
const fn leads_to_init(name: &str) -> bool {
    matches!(name.as_bytes(), b"cuInit" | b"cuGetProcAddress" | b"cuGetProcAddress_v2")
}

/// Whether its hook can answer while the process is suspended.
const fn wakes_nobody(name: &str) -> bool {
    matches!(name.as_bytes(), b"cuMemGetInfo_v2" | b"cuDeviceTotalMem_v2" | [b'n', b'v', b'm', b'l', ..])
}

/// In a body, `$call()` calls the library's function with the same arguments, and `$on(stream)`
/// gives the stream that a handle means. Where the library lacks the function, it fails with `$absent`.
/// Where the condition after `unless` holds, the hook jumps straight to the library's function.
macro_rules! hooks {
    ($library:ident, $absent:expr, $call:ident, $on:ident;
        $(fn $($name:ident)|+ ($($arguments:tt)*) => $body:expr $(, unless $direct:expr)?;)*) => {
        $(hooks!(@each $library, $absent, $call, $on, [$($name)+] ($($arguments)*) $body, false $(|| $direct)?);)*
        pub static HOOKS: &[super::Hook] = &[$($(
            super::Hook { real: &$name::REAL, address: || $name as *const () as usize },
        )+)*];
    };
    (@each $library:ident, $absent:expr, $call:ident, $on:ident, [$($name:ident)+] $arguments:tt $body:expr, $direct:expr) => {
        $(hooks!(@one $library, $absent, $call, $on, $name $arguments $body, $direct);)+
    };
    (@one $library:ident, $absent:expr, $call:ident, $on:ident, $name:ident ($($argument:ident: $type:ty),*) $body:expr,
        $direct:expr) => {
        mod $name {
            use crate::library::{$library, Symbol};
            pub static REAL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        #[allow(unused_variables)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            const WAKES: bool = !super::wakes_nobody(stringify!($name));

            fn real(address: usize) -> extern "C" fn($($type),*) -> c_int {
                // SAFETY: the library's export of this name has this type, as a test holds against its header.
                unsafe { core::mem::transmute(address) }
            }

            #[inline(never)]
            extern "C" fn hooked($($argument: $type),*) -> c_int {
                let Some(address) = $name::REAL.address() else { return $absent };
                if crate::auto::stands_aside(const { super::leads_to_init(stringify!($name)) }) {
                    return real(address)($($argument),*);
                }
                let once = || crate::cuda::outcome(real(address)($($argument),*));
                let $call = || match once() {
                    Err(crate::cuda::OUT_OF_MEMORY) if WAKES => crate::suspension::room::retry_with_quota(once),
                    outcome => outcome,
                };
                let $on = |stream| if stream == 0 { const { super::default_stream(stringify!($name)) } } else { stream };
                let outcome: crate::cuda::Outcome = $body;
                let is_cuda = core::ptr::eq(&crate::library::$library, &crate::library::CUDA);
                if is_cuda && outcome == Err(crate::cuda::OUT_OF_MEMORY) {
                    crate::memory::explain_refusal();
                }
                outcome.err().unwrap_or(0)
            }

            #[inline(always)]
            fn chosen($($argument: $type),*) -> extern "C" fn($($type),*) -> c_int {
                $name::REAL.known().filter(|_| $direct).map_or(hooked as extern "C" fn($($type),*) -> c_int, real)
            }

            #[inline(never)]
            extern "C" fn gated($($argument: $type),*) -> c_int {
                let obstacle = const { gpuslice_shim_logic::obstacles::obstacle_of(stringify!($name).as_bytes()) };
                crate::suspension::entries::on_card(obstacle, || chosen($($argument),*)($($argument),*))
            }

            let is_gated = WAKES && crate::suspension::gate::own().is_some();
            (if is_gated { gated } else { chosen($($argument),*) })($($argument),*)
        }
    };
}

mod compute;
mod memory;
mod nvml;

pub fn of_driver() -> impl Iterator<Item = &'static Hook> {
    memory::HOOKS.iter().chain(compute::HOOKS)
}

pub fn all() -> impl Iterator<Item = &'static Hook> {
    of_driver().chain(nvml::HOOKS)
}
