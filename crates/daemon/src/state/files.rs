//! Reads and writes the files of the state folder.

use crate::error::{Error, OnPath};
use gpuslice_abi::FORMAT_VERSION;
use serde::{Serialize, de::DeserializeOwned};
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::NamedTempFile;

pub fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).on("set the mode of", path)
}

/// Removes a file that is no longer needed.
/// A failure is not reported: mostly the file was never there, and one that stays is not worth failing for.
pub fn remove_leftover(path: &Path) {
    let _ = fs::remove_file(path);
}

/// As `remove_leftover`, for a folder with all that is in it.
pub fn remove_leftover_folder(path: &Path) {
    let _ = fs::remove_dir_all(path);
}

fn draft_of(path: &Path, bytes: &[u8], mode: u32) -> Result<NamedTempFile, Error> {
    let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(path)).on("write", path)?;
    // The mode is set through the descriptor, since the folder may be another user's, who could swap the file.
    draft.as_file().set_permissions(Permissions::from_mode(mode)).on("write", path)?;
    draft.write_all(bytes).on("write", path)?;
    Ok(draft)
}

/// Readers see the old file or the new one, also after a power cut, and a mapping of the old one stays whole.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> Result<(), Error> {
    let draft = draft_of(path, bytes, mode)?;
    draft.as_file().sync_all().on("write", path)?;
    draft.persist(path).map(drop).on("write", path)
}

/// As `write_atomically`, for a file that is of no use after a reboot. It does not wait for the disk.
pub fn write_for_this_boot(path: &Path, bytes: &[u8], mode: u32) -> Result<(), Error> {
    let draft = draft_of(path, bytes, mode)?;
    draft.persist(path).map(drop).on("write", path)
}

pub fn store_for_this_boot(path: &Path, value: &impl Serialize, mode: u32) -> Result<(), Error> {
    write_for_this_boot(path, &serde_json::to_vec_pretty(value).on("write", path)?, mode)
}

/// Puts the names in a folder on the disk.
pub fn sync_folder(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|folder| folder.sync_all()).on("write", path)
}

/// Returns once the JSON is on the disk.
pub fn write_durably(path: &Path, value: &impl Serialize, mode: u32) -> Result<(), Error> {
    write_atomically(path, &serde_json::to_vec_pretty(value).on("write", path)?, mode)?;
    sync_folder(path.parent().unwrap_or(path))
}

/// Returns once the removal is on the disk.
pub fn remove_durably(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.on("remove", path).and_then(|()| sync_folder(path.parent().unwrap_or(path))),
    }
}

/// Returns None for a missing or damaged file. The format's number is read first, as a newer file may have any shape.
pub fn read_stored<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.on("read", path)?,
    };
    let json = serde_json::from_slice::<serde_json::Value>(&bytes);
    if json.as_ref().is_ok_and(|json| json["version"].as_u64() > Some(FORMAT_VERSION.into())) {
        return Err(Error::NewerState(path.into()));
    }
    match json.and_then(serde_json::from_value) {
        Ok(stored) => Ok(Some(stored)),
        Err(cause) => {
            tracing::warn!("{path:?} is damaged: {cause}");
            Ok(None)
        }
    }
}
