//! Reads and writes the files of the state folder.

use crate::error::{Error, OnPath};
use gpuslice_abi::FORMAT_VERSION;
use serde::{Serialize, de::DeserializeOwned};
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

pub fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).on("set the mode of", path)
}

/// Readers see the old file or the new one, also after a power cut, and a mapping of the old one stays whole.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> Result<(), Error> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).on("write", path)?;
    set_mode(draft.path(), mode)?;
    draft.as_file_mut().write_all(bytes).and_then(|()| draft.as_file().sync_all()).on("write", path)?;
    draft.persist(path).map(drop).on("write", path)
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

/// None for a file that is missing or damaged. The version is read first, as a newer file may have any shape.
pub fn read_stored<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.on("read", path)?,
    };
    let json = serde_json::from_slice::<serde_json::Value>(&bytes);
    if json.as_ref().is_ok_and(|json| json["version"].as_u64() > Some(FORMAT_VERSION.into())) {
        return Err(Error::NewerState(path.into()));
    }
    let stored = json.and_then(serde_json::from_value);
    Ok(stored.inspect_err(|cause| tracing::warn!("{path:?} is damaged: {cause}")).ok())
}

/// Whether `path` leads to this open file.
pub fn leads_to(path: &Path, file: &File) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    fs::metadata(path).ok().map(identity) == file.metadata().ok().map(identity)
}
