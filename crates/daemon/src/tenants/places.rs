//! Decides where tenants' folders lie. A running container's mounts show all users the name of its tenant's folder.
//! So a slice of `create` lies in a further folder, which only its owner can pass.

use super::record::{Kind, Record};
use crate::error::{Error, OnPath};
use crate::os::acl::let_enter;
use crate::state::files::set_mode;
use crate::state::storage::{Storage, TENANTS};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const OWNERS_PREFIX: &str = "user-";

fn is_owners(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(OWNERS_PREFIX))
}

/// Makes the folder that is to contain this tenant's folder.
pub fn make_parent(storage: &Storage, Record { kind, uid, .. }: &Record) -> Result<PathBuf, Error> {
    let common = storage.runtime.subfolder(TENANTS)?;
    if !matches!(kind, Kind::Device { .. }) {
        return Ok(common);
    }
    let owners = common.join(format!("{OWNERS_PREFIX}{uid}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&owners).on("create", &owners)?;
    // Root and the daemon's user can pass the folder without an access list.
    if [0, geteuid().as_raw()].contains(uid) {
        return Ok(owners);
    }
    if let Err(cause) = let_enter(&owners, *uid) {
        tracing::warn!("{owners:?} takes no access list, so only secret names keep other users out: {cause}");
        set_mode(&owners, 0o711)?;
    }
    Ok(owners)
}

/// Removes a tenant's folder. An owner's folder goes with their last slice.
pub fn remove(tenant: &Path) {
    // The folder may be gone already, and a tenant must end even if its files cannot be removed.
    let _ = fs::remove_dir_all(tenant);
    if let Some(owners) = tenant.parent().filter(|parent| is_owners(parent)) {
        // This fails, as it should, while the owner has other slices.
        let _ = fs::remove_dir(owners);
    }
}

fn folders_in(parent: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut folders = Vec::new();
    for entry in fs::read_dir(parent).on("list", parent)? {
        let path = entry.on("list", parent)?.path();
        match (path.is_dir(), is_owners(&path)) {
            (true, true) => folders.extend(folders_in(&path)?),
            (true, false) => folders.push(path),
            (false, _) => {}
        }
    }
    Ok(folders)
}

/// Lists the tenants' folders that earlier daemons left.
pub fn list(storage: &Storage) -> Result<Vec<PathBuf>, Error> {
    let mut folders = Vec::new();
    for parent in storage.subfolders(TENANTS)? {
        folders.extend(folders_in(&parent)?);
    }
    Ok(folders)
}
