//! The C library's ways to change the environment. They wait for a change of the shim's, and do nothing else.

use super::next::real;
use crate::sys;
use core::ffi::{c_char, c_int};

macro_rules! changing {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the C library's function of this name has this type, and the arguments are the program's.
            unsafe {
                let real: unsafe extern "C" fn($($type),*) -> c_int = core::mem::transmute(real!($name));
                sys::one_change_at_a_time(|| real($($argument),*))
            }
        }
    )*};
}

changing! {
    fn setenv(name: *const c_char, value: *const c_char, overwrites: c_int);
    fn putenv(entry: *mut c_char);
    fn unsetenv(name: *const c_char);
    fn clearenv();
}
