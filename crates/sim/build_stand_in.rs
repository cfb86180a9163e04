//! The build script of both stand-in libraries. It declares each public function that their source does not.

#[path = "src/interface/mod.rs"]
mod interface;

use std::collections::BTreeSet;
use std::{env, fs, path::Path};

/// The text of all files in a folder and its subfolders.
fn source_in(folder: &Path) -> String {
    let mut source = String::new();
    for entry in fs::read_dir(folder).expect("a source folder") {
        let path = entry.expect("a source folder's entry").path();
        if path.is_dir() {
            source += &source_in(&path);
        } else {
            source += &fs::read_to_string(path).expect("a source file");
        }
    }
    source
}

/// Every word that follows `fn` or `|`, as the names in an `api!` do.
fn declared() -> BTreeSet<String> {
    let source = source_in(Path::new("src"));
    let words: Vec<&str> = source.split(|letter: char| letter.is_whitespace() || letter == '(').collect();
    words.windows(2).filter(|pair| ["fn", "|"].contains(&pair[0])).map(|pair| pair[1].into()).collect()
}

fn main() {
    println!("cargo::rerun-if-changed=src");
    let is_cuda = env::var("CARGO_PKG_NAME").is_ok_and(|name| name.ends_with("cuda"));
    // As with NVIDIA's libraries, the driver's calls to itself pass by anything that is preloaded, and NVML's do not.
    let flags = if is_cuda { "-soname,libcuda.so.1,-Bsymbolic" } else { "-soname,libnvidia-ml.so.1" };
    let public: Vec<_> = if is_cuda { interface::cuda().collect() } else { interface::nvml().collect() };
    println!("cargo::rustc-cdylib-link-arg=-Wl,{flags},-z,nodelete");
    let declared = declared();
    let missing = public.into_iter().filter(|(name, _)| !declared.contains(*name));
    let stubs: String = missing.map(|(name, _)| format!("fn {name}() {{ refuse({name:?}) }}\n")).collect();
    let path = Path::new(&env::var("OUT_DIR").expect("Cargo sets it")).join("unmodelled.rs");
    fs::write(path, format!("api! {{\n{stubs}}}\n")).expect("room in the build folder");
}
