//! The functions of the driver and of NVML that the shim calls for itself. Those calls never pass through the hooks.

mod calls;
pub mod captures;
pub mod cuda;
pub mod kernels;
mod libraries;
pub mod nvml;

pub use calls::*;
pub use libraries::{CUDA, NVML};

/// Looks up every import. A lookup takes the loader's lock, and a library's constructor may call the driver with that
/// held. So all lookups are made before any lock of ours is taken, and before a table of symbols is changed.
pub fn resolve_all() {
    let imports = calls::IMPORTS.iter().chain(kernels::IMPORTS).chain(nvml::IMPORTS);
    for symbol in imports {
        // The symbol remembers its address, or that it is absent.
        symbol.address();
    }
    nvml::bind_to_itself();
}
