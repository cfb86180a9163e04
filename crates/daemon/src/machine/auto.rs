//! `gpuslice auto`: has the loader put the shim into every program of the machine.

use super::checks::load_failure;
use crate::error::{Error, OnPath};
use crate::state::files::{set_mode, write_atomically};
use crate::state::shim::is_shim;
use gpuslice_abi::AUTO_SHIM;
use gpuslice_admin::{Client, Home};
use gpuslice_payload::SHIM;
use std::path::{Path, PathBuf};
use std::{fs, io::ErrorKind};

const PRELOAD_LIST: &str = "/etc/ld.so.preload";

fn shim() -> PathBuf {
    AUTO_SHIM.to_string_lossy().into_owned().into()
}

fn read_list() -> Result<String, Error> {
    match fs::read_to_string(PRELOAD_LIST) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(String::new()),
        read => read.on("read", PRELOAD_LIST.as_ref()),
    }
}

/// The list as it was before we were added.
fn without_ours(list: &str) -> String {
    let ours = &*AUTO_SHIM.to_string_lossy();
    list.split_inclusive('\n').filter(|line| line.trim() != ours).map(|line| line.replace(ours, "")).collect()
}

pub fn is_on() -> bool {
    let list = read_list().unwrap_or_default();
    list.lines().any(|line| {
        line.split('#').next().is_some_and(|entries| entries.contains(&*AUTO_SHIM.to_string_lossy()))
    })
}

fn install(shim: &Path) -> Result<(), Error> {
    let folder = shim.parent().unwrap_or(shim);
    fs::create_dir_all(folder).on("create", folder)?;
    set_mode(folder, 0o755).and_then(|()| write_atomically(shim, SHIM, 0o555))
}

/// Programs that are running are not changed, but all that they start from now on is.
pub fn switch_on() -> Result<(), Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot("switch this on"));
    }
    // Without a daemon, no program would get a card.
    Client::connect(&Home::system())?;
    let (shim, others) = (shim(), without_ours(&read_list()?));
    install(&shim)?;
    if let Some(failure) = load_failure(&shim) {
        return Err(Error::UnfitShim(shim, failure));
    }
    let gap = if others.is_empty() || others.ends_with('\n') { "" } else { "\n" };
    write_atomically(PRELOAD_LIST.as_ref(), format!("{others}{gap}{}\n", shim.display()).as_bytes(), 0o644)
}

pub fn switch_off() -> Result<(), Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot("switch this off"));
    }
    let (list, path) = (read_list()?, Path::new(PRELOAD_LIST));
    match without_ours(&list) {
        others if others == list => {}
        others if others.trim().is_empty() => fs::remove_file(path).on("remove", path)?,
        others => write_atomically(path, others.as_bytes(), 0o644)?,
    }
    // Programs that have it loaded see that it is gone, and ask for no slice.
    let _ = (fs::remove_file(shim()), shim().parent().map(fs::remove_dir));
    Ok(())
}

/// Cheap enough for every round. `switch_off` empties the list first, so it is not undone.
pub(crate) fn put_back() {
    if !shim().exists() {
        refresh();
    }
}

/// After an upgrade, or where the file was removed.
pub(crate) fn refresh() {
    if is_on() && !is_shim(&shim()) {
        let _ = install(&shim()).inspect_err(|cause| tracing::warn!("{cause}"));
    }
}
