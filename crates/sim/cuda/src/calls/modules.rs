//! Modules. PTX is only skimmed, for what takes memory; any other image holds every function.

use crate::driver::driver;
use crate::ffi::{Address, Error, Handle, Outcome, Ptr};
use crate::ptx::{argument_sizes, byte_arrays, globals};
use crate::state::modules::{Function, Module};
use std::ffi::c_char;

fn load(made: Ptr<Handle>, text: String) -> Outcome {
    let mut driver = driver()?;
    let module = driver.modules.modules.add(Module { context: 0, text, globals: None });
    if let Err(error) = driver.load_module(module) {
        driver.modules.modules.0.remove(&module);
        return Err(error);
    }
    made.set(module)
}

fn unload(module: Handle) -> Outcome {
    let mut driver = driver()?;
    let module = driver.modules.modules.remove(module)?;
    driver.modules.forget_orphans();
    match module.globals {
        Some((address, _)) => driver.regions.remove(address),
        None => Ok(()),
    }
}

fn find_function(found: Ptr<Handle>, module: Handle, name: Ptr<c_char>, is_kernel: bool) -> Outcome {
    let modules = &mut driver()?.modules;
    let name = name.text()?;
    // Assumed, since Taichi asks at each launch: a function has one handle.
    let is_sought =
        |known: &Function| known.module == module && known.name == name && known.is_kernel == is_kernel;
    if let Some((&handle, _)) = modules.functions.0.iter().find(|(_, known)| is_sought(known)) {
        return found.set(handle);
    }
    let text = &modules.modules.get(module)?.text;
    let mut entries = text.split(".entry ").skip(1);
    let body = match entries.find(|entry| entry.split('(').next().map(str::trim) == Some(&name)) {
        None if text.contains(".version") => return Err(Error::NotFound),
        body => body.unwrap_or_default(),
    };
    let local_bytes = byte_arrays(body, ".local .align").map(|(_, size)| size).sum();
    let function = Function {
        module,
        name,
        local_bytes,
        uses_heap: body.contains("malloc"),
        argument_sizes: argument_sizes(body),
        is_kernel,
        block: [256, 1, 1],
    };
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
        let mut driver = driver()?;
        let name = name.text()?;
        let module = driver.modules.modules.get(module)?;
        let mut address = module.globals.as_ref().ok_or(Error::NotFound)?.0;
        for (global, size) in globals(&module.text) {
            if global == name {
                found.offer(address)?;
                return bytes.offer(size);
            }
            address += size;
        }
        Err(Error::NotFound)
    }
}
