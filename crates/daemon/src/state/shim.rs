//! Writes out the shim that the binary carries, under a name that holds its hash.

use super::files::write_atomically;
use crate::error::Error;
use gpuslice_abi::SHIM_PREFIX;
use gpuslice_admin::Home;
use gpuslice_admin::{environment::spare_path, files::identity};
use gpuslice_payload::SHIM;
use sha2::{Digest, Sha256};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub fn hash(parts: &[&[u8]]) -> String {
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

pub fn shims_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(SHIM_PREFIX))
        .map(|entry| entry.path())
        .collect()
}

/// Makes the two names one file again. The tenant's may be an earlier version's shim.
pub fn restore_shim(home: &Home, tenant: &Path) {
    let name = shims_in(tenant).pop().and_then(|path| Some(path.file_name()?.to_owned()));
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
