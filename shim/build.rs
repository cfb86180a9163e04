fn main() {
    // defs: a missing symbol fails the build rather than every process.
    // nodelete: the watcher thread and the exit handler outlive any `dlclose`.
    // Not plain -Bsymbolic, which would put the shim first in its own `RTLD_DEFAULT` lookups.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,defs,-z,nodelete,-Bsymbolic-functions");
    // The file is also a program: see `suspension/lookout.rs`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--entry=gpuslice_start");
}
