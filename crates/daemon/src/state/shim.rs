//! Writes out the shim that the binary carries, under a name that holds its hash.

use super::files::{remove_leftover, write_atomically};
use crate::error::Error;
use gpuslice_abi::{SHIM_FOLDERS, SHIM_PREFIX};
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
    home.path().join(SHIM_FOLDERS[0]).join(&*NAME)
}

pub fn is_shim(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes == SHIM)
}

/// Writes the shim under its name and its spare name, where either is missing or damaged: the loader would skip such a
/// file with only a warning. Nothing changes on the disk while both are right.
pub fn install_shim(home: &Home) -> Result<PathBuf, Error> {
    let path = shim_path(home);
    if !is_shim(&path) {
        home.subfolder(SHIM_FOLDERS[0])?;
        write_atomically(&path, SHIM, 0o555)?;
    }
    let spare = spare_path(&path);
    if identity(&spare) != identity(&path) {
        // One name is enough for a start, so a failure to make the spare one is ignored.
        let _ = home.subfolder(SHIM_FOLDERS[1]);
        remove_leftover(&spare);
        let _ = fs::hard_link(&path, &spare);
    }
    Ok(path)
}

fn shims_in(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(SHIM_PREFIX))
        .map(|entry| entry.path())
}

/// The files that running tenants preload.
pub struct Shims {
    home: Home,
    /// The shims that were there at the daemon's start, which may be of other versions.
    earlier: Vec<PathBuf>,
}

impl Shims {
    pub fn find(home: Home) -> Self {
        let earlier = SHIM_FOLDERS.iter().flat_map(|folder| shims_in(home.path().join(folder))).collect();
        Self { home, earlier }
    }

    /// Puts back the shims that were removed.
    /// Without `thoroughly`, it acts only if a name of this version's is missing.
    pub fn put_back(&self, thoroughly: bool) {
        let own = shim_path(&self.home);
        if !thoroughly && own.exists() && spare_path(&own).exists() {
            return;
        }
        // Each failure here is ignored, since a later round tries again.
        let Ok(shim) = install_shim(&self.home) else { return };
        // This version's shim can stand in for a lost one, since all versions share files of one format.
        for lost in self.earlier.iter().filter(|path| !path.exists()) {
            let _ = fs::hard_link(&shim, lost);
        }
    }
}
