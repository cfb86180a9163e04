//! `gpuslice auto`: has the loader put the shim into every program of the machine.

use super::{checks::load_failure, empty_library};
use crate::error::{Error, OnPath};
use crate::state::files::{remove_leftover, set_mode, write_atomically};
use crate::state::shim::is_shim;
use gpuslice_abi::{AUTO_SHIM, AUTO_SHIM_ALIASES};
use gpuslice_admin::{Client, Home};
use gpuslice_payload::SHIM;
use std::path::{Path, PathBuf};
use std::{fs, io::ErrorKind};

const PRELOAD_LIST: &str = "/etc/ld.so.preload";
/// The shim's entry in the preload list.
/// The loader fills in `$PLATFORM`, so a 32-bit program gets a library that it can load.
const ENTRY: &str = if cfg!(target_arch = "x86_64") {
    "/usr/lib/gpuslice/$PLATFORM/libgpuslice-auto.so"
} else {
    "/usr/lib/gpuslice/libgpuslice-auto.so"
};
const OF_32_BITS: [&str; 2] =
    ["/usr/lib/gpuslice/i686/libgpuslice-auto.so", "/usr/lib/gpuslice/i586/libgpuslice-auto.so"];

fn aliases() -> [PathBuf; 3] {
    AUTO_SHIM_ALIASES.map(|alias| alias.to_string_lossy().into_owned().into())
}

fn shim() -> PathBuf {
    AUTO_SHIM.to_string_lossy().into_owned().into()
}

fn read_list() -> Result<String, Error> {
    match fs::read_to_string(PRELOAD_LIST) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(String::new()),
        read => read.on("read", PRELOAD_LIST.as_ref()),
    }
}

/// Returns the preload list without gpuslice's entries.
fn without_ours(list: &str) -> String {
    let without = |list: String, ours: &str| {
        list.split_inclusive('\n')
            .filter(|line| line.trim() != ours)
            .map(|line| line.replace(ours, ""))
            .collect()
    };
    let without_entry: String = without(list.into(), ENTRY);
    without(without_entry, &AUTO_SHIM.to_string_lossy())
}

pub fn is_on() -> bool {
    let list = read_list().unwrap_or_default();
    let mut without_comments = list.lines().filter_map(|line| line.split('#').next());
    without_comments.any(|entries| without_ours(entries) != entries)
}

fn make_folder_of(file: &Path) -> Result<(), Error> {
    let folder = file.parent().unwrap_or(file);
    fs::create_dir_all(folder).on("create", folder)?;
    set_mode(folder, 0o755)
}

fn install() -> Result<(), Error> {
    make_folder_of(&shim())?;
    write_atomically(&shim(), SHIM, 0o555)?;
    for alias in aliases().iter().filter(|alias| !alias.exists()) {
        make_folder_of(alias)?;
        std::os::unix::fs::symlink(shim(), alias).on("create", alias)?;
    }
    for file in OF_32_BITS.map(Path::new) {
        make_folder_of(file)?;
        write_atomically(file, &empty_library::bytes(), 0o555)?;
    }
    Ok(())
}

fn is_installed() -> bool {
    aliases().iter().all(|alias| alias.exists())
}

fn enter_in_list() -> Result<(), Error> {
    if let Some(failure) = load_failure(ENTRY.as_ref()) {
        return Err(Error::UnfitShim(shim(), failure));
    }
    let others = without_ours(&read_list()?);
    let gap = if others.is_empty() || others.ends_with('\n') { "" } else { "\n" };
    write_atomically(PRELOAD_LIST.as_ref(), format!("{others}{gap}{ENTRY}\n").as_bytes(), 0o644)
}

/// Puts the shim into every program that starts from now on. Returns a warning for root, if there is one.
pub fn switch_on() -> Result<Option<&'static str>, Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot("switch this on"));
    }
    // Without a daemon, no program would get a card.
    Client::connect(&Home::system())?;
    install()?;
    enter_in_list()?;
    let of_snaps = "snaps cannot load the shim, so each prints a warning at its start, and has no limits";
    Ok(Path::new("/run/snapd.socket").exists().then_some(of_snaps))
}

pub fn switch_off() -> Result<(), Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot("switch this off"));
    }
    let list = read_list()?;
    let path = Path::new(PRELOAD_LIST);
    match without_ours(&list) {
        others if others == list => {}
        others if others.trim().is_empty() => fs::remove_file(path).on("remove", path)?,
        others => write_atomically(path, others.as_bytes(), 0o644)?,
    }
    // Programs that have loaded the shim see that its file is gone, and ask for no slice.
    for file in aliases().into_iter().chain(OF_32_BITS.map(PathBuf::from)).chain([shim()]) {
        remove_leftover(&file);
        if let Some(folder) = file.parent() {
            // The folder stays while it has other files.
            let _ = fs::remove_dir(folder);
        }
    }
    Ok(())
}

/// Puts back a removed shim, cheaply enough for every round.
/// This does not undo `switch_off`, which clears the list first.
pub(crate) fn put_back() {
    if !is_installed() {
        refresh();
    }
}

fn mend() -> Result<(), Error> {
    if !is_shim(&shim()) || !is_installed() {
        install()?;
    }
    if read_list()?.contains(ENTRY) { Ok(()) } else { enter_in_list() }
}

/// While `auto` is on, writes the shim anew if it is another version's or was removed.
pub(crate) fn refresh() {
    if !is_on() {
        return;
    }
    if let Err(cause) = mend() {
        tracing::warn!("{cause}");
    }
}
