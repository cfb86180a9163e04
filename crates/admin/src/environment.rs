//! The environment that puts a command into a slice, or on simulated cards.

use crate::api::AdmitResponse;
use gpuslice_abi::{FOLDER_VARIABLE, LEFT_VARIABLE, SHIM_FOLDERS, SHIM_PREFIX};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{env, path::Path, path::PathBuf, process::Command};

const PRELOAD: &str = "LD_PRELOAD";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const APPTAINER_BIND: &str = "APPTAINER_BIND";
/// Apptainer passes variables with this prefix into a container even under `--cleanenv`.
const APPTAINER_PRELOAD: &str = "APPTAINERENV_LD_PRELOAD";
const APPTAINER_TENANT: &str = "APPTAINERENV_GPUSLICE_TENANT";

pub fn folder_variable() -> &'static OsStr {
    OsStr::from_bytes(FOLDER_VARIABLE.to_bytes())
}

/// Returns the shim's second path, by which programs still find it if the first is removed.
pub fn spare_path(shim: &Path) -> PathBuf {
    let home = shim.ancestors().nth(2).unwrap_or(shim);
    home.join(SHIM_FOLDERS[1]).join(shim.file_name().unwrap_or_default())
}

/// Returns the libraries that the user preloads, without the shim of an enclosing slice.
fn other_preloads() -> Vec<OsString> {
    let all = env::var_os(PRELOAD).unwrap_or_default();
    let is_shim = |entry: &OsStr| {
        Path::new(entry).file_name().is_some_and(|name| name.as_bytes().starts_with(SHIM_PREFIX.as_bytes()))
    };
    let entries = all.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    entries.filter(|entry| !entry.is_empty() && !is_shim(entry)).map(OsString::from).collect()
}

/// Returns the paths that the user has Apptainer bind, without the files of an enclosing slice.
fn other_binds() -> Vec<String> {
    let ours = [folder_variable(), APPTAINER_PRELOAD.as_ref()].map(|name| env::var(name).unwrap_or_default());
    let all = env::var(APPTAINER_BIND).unwrap_or_default();
    all.split(',').map(String::from).filter(|bind| !bind.is_empty() && !ours.contains(bind)).collect()
}

/// The user's choice of cards. Inside a slice the variable is ours, and chooses nothing.
pub fn candidate_cards() -> Option<String> {
    if env::var_os(folder_variable()).is_some() {
        return None;
    }
    env::var(VISIBLE_DEVICES).ok()
}

pub fn leave_slice(command: &mut Command) {
    let Some(folder) = env::var_os(folder_variable()) else {
        command.env(LEFT_VARIABLE, "none");
        return;
    };
    command.env(LEFT_VARIABLE, folder);
    command.env_remove(folder_variable()).env_remove(VISIBLE_DEVICES);
    command.env_remove(APPTAINER_PRELOAD).env_remove(APPTAINER_TENANT);
    command.env(APPTAINER_BIND, other_binds().join(","));
    let preloads = other_preloads();
    if preloads.is_empty() {
        command.env_remove(PRELOAD);
    } else {
        command.env(PRELOAD, preloads.join(OsStr::new(":")));
    }
}

pub fn enter_slice(command: &mut Command, admitted: &AdmitResponse) {
    if admitted.shim.is_empty() {
        leave_slice(command);
        command.env(VISIBLE_DEVICES, admitted.card_uuids.join(","));
    } else {
        // The shim comes last, so that another preload's `RTLD_NEXT` leads to the shim and not past it.
        let mut preloads = other_preloads();
        preloads.push(admitted.shim.clone().into());
        let spare = spare_path(admitted.shim.as_ref());
        if spare.exists() {
            preloads.push(spare.into());
        }
        // The cards are given as numbers, because programs parse them. The shim turns them into the tenant's cards.
        let numbers: Vec<String> = (0..admitted.card_uuids.len()).map(|number| number.to_string()).collect();
        command.env(PRELOAD, preloads.join(OsStr::new(":"))).env(VISIBLE_DEVICES, numbers.join(","));
    }
    command.env(folder_variable(), &admitted.folder);
    if let Some(simulator) = &admitted.simulator {
        enter_simulator(command, simulator);
    }
    pass_to_apptainer(command, admitted);
}

/// Apptainer would pass `LD_PRELOAD` in without its files, and the program would have no limits.
fn pass_to_apptainer(command: &mut Command, admitted: &AdmitResponse) {
    if admitted.shim.is_empty() || admitted.folder.contains(',') || admitted.shim.contains(',') {
        return;
    }
    let mut binds = other_binds();
    binds.extend([admitted.folder.clone(), admitted.shim.clone()]);
    if let Some(simulator) = &admitted.simulator {
        binds.push(simulator.clone());
        command.env("APPTAINERENV_LD_LIBRARY_PATH", simulator);
    }
    command.env(APPTAINER_BIND, binds.join(","));
    command.env(APPTAINER_PRELOAD, &admitted.shim).env(APPTAINER_TENANT, &admitted.folder);
}

pub fn enter_simulator(command: &mut Command, simulator: &str) {
    let rest = env::var_os(LIBRARY_PATH).filter(|rest| !rest.is_empty());
    let folders: Vec<OsString> = [simulator.into()].into_iter().chain(rest).collect();
    command.env(LIBRARY_PATH, folders.join(OsStr::new(":")));
}
