//! Modules. PTX is only skimmed, for what takes memory; any other image holds every function.

use crate::contexts;
use crate::driver::{Driver, Holding, PAGE, Table, driver, round_up};
use crate::ffi::{Address, Error, Handle, Outcome, Ptr};
use std::ffi::c_char;

pub struct Module {
    context: Handle,
    text: String,
    /// None until it is loaded, which for a library is at its first use.
    globals: Option<(Address, Holding)>,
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
    modules: Table<Module>,
    pub functions: Table<Function>,
}

impl Modules {
    pub fn forget_context(&mut self, context: Handle) {
        self.modules.0.retain(|_, module| module.context != context);
        self.forget_orphans();
    }

    fn forget_orphans(&mut self) {
        self.functions.0.retain(|_, function| self.modules.0.contains_key(&function.module));
    }
}

/// Names and sizes from declarations such as `.global .align 8 .b8 table[1024];`.
fn byte_arrays<'a>(ptx: &'a str, space: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
    ptx.split(';').filter(move |statement| statement.contains(space)).filter_map(|statement| {
        let (name, size) = statement.rsplit_once(".b8 ")?.1.split_once('[')?;
        Some((name, size.split(']').next()?.parse().ok()?))
    })
}

fn globals(ptx: &str) -> impl Iterator<Item = (&str, u64)> {
    byte_arrays(ptx, ".global .align").chain(byte_arrays(ptx, ".const .align"))
}

/// From a list such as `name(.param .u32 rounds, .param .u64 total)`.
fn argument_sizes(entry: &str) -> Vec<u64> {
    let bytes = |argument: &str| {
        let bits =
            argument.split_whitespace().next()?.trim_start_matches(|letter: char| !letter.is_ascii_digit());
        Some(bits.parse::<u64>().ok()? / 8)
    };
    entry.split(')').next().unwrap_or_default().split(".param").skip(1).map_while(bytes).collect()
}

impl Driver {
    pub fn load_module(&mut self, handle: Handle) -> Outcome {
        let (device, module) = (self.contexts.current()?.device, self.modules.modules.get(handle)?);
        if module.globals.is_none() {
            let bytes = round_up(globals(&module.text).map(|(_, size)| size).sum(), PAGE)?;
            let holding = device.hold(bytes)?;
            (module.context, module.globals) =
                (contexts::current(), Some((self.regions.add(bytes, false)?, holding)));
        }
        Ok(())
    }
}

fn load(made: Ptr<Handle>, text: String) -> Outcome {
    let mut driver = driver()?;
    let module = driver.modules.modules.add(Module { context: 0, text, globals: None });
    driver.load_module(module).inspect_err(|_| _ = driver.modules.modules.remove(module))?;
    made.set(module)
}

fn unload(module: Handle) -> Outcome {
    let mut driver = driver()?;
    let module = driver.modules.modules.remove(module)?;
    driver.modules.forget_orphans();
    module.globals.map_or(Ok(()), |(address, _)| driver.regions.remove(address))
}

fn find_function(found: Ptr<Handle>, module: Handle, name: Ptr<c_char>, is_kernel: bool) -> Outcome {
    let (modules, name) = (&mut driver()?.modules, name.text()?);
    // Assumed, since Taichi asks at each launch: a function has one handle.
    let is_it =
        |known: &Function| known.module == module && known.name == name && known.is_kernel == is_kernel;
    if let Some((&handle, _)) = modules.functions.0.iter().find(|(_, known)| is_it(known)) {
        return found.set(handle);
    }
    let text = &modules.modules.get(module)?.text;
    let mut entries = text.split(".entry ").skip(1);
    let body = match entries.find(|entry| entry.split('(').next().map(str::trim) == Some(&name)) {
        None if text.contains(".version") => return Err(Error::NotFound),
        body => body.unwrap_or_default(),
    };
    let local_bytes = byte_arrays(body, ".local .align").map(|(_, size)| size).sum();
    let (uses_heap, argument_sizes) = (body.contains("malloc"), argument_sizes(body));
    let function =
        Function { module, name, local_bytes, uses_heap, argument_sizes, is_kernel, block: [256, 1, 1] };
    found.set(modules.functions.add(function))
}

api! {
    fn cuModuleLoadData | cuModuleLoadFatBinary(made: Ptr<Handle>, image: Ptr<c_char>) {
        load(made, image.text()?)
    }
    fn cuModuleLoadDataEx(made: Ptr<Handle>, image: Ptr<c_char>, _count: u32, _options: usize, _values: usize) {
        load(made, image.text()?)
    }
    fn cuModuleLoad(made: Ptr<Handle>, path: Ptr<c_char>) {
        let image = std::fs::read(path.text()?).map_err(|_| Error::FileNotFound)?;
        load(made, String::from_utf8_lossy(&image).into_owned())
    }
    fn cuModuleUnload(module: Handle) {
        unload(module)
    }
    fn cuModuleGetFunction(found: Ptr<Handle>, module: Handle, name: Ptr<c_char>) {
        find_function(found, module, name, false)
    }
    // A library is a module that is loaded late, into the first context that uses it.
    fn cuLibraryLoadData(
        made: Ptr<Handle>, image: Ptr<c_char>, _jit: usize, _jit_values: usize, _jit_count: u32, _options: usize,
        _values: usize, _count: u32,
    ) {
        made.set(driver()?.modules.modules.add(Module { context: 0, text: image.text()?, globals: None }))
    }
    fn cuLibraryGetModule(found: Ptr<Handle>, library: Handle) {
        driver()?.load_module(library)?;
        found.set(library)
    }
    fn cuLibraryGetKernel(found: Ptr<Handle>, library: Handle, name: Ptr<c_char>) {
        find_function(found, library, name, true)
    }
    fn cuKernelGetFunction(found: Ptr<Handle>, kernel: Handle) {
        let mut driver = driver()?;
        let function = Function { is_kernel: false, ..driver.modules.functions.get(kernel)?.clone() };
        driver.load_module(function.module)?;
        found.set(driver.modules.functions.add(function))
    }
    fn cuLibraryUnload(library: Handle) {
        unload(library)
    }
    fn cuModuleGetGlobal_v2(found: Ptr<Address>, bytes: Ptr<u64>, module: Handle, name: Ptr<c_char>) {
        let (mut driver, name) = (driver()?, name.text()?);
        let module = driver.modules.modules.get(module)?;
        let mut address = module.globals.as_ref().ok_or(Error::NotFound)?.0;
        for (global, size) in globals(&module.text) {
            if global == name {
                let _ = (found.set(address), bytes.set(size));
                return Ok(());
            }
            address += size;
        }
        Err(Error::NotFound)
    }
}
