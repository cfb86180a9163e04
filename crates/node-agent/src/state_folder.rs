//! Which folder the agent works in. Pods have paths in it for life, so a new setting waits until they have gone.

use crate::agent::CONTAINERS_FOLDER;
use crate::cluster::snapshot::{self, Snapshot};
use crate::host;
use gpuslice_admin::Home;
use gpuslice_daemon::RUNTIME_LINK;
use std::{fs, os::unix::fs::MetadataExt, path::Path, path::PathBuf};

pub struct StateFolder {
    pub home: Home,
    on_host: PathBuf,
    /// The one that the settings name, if that is another. It has the history already.
    pub successor: Option<Home>,
    /// The file that names it for the next agent.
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
    // A node that never had a pod has neither.
    let _ = fs::remove_file(home.path().join(snapshot::FILE));
    let _ = fs::remove_dir_all(home.path().join(CONTAINERS_FOLDER));
    gpuslice_daemon::clear_home(home);
    // Here the folder is a mount point, so it is removed through the host's view.
    let _ = fs::remove_dir(host::path(on_host));
}

impl StateFolder {
    /// `plugins` is the kubelet's folder for device plugins. It is the one place that no setting moves, and
    /// the kubelet spares folders in it.
    pub fn choose(wanted: Home, plugins: &Path) -> Self {
        let pointer = plugins.join("gpuslice/state-folder");
        let earlier = fs::read_to_string(&pointer).map_or(Home::system().path().into(), PathBuf::from);
        let reached = host::path(&earlier);
        let identity = |folder: &Path| fs::metadata(folder).ok().map(|folder| (folder.dev(), folder.ino()));
        if reached.join("pods.json").exists() && identity(&reached) != identity(wanted.path()) {
            let home = Home::unresolved(reached);
            let carry = |name| fs::copy(home.path().join(name), wanted.path().join(name));
            let _ = carry("health.json");
            let _ = carry("history.db").and_then(|_| fs::remove_file(home.path().join("history.db")));
            if is_in_use(home.path()) {
                tracing::warn!(
                    "keeping {earlier:?} until its pods have gone; then {:?} takes its place",
                    wanted.path()
                );
                return Self { home, on_host: earlier, successor: Some(wanted), pointer };
            }
            if pointer.exists() {
                remove(&home, &earlier);
            }
        }
        Self { on_host: wanted.path().into(), home: wanted, successor: None, pointer }
    }

    /// Before any pod is given a path in it.
    pub fn note_use(&self) {
        let written = self
            .pointer
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&self.pointer, self.on_host.as_os_str().as_encoded_bytes()));
        let _ = written.inspect_err(|cause| tracing::warn!("cannot write {:?}: {cause}", self.pointer));
        let runtime = fs::read_link(self.home.path().join(RUNTIME_LINK)).ok();
        for folder in runtime.as_deref().into_iter().chain([self.home.path()]) {
            let _ = host::label_for_containers(folder)
                .inspect_err(|cause| tracing::warn!("cannot label {folder:?} for SELinux: {cause:#}"));
        }
    }

    pub fn remove(&self) {
        remove(&self.home, &self.on_host);
        let _ = self.pointer.parent().map(fs::remove_dir_all);
    }
}
