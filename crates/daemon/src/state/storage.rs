//! Where a daemon's files are: lasting ones in the state folder, and tenants' files in the runtime folder.
//!
//! Programs write to their tenant's files at each launch. On a disk, such a write can wait for the journal.

use super::writer::Writer;
use crate::error::{Error, OnPath};
use gpuslice_admin::{Home, lease::Lease};
use nix::unistd::geteuid;
use std::os::unix::fs::symlink;
use std::{fs, path::Path, sync::Arc};

/// For root's daemon.
pub const RUNTIME_FOLDER: &str = "/run/gpuslice";
/// In the state folder: a link to the runtime folder, where that is another.
pub const RUNTIME_LINK: &str = "runtime";
pub const TENANTS: &str = "tenants";
pub const QUEUE: &str = "queue";

#[derive(Clone)]
pub struct Storage {
    /// Once the daemon serves, it is changed through `writer`, unless files in it must be put back.
    pub state: Home,
    /// It may be the state folder.
    pub runtime: Home,
    pub writer: Writer,
    _runtime_lease: Option<Arc<Lease>>,
}

fn is_in_use(runtime: &Path) -> bool {
    let has_entries = |name| fs::read_dir(runtime.join(name)).is_ok_and(|mut all| all.next().is_some());
    has_entries(TENANTS) || has_entries(QUEUE)
}

fn hold(runtime: &Home) -> Result<Lease, Error> {
    runtime.create()?;
    runtime.check_owner(geteuid().as_raw())?;
    let lease = Lease::take(&runtime.lease_address()).on("lock", runtime.path())?;
    lease.ok_or_else(|| Error::RuntimeFolderTaken(runtime.path().into()))
}

impl Storage {
    /// The last daemon's runtime folder goes before the `wanted` one for as long as it has tenants.
    pub fn open(state: Home, wanted: Option<&Path>) -> Result<Self, Error> {
        let earlier = fs::read_link(state.path().join(RUNTIME_LINK)).ok().filter(|path| is_in_use(path));
        let runtime = earlier.as_deref().or(wanted).map_or(Ok(state.clone()), Home::at)?;
        let lease = (runtime.path() != state.path()).then(|| hold(&runtime)).transpose()?;
        let writer = Writer::start().on("start a thread for", state.path())?;
        let own = Self { state, runtime, writer, _runtime_lease: lease.map(Arc::new) };
        own.note_runtime_folder()?;
        Ok(own)
    }

    pub fn note_runtime_folder(&self) -> Result<(), Error> {
        let link = self.state.path().join(RUNTIME_LINK);
        let target = Some(self.runtime.path()).filter(|path| *path != self.state.path());
        if fs::read_link(&link).ok().as_deref() == target {
            return Ok(());
        }
        let _ = fs::remove_file(&link);
        target.map_or(Ok(()), |target| symlink(target, &link)).on("create", &link)
    }

    /// The runtime folder's, and the state folder's that an earlier daemon may have used.
    pub fn subfolders(&self, name: &str) -> Result<Vec<std::path::PathBuf>, Error> {
        let own = self.runtime.subfolder(name)?;
        let earlier = Some(self.state.path().join(name)).filter(|path| *path != own && path.is_dir());
        Ok([own].into_iter().chain(earlier).collect())
    }
}
