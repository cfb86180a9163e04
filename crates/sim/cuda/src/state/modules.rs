//! Modules, their functions, and the linker's unfinished images.

use super::table::Table;
use crate::device::Holding;
use crate::ffi::{Address, Handle};

pub struct Module {
    pub context: Handle,
    pub text: String,
    /// This is None until the module is loaded. A library is loaded at its first use.
    pub globals: Option<(Address, Holding)>,
}

#[derive(Clone)]
pub struct Function {
    pub module: Handle,
    pub name: String,
    pub local_bytes: u64,
    pub uses_heap: bool,
    /// The sizes are known only for PTX.
    pub argument_sizes: Vec<u64>,
    /// This is a library's kernel. Of the calls that take a function, only launches accept one.
    pub is_kernel: bool,
    /// The block's shape, which the launches of CUDA 3 set in a call of its own.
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
