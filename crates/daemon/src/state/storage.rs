//! A daemon's lasting files are in the state folder, and its tenants' files in the runtime folder.
//!
//! Programs write to their tenant's files at each launch. On a disk, such a write can wait for the journal.

use super::files::remove_leftover;
use super::writer::Writer;
use crate::error::{Error, OnPath};
use gpuslice_admin::{Home, files::lock};
use nix::unistd::geteuid;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{io::Write, sync::Arc};

/// The runtime folder of root's daemon.
pub const RUNTIME_FOLDER: &str = "/run/gpuslice";
/// This link in the state folder leads to the runtime folder, where the two differ.
pub const RUNTIME_LINK: &str = "runtime";
/// This file in the runtime folder names the state folder, whose daemon locks the file.
pub const OWNER_FILE: &str = "state-folder";
pub const TENANTS: &str = "tenants";
pub const QUEUE: &str = "queue";

#[derive(Clone)]
pub struct Storage {
    /// Once the daemon serves, the state folder is changed only through `writer`, except to put back removed files.
    pub state: Home,
    /// The runtime folder may be the state folder itself.
    pub runtime: Home,
    pub writer: Writer,
    _runtime_lock: Option<Arc<File>>,
}

fn is_in_use(runtime: &Path) -> bool {
    let has_entries = |name| fs::read_dir(runtime.join(name)).is_ok_and(|mut all| all.next().is_some());
    has_entries(TENANTS) || has_entries(QUEUE)
}

/// Locks the runtime folder. Its content gets taken over or removed, so it must belong to this state folder.
fn hold(runtime: &Home, state: &Home, is_linked: bool) -> Result<File, Error> {
    runtime.create()?;
    runtime.check_owner(geteuid().as_raw())?;
    let path = runtime.path().join(OWNER_FILE);
    let name = state.path().as_os_str().as_encoded_bytes();
    let taken = || Error::RuntimeFolderTaken(runtime.path().into());
    let is_own = is_linked || fs::read(&path).is_ok_and(|owner| owner == name);
    if !is_own && is_in_use(runtime.path()) {
        return Err(taken());
    }
    let mut file = File::options().create(true).append(true).open(&path).on("create", &path)?;
    lock(&file).map_err(|_| taken())?;
    // The name is left out in a full folder, which must not keep the daemon from its tenants.
    let _ = file.set_len(0).and_then(|()| file.write_all(name));
    Ok(file)
}

impl Storage {
    /// The last daemon's runtime folder goes before the `wanted` one for as long as it has tenants.
    pub fn open(state: Home, wanted: Option<&Path>) -> Result<Self, Error> {
        let wanted = wanted.map_or(Ok(state.clone()), Home::at)?;
        let earlier = fs::read_link(state.path().join(RUNTIME_LINK)).ok().filter(|path| is_in_use(path));
        let runtime = earlier.as_deref().map_or(Ok(wanted.clone()), Home::at)?;
        if runtime.path() != wanted.path() {
            tracing::warn!(
                "the runtime folder stays {:?} until a start finds no tenant there",
                runtime.path()
            );
        }
        let is_apart = runtime.path() != state.path();
        let lock = if is_apart { Some(hold(&runtime, &state, earlier.is_some())?) } else { None };
        let writer = Writer::start().on("start a thread for", state.path())?;
        let own = Self { state, runtime, writer, _runtime_lock: lock.map(Arc::new) };
        own.note_runtime_folder()?;
        Ok(own)
    }

    pub fn note_runtime_folder(&self) -> Result<(), Error> {
        let link = self.state.path().join(RUNTIME_LINK);
        let target = Some(self.runtime.path()).filter(|path| *path != self.state.path());
        if fs::read_link(&link).ok().as_deref() == target {
            return Ok(());
        }
        remove_leftover(&link);
        if let Some(target) = target {
            symlink(target, &link).on("create", &link)?;
        }
        Ok(())
    }

    /// Returns the runtime folder's subfolder of this name, and also the state folder's,
    /// which an earlier daemon may have used.
    pub fn subfolders(&self, name: &str) -> Result<Vec<PathBuf>, Error> {
        let own = self.runtime.subfolder(name)?;
        let earlier = Some(self.state.path().join(name)).filter(|path| *path != own && path.is_dir());
        Ok([own].into_iter().chain(earlier).collect())
    }
}
