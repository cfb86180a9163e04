//! Builds the three shared libraries and the simulated MPS with a Cargo of their own: stable Cargo cannot depend on a
//! `cdylib`, and the shim must be an aborting build whatever the outer profile is.

use std::{env, path::PathBuf, process::Command};

const PACKAGES: [&str; 4] = ["gpuslice-shim", "gpuslice-sim-cuda", "gpuslice-sim-nvml", "gpuslice-sim-mps"];
const SOURCES: [&str; 6] =
    ["shim", "crates/abi", "crates/sim", "crates/timeshare/src", "Cargo.toml", "Cargo.lock"];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}

fn main() {
    let root = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("../..");
    let target = variable("TARGET");
    let folder = PathBuf::from(variable("OUT_DIR")).join("target");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", root.join(source).display());
    }
    let built = Command::new(variable("CARGO"))
        .args(["build", "--quiet", "--profile", "payload", "--target", &target, "--target-dir"])
        .arg(&folder)
        .args(PACKAGES.map(|package| format!("--package={package}")))
        .current_dir(&root)
        // Clippy, coverage and CPU flags are meant for the binary. The shim goes into any process.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .status()
        .expect("Cargo can be run");
    assert!(built.success(), "the shim or the simulator did not build");
    println!("cargo::rustc-env=PAYLOAD={}", folder.join(target).join("payload").display());
}
