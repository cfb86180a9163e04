//! The C library's function behind a hook of the same name.

pub extern "C" fn absent() -> core::ffi::c_int {
    -1
}

/// Gives the address of the C library's function `$name`, or that of `absent` if there is none.
macro_rules! real {
    ($name:ident) => {{
        use $crate::sys::{elf::search, loader};
        static ADDRESS: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);
        loader::cached(&ADDRESS, || search::next(stringify!($name).as_bytes()))
            .unwrap_or(super::next::absent as *const () as usize)
    }};
}

pub(super) use real;
