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
/// These also pass `--cleanenv`.
const APPTAINER_PRELOAD: &str = "APPTAINERENV_LD_PRELOAD";
const APPTAINER_TENANT: &str = "APPTAINERENV_GPUSLICE_TENANT";

pub fn folder_variable() -> &'static OsStr {
    OsStr::from_bytes(FOLDER_VARIABLE.to_bytes())
}

/// The shim's second name.
pub fn spare_path(shim: &Path) -> PathBuf {
    let home = shim.ancestors().nth(2).unwrap_or(shim);
    home.join(SHIM_FOLDERS[1]).join(shim.file_name().unwrap_or_default())
}

/// What the user preloads, without the shim of an enclosing slice.
fn other_preloads() -> Vec<OsString> {
    let all = env::var_os(PRELOAD).unwrap_or_default();
    let is_shim = |entry: &OsStr| {
        Path::new(entry).file_name().is_some_and(|name| name.as_bytes().starts_with(SHIM_PREFIX.as_bytes()))
    };
    let entries = all.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    entries.filter(|entry| !entry.is_empty() && !is_shim(entry)).map(OsString::from).collect()
}

/// What the user binds, without the files of an enclosing slice.
fn other_binds() -> Vec<String> {
    let ours = [folder_variable(), APPTAINER_PRELOAD.as_ref()].map(|name| env::var(name).unwrap_or_default());
    let all = env::var(APPTAINER_BIND).unwrap_or_default();
    all.split(',').map(String::from).filter(|bind| !bind.is_empty() && !ours.contains(bind)).collect()
}

/// The user's choice of cards. Inside a slice the variable is ours, and chooses nothing.
pub fn candidate_cards() -> Option<String> {
    env::var(VISIBLE_DEVICES).ok().filter(|_| env::var_os(folder_variable()).is_none())
}

pub fn leave_slice(command: &mut Command) {
    command.env(LEFT_VARIABLE, env::var_os(folder_variable()).unwrap_or("none".into()));
    if env::var_os(folder_variable()).is_some() {
        command.env_remove(folder_variable()).env_remove(VISIBLE_DEVICES).env_remove(PRELOAD);
        command
            .env_remove(APPTAINER_PRELOAD)
            .env_remove(APPTAINER_TENANT)
            .env(APPTAINER_BIND, other_binds().join(","));
        command.envs(
            Some(other_preloads())
                .filter(|rest| !rest.is_empty())
                .map(|rest| (PRELOAD, rest.join(OsStr::new(":")))),
        );
    }
}

pub fn enter_slice(command: &mut Command, admitted: &AdmitResponse) {
    if admitted.shim.is_empty() {
        leave_slice(command);
        command.env(VISIBLE_DEVICES, admitted.card_uuids.join(","));
    } else {
        // Last, so that another preload's `RTLD_NEXT` leads to the shim and not past it.
        let spare = Some(spare_path(admitted.shim.as_ref())).filter(|spare| spare.exists());
        let shims = [admitted.shim.clone().into()].into_iter().chain(spare.map(OsString::from));
        let preloads: Vec<_> = other_preloads().into_iter().chain(shims).collect();
        // Numbers, because programs parse them. The shim turns them into the tenant's cards.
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
    let own = [admitted.folder.clone(), admitted.shim.clone()];
    let binds = Vec::from_iter(other_binds().into_iter().chain(own).chain(admitted.simulator.clone()));
    command.env(APPTAINER_BIND, binds.join(","));
    command.env(APPTAINER_PRELOAD, &admitted.shim).env(APPTAINER_TENANT, &admitted.folder);
    command.envs(admitted.simulator.iter().map(|simulator| ("APPTAINERENV_LD_LIBRARY_PATH", simulator)));
}

pub fn enter_simulator(command: &mut Command, simulator: &str) {
    let rest = env::var_os(LIBRARY_PATH).filter(|rest| !rest.is_empty());
    let folders: Vec<OsString> = [simulator.into()].into_iter().chain(rest).collect();
    command.env(LIBRARY_PATH, folders.join(OsStr::new(":")));
}
