//! NVIDIA's two libraries.

use crate::sys::loader::Library;

pub static CUDA: Library = Library::new(c"libcuda.so.1");
pub static NVML: Library = Library::new(c"libnvidia-ml.so.1");

/// Declares functions of a library that the shim calls. An absent one fails with `$absent`.
macro_rules! imports {
    ($library:ident, $absent:expr; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        pub(super) static IMPORTS: &[&$crate::sys::loader::Symbol] = &[$(&$name::SYMBOL),*];
        $(
        #[allow(non_snake_case)]
        mod $name {
            use $crate::sys::loader::Symbol;
            pub static SYMBOL: Symbol = Symbol::new(&super::$library, concat!(stringify!($name), "\0"));
        }

        #[allow(non_snake_case)]
        unsafe fn $name($($argument: $type),*) -> Result<(), core::ffi::c_int> {
            type Function = unsafe extern "C" fn($($type),*) -> core::ffi::c_int;
            let address = $name::SYMBOL.address().ok_or($absent)?;
            // SAFETY: a test holds the declaration against the header; the arguments are the caller's promise.
            $crate::driver::cuda::outcome(unsafe { core::mem::transmute::<usize, Function>(address)($($argument),*) })
        }
        )*
    };
}
pub(super) use imports;

/// Makes a call with one result. `$out` names the pointer to it.
macro_rules! ask {
    ($out:ident => $call:expr) => {{
        let mut value = Default::default();
        let $out = &raw mut value;
        // SAFETY: the result is writable and of the size that the call fills. Handles are live.
        unsafe { $call }.map(|()| value)
    }};
}
pub(super) use ask;
