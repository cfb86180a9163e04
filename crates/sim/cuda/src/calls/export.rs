//! The macro that turns a Rust function into an export of the library.

/// Declares exports. A function may have several names, such as that of its per-thread form.
macro_rules! api {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(api!(@each [$($name)+] ($($arguments)*) $body);)*
        pub const EXPORTS: &[$crate::ffi::Export] = &[$($(
            $crate::ffi::Export { name: stringify!($name), address: || $name as *const () as usize },
        )+)*];
    };
    (@each [$($name:ident)+] $arguments:tt $body:block) => { $(api!(@one $name $arguments $body);)+ };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> i32 {
            fn body($($argument: $type),*) -> $crate::ffi::Outcome $body
            const IS_PER_THREAD: bool = $crate::ffi::is_per_thread(stringify!($name));
            if const { !$crate::ffi::is_checkpoint_call(stringify!($name)) } {
                $crate::process_state::wait_while_locked();
            }
            if IS_PER_THREAD {
                $crate::ffi::PER_THREAD_FORM.set(true);
            }
            let outcome = body($($argument),*);
            if IS_PER_THREAD {
                $crate::ffi::PER_THREAD_FORM.set(false);
            }
            $crate::ffi::code_of(outcome)
        }
    };
}
