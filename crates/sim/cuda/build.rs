fn main() {
    // Like NVIDIA's library, it answers `cuGetProcAddress` with its own functions whatever is preloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}
