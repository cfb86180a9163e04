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

/// In a body, `$call()` calls the library's function with the same arguments, and `$on(stream)`
/// gives the stream that a handle means. Where the library lacks the function, it fails with `$absent`.
macro_rules! hooks {
    ($library:ident, $absent:expr, $call:ident, $on:ident; $(fn $($name:ident)|+ ($($arguments:tt)*) => $body:expr;)*) => {
        $(hooks!(@each $library, $absent, $call, $on, [$($name)+] ($($arguments)*) $body);)*
        pub static HOOKS: &[super::Hook] = &[$($(
            super::Hook { name: stringify!($name), real: &$name::REAL, address: || $name as *const () as usize },
        )+)*];
    };
    (@each $library:ident, $absent:expr, $call:ident, $on:ident, [$($name:ident)+] $arguments:tt $body:expr) => {
        $(hooks!(@one $library, $absent, $call, $on, $name $arguments $body);)+
    };
    (@one $library:ident, $absent:expr, $call:ident, $on:ident, $name:ident ($($argument:ident: $type:ty),*) $body:expr) => {
        mod $name {
            use crate::library::{$library, Symbol};
            pub static REAL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        #[allow(unused_variables)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            type Function = extern "C" fn($($type),*) -> c_int;
            let Some(address) = $name::REAL.address() else { return $absent };
            // SAFETY: the library's export of this name has this type, as a test holds against its header.
            let real = unsafe { core::mem::transmute::<usize, Function>(address) };
            let $call = || crate::cuda::outcome(real($($argument),*));
            let $on = |stream| if stream == 0 { const { super::default_stream(stringify!($name)) } } else { stream };
            let outcome: crate::cuda::Outcome = $body;
            outcome.err().unwrap_or(0)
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
