//! The records of the slices that `create` has made, in the state folder, where they outlast a reboot.

use super::record::Record;
use crate::error::{Error, OnPath};
use crate::state::files::{read_stored, remove_durably, sync_folder, write_durably};
use crate::state::storage::Storage;
use gpuslice_abi::MAX_SLICES;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const FOLDER: &str = "devices";

/// Returns None for a record that is missing or damaged.
pub fn read_record(path: &Path) -> Result<Option<Record>, Error> {
    Ok(read_stored::<Record>(path)?.filter(|record| (1..=MAX_SLICES).contains(&record.slices.len())))
}

/// Each file is named as its tenant's folder is, which is a secret.
#[derive(Clone)]
pub struct LastingRecords(pub Storage);

impl LastingRecords {
    pub fn path(&self, tenant: &Path) -> PathBuf {
        self.0.state.path().join(FOLDER).join(tenant.file_name().unwrap_or_default()).with_extension("json")
    }

    /// Returns all records, by the name of the tenant's folder.
    pub fn load(&self) -> Result<BTreeMap<OsString, Record>, Error> {
        let folder = self.0.state.path().join(FOLDER);
        let mut records = BTreeMap::new();
        if !folder.exists() {
            return Ok(records);
        }
        for entry in fs::read_dir(&folder).on("list", &folder)? {
            let path = entry.on("list", &folder)?.path();
            let is_json = path.extension().is_some_and(|kind| kind == "json");
            if is_json
                && let Some(name) = path.file_stem()
                && let Some(record) = read_record(&path)?
            {
                records.insert(name.into(), record);
            }
        }
        Ok(records)
    }

    pub fn keep(&self, tenant: &Path, record: Record) {
        let state = self.0.state.path().to_owned();
        self.0.writer.change(self.path(tenant), move |path| {
            // The folder usually exists. If it cannot be made, the write below fails and reports that.
            let is_new = DirBuilder::new().mode(0o700).create(state.join(FOLDER)).is_ok();
            if is_new {
                sync_folder(&state)?;
            }
            write_durably(path, &record, 0o600)
        });
    }

    pub fn forget(&self, tenant: &Path) {
        self.0.writer.change(self.path(tenant), remove_durably);
    }
}
