fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnvidia-ml.so.1,-Bsymbolic,-z,nodelete");
}
