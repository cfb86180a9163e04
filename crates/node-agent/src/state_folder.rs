//! Chooses the agent's state folder. Pods have paths in it for life, so a new setting waits until they have
//! gone.

use crate::agent::CONTAINERS_FOLDER;
use crate::cluster::snapshot::{self, Snapshot};
use crate::host;
use gpuslice_admin::Home;
use gpuslice_daemon::{RUNTIME_LINK, history::place::move_history};
use std::{fs, os::unix::fs::MetadataExt, path::Path, path::PathBuf};

pub struct StateFolder {
    pub home: Home,
    on_host: PathBuf,
    /// The folder that the settings name, if it is not this one. New history is written there already.
    pub successor: Option<Home>,
    /// The file that names this folder for the next agent.
    pointer: PathBuf,
}

fn is_in_use(folder: &Path) -> bool {
    let has_tenants =
        |folder: &Path| fs::read_dir(folder.join("tenants")).is_ok_and(|mut all| all.next().is_some());
    Snapshot::load(folder).is_ok_and(|snapshot| snapshot.has_pods)
        || has_tenants(folder)
        || has_tenants(&folder.join(RUNTIME_LINK))
}

fn remove(home: &Home, on_host: &Path) {
    // A node that never had a pod has neither of these.
    let _ = fs::remove_file(home.path().join(snapshot::FILE));
    let _ = fs::remove_dir_all(home.path().join(CONTAINERS_FOLDER));
    gpuslice_daemon::clear_home(home);
    // In the agent's container the folder is a mount point, so it is removed through the host's view.
    // That fails where somebody else's files are left in it, and then the folder is to stay.
    let _ = fs::remove_dir(host::path(on_host));
}

/// Takes the cards' health and the history along to a new folder. Returns false if the history stays behind.
fn carry_over(from: &Home, to: &Home) -> bool {
    // The file is missing where no card has had a fault.
    let _ = fs::copy(from.path().join("health.json"), to.path().join("health.json"));
    let moved = move_history(from, to);
    if let Err(cause) = &moved {
        tracing::warn!("the history stays in {:?}: {cause}", from.path());
    }
    moved.is_ok()
}

impl StateFolder {
    /// Chooses the `wanted` folder, unless pods still use an earlier one. The pointer to that lies in
    /// `plugins`, the kubelet's folder for device plugins: no setting moves that folder, and the kubelet
    /// spares folders in it.
    pub fn choose(wanted: Home, plugins: &Path) -> Self {
        let pointer = plugins.join("gpuslice/state-folder");
        let earlier = fs::read_to_string(&pointer).map_or(Home::system().path().into(), PathBuf::from);
        let reached = host::path(&earlier);
        let identity = |folder: &Path| fs::metadata(folder).ok().map(|folder| (folder.dev(), folder.ino()));
        if reached.join("pods.json").exists() && identity(&reached) != identity(wanted.path()) {
            let home = Home::unresolved(reached);
            let is_carried_over = carry_over(&home, &wanted);
            if is_in_use(home.path()) {
                tracing::warn!(
                    "keeping {earlier:?} until its pods have gone; then {:?} takes its place",
                    wanted.path()
                );
                return Self { home, on_host: earlier, successor: Some(wanted), pointer };
            }
            if pointer.exists() && is_carried_over {
                remove(&home, &earlier);
            }
        }
        Self { on_host: wanted.path().into(), home: wanted, successor: None, pointer }
    }

    fn write_pointer(&self) -> std::io::Result<()> {
        if let Some(folder) = self.pointer.parent() {
            fs::create_dir_all(folder)?;
        }
        fs::write(&self.pointer, self.on_host.as_os_str().as_encoded_bytes())
    }

    /// Points the next agent at this folder, and opens it to containers. This must come before any pod is
    /// given a path in it.
    pub fn note_use(&self) {
        if let Err(cause) = self.write_pointer() {
            tracing::warn!("cannot write {:?}: {cause}", self.pointer);
        }
        let runtime = fs::read_link(self.home.path().join(RUNTIME_LINK)).ok();
        for folder in runtime.as_deref().into_iter().chain([self.home.path()]) {
            if let Err(cause) = host::label_for_containers(folder) {
                tracing::warn!("cannot label {folder:?} for SELinux: {cause:#}");
            }
        }
    }

    pub fn remove(&self) {
        remove(&self.home, &self.on_host);
        if let Some(folder) = self.pointer.parent() {
            // An agent whose daemon never started has written no pointer.
            let _ = fs::remove_dir_all(folder);
        }
    }
}
