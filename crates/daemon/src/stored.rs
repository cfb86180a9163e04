//! The JSON files of the state folder.

use crate::error::{Error, OnPath};
use gpuslice_abi::FORMAT_VERSION;
use serde::de::DeserializeOwned;
use std::{fs, io::ErrorKind, path::Path};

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
    Ok(stored.inspect_err(|cause| tracing::warn!("{path:?} is damaged, and is passed over: {cause}")).ok())
}
