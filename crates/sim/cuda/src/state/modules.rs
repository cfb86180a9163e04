//! Modules, their functions, and the linker's unfinished images.

use super::table::Table;
use crate::device::Holding;
use crate::ffi::{Address, Handle};

pub struct Module {
    pub context: Handle,
    pub text: String,
    /// None until it is loaded, which for a library is at its first use.
    pub globals: Option<(Address, Holding)>,
}

#[derive(Clone)]
pub struct Function {
    pub module: Handle,
    pub name: String,
    pub local_bytes: u64,
    pub uses_heap: bool,
    /// Known only for PTX.
    pub argument_sizes: Vec<u64>,
    /// A library's kernel, which only launches take in the place of a function.
    pub is_kernel: bool,
    /// For the launches of CUDA 3.
    pub block: [u32; 3],
}

#[derive(Default)]
pub struct Modules {
    pub modules: Table<Module>,
    pub functions: Table<Function>,
}

impl Modules {
    pub fn forget_context(&mut self, context: Handle) {
        self.modules.0.retain(|_, module| module.context != context);
        self.forget_orphans();
    }

    pub fn forget_orphans(&mut self) {
        self.functions.0.retain(|_, function| self.modules.0.contains_key(&function.module));
    }
}

#[derive(Default)]
pub struct Link {
    pub image: Vec<u8>,
}
