//! Passes a privileged container's slice on to the containers that it runs itself. They are started through
//! `nvidia-container-runtime`, so this code takes that program's place, and calls runc.

use anyhow::{Context, Result};
use gpuslice_daemon::containers::edits::{Edits, Mount, VISIBLE_DEVICES};
use gpuslice_daemon::write_atomically;
use nix::sys::stat::{major, minor};
use serde_json::{Value, json};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{fs, process::Command};

const FOLDER: &str = "/run/gpuslice/nested";
const RUNTIME: &str = "/usr/bin/nvidia-container-runtime";
const SCRIPT: &str = "runtime";
const EDITS: &str = "edits.json";
const LOADER: &str = "ld-linux";

/// `folder` is the one that `install` fills.
pub fn mounts(folder: &Path) -> [Mount; 2] {
    [Mount::new(FOLDER, folder, true), Mount::new(RUNTIME, &folder.join(SCRIPT), true)]
}

/// Fills `folder` with the edits and a copy of this binary. The container's C library may be older than the
/// binary needs, so our own is copied too.
pub fn install(folder: &Path, edits: &Edits) -> Result<()> {
    fs::create_dir_all(folder)?;
    write_atomically(&folder.join(EDITS), &serde_json::to_vec(edits)?, 0o644)?;
    if folder.join(SCRIPT).exists() {
        return Ok(());
    }
    fs::copy("/proc/self/exe", folder.join("gpuslice"))?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let files: std::collections::BTreeSet<&str> =
        maps.lines().filter_map(|line| line.split_whitespace().nth(5)).collect();
    for file in files {
        let name = file.rsplit('/').next().unwrap_or_default();
        if name.starts_with(LOADER) {
            fs::copy(file, folder.join(LOADER))?;
        } else if ["libc.so.6", "libm.so.6", "libgcc_s.so.1"].contains(&name) {
            fs::copy(file, folder.join(name))?;
        }
    }
    let script = format!(
        "#!/bin/sh\nexec {FOLDER}/{LOADER} --library-path {FOLDER} {FOLDER}/gpuslice nested-runtime -- \"$@\"\n"
    );
    Ok(write_atomically(&folder.join(SCRIPT), script.as_bytes(), 0o755)?)
}

/// The bundle's folder among runc's arguments. None unless runc is to make a container.
fn bundle_in(words: &[OsString]) -> Option<PathBuf> {
    let words: Vec<&str> = words.iter().filter_map(|word| word.to_str()).collect();
    let command = words.iter().position(|word| ["create", "run", "exec"].contains(word))?;
    if words[command] == "exec" {
        return None;
    }
    let rest = &words[command..];
    let given = rest.iter().enumerate().find_map(|(at, word)| match word.split_once('=') {
        Some(("--bundle" | "-b", folder)) => Some(folder),
        _ if ["--bundle", "-b"].contains(word) => rest.get(at + 1).copied(),
        _ => None,
    });
    Some(given.unwrap_or(".").into())
}

fn push(list: &mut Value, entry: Value) {
    *list = list.as_array().into_iter().flatten().cloned().chain([entry]).collect();
}

/// Adds the edits to a container's spec. Every container gets the shim. As with NVIDIA's runtime, the
/// container's `NVIDIA_VISIBLE_DEVICES` says whether it gets cards.
fn edit(spec: &mut Value, edits: Edits) -> Result<()> {
    let variables = spec["process"]["env"].as_array().cloned().unwrap_or_default();
    let variable = |name: &str| {
        variables.iter().rev().find_map(|entry| entry.as_str()?.strip_prefix(name)?.strip_prefix('='))
    };
    let visible = variable(VISIBLE_DEVICES).filter(|list| !["", "void"].contains(list));
    let is_of_slice = |mount: &Mount| {
        mount.container_path.starts_with("/run/gpuslice/") || mount.container_path.starts_with("/etc/")
    };
    for Mount { container_path: path, options, .. } in
        edits.mounts.into_iter().filter(|mount| visible.is_some() || is_of_slice(mount))
    {
        push(
            &mut spec["mounts"],
            json!({"destination": path, "source": path, "type": "bind", "options": options}),
        );
    }
    let Some(visible) = visible.filter(|list| *list != "none") else { return Ok(()) };
    let is_card = |path: &String| path.trim_start_matches("/dev/nvidia").parse::<u32>().is_ok();
    let has_several = edits.device_nodes.iter().filter(|node| is_card(&node.path)).count() > 1;
    let mut entries = edits.env;
    if has_several && visible != "all" {
        entries.push(format!("CUDA_VISIBLE_DEVICES={visible}"));
    }
    for entry in entries {
        let is_set_already = entry.split('=').next().and_then(variable).is_some();
        if !is_set_already {
            push(&mut spec["process"]["env"], entry.into());
        }
    }
    for path in edits.device_nodes.into_iter().map(|node| node.path) {
        let number = fs::metadata(&path).with_context(|| format!("cannot find {path}"))?.rdev();
        let major = major(number);
        let minor = minor(number);
        push(
            &mut spec["linux"]["devices"],
            json!({"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666}),
        );
        push(
            &mut spec["linux"]["resources"]["devices"],
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rw"}),
        );
    }
    Ok(())
}

/// Takes runc's arguments, and returns only on failure.
pub fn run_nested(words: &[OsString]) -> Result<()> {
    if let Some(config) = bundle_in(words).map(|bundle| bundle.join("config.json")) {
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {path:?}"));
        let mut spec: Value = serde_json::from_slice(&read(&config)?)?;
        // A bundle may be run more than once, and must be edited only once.
        let mut mounts = spec["mounts"].as_array().into_iter().flatten();
        let is_edited = mounts.any(|mount| mount["destination"] == gpuslice_abi::CONTAINER_FOLDER);
        if !is_edited {
            let edits = serde_json::from_slice(&read(&Path::new(FOLDER).join(EDITS))?)?;
            edit(&mut spec, edits)?;
            fs::write(&config, spec.to_string()).with_context(|| format!("cannot write {config:?}"))?;
        }
    }
    Err(Command::new("runc").args(words).exec())
        .context("cannot run runc; put it on the nested runtime's PATH")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bundle_is_found_however_runc_is_called() {
        for (line, bundle) in [
            ("--root /r --log-format json create --bundle /b --pid-file p id", Some("/b")),
            ("run -b=/b id", Some("/b")),
            ("run id", Some(".")),
            ("exec id run", None),
            ("--root /r delete id", None),
        ] {
            assert_eq!(
                bundle_in(&Vec::from_iter(line.split(' ').map(OsString::from))),
                bundle.map(PathBuf::from),
                "{line}"
            );
        }
    }
}
