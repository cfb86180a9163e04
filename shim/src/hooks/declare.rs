//! A hook is declared once. Its export, the `dlsym` and `cuGetProcAddress` routes and the test against the
//! headers all follow from the declaration.

use super::joining;
use crate::driver::cuda::{CUstream, LEGACY_STREAM, Outcome, PER_THREAD_STREAM};
use crate::driver::nvml;
use crate::sys::loader::Symbol;
use crate::tenant::auto;
use crate::tenant::standing::{self, Standing};

pub struct Hook {
    pub real: &'static Symbol,
    pub address: fn() -> usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `cuInit`, or a way to find that.
    LeadsToInit,
    /// A question about a card, for which no slice is needed.
    Look,
    Driver,
    Nvml,
}

impl Kind {
    pub const fn of(name: &str) -> Self {
        match name.as_bytes() {
            b"cuInit" | b"cuGetProcAddress" | b"cuGetProcAddress_v2" => Self::LeadsToInit,
            b"cuDeviceGet" | b"cuDeviceTotalMem_v2" => Self::Look,
            [b'n', b'v', b'm', b'l', ..] => Self::Nvml,
            _ => Self::Driver,
        }
    }

    /// Returns whether a call goes straight to the library. Under `gpuslice auto`, this may first book a slice.
    #[inline(always)]
    pub fn stands_aside(self, name: &str) -> Outcome<bool> {
        if standing::is(Standing::InTenant) { Ok(false) } else { self.stands_aside_without_slice(name) }
    }

    #[cold]
    fn stands_aside_without_slice(self, name: &str) -> Outcome<bool> {
        match self {
            Self::LeadsToInit => return Ok(standing::is(Standing::Aside)),
            Self::Look if standing::is(Standing::Looking) => return Ok(false),
            Self::Driver if standing::is(Standing::Looking) => joining::book()?,
            Self::Nvml => auto::nvml_notes::note_call(name),
            Self::Look | Self::Driver => {}
        }
        Ok(!standing::is(Standing::InTenant))
    }

    /// Does what must come before a hook's body.
    #[inline(always)]
    pub fn prepare(self) -> Outcome {
        match self {
            Self::LeadsToInit => {}
            Self::Look if standing::is(Standing::Looking) => {}
            Self::Look | Self::Driver => joining::ensure()?,
            Self::Nvml => nvml::bind_to_itself(),
        }
        Ok(())
    }
}

/// Returns the stream that a null handle means to the function of this name.
pub const fn default_stream(name: &str) -> CUstream {
    match name.as_bytes() {
        [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'] => PER_THREAD_STREAM,
        _ => LEGACY_STREAM,
    }
}

/// Returns whether the hook of this name can answer while the process is suspended.
pub const fn wakes_nobody(name: &str) -> bool {
    matches!(name.as_bytes(), b"cuMemGetInfo_v2" | b"cuDeviceTotalMem_v2" | [b'n', b'v', b'm', b'l', ..])
}

/// In a body, `$call()` calls the library's function with the same arguments, and `$on(stream)`
/// gives the stream that a handle means. Where the library lacks the function, it fails with `$absent`.
/// Where the condition after `unless` holds, the hook jumps straight to the library's function.
macro_rules! hooks {
    ($library:ident, $absent:expr, $call:ident, $on:ident;
        $(fn $($name:ident)|+ ($($arguments:tt)*) => $body:expr $(, unless $direct:expr)?;)*) => {
        $(hooks!(@each $library, $absent, $call, $on, [$($name)+] ($($arguments)*) $body, false $(|| $direct)?);)*
        pub static HOOKS: &[super::declare::Hook] = &[$($(
            super::declare::Hook { real: &$name::REAL, address: || $name as *const () as usize },
        )+)*];
    };
    (@each $library:ident, $absent:expr, $call:ident, $on:ident, [$($name:ident)+] $arguments:tt $body:expr, $direct:expr) => {
        $(hooks!(@one $library, $absent, $call, $on, $name $arguments $body, $direct);)+
    };
    (@one $library:ident, $absent:expr, $call:ident, $on:ident, $name:ident ($($argument:ident: $type:ty),*) $body:expr,
        $direct:expr) => {
        #[allow(non_snake_case)]
        mod $name {
            use crate::{driver::$library, sys::loader::Symbol};
            pub static REAL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        #[allow(unused_variables, non_snake_case, clippy::too_many_arguments)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            use super::declare::Kind;
            const KIND: Kind = Kind::of(stringify!($name));
            const WAKES: bool = !super::declare::wakes_nobody(stringify!($name));

            fn real(address: usize) -> extern "C" fn($($type),*) -> c_int {
                // SAFETY: the library's export of this name has this type, as a test holds against its header.
                unsafe { core::mem::transmute(address) }
            }

            #[inline(never)]
            extern "C" fn hooked($($argument: $type),*) -> c_int {
                let Some(address) = $name::REAL.address() else { return $absent };
                match KIND.stands_aside(stringify!($name)) {
                    Ok(true) => return real(address)($($argument),*),
                    Ok(false) => {}
                    Err(code) => return code,
                }
                if let Err(code) = KIND.prepare() {
                    return code;
                }
                let once = || crate::driver::cuda::outcome(real(address)($($argument),*));
                let $call = || match once() {
                    Err(crate::driver::cuda::OUT_OF_MEMORY) if WAKES => crate::suspension::room::retry_with_quota(once),
                    outcome => outcome,
                };
                let $on = |stream| if stream == 0 { const { super::declare::default_stream(stringify!($name)) } } else { stream };
                let outcome: crate::driver::cuda::Outcome = $body;
                if KIND == Kind::Nvml && super::view::may_be_another_card(outcome) {
                    return super::view::of_machine(once).err().unwrap_or(0);
                }
                if KIND != Kind::Nvml && outcome == Err(crate::driver::cuda::OUT_OF_MEMORY) {
                    crate::memory::quota::explain_refusal();
                }
                outcome.err().unwrap_or(0)
            }

            #[inline(always)]
            fn chosen($($argument: $type),*) -> extern "C" fn($($type),*) -> c_int {
                $name::REAL.known().filter(|_| $direct).map_or(hooked as extern "C" fn($($type),*) -> c_int, real)
            }

            #[inline(never)]
            extern "C" fn through_barrier($($argument: $type),*) -> c_int {
                let obstacle = const { gpuslice_shim_logic::obstacles::obstacle_of(stringify!($name).as_bytes()) };
                crate::suspension::room::on_card(obstacle, || chosen($($argument),*)($($argument),*))
            }

            let is_suspendable = WAKES && crate::suspension::barrier::own().is_some();
            (if is_suspendable { through_barrier } else { chosen($($argument),*) })($($argument),*)
        }
    };
}
pub(super) use hooks;
