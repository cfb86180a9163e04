//! Writes out the libraries that the binary carries, under names that hold their content's hash.

use crate::error::{Error, OnPath};
use crate::home::{Home, set_mode, write_atomically};
use crate::processes::identity;
use gpuslice_payload::{SHIM, SIMULATED_CUDA, SIMULATED_NVML};
use gpuslice_sim::{BOARD_FILE, Board, DRIVERS, Driver, MAX_CARDS, Model, Simulated};
use sha2::{Digest, Sha256};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub const SHIM_PREFIX: &str = "libgpuslice-";
pub const NVML_FILE: &str = "libnvidia-ml.so.1";
const CUDA_FILE: &str = "libcuda.so.1";

fn hash(parts: &[&[u8]]) -> String {
    let digest = parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part)).finalize();
    digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn shim_path(home: &Home) -> PathBuf {
    static NAME: LazyLock<String> = LazyLock::new(|| format!("{SHIM_PREFIX}{}.so", hash(&[SHIM])));
    home.path().join("lib").join(&*NAME)
}

pub fn is_shim(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes == SHIM)
}

/// Also puts back a shim that was removed or damaged: the loader would skip it with only a warning.
pub fn install_shim(home: &Home) -> Result<PathBuf, Error> {
    let path = shim_path(home);
    home.subfolder("lib")?;
    if !is_shim(&path) {
        write_atomically(&path, SHIM, 0o555)?;
    }
    Ok(path)
}

/// The shim's second name, in a tenant's folder. Both are preloaded, so a process has the shim while either is there.
pub fn spare_path(shim: &Path, tenant: &Path) -> PathBuf {
    tenant.join(shim.file_name().unwrap_or_default())
}

/// Makes the two names one file again. The tenant's may be an earlier version's shim.
pub fn restore_shim(home: &Home, tenant: &Path) {
    let names = fs::read_dir(tenant).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let name = names.into_iter().find(|name| name.to_string_lossy().starts_with(SHIM_PREFIX));
    let shim = name.map_or_else(|| shim_path(home), |name| shim_path(home).with_file_name(name));
    let (spare, draft) = (spare_path(&shim, tenant), tenant.join("draft"));
    match (identity(&shim), identity(&spare)) {
        (None, Some(_)) => _ = home.subfolder("lib").map(|_| fs::hard_link(&spare, &shim)),
        (Some(file), own) if own != Some(file) => {
            _ = fs::hard_link(&shim, &draft).and_then(|()| fs::rename(&draft, &spare))
        }
        _ => {}
    }
}

/// Returns the folder of the stand-ins. A restarted daemon finds the same cards, with their programs.
pub fn install_simulator(home: &Home, cards: &[Simulated]) -> Result<PathBuf, Error> {
    if cards.len() > MAX_CARDS {
        return Err(Error::TooManyCards);
    }
    let mut drivers = cards.iter().filter_map(|card| card.driver);
    let driver = drivers.next().unwrap_or(&DRIVERS[0]);
    if drivers.any(|other| other != driver) {
        return Err(Error::TwoDrivers);
    }
    let models: Vec<_> = cards.iter().map(|card| card.model).collect();
    let keys = models.iter().map(|model| model.key).chain([driver.version]).collect::<Vec<_>>().join(",");
    let parent = home.subfolder("sim")?;
    // The path outlasts a reboot, since pods' mounts name it. The board does not.
    let (folder, boot_id) =
        (parent.join(hash(&[SIMULATED_CUDA, SIMULATED_NVML, keys.as_bytes()])), crate::processes::boot_id());
    if !folder.join(&boot_id).exists() {
        let _ = fs::remove_dir_all(&folder);
        let draft = tempfile::tempdir_in(&parent).on("create a folder in", &parent)?;
        fs::write(draft.path().join(boot_id), "").on("write in", &parent)?;
        fill(draft.path(), &models, driver)?;
        fs::rename(draft.keep(), &folder).on("create", &folder)?;
    }
    Ok(folder)
}

fn fill(folder: &Path, models: &[&Model], driver: &Driver) -> Result<(), Error> {
    for (name, bytes) in [(CUDA_FILE, SIMULATED_CUDA), (NVML_FILE, SIMULATED_NVML)] {
        write_atomically(&folder.join(name), &driver.fit(bytes), 0o555)?;
        // Linkers and some clients ask for the name without its version.
        symlink(name, folder.join(name.trim_end_matches(".1"))).on("create a link in", folder)?;
    }
    let board = folder.join(BOARD_FILE);
    Board::create(&board, models, driver).on("create", &board)?;
    set_mode(&board, 0o666)?;
    set_mode(folder, 0o755)
}
